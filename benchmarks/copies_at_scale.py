"""The cost of `duplicates` and `match` on stores of two sizes, beside that of extracting real clips.

The stores' videos exist only as their rows: pans over collages of photographs. A fifth of them share an intro, a fifth
are from one fixed camera, and one in twenty is a copy. With no files behind them, nothing is decoded.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import cv2
import numpy as np

from benchmarks.common import clips, cpu_seconds, data, decoded, scratch, sized, table
from benchmarks.extraction import family_cpu_seconds
from flobject_scale import open_store
from flobject_scale.cluster.pool import one_thread
from flobject_scale.media import jpeg
from flobject_scale.search.index.building import update_indexes
from flobject_scale.store import tables
from flobject_scale.store.entries import Receipt, frame_id
from flobject_scale.upkeep.opening import working
from flobject_scale.vision.gist import gist
from tests.support.films import write_video
from tests.support.vectors import film_rows, recipes_without_words, shard_with

WIDTH, HEIGHT, SECONDS, SHOT = 448, 256, 50, 10
FILMS_A_SHARD = 20
INTRO, CAMERA = 10**7, 10**7 + 1


@cache
def photographs():
    return [
        cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
        for path in sorted(data("siftflow-lmo/images").iterdir())[:: sized(1, 50)]
    ]


def patch(random, width, height):
    picture, top, left = photographs()[random.integers(len(photographs()))], *random.integers(100, size=2)
    return cv2.resize(picture[top : top + 156, left : left + 156], (width, height))


def scene(random):
    return np.vstack([np.hstack([patch(random, 200, 170) for _ in range(3)]) for _ in range(2)])


def pictures(film, times):
    """A film's frames at some times within one shot."""
    film, shot = film - 2 * (film % 20 == 19), int(times[0] // SHOT)  # a copy is of an ordinary film
    random = np.random.default_rng([INTRO if film % 5 == 0 and not shot else film, shot])
    world, actor = scene(np.random.default_rng(CAMERA) if film % 5 == 1 else random), patch(random, 90, 90)
    (pan, walk), phases = random.uniform(0.2, 0.9, (2, 2)), random.uniform(0, 7, 4)
    for moment in times:
        x, y = ((1 + np.sin(pan * moment * (film % 5 != 1) + phases[:2] * (film % 5 != 1))) * (75, 41)).astype(int)
        picture, (left, top) = (
            world[y : y + HEIGHT, x : x + WIDTH].copy(),
            (1 + np.sin(walk * moment + phases[2:])) * (178, 82),
        )
        picture[int(top) :, int(left) :][:90, :90] = actor
        yield picture


def shard_of(outbox, recipes, number):
    rows, gists, films = [], [], range(number * FILMS_A_SHARD, (number + 1) * FILMS_A_SHARD)
    receipt = Receipt(piece=0, outcome="done", serial=number, frames=SECONDS, usable=SECONDS)
    entries = [film_rows(film, [receipt], f"/nowhere/{film}.mp4") for film in films]
    with one_thread():
        for film, (source, *_) in zip(films, entries, strict=True):
            for start in range(0, SECONDS, SHOT):
                for moment, picture in enumerate(pictures(film, range(start, start + SHOT)), start):
                    row = {"frame_id": frame_id(source.source_id, moment), "time": moment, "shot_start": start}
                    row |= {"shot_end": start + SHOT, "width": WIDTH, "height": HEIGHT, "crop": [0, 0, 1, 1]}
                    rows.append(row | {"blank": False, "moving": False, "image": jpeg.encode(picture, 80 + film % 10)})
                    gists.append(gist(picture))
    shard = shard_with(outbox, recipes, tables.table_of(rows, tables.FRAMES), gists)
    return [shard.numbered(number, number + 1), *sum(entries, ())]


def filled(uri, frames):
    store, shards = (
        open_store(uri, features="classic", workers=0, quiet=True),
        max(frames // SECONDS // FILMS_A_SHARD, 1),
    )
    with (
        ProcessPoolExecutor(2) as workers,
        working(store.folder, store.choices, store.progress, workers=0, new=True) as work,
    ):
        recipes = recipes_without_words(work)
        for number, rows in enumerate(workers.map(partial(shard_of, work.outbox, recipes), range(shards))):
            work.commit(put=rows, serial=number + 1, recipes=recipes)
        update_indexes(work)
    return store


def extraction_seconds(folder):
    """For each stored frame of `clips`."""
    store, started = open_store(folder / "clips", features="classic", workers=0, quiet=True), family_cpu_seconds()
    store.extract(clips())
    return (family_cpu_seconds() - started) / store.status().frames


def measured(folder, sizes):
    query, extraction = (
        write_video(folder / "query.mp4", pictures(2, 12.4 + np.arange(125) / 25)),
        extraction_seconds(folder),
    )
    for size in sizes:
        store = filled(folder / str(size), size)
        frames, started = store.status().frames, family_cpu_seconds()
        kinds = [pair.kind for pair in store.duplicates()]
        spent, films = family_cpu_seconds() - started, frames // SECONDS
        assert abs(store.match(query)[0].start - 12.4) < 0.1
        started = time.perf_counter()
        store.match(query)
        costs = spent, 1000 * spent / frames, spent / frames / extraction
        found = f"{kinds.count('whole')} of {films // 20}", kinds.count("partial")
        yield frames, *costs, *found, time.perf_counter() - started, cpu_seconds(lambda: sum(1 for _ in decoded(query)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, nargs="+", default=sized([20_000, 200_000], [1000]))
    costs = ["duplicates, CPU s", "ms a frame", "of extraction's"]
    with scratch() as folder:
        header = ["frames", *costs, "copies found", "pairs with the intro", "match, s", "decoding its clip, s"]
        table(header, measured(folder, parser.parse_args().frames))


if __name__ == "__main__":
    main()
