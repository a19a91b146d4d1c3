"""The driver's part of extraction: what is new, how it is shared out, and committing what comes back."""

import math
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass

from flobject_scale.cluster.work import Work, timed
from flobject_scale.errors import FlobjectError, UnavailableError
from flobject_scale.files.storage import storage_for
from flobject_scale.ingest.extract_task import Job, Task, extract_task, receipt_for
from flobject_scale.ingest.inputs import Input, find_again, list_inputs
from flobject_scale.ingest.replace import replace_sources
from flobject_scale.labels.label_rows import reconcile_labels
from flobject_scale.media.pieces import READER_VERSION, Piece
from flobject_scale.progress import Advance
from flobject_scale.store.folder import File
from flobject_scale.store.ledger import LOST, REFUSED, Ledger, Receipt, Source, put_receipts

_TASKS_A_WORKER = 4  # enough that the last tasks end close together
_MAX_TASK_BYTES = 128 * 2**20
_MAX_TASK_INPUTS = 512
_MAX_TASK_PIECES = 8
_MEMORY_STEP = 500_000_000  # inputs that need more than a worker reserves are grouped, as each group restarts workers
_MAX_NOTES = 20
_PROBED_INPUTS = 4


@dataclass
class Intake:
    """What one run did with the inputs that it was given."""

    listed: int = 0
    processed: int = 0
    failed: int = 0  # of those processed
    usable: int = 0  # of those listed, now or from before
    excluded: int = 0  # by `--exclude`, or by an earlier `remove`
    passed_over: int = 0  # files that are neither video nor image


@timed("extract")
def extract_frames(
    work: Work, sources: Sequence[str], exclude: Sequence[str] = (), retry_failed: bool = False
) -> Intake:
    listing = list_inputs(sources, work.settings.source, store=work.folder.uri, exclude=exclude)
    removed = listing.inputs.keys() & work.state.removed
    if removed:
        work.progress.note(f"leaving out {len(removed):,} removed sources; `flobject remove --undo` lets them back in")
    inputs = [_storable(source) for uri, source in listing.inputs.items() if uri not in removed]
    jobs = _plan(work, inputs + _lost(work, listing.inputs.keys()), retry_failed)
    intake = Intake(len(inputs), len(jobs), 0, 0, listing.excluded + len(removed), listing.passed_over.total())
    intake.failed = _run_jobs(work, jobs)
    intake.usable = sum(bool(work.ledger[source.file.uri].frames) for source in inputs)
    if not inputs and not work.state.length:
        raise FlobjectError("--exclude leaves no input; narrow it")
    if inputs and not intake.usable:
        example = work.ledger[inputs[0].file.uri]
        raise FlobjectError(f"no input was usable; {example.first.source}: {example.reason}")
    return intake


def extract_inputs(work: Work, inputs: list[Input]) -> None:
    _run_jobs(work, _plan(work, inputs, retry_failed=False))


def _run_jobs(work: Work, jobs: list[Job]) -> int:
    """Returns how many of the inputs gave nothing."""
    unreachable = [job for job in jobs if not job.input.version]
    tally = _Tally(work, jobs)
    if unreachable:
        receipts = [_unreachable(job, work) for job in unreachable]
        if any(receipt not in work.ledger.get(receipt.source, Source()).receipts.values() for receipt in receipts):
            work.commit([put_receipts(work.writer.outbox, receipts)])
        tally.enter(receipts)
    if changed := [job for job in jobs if job.replaces]:
        _replace(work, changed, tally)
    if new := [job for job in jobs if job.input.version and not job.replaces]:
        _add(work, new, tally)
    if len(work.state.of_kind("ledger")) > 1:
        work.commit_ledger()
    reconcile_labels(work, {})
    return len(tally.failed)


def _lost(work: Work, listed: Set[str]) -> list[Input]:
    """Sources whose frames were in a damaged file come back even if this run does not name them."""
    lost = {r.source: (r.source, r.kind, r.partner) for r in work.ledger.receipts() if r.reason == LOST}
    return list(find_again([lost[source] for source in lost.keys() - listed], work.settings.source))


def _plan(work: Work, inputs: list[Input], retry_failed: bool) -> list[Job]:
    """Return what there is to extract. A source that cannot be found keeps its rows."""
    removed = set(work.state.removed)

    def with_partner(source: Input) -> Input:
        known = work.ledger.get(source.file.uri)
        if not (source.partner or source.is_still) and known and known.first.partner and known.frames:
            source = next(find_again([(source.file.uri, source.kind, known.first.partner)], work.settings.source))
        return source._replace(partner=None) if source.partner and source.partner.uri in removed else source

    inputs = [with_partner(source) for source in inputs]
    readable = [source.file for source in inputs if source.file.version and source.file.size]
    work.some_inputs = readable[:: max(len(readable) // _PROBED_INPUTS, 1)][:_PROBED_INPUTS]
    jobs, has_forgotten = [], False
    for source in inputs:
        known = work.ledger.get(source.file.uri)
        if known and source.version and not source.made(known.first):
            if known.frames:
                jobs += [Job(source, replaces=True)] * _deserves_a_try(source, known.refused, retry_failed)
                continue
            del work.ledger[source.file.uri]
            known, has_forgotten = None, True
        elif known and known.refused and source.version:  # the stored version is back
            known.refused, has_forgotten = None, True
        settled = known.settled(retry_failed=retry_failed, reader=READER_VERSION) if known else frozenset()
        if settled is not None:
            jobs.append(Job(source, settled))
    if has_forgotten:
        work.commit_ledger()
    return jobs


def _deserves_a_try(source: Input, refused: Receipt | None, retry_failed: bool) -> bool:
    is_known_bad = refused and source.made(refused) and refused.outcome == "quarantined"
    return retry_failed or not (refused and is_known_bad and refused.reader >= READER_VERSION)


def _storable(source: Input) -> Input:
    """Parquet holds only valid Unicode, so a name with other bytes is reported under an escaped spelling."""
    uri = source.file.uri.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return source if uri == source.file.uri else Input(source.file._replace(uri=uri, version=""), source.kind)


def _unreachable(job: Job, work: Work) -> Receipt:
    source = job.input
    file = source.partner if source.partner and source.file.version else source.file
    try:
        storage_for(file.uri, work.settings.source).read(file.uri, 0, 1)
        reason = f"{file.uri} is not an ordinary file"
    except UnavailableError as error:
        reason = "its name is not UTF-8; rename it" if "\\x" in file.uri else str(error)
    receipt = receipt_for(source, Piece(job.first_open, total=0), "skipped", reason)
    known = work.ledger.get(receipt.source)
    return receipt._replace(version=known.first.version) if known else receipt


def _add(work: Work, jobs: list[Job], tally: "_Tally") -> None:
    with work.progress.task("extract", _megabytes(jobs), "MB") as advance:
        for shards, receipts in _harvests(work, jobs, advance):
            work.commit([*shards, put_receipts(work.writer.outbox, receipts)])
            tally.enter(receipts)
            tally.stop_if_hopeless()


def _replace(work: Work, jobs: list[Job], tally: "_Tally") -> None:
    """A round's rows wait for one commit, so its size bounds what an interruption costs."""
    batches, step = _batches(jobs, work.pool.size * _TASKS_A_WORKER), work.pool.size * _TASKS_A_WORKER * 2
    with work.progress.task("extract again", _megabytes(jobs), "MB") as advance:
        for start in range(0, len(batches), step):
            harvests = list(_harvests(work, [job for batch in batches[start : start + step] for job in batch], advance))
            extracted = Ledger.of(receipt for _, receipts in harvests for receipt in receipts)
            tally.enter(replace_sources(work, [shard for shards, _ in harvests for shard in shards], extracted))


def _megabytes(jobs: list[Job]) -> float:
    return sum(job.input.file.size for job in jobs) / 1e6


def _harvests(work: Work, jobs: list[Job], advance: Advance) -> Iterator[tuple[list[File], list[Receipt]]]:
    """Yield the shards and receipts of the jobs as they are written. None is committed."""
    outbox, shares, usual = work.writer.outbox, work.pool.size * _TASKS_A_WORKER, work.pool.reservation
    queues = defaultdict(deque, {usual: deque(Task(outbox, work.settings, b, usual) for b in _batches(jobs, shares))})
    sizes = {job.input.file.uri: _megabytes([job]) for job in jobs}
    while queues:
        with work.pool.reserving(reserved := min(queues)):
            for wave in work.pool.waves(extract_task, queues[reserved]):
                for film in (film for harvest in wave for film in harvest.films):
                    sizes[film.input.file.uri] /= len(film.pieces)
                    step = min(max(len(film.pieces) // shares, 1), _MAX_TASK_PIECES)
                    needed = usual if film.memory <= usual else math.ceil(film.memory / _MEMORY_STEP) * _MEMORY_STEP
                    for start in range(0, len(film.pieces), step):
                        part = film._replace(pieces=film.pieces[start : start + step])
                        queues[needed].append(Task(outbox, work.settings, [part], needed))
                if receipts := [receipt for harvest in wave for receipt in harvest.receipts]:
                    yield [shard for harvest in wave for shard in harvest.shards], receipts
                    advance(sum(sizes[receipt.source] for receipt in receipts))
        del queues[reserved]


def _batches(jobs: list[Job], shares: int) -> list[list[Job]]:
    """Neighbours in the listing share a task, and so a shard. Tasks are shuffled, to make early ones a fair sample."""
    max_bytes = min(sum(job.input.file.size for job in jobs) / shares, _MAX_TASK_BYTES)
    max_inputs = min(-(-len(jobs) // shares), _MAX_TASK_INPUTS)

    def runs() -> Iterator[list[Job]]:
        batch: list[Job] = []
        size = 0
        for job in sorted(jobs, key=lambda job: job.input.file.uri):
            if batch and (len(batch) == max_inputs or size + job.input.file.size > max_bytes):
                yield batch
                batch, size = [], 0
            batch.append(job)
            size += job.input.file.size
        yield batch

    batches = list(runs())
    random.Random(0).shuffle(batches)
    # Files too large to share a task go first: they may be long films, whose pieces then fill the queue.
    return sorted(batches, key=lambda batch: batch[0].input.file.size <= max_bytes)


class _Tally:
    """Reports failures as they come, and notices when a run is mostly failing."""

    def __init__(self, work: Work, jobs: list[Job]) -> None:
        self._work, self._notes = work, 0
        self.failed: set[str] = set()
        # Known failures are tried on every run. Once the store has frames, they say nothing about this run's health.
        has_frames = bool(work.state.of_kind("frames"))
        self._fresh = {job.input.file.uri for job in jobs if not (has_frames and job.input.file.uri in work.ledger)}
        self._fresh_seen: set[str] = set()
        self._fresh_failed: set[str] = set()

    def enter(self, receipts: Iterable[Receipt]) -> None:
        for receipt in receipts:
            source = receipt.source
            self._work.ledger.enter([receipt])
            mark = set.discard if self._work.ledger[source].frames and receipt.piece != REFUSED else set.add
            mark(self.failed, source)
            if source in self._fresh:
                self._fresh_seen.add(source)
                mark(self._fresh_failed, source)
            if receipt.reason and self._notes <= _MAX_NOTES:
                self._notes += 1
                text = f"{receipt.outcome} {source}: {receipt.reason}"
                self._work.progress.note(
                    text if self._notes <= _MAX_NOTES else "`flobject status` lists further failures"
                )

    def stop_if_hopeless(self) -> None:
        seen, failed = len(self._fresh_seen), len(self._fresh_failed)
        if len(self._fresh) > seen >= min(max(50, len(self._fresh) // 10), 5000) and failed > seen / 2:
            example = min(self._fresh_failed)
            raise FlobjectError(
                f"stopped, because {failed:,} of the first {seen:,} inputs failed, such as {example}: "
                f"{self._work.ledger[example].reason}; mend or --exclude them, and run again to go on"
            )
