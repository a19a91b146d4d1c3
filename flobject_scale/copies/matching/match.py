"""Where in the corpus a clip or a picture is from."""

import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Annotated

import numpy as np
from pydantic import Field

from flobject_scale.copies.matching.footage import Footage
from flobject_scale.copies.matching.placing import Comparison, Placement
from flobject_scale.copies.matching.runs import continued_clock, joined_runs
from flobject_scale.copies.matching.shortlist import Anchor, HoughVotes, QueryEmbedding
from flobject_scale.copies.matching.sightings import Sighting, sightings_among
from flobject_scale.copies.matching.trials import Trials
from flobject_scale.copies.matching.turns import turns_with_a_match
from flobject_scale.copies.matching.views import fitted_view
from flobject_scale.encoders.base import Encoder
from flobject_scale.encoders.batches import Batch
from flobject_scale.errors import BadInputError, MissingError, MissingInputError
from flobject_scale.files.storage import Blocks, absolute, storage_for
from flobject_scale.media import images
from flobject_scale.media.comparison.alignment import TimeMap
from flobject_scale.media.framing import Query, name_of, read_query, ways_to_see
from flobject_scale.media.sandbox.decoder import Readable, shared_decoder
from flobject_scale.media.video.handle import Video
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Searcher
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.vision.picture import Box, turned
from flobject_scale.vision.registration import GreyImage

MAX_HOURS = 4

_KEYS, _KEY_SECONDS = 10, (0.25, 1.0)  # that a clip is to have, and the least and most between them
_TRIES, _TRIES_A_KEY = 8, 0.3  # candidates in a row that may come to nothing
_KEYS_A_PROBE = 6  # one in so many is also looked at turned
_AROUND = 60  # seconds on each side, in which a still view may have been the same
_BEYOND_VOTES = 4


@dataclass(frozen=True)
class Match:
    """A stretch of a source that a query shows. A picture has one moment, and a stored still has no times."""

    source: str
    start: Annotated[float | None, Field(description="Seconds into the source; null for a still.")]
    end: float | None
    query_start: float
    query_end: float
    score: Annotated[float, Field(description="The share of the picture's detail that agrees.")]
    ambiguous: Annotated[bool, Field(description="The view is that source's, but too little moves in it to tell when.")]
    frame_id: str  # of a stored frame there


def match(searcher: Searcher, query: Query, allowed: FrameFilter) -> list[Match]:
    """Return the matches, best first."""
    try:
        video = None if isinstance(query, np.ndarray) else _as_video(query, searcher.settings)
        found = list(_of_clip(searcher, video, allowed)) if video else None
    except BadInputError as error:
        raise BadInputError(f"{name_of(query)}: {error}") from None
    if found is None:
        picture = read_query(query, searcher.settings)
        found = list(_of_picture(searcher, picture, allowed))
    return sorted(
        found, key=lambda each: (each.ambiguous, -each.score * (1 + each.query_end - each.query_start), each.source)
    )


def sightings_of(
    searcher: Searcher, picture: np.ndarray, by: str, allowed: FrameFilter, *, is_quick: bool = False
) -> Iterator[Sighting]:
    """Yield the sources that show a picture, of those that the index `by` suggests."""
    encoder, index = searcher.opened(by)
    voting = HoughVotes(query_embeddings(encoder, searcher.settings, {0.0: (picture, Box())}), index, allowed)
    return sightings_among(searcher, picture, voting, by, allowed, is_quick=is_quick)


def query_embeddings(
    encoder: Encoder, settings: Settings, pictures: Mapping[float, tuple[np.ndarray, Box]], *, are_stored: bool = False
) -> list[QueryEmbedding]:
    """Embed each picture, its mirror image and any inset. Each picture comes by its time, with its box in its frame.

    With `are_stored`, the pictures' own embeddings are left out, as the index has them. The mirror image is left out
    for learned features, which are much the same for it.
    """
    embeddings = []
    for time, (picture, crop) in pictures.items():
        for view in ways_to_see(picture, settings):
            grey_image = cache(partial(GreyImage, view.working, crop.inner(view.box)))
            versions = [] if are_stored and not view.is_inset else [view.working]
            if not encoder.runs_a_model:
                versions.append(view.working[:, ::-1])
            for array in encoder.encode(Batch(map(np.ascontiguousarray, versions))):
                [vector] = encoder.vectors([array.ravel()])
                embeddings.append(QueryEmbedding(time, vector, grey_image, view.is_inset))
    return embeddings


def placed(
    catalogue: Catalogue, source: Source, query: Footage, anchor: Anchor, is_wide: bool, speed: float = 1
) -> list[Placement]:
    """Return the places of a query's spans in a source, around an anchor or, if `is_wide`, a minute further too.

    `speed` is a guess at the source's seconds for each of the query's.
    """
    reach = _AROUND if is_wide else _BEYOND_VOTES
    clock = TimeMap(anchor.time - speed * anchor.query_time, speed)
    stored = Footage.stored(catalogue, source, clock(query.times[0]) - reach, clock(query.end) + reach)
    fitted = fitted_view(query.retimed(speed), stored, anchor._replace(query_time=speed * anchor.query_time))
    return Comparison(query, stored, fitted.view, fitted.shared).placements() if fitted else []


def joined(placements: Iterable[Placement]) -> Iterator[Placement]:
    """Yield one source's, with those that go on from each other at one offset as one."""
    runs = joined_runs(
        sorted(placements, key=lambda place: (place.query_start, place.query_end, place.clock)), _extended
    )
    for each in runs:  # one moment has one place in a source, if any is sure
        rivals = (other for other in runs if _sureness(other) > _sureness(each))
        shared = sum(
            max(min(each.query_end, other.query_end) - max(each.query_start, other.query_start), 0) for other in rivals
        )
        if shared < (each.query_end - each.query_start) / 2:
            yield each


def _extended(old: Placement, new: Placement) -> Placement | None:
    clock = continued_clock((old.query_start, old.query_end), old.clock, (new.query_start, new.query_end), new.clock)
    if clock is None:
        return None
    surer = max(old, new, key=lambda each: each.evidence)
    return surer._replace(query_start=old.query_start, query_end=max(old.query_end, new.query_end), clock=clock)


def _sureness(place: Placement) -> tuple[bool, float, float]:
    """Rank a placement. In a still view several have equal evidence, and the earliest is taken."""
    return not place.is_ambiguous, place.evidence, -place.clock.offset


def _as_video(query: str | os.PathLike[str] | bytes, settings: Settings) -> Video | None:
    if isinstance(query, bytes):
        file, opened = Readable.of(query), io.BytesIO(query)
    else:
        try:
            blocks = Blocks(storage_for(uri := absolute(query), settings.source).stat(uri), settings.source)
        except MissingError as error:
            raise MissingInputError(f"{error}; name a video or an image") from None
        file, opened = Readable(blocks.file.size, blocks.read), blocks.open()  # type: ignore[assignment]
    if (header := images.header_of(opened)) and not header.is_animated:
        return None
    video = Video(file, shared_decoder(settings.faults.stall_seconds))
    if video.pieces[0].last_time > MAX_HOURS * 3600:
        raise BadInputError(
            f"it is over the limit of {MAX_HOURS} hours for a query; add it, and use `flobject duplicates`"
        )
    return video


def _of_clip(searcher: Searcher, video: Video, allowed: FrameFilter) -> Iterator[Match]:
    catalogue = searcher.catalogue
    every = float(np.clip(video.pieces[0].last_time / _KEYS, *_KEY_SECONDS))
    found = defaultdict[str, list[Placement]](list)
    key_size = round(1.5 * searcher.settings.extract.size)  # for a picture that is inset
    for piece in video.pieces:
        proxy = video.proxy(*piece.span, keys_every=every, key_size=key_size)
        upright = Footage.of_proxy(proxy)
        pictures = {float(proxy.times[number]): picture for number, picture in proxy.keys.items()}
        probes = dict(list(pictures.items())[len(pictures) // 4 :: _KEYS_A_PROBE])
        for quarters in _turns(searcher, probes, allowed):
            keys = {time: (turned(picture, quarters), Box()) for time, picture in pictures.items()}
            for source_id, place in _placements(searcher, upright.turned(quarters), keys, allowed):
                found[source_id].append(place)
    for key, source in catalogue.sources.get_many(found).items():
        for place in joined(found[key]):
            start = place.clock(place.query_start)
            end = place.clock(place.query_end)
            rows = catalogue.frames_between(source, start - 0.05, end + 0.05, ("time",))
            yield Match(
                source=source.source,
                start=round(max(start, 0.0), 3),
                end=round(max(end, 0.0), 3),
                query_start=round(max(place.query_start, 0.0), 3),
                query_end=round(place.query_end, 3),
                score=round(place.score, 3),
                ambiguous=place.is_ambiguous,
                frame_id=rows[len(rows) // 2]["frame_id"],
            )


def _turns(searcher: Searcher, probes: Mapping[float, np.ndarray], allowed: FrameFilter) -> list[int]:
    """Return the quarter turns at which to look for a query, given a few of its frames by their times."""
    views = {time: ways_to_see(picture, searcher.settings) for time, picture in probes.items()}
    pictures = {time: (ways[0].working, ways[0].box) for time, ways in views.items() if ways}
    return [0, *turns_with_a_match(searcher, pictures, allowed)]


def _placements(
    searcher: Searcher, query: Footage, pictures: Mapping[float, tuple[np.ndarray, Box]], allowed: FrameFilter
) -> Iterator[tuple[str, Placement]]:
    """Yield a query's places with their source ids. `pictures` are some of its frames, to look up in the index."""
    catalogue = searcher.catalogue
    encoder, index = searcher.opened(searcher.default_by)
    voting = HoughVotes(query_embeddings(encoder, searcher.settings, pictures), index, allowed)
    trials = Trials(voting, _TRIES + _TRIES_A_KEY * len(pictures))
    for candidate in trials:
        source = catalogue.sources.get(candidate.source_id)
        places = []
        if source and source.kind == "video":
            moments = [voting.keys[vote.key].time for vote in candidate.votes]
            anchors = voting.verified_pairs(catalogue, candidate, or_plain=not trials.misses)
            places = _placed_around(catalogue, source, query, moments, islice(anchors, 2 if trials.misses < 2 else 1))
        for place in places:
            if not place.is_ambiguous:
                voting.explain(candidate.source_id, place.query_start, place.query_end)
            yield candidate.source_id, place
        is_sure = any(not place.is_ambiguous for place in places)
        trials.record(candidate.source_id, is_found=bool(places), is_sure=is_sure)


def _placed_around(
    catalogue: Catalogue, source: Source, query: Footage, moments: Sequence[float], anchors: Iterable[Anchor]
) -> list[Placement]:
    """Return the places of the query around some of its moments, by the first anchor that gives any."""
    part = query.between(min(moments) - _BEYOND_VOTES, max(moments) + _BEYOND_VOTES)
    for anchor in anchors:
        if places := placed(catalogue, source, part, anchor, is_wide=True):
            clock = max(places, key=lambda place: place.evidence).clock
            if clock.speed == 1:
                return places
            # At another speed, the votes for one offset are of only a part of the stretch.
            exact = anchor._replace(query_time=clock.inverse()(anchor.time))
            return placed(catalogue, source, query, exact, is_wide=True, speed=clock.speed) or places
    return []


def _of_picture(searcher: Searcher, picture: np.ndarray, allowed: FrameFilter) -> Iterator[Match]:
    seen = set()
    for quarters in _turns(searcher, {0.0: picture}, allowed):
        for found in sightings_of(searcher, turned(picture, quarters), searcher.default_by, allowed):
            if found.source.source_id not in seen:
                seen.add(found.source.source_id)
                time = None if found.time is None else round(found.time, 3)
                score = round(found.score, 3)
                yield Match(found.source.source, time, time, 0, 0, score, found.is_ambiguous, found.frame_id)
