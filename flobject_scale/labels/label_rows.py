"""The labels table, and keeping it true to its images."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any

import pyarrow as pa

from flobject_scale.cluster.work import Work
from flobject_scale.store import tables
from flobject_scale.store.folder import File
from flobject_scale.store.label_tables import LABELS, labelled_images


def commit_labels(work: Work, rows: list[dict[str, Any]], **parts: Any) -> None:
    """The file's recipe covers what the labels say, and not the versions of their images' files."""
    table = pa.Table.from_pylist(sorted(rows, key=lambda row: row["source"]), LABELS)
    recipe = hashlib.sha256(tables.encoded(table.drop_columns("version"))).hexdigest()[:16]
    new = (
        [work.writer.outbox.put("labels", "parquet", tables.encoded(table), recipe=recipe, rows=len(rows))]
        if rows
        else []
    )
    work.commit(new, work.state.of_kind("labels"), **parts)


def labelled_pictures(work: Work, sources: Set[str]) -> dict[str, bytes]:
    """Return a digest of the stored picture of each source that is labelled. Unlike `content_hash`, it omits flow."""
    labelled = sources & set(labelled_images(work.folder, work.state)["source"].to_pylist())
    groups = (g for s in shards_of(work, labelled) for g in tables.read_rows(work.folder, s, ["source", "image"]))
    rows = (row for group in groups for row in group.to_pylist() if row["source"] in labelled)
    return {row["source"]: hashlib.sha256(row["image"]).digest() for row in rows}


def reconcile_labels(work: Work, earlier: Mapping[str, bytes]) -> None:
    """Keep the labels of each changed image that is still the same picture, by its `earlier` digest or its hash."""
    if not work.state.newest("labels"):
        return
    table = labelled_images(work.folder, work.state)
    versions = zip(table["source"].to_pylist(), table["version"].to_pylist(), strict=True)
    changed = [
        source for source, version in versions if source in work.ledger and work.ledger[source].first.version != version
    ]
    frames = {frame["source"]: frame for frame in frames_of(work, {*changed, *earlier})}
    if not frames:
        return
    rows, same = [], dict(labelled_pictures(work, earlier.keys()).items() & earlier.items())
    for row in table.to_pylist():
        frame = frames.get(row["source"], row)
        if frame["content_hash"] == row["content_hash"] or row["source"] in same:
            rows.append(row | {name: frame[name] for name in ("version", "content_hash")})
        else:
            work.progress.note(f"{row['source']} is now another picture and has lost its labels; import them again")
    commit_labels(work, rows)


def shards_of(work: Work, sources: Collection[str]) -> list[File]:
    paths = {work.ledger[source].first.shard for source in sources if source in work.ledger}
    return [work.state.files[path] for path in sorted(paths - {""})]


def frames_of(work: Work, sources: Collection[str]) -> Iterator[dict[str, Any]]:
    """What a row of labels needs to know about each of these images."""
    wanted = set(sources)
    for shard in shards_of(work, sources):
        for row in tables.read_columns(
            work.folder, shard, ["source", "content_hash", "width", "height", "crop"]
        ).to_pylist():
            if row["source"] in wanted:
                yield row | {"version": work.ledger[row["source"]].first.version}
