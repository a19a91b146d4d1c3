"""Single discovered objects and tracks: by their ids, and the best of each group."""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import cached
from pycocotools import mask as rle

from flobject_scale.errors import NotFoundError
from flobject_scale.media import jpeg
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.search.track_paths import is_track_id, track_by_id
from flobject_scale.store import tables
from flobject_scale.store.caching import file_cache
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import source_id_of, time_of
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.object_tables import SPACE, has_tracks, member_files, object_ids, objects_in
from flobject_scale.vision.picture import scaled

_CACHED_BYTES = 2**27
_CUT_OUT_SHARE = 0.96  # of its square's side, that a cut-out fills


class StoredObject(NamedTuple):
    """A discovered object in its frame, or a track in its portrait."""

    frame_id: str
    picture: np.ndarray
    mask: np.ndarray  # (height, width) bool
    box: list[int]  # x, y, width and height, in that picture's pixels
    track_id: str | None = None
    embedding: np.ndarray | None = None  # a track's, over all of its views
    space: str = ""  # names the features that this is in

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
        return on_white_square(scaled(alone, _CUT_OUT_SHARE * side / max(alone.shape[:2])), side)


def on_white_square(picture: np.ndarray, side: int) -> np.ndarray:
    """Return an RGB picture in the middle of a white square of `side` pixels, in which it must fit."""
    down = side - picture.shape[0]
    across = side - picture.shape[1]
    padding = [(down // 2, down - down // 2), (across // 2, across - across // 2), (0, 0)]
    return np.pad(picture, padding, constant_values=255)


def object_by_id(catalogue: Catalogue, object_id: str) -> StoredObject:
    """Read a discovered object or a track. An object's id is its frame's, and then its number there from 1."""
    if is_track_id(object_id):
        return _in_portrait(catalogue, object_id)
    parts = re.fullmatch(r"([0-9a-f]{32}-[0-9]{13})-([1-9][0-9]{0,3})", object_id)
    if not parts:
        raise NotFoundError(
            "that is not an object's id, or a track's; `flobject groups` and `flobject tracks` give them"
        )
    frame_id = parts[1]
    number = int(parts[2])
    [frame] = catalogue.frames([frame_id], ["image"])
    source_id = source_id_of(frame_id)
    serial = catalogue.sources.get_many([source_id])[source_id].serial_at(time_of(frame_id))
    files = [file for file in catalogue.state.of_kind("objects") if file.covers_any([serial])]
    for table in objects_in(catalogue, ["frame_id", "box", "mask"], files=files):
        rows = table.filter(pc.field("frame_id") == frame_id).to_pylist()
        if number <= len(rows):
            row = rows[number - 1]
            picture = jpeg.decode(frame["image"])
            mask = rle.decode({"size": picture.shape[:2], "counts": row["mask"]}).view(bool)
            return StoredObject(frame_id, picture, mask, row["box"])
    raise NotFoundError("this store has no such object; `flobject discover` may have replaced it")


def _in_portrait(catalogue: Catalogue, track_id: str) -> StoredObject:
    """Read a track, with its portrait."""
    file, _ = track_by_id(catalogue, track_id)
    [row] = _portraits_in(catalogue.folder, file).filter(pc.field("track_id") == track_id).to_pylist()
    picture = jpeg.decode(row["portrait"])
    mask = rle.decode({"size": picture.shape[:2], "counts": row["portrait_mask"]}).view(bool)
    if not mask.any():  # a thin one can vanish as its portrait shrinks
        mask[:] = True
    box = rle.toBbox(rle.encode(mask)).astype(int).tolist()
    embedding = np.array(row["embedding"], np.float32)
    return StoredObject(row["frame_id"], picture, mask, box, track_id, embedding, str(file.notes.get(SPACE)))


@cached(file_cache(_CACHED_BYTES, lambda table: table.nbytes), lock=threading.Lock())
def _portraits_in(folder: Folder, file: File) -> pa.Table:
    """Read the portraits and embeddings in a file of tracks. A gallery asks for many, one by one."""
    return tables.read_columns(folder, file, ["frame_id", "track_id", "embedding", "portrait", "portrait_mask"])


def best_members(
    catalogue: Catalogue, count: int, groups: Collection[int] | None = None, files: Sequence[File] | None = None
) -> dict[int, list[str]]:
    """Return the ids of each group's `count` best members: each source's best, then its next best, and so on.

    `groups` and `files` limit it to some groups, and to some files of objects and tracks.
    """
    best = scored_members(catalogue, count, groups, member_files(catalogue.state) if files is None else files)
    return best_ids([best], count)


def best_ids(parts: Iterable[Mapping[int, list[tuple[float, str]]]], count: int) -> dict[int, list[str]]:
    """Return the ids of each group's best members, from the `scored_members` of separate files."""
    best = defaultdict[int, list[tuple[float, str]]](list)
    for part in parts:
        for group, members in part.items():
            best[group] = _spread_over_sources([*best[group], *members], count)
    return {group: [object_id for _, object_id in members] for group, members in best.items()}


def scored_members(
    catalogue: Catalogue, count: int, groups: Collection[int] | None, files: Sequence[File]
) -> dict[int, list[tuple[float, str]]]:
    """Return the score and id of each group's `count` best members in some files."""
    best = defaultdict[int, list[tuple[float, str]]](list)
    for file in files:
        [table] = objects_in(catalogue, ["track_id" if has_tracks(file) else "frame_id"], LIKELY_SCORE, [file])
        table = table.append_column("id", table["track_id"] if has_tracks(file) else [object_ids(table)])
        is_wanted = pc.field("group").is_valid() if groups is None else pc.field("group").isin(list(groups))
        ranked = table.filter(is_wanted).sort_by([("score", "descending"), ("id", "ascending")])
        lists = ranked.group_by("group", use_threads=False).aggregate([("score", "list"), ("id", "list")])
        for row in lists.to_pylist():
            candidates = [*best[row["group"]], *zip(row["score_list"], row["id_list"], strict=True)]
            best[row["group"]] = _spread_over_sources(candidates, count)
    return best


def _spread_over_sources(objects: list[tuple[float, str]], count: int) -> list[tuple[float, str]]:
    """Choose `count` pairs of score and id: each source's best, then each source's second best, and so on."""
    seen = Counter[str]()
    rank_in_source = {}
    best_first = sorted(objects, reverse=True)
    for _, object_id in best_first:
        rank_in_source[object_id] = seen[source_id_of(object_id)]
        seen[source_id_of(object_id)] += 1
    return sorted(best_first, key=lambda scored: rank_in_source[scored[1]])[:count]
