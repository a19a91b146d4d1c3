"""Where a query may be from: its frames' neighbours in the index vote for a source and an offset in time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from flobject_scale.media import jpeg
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.nearest import Index
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import frame_id
from flobject_scale.vision.picture import Box
from flobject_scale.vision.registration import GreyImage, Registration, from_box, register

_NEIGHBOURS, _LEAST_SOURCES, _MOST_WIDENINGS = 32, 4, 3
_WIDER = 4
_BIN_SECONDS = 1.5
_SHARPNESS = 4  # of a vote's fall with its distance
_EXPLAINED = 0.5  # the weight of a moment that has a match already; it may have others
_TRIED_A_SOURCE = 0.6  # and that of each further offset in a source
_SURE = 0.7  # an agreement
_PAIRS = 3  # of frames, that a candidate gets to show its geometry in


class QueryEmbedding(NamedTuple):
    """The vector of one frame of a query, or of its mirror image or an inset. `HoughVotes` calls these its keys."""

    time: float
    vector: np.ndarray
    grey_image: Callable[[], GreyImage]
    is_inset: bool = False


class Vote(NamedTuple):
    weight: float
    key: int
    time: float  # of the stored frame; NaN for a still
    distance: float = 0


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


class _Neighbours(NamedTuple):
    """The stored frames that are nearest to one key."""

    distances: np.ndarray
    frames: np.ndarray
    has_all_sources: bool

    def are_crowded_by(self, matched: Set[str]) -> bool:
        """Whether the index has further sources, and most of those here are among the matched."""
        sources = set(self.frames["source_id"].astype(str).tolist())
        return not self.has_all_sources and len(sources & matched) > len(sources) / 2


class HoughVotes:
    """The votes of a query's keys for a source and an offset in time, from each key's nearest stored frames."""

    def __init__(self, keys: Sequence[QueryEmbedding], index: Index, allowed: FrameFilter) -> None:
        self.keys = keys
        self._weights = np.ones(len(keys))  # lower for a key that has a match already
        self._index = index
        self._allowed = allowed
        self._breadth = 1
        self._explained = defaultdict[str, set[int]](set)  # the keys that each source has been found to have
        self._collect_votes()

    def _collect_votes(self) -> None:
        keys = self.keys
        self._votes = defaultdict[str, list[Vote]](list)
        self._neighbours = [_neighbours(self._index, key.vector, self._allowed, self._breadth) for key in keys]
        least = defaultdict[float, float](lambda: np.inf)
        for key, neighbours in zip(keys, self._neighbours, strict=True):
            least[key.time] = min(least[key.time], neighbours.distances.min(initial=np.inf))
        for number, (distances, frames, _) in enumerate(self._neighbours):
            weights = ((least[keys[number].time] + 0.05) / (distances + 0.05)) ** _SHARPNESS / (1 + distances)
            places = frames[["source_id", "time"]].tolist()
            for weight, distance, (source_id, time) in zip(weights.tolist(), distances.tolist(), places, strict=True):
                if number not in self._explained[source_id.decode()]:
                    self._votes[source_id.decode()].append(Vote(weight, number, time, distance))

    def candidates(self) -> Iterator[Candidate]:
        """Yield the offset with most support, and then the next without its votes. `explain` may be called between."""
        tried = Counter[str]()

        def entry(candidate: Candidate) -> tuple[float, Candidate]:
            return -self._support(candidate.votes) * _TRIED_A_SOURCE ** tried[candidate.source_id], candidate

        queue = sorted(entry(self._best(source_id)) for source_id in self._votes)
        while queue:
            priority, candidate = heappop(queue)
            if (current := entry(candidate))[0] > priority:  # `explain` has lowered its support since
                heappush(queue, current)
                continue
            yield candidate
            tried[candidate.source_id] += 1
            offset = self._offset(candidate.votes[0])
            votes = self._votes[candidate.source_id]
            votes[:] = (vote for vote in votes if abs(self._offset(vote) - offset) > _BIN_SECONDS)
            if votes:
                heappush(queue, entry(self._best(candidate.source_id)))

    def explain(self, source_id: str, start: float, end: float) -> None:
        """Take note that a span of the query has been looked for in a source, and found."""
        is_within = np.array([start - 0.1 <= key.time < end for key in self.keys])
        self._weights[is_within] = _EXPLAINED
        self._explained[source_id].update(np.flatnonzero(is_within).tolist())
        self._votes[source_id][:] = (vote for vote in self._votes[source_id] if not is_within[vote.key])

    def widen(self, matched: Set[str]) -> bool:
        """Vote again with more neighbours while these sources may crowd out others. Return whether it did."""
        breadth = self._breadth
        while any(neighbours.are_crowded_by(matched) for neighbours in self._neighbours):
            self._breadth *= _WIDER
            self._collect_votes()
        return self._breadth > breadth

    def distance_range(self, key: int) -> tuple[float, float]:
        """Return the distances from a key to its nearest neighbour and to its farthest."""
        distances = self._neighbours[key].distances
        return float(distances.min()), float(distances.max())

    def votes_for(self, source_id: str) -> list[Vote]:
        """Return the votes that a source has left, best first."""
        return sorted(self._votes[source_id], reverse=True)

    def supports(self) -> list[float]:
        """Return each source's, greatest first."""
        return sorted((self._best(key).support for key, votes in self._votes.items() if votes), reverse=True)

    def verified_pairs(
        self, catalogue: Catalogue, candidate: Candidate, pairs: int = _PAIRS, *, or_plain: bool = False
    ) -> Iterator[Anchor]:
        """Register a candidate's best-voted frame pairs, and yield those that pass, the surest first.

        With `or_plain`, the best pair that fails comes last, unregistered. It is for footage that changes too fast.
        """
        best, *rest = candidate.votes
        of_other_frames = {vote.time: vote for vote in reversed(rest) if vote.time != best.time}
        votes = [best, *sorted(of_other_frames.values(), reverse=True), *rest[:1]]
        doubtful: list[Anchor] = []
        unregistered: list[Anchor] = []
        for vote in votes[:pairs]:
            key = self.keys[vote.key]
            time = float(np.nan_to_num(vote.time))
            [row] = catalogue.frames([frame_id(candidate.source_id, time)], ("crop", "image"))
            query = key.grey_image()
            stored = GreyImage(jpeg.decode(row["image"]), Box(*row["crop"]))
            registration = register(query, stored)
            if registration and registration.agreement > _SURE:
                yield Anchor(key.time, time, query.box, registration)
            elif registration:
                doubtful.append(Anchor(key.time, time, query.box, registration))
            elif or_plain and not unregistered:
                view = from_box(query.box) @ np.linalg.inv(from_box(stored.box))
                unregistered.append(Anchor(key.time, time, query.box, Registration(view, 0, 0)))
        yield from sorted(doubtful, key=lambda anchor: -anchor.registration.agreement)
        yield from unregistered

    def _best(self, source_id: str) -> Candidate:
        """Return the bin of offsets with most support in a source. A vote counts in the two bins nearest to it."""
        bins = defaultdict[int, dict[float, Vote]](dict)
        for vote in sorted(self._votes[source_id]):
            place = self._offset(vote) / _BIN_SECONDS
            for number in (round(place - 0.5), round(place + 0.5)):
                bins[number][self.keys[vote.key].time] = vote
        votes = max((sorted(own.values(), reverse=True) for own in bins.values()), key=self._support)
        return Candidate(source_id, votes, self._support(votes))

    def _support(self, votes: list[Vote]) -> float:
        return sum(vote.weight * self._weights[vote.key] for vote in votes)

    def _offset(self, vote: Vote) -> float:
        return (vote.time if vote.time == vote.time else 0) - self.keys[vote.key].time


def _neighbours(index: Index, vector: np.ndarray, allowed: FrameFilter, breadth: int) -> _Neighbours:
    """Return the nearest frames and their distances. One still camera's must not crowd out all other sources."""
    for step in range(_MOST_WIDENINGS):
        wider = breadth * _WIDER**step
        found, are_all = index.nearest(vector.astype(np.float32), _NEIGHBOURS * wider, allowed, wider)
        _, firsts = np.unique(found.frames["source_id"], return_index=True)
        if are_all or len(firsts) >= _LEAST_SOURCES * breadth:
            break
    count = _NEIGHBOURS * breadth
    kept = np.union1d(np.arange(min(len(found.frames), count)), np.sort(firsts)[:count]).astype(int)
    return _Neighbours(found.distances[kept], found.frames[kept], are_all and len(firsts) <= count)
