"""Reading users' columns. Each function has a folder, whose files have `frame_id` and the values that it gave."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.errors import UsageError
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import File, Folder, Notes
from flobject_scale.store.log import State

PLACE = "columns"
ORIGIN_NOTE = "function"  # such as "colours.py:greenness". It is for people to read, and is never loaded
CODE_NOTE = "code "  # and then a digest of the function's text. It is in the key, so that merged files keep them all

# By column: "number", "flag", "text" or "vector of 512". It is None while the function has given only None.
ValueTypes = dict[str, str | None]

_ARROW_TYPES = {"number": pa.float64(), "flag": pa.bool_(), "text": pa.string(), "vector": pa.list_(pa.float32())}
_NAMES_NOTE = "columns"
_TYPE_NOTE = "type of "


@dataclass(frozen=True)
class StoredFunction:
    """What the log says of the values of one user's function."""

    name: str
    version: str
    files: list[File]

    @property
    def frames(self) -> int:
        """How many frames are done, even if their value is None."""
        return sum(file.counts["rows"] for file in self.files)

    @property
    def notes(self) -> Notes:
        """The notes of all its files together. A later file's win."""
        return {key: value for file in self.files for key, value in file.notes.items()}

    @property
    def types(self) -> ValueTypes:
        return noted_types(self.notes)

    @property
    def origin(self) -> str:
        """Where the function was loaded from, such as "colours.py:greenness"."""
        return str(self.notes.get(ORIGIN_NOTE, ""))

    @property
    def code_digests(self) -> set[str]:
        """The digests of the function's text under which its files were made."""
        return {key.removeprefix(CODE_NOTE) for key in self.notes if key.startswith(CODE_NOTE)}

    def missing_frames(self, catalogue: Catalogue) -> int:
        """Return how many of the store's frames it has yet to see. Blank ones are never computed."""
        return max(catalogue.total("usable") - self.frames, 0)


def stored_functions(state: State) -> dict[str, StoredFunction]:
    """Return the functions that have files in the store, by name."""
    by_name = defaultdict[str, list[File]](list)
    for file in state.of_kind(PLACE):
        by_name[file.path.split("/")[1]].append(file)
    functions = {}
    for name, files in sorted(by_name.items()):
        # Only one version has rows. Another may have left empty files, if it failed before its first value.
        version = max(files, key=lambda file: file.counts["rows"]).recipe
        functions[name] = StoredFunction(name, version, [file for file in files if file.recipe == version])
    return functions


def stored_columns(catalogue: Catalogue) -> dict[str, pa.DataType]:
    """Return the type of each value column, by name. It reads no file."""
    functions = stored_functions(catalogue.state).values()
    return {name: arrow_type(value_type) for function in functions for name, value_type in function.types.items()}


def column_values(catalogue: Catalogue, names: Sequence[str], serials: Sequence[int] | None = None) -> pa.Table:
    """Return `frame_id` and some columns, from the files that cover any of the sorted serials, or from all.

    A frame that none of the columns has been computed for has no row. Any other lacking value is null.
    """
    names = list(dict.fromkeys(names))
    known = stored_columns(catalogue)
    for name in names:
        if name not in known:
            raise UsageError(f"this store has no column {name!r}; `flobject status` lists those that it has")

    parts = []
    for function in stored_functions(catalogue.state).values():
        types = {name: value_type for name, value_type in function.types.items() if name in names}
        if types:
            files = [file for file in function.files if serials is None or file.covers_any(serials)]
            parts.append(_read_values(catalogue.folder, files, types))
    return _outer_join(parts).select(["frame_id", *names])


def arrow_type(value_type: str | None) -> pa.DataType:
    """Return the Arrow type for a value type such as "number" or "vector of 512". None gives the null type."""
    return _ARROW_TYPES[value_type.partition(" ")[0]] if value_type else pa.null()


def schema_of(types: ValueTypes) -> pa.Schema:
    """Return the schema of a file with these value columns."""
    columns = [(name, arrow_type(value_type)) for name, value_type in types.items()]
    return pa.schema([("frame_id", pa.string()), *columns])


def type_notes(types: ValueTypes) -> Notes:
    """Return the notes, for the log, that record the names and types of a file's value columns.

    An unknown type gets no note, so that it cannot overwrite a known one when several files' notes are merged.
    """
    notes: Notes = {_TYPE_NOTE + name: value_type for name, value_type in types.items() if value_type}
    if types:
        notes[_NAMES_NOTE] = " ".join(types)
    return notes


def noted_types(notes: Mapping[str, object]) -> ValueTypes:
    """Return the columns that `type_notes` recorded."""
    names = str(notes.get(_NAMES_NOTE, "")).split()
    return {name: str(notes.get(_TYPE_NOTE + name, "")) or None for name in names}


def _read_values(folder: Folder, files: Sequence[File], types: ValueTypes) -> pa.Table:
    """Read `frame_id` and the columns in `types` from one function's files, into one table."""
    parts = [schema_of(types).empty_table()]
    for file in files:
        if file.counts["rows"]:
            # A file lacks the columns if the function gave only None until it was written.
            present = [name for name in noted_types(file.notes) if name in types]
            parts.append(tables.read(folder, file, ["frame_id", *present]))
    return pa.concat_tables(parts, promote_options="default")


def _outer_join(parts: Sequence[pa.Table]) -> pa.Table:
    """Join tables on `frame_id`. Arrow's own join refuses columns of lists."""
    if len(parts) == 1:
        return parts[0]
    chunks = [chunk for part in parts for chunk in part["frame_id"].chunks]
    frame_ids = pc.unique(pa.chunked_array(chunks, pa.string()))
    columns = {"frame_id": frame_ids}
    for part in parts:
        rows = pc.index_in(frame_ids, part["frame_id"].combine_chunks())
        columns |= {name: part[name].take(rows) for name in part.column_names[1:]}
    return pa.table(columns)
