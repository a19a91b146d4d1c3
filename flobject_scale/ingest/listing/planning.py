"""What a listing means for the store, going by names and versions alone. No file is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import pyarrow.compute as pc

from flobject_scale.errors import UnavailableError
from flobject_scale.files.storage import as_unicode, storage_for
from flobject_scale.ingest.extract_task import Job
from flobject_scale.ingest.identity.versions import refused_name
from flobject_scale.ingest.listing.inputs import Input, current_inputs
from flobject_scale.media.pieces import READER_VERSION
from flobject_scale.stages.work import Work
from flobject_scale.store.digests import is_whole
from flobject_scale.store.entries import LOST, Name, Source


@dataclass
class InputPlan:
    """A run's inputs, sorted by what has to be done with them."""

    settled: list[Input] = field(default_factory=list)  # unchanged and stored whole. The other fields leave these out
    names: dict[str, Name] = field(default_factory=dict)  # the rows that the store has for the inputs
    inputs: list[Input] = field(default_factory=list)  # with the partners that the store remembers
    unknown: list[Input] = field(default_factory=list)  # new or changed
    resumed: list[Job] = field(default_factory=list)
    unchanged: list[Name] = field(default_factory=list)
    unreachable: list[Name] = field(default_factory=list)  # and with no frames to keep
    removed: list[Input] = field(default_factory=list)


def plan_inputs(work: Work, inputs: Iterable[Input], *, retry_failed: bool) -> InputPlan:
    """Compare each input with its row of the names table, and sort it as removed, unreachable, unchanged or unknown.

    Unknown ones are new, changed, or failures to be tried again. An input that is not found but has a stored source is
    in no list, and keeps that source. The plan also gets jobs that resume unfinished sources.
    """
    plan = InputPlan()
    unsettled = {given.file.uri: given for given in map(_with_storable_names, inputs)}
    partners = [given.partner.uri for given in unsettled.values() if given.partner]
    names = work.catalogue.names
    for page in names.select([*unsettled, *partners]):
        for row in names.rows_in(page):
            if row.name in unsettled and _is_settled(unsettled[row.name], row):
                plan.settled.append(unsettled.pop(row.name))
            else:
                plan.names[row.name] = row
    plan.inputs = _with_partners(work, list(unsettled.values()), plan.names)
    for given in plan.inputs:
        row = plan.names.get(given.file.uri)
        # A banned name stays out whatever its file holds. Any other removed name stays out until its file changes.
        if row and (row.banned or (row.outcome == "removed" and given.is_unchanged(row))):
            plan.removed.append(given)
        elif not given.version:  # its file was not found
            if not (row and row.source_id):
                plan.unreachable.append(refused_name(Job(given), None, "skipped", _why_unreachable(given, work)))
        elif row and given.is_unchanged(row) and not _deserves_another_try(row, retry_failed):
            plan.unchanged.append(row)
        else:
            plan.unknown.append(given)
    plan.resumed = resume_jobs(work, plan.inputs, plan.unchanged, retry_failed)
    return plan


def _is_settled(given: Input, row: Name) -> bool:
    """Tell whether an input is unchanged, and all is done for it. Most are, so their rows are not kept in memory."""
    is_plain = row.outcome == "done" and not (row.refused or row.banned or row.partner)
    return is_plain and row.frames > 0 and given.is_unchanged(row) and is_whole(row.content)


def resume_jobs(work: Work, inputs: Iterable[Input], rows: Iterable[Name], retry_failed: bool) -> list[Job]:
    """Return a job for each of the rows' sources that has pieces left to try.

    `rows` are of the names table, and `inputs` has the listed file of each of them.
    """
    incomplete_rows = {row.name: row for row in rows if row.outcome != "done" and not row.refused}
    by_name = {given.file.uri: given for given in inputs if given.file.uri in incomplete_rows}
    incomplete = {row.source_id: by_name[name] for name, row in incomplete_rows.items()}
    jobs = []
    for source_id, source in work.catalogue.sources.get_many(incomplete).items():
        if source.key_frames_only and work.settings.extract.frames == "all":
            continue  # it has only key frames, and this run will extract all of it anew
        settled = _settled_pieces(source, retry_failed)
        if len(settled) < max(source.pieces, 1):  # a file that could not be opened has 0 pieces
            jobs.append(Job(incomplete[source_id], source=source, settled_pieces=settled))
    return jobs


def undigested_sources(work: Work, plan: InputPlan) -> list[Source]:
    """Return the unchanged sources whose content keys are partial, and that only need hashing.

    One that is resumed, or has only key frames, gets its key when it is extracted.
    """
    partial_ids = {row.source_id for row in plan.unchanged if row.frames and not is_whole(row.content)}
    resumed_ids = {job.source.source_id for job in plan.resumed if job.source}
    sources = work.catalogue.sources.get_many(partial_ids - resumed_ids).values()
    return [source for source in sources if not source.key_frames_only]


def lost_inputs(work: Work, listed: Mapping[str, Input]) -> list[Input]:
    """Return the unlisted inputs whose frames were in a damaged shard. Any run extracts them again."""
    rows = [row for row in work.catalogue.troubles.where(pc.field("reason") == LOST) if row.name not in listed]
    return current_inputs(rows, work.settings.source)


def _with_partners(work: Work, inputs: list[Input], names: Mapping[str, Name]) -> list[Input]:
    """Return the inputs, with the second image put back on each that the store has as the first of a pair.

    A pair thus stays a pair when a later run lists only its folder. A CSV list that gives another partner, or none,
    overrides that. A second image that was removed by name is taken off any pair.
    """
    if not names:
        return inputs
    stored_pairs = []
    for given in inputs:
        row = names.get(given.file.uri)
        if row and row.partner and row.frames and not (given.partner or given.is_still):
            stored_pairs.append(row)
    pairs = {pair.file.uri: pair for pair in current_inputs(stored_pairs, work.settings.source)}
    banned = {name for name, row in names.items() if row.banned}
    result = []
    for given in inputs:
        given = pairs.get(given.file.uri, given)
        if given.partner and given.partner.uri in banned:
            given = given._replace(partner=None)
        result.append(given)
    return result


def _deserves_another_try(row: Name, retry_failed: bool) -> bool:
    """Tell whether an unchanged file that gave no source should be extracted again, as if it were new."""
    has_source = row.source_id and not row.refused
    return not has_source and (row.outcome == "skipped" or retry_failed or row.extractor < READER_VERSION)


def _settled_pieces(source: Source, retry_failed: bool) -> frozenset[int]:
    """Return the numbers of a source's pieces that need no further attempt at extraction.

    A skipped piece is always tried again. A quarantined one is tried again with `retry_failed`, or if an older
    extractor quarantined it. Any other piece with a receipt is settled.
    """
    settled = set()
    is_all_quarantined = source.outcome == "quarantined"
    for receipt in source.receipts:
        is_quarantined = is_all_quarantined or receipt.outcome == "quarantined"
        is_retried = is_quarantined and (retry_failed or receipt.extractor < READER_VERSION)
        if receipt.outcome != "skipped" and not is_retried:
            settled.add(receipt.piece)
    return frozenset(settled)


def _with_storable_names(given: Input) -> Input:
    """Return an input as it is if its names are UTF-8. Otherwise escape them, and mark it as not found."""
    both_names = given.file.uri + given.partner.uri if given.partner else given.file.uri
    if as_unicode(both_names) == both_names:
        return given
    files = [file._replace(uri=as_unicode(file.uri), version="") for file in given.files]
    return Input(files[0], given.kind, files[1] if given.partner else None)


def _why_unreachable(given: Input, work: Work) -> str:
    """Return the reason for an input that could not be found, by trying to read it."""
    if any("\\x" in file.uri for file in given.files):  # `_with_storable_names` has escaped its invalid bytes
        return "its name is not UTF-8; rename it"
    file = next(file for file in given.files if not file.version)
    try:
        storage_for(file.uri, work.settings.source).read(file.uri, 0, 1)
    except UnavailableError as error:
        return str(error)
    return f"{file.uri} is not an ordinary file"
