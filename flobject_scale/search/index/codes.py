"""An index's short codes, in FAISS. One coarse quantizer serves the store, and the codes are kept in a few segments."""

from collections.abc import Iterable
from typing import NamedTuple

import faiss
import numpy as np

from flobject_scale.store.folder import Notes
from flobject_scale.store.index_files import COMPACT_BYTES

ROW_BITS = 20  # a vector's id is its block's first serial, and then its row there
_POINTS_PER_LIST = 40  # training points for each k-means centroid
_MOST_LISTS = 2**14
_LEAST_SAMPLE = 100_000  # vectors
_CHUNK = 16_384  # vectors that are converted to float32 at once

_TRIAL_QUERIES = 200  # queries that tuning measures recall with
_RECALL_NEIGHBOURS = 10  # recall is the share of this many nearest vectors that a search finds
_TIE = 1.0001  # a squared distance within this factor of another counts as equal
_CANDIDATE_COUNTS = (40, 80, 160, 320, 640)  # the numbers of candidates to try, whose exact distances decide
_LEAST_PROBES = 4
_PROBE_GROWTH = 1.2
_RECALL_SLACK = 0.005  # a loss through the codes that does not lower the goal


class Quantizer(NamedTuple):
    data: bytes  # a trained index with nothing in it
    notes: Notes


def lists_for(rows: int) -> int:
    """Return the number of inverted lists for a corpus of this many vectors."""
    return max(min(round(2 * rows**0.5), rows // _POINTS_PER_LIST, _MOST_LISTS), 1)


def sample_size(rows: int) -> int:
    """Return how many of a corpus's vectors the quantizer is trained and tuned on."""
    return min(max(lists_for(rows) * _POINTS_PER_LIST, _LEAST_SAMPLE), rows)


def train(sample: np.ndarray, rows: int, kind: str, recall: float, foreign: np.ndarray | None = None) -> Quantizer:
    """Train the IVF quantizer for a corpus of `rows` vectors, and tune its search to reach `recall` on the sample.

    Args:
        sample: (n, d) float16 vectors of the corpus.
        kind: the setting `index.type`. "compact" shortens the vectors before they are coded.
        foreign: (m, d) typical queries, if they are unlike the corpus, as texts are. A third are held out for tuning.
    """
    random = np.random.default_rng(0)
    lists = min(lists_for(rows), max(len(sample) // _POINTS_PER_LIST, 1))
    training_rows = np.sort(random.permutation(len(sample))[: lists * _POINTS_PER_LIST])
    points = as_float32(sample[training_rows])
    dimensions = sample.shape[1]
    code_bytes = min(dimensions, COMPACT_BYTES) if kind == "compact" else dimensions

    if foreign is None:
        index = _trained_index(points, lists, code_bytes)
        # A stored vector would be too easy a query to tune with, so each trial query is the mean of two random ones.
        pairs = sample[random.integers(len(sample), size=(_TRIAL_QUERIES, 2))]
        trials = pairs.astype(np.float32).mean(axis=1)
    else:
        held_out = np.s_[::3]  # every third query
        index = _trained_index_for_queries(points, np.delete(foreign, held_out, axis=0), lists, code_bytes)
        trials = np.ascontiguousarray(foreign[held_out], np.float32)

    del points  # the largest array by far
    data = faiss.serialize_index(index).tobytes()  # before the sample is added, which is only for tuning
    _add(index, sample, np.arange(len(sample)))
    return Quantizer(data, {"type": kind, "lists": lists, **_tuned(index, sample, trials, recall)})


def encoded(quantizer: bytes, parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> bytes:
    """Code vectors with a quantizer, and return the segment's file. Each part is (n, d) vectors and their (n,) ids."""
    index = loaded(quantizer)
    for vectors, ids in parts:
        _add(index, vectors, ids)
    return faiss.serialize_index(index).tobytes()


def merged(segments: Iterable[bytes]) -> bytes:
    """Merge the files of several segments of one quantizer into one file."""
    indexes = map(loaded, segments)
    first = next(indexes)
    for other in indexes:
        first.merge_from(other, 0)
    return faiss.serialize_index(first).tobytes()


def as_float32(vectors: np.ndarray) -> np.ndarray:
    """Convert (n, d) vectors from half precision, several times as fast as numpy does."""
    halves = np.ascontiguousarray(vectors, np.float16)
    return faiss.ScalarQuantizer(halves.shape[1], faiss.ScalarQuantizer.QT_fp16).decode(halves.view(np.uint8))


def _trained_index(points: np.ndarray, lists: int, code_bytes: int) -> faiss.Index:
    """Train an empty IVF index of 8-bit codes on (n, d) points. PCA comes first if a code has fewer than d bytes."""
    dimensions = points.shape[1]
    is_reduced = code_bytes < dimensions
    reduction = f"PCA{code_bytes}," if is_reduced else ""
    index = faiss.index_factory(dimensions, f"{reduction}IVF{lists},SQ8")
    _fit(index, points)
    if is_reduced:  # only training needs the full basis, and every segment would load a copy of it
        faiss.downcast_VectorTransform(index.chain.at(0)).PCAMat.clear()
    return index


def _trained_index_for_queries(points: np.ndarray, queries: np.ndarray, lists: int, code_bytes: int) -> faiss.Index:
    """Train an empty IVF index of 8-bit codes on (n, d) points, to be searched by queries that are unlike them.

    In place of PCA, vectors are shortened by a projection that suits these (m, d) typical queries.
    """
    inverted = faiss.index_factory(code_bytes, f"IVF{lists},SQ8")
    # The projection has two halves. Stored vectors keep the first, and `reduced` takes the second for a query.
    first_half = faiss.RemapDimensionsTransform(2 * code_bytes, code_bytes, False)
    index = faiss.IndexPreTransform(first_half, inverted)
    index.prepend_transform(_projections(points, queries, code_bytes))
    _fit(index, points)
    return index


def _fit(index: faiss.Index, points: np.ndarray) -> None:
    """Train an IVF index on (n, d) points: its transforms, the centroids of its lists, and then its codes."""
    from flobject_scale.search.index.centroids import fit_centroids  # it loads SciPy, which no search needs

    transformed = points
    if isinstance(index, faiss.IndexPreTransform):
        for transform in map(index.chain.at, range(index.chain.size())):
            if not transform.is_trained:
                transform.train(transformed)
            transformed = transform.apply(transformed)
    inverted = faiss.extract_index_ivf(index)
    inverted.quantizer.add(fit_centroids(transformed, inverted.nlist))
    index.train(points)  # FAISS keeps the transforms and centroids that it is given


def _projections(points: np.ndarray, queries: np.ndarray, width: int) -> faiss.LinearTransform:
    """Fit two projections to `width` dimensions that best keep the dot products of (n, d) points and (m, d) queries.

    The transform gives both side by side: the one for a stored point, and then the one for a query.
    It is PCA under the metric of the queries' second moments (Tepper et al., 2024). A query comes out hundreds
    of times as long as a point, so the nearest point is the one of the largest product, and the codes stay Euclidean.
    """
    dimensions = points.shape[1]
    second_moments = queries.T @ queries / len(queries) + np.eye(dimensions) / dimensions  # with a ridge
    variances, axes = np.linalg.eigh(second_moments)
    root = (axes * variances**0.5) @ axes.T
    inverse_root = (axes * variances**-0.5) @ axes.T
    _, components = np.linalg.eigh(root @ np.cov(points.T) @ root)
    basis = components[:, -width:].T  # (width, d), of the largest eigenvalues

    point_projection = basis @ root
    query_projection = basis @ inverse_root
    matrix = np.vstack([point_projection, query_projection])
    shift = np.concatenate([-point_projection @ points.mean(axis=0), np.zeros(width)])  # only points are centred

    transform = faiss.LinearTransform(dimensions, 2 * width, True)
    faiss.copy_array_to_vector(matrix.astype(np.float32).ravel(), transform.A)
    faiss.copy_array_to_vector(shift.astype(np.float32), transform.b)
    transform.is_trained = True
    return transform


def reduced(index: faiss.Index, queries: np.ndarray) -> np.ndarray:
    """Project (n, d) queries into the space of the index's inverted lists."""
    if not isinstance(index, faiss.IndexPreTransform):
        return queries
    projected = index.chain.at(0).apply(queries)
    # The last columns are all of PCA's output, or the query's half of `_projections`.
    return np.ascontiguousarray(projected[:, -index.index.d :])


def loaded(data: bytes) -> faiss.Index:
    """Parse a quantizer's or a segment's file."""
    return faiss.deserialize_index(np.frombuffer(data, np.uint8))


def _add(index: faiss.Index, vectors: np.ndarray, ids: np.ndarray) -> None:
    """Add (n, d) float16 vectors to an index, a chunk at a time to bound the memory."""
    for start in range(0, len(ids), _CHUNK):
        index.add_with_ids(as_float32(vectors[start : start + _CHUNK]), ids[start : start + _CHUNK])


def _tuned(index: faiss.Index, sample: np.ndarray, trials: np.ndarray, recall: float) -> Notes:
    """Choose the fewest candidates to rescore, and then the fewest lists to probe, that reach `recall`.

    The index holds the (n, d) `sample`, by row number. `trials` are the (m, d) queries to measure with. Return both
    numbers and the recall reached, as notes for the quantizer's file.
    """
    inverted = faiss.extract_index_ivf(index)
    lists = inverted.nlist
    reduced_trials = reduced(index, trials)
    # Recall goes by distance and not by row, as a corpus may hold the same picture many times.
    neighbour_radii = _last_neighbour_distances(sample, trials) * _TIE

    def recall_with(probes: int, rescored: int) -> float:
        """Return the share of the trials' true neighbours that are among the candidates of such a search."""
        _, candidates = inverted.search(reduced_trials, rescored, params=faiss.SearchParametersIVF(nprobe=probes))
        squared_distances = [
            np.square(as_float32(sample[rows]) - trial).sum(axis=1)
            for rows, trial in zip(candidates, trials, strict=True)
        ]
        is_neighbour = (squared_distances <= neighbour_radii) & (candidates >= 0)
        return float(is_neighbour.sum(axis=1).clip(max=_RECALL_NEIGHBOURS).mean() / _RECALL_NEIGHBOURS)

    # With all lists probed, a neighbour is missed only because the codes are coarse. That may use up a quarter of
    # the allowed loss: this is 1 - (1 - recall) / 4.
    goal_of_codes = (3 + recall) / 4
    rescored = next(
        (count for count in _CANDIDATE_COUNTS if recall_with(lists, count) >= goal_of_codes), _CANDIDATE_COUNTS[-1]
    )

    # If even all lists miss many neighbours, aim at the same share of what they find.
    goal = min(recall, recall * recall_with(lists, rescored) + _RECALL_SLACK)
    probes = min(_LEAST_PROBES, lists)
    reached = recall_with(probes, rescored)
    while reached < goal and probes < lists:
        probes = min(round(probes * _PROBE_GROWTH), lists)
        reached = recall_with(probes, rescored)
    return {"probes": probes, "rescored": rescored, "recall": round(reached, 4)}


def _last_neighbour_distances(sample: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the (m, 1) squared distances from (m, d) queries to their furthest true neighbour, by exact search.

    A query's true neighbours are its `_RECALL_NEIGHBOURS` nearest vectors of the sample.
    """
    nearest = faiss.ResultHeap(len(queries), _RECALL_NEIGHBOURS)
    for start in range(0, len(sample), _CHUNK):
        squared_distances, rows = faiss.knn(queries, as_float32(sample[start : start + _CHUNK]), _RECALL_NEIGHBOURS)
        nearest.add_result(squared_distances, rows + start)
    nearest.finalize()
    return nearest.D[:, -1:]
