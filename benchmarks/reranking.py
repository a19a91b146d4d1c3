"""What SIFT Flow adds to search, and how long a rerank takes."""

import time

import cv2
import numpy as np

from benchmarks.common import WORKERS, cpu_seconds, data, parser_of, scratch, sized, table
from benchmarks.retrieval import category, clip_frames, lmo, right_video_first
from flobject_scale import evaluate, open_store
from flobject_scale.cluster.pool import one_thread

QUICK = {"features.set": "classic", "features.words": 20}  # words play no part here


def indexed(uri, sources):
    store = open_store(uri, settings=QUICK, workers=WORKERS)
    store.extract(sources)
    store.index()
    return store


def scenes(folder):
    store, labels = indexed(folder / "lmo", lmo("train")), folder / "labels.csv"
    lines = (f"{path},{category(path)},{split}\n" for split in ("train", "test") for path in lmo(split))
    labels.write_text("path,label,split\n" + "".join(lines))
    store.index("sift-pyramid")
    for by, rerank in (("gist", True), ("sift-pyramid", False)):
        print(evaluate.retrieval(labels, store=store, by=by, rerank=rerank))

    times = []
    for query in lmo("test")[:20]:
        started = time.perf_counter()
        store.search(query, rerank=True)
        times.append(time.perf_counter() - started)
    greys = [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in lmo("test")[:2]]
    with one_thread():
        farneback = cpu_seconds(lambda: cv2.calcOpticalFlowFarneback(*greys, None, 0.5, 3, 15, 3, 5, 1.2, 0), 20)
    table(
        ["search --rerank of 20, warm: median seconds", "in Farneback flows"],
        [(np.median(times), np.median(times) / farneback)],
    )


def cropped(picture, side):
    height, width = (round(0.7 * length) for length in picture.shape[:2])
    return (picture[:, :width], picture[:, -width:], picture[:height], picture[-height:])[side % 4]


def crops(folder):
    store = indexed(folder / "clips", data("clips"))
    queries = [(clip, cropped(picture, number)) for number, (clip, picture) in enumerate(clip_frames(sized(4, 1)))]
    before, after = (1 - right_video_first(store, queries, rerank=rerank) for rerank in (False, True))
    table(
        ["queries cropped by 30%", "gist's errors", "after reranking", "share removed"],
        [(len(queries), before, after, 1 - after / before if before else "none to remove")],
    )


if __name__ == "__main__":
    parts = {"scenes": scenes, "crops": crops}
    for part in parser_of(__doc__, parts).parse_args().parts:
        with scratch() as place:
            parts[part](place)
