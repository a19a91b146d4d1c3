"""One collapsed Gibbs sweep of FLDA, compiled.

With every count leaving out the token at hand (word w, flow v, image i):

    P(topic t, component l) ~ (N_wt + beta) / (N_t + W beta) * (N_it + alpha_t)
                              * (N_itl + gamma_tl) / sum_l (N_itl + gamma_tl) * StudentT_il(v)

A token without flow keeps the first line alone.

Tokens are drawn one after another, each over vectors of eight topics. Three things make that quick.

- Each draw first asks whether the token stays as it is. Most do, which changes no count, so the processor runs ahead.
- All factors but N_wt + beta are kept from one token to the next while flow and component are the same, and most flow
  is exactly zero.
- Eight images take turns, so that their densities are computed at once. A turn is a run of tokens with the same flow.
  The order of the scan thus follows from the data alone: if it depended on the draws, the chain would not be exact.
"""

from typing import NamedTuple

import numpy as np

from flobject_scale.flda.lanes import MOMENTS, NO_FLOW, SHAPE, Flow, Motion, density, observe, predict, reshape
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


class Weights(NamedTuple):
    """What stays fixed during a sweep. Topic axes are padded to whole vectors, and a padding topic has alpha 0.

    A tuple's length is part of its type. So the kernel is compiled for each T and L, with short loops unrolled.
    """

    words: np.ndarray  # (W, T) float32: the merged N_wt
    totals: np.ndarray  # (T,) float32: its column sums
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


class _Space(NamedTuple):
    """Working space for the topics, and for the eight images that take turns."""

    flow_bits: np.ndarray  # (tokens, 1) int64: `Tokens.flow`, so that one comparison covers both axes and NaN
    words: np.ndarray  # (W, T) float32: N_wt as it is now
    word_change: np.ndarray
    total_change: np.ndarray  # (T,) float32: the column sums of `word_change`
    images: np.ndarray  # (8,) int64: the one in each lane
    next: np.ndarray  # (8,) int64: its next token
    stops: np.ndarray  # (8,) int64: the end of its tokens
    counts: np.ndarray  # (8, L + 2, T) float32: its row of `Tally.counts`
    factors: np.ndarray  # (3, T) float32
    sums: np.ndarray  # float32: running sums of odds
    alike: np.ndarray  # int32: for each state, how many tokens with an image's first flow have it


@inlined
def _uniform(seed: np.uint64, number: int) -> np.float32:
    """Return SplitMix64's output at that step, scaled to [0, 1]. Small values keep float32's full precision."""
    bits = seed + np.uint64(number + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.float32(np.int64(bits >> np.uint64(1))) * np.float32(2.0**-63)


@inlined
def _sizes(weights: Weights) -> tuple[int, int]:
    """Return L and the padded T, as constants that the compiler knows."""
    return len(weights.nu_offset), len(weights.blocks) * LANES


@inlined
def _row(weights: Weights, lane: int, number: int) -> int:
    """Return where a row of a lane's counts starts."""
    components, width = _sizes(weights)
    return (lane * (components + 2) + number) * width


@inlined
def _block_of(weights: Weights, topic: int) -> int:
    return topic & -LANES if len(weights.blocks) > 1 else 0


@inlined
def _flow(tokens: Tokens, token: int) -> Flow:
    return tokens.flow.flat[2 * token], tokens.flow.flat[2 * token + 1]


@inlined
def _index(array: np.ndarray, at: int) -> int:
    """Return an item as a full-width integer, as each other type would have the helpers compiled again."""
    return int(np.intp(array.flat[at]))


@inlined
def _unpack(weights: Weights, state: int) -> tuple[int, int]:
    """Return a state's topic and component."""
    return state >> weights.component_bits, state & ((1 << weights.component_bits) - 1)


@inlined
def _add(weights: Weights, array: np.ndarray, row: int, topic: int, amount: float) -> None:
    """Add to one topic's count. It changes by a vector, as a vector load would stall behind a scalar store."""
    block = _block_of(weights, topic)
    one_hot = where(lane_numbers() == topic - block, splat(np.float32(amount)), 0.0)
    store(array, row + block, load(array, row + block) + one_hot)


@inlined
def _count_in_image(weights: Weights, space: _Space, lane: int, topic: int, component: int, amount: float) -> None:
    components = len(weights.nu_offset)
    _add(weights, space.counts, _row(weights, lane, components + 1), topic, amount)
    if component != NO_FLOW:
        _add(weights, space.counts, _row(weights, lane, components), topic, amount)
        _add(weights, space.counts, _row(weights, lane, component), topic, amount)


@inlined
def _count_word(weights: Weights, space: _Space, row: int, topic: int, amount: float) -> None:
    _add(weights, space.words, row, topic, amount)
    _add(weights, space.total_change, 0, topic, amount)
    space.word_change.flat[row + topic] += np.float32(amount)


@inlined
def _factorise(weights: Weights, space: _Space, motion: Motion, lane: int, own: int, block: int) -> None:
    """Compute a block of `space.factors`, for a token in component `own` whose densities have been predicted."""
    components, width = _sizes(weights)
    alpha, in_image = load(weights.alpha, block), load(space.counts, _row(weights, lane, components + 1) + block)
    in_corpus = load(weights.totals, block) + load(space.total_change, block)
    above, below = in_image + alpha, in_corpus + weights.empty_total
    own_above, own_below = in_image - 1.0 + alpha, in_corpus - 1.0 + weights.empty_total
    if own == NO_FLOW:
        arrives, shifts, stays = above / below, splat(np.float32(0.0)), own_above / own_below
    else:
        others = splat(np.float32(-0.0))
        for component in range(components):
            share = load(space.counts, _row(weights, lane, component) + block)
            share = share + load(weights.gamma, component * width + block)
            others = others + share * density(motion, lane, component, True)
        flowing = load(space.counts, _row(weights, lane, components) + block)
        gammas = load(weights.gamma, components * width + block)
        scale, own_scale = above / (below * (flowing + gammas)), own_above / (own_below * (flowing - 1.0 + gammas))
        members, gamma = load(space.counts, _row(weights, lane, own) + block), load(weights.gamma, own * width + block)
        height = density(motion, lane, own, False)
        arrives = scale * (others + (members + gamma) * height)
        shifts, stays = own_scale * others, own_scale * ((members - 1.0 + gamma) * height)
    store(space.factors, _ARRIVES * width + block, arrives)
    store(space.factors, _SHIFTS * width + block, shifts)
    store(space.factors, _STAYS * width + block, stays)


@inlined
def _weigh_other_topics(weights: Weights, space: _Space, row: int, old: int) -> Vec:
    """Return a token's odds of leaving for each other topic, summed over the blocks. Keeps the running sums."""
    width, odds = _sizes(weights)[1], splat(np.float32(-0.0))
    for block in range(0, width, LANES):
        factors = where(lane_numbers() + block == old, 0.0, load(space.factors, _ARRIVES * width + block))
        odds = odds + (load(space.words, row + block) + weights.beta) * factors
        store(space.sums, block, odds)
    return odds


@inlined
def _weigh_own_topic(weights: Weights, space: _Space, row: int, old: int) -> tuple[np.float32, np.float32]:
    """Return a token's odds of changing its component alone, and of staying as it is."""
    width, word = _sizes(weights)[1], space.words.flat[row + old] - np.float32(1.0) + weights.beta
    return word * space.factors.flat[_SHIFTS * width + old], word * space.factors.flat[_STAYS * width + old]


@inlined
def _topic_at(weights: Weights, space: _Space, odds: Vec, point: np.float32) -> int:
    """Return the topic in whose odds a point falls, with those laid end to end in `topic_order`."""
    within, passed = point - sums_before(odds), 0
    for block in range(0, _sizes(weights)[1], LANES):
        passed += count(load(space.sums, block) < within)
    return weights.topic_order.flat[passed]


@inlined
def _draw_component(
    weights: Weights, space: _Space, motion: Motion, lane: int, topic: int, without_own: bool, uniform: np.float32
) -> int:
    """Draw a component for a token that moves, given its topic."""
    components, width = _sizes(weights)
    odds, chosen = np.float32(-0.0), 0
    for component in range(components):
        share = (
            space.counts.flat[_row(weights, lane, component) + topic] + weights.gamma.flat[component * width + topic]
        )
        odds += share * density(motion, lane, component, without_own)
        space.sums.flat[component] = odds
    for component in range(components - 1):
        chosen += space.sums.flat[component] < uniform * odds
    return chosen


@inlined
def _move(
    tokens: Tokens, weights: Weights, space: _Space, motion: Motion, lane: int, token: int, topic: int, component: int
) -> None:
    """Give a token its new topic and component, in its state, the counts and the moments."""
    row, own = tokens.words.flat[token] * _sizes(weights)[1], _index(motion.own, lane)
    for each, amount in ((_unpack(weights, _index(tokens.state, token))[0], -1.0), (topic, 1.0)):
        _count_word(weights, space, row, each, amount)
        _count_in_image(weights, space, lane, each, own, amount)
    if component != own:  # as a branch, which is seldom taken, so that the counts need not wait for that draw
        for each, amount in ((own, -1.0), (component, 1.0)):
            _add(weights, space.counts, _row(weights, lane, each), topic, amount)
            observe(motion, lane, each, _flow(tokens, token), amount)
    tokens.state.flat[token] = topic << weights.component_bits | max(component, 0)


@inlined
def _draw_run(tokens: Tokens, weights: Weights, space: _Space, motion: Motion, lane: int, seed: np.uint64) -> bool:
    """Redraw a lane's next tokens, for as long as the densities hold for them. Returns whether the moments changed."""
    width, first, own = _sizes(weights)[1], space.next.flat[lane], _index(motion.own, lane)
    flow_bits = space.flow_bits.flat[first]
    for block in range(0, width, LANES):
        _factorise(weights, space, motion, lane, own, block)
    for token in range(first, space.stops.flat[lane]):
        old, component = _unpack(weights, _index(tokens.state, token))
        if space.flow_bits.flat[token] != flow_bits or (component != own and own != NO_FLOW):
            break
        space.next.flat[lane], row = token + 1, tokens.words.flat[token] * width
        odds = _weigh_other_topics(weights, space, row, old)
        leaves, (shifts, stays) = total(odds), _weigh_own_topic(weights, space, row, old)
        point = (leaves + (shifts + stays)) * _uniform(seed, 2 * token)
        if point < leaves + shifts:
            topic, component = _topic_at(weights, space, odds, point) if point < leaves else old, own
            if own != NO_FLOW:
                uniform = _uniform(seed, 2 * token + 1)
                component = _draw_component(weights, space, motion, lane, topic, topic == old, uniform)
            _move(tokens, weights, space, motion, lane, token, topic, component)
            if component != own:
                return True
            _factorise(weights, space, motion, lane, own, _block_of(weights, topic))
            if width > LANES:
                _factorise(weights, space, motion, lane, own, _block_of(weights, old))
    return False


@inlined
def _present(tokens: Tokens, weights: Weights, space: _Space, motion: Motion, lane: int) -> None:
    """Put a lane's next token where `predict` reads it."""
    token = space.next.flat[lane]
    (x, y), own = _flow(tokens, token), _unpack(weights, _index(tokens.state, token))[1]
    if np.isnan(x):
        x, y, own = np.float32(0.0), np.float32(0.0), NO_FLOW
    motion.flow.flat[lane], motion.flow.flat[LANES + lane], motion.own.flat[lane] = x, y, own


@inlined
def _enter(weights: Weights, space: _Space, motion: Motion, lane: int, state: int, flow: Flow, amount: int) -> None:
    """Add that many tokens of one state and flow to their image's counts and moments."""
    topic, component = _unpack(weights, state)
    if np.isnan(flow[0]):
        component = NO_FLOW
    else:
        observe(motion, lane, component, flow, amount)
    _count_in_image(weights, space, lane, topic, component, amount)


@inlined
def _take_up(tokens: Tokens, weights: Weights, space: _Space, motion: Motion, lane: int, image: int) -> None:
    """Put an image in a lane, and count its tokens. Those that share the first one's flow are entered together."""
    start, stop = tokens.starts[image], tokens.starts[image + 1]
    space.images[lane], space.next[lane], space.stops[lane] = image, start, stop
    for at in range(_row(weights, lane, 0), _row(weights, lane + 1, 0), LANES):
        store(space.counts, at, splat(np.float32(0.0)))
    for at in range(weights.moments.size):
        motion.moments.flat[at * LANES + lane] = weights.moments.flat[at]
    for token in range(start, stop):
        if space.flow_bits.flat[token] == space.flow_bits.flat[start]:
            space.alike.flat[tokens.state.flat[token]] += 1
        else:
            _enter(weights, space, motion, lane, _index(tokens.state, token), _flow(tokens, token), 1)
    for state in range(len(space.alike)):
        if space.alike.flat[state]:
            _enter(weights, space, motion, lane, state, _flow(tokens, start), _index(space.alike, state))
            space.alike.flat[state] = 0


@inlined
def _put_away(weights: Weights, tally: Tally, space: _Space, motion: Motion, lane: int) -> None:
    """Copy the counts and moments of a lane's image to the tally, and leave the lane empty."""
    image, size = space.images[lane], _row(weights, 1, 0)
    for at in range(0, size, LANES):
        store(tally.counts, image * size + at, load(space.counts, lane * size + at))
    for at in range(weights.moments.size):
        tally.moments.flat[image * weights.moments.size + at] = motion.moments.flat[at * LANES + lane]
    space.images[lane] = _NO_IMAGE


@inlined
def _take_turns(tokens: Tokens, weights: Weights, tally: Tally, space: _Space, motion: Motion, seed: np.uint64) -> None:
    """Give the lanes their turns until all images are swept. A lane that has finished one takes the next."""
    images = len(tokens.starts) - 1
    lane = taken = finished = int(np.intp(0))  # a literal 0 would have every helper compiled twice
    is_predicted = is_shaped = False
    while finished < images:
        token, stop = space.next.flat[lane], space.stops.flat[lane]
        if token < stop:
            if not is_predicted:
                if not is_shaped:
                    reshape(motion)
                predict(motion)
                is_predicted = is_shaped = True
            if _draw_run(tokens, weights, space, motion, lane, seed):
                is_shaped = False
        elif space.images.flat[lane] != _NO_IMAGE:
            _put_away(weights, tally, space, motion, lane)
            finished += 1
        elif taken < images:
            _take_up(tokens, weights, space, motion, lane, taken)
            taken, is_shaped = taken + 1, False
        following = space.next.flat[lane]
        if following < space.stops.flat[lane]:
            _present(tokens, weights, space, motion, lane)
            if token < stop and space.flow_bits.flat[following] == space.flow_bits.flat[token]:
                is_predicted = False  # its turn goes on, with new densities
                continue
        lane = (lane + 1) % LANES
        is_predicted &= lane != 0


@kernel
def sweep(tokens: Tokens, weights: Weights, tally: Tally, seed: np.uint64) -> None:
    """Redraw every token once, in place. `tally.word_change` accumulates over sweeps; the rest is rewritten."""
    components, width = _sizes(weights)
    space = _Space(
        flow_bits=tokens.flow.view(np.int64),
        words=np.empty(weights.words.shape, np.float32),
        word_change=tally.word_change,
        total_change=np.zeros(width, np.float32),
        images=np.full(LANES, _NO_IMAGE),
        next=np.zeros(LANES, np.int64),
        stops=np.zeros(LANES, np.int64),
        counts=np.zeros((LANES, components + 2, width), np.float32),
        factors=np.zeros((3, width), np.float32),
        sums=np.zeros(max(width, components), np.float32),
        alike=np.zeros(width << weights.component_bits, np.int32),
    )
    motion = Motion(
        flow=np.zeros((2, LANES), np.float32),
        own=np.zeros(LANES, np.int32),
        moments=np.zeros((components, MOMENTS, LANES), np.float64),
        shapes=np.zeros((components, SHAPE, LANES), np.float32),
        densities=np.zeros((2, components, LANES), np.float32),
        nu_offset=weights.nu_offset,
    )
    for row in range(0, space.words.size, width):
        for block in range(0, width, LANES):
            change = load(tally.word_change, row + block)
            store(space.words, row + block, load(weights.words, row + block) + change)
            store(space.total_change, block, load(space.total_change, block) + change)
    _take_turns(tokens, weights, tally, space, motion, seed)
