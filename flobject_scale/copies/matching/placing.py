"""Temporal alignment: find the offset in time at which a query shows a source's stored frames.

Equal detail proves only that the scene is the same, and a fixed camera's scene is the same at all times. An offset is
judged by the difference between one stored frame and the next, in which the background, a logo and a border all cancel.
"""

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flobject_scale.copies.matching.footage import Footage
from flobject_scale.copies.matching.placements import Placement
from flobject_scale.copies.matching.shortlist import Anchor
from flobject_scale.copies.matching.speeds import other_speed
from flobject_scale.copies.matching.views import fit_clip_view
from flobject_scale.media.comparison.alignment import TimeMap
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.vision.picture import Box
from flobject_scale.vision.registration import agreement, blocks_of, from_box, is_on_paper, unit

# Seconds
MARGIN = 4  # on each side of the frames that voted, over which a match may go on
WIDE_MARGIN = 60  # the same in a static scene, where the votes say little about the time
_OFFSET_STEP = 0.02
_PEAK_RADIUS = 0.3  # between two offsets that are both verified
_FRAME_SLACK = 0.05  # a little over one frame
_EPSILON = 0.01  # well under one frame

_MAX_PEAKS = 4  # offsets that are verified at a time

# Agreements
SAME_SLIDE = 0.95  # the slides of one template differ in little
_SAME_STATIC_SCENE = 0.75
_MIN_AGREEMENT = 0.5
_SCORE_TOLERANCE = 0.02

# Correlations of two frames' details
_RELATED_CORRELATION = 0.25
_ACROSS_A_CUT = 0.3  # below this, a pair may have one frame on each side of a cut
FIXED_CAMERA = 0.6  # between neighbouring stored frames
_DISTINCTIVE = 0.6  # above this, one frame can place a query

# Distances between consecutive frames, which are 1 minus their correlation
_MIN_UNUSUAL_DISTANCE = 0.15
_UNUSUAL_FACTOR = 3  # times the median distance, on top of that
_CUT_DISTANCE = 0.5
_CERTAIN_CUT_DISTANCE = 0.8
_NEAR_LARGEST_DISTANCE = 0.85  # a share of the largest distance

# The cheap score of an offset
_CHANGE_FLOOR = 0.01  # is added to a change's squared length, which is 0 in a static scene
_MAX_PROJECTION = 1.2
_TIE_BREAK_WEIGHT = 0.01

# Sizes of a change between two frames: its mean square in the block that changes most
_FAINT_MOTION = 0.03
_CLEAR_MOTION = 0.12
_STRONG_MOTION = 2 * _CLEAR_MOTION

# Cosines between the query's change and the source's
_SAME_CHANGE = 0.35
_SAME_CHANGE_IF_FIXED = 0.55  # on a fixed camera, one frame that is alike by chance already gives 0.5
_SAME_CHANGE_IF_SPARSE = 0.8  # stored frames of two moments that are merely near give more still
_UNRELATED_CHANGE = 0.2

# Evidence, of which one shared change gives up to 1
_AGREEMENT_GAIN = 0.2
_DISAGREEMENT_GAIN = -2
_SOME_EVIDENCE = 0.35
_ENOUGH_EVIDENCE = 1
_ENOUGH_AT_ANOTHER_SPEED = 1.5  # a free speed fits more by chance
_DISTINCTIVE_FRAME_WEIGHT = 0.1
_STATIC_FRAME_WEIGHT = 0.01
_RIVAL_SHARE = 0.9  # of the best offset's evidence, above which another offset makes it ambiguous

_SIMILAR_LENGTH = 0.8  # a share of the seconds that another speed places


class _FramePair(NamedTuple):
    """The numbers of a stored frame and of the query's frame at the same moment."""

    stored: int
    query: int


class _Change(NamedTuple):
    """How alike the query's and the source's changes are, from one pair of frames to the next."""

    margin: float  # by which they are more alike than chance, from -1 to 1
    size: float  # of the larger change
    is_contradicted: bool  # both sides change much, in unrelated ways

    @property
    def evidence(self) -> float:
        """The margin, scaled down where little moves."""
        if self.size <= _FAINT_MOTION:
            return 0
        return self.margin * min(self.size / _CLEAR_MOTION, 1)


def place_near_anchor(
    catalogue: Catalogue, source: Source, query: Footage, anchor: Anchor, margin: float, speed: float = 1
) -> list[Placement]:
    """Align a query with a source's stored frames, within `margin` seconds of where an anchor puts it.

    `speed` is a guess at the source's seconds for each second of the query.
    """
    clock = TimeMap(anchor.time - speed * anchor.query_time, speed)
    stored = Footage.stored(catalogue, source, clock(query.times[0]) - margin, clock(query.end) + margin)
    fit = fit_clip_view(query.retimed(speed), stored, anchor._replace(query_time=speed * anchor.query_time))
    if not fit:
        return []
    return TemporalAligner(query, stored, fit.view, fit.shared).placements()


class TemporalAligner:
    """Aligns a query's frames in time with a source's stored frames. An offset is source time minus query time."""

    def __init__(self, query: Footage, stored: Footage, view: np.ndarray, shared: Box) -> None:
        """`view` maps the source's frame into the query's. Only the box `shared` of the source's frame is compared."""
        self._query = query
        self._stored = stored
        self._view = view
        self._query_details = query.details(view @ from_box(shared))
        self._stored_details = stored.details(from_box(shared))
        self._query_vectors = unit(self._query_details)
        self._stored_vectors = unit(self._stored_details)
        self._correlations = self._stored_vectors @ self._query_vectors.T  # (stored frames, query frames)
        # From each frame of the query to the next: 1 minus their correlation.
        self._query_frame_distances = 1 - np.einsum("ij,ij->i", self._query_vectors[1:], self._query_vectors[:-1])
        self._is_unplaced = np.ones(len(query.times), bool)

    def placements(self) -> list[Placement]:
        """Return where the query's spans lie in the source: at normal speed, unless another speed fits better."""
        normal = list(self._place_greedily())
        if not self._query.is_dense:
            return normal
        speed = other_speed(self._query, self._query_vectors, self._stored, self._stored_vectors)
        if speed is None:
            return normal
        retimed = self._placements_at_speed(speed)
        return retimed if _is_better_speed(retimed, normal) else normal

    def _placements_at_speed(self, speed: float) -> list[Placement]:
        """Align the query with its times multiplied by `speed`, and return the result in its own times."""
        aligner = copy.copy(self)  # it shares the details and the correlations
        aligner._query = self._query.retimed(speed)
        return [
            placement._replace(
                query_start=placement.query_start / speed,
                query_end=placement.query_end / speed,
                clock=TimeMap(placement.clock.offset, speed),
            )
            for placement in aligner._place_greedily()
        ]

    def _place_greedily(self) -> Iterator[Placement]:
        """Yield the best placement, set its frames aside, and repeat for the rest of the query."""
        times = self._query.times
        self._is_unplaced = np.ones(len(times), bool)
        while best := self._best_placement():
            yield best
            is_covered = (times >= best.query_start - _FRAME_SLACK) & (times <= best.query_end + _FRAME_SLACK)
            if not (is_covered & self._is_unplaced).any():
                return
            self._is_unplaced &= ~is_covered

    def _best_placement(self) -> Placement | None:
        """Verify the likely offsets, and return the best. It is ambiguous if an overlapping one is nearly as good."""
        verified = list(filter(None, map(self._verify, self._likely_offsets())))
        if not verified:
            return None
        best = max(verified, key=lambda placement: (not placement.is_ambiguous, placement.evidence))
        rivals = [
            other
            for other in verified
            if other is not best and other.query_start < best.query_end and best.query_start < other.query_end
        ]
        if any(rival.evidence > _RIVAL_SHARE * best.evidence for rival in rivals):
            return best._replace(is_ambiguous=True)
        return best

    def _query_frames_at(self, offsets: np.ndarray | float) -> np.ndarray:
        """Return, for each stored frame, the number of the query's frame at the same moment under an offset.

        It is -1 if the query has no frame there, or if an earlier placement has taken that frame. For offsets of shape
        (n, 1), the result is (n, stored frames).
        """
        numbers = self._query.shown_at(self._stored.times - offsets)
        return np.where(self._is_unplaced[numbers], numbers, -1)

    def _likely_offsets(self) -> list[float]:
        """Score every offset at which the two sides overlap, and return the few best by non-maximum suppression."""
        lowest = self._stored.times[0] - self._query.end
        highest = self._stored.times[-1] - self._query.times[0]
        offsets = np.arange(lowest, highest + _OFFSET_STEP, _OFFSET_STEP)
        scores = self._offset_scores(offsets)
        peaks: list[float] = []
        while len(peaks) < _MAX_PEAKS and scores.max(initial=0) > 0:
            tied = np.flatnonzero(scores == scores.max())  # these offsets pair the same frames
            peak = offsets[tied[len(tied) // 2]]
            peaks.append(self._snap_to_frames(float(peak)))
            scores[np.abs(offsets - peak) < _PEAK_RADIUS] = 0
        return peaks

    def _offset_scores(self, offsets: np.ndarray) -> np.ndarray:
        """Return a cheap score for each offset in seconds, from how well the stored frames show in the query there.

        An offset pairs each stored frame with the query's frame at the same moment. It scores mainly where the picture
        changes in the same way on both sides, from one such pair to the next.
        """
        correlations = self._correlations
        stored_frames = np.arange(len(self._stored.times))
        query_frames = self._query_frames_at(offsets[:, None])
        pair_correlations = np.where(
            query_frames >= 0, correlations[stored_frames, query_frames], 0
        )  # (offsets, stored frames)

        # Take consecutive stored frames s0 and s1, and their query frames q0 and q1. The projection
        # (s1 - s0) . (q1 - q0) / |s1 - s0|^2 is 1 if the two changes are equal. Its numerator is four correlations.
        later_with_earlier = correlations[stored_frames[1:], query_frames[:, :-1]]
        earlier_with_later = correlations[stored_frames[:-1], query_frames[:, 1:]]
        squared_changes = np.square(np.diff(self._stored_vectors, axis=0)).sum(axis=1) + _CHANGE_FLOOR
        projections = (
            pair_correlations[:, 1:] + pair_correlations[:, :-1] - later_with_earlier - earlier_with_later
        ) / squared_changes
        are_both_pairs_related = np.minimum(pair_correlations[:, 1:], pair_correlations[:, :-1]) > _RELATED_CORRELATION
        projections *= are_both_pairs_related
        change_scores = np.square(projections.clip(0, _MAX_PROJECTION)).sum(axis=1)

        # A stored frame also counts if it is more like this frame of the query than like a typical one.
        above_typical = (pair_correlations - np.median(correlations, axis=1)).clip(0) * (
            pair_correlations > _RELATED_CORRELATION
        )
        tie_breakers = _TIE_BREAK_WEIGHT * pair_correlations.clip(0).sum(axis=1)
        return change_scores + above_typical.sum(axis=1) + tie_breakers

    def _snap_to_frames(self, offset: float) -> float:
        """Refine an offset to the median time between its paired frames, as long as that pairs the same frames."""
        query_frames = self._query_frames_at(offset)
        differences = self._stored.times - self._query.times[query_frames]
        refined = float(np.median(differences[query_frames >= 0]))
        if abs(refined - offset) < _FRAME_SLACK and np.array_equal(self._query_frames_at(refined), query_frames):
            return refined
        return offset

    def _verify(self, offset: float) -> Placement | None:
        """Return the best run of matching frames at an offset as a placement, or None if no run is convincing.

        Each stored frame is paired with the query's frame at the same moment. The evidence for the offset is that both
        sides change alike from one pair to the next. Without that, one distinctive frame will do. Failing that too, a
        static scene that agrees well gives an ambiguous placement.
        """
        pairs = self._pairs_at(offset)
        agreements = [agreement(self._query_details[pair.query], self._stored_details[pair.stored]) for pair in pairs]
        changes = [self._compare_change(earlier, later) for earlier, later in pairwise(pairs)]
        first, last, evidence = _best_run(self._pair_gains(pairs, agreements), self._change_gains(pairs, changes))
        run_agreements = [score for score in agreements[first : last + 1] if score is not None]
        if not run_agreements or np.mean(run_agreements) <= _MIN_AGREEMENT:
            return None

        is_ambiguous = False
        if evidence < _SOME_EVIDENCE:
            evidence = self._distinctive_frame_evidence(pairs[first : last + 1]) if self._query.is_dense else 0
            if not evidence:
                nearby_changes = changes[max(first - 1, 0) : last + 1]
                if not self._is_same_static_scene(pairs[first], run_agreements, nearby_changes):
                    return None
                evidence = _STATIC_FRAME_WEIGHT * sum(run_agreements)
                is_ambiguous = True

        start, is_start_definite = self._start_of_run(pairs[first], offset)
        end, is_end_definite = self._end_of_run(pairs[last], offset)
        if evidence < _ENOUGH_EVIDENCE and not (is_start_definite and is_end_definite):
            return None  # the query goes on without a cut, and no longer agrees
        return Placement(
            start, end, TimeMap(offset), float(np.mean(run_agreements)), is_ambiguous, evidence, self._view
        )

    def _pairs_at(self, offset: float) -> list[_FramePair]:
        """Pair each stored frame with the query's frame at an offset, if the query has one there."""
        query_frames = self._query_frames_at(offset)
        stored_frames = np.flatnonzero(query_frames >= 0).tolist()
        return [self._pair_frames(stored, query_frames[stored]) for stored in stored_frames]

    def _pair_frames(self, stored: int, query: int) -> _FramePair:
        """Pair two frames. If they are unrelated, a neighbour of the query's frame is taken if it fits better.

        At another frame rate, a cut can fall one frame earlier or later.
        """
        if self._query.is_dense and self._correlations[stored, query] < _ACROSS_A_CUT:
            previous = max(query - 1, 0)
            query = previous + int(np.argmax(self._correlations[stored, previous : query + 2]))
        return _FramePair(stored, query)

    def _compare_change(self, earlier: _FramePair, later: _FramePair) -> _Change:
        """Measure how alike the source's and the query's changes are, from one pair of simultaneous frames to the next.

        The measure is the cosine of the two frame differences, in which the blocks that move count most.
        """
        stored_change = self._stored_details[later.stored] - self._stored_details[earlier.stored]
        query_change = self._query_details[later.query] - self._query_details[earlier.query]
        stored_energy = blocks_of(stored_change * stored_change)
        query_energy = blocks_of(query_change * query_change)
        product = blocks_of(stored_change * query_change)
        # A change in the query alone counts for half, as it may be a caption.
        motion = np.maximum(stored_energy, query_energy / 2)
        weights = np.minimum(motion / _CLEAR_MOTION, 1) ** 2  # squared, so that mere noise weighs next to nothing
        norms = np.sqrt((weights * stored_energy).sum() * (weights * query_energy).sum() + 1e-9)
        cosine = (weights * product).sum() / norms

        threshold = self._cosine_threshold(earlier, later)
        do_both_move = min(stored_energy.max(), query_energy.max()) > _STRONG_MOTION
        return _Change(
            margin=max(float(cosine - threshold) / (1 - threshold), -1),  # 0 at the threshold, and 1 if equal
            size=float(motion.max()),
            is_contradicted=bool(do_both_move and cosine < _UNRELATED_CHANGE),
        )

    def _cosine_threshold(self, earlier: _FramePair, later: _FramePair) -> float:
        """Return the cosine that the two sides' changes must exceed to be more alike than chance."""
        if not self._query.is_dense:
            return _SAME_CHANGE_IF_SPARSE
        is_fixed = self._stored_vectors[earlier.stored] @ self._stored_vectors[later.stored] > FIXED_CAMERA
        return _SAME_CHANGE_IF_FIXED if is_fixed else _SAME_CHANGE

    def _pair_gains(self, pairs: list[_FramePair], agreements: list[float | None]) -> np.ndarray:
        """Return what each pair of simultaneous frames adds to the score of a run that includes it.

        A pair that agrees adds a little. One that disagrees gets minus infinity, which no run can cross, unless it may
        be a passing glitch. Then it only costs a penalty.
        """
        gains = np.zeros(len(pairs))
        for number, score in enumerate(agreements):
            if score is not None:  # two plain frames say nothing
                gains[number] = _AGREEMENT_GAIN if score > _MIN_AGREEMENT else _DISAGREEMENT_GAIN
        disagrees = gains < 0
        gains[disagrees & ~self._may_be_glitches(pairs, disagrees)] = -np.inf
        return gains

    def _may_be_glitches(self, pairs: list[_FramePair], disagrees: np.ndarray) -> np.ndarray:
        """Tell for each pair of simultaneous frames whether fast motion or a flash could excuse its disagreeing.

        The query must be decoded video, the pairs before and after must not disagree, and one of those two must be in
        this pair's shot.
        """
        is_glitch = np.zeros(len(pairs), bool)
        if self._query.is_dense:
            shots = np.array([self._stored.shot_ends[pair.stored] for pair in pairs])
            is_in_shot_of_next = shots[1:] == shots[:-1]
            is_glitch[1:-1] = ~disagrees[:-2] & ~disagrees[2:] & (is_in_shot_of_next[:-1] | is_in_shot_of_next[1:])
        return is_glitch

    def _change_gains(self, pairs: list[_FramePair], changes: list[_Change]) -> list[float]:
        """Return what the change from each pair of frames to the next adds to the score of a run.

        It is minus infinity, which no run can cross, if the two sides change in unrelated ways or may differ in
        between.
        """
        return [
            -np.inf if change.is_contradicted or self._may_differ_between(earlier, later) else change.evidence
            for change, (earlier, later) in zip(changes, pairwise(pairs), strict=True)
        ]

    def _may_differ_between(self, earlier: _FramePair, later: _FramePair) -> bool:
        """Tell whether one side may have footage that the other lacks, between two pairs of simultaneous frames.

        That is so if a stored frame between them has no counterpart, or if the query cuts away to another picture.
        """
        if later.stored > earlier.stored + 1:
            return True
        if not self._query.is_dense:
            return later.query > earlier.query + 1
        distances = self._query_frame_distances[earlier.query : later.query]
        if not len(distances):
            return False
        cuts = np.flatnonzero(distances > max(_CUT_DISTANCE, _unusual_distance(distances)))
        if self._stored.shot_ends[earlier.stored] != self._stored.shot_ends[later.stored]:
            # The later stored frame starts a shot, so a cut in the query's last two frames is in the source too.
            cuts = cuts[cuts < len(distances) - 2]
        if not len(cuts):
            return False
        # A flash or a caption looks like a cut too. So look halfway from the first cut to the next, and see whether
        # the query's picture there is unlike both stored frames.
        next_cut = cuts[1] if len(cuts) > 1 else len(distances)
        halfway = earlier.query + (cuts[0] + 1 + next_cut) // 2
        return bool(self._correlations[[earlier.stored, later.stored], halfway].max() < 1 - _CUT_DISTANCE)

    def _distinctive_frame_evidence(self, pairs: list[_FramePair]) -> float:
        """Return a little evidence if a stored frame is far more like its query frame than like its own neighbours.

        Such a frame fixes the time by itself. Without one, return 0.
        """
        evidence = 0.0
        for pair in pairs:
            with_query = float(self._correlations[pair.stored, pair.query])
            neighbours = self._stored_vectors[self._stored.neighbours(pair.stored)]
            with_neighbours = float((neighbours @ self._stored_vectors[pair.stored]).max(initial=0))
            if with_query > _DISTINCTIVE and with_neighbours < FIXED_CAMERA * with_query:
                evidence = max(evidence, _DISTINCTIVE_FRAME_WEIGHT * with_query)
        return evidence

    def _is_same_static_scene(self, first: _FramePair, agreements: list[float], changes: list[_Change]) -> bool:
        """Tell whether a run without shared motion still shows one scene: little moves, and its frames agree well."""
        if any(change.size > _STRONG_MOTION for change in changes):
            return False
        threshold = SAME_SLIDE if is_on_paper(self._stored_details[first.stored]) else _SAME_STATIC_SCENE
        return bool(np.mean(agreements) >= threshold)

    def _start_of_run(self, first: _FramePair, offset: float) -> tuple[float, bool]:
        """Return the query's time at which a run starts, and whether a cut or the start of either side fixes that.

        `first` is the run's first pair of matching frames, and `offset` is source time minus query time. The true start
        lies between that pair and the stored frame before it. If nothing fixes it, it is taken to be halfway.
        """
        times = self._query.times
        latest = times[first.query]
        if not self._query.is_dense:  # the query is stored frames too, and every shot begins with one
            return float(latest), True
        earliest = max(self._stored.times[max(first.stored - 1, 0)] - offset, times[0])
        earliest_frame = int(np.searchsorted(times, earliest - _EPSILON))
        if cuts := self._cuts_between(max(earliest_frame - 1, 0), first.query):
            return float(min(cuts[-1], latest)), True
        if first.stored == 0 or earliest <= times[0] + _EPSILON:
            return float(min(earliest, latest)), True
        return float(min((earliest + latest) / 2, latest)), False

    def _end_of_run(self, last: _FramePair, offset: float) -> tuple[float, bool]:
        """Return the query's time at which a run ends, and whether a cut or the end of either side fixes that.

        `last` is the run's last pair of matching frames, and `offset` is source time minus query time. The true end
        lies between that pair and the stored frame after it. If nothing fixes it, it is taken to be halfway.
        """
        query = self._query
        next_stored_time = _time_after(self._stored, last.stored)
        latest = min(next_stored_time - offset, query.end)
        if not query.is_dense:  # the query is stored frames too, so the run lasts until either side's next one
            return float(min(latest, _time_after(query, last.query))), True
        last_time = query.times[last.query]
        earliest = last_time + _EPSILON
        latest_frame = int(np.searchsorted(query.times, latest + _EPSILON))
        if cuts := self._cuts_between(last.query, min(latest_frame, len(query.times) - 1)):
            return float(max(cuts[0], earliest)), True
        if next_stored_time >= self._stored.end or latest >= query.end - _EPSILON:
            return float(max(latest, earliest)), True
        return float(max((latest + last_time) / 2, earliest)), False

    def _cuts_between(self, first: int, last: int) -> list[float]:
        """Return the times of the strongest cuts between two frames of the query, in order. There may be none."""
        distances = self._query_frame_distances[first:last]
        if not len(distances):
            return []
        # A cut stands out from the other distances, or is very large anyway. It is also near the largest of them.
        threshold = max(
            min(_unusual_distance(distances), _CERTAIN_CUT_DISTANCE), _NEAR_LARGEST_DISTANCE * distances.max()
        )
        return self._query.times[first + 1 + np.flatnonzero(distances >= threshold)].tolist()


def _time_after(footage: Footage, number: int) -> float:
    """Return the time of the next frame, or the footage's end after its last frame."""
    return footage.times[number + 1] if number + 1 < len(footage.times) else footage.end


def _unusual_distance(distances: np.ndarray) -> float:
    """Return the distance from one frame to the next that would stand out from these distances, as a cut does."""
    return _MIN_UNUSUAL_DISTANCE + _UNUSUAL_FACTOR * np.median(distances)


def _best_run(pair_gains: np.ndarray, change_gains: list[float]) -> tuple[int, int, float]:
    """Find the run of consecutive frame pairs with the greatest total gain.

    Return its first and last pair's numbers, and its gain from changes alone. Change n lies between pair n and pair n +
    1.
    """
    interleaved = np.zeros(len(pair_gains) + len(change_gains))
    interleaved[::2] = pair_gains
    interleaved[1::2] = change_gains
    start, end = _maximum_subarray(interleaved)
    first = (start + 1) // 2
    last = end // 2
    return first, last, float(interleaved[2 * first + 1 : 2 * last : 2].sum())


def _maximum_subarray(values: np.ndarray) -> tuple[int, int]:
    """Return the first and last index of the subarray with the greatest sum (Kadane). Of equals, the last to end."""
    best_range = (0, -1)
    best_total = -np.inf
    start = 0
    total = 0.0
    for index, value in enumerate(values.tolist()):
        if total < 0:
            start = index
            total = 0.0
        total += value
        if total >= best_total:
            best_total = total
            best_range = (start, index)
    return best_range


def _is_better_speed(retimed: list[Placement], normal: list[Placement]) -> bool:
    """Tell whether the placements at another speed beat those at normal speed.

    They need strong evidence, and more of it in all. They must also cover clearly more of the query, or else agree
    about as well.
    """
    if not any(placement.evidence >= _ENOUGH_AT_ANOTHER_SPEED for placement in retimed):
        return False
    if sum(placement.evidence for placement in retimed) <= sum(placement.evidence for placement in normal):
        return False
    if _total_length(normal) < _SIMILAR_LENGTH * _total_length(retimed):
        return True
    # A wrong speed can stretch a short span over more stored frames, and so gain evidence. Each then agrees less.
    return _mean_score(retimed) > _mean_score(normal) - _SCORE_TOLERANCE


def _total_length(placements: list[Placement]) -> float:
    return sum(placement.length for placement in placements)


def _mean_score(placements: list[Placement]) -> float:
    """Return the placements' mean score, weighted by their lengths."""
    lengths = [placement.length for placement in placements]
    return float(np.average([placement.score for placement in placements], weights=lengths))
