"""Stored frames, or windows of them, with their flow at one size, for a training loop."""

import math
import random
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.arguments import Filters, ranges_in
from flobject_scale.errors import UsageError
from flobject_scale.media import jpeg
from flobject_scale.search.frame_choice import FrameChoice
from flobject_scale.settings import Access
from flobject_scale.shots.choosing import ShotChooser
from flobject_scale.shots.table import stored_shots
from flobject_scale.shots.windows import frame_windows_of
from flobject_scale.stages.work import runs_of
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Shard, Source
from flobject_scale.vision import CELL
from flobject_scale.vision.flow import NOMINAL_GAP
from flobject_scale.vision.picture import resized, to_pixels

_SHUFFLE_BUFFER = 2048  # rows, or about 60 MB
_RUN_FRAMES = 256  # of the windows that are read together
_COLUMNS = ("frame_id", "gap", "flow", "image")

Item = TypeVar("Item")


class _FrameSpan(NamedTuple):
    """The stored frames of a window, by the times of its first and last."""

    source: Source
    first: float
    last: float


def stored_samples(
    catalogue: Catalogue, chosen: FrameChoice, size: tuple[int, int], seed: int | None, part: int, parts: int
) -> Iterator[dict[str, Any]]:
    """Return an iterator over one of `parts` disjoint shares of the chosen frames, shuffled if there is a seed.

    `size` is (height, width). The shares are made of whole row groups, so no two loaders read the same bytes.
    """
    _check_share(size, part, parts)
    shuffler = None if seed is None else random.Random(int(seed))  # all loaders must agree on this order
    row_groups = _row_groups(chosen, list(chosen.shards), shuffler)
    rows = _read_rows(catalogue, islice(row_groups, part, None, parts))
    if seed is not None:
        rows = _shuffled(rows, random.Random(int(seed) + part), _SHUFFLE_BUFFER)
    return (_sample(row, *size) for row in rows)


def chosen_windows(catalogue: Catalogue, filters: Filters, access: Access, length: int, stride: int) -> pa.Table:
    """Return the windows of `length` stored frames that pass the filters, each within one shot."""
    for name, frames in {"window": length, "stride": stride}.items():
        if not isinstance(frames, Integral) or frames < 1:
            raise UsageError(f"{name} cannot be {frames!r}; give a number of stored frames, 1 or more")
    chooser = ShotChooser(catalogue, filters | {"start": None, "end": None}, access)
    shots = stored_shots(catalogue, source_ids=chooser.source_ids, with_looks=True)
    windows = frame_windows_of(shots, length, stride, ranges_in(filters).get("time", (-math.inf, math.inf)))
    for keep in chooser.steps().values():
        windows = keep(windows)
    return windows


def window_samples(
    catalogue: Catalogue, windows: pa.Table, length: int, size: tuple[int, int], seed: int | None, part: int, parts: int
) -> Iterator[dict[str, Any]]:
    """Return what `stored_samples` does, for windows of `length` frames. Their arrays gain a first axis."""
    _check_share(size, part, parts)
    sources = catalogue.sources.get_many(pc.unique(windows["source_id"]).to_pylist())
    spans = [
        _FrameSpan(sources[row["source_id"]], row["first_frame"], row["last_frame"])
        for row in windows.select(["source_id", "first_frame", "last_frame"]).to_pylist()
    ]
    spans.sort(key=lambda span: (span.source.serial_at(span.first), span.source.source_id, span.first))  # as stored
    if seed is not None:
        runs = list(runs_of(spans, lambda _: length, _RUN_FRAMES))
        random.Random(int(seed)).shuffle(runs)
        spans = list(chain.from_iterable(runs))
    share = spans[len(spans) * part // parts : len(spans) * (part + 1) // parts]
    rows: Iterator[list[dict[str, Any]]]
    rows = (catalogue.frames_between(*span, (*_COLUMNS, "time")) for span in share)
    if seed is not None:
        rows = _shuffled(rows, random.Random(int(seed) + part), _SHUFFLE_BUFFER // length)
    return (_stacked(window_rows, *size) for window_rows in rows)


def _check_share(size: tuple[int, int], part: int, parts: int) -> None:
    if np.shape(size) != (2,) or not all(isinstance(side, Integral) and side >= 1 for side in size):
        raise UsageError(f"size cannot be {size!r}; give a height and a width, as in (144, 256)")
    if not 0 <= part < parts:
        raise UsageError(f"cannot give part {part} of {parts}; parts count from 0")


def _row_groups(
    chosen: FrameChoice, shards: list[Shard], shuffler: random.Random | None
) -> Iterator[tuple[Shard, np.ndarray]]:
    """Yield the chosen row numbers of each row group with its shard. A shuffler orders the shards and their groups."""
    if shuffler:
        shuffler.shuffle(shards)
    for shard in shards:
        groups = _split_by_row_group(chosen.rows_in(shard))
        if shuffler:
            groups = shuffler.sample(groups, len(groups))
        for rows in groups:
            yield shard, rows


def _split_by_row_group(rows: np.ndarray) -> list[np.ndarray]:
    """Split sorted row numbers into one array for each Parquet row group."""
    if not len(rows):
        return []
    return np.split(rows, np.flatnonzero(np.diff(rows // tables.ROW_GROUP)) + 1)


def _read_rows(catalogue: Catalogue, row_groups: Iterable[tuple[Shard, np.ndarray]]) -> Iterator[dict[str, Any]]:
    """Read the frames' rows. Each one's `flow` is a flat array, or None if the frame is no pair."""
    for shard, rows in row_groups:
        [table] = tables.read_rows(catalogue.folder, shard.file, _COLUMNS, rows)
        for row, flow in zip(table.drop_columns("flow").to_pylist(), table["flow"], strict=True):
            yield row | {"flow": flow.values.to_numpy().copy() if flow.is_valid else None}


def _shuffled(items: Iterable[Item], shuffler: random.Random, buffer_size: int) -> Iterator[Item]:
    """Shuffle a stream through a buffer of bounded size."""
    buffer: list[Item] = []
    for item in items:
        buffer.append(item)
        if len(buffer) > buffer_size:
            yield buffer.pop(shuffler.randrange(len(buffer)))
    yield from shuffler.sample(buffer, len(buffer))


def _sample(row: dict[str, Any], height: int, width: int) -> dict[str, Any]:
    """Resize a frame to cover the size, and crop its centre.

    The image is (3, height, width). The flow is (2, height, width) in the new pixels, and zero if the frame has none.
    """
    picture = jpeg.decode(row["image"])
    stored_height, stored_width = picture.shape[:2]
    scale = max(height / stored_height, width / stored_width)
    centre = _centred_slice(stored_height, height / scale), _centred_slice(stored_width, width / scale)
    has_flow = row["flow"] is not None
    if has_flow:
        grid = np.asarray(row["flow"], np.float32).reshape(stored_height // CELL, -1, 2) * np.float32(scale)
        flow = resized(to_pixels(grid, picture.shape, cv2.INTER_LINEAR)[centre], width, height, cv2.INTER_LINEAR)
    else:
        flow = np.zeros((height, width, 2), np.float32)
    return {
        "frame_id": row["frame_id"],
        "image": np.ascontiguousarray(resized(picture[centre], width, height).transpose(2, 0, 1)),
        "flow": np.ascontiguousarray(flow.transpose(2, 0, 1)),
        "has_flow": has_flow,
        "gap": (row["gap"] or NOMINAL_GAP) if has_flow else 0.0,
    }


def _stacked(rows: list[dict[str, Any]], height: int, width: int) -> dict[str, Any]:
    """Return the samples of a window's frames as one, with their times and the first one's id."""
    samples = [_sample(row, height, width) | {"time": row["time"]} for row in rows]
    arrays = {key: np.stack([sample[key] for sample in samples]) for key in samples[0] if key != "frame_id"}
    return {"frame_id": samples[0]["frame_id"], **arrays}


def _centred_slice(side: int, length: float) -> slice:
    """Return the middle `length` pixels of a side, rounded to at least one."""
    pixels = max(round(length), 1)
    return slice((side - pixels) // 2, (side + pixels) // 2)
