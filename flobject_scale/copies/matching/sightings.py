"""Find the sources that show a picture, and when. `match` and `search` both take their answer from here."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from flobject_scale.copies.matching.embeddings import QueryEmbedding, region_embeddings
from flobject_scale.copies.matching.exact_frame import Decoding
from flobject_scale.copies.matching.moments import Moment, moment_of
from flobject_scale.copies.matching.shortlist import Anchor, Candidate, HoughVotes, Vote, fetch_best_frames
from flobject_scale.copies.matching.trials import Trials
from flobject_scale.media.framing import QueryRegion
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.blocks import FRAME
from flobject_scale.search.searcher import Searcher
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source, frame_id
from flobject_scale.vision.picture import Box

# Candidates in a row that may fail
_PATIENCE = 8
_QUICK_PATIENCE = 2  # in a quick look, where their descriptors are not close
_DECODING_PATIENCE = 3  # after these, a source is decoded only if one of its stored frames registers

_SAME_SHOT_DISTANCE = {"learned": 0.65, "gist": 0.55}  # by index
_STANDS_OUT = 0.65  # a share of the distance to the farthest neighbour, which also counts as close
_IDENTICAL_DISTANCE = 1e-3
_AS_NEAR_FACTOR = 1.5
_AS_NEAR_SLACK = 0.1
_LONGEST_PART = 30  # seconds; each part of a shot has a stored frame


class Sighting(NamedTuple):
    """A source that shows a query picture, with the moment."""

    source: Source
    frame: np.ndarray  # one `FRAME` record, with the moment's own time and its shot
    frame_id: str  # of the nearest stored frame in that shot
    score: float
    is_ambiguous: bool

    @property
    def time(self) -> float | None:
        """Seconds into the source, or None for a still."""
        return float(self.frame["time"][0]) if self.source.kind == "video" else None

    def passes(self, allowed: FrameFilter) -> bool:
        """Tell whether the filter allows this moment."""
        return bool(allowed.allows(self.frame).all())


def picture_embeddings(searcher: Searcher, regions: Sequence[QueryRegion], by: str) -> list[QueryEmbedding]:
    """Return the vectors by which a picture is looked up in the index `by`, from its `query_regions`."""
    encoder, _ = searcher.opened(by)
    return list(region_embeddings(encoder, regions, time=0.0, crop=Box()))


def sightings_of(
    searcher: Searcher,
    picture: np.ndarray,
    embeddings: Sequence[QueryEmbedding],
    by: str,
    allowed: FrameFilter,
    *,
    is_quick: bool = False,
) -> Iterator[Sighting]:
    """Return the sources that show a picture, likeliest first, among those that the index `by` suggests.

    `embeddings` are its `picture_embeddings`. A quick look gives up sooner where no descriptor is close, and then
    decodes no video.
    """
    _, index = searcher.opened(by)
    voting = HoughVotes(embeddings, index, allowed)
    if searcher.cache.is_remote:
        fetch_best_frames(searcher.catalogue, _first_candidates(voting, by, is_quick=is_quick))
    verified = _verify_candidates(searcher, picture, voting, by, is_quick=is_quick)
    return _allowed_sightings(searcher.catalogue, verified, allowed)


def _first_candidates(voting: HoughVotes, by: str, *, is_quick: bool) -> Iterator[Candidate]:
    """Yield the candidates that will be tried even if none of them shows the picture."""
    for misses, candidate in enumerate(islice(voting.preview(), _PATIENCE)):
        if is_quick and misses >= _QUICK_PATIENCE and not _is_close(voting, candidate.votes[0], by):
            return
        yield candidate


def _verify_candidates(
    searcher: Searcher, picture: np.ndarray, voting: HoughVotes, by: str, *, is_quick: bool
) -> Iterator[tuple[Source, Moment, Anchor]]:
    """Go down the shortlist, and yield each source that really shows the picture, with the moment and its anchor.

    `trials.misses` counts the candidates in a row that have failed, and the effort falls as it grows. `by` names the
    index that voted. `is_quick` gives up sooner on candidates whose descriptor is not close.
    """
    catalogue = searcher.catalogue
    decoding = Decoding(catalogue, searcher.settings)
    trials = Trials(voting, _PATIENCE)
    guessed = set[str]()  # the sources whose video has been searched although no stored frame registered
    for candidate in trials:
        is_close = _is_close(voting, candidate.votes[0], by)
        if is_quick and not is_close and trials.misses >= _QUICK_PATIENCE:
            return
        # In fast footage, no stored frame may register with the picture. A promising source then gets a guessed
        # anchor, once, around which its video is decoded.
        is_promising = (not is_quick and trials.misses == 0) or (is_close and trials.misses < _DECODING_PATIENCE)
        may_guess = is_promising and candidate.source_id not in guessed
        source = catalogue.sources.get(candidate.source_id)
        anchor = next(voting.anchors_for(catalogue, candidate, or_guess=may_guess), None)
        if anchor and not anchor.is_registered:
            guessed.add(candidate.source_id)
        moment = _find_moment(decoding, source, picture, anchor, voting) if source and anchor else None
        if source and anchor and moment:
            voting.mark_matched(source.source_id, start=0, end=1)  # the picture is at time 0
            trials.record(source.source_id, is_found=True, is_sure=True)
            yield source, moment, anchor
        else:
            trials.record(candidate.source_id, is_found=False, is_sure=False)


def _allowed_sightings(
    catalogue: Catalogue, verified: Iterator[tuple[Source, Moment, Anchor]], allowed: FrameFilter
) -> Iterator[Sighting]:
    """Yield a sighting for each moment that passes the filter. An ambiguous one may use its anchor's time instead."""
    for source, moment, anchor in verified:
        sighting = _as_sighting(catalogue, source, moment, allowed)
        if moment.is_ambiguous and not sighting.passes(allowed):
            sighting = _as_sighting(catalogue, source, moment._replace(time=anchor.time), allowed)
        if sighting.passes(allowed):
            yield sighting


def _is_close(voting: HoughVotes, vote: Vote, by: str) -> bool:
    """Tell whether a vote's stored frame is near enough to be of the picture's shot, and about as near as the best."""
    nearest, farthest = voting.distance_range(vote.embedding)
    same_shot_distance = max(_SAME_SHOT_DISTANCE.get(by, 0), _STANDS_OUT * farthest)
    return vote.distance < min(same_shot_distance, _about_as_near(nearest))


def _about_as_near(distance: float) -> float:
    """Return the distance up to which a neighbour counts as about as near as one at this distance."""
    return _AS_NEAR_FACTOR * distance + _AS_NEAR_SLACK


def _find_moment(
    decoding: Decoding, source: Source, picture: np.ndarray, anchor: Anchor, voting: HoughVotes
) -> Moment | None:
    """Return when a source shows the picture, if it does. A picture that is itself a stored frame needs no video."""
    votes = voting.votes_for(source.source_id)
    identical_times = {vote.time for vote in votes if vote.distance < _IDENTICAL_DISTANCE}
    if anchor.time in identical_times and anchor.is_registered:
        return Moment(anchor.time, anchor.registration.agreement, is_ambiguous=len(identical_times) > 1)
    max_distance = _about_as_near(votes[0].distance)
    return moment_of(decoding, source, picture, anchor, [vote.time for vote in votes if vote.distance < max_distance])


def _as_sighting(catalogue: Catalogue, source: Source, moment: Moment, allowed: FrameFilter) -> Sighting:
    """Give a moment its shot and the nearest stored frame there, preferring one that is allowed and not blank."""
    if source.kind != "video":
        frame = np.array([(source.source_id, np.nan, np.nan, np.nan, False)], FRAME)  # no times, and not moving
        return Sighting(source, frame, frame_id(source.source_id, None), moment.score, moment.is_ambiguous)
    columns = ("time", "shot_start", "shot_end", "moving")
    time = moment.time
    rows = catalogue.frames_between(source, time - _LONGEST_PART, time + _LONGEST_PART, (*columns, "blank"))
    frames = np.array([(source.source_id, *(row[name] for name in columns)) for row in rows], FRAME)
    is_in_shot = (frames["shot_start"] <= time) & (time < frames["shot_end"])
    is_usable = allowed.allows(frames) & [not row["blank"] for row in rows]
    best = np.lexsort((np.abs(frames["time"] - time), ~is_usable, ~is_in_shot))[0]  # the last key matters most
    frame = frames[[best]]
    frame["time"] = time
    return Sighting(source, frame, rows[best]["frame_id"], moment.score, moment.is_ambiguous)
