"""The kinds of thing that a corpus has: clusters of embeddings, which users can name or hide.

A group's members are discovered objects and tracks.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.errors import UsageError
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.objects.sampling import ungrouped_sample
from flobject_scale.objects.stored import best_members
from flobject_scale.settings import Features
from flobject_scale.stages.table_files import is_of_sources, put_merged, read_files, reading_batches, rewriting_batches
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.digests import head_of
from flobject_scale.store.entries import Source, serials_of
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.label_tables import normal_name
from flobject_scale.store.object_tables import (
    GROUPS,
    MEMBER_TABLES,
    SPACE,
    has_tracks,
    member_files,
    objects_in,
    stored_groups,
)
from flobject_scale.vision.tokens import unit

FRESH = "fresh frames"  # a count that a file of members has until the groups have been brought up to date
_LINKAGE = 0.5  # the least mean cosine between the objects of two clusters that are joined
_MEMBER_COSINE = 0.6  # the least cosine of an object with its group's centre
_LEAST_OBJECTS = 2  # of a new group. One track is enough, as it has been seen in many frames
_OLDER_FILES = 4  # of each table, from earlier runs, from which members are also drawn for clustering
_MAX_NAME = 200
_EXAMPLES = 10


@dataclass(frozen=True)
class Group:
    id: int
    name: str
    hidden: bool
    objects: int
    tracks: int
    sources: int
    guess: str  # a model's name for it, if the store has an index by text and some word fits
    examples: list[str]  # the ids of its best objects and tracks, from various sources


class Centres(NamedTuple):
    """The centres of the groups whose embeddings are of one descriptor space."""

    ids: list[int]
    vectors: np.ndarray  # (groups, d), of unit length

    @classmethod
    def of(cls, catalogue: Catalogue, features: Features) -> Self:
        rows = [row for row in stored_groups(catalogue).to_pylist() if row["space"] == features.descriptor_space]
        return cls([row["group"] for row in rows], np.array([row["centre"] for row in rows], np.float32))

    def group_of(self, embedding: np.ndarray) -> int | None:
        """Return the nearest group, unless the object is like none."""
        cosines = self.vectors @ embedding if self.ids else np.zeros(1)
        return self.ids[cosines.argmax()] if cosines.max() >= _MEMBER_COSINE else None


def update_groups(work: Work, features: Features, current: Sequence[File]) -> None:
    """Cluster the objects and tracks that fit no group into new groups, and assign members to those, in one commit.

    `current` are the files of objects, or of tracks, that have the present recipe. The sample to cluster comes from the
    fresh ones, which no such update has seen, and from a few older files of each table.
    """
    space = features.descriptor_space
    paths = {file.path for file in current}

    def comparable(place: str) -> list[File]:
        """Return the table's files that have embeddings of these features."""
        return [file for file in work.state.of_kind(place) if file.path in paths or file.notes.get(SPACE) == space]

    fresh = [file for file in current if FRESH in file.counts]
    sampled = [file for file in fresh if file.counts["rows"]]
    for place in MEMBER_TABLES:
        older = [file for file in comparable(place) if file.counts["rows"] and FRESH not in file.counts]
        sampled += older[-_OLDER_FILES:]
    rows = stored_groups(work.catalogue).to_pylist()
    _note_names_left_behind(work, rows, space)
    clusters = _new_groups(work.catalogue, ungrouped_sample(work, sampled))
    new_rows = [
        {"group": number, "name": "", "hidden": False, "space": space, **cluster}
        for number, cluster in enumerate(clusters, len(rows) + 1)
    ]
    with work.writer.transaction():
        work.commit([_no_longer_fresh(file, space) for file in fresh])
        if new_rows:
            save_groups(work, rows + new_rows)
            centres = Centres([row["group"] for row in new_rows], np.array([row["centre"] for row in new_rows]))
            batches = [batch for place in MEMBER_TABLES for batch in rewriting_batches(work, place, comparable(place))]
            changes = list(filter(None, work.pool.map(partial(_regrouped, work.outbox, centres), batches)))
            work.commit([new for _, new in changes], drop=[file for batch, _ in changes for file in batch])


def _no_longer_fresh(file: File, space: str) -> File:
    """Return a file's entry in the log without its `FRESH` count, and with the note of its embeddings' space."""
    counts = {name: count for name, count in file.counts.items() if name != FRESH}
    return file.model_copy(update={"counts": counts, "notes": file.notes | {SPACE: space}})


def _note_names_left_behind(work: Work, groups: list[dict[str, Any]], space: str) -> None:
    """Tell the user which names were given only to groups of other features than those in `space`, the present ones."""
    here = {group["name"] for group in groups if group["space"] == space}
    elsewhere = {group["name"] for group in groups if group["space"] != space}
    if names := ", ".join(sorted(elsewhere - here - {""})):
        work.progress.note(f"groups: other features have groups of their own, so name these again: {names}")


def forget_groups(work: Work, sources: Sequence[Source]) -> None:
    """Blank the groups that nothing supports once these sources are removed. Call it before their rows are deleted.

    A group lasts while the store has a high-scoring member of it, or one of its founders: the sources whose members its
    centre was computed from. Founders count because a new model or extraction deletes objects for a while, and the
    group's name should still be there afterwards. A blanked group keeps its row, so that its id is not used again.
    """
    rows = stored_groups(work.catalogue).to_pylist() if sources else []
    founders = {row["group"]: set(row["founders"] or ()) for row in rows if row["centre"]}
    ended = _ending_groups(work, founders, sources) if founders else set()
    if ended:
        blank = {"name": "", "space": "", "centre": [], "guess": "", "founders": []}
        save_groups(work, [row | blank if row["group"] in ended else row for row in rows])


def _ending_groups(work: Work, founders: dict[int, set[str]], sources: Sequence[Source]) -> set[int]:
    """Return the groups that lose their last founder and their last high-scoring member with these sources.

    A group's founders are the sources that its centre came from. `founders` names them by fingerprint: the start of a
    content key, which stays the same when a file is extracted again.
    """
    catalogue = work.catalogue
    source_ids = {source.source_id for source in sources}
    if len(source_ids) == catalogue.sources.total():
        return set(founders)
    fingerprints = {head_of(source.content) for source in sources}
    staying_fingerprints = _fingerprints_held_by_others(catalogue, fingerprints.union(*founders.values()), source_ids)
    # A source that was only extracted again has a successor with the same fingerprint, and is not leaving.
    leaving_sources = [source for source in sources if head_of(source.content) not in staying_fingerprints]
    losing_objects = _groups_of(work, leaving_sources)
    losing_founders = {group for group, of_group in founders.items() if of_group & fingerprints}
    no_founder_left = {group for group, of_group in founders.items() if of_group.isdisjoint(staying_fingerprints)}
    return _without_members(work, (losing_objects | losing_founders) & no_founder_left, source_ids)


def _fingerprints_held_by_others(catalogue: Catalogue, fingerprints: set[str], source_ids: set[str]) -> set[str]:
    """Return those `fingerprints` whose content some source outside `source_ids` has too.

    A fingerprint is the start of a content key, from `digests.head_of`. It outlasts a new extraction of the same file.
    """
    holders = catalogue.source_ids_by_content(fingerprints)
    return {head_of(key) for key, ids in holders.items() if set(ids) - source_ids - {""}}


def _groups_of(work: Work, sources: Sequence[Source]) -> set[int]:
    """Return the groups that these sources' objects and tracks are in."""
    ids = pa.array([source.source_id for source in sources], pa.string())
    serials = serials_of(sources)
    files = [file for file in member_files(work.state) if file.covers_any(serials)]
    found = work.pool.map(partial(_groups_in, work.folder, is_of_sources(ids)), reading_batches(files))
    return set[int]().union(*found)


def _without_members(work: Work, groups: set[int], source_ids: set[str]) -> set[int]:
    """Return those groups that have no likely member in any other source than these."""
    is_other_member = ~is_of_sources(pa.array(source_ids, pa.string())) & (pc.field("score") >= LIKELY_SCORE)
    queue = deque(reading_batches(member_files(work.state)) if groups else ())
    for wave in work.pool.waves(partial(_groups_in, work.folder, is_other_member), queue):
        groups = groups.difference(*wave)
        if not groups:
            queue.clear()
    return groups


def _groups_in(folder: Folder, condition: pc.Expression, files: list[File]) -> set[int]:
    """Return the groups of those members in some files that meet a condition."""
    parts = folder.map_reads(partial(tables.read_columns, folder, columns=["frame_id", "score", "group"]), files)
    return {group for part in parts for group in part.filter(condition)["group"].drop_null().unique().to_pylist()}


def list_groups(catalogue: Catalogue, files: Sequence[File] | None = None) -> list[Group]:
    """Return the groups that have members, largest first, going by some files of objects and tracks or by all."""
    files = member_files(catalogue.state) if files is None else files
    objects = _members(catalogue, [file for file in files if not has_tracks(file)])
    tracks = _members(catalogue, [file for file in files if has_tracks(file)])
    examples = best_members(catalogue, _EXAMPLES, files=files)
    groups = [
        Group(
            id=row["group"],
            name=row["name"],
            hidden=row["hidden"],
            objects=objects[row["group"]].total(),
            tracks=tracks[row["group"]].total(),
            sources=len(objects[row["group"]] | tracks[row["group"]]),
            guess=row["guess"] or "",
            examples=examples[row["group"]],
        )
        for row in stored_groups(catalogue).drop_columns("centre").to_pylist()
        if row["group"] in examples
    ]
    return sorted(groups, key=lambda group: -(group.objects + group.tracks))


def edit_groups(work: Work, ids: list[int], name: str | None, hidden: bool | None) -> None:
    """Name, hide or show some groups. None leaves a field as it is."""
    rows = stored_groups(work.catalogue).to_pylist()
    existing = {row["group"] for row in rows if row["centre"]}
    if unknown_ids := set(ids) - existing:
        unknown = next(iter(unknown_ids))
        raise UsageError(
            f"this store has no group {unknown}; `flobject groups` lists them, after `discover` or `track`"
        )
    if name and not (len(name) <= _MAX_NAME and normal_name(name).isprintable()):
        raise UsageError(f"a group's name is plain text of {_MAX_NAME} letters at most")
    changes: dict[str, Any] = {}
    if name is not None:
        changes["name"] = normal_name(name)
    if hidden is not None:
        changes["hidden"] = hidden
    save_groups(work, [row | changes if row["group"] in ids else row for row in rows])


def _new_groups(catalogue: Catalogue, sample: pa.Table) -> list[dict[str, Any]]:
    """Cluster an `ungrouped_sample`, and return each cluster's `centre` and `founders`, largest first.

    The founders are the sources of its members, each named by the start of its content key.
    """
    embeddings = np.array(tables.arrays_in(sample["embedding"]))
    source_ids = tables.source_ids(sample).to_numpy()
    is_track = sample["is_track"].to_numpy()
    fingerprints: dict[str, str] = {}
    for page in catalogue.sources.select(source_ids, ["source_id", "content"]):
        fingerprints |= {row["source_id"]: head_of(row["content"]) for row in page.to_pylist()}
    return [
        {
            "centre": unit(embeddings[members].mean(axis=0)),
            "founders": sorted({fingerprints[source_id] for source_id in source_ids[members]}),
        }
        for members in _clusters(embeddings)
        if members.sum() >= _LEAST_OBJECTS or is_track[members].any()
    ]


def _clusters(embeddings: np.ndarray) -> list[np.ndarray]:
    """Return a mask of the members of each cluster that average linkage finds, largest first."""
    from scipy.cluster import hierarchy
    from scipy.spatial.distance import squareform

    if len(embeddings) < 2:  # too few to link
        return [np.ones(1, bool) for _ in embeddings]
    vectors = embeddings / np.linalg.norm(embeddings.astype(np.float64), axis=1, keepdims=True)
    distances = squareform(1 - vectors @ vectors.T, checks=False).clip(min=0)  # many times faster than SciPy's own
    clusters = hierarchy.fcluster(hierarchy.linkage(distances, "average"), 1 - _LINKAGE, "distance")
    return [clusters == cluster for cluster, _ in Counter(clusters).most_common()]


def _regrouped(outbox: Outbox, centres: Centres, files: list[File]) -> tuple[list[File], File] | None:
    """Put some files' ungrouped members into these groups. Return the old files and one new, or None for no change."""
    table = read_files(outbox.folder, files)
    before = table["group"].to_pylist()
    after = before.copy()
    for row, embedding in enumerate(table["embedding"]):
        if before[row] is None and embedding.is_valid:  # a frame without objects has a row without an embedding
            after[row] = centres.group_of(embedding.values.to_numpy())
    if after == before and len(files) == 1:
        return None
    table = table.set_column(table.column_names.index("group"), "group", pa.array(after, pa.int32()))
    return files, put_merged(outbox, files, table)


def _members(catalogue: Catalogue, files: Sequence[File]) -> dict[int, Counter[str]]:
    """Count each group's likely members in some files, by source."""
    members = defaultdict[int, Counter[str]](Counter)
    for table in objects_in(catalogue, ["frame_id"], LIKELY_SCORE, files):
        pairs = pa.table({"group": table["group"], "source": tables.source_ids(table)}).drop_null()
        for row in pairs.group_by(["group", "source"]).aggregate([([], "count_all")]).to_pylist():
            members[row["group"]][row["source"]] += row["count_all"]
    return members


def save_groups(work: Work, rows: list[dict[str, Any]]) -> None:
    """Replace the table of groups."""
    data = tables.encoded(tables.table_of(rows, GROUPS), row_group=None)
    work.commit([work.outbox.put("groups", "parquet", data)], work.state.of_kind("groups"))
