"""Where a few sources' tracks go. A search looks its hits up here, and so reads only those sources' files."""

import re
import threading
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from cachetools import cached

from flobject_scale.errors import NotFoundError
from flobject_scale.store import tables
from flobject_scale.store.caching import file_cache
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import source_id_of
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.track_tables import files_about
from flobject_scale.vision.boxes import boxes_at

_CACHED_TRACKS = 50_000


class TrackPath(NamedTuple):
    """The columns of the tracks table that have these names. Boxes are x, y, width and height in the source."""

    track_id: str
    frame_id: str
    start: float
    end: float
    score: float
    group: int | None
    time: float
    box: list[float]
    times: np.ndarray  # (n,)
    boxes: np.ndarray  # (4n,)

    def is_on_screen(self, source_id: str, time: float | None) -> bool:
        return source_id == source_id_of(self.frame_id) and time is not None and self.start <= time < self.end

    def box_at(self, time: float) -> np.ndarray:
        """Return its (4,) box at a time, or at its nearest end if the time is outside its span."""
        return boxes_at(self.times, self.boxes.reshape(-1, 4), np.array([time]))[0]


def is_track_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{32}-t[0-9]+", text))


def track_by_id(catalogue: Catalogue, track_id: str) -> tuple[File, TrackPath]:
    """Return a track with the file that has it."""
    for file in _track_files(catalogue, [source_id_of(track_id)]):
        if track := _paths_in(catalogue.folder, file).get(track_id):
            return file, track
    raise NotFoundError("this store has no such track; `flobject track` may have replaced it")


def _track_files(catalogue: Catalogue, source_ids: Collection[str]) -> list[File]:
    """Return the files that may have tracks of some sources."""
    return files_about(catalogue, "tracks", catalogue.sources.get_many(source_ids).values())


def paths_near(catalogue: Catalogue, source_ids: Collection[str]) -> dict[str, TrackPath]:
    """Return the tracks of some sources by id, along with the others in their files."""
    paths: dict[str, TrackPath] = {}
    for file in _track_files(catalogue, source_ids):
        paths |= _paths_in(catalogue.folder, file)
    return paths


@cached(file_cache(_CACHED_TRACKS, lambda paths: len(paths) + 1), lock=threading.Lock())
def _paths_in(folder: Folder, file: File) -> dict[str, TrackPath]:
    """Return the tracks in a file, by id."""
    table = tables.read_columns(folder, file, TrackPath._fields)
    table = table.filter(table["track_id"].is_valid())
    rows = table.drop_columns(["times", "boxes"]).to_pylist()
    columns = zip(rows, tables.arrays_in(table["times"]), tables.arrays_in(table["boxes"]), strict=True)
    return {row["track_id"]: TrackPath(**row, times=times, boxes=boxes) for row, times, boxes in columns}
