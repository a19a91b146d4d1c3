"""Labels for a transformer's patches: a vote of the nearest labelled ones, and a small network trained on all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from scipy.special import expit, softmax

from flobject_scale.labels.methods.perceptron import Perceptron
from flobject_scale.vision.tokens import SPREAD, stretched

CELLS = 2  # a side, into which a network divides each patch
SMOOTHNESS = 5.0
_VOTERS, _SHARPNESS = 20, 20.0
_SAMPLES, _HIDDEN, _EPOCHS, _BATCH, _LEAST_STEPS = 400_000, 384, 5, 512, 200
_BALANCE = 0.6  # a class is sampled at this power of its frequency
_PROBE_WEIGHT = 0.8  # beside the votes
_STRANGE, _DOUBT = 0.3, 0.02  # a patch whose nearest labelled one has under this cosine, give or take, is of no class


class Votes(NamedTuple):
    shares: np.ndarray  # (rows, columns, C + 1), with "none of these" last
    strangeness: np.ndarray  # (rows, columns, 1): from 0 to 1, how unlike any labelled patch each is
    says: np.ndarray  # each labelled patch's weight in the vote


def in_cells(plane: np.ndarray, grid: tuple[int, ...], side: int, interpolation: int) -> np.ndarray:
    """Return a picture's plane as (patches, side * side): its values on each patch of a grid."""
    rows, columns = grid[:2]
    fine = cv2.resize(plane, (side * columns, side * rows), interpolation=interpolation)
    return fine.reshape(rows, side, columns, side).swapaxes(1, 2).reshape(rows * columns, -1)


def from_cells(values: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """Return (patches, side * side, ...) values as a finer grid."""
    (rows, columns), side = grid[:2], math.isqrt(values.shape[1])
    return values.reshape(rows, columns, side, side, -1).swapaxes(1, 2).reshape(rows * side, columns * side, -1)


def label_shares(classes: np.ndarray, grid: tuple[int, ...], count: int) -> np.ndarray:
    """Return the share of each patch that each of so many classes has. -1 is none of them."""
    cells = in_cells(classes + 1, grid, 4, cv2.INTER_NEAREST_EXACT)
    places = cells + (count + 1) * np.arange(len(cells))[:, None]
    counts = np.bincount(places.ravel(), minlength=len(cells) * (count + 1)).reshape(len(cells), -1)
    return counts[:, 1:].astype(np.float32) / cells.shape[1]


def patch_votes(query: np.ndarray, patches: np.ndarray, shares: np.ndarray) -> Votes:
    """Return the nearest labelled patches' vote. `query` is a grid of unit vectors, and `shares` their labels."""
    likeness = query.reshape(-1, query.shape[2]) @ patches.T
    strangeness = expit((_STRANGE - likeness.max(axis=1)) / _DOUBT).reshape(*query.shape[:2], 1)
    likeness -= 2 * (shares.sum(axis=1) < 0.25)  # a patch without a label has no vote
    nearest = np.argpartition(likeness, -min(_VOTERS, len(patches)), axis=1)[:, -_VOTERS:]
    weights = softmax(_SHARPNESS * np.take_along_axis(likeness, nearest, axis=1), axis=1)
    votes = np.einsum("qk,qkc->qc", weights, shares[nearest]).reshape(*query.shape[:2], -1)
    says = np.bincount(nearest.ravel(), weights.ravel(), len(patches)) / len(weights)
    return Votes(votes / (votes.sum(axis=2, keepdims=True) + 1e-9), strangeness, says)


def patch_costs(votes: Votes, probed: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return (height, width, C + 1) unary costs: minus the log of each class's share of the votes and the network's."""
    voted, strangeness = (stretched(each, *probed.shape[:2]) for each in votes[:2])
    shares = ((1 - _PROBE_WEIGHT) * voted + _PROBE_WEIGHT * probed) * (1 - strangeness)
    shares[..., -1:] += strangeness
    return -np.log(stretched(shares, *shape[:2]) + 1e-5)


@dataclass(frozen=True)
class Probe:
    """A classifier of the cells of patches: the mean of some perceptrons."""

    first: np.ndarray  # their layers, stacked
    second: np.ndarray

    def probabilities(self, patches: np.ndarray, count: int) -> np.ndarray:
        """Return a grid with the chances of so many classes, for a grid of unit vectors."""
        flat = patches.reshape(-1, patches.shape[2])
        logits = (
            Perceptron(*layers)(flat).reshape(len(flat), -1, count)
            for layers in zip(self.first, self.second, strict=True)
        )
        return from_cells(np.mean([softmax(each, axis=2) for each in logits], axis=0), patches.shape)

    @classmethod
    def learn(
        cls, grids: Sequence[Callable[[], np.ndarray]], masks: Sequence[Callable[[], np.ndarray]], count: int
    ) -> Self:
        """Train on images' `Tokens.grid`s and their masks, which have one of so many classes, or -1 for unknown."""
        random = np.random.default_rng(0)
        totals = sum(np.bincount(mask()[::4, ::4].ravel() + 1, minlength=count + 1)[1:] for mask in masks) + np.ones(1)
        frequencies, inputs, targets = totals / totals.sum(), [], []
        rates = np.append(frequencies ** (_BALANCE - 1) / np.sum(frequencies**_BALANCE), 0)
        for load, mask in zip(grids, masks, strict=True):
            grid = load()
            cells = in_cells(mask(), grid.shape, CELLS, cv2.INTER_NEAREST_EXACT)
            weights = rates[cells].mean(axis=1) * (1 + (np.ptp(cells, axis=1) > 0))  # edges are the hard part
            rows = np.repeat(
                np.arange(len(cells)), random.poisson(weights * min(_SAMPLES / len(grids) / len(cells), 2))
            )
            inputs.append(grid.reshape(len(cells), -1)[rows])
            targets.append(cells[rows])
        points, truth = np.concatenate([*inputs, grid[0, :1]]), np.concatenate([*targets, np.full((1, CELLS**2), -1)])

        def gradient(rows: np.ndarray, logits: np.ndarray) -> np.ndarray:
            errors, own = softmax(logits.reshape(len(rows), -1, count), axis=2), truth[rows, :, None]
            return ((errors - (own == np.arange(count))) * (own >= 0)).reshape(logits.shape)

        steps, shape = max(_EPOCHS * len(points) // _BATCH, _LEAST_STEPS), (_HIDDEN, CELLS**2 * count)
        first, second = on_unit_vectors(Perceptron.learn(points, gradient, shape, steps, random, batch=_BATCH))
        return cls(first[None], second[None])


def on_unit_vectors(network: Perceptron) -> Perceptron:
    """Return one for unit vectors, from one that was trained on the bytes of tokens."""
    return network.taking(0, 1 / (SPREAD * (len(network.first) - 1) ** 0.5))
