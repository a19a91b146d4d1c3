"""The work that a derived table still needs, and how it is cut into tasks."""

from collections import deque
from collections.abc import Iterable

from flobject_scale.stages.filling_task import CHOOSING_SECONDS, Share
from flobject_scale.stages.work import runs_of

_TASK_SECONDS = (2, 120)  # the least and the most; an interruption loses one task a worker
_DRIVER_SECONDS = 0.001  # for each task. With shorter tasks than this for each worker, they would wait for the driver
_TASKS_A_WORKER = 16  # at least, since a stage can end with the repeat of a whole task whose worker was slow
_PRIOR_SHARDS = 6  # for each worker, count as done on time, so that loading a model does not set the pace


class Backlog:
    """The shares that no task has yet. Tasks get shorter as it runs out, so that the workers end together."""

    def __init__(self, shares: Iterable[Share], seconds_a_frame: float, due_share: float) -> None:
        """`due_share` is the part of a shard's frames that is expected to be due, until they have been chosen."""
        self._shares = deque(shares)
        self._seconds_a_frame = seconds_a_frame
        self._due_share = due_share
        self._seconds = sum(map(self._seconds_for, self._shares))
        self._most_seconds = self._seconds
        self._timed_seconds = 0.0  # that finished tasks have taken
        self._expected_seconds = 0.0  # and that they were expected to

    def __bool__(self) -> bool:
        return bool(self._shares)

    def put_back(self, share: Share) -> None:
        """Have a share be the next to be taken."""
        self._shares.appendleft(share)
        self._seconds += self._seconds_for(share)
        self._most_seconds = max(self._most_seconds, self._seconds)

    def note_time(self, seconds: float, expected_seconds: float) -> None:
        self._timed_seconds += seconds
        self._expected_seconds += expected_seconds

    def task_seconds(self, workers: int) -> float:
        """Return how much work the next task should get, in seconds as the table estimates them.

        Those can be ten times off. So the first tasks are short, and the pace of finished ones corrects the later ones.
        """
        least, most = _TASK_SECONDS
        prior = workers * CHOOSING_SECONDS * _PRIOR_SHARDS
        pace = (self._timed_seconds + prior) / (self._expected_seconds + prior)
        even = pace * min(self._most_seconds / _TASKS_A_WORKER, self._seconds / 2)
        growing = min(even, 4 * self._timed_seconds) / workers
        one_each = max(pace * self._most_seconds / workers, CHOOSING_SECONDS)
        shortest = min(max(least, _DRIVER_SECONDS * workers), one_each)
        return min(max(growing, shortest), most) / pace

    def take(self, seconds: float) -> list[list[Share]]:
        """Return the shares of the next task. If a shard is too long for one, return those of each of its tasks."""
        first = self._pop()
        if first.choice and self._seconds_for(first) > seconds and len(first.choice.groups) > 1:
            return [[part] for part in self._parts_of(first, seconds)]
        taken = [first]
        seconds -= self._seconds_for(first)
        while self._shares and self._seconds_for(self._shares[0]) <= seconds:
            taken.append(self._pop())
            seconds -= self._seconds_for(taken[-1])
        return [taken]

    def _parts_of(self, share: Share, seconds: float) -> list[Share]:
        """Divide a shard's chosen frames into parts that take about that long."""
        choice = share.choice
        assert choice
        seconds_a_frame = self._seconds_for(share) / choice.frames
        parts = []
        for groups in runs_of(choice.groups, len, seconds / seconds_a_frame):
            part = choice._replace(groups=groups, core_seconds=seconds_a_frame * sum(map(len, groups)))
            parts.append(share._replace(choice=part, is_whole=False))
        return parts

    def _pop(self) -> Share:
        share = self._shares.popleft()
        self._seconds -= self._seconds_for(share)
        return share

    def _seconds_for(self, share: Share) -> float:
        if share.choice:
            return share.choice.seconds(self._seconds_a_frame)
        return CHOOSING_SECONDS + share.shard.frames * self._due_share * self._seconds_a_frame
