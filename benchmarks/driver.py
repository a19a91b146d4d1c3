"""The driver's CPU time for one more clip, on real Ray: the slope between a few new clips and many."""

import time

from benchmarks.common import scratch, sized, table
from benchmarks.simulation.running import opened
from flobject_scale import pipeline
from flobject_scale.ingest.extract import ExtractRequest
from tests.support.films import shot, write_video

# The clips are tiny and the features classic, which spares the workers and not the driver.
SETTINGS = {"features.set": "classic", "features.words": 32, "train.max_pairs": 8, "extract.size": 64}
COUNTS = sized((100, 3100), (2, 4))
COMMANDS = {
    "run": lambda work, folder: pipeline.run(work, ExtractRequest([str(folder)])),
    "discover": lambda work, _: pipeline.discover(work, [], every_frame=False, dry_run=False),
}


def write_clips(folder, seeds):
    folder.mkdir()
    for seed in seeds:
        write_video(folder / f"{seed}.mp4", shot(seed, 6, 96, 64), rate=5)
    return folder


def driver_seconds(store, name, folder, workers=2):
    """The CPU seconds of all of this process's threads, and the seconds on the clock."""
    cpu_before = time.process_time()
    started = time.monotonic()
    with opened(str(store), name, workers, SETTINGS) as work:
        COMMANDS[name](work, folder)
    return time.process_time() - cpu_before, time.monotonic() - started


def main():
    few, many = COUNTS
    with scratch() as folder:
        store = folder / "store"
        first = write_clips(folder / "first", range(20))  # these train the model, and load this process's libraries
        for name in COMMANDS:
            driver_seconds(store, name, first, workers=sized(2, 0))
        seconds = {}
        for count, start in ((few, 20), (many, 20 + few)):
            clips = write_clips(folder / str(count), range(start, start + count))
            for name in COMMANDS:
                seconds[name, count] = driver_seconds(store, name, clips, workers=sized(2, 0))
    rows = []
    for name in COMMANDS:
        (few_cpu, few_clock), (many_cpu, many_clock) = seconds[name, few], seconds[name, many]
        slopes = (1000 * difference / (many - few) for difference in (many_cpu - few_cpu, many_clock - few_clock))
        rows.append((f"`{name}`", few_cpu, many_cpu, *slopes))
    table(["command", f"CPU s for {few:,} clips", f"for {many:,}", "CPU ms a clip", "ms a clip on the clock"], rows)


if __name__ == "__main__":
    main()
