"""The driver's part of extraction: recognise what is known, add what is new, and replace what has changed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.files.naming import exclusion
from flobject_scale.ingest.dispatch import TASKS_A_WORKER, Dispatcher, batches, megabytes
from flobject_scale.ingest.extract_task import Job
from flobject_scale.ingest.identity.identifying import identified, learn_digests, learn_removed
from flobject_scale.ingest.identity.linking import Claim, Replace, add_sources, link_copies, reassign
from flobject_scale.ingest.identity.versions import refusal
from flobject_scale.ingest.listing.gone import note_gone
from flobject_scale.ingest.listing.inputs import Input, Listing, list_inputs
from flobject_scale.ingest.listing.planning import Plan, lost_inputs, plan_inputs, undigested, unfinished
from flobject_scale.ingest.rewriting import merge_shards
from flobject_scale.ingest.upgrading import outdated_inputs, upgrade, upgrades
from flobject_scale.stages.work import Work, timed
from flobject_scale.store.digests import first_file, second_file
from flobject_scale.store.entries import Name

_MAX_NOTES = 20
_PROBED_INPUTS = 4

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


class Request(NamedTuple):
    sources: Sequence[str]
    exclude: Sequence[str] = ()
    retry_failed: bool = False
    refresh: bool = False  # extract again what an older extractor made: among the sources, or else anywhere


@timed("extract")
def extract_frames(work: Work, request: Request, replace: Replace, catch_up: CatchUp = None) -> Intake:
    sources, exclude, retry_failed, refresh = request
    if refresh and work.settings.extract.frames == "key":
        raise UsageError("--refresh extracts in full; leave out extract.frames=key")
    if refresh and not sources:
        is_excluded = exclusion(exclude, "")
        listing = Listing({each.file.uri: each for each in outdated_inputs(work) if not is_excluded(each.file.uri)})
    else:
        listing = list_inputs(sources, work.settings.source, store=work.folder.uri, exclude=exclude)
    if not listing.inputs and not work.state.length:
        raise FlobjectError("--exclude leaves no input; narrow it")
    inputs = [*listing.inputs.values(), *lost_inputs(work, listing.inputs)]
    names, intake = extract_inputs(work, inputs, replace, retry_failed, catch_up, refresh)
    note_gone(work, listing)
    if removed := sum(row.outcome == "removed" for row in names.values()):
        work.progress.note(f"leaving out {removed:,} removed sources; `flobject remove --undo` lets them back in")
    intake.listed, intake.excluded = len(listing.inputs) - removed, len(listing.excluded) + removed
    intake.usable = sum(bool(row.frames) for name, row in names.items() if name in listing.inputs)
    intake.passed_over = listing.passed_over.total()
    is_old_news = not intake.processed and work.catalogue.total("frames")  # an earlier run has reported these failures
    if intake.listed and not intake.usable and not is_old_news:
        example = next(row for row in names.values() if row.outcome != "removed")
        raise FlobjectError(f"no input was usable; {example.name}: {example.reason}")
    return intake


def extract_inputs(
    work: Work,
    inputs: list[Input],
    replace: Replace,
    retry_failed: bool = False,
    catch_up: CatchUp = None,
    refresh: bool = False,
) -> tuple[dict[str, Name], Intake]:
    """Bring the store up to date with some inputs. Returns their names' rows, and what was done."""
    readable = [each.file for each in inputs if each.file.version and each.file.size]
    work.some_inputs = readable[:: max(len(readable) // _PROBED_INPUTS, 1)][:_PROBED_INPUTS]
    plan = plan_inputs(work, inputs, retry_failed=retry_failed)
    run = _Run(work, plan, replace, catch_up)
    if news := [row for row in plan.unreachable if plan.names.get(row.name) != row]:
        work.commit(put=news)
    run.enter(plan.unreachable)
    learn_digests(work, undigested(work, plan))
    learn_removed(
        work, [each for each in plan.removed if each.version and not plan.names[each.file.uri].content], plan.names
    )
    jobs = _without_removed_partners(work, identified(work, plan.unknown, plan.names))

    # New names come first, so that a source that has moved is not lost with the name that it has left.
    new, copies = _distinct(run.link([job for job in jobs if not job.replaces]))
    copies += run.add([*plan.resumed, *new])
    changed, copies = _distinct(run.link([*copies, *(job for job in jobs if job.replaces)]))
    copies += run.replace_all(changed)
    run.replace_all(run.link(copies))  # copies of a version that was refused
    run.add(unfinished(work, (job.input for job in jobs), run.linked(), retry_failed))
    for superseded in upgrades(work, plan.inputs, plan.names | run.names, refresh):
        run.upgrade_all(superseded)
    if run.intake.processed > run.intake.failed:
        _merge_new_shards(work)
    listed = {each.file.uri for each in inputs}
    return {name: row for name, row in plan.names.items() if name in listed} | run.names, run.intake


def _merge_new_shards(work: Work) -> None:
    merge_shards(work, reversed(list(takewhile(lambda shard: not shard.features, work.catalogue.shards.backwards()))))


def _without_removed_partners(work: Work, jobs: list[Job]) -> list[Job]:
    """Return the jobs with each pair whose second image is a copy of a removed one made a still."""
    contents = work.catalogue.contents.get_many(second_file(job.content) for job in jobs)
    removed = {key for key, row in contents.items() if not row.source_id}
    return [
        job._replace(content=first_file(job.content), input=job.input._replace(partner=None))
        if second_file(job.content) in removed
        else job
        for job in jobs
    ]


def _distinct(jobs: list[Job]) -> tuple[list[Job], list[Job]]:
    """Return the first job of each content, by name, and then the others."""
    firsts: dict[str, Job] = {}
    ordered = sorted(jobs, key=lambda job: job.input.file.uri)
    copies = [job for job in ordered if firsts.setdefault(job.content or job.input.file.uri, job) is not job]
    return list(firsts.values()), copies


def _is_new(row: Name, earlier: Name | None) -> bool:
    """Tell whether a file is new or changed. One that was only touched, tried again or extracted again is not."""
    if row.outcome == "removed":
        return False
    if earlier is None or (row.refused and not earlier.refused):
        return True
    has_same_contents = row.source_id and row.source_id == earlier.source_id and not row.refused
    return row.version != earlier.version and not has_same_contents


class _Run:
    """Carries out jobs, reports failures as they come, and notices when most are failing."""

    def __init__(self, work: Work, plan: Plan, replace: Replace, catch_up: CatchUp) -> None:
        self._work, self._replace, self._catch_up, self._notes = work, replace, catch_up, 0
        self.names: dict[str, Name] = {}
        self._processed: set[str] = set()
        self._linked: set[str] = set()
        self._extracted: set[str] = set()  # sources' ids
        self._failed: set[str] = set()
        self._earlier = dict(plan.names)
        # Known failures are tried on every run. Once the store has frames, they say nothing about this run's health.
        tried = {each.file.uri for each in plan.unknown} | {job.input.file.uri for job in plan.resumed}
        tried |= {row.name for row in plan.unreachable}
        self._fresh = tried - plan.names.keys() if work.catalogue.total("frames") else tried
        self._fresh_seen: set[str] = set()
        self._fresh_failed: set[str] = set()

    @property
    def intake(self) -> Intake:
        recognised = sum(row.outcome != "removed" for name, row in self.names.items() if name not in self._processed)
        new = {name for name, row in self.names.items() if _is_new(row, self._earlier.get(name))}
        return Intake(
            processed=len(self._processed),
            failed=len(self._failed),
            recognised=recognised,
            new=len(new),
            new_failed=len(new & self._failed),
        )

    def link(self, jobs: list[Job]) -> list[Job]:
        """Link the jobs whose contents are known, and return the others."""
        names, rest = link_copies(self._work, jobs, self._replace)
        self.names |= {row.name: row for row in names}
        self._linked |= {row.name for row in names}
        self.enter(row for row in names if row.refused or row.outcome == "quarantined")
        return rest

    def linked(self) -> list[Name]:
        """Return the rows of the names that were given a source which this run has not worked on."""
        return [row for name in sorted(self._linked) if (row := self.names[name]).source_id not in self._extracted]

    def add(self, jobs: list[Job]) -> list[Job]:
        """Extract and commit pieces as they come. Returns the jobs that turned out to be copies."""
        work, copies = self._work, list[Job]()
        if not jobs:
            return copies
        with work.progress.task("extract", megabytes(jobs), "MB") as advance:
            dispatcher = Dispatcher(work, advance)
            for wave in dispatcher.waves(jobs, self._interlude if self._catch_up else None):
                if wave.sources:
                    self._extracted |= wave.sources.keys()
                    self.enter(add_sources(work, wave.shards, wave.sources.values()))
                self._refuse(wave.unread)
                copies += wave.copies
                self._stop_if_hopeless()
        learn_digests(work, work.catalogue.sources.get_many(dispatcher.digests).values(), dispatcher.digests)
        return copies

    def replace_all(self, jobs: list[Job]) -> list[Job]:
        """Extract in rounds whose rows wait for one commit. Returns the jobs that turned out to be copies."""
        return self._in_rounds(jobs, "extract again", 2 * TASKS_A_WORKER, reassign) if jobs else []

    def upgrade_all(self, jobs: list[Job]) -> None:
        """Extract in full what is outdated or only key frames. Rounds are short, as a whole corpus may be waiting."""
        self._in_rounds(jobs, "upgrade", 1, upgrade)

    def _in_rounds(
        self, jobs: list[Job], stage: str, tasks_a_worker: int, commit: Callable[..., list[Name]]
    ) -> list[Job]:
        work, copies = self._work, list[Job]()
        tasks, step = batches(jobs, work.pool.size * TASKS_A_WORKER), work.pool.size * tasks_a_worker
        with work.progress.task(stage, megabytes(jobs), "MB") as advance:
            for start in range(0, len(tasks), step):
                dispatcher = Dispatcher(work, advance)
                waves = list(dispatcher.waves([job for task in tasks[start : start + step] for job in task]))
                if sources := {key: pair for wave in waves for key, pair in wave.sources.items()}:
                    self._extracted |= sources.keys()
                    shards = [shard for wave in waves for shard in wave.shards]
                    self.enter(commit(work, shards, [Claim(*pair) for pair in sources.values()], self._replace))
                self._refuse([each for wave in waves for each in wave.unread])
                copies += [job for wave in waves for job in wave.copies]
                learn_digests(work, work.catalogue.sources.get_many(dispatcher.digests).values(), dispatcher.digests)
        return copies

    def enter(self, rows: Iterable[Name]) -> None:
        for row in rows:
            is_news = row.reason and row.reason != getattr(self.names.get(row.name), "reason", "")
            self.names[row.name] = row
            self._processed.add(row.name)
            mark = set.add if row.refused or not row.frames else set.discard
            mark(self._failed, row.name)
            if row.name in self._fresh:
                self._fresh_seen.add(row.name)
                mark(self._fresh_failed, row.name)
            if is_news and self._notes <= _MAX_NOTES:
                self._notes += 1
                text = f"{row.outcome} {row.name}: {row.reason}"
                self._work.progress.note(
                    text if self._notes <= _MAX_NOTES else "`flobject status` lists further failures"
                )

    def _interlude(self, work: Work) -> None:
        if self._catch_up and work.catalogue.total("usable"):
            _merge_new_shards(work)
            self._catch_up(work)

    def _refuse(self, unread: list[tuple[Job, str]]) -> None:
        earlier = self._work.catalogue.sources.get_many(job.replaces for job, _ in unread)
        if rows := [refusal(job, earlier.get(job.replaces), "skipped", reason) for job, reason in unread]:
            self._work.commit(put=rows)
            self.enter(rows)

    def _stop_if_hopeless(self) -> None:
        seen, failed = len(self._fresh_seen), len(self._fresh_failed)
        if len(self._fresh) > seen >= min(max(50, len(self._fresh) // 10), 5000) and failed > seen / 2:
            example = self.names[min(self._fresh_failed)]
            raise FlobjectError(
                f"stopped, because {failed:,} of the first {seen:,} inputs failed, such as {example.name}: "
                f"{example.reason}; mend or --exclude them, and run again to go on"
            )
