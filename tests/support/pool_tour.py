"""A driver that takes pools through their modes on an autoscaling cluster, and prints what the workers had."""

import json
import os
import sys
import time
from collections import deque
from pathlib import Path

import ray

from flobject_scale.cluster import actors
from flobject_scale.errors import FlobjectError
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings


def holdings(seconds):
    time.sleep(seconds)
    resources = ray.get_runtime_context().get_assigned_resources()
    return {"GPU": 0, "visible": os.environ.get("CUDA_VISIBLE_DEVICES")} | resources


def die_every_other_time(mark):
    if not mark.exists():
        mark.touch()
        os._exit(1)
    mark.unlink()


def until(pool, name, amount):
    """The holdings of one task after another, up to the first with this much of a resource."""
    queue, found = deque([0]), []
    for [result] in pool.waves(holdings, queue):
        found.append(result)
        if result[name] != amount:
            queue.append(0.2)
    return found


def main(address, worker_gb, notes):
    def pool_of(workers, **cluster):
        chosen = {"worker_gb": float(worker_gb), "growth_seconds": 0.5} | cluster
        settings = Settings.of({f"cluster.{name}": value for name, value in chosen.items()})
        return actors.RayPool(workers, address, settings, Progress(), lambda: bool)

    seen = {}
    ray.init(address, log_to_driver=False)
    with pool_of(1) as pool:
        with pool.on_gpus():
            seen["on_gpus"] = until(pool, "GPU", 0.25)
        with pool.reserving(3 * 10**9):
            seen["reserving"] = until(pool, "memory", 3e9)
        with pool.keeping(1, 10**12):
            seen["most_memory"] = pool.memory
        with pool.reserving(10**12):
            [seen["too_large"]] = pool.map(holdings, [0])
        [seen["afterwards"]] = pool.map(holdings, [0])

        actors._ATTEMPTS = 2
        # One object twice has one id, as has a new task in the place of one that was freed.
        seen["survivors"] = len(list(pool.map(die_every_other_time, [Path(notes, "mark")] * 2)))
        try:
            list(pool.map(os._exit, [1]))
        except FlobjectError as error:
            seen["hopeless"] = str(error)
    with pool_of(1, gpu_share=0) as pool, pool.on_gpus():
        [seen["no_share"]] = pool.map(holdings, [0])
    with pool_of(None, worker_gb=3) as pool:
        seen["size"] = pool.size
    return seen


if __name__ == "__main__":
    results, sys.stdout = sys.stdout, sys.stderr  # Ray prints its news there
    print(json.dumps(main(*sys.argv[1:])), file=results)
