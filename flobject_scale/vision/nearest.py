"""Each point's nearest centre, in 16-bit arithmetic, which does twice the products of float32 in one instruction.

The nearest centre c to a point p is the one with the highest *score*, p.c - |c|^2 / 2. In the kernel an int32 holds a
*pair* of int16 coordinates, a vector holds one pair of each of several centres, and four vectors make a *block*.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import LANES, Typed, Vec, Vector, shuffle, store, where

_LONGEST = 30_000  # a vector's length as integers; no sum of products can then leave 32 bits
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_LANES = 2 * LANES if "+avx512bw" in _FEATURES else LANES
_BLOCK = 4 * _LANES  # centres that are scored together
_TILE = 64  # points that meet a block while it is in the nearest cache
_CACHE_LINE = 64  # bytes


def nearest_centres(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the index of each point's nearest centre, (n,) uint16, for (n, d) and (k, d) float32.

    It works in int16, which is twice as fast as float32. The nearest centre c to a point p has the highest p.c - |c|^2
    / 2, and the second term is the centre's bias.
    """
    longest = np.sqrt(max(np.einsum("nd,nd->n", vectors, vectors).max() for vectors in (points, centres)))
    scale = np.float32(_LONGEST / max(longest, 1e-9))
    integer_centres = _as_int16(centres, scale, _BLOCK)
    biases = -(np.einsum("kd,kd->k", integer_centres, integer_centres, dtype=np.int32) // 2)
    biases[len(centres) :] = np.iinfo(np.int32).min  # padding never wins
    # The kernel reads two int16 coordinates as one int32, and takes the centres in blocks.
    centre_pairs = integer_centres.view(np.int32)
    blocks = centre_pairs.reshape(-1, _BLOCK, centre_pairs.shape[1]).swapaxes(1, 2)
    point_pairs = _as_int16(points, scale, 2).view(np.int32)
    return _search(point_pairs, _aligned_copy(blocks), biases)[: len(points)]


def _as_int16(vectors: np.ndarray, scale: np.float32, multiple: int) -> np.ndarray:
    """Scale and round (n, d) vectors to int16. Zeros pad them to a multiple of rows, and to an even d."""
    count, size = vectors.shape
    integers = np.zeros((count + -count % multiple, size + size % 2), np.int16)
    np.rint(vectors * scale, out=integers[:count, :size], casting="unsafe")
    return integers


def _aligned_copy(values: np.ndarray) -> np.ndarray:
    """Return a contiguous copy that starts on a cache line, so that no load spans two."""
    buffer = np.empty(values.nbytes + _CACHE_LINE, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE
    copy = buffer[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[:] = values
    return copy


@intrinsic
def _load(_: Any, array: Any, offset: Any) -> Typed:
    """Load int32 from a flat offset, like `simd.load`, but sixteen of them on a processor with AVX-512."""
    vector = Vector(types.int32, _LANES)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        return builder.load(builder.bitcast(address, context.get_value_type(vector).as_pointer()), align=4)

    return vector(array, types.intp), build


@intrinsic
def _dot_pairs(_: Any, vector: Any, pair: Any) -> Typed:
    """Return the dot product of each lane's two int16 with the two in a scalar. On x86 this is one `pmaddwd`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes, scalar = args
        count = 2 * vector.lanes
        as_int16 = ir.VectorType(ir.IntType(16), count)
        as_int32 = ir.VectorType(ir.IntType(32), count)
        in_first_lane = builder.insert_element(lanes, scalar, scalar.type(0))
        in_every_lane = shuffle(builder, in_first_lane, in_first_lane, [0] * vector.lanes)
        left, right = (builder.sext(builder.bitcast(value, as_int16), as_int32) for value in (lanes, in_every_lane))
        products = builder.mul(left, right)
        even, odd = (shuffle(builder, products, products, range(start, count, 2)) for start in (0, 1))
        return builder.add(even, odd)

    return vector(vector, types.int32), build


@inlined
def _load_block(array: np.ndarray, at: int) -> tuple[Vec, Vec, Vec, Vec]:
    """Load four consecutive vectors from a flat offset: one int32 for each centre of a block."""
    return _load(array, at), _load(array, at + _LANES), _load(array, at + 2 * _LANES), _load(array, at + 3 * _LANES)


@inlined
def _add_products(scores: tuple[Vec, ...], centres: tuple[Vec, ...], pair: int) -> tuple[Vec, Vec, Vec, Vec]:
    """Return a block's scores plus the dot products of one pair of a point's coordinates with the centres' pairs."""
    return (
        scores[0] + _dot_pairs(centres[0], pair),
        scores[1] + _dot_pairs(centres[1], pair),
        scores[2] + _dot_pairs(centres[2], pair),
        scores[3] + _dot_pairs(centres[3], pair),
    )


@inlined
def _keep_best(best: np.ndarray, point: int, scores: tuple[Vec, ...], first_centre: int) -> None:
    """Merge a block's scores into a point's running best, lane by lane.

    `best` is (points, 2, lanes): each lane's highest score so far, and the first centre of the vector that had it.
    """
    at = 2 * _LANES * point
    best_score = _load(best, at)
    best_start = _load(best, at + _LANES)
    for vector in range(4):
        is_better = scores[vector] > best_score
        best_score = where(is_better, scores[vector], best_score)
        best_start = where(is_better, first_centre + vector * _LANES, best_start)
    store(best, at, best_score)
    store(best, at + _LANES, best_start)


@inlined
def _best_centre(best: np.ndarray, point: int) -> int:
    """Return the centre with a point's highest score, over all lanes of `_keep_best`. A tie goes to the lowest."""
    highest = -(2**62)
    for lane in range(_LANES):
        centre = best[point, 1, lane] + lane
        # The score goes in the high bits, and minus the centre in the low 16, so one maximum finds both.
        highest = max(highest, (np.int64(best[point, 0, lane]) << 16) - centre)
    return -highest & 0xFFFF


@kernel
def _search(points: np.ndarray, blocks: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """Return each point's centre of highest score, (n,) uint16, by comparing it with all of them.

    Args:
        points: (n, pairs) int32, each a pair of int16 coordinates. n is even, as two points share each load of centres.
        blocks: (blocks, pairs, _BLOCK) int32, the centres.
        biases: (blocks * _BLOCK,) int32, each centre's -|c|^2 / 2.
    """
    pairs = points.shape[1]
    nearest = np.empty(len(points), np.uint16)
    best = np.empty((_TILE, 2, _LANES), np.int32)
    for start in range(0, len(points), _TILE):
        tile = points[start : start + _TILE]
        best[:, 0] = -(2**31)
        best[:, 1] = 0
        for block in range(len(blocks)):
            for point in range(0, len(tile), 2):
                even_scores = odd_scores = _load_block(biases, block * _BLOCK)
                for pair in range(pairs):
                    centres = _load_block(blocks, (block * pairs + pair) * _BLOCK)
                    even_scores = _add_products(even_scores, centres, tile[np.uintp(point), pair])
                    odd_scores = _add_products(odd_scores, centres, tile[np.uintp(point + 1), pair])
                _keep_best(best, point, even_scores, block * _BLOCK)
                _keep_best(best, point + 1, odd_scores, block * _BLOCK)
        for point in range(len(tile)):
            nearest[start + point] = _best_centre(best, point)
    return nearest
