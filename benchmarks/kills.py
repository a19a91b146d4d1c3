"""Runs killed at seeded store operations and then resumed, against a clean run. S3 runs also meet injected errors."""

import argparse
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import data, scratch, table
from tests.support import s3
from tests.support.films import shot, write_video
from tests.support.stores import QUICK_OPTIONS, contents, dying_run, flobject, quick_store

CLIPS = ["people/carphone.mp4", "people/lrs-shop.avi", "people/lrs-escalator.avi", "other/realshort.mp4"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    runs = parser.parse_args().runs
    with scratch() as folder, s3.s3_server(folder) as client:
        os.environ.update(s3.ENVIRONMENT, AWS_ENDPOINT_URL=client.meta.endpoint_url)
        client.create_bucket(Bucket="kills")
        write_video(
            folder / "films/long.mp4", shot(1, 250, 96, 64), times=[n // 2 * 2 + n % 2 / 10 for n in range(250)]
        )
        for clip in CLIPS:
            (folder / "films" / clip.split("/")[1]).symlink_to(data("clips") / clip)
        sources = {"disk": folder / "films", "S3": s3.upload(client, folder / "films", "kills", "films")}

        def command(where, name, workers):
            uri = folder / name if where == "disk" else f"s3://kills/{name}"
            return uri, ["run", sources[where], "--store", uri, "--workers", workers, *QUICK_OPTIONS]

        clean, operations = {}, []
        for where in sources:
            uri, arguments = command(where, "clean", 0)
            _, operations = dying_run(arguments, folder / f"{where}.journal")
            clean[where] = contents(quick_store(uri))

        choose = random.Random(0)
        points = [at for _ in range(runs) for at in choose.sample(range(len(operations)), len(operations))]
        sides = [choose.choice(["before", "after"]) for _ in range(runs)]

        def trial(number):
            where, on_ray = ("disk", "S3")[number % 2], number % 5 == 0
            uri, arguments = command(where, f"run{number}", 2 * on_ray)
            plan = {"at": points[number], "side": sides[number], "victim": "writer" if on_ray else "driver"}
            with s3.proxy(client.meta.endpoint_url, s3.random_faults(0.05, number)) as flaky:
                env = {"AWS_ENDPOINT_URL": flaky.url}
                _, begun = dying_run(arguments, folder / f"{number}.journal", env=env, **plan)
                resumed = flobject(*command(where, f"run{number}", 0)[1], env=env)
            same = resumed.returncode == 0 and contents(quick_store(uri)) == clean[where]
            verb, path = begun[plan["at"]].split()
            if not same:
                print(number, where, plan, resumed.stderr)
            what = f"{plan['side']} a commit" if verb == "create" else f"{verb} {path.split('/')[0]}"
            return what, same, sum(bool(fault) for *_, fault in flaky.requests)

        with ThreadPoolExecutor(2) as threads:
            results = list(threads.map(trial, range(runs)))
    killed, matched = Counter(what for what, *_ in results), Counter(what for what, same, _ in results if same)
    table(
        ["killed at", "runs", "same as a clean run"], ((what, killed[what], matched[what]) for what in sorted(killed))
    )
    print(f"\n{matched.total()} of {runs} the same; {sum(faults for *_, faults in results)} S3 errors injected")
    raise SystemExit(matched.total() != runs)


if __name__ == "__main__":
    main()
