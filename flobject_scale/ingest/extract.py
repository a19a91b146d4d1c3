"""The driver's part of extraction: recognise what is known, add what is new, and replace what has changed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.files.naming import exclusion
from flobject_scale.files.storage import Info
from flobject_scale.ingest.batching import TASKS_A_WORKER, batches
from flobject_scale.ingest.dispatch import Dispatcher, Wave, megabytes
from flobject_scale.ingest.extract_task import Job
from flobject_scale.ingest.identity.identifying import identify, learn_digests, learn_removed
from flobject_scale.ingest.identity.linking import NameUpdate, Replace, add_sources, link_copies, reassign
from flobject_scale.ingest.identity.versions import refused_name
from flobject_scale.ingest.listing.gone import note_gone
from flobject_scale.ingest.listing.inputs import Input, Listing, list_inputs
from flobject_scale.ingest.listing.planning import InputPlan, lost_inputs, plan_inputs, resume_jobs, undigested_sources
from flobject_scale.ingest.rewriting import merge_new_shards
from flobject_scale.ingest.tally import Intake, Standing, Tally
from flobject_scale.ingest.upgrading import outdated_inputs, upgrade, upgrade_jobs
from flobject_scale.stages.work import Work, timed
from flobject_scale.store.digests import first_file, second_file
from flobject_scale.store.entries import Name

_CHECKED_INPUTS = 4  # that each node of a cluster tries to read before it takes work

CatchUp = Callable[[Work], None] | None  # makes use of the frames so far, during a long extraction


class ExtractRequest(NamedTuple):
    """The arguments of `run` and `extract` that say what to extract."""

    sources: Sequence[str]
    exclude: Sequence[str] = ()
    retry_failed: bool = False
    refresh: bool = False  # extract again what an older extractor made: among the sources, or else anywhere


@timed("extract")
def extract_frames(work: Work, request: ExtractRequest, replace: Replace, catch_up: CatchUp = None) -> Intake:
    """List the request's inputs, extract those that are new or changed, and mark the files that have gone.

    `replace` updates the derived data when a source is replaced, and `catch_up` indexes as a long run goes on.
    Returns the run's counts. Raises `FlobjectError` if it finds that all listed inputs are unusable.
    """
    listing = _list_request(work, request)
    inputs_of_damaged_shards = lost_inputs(work, listing.inputs)
    inputs = [*listing.inputs.values(), *inputs_of_damaged_shards]
    tally = extract_inputs(work, inputs, replace, request.retry_failed, catch_up, request.refresh)
    note_gone(work, listing)
    intake = _count_listing(work, tally, listing)
    _require_usable_input(work, intake, tally.standings)
    return intake


def _count_listing(work: Work, tally: Tally, listing: Listing) -> Intake:
    """Return a run's counts, with those that are about the listing, and tell the user of removed sources in it.

    A source that was removed counts as excluded, and not as listed.
    """
    removed = sum(standing.is_removed for standing in tally.standings.values())
    if removed:
        work.progress.note(f"leaving out {removed:,} removed sources; `flobject remove --undo` lets them back in")
    intake = tally.intake
    intake.listed = len(listing.inputs) - removed
    intake.excluded = len(listing.excluded) + removed
    intake.usable = sum(standing.has_frames for name, standing in tally.standings.items() if name in listing.inputs)
    intake.passed_over = listing.passed_over.total()
    return intake


def _require_usable_input(work: Work, intake: Intake, standings: dict[str, Standing]) -> None:
    """Raise `FlobjectError` if all listed inputs have failed, and either this run tried some or the store is empty.

    Otherwise an earlier run has reported those failures, and this one can go on with the frames that the store has.
    """
    have_all_failed = intake.listed > 0 and intake.usable == 0
    is_store_empty = work.catalogue.total("frames") == 0
    if have_all_failed and (intake.processed > 0 or is_store_empty):
        name = next(name for name, standing in standings.items() if not standing.is_removed)
        raise FlobjectError(f"no input was usable; {name}: {standings[name].reason}")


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
) -> Tally:
    """Bring the store up to date with some inputs, and return what became of each.

    An input whose content is stored is only linked to that source. Of several with one unknown content, one is
    extracted, and the copies are linked afterwards. New names go first, then changed files, then upgrades.
    """
    work.some_inputs = _sample_of_files(inputs)
    plan = plan_inputs(work, inputs, retry_failed=retry_failed)
    tally = Tally(plan, work.progress, is_store_empty=not work.catalogue.total("frames"))
    ingestion = _Ingestion(work, tally, replace, catch_up)
    # Inputs that could not be found count as failures, whether or not the store has their rows already.
    if changed_rows := [row for row in plan.unreachable if plan.names.get(row.name) != row]:
        work.commit(put=changed_rows)
    tally.record(plan.unreachable)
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
    for batch in upgrade_jobs(work, [*plan.inputs, *plan.settled], refresh):
        ingestion.extract_upgrades(batch)
    if tally.has_extracted:
        merge_new_shards(work)
    return tally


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


def _without_removed_partners(work: Work, jobs: list[Job]) -> list[Job]:
    """Return the jobs, with a pair reduced to its first image if the content of its second has been removed."""
    contents = work.catalogue.contents.get_many(second_file(job.content) for job in jobs if job.input.partner)
    removed_keys = {key for key, row in contents.items() if row.is_removed}
    if not removed_keys:
        return jobs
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


class _Ingestion:
    """Carries out one run's jobs, commits their results, and keeps the tally."""

    def __init__(self, work: Work, tally: Tally, replace: Replace, catch_up: CatchUp) -> None:
        self._work = work
        self._tally = tally
        self._replace = replace
        self._catch_up = catch_up
        self._incomplete_links: dict[str, Name] = {}  # the rows of linked names whose sources were not simply done
        self._tried_ids: set[str] = set()  # of the sources that this run has worked on, and that were ever incomplete

    def link_known(self, jobs: list[Job]) -> list[Job]:
        """Point each job's name at the stored source with the same content. Returns the jobs that have none."""
        rows, unknown = link_copies(self._work, jobs, self._replace)
        self._incomplete_links |= {row.name: row for row in rows if row.outcome != "done"}
        self._tally.record_links(rows)
        return unknown

    def linked_names(self) -> list[Name]:
        """Return the rows of the names that were linked to an incomplete source which this run has not extracted."""
        rows = [row for _, row in sorted(self._incomplete_links.items())]
        return [row for row in rows if row.source_id not in self._tried_ids]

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
                    self._note_tried(wave)
                    self._tally.record(add_sources(work, wave.shards, wave.sources.values()))
                self._commit_unread(wave.unread)
                copies += wave.copies
                self._tally.stop_if_most_fail()
        self._complete_keys(dispatcher)
        return copies

    def extract_changed(self, jobs: list[Job]) -> list[Job]:
        """Extract files that have changed, and replace their old sources. Returns the jobs that were copies."""
        if not jobs:
            return []
        return self._extract_in_rounds(jobs, "extract again", tasks_a_worker=2 * TASKS_A_WORKER, commit=reassign)

    def extract_upgrades(self, jobs: list[Job]) -> None:
        """Extract in full what is outdated or only key frames. Rounds are short, as a whole corpus may be waiting."""
        self._tally.remember({job.earlier.name: job.earlier for job in jobs if job.earlier})
        self._extract_in_rounds(jobs, "upgrade", tasks_a_worker=1, commit=upgrade)

    def _extract_in_rounds(
        self, jobs: list[Job], stage: str, tasks_a_worker: int, commit: Callable[..., list[Name]]
    ) -> list[Job]:
        """Extract jobs that replace stored sources, a few tasks at a time, and call `commit` at the end of each round.

        All of a source's pieces are in one round, so it is replaced in one commit. `stage` names the progress bar, and
        `tasks_a_worker` sets the length of a round. Returns the jobs that turned out to be copies.
        """
        work = self._work
        tasks = batches(jobs, work.pool.size)
        tasks_a_round = work.pool.size * tasks_a_worker
        copies: list[Job] = []
        with work.progress.task(stage, megabytes(jobs), "MB") as advance:
            for start in range(0, len(tasks), tasks_a_round):
                round_jobs = [job for task in tasks[start : start + tasks_a_round] for job in task.jobs]
                dispatcher = Dispatcher(work, advance)
                results = Wave()
                for wave in dispatcher.waves(round_jobs):
                    results.extend(wave)
                if results.sources:
                    self._note_tried(results)
                    updates = [NameUpdate(job, source) for job, source in results.sources.values()]
                    self._tally.record(commit(work, results.shards, updates, self._replace))
                self._commit_unread(results.unread)
                copies += results.copies
                self._complete_keys(dispatcher)
        return copies

    def _note_tried(self, wave: Wave) -> None:
        self._tried_ids.update(
            source.source_id for job, source in wave.sources.values() if job.source or source.outcome != "done"
        )

    def _complete_keys(self, dispatcher: Dispatcher) -> None:
        """Hash the blocks that the decoder never read, so that each extracted source has a whole content key."""
        sources = self._work.catalogue.sources.get_many(dispatcher.digests).values()
        learn_digests(self._work, sources, dispatcher.digests)

    def _use_frames_so_far(self, work: Work) -> None:
        """Merge the small ones of the new shards, and let the later stages catch up."""
        if self._catch_up and work.catalogue.total("usable"):
            merge_new_shards(work)
            self._catch_up(work)

    def _commit_unread(self, unread: list[tuple[Job, str]]) -> None:
        """Record as skipped the inputs that could not be read, each for its reason. They keep any source they had."""
        old_sources = self._work.catalogue.sources.get_many(job.old_source_id for job, _ in unread)
        rows = [refused_name(job, old_sources.get(job.old_source_id), "skipped", reason) for job, reason in unread]
        if rows:
            self._work.commit(put=rows)
            self._tally.record(rows)
