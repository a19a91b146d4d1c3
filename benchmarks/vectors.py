"""The index at one and ten million vectors, through the index stage and `search`, and beside Lance and autofaiss.

Run again, it builds only what is missing.
"""

import json
import os
import subprocess
import time
from itertools import islice
from pathlib import Path

import faiss
import numpy as np

from benchmarks import crops
from benchmarks.common import data, decoded, parser_of, sized, table
from flobject_scale import gist, open_store
from flobject_scale.cluster.pool import one_thread
from flobject_scale.media.framing import query_picture
from flobject_scale.search.searcher import ANY_FRAME
from flobject_scale.settings import Settings
from flobject_scale.store.index_files import IndexFiles
from flobject_scale.vision.gist import scene_vectors
from tests.support.vectors import add_vectors

REAL, FILM = sized(1_000_000, 1500), sized(500, 100)
PEERS = os.environ.get("FLOBJECT_PEERS", Path(__file__).parents[1] / ".venv-peers/bin/python")


def gists(folder, times):
    """The real ones, and then blends of two crops of one clip in one flip."""
    for copy in range(times):
        for number, part in enumerate(crops.gists(folder / "gists", REAL)):
            random, flips = np.random.default_rng([copy, number]), part.reshape(4, -1, part.shape[1])
            share = random.uniform(0.5, 1, (*flips.shape[:2], 1)).astype(np.float32) if copy else 1
            yield (share * flips + (1 - share) * random.permutation(flips, axis=1)).reshape(part.shape)


def query_frames():
    videos = sorted(data("motion-masks/videos").glob("davis-*"))
    frames = [frame for video in videos for frame in islice(decoded(video), 0, 48, 3)]
    return frames, scene_vectors(np.array([gist(query_picture(frame, Settings())) for frame in frames]))


def built(folder, times, queries):
    """A store of so many times the real vectors, the exact answers, and the CPU seconds of its index stage."""
    store = open_store(folder / f"store-{times}", features="classic", workers=0)
    truth, seconds = folder / f"truth-{times}.npy", folder / f"seconds-{times}"
    if not truth.exists():
        exact = faiss.ResultHeap(len(queries), 10)

        def searched_on_the_way():
            for number, part in enumerate(gists(folder, times)):
                squares, rows = faiss.knn(queries, scene_vectors(part), 10)
                exact.add_result(squares, rows + number * len(part))
                yield part

        add_vectors(store, searched_on_the_way(), FILM, shard_rows=5 * FILM, index=False)
        exact.finalize()
        np.save(truth, exact.I)
    if not seconds.exists():
        started = time.process_time()
        store.index()
        seconds.write_text(str(time.process_time() - started))
    return store, np.load(truth), float(seconds.read_text())


def number_of(name, seconds):
    return int(Path(name).stem) * FILM + round(seconds)


def recall_of(truth, answers):
    return float(np.mean([np.isin(wanted, found) for wanted, found in zip(truth, answers, strict=True)]))


def index_files(store):
    return IndexFiles.of(store.reader.state(), store.reader.state().indexes["gist"])


def sizes(folder, frames, queries):
    rows = []
    for times, (store, truth, seconds) in [(times, built(folder, times, queries)) for times in (1, 10)]:
        answers = [[number_of(hit.source, hit.time) for hit in store.search(frame)] for frame in frames]
        pictures, waits = [query_picture(frame, Settings()) for frame in frames], []
        for picture in pictures:
            started = time.perf_counter()
            store.search(picture)
            waits.append(1000 * (time.perf_counter() - started))
        files, count = index_files(store), times * REAL
        rows.append(
            (
                f"{count:,}",
                len(files.segments),
                "{probes} of {lists}".format(**files.quantizer.notes) if files.quantizer else "",
                recall_of(truth, answers),
                float(np.median(waits)),
                1000 / own_rate(store, queries)[0],
                round(sum(file.size for file in files.segments) / count),
                round(sum(file.size for file in files.blocks) / count),
                round(seconds),
            )
        )
    header = ["vectors", "segments", "probes", "recall at 10", "warm search, ms", "index alone, ms"]
    table([*header, "bytes in memory", "bytes on disk besides", "index stage, CPU s"], rows)


def own_rate(store, queries):
    """Queries a second from a vector to ten frames, and those frames' numbers."""

    def read(searcher):
        index = searcher.opened("gist")[1]
        for _ in range(2):
            started = time.perf_counter()
            found = [index.nearest(query, 10, ANY_FRAME)[0].frames for query in queries]
            rate = len(queries) / (time.perf_counter() - started)
        names = searcher.catalogue.current_names(key.decode() for frames in found for key in frames["source_id"])
        return rate, [[number_of(names[key.decode()], at) for key, at, *_ in frames.tolist()] for frames in found]

    return store.searching(read)


def peers(folder, _, queries):
    store, truth, seconds = built(folder, 1, queries)
    rate, answers = own_rate(store, queries)
    recall, files = recall_of(truth, answers), index_files(store)
    rows = [
        (
            "flobject",
            recall,
            round(rate),
            round(seconds),
            round(sum(f.size for f in files.blocks + files.segments) / REAL),
        )
    ]
    if not (folder / "vectors.npy").exists():
        arrays = {
            "queries": queries,
            "truth": truth,
            "vectors": np.concatenate(list(map(scene_vectors, gists(folder, 1)))),
        }
        for name, array in arrays.items():
            np.save(folder / f"{name}.npy", array)
    one_core = dict.fromkeys(("OMP_NUM_THREADS", "LANCE_CPU_THREADS", "RAYON_NUM_THREADS"), "1")
    for name in ("lance", "autofaiss"):
        command = [PEERS, "-P", Path(__file__).with_name("_peers.py"), name, folder, str(recall)]
        peer = json.loads(subprocess.check_output(command, env=os.environ | one_core).splitlines()[-1])
        rows.append((name, peer["recall"], round(peer["rate"]), round(peer["seconds"]), round(peer["bytes"] / REAL)))
    table([f"{REAL:,} vectors", "recall at 10", "queries a second", "built in, CPU s", "bytes a vector"], rows)


def main():
    parts = {"sizes": sizes, "peers": peers}
    parser = parser_of(__doc__, parts)
    parser.add_argument("--out", type=Path, default=Path("scale-results"))
    options = parser.parse_args()
    with one_thread():
        queries = query_frames()
        for part in options.parts:
            parts[part](options.out.resolve() / "vectors", *queries)


if __name__ == "__main__":
    main()
