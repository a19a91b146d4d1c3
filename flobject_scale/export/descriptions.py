"""What the store knows of each clip's picture, for the manifest: its columns, its groups' names and its tags."""

import shlex
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale import quality
from flobject_scale.export.manifest import CLIP_ID, COLUMNS, SHARD, clip_ids, without_nan
from flobject_scale.export.tags import Tagger
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.shots.columns import KnownColumns, batches_of_shots
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.column_tables import stored_functions
from flobject_scale.store.folder import Folder
from flobject_scale.store.object_tables import objects_in, stored_groups
from flobject_scale.store.reader import Reader
from flobject_scale.store.track_tables import files_about

_WORDS = pa.list_(pa.string())
_INSTANT = 0.001  # seconds for which an object, which is found in one frame, counts as there
_MODEL_LABELLED = ("flags", "groups", "guessed_groups", "tags")
_OWN_NAMES = {*COLUMNS.names, *quality.COLUMN_NAMES, *_MODEL_LABELLED, "model_labelled", SHARD}


def describe(store: Folder, settings: Settings, clips: pa.Table, progress: Progress) -> pa.Table:
    """Return a row for each of the chosen clips, with `CLIP_ID` and the manifest's columns that no ledger keeps."""
    clips = _with_frame_times(clips)
    return Reader(store).consistently(lambda catalogue: _descriptions(catalogue, settings, clips, progress))


def _descriptions(catalogue: Catalogue, settings: Settings, clips: pa.Table, progress: Progress) -> pa.Table:
    columns = {CLIP_ID: clip_ids(clips)}
    columns |= {name: without_nan(clips[name]) for name in quality.COLUMN_NAMES}
    columns |= _group_names(catalogue, clips)
    columns["tags"] = _tags(catalogue, settings, clips)
    columns["model_labelled"] = pa.array([_MODEL_LABELLED] * len(clips), _WORDS)
    for name, values in _computed_columns(catalogue, clips, progress).items():
        columns[f"_{name}" if name.lower() in _OWN_NAMES else name] = values  # no user's name starts like that
    return pa.table(columns)


def _with_frame_times(clips: pa.Table) -> pa.Table:
    """Let a span that lies in no shot, and so has no first and last frame, take the frames within its times."""
    first = pc.coalesce(clips["first_frame"], clips["start"])
    last = pc.coalesce(clips["last_frame"], clips["end"])
    clips = clips.drop_columns(["first_frame", "last_frame"])
    return clips.append_column("first_frame", first).append_column("last_frame", last)


def _computed_columns(catalogue: Catalogue, clips: pa.Table, progress: Progress) -> dict[str, pa.ChunkedArray]:
    """Return the users' columns, summarised over each clip, and warn of a function that is behind."""
    known = KnownColumns(catalogue)
    names = sorted(known.computed)
    if not names:
        return {}
    values = pa.concat_tables(known.of_shots(batch, names) for batch in batches_of_shots(clips))
    for function in stored_functions(catalogue.state).values():
        lacking = max((values[name].null_count for name in function.types), default=0)
        if lacking and function.missing_frames(catalogue):
            command = shlex.join(["flobject", "compute", function.origin, "--store", catalogue.folder.uri])
            progress.warn(f"warning: {lacking:,} clips have no {function.name}; run `{command}`, and export again")
    return {name: without_nan(values[name]) for name in names}


def _tags(catalogue: Catalogue, settings: Settings, clips: pa.Table) -> pa.ChunkedArray | pa.Array:
    tagger = Tagger.of(catalogue, settings)
    if tagger is None:
        return pa.nulls(len(clips), _WORDS)
    return pa.chunked_array([pa.array(tagger.tags(batch), _WORDS) for batch in batches_of_shots(clips)])


def _group_names(catalogue: Catalogue, clips: pa.Table) -> dict[str, pa.Array]:
    """Return the names of the groups that show in each clip: those that the user gave, and a model's for the others."""
    groups = [row for row in stored_groups(catalogue).drop_columns("centre").to_pylist() if not row["hidden"]]
    names = {
        "groups": {row["group"]: row["name"] for row in groups if row["name"]},
        "guessed_groups": {row["group"]: row["guess"] for row in groups if row["guess"] and not row["name"]},
    }
    present = _groups_in(catalogue, clips, [group for by_group in names.values() for group in by_group])
    return {
        column: pa.array((sorted({by_group[id_] for id_ in ids if id_ in by_group}) for ids in present), _WORDS)
        for column, by_group in names.items()
    }


def _groups_in(catalogue: Catalogue, clips: pa.Table, groups: list[int]) -> list[list[int]]:
    """Return for each clip those of the groups that have a likely object or track in its span."""
    present: list[list[int]] = [[] for _ in range(len(clips))]
    if not groups:
        return present
    rows_by_source = defaultdict[str, list[int]](list)
    for row, source_id in enumerate(clips["source_id"].to_pylist()):
        rows_by_source[source_id].append(row)
    clip_starts = clips["start"].to_numpy()
    clip_ends = clips["end"].to_numpy()
    for (source_id, group), spans in _member_spans(catalogue, list(rows_by_source), groups).items():
        starts, ends = np.array(sorted(spans)).T
        rows = np.array(rows_by_source[source_id])
        begun = np.searchsorted(starts, clip_ends[rows])  # how many members appear before each clip ends
        latest_ends = np.append(-np.inf, np.maximum.accumulate(ends))
        for row in rows[latest_ends[begun] > clip_starts[rows]]:
            present[row].append(group)
    return present


def _member_spans(
    catalogue: Catalogue, source_ids: list[str], groups: list[int]
) -> dict[tuple[str, int], list[tuple[float, float]]]:
    """Return the start and end of the likely objects and tracks of some sources and groups, by source and group."""
    sources = list(catalogue.sources.get_many(source_ids).values())
    is_wanted = pc.field("source_id").isin(pa.array(source_ids, pa.string())) & pc.field("group").isin(groups)
    spans = defaultdict[tuple[str, int], list[tuple[float, float]]](list)
    for place, times in (("objects", ["time"]), ("tracks", ["start", "end"])):
        files = files_about(catalogue, place, sources)
        for members in objects_in(catalogue, ["frame_id", *times], LIKELY_SCORE, files):
            for row in members.append_column("source_id", tables.source_ids(members)).filter(is_wanted).to_pylist():
                span = (row["start"], row["end"]) if place == "tracks" else (row["time"], row["time"] + _INSTANT)
                spans[row["source_id"], row["group"]].append(span)
    return spans
