"""A timed extraction of a sample of a run's inputs, scaled up to all of them. Nothing is written."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.errors import BadInputError, FlobjectError, UnavailableError
from flobject_scale.files.storage import BLOCK, Blocks
from flobject_scale.ingest.extract_task import readable
from flobject_scale.ingest.listing.inputs import Input, kind_by_content, list_inputs
from flobject_scale.media import jpeg
from flobject_scale.media.pieces import PIECE_SECONDS
from flobject_scale.media.sandbox.decoder import Readable, shared_decoder
from flobject_scale.planning.workload import Row, discovered_frames, text_frames, tracked_windows
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.tracks.tracklet_table import cost_of_a_second

_ROWS_AN_INPUT = 16  # that are kept for timing the later stages
_KEPT_ROWS = 8  # of all inputs together


class Totals(NamedTuple):
    """What extraction takes and gives, and what later stages would work on, for one input or for all."""

    core_seconds: float
    video_seconds: float
    frames: float
    moving_pairs: float
    bytes: float
    pieces: float
    source_reads: float
    discovered_frames: float
    text_frames: float
    windows: float = 0  # that `track` follows
    tracked_seconds: float = 0  # their length
    tracked_blocks: float = 0  # of the sources, that hold them
    tracking_core_seconds: float = 0


class _CountedBlocks(Blocks):
    """Counts its requests."""

    reads = 0

    def fetch(self, start: int, stop: int) -> bytes:
        self.reads += 1
        return super().fetch(start, stop)


@dataclass(frozen=True)
class Trial:
    settings: Settings
    inputs: list[Input]  # all of them
    sampled: int  # how many were extracted
    totals: Totals  # estimated for all inputs
    rows: list[Row]  # a few frames, with motion if there are such


def try_extraction(
    sources: Sequence[str], exclude: Sequence[str], settings: Settings, count: int, progress: Progress
) -> Trial:
    """Time the extraction of up to `count` videos and as many images, and scale the totals up to all inputs.

    Only a video's middle piece is decoded. A few frames are kept, with motion if possible, for timing later stages.
    """
    listed = list_inputs(sources, settings.source, exclude=exclude).inputs.values()
    inputs = [given for given in listed if given.file.size]
    sample = []
    for kind in ("video", "image"):
        sample += _weighted_sample([given for given in inputs if given.kind == kind], count)

    totals = np.zeros(len(Totals._fields))
    kept_rows: list[Row] = []
    with progress.task("plan", len(sample), "inputs") as advance:
        for given, weight in sample:
            try:
                rows, its_totals = _extract(given, settings, warm_up=not kept_rows)
            except (BadInputError, UnavailableError) as error:
                progress.note(f"{given.file.uri}: {error}")
            else:
                kept_rows += _moving_first(rows)[:_ROWS_AN_INPUT]
                totals += weight * np.array(its_totals)
            advance(1)
    if not kept_rows:
        raise FlobjectError("no input of the sample was usable; mend or --exclude them, or raise --sample")
    shuffled = [kept_rows[number] for number in np.random.default_rng(0).permutation(len(kept_rows))]
    return Trial(settings, inputs, len(sample), Totals(*totals.tolist()), _moving_first(shuffled)[:_KEPT_ROWS])


def stored_bytes(table: pa.Table) -> int:
    """Return what a table's rows take in a Parquet file, without the overhead of an empty one."""
    return len(tables.encoded(table)) - len(tables.encoded(table.schema.empty_table()))


def _moving_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: not row["moving"])


def _weighted_sample(inputs: list[Input], count: int) -> list[tuple[Input, float]]:
    """Draw a systematic sample that favours large files, and return each with the number of inputs it stands for."""
    if len(inputs) <= count:
        return [(source, 1.0) for source in inputs]
    inputs = sorted(inputs, key=lambda source: (source.file.size, source.file.uri))
    # A file's chance goes by the square root of its size: large files cost the most, but small ones must be drawn too.
    chances = np.sqrt([source.file.size for source in inputs])
    step = chances.sum() / count
    # Lay the chances end to end, and draw the file at the middle of each of `count` equal steps.
    drawn = Counter(np.searchsorted(np.cumsum(chances), (np.arange(count) + 0.5) * step).tolist())
    return [(inputs[number], times * step / chances[number]) for number, times in drawn.items()]


def _extract(source: Input, settings: Settings, *, warm_up: bool) -> tuple[list[Row], Totals]:
    """Extract an image or a video's middle piece. Return its rows, and the totals of the whole input."""
    decoder = shared_decoder(settings.faults.stall_seconds)
    if warm_up:  # so that loading the decoder's kernels is not timed
        blank = jpeg.encode(np.zeros((64, 64, 3), np.uint8), 90)
        decoder.still([Readable.of(blank)] * 2, settings.extract)
    started = time.perf_counter()
    blocks = [_CountedBlocks(file, settings.source) for file in source.files]
    if kind_by_content(source, blocks[0].open()) == "image":
        rows = decoder.still([readable(file) for file in blocks], settings.extract).rows
        totals = _totals_of(rows, time.perf_counter() - started, sum(file.reads for file in blocks))
        return rows, totals

    key_frames_only = settings.extract.frames == "key" and source.kind == "video"
    video = readable(blocks[0], key_frames_only)
    pieces = decoder.survey(video)
    survey_reads = 0
    if len(pieces) > 1:  # each piece then goes to a worker that has read nothing of the file
        survey_reads = blocks[0].reads
        blocks = [_CountedBlocks(source.file, settings.source)]
        video = readable(blocks[0], key_frames_only)
    middle = pieces[(len(pieces) - 1) // 2]
    rows = decoder.piece(video, middle, settings.extract).rows
    of_piece = _totals_of(rows, time.perf_counter() - started, blocks[0].reads)

    windows = list(tracked_windows(_as_stored(rows)))
    tracked_seconds = sum(end - start for start, end in windows)
    of_piece = of_piece._replace(
        video_seconds=max(max((row["shot_end"] for row in rows), default=0) - middle.span[0], 0),
        windows=len(windows),
        tracked_seconds=tracked_seconds,
        tracked_blocks=source.file.size / BLOCK * tracked_seconds / max(middle.last_time, 1),
        tracking_core_seconds=tracked_seconds * cost_of_a_second(*middle.shape, settings),
    )
    scale = max(middle.last_time / PIECE_SECONDS, 1)  # `last_time` is the whole video's, and not the piece's
    totals = Totals(*(scale * amount for amount in of_piece))
    return rows, totals._replace(pieces=len(pieces), source_reads=totals.source_reads + survey_reads)


def _totals_of(rows: list[Row], core_seconds: float, source_reads: int) -> Totals:
    """Return the totals of an image or of one piece, but for those that only a video has."""
    stored = _as_stored(rows)
    return Totals(
        core_seconds=core_seconds,
        video_seconds=0,
        frames=len(rows),
        moving_pairs=sum(row["moving"] for row in rows),
        bytes=stored_bytes(tables.table_of(rows, tables.FRAMES)),
        pieces=1,
        source_reads=source_reads,
        discovered_frames=discovered_frames(stored),
        text_frames=text_frames(stored),
    )


def _as_stored(rows: list[Row]) -> list[Row]:
    """Return the decoder's rows with all columns of the frames table. Those that a row lacks are None."""
    return [dict.fromkeys(tables.FRAMES.names) | row for row in rows]
