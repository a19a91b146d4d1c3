"""Stored frames and their flow at one size, for a training loop."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import cv2
import numpy as np

from flobject_scale.errors import UsageError
from flobject_scale.media import jpeg
from flobject_scale.search.frame_choice import FrameChoice
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Shard
from flobject_scale.vision import CELL
from flobject_scale.vision.flow import NOMINAL_GAP
from flobject_scale.vision.picture import resized, to_pixels

_SHUFFLE_BUFFER = 2048  # rows, or about 60 MB

Item = TypeVar("Item")


def stored_samples(
    catalogue: Catalogue, chosen: FrameChoice, size: tuple[int, int], seed: int | None, part: int, parts: int
) -> Iterator[dict[str, Any]]:
    """Return an iterator over one of `parts` disjoint shares of the chosen frames, shuffled if there is a seed.

    `size` is (height, width). The shares are made of whole row groups, so no two loaders read the same bytes.
    """
    if not 0 <= part < parts or min(size) < 1:
        raise UsageError(f"cannot give part {part} of {parts} at the size {size}; parts count from 0")
    shuffler = None if seed is None else random.Random(int(seed))  # all loaders must agree on this order
    row_groups = _row_groups(chosen, list(chosen.shards), shuffler)
    rows = _read_rows(catalogue, islice(row_groups, part, None, parts))
    if seed is not None:
        rows = _shuffled(rows, random.Random(int(seed) + part))
    return (_sample(row, *size) for row in rows)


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
        [table] = tables.read_rows(catalogue.folder, shard.file, ["frame_id", "gap", "flow", "image"], rows)
        for row, flow in zip(table.drop_columns("flow").to_pylist(), table["flow"], strict=True):
            yield row | {"flow": flow.values.to_numpy().copy() if flow.is_valid else None}


def _shuffled(items: Iterable[Item], shuffler: random.Random) -> Iterator[Item]:
    """Shuffle a stream through a buffer of bounded size."""
    buffer: list[Item] = []
    for item in items:
        buffer.append(item)
        if len(buffer) > _SHUFFLE_BUFFER:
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
        grid = row["flow"].reshape(stored_height // CELL, -1, 2) * np.float32(scale)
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


def _centred_slice(side: int, length: float) -> slice:
    """Return the middle `length` pixels of a side, rounded to at least one."""
    pixels = max(round(length), 1)
    return slice((side - pixels) // 2, (side + pixels) // 2)
