"""Sources that have only their key frames or an older extractor's rows, and the commit that puts new rows in place."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import pyarrow.compute as pc

from flobject_scale.ingest.extract_task import Job
from flobject_scale.ingest.identity.linking import Claim, Replace, commit_sources
from flobject_scale.ingest.identity.versions import refusal
from flobject_scale.ingest.listing.inputs import Input, find_again
from flobject_scale.ingest.rewriting import drop_frames
from flobject_scale.media.pieces import READER_VERSION
from flobject_scale.stages.work import Work
from flobject_scale.store.digests import head_of, is_whole
from flobject_scale.store.entries import Name, Shard, Source
from flobject_scale.store.label_tables import labelled_images


def outdated_inputs(work: Work) -> list[Input]:
    """Return the files, as they are now, of all sources that an older extractor made."""
    sources = work.catalogue.sources.where((pc.field("extractor") < READER_VERSION) & (pc.field("frames") > 0))
    rows = work.catalogue.names.get_many(name for source in sources for name in source.names).values()
    return list(find_again(((row.name, row.kind, row.partner) for row in rows), work.settings.source))


def upgrades(work: Work, inputs: Iterable[Input], names: Mapping[str, Name], refresh: bool) -> Iterator[list[Job]]:
    """Yield jobs for the inputs' sources that have only key frames, or are outdated. No two in a list can be copies."""
    if work.settings.extract.frames == "key" or not (refresh or work.catalogue.sources.total("from key frames")):
        return
    labelled = set(labelled_images(work.catalogue)["source_id"].to_pylist()) if refresh else ()
    rows = ((each, names.get(each.file.uri)) for each in inputs)
    jobs = {row.source_id: Job(each, row) for each, row in rows if row and not row.refused and each.is_as(row)}
    lists: list[dict[str, Job]] = []
    for key, source in sorted(work.catalogue.sources.get_many(jobs).items()):
        if source.key_frames_only or (refresh and source.frames and source.extractor < READER_VERSION):
            head = head_of(source.content)
            if all(head in each for each in lists):
                lists.append({})
            free = next(each for each in lists if head not in each)
            given = jobs[key].input._replace(is_still=key in labelled)  # even if it turns out to be an animation
            free[head] = jobs[key]._replace(input=given, content=source.content if is_whole(source.content) else "")
    yield from (list(each.values()) for each in lists)


def upgrade(work: Work, shards: list[Shard], claims: Sequence[Claim], replace: Replace) -> list[Name]:
    """Give all names of each claim's earlier source the new one, in one commit. Returns the claimants' rows."""
    extracted = [(job, new) for job, new in claims if new]
    stored = work.catalogue.sources.get_many(key for job, new in extracted for key in (job.replaces, new.source_id))
    successors, refused, unwanted = {}, [], []
    for job, new in extracted:
        old, twin = stored[job.replaces], stored.get(new.source_id)
        if _is_fit(new, old):
            successors[old.source_id] = twin.named((*twin.names, *old.names)) if twin else new.named(old.names)
        else:
            refused.append(refusal(job, old, "skipped" if new.outcome == "skipped" else "quarantined", new.reason))
        if twin or old.source_id not in successors:
            unwanted.append(new)
    lost = [stored[key] for key in successors]
    with work.writer.transaction():
        since = work.serial
        work.commit(delete=work.catalogue.content_rows(lost))  # or each successor would be taken for a twin
        commit_sources(work, shards, list(successors.values()), refused)
        drop_frames(work, unwanted)
        replace(work, lost, successors, since)
    return list(work.catalogue.names.get_many(claim.name for claim in claims).values())


def _is_fit(new: Source, old: Source) -> bool:
    """Damage that is known, or that only full decoding meets, is no reason to keep old rows unless more is lost."""
    pieces = [{receipt.piece for receipt in each.receipts if receipt.frames} for each in (new, old)]
    is_as_flawed = new.outcome == old.outcome == "partial" and pieces[0] >= pieces[1] and not old.key_frames_only
    return new.outcome == "done" or is_as_flawed or (new.outcome != "skipped" and new.frames >= old.frames)
