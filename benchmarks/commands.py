"""Every command, on a small and a large input: cold from the command line, and warm from Python and over HTTP."""

import compileall
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import count, cycle, islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import requests

import flobject_scale
from benchmarks.common import FLOBJECT, clips, data, decoded, parser_of, scratch, sized, table
from benchmarks.extraction import decode_only
from benchmarks.retrieval import clip_frames, lmo
from flobject_scale import open_store
from tests.support.films import write_video
from tests.support.serving import served

HEADER = ["command", "input", "command line, s", "over the baseline", "Python, s", "HTTP, s", "decoding it, s"]
FLOOR = [sys.executable, "-c", "import cv2, numpy, pyarrow.parquet"]
SEARCH_HEADER = ["search", "ms", "baseline", "its ms", "over the baseline", "times as fast"]
REPEATS = sized(3, 1)


class Case(NamedTuple):
    words: list  # of the command line, but for the store
    call: Callable | None  # of a store
    route: str = ""


def seconds(function, repeats=REPEATS):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return min(times)


def command(*words):
    subprocess.run(list(map(str, words)), check=True, capture_output=True)


def row(name, given, cold, warm, http, decoding):
    """The baseline is a Python that imports OpenCV and Arrow, and decodes the input."""
    figures = (cold, cold / (seconds(lambda: command(*FLOOR)) + decoding), warm, http, decoding)
    return name, given, *("" if not figure else f"{figure:.3g}" for figure in figures)


def photographs(folder, width, height):
    """Several of one size, so that no answer is remembered. Grain makes an enlargement as costly as a real one."""
    paths = [folder / f"{width}-{number}.jpg" for number in range(REPEATS + 1)]
    for path, source in zip(paths, cycle(sorted(data("annotations/voc100").glob("**/*.jpg")))):
        picture = cv2.resize(cv2.imread(str(source)), (width, height), interpolation=cv2.INTER_CUBIC)
        cv2.imwrite(str(path), cv2.add(picture, np.random.default_rng(0).integers(6, size=picture.shape, dtype="u1")))
    return paths


def questions(picture, out):
    return {
        "search": Case(["search", picture], lambda store: store.search(picture), "search"),
        "search --rerank": Case(
            ["search", picture, "--rerank"], lambda s: s.search(picture, rerank=True), "search?rerank=1"
        ),
        "export hits": Case(["export", "hits", picture, "--out", out / "hits.csv"], None),
        "analyze": Case(["analyze", picture, "--out", out], lambda store: store.analyze(picture), "analyze"),
        "motion": Case(["motion", picture, "--out", out], lambda store: store.motion(picture), "motion"),
        "parse": Case(["parse", picture, "--out", out], lambda store: store.parse(picture), "parse"),
        "detect": Case(["detect", picture, "--out", out], lambda store: store.detect(picture), "detect"),
    }


def pictures(folder, store):
    sizes = sized({"0.3 megapixels": (640, 480), "48 megapixels": (8000, 6000)}, {"a small picture": (160, 120)})
    with served(store.folder.uri) as server:

        def post(route, path):
            requests.post(
                f"{server.url}/api/{route}", files={"file": path.read_bytes()}, timeout=600
            ).raise_for_status()

        for given, size in sizes.items():
            first, *others = photographs(folder, *size)
            decoding = seconds(lambda first=first: cv2.imread(str(first)))
            for name, case in questions(first, folder / "out").items():
                cold = seconds(
                    lambda case=case: command(FLOBJECT, *case.words, "--store", store.folder.uri), sized(2, 1)
                )
                warm = http = None
                if case.call:
                    case.call(store), post(case.route, first)
                    warm = min(seconds(lambda n=name, p=p: questions(p, folder)[n].call(store), 1) for p in others)
                    http = min(seconds(lambda c=case, p=p: post(c.route, p), 1) for p in others)
                yield row(name, given, cold, warm, http, decoding)
            pair = first, others[0]
            cold = seconds(lambda pair=pair: command(FLOBJECT, "align", *pair, "--out", folder / "out/pair.flo"), 1)
            flobject_scale.align(*pair)
            warm = seconds(lambda pair=others[-2:]: flobject_scale.align(pair[0], pair[-1]), 1)  # with no tokens kept
            yield row("align", given, cold, warm, None, 2 * decoding)


def batches(folder, store):
    album, numbers = folder / "album", count()
    album.mkdir()
    for path in lmo("train")[: sized(1000, 3)]:
        shutil.copy(path, album)
    size, frames = sized(((3840, 2160), 250), ((320, 180), 10))
    shots = (frame for clip in sorted(data("motion-masks/videos").glob("davis-*")) for frame in decoded(clip))
    options = {"preset": "ultrafast", "crf": "23", "coder": "1", "deblock": "1"}
    film = write_video(folder / "4k.mp4", (cv2.resize(each, size) for each in islice(shots, frames)), options=options)
    clip = data("clips/people/mmaction-basketball.mp4")

    def fresh():
        return shutil.copytree(store.folder.uri, folder / f"copy{next(numbers)}")

    inputs = {"a short clip": clip, "10 s of 4K": film, "1,000 pictures": album}
    for given, path in inputs.items():
        is_album = path == album
        decoding = seconds(
            lambda p=path, a=is_album: [*map(cv2.imread, map(str, p.iterdir()))] if a else decode_only(p), 1
        )
        one, other = fresh(), open_store(fresh(), quiet=True)
        cold = seconds(lambda p=path, s=one: command(FLOBJECT, "run", p, "--store", s), 1)
        yield row("run", given, cold, seconds(lambda p=path, s=other: s.run(p), 1), None, decoding)
        cold = seconds(lambda p=path, s=one: command(FLOBJECT, "run", p, "--store", s), 1)
        yield row("run, with nothing new", given, cold, seconds(lambda p=path, s=other: s.run(p), 1), None, 0)
        cold = seconds(lambda p=path: command(FLOBJECT, "plan", p), 1)
        yield row("plan", given, cold, seconds(lambda p=path: flobject_scale.plan(p, quiet=True), 1), None, decoding)
        cold = seconds(lambda p=path, s=one: command(FLOBJECT, "remove", p, "--store", s), 1)
        yield row("remove", given, cold, seconds(lambda p=path, s=other: s.remove(p), 1), None, 0)
    every = sorted(album.iterdir())
    cold = seconds(lambda: command(FLOBJECT, "search", *every, "--store", store.folder.uri), 1)
    yield row("search", "1,000 pictures", cold, None, None, decoding)


def search_row(name, ours, baseline, theirs):
    return name, f"{1000 * ours:.1f}", baseline, f"{1000 * theirs:.1f}", ours / theirs, theirs / ours


def search(folder, store):
    """A cold search against a bare Python, and one more picture of a folder against a `transformers` loop."""
    import torch

    from benchmarks.learned import transformers_loop

    def searching(path):
        return seconds(lambda: command(FLOBJECT, "search", path, "--store", store.folder.uri), 1)

    photos = sorted(data("annotations/voc100").glob("**/*.jpg"))
    bare = [*FLOOR[:-1], f"{FLOOR[-1]}; cv2.imread({str(photos[0])!r})"]
    turns = [(searching(photos[0]), seconds(lambda: command(*bare), 1)) for _ in range(sized(7, 1))]
    cold, floor = np.min(turns, axis=0)
    yield search_row("cold", cold, "Python with OpenCV and Arrow", floor)

    sample = [cv2.imread(str(path)) for path in photos[: sized(4, 1)]]
    loop = transformers_loop(sample)
    loops = {}
    for threads in sorted({1, cv2.getNumThreads()}):
        torch.set_num_threads(threads)
        loops[f"transformers, threads: {threads}"] = seconds(loop) / len(sample)

    albums = {name: folder / name for name in ("small scenes", "photographs", "frames of stored videos")}
    for album in albums.values():
        album.mkdir()
    for path in lmo("train")[: sized(300, 3)]:
        shutil.copy(path, albums["small scenes"])
    for path in photos:
        shutil.copy(path, albums["photographs"])
    for number, (_, frame) in enumerate(clip_frames(sized(4, 1), stored_clips())):
        cv2.imwrite(str(albums["frames of stored videos"] / f"{number}.jpg"), frame[..., ::-1])
    for name, album in albums.items():
        first, *others = sorted(album.iterdir())
        one_more = (searching(album) - searching(first)) / len(others)
        yield from (search_row(f"one more of {name}", one_more, *baseline) for baseline in loops.items())


def upkeep(folder, store):
    cases = [
        Case(["status"], lambda store: store.status(), "store"),
        Case(["labels"], lambda store: store.labels()),
        Case(["verify"], lambda store: store.verify()),
        Case(["report"], lambda store: store.report()),
        Case(["export", "model", "--out", folder / "m.npz"], lambda store: store.analyzer().save(folder / "m.npz")),
        Case(["index", "--by", "gist"], lambda store: store.index("gist")),
        Case(["vocabulary", "--set=features.seed=1"], lambda store: opened(store, "features.seed").vocabulary()),
        Case(["train", "--set=train.seed=1"], lambda store: opened(store, "train.seed").train()),
        Case(["annotate", clips()[0]], lambda store: store.annotate(sources=clips()[0])),
        Case(["discover"], lambda store: store.discover()),
        Case(["groups"], lambda store: store.groups()),
        Case(["export", "objects", "--out", folder / "coco"], lambda store: store.export_objects(folder / "warm")),
        Case(["compact"], lambda store: store.compact()),
    ]

    def opened(store, seed):
        return open_store(store.folder.uri, settings={seed: 1}, quiet=True)

    one, other = (shutil.copytree(store.folder.uri, folder / name) for name in ("one", "other"))
    warm, given = open_store(other, quiet=True), f"{store.status().frames:,} frames"
    with served(other) as server:
        for case in cases:
            cold = seconds(lambda case=case: command(FLOBJECT, *case.words, "--store", one), 1)
            http = case.route and seconds(lambda c=case: requests.get(f"{server.url}/api/{c.route}", timeout=60))
            name = " ".join(word for word in case.words[:2] if str(word).isalpha())
            yield row(name, given, cold, seconds(lambda case=case: case.call(warm), 1), http, 0)


def stored_clips():
    return [clip for clip in clips() if "basketball" not in clip.name][:: sized(3, 2)]


def prepared(uri):
    """A store with the default settings, of some clips and some labelled street scenes."""
    store = open_store(uri, settings=sized({}, {"extract.size": 96, "features.words": 20}), quiet=True)
    store.run(stored_clips())
    only = Path(f"{uri}-only.txt")
    only.write_text("\n".join(path.stem for path in sorted(data("camvid/train").iterdir())[:: sized(12, 1)]))
    store.import_labels(data("camvid/trainannot"), data("camvid/train"), classes=data("camvid/classes.txt"), only=only)
    return store


def main():
    parts = {"pictures": pictures, "search": search, "batches": batches, "upkeep": upkeep}
    parser = parser_of(__doc__, parts)
    parser.add_argument("--store", type=Path, help="where to keep the store between runs")
    options = parser.parse_args()
    compileall.compile_dir(Path(flobject_scale.__file__).parent, quiet=1)  # as an install does
    with scratch() as folder:
        store = prepared(options.store or folder / "store")
        for name in options.parts:
            table(SEARCH_HEADER if name == "search" else HEADER, parts[name](folder, store))


if __name__ == "__main__":
    main()
