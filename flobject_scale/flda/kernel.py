"""One collapsed Gibbs sweep of FLDA, compiled.

With every count leaving out the token at hand (word w, flow v, image i):

    P(topic t, component l) ~ (N_wt + beta) / (N_t + W beta) * (N_it + alpha_t)
                              * (N_itl + gamma_tl) / sum_l (N_itl + gamma_tl) * StudentT_il(v)

A token without flow keeps the first line alone.

Eight images are swept in step. Their flow statistics are private, so the Student-t densities of their eight current
tokens are computed at once, one image a lane. The tokens are then drawn one after another, one topic a lane, each
seeing the word counts that the last one left. That is an exact Gibbs scan, in an interleaved order.
"""

from typing import NamedTuple

import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import (
    LANES,
    Vec,
    convert,
    count,
    cumsum,
    lane_numbers,
    last,
    load,
    splat,
    sqrt,
    store,
    view,
    where,
)

MOMENTS = 6  # sums of 1, x, y, xx, xy, yy over a component's flow vectors
_NO_FLOW = -1


class Tokens(NamedTuple):
    """The images of one partition, end to end, largest first."""

    starts: np.ndarray  # (images + 1,) int64
    words: np.ndarray  # (tokens,) uint16
    flow: np.ndarray  # (tokens, 2) float32; NaN where there is none
    state: np.ndarray  # (tokens,) unsigned: topic << component_bits | component


class Weights(NamedTuple):
    """What stays fixed during a sweep. Topic axes are padded to whole vectors, and a padding topic has alpha 0."""

    words: np.ndarray  # (W, T) float32: the merged N_wt, plus beta
    totals: np.ndarray  # (T,) float32: its column sums
    alpha: np.ndarray  # (T,) float32
    gamma: np.ndarray  # (L + 1, T) float32; the last row is the sum of the others
    moments: np.ndarray  # (L, 6) float64: the normal-inverse-Wishart prior, as pseudo-observations
    nu_offset: np.ndarray  # (L,) float64: nu - kappa, which data does not change
    component_bits: int


class Tally(NamedTuple):
    """What a sweep leaves behind. Counts are whole numbers in float32, exact below 2**24."""

    word_change: np.ndarray  # (W, T): how the partition has changed N_wt
    topics: np.ndarray  # (images, T): N_it
    components: np.ndarray  # (images, L + 1, T): N_itl, and last its sum over l
    moments: np.ndarray  # (images, L, 6) float64, the prior's included


class _Group(NamedTuple):
    """Working space for the eight images being swept."""

    flow: np.ndarray  # (steps, 2, 8) float32
    topics: np.ndarray  # (steps, 8) int32
    components: np.ndarray  # (steps, 8) int32
    moments: np.ndarray  # (L, 6, 8) float64
    density: np.ndarray  # (L, 8) float32
    scratch: np.ndarray  # (L, 8) float32
    uniforms: np.ndarray  # (8,) float32, for the components' draws
    private: np.ndarray  # (8, T) float32
    sums: np.ndarray  # (T,) float32: the running sums of one topic draw
    total_change: np.ndarray  # (T,) float32: the column sums of `Tally.word_change`


@inlined
def _uniforms(seed: np.uint64, token: np.uintp) -> tuple[np.float32, np.float32]:
    """Two numbers in [0, 1) that depend on the seed and the token alone: SplitMix64's output at that step."""
    bits = seed + (token + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    step = np.float32(2.0**-23)
    return np.float32(np.int32(bits >> np.uint64(41))) * step, np.float32(np.int32(bits & np.uint64(0x7FFFFF))) * step


@inlined
def _lane(image: int) -> np.uintp:
    """Unsigned, like the other indices of the inner loops, so that numba does not test for wrap-around."""
    return np.uintp(image & (LANES - 1))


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


@inlined
def _add(array: np.ndarray, offset: int, amount: Vec) -> None:
    store(array, offset, load(array, offset) + amount)


@inlined
def _observe(group: _Group, step: int, sign: float) -> None:
    """Add each lane's token to its component's moments, or take it out."""
    x = convert(load(group.flow, 2 * step * LANES), np.float64)
    y = convert(load(group.flow, (2 * step + 1) * LANES), np.float64)
    moments = group.moments
    for component in range(len(moments)):
        weight = where(load(group.components, step * LANES) == component, splat(sign), 0.0)
        at = component * MOMENTS * LANES
        _add(moments, at, weight)
        _add(moments, at + LANES, weight * x)
        _add(moments, at + 2 * LANES, weight * y)
        _add(moments, at + 3 * LANES, weight * x * x)
        _add(moments, at + 4 * LANES, weight * x * y)
        _add(moments, at + 5 * LANES, weight * y * y)


@inlined
def _predict(group: _Group, nu_offset: np.ndarray, step: int) -> None:
    """Each component's Student-t density at each lane's flow, up to a factor that the lane's components share."""
    x = convert(load(group.flow, 2 * step * LANES), np.float64)
    y = convert(load(group.flow, (2 * step + 1) * LANES), np.float64)
    moments, exponents, density = group.moments, group.scratch, group.density
    peak = splat(np.float32(-np.inf))
    for component in range(len(moments)):
        at = component * MOMENTS * LANES
        kappa, sum_x, sum_y = load(moments, at), load(moments, at + LANES), load(moments, at + 2 * LANES)
        # Lambda and the distance from the mean, both times kappa: the float64 part needs no division.
        xx = load(moments, at + 3 * LANES) * kappa - sum_x * sum_x
        xy = load(moments, at + 4 * LANES) * kappa - sum_x * sum_y
        yy = load(moments, at + 5 * LANES) * kappa - sum_y * sum_y
        dx, dy = x * kappa - sum_x, y * kappa - sum_y
        determinant = convert(xx * yy - xy * xy, np.float32)
        distance = convert(yy * dx * dx - 2.0 * xy * dx * dy + xx * dy * dy, np.float32)
        nu, k = convert(kappa + nu_offset[component], np.float32), convert(kappa, np.float32)
        inverse = 1.0 / (determinant * (k + 1.0))
        exponent = _log1p(distance * inverse) * (nu + 1.0) * -0.5
        peak = where(exponent > peak, exponent, peak)
        store(exponents, component * LANES, exponent)
        store(density, component * LANES, (nu - 1.0) * k * k * inverse * sqrt(determinant))
    for component in range(len(moments)):
        at = component * LANES
        store(density, at, load(density, at) * _exp(load(exponents, at) - peak))


@inlined
def _one_hot(topic: int, block: int) -> Vec:
    """Counts change by whole vectors, because a vector load stalls behind a scalar store."""
    return where(lane_numbers() == topic - block, splat(np.float32(1.0)), 0.0)


@inlined
def _count_in_image(tally: Tally, image: int, topic: int, component: int, sign: float) -> None:
    _, rows, width = tally.components.shape
    block = topic & -LANES
    amount = _one_hot(topic, block) * sign
    _add(tally.topics, image * width + block, amount)
    if component != _NO_FLOW:
        _add(tally.components, (image * rows + component) * width + block, amount)
        _add(tally.components, (image * rows + rows - 1) * width + block, amount)


@inlined
def _weigh_topics(weights: Weights, tally: Tally, group: _Group, image: int, has_flow: bool) -> None:
    """The factors of each topic's probability that are private to the image."""
    _, rows, width = tally.components.shape
    for block in range(0, width, LANES):
        weight = load(weights.alpha, block) + load(tally.topics, image * width + block)
        if has_flow:
            mixture = splat(np.float32(0.0))
            for component in range(rows - 1):
                at = component * width + block
                share = load(weights.gamma, at) + load(tally.components, image * rows * width + at)
                mixture = mixture + share * group.density[np.uintp(component), _lane(image)]
            at = (rows - 1) * width + block
            weight = weight * mixture / (load(weights.gamma, at) + load(tally.components, image * rows * width + at))
        store(group.private, (image & (LANES - 1)) * width + block, weight)


@inlined
def _draw_topic(
    weights: Weights, tally: Tally, group: _Group, image: int, word: int, old: int, uniform: np.float32
) -> int:
    """Move one token to a new topic in the shared counts. This is the only step that waits for the token before."""
    width = len(weights.alpha)
    total = splat(np.float32(0.0))
    for block in range(0, width, LANES):
        own, at = _one_hot(old, block), word * width + block
        above = load(weights.words, at) + (load(tally.word_change, at) - own)
        below = load(weights.totals, block) + (load(group.total_change, block) - own)
        sums = cumsum(above * load(group.private, (image & (LANES - 1)) * width + block) / below) + total
        store(group.sums, block, sums)
        total = last(sums)
    topic = 0
    for block in range(0, width, LANES):
        topic += count(load(group.sums, block) < total * uniform)
    for block in range(0, width, LANES):
        move = _one_hot(topic, block) - _one_hot(old, block)
        _add(tally.word_change, word * width + block, move)
        _add(group.total_change, block, move)
    return topic


@inlined
def _draw_components(weights: Weights, tally: Tally, group: _Group, first: int, stop: int, step: int) -> None:
    """Given each lane's new topic."""
    components = len(group.density)
    for image in range(first, stop):
        topic = np.uintp(group.topics[step, _lane(image)])
        for component in range(components):
            at = np.uintp(component)
            group.scratch[at, _lane(image)] = weights.gamma[at, topic] + tally.components[np.uintp(image), at, topic]
    total = splat(np.float32(0.0))
    for at in range(0, components * LANES, LANES):
        total = total + load(group.scratch, at) * load(group.density, at)
        store(group.scratch, at, total)
    chosen, threshold = splat(np.int32(0)), total * load(group.uniforms, 0)
    for at in range(0, (components - 1) * LANES, LANES):
        chosen = where(load(group.scratch, at) < threshold, chosen + 1, chosen)
    store(group.components, step * LANES, where(load(group.components, step * LANES) == _NO_FLOW, _NO_FLOW, chosen))


@inlined
def _gather(tokens: Tokens, bits: int, tally: Tally, group: _Group, image: int) -> None:
    """Lay an image's tokens out in its lane, and count them."""
    start, lane = tokens.starts[image], _lane(image)
    topics, components = tally.topics[image], tally.components[image]
    for step in range(tokens.starts[image + 1] - start):
        token = np.uintp(start + step)
        topic, component = np.uintp(tokens.state[token] >> bits), np.uintp(tokens.state[token] & ((1 << bits) - 1))
        group.topics[step, lane] = topic
        topics[topic] += np.float32(1.0)
        if not np.isnan(tokens.flow[token, 0]):
            group.flow[step, 0, lane], group.flow[step, 1, lane] = tokens.flow[token, 0], tokens.flow[token, 1]
            group.components[step, lane] = component
            components[component, topic] += np.float32(1.0)
            components[-1, topic] += np.float32(1.0)


@inlined
def _sweep_group(tokens: Tokens, weights: Weights, tally: Tally, group: _Group, first: int, seed: np.uint64) -> None:
    bits, stop = weights.component_bits, min(first + LANES, len(tokens.starts) - 1)
    for image in range(first, stop):
        _gather(tokens, bits, tally, group, image)
    for step in range(len(group.flow)):
        _observe(group, step, 1.0)

    # Each phase has its own loop over the lanes, so that the processor overlaps their independent work.
    for step in range(len(group.flow)):
        while tokens.starts[stop - 1] + step >= tokens.starts[stop]:
            stop -= 1
        topics, components = group.topics[step], group.components[step]
        _observe(group, step, -1.0)
        for image in range(first, stop):
            _count_in_image(tally, image, topics[_lane(image)], components[_lane(image)], -1.0)
        _predict(group, weights.nu_offset, step)
        for image in range(first, stop):
            _weigh_topics(weights, tally, group, image, components[_lane(image)] != _NO_FLOW)
        for image in range(first, stop):
            token, lane = np.uintp(tokens.starts[np.uintp(image)] + step), _lane(image)
            uniform, group.uniforms[lane] = _uniforms(seed, token)
            topics[lane] = _draw_topic(weights, tally, group, image, tokens.words[token], topics[lane], uniform)
        _draw_components(weights, tally, group, first, stop, step)
        for image in range(first, stop):
            token, lane = np.uintp(tokens.starts[np.uintp(image)] + step), _lane(image)
            _count_in_image(tally, image, topics[lane], components[lane], 1.0)
            tokens.state[token] = topics[lane] << bits | max(components[lane], 0)
        _observe(group, step, 1.0)


@kernel
def sweep(tokens: Tokens, weights: Weights, tally: Tally, seed: np.uint64) -> None:
    """Redraw every token once, in place. `tally.word_change` accumulates over sweeps; the rest is rebuilt."""
    images, components, width = len(tokens.starts) - 1, len(weights.moments), len(weights.alpha)
    total_change = np.zeros(width, np.float32)
    for word in range(len(tally.word_change)):
        for block in range(0, width, LANES):
            _add(total_change, block, load(tally.word_change, word * width + block))
    tally.topics.fill(0)
    tally.components.fill(0)
    for first in range(0, images, LANES):
        steps = tokens.starts[first + 1] - tokens.starts[first]
        group = _Group(
            flow=np.zeros((steps, 2, LANES), np.float32),
            topics=np.zeros((steps, LANES), np.int32),
            components=np.full((steps, LANES), _NO_FLOW, np.int32),
            moments=np.empty((components, MOMENTS, LANES)),
            density=np.zeros((components, LANES), np.float32),
            scratch=np.zeros((components, LANES), np.float32),
            uniforms=np.zeros(LANES, np.float32),
            private=np.zeros((LANES, width), np.float32),
            sums=np.zeros(width, np.float32),
            total_change=total_change,
        )
        for at in np.ndindex(components, MOMENTS, LANES):
            group.moments[at] = weights.moments[at[:2]]
        _sweep_group(tokens, weights, tally, group, first, seed)
        for lane, component, moment in np.ndindex(min(LANES, images - first), components, MOMENTS):
            tally.moments[first + lane, component, moment] = group.moments[component, moment, lane]
