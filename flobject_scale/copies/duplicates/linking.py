"""Find the spans that one piece of a source shares with the corpus.

From any cut on, two copies' stored frames are of the same moments, and those alone settle most pairs. Where the stored
frames are out of phase, or one copy plays at another speed, the piece's own video is decoded.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial

import numpy as np

from flobject_scale.copies.duplicates.evidence import Row
from flobject_scale.copies.matching.embeddings import Pictures, QueryEmbedding, query_embeddings
from flobject_scale.copies.matching.footage import Footage, source_video
from flobject_scale.copies.matching.placements import Placement, merge_placements, strongest
from flobject_scale.copies.matching.placing import FIXED_CAMERA, MARGIN, WIDE_MARGIN, place_near_anchor
from flobject_scale.copies.matching.shortlist import Anchor, HoughVotes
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
from flobject_scale.vision.registration import TURN_BACK, GreyImage, from_box, mapped_box, unit

# A piece's budget of candidates to verify
_TRIES = 6
_TRIES_PER_FRAME = 0.05
_ANCHOR_TRIES_FOR_FIRST = 3  # pairs of frames that are registered for the best-voted candidate
_COST_OF_SUCCESS = 0.7  # a success costs too, as a few links are enough to join a thousand sources with one intro

_FRAMES_PER_VARIANT_TEST = 4  # one frame in so many is also embedded mirrored, and searched for an inset
_FRAMES_PER_TURN_TEST = 30  # one frame in so many is also tried rotated

# If this many sources get about as much support as a candidate, they are one fixed camera's, and it is not decoded.
_CROWD_SIZE = 24
_STANDS_OUT = 1.15

# A candidate is decoded for, even if no frame registers, if it has this many times the support of the ninth source.
_FAR_AHEAD = 3
_LATER_RANK = 8

# Seconds
_TRIAL_SECONDS = 2.5  # that are decoded on each side of an anchor, before any more
_MIN_LINK_SECONDS = 0.9
_ANCHOR_ERROR = 1.2  # by which an anchor's two frames can be apart
_CLOCK_ERROR = 1.0  # by which a first estimate of a time in the other video can be off
_FRAME_SLACK = 0.05  # a little over one frame
_EPSILON = 0.01  # well under one frame

_MIN_LINK_SHARE = 0.9  # of a source that is too short for `_MIN_LINK_SECONDS`
_SAME_STILL = 0.8  # an agreement
_MAX_INSET_AREA = 0.4  # of a frame


def links_of(searcher: Searcher, source: Source, rows: list[Row]) -> Iterator[Row]:
    """Yield the rows of one piece for the table of links: each link, and then one that marks the piece as done.

    `rows` are the piece's stored frames, each with its `vector` in the index. A few are tried rotated, and the whole
    piece is matched again at each rotation that finds something. The last row says what share of the frame the picture
    fills, and whether the video was needed but unreadable.
    """
    upright = _PieceLinker(searcher, source, rows, quarters=0)
    linkers = [upright]
    test_rows = [row for row in rows if not row["blank"]][::_FRAMES_PER_TURN_TEST]
    for quarters in turns_with_a_match(searcher, _pictures(test_rows), _other_sources(source)):
        linkers.append(_PieceLinker(searcher, source, _turned_rows(searcher, rows, quarters), quarters))
    for linker in linkers:
        yield from linker.links()
    yield {"filled": upright.filled_share(), "lacked_video": any(linker.has_lacked_video for linker in linkers)}


class _PieceLinker:
    """Matches one piece against the corpus. Its stored frames come rotated anticlockwise by `quarters` turns."""

    def __init__(self, searcher: Searcher, source: Source, rows: list[Row], quarters: int) -> None:
        self._searcher = searcher
        self._catalogue = searcher.catalogue
        self._encoder, self._index = searcher.opened(searcher.default_by)
        self._source = source
        self._rows = rows
        self._quarters = quarters
        self._usable_rows = [row for row in rows if not row["blank"]]
        first_sampled = min(1, len(self._usable_rows) - 1)  # the second frame, if there is one
        self._sampled_rows = self._usable_rows[first_sampled::_FRAMES_PER_VARIANT_TEST]
        self._recently_decoded: list[Footage] = []
        self._same_views = defaultdict[str, list[Placement]](list)  # by the other source's id
        self.has_lacked_video = False  # whether the source's file was needed, and could not be read

    def links(self) -> Iterator[Row]:
        """Yield a row for each span of about a second or more that the piece shares with another source.

        Then come those in which another source shows the same view, and no more can be verified.
        """
        min_length = min(_MIN_LINK_SECONDS, _MIN_LINK_SHARE * (self._source.duration or 1))
        to_upright = np.linalg.matrix_power(TURN_BACK, self._quarters)
        for other, placements in self._verify_candidates():
            for placement in merge_placements(placements):
                if placement.length >= min_length:
                    yield {
                        **_span_columns(placement),
                        "b_id": other.source_id,
                        "view": (to_upright @ placement.view)[:2].ravel().tolist(),
                        "is_inset": self._is_inset(other, placement),
                    }
        for other_id, placements in self._same_views.items():
            for placement in merge_placements(placements):
                if placement.length >= min_length:
                    yield _span_columns(placement) | {"same_view_id": other_id, "is_static": placement.is_ambiguous}

    def filled_share(self) -> float:
        """Return the share of the frame that the picture fills, as the median over a sample of frames.

        That is the area inside any borders, or the inset's if there is one, such as a video on a web page.
        """
        boxes = {_time_of(row): Box(*row["crop"]) for row in self._sampled_rows}
        boxes |= {variant.time: variant.grey_image().box for variant in self._sampled_variants if variant.is_inset}
        return float(np.median([box.area for box in boxes.values()] or [1]))

    def _verify_candidates(self) -> list[tuple[Source, list[Placement]]]:
        """Verify the best-voted candidates until the budget is spent, and return the placements in each source.

        Frames vote for the sources of their nearest neighbours in the index. The budget is a number of tries, of which
        a success uses less than a failure.
        """
        voting = HoughVotes(self._embeddings(), self._index, _other_sources(self._source))
        supports = voting.supports()
        # If dozens of sources get about the same support, they are one fixed camera's, and none is worth decoding for.
        crowd_support = supports[_CROWD_SIZE] if len(supports) > _CROWD_SIZE else 0
        budget = _TRIES + _TRIES_PER_FRAME * len(self._rows)
        by_source = defaultdict[str, list[Placement]](list)
        for number, candidate in enumerate(voting.candidates()):
            other = self._catalogue.sources.get(candidate.source_id)
            max_tries = _ANCHOR_TRIES_FOR_FIRST if number == 0 else 1
            # Water or smoke changes too fast for stored frames of other moments to register.
            or_guess = len(supports) > _LATER_RANK and candidate.support > _FAR_AHEAD * supports[_LATER_RANK]
            anchors = voting.anchors_for(self._catalogue, candidate, max_tries=max_tries, or_guess=or_guess)
            anchor = next(anchors, None) if other and other.kind == self._source.kind else None
            if not (other and anchor):
                placements = []
            elif other.kind == "video":
                may_decode = candidate.support > _STANDS_OUT * crowd_support
                placements = self._place_in_video(other, anchor, voting.query_times(candidate), may_decode)
            else:
                placements = _place_in_still(anchor)
            for placement in placements:
                by_source[candidate.source_id].append(placement)
                voting.mark_matched(candidate.source_id, placement.query_start, placement.query_end)
            budget -= _COST_OF_SUCCESS if placements else 1
            if budget <= 0:
                break
        sources = self._catalogue.sources.get_many(by_source)
        return [(sources[source_id], placements) for source_id, placements in by_source.items()]

    def _embeddings(self) -> list[QueryEmbedding]:
        """Return the vectors to search with: each frame's stored one, and some frames' mirror images and insets.

        If the sampled frames have an inset, all frames get these variants, or what surrounds it would outvote it.
        """
        embeddings = [
            QueryEmbedding(_time_of(row), row["vector"], cache(partial(_grey_image, row))) for row in self._usable_rows
        ]
        embeddings += self._sampled_variants
        if any(variant.is_inset for variant in self._sampled_variants):
            sampled_times = set(map(_time_of, self._sampled_rows))
            embeddings += self._variants([row for row in self._usable_rows if _time_of(row) not in sampled_times])
        return embeddings

    @cached_property
    def _sampled_variants(self) -> list[QueryEmbedding]:
        return self._variants(self._sampled_rows)

    def _variants(self, rows: list[Row]) -> list[QueryEmbedding]:
        """Embed the variants of some stored frames that the index lacks: their mirror images and insets."""
        return query_embeddings(self._encoder, self._searcher.settings, _pictures(rows), are_stored=True)

    def _place_in_video(
        self, other: Source, anchor: Anchor, voted_times: Sequence[float], may_decode: bool
    ) -> list[Placement]:
        """Align the frames that voted for another video with that video, decoding as little as possible.

        The stored frames are tried first, and suffice if they give matches with clear ends. If they give none, a few
        seconds around the anchor are decoded, given `may_decode`. Any match that may be longer than it seems is then
        measured by decoding the whole span that voted.
        """
        voted_frames = self._stored.between(min(voted_times) - MARGIN, max(voted_times) + MARGIN)
        found = self._placements(other, voted_frames, anchor)
        placements = [placement for placement in found if not placement.is_ambiguous]
        if may_decode:  # which rules out the many hours of one camera
            self._same_views[other.source_id] += [placement for placement in found if placement.is_ambiguous]
        if placements and not any(self._may_continue(other, placement, voted_times) for placement in placements):
            return placements
        if not placements and may_decode:
            start = max(anchor.query_time - _TRIAL_SECONDS, voted_frames.times[0])
            end = min(anchor.query_time + _TRIAL_SECONDS, voted_frames.end)
            placements = self._sure_placements(other, self._decode(start, end), anchor)
            if not placements and anchor.is_registered:
                self._same_views[other.source_id] += self._guess_in_motion(anchor, voted_times)
        if not placements:
            return []
        return self._place_decoded(other, voted_frames, anchor, strongest(placements).clock) or placements

    def _guess_in_motion(self, anchor: Anchor, voted_times: Sequence[float]) -> list[Placement]:
        """Return the span of the anchor's shot that voted, if its view keeps changing, and so is hardly another's."""
        stored = self._stored
        number = int(stored.nearest(anchor.query_time))
        in_shot = np.flatnonzero(np.equal(stored.shot_ends, stored.shot_ends[number]))
        voted = in_shot[np.isin(stored.times[in_shot], voted_times)]
        if len(voted) < 2:
            return []
        neighbours = [other for other in stored.neighbours(number) if other in in_shot]
        vectors = unit(stored.details(from_box(anchor.box), [number, *neighbours]))
        if (vectors[1:] @ vectors[0]).max() >= FIXED_CAMERA:
            return []
        end = stored.shot_ends[number] if voted[-1] == in_shot[-1] else stored.times[voted[-1] + 1]
        clock = TimeMap(anchor.time - anchor.query_time)
        fit = anchor.registration
        return [Placement(stored.times[voted[0]], end, clock, fit.agreement, False, evidence=0, view=fit.view)]

    def _place_decoded(self, other: Source, voted_frames: Footage, anchor: Anchor, clock: TimeMap) -> list[Placement]:
        """Decode the span of `voted_frames`, as far as the other video reaches, and align it with that video.

        `clock` is a first estimate of the map from this source's time to the other's.
        """
        from_other = clock.inverse()
        if abs(anchor.time - clock(anchor.query_time)) < _ANCHOR_ERROR:
            # An anchor's two frames can be a second apart. The clock gives the exact time of the other video's frame.
            anchor = anchor._replace(query_time=from_other(anchor.time))
        if clock.speed != 1:  # the offset drifts, so only some of the copy voted for it: take the whole piece
            voted_frames = self._stored
        start = max(voted_frames.times[0], from_other(-_CLOCK_ERROR))
        end = min(voted_frames.end, from_other((other.duration or np.inf) + _CLOCK_ERROR))
        return self._sure_placements(other, self._decode(start, end), anchor, clock.speed)

    def _sure_placements(
        self, other: Source, query: Footage | None, anchor: Anchor, speed: float = 1
    ) -> list[Placement]:
        """Return the placements that are not ambiguous."""
        return [placement for placement in self._placements(other, query, anchor, speed) if not placement.is_ambiguous]

    def _placements(self, other: Source, query: Footage | None, anchor: Anchor, speed: float = 1) -> list[Placement]:
        """Align some of the piece's frames with another video."""
        if query is None or not len(query.times):
            return []
        margin = WIDE_MARGIN if query.is_dense else MARGIN
        return place_near_anchor(self._catalogue, other, query, anchor, margin, speed)

    def _may_continue(self, other: Source, placement: Placement, voted_times: Sequence[float]) -> bool:
        """Tell whether a match may go on beyond a placement, which ended only for lack of frames to compare.

        That is so if this piece's stored frame just before or after it voted for the other source, but the other source
        has no stored frame at that same moment.
        """
        times = self._stored.times
        before = times[times < placement.query_start - _EPSILON][-1:]
        after = times[times >= placement.query_end - _EPSILON][:1]
        for time in (*before, *after):
            other_time = placement.clock(time)
            if time in voted_times and -_CLOCK_ERROR < other_time < (other.duration or 0):
                span = (other_time - _FRAME_SLACK, other_time + _FRAME_SLACK)
                if not self._catalogue.frames_between(other, *span, ("time",)):
                    return True
        return False

    def _is_inset(self, other: Source, placement: Placement) -> bool:
        """Tell whether either side shows the other small, among footage of its own, at the placement's middle."""
        middle = (placement.query_start + placement.query_end) / 2
        row = self._rows[int(self._stored.nearest(middle))]
        whole_frame = Box()
        if _has_inset_at(row, mapped_box(placement.view, whole_frame)):
            return True
        box_in_other = mapped_box(np.linalg.inv(placement.view), whole_frame)
        if box_in_other.area >= _MAX_INSET_AREA:  # too large for an inset, so the other's frames need not be read
            return False
        start = placement.clock(placement.query_start)
        end = placement.clock(placement.query_end)
        other_rows = self._catalogue.frames_between(other, start - _FRAME_SLACK, end, ("crop", "image"))
        return bool(other_rows) and _has_inset_at(other_rows[len(other_rows) // 2], box_in_other)

    @cached_property
    def _stored(self) -> Footage:
        return Footage.of_rows(self._rows)

    @cached_property
    def _video(self) -> Video | None:
        return source_video(self._catalogue, self._source, self._searcher.settings)

    def _decode(self, start: float, end: float) -> Footage | None:
        """Decode a span of the source in grey, or return None if that fails.

        If the file is missing or out of reach, this sets `has_lacked_video`, so that the piece is linked again later.
        The last two spans are cached, since other candidates often need the same one.
        """
        for footage in self._recently_decoded:
            if footage.times[0] <= start + _FRAME_SLACK and end <= footage.end + _FRAME_SLACK:
                return footage.between(start, end)
        try:
            proxy = self._video.proxy(start, end) if self._video else None
        except BadInputError:
            return None
        except UnavailableError:
            proxy = None
        if proxy is None:
            self.has_lacked_video = True
            return None
        if not proxy.lumas:
            return None
        footage = Footage.of_proxy(proxy).turned(self._quarters)
        self._recently_decoded = [footage, *self._recently_decoded[:1]]
        return footage


def _span_columns(placement: Placement) -> Row:
    return {
        "a_start": placement.query_start,
        "a_end": placement.query_end,
        "offset": placement.clock.offset,
        "speed": placement.clock.speed,
        "score": placement.score,
    }


def _other_sources(source: Source) -> FrameFilter:
    """Return a filter for the frames of all other sources. For a video, it leaves out stills, which have no time."""
    return FrameFilter(without=[source.source_id], start=0 if source.kind == "video" else None)


def _place_in_still(anchor: Anchor) -> list[Placement]:
    """Return one placement if two registered stills agree well enough, or else none. A still lasts from 0 to 1."""
    fit = anchor.registration
    if fit.agreement < _SAME_STILL:
        return []
    return [Placement(0, 1, TimeMap(), fit.agreement, is_ambiguous=False, evidence=1, view=fit.view)]


def _has_inset_at(row: Row, box: Box) -> bool:
    """Tell whether a box of a stored frame is small, and has other footage around it, not borders or a blurred fill."""
    if box.area >= _MAX_INSET_AREA:
        return False
    grey_image = _grey_image(row)
    return textured_share_outside(grey_image.luma, grey_image.box.relative(box)) > SOME_TEXTURE


def _turned_rows(searcher: Searcher, rows: list[Row], quarters: int) -> list[Row]:
    """Return stored frames' rows as if the source had been rotated anticlockwise: new images, crops and vectors."""
    encoder, _ = searcher.opened(searcher.default_by)
    pictures = [turned(jpeg.decode(row["image"]), quarters) for row in rows]
    vectors = encoder.vectors([array.ravel() for array in encoder.encode(Batch(pictures))])
    quality = searcher.settings.extract.quality
    return [
        row | {"image": jpeg.encode(picture, quality), "crop": Box(*row["crop"]).turned(quarters), "vector": vector}
        for row, picture, vector in zip(rows, pictures, vectors, strict=True)
    ]


def _time_of(row: Row) -> float:
    """Return a stored frame's time, which is 0 for a still."""
    return row["time"] or 0


def _grey_image(row: Row) -> GreyImage:
    """Decode a stored frame for registration."""
    return GreyImage(jpeg.decode(row["image"]), Box(*row["crop"]))


def _pictures(rows: list[Row]) -> Pictures:
    """Decode stored frames, and return each with its crop, by time."""
    return {_time_of(row): (jpeg.decode(row["image"]), Box(*row["crop"])) for row in rows}
