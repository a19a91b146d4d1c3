"""Where a query may be from: its frames' neighbours in the index vote for a source and an offset in time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from flobject_scale.media import jpeg
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index import Index
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import frame_id
from flobject_scale.vision.picture import Box
from flobject_scale.vision.registration import Plate, Registration, from_box, register

_NEIGHBOURS, _LEAST_SOURCES, _MOST_WIDENINGS = 32, 4, 3
_BIN_SECONDS = 1.5
_SHARPNESS = 4  # of a vote's fall with its distance
_EXPLAINED = 0.5  # the weight of a moment that has a match already; it may have others
_TRIED_A_SOURCE = 0.6  # and that of each further offset in a source
_SURE = 0.7  # an agreement
_PAIRS = 3  # of frames, that a candidate gets to show its geometry in


class Key(NamedTuple):
    """One way to see one moment of a query."""

    time: float
    vector: np.ndarray
    plate: Callable[[], Plate]
    is_inset: bool = False


class Vote(NamedTuple):
    weight: float
    key: int
    time: float  # of the stored frame; NaN for a still


class Candidate(NamedTuple):
    source_id: str
    votes: list[Vote]  # the best of each moment, best first
    support: float


class Anchor(NamedTuple):
    """A moment of the query and a stored frame that show one view."""

    query_time: float
    time: float
    box: Box  # the part of the query's frame that was compared
    registration: Registration


class Ballot:
    def __init__(self, keys: Sequence[Key], index: Index, allowed: FrameFilter) -> None:
        self.keys, self._weights = keys, np.ones(len(keys))
        self._votes = defaultdict[str, list[Vote]](list)
        found = [_neighbours(index, key.vector, allowed) for key in keys]
        least = defaultdict[float, float](lambda: np.inf)
        for key, (distances, _) in zip(keys, found, strict=True):
            least[key.time] = min(least[key.time], distances.min(initial=np.inf))
        for number, (distances, frames) in enumerate(found):
            weights = ((least[keys[number].time] + 0.05) / (distances + 0.05)) ** _SHARPNESS / (1 + distances)
            for weight, (source_id, time) in zip(weights.tolist(), frames[["source_id", "time"]].tolist(), strict=True):
                self._votes[source_id.decode()].append(Vote(weight, number, time))

    def candidates(self) -> Iterator[Candidate]:
        """Yield the offset with most support, and then the next without its votes. `explain` may be called between."""
        tried = Counter[str]()
        best = {source_id: self._best(source_id) for source_id in self._votes}
        while best:
            supports = {key: self._support(each.votes) * _TRIED_A_SOURCE ** tried[key] for key, each in best.items()}
            yield (candidate := best.pop(source_id := max(sorted(supports), key=supports.__getitem__)))
            tried[source_id] += 1
            offset = self._offset(candidate.votes[0])
            votes = self._votes[source_id]
            votes[:] = (vote for vote in votes if abs(self._offset(vote) - offset) > _BIN_SECONDS)
            best |= {source_id: self._best(source_id)} if votes else {}

    def explain(self, source_id: str, start: float, end: float) -> None:
        """Take note that a span of the query has been looked for in a source, and found."""
        is_within = np.array([start - 0.1 <= key.time < end for key in self.keys])
        self._weights[is_within] = _EXPLAINED
        self._votes[source_id][:] = (vote for vote in self._votes[source_id] if not is_within[vote.key])

    def supports(self) -> list[float]:
        """Return each source's, greatest first."""
        return sorted((self._best(key).support for key, votes in self._votes.items() if votes), reverse=True)

    def anchors(
        self, catalogue: Catalogue, candidate: Candidate, pairs: int = _PAIRS, *, or_plain: bool = False
    ) -> Iterator[Anchor]:
        """Yield those of a few of the candidate's pairs of frames that geometry bears out, the surest first.

        With `or_plain` the best pair comes last as it is, for footage that changes too fast for geometry.
        """
        doubtful, last = list[Anchor](), list[Anchor]()
        others = {vote.time: vote for vote in reversed(candidate.votes) if vote.time != candidate.votes[0].time}
        for vote in (candidate.votes[0], *sorted(others.values(), reverse=True), *candidate.votes[1:2])[:pairs]:
            key, time = self.keys[vote.key], float(np.nan_to_num(vote.time))
            [row] = catalogue.frames([frame_id(candidate.source_id, time)], ("crop", "image"))
            query, stored = key.plate(), Plate(jpeg.decode(row["image"]), Box(*row["crop"]))
            if (found := register(query, stored)) and found.agreement > _SURE:
                yield Anchor(key.time, time, query.box, found)
            elif found:
                doubtful.append(Anchor(key.time, time, query.box, found))
            elif or_plain and not last:
                plain = from_box(query.box) @ np.linalg.inv(from_box(stored.box))
                last.append(Anchor(key.time, time, query.box, Registration(plain, 0, 0)))
        yield from sorted(doubtful, key=lambda anchor: -anchor.registration.agreement) + last

    def _best(self, source_id: str) -> Candidate:
        bins = defaultdict[int, dict[float, Vote]](dict)
        for vote in sorted(self._votes[source_id]):
            place = self._offset(vote) / _BIN_SECONDS
            for each in (round(place - 0.5), round(place + 0.5)):
                bins[each][self.keys[vote.key].time] = vote
        votes = max((sorted(own.values(), reverse=True) for own in bins.values()), key=self._support)
        return Candidate(source_id, votes, self._support(votes))

    def _support(self, votes: list[Vote]) -> float:
        return sum(vote.weight * self._weights[vote.key] for vote in votes)

    def _offset(self, vote: Vote) -> float:
        return (vote.time if vote.time == vote.time else 0) - self.keys[vote.key].time


def _neighbours(index: Index, vector: np.ndarray, allowed: FrameFilter) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest frames and their distances. One still camera's must not crowd out all other sources."""
    for found in islice(index.widening(vector.astype(np.float32), _NEIGHBOURS, allowed), _MOST_WIDENINGS):
        _, firsts = np.unique(found.frames["source_id"], return_index=True)
        if len(firsts) >= _LEAST_SOURCES:
            break
    kept = np.union1d(np.arange(min(len(found.frames), _NEIGHBOURS)), np.sort(firsts)[:_NEIGHBOURS]).astype(int)
    return found.distances[kept], found.frames[kept]
