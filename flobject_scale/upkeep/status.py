"""What a store holds, from its log's running totals and its list of troubles."""

import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flobject_scale.encoders.builtin import current_vocabulary, model_file
from flobject_scale.media.pieces import READER_VERSION
from flobject_scale.settings import Access, Settings
from flobject_scale.store import lease
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.column_tables import ValueTypes, stored_functions
from flobject_scale.store.index_files import indexed_frames, serving_files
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
    gone: int  # sources that keep their rows though their files are no longer there
    removed: list[str]
    damaged: list[str]  # files that `verify` found wanting
    features: str  # the set
    vocabulary: dict[str, int] | None
    models: dict[str, dict[str, Any]]  # by name
    indexes: dict[str, list[dict[str, Any]]]  # by encoder: each segment's frames, type and, if coded, probes and recall
    columns: dict[str, ColumnStatus]  # by the name of the user's function
    runs: list[dict[str, Any]]  # the last 20, each with its command, its seconds by stage, and how it ended
    unfinished_runs: list[
        dict[str, Any]
    ]  # those that failed, were interrupted or were killed, and have not been resumed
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
    """Return the status. With a way to reach the sources, it looks which are gone; otherwise the last run says."""
    state, total = catalogue.state, catalogue.total
    troubles, gone = defaultdict(list), 0
    for page in catalogue.troubles.scan(columns=["name", "outcome", "reason", "gone"]):
        for name, outcome, reason, is_gone in zip(*page.to_pydict().values(), strict=True):
            troubles[outcome].append(Trouble(name, reason))
            gone += is_gone
    features = Settings.of(state.settings).features
    vocabulary, claim = current_vocabulary(state, features), state.claim
    names = {file.path.split("/")[1] for file in state.of_kind("models")}
    models = {name: file for name in sorted(names) if (file := model_file(state, features, name))}
    indexed = indexed_frames(state, features.scene_kind)
    skimmed = catalogue.sources.total("approximate")
    writer = claim if claim and lease.is_alive(catalogue.folder, claim) else None
    runs = state.runs if writer else state.runs_if_abandoned()
    return Status(
        videos=catalogue.sources.total("video"),
        images=catalogue.sources.total("image"),
        frames=total("frames"),
        pairs=total("pairs"),
        moving_pairs=total("moving"),
        indexed=indexed,
        unindexed=total("usable") - indexed,
        bytes=total("bytes")
        + sum(file.size for file in state.files.values())
        + sum(2 * page.size for page in state.pages()),
        quarantined=troubles["quarantined"],
        partial=troubles["partial"],
        skipped=troubles["skipped"],
        unfinished=len(troubles["unfinished"]),
        key_frames_only=skimmed,
        upgrade=f"flobject run SOURCE... --store {shlex.quote(catalogue.folder.uri)}" if skimmed else None,
        outdated=sum(map(catalogue.sources.total, ("video", "image")))
        - catalogue.sources.total(f"extractor {READER_VERSION}"),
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
        columns={
            name: ColumnStatus(own.origin, own.version, own.types, own.frames, own.missing_frames(catalogue))
            for name, own in stored_functions(state).items()
        },
        runs=[run.model_dump() for run in runs],
        unfinished_runs=[run.model_dump() for run in unfinished_runs(runs)],
        writer=f"process {writer.pid} on {writer.host}" if writer else None,
        settings=state.settings,
    )


def _index_parts(state: State, by: str) -> list[dict[str, Any]]:
    groups = serving_files(state, by).blocks_by_segment()
    return [
        {"frames": sum(block.counts["frames"] for block in blocks), **(segment.notes if segment else {"type": "flat"})}
        for segment, blocks in groups
    ]


def _gone_now(catalogue: Catalogue, access: Access) -> int:
    from flobject_scale.ingest.listing.gone import missing

    rows = {row.name: row for row in missing(catalogue, catalogue.names_below(""), access)}
    sources = catalogue.sources.get_many(row.source_id for row in rows.values()).values()
    return sum(rows.keys() >= {*source.names} for source in sources)
