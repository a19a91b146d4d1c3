"""The flow half of the sampler: Student-t densities for eight images at once, one image a lane.

Most tokens keep their component. So a token is never taken out of its component's moments to be weighed: the density
without it follows from the full moments in closed form, and they change only when a token does move.
"""

from typing import NamedTuple

import numpy as np

from flobject_scale.jit import inlined
from flobject_scale.simd import LANES, Vec, convert, load, load_doubles, splat, square_root, store, view, where

MOMENTS = 6  # sums of 1, x, y, xx, xy, yy over a component's flow vectors
NO_FLOW = -1

# A component's density at v is `factor * (1 + stretch * q) ** power`, with q = (v - mean)' inverse(Lambda) (v - mean).
# The last three numbers come twice: for a token outside the component, and for one of its own.
_MEAN_X, _MEAN_Y, _XX, _XY, _YY, _FACTOR, _STRETCH, _POWER = range(8)
_OWN = 3
SHAPE = 11

Flow = tuple[np.float32, np.float32]


class Motion(NamedTuple):
    flow: np.ndarray  # (2, 8) float32: of each lane's next token; 0 where there is none
    own: np.ndarray  # (8,) int32: that token's component
    moments: np.ndarray  # (L, 6, 8) float64, the prior's included
    shapes: np.ndarray  # (L, SHAPE, 8) float32
    densities: np.ndarray  # (2, L, 8) float32: at `flow`; then the same with 0 for `own`
    nu_offset: tuple[float, ...]  # (L,): nu - kappa, which data does not change


@inlined
def observe(motion: Motion, lane: int, component: int, flow: Flow, tokens: float) -> None:
    """Add that many tokens of one flow to a component's moments. A negative number takes them out."""
    x, y = np.float64(flow[0]), np.float64(flow[1])
    terms = 1.0, x, y, x * x, x * y, y * y
    for number in range(MOMENTS):
        motion.moments.flat[(component * MOMENTS + number) * LANES + lane] += tokens * terms[number]


@inlined
def reshape(motion: Motion) -> None:
    """Bring all shapes up to date with their moments. Only what can cancel is computed in float64."""
    for component in range(len(motion.nu_offset)):
        kappa, x, y = _moment(motion, component, 0), _moment(motion, component, 1), _moment(motion, component, 2)
        each = 1.0 / kappa
        xx = _moment(motion, component, 3) - x * x * each
        xy = _moment(motion, component, 4) - x * y * each
        yy = _moment(motion, component, 5) - y * y * each
        inverse, nu = 1.0 / _single(xx * yy - xy * xy), kappa + motion.nu_offset[component]
        freedom, inside = _single(nu - 1.0), _single((kappa - 1.0) * each)
        root, outside = square_root(inverse), 1.0 / (1.0 + _single(each))
        shape = (
            *(_single(x * each), _single(y * each)),
            *(_single(yy) * inverse, -2.0 * _single(xy) * inverse, _single(xx) * inverse),
            *(freedom * outside * root, outside, freedom * -0.5 - 1.0),
            *(_single(nu - 2.0) * inside * root, -1.0 / inside, freedom * 0.5),
        )
        for number in range(SHAPE):
            store(motion.shapes, (component * SHAPE + number) * LANES, shape[number])


@inlined
def predict(motion: Motion) -> None:
    """Compute each component's density at each lane's flow, up to a factor that the lane's components share."""
    x, y, own = load(motion.flow, 0), load(motion.flow, LANES), load(motion.own, 0)
    components, peak = len(motion.nu_offset), splat(np.float32(-np.inf))
    for component in range(components):
        is_own = own == component
        dx, dy = x - _shape(motion, component, _MEAN_X), y - _shape(motion, component, _MEAN_Y)
        q = dx * (dx * _shape(motion, component, _XX) + dy * _shape(motion, component, _XY))
        q = q + dy * dy * _shape(motion, component, _YY)
        exponent = _log1p(q * _either(motion, component, _STRETCH, is_own)) * _either(motion, component, _POWER, is_own)
        peak = where(exponent > peak, exponent, peak)
        store(motion.densities, component * LANES, exponent)
    for component in range(components):
        at, is_own = component * LANES, own == component
        height = _exp(load(motion.densities, at) - peak) * _either(motion, component, _FACTOR, is_own)
        store(motion.densities, at, height)
        store(motion.densities, components * LANES + at, where(is_own, 0.0, height))


@inlined
def density(motion: Motion, lane: int, component: int, without_own: bool) -> np.float32:
    """Return a predicted density, or 0 for the token's own component if that is to be left out."""
    return motion.densities.flat[(without_own * len(motion.nu_offset) + component) * LANES + lane]


@inlined
def _single(doubles: Vec) -> Vec:
    return convert(doubles, np.float32)


@inlined
def _moment(motion: Motion, component: int, number: int) -> Vec:
    return load_doubles(motion.moments, (component * MOMENTS + number) * LANES)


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
    return convert(exponent, np.float32) * 0.6931471805599453 + s * (
        2.0 + s2 * (2 / 3) + s2 * s2 * (2 / 5 + s2 * (2 / 7))
    )


@inlined
def _exp(x: Vec) -> Vec:
    """Return exp(x) for x <= 0, with a floor that keeps later products clear of slow subnormal numbers."""
    x = where(x > -40.0, x, -40.0)
    twos = convert(x * 1.4426950408889634 - 0.5, np.int32)
    r = x - convert(twos, np.float32) * 0.6931471805599453
    r2 = r * r  # terms in pairs, for a shorter chain than Horner's
    series = 1.0 + r + r2 * (1 / 2 + r * (1 / 6)) + r2 * r2 * (1 / 24 + r * (1 / 120) + r2 * (1 / 720))
    return view(view(series, np.int32) + (twos << 23), np.float32)
