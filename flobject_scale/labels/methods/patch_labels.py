"""Labels for a transformer's patches: a vote of the nearest labelled ones, and a small network trained on all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from scipy.special import expit, softmax

from flobject_scale.vision.perceptron import Perceptron
from flobject_scale.vision.tokens import SPREAD, Tokens, stretched

CELLS = 2  # a network labels each patch as this many cells a side
SMOOTHNESS = 5.0  # the random field's Potts penalty
_VOTERS = 20  # nearest labelled patches
_SHARPNESS = 20.0  # the inverse temperature of the softmax over their cosines
_SAMPLES = 400_000
_HIDDEN = 384
_EPOCHS = 5
_BATCH = 512
_LEAST_STEPS = 200
_BALANCE = 0.6  # a class is sampled at this power of its frequency
_RARITY = 0.1  # in scenes, a class's odds are divided by this power of its frequency
_LEAST_FREQUENCY = 1e-3  # added to each, so that the very rarest gain no more than others
_PROBE_WEIGHT = 0.8  # beside the votes
_NOVEL_COSINE = 0.3  # a patch whose nearest labelled one has a lower cosine is of no class
_NOVEL_SOFTNESS = 0.02  # the width of the sigmoid at that threshold
_LEAST_LABELLED = 0.25  # of a patch, for it to vote
_SHARE_CELLS = 4  # a side, at which a mask is sampled for a patch's class shares
_MOST_COPIES = 2  # of a patch of average weight in the sample, on average


class Votes(NamedTuple):
    """The k-nearest-neighbour vote on each patch of a picture."""

    shares: np.ndarray  # (rows, columns, C + 1), with "none of these" last
    novelty: np.ndarray  # (rows, columns, 1): from 0 to 1, how unlike any labelled patch each is
    influence: np.ndarray  # (labelled patches,): each one's share of all the votes


def in_cells(plane: np.ndarray, grid: tuple[int, ...], side: int, interpolation: int) -> np.ndarray:
    """Resize a (height, width) plane to `side` x `side` cells for each patch, as (patches, side * side)."""
    rows, columns = grid[:2]
    fine = cv2.resize(plane, (side * columns, side * rows), interpolation=interpolation)
    return fine.reshape(rows, side, columns, side).swapaxes(1, 2).reshape(rows * columns, -1)


def from_cells(values: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """Lay out (patches, side * side, ...) values as (rows * side, columns * side, channels)."""
    rows, columns = grid[:2]
    side = math.isqrt(values.shape[1])
    return values.reshape(rows, columns, side, side, -1).swapaxes(1, 2).reshape(rows * side, columns * side, -1)


def label_shares(classes: np.ndarray, grid: tuple[int, ...], class_count: int) -> np.ndarray:
    """Return (patches, class_count): the share of each patch that each class covers in a mask, where -1 is unknown."""
    cells = in_cells(classes + 1, grid, _SHARE_CELLS, cv2.INTER_NEAREST_EXACT)
    bins = cells + (class_count + 1) * np.arange(len(cells))[:, None]  # one histogram for each patch
    counts = np.bincount(bins.ravel(), minlength=len(cells) * (class_count + 1)).reshape(len(cells), -1)
    return counts[:, 1:].astype(np.float32) / cells.shape[1]


def patch_votes(query: np.ndarray, patches: np.ndarray, shares: np.ndarray) -> Votes:
    """Label each patch of a picture by a weighted vote of the nearest labelled patches.

    `query` is (rows, columns, d) and `patches` is (n, d), both unit vectors. `shares` is (n, C + 1) `label_shares`.
    """
    cosines = query.reshape(-1, query.shape[2]) @ patches.T
    novelty = expit((_NOVEL_COSINE - cosines.max(axis=1)) / _NOVEL_SOFTNESS).reshape(*query.shape[:2], 1)
    is_unlabelled = shares.sum(axis=1) < _LEAST_LABELLED
    cosines -= 2 * is_unlabelled  # puts them below every other cosine, so that they do not vote
    nearest = np.argpartition(cosines, -min(_VOTERS, len(patches)), axis=1)[:, -_VOTERS:]
    weights = softmax(_SHARPNESS * np.take_along_axis(cosines, nearest, axis=1), axis=1)
    votes = np.einsum("qk,qkc->qc", weights, shares[nearest]).reshape(*query.shape[:2], -1)
    influence = np.bincount(nearest.ravel(), weights.ravel(), len(patches)) / len(weights)
    return Votes(votes / (votes.sum(axis=2, keepdims=True) + 1e-9), novelty, influence)


def patch_costs(votes: Votes, probed: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Mix the votes with the probe's probabilities, and return minus their logs as (height, width, C + 1) costs.

    `probed` is a grid of C + 1 probabilities from the trained classifier. The more a patch is unlike any labelled one,
    the more of its probability goes to the last class, "none of these".
    """
    voted = stretched(votes.shares, *probed.shape[:2])
    novelty = stretched(votes.novelty, *probed.shape[:2])
    shares = ((1 - _PROBE_WEIGHT) * voted + _PROBE_WEIGHT * probed) * (1 - novelty)
    shares[..., -1:] += novelty
    return -np.log(stretched(shares, *shape[:2]) + 1e-5)


@dataclass(frozen=True)
class Probe:
    """A classifier of the cells of patches: the mean of some perceptrons."""

    first: np.ndarray  # their layers, stacked
    second: np.ndarray

    def probabilities(self, patches: np.ndarray, class_count: int) -> np.ndarray:
        """Return (rows * CELLS, columns * CELLS, class_count) probabilities for (rows, columns, d) unit vectors."""
        flat = patches.reshape(-1, patches.shape[2])
        logits = (
            Perceptron(*layers)(flat).reshape(len(flat), -1, class_count)
            for layers in zip(self.first, self.second, strict=True)
        )
        return from_cells(np.mean([softmax(member, axis=2) for member in logits], axis=0), patches.shape)

    @classmethod
    def learn(
        cls,
        images: Sequence[Callable[[], Tokens]],
        masks: Sequence[Callable[[], np.ndarray]],
        class_count: int,
        *,
        favours_rare: bool = False,
    ) -> Self:
        """Train on images' tokens and their masks, which hold a class's position, or -1 for unknown.

        `favours_rare` raises the biases of rare classes, which is known as logit adjustment.
        """
        random = np.random.default_rng(0)
        frequencies = _frequencies(masks, class_count)
        inputs, targets = _balanced_sample(images, masks, frequencies, random)

        def gradient(rows: np.ndarray, logits: np.ndarray) -> np.ndarray:
            """Differentiate the cross-entropy of the cells whose class is known."""
            probabilities = softmax(logits.reshape(len(rows), -1, class_count), axis=2)
            truth = targets[rows, :, None]
            return ((probabilities - (truth == np.arange(class_count))) * (truth >= 0)).reshape(logits.shape)

        steps = max(_EPOCHS * len(inputs) // _BATCH, _LEAST_STEPS)
        network = Perceptron.learn(inputs, gradient, (_HIDDEN, CELLS**2 * class_count), steps, random, batch=_BATCH)
        first, second = _on_unit_vectors(network)
        if favours_rare:
            second[-1] -= _RARITY * np.tile(np.log(frequencies + _LEAST_FREQUENCY), CELLS**2)
        return cls(first[None], second[None])


def _frequencies(masks: Sequence[Callable[[], np.ndarray]], class_count: int) -> np.ndarray:
    """Return each class's share of the masks' known pixels, as (class_count,). Every share is positive."""
    pixels_by_class = sum(
        np.bincount(mask()[::4, ::4].ravel() + 1, minlength=class_count + 1)[1:] for mask in masks
    ) + np.ones(1)
    return pixels_by_class / pixels_by_class.sum()


def _balanced_sample(
    images: Sequence[Callable[[], Tokens]],
    masks: Sequence[Callable[[], np.ndarray]],
    frequencies: np.ndarray,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Sample patches, favouring rare classes and edges. Return (n, d) tokens and their (n, CELLS**2) classes."""
    # These make each class's share of the sample go as its frequency to the power `_BALANCE`.
    class_weights = frequencies ** (_BALANCE - 1) / np.sum(frequencies**_BALANCE)
    class_weights = np.append(class_weights, 0)  # for the unknown class, -1
    inputs = []
    targets = []
    for load_tokens, load_mask in zip(images, masks, strict=True):
        grid = load_tokens().grid
        cells = in_cells(load_mask(), grid.shape, CELLS, cv2.INTER_NEAREST_EXACT)
        is_on_edge = np.ptp(cells, axis=1) > 0  # between classes; such patches are hard, and count double
        weights = class_weights[cells].mean(axis=1) * (1 + is_on_edge)
        copies = random.poisson(weights * min(_SAMPLES / len(images) / len(cells), _MOST_COPIES))
        rows = np.repeat(np.arange(len(cells)), copies)
        inputs.append(grid.reshape(len(cells), -1)[rows])
        targets.append(cells[rows])
    # One patch of unknown class keeps the sample from being empty.
    inputs.append(grid[0, :1])
    targets.append(np.full((1, CELLS**2), -1))
    return np.concatenate(inputs), np.concatenate(targets)


def _on_unit_vectors(network: Perceptron) -> Perceptron:
    """Rescale a network that was trained on tokens' stored bytes, so that it takes unit vectors."""
    return network.for_raw_inputs(0, 1 / (SPREAD * (len(network.first) - 1) ** 0.5))
