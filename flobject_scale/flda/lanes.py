"""The flow half of the sampler: Student-t densities for eight images at once, one image a lane.

Most tokens keep their component. So a token is never taken out of its component's moments to be weighed: the density
without it follows from the full moments in closed form, and they change only when a token does move.
"""

from typing import NamedTuple

import numpy as np

from flobject_scale.jit import inlined
from flobject_scale.simd import LANES, Vec, convert, load, splat, store, view, where

MOMENTS = 6  # sums of 1, x, y, xx, xy, yy over a component's flow vectors
NO_FLOW = -1

# A component's density at v is `factor * (1 + stretch * q) ** power`, with q = (v - mean)' inverse(Lambda) (v - mean).
# The last three numbers come twice: for a token outside the component, and for one of its own.
_MEAN_X, _MEAN_Y, _XX, _XY, _YY, _FACTOR, _STRETCH, _POWER = range(8)
_OWN = 3
SHAPE = 11


class Motion(NamedTuple):
    flow: np.ndarray  # (steps, 2, 8) float32
    components: np.ndarray  # (steps, 8) int32
    moments: np.ndarray  # (8, L, 6) float64, the prior's included
    shapes: np.ndarray  # (L, SHAPE, 8) float32
    density: np.ndarray  # (L, 8) float32
    scratch: np.ndarray  # (L, 8) float32
    nu_offset: tuple[float, ...]  # (L,): nu - kappa, which data does not change


@inlined
def observe(motion: Motion, lane: int, component: int, step: int, sign: float) -> None:
    """Add a token to a component's moments, or take it out."""
    x, y = (
        np.float64(motion.flow.flat[2 * step * LANES + lane]),
        np.float64(motion.flow.flat[(2 * step + 1) * LANES + lane]),
    )
    moments, at = motion.moments.flat, (lane * len(motion.nu_offset) + component) * MOMENTS
    moments[at] += sign
    if x or y:
        moments[at + 1] += sign * x
        moments[at + 2] += sign * y
        moments[at + 3] += sign * x * x
        moments[at + 4] += sign * x * y
        moments[at + 5] += sign * y * y


@inlined
def reshape(motion: Motion, lane: int, component: int) -> None:
    """Bring a component's density up to date with its moments."""
    moments, at = motion.moments.flat, (lane * len(motion.nu_offset) + component) * MOMENTS
    kappa = moments[at]
    nu, mean_x, mean_y = kappa + motion.nu_offset[component], moments[at + 1] / kappa, moments[at + 2] / kappa
    xx = moments[at + 3] - mean_x * moments[at + 1]
    xy = moments[at + 4] - mean_x * moments[at + 2]
    yy = moments[at + 5] - mean_y * moments[at + 2]
    inverse = 1 / (xx * yy - xy * xy)
    root, outside, inside = np.sqrt(inverse), kappa / (kappa + 1), (kappa - 1) / kappa
    shape = (
        *(mean_x, mean_y, yy * inverse, -2 * xy * inverse, xx * inverse),
        *((nu - 1) * outside * root, outside, -(nu + 1) / 2),
        *((nu - 2) * inside * root, -1 / inside, (nu - 1) / 2),
    )
    for number in range(SHAPE):
        motion.shapes.flat[(component * SHAPE + number) * LANES + lane] = shape[number]


@inlined
def predict(motion: Motion, step: int) -> None:
    """Compute each component's density at each lane's flow, up to a factor that the lane's components share."""
    x, y = load(motion.flow, 2 * step * LANES), load(motion.flow, (2 * step + 1) * LANES)
    peak = splat(np.float32(-np.inf))
    for component in range(len(motion.nu_offset)):
        is_own = load(motion.components, step * LANES) == component
        dx, dy = x - _shape(motion, component, _MEAN_X), y - _shape(motion, component, _MEAN_Y)
        q = dx * (dx * _shape(motion, component, _XX) + dy * _shape(motion, component, _XY))
        q = q + dy * dy * _shape(motion, component, _YY)
        exponent = _log1p(q * _either(motion, component, _STRETCH, is_own)) * _either(motion, component, _POWER, is_own)
        peak = where(exponent > peak, exponent, peak)
        store(motion.scratch, component * LANES, exponent)
        store(motion.density, component * LANES, _either(motion, component, _FACTOR, is_own))
    for component in range(len(motion.nu_offset)):
        at = component * LANES
        store(motion.density, at, load(motion.density, at) * _exp(load(motion.scratch, at) - peak))


@inlined
def _shape(motion: Motion, component: int, number: int) -> Vec:
    return load(motion.shapes, (component * SHAPE + number) * LANES)


@inlined
def _either(motion: Motion, component: int, number: int, is_own: Vec) -> Vec:
    return where(is_own, _shape(motion, component, number + _OWN), _shape(motion, component, number))


@inlined
def _log1p(x: Vec) -> Vec:
    """Return log(1 + x), accurate for tiny x too: the anchor raises the result to a power of thousands."""
    x = where(x > -0.9999999, x, -0.9999999)
    bits = view(x + 1.0, np.int32)
    exponent = (bits - 0x3F3504F3) >> 23  # leaves a mantissa within [sqrt(1/2), sqrt(2))
    rest = where(exponent == 0, x, view(bits - (exponent << 23), np.float32) - 1.0)
    s = rest / (rest + 2.0)
    s2 = s * s
    return convert(exponent, np.float32) * 0.6931471805599453 + s * (2.0 + s2 * (2 / 3 + s2 * (2 / 5 + s2 * (2 / 7))))


@inlined
def _exp(x: Vec) -> Vec:
    """Return exp(x) for x <= 0, with a floor that keeps later products clear of slow subnormal numbers."""
    x = where(x > -40.0, x, -40.0)
    twos = convert(x * 1.4426950408889634 - 0.5, np.int32)
    r = x - convert(twos, np.float32) * 0.6931471805599453
    series = 1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return view(view(series, np.int32) + (twos << 23), np.float32)
