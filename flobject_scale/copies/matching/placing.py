"""The offset in time at which a query shows a source's stored frames.

Detail says that a view is the same, and a fixed camera's is at all times. What changes from one stored frame to the
next says that a moment is: the background, a logo and a border all cancel out of that difference.
"""

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flobject_scale.copies.matching.footage import Footage
from flobject_scale.copies.matching.speeds import other_speed
from flobject_scale.media.comparison.alignment import TimeMap
from flobject_scale.vision.picture import Box
from flobject_scale.vision.registration import agreement, blocks_of, from_box, is_on_paper, unit

_OFFSET_STEP = 0.02
_PEAKS, _APART = 4, 0.3  # offsets that are looked at closely, and the seconds between them
_AGREES = 0.5
_MOVES, _STIRS = 0.12, 0.03  # the mean square change of the block that changes most
# The cosine that two changes must exceed. In a fixed view, one frame that is alike by chance gives a half. Stored
# frames of two moments that are merely near give more.
_SAME_CHANGE, _SAME_IN_FIXED_VIEW, _SAME_IF_STORED = 0.35, 0.55, 0.8
_FIXED = 0.6  # the correlation of neighbouring stored frames
_SAME_VIEW, SAME_SLIDE = 0.75, 0.95  # agreements, where nothing moves; the slides of one template differ in little
_LONE = 0.6  # the correlation at which one frame is proof enough
_SOME, _ENOUGH = 0.35, 1  # evidence, of which one change that agrees gives up to 1
_ENOUGH_AT_ANOTHER_SPEED = 1.5  # since a free speed fits more by chance
_AS_MUCH = 0.8  # of the seconds that another speed places
_SAME_SCORE = 0.02
_OTHER_CHANGE = 0.2  # the cosine below which two large changes are of different footage
_CUT = 0.5  # one less the correlation of the frames on either side, at least
_RIVAL = 0.9


class Placement(NamedTuple):
    query_start: float
    query_end: float
    clock: TimeMap  # from the query's time to the source's
    score: float
    is_ambiguous: bool
    evidence: float
    view: np.ndarray  # from fractions of the source's frame to fractions of the query's


class _Change(NamedTuple):
    """How the query and the source change from one stored frame to the next."""

    margin: float  # by which the two changes are more alike than chance, from -1 to 1
    size: float  # of the larger
    is_contradicted: bool  # both change much, and in unrelated ways


class Comparison:
    """All frames of a query against a source's stored ones, in one view."""

    def __init__(self, query: Footage, stored: Footage, view: np.ndarray, shared: Box) -> None:
        self._query = query
        self._stored = stored
        self._view = view
        self._theirs, self._ours = query.details(view @ from_box(shared)), stored.details(from_box(shared))
        self._theirs_unit, self._ours_unit = unit(self._theirs), unit(self._ours)
        self._correlations = self._ours_unit @ self._theirs_unit.T
        self._query_steps = 1 - np.einsum("ij,ij->i", self._theirs_unit[1:], self._theirs_unit[:-1])

    def placements(self) -> list[Placement]:
        """Return the places of the query's spans, at the usual speed unless another has more evidence."""
        usual = list(self._placements())
        if not self._query.is_dense:
            return usual
        speed = other_speed(self._query, self._theirs_unit, self._stored, self._ours_unit)
        if speed is None:
            return usual
        retimed = copy.copy(self)
        retimed._query = self._query.retimed(speed)
        others = [
            place._replace(
                query_start=place.query_start / speed,
                query_end=place.query_end / speed,
                clock=TimeMap(place.clock.offset, speed),
            )
            for place in retimed._placements()
        ]
        return others if _is_better_speed(others, usual) else usual

    def _placements(self) -> Iterator[Placement]:
        """Yield the best place for a span of the query, and then for what is left of it."""
        self._is_free = np.ones(len(self._query.times) + 1, bool)
        self._is_free[-1] = False  # it stands for no frame
        while found := [each for offset in self._likely_offsets() if (each := self._placed(offset))]:
            best = max(found, key=lambda each: (not each.is_ambiguous, each.evidence))
            rivals = (
                each
                for each in found
                if each is not best and each.query_start < best.query_end and best.query_start < each.query_end
            )
            yield best._replace(
                is_ambiguous=best.is_ambiguous or any(each.evidence > _RIVAL * best.evidence for each in rivals)
            )
            times = self._query.times
            is_taken = self._is_free[:-1] & (times >= best.query_start - 0.05) & (times <= best.query_end + 0.05)
            if not is_taken.any():
                return
            self._is_free[:-1] &= ~is_taken

    def _shown(self, offsets: np.ndarray | float) -> np.ndarray:
        shown = self._query.shown_at(self._stored.times - offsets)
        return np.where(self._is_free[shown], shown, -1)

    def _likely_offsets(self) -> list[float]:
        """Return the few at which the stored frames and their changes are best seen in the query."""
        stored, matrix = self._stored.times, self._correlations
        offsets = np.arange(stored[0] - self._query.end, stored[-1] - self._query.times[0] + _OFFSET_STEP, _OFFSET_STEP)
        shown, rows = self._shown(offsets[:, None]), np.arange(len(stored))
        own, earlier, later = np.where(shown >= 0, matrix[rows, shown], 0), shown[:, :-1], shown[:, 1:]
        steps = np.square(np.diff(self._ours_unit, axis=0)).sum(axis=1) + 0.01
        seen = (own[:, 1:] + own[:, :-1] - matrix[rows[1:], earlier] - matrix[rows[:-1], later]) / steps
        seen *= np.minimum(own[:, 1:], own[:, :-1]) > 0.25
        peaks = (own - np.median(matrix, axis=1)).clip(0) * (own > 0.25)
        scores = np.square(seen.clip(0, 1.2)).sum(axis=1) + peaks.sum(axis=1) + 0.01 * own.clip(0).sum(axis=1)
        best: list[float] = []
        while len(best) < _PEAKS and scores.max(initial=0) > 0:
            tied = np.flatnonzero(scores == scores.max())  # those that pair the same frames
            best.append(self._exact(float(offsets[tied[len(tied) // 2]])))
            scores[np.abs(offsets - offsets[tied[len(tied) // 2]]) < _APART] = 0
        return best

    def _exact(self, offset: float) -> float:
        shown = self._shown(offset)
        exact = float(np.median((self._stored.times - self._query.times[shown])[shown >= 0]))
        return exact if abs(exact - offset) < 0.05 and np.array_equal(self._shown(exact), shown) else offset

    def _placed(self, offset: float) -> Placement | None:
        shown = self._shown(offset)
        frames = [self._closest(number, shown[number]) for number in np.flatnonzero(shown >= 0).tolist()]
        agreements = [agreement(self._theirs[theirs], self._ours[ours]) for ours, theirs in frames]
        changes = [self._change(*pair) for pair in pairwise(frames)]
        gains = np.zeros(max(2 * len(frames) - 1, 0))
        gains[::2] = [0 if each is None else 0.2 if each > _AGREES else -2 for each in agreements]
        gains[1::2] = [margin * min(size / _MOVES, 1) * (size > _STIRS) for margin, size, _ in changes]
        # However much agrees on both sides of other footage, a run must not reach across it.
        gains[::2][self._are_of_other_footage(frames, agreements)] = -np.inf
        for number, change in enumerate(changes):
            if change.is_contradicted or self._may_differ_between(frames[number], frames[number + 1]):
                gains[2 * number + 1] = -np.inf
        first, last = _best_run(gains)
        scores = [each for each in agreements[(first + 1) // 2 : last // 2 + 1] if each is not None]
        if not scores or np.mean(scores) <= _AGREES:
            return None
        first, last = (first + 1) // 2, last // 2
        evidence, is_ambiguous = float(gains[2 * first + 1 : 2 * last : 2].sum()), False
        if evidence < _SOME:
            least = SAME_SLIDE if is_on_paper(self._ours[frames[first][0]]) else _SAME_VIEW
            if self._query.is_dense and (lone := self._lone(frames[first : last + 1])):
                evidence = lone
            elif (
                any(size > 2 * _MOVES for _, size, _ in changes[max(first - 1, 0) : last + 1])
                or np.mean(scores) < least
            ):
                return None  # something moves, and not as it did
            else:
                evidence, is_ambiguous = 0.01 * sum(scores), True
        start, end, is_bounded = self._extent(frames[first], frames[last], offset)
        if evidence < _ENOUGH and not is_bounded:
            return None  # the query goes on without a cut, and no longer agrees
        return Placement(start, end, TimeMap(offset), float(np.mean(scores)), is_ambiguous, evidence, self._view)

    def _are_of_other_footage(self, frames: list[tuple[int, int]], agreements: list[float | None]) -> np.ndarray:
        """Tell which pairs disagree, other than a lone one within a shot, which fast motion or a flash can explain."""
        disagrees = np.array([score is not None and score <= _AGREES for score in agreements], bool)
        if not self._query.is_dense:
            return disagrees
        shots = np.array([self._stored.shot_ends[ours] for ours, _ in frames])
        is_one_shot = shots[1:] == shots[:-1]
        is_lone = np.zeros(len(frames), bool)
        is_lone[1:-1] = ~disagrees[:-2] & ~disagrees[2:] & (is_one_shot[:-1] | is_one_shot[1:])
        return disagrees & ~is_lone

    def _may_differ_between(self, earlier: tuple[int, int], later: tuple[int, int]) -> bool:
        """Tell whether a side has something between two pairs of frames that the other may lack."""
        if later[0] > earlier[0] + 1:
            return True
        if not self._query.is_dense:
            return later[1] > earlier[1] + 1
        steps = self._query_steps[earlier[1] : later[1]]
        cuts = np.flatnonzero(steps > max(_CUT, 0.15 + 3 * np.median(steps))) if len(steps) else steps
        if self._stored.shot_ends[earlier[0]] != self._stored.shot_ends[later[0]]:
            cuts = cuts[cuts < len(steps) - 2]  # the later frame starts a shot
        if not len(cuts):
            return False
        # After a flash or a caption the picture is still the same.
        inside = earlier[1] + (cuts[0] + 1 + (cuts[1] if len(cuts) > 1 else len(steps))) // 2
        return bool(self._correlations[[earlier[0], later[0]], inside].max() < 1 - _CUT)

    def _closest(self, ours: int, theirs: int) -> tuple[int, int]:
        """Return the pair, or one a frame further where another rate has put a cut between them."""
        if self._query.is_dense and self._correlations[ours, theirs] < 0.3:
            theirs = max(theirs - 1, 0) + int(np.argmax(self._correlations[ours, max(theirs - 1, 0) : theirs + 2]))
        return ours, theirs

    def _change(self, earlier: tuple[int, int], later: tuple[int, int]) -> _Change:
        ours, theirs = self._ours[later[0]] - self._ours[earlier[0]], self._theirs[later[1]] - self._theirs[earlier[1]]
        first, second, both = blocks_of(ours * ours), blocks_of(theirs * theirs), blocks_of(ours * theirs)
        weights = np.minimum(np.maximum(first, second / 2) / _MOVES, 1) ** 2
        cosine = (weights * both).sum() / np.sqrt((weights * first).sum() * (weights * second).sum() + 1e-9)
        is_fixed = self._ours_unit[earlier[0]] @ self._ours_unit[later[0]] > _FIXED
        least = (_SAME_IN_FIXED_VIEW if is_fixed else _SAME_CHANGE) if self._query.is_dense else _SAME_IF_STORED
        margin = max(float(cosine - least) / (1 - least), -1)
        is_contradicted = cosine < _OTHER_CHANGE and min(first.max(), second.max()) > 2 * _MOVES
        return _Change(margin, float(max(first.max(), second.max() / 2)), bool(is_contradicted))

    def _lone(self, frames: list[tuple[int, int]]) -> float:
        """Return a little evidence if some frame is far more like the query's than like its own neighbours."""
        margins = []
        for ours, theirs in frames:
            others = [each for each in (ours - 1, ours + 1) if 0 <= each < len(self._ours)]
            rival = float((self._ours_unit[others] @ self._ours_unit[ours]).max(initial=0))
            if (own := float(self._correlations[ours, theirs])) > _LONE and rival < _FIXED * own:
                margins.append(0.1 * own)
        return max(margins, default=0)

    def _extent(self, first: tuple[int, int], last: tuple[int, int], offset: float) -> tuple[float, float, bool]:
        """Return the query's times around a run of pairs, and whether a cut or either side's end bounds each."""
        stored, query = self._stored, self._query
        before = stored.times[first[0] - 1] if first[0] else stored.times[0]
        after = stored.times[last[0] + 1] if last[0] + 1 < len(stored.times) else stored.end
        start, end = max(before - offset, query.times[0]), min(after - offset, query.end)
        if not query.is_dense:  # a cut has a stored frame on both sides, so the next that either has is the end
            following = query.times[last[1] + 1] if last[1] + 1 < len(query.times) else query.end
            return float(query.times[first[1]]), float(min(end, following)), True
        earliest, latest = np.searchsorted(query.times, (start - 0.01, end + 0.01)).tolist()
        opening = max(self._cuts_among(max(earliest - 1, 0), first[1]), default=None)
        closing = min(self._cuts_among(last[1], min(latest, len(query.times) - 1)), default=None)
        opening = opening if opening is not None or (first[0] and start > query.times[0] + 0.01) else start
        closing = closing if closing is not None or (after < stored.end and end < query.end - 0.01) else end
        inner = query.times[first[1]], query.times[last[1]]
        start = (start + inner[0]) / 2 if opening is None else opening
        end = (end + inner[1]) / 2 if closing is None else closing
        return float(min(start, inner[0])), float(max(end, inner[1] + 0.01)), None not in (opening, closing)

    def _cuts_among(self, first: int, last: int) -> list[float]:
        """Return the times at which the query's picture breaks most between two of its frames, if it does."""
        steps = self._query_steps[first:last]
        if not len(steps):
            return []
        least = max(min(0.15 + 3 * np.median(steps), 0.8), 0.85 * steps.max())
        return self._query.times[first + 1 + np.flatnonzero(steps >= least)].tolist()


def _is_better_speed(retimed: list[Placement], usual: list[Placement]) -> bool:
    """Tell whether the placements at another speed beat those at the usual one."""
    if not any(place.evidence >= _ENOUGH_AT_ANOTHER_SPEED for place in retimed):
        return False
    if sum(place.evidence for place in retimed) <= sum(place.evidence for place in usual):
        return False
    # A short span that is stretched takes in more stored frames, and so more evidence, though each fits less well.
    lengths = [[place.query_end - place.query_start for place in places] for places in (retimed, usual)]
    if sum(lengths[1]) < _AS_MUCH * sum(lengths[0]):
        return True
    retimed_score = np.average([place.score for place in retimed], weights=lengths[0])
    usual_score = np.average([place.score for place in usual], weights=lengths[1])
    return bool(retimed_score > usual_score - _SAME_SCORE)


def _best_run(gains: np.ndarray) -> tuple[int, int]:
    """Return the first and last places of the run with the greatest sum; of equals, the longest."""
    best, start, total = (-np.inf, 0, -1), 0, 0.0
    for place, gain in enumerate(gains.tolist()):
        start, total = (place, gain) if total < 0 else (start, total + gain)
        best = (total, start, place) if total >= best[0] else best
    return best[1:]
