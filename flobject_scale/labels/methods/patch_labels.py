"""Labels for a transformer's patches: a vote of the nearest labelled ones, and a small network trained on all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from scipy.special import softmax

from flobject_scale.vision.tokens import stretched

_VOTERS, _SHARPNESS = 20, 20.0
_SAMPLES, _HIDDEN, _EPOCHS, _STEPS = 120_000, 256, 4, 300
_BALANCE = 0.5  # a class is sampled at this power of its frequency
_PROBE_WEIGHT = 0.75  # beside the votes
_RARITY = 0.05  # the power of a class's frequency that its share is divided by
SMOOTHNESS = 4.0


def label_shares(classes: np.ndarray, shape: tuple[int, ...], count: int) -> np.ndarray:
    """Return each class's share of each patch, (rows, columns, count + 1). Unlabelled is -1 there, and last here."""
    rows, columns = shape[:2]
    fine = cv2.resize(classes % (count + 1), (7 * columns, 7 * rows), interpolation=cv2.INTER_NEAREST_EXACT)
    patch = np.add.outer(np.arange(7 * rows) // 7 * columns, np.arange(7 * columns) // 7)
    counts = np.bincount((patch * (count + 1) + fine).ravel(), minlength=rows * columns * (count + 1))
    return counts.reshape(rows, columns, -1).astype(np.float32) / 49


def patch_votes(query: np.ndarray, patches: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest labelled patches' vote, (rows, columns, C), and each labelled patch's weight in it.

    `query` is (rows, columns, d) unit vectors, `patches` is (n, d), and `shares` has their labels, (n, C).
    """
    likeness = query.reshape(-1, query.shape[2]) @ patches.T
    likeness -= 2 * (shares.sum(axis=1) < 0.25)  # a patch without a label has no vote
    nearest = np.argpartition(likeness, -min(_VOTERS, len(patches)), axis=1)[:, -_VOTERS:]
    weights = softmax(_SHARPNESS * np.take_along_axis(likeness, nearest, axis=1), axis=1)
    votes = np.einsum("qk,qkc->qc", weights, shares[nearest]).reshape(*query.shape[:2], -1)
    say = np.bincount(nearest.ravel(), weights.ravel(), len(patches)) / len(weights)
    return votes / (votes.sum(axis=2, keepdims=True) + 1e-9), say


def patch_costs(votes: np.ndarray, probed: np.ndarray, frequencies: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return (height, width, C) unary costs: minus the log of each class's share of the votes and the classifier's."""
    opinion = probed[..., :-1] / (probed[..., :-1].sum(axis=2, keepdims=True) + 1e-9)
    shares = (1 - _PROBE_WEIGHT) * votes + _PROBE_WEIGHT * opinion
    return _RARITY * np.log(frequencies + 1e-3) - np.log(stretched(shares, *shape[:2]) + 1e-5)


@dataclass(frozen=True)
class Probe:
    """A patch classifier: two MLPs, each trained on half of the images, so that every image has held-out scores."""

    first: np.ndarray  # (2, d + 1, hidden); the last row is the bias
    second: np.ndarray  # (2, hidden + 1, C + 1)

    def probabilities(self, patches: np.ndarray, unseen: int | None = None) -> np.ndarray:
        """Classify patches, as (rows, columns, C + 1). For training image `unseen`, only the other MLP answers."""
        halves = (0, 1) if unseen is None else (1 - unseen % 2,)
        flat, answers = patches.reshape(-1, patches.shape[2]), []
        for first, second in ((self.first[half], self.second[half]) for half in halves):
            hidden = np.maximum(flat @ first[:-1] + first[-1], 0)
            answers.append(softmax(hidden @ second[:-1] + second[-1], axis=1))
        return np.mean(answers, axis=0).reshape(*patches.shape[:2], -1)

    @classmethod
    def learn(cls, images: Sequence[Callable[[], tuple[np.ndarray, np.ndarray]]], seed: int = 0) -> Self:
        """Train both MLPs. Each of `images` returns its patches and their `label_shares`."""
        layers = [_network(images[half::2] or images, np.random.default_rng([seed, half])) for half in (0, 1)]
        return cls(*map(np.stack, zip(*layers, strict=True)))


def _network(
    images: Sequence[Callable[[], tuple[np.ndarray, np.ndarray]]], random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.neural_network import MLPClassifier

    totals = np.sum([image()[1].sum(axis=(0, 1)) for image in images], axis=0, dtype=float) + 1e-3
    rates = totals ** (_BALANCE - 1) * min(_SAMPLES, 4 * totals.sum()) / np.sum(totals**_BALANCE)
    inputs, labels = [], []
    for image in images:
        patches, shares = image()
        draws = random.poisson(shares * rates)
        rows, columns, classes = (np.repeat(each, draws[draws > 0]) for each in draws.nonzero())
        inputs.append(patches[rows, columns])
        labels.append(classes)
    points, truth = np.concatenate(inputs), np.concatenate(labels)
    scale, batch = np.float32(points.shape[1] ** 0.5), min(256, len(points))
    points *= scale
    network = MLPClassifier((_HIDDEN,), alpha=0.05, batch_size=batch, random_state=int(random.integers(2**31)))
    for _ in range(max(_EPOCHS, _STEPS * batch // len(points))):
        # With two classes it would have one output, so a third is named and cut off again.
        network.partial_fit(points, truth, classes=np.arange(len(totals) + 1))
    (first, second), biases = network.coefs_, network.intercepts_
    return np.vstack([first * scale, biases[0]]), np.vstack([second, biases[1]])[:, :-1]
