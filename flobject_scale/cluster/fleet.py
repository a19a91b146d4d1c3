"""A pool's workers: starting and ending them to match the demand, and checking their nodes."""

import heapq
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from flobject_scale import metrics
from flobject_scale.cluster.connection import Connection, Reply
from flobject_scale.cluster.nodes import Needs, Nodes
from flobject_scale.cluster.worker import UnusableGpuError
from flobject_scale.errors import FlobjectError
from flobject_scale.progress import Progress

LEAST_HEADROOM = 8  # actors that are requested beyond those that fit, so that an autoscaler sees the demand
_FAILED_STARTS = 5  # in a row, that are put up with in a small pool
_TIDYING_SECONDS = 1.0  # between looks for idle workers to end
_EVICTION_SECONDS = 10.0  # that new workers get to start, before more room is made for them
_LEAST_EVICTIONS = 8

Check = Callable[[], None]


@dataclass(eq=False)
class Worker:
    """The driver's record of one actor."""

    number: int
    actor: Any
    needs: Needs
    active_at: float  # when it was requested, or its last task began or ended
    node: str = ""  # once it has passed its health check
    is_busy: bool = False

    def __lt__(self, other: "Worker") -> bool:
        return self.number < other.number


@dataclass
class _Group:
    """The workers that have the same needs."""

    starting: set[Worker] = field(default_factory=set)
    ready: set[Worker] = field(default_factory=set)
    idle: list[Worker] = field(default_factory=list)  # a heap, so that tasks go to the workers in a fixed order
    resting: list[Worker] = field(default_factory=list)  # idle, on a node whose places are all in use

    def __len__(self) -> int:
        return len(self.starting) + len(self.ready)


class _Evictions(NamedTuple):
    """How many more workers may be ended to make room for another kind, until a certain time."""

    needs: Needs
    left: int
    until: float


class Fleet:
    """Keeps workers of each kind in demand. A node that fails a worker's health check gets no further ones."""

    def __init__(
        self,
        connection: Connection,
        progress: Progress,
        make_check: Callable[[], Check],
        *,
        can_grow: bool,
        most_workers: int | None,
        idle_seconds: float,
    ) -> None:
        self.nodes = Nodes(connection)
        self.can_grow = can_grow
        self.most_workers = most_workers or math.inf
        self.peak = 0
        self._connection = connection
        self._progress = progress
        self._make_check = make_check
        self._idle_seconds = idle_seconds
        self._groups = defaultdict[Needs, _Group](_Group)
        self._numbers = count()
        self._busy_on_cpus = Counter[str]()  # by node
        self._busy_on_gpus = Counter[str]()
        self._failed_starts = 0  # in a row
        self._most_failed_starts = _FAILED_STARTS
        self._tidied_at = -math.inf
        self._evictions = _Evictions(Needs(), 0, -math.inf)
        self.nodes.look()

    def ready(self, needs: Needs | None = None) -> int:
        """Return how many workers of a kind, or of all kinds, have passed their checks."""
        if needs is None:
            return sum(len(group.ready) for group in self._groups.values())
        return len(self._groups[needs].ready)

    def capacity(self, needs: Needs) -> int:
        """Return how many workers of a kind fit on the present nodes, up to `--workers`."""
        return int(min(self.nodes.capacity(needs), self.most_workers))

    def memory(self, needs: Needs) -> int:
        """Return the bytes that some workers can use. Work is shared out evenly, so the most crowded node decides."""
        workers_by_node = Counter(worker.node for worker in self._groups[needs].ready if worker.node in self.nodes)
        shares = [self.nodes.memory_of(node) / workers for node, workers in workers_by_node.items()]
        return int(min(shares, default=0) * workers_by_node.total())

    def follow(self, demand: Mapping[Needs, int]) -> None:
        """Start and end workers, so that each kind has as many as it has tasks. The first kinds get room first.

        On a cluster, more actors are requested than fit, since pending ones make an autoscaler add nodes. Surplus ones
        that have been idle for a while are ended, so that it can remove nodes again.
        """
        self.look_at_nodes()
        self._grow_in_turn({needs: tasks for needs, tasks in demand.items() if needs.gpu})
        self._grow_in_turn({needs: tasks for needs, tasks in demand.items() if not needs.gpu})
        if time.monotonic() > self._tidied_at + _TIDYING_SECONDS:
            self._tidied_at = time.monotonic()
            self.wake_resting()
            if self.can_grow:
                self._end_surplus(demand)

    def look_at_nodes(self, *, at_once: bool = False) -> None:
        """Learn of new and lost nodes, and forget the idle workers of lost ones, which would each cost a task a try."""
        if self.nodes.look(at_once=at_once):
            self.end_idle_where(lambda node: node not in self.nodes)

    def end_idle_where(self, is_chosen: Callable[[str], bool]) -> None:
        """End the idle workers of the nodes whose ids pass a test."""
        ready = (worker for group in self._groups.values() for worker in group.ready)
        self.end(worker for worker in ready if not worker.is_busy and is_chosen(worker.node))

    def take(self, needs: Needs, places: Mapping[str, int]) -> Worker | None:
        """Mark an idle worker of a kind as busy, and return it. `places` says how many may be busy on each node."""
        group = self._groups[needs]
        while group.idle:
            worker = heapq.heappop(group.idle)
            if self._has_place(worker, places.get(worker.node, 1)):
                self._set_busy(worker, True)
                return worker
            group.resting.append(worker)
        return None

    def take_spare(self, needs: Needs, kept: int) -> Worker | None:
        """Mark an idle worker as busy that is not among the first `kept` of its kind, and return it."""
        group = self._groups[needs]
        worker = max(group.idle, default=None)
        if worker is None or worker in heapq.nsmallest(kept, group.ready):
            return None
        group.idle.remove(worker)
        heapq.heapify(group.idle)
        self._set_busy(worker, True)
        return worker

    def give_back(self, worker: Worker) -> None:
        """Make a worker that has finished its task idle."""
        self._set_busy(worker, False)
        heapq.heappush(self._groups[worker.needs].idle, worker)

    def wake_resting(self) -> None:
        """Let the workers that had no place on their nodes try for one again."""
        for group in self._groups.values():
            while group.resting:
                heapq.heappush(group.idle, group.resting.pop())

    def end(self, workers: Iterable[Worker]) -> None:
        """Kill workers, and forget them."""
        kinds_with_idle = set()
        for worker in list(workers):
            self._connection.kill(worker.actor)
            group = self._groups[worker.needs]
            if worker.is_busy:
                self._set_busy(worker, False)
            elif worker in group.ready:
                kinds_with_idle.add(worker.needs)
            group.starting.discard(worker)
            group.ready.discard(worker)
        for needs in kinds_with_idle:
            group = self._groups[needs]
            group.idle = sorted(worker for worker in group.ready if not worker.is_busy)
            group.resting = []

    def end_all(self) -> None:
        self.end(worker for group in self._groups.values() for worker in (*group.starting, *group.ready))

    def withdraw_requests(self) -> None:
        """End the pending actors that no present node could take, so that an autoscaler adds no node for them."""
        for needs, group in self._groups.items():
            if not self.nodes.capacity(needs):
                self.end(group.starting)

    def is_starting(self, worker: Worker) -> bool:
        return worker in self._groups[worker.needs].starting

    def finish_start(self, reply: Reply) -> None:
        """Make a worker ready, given the reply to its health check. End one that died, or whose node is unfit."""
        worker: Worker = reply.token
        if reply.error:
            raise reply.error
        if reply.loss:
            self._count_failed_start(reply.loss)
            self.end([worker])
            return
        self._failed_starts = 0
        node, verdict = reply.value
        if node not in self.nodes:
            self.look_at_nodes(at_once=True)
        is_excused = isinstance(verdict, UnusableGpuError) and not worker.needs.is_tested
        if isinstance(verdict, FlobjectError) and not is_excused:
            self.end([worker])
            self._avoid(node, verdict)
            return
        worker.node = node
        worker.active_at = time.monotonic()
        group = self._groups[worker.needs]
        group.starting.remove(worker)
        group.ready.add(worker)
        heapq.heappush(group.idle, worker)
        self.peak = max(self.peak, int(min(self.ready(), self.most_workers)))

    def _avoid(self, node: str, verdict: FlobjectError) -> None:
        """Keep workers off a node that has failed a check, and say so once. Raise if that leaves no node."""
        only_gpus = isinstance(verdict, UnusableGpuError)
        is_news = self.nodes.avoid(node, only_gpus=only_gpus)
        if self.nodes.are_all_unfit:
            raise verdict
        if is_news:
            metrics.NODES_REFUSED.add()
            self._progress.warn(str(verdict) if only_gpus else f"leaving out {verdict}")

    def _count_failed_start(self, reason: str) -> None:
        """Raise if many workers in a row have died before their checks."""
        if not self._failed_starts:
            # Losing a node fails all of its starting workers at once, so the limit grows with the pool as it was.
            self._most_failed_starts = _FAILED_STARTS + 2 * sum(map(len, self._groups.values()))
        self._failed_starts += 1
        if self._failed_starts > self._most_failed_starts:
            raise FlobjectError(f"workers do not start: {reason}; check the installation on every node")

    def _has_place(self, worker: Worker, places: int) -> bool:
        """Tell whether a worker may take a task. GPU workers have the first claim on their node's places."""
        on_gpus = self._busy_on_gpus[worker.node]
        if worker.needs.gpu:
            return on_gpus < max(places, 1)
        return not on_gpus or on_gpus + self._busy_on_cpus[worker.node] < places

    def _set_busy(self, worker: Worker, is_busy: bool) -> None:
        counts = self._busy_on_gpus if worker.needs.gpu else self._busy_on_cpus
        counts[worker.node] += 1 if is_busy else -1
        worker.is_busy = is_busy
        worker.active_at = time.monotonic()

    def _grow_in_turn(self, demand: Mapping[Needs, int]) -> None:
        """Request workers of kinds that compete for one resource. The others wait until the first has all that fit."""
        for position, (needs, tasks) in enumerate(demand.items()):
            missing = min(tasks, self.capacity(needs)) - self.ready(needs)
            is_short = position == 0 and missing > 0
            if is_short:
                self._make_room(needs, missing)
            self._grow(needs, min(tasks, self._most_to_request(needs)))
            if is_short:
                return

    def _most_to_request(self, needs: Needs) -> int:
        """Return how many actors of a kind may exist, pending ones included."""
        capacity = self.nodes.capacity(needs)
        if not self.can_grow:
            most = capacity if needs.gpu else max(capacity, 1)
        elif needs.gpu and not capacity:
            most = 1  # it only asks whether the cluster can have a GPU
        else:
            most = capacity + max(capacity, LEAST_HEADROOM)
        return int(min(most, self.most_workers))

    def _grow(self, needs: Needs, total: int) -> None:
        """Request workers until there are so many. CPU workers of an embedded Ray are here, and need no check."""
        group = self._groups[needs]
        if len(group) >= total:
            return
        check = self._connection.share(self._make_check() if self.can_grow or needs.gpu else _no_check)
        avoided = self.nodes.avoided_by(needs)
        while len(group) < total:
            actor = self._connection.start(needs.resources, avoided)
            worker = Worker(next(self._numbers), actor, needs, time.monotonic())
            group.starting.add(worker)
            self._connection.check(actor, check, worker)

    def _make_room(self, needs: Needs, missing: int) -> None:
        """End some idle workers of the other kinds that reserve the same resource, and all of their pending actors.

        Ray does not say whether an actor is starting or has no room. So a few are ended for each that is missing, and
        as many again whenever that has not been enough.
        """
        if self._evictions.needs != needs or time.monotonic() > self._evictions.until:
            allowed = max(2 * missing, _LEAST_EVICTIONS)
            self._evictions = _Evictions(needs, allowed, time.monotonic() + _EVICTION_SECONDS)
        for other, group in self._groups.items():
            if other != needs and bool(other.gpu) == bool(needs.gpu):
                if self.nodes.capacity(other):
                    self.end(group.starting)
                if self._evictions.left:
                    evicted = group.idle[: self._evictions.left]
                    self._evictions = self._evictions._replace(left=self._evictions.left - len(evicted))
                    self.end(evicted)

    def _end_surplus(self, demand: Mapping[Needs, int]) -> None:
        """End the newest of the workers beyond the demand that have had nothing to do for a while."""
        idle_before = time.monotonic() - self._idle_seconds
        for needs, group in self._groups.items():
            surplus = len(group) - demand.get(needs, 0)
            if surplus > 0:
                unused = [worker for worker in (*group.idle, *group.starting) if worker.active_at < idle_before]
                self.end(heapq.nlargest(surplus, unused))


def _no_check() -> None:
    """A health check that always passes."""
