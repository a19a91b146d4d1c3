"""The flow half of the sampler: Student-t densities for eight images at once, one image a lane."""

from typing import NamedTuple

import numpy as np

from flobject_scale.jit import inlined
from flobject_scale.simd import LANES, Vec, convert, load, splat, sqrt, store, view, where

MOMENTS = 6  # sums of 1, x, y, xx, xy, yy over a component's flow vectors
NO_FLOW = -1


class Motion(NamedTuple):
    flow: np.ndarray  # (steps, 2, 8) float32
    components: np.ndarray  # (steps, 8) int32
    moments: np.ndarray  # (L, 6, 8) float64, the prior's included
    density: np.ndarray  # (L, 8) float32
    scratch: np.ndarray  # (L, 8) float32
    nu_offset: tuple[float, ...]  # (L,): nu - kappa, which data does not change


@inlined
def add(array: np.ndarray, offset: int, amount: Vec) -> None:
    store(array, offset, load(array, offset) + amount)


@inlined
def observe(motion: Motion, step: int, sign: float) -> None:
    """Add each lane's token to its component's moments, or take it out."""
    x = convert(load(motion.flow, 2 * step * LANES), np.float64)
    y = convert(load(motion.flow, (2 * step + 1) * LANES), np.float64)
    moments = motion.moments
    for component in range(len(moments)):  # left rolled: unrolled, it runs out of registers
        weight = where(load(motion.components, step * LANES) == component, splat(sign), 0.0)
        at = component * MOMENTS * LANES
        add(moments, at, weight)
        add(moments, at + LANES, weight * x)
        add(moments, at + 2 * LANES, weight * y)
        add(moments, at + 3 * LANES, weight * x * x)
        add(moments, at + 4 * LANES, weight * x * y)
        add(moments, at + 5 * LANES, weight * y * y)


@inlined
def predict(motion: Motion, step: int) -> None:
    """Each component's Student-t density at each lane's flow, up to a factor that the lane's components share."""
    x = convert(load(motion.flow, 2 * step * LANES), np.float64)
    y = convert(load(motion.flow, (2 * step + 1) * LANES), np.float64)
    moments, exponents, density = motion.moments, motion.scratch, motion.density
    peak = splat(np.float32(-np.inf))
    for component in range(len(motion.nu_offset)):
        at = component * MOMENTS * LANES
        kappa, sum_x, sum_y = load(moments, at), load(moments, at + LANES), load(moments, at + 2 * LANES)
        # Lambda and the distance from the mean, both times kappa: the float64 part needs no division.
        xx = load(moments, at + 3 * LANES) * kappa - sum_x * sum_x
        xy = load(moments, at + 4 * LANES) * kappa - sum_x * sum_y
        yy = load(moments, at + 5 * LANES) * kappa - sum_y * sum_y
        dx, dy = x * kappa - sum_x, y * kappa - sum_y
        determinant = convert(xx * yy - xy * xy, np.float32)
        distance = convert(yy * dx * dx - 2.0 * xy * dx * dy + xx * dy * dy, np.float32)
        nu, k = convert(kappa + motion.nu_offset[component], np.float32), convert(kappa, np.float32)
        inverse = 1.0 / (determinant * (k + 1.0))
        exponent = _log1p(distance * inverse) * (nu + 1.0) * -0.5
        peak = where(exponent > peak, exponent, peak)
        store(exponents, component * LANES, exponent)
        store(density, component * LANES, (nu - 1.0) * k * k * inverse * sqrt(determinant))
    for component in range(len(motion.nu_offset)):
        at = component * LANES
        store(density, at, load(density, at) * _exp(load(exponents, at) - peak))


@inlined
def _log1p(x: Vec) -> Vec:
    """For x >= 0, accurate for tiny x too: the anchor raises the result to a power of thousands."""
    bits = view(x + 1.0, np.int32)
    exponent = (bits - 0x3F3504F3) >> 23  # leaves a mantissa within [sqrt(1/2), sqrt(2))
    rest = where(exponent == 0, x, view(bits - (exponent << 23), np.float32) - 1.0)
    s = rest / (rest + 2.0)
    s2 = s * s
    return convert(exponent, np.float32) * 0.6931471805599453 + s * (2.0 + s2 * (2 / 3 + s2 * (2 / 5 + s2 * (2 / 7))))


@inlined
def _exp(x: Vec) -> Vec:
    """For x <= 0, with a floor that keeps later products clear of slow subnormal numbers."""
    x = where(x > -40.0, x, -40.0)
    twos = convert(x * 1.4426950408889634 - 0.5, np.int32)
    r = x - convert(twos, np.float32) * 0.6931471805599453
    series = 1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return view(view(series, np.int32) + (twos << 23), np.float32)
