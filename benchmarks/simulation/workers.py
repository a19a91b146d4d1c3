"""The process in which all simulated workers' tasks are made up or really run."""

import multiprocessing
import pickle
import time
import traceback
from contextlib import contextmanager
from functools import lru_cache

from benchmarks.simulation.calibration import TaskTimes
from benchmarks.simulation.stand_ins import STAND_INS, World, name_of
from flobject_scale.cluster.pool import one_thread
from flobject_scale.errors import FlobjectError


class Workers:
    """The driver's end of that process."""

    def __init__(self, pipe):
        self._pipe = pipe
        self._function = None

    def perform(self, function, task, actor):
        """As `SimulatedCluster` needs it. A function is sent only when it changes."""
        is_new = function is not self._function
        self._function = function
        return self._ask(_perform, function if is_new else None, task, actor.has_run)

    def ask(self, question):
        """Return what a module-level function gives for the workers' `World`."""
        return self._ask(_answer, question)

    def _ask(self, action, *arguments):
        self._pipe.send((action, arguments))
        answer, failure = self._pipe.recv()
        if failure:
            raise RuntimeError(f"a simulated worker failed:\n{failure}")
        return answer


@contextmanager
def simulated_workers(calibration, corpus, world_file=None):
    """Start the process. With `world_file`, it goes on from the world that was pickled there."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, calibration, corpus, list(STAND_INS.values()), world_file))
    process.start()
    try:
        yield Workers(ours)
    finally:
        process.kill()
        process.join()


class _State:
    def __init__(self, world):
        self.world = world
        self.function = None
        self.times = lru_cache(lambda name: TaskTimes(world.calibration.calls[name], STAND_INS[name].work))


def _serve(pipe, calibration, corpus, stand_ins, world_file):
    """Answer the driver. Unpickling `stand_ins` has imported their modules, and so registered them."""
    state = _State(pickle.loads(world_file.read_bytes()) if world_file else World(calibration, corpus))
    state.world.calibration = calibration
    with one_thread():
        while True:
            action, arguments = pipe.recv()
            try:
                pipe.send((action(state, *arguments), None))
            except Exception:
                pipe.send((None, traceback.format_exc()))


def _answer(state, question):
    return question(state.world)


def _perform(state, pickled_function, pickled_task, has_run):
    if pickled_function:
        state.function = pickle.loads(pickled_function)
    function = state.function
    task = pickle.loads(pickled_task)
    name = name_of(function)
    if stand_in := STAND_INS.get(name):
        result = stand_in.result(state.world, function, task)
        seconds = state.times(name).draw(
            stand_in.amounts(function, task, result), name not in has_run, state.world.random
        )
        stand_in.note_seconds(result, seconds)
    else:
        started = time.monotonic()
        try:
            result = function(task)
        except FlobjectError as error:
            result = error
        seconds = time.monotonic() - started
    return name, result if isinstance(result, FlobjectError) else pickle.dumps(result), seconds
