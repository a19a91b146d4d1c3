"""What a store holds, from its log's running totals and its list of troubles."""

import posixpath
import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flobject_scale.encoders.builtin import current_vocabulary, model_file
from flobject_scale.media.pieces import READER_VERSION
from flobject_scale.settings import Access, Settings
from flobject_scale.shots.table import has_outdated_shots
from flobject_scale.stages.coverage import Coverage, Covered
from flobject_scale.store import lease
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.column_tables import StoredFunction, ValueTypes, stored_functions
from flobject_scale.store.index_files import indexed_frames, serving_files
from flobject_scale.store.layout import DERIVED_TABLES, TableFolder
from flobject_scale.store.log import State, unfinished_runs


@dataclass(frozen=True)
class Trouble:
    source: str
    reason: str


@dataclass(frozen=True)
class ColumnStatus:
    """How far one user's function has come."""

    function: str  # as it was named when it ran, without its folder
    version: str
    columns: ValueTypes
    frames: int
    behind: int  # frames that it has yet to see


@dataclass(frozen=True)
class TableStatus:
    """How far one kind of derived table has come."""

    rows: int
    is_complete: bool  # whether it is known to have seen every shot
    command: str  # the one that completes it


@dataclass(frozen=True)
class Status:
    videos: int
    images: int
    frames: int
    pairs: int
    moving_pairs: int  # with independent motion: what training draws from
    indexed: int
    unindexed: int  # searchable frames that the index lacks
    bytes: int
    quarantined: list[Trouble]  # gave no frames, and are left alone until they change or `retry_failed`
    partial: list[Trouble]  # gave some
    skipped: list[Trouble]  # could not be reached, and are tried again on the next run
    unfinished: int  # films whose extraction was interrupted
    key_frames_only: int  # videos with approximate shots
    upgrade: str | None  # the command that extracts those in full
    outdated: int  # sources that an older extractor made, until `refresh`
    outdated_shots: bool  # whether queries must work them out from the frames, until `index`
    gone: int  # sources that keep their rows though their files are no longer there
    removed: list[str]
    damaged: list[str]  # files that `verify` found wanting
    features: str  # the set
    vocabulary: dict[str, int] | None
    models: dict[str, dict[str, Any]]  # by name
    indexes: dict[str, list[dict[str, Any]]]  # by encoder: each segment's frames, type and, if coded, probes and recall
    columns: dict[str, ColumnStatus]  # by the name of the user's function
    tables: dict[str, TableStatus]  # by folder, for those that the store has
    runs: list[dict[str, Any]]  # the last 20, each with its command, its seconds by stage, and how it ended
    unfinished_runs: list[dict[str, Any]]  # that failed, were interrupted or killed, and have not been resumed
    writer: str | None
    settings: dict[str, Any]


def ending_of(run: Mapping[str, Any]) -> str:
    """Return a sentence that says how one of a status's unfinished runs ended."""
    subject = "The run" if run["command"] == "run" else f"`flobject {run['command']}`"
    if run["stop"] == "failed":
        return f"{subject} failed: {run['error'].rstrip('.')}."
    endings = {"interrupted": "was interrupted", "killed": "did not finish: it was killed, or could no longer write"}
    return f"{subject} {endings.get(run['stop'], 'did not finish')}. The same command resumes it."


def status_of(catalogue: Catalogue, check_with: Access | None = None) -> Status:
    """Return what a store holds, and what needs attention.

    Given the access settings `check_with`, it looks up every source's file to count those that are gone. Otherwise it
    uses the count from the last run.
    """
    state = catalogue.state
    total = catalogue.total
    troubles, gone = _troubles(catalogue)
    features = Settings.of(state.settings).features
    vocabulary = current_vocabulary(state, features)
    model_names = {file.path.split("/")[1] for file in state.of_kind("models")}
    models = {name: file for name in sorted(model_names) if (file := model_file(state, features, name))}
    indexed = indexed_frames(state, features.scene_kind)
    videos = catalogue.sources.total("video")
    images = catalogue.sources.total("image")
    key_frames_only = catalogue.sources.total("approximate")
    writer = state.claim if state.claim and lease.is_alive(catalogue.folder, state.claim) else None
    runs = state.runs if writer else state.runs_if_abandoned()
    return Status(
        videos=videos,
        images=images,
        frames=total("frames"),
        pairs=total("pairs"),
        moving_pairs=total("moving"),
        indexed=indexed,
        unindexed=total("usable") - indexed,
        bytes=_stored_bytes(catalogue),
        quarantined=troubles["quarantined"],
        partial=troubles["partial"],
        skipped=troubles["skipped"],
        unfinished=len(troubles["unfinished"]),
        key_frames_only=key_frames_only,
        upgrade=f"flobject run SOURCE... --store {shlex.quote(catalogue.folder.uri)}" if key_frames_only else None,
        outdated=videos + images - catalogue.sources.total(f"extractor {READER_VERSION}"),
        outdated_shots=has_outdated_shots(catalogue),
        gone=gone if check_with is None else _gone_now(catalogue, check_with),
        removed=[trouble.source for trouble in troubles["removed"]],
        damaged=state.damaged,
        features=features.set,
        vocabulary=vocabulary.counts if vocabulary else None,
        models={
            name: {**file.notes, **file.counts, "current": bool(vocabulary and file.inputs[0] == vocabulary.path)}
            for name, file in models.items()
        },
        indexes={by: parts for by in state.indexes if (parts := _index_parts(state, by))},
        columns={name: _column_status(catalogue, function) for name, function in stored_functions(state).items()},
        tables={table.place: _table_status(catalogue, table) for table in DERIVED_TABLES if state.of_kind(table.place)},
        runs=[run.model_dump() for run in runs],
        unfinished_runs=[run.model_dump() for run in unfinished_runs(runs)],
        writer=f"process {writer.pid} on {writer.host}" if writer else None,
        settings=state.settings,
    )


def _troubles(catalogue: Catalogue) -> tuple[defaultdict[str, list[Trouble]], int]:
    """Return the inputs that need attention by their outcome, and how many the last run found gone."""
    by_outcome = defaultdict[str, list[Trouble]](list)
    gone = 0
    for page in catalogue.troubles.scan(columns=["name", "outcome", "reason", "gone"]):
        for row in page.to_pylist():
            by_outcome[row["outcome"]].append(Trouble(row["name"], row["reason"]))
            gone += row["gone"]
    return by_outcome, gone


def _stored_bytes(catalogue: Catalogue) -> int:
    """Return the size of the shards, of the files that the log lists, and of both copies of the catalogue."""
    listed = sum(file.size for file in catalogue.state.files.values())
    pages = sum(page.size for page in catalogue.state.pages())
    return catalogue.total("bytes") + listed + 2 * pages


def _column_status(catalogue: Catalogue, function: StoredFunction) -> ColumnStatus:
    behind = function.missing_frames(catalogue)
    return ColumnStatus(function.origin, function.version, function.types, function.frames, behind)


def _table_status(catalogue: Catalogue, table: TableFolder) -> TableStatus:
    """Return the status of one kind of derived table, whose folder may have several tables in subfolders.

    It is complete if none of them has a shard that is due.
    """
    files = catalogue.state.of_kind(table.place)
    places = {posixpath.dirname(file.path) for file in files}
    covered = (Covered(catalogue.state.of_kind(place), Coverage.EVERY_SHOT) for place in places)
    is_complete = all(next(spans.due_shards(catalogue), None) is None for spans in covered)
    return TableStatus(sum(file.counts.get("rows", 0) for file in files), is_complete, table.command)


def _index_parts(state: State, by: str) -> list[dict[str, Any]]:
    """Describe each segment of an index, and each run of blocks that has none and is searched exactly."""
    groups = serving_files(state, by).blocks_by_segment()
    return [
        {"frames": sum(block.counts["frames"] for block in blocks), **(segment.notes if segment else {"type": "flat"})}
        for segment, blocks in groups
    ]


def _gone_now(catalogue: Catalogue, access: Access) -> int:
    """Look at every name's file, and count the sources that have none left."""
    from flobject_scale.ingest.listing.gone import missing

    missing_rows = {row.name: row for row in missing(catalogue, catalogue.names_below(""), access)}
    sources = catalogue.sources.get_many(row.source_id for row in missing_rows.values()).values()
    return sum(all(name in missing_rows for name in source.names) for source in sources)
