"""What a listing means for the store, going by names and versions alone. No file is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import pyarrow.compute as pc

from flobject_scale.errors import UnavailableError
from flobject_scale.files.storage import as_unicode, storage_for
from flobject_scale.ingest.extract_task import Job
from flobject_scale.ingest.identity.versions import refusal
from flobject_scale.ingest.listing.inputs import Input, find_again
from flobject_scale.media.pieces import READER_VERSION
from flobject_scale.stages.work import Work
from flobject_scale.store.digests import is_whole
from flobject_scale.store.entries import LOST, Name, Source


@dataclass
class Plan:
    names: dict[str, Name]  # the rows that the store has for the inputs
    inputs: list[Input] = field(default_factory=list)  # with the partners that the store remembers
    unknown: list[Input] = field(default_factory=list)  # new or changed
    resumed: list[Job] = field(default_factory=list)
    unchanged: list[Name] = field(default_factory=list)
    unreachable: list[Name] = field(default_factory=list)  # and with no frames to keep
    removed: list[Input] = field(default_factory=list)


def plan_inputs(work: Work, inputs: Iterable[Input], *, retry_failed: bool) -> Plan:
    inputs = list(map(_storable, inputs))
    uris = [file.uri for each in inputs for file in each.files]
    plan = Plan(work.catalogue.names.get_many(uris))
    plan.inputs = _with_partners(work, inputs, plan.names)
    for each in plan.inputs:
        row = plan.names.get(each.file.uri)
        if row and (row.banned or (row.outcome == "removed" and each.is_as(row))):
            plan.removed.append(each)
        elif not each.version:
            if not (row and row.source_id):
                plan.unreachable.append(refusal(Job(each), None, "skipped", _why_unreachable(each, work)))
        elif row and each.is_as(row) and not _deserves_another_try(row, retry_failed):
            plan.unchanged.append(row)
        else:
            plan.unknown.append(each)
    plan.resumed = unfinished(work, plan.inputs, plan.unchanged, retry_failed)
    return plan


def unfinished(work: Work, inputs: Iterable[Input], rows: Iterable[Name], retry_failed: bool) -> list[Job]:
    """Return a job for each of the rows' sources that has pieces left to try."""
    by_name, jobs = {each.file.uri: each for each in inputs}, []
    failed = {row.source_id: by_name[row.name] for row in rows if row.outcome != "done" and not row.refused}
    for key, source in work.catalogue.sources.get_many(failed).items():
        if source.key_frames_only and work.settings.extract.frames == "all":
            continue  # it is to be upgraded
        if (settled := _settled(source, retry_failed)) is not None:
            jobs.append(Job(failed[key], source=source, settled=settled))
    return jobs


def undigested(work: Work, plan: Plan) -> Iterable[Source]:
    lacking = (row.source_id for row in plan.unchanged if row.frames and not is_whole(row.content))
    resumed = {job.source.source_id for job in plan.resumed if job.source}
    return [
        each for each in work.catalogue.sources.get_many(set(lacking) - resumed).values() if not each.key_frames_only
    ]


def lost_inputs(work: Work, listed: Mapping[str, Input]) -> list[Input]:
    """Return the sources whose frames were in a damaged file. They come back even if a run does not name them."""
    rows = (row for row in work.catalogue.troubles.where(pc.field("reason") == LOST) if row.name not in listed)
    return list(find_again(((row.name, row.kind, row.partner) for row in rows), work.settings.source))


def _with_partners(work: Work, inputs: list[Input], names: Mapping[str, Name]) -> list[Input]:
    """Return them with the partners that the store remembers, unless a list says otherwise or those were removed."""
    paired = [
        (row.name, row.kind, row.partner)
        for each in inputs
        if not (each.partner or each.is_still) and (row := names.get(each.file.uri)) and row.partner and row.frames
    ]
    again = {each.file.uri: each for each in find_again(paired, work.settings.source)}
    banned = {name for name, row in names.items() if row.banned}
    inputs = [again.get(each.file.uri, each) for each in inputs]
    return [each._replace(partner=None) if each.partner and each.partner.uri in banned else each for each in inputs]


def _deserves_another_try(row: Name, retry_failed: bool) -> bool:
    """Tell whether a version that has no source of its own is to be taken as new."""
    has_source = row.source_id and not row.refused
    return not has_source and (row.outcome == "skipped" or retry_failed or row.extractor < READER_VERSION)


def _settled(source: Source, retry_failed: bool) -> frozenset[int] | None:
    """Return the pieces to leave alone, or None if that is all. A later reader gets one try at those that failed."""
    settled = frozenset(
        receipt.piece
        for receipt in source.receipts
        if receipt.outcome != "skipped"
        and not (
            (receipt.outcome == "quarantined" or source.outcome == "quarantined")
            and (retry_failed or receipt.extractor < READER_VERSION)
        )
    )
    return None if len(settled) >= max(source.pieces, 1) else settled


def _storable(source: Input) -> Input:
    """Return it as unreachable, under an escaped spelling, if its name is not UTF-8."""
    if all(as_unicode(file.uri) == file.uri for file in source.files):
        return source
    first, *second = (file._replace(uri=as_unicode(file.uri), version="") for file in source.files)
    return Input(first, source.kind, next(iter(second), None))


def _why_unreachable(source: Input, work: Work) -> str:
    if any("\\x" in file.uri for file in source.files):
        return "its name is not UTF-8; rename it"
    file = next(file for file in source.files if not file.version)
    try:
        storage_for(file.uri, work.settings.source).read(file.uri, 0, 1)
    except UnavailableError as error:
        return str(error)
    return f"{file.uri} is not an ordinary file"
