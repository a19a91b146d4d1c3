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

_SHUFFLED_ROWS = 2048  # that are held, about 60 MB

Item = TypeVar("Item")


def stored_samples(
    catalogue: Catalogue, chosen: FrameChoice, size: tuple[int, int], seed: int | None, part: int, parts: int
) -> Iterator[dict[str, Any]]:
    """Return an iterator over one part of the frames that pass. Parts are made of row groups, and so read apart."""
    if not 0 <= part < parts or min(size) < 1:
        raise UsageError(f"cannot give part {part} of {parts} at the size {size}; parts count from 0")
    shards = list(chosen.shards)
    seed = None if seed is None else int(seed)
    order = random.Random(seed)
    if seed is not None:
        order.shuffle(shards)

    def groups() -> Iterator[tuple[Shard, np.ndarray]]:
        for shard in shards:
            own = _by_row_group(chosen.rows_in(shard))
            yield from ((shard, rows) for rows in (own if seed is None else order.sample(own, len(own))))

    def rows() -> Iterator[dict[str, Any]]:
        for shard, wanted in islice(groups(), part, None, parts):
            [table] = tables.read_rows(catalogue.folder, shard.file, ["frame_id", "gap", "flow", "image"], wanted)
            for row, flow in zip(table.drop_columns("flow").to_pylist(), table["flow"], strict=True):
                yield row | {"flow": flow.values.to_numpy().copy() if flow.is_valid else None}

    return (_sample(row, *size) for row in (rows() if seed is None else _mixed(rows(), random.Random(seed + part))))


def _by_row_group(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, np.flatnonzero(np.diff(rows // tables.ROW_GROUP)) + 1) if len(rows) else []


def _mixed(items: Iterable[Item], order: random.Random) -> Iterator[Item]:
    held: list[Item] = []
    for item in items:
        held.append(item)
        if len(held) > _SHUFFLED_ROWS:
            yield held.pop(order.randrange(len(held)))
    yield from order.sample(held, len(held))


def _sample(row: dict[str, Any], height: int, width: int) -> dict[str, Any]:
    """Scale a picture to cover the size, and crop its middle. The flow is scaled with it."""
    picture = jpeg.decode(row["image"])
    scale = max(height / picture.shape[0], width / picture.shape[1])
    extents = (max(round(side / scale), 1) for side in (height, width))
    middle = tuple(
        slice((side - own) // 2, (side + own) // 2) for side, own in zip(picture.shape, extents, strict=False)
    )
    flow, has_flow = np.zeros((height, width, 2), np.float32), row["flow"] is not None
    if has_flow:
        grid = row["flow"].reshape(len(picture) // CELL, -1, 2) * np.float32(scale)
        flow = resized(to_pixels(grid, picture.shape, cv2.INTER_LINEAR)[middle], width, height, cv2.INTER_LINEAR)
    return {
        "frame_id": row["frame_id"],
        "image": np.ascontiguousarray(resized(picture[middle], width, height).transpose(2, 0, 1)),
        "flow": np.ascontiguousarray(flow.transpose(2, 0, 1)),
        "has_flow": has_flow,
        "gap": (row["gap"] or NOMINAL_GAP) * has_flow,
    }
