"""manifest.parquet, which has a row for each clip: where it is from, what its file holds, and what it shows."""

import json
import posixpath
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.errors import MissingError, UsageError
from flobject_scale.export.folder import Row
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import Folder
from flobject_scale.store.parquet import ParquetReader

MANIFEST = "manifest.parquet"
SHARD = "shard"  # the last column of a manifest of shards
CLIP_ID = "clip id"  # the column by which descriptions are found. It is not written
SHOT_COLUMNS = ("begins", "motion", "camera_motion", "object_motion", "flags")
# The columns that a ledger's rows fill. The others come from `descriptions`.
COLUMNS = pa.schema(
    [
        *((name, pa.string()) for name in ("file", "source", "source_id")),
        *((name, pa.float64()) for name in ("start", "end")),
        *((name, pa.int32()) for name in ("frames", "width", "height")),
        ("has_sound", pa.bool_()),
        ("size", pa.int64()),
        ("begins", pa.string()),
        *((name, pa.float64()) for name in ("motion", "camera_motion", "object_motion")),
        ("flags", pa.list_(pa.string())),
        ("score", pa.float64()),
        ("split", pa.string()),
        ("fps", pa.float64()),
    ]
)
_EARLIER_NAMES = COLUMNS.names[: COLUMNS.names.index("split")]  # all that earlier releases wrote
_NAMES_NOTE = b"flobject columns"  # in the footer, so that a manifest to which a user has added columns is not ours
_NAME_BYTES = 80


def clip_name(source: str, source_id: str, start: float, end: float) -> str:
    """Return a clip's file name, STEM_ID_START-END.mp4, in milliseconds and safe for any shell or file system."""
    stem = re.sub(r"[\W_]+", "-", posixpath.splitext(posixpath.basename(source))[0])
    stem = stem.encode()[:_NAME_BYTES].decode(errors="ignore").strip("-") or "clip"
    return f"{stem}_{source_id[:10]}_{_milliseconds(start, end)}.mp4"


def name_of(row: Row) -> str:
    """Return the file name for the clip of a manifest's row, without a folder."""
    return clip_name(row["source"], row["source_id"], row["start"], row["end"])


def clip_id(row: Row) -> str:
    """Return what identifies a clip, whatever its source is called and whichever split it is in."""
    return f"{row['source_id']}_{_milliseconds(row['start'], row['end'])}"


def clip_ids(clips: pa.Table) -> pa.Array:
    """Return the `clip_id` of each row of a table."""
    return pa.array(map(clip_id, clips.select(["source_id", "start", "end"]).to_pylist()), pa.string())


def rows_for(catalogue: Catalogue, clips: pa.Table) -> dict[str, Row]:
    """Return what a ledger keeps of each of the chosen clips, by its id. `source` is the current name."""
    names = ["source", "source_id", "start", "end", "score", "crop", "split", *SHOT_COLUMNS]
    rows = clips.select([name for name in names if name in clips.column_names]).to_pylist()
    source_names = catalogue.current_names(row["source_id"] for row in rows)
    by_id: dict[str, Row] = {}
    for row in rows:
        row["source"] = source_names.get(row["source_id"], row["source"])
        by_id.setdefault(clip_id(row), row)
    return by_id


def manifest_of(rows: Sequence[Row], descriptions: pa.Table, earlier: pa.Table | None = None) -> pa.Table:
    """Return the manifest of some clips. One that `descriptions` lacks keeps what the `earlier` manifest said of it."""
    manifest = pa.Table.from_pylist(rows, COLUMNS)
    ids = pa.array(map(clip_id, rows), pa.string())
    if earlier is not None:
        descriptions = _with_earlier(descriptions, earlier.filter(pc.is_in(earlier[CLIP_ID], ids)))
    described = descriptions.take(pc.index_in(ids, descriptions[CLIP_ID])).drop_columns(CLIP_ID)
    return pa.table(manifest.columns + described.columns, manifest.column_names + described.column_names)


def undescribed(manifest: bytes | None, descriptions: pa.Table) -> pa.Table | None:
    """Return what a manifest says of the clips that `descriptions` lacks, in the form of those."""
    if manifest is None:
        return None
    table = ParquetReader.of(manifest).read().replace_schema_metadata()
    ids = clip_ids(table)
    table = table.select([name for name in table.column_names if name not in COLUMNS.names])
    table = pa.table([ids, *table.columns], [CLIP_ID, *table.column_names])
    return table.filter(pc.invert(pc.is_in(ids, descriptions[CLIP_ID])))


def encoded(manifest: pa.Table) -> bytes:
    """Return a manifest as the bytes of its file."""
    noted = manifest.replace_schema_metadata({_NAMES_NOTE: _note_of(manifest.column_names)})
    return tables.encoded(noted, row_group=None)


def read_manifest(data: bytes, *, of_shards: bool) -> dict[str, Row] | None:
    """Return a row for each file that a manifest lists, or None if no export wrote it. Raise for the other format."""
    with suppress(pa.ArrowException, OSError):
        reader = ParquetReader.of(data)
        names = reader.schema.names
        if names != _EARLIER_NAMES and (reader.schema.metadata or {}).get(_NAMES_NOTE) != _note_of(names):
            return None
        if (SHARD in names) != of_shards:
            held = "shards" if SHARD in names else "MP4 files"
            raise UsageError(f"--out holds {held}, and a folder has only one --format; choose another folder")
        rows = reader.read([name for name in (*COLUMNS.names, SHARD) if name in names]).to_pylist()
        return {row.pop(SHARD if of_shards else "file"): row for row in rows}
    return None


def has_clips(out: Folder) -> bool:
    """Tell whether a folder has a manifest that lists any clip."""
    with suppress(MissingError, pa.ArrowException, OSError):
        return bool(ParquetReader.of(out.read(MANIFEST)).metadata.num_rows)
    return False


def json_of(row: Row) -> bytes:
    """Return a manifest's row as a sample's JSON file."""
    return json.dumps(row, allow_nan=False).encode()


def without_nan(values: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    """Put null in place of NaN and infinity, which JSON cannot hold. Lists of numbers keep their lengths."""
    if pa.types.is_floating(values.type):
        return pc.if_else(pc.is_finite(values), values, None)
    if pa.types.is_list(values.type) and len(values):
        lists = values.combine_chunks()
        return pa.ListArray.from_arrays(lists.offsets, without_nan(lists.values), mask=lists.is_null())
    return values


def _with_earlier(descriptions: pa.Table, earlier: pa.Table) -> pa.Table:
    """Append earlier descriptions, less their empty columns and those that have another type by now."""
    types = {field.name: field.type for field in descriptions.schema if field.type != pa.null()}
    kept = [
        name
        for name, column in zip(earlier.column_names, earlier.columns, strict=True)
        if column.null_count < len(column) and types.get(name, column.type) == column.type
    ]
    return pa.concat_tables([descriptions, earlier.select(kept)], promote_options="default") if kept else descriptions


def _milliseconds(start: float, end: float) -> str:
    return f"{round(1000 * start):08d}-{round(1000 * end):08d}"


def _note_of(names: Iterable[str]) -> bytes:
    return " ".join(names).encode()
