"""What `--rerank` adds to each index, in a learned store and in a classic one, and how long it takes."""

import json
import shutil
import time
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import FEATURE_SETS, WORKERS, cpu_seconds, data, parser_of, remember_tokens, sized, table
from benchmarks.retrieval import category, clip_frames, lmo
from flobject_scale import evaluate, open_store
from flobject_scale.cluster.pool import one_thread
from flobject_scale.media.framing import framed, query_picture
from flobject_scale.names import SHORTLIST
from flobject_scale.progress import Progress
from flobject_scale.search import frame_tokens
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Searcher

SETS = ("siftflow-lmo", "voc100", "coco100")
INDEXES = ("learned", "gist", "words", "flda", "sift-pyramid")
SETTINGS = sized({}, {"extract.size": 96, "features.words": 20, "train.sweeps": 6})
DEPTHS = (1, 5)


def main_objects(annotations, images):
    """The class of each picture's largest annotated object. A picture with none is a class of its own."""
    listing = json.loads(data(annotations).read_text())
    by_area = sorted(listing["annotations"], key=lambda instance: instance["area"])
    largest = {instance["image_id"]: str(instance["category_id"]) for instance in by_area}
    classes = {data(images) / image["file_name"]: largest.get(image["id"]) for image in listing["images"]}
    return {str(path): name or path.stem for path, name in classes.items() if path.exists()}


def labelled(name):
    """The pictures to store, the queries, and the class of each."""
    if name == "siftflow-lmo":
        stored, queries = ([str(path) for path in lmo(split)] for split in ("train", "test"))
        return stored, queries, {path: category(path) for path in stored + queries}
    if name == "voc100":
        classes = main_objects("annotations/voc100/coco/instances_default.json", "annotations/voc100/JPEGImages")
    else:
        classes = main_objects("coco100/instances.json", "coco100/images")
    return list(classes), list(classes), classes


def store_of(name, features, options, by=None):
    """A store of a set's pictures. Stills cannot train the model that `flda` needs, so that gets a copy with videos."""
    folder = options.out / f"{name}-{features}"
    store = open_store(folder, features=features, settings=SETTINGS, workers=options.workers, quiet=True)
    store.extract(data("clips") if name == "clips" else labelled(name)[0])
    if by == "flda" and name != "clips":
        copy = options.out / f"{name}-{features}-with-videos"
        if not copy.exists():
            shutil.copytree(folder, copy)
        store = open_store(copy, workers=options.workers, quiet=True)
        store.extract(data("motion-masks/videos/davis-*"))
    store.index(by)
    return store


def searcher_of(store):
    return store.reader.consistently(lambda catalogue: Searcher(catalogue, {}, Progress(quiet=True)))


def indexes_of(features, options):
    return [by for by in options.by or INDEXES if by != "learned" or features == "learned"]


def precisions(searcher, by, stored, queries, classes):
    """Precision in % as (queries, before and after, depths). A query's own picture is left out."""
    source_ids = searcher.catalogue.source_ids(stored)
    rows = []
    for query in queries:
        picture = query_picture(query, searcher.settings)
        others = FrameFilter(source_ids, without=searcher.catalogue.source_ids([query]), frames=len(stored))
        shortlist = searcher.nearest(picture, SHORTLIST, by, others)
        for hits in (shortlist, searcher.reranked(picture, shortlist, by)):
            rows.append([np.mean([classes[hit.source] == classes[query] for hit in hits[:k]]) for k in DEPTHS])
    return 100 * np.reshape(rows, (len(queries), 2, len(DEPTHS)))


def changes(scores):
    """For each depth: the precision before and after, and the standard error of the paired difference."""
    errors = np.diff(scores, axis=1)[:, 0].std(axis=0) / len(scores) ** 0.5
    return [f"{old:.1f}, {new:.1f} ({error:.1f})" for old, new, error in zip(*scores.mean(axis=0), errors, strict=True)]


def classes(features, options):
    def rows():
        for name, by in product(options.sets or SETS, indexes_of(features, options)):
            scores = precisions(searcher_of(store_of(name, features, options, by)), by, *labelled(name))
            yield name, by, *changes(scores)
            if by == "learned" and name != "siftflow-lmo":  # the score was chosen on the even ones
                yield f"{name}, odd queries", by, *changes(scores[1::2])

    table(["set", "index", *(f"at {depth}: before, after (error)" for depth in DEPTHS)], rows())


def control(features, options):
    """`evaluate retrieval`, which also reranks with zero flow."""
    stored, queries, categories = labelled("siftflow-lmo")
    splits = {"train": stored, "test": queries}
    lines = (f"{path},{categories[path]},{split}\n" for split, paths in splits.items() for path in paths)
    labels = options.out / "labels.csv"
    labels.write_text("path,label,split\n" + "".join(lines))
    print(evaluate.retrieval(labels, store=store_of("siftflow-lmo", features, options)))


def cropped(picture, side):
    height, width = (round(0.7 * length) for length in picture.shape[:2])
    return (picture[:, :width], picture[:, -width:], picture[:height], picture[-height:])[side % 4]


def crops(features, options):
    """How often a wrong video comes first. The check for the `same` view, which would hide most errors, is left out."""
    queries = [(clip, cropped(picture, number)) for number, (clip, picture) in enumerate(clip_frames(sized(4, 1)))]
    rows = []
    for by in indexes_of(features, options):
        searcher = searcher_of(store_of("clips", features, options, by))
        errors = np.zeros(2, int)
        for clip, crop in queries:
            picture, _ = framed(crop, searcher.settings)
            shortlist = searcher.nearest(picture, SHORTLIST, by)
            errors += [hits[0].source != str(clip) for hits in (shortlist, searcher.reranked(picture, shortlist, by))]
        rows.append((by, len(queries), *errors))
    table(["index", "frames cropped by 30%", "wrong video first", "after reranking"], rows)


def timing(features, options):
    """A warm search, in which no hit's tokens are remembered."""
    store = store_of("siftflow-lmo", features, options)
    seconds = []
    for query in lmo("test")[:20]:
        frame_tokens._recent.clear()
        started = time.perf_counter()
        store.search(query, rerank=True)
        seconds.append(time.perf_counter() - started)
    greys = [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in lmo("test")[:2]]
    with one_thread():
        farneback = cpu_seconds(lambda: cv2.calcOpticalFlowFarneback(*greys, None, 0.5, 3, 15, 3, 5, 1.2, 0), 20)
    median = np.median(seconds)
    table(["search --rerank of 20: median seconds", "in Farneback flows"], [(median, median / farneback)])


def main():
    parts = {"classes": classes, "control": control, "crops": crops, "time": timing}
    parser = parser_of(__doc__, parts)
    parser.add_argument("--out", type=Path, default=Path("reranking-results"), help="for the stores")
    parser.add_argument("--features", choices=FEATURE_SETS, help="by default both")
    parser.add_argument("--sets", nargs="+", choices=SETS, help="by default all")
    parser.add_argument("--by", nargs="+", choices=INDEXES, help="by default all")
    parser.add_argument("--workers", type=int, default=WORKERS)
    options = parser.parse_args()
    options.out.mkdir(exist_ok=True)
    for features, part in product([options.features] if options.features else FEATURE_SETS, options.parts):
        print(f"\n# {features}, {part}", flush=True)
        with remember_tokens(options.out / "tokens", unless=part == "time"):
            parts[part](features, options)


if __name__ == "__main__":
    main()
