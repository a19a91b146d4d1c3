"""Sources that have only their key frames or an older extractor's rows, and the commit that puts new rows in place."""

from collections import Counter
from collections.abc import Sequence

import pyarrow.compute as pc

from flobject_scale.ingest.extract_task import Job
from flobject_scale.ingest.identity.linking import NameUpdate, Replace, commit_sources, source_ids_in
from flobject_scale.ingest.identity.versions import failure_outcome, refused_name
from flobject_scale.ingest.listing.inputs import Input, current_inputs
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
    return current_inputs(rows, work.settings.source)


def upgrade_jobs(work: Work, inputs: list[Input], refresh: bool) -> list[list[Job]]:
    """Return jobs for the inputs whose sources have only key frames or, with `refresh`, an older extractor's rows.

    They come in batches that are to run one after another. Files with the same size and first block may be copies, so
    they go in different batches: the first such file in the first batch, the second in the second, and so on.
    """
    if work.settings.extract.frames == "key" or not (refresh or work.catalogue.sources.total("from key frames")):
        return []
    labelled_ids = set(labelled_images(work.catalogue)["source_id"].to_pylist()) if refresh else set()
    names = work.catalogue.names.get_many(given.file.uri for given in inputs)
    jobs = {}
    for given in inputs:
        row = names.get(given.file.uri)
        if row and not row.refused and given.is_unchanged(row):
            jobs[row.source_id] = Job(given, row)

    batches: list[list[Job]] = []
    head_counts = Counter[str]()  # how many jobs so far have each size and first block
    for source_id, source in sorted(work.catalogue.sources.get_many(jobs).items()):
        is_outdated = refresh and source.frames and source.extractor < READER_VERSION
        if not (source.key_frames_only or is_outdated):
            continue
        job = jobs[source_id]
        # A labelled image must stay a still, even if today's extractor would read it as an animation.
        given = job.input._replace(is_still=source_id in labelled_ids)
        head = head_of(source.content)
        if head_counts[head] == len(batches):
            batches.append([])
        key = source.content if is_whole(source.content) else ""
        batches[head_counts[head]].append(job._replace(input=given, content=key))
        head_counts[head] += 1
    return batches


def upgrade(work: Work, shards: list[Shard], updates: Sequence[NameUpdate], replace: Replace) -> list[Name]:
    """Replace sources by their new extractions, under all of their names, in one commit. Returns the updates' rows.

    `shards` have the new frames, and `replace` updates the derived data. A source is kept if its new extraction is
    worse. If the store has an identical full extraction already, the old source's names are added to that one.
    """
    extracted = [(job, new) for job, new in updates if new]
    stored = work.catalogue.sources.get_many(source_ids_in(updates))
    successors: dict[str, Source] = {}  # by the old source's id
    refused = []
    unwanted = []  # new extractions whose frames are dropped again
    for job, new in extracted:
        old = stored[job.old_source_id]
        already_stored = stored.get(new.source_id)
        if not _may_replace(new, old):
            refused.append(refused_name(job, old, failure_outcome(new), new.reason))
        elif already_stored:
            successors[old.source_id] = already_stored.named((*already_stored.names, *old.names))
        else:
            successors[old.source_id] = new.named(old.names).in_place_of(old)
        if already_stored or old.source_id not in successors:
            unwanted.append(new)
    replaced = [stored[source_id] for source_id in successors]
    with work.writer.transaction():
        first_new_serial = work.serial
        # A successor may have its old source's content key, which must be free or it would be stored as a twin.
        work.commit(delete=work.catalogue.content_rows(replaced))
        commit_sources(work, shards, list(successors.values()), refused)
        drop_frames(work, unwanted)
        replace(work, replaced, successors, first_new_serial)
    return list(work.catalogue.names.get_many(update.name for update in updates).values())


def _may_replace(new: Source, old: Source) -> bool:
    """Tell whether a new extraction of the same file is at least as good as the old one.

    A clean one always is. If both are partial and of all frames, it must have frames in every piece that the old one
    has. Failing that, it must have no skipped piece, and at least as many frames.
    """
    if new.outcome == "done":
        return True
    are_both_partial = new.outcome == old.outcome == "partial" and not old.key_frames_only
    if are_both_partial and _pieces_with_frames(new).issuperset(_pieces_with_frames(old)):
        return True
    return new.outcome != "skipped" and new.frames >= old.frames


def _pieces_with_frames(source: Source) -> set[int]:
    return {receipt.piece for receipt in source.receipts if receipt.frames}
