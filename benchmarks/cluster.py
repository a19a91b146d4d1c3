"""Thousands of workers: the real driver, pool and store, on MinIO behind 30 ms, against simulated workers.

Real runs on two workers give the tasks' times. `validation` checks the simulation against another real run.
"""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import av

from benchmarks.common import parser_of, scratch, sized, table
from benchmarks.latency import distant_bucket
from benchmarks.simulation import corpora, discovering, duplicating, indexing, quantizing, tracking  # noqa: F401
from benchmarks.simulation.calibration import Calibration, ray_costs, recording
from benchmarks.simulation.corpora import Corpus
from benchmarks.simulation.flda import million_pairs
from benchmarks.simulation.nodes import CALM, Conditions
from benchmarks.simulation.running import opened, real_seconds, simulate
from benchmarks.simulation.stand_ins import STAND_INS
from benchmarks.simulation.workers import simulated_workers
from flobject_scale import pipeline
from flobject_scale.ingest.extract import ExtractRequest
from flobject_scale.settings import Access
from flobject_scale.store.folder import Folder
from tests.support.s3 import upload

REAL_WORKERS = 2
REAL_STORE = "s3://bench/calibration"
SETTINGS = {"train.max_pairs": sized(200, 8)}  # so that both real runs train on as many pairs
FILM_SECONDS = 7200


def run(source, work):
    pipeline.run(work, ExtractRequest([source]))


# In the order in which they go over one store.
COMMANDS = {
    "run": run,
    "discover": lambda _, work: pipeline.discover(work, (), every_frame=False, dry_run=False),
    "track": lambda _, work: pipeline.track(work, (), dry_run=False),
    "duplicates": lambda _, work: pipeline.duplicates(work, prefer=()),
}
REAL_COMMANDS = COMMANDS | {"track": tracking.track_a_few}
VALIDATED = ("run", "discover")


class Bench:
    """A bucket with the real run's store, and the calibration. Both are kept in a folder, and made only if missing."""

    def __init__(self, folder, bucket):
        self.folder = folder
        self.bucket = bucket
        self.footage = corpora.real_footage(folder / "footage", sized(20, 2), sized(corpora.CLIP_SECONDS, 1))
        self._file = folder / "calibration.json"
        self.calibration = Calibration.load(self._file) if self._file.exists() else Calibration()
        self.calibration.facts["store"] = REAL_STORE

    def calibrate(self, names):
        """Time each command on real footage, and then the trials of the tasks that it does not show well."""
        facts = self.calibration.facts
        if not self.calibration.ray:
            self.calibration.ray = ray_costs(sized(1000, 10))
        for name in names:
            if f"{name} seconds" not in facts:
                command = partial(REAL_COMMANDS[name], self.uploaded(self.footage[0]))
                with recording(self.calibration):
                    facts[f"{name} seconds"], _ = real_seconds(REAL_STORE, name, command, REAL_WORKERS, SETTINGS)
                self.calibration.save(self._file)
        tried = facts.setdefault("trials", [])
        needed = [stand_in for stand_in in STAND_INS.values() if f"{stand_in.command} seconds" in facts]
        if untried := [stand_in for stand_in in needed if stand_in.name not in tried]:
            with recording(self.calibration), opened(REAL_STORE, "", 1, SETTINGS) as work:
                for stand_in in untried:
                    for function, tasks in stand_in.trials(work):
                        list(work.pool.map(function, tasks))
                    tried.append(stand_in.name)
                    self.calibration.save(self._file)
            self.calibration.save(self._file)

    def uploaded(self, footage):
        if not any(Folder(f"s3://bench/footage/{footage.name}", Access()).paths()):
            upload(self.bucket.client, footage, "bench", f"footage/{footage.name}")
        return f"s3://bench/footage/{footage.name}"

    def corpus(self, name, lengths, footage):
        """A corpus of such lengths, at the bit rate of some real footage."""
        film = footage / "film.mp4"
        return Corpus(name, lengths, film.stat().st_size / seconds_of(film))

    def simulated(self, corpus, workers, names, conditions=None, is_quiet=True, settings=()):
        """Yield each command's name and outcome, with a new store for `run`. Each has a process of its own."""
        store = f"s3://bench/{corpus.name}"
        world = self.folder / f"{corpus.name}.world"
        if "run" in names:
            emptied(store)
            world.unlink(missing_ok=True)
        bucket = replace(self.bucket, client=None)
        for name in names:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                arguments = bucket, self.calibration, corpus, world, store, name, workers, conditions, is_quiet
                yield name, process.submit(_simulate, *arguments, dict(settings)).result()


def _simulate(bucket, calibration, corpus, world, store, name, workers, conditions, is_quiet, settings):
    with (
        corpora.listed(corpus) as endpoint,
        simulated_workers(calibration, corpus, world if world.exists() else None) as simulated,
    ):
        command = partial(COMMANDS[name], corpora.URI)
        settings = settings | {"source.endpoint_url": endpoint}
        outcome = simulate(bucket, store, name, command, simulated, workers, conditions, settings, is_quiet)
        simulated.ask(partial(_save, world))
    return outcome


def _save(path, world):
    path.write_bytes(pickle.dumps(world))


def emptied(uri):
    folder = Folder(uri, Access())
    folder.delete_many(list(folder.paths(hidden=True)))
    return uri


def seconds_of(video):
    with av.open(str(video)) as container:
        return container.duration / av.time_base


def validation(bench, options):
    """A real run on other footage than the calibration's, and the simulation's prediction of it."""
    footage = bench.footage[1]
    source = bench.uploaded(footage)
    store = emptied("s3://bench/real")
    names = [name for name in options.commands if name in VALIDATED]
    real = {name: real_seconds(store, name, partial(COMMANDS[name], source), REAL_WORKERS, SETTINGS) for name in names}
    lengths = tuple((1, seconds_of(video)) for video in sorted(footage.iterdir()))
    conditions = Conditions(cpus_a_node=REAL_WORKERS, can_grow=False, **CALM)
    rows = []
    corpus = bench.corpus("like", lengths, footage)
    for name, outcome in bench.simulated(corpus, 2, names, conditions, settings=SETTINGS):
        seconds, stages = real[name]
        rows.append((f"`{name}`", seconds, outcome.seconds, f"{outcome.seconds / seconds - 1:+.0%}"))
        rows += [(f"its {stage}", stages[stage], outcome.stage_seconds.get(stage, 0.0), "") for stage in stages]
    table(["on two workers", "real s", "simulated s", "error"], rows)


def at_scale(bench, options, name, count, seconds):
    corpus = bench.corpus(name, ((count, seconds),), bench.footage[0])
    header = ["workers", "command", "minutes", "busy", "core-hours", "the driver's CPU, ms a video", "its GB"]
    header += ["its requests", "GB kept", "written over kept", "lost nodes"]
    for workers in options.workers:
        print(f"\n{count:,} videos of {seconds:,} s")
        for command, outcome in bench.simulated(corpus, workers, options.commands, is_quiet=not options.verbose):
            table(header, [_row(command, outcome, count)])
            stages = ", ".join(f"{stage} {seconds:.0f}" for stage, seconds in outcome.stage_seconds.items())
            print(f"\n{command}, seconds by stage: {stages}")
            busy = outcome.busy_seconds.most_common()
            table(["task", "calls", "core-hours"], [(task, outcome.tasks[task], time / 3600) for task, time in busy])


def _row(command, outcome, count):
    return (
        f"{outcome.workers:,}",
        f"`{command}`",
        f"{outcome.seconds / 60:.1f}",
        f"{outcome.busy_share:.1%}",
        f"{outcome.busy_seconds.total() / 3600:,.0f}",
        1000 * outcome.driver_cpu_seconds / count,
        f"{outcome.driver_bytes / 1e9:.2f}",
        f"{outcome.requests:,}",
        f"{outcome.added_bytes / 1e9:,.1f}",
        f"{outcome.written_bytes / max(outcome.added_bytes, 1):.2f}",
        outcome.lost_nodes,
    )


PARTS = {
    "validation": validation,
    "clips": lambda bench, options: at_scale(bench, options, "clips", options.clips, corpora.CLIP_SECONDS),
    "films": lambda bench, options: at_scale(bench, options, "films", options.films, FILM_SECONDS),
    "flda": lambda bench, options: million_pairs(bench, emptied),
}


def main():
    parser = parser_of(__doc__, PARTS)
    parser.add_argument("--keep", type=Path, help="a folder in which the calibration lasts")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=sized(list(COMMANDS), list(VALIDATED)))
    parser.add_argument("--workers", nargs="+", type=int, default=sized([2000, 10_000], [20]))
    parser.add_argument("--clips", type=int, default=sized(1_000_000, 100))
    parser.add_argument("--films", type=int, default=sized(5000, 2))
    parser.add_argument("--verbose", action="store_true", help="show the driver's progress, in simulated time")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = options.keep or stack.enter_context(scratch())
        (folder / "bucket").mkdir(parents=True, exist_ok=True)
        bench = Bench(folder, stack.enter_context(distant_bucket(folder / "bucket")))
        bench.calibrate(options.commands)
        for part in options.parts:
            PARTS[part](bench, options)


if __name__ == "__main__":
    main()
