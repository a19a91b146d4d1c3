"""Clustering clips by their scenes, with the vectors that the store has for its frames."""

import math
import shlex
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.encoders.base import Encoder, encoder_of
from flobject_scale.encoders.encoding import stored_arrays
from flobject_scale.errors import FlobjectError
from flobject_scale.names import SCENE_KINDS
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue

NO_CLUSTER = -1

_ITERATIONS = 3  # of k-means. More would draw the centres to the common scenes, and so undo the balance

# Given distinct frame ids, it yields batches: (m,) positions among the ids, and those frames' (m, d) vectors.
VectorsOf = Callable[[pa.Array], Iterator[tuple[np.ndarray, np.ndarray]]]


def scene_vectors(catalogue: Catalogue, frame_ids: pa.Array) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Read the scene vectors of some frames, a row group at a time. A blank frame has none. No model is loaded."""
    encoder = _scene_encoder(catalogue)
    order = pc.sort_indices(frame_ids).to_numpy()
    wanted = frame_ids.take(order).to_numpy(zero_copy_only=False).astype("S")
    for shard in catalogue.shards.rows():
        frames = tables.read_columns(catalogue.folder, shard.file, ["frame_id", "blank"])
        stored = frames["frame_id"].to_numpy().astype("S")
        positions = np.searchsorted(wanted, stored).clip(max=len(wanted) - 1)
        rows = np.flatnonzero((wanted[positions] == stored) & ~frames["blank"].to_numpy())
        done = 0
        for arrays in stored_arrays(catalogue.folder, shard, encoder, rows) if len(rows) else ():
            yield order[positions[rows[done : done + len(arrays)]]], encoder.vectors(arrays).astype(np.float32)
            done += len(arrays)


def _scene_encoder(catalogue: Catalogue) -> Encoder:
    """Return the encoder of scenes whose output every shard has: by preference that of the store's feature set."""
    settings = Settings.of(catalogue.state.settings)
    for name in (settings.features.scene_kind, *SCENE_KINDS):
        for key, recipe in catalogue.state.recipes.items():
            is_whole = recipe.encoder == name and catalogue.total(key) == catalogue.shards.total()
            if is_whole and (encoder := encoder_of(catalogue.folder, recipe, settings)):
                return encoder
    command = shlex.join(["flobject", "index", "--store", catalogue.folder.uri])
    raise FlobjectError(f"--balance needs the features of every frame, and some are missing; run `{command}`")


def clusters_of(
    frame_ids: pa.ChunkedArray, examples: np.ndarray, sources: np.ndarray, count: int, vectors_of: VectorsOf
) -> np.ndarray:
    """Return each of n clips' cluster, of `count` at most, or `NO_CLUSTER` if its frame has no vector.

    `sources` numbers each clip's source. The centres are fitted to the clips in the rows `examples`, whose vectors are
    all that is held in memory.
    """
    distinct = pc.unique(frame_ids).drop_null()
    frames = pc.index_in(frame_ids, distinct).fill_null(len(distinct)).to_numpy()
    clusters = np.full(len(distinct) + 1, NO_CLUSTER)  # the last is for clips with no frame
    examples = examples[frames[examples] < len(distinct)]
    examples = examples[np.sort(np.unique(frames[examples], return_index=True)[1])]
    batches = list(vectors_of(distinct.take(frames[examples]))) if len(examples) else []
    if batches:
        positions, vectors = map(np.concatenate, zip(*batches, strict=True))
        order = np.argsort(positions)  # so that the shards' layout does not matter
        centres = _centres(vectors[order], sources[examples[positions[order]]], count)
        for positions, vectors in vectors_of(distinct):
            clusters[positions] = _nearest(vectors, centres)
    return clusters[frames]


def _centres(points: np.ndarray, sources: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` centres that cover (n, d) points evenly, however dense those are.

    Each starts at the point that is farthest from those before it. No source starts more than its portion, or a video
    with many different scenes would own most clusters.
    """
    portion = math.ceil(count / len(np.unique(sources)))
    squares = np.einsum("nd,nd->n", points, points)
    distances = np.full(len(points), np.inf)  # squared, to the nearest centre
    chosen: list[int] = []
    while len(chosen) < count and distances.max() > 1e-4:
        row = int(distances.argmax())
        chosen.append(row)
        distances = np.minimum(distances, squares + squares[row] - 2 * (points @ points[row]))
        if (sources[chosen] == sources[row]).sum() == portion:
            distances[sources == sources[row]] = 0
    centres = points[chosen]
    for _ in range(_ITERATIONS):
        nearest = _nearest(points, centres)
        centres = np.stack([points[nearest == cluster].mean(axis=0) for cluster in np.unique(nearest)])
    return centres


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return (np.einsum("kd,kd->k", centres, centres) - 2 * (points @ centres.T)).argmin(axis=1)
