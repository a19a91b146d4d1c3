"""What a store holds, from its log and ledger alone."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from flobject_scale.settings import Settings
from flobject_scale.store import lease
from flobject_scale.store.folder import Folder
from flobject_scale.store.ledger import ledger_of
from flobject_scale.store.log import State


@dataclass(frozen=True)
class Trouble:
    source: str
    reason: str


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
    removed: list[str]
    damaged: list[str]  # files that `verify` found wanting
    features: str  # the set
    vocabulary: dict[str, int] | None
    models: dict[str, dict[str, Any]]  # by name
    indexes: dict[str, list[dict[str, Any]]]  # by kind: each shard's frames, type and, if large, probes and recall
    runs: list[dict[str, Any]]  # the last 20, each with its seconds by stage
    writer: str | None
    settings: dict[str, Any]


def status_of(folder: Folder, state: State) -> Status:
    kinds: Counter[str] = Counter()
    troubles: dict[str, list[Trouble]] = {"quarantined": [], "partial": [], "skipped": [], "unfinished": []}
    for uri, source in sorted(ledger_of(folder, state).items()):
        kinds[source.first.kind] += bool(source.frames)
        if source.refused:
            troubles[source.refused.outcome].append(Trouble(uri, source.refused.reason))
        elif (outcome := source.outcome) != "done":
            troubles[outcome].append(Trouble(uri, source.reason))
    vocabulary, claim = state.newest("vocabulary"), state.claim
    models = {
        file.path.split("/")[1]: {**file.notes, **file.counts, "current": file.inputs[0] in state.files}
        for file in state.of_kind("models")
    }
    indexes: dict[str, list[dict[str, Any]]] = {}
    for file in state.of_kind("index"):
        if file.path.endswith(".faiss") and file.inputs[0] in state.files:
            indexes.setdefault(file.path.split("/")[1], []).append(state.files[file.inputs[0]].counts | file.notes)
    features = Settings.of(state.settings).features
    lacking = sum(shard.counts["usable"] for shard in state.unindexed(features.scene_kind))
    return Status(
        videos=kinds["video"],
        images=kinds["image"],
        frames=state.total("frames", "frames"),
        pairs=state.total("frames", "pairs"),
        moving_pairs=state.total("frames", "moving"),
        indexed=state.total("frames", "usable") - lacking,
        unindexed=lacking,
        bytes=sum(file.size for file in state.files.values()),
        quarantined=troubles["quarantined"],
        partial=troubles["partial"],
        skipped=troubles["skipped"],
        unfinished=len(troubles["unfinished"]),
        removed=state.removed,
        damaged=state.damaged,
        features=features.set,
        vocabulary=vocabulary.counts if vocabulary else None,
        models=models,
        indexes=indexes,
        runs=[run.model_dump() for run in state.runs],
        writer=f"process {claim.pid} on {claim.host}" if claim and lease.is_alive(folder, claim) else None,
        settings=state.settings,
    )
