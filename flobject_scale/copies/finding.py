"""The batch stage that compares each new piece of a source with the corpus, and records the stretches that it shares.

Two copies' stored frames are of the same moments from any cut on, and those alone settle most pairs. Where they are out
of phase, the piece's own video is decoded.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.cluster.work import Work, runs_of, timed
from flobject_scale.copies.footage import COLUMNS, Footage, source_video
from flobject_scale.copies.matching import joined, keys_of, placed
from flobject_scale.copies.pairs import update_pairs
from flobject_scale.copies.placing import Placement
from flobject_scale.copies.shortlist import Anchor, Ballot, Key
from flobject_scale.encoders.encoding import stored_arrays
from flobject_scale.errors import BadInputError, UnavailableError
from flobject_scale.frame_results import merge_results
from flobject_scale.media import jpeg
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Searcher, searcher_for_tasks
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import LINKS, links_in
from flobject_scale.store.entries import Shard, Source, source_id_of
from flobject_scale.store.folder import File, Outbox
from flobject_scale.vision.picture import Box
from flobject_scale.vision.registration import Plate

_FRAMES_A_TASK = 400
_SECONDS_A_FRAME = 0.005  # roughly, to judge whether workers are worth starting
_REVIEWED = 4  # one frame in so many is also looked at mirrored, and for a picture within it
_TRIES, _TRIES_A_FRAME = 6, 0.05  # candidates that may come to nothing
_COST_OF_SUCCESS = 0.7  # in tries; a few links join a thousand sources that share an intro
_CROWD, _STANDS_OUT = 24, 1.15  # with so many sources as like it, a view is a camera's, and is not decoded
_PROBE_SECONDS = 2.5  # on each side of an anchor
_BEYOND_VOTES = 4
_LEAST_SECONDS = 0.9
_SAME_STILL = 0.8

Row = dict[str, Any]


class _Task(NamedTuple):
    outbox: Outbox
    settings: Settings
    shard: Shard
    pieces: list[tuple[Source, int]]


@timed("duplicates")
def find_duplicates(work: Work) -> None:
    """Compare the pieces that have not been, with all others."""
    whole, lacking = _compared(work.catalogue)
    by_serial = defaultdict(list)
    for source in work.catalogue.sources.rows():
        for receipt in source.receipts:
            if not receipt.usable or (key := (source.source_id, receipt.piece)) in whole:
                continue
            if key not in lacking or work.catalogue.unchanged_file(source, work.settings.source):
                by_serial[receipt.serial].append((source, receipt))
    queue, frames = deque[_Task](), sum(receipt.frames for due in by_serial.values() for _, receipt in due)
    for shard in work.catalogue.shards_at(by_serial):
        due = [each for serial in range(*shard.span) for each in by_serial.get(serial, ())]
        for run in runs_of(due, lambda each: each[1].frames + _TRIES, _FRAMES_A_TASK):
            queue.append(_Task(work.outbox, work.settings, shard, [(source, receipt.piece) for source, receipt in run]))
    if queue:
        work.pool.expect(frames * _SECONDS_A_FRAME)
        with work.progress.task("duplicates", frames, "frames") as advance:
            for wave in work.pool.waves(_compare, queue):
                work.commit([file for file, _ in wave])
                advance(sum(count for _, count in wave))
        merge_results(work, "links")
        _, lacking = _compared(work.catalogue)
    if count := len({source_id for source_id, _ in lacking}):
        work.progress.note(
            f"sources that could not be read: {count:,}; some of their copies are found only when they can"
        )
    update_pairs(work)


def _compared(catalogue: Catalogue) -> tuple[set[tuple[str, int]], set[tuple[str, int]]]:
    """Return the pieces that have been compared in full, and those that lacked their video."""
    pieces = defaultdict[bool, set[tuple[str, int]]](set)
    for table in links_in(catalogue, ["a_id", "piece", "lacked_video"]):
        for source_id, piece, has_lacked in zip(*table.drop_null().to_pydict().values(), strict=True):
            pieces[has_lacked].add((source_id, piece))
    return pieces[False], pieces[True] - pieces[False]


def _compare(task: _Task) -> tuple[File, int]:
    """Return the file of some pieces' links, and how many frames they have."""
    folder, wanted = task.outbox.folder, {(source.source_id, piece): source for source, piece in task.pieces}
    searcher = searcher_for_tasks(folder, task.outbox.claim, task.settings)
    encoder, _ = searcher.opened(searcher.default_by)
    sources = {source.source_id: source for source, _ in task.pieces}

    def piece_of(row: Row) -> tuple[str, int]:
        source = sources.get(key := source_id_of(row["frame_id"]))
        return key, source.piece_at(row["time"]) if source else -1

    places = tables.read_columns(folder, task.shard.file, ["frame_id", "time"]).to_pylist()
    numbers = np.array([number for number, row in enumerate(places) if piece_of(row) in wanted])
    groups = zip(
        tables.read_rows(folder, task.shard.file, ["frame_id", "blank", *COLUMNS], numbers),
        stored_arrays(folder, task.shard, encoder, numbers),
        strict=True,
    )
    rows = (
        row | {"vector": vector}
        for table, arrays in groups
        for row, vector in zip(table.to_pylist(), encoder.vectors(arrays), strict=True)
    )
    links, unseen = list[Row](), set(wanted)
    for (key, piece), own in groupby(rows, piece_of):
        links += (link | {"a_id": key, "piece": piece} for link in _Piece(searcher, sources[key], list(own)).links())
        unseen.discard((key, piece))
    links += ({"a_id": key, "piece": piece, "lacked_video": False} for key, piece in sorted(unseen))
    data = tables.encoded(pa.Table.from_pylist(links, LINKS), row_group=None)
    return task.outbox.put("links", "parquet", data, counts={"rows": len(links)}), len(numbers)


class _Piece:
    def __init__(self, searcher: Searcher, source: Source, rows: list[Row]) -> None:
        self._searcher, self._catalogue, self._source, self._rows = searcher, searcher.catalogue, source, rows
        self._video = cache(partial(source_video, searcher.catalogue, source, searcher.settings))
        self._stored, self._decoded = cache(partial(Footage.of_rows, rows)), list[Footage]()
        self._filled, self._has_lacked_video = 1.0, False

    def links(self) -> Iterator[Row]:
        """Yield them, and then the row that says that the piece is done."""
        is_video, (_, index) = self._source.kind == "video", self._searcher.opened(self._searcher.default_by)
        ballot = Ballot(
            self._keys(), index, FrameFilter(without=[self._source.source_id], start=0 if is_video else None)
        )
        crowd = next(iter(ballot.supports()[_CROWD:]), 0)
        tries, found = _TRIES + _TRIES_A_FRAME * len(self._rows), defaultdict[str, list[Placement]](list)
        for number, candidate in enumerate(ballot.candidates()):
            other, places = self._catalogue.sources.get(candidate.source_id), []
            anchors = ballot.anchors(self._catalogue, candidate, 1 if number else 3)
            if other and other.kind == self._source.kind and (anchor := next(anchors, None)):
                moments = [ballot.keys[vote.key].time for vote in candidate.votes]
                if is_video:
                    places = self._placed(other, anchor, moments, candidate.support > _STANDS_OUT * crowd)
                elif anchor.registration.agreement >= _SAME_STILL:
                    places = [Placement(0, 1, 0, anchor.registration.agreement, False, 1)]
            found[candidate.source_id] += places
            for each in places:
                ballot.explain(candidate.source_id, each.query_start, each.query_end)
            if (tries := tries - (_COST_OF_SUCCESS if places else 1)) <= 0:
                break
        for key, places in found.items():
            for start, end, offset, score, *_ in joined(places):
                if end - start >= min(_LEAST_SECONDS, 0.9 * (self._source.duration or 1)):
                    yield {"b_id": key, "a_start": start, "a_end": end, "offset": offset, "score": score}
        yield {"filled": self._filled, "lacked_video": self._has_lacked_video}

    def _keys(self) -> list[Key]:
        encoder, _ = self._searcher.opened(self._searcher.default_by)
        rows = [row for row in self._rows if not row["blank"]]
        keys = [Key(row["time"] or 0, row["vector"], cache(partial(_plate, row))) for row in rows]
        review = partial(keys_of, encoder, self._searcher.settings, are_stored=True)
        some = rows[min(1, len(rows) - 1) :: _REVIEWED]
        more = review(_pictures(some))
        boxes = {row["time"] or 0: Box(*row["crop"]) for row in some}
        boxes |= {key.time: key.plate().box for key in more if key.is_inset}
        self._filled = float(np.median([box.area for box in boxes.values()] or [1]))
        if any(key.is_inset for key in more):  # or the frames around the picture would outvote it
            more += review(_pictures([row for row in rows if not any(row is each for each in some)]))
        return keys + more

    def _placed(self, other: Source, anchor: Anchor, moments: Sequence[float], may_decode: bool) -> list[Placement]:
        def sure(query: Footage | None, is_wide: bool = False) -> list[Placement]:
            found = placed(self._catalogue, other, query, anchor, is_wide) if query and len(query.times) else []
            return [each for each in found if not each.is_ambiguous]

        part = self._stored().between(min(moments) - _BEYOND_VOTES, max(moments) + _BEYOND_VOTES)
        places = sure(part)
        if not (places or may_decode) or (places and not self._may_go_on(other, places, moments)):
            return places
        if not places:
            probe = self._dense(
                max(anchor.query_time - _PROBE_SECONDS, part.times[0]),
                min(anchor.query_time + _PROBE_SECONDS, part.end),
            )
            if not (places := sure(probe, is_wide=True)):
                return []
        best = max(places, key=lambda each: each.evidence)
        anchor = (
            anchor._replace(query_time=anchor.time - best.offset)
            if abs(anchor.time - anchor.query_time - best.offset) < 1.2
            else anchor
        )
        span = max(part.times[0], -best.offset - 1), min(part.end, (other.duration or np.inf) - best.offset + 1)
        return sure(self._dense(*span), is_wide=True) or places

    def _may_go_on(self, other: Source, places: list[Placement], moments: Sequence[float]) -> bool:
        """Whether a frame just outside a span looks like the other source, and has no frame of its moment there."""
        times = self._stored().times
        for start, end, offset, *_ in places:
            beside = [*times[times < start - 0.01][-1:], *times[times >= end - 0.01][:1]]
            for time in (each for each in beside if each in moments and -1 < each + offset < (other.duration or 0)):
                if not self._catalogue.frames_between(other, time + offset - 0.05, time + offset + 0.05, ("time",)):
                    return True
        return False

    def _dense(self, start: float, end: float) -> Footage | None:
        """Return all frames of a span, if the source is at hand. Copies of one stretch share its decoding."""
        for each in self._decoded:
            if each.times[0] <= start + 0.05 and end <= each.end + 0.05:
                return each.between(start, end)
        try:
            proxy = video.proxy(start, end) if (video := self._video()) else None
        except BadInputError:
            return None
        except UnavailableError:
            proxy = None
        self._has_lacked_video |= proxy is None
        self._decoded = [Footage.of_proxy(proxy), *self._decoded[:1]] if proxy and proxy.lumas else []
        return next(iter(self._decoded), None)


def _plate(row: Row) -> Plate:
    return Plate(jpeg.decode(row["image"]), Box(*row["crop"]))


def _pictures(rows: list[Row]) -> dict[float, tuple[np.ndarray, Box]]:
    return {row["time"] or 0: (jpeg.decode(row["image"]), Box(*row["crop"])) for row in rows}
