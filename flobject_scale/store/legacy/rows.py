"""Tables that earlier releases wrote, converted to today's columns as they are read."""

import pyarrow as pa

from flobject_scale.store.legacy import format1

_ADDED_TO_FRAMES = ("camera_path", "movements", "object_speed", "shot")  # the latest first


def with_all_columns(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the table in today's schema, with nulls in the columns that were added after it was written."""
    return pa.concat_tables([schema.empty_table(), table], promote_options="default")


def with_source_ids(labels: pa.Table) -> pa.Table:
    """Add `source_id` to labels of format 1, which identified an image by its name and version."""
    if "source_id" in labels.column_names:
        return labels
    ids = map(format1.source_id, labels["source"].to_pylist(), labels["version"].to_pylist())
    return labels.append_column("source_id", [list(ids)])


def converted_pairs(pairs: pa.Table) -> pa.Table:
    """Convert duplicate pairs from before whole files were compared.

    Their `keep` rests on no comparison, so it is dropped. In each of them, side `b` counted as the repeat.
    """
    return pairs.drop_columns(["keep", "keep_id"]).append_column("is_repeat", pa.repeat(True, len(pairs)))


def never_written(stored: pa.Schema, frames: pa.Schema) -> set[str]:
    """Return the columns of today's frames table that a file lacks because an older extractor wrote it."""
    # A damaged footer may misspell a name, so only the number of columns is trusted.
    return set(_ADDED_TO_FRAMES[: max(len(frames) - len(stored), 0)])


def with_frame_ids(hashes: list[int], frame_ids: list[str] | None) -> list[tuple[int, str]]:
    """Pair a file of tokens' content hashes with their frame ids. Format 1 stored no ids, so those are empty."""
    return list(zip(hashes, frame_ids or [""] * len(hashes), strict=True))
