"""Search by an object, against searching by its crop as a scene. voc100 was tuned on, and coco100 was not.

A query is the largest object of a class in a photograph, if it is 32 px or more and four other photographs have one.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from pycocotools import mask as rle

from benchmarks.common import WORKERS, clips, parser_of, scratch, sized, table
from benchmarks.photographs import SETS
from flobject_scale import open_store
from flobject_scale.errors import BadInputError
from flobject_scale.media.framing import read_picture
from flobject_scale.settings import Settings

K = 5


def queries(photographs):
    for photograph in photographs:
        by_size = sorted(photograph.objects, key=lambda each: each[1][2] * each[1][3])
        for label, box in {label: box for label, box in by_size if min(box[2:]) >= 32}.items():
            if sum(any(label == own for own, _ in other.objects) for other in photographs) > sized(K - 1, 0):
                yield photograph, label, box


def as_scene(store, path, box, **options):
    x, y, width, height = map(round, box)
    try:
        return store.search(read_picture(path, Settings())[y : y + height, x : x + width], **options)
    except BadInputError:  # a blank crop
        return []


def by_box(store, path, box, **options):
    return store.search(path, box=box, **options)


def by_box_reranked(store, path, box, **options):
    return store.search(path, box=box, rerank=True, **options)


def scored(store, photographs, search):
    truth, precisions, boxes, times = {str(each.path): each.objects for each in photographs}, defaultdict(list), [], []
    for photograph, label, box in queries(photographs):
        started = time.perf_counter()
        hits = search(store, photograph.path, box, k=K, sources=list(truth.keys() - {str(photograph.path)}))
        times.append(time.perf_counter() - started)
        right = [(hit, own) for hit in hits if (own := [box for name, box in truth[hit.source] if name == label])]
        precisions[label].append(len(right) / K)
        boxes += [
            rle.iou([list(hit.box)], list(map(list, own)), [0] * len(own)).max() >= 0.5
            for hit, own in right
            if search is not as_scene
        ]
    every, by_class = np.concatenate(list(precisions.values())), np.mean(list(map(np.mean, precisions.values())))
    return len(every), every.mean(), by_class, np.mean(boxes) if boxes else "", times[0]


def main():
    parser = parser_of(__doc__, SETS)
    parser.add_argument("--store", type=Path, help=argparse.SUPPRESS)
    options, rows = parser.parse_args(), []
    with scratch() as folder:
        store = open_store(options.store or folder / "store", workers=WORKERS, quiet=True)
        sets = {name: SETS[name]()[0] for name in options.parts}
        paths = [each.path for photographs in sets.values() for each in photographs]
        store.run(clips()[: sized(None, 2)] + paths)
        for title, search in (
            ("the crop as a scene", as_scene),
            ("--box", by_box),
            ("--box, after `discover`", by_box),
            ("--box --rerank, after `discover`", by_box_reranked),
        ):
            if "discover" in title:
                store.discover(paths)
            rows += [(name, title, *scored(store, photographs, search)) for name, photographs in sets.items()]
    header = ["set", "search", "queries", "precision at 5", "mean over classes", "right boxes", "first query, s"]
    table(header, sorted(rows, key=lambda row: row[0], reverse=True))


if __name__ == "__main__":
    main()
