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
from flobject_scale.store.entries import Content, Name, Outcome, Shard, Source
from flobject_scale.store.pages import Row

# Given the sources that go, the one that succeeds each by id, and the first serial of the shards that come.
Replace = Callable[[Work, Sequence[Source], Mapping[str, Source], int], None]


def add_sources(work: Work, shards: list[Shard], sources: Iterable[tuple[Job, Source]]) -> list[Name]:
    """Commit new sources, or more pieces of stored ones. Returns their names."""
    sources = list(sources)
    stored = work.catalogue.sources.get_many(source.source_id for _, source in sources)
    names = [job.input.as_name().of(source) for job, source in sources]
    rows = [*shards, *work.catalogue.with_names((source for _, source in sources), names)]
    _commit(
        work,
        rows,
        [source for _, source in sources if source.content != getattr(stored.get(source.source_id), "content", "")],
        stored,
    )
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
    stored = work.catalogue.sources.get_many(
        key for job, new in claims for key in (job.replaces, new.source_id if new else "")
    )
    sources = {new.source_id: new for _, new in claims if new} | stored
    members = {key: dict.fromkeys(source.names if key in stored else ()) for key, source in sources.items()}
    names, successors = [], dict[str, Source]()
    for job, new in claims:
        name, old = job.input.as_name(), stored.get(job.replaces)
        if old and new and not _can_replace(new, old):
            names.append(refusal(job, old, "skipped" if new.outcome == "skipped" else "quarantined", new.reason))
            continue
        if old and old != new:
            members[old.source_id].pop(name.name)
            successors |= {old.source_id: new} if new else {}
        if new:
            members[new.source_id][name.name] = None
        removed = name.model_copy(update={"outcome": "removed", "content": first_file(job.content)})
        names.append(name.of(new) if new else removed)
    gained = (key for key, own in members.items() if key in stored and own.keys() - stored[key].names)
    vanished = _vanished(work, {name for key in gained for name in members[key]} - {name.name for name in names})
    kept = [sources[key].named(name for name in own if name not in vanished) for key, own in members.items() if own]
    lost, unfit = (
        [s for key, s in sources.items() if not members[key] and (key in stored) == was] for was in (True, False)
    )
    with work.writer.transaction():
        since, rows = work.serial, [*shards, *names, *work.catalogue.with_names(kept, names)]
        _commit(work, rows, [source for source in kept if source.source_id not in stored], {})
        work.commit(delete=[Name(name=name) for name in vanished])
        drop_frames(work, unfit)
        if lost or successors:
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
    """A flawed version may replace only one that was flawed too and had no more frames, as a growing recording does."""
    is_no_worse = new.outcome == "partial" and old.outcome != "done" and new.frames >= old.frames
    return new == old or new.outcome == "done" or not old.frames or is_no_worse


def _vanished(work: Work, names: set[str]) -> set[str]:
    with suppress(StorageError):  # they may be in a bucket that this run was not set up for
        found = find_again(((name, "video", "") for name in names), work.settings.source)
        return {each.file.uri for each in found if not each.version}
    return set()


def _commit(work: Work, rows: list[Row], keyed: list[Source], earlier: Mapping[str, Source]) -> None:
    """Commit rows, and the contents of the sources that have new keys."""
    taken = work.catalogue.contents.get_many(source.content for source in keyed)
    contents = [Content(content=s.content, source_id=s.source_id) for s in keyed if s.content not in taken]
    old = [Content(content=earlier[s.source_id].content) for s in keyed if s.source_id in earlier]
    serial = max((row.span[1] for row in rows if isinstance(row, Shard)), default=work.serial)
    work.commit(put=[*rows, *contents], delete=old, serial=serial)
