"""The stretches that one piece of a source shares with the corpus.

Two copies' stored frames are of the same moments from any cut on, and those alone settle most pairs. Where they are out
of phase, or play at another speed, the piece's own video is decoded.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from flobject_scale.copies.matching.footage import Footage, source_video
from flobject_scale.copies.matching.match import joined, placed, query_embeddings
from flobject_scale.copies.matching.placing import Placement
from flobject_scale.copies.matching.shortlist import Anchor, HoughVotes, QueryEmbedding
from flobject_scale.copies.matching.turns import turns_with_a_match
from flobject_scale.encoders.batches import Batch
from flobject_scale.errors import BadInputError, UnavailableError
from flobject_scale.media import jpeg
from flobject_scale.media.comparison.alignment import TimeMap
from flobject_scale.media.video.handle import Video
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Searcher
from flobject_scale.store.entries import Source
from flobject_scale.vision.difference import SOME_TEXTURE, textured_share_outside
from flobject_scale.vision.picture import Box, turned
from flobject_scale.vision.registration import TURN_BACK, GreyImage, mapped_box

TRIES = 6  # candidates that may come to nothing, and a few more in a long piece

_TRIES_A_FRAME = 0.05
_COST_OF_SUCCESS = 0.7  # in tries; a few links join a thousand sources that share an intro
_REVIEWED = 4  # one frame in so many is also looked at mirrored, and for a picture within it
_TURNED = 30  # and one in so many is looked at turned
_CROWD, _STANDS_OUT = 24, 1.15  # with so many sources as like it, a view is a camera's, and is not decoded
_PROBE_SECONDS = 2.5  # on each side of an anchor
_BEYOND_VOTES = 4
_LEAST_SECONDS = 0.9
_SAME_STILL = 0.8
_INSET_AREA = 0.4  # of a frame, at most

Row = dict[str, Any]


def links_of(searcher: Searcher, source: Source, rows: list[Row]) -> Iterator[Row]:
    """Yield a piece's links, and then the row that says that it is done. Its rows have their index's `vector`."""
    upright = _Piece(searcher, source, rows, quarters=0)
    pieces = [upright]
    probes = [row for row in rows if not row["blank"]][::_TURNED]
    for quarters in turns_with_a_match(searcher, _pictures(probes), upright.others):
        pieces.append(_Piece(searcher, source, _turned_rows(searcher, rows, quarters), quarters))
    for piece in pieces:
        yield from piece.links()
    yield {"filled": upright.filled, "lacked_video": any(piece.has_lacked_video for piece in pieces)}


class _Piece:
    """A piece's stored frames, which have been turned anticlockwise by `quarters`."""

    def __init__(self, searcher: Searcher, source: Source, rows: list[Row], quarters: int) -> None:
        self._searcher = searcher
        self._catalogue = searcher.catalogue
        self._source = source
        self._rows = rows
        self._quarters = quarters
        self._decoded: list[Footage] = []
        self.others = FrameFilter(without=[source.source_id], start=0 if source.kind == "video" else None)
        self.filled = 1.0  # the share of its frame that the picture has
        self.has_lacked_video = False

    def links(self) -> Iterator[Row]:
        shortest = min(_LEAST_SECONDS, 0.9 * (self._source.duration or 1))
        turn_back = np.linalg.matrix_power(TURN_BACK, self._quarters)
        for other, places in self._placements():
            for place in joined(places):
                if place.query_end - place.query_start >= shortest:
                    yield {
                        "b_id": other.source_id,
                        "a_start": place.query_start,
                        "a_end": place.query_end,
                        "offset": place.clock.offset,
                        "speed": place.clock.speed,
                        "score": place.score,
                        "view": (turn_back @ place.view)[:2].ravel().tolist(),
                        "is_inset": self._is_inset(other, place),
                    }

    def _placements(self) -> list[tuple[Source, list[Placement]]]:
        """Verify the best candidates, and return where the piece lies in each source."""
        _, index = self._searcher.opened(self._searcher.default_by)
        voting = HoughVotes(self._keys(), index, self.others)
        crowd = next(iter(voting.supports()[_CROWD:]), 0)
        tries = TRIES + _TRIES_A_FRAME * len(self._rows)
        found = defaultdict[str, list[Placement]](list)
        for number, candidate in enumerate(voting.candidates()):
            other = self._catalogue.sources.get(candidate.source_id)
            anchors = voting.verified_pairs(self._catalogue, candidate, 1 if number else 3)
            places = []
            if other and other.kind == self._source.kind and (anchor := next(anchors, None)):
                fit = anchor.registration
                if other.kind == "video":
                    moments = [voting.keys[vote.key].time for vote in candidate.votes]
                    places = self._placed(other, anchor, moments, candidate.support > _STANDS_OUT * crowd)
                elif fit.agreement >= _SAME_STILL:
                    places = [Placement(0, 1, TimeMap(), fit.agreement, False, 1, fit.view)]
            for place in places:
                found[candidate.source_id].append(place)
                voting.explain(candidate.source_id, place.query_start, place.query_end)
            tries -= _COST_OF_SUCCESS if places else 1
            if tries <= 0:
                break
        sources = self._catalogue.sources.get_many(found)
        return [(sources[key], places) for key, places in found.items()]

    def _keys(self) -> list[QueryEmbedding]:
        encoder, _ = self._searcher.opened(self._searcher.default_by)
        rows = [row for row in self._rows if not row["blank"]]
        keys = [QueryEmbedding(row["time"] or 0, row["vector"], cache(partial(_grey_image, row))) for row in rows]
        review = partial(query_embeddings, encoder, self._searcher.settings, are_stored=True)
        some = rows[min(1, len(rows) - 1) :: _REVIEWED]
        more = review(_pictures(some))
        boxes = {row["time"] or 0: Box(*row["crop"]) for row in some}
        boxes |= {key.time: key.grey_image().box for key in more if key.is_inset}
        self.filled = float(np.median([box.area for box in boxes.values()] or [1]))
        if any(key.is_inset for key in more):  # or the frames around the picture would outvote it
            more += review(_pictures([row for row in rows if (row["time"] or 0) not in boxes]))
        return keys + more

    def _placed(self, other: Source, anchor: Anchor, moments: Sequence[float], may_decode: bool) -> list[Placement]:
        """Return the sure places of the frames around some moments, decoding them if the stored ones do not suffice."""

        def sure(query: Footage | None, anchor: Anchor, speed: float = 1) -> list[Placement]:
            if query is None or not len(query.times):
                return []
            places = placed(self._catalogue, other, query, anchor, is_wide=query.is_dense, speed=speed)
            return [place for place in places if not place.is_ambiguous]

        part = self._stored.between(min(moments) - _BEYOND_VOTES, max(moments) + _BEYOND_VOTES)
        places = sure(part, anchor)
        if places and not self._may_go_on(other, places, moments):
            return places
        if not places and may_decode:
            start = max(anchor.query_time - _PROBE_SECONDS, part.times[0])
            end = min(anchor.query_time + _PROBE_SECONDS, part.end)
            places = sure(self._dense(start, end), anchor)
        if not places:
            return []

        clock = max(places, key=lambda place: place.evidence).clock
        back = clock.inverse()
        if abs(anchor.time - clock(anchor.query_time)) < 1.2:
            anchor = anchor._replace(query_time=back(anchor.time))
        if clock.speed != 1:  # the votes for one offset are then of only a part of the stretch
            part = self._stored
        start = max(part.times[0], back(-1.0))
        end = min(part.end, back((other.duration or np.inf) + 1))
        return sure(self._dense(start, end), anchor, clock.speed) or places

    def _may_go_on(self, other: Source, places: list[Placement], moments: Sequence[float]) -> bool:
        """Whether a frame just outside a span looks like the other source, and has no frame of its moment there."""
        times = self._stored.times
        for place in places:
            beside = [*times[times < place.query_start - 0.01][-1:], *times[times >= place.query_end - 0.01][:1]]
            for there in (place.clock(time) for time in beside if time in moments):
                is_inside = -1 < there < (other.duration or 0)
                if is_inside and not self._catalogue.frames_between(other, there - 0.05, there + 0.05, ("time",)):
                    return True
        return False

    def _is_inset(self, other: Source, place: Placement) -> bool:
        """Tell whether one side shows the other small, among footage of its own."""
        middle = (place.query_start + place.query_end) / 2
        if _hosts(self._rows[int(self._stored.nearest(middle))], mapped_box(place.view, Box())):
            return True
        box = mapped_box(np.linalg.inv(place.view), Box())
        if box.area >= _INSET_AREA:
            return False
        start, end = place.clock(place.query_start), place.clock(place.query_end)
        rows = self._catalogue.frames_between(other, start - 0.05, end, ("crop", "image"))
        return bool(rows) and _hosts(rows[len(rows) // 2], box)

    @cached_property
    def _stored(self) -> Footage:
        return Footage.of_rows(self._rows)

    @cached_property
    def _video(self) -> Video | None:
        return source_video(self._catalogue, self._source, self._searcher.settings)

    def _dense(self, start: float, end: float) -> Footage | None:
        """Return all frames of a span, if the source is at hand. Copies of one stretch share its decoding."""
        for footage in self._decoded:
            if footage.times[0] <= start + 0.05 and end <= footage.end + 0.05:
                return footage.between(start, end)
        try:
            proxy = self._video.proxy(start, end) if self._video else None
        except BadInputError:
            return None
        except UnavailableError:
            proxy = None
        if proxy is None or not proxy.lumas:
            self.has_lacked_video |= proxy is None
            return None
        self._decoded = [Footage.of_proxy(proxy).turned(self._quarters), *self._decoded[:1]]
        return self._decoded[0]


def _hosts(row: Row, box: Box) -> bool:
    """Tell whether a box of a stored frame is small, and has other footage around it, not borders or a blurred fill."""
    if box.area >= _INSET_AREA:
        return False
    grey_image = _grey_image(row)
    return textured_share_outside(grey_image.luma, grey_image.box.relative(box)) > SOME_TEXTURE


def _turned_rows(searcher: Searcher, rows: list[Row], quarters: int) -> list[Row]:
    encoder, _ = searcher.opened(searcher.default_by)
    pictures = [turned(jpeg.decode(row["image"]), quarters) for row in rows]
    vectors = encoder.vectors([array.ravel() for array in encoder.encode(Batch(pictures))])
    quality = searcher.settings.extract.quality
    return [
        row | {"image": jpeg.encode(picture, quality), "crop": Box(*row["crop"]).turned(quarters), "vector": vector}
        for row, picture, vector in zip(rows, pictures, vectors, strict=True)
    ]


def _grey_image(row: Row) -> GreyImage:
    return GreyImage(jpeg.decode(row["image"]), Box(*row["crop"]))


def _pictures(rows: list[Row]) -> dict[float, tuple[np.ndarray, Box]]:
    return {row["time"] or 0: (jpeg.decode(row["image"]), Box(*row["crop"])) for row in rows}
