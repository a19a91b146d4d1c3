"""Which objects similar scenes hold, and where (Russell, Torralba, Liu, Fergus and Freeman, 2007).

A group of images is summed up, for each class, by nine numbers: the count of its boxes, and the sums and summed
squares of their four coordinates, which are fractions. Classes are Dirichlet-multinomial, and each coordinate is
normal with a conjugate prior.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flobject_scale.jit import inlined, kernel

_BETA, _KAPPA, _MEAN, _NU = 0.1, 0.1, 0.5, 3.0
_SCALES = (0.1, 0.01, 0.01, 0.01)  # prior variances of middle x, middle y, width and height
_SUMS = 9


class Scene(NamedTuple):
    classes: np.ndarray  # (n,) positions in the class list
    boxes: np.ndarray  # (n, 4) fractions


def summed(scenes: Sequence[Scene], classes: int) -> np.ndarray:
    """(classes, 9)."""
    sums = np.zeros((classes, _SUMS))
    for scene in scenes:
        np.add.at(sums, scene.classes, np.column_stack([np.ones(len(scene.boxes)), scene.boxes, scene.boxes**2]))
    return sums


def cluster_scenes(
    scenes: Sequence[Scene], classes: int, *, alpha: float = 100.0, sweeps: int = 100, seed: int = 0
) -> np.ndarray:
    """A Dirichlet process by collapsed Gibbs sampling: each scene's cluster after each sweep, (sweeps, scenes)."""
    starts = np.cumsum([0, *(len(scene.classes) for scene in scenes)])
    labels = np.concatenate([scene.classes for scene in scenes]).astype(np.intp)
    boxes = np.concatenate([scene.boxes for scene in scenes]).astype(float)
    return _gibbs(starts, labels, boxes, classes, alpha, np.random.default_rng(seed).random((sweeps, len(scenes))))


def log_densities(sums: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """(n, classes): each box's predictive density under each class's sums."""
    kappa, nu = _KAPPA + sums[:, :1], _NU + sums[:, :1]
    mean = (_KAPPA * _MEAN + sums[:, 1:5]) / kappa
    spread = (_NU * np.array(_SCALES) + sums[:, 5:] + _KAPPA * _MEAN**2 - kappa * mean**2) * (kappa + 1) / kappa
    constant = 4 * np.array([math.lgamma((each + 1) / 2) - math.lgamma(each / 2) for each in nu[:, 0]])
    product = np.ones((len(boxes), len(sums)), np.float32)
    for axis in range(4):
        distance = np.subtract.outer(boxes[:, axis], mean[:, axis], dtype=np.float32)
        product *= 1 + distance * distance / spread[:, axis].astype(np.float32)
    return np.float32(constant - np.log(np.pi * spread).sum(axis=1) / 2) - np.float32((nu[:, 0] + 1) / 2) * np.log(
        product
    )


@inlined
def _enter(sums: np.ndarray, box: np.ndarray, sign: float) -> None:
    sums[0] += sign
    for axis in range(4):
        sums[1 + axis] += sign * box[axis]
        sums[5 + axis] += sign * box[axis] ** 2


@inlined
def _log_predictive(
    sums: np.ndarray, objects: float, labels: np.ndarray, boxes: np.ndarray, gammas: np.ndarray
) -> float:
    """Of one scene under a cluster. Its objects are added one at a time, and then taken out again."""
    total = 0.0
    for number in range(len(labels)):
        own, box = sums[labels[number]], boxes[number]
        kappa, volume, product = _KAPPA + own[0], 1.0, 1.0
        for axis in range(4):
            mean = (_KAPPA * _MEAN + own[1 + axis]) / kappa
            spread = (_NU * _SCALES[axis] + own[5 + axis] + _KAPPA * _MEAN**2 - kappa * mean**2) * (kappa + 1) / kappa
            volume *= np.pi * spread
            product *= 1 + (box[axis] - mean) ** 2 / spread
        share = (own[0] + _BETA) / (objects + number + len(sums) * _BETA)
        total += gammas[int(own[0])] + np.log(share / np.sqrt(volume)) - (_NU + own[0] + 1) / 2 * np.log(product)
        _enter(own, box, 1.0)
    for number in range(len(labels)):
        _enter(sums[labels[number]], boxes[number], -1.0)
    return total


@kernel
def _gibbs(
    starts: np.ndarray, labels: np.ndarray, boxes: np.ndarray, classes: int, alpha: float, uniforms: np.ndarray
) -> np.ndarray:
    sweeps, scenes = uniforms.shape
    sums, members, objects = np.zeros((scenes, classes, _SUMS)), np.zeros(scenes), np.zeros(scenes)
    gammas, odds, history = np.zeros(len(labels) + 1), np.zeros(scenes), np.zeros((sweeps, scenes), np.intp)
    for count in range(len(gammas)):
        gammas[count] = 4 * (math.lgamma((_NU + count + 1) / 2) - math.lgamma((_NU + count) / 2))
    for sweep, scene in np.ndindex(sweeps, scenes):
        own_labels, own_boxes = labels[starts[scene] : starts[scene + 1]], boxes[starts[scene] : starts[scene + 1]]
        if sweep:
            cluster = history[sweep - 1, scene]
            members[cluster] -= 1
            objects[cluster] -= len(own_labels)
            for number in range(len(own_labels)):
                _enter(sums[cluster, own_labels[number]], own_boxes[number], -1.0)
        fresh, peak = members.argmin(), -np.inf
        for cluster in range(scenes):
            odds[cluster] = -np.inf
            if members[cluster] or cluster == fresh:
                fit = _log_predictive(sums[cluster], objects[cluster], own_labels, own_boxes, gammas)
                odds[cluster] = np.log(members[cluster] if members[cluster] else alpha) + fit
                peak = max(peak, odds[cluster])
        total = 0.0
        for cluster in range(scenes):
            total += np.exp(odds[cluster] - peak)
            odds[cluster] = total
        cluster = 0
        while odds[cluster] <= total * uniforms[sweep, scene]:
            cluster += 1
        history[sweep, scene] = cluster
        members[cluster] += 1
        objects[cluster] += len(own_labels)
        for number in range(len(own_labels)):
            _enter(sums[cluster, own_labels[number]], own_boxes[number], 1.0)
    return history
