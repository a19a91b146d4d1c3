"""The folders of a store. Anything else in it is somebody's: a backup, say."""

from typing import NamedTuple


class TableFolder(NamedTuple):
    """Where one kind of derived table lies. `status`, `remove`, `compact` and `verify` go by these."""

    place: str
    command: str  # the one that brings it up to date
    is_by_frame: bool = False  # whether its rows have a `frame_id`, and hold for any extraction with that frame
    needs_same_pixels: bool = False  # whether they hold only if that frame's picture is also exactly the same
    has_subfolders: bool = False  # whether it has a table in each of them


DERIVED_TABLES = (
    TableFolder("shots", "run"),
    TableFolder("links", "duplicates"),
    TableFolder("objects", "discover", is_by_frame=True),
    TableFolder("tracklets", "track"),
    TableFolder("tracks", "track"),
    TableFolder("annotations", "annotate", is_by_frame=True, has_subfolders=True),
    TableFolder("columns", "compute", is_by_frame=True, needs_same_pixels=True, has_subfolders=True),
)
TRACK_TABLES = ("tracklets", "tracks")  # their rows are about spans of a video, and follow from all of its frames

# The tables whose small files are merged. Comparisons are of pairs of files, and so are not derived by shard.
MERGED_TABLES = (*(table.place for table in DERIVED_TABLES), "comparisons")

# How many more folders lie between each top folder and its files.
FOLDER_DEPTHS = {
    **dict.fromkeys(("frames", "sources", "ledger", "lease", "vocabulary", "labels", "detector", "groups"), 0),
    **dict.fromkeys(("comparisons", "duplicates", "weights"), 0),
    **dict.fromkeys(("catalogue", "features", "tokens", "index", "models"), 1),
    "checkpoints": 2,
    **{table.place: 1 if table.has_subfolders else 0 for table in DERIVED_TABLES},
}
