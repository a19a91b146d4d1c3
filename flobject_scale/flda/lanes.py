"""The flow half of the sampler: Student-t densities for eight images at once, one image a lane.

Each image has L flow components, which are Gaussians with a normal-inverse-Wishart prior. Most tokens keep their
component. So a token is never taken out of its component's moments to be weighed: the density without it follows
from the full moments in closed form, and they change only when a token does move.
"""

from typing import NamedTuple

import numpy as np

from flobject_scale.jit import inlined
from flobject_scale.simd import LANES, Vec, convert, load, load_doubles, splat, square_root, store, view, where

MOMENTS = 6  # sums of 1, x, y, xx, xy, yy over a component's flow vectors
NO_FLOW = -1

# A component's density at v is `factor * (1 + stretch * q) ** power`, with q = (v - mean)' inverse(Lambda) (v - mean).
# These are its parameters. The last three come twice: for a token outside the component, and for one of its members.
_MEAN_X, _MEAN_Y, _XX, _XY, _YY, _FACTOR, _STRETCH, _POWER = range(8)
_FOR_MEMBER = 3  # from the first of those pairs to the second
PARAMETERS = 11

_LN_2 = 0.6931471805599453
_LOG2_E = 1.4426950408889634
_ROOT_HALF_BITS = 0x3F3504F3  # sqrt(1/2) as a float32
_MANTISSA_BITS = 23

Flow = tuple[np.float32, np.float32]


class Motion(NamedTuple):
    """The flow components of the eight images that are being swept. The last axis of each array is the lane."""

    flow: np.ndarray  # (2, 8) float32: of each lane's next token; 0 where there is none
    component: np.ndarray  # (8,) int32: the one that this token is in, or NO_FLOW
    moments: np.ndarray  # (L, 6, 8) float64, the prior's included
    parameters: np.ndarray  # (L, PARAMETERS, 8) float32: of each component's density
    densities: np.ndarray  # (2, L, 8) float32: at `flow`; then the same with 0 for the token's own component
    nu_offset: tuple[float, ...]  # (L,): nu - kappa, which data does not change


@inlined
def observe(motion: Motion, lane: int, component: int, flow: Flow, tokens: float) -> None:
    """Add that many tokens of one flow to a component's moments. A negative number takes them out."""
    x, y = np.float64(flow[0]), np.float64(flow[1])
    terms = 1.0, x, y, x * x, x * y, y * y
    for number in range(MOMENTS):
        motion.moments.flat[(component * MOMENTS + number) * LANES + lane] += tokens * terms[number]


@inlined
def update_parameters(motion: Motion) -> None:
    """Compute the parameters of every component's Student-t density from its moments, in all lanes.

    Only what can cancel is computed in float64.
    """
    for component in range(len(motion.nu_offset)):
        kappa = _moment(motion, component, 0)
        sum_x = _moment(motion, component, 1)
        sum_y = _moment(motion, component, 2)
        per_token = 1.0 / kappa
        # The scatter matrix, Lambda.
        xx = _moment(motion, component, 3) - sum_x * sum_x * per_token
        xy = _moment(motion, component, 4) - sum_x * sum_y * per_token
        yy = _moment(motion, component, 5) - sum_y * sum_y * per_token
        over_determinant = 1.0 / _float32(xx * yy - xy * xy)
        nu = kappa + motion.nu_offset[component]
        freedom = _float32(nu - 1.0)
        member_ratio = _float32((kappa - 1.0) * per_token)  # (kappa - 1) / kappa
        over_root = square_root(over_determinant)
        outsider_ratio = 1.0 / (1.0 + _float32(per_token))  # kappa / (kappa + 1)

        mean = _float32(sum_x * per_token), _float32(sum_y * per_token)
        inverse = (
            _float32(yy) * over_determinant,
            -2.0 * _float32(xy) * over_determinant,
            _float32(xx) * over_determinant,
        )
        for_outsider = freedom * outsider_ratio * over_root, outsider_ratio, freedom * -0.5 - 1.0
        for_member = _float32(nu - 2.0) * member_ratio * over_root, -1.0 / member_ratio, freedom * 0.5
        parameters = (*mean, *inverse, *for_outsider, *for_member)
        for number in range(PARAMETERS):
            store(motion.parameters, (component * PARAMETERS + number) * LANES, parameters[number])


@inlined
def update_densities(motion: Motion) -> None:
    """Compute each component's density at each lane's flow, up to a factor that the lane's components share."""
    x, y = load(motion.flow, 0), load(motion.flow, LANES)
    current = load(motion.component, 0)
    components = len(motion.nu_offset)
    # First the logarithms and their peak, which is subtracted so that the exponentials cannot all underflow.
    peak = splat(np.float32(-np.inf))
    for component in range(components):
        is_member = current == component
        dx = x - _parameter(motion, component, _MEAN_X)
        dy = y - _parameter(motion, component, _MEAN_Y)
        q = dx * (dx * _parameter(motion, component, _XX) + dy * _parameter(motion, component, _XY))
        q = q + dy * dy * _parameter(motion, component, _YY)
        logarithm = _log1p(q * _by_membership(motion, component, _STRETCH, is_member))
        exponent = logarithm * _by_membership(motion, component, _POWER, is_member)
        peak = where(exponent > peak, exponent, peak)
        store(motion.densities, component * LANES, exponent)
    for component in range(components):
        at = component * LANES
        is_member = current == component
        value = _exp(load(motion.densities, at) - peak) * _by_membership(motion, component, _FACTOR, is_member)
        store(motion.densities, at, value)
        store(motion.densities, components * LANES + at, where(is_member, 0.0, value))


@inlined
def density(motion: Motion, lane: int, component: int, without_own: bool) -> np.float32:
    """Look up a component's density at a lane's next token. With `without_own`, the token's own component gives 0."""
    return motion.densities.flat[(without_own * len(motion.nu_offset) + component) * LANES + lane]


@inlined
def _float32(doubles: Vec) -> Vec:
    """Round a vector of float64 to float32."""
    return convert(doubles, np.float32)


@inlined
def _moment(motion: Motion, component: int, number: int) -> Vec:
    """Load one of a component's six moments, for all eight images."""
    return load_doubles(motion.moments, (component * MOMENTS + number) * LANES)


@inlined
def _parameter(motion: Motion, component: int, number: int) -> Vec:
    """Load one parameter of a component's density, for all eight images."""
    return load(motion.parameters, (component * PARAMETERS + number) * LANES)


@inlined
def _by_membership(motion: Motion, component: int, number: int, is_member: Vec) -> Vec:
    """Load a parameter that comes twice: its leave-one-out form in the lanes whose token is in this component."""
    return where(is_member, _parameter(motion, component, number + _FOR_MEMBER), _parameter(motion, component, number))


@inlined
def _log1p(x: Vec) -> Vec:
    """Return log(1 + x), accurate for tiny x too: the scene's component raises the result to a power of thousands."""
    x = where(x > -0.9999999, x, -0.9999999)
    # Write 1 + x as 2 ** exponent * (1 + rest), with 1 + rest in [sqrt(1/2), sqrt(2)).
    bits = view(x + 1.0, np.int32)
    exponent = (bits - _ROOT_HALF_BITS) >> _MANTISSA_BITS
    rest = where(exponent == 0, x, view(bits - (exponent << _MANTISSA_BITS), np.float32) - 1.0)
    # log(1 + rest) is 2 artanh(s), whose series converges fast.
    s = rest / (rest + 2.0)
    s2 = s * s
    return convert(exponent, np.float32) * _LN_2 + s * (2.0 + s2 * (2 / 3) + s2 * s2 * (2 / 5 + s2 * (2 / 7)))


@inlined
def _exp(x: Vec) -> Vec:
    """Return exp(x) for x <= 0, as a power of two times a Taylor series."""
    x = where(x > -40.0, x, -40.0)  # the floor keeps later products clear of slow subnormal numbers
    exponent = convert(x * _LOG2_E - 0.5, np.int32)
    r = x - convert(exponent, np.float32) * _LN_2
    r2 = r * r  # terms in pairs, for a shorter chain than Horner's
    series = 1.0 + r + r2 * (1 / 2 + r * (1 / 6)) + r2 * r2 * (1 / 24 + r * (1 / 120) + r2 * (1 / 720))
    return view(view(series, np.int32) + (exponent << _MANTISSA_BITS), np.float32)
