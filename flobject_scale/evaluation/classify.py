"""The classification experiments of the flobject paper: its Tables 1 to 6 and Figure 5."""

import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import product, zip_longest
from typing import Any, get_args

import joblib
import numpy as np

from flobject_scale.cluster.pool import one_thread
from flobject_scale.encoders.descriptors import patches_of, tokens_of_each
from flobject_scale.encoders.vocabulary import vocabulary_of
from flobject_scale.errors import UsageError
from flobject_scale.evaluation.classifiers import CLASSIFIERS, predictions
from flobject_scale.evaluation.labelled import Labelled
from flobject_scale.evaluation.results import Table
from flobject_scale.flda import descriptors
from flobject_scale.flda.configured import priors_of
from flobject_scale.flda.descriptors import Norm, normalised
from flobject_scale.flda.fit import fit_flda
from flobject_scale.flda.model import Model
from flobject_scale.objects.analyzer import Analyzer, Described
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.vision.gist import gist
from flobject_scale.vision.tokens import Tokens, unit

NORMS: tuple[Norm, ...] = get_args(Norm)
_METHODS = {"LDA": "lda", "FLDA": "symmetric", "anchored FLDA": "anchored"}
_SHARES = (0.1, 0.25, 0.5, 0.75, 1.0)  # of the labelled training pictures
_NOISES = (0.0, 0.5, 2.0, 8.0)  # standard deviations added to the flow, in its own units
_MAIN = "L2 NN"  # with L1 normalisation, as in the paper's later experiments

Scores = dict[tuple[Any, ...], float]  # accuracy in per cent, by table, row and column


@dataclass
class _Dataset:
    """A labelled set, with what does not depend on the split."""

    data: Labelled
    settings: Settings

    @cached_property
    def tokens(self) -> list[Tokens]:
        if not self.settings.features.feature_set.has_tokens:
            return []
        return tokens_of_each(self.data.pictures, self.settings)

    @cached_property
    def patches(self) -> list[np.ndarray]:
        pairs = zip_longest(self.data.pictures, self.tokens)
        return [patches_of(picture, self.settings, tokens).astype(np.float16) for picture, tokens in pairs]

    def token_blocks(self, words: list[np.ndarray], analyzer: Analyzer | None) -> dict[str, np.ndarray]:
        """Return each picture's mean token and, with a model, that mean weighted by the square of each patch's score.

        Both are (pictures, 1, 2d).
        """
        if not self.tokens:
            return {}
        weights = {"mean token": [np.ones(tokens.grid.shape[:2]) for tokens in self.tokens]}
        if analyzer:
            scores = map(analyzer.patch_scores, map(Described, self.data.pictures, words, self.tokens))
            weights["object-weighted token"] = [np.square(grid.clip(0)) + 1e-9 for grid in scores]
        blocks = {}
        for name, grids in weights.items():
            pairs = zip(grids, self.tokens, strict=True)
            means = np.array([unit(np.tensordot(grid, tokens.patches())) for grid, tokens in pairs])
            # The intersection kernel takes no negative value, so each sign has its own half.
            blocks[name] = np.hstack([means, -means]).clip(0)[:, None]
        return blocks

    @cached_property
    def gists(self) -> dict[str, np.ndarray]:
        kinds = {"gist": False, "colour gist": True}
        return {
            name: np.array([[gist(picture, colour=kinds[name])] for picture in self.data.pictures]) for name in kinds
        }

    def split(self, repeat: int) -> tuple[np.ndarray, np.ndarray]:
        """Return train and test indices. Half of each class is tested; with groups, one of up to five folds of them."""
        labels = self.data.labels
        groups = self.data.groups
        if groups is None:
            order = np.random.default_rng(repeat).permutation(len(labels))
            is_test = np.zeros(len(labels), bool)
            for label in np.unique(labels):
                is_test[order[labels[order] == label][1::2]] = True
        else:
            names = np.unique(groups)
            folds = min(len(names), 5)
            shuffled = np.random.default_rng(repeat // folds).permutation(names)
            is_test = np.isin(groups, shuffled[repeat % folds :: folds])
        if len(np.unique(labels[~is_test])) < 2:
            raise UsageError(f"a split of {self.data.name} has one class to train on; add groups")
        return np.flatnonzero(~is_test), np.flatnonzero(is_test)


def evaluate_classify(
    data: Labelled,
    settings: Settings,
    progress: Progress,
    *,
    other: Labelled | None = None,
    teacher: Labelled | None = None,
    analyzer: Analyzer | None = None,
    repeats: int = 20,
    curves: bool = True,
) -> list[Table]:
    """Return the tables of accuracy, with cross-dataset tests on `other`. Words and topics may be learnt from
    `teacher`, or be those of `analyzer`.
    """
    if other and set(other.labels) != set(data.labels):
        raise UsageError(f"{other.name} and {data.name} have different classes; give them the same labels")
    tested_paths = data.paths | (other.paths if other else set())
    if teacher and (shared := teacher.paths & tested_paths):
        raise UsageError(f"{min(shared)} would be both learnt from and tested on; give --learn-from other pictures")
    sets = [_Dataset(dataset, settings) for dataset in (data, other) if dataset]
    source = _Dataset(teacher, settings) if teacher else sets[0]
    if not analyzer and all(motion is None for motion in source.data.motion):
        progress.note("no picture has a next_image, so the FLDA rows are left out; give --learn-from or --model")

    scores: dict[tuple[Any, ...], list[float]] = defaultdict(list)
    with one_thread(), ThreadPoolExecutor(min(joblib.cpu_count(), 8)) as threads:
        list(
            threads.map(lambda dataset: (dataset.patches, dataset.gists), sets)
        )  # fill the caches, which the repeats share
        with progress.task("classify", repeats, "repeats") as advance:
            for found in threads.map(lambda repeat: _repeat(sets, source, analyzer, repeat, curves), range(repeats)):
                for key, value in found.items():
                    scores[key].append(value)
                advance(1)
    return list(_tables(scores))


def _repeat(sets: list[_Dataset], source: _Dataset, analyzer: Analyzer | None, repeat: int, curves: bool) -> Scores:
    """Run every experiment on one random split: learn words and topics, describe the pictures, and classify them.

    `sets` is the main data set, and perhaps another to test across sets. Words and topics are learnt from `source`.
    """
    settings = source.settings
    splits = [dataset.split(repeat) for dataset in sets]
    source_rows = splits[0][0] if source is sets[0] else np.arange(len(source.patches))
    features = settings.features.model_copy(update={"seed": settings.features.seed + repeat})
    vocabulary = (
        analyzer.vocabulary
        if analyzer
        else vocabulary_of(
            enumerate(source.patches[i].astype(np.float32) for i in source_rows), len(source_rows), features
        )
    )
    words = [[vocabulary.words(grid) for grid in dataset.patches] for dataset in sets]
    source_words = [words[0][i] if source is sets[0] else vocabulary.words(source.patches[i]) for i in source_rows]
    motion = [source.data.motion[i] for i in source_rows]
    random = np.random.default_rng(repeat)

    def fit(method: str, noise: float = 0.0) -> Model:
        flow = [None if field is None else field + noise * random.standard_normal(field.shape) for field in motion]
        train = settings.train.model_copy(update={"method": method})
        # A still has no say in which topics move, and would only let the object topics take up scenery.
        used = [i for i, field in enumerate(flow) if field is not None or method != "anchored"]
        options: dict[str, Any] = {"sweeps": train.sweeps, "tolerance": train.tolerance, "seed": train.seed + repeat}
        return fit_flda(
            [source_words[i] for i in used],
            [flow[i] for i in used],
            priors_of(train),
            vocabulary_size=len(vocabulary),
            **options,
        )

    has_flow = not analyzer and any(field is not None for field in motion)
    models = {name: fit(method) for name, method in _METHODS.items() if has_flow or method == "lda"}
    if analyzer:
        models["anchored FLDA" if analyzer.model.priors.is_object.any() else "FLDA"] = analyzer.model
    elif has_flow:
        analyzer = Analyzer(models["anchored FLDA"], vocabulary, settings)
    blocks = [
        _blocks(grids, len(vocabulary), models) | dataset.gists | dataset.token_blocks(grids, analyzer)
        for grids, dataset in zip(words, sets, strict=True)
    ]
    labels = sets[0].data.labels
    train, test = splits[0]

    def accuracies(
        vectors: np.ndarray, rows: np.ndarray = train, names: tuple[str, ...] = (_MAIN,)
    ) -> dict[str, float]:
        guesses = predictions(vectors[rows], labels[rows], vectors[test], names)
        return {name: 100 * float(np.mean(guess == labels[test])) for name, guess in guesses.items()}

    scores: Scores = {}
    for name, norm in product(blocks[0], NORMS):
        found = accuracies(normalised(blocks[0][name], norm), names=CLASSIFIERS)
        scores |= {(classifier, name, norm): accuracy for classifier, accuracy in found.items()}

    compared = [name for name in ("HOG", "SPHOG", *_METHODS) if name in blocks[0]]
    vectors = [{name: normalised(by_name[name], "l1") for name in compared} for by_name in blocks]
    if len(sets) > 1:
        scores |= _cross_dataset_scores(sets, splits, vectors)
    if curves:
        shuffled = random.permutation(train)
        for share, name in product(_SHARES, compared):
            some = shuffled[: max(round(share * len(train)), 1)]
            scores["training-size", share, name] = accuracies(vectors[0][name], some)[_MAIN]
        for noise, name in product(_NOISES if has_flow else (), ("SPHOG", "FLDA", "anchored FLDA")):
            noisy = vectors[0][name]
            if noise and name in _METHODS:
                noisy = normalised(descriptors.topic_histograms(words[0], fit(_METHODS[name], noise)), "l1")
            scores["flow-noise", noise, name] = accuracies(noisy)[_MAIN]
    return scores


def _cross_dataset_scores(
    sets: list[_Dataset], splits: list[tuple[np.ndarray, np.ndarray]], vectors: list[dict[str, np.ndarray]]
) -> Scores:
    """Train on each of two sets and test on each, for every descriptor. `vectors` has each set's, by name."""
    scores: Scores = {}
    for name, a, b in product(vectors[0], (0, 1), (0, 1)):
        train, _ = splits[a]
        _, test = splits[b]
        predicted = predictions(vectors[a][name][train], sets[a].data.labels[train], vectors[b][name][test], (_MAIN,))
        is_right = predicted[_MAIN] == sets[b].data.labels[test]
        scores["cross-dataset", name, f"{'AB'[a]} on {'AB'[b]}"] = 100 * float(np.mean(is_right))
    return scores


def _blocks(words: list[np.ndarray], size: int, models: dict[str, Model]) -> dict[str, np.ndarray]:
    """Return the pictures' descriptors from words and topics, by the paper's names. `size` is the vocabulary's."""
    return {
        "HOG": descriptors.word_histogram(words, size),
        "SPHOG": descriptors.spatial_pyramid(words, size),
        **{name: descriptors.topic_histograms(words, model) for name, model in models.items()},
        **{re.sub("F?LDA", r"H-\g<0>", name): descriptors.window_topics(words, models[name]) for name in models},
        "HOG, roots": np.sqrt(descriptors.word_histogram(words, size)),
        "LDA, roots": np.sqrt(descriptors.topic_histograms(words, models["LDA"])),
        **{
            f"{name}, object and scene roots": np.sqrt(descriptors.object_histograms(words, models[name]))
            for name in models.keys() & {"anchored FLDA"}
        },
    }


def _tables(scores: dict[tuple[Any, ...], list[float]]) -> Iterator[Table]:
    """Yield a table for each experiment, with the mean and standard deviation of each cell's repeats."""
    headings = {
        **{name: ("descriptor", f"{name}, by normalisation") for name in CLASSIFIERS},
        "cross-dataset": (
            "descriptor",
            "L2 NN with L1 normalisation, trained on one set and tested on another (B is --test)",
        ),
        "training-size": ("share of training pictures", "L2 NN with L1 normalisation, by labelled pictures"),
        "flow-noise": ("flow noise", "L2 NN with L1 normalisation, by noise added to the flow"),
    }
    for table, (first_column, title) in headings.items():
        rows: dict[Any, dict[str, Any]] = {}
        for (name, row, column), values in scores.items():
            if name == table:
                cells = {column: float(np.mean(values)), f"{column} sd": float(np.std(values, ddof=len(values) > 1))}
                rows.setdefault(row, {first_column: row}).update(cells)
        if rows:
            name = table.lower().replace(" ", "-")
            y_label = None if first_column == "descriptor" else "accuracy, %"
            yield Table(name, f"{title}: accuracy % (sd)", list(rows.values()), y_label=y_label)
