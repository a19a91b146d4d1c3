"""Each point's nearest centre, in 16-bit arithmetic, which does twice the products of float32 in one instruction."""

import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import LANES, Vec, lane_numbers, load, paired_products, splat, store, where

_LONGEST = 30_000  # a vector's length as integers; no sum of products can then leave 32 bits
_BLOCK = 4 * LANES  # centres that are scored together


def nearest_centres(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the index of each point's nearest centre, (n,) uint16, for (n, d) and (k, d) float32."""
    longest = np.sqrt(max(np.einsum("nd,nd->n", each, each).max() for each in (points, centres)))
    scale, size = np.float32(_LONGEST / max(longest, 1e-9)), points.shape[1] + points.shape[1] % 2

    def integers(vectors: np.ndarray, multiple: int) -> np.ndarray:
        result = np.zeros((len(vectors) + -len(vectors) % multiple, size), np.int16)
        result[: len(vectors), : vectors.shape[1]] = np.rint(vectors * scale)
        return result

    targets = integers(centres, _BLOCK)
    # The nearest centre has the largest p.c - |c|^2 / 2.
    offsets = -(np.einsum("kd,kd->k", targets, targets, dtype=np.int32) // 2)
    offsets[len(centres) :] = np.iinfo(np.int32).min
    blocks = np.ascontiguousarray(targets.view(np.int32).reshape(-1, _BLOCK, size // 2).swapaxes(1, 2))
    return _search(integers(points, 2).view(np.int32), blocks, offsets)[: len(points)]


@inlined
def _four(array: np.ndarray, at: int) -> tuple[Vec, Vec, Vec, Vec]:
    return load(array, at), load(array, at + LANES), load(array, at + 2 * LANES), load(array, at + 3 * LANES)


@inlined
def _added(sums: tuple[Vec, ...], centres: tuple[Vec, ...], pair: Vec) -> tuple[Vec, Vec, Vec, Vec]:
    return (
        sums[0] + paired_products(centres[0], pair),
        sums[1] + paired_products(centres[1], pair),
        sums[2] + paired_products(centres[2], pair),
        sums[3] + paired_products(centres[3], pair),
    )


@inlined
def _best(leader: tuple[Vec, Vec], sums: tuple[Vec, ...], first: int) -> tuple[Vec, Vec]:
    """Each lane's best score so far, and its centre."""
    score, number = leader
    for part in range(4):
        is_better = sums[part] > score
        score, number = (
            where(is_better, sums[part], score),
            where(is_better, lane_numbers() + first + part * LANES, number),
        )
    return score, number


@inlined
def _winner(leader: tuple[Vec, Vec], scratch: np.ndarray) -> int:
    store(scratch, 0, leader[0])
    store(scratch, LANES, leader[1])
    best = 0
    for lane in range(1, LANES):
        best = lane if scratch[lane] > scratch[best] else best
    return scratch[LANES + best]


@kernel
def _search(points: np.ndarray, blocks: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Find the nearest centres, two points to each load. Each int32 of `points` and `blocks` is two coordinates."""
    nearest, scratch, pairs = np.empty(len(points), np.uint16), np.empty(2 * LANES, np.int32), points.shape[1]
    for point in range(0, len(points), 2):
        first = second = splat(np.int32(-(2**31))), lane_numbers()
        for block in range(len(blocks)):
            ours = theirs = _four(offsets, block * _BLOCK)
            for pair in range(pairs):
                centres = _four(blocks, (block * pairs + pair) * _BLOCK)
                ours = _added(ours, centres, splat(points[point, pair]))
                theirs = _added(theirs, centres, splat(points[point + 1, pair]))
            first, second = _best(first, ours, block * _BLOCK), _best(second, theirs, block * _BLOCK)
        nearest[point], nearest[point + 1] = _winner(first, scratch), _winner(second, scratch)
    return nearest
