"""What `discover` found in the corpus, and the groups that those objects and the tracks fall into."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.legacy.rows import with_all_columns
from flobject_scale.store.log import State

PLACE = ("frame_id", "source", "time", "shot_start", "shot_end", "width", "height")  # repeated from the frames table

# The tables of the groups' members. Each has `frame_id`, `score`, `group` and `embedding`.
MEMBER_TABLES = ("objects", "tracks")
SPACE = "space"  # a note that their files get once they are grouped, which names the embeddings' features

# A frame without objects has one row, which is null from `box` on, so that it is known to be done.
OBJECTS = pa.schema(
    [
        *map(tables.FRAMES.field, PLACE),
        ("box", pa.list_(pa.int32())),
        ("score", pa.float32()),
        ("moved", pa.bool_()),
        ("topic", pa.int32()),
        ("group", pa.int32()),
        ("mask", pa.string()),
        ("embedding", pa.list_(pa.float32())),
    ]
)

# Groups are only ever added, so that an id and its name last. `space` names the features that `centre` is in.
GROUPS = pa.schema(
    [
        ("group", pa.int32()),
        ("name", pa.string()),
        ("hidden", pa.bool_()),
        ("space", pa.string()),
        ("centre", pa.list_(pa.float32())),
        ("guess", pa.string()),  # a model's name for it: null until it has looked, and empty if none fits
        ("founders", pa.list_(pa.string())),  # the sources that the centre came from, by `digests.head_of` their keys
    ]
)


def stored_groups(catalogue: Catalogue) -> pa.Table:
    """Return the table of groups, which is empty until `discover` or `track` has made some."""
    file = catalogue.state.newest("groups")
    return _read_groups(catalogue.folder, file) if file else GROUPS.empty_table()


def group_names(catalogue: Catalogue) -> dict[int, str]:
    """Return the names of the groups that have one, and are not hidden."""
    rows = stored_groups(catalogue).select(["group", "name", "hidden"]).to_pylist()
    return {row["group"]: row["name"] for row in rows if row["name"] and not row["hidden"]}


def hidden_groups(catalogue: Catalogue) -> set[int]:
    """Return the ids of the groups that the user has hidden."""
    return set(stored_groups(catalogue).filter(pc.field("hidden"))["group"].to_pylist())


def label_of(group: Mapping[str, Any]) -> str:
    """Return what a row of the groups table is called: its name or, without one, "group" and its id."""
    return group["name"] or f"group {group['group']}"


def member_files(state: State) -> list[File]:
    """Return the files of objects, and then those of tracks."""
    return [file for place in MEMBER_TABLES for file in state.of_kind(place)]


def has_tracks(file: File) -> bool:
    """Tell a file of tracks from one of objects."""
    return file.path.startswith("tracks/")


def objects_in(
    catalogue: Catalogue, columns: Sequence[str], least_score: float = 0, files: Sequence[File] | None = None
) -> Iterator[pa.Table]:
    """Yield a table for each file of objects, with the rows that score `least_score` or more.

    Each table has `columns`, `score` and `group`. `files` defaults to all of the store's objects, and may be of tracks.
    """
    for file in catalogue.state.of_kind("objects") if files is None else files:
        table = tables.read_columns(catalogue.folder, file, [*columns, "score", "group"])
        yield table.filter(pc.field("score") >= least_score)


def object_ids(objects: pa.Table) -> pa.Array:
    """Return each row's object id, FRAME_ID-N, where N counts a frame's objects from 1.

    A frame's rows must be consecutive and best first, as they are stored.
    """
    frame_ids = objects["frame_id"].combine_chunks()
    frame_numbers = frame_ids.dictionary_encode().indices.to_numpy()  # ascending
    first_row_of_frame = np.searchsorted(frame_numbers, frame_numbers)
    numbers = np.arange(len(frame_numbers)) - first_row_of_frame + 1
    return pc.binary_join_element_wise(frame_ids, pa.array(numbers).cast(pa.string()), "-")


@lru_cache(maxsize=2)
def _read_groups(folder: Folder, file: File) -> pa.Table:
    return with_all_columns(tables.read(folder, file), GROUPS)
