"""The sampler's speed on the words and motion of real frames, beside tomotopy's LDA on the same words."""

import numpy as np
import tomotopy

from benchmarks.common import cpu_seconds, data, scratch, table
from flobject_scale import Priors, fit_flda, open_store
from flobject_scale.vision.flow import independent_motion
from tests.support.stores import rows

SWEEPS = 40


def moving_pairs(store):
    """Each pair's words and independent motion."""
    for frame, features in zip(rows(store), rows(store, "features"), strict=True):
        if frame["moving"]:
            flow = np.reshape(np.float32(frame["flow"]), (frame["height"] // 8, -1, 2))
            motion = independent_motion(flow, np.reshape(frame["camera"], (3, 3)), frame["gap"])
            yield np.reshape(features["words"], flow.shape[:2]), motion


def speeds(words, flow, priors):
    lda = tomotopy.LDAModel(k=priors.topics, alpha=1, eta=priors.beta, seed=0)
    for image in words:
        lda.add_doc(list(map(str, image.ravel())))
    lda.optim_interval = 0
    lda.train(0, workers=1)
    millions = sum(image.size for image in words) * SWEEPS / 1e6
    ours = millions / cpu_seconds(lambda: fit_flda(words, flow, priors, sweeps=SWEEPS, partitions=8))
    theirs = millions / cpu_seconds(lambda: lda.train(SWEEPS, workers=1))
    return priors.topics, ours, theirs, ours / theirs


def main():
    with scratch() as folder:
        store = open_store(folder)
        store.extract(data("clips"))
        words, flow = zip(*moving_pairs(store), strict=True)
    fit_flda(words[:1], flow[:1], sweeps=1)
    models = [Priors.anchored(1, 1), Priors.anchored(6, 2), Priors.anchored(14, 6)]
    header = ["topics", "FLDA, million tokens a CPU second", "tomotopy's LDA", "ratio"]
    table(header, (speeds(words, flow, priors) for priors in models))


if __name__ == "__main__":
    main()
