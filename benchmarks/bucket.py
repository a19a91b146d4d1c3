"""Searches of ten million vectors in a bucket that is 30 ms away. Run again, it builds only what is missing.

The index and the catalogue are real. Features and most frames are listed and do not exist.
"""

import os
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import faiss
import numpy as np

from benchmarks import crops
from benchmarks.catalogue import absent, counts_of
from benchmarks.common import parser_of, sized, table
from benchmarks.latency import distant_bucket, round_trips
from benchmarks.vectors import FILM, index_files, number_of, query_frames, recall_of
from flobject_scale import open_store
from flobject_scale.cluster.pool import one_thread
from flobject_scale.copies.matching.embeddings import QueryEmbedding
from flobject_scale.copies.matching.shortlist import HoughVotes
from flobject_scale.copies.matching.sightings import picture_embeddings
from flobject_scale.media.framing import query_regions, read_query
from flobject_scale.search.index.blocks import BLOCK_ROWS, FRAME, IndexBlock
from flobject_scale.search.index.segments import IvfBuilder
from flobject_scale.search.searcher import ANY_FRAME, searcher_for
from flobject_scale.stages.table import Context
from flobject_scale.store import pages, tables
from flobject_scale.store.entries import Receipt, Shard
from flobject_scale.store.shards import put_frames
from flobject_scale.store.sparse_copies import delete_copies
from flobject_scale.upkeep.opening import working
from flobject_scale.vision.gist import DIMENSIONS, scene_vectors
from tests.support import s3
from tests.support.vectors import film_rows, frames_of, recipes_without_words

REAL, VECTORS = sized((250_000, 10_000_000), (1500, 12_000))
FILMS_A_SHARD = 5
SHARD_ROWS = FILMS_A_SHARD * FILM
COMPARED = 10  # more frames than a search compares
BUCKET = "bench"
QUERIES = np.s_[:: sized(4, 16)]  # of those of `benchmarks.vectors`
NEW_COMMAND_EVERY = 6  # pictures
PIECE_FRAMES = sized(48, 8)
LONG_SECONDS = sized(2, 0.05)


def shard_vectors(folder):
    """The real vectors, and then without end blends of two crops of one clip in one flip, a shard at a time."""
    real = [scene_vectors(part) for part in crops.gists(folder / "gists", REAL)]
    shards = [part[start : start + SHARD_ROWS] for part in real for start in range(0, len(part), SHARD_ROWS)]
    yield from shards
    random = np.random.default_rng(0)
    while True:
        for vectors in shards:
            others = random.permutation(vectors)
            yield others + random.uniform(0.5, 1, (SHARD_ROWS, 1)).astype(np.float32) * (vectors - others)


def film_sources(serial):
    """The catalogue's rows for each film of a shard."""
    receipt = Receipt(piece=0, outcome="done", serial=serial, frames=FILM, usable=FILM)
    numbers = range(serial * FILMS_A_SHARD, (serial + 1) * FILMS_A_SHARD)
    return [film_rows(number, [receipt], f"/footage/{number:07d}.mp4") for number in numbers]


def add_block(work, recipes, key, vectors):
    """Commit a block of these vectors, with its shards and films."""
    serials = range(work.serial, work.serial + len(vectors) // SHARD_ROWS)
    films = [film for serial in serials for film in film_sources(serial)]
    rows = [row for film in films for row in film]
    for serial in serials:
        files = {"file": absent("frames", serial, 10**8)}
        files["features"] = {recipe: absent(f"features/{recipe}", serial, 10**7) for recipe in recipes}
        rows.append(Shard(last=Shard.key_of(serial), first=serial, memory=10**8, **files, **counts_of(SHARD_ROWS)))
    frames = np.zeros(len(vectors), FRAME)
    frames["source_id"] = np.repeat([source.source_id for source, *_ in films], FILM)
    frames["time"] = frames["shot_start"] = frames["shot_end"] = np.arange(len(frames)) % FILM
    halves = faiss.ScalarQuantizer(DIMENSIONS, faiss.ScalarQuantizer.QT_fp16).compute_codes(vectors).view(np.float16)
    block = IndexBlock(frames, halves).put(work.outbox, f"index/{key}", (serials.start, serials.stop))
    work.commit([block], put=rows, serial=serials.stop, recipes=recipes, indexes={"gist": key})


def build(store, folder, count, queries):
    """Fill a store with that many vectors and code them. Returns the numbers of each query's ten nearest."""
    truth = folder / f"truth-{count}.npy"
    with working(store.folder, store.choices, store.progress, workers=0, new=True) as work:
        recipes = recipes_without_words(work)
        [key] = (key for key, recipe in recipes.items() if recipe.encoder == "gist")
        if not truth.exists():
            exact = faiss.ResultHeap(len(queries), 10)
            shards = islice(shard_vectors(folder), count // SHARD_ROWS)
            start = 0
            while parts := list(islice(shards, BLOCK_ROWS // SHARD_ROWS)):
                vectors = np.concatenate(parts)
                squares, rows = faiss.knn(queries, vectors, 10)
                exact.add_result(squares, rows + start)
                if start == work.catalogue.total("frames"):
                    add_block(work, recipes, key, vectors)
                start += len(vectors)
            exact.finalize()
            np.save(truth, exact.I)
        IvfBuilder(work, key).update()
    return np.load(truth)


def write_compared_frames(store, pictures):
    """Give real files to the shards of the frames that these searches may compare with their pictures."""

    def candidates(searcher):
        for picture in pictures:
            regions = query_regions(read_query(picture, searcher.settings), searcher.settings)
            embeddings = picture_embeddings(searcher, regions, "gist")
            yield from islice(HoughVotes(embeddings, searcher.opened("gist")[1], ANY_FRAME).candidates(), COMPARED)

    source_ids = store.searching(lambda searcher: {candidate.source_id for candidate in candidates(searcher)})
    with working(store.folder, store.choices, store.progress, workers=0) as work:
        random = np.random.default_rng(0)
        rows = []
        for shard in work.catalogue.shards_of(work.catalogue.sources.get_many(source_ids).values()):
            frames = frames_of([source.source_id for source, *_ in film_sources(shard.first)], FILM)
            # Noise after each JPEG keeps the file from being so small that its pictures come along with its footer.
            images = [image + random.bytes(500) for image in frames["image"].to_pylist()]
            frames = frames.set_column(frames.column_names.index("image"), "image", [images])
            rows.append(shard.model_copy(update={"file": put_frames(work.outbox, frames).file}))
        work.commit(put=rows)


def prepared(folder, count, pictures, queries):
    """Build the store with no latency, and return its address and the exact answers."""
    uri, done = f"s3://{BUCKET}/store-{count}", folder / f"done-{count}"
    if not done.exists():
        with s3.s3_server(folder) as client:
            with suppress(client.exceptions.BucketAlreadyOwnedByYou):
                client.create_bucket(Bucket=BUCKET)
            access = {"store.endpoint_url": client.meta.endpoint_url}
            with mock.patch.dict(os.environ, s3.ENVIRONMENT):
                store = open_store(uri, features="classic", workers=0, settings=access)
                build(store, folder, count, queries)
                write_compared_frames(store, pictures[QUERIES])
        done.touch()
    return uri, np.load(folder / f"truth-{count}.npy")[QUERIES]


def opened(uri):
    """A store that has read its log and opened its index."""
    store = open_store(uri, settings={"store.endpoint_url": os.environ["AWS_ENDPOINT_URL"]}, quiet=True)
    store.searching(lambda searcher: searcher.opened("gist")[1].open())
    return store


def empty_memory():
    """Forget what this process has read, as a new command has."""
    of_frames = tables._id_ranges, tables._light_columns, tables._cached_group, tables._tail
    for cached in (pages._read_page, pages._fetch_page, *of_frames):
        cached.cache_clear()


def empty_caches(store):
    delete_copies(store.folder)
    empty_memory()


def new_command(uri, picture):
    """Open the store afresh and search it, with only what the machine's cache has."""
    empty_memory()
    return opened(uri).search(picture)


def measured(bucket, step):
    """A step's result, and its round trips, requests, MB, MB of the index, seconds and CPU seconds."""
    bucket.requests()
    started, cpu_started = time.perf_counter(), time.process_time()
    result = step()
    seconds = time.perf_counter() - started, time.process_time() - cpu_started
    requests = bucket.requests()
    received = sum(request.received for request in requests)
    of_index = sum(request.received for request in requests if "/index/" in request.path)
    return result, (round_trips(requests), len(requests), received / 1e6, of_index / 1e6, *seconds)


def whole_codes(store):
    """The baseline: read all the codes, as a search must that works on a local copy of them."""
    for file in index_files(store).segments:
        source = store.folder.open(file)
        while source.read(2**25):
            pass


def times(folder, uri, pictures, truth):
    figures, answers = defaultdict(list), []
    with distant_bucket(folder, BUCKET) as bucket:
        store, opening = measured(bucket, partial(opened, uri))
        figures["opening"] = [opening]
        store.search(pictures[0])  # loads the libraries
        for number, picture in enumerate(pictures):
            empty_caches(store)
            for step in ("first search", "the same again"):
                hits, row = measured(bucket, partial(store.search, picture))
                figures[step].append(row)
            answers.append([number_of(hit.source, hit.time) for hit in hits])
            if number % NEW_COMMAND_EVERY == 0:
                opened(uri)  # as the first command did
                _, row = measured(bucket, partial(new_command, uri, picture))
                figures["a second command, with its opening"].append(row)
        figures["baseline: all codes"] = [measured(bucket, partial(whole_codes, store))[1]]
        files = index_files(store)
    megabytes = sum(file.size for file in (*files.blocks, *files.segments)) / 1e6
    rows = []
    for step, runs in figures.items():
        chain, requests, received, of_index, seconds, cpu = np.median(runs, axis=0).tolist()
        most = max(run[3] for run in runs)
        shares = f"{of_index / megabytes:.2%}, at most {most / megabytes:.2%}"
        rows.append((step, round(requests), round(chain), f"{received:.1f}", shares, seconds, cpu))
    table(["medians", "requests", "longest chain", "MB", "share of the index", "seconds", "CPU seconds"], rows)
    lists = "{probes} of {lists}".format(**files.quantizer.notes)
    row = f"{files.frames:,}", round(megabytes), len(files.segments), lists, recall_of(truth, answers)
    table(["vectors", "index, MB", "segments", "lists probed", "recall at 10"], [row])


def trips(folder, uri, pictures):
    """Count the requests that must wait for each other, under a latency that dwarfs the CPU time of making them."""
    counts = []
    with distant_bucket(folder, BUCKET, LONG_SECONDS) as bucket:
        store, (opening, *_) = measured(bucket, partial(opened, uri))
        for picture in pictures[:: sized(20, 100)]:
            empty_caches(store)
            _, (count, *_) = measured(bucket, partial(store.search, picture))
            counts.append(count)
    table([f"round trips of {LONG_SECONDS} s to open", "of each first search"], [(opening, counts)])


def new_worker(store):
    """The index, as a worker of `duplicates` opens it."""
    searcher_for.cache_clear()
    _, index = searcher_for(Context(store.reader.catalogue(), store.settings())).opened("gist")
    index.open()
    return index


def pieces(folder, uri, queries):
    """Look up the frames of a piece as `duplicates` does. Each worker is new, and has only the machine's cache."""
    embeddings = [QueryEmbedding(float(number), vector, None) for number, vector in enumerate(queries)]
    first, second = embeddings[:PIECE_FRAMES], embeddings[PIECE_FRAMES : 2 * PIECE_FRAMES]
    rows = []
    with distant_bucket(folder, BUCKET) as bucket:
        store = opened(uri)
        empty_caches(store)
        for step, piece in (("cold", first), ("the same on another worker", first), ("another piece", second)):
            _, figures = measured(bucket, partial(HoughVotes, piece, new_worker(store), ANY_FRAME))
            _, requests, received, _, seconds, cpu = figures
            rows.append((step, requests, round(received), seconds, cpu))
    table([f"a piece of {PIECE_FRAMES} frames", "requests", "MB", "seconds", "CPU seconds"], rows)


def main():
    parts = ("times", "trips", "pieces")
    parser = parser_of(__doc__, parts)
    parser.add_argument("--out", type=Path, default=Path("scale-results"))
    parser.add_argument("--vectors", type=int, default=VECTORS)
    options = parser.parse_args()
    folder = options.out.resolve() / "bucket"
    with one_thread(), TemporaryDirectory() as cache, mock.patch.dict(os.environ, FLOBJECT_INDEX_CACHE=cache):
        pictures, queries = query_frames()
        uri, truth = prepared(folder, options.vectors, pictures, queries)
        if "times" in options.parts:
            times(folder, uri, pictures[QUERIES], truth)
        if "trips" in options.parts:
            trips(folder, uri, pictures[QUERIES])
        if "pieces" in options.parts:
            pieces(folder, uri, queries)


if __name__ == "__main__":
    main()
