"""Single discovered objects: by their ids, and the best of each group."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from pycocotools import mask as rle

from flobject_scale.errors import NotFoundError
from flobject_scale.media import jpeg
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import source_id_of, time_of
from flobject_scale.store.object_tables import object_ids, objects_in
from flobject_scale.vision.picture import scaled


class StoredObject(NamedTuple):
    shot: tuple[str, float | None]  # its source's id, and its start
    picture: np.ndarray
    mask: np.ndarray
    box: list[int]

    def crop(self, margin: float) -> np.ndarray:
        """Return its box of the picture, with that share of its size around it."""
        x, y, width, height = self.box
        across, down = round(margin * width), round(margin * height)
        return self.picture[max(y - down, 0) : y + height + down, max(x - across, 0) : x + width + across]

    def cut_out(self, side: int) -> np.ndarray:
        """Return it alone, on a white square."""
        alone = self._replace(picture=np.where(self.mask[..., None], self.picture, np.uint8(255))).crop(0)
        fitted = scaled(alone, 0.96 * side / max(alone.shape[:2]))
        room = (side - each for each in fitted.shape[:2])
        return np.pad(fitted, [*((each // 2, each - each // 2) for each in room), (0, 0)], constant_values=255)


def object_by_id(catalogue: Catalogue, object_id: str) -> StoredObject:
    if not (parts := re.fullmatch(r"([0-9a-f]{32}-[0-9]{13})-([1-9][0-9]{0,3})", object_id)):
        raise NotFoundError("that is not an object's id; `flobject groups` and `export objects` give them")
    frame_id, number = parts[1], int(parts[2])
    [frame] = catalogue.frames([frame_id], ["image"])
    serial = catalogue.sources.get_many([source_id_of(frame_id)]).popitem()[1].serial_at(time_of(frame_id))
    files = [file for file in catalogue.state.of_kind("objects") if file.covers_any([serial])]
    for table in objects_in(catalogue, ["frame_id", "shot_start", "box", "mask"], files=files):
        for row in table.filter(pc.field("frame_id") == frame_id).to_pylist()[number - 1 : number]:
            picture = jpeg.decode(frame["image"])
            mask = rle.decode({"size": picture.shape[:2], "counts": row["mask"]}).view(bool)
            return StoredObject((source_id_of(frame_id), row["shot_start"]), picture, mask, row["box"])
    raise NotFoundError("this store has no such object; `flobject discover` may have replaced it")


def best_objects(catalogue: Catalogue, count: int, groups: Collection[int] | None = None) -> dict[int, list[str]]:
    """Return the ids of each group's best objects: each source's best, then its next best, and so on."""
    best = defaultdict[int, list[tuple[float, str]]](list)
    for table in objects_in(catalogue, ["frame_id"], LIKELY_SCORE):
        table = table.append_column("id", [object_ids(table)])
        is_wanted = pc.field("group").is_valid() if groups is None else pc.field("group").isin(list(groups))
        ranked = table.filter(is_wanted).sort_by([("score", "descending"), ("id", "ascending")])
        lists = ranked.group_by("group", use_threads=False).aggregate([("score", "list"), ("id", "list")])
        for row in lists.to_pylist():
            best[row["group"]] = _varied(
                [*best[row["group"]], *zip(row["score_list"], row["id_list"], strict=True)], count
            )
    return {group: [key for _, key in own] for group, own in best.items()}


def _varied(objects: list[tuple[float, str]], count: int) -> list[tuple[float, str]]:
    seen, ranked = Counter[str](), []
    for each in sorted(objects, reverse=True):
        ranked.append((seen[source_id_of(each[1])], each))
        seen[source_id_of(each[1])] += 1
    return [each for _, each in sorted(ranked, key=lambda pair: pair[0])[:count]]
