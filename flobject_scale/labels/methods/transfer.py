"""Label transfer (Liu, Yuen and Torralba, 2009): aligned neighbours vote, and a Markov random field tidies up."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.alignment.labels import LabelVote
from flobject_scale.jit import kernel
from flobject_scale.simd import LANES, load, store, where

_EDGE_FLOOR = 0.1  # of the Potts penalty, that remains across the strongest edge
_NEVER = 1e4  # a cost that rules a class out


class TransferParameters(NamedTuple):
    """Chosen on 100 training images of the SIFT Flow data set, against the rest of its training images."""

    local: float = 14.0  # how sharply a vote falls with its mismatch around the pixel
    overall: float = 8.0  # and with the neighbour's mismatch as a whole
    colour: float = 0.003  # a level of colour, in units of shape error
    reach: float = 0.05  # of "around", as a share of the long side
    position: float = 0.2  # the position prior, as a share of the votes
    rarity: float = 0.15  # the power of a class's frequency that its votes are divided by
    smoothness: float = 4.0


def mismatch(vote: LabelVote, parameters: TransferParameters) -> np.ndarray:
    """Return a vote's (height, width) matching error, of shape and colour together."""
    return vote.shape_error + parameters.colour * vote.colour_error


def class_costs(votes: Sequence[LabelVote], prior: np.ndarray, parameters: TransferParameters) -> np.ndarray:
    """Return (height, width, classes) unary costs: minus the log of each class's share of the votes.

    A vote is weaker where its image matches badly around the pixel, and if it matches badly overall. Some of `prior`,
    each class's usual probability at each pixel, is mixed in. Common classes pay a little extra, so that rare ones can
    win.
    """
    sigma = parameters.reach * max(prior.shape[:2])

    def log_strength(vote: LabelVote) -> np.ndarray:
        error = mismatch(vote, parameters)
        return -parameters.local * cv2.GaussianBlur(error, (0, 0), sigma) - parameters.overall * error.mean()

    log_strengths = np.array([log_strength(vote) for vote in votes])
    strengths = np.exp(log_strengths - log_strengths.max(axis=0))
    shares = _summed_votes(np.array([vote.classes for vote in votes]), strengths, prior.shape[2])
    shares = shares / (shares.sum(axis=2, keepdims=True) + 1e-9) + parameters.position * prior + 1e-6
    return parameters.rarity * np.log(prior.mean(axis=(0, 1)) + 1e-3) - np.log(shares)


def _summed_votes(classes: np.ndarray, strengths: np.ndarray, class_count: int) -> np.ndarray:
    """Sum (votes, height, width) strengths by the class voted for, as (height, width, classes). Class -1 abstains."""
    _, height, width = classes.shape
    bins = np.arange(height * width).reshape(height, width) * class_count + classes.clip(0)
    sums = np.zeros(height * width * class_count, np.float32)
    np.add.at(sums, bins.ravel(), (strengths * (classes >= 0)).ravel())
    return sums.reshape(height, width, class_count)


def smoothest_labels(costs: np.ndarray, picture: np.ndarray, smoothness: float, rounds: int = 3) -> np.ndarray:
    """Return each pixel's class from (height, width, C) costs, by min-sum belief propagation.

    Neighbours of different classes pay a Potts penalty, which is lower across the picture's edges.
    """
    used_classes = np.flatnonzero(np.bincount(costs.argmin(axis=2).ravel()))
    # Keep the classes that win somewhere, and pad them to whole vectors with classes that cannot win.
    unary = np.pad(costs[..., used_classes], ((0, 0), (0, 0), (0, -len(used_classes) % LANES)), constant_values=_NEVER)
    down, across = _potts_penalties(picture, smoothness)
    horizontal = vertical = np.zeros(unary.shape, np.float32)  # the messages that reach each pixel
    for _ in range(rounds):  # along the columns, and then along the rows of the transposed picture
        vertical = _messages(np.ascontiguousarray(unary + horizontal, np.float32), down)
        turned = np.ascontiguousarray((unary + vertical).swapaxes(0, 1), np.float32)
        horizontal = _messages(turned, np.ascontiguousarray(across.T)).swapaxes(0, 1)
    return used_classes[(unary + horizontal + vertical).argmin(axis=2)]


def _potts_penalties(picture: np.ndarray, smoothness: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the cost of a change of class between rows, (height - 1, width), and columns, (height, width - 1).

    It is `smoothness` between equal colours, and falls to a tenth of that with contrast, as in GrabCut.
    """
    colours = picture.astype(np.float32)
    down = np.square(np.diff(colours, axis=0)).sum(axis=2)
    across = np.square(np.diff(colours, axis=1)).sum(axis=2)
    usual = 2 * (down.sum() + across.sum()) / max(down.size + across.size, 1) + 1e-6

    def penalty(contrast: np.ndarray) -> np.ndarray:
        return np.float32(smoothness) * (_EDGE_FLOOR + np.exp(-contrast / usual)) / (1 + _EDGE_FLOOR)

    return penalty(down), penalty(across)


@kernel
def _messages(unary: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Pass min-sum messages down and up each column, and return the sum of the two that reach each pixel.

    `unary` and the result are (height, width, classes). `penalties` is (height - 1, width), between adjacent rows.
    """
    height, width, classes = unary.shape
    sums = np.zeros_like(unary)
    for direction in (1, -1):
        incoming = np.zeros((width, classes), np.float32)
        for step in range(height - 1):
            y = step if direction > 0 else height - 1 - step
            for x in range(width):
                least_belief = np.float32(np.inf)
                penalty = penalties[min(y, y + direction), x]
                for label in range(classes):
                    least_belief = min(least_belief, unary[y, x, label] + incoming[x, label])
                for block in range(0, classes, LANES):
                    # Under a Potts penalty, the message is the belief above its minimum, capped at the penalty.
                    belief = (
                        load(unary, (y * width + x) * classes + block)
                        + load(incoming, x * classes + block)
                        - least_belief
                    )
                    message = where(belief < penalty, belief, penalty)
                    next_offset = ((y + direction) * width + x) * classes + block
                    store(incoming, x * classes + block, message)
                    store(sums, next_offset, load(sums, next_offset) + message)
    return sums
