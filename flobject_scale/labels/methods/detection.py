"""Detection by scene alignment: how likely an object is at a box's place, times how much the box looks like one."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from flobject_scale.labels.methods.appearance import Appearance
from flobject_scale.labels.methods.boxes import FeatureMap, adjacent, as_fractions, candidates, nms
from flobject_scale.labels.methods.patch_detector import PatchDetector
from flobject_scale.labels.methods.scenes import Scene, cluster_scenes, log_densities

KEPT_SHARE = 0.2  # of the sliding windows, which pruning scores
_CONTEXT_WEIGHT = 0.6  # below 1, because appearance already tells something of size and place
_PATCH_CONTEXT_WEIGHT = 0.3  # a token has seen the whole scene
_CORPUS_WEIGHT = 1.0  # in retrieved images: how much a class's overall rate counts
_SCENE_WEIGHT = 0.5  # the whole retrieval set's share of a cluster's prior
_USUAL_DENSITY = 1.0  # where appearance alone raises its alarms
_THINNING = 0.15  # the share of windows, evenly spread, from which pruning picks its starting points
_FIRST_SHARE = 0.08  # the share of all windows that are starting points
_CLIMB_STEPS = 8
_LEVELLING = 0.35  # how much of a class's best score is taken off all of its scores in the climb
_MOST_A_CLASS = 20  # detections in sliding windows
_EM_BOXES = 1000  # the best boxes, by which a cluster is chosen
_SHIFT_SHARE = 0.5  # how far the classes' priors are levelled in choosing the starting points
_GOLDEN_RATIO = 0.6180339887  # its multiples, modulo 1, are spread evenly


class Detection(NamedTuple):
    position: int  # among the classes that are detected
    score: float
    box: np.ndarray


class Detections(NamedTuple):
    found: list[Detection]  # best first
    scored_share: float  # of the candidate boxes


def detect_in_windows(
    features: FeatureMap,
    appearance: Appearance,
    scenes: Sequence[Scene],
    rates: np.ndarray,
    context: str,
    *,
    prune: bool,
) -> Detections:
    """Score sliding windows by appearance and by the objects of retrieved `scenes`. `prune` skips the unlikeliest.

    `context` is "none" for appearance alone, "scene" for priors from all scenes, or "clusters" for one group's.
    `rates` are each class's objects in an average image.
    """
    windows = candidates(*features.shape)
    boxes = windows  # those that are scored
    box_fractions = as_fractions(boxes, features.shape)
    if context == "none":
        odds = appearance.log_odds(features, boxes)
    else:
        prior = _log_ratios(scenes, rates, box_fractions)
        if prune:
            kept, appearance_odds = _pruned(features.shape, prior, rates, partial(appearance.log_odds, features))
            boxes = boxes[kept]
            box_fractions = box_fractions[kept]
            prior = prior[kept]
        else:
            appearance_odds = appearance.log_odds(features, boxes)
        if context == "clusters":
            prior = _best_clusters_prior(scenes, rates, box_fractions, prior, appearance_odds)
        odds = appearance_odds + _CONTEXT_WEIGHT * prior
    return _detections((nms(boxes, column, _MOST_A_CLASS) for column in odds.T), len(boxes) / len(windows))


def detect_on_patches(
    detectors: Sequence[PatchDetector],
    by_class: Sequence[tuple[np.ndarray, np.ndarray]],
    shape: tuple[int, ...],
    scenes: Sequence[Scene],
    rates: np.ndarray,
    context: str,
) -> Detections:
    """Rescore the detectors' boxes by where similar labelled `scenes` have such objects.

    `by_class` has each detector's boxes and log odds in a picture of that `shape`.
    `rates` are each class's objects in an average image. `context` is "none" to ignore the scenes, "scene" to
    use them all, or "clusters" for the cluster of them that fits best.
    """
    boxes = np.concatenate([class_boxes for class_boxes, _ in by_class])
    odds = np.concatenate([class_odds for _, class_odds in by_class])
    classes = np.arange(len(detectors))
    box_classes = np.repeat(classes, [len(class_odds) for _, class_odds in by_class])
    # A box gets the prior of its own class only, and only if that class had enough boxes to train a box head.
    has_many_boxes = [detector.box_head is not None for detector in detectors]
    has_prior = (box_classes[:, None] == classes) & has_many_boxes  # (boxes, classes)
    if context != "none" and has_prior.any():
        box_fractions = as_fractions(boxes, shape)
        prior = _log_ratios(scenes, rates, box_fractions)
        if context == "clusters":
            prior = _best_clusters_prior(
                scenes, rates, box_fractions, prior, np.where(has_prior, odds[:, None], -np.inf)
            )
        odds = odds + _PATCH_CONTEXT_WEIGHT * (prior * has_prior).sum(axis=1)
    kept = (list(zip(boxes[box_classes == k], odds[box_classes == k], strict=True)) for k in classes)
    return _detections(kept, scored_share=1)


def _detections(by_class: Iterable[list[tuple[np.ndarray, float]]], scored_share: float) -> Detections:
    """Merge each class's boxes and log odds into one list of probabilities, best first."""
    detections = []
    for position, scored_boxes in enumerate(by_class):
        detections += [Detection(position, float(expit(odds)), box) for box, odds in scored_boxes]
    return Detections(sorted(detections, key=lambda detection: -detection.score), scored_share)


def _pruned(
    shape: tuple[int, int], prior: np.ndarray, rates: np.ndarray, score: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Score only some sliding windows: a thin spread of likely ones, and then those that a hill climb reaches.

    `prior` is (windows, C) log ratios. Return the scored windows' indices, and their (n, C) log odds from `score`.
    """
    boxes = candidates(*shape)
    neighbours = adjacent(*shape)
    # Rank the windows by their best class's prior. Each class's prior is first lowered by part of its own peak, and
    # raised with its frequency, so that one class with a sharp prior does not take all of the starting points.
    class_shifts = _SHIFT_SHARE * (np.log(rates, dtype=np.float32) - prior.max(axis=0))
    promise = (prior + class_shifts).max(axis=1)
    spread = np.flatnonzero(np.arange(len(boxes)) * _GOLDEN_RATIO % 1 < _THINNING)  # an even subset of the windows
    kept = spread[np.argsort(-promise[spread])[: max(int(_FIRST_SHARE * len(boxes)), 1)]]
    appearance_odds = score(boxes[kept])
    for steps_left in range(_CLIMB_STEPS, 0, -1):
        odds = appearance_odds + _CONTEXT_WEIGHT * prior[kept]
        # Take part of each class's best score off, or the climb would follow only easy classes, such as sky and road.
        levelled = (odds - _LEVELLING * odds.max(axis=0)).max(axis=1)
        # A window that is not scored yet has the priority of its best scored neighbour.
        priority = np.full(len(boxes), -np.inf, np.float32)
        np.maximum.at(priority, neighbours[kept].ravel(), levelled.repeat(neighbours.shape[1]))
        priority[kept] = -np.inf
        budget = (int(KEPT_SHARE * len(boxes)) - len(kept)) // steps_left
        new = np.argsort(-priority)[: min(budget, np.isfinite(priority).sum())]
        if len(new) and len(kept) < KEPT_SHARE * len(boxes):
            kept = np.concatenate([kept, new])
            appearance_odds = np.concatenate([appearance_odds, score(boxes[new])])
    return kept, appearance_odds


def _log_ratios(scenes: Sequence[Scene], rates: np.ndarray, box_fractions: np.ndarray) -> np.ndarray:
    """Return (n, C) log ratios: how much likelier each class is at each box in these scenes than in an average image.

    `rates` are each class's objects in an average image, toward which the scenes' own rates are shrunk.
    """
    counts = np.bincount(np.concatenate([scene.classes for scene in scenes]), minlength=len(rates))
    local_rates = (counts + _CORPUS_WEIGHT * rates) / (len(scenes) + _CORPUS_WEIGHT)
    return log_densities(scenes, len(counts), box_fractions) + np.float32(np.log(local_rates / rates / _USUAL_DENSITY))


def _best_clusters_prior(
    scenes: Sequence[Scene],
    rates: np.ndarray,
    box_fractions: np.ndarray,
    prior: np.ndarray,
    appearance_odds: np.ndarray,
) -> np.ndarray:
    """Cluster the scenes, and return the (n, C) prior of the cluster that best explains the likely boxes (hard EM).

    A cluster has few images, so its prior is mixed with `prior`, that of the whole retrieval set.
    """
    assignment = cluster_scenes(scenes, len(rates))[-1]  # each scene's cluster, after the sampler's last sweep
    likely = np.argsort(-(prior + appearance_odds).max(axis=1))[:_EM_BOXES]

    def mixed_prior(members: list[Scene], rows: np.ndarray | slice) -> np.ndarray:
        of_cluster = _log_ratios(members, rates, box_fractions[rows]) + np.float32(np.log(1 - _SCENE_WEIGHT))
        return np.logaddexp(of_cluster, prior[rows] + np.float32(np.log(_SCENE_WEIGHT)))

    def evidence(members: list[Scene]) -> float:
        """Return a cluster's log posterior, up to a constant, from its size and its fit to the likely boxes."""
        # Overlapping boxes are one object many times over, so each class counts once, by its best box.
        best_odds = (mixed_prior(members, likely) + appearance_odds[likely]).max(axis=0)
        return float(np.log(len(members)) + np.logaddexp(0, best_odds).sum())

    clusters = [[scenes[i] for i in np.flatnonzero(assignment == k).tolist()] for k in np.unique(assignment)]
    return mixed_prior(max(clusters, key=evidence), slice(None))
