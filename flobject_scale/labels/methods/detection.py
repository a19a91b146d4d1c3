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

KEPT_SHARE = 0.2
_CONTEXT_WEIGHT = 0.6  # below 1, because appearance already tells something of size and place
_PATCH_CONTEXT_WEIGHT = 0.3  # a token has seen the whole scene
_CORPUS_WEIGHT = 1.0  # in retrieved images: how much a class's overall rate counts
_SCENE_WEIGHT = 0.5  # the whole retrieval set's share of a cluster's prior
_USUAL_DENSITY = 1.0  # where appearance alone raises its alarms
_THINNING, _FIRST_SHARE = 0.15, 0.08
_CLIMB_STEPS, _LEVELLING = 8, 0.35
_MOST_A_CLASS = 20
_EM_BOXES = 1000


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
    boxes = every = candidates(*features.shape)
    places = as_fractions(boxes, features.shape)
    if context == "none":
        odds = appearance.log_odds(features, boxes)
    else:
        prior = _log_ratios(scenes, rates, places)
        if prune:
            kept, looks = _pruned(features.shape, prior, rates, partial(appearance.log_odds, features))
            boxes, places, prior = boxes[kept], places[kept], prior[kept]
        else:
            looks = appearance.log_odds(features, boxes)
        if context == "clusters":
            prior = _best_clusters_prior(scenes, rates, places, prior, looks)
        odds = looks + _CONTEXT_WEIGHT * prior
    return _detections((nms(boxes, column, _MOST_A_CLASS) for column in odds.T), len(boxes) / len(every))


def detect_on_patches(
    detectors: Sequence[PatchDetector],
    patches: np.ndarray,
    shape: tuple[int, ...],
    objects: np.ndarray,
    scenes: Sequence[Scene],
    rates: np.ndarray,
    context: str,
) -> Detections:
    """Score each detector's candidates likewise. A class with few boxes has too few to say where it is expected."""
    each_boxes, each_odds = zip(*(each.candidates(patches, shape, objects) for each in detectors), strict=True)
    boxes, odds = np.concatenate(each_boxes), np.concatenate(each_odds)
    owners = np.repeat(np.arange(len(detectors)), list(map(len, each_odds)))
    is_own = (owners[:, None] == np.arange(len(detectors))) & [each.judge is not None for each in detectors]
    if context != "none" and is_own.any():
        prior = _log_ratios(scenes, rates, places := as_fractions(boxes, shape))
        if context == "clusters":
            prior = _best_clusters_prior(scenes, rates, places, prior, np.where(is_own, odds[:, None], -np.inf))
        odds = odds + _PATCH_CONTEXT_WEIGHT * (prior * is_own).sum(axis=1)
    return _detections(
        (nms(boxes[owners == k], odds[owners == k], _MOST_A_CLASS, 0.3) for k in range(len(detectors))), 1
    )


def _detections(by_class: Iterable[list[tuple[np.ndarray, float]]], scored_share: float) -> Detections:
    found = [Detection(k, float(expit(odds)), box) for k, own in enumerate(by_class) for box, odds in own]
    return Detections(sorted(found, key=lambda each: -each.score), scored_share)


def _pruned(
    shape: tuple[int, int], prior: np.ndarray, rates: np.ndarray, look: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Choose candidates and score their appearance: a thin spread of likely ones, then a hill climb from the best."""
    boxes, beside = candidates(*shape), adjacent(*shape)
    # Each class gets its own best boxes, and a likely class only a few more.
    promise = (prior + 0.5 * (np.log(rates, dtype=np.float32) - prior.max(axis=0))).max(axis=1)
    spread = np.flatnonzero(np.arange(len(boxes)) * 0.6180339887 % 1 < _THINNING)
    kept = spread[np.argsort(-promise[spread])[: max(int(_FIRST_SHARE * len(boxes)), 1)]]
    looks = look(boxes[kept])
    for steps_left in range(_CLIMB_STEPS, 0, -1):
        odds = looks + _CONTEXT_WEIGHT * prior[kept]
        # Without this, sky and road, which are easy, would be all the leads.
        merits = (odds - _LEVELLING * odds.max(axis=0)).max(axis=1)
        hopes = np.full(len(boxes), -np.inf, np.float32)
        np.maximum.at(hopes, beside[kept].ravel(), merits.repeat(beside.shape[1]))
        hopes[kept] = -np.inf
        new = np.argsort(-hopes)[
            : min((int(KEPT_SHARE * len(boxes)) - len(kept)) // steps_left, np.isfinite(hopes).sum())
        ]
        if len(new) and len(kept) < KEPT_SHARE * len(boxes):
            kept, looks = np.concatenate([kept, new]), np.concatenate([looks, look(boxes[new])])
    return kept, looks


def _log_ratios(scenes: Sequence[Scene], rates: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return (n, C) log ratios of an object's density at each place in these scenes to its density in any scene."""
    counts = np.bincount(np.concatenate([scene.classes for scene in scenes]), minlength=len(rates))
    own = (counts + _CORPUS_WEIGHT * rates) / (len(scenes) + _CORPUS_WEIGHT)
    return log_densities(scenes, len(counts), places) + np.float32(np.log(own / rates / _USUAL_DENSITY))


def _best_clusters_prior(
    scenes: Sequence[Scene], rates: np.ndarray, places: np.ndarray, prior: np.ndarray, looks: np.ndarray
) -> np.ndarray:
    """Hard EM: the cluster whose prior best explains the boxes that look like objects. A cluster has few images, so
    its prior is mixed with that of the whole retrieval set.
    """
    assignment = cluster_scenes(scenes, len(rates))[-1]
    telling = np.argsort(-(prior + looks).max(axis=1))[:_EM_BOXES]

    def mixed(members: list[Scene], rows: np.ndarray | slice) -> np.ndarray:
        own = _log_ratios(members, rates, places[rows])
        return np.logaddexp(
            own + np.float32(np.log(1 - _SCENE_WEIGHT)), prior[rows] + np.float32(np.log(_SCENE_WEIGHT))
        )

    def evidence(members: list[Scene]) -> float:
        # Overlapping boxes are one object many times over, so each class counts once, by its best box.
        return float(
            np.log(len(members)) + np.logaddexp(0, (mixed(members, telling) + looks[telling]).max(axis=0)).sum()
        )

    clusters = [
        [scene for scene, own in zip(scenes, assignment, strict=True) if own == k] for k in np.unique(assignment)
    ]
    return mixed(max(clusters, key=evidence), slice(None))
