"""The driver's part of extraction: recognise what is known, add what is new, and replace what has changed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from flobject_scale import metrics
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.files.naming import exclusion
from flobject_scale.files.storage import Info
from flobject_scale.ingest.dispatch import TASKS_A_WORKER, Dispatcher, Wave, batches, megabytes
from flobject_scale.ingest.extract_task import Job
from flobject_scale.ingest.identity.identifying import identify, learn_digests, learn_removed
from flobject_scale.ingest.identity.linking import NameUpdate, Replace, add_sources, link_copies, reassign
from flobject_scale.ingest.identity.versions import refused_name
from flobject_scale.ingest.listing.gone import note_gone
from flobject_scale.ingest.listing.inputs import Input, Listing, list_inputs
from flobject_scale.ingest.listing.planning import InputPlan, lost_inputs, plan_inputs, resume_jobs, undigested_sources
from flobject_scale.ingest.rewriting import merge_shards
from flobject_scale.ingest.upgrading import outdated_inputs, upgrade, upgrade_jobs
from flobject_scale.stages.work import Work, timed
from flobject_scale.store.digests import first_file, second_file
from flobject_scale.store.entries import Name

_MAX_NOTES = 20  # failures that are reported one by one
_CHECKED_INPUTS = 4  # that each node of a cluster tries to read before it takes work
# A run is stopped if most inputs fail, once it has tried a tenth of them, within these bounds.
_LEAST_TRIED = 50
_MOST_TRIED = 5000

CatchUp = Callable[[Work], None] | None  # makes use of the frames so far, while a long extraction pauses


@dataclass
class Intake:
    """What one run did with the inputs that it was given."""

    listed: int = 0
    processed: int = 0
    failed: int = 0  # of those processed
    usable: int = 0  # of those listed, now or from before
    excluded: int = 0  # by `--exclude`, or by an earlier `remove`
    passed_over: int = 0  # files that are neither video nor image
    recognised: int = 0  # new or changed files whose contents were known, and were not decoded
    new: int = 0  # files whose name or contents the store had not seen
    new_failed: int = 0  # of those, the ones that gave no frames

    @property
    def has_only_failures(self) -> bool:
        """Whether there were new files and none gave a frame, which is when `run` and `extract` exit with 1."""
        return 0 < self.new == self.new_failed


class ExtractRequest(NamedTuple):
    """The arguments of `run` and `extract` that say what to extract."""

    sources: Sequence[str]
    exclude: Sequence[str] = ()
    retry_failed: bool = False
    refresh: bool = False  # extract again what an older extractor made: among the sources, or else anywhere


@timed("extract")
def extract_frames(work: Work, request: ExtractRequest, replace: Replace, catch_up: CatchUp = None) -> Intake:
    """List the request's inputs, extract those that are new or changed, and mark the files that have gone.

    `replace` updates the derived data when a source is replaced, and `catch_up` indexes during a long run's pauses.
    Returns the run's counts. Raises `FlobjectError` if it finds that all listed inputs are unusable.
    """
    listing = _list_request(work, request)
    inputs_of_damaged_shards = lost_inputs(work, listing.inputs)
    inputs = [*listing.inputs.values(), *inputs_of_damaged_shards]
    names, intake = extract_inputs(work, inputs, replace, request.retry_failed, catch_up, request.refresh)
    note_gone(work, listing)
    _count_listing(work, intake, listing, names)
    _require_usable_input(work, intake, names)
    return intake


def _count_listing(work: Work, intake: Intake, listing: Listing, names: dict[str, Name]) -> None:
    """Fill in the counts of `intake` that are about the listing, and tell the user of removed sources in it.

    `names` has the inputs' rows after extraction. A source that was removed counts as excluded, and not as listed.
    """
    removed = sum(row.outcome == "removed" for row in names.values())
    if removed:
        work.progress.note(f"leaving out {removed:,} removed sources; `flobject remove --undo` lets them back in")
    intake.listed = len(listing.inputs) - removed
    intake.excluded = len(listing.excluded) + removed
    intake.usable = sum(bool(row.frames) for name, row in names.items() if name in listing.inputs)
    intake.passed_over = listing.passed_over.total()


def _require_usable_input(work: Work, intake: Intake, names: dict[str, Name]) -> None:
    """Raise `FlobjectError` if all listed inputs have failed, and either this run tried some or the store is empty.

    Otherwise an earlier run has reported those failures, and this one can go on with the frames that the store has.
    """
    have_all_failed = intake.listed > 0 and intake.usable == 0
    is_store_empty = work.catalogue.total("frames") == 0
    if have_all_failed and (intake.processed > 0 or is_store_empty):
        example = next(row for row in names.values() if row.outcome != "removed")
        raise FlobjectError(f"no input was usable; {example.name}: {example.reason}")


def _list_request(work: Work, request: ExtractRequest) -> Listing:
    """Return the inputs that a request names. `--refresh` alone means all that an older extractor made."""
    if request.refresh and work.settings.extract.frames == "key":
        raise UsageError("--refresh extracts in full; leave out extract.frames=key")
    if request.refresh and not request.sources:
        is_excluded = exclusion(request.exclude, "")
        listing = Listing({given.file.uri: given for given in outdated_inputs(work) if not is_excluded(given.file.uri)})
    else:
        listing = list_inputs(request.sources, work.settings.source, store=work.folder.uri, exclude=request.exclude)
    if not listing.inputs and not work.state.length:
        raise FlobjectError("--exclude leaves no input; narrow it")
    return listing


def extract_inputs(
    work: Work,
    inputs: list[Input],
    replace: Replace,
    retry_failed: bool = False,
    catch_up: CatchUp = None,
    refresh: bool = False,
) -> tuple[dict[str, Name], Intake]:
    """Bring the store up to date with some inputs. Returns their rows of the names table, and what was done.

    An input whose content is stored is only linked to that source. Of several with one unknown content, one is
    extracted, and the copies are linked afterwards. New names go first, then changed files, then upgrades.
    """
    work.some_inputs = _sample_of_files(inputs)
    plan = plan_inputs(work, inputs, retry_failed=retry_failed)
    ingestion = _Ingestion(work, plan, replace, catch_up)
    ingestion.commit_unreachable(plan.unreachable)
    _learn_missing_keys(work, plan)
    jobs = _without_removed_partners(work, identify(work, plan.unknown, plan.names))

    # New names come first. If a file was moved and another took its path, its source must get the new name before it
    # loses the old one, or it would be deleted.
    jobs_of_new_names = [job for job in jobs if not job.old_source_id]
    new, copies = _split_off_copies(ingestion.link_known(jobs_of_new_names))
    copies += ingestion.extract_new([*plan.resumed, *new])

    jobs_of_changed_files = [job for job in jobs if job.old_source_id]
    changed, copies = _split_off_copies(ingestion.link_known([*copies, *jobs_of_changed_files]))
    copies += ingestion.extract_changed(changed)
    # A copy finds no source to link to if the file that it repeats was refused. It is then extracted itself.
    ingestion.extract_changed(ingestion.link_known(copies))

    # A name may have been linked to a source that an earlier run left unfinished.
    ingestion.extract_new(resume_jobs(work, (job.input for job in jobs), ingestion.linked_names(), retry_failed))
    for batch in upgrade_jobs(work, plan.inputs, plan.names | ingestion.names, refresh):
        ingestion.extract_upgrades(batch)
    if ingestion.intake.processed > ingestion.intake.failed:
        _merge_new_shards(work)

    listed = {given.file.uri for given in inputs}
    earlier_rows = {name: row for name, row in plan.names.items() if name in listed}
    return earlier_rows | ingestion.names, ingestion.intake


def _sample_of_files(inputs: list[Input]) -> list[Info]:
    """Return a few files that exist and are not empty, evenly spread over the inputs."""
    files = [given.file for given in inputs if given.file.version and given.file.size]
    step = max(len(files) // _CHECKED_INPUTS, 1)
    return files[::step][:_CHECKED_INPUTS]


def _learn_missing_keys(work: Work, plan: InputPlan) -> None:
    """Hash the listed files, stored or removed, whose content keys the store lacks."""
    learn_digests(work, undigested_sources(work, plan))
    unhashed = [given for given in plan.removed if given.version and not plan.names[given.file.uri].content]
    learn_removed(work, unhashed, plan.names)


def _merge_new_shards(work: Work) -> None:
    """Merge the small shards at the end of the store that no encoder has seen yet."""
    newest_first = list(takewhile(lambda shard: not shard.features, work.catalogue.shards.backwards()))
    merge_shards(work, reversed(newest_first))


def _without_removed_partners(work: Work, jobs: list[Job]) -> list[Job]:
    """Return the jobs, with a pair reduced to its first image if the content of its second has been removed."""
    contents = work.catalogue.contents.get_many(second_file(job.content) for job in jobs)
    removed_keys = {key for key, row in contents.items() if row.is_removed}
    result = []
    for job in jobs:
        if second_file(job.content) in removed_keys:
            job = job._replace(content=first_file(job.content), input=job.input._replace(partner=None))
        result.append(job)
    return result


def _split_off_copies(jobs: list[Job]) -> tuple[list[Job], list[Job]]:
    """Return one job for each content, which is the first by name, and then the jobs that repeat those contents."""
    by_content: dict[str, Job] = {}
    copies = []
    for job in sorted(jobs, key=lambda job: job.input.file.uri):
        key = job.content or job.input.file.uri  # one that has not been hashed counts as unique
        if key in by_content:
            copies.append(job)
        else:
            by_content[key] = job
    return list(by_content.values()), copies


def _is_new(row: Name, earlier: Name | None) -> bool:
    """Tell whether a name's file is new or changed, from its row now and its row before this run.

    A file that was only touched, tried again or extracted again is not. One that has just been refused is.
    """
    if row.outcome == "removed":
        return False
    if earlier is None or (row.refused and not earlier.refused):
        return True
    has_same_contents = row.source_id and row.source_id == earlier.source_id and not row.refused
    return row.version != earlier.version and not has_same_contents


class _Ingestion:
    """Carries out one run's jobs and commits their results. It reports failures, and stops if most inputs fail."""

    def __init__(self, work: Work, plan: InputPlan, replace: Replace, catch_up: CatchUp) -> None:
        """Start a run's counts, and choose the names whose failures can stop it early."""
        self._work = work
        self._replace = replace
        self._catch_up = catch_up
        self._earlier_rows = dict(plan.names)
        self.names: dict[str, Name] = {}  # the rows that this run has written
        self._processed_names: set[str] = set()
        self._failed_names: set[str] = set()
        self._linked_names: set[str] = set()
        self._extracted_ids: set[str] = set()
        self._note_count = 0

        # The failure rate is measured on these names. Once the store has frames, known failures are left out,
        # since they are tried on every run and say nothing about this one.
        self._watched = {given.file.uri for given in plan.unknown}
        self._watched |= {job.input.file.uri for job in plan.resumed}
        self._watched |= {row.name for row in plan.unreachable}
        if work.catalogue.total("frames"):
            self._watched -= plan.names.keys()
        self._watched_tried: set[str] = set()
        self._watched_failed: set[str] = set()

    @property
    def intake(self) -> Intake:
        """The counts of what this run has done so far."""
        only_linked = [row for name, row in self.names.items() if name not in self._processed_names]
        new_names = {name for name, row in self.names.items() if _is_new(row, self._earlier_rows.get(name))}
        return Intake(
            processed=len(self._processed_names),
            failed=len(self._failed_names),
            recognised=sum(row.outcome != "removed" for row in only_linked),
            new=len(new_names),
            new_failed=len(new_names & self._failed_names),
        )

    def commit_unreachable(self, rows: list[Name]) -> None:
        """Count the inputs that could not be found as failures, and commit the rows that the store does not have."""
        changed = [row for row in rows if self._earlier_rows.get(row.name) != row]
        if changed:
            self._work.commit(put=changed)
        self._record(rows)

    def link_known(self, jobs: list[Job]) -> list[Job]:
        """Point each job's name at the stored source with the same content. Returns the jobs that have none."""
        rows, unknown = link_copies(self._work, jobs, self._replace)
        self.names |= {row.name: row for row in rows}
        self._linked_names |= {row.name for row in rows}
        self._record(row for row in rows if row.refused or row.outcome == "quarantined")
        return unknown

    def linked_names(self) -> list[Name]:
        """Return the rows of the names that were linked to a source which this run has not extracted."""
        rows = [self.names[name] for name in sorted(self._linked_names)]
        return [row for row in rows if row.source_id not in self._extracted_ids]

    def extract_new(self, jobs: list[Job]) -> list[Job]:
        """Extract new or unfinished sources, and commit pieces as they come. Returns the jobs that were copies."""
        if not jobs:
            return []
        work = self._work
        copies: list[Job] = []
        with work.progress.task("extract", megabytes(jobs), "MB") as advance:
            dispatcher = Dispatcher(work, advance)
            for wave in dispatcher.waves(jobs, self._use_frames_so_far if self._catch_up else None):
                if wave.sources:
                    self._extracted_ids |= wave.sources.keys()
                    self._record(add_sources(work, wave.shards, wave.sources.values()))
                self._commit_unread(wave.unread)
                copies += wave.copies
                self._stop_if_most_fail()
        self._complete_keys(dispatcher)
        return copies

    def extract_changed(self, jobs: list[Job]) -> list[Job]:
        """Extract files that have changed, and replace their old sources. Returns the jobs that were copies."""
        if not jobs:
            return []
        return self._extract_in_rounds(jobs, "extract again", tasks_a_worker=2 * TASKS_A_WORKER, commit=reassign)

    def extract_upgrades(self, jobs: list[Job]) -> None:
        """Extract in full what is outdated or only key frames. Rounds are short, as a whole corpus may be waiting."""
        self._extract_in_rounds(jobs, "upgrade", tasks_a_worker=1, commit=upgrade)

    def _extract_in_rounds(
        self, jobs: list[Job], stage: str, tasks_a_worker: int, commit: Callable[..., list[Name]]
    ) -> list[Job]:
        """Extract jobs that replace stored sources, a few tasks at a time, and call `commit` at the end of each round.

        All of a source's pieces are in one round, so it is replaced in one commit. `stage` names the progress bar, and
        `tasks_a_worker` sets the length of a round. Returns the jobs that turned out to be copies.
        """
        work = self._work
        tasks = batches(jobs, work.pool.size * TASKS_A_WORKER)
        tasks_a_round = work.pool.size * tasks_a_worker
        copies: list[Job] = []
        with work.progress.task(stage, megabytes(jobs), "MB") as advance:
            for start in range(0, len(tasks), tasks_a_round):
                round_jobs = [job for task in tasks[start : start + tasks_a_round] for job in task]
                dispatcher = Dispatcher(work, advance)
                results = Wave()
                for wave in dispatcher.waves(round_jobs):
                    results.extend(wave)
                if results.sources:
                    self._extracted_ids |= results.sources.keys()
                    updates = [NameUpdate(job, source) for job, source in results.sources.values()]
                    self._record(commit(work, results.shards, updates, self._replace))
                self._commit_unread(results.unread)
                copies += results.copies
                self._complete_keys(dispatcher)
        return copies

    def _complete_keys(self, dispatcher: Dispatcher) -> None:
        """Hash the blocks that the decoder never read, so that each extracted source has a whole content key."""
        sources = self._work.catalogue.sources.get_many(dispatcher.digests).values()
        learn_digests(self._work, sources, dispatcher.digests)

    def _record(self, rows: Iterable[Name]) -> None:
        """Count names as processed, and as failed or not. A reason that is new in this run is reported.

        The watched names are counted separately: their failure rate decides whether the run stops early.
        """
        for row in rows:
            before = self.names.get(row.name)
            self.names[row.name] = row
            self._processed_names.add(row.name)
            is_watched = row.name in self._watched
            if is_watched:
                self._watched_tried.add(row.name)
            if row.refused or not row.frames:
                self._failed_names.add(row.name)
                if is_watched:
                    self._watched_failed.add(row.name)
            else:  # a later piece may have succeeded where the first did not
                self._failed_names.discard(row.name)
                self._watched_failed.discard(row.name)
            if row.reason and (before is None or row.reason != before.reason):
                self._report(row)
        metrics.INPUTS_PROCESSED.set(len(self._processed_names))
        metrics.INPUTS_FAILED.set(len(self._failed_names))

    def _report(self, row: Name) -> None:
        """Print why an input failed. After a few, print once where to find the rest."""
        self._note_count += 1
        if self._note_count <= _MAX_NOTES:
            self._work.progress.warn(f"{row.outcome} {row.name}: {row.reason}", source=row.name)
        elif self._note_count == _MAX_NOTES + 1:
            self._work.progress.note("`flobject status` lists further failures")

    def _use_frames_so_far(self, work: Work) -> None:
        """While extraction pauses, merge the new shards and let the later stages catch up."""
        if self._catch_up and work.catalogue.total("usable"):
            _merge_new_shards(work)
            self._catch_up(work)

    def _commit_unread(self, unread: list[tuple[Job, str]]) -> None:
        """Record as skipped the inputs that could not be read, each for its reason. They keep any source they had."""
        old_sources = self._work.catalogue.sources.get_many(job.old_source_id for job, _ in unread)
        rows = [refused_name(job, old_sources.get(job.old_source_id), "skipped", reason) for job, reason in unread]
        if rows:
            self._work.commit(put=rows)
            self._record(rows)

    def _stop_if_most_fail(self) -> None:
        """Raise if more than half of a fair sample of the inputs has failed, and there are more to come."""
        tried = len(self._watched_tried)
        failed = len(self._watched_failed)
        fair_sample = min(max(_LEAST_TRIED, len(self._watched) // 10), _MOST_TRIED)  # a tenth, within bounds
        if fair_sample <= tried < len(self._watched) and failed > tried / 2:
            example = self.names[min(self._watched_failed)]
            raise FlobjectError(
                f"stopped, because {failed:,} of the first {tried:,} inputs failed, such as {example.name}: "
                f"{example.reason}; mend or --exclude them, and run again to go on"
            )
