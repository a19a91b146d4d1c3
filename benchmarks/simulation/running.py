"""Running a batch command for real or against simulated workers, and measuring it."""

import hashlib
import pickle
import re
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path
from unittest import mock

import pyarrow as pa

from benchmarks.simulation.clock import Clock
from benchmarks.simulation.nodes import Actor, Conditions, SimulatedCluster
from benchmarks.simulation.stand_ins import STAND_INS
from flobject_scale.cluster import actors
from flobject_scale.copies.duplicates import batches, reviewing
from flobject_scale.progress import Progress
from flobject_scale.settings import Access
from flobject_scale.stages import filling_task
from flobject_scale.store import log, tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import Folder
from flobject_scale.upkeep.opening import working

_current = []  # the simulation that is under way, if any


@dataclass
class Outcome:
    """One command, from opening the store to releasing it. The report's page comes after the workers have gone."""

    workers: int
    seconds: float
    stage_seconds: dict
    busy_seconds: Counter  # by task name
    tasks: Counter
    driver_cpu_seconds: float
    driver_bytes: int  # the peak of its process
    written_bytes: int
    added_bytes: int  # by which the store has grown
    requests: int  # of the driver
    lost_nodes: int

    @property
    def busy_share(self):
        return self.busy_seconds.total() / self.workers / self.seconds


def current_simulation():
    """The clock and the cluster, for a command that replays a part of its work."""
    return _current[-1]


def opened(uri, name, workers, settings, is_quiet=True):
    """Open a store for a batch command, as the command line does."""
    folder = Folder(uri, Access())
    return working(folder, settings, Progress(quiet=is_quiet), workers=workers, command=name, new=name == "run")


def real_seconds(uri, name, command, workers, settings):
    """Run `command(work)` on an embedded Ray. Returns its seconds, and those of each stage."""
    started = time.monotonic()
    with opened(uri, name, workers, settings) as work:
        command(work)
    return time.monotonic() - started, work.seconds


def simulate(bucket, uri, name, command, simulated, workers, conditions, settings, is_quiet=True):
    """Run `command(work)` with the `simulated` workers' process behind a cluster of that many workers."""
    clock = Clock()
    conditions = replace(conditions or Conditions(), **simulated.ask(_measured_conditions))
    cluster = SimulatedCluster(clock, workers, conditions, simulated.perform)
    with clock.stopped():
        written_before = simulated.ask(_bytes_written)
        kept_before = _kept_bytes(uri)
        bucket.requests()
    started = clock.now()
    with _simulating(clock, cluster, simulated), opened(uri, name, workers, settings, is_quiet) as work:
        command(work)
    seconds = clock.now() - started
    cpu_seconds = clock.cpu_seconds()
    requests = bucket.requests()
    uploaded = sum(request.sent for request in requests if request.method == "PUT")
    return Outcome(
        workers=workers,
        seconds=seconds,
        stage_seconds=work.seconds,
        busy_seconds=cluster.busy_seconds,
        tasks=cluster.tasks,
        driver_cpu_seconds=cpu_seconds,
        driver_bytes=_peak_bytes(),
        written_bytes=simulated.ask(_bytes_written) - written_before + uploaded,
        added_bytes=_kept_bytes(uri) - kept_before,
        requests=len(requests),
        lost_nodes=cluster.lost_nodes,
    )


@contextmanager
def _simulating(clock, cluster, simulated):
    _current.append((clock, cluster))
    try:
        with (
            clock.in_force(),
            mock.patch.object(actors, "Connection", return_value=cluster),
            _made_up_on_the_driver(filling_task, "choose", clock, simulated),
            _made_up_on_the_driver(filling_task, "time_a_frame", clock, simulated),
            _made_up_on_the_driver(reviewing, "review", clock, simulated),
            _links_written_on_demand(clock, simulated),
            ExitStack() as steps,
        ):
            for stand_in in STAND_INS.values():
                if module := stand_in.driver_module:
                    steps.enter_context(_made_up_on_the_driver(module, stand_in.function_name, clock, simulated))
            yield
    finally:
        _current.pop()


def _made_up_on_the_driver(module, name, clock, simulated):
    """Have a task function's stand-in also answer the driver's own calls, which then wait for as long."""
    real = getattr(module, name)
    driver = Actor({}, frozenset())

    @wraps(real)
    def made_up(*arguments):
        with clock.stopped():
            function = pickle.dumps(partial(made_up, *arguments[:-1]))
            task_name, result, seconds = simulated.perform(function, pickle.dumps(arguments[-1]), driver)
            driver.has_run.add(task_name)
        clock.leap(seconds)
        return pickle.loads(result)

    return mock.patch.object(module, name, made_up)


def _links_written_on_demand(clock, simulated):
    """Have made-up files of links become real ones just before the driver reads them."""
    real = batches.links_in

    def links_in(folder, files):
        with clock.stopped():
            written = simulated.ask(partial(_written, folder, files))
        return real(folder, written)

    return mock.patch.object(batches, "links_in", links_in)


def _written(folder, files, world):
    def write(file):
        data = tables.encoded(pa.concat_tables(world.contents[file.path]), row_group=None)
        world.bytes_written -= len(data)  # the file has been counted, and the relay counts it again
        folder.write(file.path, data)
        return file.model_copy(update={"size": len(data), "sha256": hashlib.sha256(data).hexdigest()})

    return folder.map_reads(write, files)


def _peak_bytes():
    """This process's peak resident memory. `getrusage` would count its parent's too."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _kept_bytes(uri):
    folder = Folder(uri, Access())
    catalogue = Catalogue(folder, log.load(folder))
    return catalogue.total("bytes") + sum(file.size for file in catalogue.state.listed().values())


def _measured_conditions(world):
    return world.calibration.ray


def _bytes_written(world):
    return world.bytes_written
