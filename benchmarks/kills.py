"""Commands that are killed at seeded store operations and then repeated, against a clean run and watched by a reader.

They add, replace, remove and compact. In S3 they also meet errors, stalls and throttling.
"""

import argparse
import os
import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle, islice, product
from typing import NamedTuple

from benchmarks.common import data, scratch, sized, table
from flobject_scale.errors import UsageError
from tests.support import s3
from tests.support.films import shot, write_video
from tests.support.stores import QUICK_OPTIONS, contents, dying_run, flobject_process, frames_by_source, quick_store

CLIPS = ["people/carphone.mp4", "people/lrs-shop.avi", "people/lrs-escalator.avi", "other/realshort.mp4"]
OPTIONS = [*QUICK_OPTIONS, "--set=store.stall_seconds=0.5", "--set=source.stall_seconds=0.5"]
JOBS, PLACES = ("add", "replace", "remove", "compact"), ("disk", "S3")


class Clean(NamedTuple):
    before: dict
    after: dict
    contents: dict
    operations: list


def long_film(path, seed):
    """Of three pieces."""
    write_video(path, shot(seed, 250, 96, 64), times=[n // 2 * 2 + n % 2 / 10 for n in range(250)])


class Bench:
    """Sources on disk and in S3, and for each job the store that it starts from."""

    def __init__(self, folder, client):
        self.folder, self.client, self.sources = folder, client, {}
        client.create_bucket(Bucket="kills")
        for job in JOBS:
            films = folder / job
            long_film(films / "long.mp4", 1)
            for clip in CLIPS:
                shutil.copyfile(data("clips") / clip, films / clip.split("/")[1])
            self.sources[job] = {"disk": films, "S3": s3.upload(client, films, "kills", job)}
            for place, source in self.sources[job].items() if job != "add" else ():
                store = quick_store(folder / f"start-{job}-{place}")
                for part in ("long.mp4", "carphone.mp4", ""):  # several runs leave small files
                    store.run(f"{source}/{part}")
        self.change(folder / "replace")

    def change(self, films):
        """A film is replaced, a clip is half copied, one is renamed over another, and one is touched."""
        long_film(films / "long.mp4", 2)
        os.truncate(films / "lrs-shop.avi", (films / "lrs-shop.avi").stat().st_size // 2)
        shutil.copyfile(films / "realshort.mp4", films / "carphone.mp4")
        (films / "lrs-escalator.avi").touch()
        s3.upload(self.client, films, "kills", "replace")

    def new_store(self, job, place, name):
        start = self.folder / f"start-{job}-{place}"
        if place == "S3":
            return s3.upload(self.client, start, "kills", name)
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


def trial(bench, number, job, place, clean):
    choose, on_ray = random.Random(number), job != "remove" and number % 11 == 10
    at, side = choose.randrange(len(clean.operations)), choose.choice(["before", "after"])
    store = quick_store(uri := bench.new_store(job, place, f"run{number}"))
    faults = s3.random_faults(0.05, number, stalls=True, throttling=True)
    with s3.proxy(bench.client.meta.endpoint_url, faults) as flaky, reading(store) as views:
        env, journal = {"AWS_ENDPOINT_URL": flaky.url}, bench.folder / f"{number}.journal"
        plan = {"at": at, "side": side, "victim": "writer" if on_ray else "driver"}
        status, _ = dying_run(bench.command(job, place, uri, 2 * on_ray), journal, env=env, **plan)
        again = flobject_process(*bench.command(job, place, uri), env=env)
    counts = {
        "runs": 1,
        "driver killed": status < 0,
        "ended as a clean run": again.returncode == 0 and contents(store) == clean.contents,
        "commits read": len(views),
        "with every source whole": sum(is_whole(view, clean) for view in views),
        "S3 faults": sum(bool(fault) for *_, fault in flaky.requests),
    }
    if not counts["ended as a clean run"] or counts["with every source whole"] < len(views):
        print(number, job, place, plan, clean.operations[at], counts, again.stderr, flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=sized(200, 4))
    cases = list(islice(cycle(product(PLACES, JOBS)), parser.parse_args().runs))
    with scratch() as folder, s3.s3_server(folder) as client, ThreadPoolExecutor(sized(3, 1)) as threads:
        os.environ.update(s3.ENVIRONMENT, AWS_ENDPOINT_URL=client.meta.endpoint_url)
        bench = Bench(folder, client)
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
