"""Which source each name has. A source that loses its last name goes in the commit that gives the name another."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from flobject_scale.cluster.work import Work
from flobject_scale.errors import StorageError
from flobject_scale.ingest.digests import first_file
from flobject_scale.ingest.extract_task import Job
from flobject_scale.ingest.inputs import find_again
from flobject_scale.ingest.rewriting import drop_frames
from flobject_scale.media.pieces import READER_VERSION
from flobject_scale.store.entries import Name, Outcome, Shard, Source

# Given the sources that go, the one that succeeds each by id, and the first serial of the shards that come.
Replace = Callable[[Work, Sequence[Source], Mapping[str, Source], int], None]


def add_sources(work: Work, shards: list[Shard], extracted: Iterable[tuple[Job, Source]]) -> list[Name]:
    """Commit new sources, or more pieces of stored ones. Returns their names."""
    jobs, sources = zip(*extracted, strict=True)
    names = [job.input.as_name().of(source) for job, source in zip(jobs, sources, strict=True)]
    _commit(work, shards, sources, names)
    return names


def link_copies(work: Work, jobs: Sequence[Job], replace: Replace) -> tuple[list[Name], list[Job]]:
    """Give each input whose content is known the source that has it. Returns their names, and the other jobs."""
    contents = work.catalogue.contents.get_many(key for job in jobs for key in (job.content, first_file(job.content)))
    sources = work.catalogue.sources.get_many(row.source_id for row in contents.values())
    claims: list[tuple[Job, Source | None]] = []
    rest = []
    for job in jobs:
        if first_file(job.content) in contents and not contents[first_file(job.content)].source_id:
            claims.append((job, None))
        elif job.content in contents:
            claims.append((job, sources[contents[job.content].source_id]))
        else:
            rest.append(job)
    return reassign(work, [], claims, replace) if claims else [], rest


def reassign(
    work: Work, shards: list[Shard], claims: Sequence[tuple[Job, Source | None]], replace: Replace
) -> list[Name]:
    """Give names other sources, stored or in these shards, if those are fit for it. None is a removed content."""
    involved = (key for job, new in claims for key in (job.replaces, new.source_id if new else ""))
    stored = work.catalogue.sources.get_many(involved)
    arriving = {new.source_id: new for _, new in claims if new and new.source_id not in stored}
    members = {key: dict.fromkeys(source.names if key in stored else ()) for key, source in (stored | arriving).items()}
    names, successors = [], dict[str, Source]()
    for job, new in claims:
        name, old = job.input.as_name(), stored.get(job.replaces)
        if old and new and not _can_replace(new, old):
            names.append(refusal(job, old, "skipped" if new.outcome == "skipped" else "quarantined", new.reason))
            continue
        if old and old != new:
            del members[old.source_id][name.name]
            successors |= {old.source_id: new} if new else {}
        if new:
            members[new.source_id][name.name] = None
            names.append(name.of(new))
        else:
            names.append(name.model_copy(update={"outcome": "removed", "content": first_file(job.content)}))

    # A source with a new name may have moved, and then its other names are stale.
    renamed = (source for key, source in stored.items() if members[key].keys() - source.names)
    claimed = {name.name for name in names}
    vanished = _vanished(work, {name for source in renamed for name in source.names} - claimed)
    kept = [
        source.named(name for name in members[key] if name not in vanished)
        for key, source in (stored | arriving).items()
        if members[key]
    ]
    with work.writer.transaction():
        since = work.serial
        _commit(work, shards, kept, names)
        work.commit(delete=[Name(name=name) for name in vanished])
        drop_frames(work, [source for key, source in arriving.items() if not members[key]])
        if (lost := [source for key, source in stored.items() if not members[key]]) or successors:
            replace(work, lost, successors, since)
    return names


def refusal(job: Job, old: Source | None, outcome: Outcome, reason: str) -> Name:
    """Return the row of a name whose file gave nothing. It keeps the source that it had."""
    if old and old.frames:
        reason = f"it keeps the frames of its earlier version, as the new one is unusable: {reason}"
    verdict = {"outcome": outcome, "reason": reason, "extractor": READER_VERSION, "refused": bool(old)}
    name = job.input.as_name().model_copy(update=verdict)
    return name.of(old) if old else name


def _can_replace(new: Source, old: Source) -> bool:
    """Tell whether a version is whole, or flawed like the last and no shorter, as a growing recording is."""
    is_no_worse = new.outcome == "partial" and old.outcome != "done" and new.frames >= old.frames
    return new == old or new.outcome == "done" or not old.frames or is_no_worse


def _vanished(work: Work, names: set[str]) -> set[str]:
    with suppress(StorageError):  # they may be in a bucket that this run was not set up for
        found = find_again(((name, "video", "") for name in names), work.settings.source)
        return {each.file.uri for each in found if not each.version}
    return set()


def _commit(work: Work, shards: list[Shard], sources: Sequence[Source], names: list[Name]) -> None:
    catalogue, serial = work.catalogue, max((shard.span[1] for shard in shards), default=work.serial)
    contents, outdated = catalogue.contents_of(sources)
    work.commit(put=[*shards, *names, *catalogue.with_names(sources, names), *contents], delete=outdated, serial=serial)
