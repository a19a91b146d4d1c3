"""Which source each name has. A source that loses its last name is deleted in the same commit."""

import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from flobject_scale.errors import StorageError
from flobject_scale.ingest.extract_task import Job
from flobject_scale.ingest.identity.versions import failure_outcome, reason_to_keep_old, refused_name
from flobject_scale.ingest.listing.gone import absent
from flobject_scale.ingest.rewriting import drop_frames
from flobject_scale.stages.work import Work
from flobject_scale.store.copy_tables import compared_until
from flobject_scale.store.digests import first_file
from flobject_scale.store.entries import Name, Shard, Source

# Updates all derived data for a replacement. It gets the sources that are deleted, each old source's successor by the
# old id, and the first serial of the new shards.
Replace = Callable[[Work, Sequence[Source], Mapping[str, Source], int], None]


class NameUpdate(NamedTuple):
    """A proposal to point a job's name at the source whose content its file now has."""

    job: Job
    new: Source | None  # None if that content was removed

    @property
    def name(self) -> str:
        return self.job.input.file.uri

    @property
    def new_source_id(self) -> str:
        """The new source's id, or "" if the content was removed."""
        return self.new.source_id if self.new else ""

    def as_name(self) -> Name:
        """Return the row that the name gets if the update is accepted."""
        row = self.job.input.as_name()
        if self.new:
            return row.with_source(self.new)
        return row.model_copy(update={"outcome": "removed", "content": first_file(self.job.content)})


def source_ids_in(updates: Iterable[NameUpdate]) -> Iterator[str]:
    """Yield the ids of the old and the new source of each update."""
    for update in updates:
        yield update.job.old_source_id
        yield update.new_source_id


def add_sources(work: Work, shards: list[Shard], extracted: Iterable[tuple[Job, Source]]) -> list[Name]:
    """Commit new sources, or more pieces of stored ones. Returns their names' rows."""
    sources = []
    names = {}
    for job, source in extracted:
        sources.append(source)
        names[job.input.file.uri] = job.input.as_name()
    rows = commit_sources(work, shards, sources, list(names.values()))
    return [row for row in rows if row.name in names]


def link_copies(work: Work, jobs: Sequence[Job], replace: Replace) -> tuple[list[Name], list[Job]]:
    """Give each job's name to the stored source that has the job's content, without extracting it, and commit that.

    A name whose content was removed is marked as removed. Returns the rows of all those names, and the jobs whose
    contents are unknown. `replace` updates the derived data if a name leaves an older source.
    """
    keys = {job.content for job in jobs}
    keys |= set(map(first_file, keys))
    ids_by_content = work.catalogue.source_ids_by_content(keys)  # the id of a removed content is ""
    sources = work.catalogue.sources.get_many(source_id for ids in ids_by_content.values() for source_id in ids)
    updates = []
    unknown = []
    for job in jobs:
        # A content can be both stored and removed, if its source was hashed only after the removal. The source wins.
        twins = [sources[source_id] for source_id in ids_by_content.get(job.content, ()) if source_id]
        if twins:
            updates.append(NameUpdate(job, _best_twin(twins, job)))
        elif "" in ids_by_content.get(first_file(job.content), ()):
            updates.append(NameUpdate(job, None))
        else:
            unknown.append(job)
    rows = reassign(work, [], updates, replace) if updates else []
    return rows, unknown


def reassign(work: Work, shards: list[Shard], updates: Sequence[NameUpdate], replace: Replace) -> list[Name]:
    """Point names at other sources, in one commit, and delete the sources that are left with no name.

    The new sources are stored already, or their frames are in `shards`. An update is refused if it would replace good
    frames with a broken file's. `replace` updates the derived data. Returns the rows of the updates' names.
    """
    stored = work.catalogue.sources.get_many(source_ids_in(updates))
    arriving = {new.source_id: new for _, new in updates if new and new.source_id not in stored}
    accepted, refused_rows = _split_updates(work, updates, stored)
    names_by_id = _names_after(accepted, stored, arriving)
    rows = [update.as_name() for update in accepted] + refused_rows

    # A source that gains a name may have been moved. Those of its other names that have no file now are dropped.
    perhaps_stale = set[str]()
    for source_id, source in stored.items():
        gained_names = set(names_by_id[source_id]) - set(source.names)
        if gained_names:
            perhaps_stale.update(names_by_id[source_id])
    stale = _names_without_files(work, perhaps_stale - {row.name for row in rows})

    kept = []
    for source_id, source in (stored | arriving).items():
        if names_by_id[source_id]:
            kept.append(source.named(name for name in names_by_id[source_id] if name not in stale))
    deleted = [source for source_id, source in stored.items() if not names_by_id[source_id]]
    unused_arrivals = [source for source_id, source in arriving.items() if not names_by_id[source_id]]
    successors = {}  # by the old source's id
    for job, new in accepted:
        if new and job.old_source_id and job.old_source_id != new.source_id:
            successors[job.old_source_id] = new
    with work.writer.transaction():
        first_new_serial = work.serial
        commit_sources(work, shards, kept, rows)
        work.commit(delete=[Name(name=name) for name in stale])
        drop_frames(work, unused_arrivals)
        if deleted or successors:
            replace(work, deleted, successors, first_new_serial)
    return rows


def commit_sources(work: Work, shards: list[Shard], sources: Sequence[Source], names: list[Name]) -> list[Name]:
    """Commit new shards and sources, with the rows of their names and contents. Returns the rows of those names."""
    next_serial = max((shard.span[1] for shard in shards), default=work.serial)
    sources = _with_arrivals(work, sources)
    contents, outdated = work.catalogue.contents_of(sources)
    names_of_sources = work.catalogue.names_of(sources, names)
    work.commit(put=[*shards, *sources, *names, *names_of_sources, *contents], delete=outdated, serial=next_serial)
    return names_of_sources


def _with_arrivals(work: Work, sources: Sequence[Source]) -> Sequence[Source]:
    """Mark the sources that get their first frames as later than all that `duplicates` has compared."""
    arrival = compared_until(work.state)
    if not arrival:
        return sources
    stored = work.catalogue.sources.get_existing(source.source_id for source in sources)

    def marked(source: Source) -> Source:
        old = stored.get(source.source_id)
        if old and old.frames:
            return source.in_place_of(old)
        return source.model_copy(update={"arrival": arrival}) if source.frames and source.arrival is None else source

    return list(map(marked, sources))


def _split_updates(
    work: Work, updates: Sequence[NameUpdate], stored: Mapping[str, Source]
) -> tuple[list[NameUpdate], list[Name]]:
    """Split updates into accepted and rejected. Reject one that would replace good frames with a broken file's.

    That happens only if the old source would lose its last name. The rejected are returned as their names' rows.
    """
    accepted = {update.name: update for update in updates}
    rejected: list[Name] = []
    while True:  # a rejection can leave another source without a name, so repeat until there is none
        rejected_before = len(rejected)
        nameless_ids = _ids_left_without_names(accepted.values(), stored)
        for job, new in list(accepted.values()):
            if new and job.old_source_id in nameless_ids:
                old = stored[job.old_source_id]
                if reason := reason_to_keep_old(new, old, job.input.file, work.settings.source):
                    rejected.append(refused_name(job, old, failure_outcome(new), reason))
                    del accepted[job.input.file.uri]
        if len(rejected) == rejected_before:
            return list(accepted.values()), rejected


def _ids_left_without_names(updates: Iterable[NameUpdate], stored: Mapping[str, Source]) -> set[str]:
    """Return the ids of the stored sources that would have no name after the updates."""
    name_counts = Counter({source_id: len(source.names) for source_id, source in stored.items()})
    for update in updates:
        name_counts[update.new_source_id] += 1
        name_counts[update.job.old_source_id] -= 1
    return {source_id for source_id in stored if name_counts[source_id] == 0}


def _names_after(
    updates: Iterable[NameUpdate], stored: Mapping[str, Source], arriving: Iterable[str]
) -> dict[str, dict[str, None]]:
    """Return the names that each stored or arriving source has after the updates, as an ordered set, oldest first."""
    names = {source_id: dict.fromkeys(source.names) for source_id, source in stored.items()}
    names |= {source_id: {} for source_id in arriving}
    for update in updates:
        old_id = update.job.old_source_id
        if old_id and old_id != update.new_source_id:
            del names[old_id][update.name]
        if update.new_source_id:
            names[update.new_source_id][update.name] = None
    return names


def _best_twin(twins: list[Source], job: Job) -> Source:
    """Choose among sources of one content: the one that the job's name has had, or else one of the same file name."""
    file_name = posixpath.basename(job.input.file.uri)
    return max(
        twins, key=lambda twin: (twin.source_id == job.old_source_id, posixpath.basename(twin.source) == file_name)
    )


def _names_without_files(work: Work, names: set[str]) -> set[str]:
    """Return the names that are known to have no file, or none if the storage cannot be asked."""
    with suppress(StorageError):  # they may be in a bucket that this run was not set up for
        return absent(names, work.settings.source)
    return set()
