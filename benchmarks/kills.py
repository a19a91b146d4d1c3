"""Commands that are killed at seeded store operations and then repeated, against a clean run and watched by a reader.

They add, replace, remove and compact. In a bucket they also meet errors, stalls and throttling.
"""

import argparse
import os
import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice, product
from typing import NamedTuple

from benchmarks.common import data, scratch, sized, table
from flobject_scale.errors import UsageError
from tests.support import emulators, s3
from tests.support.films import shot, write_video
from tests.support.stores import QUICK_OPTIONS, contents, dying_run, flobject_process, frames_by_source, quick_store

CLIPS = ["people/carphone.mp4", "people/lrs-shop.avi", "people/lrs-escalator.avi", "other/realshort.mp4"]
OPTIONS = [*QUICK_OPTIONS, "--set=store.stall_seconds=0.5", "--set=source.stall_seconds=0.5"]
JOBS = ("add", "replace", "remove", "compact")
PLACES = ("disk", "s3", "gs", "az")


class Clean(NamedTuple):
    before: dict
    after: dict
    contents: dict
    operations: list


def long_film(path, seed):
    """Of three pieces."""
    write_video(path, shot(seed, 250, 96, 64), times=[n // 2 * 2 + n % 2 / 10 for n in range(250)])


class Bench:
    """Sources on disk and in each server's bucket, and for each job the store that it starts from."""

    def __init__(self, folder, servers):
        self.folder, self.servers, self.sources = folder, servers, {}
        self.buckets = {place: server.new_bucket("kills") for place, server in servers.items()}
        for job in JOBS:
            films = folder / job
            long_film(films / "long.mp4", 1)
            for clip in CLIPS:
                shutil.copyfile(data("clips") / clip, films / clip.split("/")[1])
            self.sources[job] = {"disk": films, **self.upload(films, job)}
            for place, source in self.sources[job].items() if job != "add" else ():
                store = quick_store(folder / f"start-{job}-{place}")
                for part in ("long.mp4", "carphone.mp4", ""):  # several runs leave small files
                    store.run(f"{source}/{part}")
        self.change(folder / "replace")

    def upload(self, films, name):
        return {place: emulators.upload(films, f"{bucket}/{name}") for place, bucket in self.buckets.items()}

    def change(self, films):
        """A film is replaced, a clip is half copied, one is renamed over another, and one is touched."""
        long_film(films / "long.mp4", 2)
        os.truncate(films / "lrs-shop.avi", (films / "lrs-shop.avi").stat().st_size // 2)
        shutil.copyfile(films / "realshort.mp4", films / "carphone.mp4")
        (films / "lrs-escalator.avi").touch()
        self.upload(films, "replace")

    def new_store(self, job, place, name):
        start = self.folder / f"start-{job}-{place}"
        if place != "disk":
            return emulators.upload(start, f"{self.buckets[place]}/{name}")
        return shutil.copytree(start, self.folder / name) if start.exists() else self.folder / name

    def command(self, job, place, uri, workers=0):
        source, options = self.sources[job][place], ["--store", uri, *OPTIONS]
        if job == "remove":
            return ["remove", f"{source}/l*", *options]
        return [*(["compact"] if job == "compact" else ["run", source]), *options, "--workers", workers]

    def clean(self, job, place):
        store = quick_store(self.new_store(job, place, name := f"clean-{job}-{place}"))
        before = {} if job == "add" else frames_by_source(store)
        status, operations = dying_run(self.command(job, place, store.folder.uri), self.folder / f"{name}.journal")
        assert status == 0
        return Clean(before, frames_by_source(store), contents(store), operations)


@contextmanager
def reading(store):
    """Yields the list of what a reader has found so far, with an entry for each commit that it came upon."""
    views, stop = [], threading.Event()

    def read():
        seen, is_last = None, False
        while not is_last:
            is_last = stop.wait(0.05)
            with suppress(UsageError):  # there is no store yet
                if (length := store.reader.state().length) != seen:
                    seen = length
                    views.append(frames_by_source(store))

    with ThreadPoolExecutor(1) as thread:
        reader = thread.submit(read)
        try:
            yield views
        finally:
            stop.set()
        reader.result()


def is_whole(view, clean):
    """Whether each source that had rows has all of its old ones, or all of its new ones. A new film may be in part."""
    return all(view.get(name) in (old, clean.after.get(name)) for name, old in clean.before.items())


@contextmanager
def unreliable(bench, place, seed):
    """Yields the variables that send a command's requests through faults, and the list of those requests."""
    if place == "disk":
        yield {}, []
        return
    throttling = [fault for fault in s3.THROTTLING if place == "s3" or fault[0] == 429]  # only S3 throttles with a 400
    server = bench.servers[place]
    with s3.proxy(server.url, s3.random_faults(0.05, seed, stalls=True, throttling=throttling)) as flaky:
        yield server.variables(flaky.url), flaky.requests


def trial(bench, number, job, place, clean):
    choose, on_ray = random.Random(number), job != "remove" and number % 11 == 10
    at, side = choose.randrange(len(clean.operations)), choose.choice(["before", "after"])
    store = quick_store(uri := bench.new_store(job, place, f"run{number}"))
    with unreliable(bench, place, number) as (env, requests), reading(store) as views:
        journal = bench.folder / f"{number}.journal"
        plan = {"at": at, "side": side, "victim": "writer" if on_ray else "driver"}
        status, _ = dying_run(bench.command(job, place, uri, 2 * on_ray), journal, env=env, **plan)
        again = flobject_process(*bench.command(job, place, uri), env=env)
    counts = {
        "runs": 1,
        "driver killed": status < 0,
        "ended as a clean run": again.returncode == 0 and contents(store) == clean.contents,
        "commits read": len(views),
        "with every source whole": sum(is_whole(view, clean) for view in views),
        "faults": sum(bool(fault) for *_, fault in requests),
    }
    if not counts["ended as a clean run"] or counts["with every source whole"] < len(views):
        print(number, job, place, plan, clean.operations[at], counts, again.stderr, flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=sized(200, 4))
    parser.add_argument("--places", nargs="+", choices=PLACES, default=PLACES[:2])
    options = parser.parse_args()
    cases = list(islice(cycle(product(options.places, JOBS)), options.runs))
    with scratch() as folder, ExitStack() as stack, ThreadPoolExecutor(sized(3, 1)) as threads:
        clouds = [place for place in options.places if place != "disk"]
        bench = Bench(folder, {cloud: stack.enter_context(emulators.emulator(cloud, folder)) for cloud in clouds})
        cleans = {(place, job): bench.clean(job, place) for place, job in set(cases)}
        results = list(threads.map(lambda n: trial(bench, n, *cases[n][::-1], cleans[cases[n]]), range(len(cases))))
    totals = {job: Counter() for job in (*JOBS, "all")}
    for (_, job), counts in zip(cases, results, strict=True):
        for name in (job, "all"):
            totals[name].update({key: int(value) for key, value in counts.items()})
    table(["job", *results[0]], ((job, *(total[key] for key in results[0])) for job, total in totals.items()))
    total = totals["all"]
    raise SystemExit(
        total["ended as a clean run"] < total["runs"] or total["with every source whole"] < total["commits read"]
    )


if __name__ == "__main__":
    main()
