"""The CPU of a trivial user's column, beside that of merely reading and decoding the same frames."""

from itertools import count

from benchmarks.common import clips, cpu_seconds, scratch, sized, table
from flobject_scale import column, open_store
from flobject_scale.cluster.pool import one_thread
from flobject_scale.media import jpeg
from flobject_scale.store import tables

REPEATS = sized(7, 1)


def read_and_decode(store):
    for shard in store.reader.catalogue().shards.rows():
        for frames in tables.read_rows(store.folder, shard.file, ["image"]):
            for image in frames["image"].to_pylist():
                jpeg.decode(image)


def first_pixel(frames):
    return [image[0, 0, 0] for image in frames.images]


def main():
    with scratch() as folder:
        settings = {"extract.every": sized(0.04, 1)}
        store = open_store(folder, features="classic", settings=settings, workers=0, quiet=True)
        store.extract(clips())
        store.report()  # which every later command keeps current
        versions = count()

        def compute():
            """All of a call: planning, the trial, the commits and the report. A new version starts again."""
            return store.compute(column(version=next(versions))(first_pixel))

        frames = compute().frames  # this also loads the libraries
        with one_thread():
            # In turns, so that a slow spell of the machine falls on both.
            times = [(cpu_seconds(lambda: read_and_decode(store)), cpu_seconds(compute)) for _ in range(REPEATS)]
    baseline, ours = map(min, zip(*times, strict=True))
    table(
        ["frames", "reading and decoding, CPU s", "compute, CPU s", "ratio"],
        [[frames, baseline, ours, ours / baseline]],
    )


if __name__ == "__main__":
    main()
