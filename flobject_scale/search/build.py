"""A shard's FAISS index: its type follows from the row count, and its probe count from a recall target."""

from typing import NamedTuple

import faiss
import numpy as np

from flobject_scale.settings import Index
from flobject_scale.store.folder import Notes

FLAT_ROWS = 10_000  # below this, exact search takes about a millisecond
_COMPACT_ROWS = 10_000_000  # in the whole store
_SHARD_ROWS = {"flat": 50_000, "ivf": 250_000, "compact": 1_000_000}
_POINTS_A_LIST, _ITERATIONS = 40, 8
_DIRECTIONS = 128  # that the compact type keeps
_TRIALS, _DEPTH = 200, 10
_ROW_BYTES = 54  # a vector's id, its share of the lists' centres, and its row of the table
_CHUNK = 16_384


class Built(NamedTuple):
    data: bytes
    notes: Notes


def type_for(corpus_rows: int, settings: Index) -> str:
    return settings.type if settings.type != "auto" else "compact" if corpus_rows >= _COMPACT_ROWS else "ivf"


def shard_rows(kind: str) -> int:
    return _SHARD_ROWS[kind]


def bytes_a_row(corpus_rows: int, size: int, settings: Index) -> int:
    kind = type_for(corpus_rows, settings) if corpus_rows >= FLAT_ROWS else "flat"
    return _ROW_BYTES + {"flat": 4 * size, "ivf": size, "compact": min(size, _DIRECTIONS)}[kind]


def build(vectors: np.ndarray, bound: float | None, kind: str, recall: float) -> Built:
    """`vectors` may be memory-mapped. A few rows are always searched exactly, in bytes if `bound` limits them."""
    (rows, size), random = vectors.shape, np.random.default_rng(0)
    if kind == "flat" or rows < FLAT_ROWS:
        index = faiss.index_factory(size, "Flat")
        if bound:
            index = faiss.IndexScalarQuantizer(size, faiss.ScalarQuantizer.QT_8bit_uniform)
            index.train(np.full((2, size), [[-bound], [bound]], np.float32))
        index.add(vectors)
        return Built(faiss.serialize_index(index).tobytes(), {"type": "flat"})

    lists = min(round(2 * rows**0.5), rows // _POINTS_A_LIST)
    reduction = f"PCA{_DIRECTIONS}," if kind == "compact" and size > _DIRECTIONS else ""
    index = faiss.index_factory(size, f"{reduction}IVF{lists},SQ8")
    inverted = faiss.extract_index_ivf(index)
    inverted.cp.niter = _ITERATIONS
    index.train(vectors[np.sort(random.choice(rows, lists * _POINTS_A_LIST, replace=False))])
    for start in range(0, rows, _CHUNK):
        index.add(vectors[start : start + _CHUNK])
    # A stored vector lies among its own neighbours, and would pass with one probe. A picture from elsewhere does not.
    trials = vectors[random.integers(rows, size=(_TRIALS, 2))].mean(axis=1)
    inverted.nprobe, reached = _fewest_probes(index, trials, recall)
    notes: Notes = {"type": kind, "lists": lists, "probes": inverted.nprobe, "recall": round(reached, 4)}
    notes["residual"] = float(np.mean(residuals(index, vectors[:: rows // _TRIALS])))
    return Built(faiss.serialize_index(index).tobytes(), notes)


def residuals(index: faiss.Index, vectors: np.ndarray) -> np.ndarray:
    """The squared length of what the compact type leaves out of each. Without it, its distances would seem shorter."""
    if not isinstance(index, faiss.IndexPreTransform):
        return np.zeros(len(vectors))
    reduction = faiss.downcast_VectorTransform(index.chain.at(0))
    whole, kept = vectors - faiss.vector_to_array(reduction.mean), reduction.apply(np.ascontiguousarray(vectors))
    return np.square(whole).sum(axis=1) - np.square(kept).sum(axis=1)


def _fewest_probes(index: faiss.Index, trials: np.ndarray, recall: float) -> tuple[int, float]:
    """That find this share of the neighbours that probing every list would."""
    lists = faiss.extract_index_ivf(index).nlist

    def neighbours(probes: int) -> np.ndarray:
        return index.search(trials, _DEPTH, params=faiss.SearchParametersIVF(nprobe=probes))[0]

    limits, probes = neighbours(lists)[:, -1:], 4
    while (reached := float(np.mean(neighbours(probes) <= limits))) < recall and probes < lists:
        probes = min(round(probes * 1.2), lists)
    return probes, reached
