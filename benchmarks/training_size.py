"""Masks and held-out perplexity against the number of training pairs, and what folding pairs in costs them.

Models learn from `clips`, `motion-masks` and `msvd`. They are scored on `davis-train` and the tuning half of `ecssd`.
No box head is fitted: it learns from 160 frames and the segmentation head, and barely moves the masks.
"""

from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.common import FEATURE_SETS, data, parser_of, remember_tokens, scratch, sized, table
from flobject_scale import open_store
from flobject_scale.cluster.pool import one_thread
from flobject_scale.evaluation.objectness import evaluate_objectness, masked_pictures
from flobject_scale.flda import stills
from flobject_scale.media.framing import framed
from flobject_scale.objects.training import box_fitting, plan

SECONDS_BETWEEN_FRAMES = {"classic": 0.25, "learned": 1.0}
SIZES = sized({"classic": (50, 200, 800, 0), "learned": (25, 100, 300, 0)}, dict.fromkeys(FEATURE_SETS, (0,)))
SHORT_CHAINS = sized({"classic": (400,), "learned": (512, 100)}, dict.fromkeys(FEATURE_SETS, (2,)))
TINY_SETTINGS = sized({}, {"extract.size": 128, "features.words": 20, "train.sweeps": 3})


def opened(uri, features, settings=()):
    chosen = TINY_SETTINGS | {"extract.every": SECONDS_BETWEEN_FRAMES[features]} | dict(settings)
    return open_store(uri, features=features, settings=chosen, workers=0, quiet=True)


class Judge:
    """Scores models of one vocabulary on pictures that none was trained on."""

    def __init__(self, store, analyzer):
        def masked(sources, masks):
            pictures = masked_pictures(list(map(str, sources)), str(masks), analyzer.settings, store.progress, frames=5)
            return list(pictures)

        self._sets = [
            masked([data("davis-train/videos")], data("davis-train/masks")),
            masked(sorted(data("ecssd/images").iterdir())[:: sized(2, 100)], data("ecssd/masks")),
        ]
        self._described = {}
        for one in (one for pictures in self._sets for one in pictures):
            working, framing = framed(one.picture, analyzer.settings)
            self._described[id(one.picture)] = analyzer.describe(working), framing
        words = [self._described[id(one.picture)][0].words for one in self._sets[0]]
        self._held_out = stills.halves(words, len(analyzer.vocabulary))

    def scores(self, analyzer):
        """IoU on each set, and the perplexity of the videos' frames."""

        def analyze(picture):
            return analyzer.interpret(*self._described[id(picture)])

        tables = (evaluate_objectness(analyze, pictures, foreground=range(128, 256)) for pictures in self._sets)
        model = analyzer.model
        return *(one.rows[-1]["IoU"] for one in tables), stills.perplexity(
            self._held_out, model.topics, model.priors.alpha
        )


def trained(uri, features, pairs, chain_pairs, seed):
    """A model by the real command, and the pairs that it was trained on."""
    store = opened(uri, features, {"train.max_pairs": pairs, "train.seed": seed})
    name = f"pairs{pairs}-chain{chain_pairs}-seed{seed}"
    short_chain = mock.patch.multiple(plan, _LEAST_CHAIN_PAIRS=chain_pairs, _CHAIN_PAIRS_A_COUNT=0)
    with (
        mock.patch.object(box_fitting, "learn_box_head", return_value=None),
        short_chain if chain_pairs else nullcontext(),
    ):
        store.train(name)
    return store.analyzer(name), store.status().models[name]["pairs"]


def curve(folder, features, seeds):
    uri = folder / features
    store = opened(uri, features)
    store.extract([data("clips"), data("motion-masks/videos"), data("msvd/videos")])
    judge = None
    rows = []
    cases = [(size, 0) for size in SIZES[features]] + [(0, size) for size in SHORT_CHAINS[features]]
    for pairs, chain_pairs in cases:
        analyzers, counts = zip(
            *(trained(uri, features, pairs, chain_pairs, seed) for seed in range(seeds)), strict=True
        )
        judge = judge or Judge(store, analyzers[0])
        scores = np.array([judge.scores(analyzer) for analyzer in analyzers])
        cells = (
            f"{mean:.3f} ± {spread / 2:.3f}" for mean, spread in zip(scores.mean(0), np.ptp(scores, 0), strict=True)
        )
        rows.append((f"{counts[0]:,}" + (f", all but {chain_pairs} folded in" if chain_pairs else ""), *cells))
    table([f"{features}: pairs", "`davis-train`, IoU", "`ecssd`, IoU", "perplexity"], rows)


def main():
    parser = parser_of(__doc__, FEATURE_SETS)
    parser.add_argument("--out", type=Path, help="where to keep stores and tokens between runs")
    parser.add_argument("--seeds", type=int, default=sized(2, 1))
    options = parser.parse_args()
    with scratch() as temporary, one_thread():
        (folder := options.out or temporary).mkdir(exist_ok=True)
        with remember_tokens(folder / "tokens"):
            for features in options.parts:
                curve(folder, features, options.seeds)


if __name__ == "__main__":
    main()
