"""Objects found by models that saw no label: masks, boxes, empty pictures, groups, and what motion is worth.

The settings were chosen on every other picture or video of each set, from the first. These are the others.
"""

import csv
import shutil
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
from pycocotools import mask as rle

from benchmarks.common import FEATURE_SETS, camvid_pairs, data, parser_of, remember_tokens, scratch, sized, table
from flobject_scale import evaluate, open_store
from flobject_scale.cluster.pool import one_thread
from flobject_scale.encoders.descriptors import tokens_of_each
from flobject_scale.flda.partition import Partition
from flobject_scale.media.framing import framed
from flobject_scale.objects import head
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.objects.training import cut_outs
from tests.support.stores import rows

VIDEOS = sorted(data("motion-masks/videos").iterdir())
DAVIS = [video for video in VIDEOS if video.name.startswith("davis")][sized(slice(1, None, 2), slice(1))]
MASKS = {"masks": data("motion-masks/masks"), "ignore": [85, 170], "frames": sized(12, 1), "quiet": True}
BOXES = {
    "voc100": ("annotations/voc100/JPEGImages", "annotations/voc100/Annotations"),
    "coco100": ("coco100", "coco100/instances.json"),
}
EMPTY = (
    "presence/cars-video/neg/*",
    "presence/people-video/neg/*",
    "siftflow-lmo/images/coast*",
    "siftflow-lmo/images/forest*",
)


def opened(uri, features=None):
    settings = sized({}, {"extract.size": 128, "features.words": 20, "train.sweeps": 3})
    return open_store(uri, features=features, settings=settings, workers=0, quiet=True)


def trained(folder, features, name="all", without=()):
    """A store of `clips` and `motion-masks`, or a copy that has learnt again without some videos."""
    whole = opened(folder / f"{features}-all", features)
    whole.run([data("clips"), *VIDEOS])
    if not without:
        return whole
    store = opened(shutil.copytree(whole.folder.uri, folder / f"{features}-{name}"))
    store.remove(without)
    store.vocabulary()
    store.train()
    return store


@contextmanager
def motion_shuffled():
    """Each pair's motion lands on random patches, for the sampler and for the heads."""
    random, fill, has_moved = np.random.default_rng(0), Partition.fill, head.has_moved

    def shuffled(motion):
        return random.permutation(motion.reshape(-1, 2)).reshape(motion.shape)

    with (
        mock.patch.object(
            Partition,
            "fill",
            lambda *given: fill(*given[:-1], shuffled(given[-1])) if given[-1] is not None else fill(*given),
        ),
        mock.patch.object(head, "has_moved", lambda motion: has_moved(shuffled(motion))),
        mock.patch.object(cut_outs, "has_moved", lambda motion: has_moved(shuffled(motion))),
    ):
        yield


def on_photographs(folder, analyzer):
    pictures = sorted(data("ecssd/images").iterdir())[1 :: sized(2, 100)]
    masks = evaluate.objectness(
        pictures, masks=data("ecssd/masks"), model=analyzer, foreground=range(128, 256), quiet=True
    )
    figures, central = [masks.rows[-1]["IoU"]], [""]
    for images, annotations in BOXES.values():
        (folder / "only.txt").write_text("\n".join(sorted(path.name for path in data(images).glob("**/*.jpg"))[1::2]))
        found = evaluate.objectness(
            data(images), annotations=data(annotations), only=folder / "only.txt", model=analyzer, quiet=True
        )
        for each, row in zip((figures, central), found.rows, strict=True):
            each += [row["CorLoc"], row["AP50"]]
    return figures, central


def photographs(folder, features):
    store = trained(folder, features)
    models = {"anchored FLDA": store.analyzer()}
    if features == "learned":
        own = models["anchored FLDA"]
        models["without the box head"] = Analyzer(own.model, own.vocabulary, own.settings, own.head)
        models["without either head"] = Analyzer(own.model, own.vocabulary, own.settings)
        with motion_shuffled():
            store.train("shuffled")
        models["motion shuffled"] = store.analyzer("shuffled")
    scores = {name: on_photographs(folder, analyzer) for name, analyzer in models.items()}
    header = ["model", "ecssd, IoU", *(f"{name}, {measure}" for name in BOXES for measure in ("CorLoc", "AP50"))]
    table(
        header, [*((name, *own) for name, (own, _) in scores.items()), ("a central box", *scores["anchored FLDA"][1])]
    )


def videos(folder, features):
    others = [video for video in VIDEOS if not video.name.startswith("davis")][1::2]
    unseen = trained(folder, features, "unseen", DAVIS + others).analyzer()
    cases = [("DAVIS, left out", DAVIS, unseen), ("DAVIS, trained on", DAVIS, trained(folder, features).analyzer())]
    means = (
        (name, evaluate.objectness(some, model=model, **MASKS).rows[-1])
        for name, some, model in [*cases, ("fixed cameras, left out", others, unseen)]
    )
    table(["videos", "AUC", "IoU", "CorLoc"], ((name, row["AUC"], row["IoU"], row["CorLoc"]) for name, row in means))


def dashcam(folder, features):
    own = opened(folder / f"{features}-camvid", features)
    own.run(camvid_pairs(folder))
    drive = sorted(data("camvid/test").glob("Seq05VD*"))[::2]
    options = {"masks": data("camvid/testannot"), "foreground": [8, 9, 10], "ignore": [11], "quiet": True}
    stores = {"CamVid's val, one drive of 7 s": own, "clips and motion-masks": trained(folder, features)}
    means = (
        (name, evaluate.objectness(drive, model=each.analyzer(), **options).rows[-1]) for name, each in stores.items()
    )
    table(["Seq05VD, trained on", "AUC", "IoU"], ((name, row["AUC"], row["IoU"]) for name, row in means))


def empty(folder, features):
    analyzer = trained(folder, features).analyzer()
    sets = {pattern: sorted(data("").glob(pattern))[3 :: sized(8, 200)] for pattern in EMPTY}
    sets["ecssd/images/*"] = sorted(data("ecssd/images").iterdir())[1 :: sized(2, 100)]
    shares = (
        (name, len(paths), np.mean([not analyzer.analyze(path).objects for path in paths]))
        for name, paths in sets.items()
    )
    table(["pictures", "how many", "that get no object"], shares)


def groups(folder, features):
    """An object is of its video's kind if it lies mostly on the true mask. Others, such as parked cars, have none."""
    store = opened(shutil.copytree(trained(folder, features).folder.uri, folder / f"{features}-groups"))
    store.discover(every_frame=True)
    with data("motion-masks/index.csv").open() as file:
        kinds = {row["name"]: row["object"] for row in csv.DictReader(file)}
    rates, members = {row["source"]: row["rate"] for row in rows(store, "sources")}, defaultdict(Counter)
    for row in rows(store, "objects"):
        if row["mask"] and row["score"] >= 0.3 and (name := Path(row["source"]).stem) in kinds:
            found = rle.decode({"size": [row["height"], row["width"]], "counts": row["mask"]}) > 0
            truth = cv2.imread(str(MASKS["masks"] / name / f"{round(row['time'] * rates[row['source']]):05d}.png"), 0)
            if (cv2.resize(truth, found.shape[::-1], interpolation=cv2.INTER_NEAREST)[found] == 255).mean() > 0.5:
                members["topic", row["topic"]][kinds[name]] += 1
                members["group", row["group"]][kinds[name]] += 1
                members["one for all", 0][kinds[name]] += 1

    def purity(by):
        own = [counts for key, counts in members.items() if key[0] == by]
        return (
            by,
            len(own),
            sum(map(Counter.total, own)),
            sum(max(each.values()) for each in own) / max(sum(map(Counter.total, own)), 1),
        )

    table(["objects by", "groups", "objects", "purity"], map(purity, ("group", "topic", "one for all")))


def speed(folder, features):
    analyzer = trained(folder, features).analyzer()
    pictures, times = (
        [cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in sorted(data("ecssd/images").iterdir())[::10]],
        [],
    )
    for picture in pictures[: sized(20, 2)]:
        working, marks = framed(picture, analyzer.settings)[0], [time.process_time()]
        for call in (lambda: analyzer.analyze(picture), lambda: tokens_of_each([working], analyzer.settings)):  # noqa: B023
            call()
            marks.append(time.process_time())
        times.append(np.diff(marks))
    whole, forward = np.median(times[1:], axis=0)
    table(
        ["analyze, ms", "one forward pass, ms", "ratio"],
        [(round(1000 * whole), round(1000 * forward), whole / forward)],
    )


def main():
    parts = {part.__name__: part for part in (speed, photographs, videos, dashcam, empty, groups)}
    parser = parser_of(__doc__, parts)
    parser.add_argument("--features", choices=FEATURE_SETS, default="learned")
    parser.add_argument("--out", type=Path, help="where to keep stores and tokens between runs")
    options = parser.parse_args()
    with scratch() as temporary, one_thread():
        (folder := options.out or temporary).mkdir(exist_ok=True)
        for name in options.parts:
            with remember_tokens(folder / "tokens", unless=name == "speed"):
                parts[name](folder, options.features)


if __name__ == "__main__":
    main()
