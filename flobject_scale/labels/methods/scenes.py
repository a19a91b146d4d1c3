"""Which objects similar scenes hold, and where (Russell, Torralba, Liu, Fergus and Freeman, 2007).

For clustering, a group of images is summed up, for each class, by nine numbers: the count of its boxes, and the sums
and summed squares of their four coordinates, which are fractions. Classes are Dirichlet-multinomial, and each
coordinate is normal with a conjugate prior.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flobject_scale.jit import inlined, kernel

_BETA = 0.1  # the Dirichlet prior on classes
_MEAN = 0.5  # the prior mean of a coordinate
_KAPPA = 0.1  # that mean's weight, in boxes
_NU = 3.0  # the prior variances' degrees of freedom
_SCALES = (0.1, 0.01, 0.01, 0.01)  # prior variances of middle x, middle y, width and height
_SUMS = 9

_USUAL_BOX = np.array([0.5, 0.5, -2, -2])
_USUAL_VARIANCE = np.array([0.1, 0.05, 0.8, 0.8])
_LEAST_VARIANCE = np.square([0.2, 0.06, 0.25, 0.25])  # no scene is quite like its neighbours
_TAILS = 4  # Student's degrees of freedom
_USUAL_BOX_WEIGHT = 0.5  # in boxes
_USUAL_VARIANCE_WEIGHT = 2


class Scene(NamedTuple):
    """The labelled objects of one image."""

    classes: np.ndarray  # (n,) positions in the class list
    boxes: np.ndarray  # (n, 4) fractions


def log_densities(scenes: Sequence[Scene], class_count: int, boxes: np.ndarray) -> np.ndarray:
    """Return each box's log density under each class, (n, classes), over middle x and y, log width and log height.

    The paper's coordinates are independent. Here they have a full covariance, as size grows toward the foreground.
    """
    labels = np.concatenate([scene.classes for scene in scenes])
    labelled = _with_log_sides(np.concatenate([scene.boxes for scene in scenes]))
    queries = _with_log_sides(boxes).T.copy()
    densities = np.empty((class_count, len(boxes)), np.float32)
    for k in range(class_count):
        # Student's t, whose mean and covariance are shrunk toward those of a usual box.
        of_class = labelled[labels == k]
        mean = (of_class.sum(axis=0) + _USUAL_BOX_WEIGHT * _USUAL_BOX) / (len(of_class) + _USUAL_BOX_WEIGHT)
        scatter = (of_class - mean).T @ (of_class - mean) + _USUAL_VARIANCE_WEIGHT * np.diag(_USUAL_VARIANCE)
        covariance = scatter / (len(of_class) + _USUAL_VARIANCE_WEIGHT)
        whiten = np.linalg.inv(np.linalg.cholesky(covariance + np.diag(_LEAST_VARIANCE))).astype(np.float32)
        offsets = whiten @ (queries - mean.astype(np.float32)[:, None])
        # The log density of a four-dimensional t distribution with `_TAILS` degrees of freedom.
        peak = np.log(np.linalg.det(whiten) * (_TAILS + 2) / (_TAILS * 4 * np.pi**2))
        densities[k] = peak - (_TAILS + 4) / 2 * np.log1p(np.einsum("dn,dn->n", offsets, offsets) / _TAILS)
    return densities.T


def _with_log_sides(boxes: np.ndarray) -> np.ndarray:
    """Replace the width and height of (n, 4) boxes by their logarithms."""
    return np.column_stack([boxes[:, :2], np.log(boxes[:, 2:])]).astype(np.float32)


def cluster_scenes(
    scenes: Sequence[Scene], classes: int, *, alpha: float = 100.0, sweeps: int = 100, seed: int = 0
) -> np.ndarray:
    """Cluster scenes by a Dirichlet process, and return the clusters after each Gibbs sweep, (sweeps, scenes)."""
    starts = np.cumsum([0, *(len(scene.classes) for scene in scenes)])
    labels = np.concatenate([scene.classes for scene in scenes]).astype(np.intp)
    boxes = np.concatenate([scene.boxes for scene in scenes]).astype(float)
    return _gibbs(starts, labels, boxes, classes, alpha, np.random.default_rng(seed).random((sweeps, len(scenes))))


@inlined
def _add_box(sums: np.ndarray, box: np.ndarray, sign: float) -> None:
    """Add a box to one class's nine sums, or take it out if `sign` is -1."""
    sums[0] += sign
    for axis in range(4):
        sums[1 + axis] += sign * box[axis]
        sums[5 + axis] += sign * box[axis] ** 2


@inlined
def _log_predictive(
    sums: np.ndarray, objects: float, labels: np.ndarray, boxes: np.ndarray, gammas: np.ndarray
) -> float:
    """Return a scene's log predictive density under a cluster that holds so many `objects`.

    Each box has a Dirichlet-multinomial class, and four independent Student's t coordinates. For each class, `sums` has
    the cluster's count of boxes, four sums of coordinates and four sums of squares. The scene's boxes are added to it
    in turn, and then taken out again. `gammas` has Student's log normaliser for each count.
    """
    log_density = 0.0
    for number in range(len(labels)):
        class_sums = sums[labels[number]]
        box = boxes[number]
        kappa = _KAPPA + class_sums[0]
        volume = 1.0
        product = 1.0
        for axis in range(4):
            mean = (_KAPPA * _MEAN + class_sums[1 + axis]) / kappa
            spread = (
                (_NU * _SCALES[axis] + class_sums[5 + axis] + _KAPPA * _MEAN**2 - kappa * mean**2) * (kappa + 1) / kappa
            )
            volume *= np.pi * spread
            product *= 1 + (box[axis] - mean) ** 2 / spread
        class_probability = (class_sums[0] + _BETA) / (objects + number + len(sums) * _BETA)
        log_density += (
            gammas[int(class_sums[0])]
            + np.log(class_probability / np.sqrt(volume))
            - (_NU + class_sums[0] + 1) / 2 * np.log(product)
        )
        _add_box(class_sums, box, 1.0)
    for number in range(len(labels)):
        _add_box(sums[labels[number]], boxes[number], -1.0)
    return log_density


@kernel
def _gibbs(
    starts: np.ndarray, labels: np.ndarray, boxes: np.ndarray, classes: int, alpha: float, uniforms: np.ndarray
) -> np.ndarray:
    """Run a collapsed Gibbs sampler, and return each scene's cluster after each sweep, (sweeps, scenes).

    Scene i has the `labels` and `boxes` from `starts[i]` to `starts[i + 1]`. `uniforms` has each draw's random number.
    `alpha` is the Dirichlet process's weight for a new cluster.
    """
    sweeps, scenes = uniforms.shape
    sums = np.zeros((scenes, classes, _SUMS))
    scene_counts = np.zeros(scenes)
    object_counts = np.zeros(scenes)
    gammas = np.zeros(len(labels) + 1)
    odds = np.zeros(scenes)
    history = np.zeros((sweeps, scenes), np.intp)
    for count in range(len(gammas)):  # the log normaliser of four Student's t densities, after so many boxes
        gammas[count] = 4 * (math.lgamma((_NU + count + 1) / 2) - math.lgamma((_NU + count) / 2))
    for sweep, scene in np.ndindex(sweeps, scenes):
        scene_labels = labels[starts[scene] : starts[scene + 1]]
        scene_boxes = boxes[starts[scene] : starts[scene + 1]]
        if sweep:  # take the scene out of its cluster
            cluster = history[sweep - 1, scene]
            scene_counts[cluster] -= 1
            object_counts[cluster] -= len(scene_labels)
            for number in range(len(scene_labels)):
                _add_box(sums[cluster, scene_labels[number]], scene_boxes[number], -1.0)
        # Weigh each cluster that has members, and one empty one.
        empty_cluster = scene_counts.argmin()
        peak = -np.inf
        for cluster in range(scenes):
            odds[cluster] = -np.inf
            if scene_counts[cluster] or cluster == empty_cluster:
                fit = _log_predictive(sums[cluster], object_counts[cluster], scene_labels, scene_boxes, gammas)
                odds[cluster] = np.log(scene_counts[cluster] if scene_counts[cluster] else alpha) + fit
                peak = max(peak, odds[cluster])
        # Turn those log odds into cumulative odds, and draw a cluster by them.
        total = 0.0
        for cluster in range(scenes):
            total += np.exp(odds[cluster] - peak)
            odds[cluster] = total
        cluster = 0
        while odds[cluster] <= total * uniforms[sweep, scene]:
            cluster += 1
        history[sweep, scene] = cluster
        scene_counts[cluster] += 1
        object_counts[cluster] += len(scene_labels)
        for number in range(len(scene_labels)):
            _add_box(sums[cluster, scene_labels[number]], scene_boxes[number], 1.0)
    return history
