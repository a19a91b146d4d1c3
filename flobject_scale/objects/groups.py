"""The kinds of object that a corpus has: clusters of their embeddings, which users can name or hide."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from flobject_scale.errors import UsageError
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.objects.stored import best_objects
from flobject_scale.settings import Features
from flobject_scale.stages.table_files import put_successor
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.digests import head_of
from flobject_scale.store.entries import Source, serials_of
from flobject_scale.store.folder import File, Outbox
from flobject_scale.store.label_tables import normal_name
from flobject_scale.store.object_tables import GROUPS, OBJECTS, objects_in, stored_groups
from flobject_scale.vision.tokens import unit

FRESH = "fresh frames"  # a count that a file of objects has until the groups have been brought up to date
_LINKAGE = 0.5  # the least mean cosine between the objects of two clusters that are joined
_MEMBER_COSINE = 0.6  # the least cosine of an object with its group's centre
_LEAST_MEMBERS = 2
_MOST_CLUSTERED = 3000  # objects
_OLDER_FILES = 4  # of earlier runs, from which objects are also drawn for clustering
_MAX_NAME = 200
_EXAMPLES = 10


@dataclass(frozen=True)
class Group:
    id: int
    name: str
    hidden: bool
    objects: int
    sources: int
    guess: str  # a model's name for it, if the store has an index by text and some word fits
    examples: list[str]  # the ids of its best objects, from various sources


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


def update_groups(work: Work, features: Features, recipe: str) -> None:
    """Cluster the objects that fit no group into new groups, and assign objects to those, in one commit.

    The sample to cluster comes from the fresh files of objects, which no such update has seen, and from a few older
    ones. `recipe` is that of the current files of objects.
    """
    files = [file for file in work.state.of_kind("objects") if file.recipe == recipe and file.counts["rows"]]
    fresh = [file for file in files if FRESH in file.counts]
    older = [file for file in files if FRESH not in file.counts]
    rows = stored_groups(work.catalogue).to_pylist()
    space = features.descriptor_space
    _note_names_left_behind(work, rows, space)
    clusters = _new_groups(work.catalogue, _ungrouped_sample(work.catalogue, fresh + older[-_OLDER_FILES:]))
    new_rows = [
        {"group": number, "name": "", "hidden": False, "space": space, **cluster}
        for number, cluster in enumerate(clusters, len(rows) + 1)
    ]
    with work.writer.transaction():
        # Commit the fresh files' entries again, without their `FRESH` count.
        marked = (file for file in work.state.of_kind("objects") if FRESH in file.counts)
        work.commit([file.model_copy(update={"counts": {"rows": file.counts["rows"]}}) for file in marked])
        if new_rows:
            save_groups(work, rows + new_rows)
            centres = Centres([row["group"] for row in new_rows], np.array([row["centre"] for row in new_rows]))
            regroup = partial(_regrouped, work.outbox, centres)
            for change in work.pool.map(regroup, files):
                if change:
                    old, new = change
                    work.commit([new], [old])


def _note_names_left_behind(work: Work, groups: list[dict[str, Any]], space: str) -> None:
    """Tell the user which names were given only to groups of other features than those in `space`, the present ones."""
    here = {group["name"] for group in groups if group["space"] == space}
    elsewhere = {group["name"] for group in groups if group["space"] != space}
    if names := ", ".join(sorted(elsewhere - here - {""})):
        work.progress.note(f"discover: other features have groups of their own, so name these again: {names}")


def forget_groups(work: Work, sources: Sequence[Source]) -> None:
    """Blank the groups that nothing supports once these sources are removed. Call it before their rows are deleted.

    A group lasts while the store has a high-scoring object of it, or one of its founders: the sources whose objects its
    centre was computed from. Founders count because a new model or extraction deletes objects for a while, and the
    group's name should still be there afterwards. A blanked group keeps its row, so that its id is not used again.
    """
    rows = stored_groups(work.catalogue).to_pylist() if sources else []
    founders = {row["group"]: set(row["founders"] or ()) for row in rows if row["centre"]}
    ended = _ending_groups(work.catalogue, founders, sources) if founders else set()
    if ended:
        blank = {"name": "", "space": "", "centre": [], "guess": "", "founders": []}
        save_groups(work, [row | blank if row["group"] in ended else row for row in rows])


def _ending_groups(catalogue: Catalogue, founders: dict[int, set[str]], sources: Sequence[Source]) -> set[int]:
    """Return the groups that lose their last founder and their last high-scoring object with these sources.

    A group's founders are the sources that its centre came from. `founders` names them by fingerprint: the start of a
    content key, which stays the same when a file is extracted again.
    """
    source_ids = {source.source_id for source in sources}
    if len(source_ids) == catalogue.sources.total():
        return set(founders)
    fingerprints = {head_of(source.content) for source in sources}
    staying_fingerprints = _fingerprints_held_by_others(catalogue, fingerprints.union(*founders.values()), source_ids)
    # A source that was only extracted again has a successor with the same fingerprint, and is not leaving.
    leaving_sources = [source for source in sources if head_of(source.content) not in staying_fingerprints]
    losing_objects = _groups_of(catalogue, leaving_sources)
    losing_founders = {group for group, of_group in founders.items() if of_group & fingerprints}
    no_founder_left = {group for group, of_group in founders.items() if of_group.isdisjoint(staying_fingerprints)}
    return _without_members(catalogue, (losing_objects | losing_founders) & no_founder_left, source_ids)


def _fingerprints_held_by_others(catalogue: Catalogue, fingerprints: set[str], source_ids: set[str]) -> set[str]:
    """Return those `fingerprints` whose content some source outside `source_ids` has too.

    A fingerprint is the start of a content key, from `digests.head_of`. It outlasts a new extraction of the same file.
    """
    holders = catalogue.source_ids_by_content(fingerprints)
    return {head_of(key) for key, ids in holders.items() if set(ids) - source_ids - {""}}


def _groups_of(catalogue: Catalogue, sources: Sequence[Source]) -> set[int]:
    """Return the groups that these sources' objects are in."""
    ids = pa.array([source.source_id for source in sources], pa.string())
    serials = serials_of(sources)
    files = [file for file in catalogue.state.of_kind("objects") if file.covers_any(serials)]
    groups = set[int]()
    for table in objects_in(catalogue, ["frame_id"], files=files):
        of_sources = table.filter(tables.is_of(table, ids))
        groups.update(of_sources["group"].drop_null().unique().to_pylist())
    return groups


def _without_members(catalogue: Catalogue, groups: set[int], source_ids: set[str]) -> set[int]:
    """Return those groups that have no likely object in any other source than these."""
    if not groups:
        return groups
    ids = pa.array(source_ids, pa.string())
    for table in objects_in(catalogue, ["frame_id"], LIKELY_SCORE):
        of_others = table.filter(~tables.is_of(table, ids))
        groups = groups - set(of_others["group"].unique().to_pylist())
        if not groups:
            break
    return groups


def list_groups(catalogue: Catalogue, files: Sequence[File] | None = None) -> list[Group]:
    """Return the groups that have objects, largest first, going by some files of objects or by all."""
    members = _members(catalogue, files)
    examples = best_objects(catalogue, _EXAMPLES, files=files)
    groups = [
        Group(
            id=row["group"],
            name=row["name"],
            hidden=row["hidden"],
            objects=members[row["group"]].total(),
            sources=len(members[row["group"]]),
            guess=row["guess"] or "",
            examples=examples[row["group"]],
        )
        for row in stored_groups(catalogue).drop_columns("centre").to_pylist()
        if row["group"] in members
    ]
    return sorted(groups, key=lambda group: -group.objects)


def edit_groups(work: Work, ids: list[int], name: str | None, hidden: bool | None) -> None:
    """Name, hide or show some groups. None leaves a field as it is."""
    rows = stored_groups(work.catalogue).to_pylist()
    existing = {row["group"] for row in rows if row["centre"]}
    if unknown_ids := set(ids) - existing:
        unknown = next(iter(unknown_ids))
        raise UsageError(f"this store has no group {unknown}; `flobject groups` lists them, after `flobject discover`")
    if name and not (len(name) <= _MAX_NAME and normal_name(name).isprintable()):
        raise UsageError(f"a group's name is plain text of {_MAX_NAME} letters at most")
    changes: dict[str, Any] = {}
    if name is not None:
        changes["name"] = normal_name(name)
    if hidden is not None:
        changes["hidden"] = hidden
    save_groups(work, [row | changes if row["group"] in ids else row for row in rows])


def _ungrouped_sample(catalogue: Catalogue, files: list[File]) -> pa.Table:
    """Return `embedding` and `frame_id` for a sample of the likely objects that have no group.

    It takes those whose embeddings have the lowest checksums, and so does not depend on the order of the files.
    """
    columns = ["embedding", "frame_id"]
    sample = OBJECTS.empty_table().select(columns).append_column("order", pa.array([], pa.uint32()))
    for table in objects_in(catalogue, columns, LIKELY_SCORE, files):
        ungrouped = table.filter(table["group"].is_null()).select(columns)
        order = pa.array([zlib.crc32(vector.data) for vector in tables.arrays_in(ungrouped["embedding"])], pa.uint32())
        sample = pa.concat_tables([sample, ungrouped.append_column("order", order).cast(sample.schema)])
        sample = sample.sort_by("order")[:_MOST_CLUSTERED]
    return sample


def _new_groups(catalogue: Catalogue, objects: pa.Table) -> list[dict[str, Any]]:
    """Cluster objects, and return each cluster's `centre` and `founders`, largest first.

    The founders are the sources of its members, each named by the start of its content key.
    """
    embeddings = np.array(tables.arrays_in(objects["embedding"]))
    source_ids = tables.source_ids(objects).to_numpy()
    fingerprints = {
        source_id: head_of(source.content) for source_id, source in catalogue.sources.get_many(source_ids).items()
    }
    return [
        {
            "centre": unit(embeddings[members].mean(axis=0)),
            "founders": sorted({fingerprints[source_id] for source_id in source_ids[members]}),
        }
        for members in _clusters(embeddings)
    ]


def _clusters(embeddings: np.ndarray) -> list[np.ndarray]:
    """Return a mask of the members of each cluster that average linkage finds, largest first."""
    from scipy.cluster import hierarchy

    if len(embeddings) < _LEAST_MEMBERS:
        return []
    clusters = hierarchy.fcluster(hierarchy.linkage(embeddings, "average", "cosine"), 1 - _LINKAGE, "distance")
    return [clusters == cluster for cluster, size in Counter(clusters).most_common() if size >= _LEAST_MEMBERS]


def _regrouped(outbox: Outbox, centres: Centres, file: File) -> tuple[File, File] | None:
    """Put a file's ungrouped objects into these groups. Return the old file and the new, or None if none fits."""
    table = tables.read(outbox.folder, file)
    before = table["group"].to_pylist()
    after = before.copy()
    for row, embedding in enumerate(table["embedding"]):
        if before[row] is None and embedding.is_valid:  # a frame without objects has a row without an embedding
            after[row] = centres.group_of(embedding.values.to_numpy())
    if after == before:
        return None
    table = table.set_column(OBJECTS.names.index("group"), "group", pa.array(after, pa.int32()))
    without_fresh_count = file.model_copy(update={"counts": {}})
    return file, put_successor(outbox, without_fresh_count, table)


def _members(catalogue: Catalogue, files: Sequence[File] | None) -> dict[int, Counter[str]]:
    """Count each group's likely objects by source."""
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
