"""Objectness on videos that training never saw, in five fixed folds, and on dashcam frames. No mask is trained on."""

import argparse
import shutil

import numpy as np

from benchmarks.common import FEATURE_SETS, camvid_pairs, data, remember_tokens, scratch, sized, table
from flobject_scale import open_store
from flobject_scale.evaluation.objectness import evaluate_objectness, masked_pictures
from flobject_scale.media.framing import framed
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings

MODELS = {
    "default": {},
    "lda": {},
    "lda8": {"train.method": "lda", "train.topics": 8},
    "symmetric": {},
}
TITLES = {
    "default": "anchored FLDA",
    "lda": "LDA, 2 topics",
    "lda8": "LDA, 8 topics",
    "symmetric": "symmetric FLDA, 2 topics",
}


def opened(uri, **settings):
    return open_store(
        uri, settings=sized({}, {"features.words": 20, "train.sweeps": 3}) | settings, workers=0, quiet=True
    )


def scorers(uri):
    """Trains each model, and gives its function from a picture to objectness."""
    found, random = {}, np.random.default_rng(0)
    for name, settings in MODELS.items():
        opened(uri, **settings).train(name)
        found[TITLES[name]] = lambda picture, analyzer=opened(uri).analyzer(name): analyzer.analyze(picture).objectness  # noqa: B008
    anchored = opened(uri).analyzer()

    def shuffled(image):
        picture, framing = framed(image, anchored.settings)
        words = anchored.words(picture)
        return anchored.interpret(random.permutation(words.ravel()).reshape(words.shape), picture, framing).objectness

    return found | {"anchored FLDA, words shuffled (control)": shuffled}


def scores(uri, sources, masks, **options):
    pictures = list(
        masked_pictures(list(map(str, sources)), str(masks), Settings(), Progress(quiet=True), frames=sized(12, 1))
    )
    return {name: evaluate_objectness(scorer, pictures, **options).rows[:-1] for name, scorer in scorers(uri).items()}


def show(title, by_model):
    table(
        [title, "AUC", "IoU"],
        ((name, *np.mean([(row["AUC"], row["IoU"]) for row in rows], axis=0)) for name, rows in by_model.items()),
    )


def unseen_videos(folder, features):
    videos, by_model = sorted(data("motion-masks/videos").iterdir()), {}
    opened(folder / "all", **features).extract(videos)
    for fold in range(sized(5, 1)):
        store = opened(shutil.copytree(folder / "all", folder / str(fold)))
        store.remove(videos[fold::5])
        store.vocabulary()
        for name, rows in scores(
            store.folder.uri, videos[fold::5], data("motion-masks/masks"), ignore=[85, 170]
        ).items():
            by_model.setdefault(name, []).extend(rows)
    show("motion-masks", by_model)


def dashcam(folder, features):
    opened(folder / "camvid", **features).extract(camvid_pairs(folder))
    drive = sorted(data("camvid/test").glob("Seq05VD*"))
    show(
        "CamVid, Seq05VD",
        scores(folder / "camvid", drive, data("camvid/testannot"), foreground=[8, 9, 10], ignore=[11]),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", choices=FEATURE_SETS, help="by default both")
    only = parser.parse_args().features
    for features in [only] if only else FEATURE_SETS:
        print(f"\n# {features}", flush=True)
        with scratch() as folder:
            if features == "learned":
                remember_tokens(folder / "tokens")
            dashcam(folder, {"features.set": features})
            unseen_videos(folder, {"features.set": features})


if __name__ == "__main__":
    main()
