"""The `match` command: find where in the corpus a clip or a picture is from."""

import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated

import numpy as np
from pydantic import Field

from flobject_scale.copies.matching.embeddings import Pictures, query_embeddings
from flobject_scale.copies.matching.footage import Footage
from flobject_scale.copies.matching.placements import Placement, merge_placements, strongest
from flobject_scale.copies.matching.placing import MARGIN, WIDE_MARGIN, place_near_anchor
from flobject_scale.copies.matching.shortlist import Anchor, HoughVotes
from flobject_scale.copies.matching.sightings import picture_embeddings, sightings_of
from flobject_scale.copies.matching.trials import Trials
from flobject_scale.copies.matching.turns import turns_with_a_match
from flobject_scale.errors import BadInputError, MissingError, MissingInputError
from flobject_scale.files.storage import Blocks, absolute, storage_for
from flobject_scale.media import images
from flobject_scale.media.framing import Query, name_of, query_regions, read_query
from flobject_scale.media.sandbox.decoder import Readable, shared_decoder
from flobject_scale.media.video.handle import Video
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Searcher
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.vision.picture import Box, turned

MAX_HOURS = 4

# A clip's samples are the frames that are looked up in the index.
_SAMPLES = 10  # that a clip gets, as far as the next line allows
_SAMPLE_INTERVAL = (0.25, 1.0)  # seconds, at least and at most
_SAMPLE_SCALE = 1.5  # times the stored frames' size, so that an inset has enough pixels
_SAMPLES_PER_TURN_TEST = 6  # one sample in so many is also tried rotated

_PATIENCE = 8  # candidates in a row that may fail
_PATIENCE_PER_SAMPLE = 0.3  # and more for a longer clip
_MISSES_WITH_TWO_ANCHORS = 2
_FRAME_SLACK = 0.05  # seconds


@dataclass(frozen=True)
class Match:
    """A span of a source that a query shows. A picture has one moment, and a stored still has no times."""

    source: str
    start: Annotated[float | None, Field(description="Seconds into the source; null for a still.")]
    end: float | None
    query_start: float
    query_end: float
    score: Annotated[float, Field(description="The share of the picture's detail that agrees.")]
    ambiguous: Annotated[bool, Field(description="The view is that source's, but too little moves in it to tell when.")]
    frame_id: str  # of a stored frame there


def match(searcher: Searcher, query: Query, allowed: FrameFilter) -> list[Match]:
    """Return the places in the corpus that a clip or a picture is from, best first."""
    try:
        video = None if isinstance(query, np.ndarray) else _open_if_video(query, searcher.settings)
        if video:
            return sorted(_match_clip(searcher, video, allowed), key=_rank)
    except BadInputError as error:
        raise BadInputError(f"{name_of(query)}: {error}") from None
    picture = read_query(query, searcher.settings)
    return sorted(_match_picture(searcher, picture, allowed), key=_rank)


def _rank(match: Match) -> tuple[bool, float, str]:
    """Return a key that sorts unambiguous matches first, and then those that are long and agree well."""
    return match.ambiguous, -match.score * (1 + match.query_end - match.query_start), match.source


def _open_if_video(query: str | os.PathLike[str] | bytes, settings: Settings) -> Video | None:
    """Open a query's path or bytes as a video. Return None if it is a still image."""
    if isinstance(query, bytes):
        file = Readable.of(query)
        stream = io.BytesIO(query)
    else:
        blocks = _open_file(query, settings)
        file = Readable(blocks.file.size, blocks.read)
        stream = blocks.open()  # type: ignore[assignment]
    header = images.header_of(stream)
    if header and not header.is_animated:
        return None
    video = Video(file, shared_decoder(settings.faults.stall_seconds))
    if video.pieces[0].last_time > MAX_HOURS * 3600:
        raise BadInputError(
            f"it is over the limit of {MAX_HOURS} hours for a query; add it, and use `flobject duplicates`"
        )
    return video


def _open_file(path: str | os.PathLike[str], settings: Settings) -> Blocks:
    """Open a query's file, on disk or in a bucket, to be read by blocks."""
    try:
        uri = absolute(path)
        return Blocks(storage_for(uri, settings.source).stat(uri), settings.source)
    except MissingError as error:
        raise MissingInputError(f"{error}; name a video or an image") from None


def _match_picture(searcher: Searcher, picture: np.ndarray, allowed: FrameFilter) -> Iterator[Match]:
    """Yield one match for each source that shows a picture, upright or rotated."""
    matched_sources = set()
    for quarters in _turns_to_try(searcher, {0.0: picture}, allowed):
        view = turned(picture, quarters)
        embeddings = picture_embeddings(searcher, query_regions(view, searcher.settings), searcher.default_by)
        for sighting in sightings_of(searcher, view, embeddings, searcher.default_by, allowed):
            if sighting.source.source_id in matched_sources:
                continue
            matched_sources.add(sighting.source.source_id)
            time = None if sighting.time is None else round(sighting.time, 3)
            yield Match(
                source=sighting.source.source,
                start=time,
                end=time,
                query_start=0,
                query_end=0,
                score=round(sighting.score, 3),
                ambiguous=sighting.is_ambiguous,
                frame_id=sighting.frame_id,
            )


def _match_clip(searcher: Searcher, video: Video, allowed: FrameFilter) -> Iterator[Match]:
    """Yield a match for each span of a clip that a source has."""
    placements = defaultdict[str, list[Placement]](list)
    for source_id, placement in _place_pieces(searcher, video, allowed):
        placements[source_id].append(placement)
    for source_id, source in searcher.catalogue.sources.get_many(placements).items():
        for placement in merge_placements(placements[source_id]):
            yield _as_match(searcher.catalogue, source, placement)


def _as_match(catalogue: Catalogue, source: Source, placement: Placement) -> Match:
    """Turn a placement into a match, with rounded times and the stored frame at its middle."""
    start = placement.clock(placement.query_start)
    end = placement.clock(placement.query_end)
    rows = catalogue.frames_between(source, start - _FRAME_SLACK, end + _FRAME_SLACK, ("time",))
    return Match(
        source=source.source,
        start=round(max(start, 0.0), 3),
        end=round(max(end, 0.0), 3),
        query_start=round(max(placement.query_start, 0.0), 3),
        query_end=round(placement.query_end, 3),
        score=round(placement.score, 3),
        ambiguous=placement.is_ambiguous,
        frame_id=rows[len(rows) // 2]["frame_id"],
    )


def _place_pieces(searcher: Searcher, video: Video, allowed: FrameFilter) -> Iterator[tuple[str, Placement]]:
    """Decode a clip piece by piece, and yield each piece's placements, upright or rotated, with their source ids.

    All frames are decoded small and grey, for aligning. A few, the samples, also come in colour, for looking up in the
    index.
    """
    sample_interval = float(np.clip(video.pieces[0].last_time / _SAMPLES, *_SAMPLE_INTERVAL))
    sample_size = round(_SAMPLE_SCALE * searcher.settings.extract.size)
    for piece in video.pieces:
        proxy = video.proxy(*piece.span, keys_every=sample_interval, key_size=sample_size)
        upright = Footage.of_proxy(proxy)
        samples = {float(proxy.times[number]): picture for number, picture in proxy.keys.items()}
        # A few samples, from a quarter of the way in, show whether the piece is worth trying rotated.
        test_times = list(samples)[len(samples) // 4 :: _SAMPLES_PER_TURN_TEST]
        for quarters in _turns_to_try(searcher, {time: samples[time] for time in test_times}, allowed):
            turned_samples = {time: (turned(picture, quarters), Box()) for time, picture in samples.items()}
            yield from _place_footage(searcher, upright.turned(quarters), turned_samples, allowed)


def _turns_to_try(searcher: Searcher, frames: Mapping[float, np.ndarray], allowed: FrameFilter) -> list[int]:
    """Return the numbers of quarter turns at which to look for a query: 0, and any at which a frame has a match.

    `frames` are a few of the query's, by time. Testing only those spares a full search at every rotation.
    """
    pictures = {}
    for time, frame in frames.items():
        regions = query_regions(frame, searcher.settings)
        if regions:
            main_region = regions[0]  # the whole frame less its bars or, if that is blank, an inset
            pictures[time] = (main_region.working, main_region.box)
    return [0, *turns_with_a_match(searcher, pictures, allowed)]


def _place_footage(
    searcher: Searcher, query: Footage, samples: Pictures, allowed: FrameFilter
) -> Iterator[tuple[str, Placement]]:
    """Look up a query's samples in the index, align it with each candidate, and yield source ids with placements.

    A candidate is a source and an offset in time for which the samples' nearest stored frames have voted.
    """
    catalogue = searcher.catalogue
    encoder, index = searcher.opened(searcher.default_by)
    voting = HoughVotes(query_embeddings(encoder, searcher.settings, samples), index, allowed)
    trials = Trials(voting, patience=_PATIENCE + _PATIENCE_PER_SAMPLE * len(samples))
    for candidate in trials:
        source = catalogue.sources.get(candidate.source_id)
        placements = []
        if source and source.kind == "video":
            # Candidates get less effort as failures in a row add up: first no guessed anchor, and then only one anchor.
            anchors = voting.anchors_for(catalogue, candidate, or_guess=trials.misses == 0)
            max_anchors = 2 if trials.misses < _MISSES_WITH_TWO_ANCHORS else 1
            anchors = islice(anchors, max_anchors)
            placements = _place_by_first_anchor(catalogue, source, query, voting.query_times(candidate), anchors)
        for placement in placements:
            if not placement.is_ambiguous:
                voting.mark_matched(candidate.source_id, placement.query_start, placement.query_end)
            yield candidate.source_id, placement
        is_sure = any(not placement.is_ambiguous for placement in placements)
        trials.record(candidate.source_id, is_found=bool(placements), is_sure=is_sure)


def _place_by_first_anchor(
    catalogue: Catalogue, source: Source, query: Footage, voted_times: Sequence[float], anchors: Iterable[Anchor]
) -> list[Placement]:
    """Align the part of a query that voted for a source, and return the placements of the first anchor that has any."""
    voted_frames = query.between(min(voted_times) - MARGIN, max(voted_times) + MARGIN)
    for anchor in anchors:
        placements = place_near_anchor(catalogue, source, voted_frames, anchor, WIDE_MARGIN)
        if not placements:
            continue
        clock = strongest(placements).clock
        if clock.speed == 1:
            return placements
        # At another speed, only a part of the copy votes for one offset. So the whole query is aligned again.
        exact_anchor = anchor._replace(query_time=clock.inverse()(anchor.time))
        return place_near_anchor(catalogue, source, query, exact_anchor, WIDE_MARGIN, clock.speed) or placements
    return []
