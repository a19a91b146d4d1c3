"""One collapsed Gibbs sweep of FLDA, compiled.

With every count leaving out the token at hand (word w, flow v, image i):

    P(topic t, component l) ~ (N_wt + beta) / (N_t + W beta) * (N_it + alpha_t)
                              * (N_itl + gamma_tl) / sum_l (N_itl + gamma_tl) * StudentT_il(v)

A token without flow keeps the first line alone.

Eight images are swept in step, and their eight current tokens are drawn at once. Two things keep that an exact Gibbs
scan. The draws divide by a lower bound on N_t that holds for all eight, and each is then accepted with probability
bound / actual, which is almost 1. And a token is drawn again if an earlier lane has just moved one of its word.
"""

from typing import NamedTuple

import numpy as np

from flobject_scale.flda.lanes import MOMENTS, NO_FLOW, SHAPE, Motion, observe, predict, reshape
from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import LANES, Vec, count, gather, lane_numbers, load, splat, store, transpose, where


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
    topics: int
    component_bits: int


class Tally(NamedTuple):
    """What a sweep leaves behind. Counts are whole numbers in float32, exact below 2**24."""

    word_change: np.ndarray  # (W, T): how the partition has changed N_wt
    counts: np.ndarray  # (images, L + 2, T): N_itl for each l, then its sum over l, then N_it
    moments: np.ndarray  # (images, L, 6) float64, the prior's included


class _Group(NamedTuple):
    """Working space for the topics of the eight images being swept."""

    words: np.ndarray  # (steps, 8) int32
    topics: np.ndarray  # (steps, 8) int32
    drawn: np.ndarray  # (2, 8) int32: the new topics and components of this step
    counts: np.ndarray  # (8, L + 2, T) float32
    uniforms: np.ndarray  # (3, 8) float32: for the topic, its acceptance, and the component
    odds: np.ndarray  # (8, T) float32
    sums: np.ndarray  # (T, 8) float32: their running sums
    bounds: np.ndarray  # (T,) float32: the least that N_t + W beta can be during this step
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
def _add(array: np.ndarray, offset: int, amount: Vec) -> None:
    store(array, offset, load(array, offset) + amount)


@inlined
def _one_hot(topic: int, block: int) -> Vec:
    """Return a block of a topic's one-hot vector. Counts change by vectors, as a load stalls behind a scalar store."""
    return where(lane_numbers() + block == topic, splat(np.float32(1.0)), 0.0)


@inlined
def _recount(weights: Weights, group: _Group, lane: int, old: int, was: int, topic: int, component: int) -> None:
    """Move a token in its image's counts, from topic `old` and component `was`."""
    components, width = len(weights.nu_offset), len(weights.blocks) * LANES
    own = lane * (components + 2) * width
    for block in range(0, width, LANES):
        before, after = _one_hot(old, block), _one_hot(topic, block)
        _add(group.counts, own + (components + 1) * width + block, after - before)
        if was != NO_FLOW:
            _add(group.counts, own + components * width + block, after - before)
            _add(group.counts, own + was * width + block, 0.0 - before)
            _add(group.counts, own + component * width + block, after)


@inlined
def _weigh_topics(weights: Weights, group: _Group, motion: Motion, step: int, lane: int) -> None:
    """Compute each topic's odds for one lane's token."""
    components, width, at = len(weights.nu_offset), len(weights.blocks) * LANES, step * LANES + lane
    own, word, was = lane * (components + 2) * width, group.words.flat[at] * width, motion.components.flat[at]
    for block in range(0, width, LANES):
        itself = _one_hot(group.topics.flat[at], block)
        above = load(weights.alpha, block) + (load(group.counts, own + (components + 1) * width + block) - itself)
        above = above * (load(weights.words, word + block) + (load(group.word_change, word + block) - itself))
        below = load(group.bounds, block)
        if was != NO_FLOW:
            mixture = itself * -motion.density.flat[was * LANES + lane]
            for component in range(components):
                row = component * width + block
                share = load(weights.gamma, row) + load(group.counts, own + row)
                mixture = mixture + share * motion.density.flat[component * LANES + lane]
            row = components * width + block
            above, below = (
                above * mixture,
                below * (load(weights.gamma, row) + (load(group.counts, own + row) - itself)),
            )
        store(group.odds, lane * width + block, above / below)


@inlined
def _draw_topics(weights: Weights, group: _Group) -> None:
    """Draw a topic for every lane's token at once."""
    width = len(weights.blocks) * LANES
    for block in range(0, width, LANES):
        transpose(group.odds, block, width, group.sums, block * LANES, LANES)
    total = splat(np.float32(0.0))
    for at in range(0, weights.topics * LANES, LANES):
        total = total + load(group.sums, at)
        store(group.sums, at, total)
    chosen, threshold = splat(np.int32(0)), total * load(group.uniforms, 0)
    for at in range(0, (weights.topics - 1) * LANES, LANES):
        chosen = chosen + where(load(group.sums, at) < threshold, splat(np.int32(1)), 0)
    store(group.drawn, 0, chosen)


@inlined
def _draw_again(odds: np.ndarray, topics: int, uniform: np.float32) -> int:
    total = np.float32(0.0)
    for topic in range(topics):
        total += odds[topic]
    left = total * uniform
    for topic in range(topics - 1):
        left -= odds[topic]
        if left <= 0:
            return topic
    return topics - 1


@inlined
def _settle(weights: Weights, group: _Group, motion: Motion, step: int, lane: int, moved: Vec, seed: np.uint64) -> Vec:
    """Make sure of one lane's draw, and enter it in the shared counts. `moved` has the words that changed topic."""
    width, at = len(weights.blocks) * LANES, step * LANES + lane
    word, old, topic = group.words.flat[at], group.topics.flat[at], group.drawn.flat[lane]
    if count(moved == word):
        _weigh_topics(weights, group, motion, step, lane)
        topic = group.drawn.flat[lane] = _draw_again(group.odds[lane], weights.topics, group.uniforms.flat[lane])
    bound, uniform = group.bounds.flat[topic], group.uniforms.flat[LANES + lane]
    if uniform * (bound + np.float32(2 * LANES)) > bound:  # otherwise it passes, whatever the actual total is
        totals = group.sums.flat
        for each in range(weights.topics):
            totals[each] = weights.totals[each] + (group.total_change[each] - np.float32(each == old))
        if uniform * totals[topic] > bound:
            for each in range(weights.topics):
                group.odds[lane, each] *= group.bounds[each] / max(totals[each], weights.empty_total)
            spare = _uniform(_random(_random(~seed, step), lane), 0)
            topic = group.drawn.flat[lane] = _draw_again(group.odds[lane], weights.topics, spare)
    for block in range(0, width, LANES):
        move = _one_hot(topic, block) - _one_hot(old, block)
        _add(group.total_change, block, move)
        _add(group.word_change, word * width + block, move)
    return where(lane_numbers() == lane, word if topic != old else -1, moved)


@inlined
def _draw_components(weights: Weights, group: _Group, motion: Motion, step: int) -> None:
    """Draw a flow component for every lane's token, given its new topic."""
    components, width = len(weights.nu_offset), len(weights.blocks) * LANES
    topics, were = load(group.drawn, 0), load(motion.components, step * LANES)
    counted_in = where(topics == load(group.topics, step * LANES), were, NO_FLOW)
    own = lane_numbers() * ((components + 2) * width) + topics
    total = splat(np.float32(0.0))
    for component in range(components):
        others = gather(group.counts, own + component * width)
        others = where(counted_in == component, others - 1.0, others)
        total = total + (gather(weights.gamma, topics + component * width) + others) * load(
            motion.density, component * LANES
        )
        store(motion.scratch, component * LANES, total)
    chosen, threshold = splat(np.int32(0)), total * load(group.uniforms, 2 * LANES)
    for component in range(components - 1):
        chosen = where(load(motion.scratch, component * LANES) < threshold, chosen + 1, chosen)
    store(group.drawn, LANES, where(were == NO_FLOW, NO_FLOW, chosen))


@inlined
def _sweep_group(weights: Weights, group: _Group, motion: Motion, sizes: np.ndarray, seed: np.uint64) -> None:
    """Sweep eight images. Each phase has its own loop over the lanes, so that the processor overlaps their work."""
    topics, components, drawn, lanes = group.topics.flat, motion.components.flat, group.drawn.flat, len(sizes)
    for step in range(sizes[0]):
        while step >= sizes[lanes - 1]:
            lanes -= 1
        at = step * LANES
        predict(motion, step)
        for block in range(0, len(weights.blocks) * LANES, LANES):
            bound = load(weights.totals, block) + (load(group.total_change, block) - LANES)
            store(group.bounds, block, where(bound > weights.empty_total, bound, weights.empty_total))
        for lane in range(LANES):
            bits = _random(seed, at + lane)
            for which in range(3):
                group.uniforms.flat[which * LANES + lane] = _uniform(bits, which)
        for lane in range(lanes):
            _weigh_topics(weights, group, motion, step, lane)
        _draw_topics(weights, group)
        moved = splat(np.int32(-1))
        for lane in range(lanes):
            moved = _settle(weights, group, motion, step, lane, moved, seed)
        _draw_components(weights, group, motion, step)
        for lane in range(lanes):
            was, component = components[at + lane], drawn[LANES + lane]
            _recount(weights, group, lane, topics[at + lane], was, drawn[lane], component)
            if component != was:
                for changed, sign in ((was, -1.0), (component, 1.0)):
                    observe(motion, lane, changed, step, sign)
                    reshape(motion, lane, changed)
        store(group.topics, at, load(group.drawn, 0))
        store(motion.components, at, load(group.drawn, LANES))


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
            observe(motion, lane, component, step, 1.0)
    for row in range(components):
        reshape(motion, lane, row)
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
    for component, moment in np.ndindex(motion.moments.shape[1:]):
        tally.moments[image, component, moment] = motion.moments[lane, component, moment]


@kernel
def sweep(tokens: Tokens, weights: Weights, tally: Tally, seed: np.uint64) -> None:
    """Redraw every token once, in place. `tally.word_change` accumulates over sweeps; the rest is rewritten."""
    components, width = len(weights.nu_offset), len(weights.blocks) * LANES
    sizes, total_change = tokens.starts[1:] - tokens.starts[:-1], np.zeros(width, np.float32)
    for word in range(len(tally.word_change)):
        for block in weights.blocks:
            _add(total_change, block, load(tally.word_change, word * width + block))
    for first in range(0, len(sizes), LANES):
        steps, lanes = sizes[first], min(LANES, len(sizes) - first)
        motion = Motion(
            flow=np.zeros((steps, 2, LANES), np.float32),
            components=np.full((steps, LANES), NO_FLOW, np.int32),
            moments=np.zeros((LANES, components, MOMENTS), np.float64),
            shapes=np.zeros((components, SHAPE, LANES), np.float32),
            density=np.zeros((components, LANES), np.float32),
            scratch=np.zeros((components, LANES), np.float32),
            nu_offset=weights.nu_offset,
        )
        group = _Group(
            words=np.zeros((steps, LANES), np.int32),
            topics=np.zeros((steps, LANES), np.int32),
            drawn=np.zeros((2, LANES), np.int32),
            counts=np.zeros((LANES, components + 2, width), np.float32),
            uniforms=np.zeros((3, LANES), np.float32),
            odds=np.zeros((LANES, width), np.float32),
            sums=np.zeros((width, LANES), np.float32),
            bounds=np.zeros(width, np.float32),
            total_change=total_change,
            word_change=tally.word_change,
        )
        for at in np.ndindex(motion.moments.shape):
            motion.moments[at] = weights.moments[at[1:]]
        for lane in range(lanes):
            _lay_out(tokens, weights.component_bits, group, motion, first + lane, lane)
        _sweep_group(weights, group, motion, sizes[first : first + lanes], _random(seed, first))
        for lane in range(lanes):
            _put_back(tokens, weights.component_bits, tally, group, motion, first + lane, lane)
