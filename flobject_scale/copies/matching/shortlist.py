"""Hough voting: the nearest stored frames of a query's frames vote for a source and an offset in time."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import lru_cache
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from flobject_scale.copies.matching.embeddings import QueryEmbedding
from flobject_scale.media import jpeg
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.nearest import FrameIndex
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import frame_id
from flobject_scale.vision.picture import Box
from flobject_scale.vision.registration import GreyImage, Registration, from_box, register

# For each embedding, at a breadth of 1
NEIGHBOURS = 32
_MIN_SOURCES = 4

_MAX_SEARCHES = 3  # of the index, for one embedding to reach enough sources
_WIDENING = 4  # the factor by which each further search takes more neighbours

_BIN_SECONDS = 1.5
_FALLOFF_POWER = 4  # the power by which a vote's weight falls with its distance
_DISTANCE_FLOOR = 0.05  # keeps the ratio of two tiny distances near 1
_MATCHED_WEIGHT = 0.5  # for the votes of a frame that has a match already; it may have others
_RETRY_WEIGHT = 0.6  # for each further offset in one source
_SPAN_SLACK = 0.1  # seconds

_COMPARED_COLUMNS = ("crop", "image")
_REMEMBERED_FRAMES = 128  # of about 0.25 MB each
_SURE_AGREEMENT = 0.7
_MAX_ANCHOR_TRIES = 3  # of frames, that are registered for one candidate


class Vote(NamedTuple):
    """A stored frame that is near one of the query's embeddings. Votes sort by weight."""

    weight: float
    embedding: int  # its number in `HoughVotes.embeddings`
    time: float  # of the stored frame; NaN for a still
    distance: float = 0

    @property
    def stored_time(self) -> float:
        """The stored frame's time, which is 0 for a still."""
        return 0.0 if math.isnan(self.time) else self.time


class Candidate(NamedTuple):
    """A source, with the votes that agree on one offset in it."""

    source_id: str
    votes: list[Vote]  # the best one from each frame of the query, heaviest first
    support: float  # their total weight


class Anchor(NamedTuple):
    """A frame of the query and a stored frame that have been registered: the starting point for an alignment."""

    query_time: float
    time: float  # of the stored frame
    box: Box  # the part of the query's frame that was compared
    registration: Registration

    @property
    def is_registered(self) -> bool:
        """False for a mere guess, whose two frames could not be registered."""
        return bool(self.registration.agreement)


class _Neighbours(NamedTuple):
    """The stored frames that are nearest to one embedding."""

    distances: np.ndarray
    frames: np.ndarray
    has_all_sources: bool

    def are_crowded_by(self, matched: Set[str]) -> bool:
        """Tell whether most of the sources here are matched already, while the index has further sources."""
        sources = set(self.frames["source_id"].astype(str).tolist())
        return not self.has_all_sources and len(sources & matched) > len(sources) / 2


class HoughVotes:
    """The votes of a query's frames for a source and an offset in time, from each frame's nearest stored frames."""

    def __init__(self, embeddings: Sequence[QueryEmbedding], index: FrameIndex, allowed: FrameFilter) -> None:
        self.embeddings = embeddings
        self._index = index
        self._allowed = allowed
        self._breadth = 1  # multiplies the number of neighbours
        self._embedding_weights = np.ones(len(embeddings))
        self._matched_embeddings = defaultdict[str, set[int]](set)  # by the id of the source that they were found in
        self._collect_votes()

    def _collect_votes(self) -> None:
        """Search the index for each embedding, and make each neighbour a vote for its source.

        A vote is heavier the closer it is, both outright and relative to the best neighbour of that query frame. A
        frame can have several embeddings, such as its mirror image's. It does not vote for a source in which it has
        already been found.
        """
        vectors = [embedding.vector for embedding in self.embeddings]
        self._neighbours = _find_neighbours(self._index, vectors, self._allowed, self._breadth)
        nearest_by_time = defaultdict[float, float](lambda: np.inf)
        for embedding, neighbours in zip(self.embeddings, self._neighbours, strict=True):
            nearest = neighbours.distances.min(initial=np.inf)
            nearest_by_time[embedding.time] = min(nearest_by_time[embedding.time], nearest)

        self._votes = defaultdict[str, list[Vote]](list)  # by source id
        for number, (distances, frames, _) in enumerate(self._neighbours):
            nearest = nearest_by_time[self.embeddings[number].time]
            relative_closeness = (nearest + _DISTANCE_FLOOR) / (distances + _DISTANCE_FLOOR)  # 1 for the best
            weights = relative_closeness**_FALLOFF_POWER / (1 + distances)
            origins = frames[["source_id", "time"]].tolist()
            for weight, distance, (encoded_id, time) in zip(weights.tolist(), distances.tolist(), origins, strict=True):
                source_id = encoded_id.decode()
                if number not in self._matched_embeddings[source_id]:
                    self._votes[source_id].append(Vote(weight, number, time, distance))

    def candidates(self) -> Iterator[Candidate]:
        """Yield the best-supported source and offset, remove its votes, and repeat until no votes are left.

        A source that has been tried counts for less. The caller may call `mark_matched` between two candidates.
        """
        tries = Counter[str]()

        def queue_entry(candidate: Candidate) -> tuple[float, Candidate]:
            """Pair a candidate with its priority in the heap, where the lowest comes first."""
            return -self._support(candidate.votes) * _RETRY_WEIGHT ** tries[candidate.source_id], candidate

        queue = sorted(queue_entry(self._best_offset(source_id)) for source_id in self._votes)
        while queue:
            queued_priority, candidate = heappop(queue)
            priority, _ = queue_entry(candidate)
            if priority > queued_priority:  # `mark_matched` has lowered its support since
                heappush(queue, (priority, candidate))
                continue
            yield candidate
            source_id = candidate.source_id
            tries[source_id] += 1
            self._remove_votes_near(source_id, self._offset(candidate.votes[0]))
            if self._votes[source_id]:
                heappush(queue, queue_entry(self._best_offset(source_id)))

    def preview(self) -> Iterator[Candidate]:
        """Yield the `candidates` as they will come if none matches, and leave their votes in place."""
        twin = copy.copy(self)
        twin._votes = self._votes.copy()
        return twin.candidates()

    def mark_matched(self, source_id: str, start: float, end: float) -> None:
        """Record that a span of the query is in a source. Its frames stop voting for that one, and count for less."""
        is_in_span = np.array([start - _SPAN_SLACK <= embedding.time < end for embedding in self.embeddings])
        self._embedding_weights[is_in_span] = _MATCHED_WEIGHT
        self._matched_embeddings[source_id].update(np.flatnonzero(is_in_span).tolist())
        self._votes[source_id] = [vote for vote in self._votes[source_id] if not is_in_span[vote.embedding]]

    def widen(self, matched: Set[str]) -> bool:
        """Collect the votes again from more neighbours, for as long as the `matched` source ids crowd out others.

        Return whether the search was widened at all.
        """
        old_breadth = self._breadth
        while any(neighbours.are_crowded_by(matched) for neighbours in self._neighbours):
            self._breadth *= _WIDENING
            self._collect_votes()
        return self._breadth > old_breadth

    def query_times(self, candidate: Candidate) -> list[float]:
        """Return the times of the query's frames that voted for a candidate."""
        return [self.embeddings[vote.embedding].time for vote in candidate.votes]

    def distance_range(self, embedding: int) -> tuple[float, float]:
        """Return the distances from an embedding to its nearest neighbour and to its farthest."""
        distances = self._neighbours[embedding].distances
        return float(distances.min()), float(distances.max())

    def votes_for(self, source_id: str) -> list[Vote]:
        """Return the votes that a source has left, heaviest first."""
        return sorted(self._votes[source_id], reverse=True)

    def supports(self) -> list[float]:
        """Return the support for each source's best offset, greatest first."""
        source_ids = (source_id for source_id, votes in self._votes.items() if votes)
        return sorted((self._best_offset(source_id).support for source_id in source_ids), reverse=True)

    def anchors_for(
        self, catalogue: Catalogue, candidate: Candidate, max_tries: int = _MAX_ANCHOR_TRIES, *, or_guess: bool = False
    ) -> Iterator[Anchor]:
        """Register the query frame and stored frame of a candidate's best votes, and yield those that fit as anchors.

        Sure ones come as soon as they are found, and then the doubtful ones, best first. With `or_guess`, the first two
        frames that failed to register come last, as if one filled the other. That is for footage which changes too fast
        for any stored frame to register.
        """
        doubtful: list[Anchor] = []
        guess = None
        for vote in _votes_to_verify(candidate)[:max_tries]:
            embedding = self.embeddings[vote.embedding]
            time = vote.stored_time
            [row] = catalogue.frames([frame_id(candidate.source_id, time)], _COMPARED_COLUMNS)
            query = embedding.grey_image()
            stored = _stored_grey_image(row["image"], Box(*row["crop"]))
            registration = register(query, stored)
            if registration and registration.agreement > _SURE_AGREEMENT:
                yield Anchor(embedding.time, time, query.box, registration)
            elif registration:
                doubtful.append(Anchor(embedding.time, time, query.box, registration))
            elif or_guess and not guess:
                box_onto_box = from_box(query.box) @ np.linalg.inv(from_box(stored.box))
                guess = Anchor(embedding.time, time, query.box, Registration(box_onto_box, agreement=0, inliers=0))
        yield from sorted(doubtful, key=lambda anchor: -anchor.registration.agreement)
        if guess:
            yield guess

    def _best_offset(self, source_id: str) -> Candidate:
        """Return the bin of offsets with most support in a source. A vote counts in the two bins nearest to it."""
        bins = defaultdict[int, dict[float, Vote]](dict)  # by bin, and then by query time: a frame votes once in a bin
        for vote in sorted(self._votes[source_id]):  # a heavier vote comes later, and replaces a lighter one
            position = self._offset(vote) / _BIN_SECONDS
            for number in (round(position - 0.5), round(position + 0.5)):
                bins[number][self.embeddings[vote.embedding].time] = vote
        votes_of_bins = (sorted(votes.values(), reverse=True) for votes in bins.values())
        best_votes = max(votes_of_bins, key=self._support)
        return Candidate(source_id, best_votes, self._support(best_votes))

    def _remove_votes_near(self, source_id: str, offset: float) -> None:
        """Remove a source's votes that are within one bin of an offset."""
        votes = self._votes[source_id]
        self._votes[source_id] = [vote for vote in votes if abs(self._offset(vote) - offset) > _BIN_SECONDS]

    def _support(self, votes: list[Vote]) -> float:
        """Return the votes' total weight, in which frames that have a match already count for less."""
        return sum(vote.weight * self._embedding_weights[vote.embedding] for vote in votes)

    def _offset(self, vote: Vote) -> float:
        """Return the stored frame's time minus the query frame's. A still is at time 0."""
        return vote.stored_time - self.embeddings[vote.embedding].time


def fetch_best_frames(catalogue: Catalogue, candidates: Iterable[Candidate]) -> None:
    """Read each candidate's best-voted frame, all at once, so that `anchors_for` finds it in the cache."""
    frame_ids = [frame_id(candidate.source_id, candidate.votes[0].stored_time) for candidate in candidates]
    catalogue.frames(frame_ids, _COMPARED_COLUMNS)


@lru_cache(_REMEMBERED_FRAMES)
def _stored_grey_image(image: bytes, crop: Box) -> GreyImage:
    """Decode a stored frame. It is remembered with its keypoints, since queries in a row often share neighbours."""
    return GreyImage(jpeg.decode(image), crop)


def _votes_to_verify(candidate: Candidate) -> list[Vote]:
    """Order a candidate's votes for registration, so that different stored frames are tried first.

    The heaviest vote comes first, and then the heaviest for each other stored frame. The second heaviest of all is
    added at the end, even if its stored frame has been tried.
    """
    best, *rest = candidate.votes
    best_by_stored_time = {vote.time: vote for vote in reversed(rest) if vote.time != best.time}
    return [best, *sorted(best_by_stored_time.values(), reverse=True), *rest[:1]]


def _find_neighbours(
    index: FrameIndex, vectors: Sequence[np.ndarray], allowed: FrameFilter, breadth: int
) -> list[_Neighbours]:
    """Return each vector's nearest stored frames, and the nearest frame of each further source that was reached.

    A search is widened until it reaches a few sources, so that one fixed camera cannot crowd out all others.
    `breadth` multiplies the numbers of frames and sources that are wanted.
    """
    neighbours: dict[int, _Neighbours] = {}
    due = list(range(len(vectors)))
    for attempt in range(_MAX_SEARCHES):
        factor = breadth * _WIDENING**attempt
        queries = [vectors[number].astype(np.float32) for number in due]
        answers = index.nearest_to_each(queries, NEIGHBOURS * factor, allowed, factor)
        crowded = []
        for number, (nearest, is_exhaustive) in zip(due, answers, strict=True):
            _, first_of_each_source = np.unique(nearest.frames["source_id"], return_index=True)
            count = NEIGHBOURS * breadth
            top = np.arange(min(len(nearest.frames), count))
            kept = np.union1d(top, np.sort(first_of_each_source)[:count]).astype(int)
            has_all_sources = is_exhaustive and len(first_of_each_source) <= count
            neighbours[number] = _Neighbours(nearest.distances[kept], nearest.frames[kept], has_all_sources)
            if not is_exhaustive and len(first_of_each_source) < _MIN_SOURCES * breadth:
                crowded.append(number)
        if not crowded:
            break
        due = crowded
    return list(neighbours.values())
