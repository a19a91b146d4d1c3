"""Which source each name has. A source that loses its last name goes in the commit that gives the name another."""

import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from flobject_scale.errors import StorageError
from flobject_scale.ingest.extract_task import Job
from flobject_scale.ingest.identity.versions import refusal, why_unfit
from flobject_scale.ingest.listing.gone import absent
from flobject_scale.ingest.rewriting import drop_frames
from flobject_scale.stages.work import Work
from flobject_scale.store.digests import first_file
from flobject_scale.store.entries import Name, Outcome, Shard, Source

# Given the sources that go, the one that succeeds each by id, and the first serial of the shards that come.
Replace = Callable[[Work, Sequence[Source], Mapping[str, Source], int], None]


class Claim(NamedTuple):
    """A name's file has this source's content now."""

    job: Job
    new: Source | None  # None if that content was removed

    @property
    def name(self) -> str:
        return self.job.input.file.uri

    def as_name(self) -> Name:
        row, removed = self.job.input.as_name(), {"outcome": "removed", "content": first_file(self.job.content)}
        return row.of(self.new) if self.new else row.model_copy(update=removed)


def add_sources(work: Work, shards: list[Shard], extracted: Iterable[tuple[Job, Source]]) -> list[Name]:
    """Commit new sources, or more pieces of stored ones. Returns their names."""
    jobs, sources = zip(*extracted, strict=True)
    names = [job.input.as_name().of(source) for job, source in zip(jobs, sources, strict=True)]
    commit_sources(work, shards, sources, names)
    return names


def link_copies(work: Work, jobs: Sequence[Job], replace: Replace) -> tuple[list[Name], list[Job]]:
    """Give each input whose content is known the source that has it. Returns their names, and the other jobs."""
    holders = work.catalogue.source_ids_by_content(
        key for job in jobs for key in (job.content, first_file(job.content))
    )
    sources = work.catalogue.sources.get_many(key for ids in holders.values() for key in ids)
    claims, rest = [], []
    for job in jobs:
        # A source that was stored without a digest can turn out to have a removed content. It was not meant.
        if twins := [sources[key] for key in holders.get(job.content, ()) if key]:
            claims.append(Claim(job, _likeliest(twins, job)))
        elif "" in holders.get(first_file(job.content), ()):
            claims.append(Claim(job, None))
        else:
            rest.append(job)
    return reassign(work, [], claims, replace) if claims else [], rest


def reassign(work: Work, shards: list[Shard], claims: Sequence[Claim], replace: Replace) -> list[Name]:
    """Give names other sources, which are stored or in these shards. Returns the names' rows."""
    stored = work.catalogue.sources.get_many(
        key for job, new in claims for key in (job.replaces, new.source_id if new else "")
    )
    arriving = {new.source_id: new for _, new in claims if new and new.source_id not in stored}
    granted, refused = _judged(work, claims, stored)
    members = _members(stored | arriving, stored, granted)
    names = [*(claim.as_name() for claim in granted), *refused]
    successors = {job.replaces: new for job, new in granted if new and job.replaces not in ("", new.source_id)}

    # A source with a new name may have moved, and then its other names are stale.
    others = {name for key, each in stored.items() if members[key].keys() - each.names for name in members[key]}
    vanished = _vanished(work, others - {row.name for row in names})
    kept = [
        source.named(name for name in members[key] if name not in vanished)
        for key, source in (stored | arriving).items()
        if members[key]
    ]
    with work.writer.transaction():
        since = work.serial
        commit_sources(work, shards, kept, names)
        work.commit(delete=[Name(name=name) for name in vanished])
        drop_frames(work, [source for key, source in arriving.items() if not members[key]])
        if (lost := [source for key, source in stored.items() if not members[key]]) or successors:
            replace(work, lost, successors, since)
    return names


def _judged(work: Work, claims: Sequence[Claim], stored: Mapping[str, Source]) -> tuple[list[Claim], list[Name]]:
    """Return the claims to grant, and the rows of those that would give up a source for an unfit version of it."""
    granted, refused = {claim.name: claim for claim in claims}, list[Name]()
    while True:  # a refusal can take the last name from the source that it had claimed
        holders = Counter(new.source_id for _, new in granted.values() if new)
        holders.subtract(job.replaces for job, _ in granted.values())
        orphans, count = {key for key, old in stored.items() if len(old.names) + holders[key] == 0}, len(refused)
        for job, new in [claim for claim in granted.values() if claim.job.replaces in orphans]:
            if new and (reason := why_unfit(new, stored[job.replaces], job.input.file, work.settings.source)):
                outcome: Outcome = "skipped" if new.outcome == "skipped" else "quarantined"
                refused.append(refusal(job, stored[job.replaces], outcome, reason))
                del granted[job.input.file.uri]
        if len(refused) == count:
            return list(granted.values()), refused


def _members(ids: Iterable[str], stored: Mapping[str, Source], granted: Iterable[Claim]) -> dict[str, dict[str, None]]:
    """Return each source's names after the claims, oldest first."""
    members = {key: dict.fromkeys(stored[key].names if key in stored else ()) for key in ids}
    for claim in granted:
        old, new = claim.job.replaces, claim.new.source_id if claim.new else ""
        if old and old != new:
            del members[old][claim.name]
        if new:
            members[new][claim.name] = None
    return members


def _likeliest(twins: list[Source], job: Job) -> Source:
    """Return, among sources of one content, the one that the name has had, or else one of the same file name."""
    name = posixpath.basename(job.input.file.uri)
    return max(twins, key=lambda each: (each.source_id == job.replaces, posixpath.basename(each.source) == name))


def _vanished(work: Work, names: set[str]) -> set[str]:
    with suppress(StorageError):  # they may be in a bucket that this run was not set up for
        return absent(names, work.settings.source)
    return set()


def commit_sources(work: Work, shards: list[Shard], sources: Sequence[Source], names: list[Name]) -> None:
    catalogue, serial = work.catalogue, max((shard.span[1] for shard in shards), default=work.serial)
    contents, outdated = catalogue.contents_of(sources)
    work.commit(put=[*shards, *names, *catalogue.with_names(sources, names), *contents], delete=outdated, serial=serial)
