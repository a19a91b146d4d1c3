"""Single discovered objects: by their ids, and the best of each group."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from pycocotools import mask as rle

from flobject_scale.errors import NotFoundError
from flobject_scale.media import jpeg
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import source_id_of, time_of
from flobject_scale.store.folder import File
from flobject_scale.store.object_tables import object_ids, objects_in
from flobject_scale.vision.picture import scaled

_CUT_OUT_SHARE = 0.96  # of its square's side, that a cut-out fills


class StoredObject(NamedTuple):
    shot: tuple[str, float | None]  # its source's id, and its start
    picture: np.ndarray
    mask: np.ndarray  # (height, width) bool
    box: list[int]  # x, y, width and height, in the stored picture's pixels

    def crop(self, margin: float) -> np.ndarray:
        """Return the part of the picture in the object's box, with a margin of that share of its size on each side."""
        x, y, width, height = self.box
        across = round(margin * width)
        down = round(margin * height)
        return self.picture[max(y - down, 0) : y + height + down, max(x - across, 0) : x + width + across]

    def cut_out(self, side: int) -> np.ndarray:
        """Return the object alone, scaled to fit in the middle of a white square of `side` pixels."""
        on_white = np.where(self.mask[..., None], self.picture, np.uint8(255))
        alone = self._replace(picture=on_white).crop(0)
        fitted = scaled(alone, _CUT_OUT_SHARE * side / max(alone.shape[:2]))
        down = side - fitted.shape[0]
        across = side - fitted.shape[1]
        padding = [(down // 2, down - down // 2), (across // 2, across - across // 2), (0, 0)]
        return np.pad(fitted, padding, constant_values=255)


def object_by_id(catalogue: Catalogue, object_id: str) -> StoredObject:
    """Read an object, with its frame's picture. Its id is the frame's, and then its number there from 1."""
    parts = re.fullmatch(r"([0-9a-f]{32}-[0-9]{13})-([1-9][0-9]{0,3})", object_id)
    if not parts:
        raise NotFoundError("that is not an object's id; `flobject groups` and `export objects` give them")
    frame_id = parts[1]
    number = int(parts[2])
    [frame] = catalogue.frames([frame_id], ["image"])
    source_id = source_id_of(frame_id)
    serial = catalogue.sources.get_many([source_id])[source_id].serial_at(time_of(frame_id))
    files = [file for file in catalogue.state.of_kind("objects") if file.covers_any([serial])]
    for table in objects_in(catalogue, ["frame_id", "shot_start", "box", "mask"], files=files):
        rows = table.filter(pc.field("frame_id") == frame_id).to_pylist()
        if number <= len(rows):
            row = rows[number - 1]
            picture = jpeg.decode(frame["image"])
            mask = rle.decode({"size": picture.shape[:2], "counts": row["mask"]}).view(bool)
            return StoredObject((source_id, row["shot_start"]), picture, mask, row["box"])
    raise NotFoundError("this store has no such object; `flobject discover` may have replaced it")


def best_objects(
    catalogue: Catalogue, count: int, groups: Collection[int] | None = None, files: Sequence[File] | None = None
) -> dict[int, list[str]]:
    """Return the ids of each group's `count` best objects: each source's best, then its next best, and so on.

    `groups` and `files` limit it to some groups, and to some files of objects.
    """
    best = defaultdict[int, list[tuple[float, str]]](list)
    for table in objects_in(catalogue, ["frame_id"], LIKELY_SCORE, files):
        table = table.append_column("id", [object_ids(table)])
        is_wanted = pc.field("group").is_valid() if groups is None else pc.field("group").isin(list(groups))
        ranked = table.filter(is_wanted).sort_by([("score", "descending"), ("id", "ascending")])
        lists = ranked.group_by("group", use_threads=False).aggregate([("score", "list"), ("id", "list")])
        for row in lists.to_pylist():
            candidates = [*best[row["group"]], *zip(row["score_list"], row["id_list"], strict=True)]
            best[row["group"]] = _spread_over_sources(candidates, count)
    return {group: [object_id for _, object_id in objects] for group, objects in best.items()}


def _spread_over_sources(objects: list[tuple[float, str]], count: int) -> list[tuple[float, str]]:
    """Choose `count` pairs of score and id: each source's best, then each source's second best, and so on."""
    seen = Counter[str]()
    rank_in_source = {}
    best_first = sorted(objects, reverse=True)
    for _, object_id in best_first:
        rank_in_source[object_id] = seen[source_id_of(object_id)]
        seen[source_id_of(object_id)] += 1
    return sorted(best_first, key=lambda scored: rank_in_source[scored[1]])[:count]
