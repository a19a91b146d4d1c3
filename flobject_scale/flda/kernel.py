"""One collapsed Gibbs sweep of FLDA, compiled.

There are W words, T topics and L flow components an image. N counts tokens by word w, topic t, image i and component l.
With every count leaving out the token at hand (word w, flow v, image i):

    P(topic t, component l) ~ (N_wt + beta) / (N_t + W beta) * (N_it + alpha_t)
                              * (N_itl + gamma_tl) / sum_l (N_itl + gamma_tl) * StudentT_il(v)

A token without flow keeps the first line alone. Images can also be folded in: N_wt and N_t are then fixed, and do not
count their tokens.

Tokens are drawn one after another, each over vectors of eight topics, called blocks. Three things make that quick.

- Each draw first asks whether the token stays as it is. Most do, which changes no count, so the processor runs ahead.
- All factors but N_wt + beta are kept from one token to the next while flow and component are the same, and most flow
  is exactly zero.
- Eight images take turns, each in a lane, so that their densities are computed at once. A turn is a run of tokens with
  the same flow. The order of the scan thus follows from the data alone: if it depended on the draws, the chain would
  not be exact.
"""

from typing import NamedTuple

import numpy as np

from flobject_scale.flda.lanes import (
    MOMENTS,
    NO_FLOW,
    PARAMETERS,
    Flow,
    Motion,
    density,
    observe,
    update_densities,
    update_parameters,
)
from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import LANES, Vec, count, lane_numbers, load, splat, store, sums_before, total, where

# What N_wt + beta is multiplied by, for a token that: comes from another topic; keeps its topic and changes its
# component; keeps both.
_ARRIVES, _SHIFTS, _STAYS = range(3)
_NO_IMAGE = -1


class Tokens(NamedTuple):
    """The images of one partition, end to end. A sweep is quickest if each starts with its commonest flow."""

    starts: np.ndarray  # (images + 1,) int64
    words: np.ndarray  # (tokens,) uint16
    flow: np.ndarray  # (tokens, 2) float32; NaN where there is none
    state: np.ndarray  # (tokens,) unsigned: topic << component_bits | component
    draw_offsets: np.ndarray  # (images,) int64: added to a token's position, to number its random draws


class SweepConstants(NamedTuple):
    """What stays fixed during a sweep. Topic axes are padded to whole vectors, and a padding topic has alpha 0.

    A tuple's length is part of its type. So the kernel is compiled for each T and L, with short loops unrolled.
    """

    words: np.ndarray  # (W, T) float32: the merged N_wt
    totals: np.ndarray  # (T,) float32: its column sums
    own: np.float32  # what a token of the partition counts for in those: 1, or 0 if it is folded in
    beta: np.float32
    empty_total: np.float32  # W beta
    alpha: np.ndarray  # (T,) float32
    gamma: np.ndarray  # (L + 1, T) float32; the last row is the sum of the others
    moments: np.ndarray  # (L, 6) float64: the normal-inverse-Wishart prior, as pseudo-observations
    nu_offset: tuple[float, ...]  # (L,)
    blocks: tuple[int, ...]  # the first topic of each vector
    topic_order: np.ndarray  # (T + 1,): the first topic of each block, then the second of each, and so on
    component_bits: int


class Tally(NamedTuple):
    """What a sweep leaves behind. Counts are whole numbers in float32, exact below 2**24."""

    word_change: np.ndarray  # (W, T): how the partition has changed N_wt
    counts: np.ndarray  # (images, L + 2, T): N_itl for each l, then its sum over l, then N_it
    moments: np.ndarray  # (images, L, 6) float64, the prior's included


class _Scratch(NamedTuple):
    """Working space for the topics, and for the eight images that take turns."""

    flow_bits: np.ndarray  # (tokens, 1) int64: `Tokens.flow`, so that one comparison covers both axes and NaN
    words: np.ndarray  # (W, T) float32: N_wt as it is now
    word_change: np.ndarray  # `Tally.word_change`
    total_change: np.ndarray  # (T,) float32: the column sums of `word_change`
    images: np.ndarray  # (8,) int64: the one in each lane
    next: np.ndarray  # (8,) int64: its next token
    stops: np.ndarray  # (8,) int64: the end of its tokens
    draw_offsets: np.ndarray  # (8,) int64: its item of `Tokens.draw_offsets`
    counts: np.ndarray  # (8, L + 2, T) float32: its row of `Tally.counts`
    factors: np.ndarray  # (3, T) float32: all of a token's odds but the word's factor
    sums: np.ndarray  # float32: running sums of odds
    state_counts: np.ndarray  # int32: for each state, how many tokens with an image's first flow have it


@inlined
def _uniform(seed: np.uint64, number: int) -> np.float32:
    """Return the numbered random number of a SplitMix64 stream, in [0, 1]. Small ones keep float32's full precision."""
    bits = seed + np.uint64(number + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.float32(np.int64(bits >> np.uint64(1))) * np.float32(2.0**-63)


@inlined
def _components(constants: SweepConstants) -> int:
    """Return the number of flow components, L. As a tuple's length, it is a constant to the compiler."""
    return len(constants.nu_offset)


@inlined
def _width(constants: SweepConstants) -> int:
    """Return the number of topics, padded to whole vectors. It is a constant to the compiler."""
    return len(constants.blocks) * LANES


@inlined
def _counts_at(constants: SweepConstants, lane: int, row: int) -> int:
    """Return the flat offset of `scratch.counts[lane, row]`."""
    return (lane * (_components(constants) + 2) + row) * _width(constants)


@inlined
def _block_of(constants: SweepConstants, topic: int) -> int:
    """Return the first topic of the vector of eight that holds a topic."""
    return topic & -LANES if len(constants.blocks) > 1 else 0


@inlined
def _flow(tokens: Tokens, token: int) -> Flow:
    """Return a token's flow, (dx, dy)."""
    return tokens.flow.flat[2 * token], tokens.flow.flat[2 * token + 1]


@inlined
def _integer(array: np.ndarray, at: int) -> int:
    """Return an array's item as a full-width integer, since each narrower type would compile the helpers again."""
    return int(np.intp(array.flat[at]))


@inlined
def _unpack(constants: SweepConstants, state: int) -> tuple[int, int]:
    """Return the topic and the component that are packed into a token's state."""
    return state >> constants.component_bits, state & ((1 << constants.component_bits) - 1)


@inlined
def _add_to_count(
    constants: SweepConstants, counts: np.ndarray, row_at: int, topic: int, amount: float | np.float32
) -> None:
    """Add to one topic's count, in the row that starts at a flat offset.

    The whole vector is stored, since a later vector load would stall behind a scalar store.
    """
    block = _block_of(constants, topic)
    one_hot = where(lane_numbers() == topic - block, splat(np.float32(amount)), 0.0)
    store(counts, row_at + block, load(counts, row_at + block) + one_hot)


@inlined
def _count_in_image(
    constants: SweepConstants, scratch: _Scratch, lane: int, topic: int, component: int, amount: float
) -> None:
    """Add so many tokens to the counts of a lane's image: to its topic's, and if they have flow, to its component's."""
    components = _components(constants)
    _add_to_count(constants, scratch.counts, _counts_at(constants, lane, components + 1), topic, amount)  # N_it
    if component != NO_FLOW:
        _add_to_count(
            constants, scratch.counts, _counts_at(constants, lane, components), topic, amount
        )  # the sum of N_itl
        _add_to_count(constants, scratch.counts, _counts_at(constants, lane, component), topic, amount)  # N_itl


@inlined
def _count_word(constants: SweepConstants, scratch: _Scratch, word_at: int, topic: int, amount: float) -> None:
    """Add so many tokens to a word's count in a topic, and record the change. `word_at` is its row's flat offset."""
    _add_to_count(constants, scratch.words, word_at, topic, amount * constants.own)
    _add_to_count(constants, scratch.total_change, 0, topic, amount * constants.own)
    scratch.word_change.flat[word_at + topic] += np.float32(amount)


@inlined
def _update_factors(
    constants: SweepConstants, scratch: _Scratch, motion: Motion, lane: int, current: int, block: int
) -> None:
    """Compute the part of a token's odds that does not depend on its word, for a block of eight topics.

    The token is the lane's next, and is in the `current` component. Each topic gets three `scratch.factors`: for a
    token that arrives from another topic, for one that keeps the topic and shifts to another component, and for one
    that stays as it is. In the last two, the token is among the topic's counts, so they are taken less one.
    """
    components = _components(constants)
    width = _width(constants)
    # (N_it + alpha_t) / (N_t + W beta)
    alpha = load(constants.alpha, block)
    in_image = load(scratch.counts, _counts_at(constants, lane, components + 1) + block)
    in_corpus = load(constants.totals, block) + load(scratch.total_change, block)
    numerator = in_image + alpha
    denominator = in_corpus + constants.empty_total
    numerator_less_one = in_image - 1.0 + alpha
    denominator_less_one = in_corpus - constants.own + constants.empty_total
    if current == NO_FLOW:
        arrives = numerator / denominator
        shifts = splat(np.float32(0.0))
        stays = numerator_less_one / denominator_less_one
    else:
        # The sum of (N_itl + gamma_tl) * StudentT_il(v) over all components but the current one.
        other_components = splat(np.float32(-0.0))  # adding to -0 costs no instruction
        for component in range(components):
            share = load(scratch.counts, _counts_at(constants, lane, component) + block)
            share = share + load(constants.gamma, component * width + block)
            other_components = other_components + share * density(motion, lane, component, True)
        with_flow = load(scratch.counts, _counts_at(constants, lane, components) + block)
        gamma_sum = load(constants.gamma, components * width + block)
        scale = numerator / (denominator * (with_flow + gamma_sum))
        scale_less_one = numerator_less_one / (denominator_less_one * (with_flow - 1.0 + gamma_sum))
        members = load(scratch.counts, _counts_at(constants, lane, current) + block)
        gamma = load(constants.gamma, current * width + block)
        current_density = density(motion, lane, current, False)
        arrives = scale * (other_components + (members + gamma) * current_density)
        shifts = scale_less_one * other_components
        stays = scale_less_one * ((members - 1.0 + gamma) * current_density)
    store(scratch.factors, _ARRIVES * width + block, arrives)
    store(scratch.factors, _SHIFTS * width + block, shifts)
    store(scratch.factors, _STAYS * width + block, stays)


@inlined
def _odds_of_other_topics(constants: SweepConstants, scratch: _Scratch, word_at: int, old_topic: int) -> Vec:
    """Return a token's odds of leaving its topic for each other one, summed over the blocks into one vector.

    The running sum after each block is left in `scratch.sums`, for `_topic_at`.
    """
    width = _width(constants)
    odds = splat(np.float32(-0.0))
    for block in range(0, width, LANES):
        factors = where(lane_numbers() + block == old_topic, 0.0, load(scratch.factors, _ARRIVES * width + block))
        odds = odds + (load(scratch.words, word_at + block) + constants.beta) * factors
        store(scratch.sums, block, odds)
    return odds


@inlined
def _odds_of_same_topic(
    constants: SweepConstants, scratch: _Scratch, word_at: int, topic: int
) -> tuple[np.float32, np.float32]:
    """Return a token's odds of keeping its topic but changing its component, and its odds of keeping both."""
    width = _width(constants)
    word_factor = scratch.words.flat[word_at + topic] - constants.own + constants.beta
    shifts = word_factor * scratch.factors.flat[_SHIFTS * width + topic]
    stays = word_factor * scratch.factors.flat[_STAYS * width + topic]
    return shifts, stays


@inlined
def _topic_at(constants: SweepConstants, scratch: _Scratch, odds: Vec, point: np.float32) -> int:
    """Return the topic in whose odds a random point falls, when those are laid end to end in `topic_order`.

    `odds` and `scratch.sums` come from `_odds_of_other_topics`.

    Topics lie in vectors of eight lanes, and that order takes lane 0 of every vector, then lane 1, and so on. So a
    topic's cumulative odds are those of all earlier lanes plus its own lane's running sum, and the answer follows from
    how many of them lie below the point.
    """
    within_lane = point - sums_before(odds)
    topics_passed = 0
    for block in range(0, _width(constants), LANES):
        topics_passed += count(load(scratch.sums, block) < within_lane)
    return constants.topic_order.flat[topics_passed]


@inlined
def _draw_component(
    constants: SweepConstants,
    scratch: _Scratch,
    motion: Motion,
    lane: int,
    topic: int,
    without_own: bool,
    uniform: np.float32,
) -> int:
    """Draw a flow component for a lane's next token, given its topic. `without_own` rules out the one that it is in."""
    components = _components(constants)
    odds = np.float32(-0.0)
    for component in range(components):
        members = scratch.counts.flat[_counts_at(constants, lane, component) + topic]
        gamma = constants.gamma.flat[component * _width(constants) + topic]
        odds += (members + gamma) * density(motion, lane, component, without_own)
        scratch.sums.flat[component] = odds
    chosen = 0  # the number of running sums that lie below the random point, counted without a branch
    for component in range(components - 1):
        chosen += scratch.sums.flat[component] < uniform * odds
    return chosen


@inlined
def _reassign(
    tokens: Tokens,
    constants: SweepConstants,
    scratch: _Scratch,
    motion: Motion,
    lane: int,
    token: int,
    new_topic: int,
    new_component: int,
) -> None:
    """Give a token its new topic and component, in its state, the counts and the moments."""
    word_at = tokens.words.flat[token] * _width(constants)
    old_component = _integer(motion.component, lane)
    old_topic, _ = _unpack(constants, _integer(tokens.state, token))
    # First move it between topics within its old component, and then between components within its new topic.
    for topic, amount in ((old_topic, -1.0), (new_topic, 1.0)):
        _count_word(constants, scratch, word_at, topic, amount)
        _count_in_image(constants, scratch, lane, topic, old_component, amount)
    if new_component != old_component:  # a branch that is seldom taken, so the counts need not wait for that draw
        for component, amount in ((old_component, -1.0), (new_component, 1.0)):
            _add_to_count(constants, scratch.counts, _counts_at(constants, lane, component), new_topic, amount)
            observe(motion, lane, component, _flow(tokens, token), amount)
    tokens.state.flat[token] = new_topic << constants.component_bits | max(new_component, 0)


@inlined
def _draw_run(
    tokens: Tokens, constants: SweepConstants, scratch: _Scratch, motion: Motion, lane: int, seed: np.uint64
) -> bool:
    """Redraw a lane's next tokens while they have the same flow and component, and so share their densities.

    Returns True, and stops, if a token changes its component: the moments have then changed.

    Each token gets one Gibbs draw among three outcomes: it leaves its topic, it keeps the topic and shifts to another
    flow component, or it stays as it is.
    """
    width = _width(constants)
    first = scratch.next.flat[lane]
    run_component = _integer(motion.component, lane)
    run_flow = scratch.flow_bits.flat[first]
    draw_offset = scratch.draw_offsets.flat[lane]
    for block in range(0, width, LANES):
        _update_factors(constants, scratch, motion, lane, run_component, block)
    for token in range(first, scratch.stops.flat[lane]):
        old_topic, component = _unpack(constants, _integer(tokens.state, token))
        if scratch.flow_bits.flat[token] != run_flow or (component != run_component and run_component != NO_FLOW):
            break
        scratch.next.flat[lane] = token + 1
        word_at = tokens.words.flat[token] * width
        odds = _odds_of_other_topics(constants, scratch, word_at, old_topic)
        leaves = total(odds)
        shifts, stays = _odds_of_same_topic(constants, scratch, word_at, old_topic)
        point = (leaves + (shifts + stays)) * _uniform(seed, 2 * (token + draw_offset))
        if point < leaves + shifts:  # the token changes its topic, its component or both
            topic = _topic_at(constants, scratch, odds, point) if point < leaves else old_topic
            component = run_component
            if run_component != NO_FLOW:
                uniform = _uniform(seed, 2 * (token + draw_offset) + 1)
                component = _draw_component(constants, scratch, motion, lane, topic, topic == old_topic, uniform)
            _reassign(tokens, constants, scratch, motion, lane, token, topic, component)
            if component != run_component:
                return True
            _update_factors(constants, scratch, motion, lane, run_component, _block_of(constants, topic))
            if width > LANES:  # the old topic may lie in another block of eight
                _update_factors(constants, scratch, motion, lane, run_component, _block_of(constants, old_topic))
    return False


@inlined
def _load_next_token(tokens: Tokens, constants: SweepConstants, scratch: _Scratch, motion: Motion, lane: int) -> None:
    """Copy the flow and the component of a lane's next token to `motion`, where `update_densities` reads them."""
    token = scratch.next.flat[lane]
    x, y = _flow(tokens, token)
    _, component = _unpack(constants, _integer(tokens.state, token))
    if np.isnan(x):
        x = y = np.float32(0.0)
        component = NO_FLOW
    motion.flow.flat[lane] = x
    motion.flow.flat[LANES + lane] = y
    motion.component.flat[lane] = component


@inlined
def _count_tokens(
    constants: SweepConstants, scratch: _Scratch, motion: Motion, lane: int, state: int, flow: Flow, amount: int
) -> None:
    """Add that many tokens of one state and flow to the counts and moments of a lane's image.

    A lane is one of the eight images that are swept together. A state packs a topic and a flow component.
    """
    topic, component = _unpack(constants, state)
    if np.isnan(flow[0]):
        component = NO_FLOW
    else:
        observe(motion, lane, component, flow, amount)
    _count_in_image(constants, scratch, lane, topic, component, amount)


@inlined
def _start_image(
    tokens: Tokens, constants: SweepConstants, scratch: _Scratch, motion: Motion, lane: int, image: int
) -> None:
    """Put an image in a lane, and build its counts and moments from its tokens' states.

    A lane is one of the eight slots for images that are swept together. A token's state packs its topic and its flow
    component, and the moments are each component's sums of flow and of its products.
    """
    start, stop = tokens.starts[image], tokens.starts[image + 1]
    scratch.images[lane] = image
    scratch.next[lane] = start
    scratch.stops[lane] = stop
    scratch.draw_offsets[lane] = tokens.draw_offsets[image]
    # The counts start from zero, and the moments from the prior's.
    for at in range(_counts_at(constants, lane, 0), _counts_at(constants, lane + 1, 0), LANES):
        store(scratch.counts, at, splat(np.float32(0.0)))
    for at in range(constants.moments.size):
        motion.moments.flat[at * LANES + lane] = constants.moments.flat[at]
    # Most tokens have the first one's flow. Those are tallied by state, and then added together.
    for token in range(start, stop):
        if scratch.flow_bits.flat[token] == scratch.flow_bits.flat[start]:
            scratch.state_counts.flat[tokens.state.flat[token]] += 1
        else:
            _count_tokens(constants, scratch, motion, lane, _integer(tokens.state, token), _flow(tokens, token), 1)
    for state in range(len(scratch.state_counts)):
        if scratch.state_counts.flat[state]:
            amount = _integer(scratch.state_counts, state)
            _count_tokens(constants, scratch, motion, lane, state, _flow(tokens, start), amount)
            scratch.state_counts.flat[state] = 0


@inlined
def _finish_image(constants: SweepConstants, tally: Tally, scratch: _Scratch, motion: Motion, lane: int) -> None:
    """Copy the counts and moments of a lane's image to the tally, and leave the lane empty."""
    image = scratch.images[lane]
    size = _counts_at(constants, 1, 0)  # of one image's counts
    for at in range(0, size, LANES):
        store(tally.counts, image * size + at, load(scratch.counts, lane * size + at))
    for at in range(constants.moments.size):
        tally.moments.flat[image * constants.moments.size + at] = motion.moments.flat[at * LANES + lane]
    scratch.images[lane] = _NO_IMAGE


@inlined
def _take_turns(
    tokens: Tokens, constants: SweepConstants, tally: Tally, scratch: _Scratch, motion: Motion, seed: np.uint64
) -> None:
    """Go round the eight lanes until every image is swept.

    In its turn, a lane redraws a run of tokens with the same flow, hands in a finished image, or starts the next one.
    Densities are computed for all lanes at once, so usually only once a round.
    """
    images = len(tokens.starts) - 1
    lane = started = finished = int(np.intp(0))  # a literal 0 would have every helper compiled twice
    densities_are_current = parameters_are_current = False
    while finished < images:
        token = scratch.next.flat[lane]
        stop = scratch.stops.flat[lane]
        if token < stop:
            if not densities_are_current:
                if not parameters_are_current:
                    update_parameters(motion)
                update_densities(motion)
                densities_are_current = parameters_are_current = True
            if _draw_run(tokens, constants, scratch, motion, lane, seed):
                parameters_are_current = False
        elif scratch.images.flat[lane] != _NO_IMAGE:
            _finish_image(constants, tally, scratch, motion, lane)
            finished += 1
        elif started < images:
            _start_image(tokens, constants, scratch, motion, lane, started)
            started += 1
            parameters_are_current = False
        following = scratch.next.flat[lane]
        if following < scratch.stops.flat[lane]:
            _load_next_token(tokens, constants, scratch, motion, lane)
            if token < stop and scratch.flow_bits.flat[following] == scratch.flow_bits.flat[token]:
                densities_are_current = False  # its turn goes on, with new densities
                continue
        lane = (lane + 1) % LANES
        densities_are_current &= lane != 0  # in a new round, every lane has a new token


@kernel
def sweep(tokens: Tokens, constants: SweepConstants, tally: Tally, seed: np.uint64) -> None:
    """Run one Gibbs sweep: redraw every token's topic and flow component once, in `tokens.state`.

    `tally.word_change` accumulates over sweeps. The rest of the tally is rewritten.
    """
    components = _components(constants)
    width = _width(constants)
    scratch = _Scratch(
        flow_bits=tokens.flow.view(np.int64),
        words=np.empty(constants.words.shape, np.float32),
        word_change=tally.word_change,
        total_change=np.zeros(width, np.float32),
        images=np.full(LANES, _NO_IMAGE),
        next=np.zeros(LANES, np.int64),
        stops=np.zeros(LANES, np.int64),
        draw_offsets=np.zeros(LANES, np.int64),
        counts=np.zeros((LANES, components + 2, width), np.float32),
        factors=np.zeros((3, width), np.float32),
        sums=np.zeros(max(width, components), np.float32),
        state_counts=np.zeros(width << constants.component_bits, np.int32),
    )
    motion = Motion(
        flow=np.zeros((2, LANES), np.float32),
        component=np.zeros(LANES, np.int32),
        moments=np.zeros((components, MOMENTS, LANES), np.float64),
        parameters=np.zeros((components, PARAMETERS, LANES), np.float32),
        densities=np.zeros((2, components, LANES), np.float32),
        nu_offset=constants.nu_offset,
    )
    # The word counts start as the merged ones, plus what this partition's earlier sweeps have changed.
    for word_at in range(0, scratch.words.size, width):
        for block in range(0, width, LANES):
            change = load(tally.word_change, word_at + block) * constants.own
            store(scratch.words, word_at + block, load(constants.words, word_at + block) + change)
            store(scratch.total_change, block, load(scratch.total_change, block) + change)
    _take_turns(tokens, constants, tally, scratch, motion, seed)
