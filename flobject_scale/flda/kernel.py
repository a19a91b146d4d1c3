"""One collapsed Gibbs sweep of FLDA, compiled.

With every count leaving out the token at hand (word w, flow v, image i):

    P(topic t, component l) ~ (N_wt + beta) / (N_t + W beta) * (N_it + alpha_t)
                              * (N_itl + gamma_tl) / sum_l (N_itl + gamma_tl) * StudentT_il(v)

A token without flow keeps the first line alone.

Eight images are swept in step. Their flow statistics are private, so the densities of their eight current tokens are
computed at once. The tokens are then drawn one after another, one topic a lane, each seeing the word counts that the
last one left. That is an exact Gibbs scan, in an interleaved order.

N_t would make every draw wait for the one before. So a draw divides by a lower bound that holds for all eight, and is
accepted with probability bound / actual, which is almost 1. A rejected draw is repeated with the actual totals.
"""

from typing import NamedTuple

import numpy as np

from flobject_scale.flda.lanes import MOMENTS, NO_FLOW, Motion, add, observe, predict
from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import LANES, Vec, count, cumsum, gather, lane_numbers, last, load, splat, store, where


class Tokens(NamedTuple):
    """The images of one partition, end to end, largest first."""

    starts: np.ndarray  # (images + 1,) int64
    words: np.ndarray  # (tokens,) uint16
    flow: np.ndarray  # (tokens, 2) float32; NaN where there is none
    state: np.ndarray  # (tokens,) unsigned: topic << component_bits | component


class Weights(NamedTuple):
    """What stays fixed during a sweep. Topic axes are padded to whole vectors, and a padding topic has alpha 0.

    A tuple's length is part of its type. So the kernel is compiled for each T and L, with those loops unrolled.
    """

    words: np.ndarray  # (W, T) float32: the merged N_wt, plus beta
    totals: np.ndarray  # (T,) float32: its column sums
    empty_total: np.float32  # W beta
    alpha: np.ndarray  # (T,) float32
    gamma: np.ndarray  # (L + 1, T) float32; the last row is the sum of the others
    moments: np.ndarray  # (L, 6) float64: the normal-inverse-Wishart prior, as pseudo-observations
    nu_offset: tuple[float, ...]  # (L,)
    blocks: tuple[int, ...]  # the first topic of each vector
    component_bits: int


class Tally(NamedTuple):
    """What a sweep leaves behind. Counts are whole numbers in float32, exact below 2**24."""

    word_change: np.ndarray  # (W, T): how the partition has changed N_wt
    counts: np.ndarray  # (images, L + 2, T): N_itl for each l, then its sum over l, then N_it
    moments: np.ndarray  # (images, L, 6) float64, the prior's included


class _Group(NamedTuple):
    """Working space for the topics of the eight images being swept."""

    words: np.ndarray  # (steps, 8) uint16
    topics: np.ndarray  # (steps, 8) int32
    counts: np.ndarray  # (8, L + 2, T) float32
    uniforms: np.ndarray  # (3, 8) float32: for the topic, its acceptance, and the component
    private: np.ndarray  # (8, T) float32: the factors that are the image's own
    sums: np.ndarray  # (T,) float32: the running sums of one draw
    inverse: np.ndarray  # (2, T) float32: 1 over the bounds, and over the actual totals
    total_change: np.ndarray  # (T,) float32: the column sums of `word_change`
    word_change: np.ndarray


@inlined
def _random(seed: np.uint64, number: int) -> np.uint64:
    """SplitMix64's output at that step: it depends on the seed and the number alone."""
    bits = seed + np.uint64(number + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def _uniform(bits: np.uint64, which: int) -> np.float32:
    """One of three numbers in (0, 1), from 21 bits each."""
    part = np.int32((bits >> np.uint64(21 * which)) & np.uint64(2**21 - 1))
    return (np.float32(part) + np.float32(0.5)) * np.float32(2.0**-21)


@inlined
def _one_hot(topic: int, block: int) -> Vec:
    """Counts change by whole vectors, because a vector load stalls behind a scalar store."""
    return where(lane_numbers() + block == topic, splat(np.float32(1.0)), 0.0)


@inlined
def _count(weights: Weights, group: _Group, lane: int, topic: int, component: int, sign: float) -> None:
    components, width = len(weights.nu_offset), len(weights.blocks) * LANES
    block = topic & -LANES if width > LANES else 0
    amount, at = _one_hot(topic, block) * sign, lane * (components + 2) * width + block
    add(group.counts, at + (components + 1) * width, amount)
    if component != NO_FLOW:
        add(group.counts, at + component * width, amount)
        add(group.counts, at + components * width, amount)


@inlined
def _weigh_topics(weights: Weights, group: _Group, density: np.ndarray, lane: int, has_flow: bool) -> None:
    components, width = len(weights.nu_offset), len(weights.blocks) * LANES
    own = lane * (components + 2) * width
    for block in range(0, width, LANES):
        weight = load(weights.alpha, block) + load(group.counts, own + (components + 1) * width + block)
        if has_flow:
            mixture = splat(np.float32(0.0))
            for component in range(components):
                at = component * width + block
                share = load(weights.gamma, at) + load(group.counts, own + at)
                mixture = mixture + share * density.flat[component * LANES + lane]
            at = components * width + block
            weight = weight * mixture / (load(weights.gamma, at) + load(group.counts, own + at))
        store(group.private, lane * width + block, weight)


@inlined
def _invert_totals(weights: Weights, group: _Group, row: int, less: float) -> None:
    width = len(weights.blocks) * LANES
    for block in range(0, width, LANES):
        total = load(weights.totals, block) + (load(group.total_change, block) - less)
        store(group.inverse, row * width + block, 1.0 / where(total > weights.empty_total, total, weights.empty_total))


@inlined
def _draw_topic(weights: Weights, group: _Group, lane: int, word: int, old: int, row: int, uniform: np.float32) -> int:
    width = len(weights.blocks) * LANES
    total = splat(np.float32(0.0))
    for block in range(0, width, LANES):
        at = word * width + block
        shared = load(weights.words, at) + (load(group.word_change, at) - _one_hot(old, block))
        sums = cumsum(shared * (load(group.private, lane * width + block) * load(group.inverse, row * width + block)))
        sums = sums + total if block else sums
        store(group.sums, block, sums)
        total = last(sums)
    topic = 0
    for block in range(0, width, LANES):
        topic += count(load(group.sums, block) < total * uniform)
    return topic


@inlined
def _move(weights: Weights, group: _Group, lane: int, word: int, old: int, bits: np.uint64) -> int:
    """Take a token out of the shared counts, and put it back under a newly drawn topic."""
    width = len(weights.blocks) * LANES
    topic = _draw_topic(weights, group, lane, word, old, 0, group.uniforms.flat[lane])
    for block in range(0, width, LANES):
        add(group.total_change, block, 0.0 - _one_hot(old, block))
    actual = weights.totals.flat[topic] + group.total_change.flat[topic]
    if group.uniforms.flat[LANES + lane] * actual * group.inverse.flat[topic] > np.float32(1.0):
        _invert_totals(weights, group, 1, 0.0)
        topic = _draw_topic(weights, group, lane, word, old, 1, _uniform(_random(bits, lane), 0))
    for block in range(0, width, LANES):  # no address depends on the draw, or later loads would have to wait for it
        add(group.total_change, block, _one_hot(topic, block))
        add(group.word_change, word * width + block, _one_hot(topic, block) - _one_hot(old, block))
    return topic


@inlined
def _draw_components(weights: Weights, group: _Group, motion: Motion, step: int) -> None:
    """For all lanes, given their new topics."""
    components, width = len(weights.nu_offset), len(weights.blocks) * LANES
    topics = load(group.topics, step * LANES)
    own = lane_numbers() * ((components + 2) * width) + topics
    total = splat(np.float32(0.0))
    for component in range(components):
        share = gather(weights.gamma, topics + component * width) + gather(group.counts, own + component * width)
        total = total + share * load(motion.density, component * LANES)
        store(motion.scratch, component * LANES, total)
    chosen, threshold = splat(np.int32(0)), total * load(group.uniforms, 2 * LANES)
    for component in range(components - 1):
        chosen = where(load(motion.scratch, component * LANES) < threshold, chosen + 1, chosen)
    store(motion.components, step * LANES, where(load(motion.components, step * LANES) == NO_FLOW, NO_FLOW, chosen))


@inlined
def _sweep_group(weights: Weights, group: _Group, motion: Motion, sizes: np.ndarray, seed: np.uint64) -> None:
    """Each phase has its own loop over the lanes, so that the processor overlaps their independent work."""
    topics, components, lanes = group.topics.flat, motion.components.flat, len(sizes)
    for step in range(sizes[0]):
        observe(motion, step, 1.0)
    for step in range(sizes[0]):
        while step >= sizes[lanes - 1]:
            lanes -= 1
        at = step * LANES
        observe(motion, step, -1.0)
        for lane in range(lanes):
            _count(weights, group, lane, topics[at + lane], components[at + lane], -1.0)
        predict(motion, step)
        _invert_totals(weights, group, 0, LANES)
        for lane in range(LANES):
            bits = _random(seed, at + lane)
            for which in range(3):
                group.uniforms.flat[which * LANES + lane] = _uniform(bits, which)
        for lane in range(lanes):
            _weigh_topics(weights, group, motion.density, lane, components[at + lane] != NO_FLOW)
        spare = _random(~seed, step)
        for lane in range(lanes):
            topics[at + lane] = _move(weights, group, lane, group.words.flat[at + lane], topics[at + lane], spare)
        _draw_components(weights, group, motion, step)
        for lane in range(lanes):
            _count(weights, group, lane, topics[at + lane], components[at + lane], 1.0)
        observe(motion, step, 1.0)


@inlined
def _lay_out(tokens: Tokens, bits: int, group: _Group, motion: Motion, image: int, lane: int) -> None:
    """Put an image's tokens in its lane, and count them."""
    start, counts, components = tokens.starts[image], group.counts[lane], len(motion.nu_offset)
    for step in range(tokens.starts[image + 1] - start):
        token, at = start + step, step * LANES + lane
        topic, component = np.uintp(tokens.state.flat[token] >> bits), tokens.state.flat[token] & ((1 << bits) - 1)
        group.words.flat[at], group.topics.flat[at] = tokens.words.flat[token], topic
        if np.isnan(tokens.flow.flat[2 * token]):
            counts[components + 1, topic] += np.float32(1.0)
        else:
            motion.flow.flat[at + step * LANES] = tokens.flow.flat[2 * token]
            motion.flow.flat[at + step * LANES + LANES] = tokens.flow.flat[2 * token + 1]
            motion.components.flat[at] = component
            counts[np.uintp(component), topic] += np.float32(1.0)
    for column in range(counts.shape[1]):
        for row in range(components):
            counts[components, column] += counts[row, column]
        counts[components + 1, column] += counts[components, column]


@inlined
def _put_back(tokens: Tokens, bits: int, tally: Tally, group: _Group, motion: Motion, image: int, lane: int) -> None:
    start = tokens.starts[image]
    for step in range(tokens.starts[image + 1] - start):
        at = step * LANES + lane
        tokens.state.flat[start + step] = group.topics.flat[at] << bits | max(motion.components.flat[at], 0)
    for row, topic in np.ndindex(group.counts.shape[1:]):
        tally.counts[image, row, topic] = group.counts[lane, row, topic]
    for component, moment in np.ndindex(motion.moments.shape[:2]):
        tally.moments[image, component, moment] = motion.moments[component, moment, lane]


@kernel
def sweep(tokens: Tokens, weights: Weights, tally: Tally, seed: np.uint64) -> None:
    """Redraw every token once, in place. `tally.word_change` accumulates over sweeps; the rest is rewritten."""
    components, width = len(weights.nu_offset), len(weights.blocks) * LANES
    sizes, total_change = tokens.starts[1:] - tokens.starts[:-1], np.zeros(width, np.float32)
    for word in range(len(tally.word_change)):
        for block in weights.blocks:
            add(total_change, block, load(tally.word_change, word * width + block))
    for first in range(0, len(sizes), LANES):
        steps, lanes = sizes[first], min(LANES, len(sizes) - first)
        motion = Motion(
            flow=np.zeros((steps, 2, LANES), np.float32),
            components=np.full((steps, LANES), NO_FLOW, np.int32),
            moments=np.zeros((components, MOMENTS, LANES), np.float64),
            density=np.zeros((components, LANES), np.float32),
            scratch=np.zeros((components, LANES), np.float32),
            nu_offset=weights.nu_offset,
        )
        group = _Group(
            words=np.zeros((steps, LANES), np.uint16),
            topics=np.zeros((steps, LANES), np.int32),
            counts=np.zeros((LANES, components + 2, width), np.float32),
            uniforms=np.zeros((3, LANES), np.float32),
            private=np.zeros((LANES, width), np.float32),
            sums=np.zeros(width, np.float32),
            inverse=np.zeros((2, width), np.float32),
            total_change=total_change,
            word_change=tally.word_change,
        )
        for at in np.ndindex(motion.moments.shape):
            motion.moments[at] = weights.moments[at[:2]]
        for lane in range(lanes):
            _lay_out(tokens, weights.component_bits, group, motion, first + lane, lane)
        _sweep_group(weights, group, motion, sizes[first : first + lanes], _random(seed, first))
        for lane in range(lanes):
            _put_back(tokens, weights.component_bits, tally, group, motion, first + lane, lane)
