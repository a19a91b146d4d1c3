"""An index's short codes, in FAISS. One coarse quantizer serves the store, and the codes are kept in a few segments."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import faiss
import numpy as np

from flobject_scale.store import mirror
from flobject_scale.store.folder import File, Folder, Notes
from flobject_scale.store.index_files import COMPACT_BYTES

ROW_BITS = 20  # a vector's id is its block's first serial, and then its row there
_POINTS_A_LIST, _ITERATIONS = 40, 8
_MOST_LISTS = 2**14
_TRIALS, _DEPTH = 200, 10
_CHUNK = 16_384
_RESCORED = (40, 80, 160, 320, 640)  # candidates, whose exact distances decide


class Quantizer(NamedTuple):
    data: bytes  # a trained index with nothing in it
    notes: Notes


def lists_for(rows: int) -> int:
    """Return the number of inverted lists for a corpus of this many vectors."""
    return max(min(round(2 * rows**0.5), rows // _POINTS_A_LIST, _MOST_LISTS), 1)


def sample_size(rows: int) -> int:
    """Return how many of a corpus's vectors the quantizer is trained and tuned on."""
    return min(max(lists_for(rows) * _POINTS_A_LIST, 100_000), rows)


def train(sample: np.ndarray, rows: int, kind: str, recall: float, foreign: np.ndarray | None = None) -> Quantizer:
    """Return the quantizer for a corpus of so many rows, with the fewest probes that reach the recall on a sample.

    `foreign` are typical queries, if those are unlike the sample. A third of them are held out, for the trials.
    """
    size, random = sample.shape[1], np.random.default_rng(0)
    lists = min(lists_for(rows), max(len(sample) // _POINTS_A_LIST, 1))
    points = as_float32(sample[np.sort(random.permutation(len(sample))[: lists * _POINTS_A_LIST])])
    width = min(size, COMPACT_BYTES) if kind == "compact" else size
    reduction = f"PCA{width}," if width < size and foreign is None else ""
    index = faiss.index_factory(size if foreign is None else width, f"{reduction}IVF{lists},SQ8")
    faiss.extract_index_ivf(index).cp.niter = _ITERATIONS
    if foreign is not None:
        index = faiss.IndexPreTransform(faiss.RemapDimensionsTransform(2 * width, width, False), index)
        index.prepend_transform(_projections(points, np.delete(foreign, np.s_[::3], axis=0), width))
    index.train(points)
    if reduction:  # only training needs the full basis, and every segment would load a copy of it
        faiss.downcast_VectorTransform(index.chain.at(0)).PCAMat.clear()
    data = faiss.serialize_index(index).tobytes()
    _add(index, sample, np.arange(len(sample)))
    # A stored vector lies among its own neighbours, and would pass with one probe. A picture from elsewhere does not.
    blends = sample[random.integers(len(sample), size=(_TRIALS, 2))].astype(np.float32).mean(axis=1)
    trials = blends if foreign is None else np.ascontiguousarray(foreign[::3], np.float32)
    return Quantizer(data, {"type": kind, "lists": lists, **_tuned(index, sample, trials, recall)})


def encoded(quantizer: bytes, parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> bytes:
    """Return the segment of some vectors and their ids."""
    index = _loaded(quantizer)
    for vectors, ids in parts:
        _add(index, vectors, ids)
    return faiss.serialize_index(index).tobytes()


def merged(segments: Iterable[bytes]) -> bytes:
    """Return one segment for several of the same quantizer."""
    indexes = map(_loaded, segments)
    first = next(indexes)
    for other in indexes:
        first.merge_from(other, 0)
    return faiss.serialize_index(first).tobytes()


class Segments:
    """Memory-mapped segments of one quantizer. A query is assigned to its lists once, for all of them."""

    def __init__(self, folder: Folder, files: Sequence[File]) -> None:
        self._indexes = [open_index(folder, file) for file in files]
        self._inverted = [faiss.extract_index_ivf(index) for index in self._indexes]
        self._lists, self._probes = int(files[0].notes["lists"] or 0), int(files[0].notes["probes"] or 0)

    def nearest(self, query: np.ndarray, count: int, widening: float = 1) -> np.ndarray:
        """Return the ids of the nearest codes, in so many times the usual number of lists."""
        point = _reduced(self._indexes[0], query[None])
        probes = min(round(self._probes * widening), self._lists)
        near, lists = self._inverted[0].quantizer.search(point, probes)
        distances = np.empty((len(self._inverted), count), np.float32)
        ids, parameters = np.empty(distances.shape, np.int64), faiss.SearchParametersIVF(nprobe=probes)
        for number, inverted in enumerate(self._inverted):
            x, *rest = map(faiss.swig_ptr, (point, lists, near, distances[number], ids[number]))
            inverted.search_preassigned_c(1, x, count, *rest, False, parameters)
        best = ids[0] if len(ids) == 1 else ids.ravel()[np.argpartition(distances.ravel(), count)[:count]]
        return best[best >= 0]


def open_index(folder: Folder, file: File) -> faiss.Index:
    try:
        return mirror.mapped(folder, file, lambda path: faiss.read_index(path, faiss.IO_FLAG_MMAP_IFC))
    except RuntimeError:
        raise folder.damage(file, "damaged") from None


def as_float32(vectors: np.ndarray) -> np.ndarray:
    """Convert from half precision, several times as fast as numpy does."""
    halves = np.ascontiguousarray(vectors, np.float16)
    return faiss.ScalarQuantizer(halves.shape[1], faiss.ScalarQuantizer.QT_fp16).decode(halves.view(np.uint8))


def _projections(points: np.ndarray, queries: np.ndarray, width: int) -> faiss.LinearTransform:
    """Return a map to two short vectors, one for a stored point and one for a query, that keep their product best.

    It is PCA under the metric of the queries' second moments (Tepper et al., 2024). A query comes out hundreds
    of times as long as a point, so the nearest point is the one of the largest product, and the codes stay Euclidean.
    """
    size = points.shape[1]
    variances, axes = np.linalg.eigh(queries.T @ queries / len(queries) + np.eye(size) / size)
    root, inverse_root = (axes * variances**power @ axes.T for power in (0.5, -0.5))
    basis = np.linalg.eigh(root @ np.cov(points.T) @ root)[1][:, -width:].T
    of_points, transform = basis @ root, faiss.LinearTransform(size, 2 * width, True)
    matrix, shift = np.vstack([of_points, basis @ inverse_root]), np.r_[-of_points @ points.mean(axis=0), [0] * width]
    faiss.copy_array_to_vector(matrix.astype(np.float32).ravel(), transform.A)
    faiss.copy_array_to_vector(shift.astype(np.float32), transform.b)
    transform.is_trained = True
    return transform


def _reduced(index: faiss.Index, queries: np.ndarray) -> np.ndarray:
    """Return queries as the index's inverted lists take them."""
    if not isinstance(index, faiss.IndexPreTransform):
        return queries
    return np.ascontiguousarray(index.chain.at(0).apply(queries)[:, -index.index.d :])


def _loaded(data: bytes) -> faiss.Index:
    return faiss.deserialize_index(np.frombuffer(data, np.uint8))


def _add(index: faiss.Index, vectors: np.ndarray, ids: np.ndarray) -> None:
    for start in range(0, len(ids), _CHUNK):
        index.add_with_ids(as_float32(vectors[start : start + _CHUNK]), ids[start : start + _CHUNK])


def _tuned(index: faiss.Index, sample: np.ndarray, trials: np.ndarray, recall: float) -> Notes:
    """Return the fewest candidates, and then the fewest lists, that find this share of the exact nearest neighbours."""
    inverted, points = faiss.extract_index_ivf(index), _reduced(index, trials)
    lists, exact = inverted.nlist, faiss.ResultHeap(len(trials), _DEPTH)
    for start in range(0, len(sample), _CHUNK):
        squares, rows = faiss.knn(trials, as_float32(sample[start : start + _CHUNK]), _DEPTH)
        exact.add_result(squares, rows + start)
    exact.finalize()
    limits = exact.D[:, -1:] * 1.0001  # by distance, as a corpus may hold the same picture many times

    def found(probes: int, rescored: int) -> float:
        rows = inverted.search(points, rescored, params=faiss.SearchParametersIVF(nprobe=probes))[1]
        squares = [
            np.square(as_float32(sample[own]) - trial).sum(axis=1) for own, trial in zip(rows, trials, strict=True)
        ]
        return float(np.sum((squares <= limits) & (rows >= 0), axis=1).clip(max=_DEPTH).mean() / _DEPTH)

    rescored = next((count for count in _RESCORED if found(lists, count) >= (3 + recall) / 4), _RESCORED[-1])
    probes, goal = min(4, lists), min(recall, recall * found(lists, rescored) + 0.005)
    while (reached := found(probes, rescored)) < goal and probes < lists:
        probes = min(round(probes * 1.2), lists)
    return {"probes": probes, "rescored": rescored, "recall": round(reached, 4)}
