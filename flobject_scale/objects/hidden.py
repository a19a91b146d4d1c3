"""Keeping the objects of hidden groups out of a search. The index has them, as a group can be shown again."""

import threading
from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached
from pycocotools.mask import iou

from flobject_scale.objects.indexing import ROW_COLUMNS, index_rows
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.blocks import shot_keys
from flobject_scale.search.index.nearest import Found
from flobject_scale.search.searcher import Hit
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import frame_id
from flobject_scale.store.object_tables import hidden_groups, objects_in
from flobject_scale.vision.picture import Box

_SAME_OBJECT = 0.2  # the IoU from which a box is around a discovered object, or a part of it


class HiddenObjects:
    """The hidden objects, along with the others in their frames. A box is four corners, as fractions of a picture."""

    def __init__(self, frames: np.ndarray, boxes: np.ndarray, is_hidden: np.ndarray) -> None:
        self._frames = frames
        self._boxes = boxes
        self._is_hidden = is_hidden
        self._shots = shot_keys(frames["source_id"], frames["shot_start"])
        self._keys = set(_object_keys(frames[is_hidden], boxes[is_hidden]))

    def are_hidden(self, found: Found) -> np.ndarray:
        """Tell for each of some rows of the index of objects whether it is hidden."""
        assert found.arrays is not None
        return np.array([key in self._keys for key in _object_keys(found.frames, found.arrays)], bool)

    def at_discovered_frame(self, hit: Hit, allowed: FrameFilter) -> Hit:
        """If a hit's shot has hidden objects, move the hit to the nearest frame in which they were found.

        Only in such a frame can `is_in_box` tell whether the hit is one of them.
        """
        frames = self._frames[self._rows_of_shot(hit)]
        times = frames["time"][allowed.allows(frames)]
        if hit.time is None or not len(times):
            return hit
        time = float(times[np.abs(times - hit.time).argmin()])
        return replace(hit, frame_id=frame_id(hit.source_id, time), time=time)

    def is_in_box(self, hit: Hit, box: Box) -> bool:
        """Tell whether the object that a box in a hit's frame overlaps most is a hidden one."""
        rows = self._rows_of_shot(hit)
        if hit.time is not None:
            rows = rows[self._frames["time"][rows] == hit.time]
        if not len(rows):
            return False
        is_crowd = [False] * len(rows)  # which pycocotools asks for
        [overlaps] = iou(_as_xywh(np.array([box])), _as_xywh(self._boxes[rows]), is_crowd)
        return bool(overlaps.max() >= _SAME_OBJECT and self._is_hidden[rows[overlaps.argmax()]])

    def _rows_of_shot(self, hit: Hit) -> np.ndarray:
        """Return the indices of the objects in a hit's shot."""
        return np.flatnonzero(self._shots == shot_keys(np.array([hit.source_id]), np.array([hit.start], float)))


def _versions(catalogue: Catalogue) -> Hashable:
    """Return the cache's key, which changes with the store's objects or groups."""
    return tuple(file.sha256 for kind in ("objects", "groups") for file in catalogue.state.of_kind(kind))


@cached(LRUCache(1), _versions, threading.Lock())
def hidden_objects(catalogue: Catalogue) -> HiddenObjects | None:
    """Return a store's hidden objects, or None if it has none."""
    groups = pa.array(hidden_groups(catalogue), pa.int32())
    if not len(groups):
        return None
    parts = []  # all objects of the frames that have a hidden one
    for table in objects_in(catalogue, ROW_COLUMNS):
        frame_ids = table.filter(pc.field("group").isin(groups))["frame_id"]
        parts.append(table.filter(pc.field("frame_id").isin(frame_ids)))
    if not any(map(len, parts)):
        return None
    objects = pa.concat_tables(parts, promote_options="permissive")
    frames, boxes = index_rows(objects)
    return HiddenObjects(frames, boxes, pc.is_in(objects["group"], groups).to_numpy())


def _object_keys(frames: np.ndarray, boxes: np.ndarray) -> list[tuple]:
    """Return a key for each object, by which its row in the index and its row in the table are matched."""
    times = np.nan_to_num(frames["time"])  # a still's is NaN
    return list(zip(frames["source_id"].tolist(), times.tolist(), map(bytes, boxes), strict=True))


def _as_xywh(corners: np.ndarray) -> np.ndarray:
    """Convert (n, 4) corners to x, y, width and height."""
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).astype(float)
