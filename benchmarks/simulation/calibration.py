"""Timing the tasks of real runs on Ray, and predicting other tasks' times from them."""

import json
import os
import pickle
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from statistics import fmean
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy.optimize import nnls

from benchmarks.simulation.stand_ins import STAND_INS, name_of
from flobject_scale.cluster import actors
from flobject_scale.cluster.connection import Connection


@dataclass
class Calibration:
    """By task name, each real call's amounts, with its `seconds` and whether it was its worker's `first`."""

    calls: dict = field(default_factory=dict)
    ray: dict = field(default_factory=dict)  # the measured fields of `Conditions`
    facts: dict = field(default_factory=dict)  # anything else that a real run has shown

    @classmethod
    def load(cls, path):
        return cls(**json.loads(path.read_text()))

    def save(self, path):
        path.write_text(json.dumps(asdict(self), indent=1))

    def ratio(self, name, amount, other):
        """One amount over another, each summed over a task's real calls."""
        return sum(call[amount] for call in self.calls[name]) / sum(call[other] for call in self.calls[name])


class TaskTimes:
    """A non-negative linear fit of a task's seconds to its amounts, with the real calls' scatter around it."""

    def __init__(self, calls, work):
        self._work = work
        warm = [call for call in calls if not call["first"] and any(call[name] for name in work)] or calls
        has_intercept = len({tuple(call[name] for name in work) for call in warm}) > len(work)
        self._constant = int(has_intercept)
        self._weights, _ = nnls(np.array([self._terms(call) for call in warm]), [call["seconds"] for call in warm])
        # A short call's scatter says little about a long one's, so each is drawn in proportion to its length.
        self._expected = [max(self.expected(call), 1e-6) for call in warm]
        self._ratios = [call["seconds"] / expected for call, expected in zip(warm, self._expected, strict=True)]
        excesses = [call["seconds"] - self.expected(call) for call in calls if call["first"]]
        self._loading_seconds = max(fmean(excesses), 0) if excesses and warm is not calls else 0

    def expected(self, amounts):
        return float(self._weights @ self._terms(amounts))

    def seconds_for(self, name):
        """The fitted seconds for a unit of one amount."""
        return float(self._weights[1 + self._work.index(name)])

    def draw(self, amounts, is_first, random):
        [ratio] = random.choices(self._ratios, self._expected)
        return self.expected(amounts) * ratio + (self._loading_seconds if is_first else 0)

    def _terms(self, amounts):
        return np.array([self._constant, *(amounts[name] for name in self._work)], float)


class _Timed(NamedTuple):
    result: object
    seconds: float
    process: int


def _timed(function, task):
    started = time.monotonic()
    return _Timed(function(task), time.monotonic() - started, os.getpid())


class _RecordingConnection(Connection):
    """Real Ray, which also times the tasks that have stand-ins, and its own start."""

    def __init__(self, calibration, *arguments):
        super().__init__(*arguments)
        self._calibration = calibration
        self._under_way = {}  # by token
        self._checked_at = {}
        self._seen = set()
        self._start_seconds = []

    @contextmanager
    def opened(self):
        started = time.monotonic()
        with super().opened() as can_grow:
            seconds = time.monotonic() - started
            yield can_grow
            started = time.monotonic()
        self._calibration.ray["connect_seconds"] = seconds + time.monotonic() - started
        self._calibration.ray["start_seconds"] = fmean(self._start_seconds)

    def share(self, function):
        return function, super().share(partial(_timed, function))

    def check(self, actor, shared_check, token):
        self._checked_at[token] = time.monotonic()
        super().check(actor, shared_check[0], token)

    def call(self, actor, shared_function, task, token):
        function, timed_function = shared_function
        self._under_way[token] = function, task
        super().call(actor, timed_function, task, token)

    def replies(self, timeout):
        return [self._recorded(reply) for reply in super().replies(timeout)]

    def _recorded(self, reply):
        if reply.token in self._checked_at:
            self._start_seconds.append(time.monotonic() - self._checked_at.pop(reply.token))
        if not isinstance(reply.value, bytes):
            return reply
        function, task = self._under_way.pop(reply.token)
        result, seconds, process = pickle.loads(reply.value)
        name = name_of(function)
        if name in STAND_INS:
            call = {"seconds": seconds, "first": (name, process) not in self._seen}
            self._calibration.calls.setdefault(name, []).append(call | STAND_INS[name].amounts(function, task, result))
            self._seen.add((name, process))
        return reply._replace(value=pickle.dumps(result))


@contextmanager
def recording(calibration):
    """A block in which the times of pools' tasks, and of the driver's own long steps, are added to a calibration."""
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(actors, "Connection", partial(_RecordingConnection, calibration)))
        for stand_in in STAND_INS.values():
            if module := stand_in.driver_module:
                recorded = partial(_recorded_step, calibration, stand_in, getattr(module, stand_in.function_name))
                patches.enter_context(mock.patch.object(module, stand_in.function_name, recorded))
        yield


def _recorded_step(calibration, stand_in, step, *arguments):
    function = partial(step, *arguments[:-1])
    result, seconds, _ = _timed(function, arguments[-1])
    call = {"seconds": seconds, "first": False} | stand_in.amounts(function, arguments[-1], result)
    calibration.calls.setdefault(stand_in.name, []).append(call)
    return result


def ray_costs(calls):
    """The driver's CPU seconds on real Ray for starting an actor, and for an empty task."""
    connection = Connection(None, 1)
    with connection.opened():
        function = connection.share(abs)
        costs = defaultdict(float)
        worker = connection.start({"CPU": 1}, ())
        for is_timed in (False, True):
            started = time.process_time()
            for _ in range(calls):
                connection.call(worker, function, 0, None)
                connection.replies(timeout=60)
            costs["call_cpu_seconds"] = is_timed * (time.process_time() - started) / calls
        started = time.process_time()
        for _ in range(calls // 5):  # they stay pending, as the one CPU is taken
            connection.check(connection.start({"CPU": 1}, ()), function, None)
        costs["start_cpu_seconds"] = (time.process_time() - started) / (calls // 5)
    return dict(costs)
