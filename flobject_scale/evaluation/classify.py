"""The classification experiments of the flobject paper: its Tables 1 to 6 and Figure 5."""

import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product, zip_longest
from typing import Any, NamedTuple, get_args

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
from flobject_scale.settings import Settings, Train
from flobject_scale.vision.gist import gist
from flobject_scale.vision.tokens import Tokens, unit
from flobject_scale.vision.words import Vocabulary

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
        """Each picture's tokens, or none at all with classic features."""
        if not self.settings.features.feature_set.has_tokens:
            return []
        return tokens_of_each(self.data.pictures, self.settings)

    @cached_property
    def patches(self) -> list[np.ndarray]:
        """Each picture's (rows, columns, d) patch descriptors, in half precision to save memory."""
        pairs = zip_longest(self.data.pictures, self.tokens)
        return [patches_of(picture, self.settings, tokens).astype(np.float16) for picture, tokens in pairs]

    def token_descriptors(self, words: list[np.ndarray], analyzer: Analyzer | None) -> dict[str, np.ndarray]:
        """Return each picture's mean token and, with a model, that mean weighted by the square of each patch's score.

        Both are (pictures, 1, 2d).
        """
        if not self.tokens:
            return {}
        weights = {"mean token": [np.ones(tokens.grid.shape[:2]) for tokens in self.tokens]}
        if analyzer:
            scores = map(analyzer.patch_scores, map(Described, self.data.pictures, words, self.tokens))
            weights["object-weighted token"] = [np.square(grid.clip(0)) + 1e-9 for grid in scores]
        by_name = {}
        for name, grids in weights.items():
            pairs = zip(grids, self.tokens, strict=True)
            means = np.array([unit(np.tensordot(grid, tokens.patches())) for grid, tokens in pairs])
            # The intersection kernel takes no negative value, so each sign has its own half.
            by_name[name] = np.hstack([means, -means]).clip(0)[:, None]
        return by_name

    @cached_property
    def gists(self) -> dict[str, np.ndarray]:
        """The pictures' grey and colour gists, each (pictures, 1, d)."""
        return {
            "gist": np.array([[gist(picture, colour=False)] for picture in self.data.pictures]),
            "colour gist": np.array([[gist(picture, colour=True)] for picture in self.data.pictures]),
        }

    def prepare(self) -> None:
        """Compute the cached properties now, so that the repeats' threads do not each do it."""
        _ = self.patches, self.gists

    def split(self, repeat: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the train and test indices of one repeat.

        Without groups, a random half of each class is tested. With them, it is one of up to five folds of whole groups.
        """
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
    """Run the experiments on random splits of a labelled set, and return tables of mean accuracy.

    `other` is a second set, for tests across sets. Words and topics are learnt from each split's training half, unless
    they are learnt from `teacher` or taken from `analyzer`. `curves` adds training size and flow noise.
    """
    if other and set(other.labels) != set(data.labels):
        raise UsageError(f"{other.name} and {data.name} have different classes; give them the same labels")
    tested_paths = data.paths | (other.paths if other else set())
    shared = teacher.paths & tested_paths if teacher else set()
    if shared:
        raise UsageError(f"{min(shared)} would be both learnt from and tested on; give --learn-from other pictures")
    sets = [_Dataset(dataset, settings) for dataset in (data, other) if dataset]
    learnt_from = _Dataset(teacher, settings) if teacher else sets[0]
    if not analyzer and all(motion is None for motion in learnt_from.data.motion):
        progress.note("no picture has a next_image, so the FLDA rows are left out; give --learn-from or --model")

    scores: dict[tuple[Any, ...], list[float]] = defaultdict(list)
    with one_thread(), ThreadPoolExecutor(min(joblib.cpu_count(), 8)) as threads:
        list(threads.map(_Dataset.prepare, sets))
        run_repeat = partial(_repeat, sets, learnt_from, analyzer, curves=curves)
        with progress.task("classify", repeats, "repeats") as advance:
            for repeat_scores in threads.map(run_repeat, range(repeats)):
                for key, accuracy in repeat_scores.items():
                    scores[key].append(accuracy)
                advance(1)
    return list(_tables(scores))


@dataclass
class _TopicLearner:
    """Fits topic models to the words and flow of one repeat's training pictures."""

    words: list[np.ndarray]
    motion: list[np.ndarray | None]  # None for a still
    vocabulary_size: int
    settings: Train
    repeat: int
    random: np.random.Generator

    def fit(self, method: str, noise: float = 0.0) -> Model:
        """Fit a model by one of `train.method`'s values, after adding Gaussian noise of that deviation to the flow."""
        flow = [
            None if field is None else field + noise * self.random.standard_normal(field.shape) for field in self.motion
        ]
        train = self.settings.model_copy(update={"method": method})
        # Anchored FLDA leaves out pictures without flow. Nothing in them would keep scenery out of the object topics.
        used = [i for i, field in enumerate(flow) if field is not None or method != "anchored"]
        return fit_flda(
            [self.words[i] for i in used],
            [flow[i] for i in used],
            priors_of(train),
            vocabulary_size=self.vocabulary_size,
            sweeps=train.sweeps,
            tolerance=train.tolerance,
            seed=train.seed + self.repeat,
        )


class _Split(NamedTuple):
    """One set's labels, with the indices of the pictures to train on and to test."""

    labels: np.ndarray
    train: np.ndarray
    test: np.ndarray

    def accuracies(self, vectors: np.ndarray, classifiers: tuple[str, ...] = (_MAIN,)) -> dict[str, float]:
        """Return each classifier's accuracy in per cent, on the (pictures, d) descriptors of the whole set."""
        guesses = predictions(vectors[self.train], self.labels[self.train], vectors[self.test], classifiers)
        return {name: 100 * float(np.mean(guess == self.labels[self.test])) for name, guess in guesses.items()}


def _repeat(sets: list[_Dataset], teacher: _Dataset, analyzer: Analyzer | None, repeat: int, *, curves: bool) -> Scores:
    """Run every experiment on one random split: learn words and topics, describe the pictures, and classify them.

    `sets` is the main data set, and perhaps another to test across sets. Words and topics are learnt from `teacher`.
    That is the main set itself, of which only the training pictures are then used, or a separate one. A given
    `analyzer` supplies the words and the FLDA model instead.
    """
    splits = [_Split(dataset.data.labels, *dataset.split(repeat)) for dataset in sets]
    main_split = splits[0]
    random = np.random.default_rng(repeat)

    # Words.
    teacher_rows = main_split.train if teacher is sets[0] else np.arange(len(teacher.patches))
    vocabulary = analyzer.vocabulary if analyzer else _learn_words(teacher, teacher_rows, repeat)
    words = [[vocabulary.words(grid) for grid in dataset.patches] for dataset in sets]

    # Topics.
    teacher_words = [words[0][i] if teacher is sets[0] else vocabulary.words(teacher.patches[i]) for i in teacher_rows]
    motion = [teacher.data.motion[i] for i in teacher_rows]
    learner = _TopicLearner(teacher_words, motion, len(vocabulary), teacher.settings.train, repeat, random)
    has_flow = not analyzer and any(field is not None for field in motion)
    models = {name: learner.fit(method) for name, method in _METHODS.items() if has_flow or method == "lda"}
    if analyzer:
        models["anchored FLDA" if analyzer.model.priors.is_object.any() else "FLDA"] = analyzer.model
    elif has_flow:
        analyzer = Analyzer(models["anchored FLDA"], vocabulary, teacher.settings)

    # Each set's descriptors, by name.
    descriptors_by_set = [
        _word_descriptors(grids, len(vocabulary), models) | dataset.gists | dataset.token_descriptors(grids, analyzer)
        for grids, dataset in zip(words, sets, strict=True)
    ]
    compared = [name for name in ("HOG", "SPHOG", *_METHODS) if name in descriptors_by_set[0]]
    vectors = [{name: normalised(by_name[name], "l1") for name in compared} for by_name in descriptors_by_set]

    scores = _classifier_scores(main_split, descriptors_by_set[0])
    if len(sets) > 1:
        scores |= _cross_dataset_scores(splits, vectors)
    if curves:
        scores |= _training_size_scores(main_split, vectors[0], random)
    if curves and has_flow:
        scores |= _flow_noise_scores(main_split, vectors[0], words[0], learner)
    return scores


def _learn_words(source: _Dataset, rows: np.ndarray, repeat: int) -> Vocabulary:
    """Learn a vocabulary from some of a set's pictures, with a different seed in each repeat."""
    features = source.settings.features
    features = features.model_copy(update={"seed": features.seed + repeat})
    grids = (source.patches[i].astype(np.float32) for i in rows)
    return vocabulary_of(enumerate(grids), len(rows), features)


def _classifier_scores(split: _Split, by_name: dict[str, np.ndarray]) -> Scores:
    """Test every classifier on every descriptor, under each normalisation."""
    scores: Scores = {}
    for name, norm in product(by_name, NORMS):
        for classifier, accuracy in split.accuracies(normalised(by_name[name], norm), CLASSIFIERS).items():
            scores[classifier, name, norm] = accuracy
    return scores


def _training_size_scores(split: _Split, vectors: dict[str, np.ndarray], random: np.random.Generator) -> Scores:
    """Test each descriptor with growing random shares of the training pictures."""
    scores: Scores = {}
    shuffled = random.permutation(split.train)
    for share, name in product(_SHARES, vectors):
        count = max(round(share * len(shuffled)), 1)
        scores["training-size", share, name] = split._replace(train=shuffled[:count]).accuracies(vectors[name])[_MAIN]
    return scores


def _flow_noise_scores(
    split: _Split, vectors: dict[str, np.ndarray], words: list[np.ndarray], learner: _TopicLearner
) -> Scores:
    """Test FLDA's descriptors with models that learnt from ever noisier flow. SPHOG uses no flow, and is a baseline."""
    scores: Scores = {}
    for noise, name in product(_NOISES, ("SPHOG", "FLDA", "anchored FLDA")):
        described = vectors[name]
        if noise and name in _METHODS:
            described = normalised(descriptors.topic_histograms(words, learner.fit(_METHODS[name], noise)), "l1")
        scores["flow-noise", noise, name] = split.accuracies(described)[_MAIN]
    return scores


def _cross_dataset_scores(splits: list[_Split], vectors: list[dict[str, np.ndarray]]) -> Scores:
    """Train on each of two sets and test on each, for every descriptor. `vectors` has each set's, by name."""
    scores: Scores = {}
    for name, trained_on, tested_on in product(vectors[0], (0, 1), (0, 1)):
        train_labels, train, _ = splits[trained_on]
        test_labels, _, test = splits[tested_on]
        predicted = predictions(
            vectors[trained_on][name][train], train_labels[train], vectors[tested_on][name][test], (_MAIN,)
        )
        column = f"{'AB'[trained_on]} on {'AB'[tested_on]}"
        scores["cross-dataset", name, column] = 100 * float(np.mean(predicted[_MAIN] == test_labels[test]))
    return scores


def _word_descriptors(words: list[np.ndarray], vocabulary_size: int, models: dict[str, Model]) -> dict[str, np.ndarray]:
    """Return the pictures' descriptors from words and topics, by the paper's names.

    Each is (pictures, histograms, bins), before normalisation.
    """
    by_name = {
        "HOG": descriptors.word_histogram(words, vocabulary_size),
        "SPHOG": descriptors.spatial_pyramid(words, vocabulary_size),
    }
    for name, model in models.items():
        by_name[name] = descriptors.topic_histograms(words, model)
    for name, model in models.items():
        hierarchical_name = re.sub("F?LDA", r"H-\g<0>", name)  # as in "anchored H-FLDA"
        by_name[hierarchical_name] = descriptors.window_topics(words, model)
    by_name["HOG, roots"] = np.sqrt(by_name["HOG"])
    by_name["LDA, roots"] = np.sqrt(by_name["LDA"])
    if "anchored FLDA" in models:
        histograms = descriptors.object_histograms(words, models["anchored FLDA"])
        by_name["anchored FLDA, object and scene roots"] = np.sqrt(histograms)
    return by_name


def _tables(scores: dict[tuple[Any, ...], list[float]]) -> Iterator[Table]:
    """Yield a table for each experiment, with the mean and standard deviation of each cell's repeats.

    `scores` has the repeats' accuracies by experiment, row and column.
    """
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
                deviation = float(np.std(values, ddof=1)) if len(values) > 1 else 0.0
                cells = {column: float(np.mean(values)), f"{column} sd": deviation}
                rows.setdefault(row, {first_column: row}).update(cells)
        if rows:
            name = table.lower().replace(" ", "-")
            y_label = None if first_column == "descriptor" else "accuracy, %"
            yield Table(name, f"{title}: accuracy % (sd)", list(rows.values()), y_label=y_label)
