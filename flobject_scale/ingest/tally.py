"""Counting what a run did with its inputs, reporting their failures, and stopping it if most of them fail."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from flobject_scale import metrics
from flobject_scale.errors import FlobjectError
from flobject_scale.ingest.listing.planning import InputPlan
from flobject_scale.progress import Progress
from flobject_scale.store.entries import Name

_MAX_NOTES = 20  # failures that are reported one by one
# A run is stopped if most inputs fail, once it has tried a tenth of them, within these bounds.
_LEAST_TRIED = 50
_MOST_TRIED = 5000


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


class Standing(NamedTuple):
    """What the counts need of a name. A million rows of the names table would take over a gigabyte."""

    has_frames: bool
    is_removed: bool
    reason: str
    is_written: bool = False  # by this run
    is_new: bool = False
    is_processed: bool = False
    has_failed: bool = False

    @classmethod
    def of(cls, row: Name, **doings: bool) -> "Standing":
        return _shared_standing(row.frames > 0, row.outcome == "removed", row.reason, **doings)


_shared_standing = lru_cache(Standing)  # nearly all names stand alike
_SETTLED = Standing(has_frames=True, is_removed=False, reason="")
_UNSEEN = Standing(has_frames=False, is_removed=False, reason="")


class Tally:
    """The standing of each of a run's inputs."""

    def __init__(self, plan: InputPlan, progress: Progress, *, is_store_empty: bool) -> None:
        self.standings = dict.fromkeys((given.file.uri for given in plan.settled), _SETTLED)
        for given in plan.inputs:
            row = plan.names.get(given.file.uri)
            self.standings[given.file.uri] = Standing.of(row) if row else _UNSEEN
        self._progress = progress
        self._earlier_rows = dict(plan.names)
        self._is_store_empty = is_store_empty
        self._processed = 0
        self._failed = 0
        self._note_count = 0
        due = [given.file.uri for given in plan.unknown]
        due += [job.input.file.uri for job in plan.resumed]
        due += [row.name for row in plan.unreachable]
        self._watched = sum(map(self._is_watched, due))
        self._watched_tried = 0
        self._watched_failed: set[str] = set()

    @property
    def intake(self) -> Intake:
        """The counts of what this run has done so far."""
        written = [standing for standing in self.standings.values() if standing.is_written]
        return Intake(
            processed=self._processed,
            failed=self._failed,
            recognised=sum(not (standing.is_processed or standing.is_removed) for standing in written),
            new=sum(standing.is_new for standing in written),
            new_failed=sum(standing.is_new and standing.has_failed for standing in written),
        )

    @property
    def has_extracted(self) -> bool:
        """Whether some input that was processed has frames."""
        return self._processed > self._failed

    def remember(self, earlier_rows: Mapping[str, Name]) -> None:
        """Take in the rows of settled names that are about to be written, and so will not count as new."""
        self._earlier_rows |= {name: row for name, row in earlier_rows.items() if not self._is_written(name)}

    def record_links(self, rows: Iterable[Name]) -> None:
        """Take in names that were pointed at stored sources. Only those that have failed count as processed."""
        for row in rows:
            before = self.standings.get(row.name, _UNSEEN)
            self.standings[row.name] = Standing.of(
                row,
                is_written=True,
                is_new=self._is_new(row),
                is_processed=before.is_processed,
                has_failed=before.has_failed,
            )
            if row.refused or row.outcome == "quarantined":
                self.record([row])

    def record(self, rows: Iterable[Name]) -> None:
        """Count names as processed, and as failed or not. A reason that is new in this run is reported."""
        for row in rows:
            before = self.standings.get(row.name, _UNSEEN)
            has_failed = row.refused or not row.frames  # a later piece may succeed where the first did not
            self.standings[row.name] = Standing.of(
                row, is_written=True, is_new=self._is_new(row), is_processed=True, has_failed=has_failed
            )
            self._processed += not before.is_processed
            self._failed += has_failed - before.has_failed
            if self._is_watched(row.name):
                self._watched_tried += not before.is_processed
                if has_failed:
                    self._watched_failed.add(row.name)
                else:
                    self._watched_failed.discard(row.name)
            if row.reason and not (before.is_written and row.reason == before.reason):
                self._report(row)
        metrics.INPUTS_PROCESSED.set(self._processed)
        metrics.INPUTS_FAILED.set(self._failed)

    def stop_if_most_fail(self) -> None:
        """Raise if more than half of a fair sample of the inputs has failed, and there are more to come."""
        tried = self._watched_tried
        failed = len(self._watched_failed)
        fair_sample = min(max(_LEAST_TRIED, self._watched // 10), _MOST_TRIED)  # a tenth, within bounds
        if fair_sample <= tried < self._watched and failed > tried / 2:
            example = min(self._watched_failed)
            raise FlobjectError(
                f"stopped, because {failed:,} of the first {tried:,} inputs failed, such as {example}: "
                f"{self.standings[example].reason}; mend or --exclude them, and run again to go on"
            )

    def _is_written(self, name: str) -> bool:
        return self.standings.get(name, _UNSEEN).is_written

    def _is_watched(self, name: str) -> bool:
        """Tell whether a name counts toward the failure rate.

        Once the store has frames, known failures do not: they are tried on every run, and say nothing about this one.
        """
        return self._is_store_empty or name not in self._earlier_rows

    def _is_new(self, row: Name) -> bool:
        """Tell whether a name's file is new or changed, from its row now and its row before this run.

        A file that was only touched, tried again or extracted again is not. One that has just been refused is.
        """
        earlier = self._earlier_rows.get(row.name)
        if row.outcome == "removed":
            return False
        if earlier is None or (row.refused and not earlier.refused):
            return True
        has_same_contents = row.source_id and row.source_id == earlier.source_id and not row.refused
        return row.version != earlier.version and not has_same_contents

    def _report(self, row: Name) -> None:
        """Print why an input failed. After a few, print once where to find the rest."""
        self._note_count += 1
        if self._note_count <= _MAX_NOTES:
            self._progress.warn(f"{row.outcome} {row.name}: {row.reason}", source=row.name)
        elif self._note_count == _MAX_NOTES + 1:
            self._progress.note("`flobject status` lists further failures")
