"""Each point's nearest centre, in 16-bit arithmetic, which does twice the products of float32 in one instruction."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import LANES, Typed, Vec, Vector, store, where

_LONGEST = 30_000  # a vector's length as integers; no sum of products can then leave 32 bits
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_LANES = 2 * LANES if "+avx512bw" in _FEATURES else LANES
_BLOCK = 4 * _LANES  # centres that are scored together
_TILE = 64  # points that meet a block while it is in the nearest cache


def nearest_centres(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the index of each point's nearest centre, (n,) uint16, for (n, d) and (k, d) float32."""
    longest = np.sqrt(max(np.einsum("nd,nd->n", each, each).max() for each in (points, centres)))
    scale = np.float32(_LONGEST / max(longest, 1e-9))
    targets = _integers(centres, scale, _BLOCK)
    # The nearest centre has the largest p.c - |c|^2 / 2.
    offsets = -(np.einsum("kd,kd->k", targets, targets, dtype=np.int32) // 2)
    offsets[len(centres) :] = np.iinfo(np.int32).min
    blocks = np.ascontiguousarray(targets.view(np.int32).reshape(-1, _BLOCK, targets.shape[1] // 2).swapaxes(1, 2))
    return _search(_integers(points, scale, 2).view(np.int32), _aligned(blocks), offsets)[: len(points)]


@kernel
def cluster_means(points: np.ndarray, nearest: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of each centre's points, or zeros, and how many it has."""
    sums, members = np.zeros((size, points.shape[1])), np.zeros(size, np.int64)
    for point, centre in enumerate(nearest):
        members[centre] += 1
        for axis in range(points.shape[1]):
            sums[centre, axis] += points[point, axis]
    return (sums / np.maximum(members, 1).reshape(-1, 1)).astype(np.float32), members


def _aligned(blocks: np.ndarray) -> np.ndarray:
    """Return a copy that starts on a cache line, so that no load spans two."""
    room = np.empty(blocks.size + 16, np.int32)
    copy = room[-room.ctypes.data % 64 // 4 :][: blocks.size].reshape(blocks.shape)
    copy[:] = blocks
    return copy


@kernel
def _integers(vectors: np.ndarray, scale: np.float32, multiple: int) -> np.ndarray:
    """Scale and round, with zeros up to a multiple of rows and an even number of columns."""
    count, size = vectors.shape
    result = np.zeros((count + -count % multiple, size + size % 2), np.int16)
    for row in range(count):
        for axis in range(size):
            result[row, axis] = np.int32(np.rint(vectors[row, axis] * scale))
    return result


@intrinsic
def _load(_: Any, array: Any, offset: Any) -> Typed:
    """The widest vector of int32 that this processor multiplies."""
    vector = Vector(types.int32, _LANES)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        return builder.load(builder.bitcast(address, context.get_value_type(vector).as_pointer()), align=4)

    return vector(array, types.intp), build


@intrinsic
def _products(_: Any, vector: Any, pair: Any) -> Typed:
    """Each lane holds two int16, and so does the scalar. Returns each lane's sum of products with the scalar's."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def picked(value: Any, lanes: Any) -> Any:
            return builder.shuffle_vector(value, value, ir.Constant(ir.VectorType(pair_type, len(lanes)), list(lanes)))

        pair_type, count = args[1].type, 2 * vector.lanes
        halves, wide = ir.VectorType(ir.IntType(16), count), ir.VectorType(pair_type, count)
        pairs = picked(builder.insert_element(args[0], args[1], pair_type(0)), [0] * vector.lanes)
        products = builder.mul(*(builder.sext(builder.bitcast(each, halves), wide) for each in (args[0], pairs)))
        return builder.add(*(picked(products, range(start, count, 2)) for start in (0, 1)))

    return vector(vector, types.int32), build


@inlined
def _four(array: np.ndarray, at: int) -> tuple[Vec, Vec, Vec, Vec]:
    return _load(array, at), _load(array, at + _LANES), _load(array, at + 2 * _LANES), _load(array, at + 3 * _LANES)


@inlined
def _added(sums: tuple[Vec, ...], centres: tuple[Vec, ...], pair: int) -> tuple[Vec, Vec, Vec, Vec]:
    return (
        sums[0] + _products(centres[0], pair),
        sums[1] + _products(centres[1], pair),
        sums[2] + _products(centres[2], pair),
        sums[3] + _products(centres[3], pair),
    )


@inlined
def _advance(leaders: np.ndarray, point: int, sums: tuple[Vec, ...], first: int) -> None:
    """Update each lane's best score for a point, and the first centre of the vector that it was in."""
    at = 2 * _LANES * point
    score, number = _load(leaders, at), _load(leaders, at + _LANES)
    for part in range(4):
        is_better = sums[part] > score
        score, number = where(is_better, sums[part], score), where(is_better, first + part * _LANES, number)
    store(leaders, at, score)
    store(leaders, at + _LANES, number)


@inlined
def _winner(leaders: np.ndarray, point: int) -> int:
    """The centre of a point's best score. A tie goes to the lowest, whatever the number of lanes."""
    best = -(2**62)
    for lane in range(_LANES):
        best = max(best, (np.int64(leaders[point, 0, lane]) << 16) - leaders[point, 1, lane] - lane)
    return -best & 0xFFFF


@kernel
def _search(points: np.ndarray, blocks: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Find the nearest centres, two points to each load. Each int32 of `points` and `blocks` is two coordinates."""
    nearest, leaders = np.empty(len(points), np.uint16), np.empty((_TILE, 2, _LANES), np.int32)
    pairs = points.shape[1]
    for start in range(0, len(points), _TILE):
        tile = points[start : start + _TILE]
        leaders[:, 0], leaders[:, 1] = -(2**31), 0
        for block in range(len(blocks)):
            for point in range(0, len(tile), 2):
                ours = theirs = _four(offsets, block * _BLOCK)
                for pair in range(pairs):
                    centres = _four(blocks, (block * pairs + pair) * _BLOCK)
                    ours = _added(ours, centres, tile[np.uintp(point), pair])
                    theirs = _added(theirs, centres, tile[np.uintp(point + 1), pair])
                _advance(leaders, point, ours, block * _BLOCK)
                _advance(leaders, point + 1, theirs, block * _BLOCK)
        for point in range(len(tile)):
            nearest[start + point] = _winner(leaders, point)
    return nearest
