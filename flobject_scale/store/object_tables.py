"""What `discover` found in the corpus, and the groups that it falls into."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import File, Folder

PLACE = ("frame_id", "source", "time", "shot_start", "shot_end", "width", "height")  # repeated from the frames table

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
    file = catalogue.state.newest("groups")
    return _groups(catalogue.folder, file) if file else GROUPS.empty_table()


def group_names(catalogue: Catalogue) -> dict[int, str]:
    """Return the names of the groups that have one, and are not hidden."""
    rows = stored_groups(catalogue).select(["group", "name", "hidden"]).to_pylist()
    return {row["group"]: row["name"] for row in rows if row["name"] and not row["hidden"]}


def objects_in(
    catalogue: Catalogue, columns: Sequence[str], least_score: float = 0, files: Sequence[File] | None = None
) -> Iterator[pa.Table]:
    """Yield the objects of each file, or of some, with `score` and `group` beside the columns."""
    for file in catalogue.state.of_kind("objects") if files is None else files:
        table = tables.read_columns(catalogue.folder, file, [*columns, "score", "group"])
        yield table.filter(pc.field("score") >= least_score)


def object_ids(objects: pa.Table) -> pa.Array:
    """Return each row's frame id with its number there, from 1. A frame's rows are together, and best first."""
    frames = objects["frame_id"].combine_chunks()
    codes = frames.dictionary_encode().indices.to_numpy()
    numbers = np.arange(len(codes)) - np.searchsorted(codes, codes) + 1
    return pc.binary_join_element_wise(frames, pa.array(numbers).cast(pa.string()), "-")


@lru_cache(maxsize=2)
def _groups(folder: Folder, file: File) -> pa.Table:
    return pa.concat_tables([GROUPS.empty_table(), tables.read(folder, file)], promote_options="permissive")
