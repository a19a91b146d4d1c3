"""A simulated Ray cluster, which takes the place of `cluster.connection.Connection`."""

import heapq
import math
import pickle
import random
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from flobject_scale.cluster.connection import Reply


@dataclass(frozen=True)
class Conditions:
    """What the cluster is like. Of these, only Ray's costs are measured; the rest are assumed."""

    cpus_a_node: int = 16
    bytes_a_cpu: float = 3e9
    gpus_a_node: int = 0
    slow_nodes: float = 0.02  # the share of them that work at half speed
    straggling_tasks: float = 0.002  # the share of them that take ten times as long
    node_hours: float = 10  # that a node lasts on average, as a spot instance might
    noticing_seconds: float = 30  # until Ray reports a lost node
    replacing_seconds: float = 120  # from then until another has joined
    starts_a_second: float = 500  # actors, over the whole cluster
    can_grow: bool = True  # as opposed to an embedded Ray
    connect_seconds: float = 0
    start_seconds: float = 0  # of one actor
    start_cpu_seconds: float = 0  # of the driver, for one actor
    call_cpu_seconds: float = 0  # of the driver, for one task, beside its pickling


CALM = {"slow_nodes": 0, "straggling_tasks": 0, "node_hours": math.inf}


@dataclass(eq=False)
class _Node:
    name: str
    total: dict
    free: Counter
    slowness: float
    actors: set = field(default_factory=set)
    has_stopped: bool = False


@dataclass(eq=False)
class Actor:
    resources: dict
    avoided: frozenset
    node: _Node | None = None
    check: object = None
    token: object = None  # of the call that it is running
    is_dead: bool = False
    has_run: set = field(default_factory=set)  # the names of the functions whose models it has loaded


class SimulatedCluster:
    """Places actors on nodes, and answers calls once their time has passed on the clock.

    `perform(pickled function, pickled task, actor)` returns a task's name, pickled result or error, and seconds.
    `verdict(check, actor)` returns the result of a health check.
    """

    def __init__(self, clock, workers, conditions, perform, verdict=lambda check, actor: None, seed=0):
        self.busy_seconds = Counter()  # by task name, of the attempts whose results the driver got
        self.tasks = Counter()
        self.lost_nodes = 0
        self._clock = clock
        self._conditions = conditions
        self._perform = perform
        self._verdict = verdict
        self._random = random.Random(seed)
        self._events = []
        self._order = count()
        self._replies = []
        self._nodes = {}
        self._open_nodes = {}  # those with a free CPU
        self._pending = defaultdict(dict)  # actors in order, by their resources and the nodes that they avoid
        self._next_start = 0
        for first in range(0, workers, conditions.cpus_a_node):
            self.add_node(min(conditions.cpus_a_node, workers - first))

    @contextmanager
    def opened(self):
        self._clock.leap(self._conditions.connect_seconds)
        yield self._conditions.can_grow

    def nodes(self):
        return {name: dict(node.total) for name, node in self._nodes.items()}

    def start(self, resources, avoided_nodes):
        self._clock.leap(self._conditions.start_cpu_seconds, is_cpu=True)
        return Actor(dict(resources), frozenset(avoided_nodes))

    def share(self, function):
        return pickle.dumps(function)

    def check(self, actor, shared_check, token):
        with self._clock.stopped():
            actor.check = shared_check
            actor.token = token
            self._pending[_shape(actor)][actor] = None
            self._place_pending()

    def call(self, actor, shared_function, task, token):
        pickled_task = pickle.dumps(task)
        self._clock.leap(self._conditions.call_cpu_seconds, is_cpu=True)
        with self._clock.stopped():
            actor.token = token
            if actor.is_dead:
                self._replies.append(Reply(token, loss="its node has gone"))
                return
            name, result, seconds = self._perform(shared_function, pickled_task, actor)
            actor.has_run.add(name)
            seconds *= actor.node.slowness * (10 if self._random.random() < self._conditions.straggling_tasks else 1)
            self._after(seconds, self._finish, actor, name, result, seconds)

    def replies(self, timeout):
        with self._clock.stopped():
            deadline = self._clock.now() + timeout
            while self._events and self._events[0][0] <= (self._clock.now() if self._replies else deadline):
                due, _, action, arguments = heapq.heappop(self._events)
                self._clock.leap(max(due - self._clock.now(), 0))
                action(*arguments)
            if not self._replies:
                self._clock.leap(max(deadline - self._clock.now(), 0))
            arrived = self._replies
            self._replies = []
        return arrived

    def kill(self, actor):
        self._clock.leap(self._conditions.call_cpu_seconds, is_cpu=True)
        with self._clock.stopped():
            self._pending[_shape(actor)].pop(actor, None)
            if actor.node and not actor.is_dead:
                actor.node.actors.remove(actor)
                actor.node.free.update(actor.resources)
                if actor.node.free["CPU"] >= 1:
                    self._open_nodes[actor.node] = None
                self._place_pending()
            actor.is_dead = True

    def add_node(self, cpus, gpus=None):
        """Have a node join, and return its name."""
        conditions = self._conditions
        total = {"CPU": cpus, "memory": cpus * conditions.bytes_a_cpu}
        total["GPU"] = conditions.gpus_a_node if gpus is None else gpus
        slowness = 2 if self._random.random() < conditions.slow_nodes else 1
        node = _Node(f"node-{next(self._order)}", total, Counter(total), slowness)
        self._nodes[node.name] = node
        self._open_nodes[node] = None
        if conditions.node_hours < math.inf:
            self._after(self._random.expovariate(1 / 3600 / conditions.node_hours), self.lose_node, node.name)
        self._place_pending()
        return node.name

    def lose_node(self, name):
        """Stop a node. Its actors fall silent until Ray notices, and another node comes later."""
        node = self._nodes[name]
        node.has_stopped = True
        self.lost_nodes += 1
        self._after(self._conditions.noticing_seconds, self._report_loss, node)

    def _report_loss(self, node):
        del self._nodes[node.name]
        self._open_nodes.pop(node, None)
        for actor in node.actors:
            actor.is_dead = True
            if actor.token:
                self._replies.append(Reply(actor.token, loss="its node has gone"))
        self._after(self._conditions.replacing_seconds, self.add_node, node.total["CPU"], node.total["GPU"])

    def _after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self._clock.now() + seconds, next(self._order), action, arguments))

    def _place_pending(self):
        """Start the pending actors that fit on some node."""
        for waiting in self._pending.values():
            while waiting:
                actor = next(iter(waiting))
                candidates = self._open_nodes if "CPU" in actor.resources else self._nodes.values()
                node = next((node for node in candidates if _fits(actor, node)), None)
                if node is None:
                    break
                del waiting[actor]
                self._place(actor, node)

    def _place(self, actor, node):
        actor.node = node
        node.actors.add(actor)
        node.free.subtract(actor.resources)
        if node.free["CPU"] < 1:
            self._open_nodes.pop(node, None)
        now = self._clock.now()
        self._next_start = max(self._next_start, now) + 1 / self._conditions.starts_a_second
        result = node.name, self._verdict(actor.check, actor)
        self._after(self._next_start - now + self._conditions.start_seconds, self._finish, actor, "", result, 0)

    def _finish(self, actor, name, result, seconds):
        if not (actor.is_dead or actor.node.has_stopped):
            self._replies.append(Reply(actor.token, result))
            actor.token = None
            if name:
                self.busy_seconds[name] += seconds
                self.tasks[name] += 1


def _shape(actor):
    return tuple(actor.resources.items()), actor.avoided


def _fits(actor, node):
    has_room = all(node.free[name] >= amount - 1e-6 for name, amount in actor.resources.items())
    return has_room and node.name not in actor.avoided
