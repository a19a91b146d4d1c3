"""A store of a million sources against one of a thousand, and the files of one long film.

The sources are metadata and shots alone. Their links and column, and nearly all of their frames, objects and index
blocks, are listed and do not exist, so a step that reads any of them fails.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import psutil
import pyarrow as pa

from benchmarks.common import FLOBJECT, data, decoded, parser_of, scratch, sized, table
from flobject_scale import open_store
from flobject_scale.cluster.pool import LocalPool
from flobject_scale.media import jpeg
from flobject_scale.report.group_gallery import sampled_files
from flobject_scale.search.index import codes
from flobject_scale.search.index.blocks import BLOCK_ROWS, FRAME, IndexBlock
from flobject_scale.shots.table import SHOTS, ShotsTable
from flobject_scale.stages.coverage import coverage_of
from flobject_scale.stages.table_files import put_rows
from flobject_scale.store import tables
from flobject_scale.store.entries import Receipt, Shard, frame_id
from flobject_scale.store.folder import Blob, File
from flobject_scale.store.index_files import IndexFiles
from flobject_scale.store.object_tables import OBJECTS
from flobject_scale.store.shards import put_frames, with_features
from flobject_scale.upkeep.opening import working
from tests.support import s3
from tests.support.films import write_video
from tests.support.serving import served
from tests.support.vectors import film_rows

SOURCES, REPEATS = sized((1000, 1_000_000), (70, 700)), sized(5, 1)
PIECES, FILMS_A_SHARD = (110, 110, 110, 70), 7
SHARD_ROWS = FILMS_A_SHARD * sum(PIECES)
SHARDS_A_BLOCK, BLOCKS_A_SEGMENT = BLOCK_ROWS // SHARD_ROWS, 60
REAL_VECTORS = sized(16_000, 200)  # in each segment's first block; enough that it is memory-mapped, as a full one is
FILMS_A_COMMIT = 70_000
FILMS_A_FILE = {"shots": 35_000, "objects": 490, "links": 70_000, "columns": 840}  # that fill 4 MB
OBJECTS_A_FILM, LEARNED_WIDTH = 8, 384
COLUMN = "def greenness(frames):\n    return [image[..., 1].mean() for image in frames.images]\n"
# A search and a new video's links look at a few candidates' frames, which must therefore be real.
OTHER_CLIPS = "clips/traffic/*", "clips/other/*", "clips/people/[lm]*"
SEED_CLIP, ADDED_CLIP = "clips/movies/bikes.mp4", "clips/people/carphone.mp4"
MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def absent(place, number, size, suffix="parquet", **more):
    digest = hashlib.sha256(f"{place}{number}".encode()).hexdigest()
    return (File if more else Blob)(path=f"{place}/c{0:010d}-{digest[:16]}.{suffix}", size=size, sha256=digest, **more)


def counts_of(frames):
    return dict.fromkeys(("frames", "pairs", "usable", "moving"), frames)


def add_films(work, count):
    """Add films of 400 frames, seven to a shard."""
    first, keys = work.serial, list(next(work.catalogue.shards.rows()).features)
    for start in range(0, count, FILMS_A_COMMIT):
        rows = []
        for number in range(start, min(start + FILMS_A_COMMIT, count)):
            serial = first + number // FILMS_A_SHARD
            receipts = [Receipt(piece=n, outcome="done", serial=serial, **counts_of(f)) for n, f in enumerate(PIECES)]
            rows += film_rows(number, receipts)
            if number % FILMS_A_SHARD == 0:
                files = {"file": absent("frames", serial, 10**8)}
                files["features"] = {key: absent(f"features/{key}", serial, 10**7) for key in keys}
                counts = counts_of(sum(PIECES) * min(FILMS_A_SHARD, count - number))
                rows.append(Shard(last=Shard.key_of(serial), first=serial, memory=15 * 10**7, **files, **counts))
        work.commit(put=rows, serial=serial + 1)


def spans_of_files(work, first, place):
    """Each span of a table's files, with the numbers of its films."""
    step = FILMS_A_FILE[place.partition("/")[0]] // FILMS_A_SHARD
    for start in range(first, work.serial, step):
        stop = min(start + step, work.serial)
        yield (start, stop), range((start - first) * FILMS_A_SHARD, (stop - first) * FILMS_A_SHARD)


def add_shots(work, first, count):
    """Give each film a shot for each of its pieces."""
    like = stored_rows(work, "shots")[0]
    starts = 120.0 * np.arange(len(PIECES))
    for span, films in spans_of_files(work, first, "shots"):
        sources = [film_rows(number, [])[0] for number in films if number < count]
        shots = [
            like
            | {"source_id": source.source_id, "source": source.source, "frame_id": frame_id(source.source_id, start)}
            | {"start": start, "end": start + 120, "clean_start": start, "clean_end": start + 120, "parts": [start]}
            | {"first_frame": start, "last_frame": start + 119}
            for source in sources
            for start in starts
        ]
        work.commit([put_rows(work.outbox, "shots", pa.Table.from_pylist(shots, SHOTS), ShotsTable.recipe, span)])


def list_table(work, first, count, place, rows_a_film, **content):
    """List the files of a derived table as complete, like the real ones of the first few clips."""
    like = max(work.state.of_kind(place), key=coverage_of)
    files = []
    for span, films in spans_of_files(work, first, place):
        counts = {"rows": rows_a_film * sum(number < count for number in films)}
        file = absent(place, span[0], 4 * 2**20, recipe=like.recipe, span=span, counts=counts, notes=like.notes)
        files.append(file.model_copy(update=content))
    work.commit(files)
    return files


def add_objects(work, first, count):
    """List files of objects, and write those that the report samples. Each has the same rows, of unknown frames."""
    seeds = [row for row in stored_rows(work, "objects") if row["box"]]
    random = np.random.default_rng(0)
    rows = []
    for number in range(FILMS_A_FILE["objects"] * OBJECTS_A_FILM):
        seed = seeds[number % len(seeds)]
        embedding = np.round(random.normal(0, 0.05, LEARNED_WIDTH), 3)
        rows.append(seed | {"frame_id": frame_id(f"{number // OBJECTS_A_FILM:032x}", 0), "embedding": embedding})
    content = tables.encoded(tables.table_of(rows, OBJECTS), row_group=None)
    digest = hashlib.sha256(content).hexdigest()
    listed = list_table(work, first, count, "objects", OBJECTS_A_FILM, size=len(content), sha256=digest)
    for file in set(listed).intersection(sampled_files(work.state.of_kind("objects"))):
        work.folder.write(file.path, content)


def stored_rows(work, place):
    return [row for file in work.state.of_kind(place) for row in tables.read(work.folder, file).to_pylist()]


def add_index(work, first, count):
    """List blocks for those films. Each segment is real, and codes one real block of frames from all over the store."""
    files, random = IndexFiles.of(work.state, work.state.indexes["gist"]), np.random.default_rng(0)
    seeds = IndexBlock.read(work.folder, files.blocks[0]).vectors

    def some_vectors():
        """They are far from any real frame, because a search reads the pictures of its first hits."""
        return random.choice(seeds, REAL_VECTORS) + np.float16(random.normal(0, 0.1, (REAL_VECTORS, seeds.shape[1])))

    trained, settings = codes.train(some_vectors(), REAL_VECTORS, "compact", 0.98), work.settings.index
    recipe, counts = f"{settings.type}-{settings.recall}", {"frames": work.catalogue.total("frames")}
    new = [
        quantizer := work.outbox.put(
            files.place, "faiss", trained.data, recipe=recipe, counts=counts, notes=trained.notes
        )
    ]
    for start in range(first, work.serial, SHARDS_A_BLOCK * BLOCKS_A_SEGMENT):
        stop = min(start + SHARDS_A_BLOCK * BLOCKS_A_SEGMENT, work.serial)
        frames, vectors, blocks = np.zeros(REAL_VECTORS, FRAME), some_vectors(), []
        frames["source_id"] = [film_rows(n, [])[0].source_id for n in random.integers(count, size=REAL_VECTORS)]
        for at in range(start, stop, SHARDS_A_BLOCK):
            span = at, min(at + SHARDS_A_BLOCK, stop)
            rows = sum(shard.usable for shard in work.catalogue.shards_in(*span))
            block = (
                absent(files.place, at, 14 * 10**7, "arrow", span=span)
                if blocks
                else IndexBlock(frames, vectors).put(work.outbox, files.place, span)
            )
            blocks.append(block.model_copy(update={"counts": {"rows": rows, "frames": rows}}))
        coded = codes.encoded(trained.data, [(vectors, start << codes.ROW_BITS | np.arange(REAL_VECTORS))])
        counts = {"rows": sum(block.counts["rows"] for block in blocks)}
        segment = work.outbox.put(
            files.place, "faiss", coded, recipe=quantizer.sha256, span=(start, stop), counts=counts, notes=trained.notes
        )
        new += [*blocks, segment]
    work.commit(new)


def add_reported_frames(work):
    """Give real files to the shards that the report will show, now and after each of the next few runs."""
    seed = next(work.catalogue.shards.rows())
    rows = np.arange(SHARD_ROWS) % seed.frames
    frames = tables.read(work.folder, seed.file).take(np.sort(rows))
    features = {key: tables.read(work.folder, file).take(np.sort(rows)) for key, file in seed.features.items()}
    real = with_features(work.outbox, put_frames(work.outbox, frames), features)
    steps = {max(serial // 32, 1) for serial in range(work.serial, work.serial + 4 * REPEATS)}
    shown = work.catalogue.shards_at(serial for step in steps for serial in range(step, work.serial, step))
    work.commit(put=[shard.model_copy(update={"file": real.file, "features": real.features}) for shard in shown])


def column_beside(path):
    file = Path(path).with_name("colours.py")
    file.write_text(COLUMN)
    return f"{file}:greenness"


def synthetic_store(folder, count):
    store = open_store(
        folder, workers=0, quiet=True, settings={"features.set": "classic", "train.max_pairs": 8}
    )  # so nothing is learnt again
    if not folder.exists():
        store.run([data(SEED_CLIP), *(data("") / pattern for pattern in OTHER_CLIPS)])
        store.duplicates()
        store.discover()
        store.compute(column_beside(folder))
        with working(store.folder, {}, store.progress, workers=0) as work:
            first = work.serial
            add_films(work, count)
            add_shots(work, first, count)
            add_objects(work, first, count)
            list_table(work, first, count, "links", len(PIECES))
            list_table(work, first, count, "columns/greenness", sum(PIECES))
            add_index(work, first, count)
            add_reported_frames(work)
    return folder


def cold(*arguments):
    """A command's seconds and peak MB. A child's peak starts at its parent's, so a small process goes in between."""
    seconds, kilobytes = subprocess.check_output([sys.executable, "-Sc", MEASURE, FLOBJECT, *arguments]).split()[-2:]
    return float(seconds), int(kilobytes) / 1000


def steps(uri, query):
    """Yields the name, seconds and resident MB of each step as it ends. The store ends with the sources that it had."""
    store = ["--store", str(uri)]
    yield "status", *cold("status", *store)
    yield "search", *cold("search", query, *store)
    yield "filtered search", *cold("search", query, "--min-duration=1", *store)
    yield "discover --dry-run", *cold("discover", "--dry-run", *store)
    started = time.perf_counter()
    with served(uri) as server:
        memory = psutil.Process(server.pid).memory_info
        last_shot = None
        for name, path in {
            "server start": "health",
            "first /api/sources": "sources",
            "filtered /api/sources": "sources?contains=000069",
            "another filter": "sources?contains=000068",
            "first page of shots": "shots?limit=50",
            "the next page": "shots?limit=50&after={last}",
        }.items():
            answer = json.load(urlopen(f"{server.url}/api/{path.format(last=last_shot)}"))
            last_shot = answer["shots"][-1]["frame_id"] if "shots" in answer else None
            yield name, time.perf_counter() - started, memory().rss / 1e6
            started = time.perf_counter()
        print(f"{uri}: {memory().shared / 1e6:.0f} MB of the server's memory are mapped files", file=sys.stderr)
    yield "adding one video", *cold("run", data(ADDED_CLIP), *store, "--workers=0", "--column", column_beside(query))
    yield "removing one", *cold("remove", data(ADDED_CLIP), *store)
    cold("remove", "--undo", data(ADDED_CLIP), *store)


def in_s3(folder, query, client):
    """Each step's requests, and the MB that it sends."""
    bucket = f"store-{folder.name}"
    client.create_bucket(Bucket=bucket)
    with s3.proxy(client.meta.endpoint_url) as relay:
        uri, os.environ["AWS_ENDPOINT_URL"] = s3.upload(client, folder, bucket, "store"), relay.url
        for name, *_ in steps(uri, query):
            yield name, (len(relay.requests), relay.received / 1e6)
            relay.requests, relay.received = [], 0


def sizes(folder):
    query = folder / "query.jpg"
    query.write_bytes(jpeg.encode(next(decoded(data(SEED_CLIP))), 90))
    stores, runs = [synthetic_store(folder / str(count), count) for count in SOURCES], defaultdict(list)
    for _ in range(REPEATS):
        for store in stores:
            for name, *figures in steps(store, query):
                runs[name, store].append(figures)
    with scratch() as place, s3.s3_server(place) as client:
        os.environ.update(s3.ENVIRONMENT, XDG_CACHE_HOME=str(place))
        traffic = [dict(in_s3(store, query, client)) for store in stores]
    rows = []
    for name in traffic[0]:
        (small, least), (large, memory) = (np.median(runs[name, store], axis=0).tolist() for store in stores)
        requests, sent = zip(*(each[name] for each in traffic), strict=True)
        rows.append(
            (
                name,
                small,
                large,
                large / small,
                f"{least:.0f} and {memory:.0f}",
                "{} and {}".format(*requests),
                "{:.1f} and {:.1f}".format(*sent),
            )
        )
    table(
        ["step", *(f"{count:,} sources, s" for count in SOURCES), "ratio", "peak MB", "S3 requests", "MB written"], rows
    )


def film(folder):
    """Real pictures at two a second, so that two hours are quick to make and give the usual rows."""
    pictures = [
        frame
        for number, frame in enumerate(decoded(data("clips/movies/bigbuckbunny.mp4"), width=456, height=256))
        if number % 2
    ]
    seconds, LocalPool.size = sized(7200, 130), 32
    times = [number // 2 * sized(1, 20) + number % 2 / 25 for number in range(2 * seconds // sized(1, 20))]
    frames = (pictures[abs(n % (2 * len(pictures) - 2) - len(pictures) + 1)] for n in range(len(times)))
    path = write_video(folder / "film.mp4", frames, times=times, options={"preset": "ultrafast"})
    store = open_store(
        shutil.rmtree(folder / "film", ignore_errors=True) or folder / "film", features="classic", workers=0
    )
    store.extract(path)
    files = [path.stat().st_size / 1e6 for path in (folder / "film/frames").iterdir()]
    table(
        ["seconds of film", "planned workers", "frames", "frames files", "largest, MB"],
        [(seconds, 32, store.status().frames, len(files), round(max(files)))],
    )


def main():
    parts = {"sizes": sizes, "film": film}
    parser = parser_of(__doc__, parts)
    parser.add_argument("--out", type=Path, default=Path("scale-results"))
    options = parser.parse_args()
    (folder := options.out.resolve() / "catalogue").mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        parts[part](folder)


if __name__ == "__main__":
    main()
