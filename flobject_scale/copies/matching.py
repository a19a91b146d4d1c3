"""Where in the corpus a clip or a picture is from."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

import numpy as np

from flobject_scale.copies.footage import Footage, Video
from flobject_scale.copies.placing import Comparison, Placement
from flobject_scale.copies.runs import joined_runs
from flobject_scale.copies.shortlist import Anchor, Ballot, Key
from flobject_scale.copies.sightings import Sighting, sightings_among
from flobject_scale.copies.trials import Trials
from flobject_scale.copies.views import fitted_view
from flobject_scale.encoders.base import Encoder
from flobject_scale.encoders.batches import Batch
from flobject_scale.errors import BadInputError, MissingError, MissingInputError
from flobject_scale.files.storage import Blocks, absolute, storage_for
from flobject_scale.media import images
from flobject_scale.media.decoder import Readable
from flobject_scale.media.framing import Query, name_of, read_query, ways_to_see
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Searcher
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.vision.picture import Box
from flobject_scale.vision.registration import Plate

MAX_HOURS = 4

_KEYS, _KEY_SECONDS = 10, (0.25, 1.0)  # that a clip is to have, and the least and most between them
_TRIES, _TRIES_A_KEY = 8, 0.3  # candidates in a row that may come to nothing
_AROUND = 60  # seconds on each side, in which a still view may have been the same
_BEYOND_VOTES = 4
_JOINED = 0.25  # seconds by which the offsets of one match's parts may differ


@dataclass(frozen=True)
class Match:
    """A stretch of a source that a query shows. A picture has one moment, and a stored still has no times."""

    source: str
    start: float | None
    end: float | None
    query_start: float
    query_end: float
    score: float  # the share of the picture's detail that agrees
    ambiguous: bool  # the view is that source's, but too little moves in it to tell when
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
    ballot = Ballot(keys_of(encoder, searcher.settings, {0.0: (picture, Box())}), index, allowed)
    return sightings_among(searcher, picture, ballot, by, allowed, is_quick=is_quick)


def keys_of(
    encoder: Encoder, settings: Settings, pictures: Mapping[float, tuple[np.ndarray, Box]], *, are_stored: bool = False
) -> list[Key]:
    """Return a key for each way to see each picture, which shows a box of its frame. Stored ones have their plain keys.

    The learned descriptor is much the same for a mirror image.
    """
    keys: list[Key] = []
    for time, (picture, crop) in pictures.items():
        for view in ways_to_see(picture, settings):
            plate = cache(partial(Plate, view.working, crop.inner(view.box)))
            ways = [*([] if are_stored and not view.is_inset else [1]), *([] if encoder.runs_a_model else [-1])]
            arrays = encoder.encode(Batch(np.ascontiguousarray(view.working[:, ::way]) for way in ways))
            keys += (Key(time, encoder.vectors([array.ravel()])[0], plate, view.is_inset) for array in arrays)
    return keys


def placed(catalogue: Catalogue, source: Source, query: Footage, anchor: Anchor, is_wide: bool) -> list[Placement]:
    """Return the places of a query's spans in a source, around an anchor or, if `is_wide`, a minute further too."""
    offset, reach = anchor.time - anchor.query_time, _AROUND if is_wide else _BEYOND_VOTES
    stored = Footage.stored(catalogue, source, query.times[0] + offset - reach, query.end + offset + reach)
    if not (fitted := fitted_view(query, stored, anchor)):
        return []
    return list(Comparison(query, stored, fitted.view, fitted.shared).placements())


def joined(placements: Iterable[Placement]) -> Iterator[Placement]:
    """Yield one source's, with those that go on from each other at one offset as one."""
    runs = joined_runs(sorted(placements), _extended)
    for each in runs:  # one moment has one place in a source, if any is sure
        rivals = (other for other in runs if _sureness(other) > _sureness(each))
        shared = sum(
            max(min(each.query_end, other.query_end) - max(each.query_start, other.query_start), 0) for other in rivals
        )
        if shared < (each.query_end - each.query_start) / 2:
            yield each


def _extended(old: Placement, new: Placement) -> Placement | None:
    if abs(old.offset - new.offset) >= _JOINED or new.query_start >= old.query_end + 2.5:
        return None
    surer = max(old, new, key=lambda each: each.evidence)
    return surer._replace(query_start=old.query_start, query_end=max(old.query_end, new.query_end))


def _sureness(place: Placement) -> tuple[bool, float, float]:
    """Rank a placement. In a still view several have equal evidence, and the earliest is taken."""
    return not place.is_ambiguous, place.evidence, -place.offset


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
    video = Video(file, settings)
    if video.pieces[0].last_time > MAX_HOURS * 3600:
        raise BadInputError(
            f"it is over the limit of {MAX_HOURS} hours for a query; add it, and use `flobject duplicates`"
        )
    return video


def _of_clip(searcher: Searcher, video: Video, allowed: FrameFilter) -> Iterator[Match]:
    catalogue, (encoder, index) = searcher.catalogue, searcher.opened(searcher.default_by)
    every, found = float(np.clip(video.pieces[0].last_time / _KEYS, *_KEY_SECONDS)), dict[str, list[Placement]]()
    for piece in video.pieces:
        proxy = video.proxy(*piece.span, every)
        query, pictures = (
            Footage.of_proxy(proxy),
            {float(proxy.times[n]): (each, Box()) for n, each in proxy.keys.items()},
        )
        ballot = Ballot(keys_of(encoder, searcher.settings, pictures), index, allowed)
        trials = Trials(ballot, _TRIES + _TRIES_A_KEY * len(pictures))
        for candidate in trials:
            source, places = catalogue.sources.get(candidate.source_id), list[Placement]()
            if source and source.kind == "video":
                moments = [ballot.keys[vote.key].time for vote in candidate.votes]
                part = query.between(min(moments) - _BEYOND_VOTES, max(moments) + _BEYOND_VOTES)
                anchors = islice(
                    ballot.anchors(catalogue, candidate, or_plain=not trials.misses), 1 + (trials.misses < 2)
                )
                places = next(filter(None, (placed(catalogue, source, part, each, True) for each in anchors)), places)
            found.setdefault(candidate.source_id, []).extend(places)
            for each in (each for each in places if not each.is_ambiguous):
                ballot.explain(candidate.source_id, each.query_start, each.query_end)
            is_sure = any(not place.is_ambiguous for place in places)
            trials.record(candidate.source_id, is_found=bool(places), is_sure=is_sure)
    for key, source in catalogue.sources.get_many(key for key, places in found.items() if places).items():
        for start, end, offset, score, is_ambiguous, _ in joined(found[key]):
            there = catalogue.frames_between(source, start + offset - 0.05, end + offset + 0.05, ("time",))
            a, b, c, d = (round(max(each, 0), 3) for each in (start + offset, end + offset, start, end))
            yield Match(source.source, a, b, c, d, round(score, 3), is_ambiguous, there[len(there) // 2]["frame_id"])


def _of_picture(searcher: Searcher, picture: np.ndarray, allowed: FrameFilter) -> Iterator[Match]:
    for found in sightings_of(searcher, picture, searcher.default_by, allowed):
        time = None if found.time is None else round(found.time, 3)
        yield Match(found.source.source, time, time, 0, 0, round(found.score, 3), found.is_ambiguous, found.frame_id)
