"""The sources that show a picture, and when. `match` and `search` both take their verdict from here."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flobject_scale.copies.matching.moments import Decoding, Moment, moment_of
from flobject_scale.copies.matching.shortlist import Anchor, HoughVotes, Vote
from flobject_scale.copies.matching.trials import Trials
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.blocks import FRAME
from flobject_scale.search.searcher import Searcher
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source, frame_id

_PATIENCE = 8  # candidates in a row that may come to nothing
_QUICK_PATIENCE = 2  # in a quick look, where their descriptors are not close
_MOST_UNREGISTERED = 3  # misses, after which a source is decoded only if one of its stored frames fits
_CLOSE = {"learned": 0.65, "gist": 0.55}  # distances within which frames of one shot lie
_STANDS_OUT = 0.65  # or such a share of the distance to the key's farthest neighbour
_IDENTICAL = 1e-3  # a distance
_NEAR_SECONDS = 30  # the longest part of a shot


class Sighting(NamedTuple):
    source: Source
    frame: np.ndarray  # one `FRAME` with the moment's own time, and its shot
    frame_id: str  # of the nearest stored frame in that shot
    score: float
    is_ambiguous: bool

    @property
    def time(self) -> float | None:
        return float(self.frame["time"][0]) if self.source.kind == "video" else None

    def passes(self, allowed: FrameFilter) -> bool:
        return bool(allowed.allows(self.frame).all())


def sightings_among(
    searcher: Searcher, picture: np.ndarray, voting: HoughVotes, by: str, allowed: FrameFilter, *, is_quick: bool
) -> Iterator[Sighting]:
    """Yield one for each source that has the picture, likeliest first. The votes are from the index `by`.

    A quick look gives up sooner where no descriptor is close, and then decodes no video.
    """
    catalogue = searcher.catalogue
    decoding = Decoding(catalogue, searcher.settings)
    trials = Trials(voting, _PATIENCE)
    decoded = set[str]()  # the sources whose video has been searched without an anchor
    for candidate in trials:
        is_close = _is_close(voting, candidate.votes[0], by)
        if is_quick and not is_close and trials.misses >= _QUICK_PATIENCE:
            return
        # Fast footage changes too much between stored frames for geometry, so only its video can tell.
        is_first_of_a_long_look = not is_quick and trials.misses == 0
        is_worth_decoding = is_first_of_a_long_look or (is_close and trials.misses < _MOST_UNREGISTERED)
        or_plain = is_worth_decoding and candidate.source_id not in decoded
        source = catalogue.sources.get(candidate.source_id)
        anchor = next(voting.verified_pairs(catalogue, candidate, or_plain=or_plain), None)
        if anchor and not anchor.registration.agreement:
            decoded.add(candidate.source_id)
        if not (source and anchor and (moment := _moment(decoding, source, picture, anchor, voting))):
            trials.record(candidate.source_id, is_found=False, is_sure=False)
            continue
        voting.explain(source.source_id, 0, 1)
        trials.record(source.source_id, is_found=True, is_sure=True)
        sighting = _sighting(catalogue, source, moment, allowed)
        if moment.is_ambiguous and not sighting.passes(allowed):  # the anchor is as good a guess
            sighting = _sighting(catalogue, source, moment._replace(time=anchor.time), allowed)
        if sighting.passes(allowed):
            yield sighting


def _is_close(voting: HoughVotes, vote: Vote, by: str) -> bool:
    """Tell whether a stored frame's descriptor is about as close as that of a neighbouring frame would be."""
    nearest, farthest = voting.distance_range(vote.key)
    return vote.distance < min(max(_CLOSE.get(by, 0), _STANDS_OUT * farthest), _about_as_near(nearest))


def _about_as_near(distance: float) -> float:
    return 1.5 * distance + 0.1


def _moment(
    decoding: Decoding, source: Source, picture: np.ndarray, anchor: Anchor, voting: HoughVotes
) -> Moment | None:
    """Return the picture's moment in a source. If it is one of the stored frames, no video is needed for that."""
    votes = voting.votes_for(source.source_id)
    identical = {vote.time for vote in votes if vote.distance < _IDENTICAL}
    if anchor.time in identical and anchor.registration.agreement:
        return Moment(anchor.time, anchor.registration.agreement, len(identical) > 1)
    limit = _about_as_near(votes[0].distance)
    return moment_of(decoding, source, picture, anchor, [vote.time for vote in votes if vote.distance < limit])


def _sighting(catalogue: Catalogue, source: Source, moment: Moment, allowed: FrameFilter) -> Sighting:
    """Give a moment its shot, and the nearest stored frame of that shot. One that passes the filter comes first."""
    if source.kind != "video":
        frame = np.array([(source.source_id, np.nan, np.nan, np.nan, False)], FRAME)
        return Sighting(source, frame, frame_id(source.source_id, None), moment.score, moment.is_ambiguous)
    columns = ("time", "shot_start", "shot_end", "moving")
    time = moment.time
    rows = catalogue.frames_between(source, time - _NEAR_SECONDS, time + _NEAR_SECONDS, (*columns, "blank"))
    frames = np.array([(source.source_id, *(row[name] for name in columns)) for row in rows], FRAME)
    is_in_shot = (frames["shot_start"] <= time) & (time < frames["shot_end"])
    is_usable = allowed.allows(frames) & [not row["blank"] for row in rows]
    nearest = np.lexsort((np.abs(frames["time"] - time), ~is_usable, ~is_in_shot))[0]
    frame = frames[[nearest]]
    frame["time"] = time
    return Sighting(source, frame, rows[nearest]["frame_id"], moment.score, moment.is_ambiguous)
