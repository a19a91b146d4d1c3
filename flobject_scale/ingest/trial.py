"""A timed extraction of a sample of a run's inputs, scaled up to all of them. Nothing is written."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.errors import BadInputError, FlobjectError, UnavailableError
from flobject_scale.files.storage import Blocks
from flobject_scale.ingest.extract_task import readable
from flobject_scale.ingest.listing.inputs import Input, kind_by_content, list_inputs
from flobject_scale.media import jpeg
from flobject_scale.media.pieces import PIECE_SECONDS
from flobject_scale.media.sandbox.decoder import Readable, shared_decoder
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.store import tables

Row = dict[str, Any]

_ROWS_AN_INPUT = 16  # that are kept for timing the later stages
_KEPT_ROWS = 8  # of all inputs together


class Totals(NamedTuple):
    """What extraction takes and gives, for one input or for all."""

    core_seconds: float
    video_seconds: float
    frames: float
    moving_pairs: float
    bytes: float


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
    key_frames_only = settings.extract.frames == "key" and source.kind == "video"
    files = [readable(Blocks(file, settings.source), key_frames_only) for file in source.files]

    started = time.perf_counter()
    if kind_by_content(source, Blocks(source.file, settings.source).open()) == "image":
        rows = decoder.still(files, settings.extract).rows
        video_seconds = 0.0
        scale = 1.0
    else:
        pieces = decoder.survey(files[0])
        middle = pieces[(len(pieces) - 1) // 2]
        rows = decoder.piece(files[0], middle, settings.extract).rows
        video_seconds = max((row["shot_end"] for row in rows), default=0) - middle.span[0]
        scale = max(middle.last_time / PIECE_SECONDS, 1)  # `last_time` is the whole video's, and not the piece's
    seconds = time.perf_counter() - started

    return rows, Totals(
        core_seconds=scale * seconds,
        video_seconds=scale * max(video_seconds, 0),
        frames=scale * len(rows),
        moving_pairs=scale * sum(row["moving"] for row in rows),
        bytes=scale * stored_bytes(tables.table_of(rows, tables.FRAMES)),
    )
