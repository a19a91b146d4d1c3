"""A class for each pixel. Either feature set polls the labelled images, and one random field decides."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy.special import logsumexp, softmax

from flobject_scale.labels.warping import LabelWarper
from flobject_scale.labels.kinds import is_background
from flobject_scale.labels.labelled_images import LabelledImages
from flobject_scale.labels.methods.patch_labels import SMOOTHNESS, label_shares, patch_costs, patch_votes
from flobject_scale.labels.methods.transfer import Vote, TransferParameters, class_costs, mismatch, smoothest_labels
from flobject_scale.media import jpeg
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.search.matcher import on_all_cores
from flobject_scale.search.searcher import Hit
from flobject_scale.store.label_tables import UNLABELLED
from flobject_scale.vision.picture import resized, scaled

PARSE_NEIGHBOURS, PATCH_NEIGHBOURS = 85, 12
_PATCH_PARSE_SIDE = 256
_VOTERS_SHOWN = 9
_NEVER = 50  # a cost


class Parsed(NamedTuple):
    """On the working picture's pixels."""

    classes: np.ndarray  # uint16 ids, and `UNLABELLED` for none of them
    confidence: np.ndarray  # float32: the chosen class's share of the votes
    voters: list[Hit]  # the neighbours that counted most; each one's score is its share of the say


class _Poll(NamedTuple):
    """What either feature set brings to the one Markov random field."""

    picture: np.ndarray  # at the size of the costs
    costs: np.ndarray
    smoothness: float
    neighbours: list[Hit]
    says: np.ndarray  # each neighbour's share


def label_pixels(
    labelled: LabelledImages, picture: np.ndarray, without: Collection[str] = (), *, aligned: bool = True
) -> Parsed:
    """Return each pixel's class. `aligned` matters only for classic features."""
    absent, picture = _undetected(labelled, picture, without), labelled.as_stored(picture)
    if labelled.settings.features.feature_set.labels_from_tokens:
        small, costs, smoothness, neighbours, says = _poll_patches(labelled, picture, without)
    else:
        small, costs, smoothness, neighbours, says = _poll_alignments(labelled, picture, without, aligned)
    if absent:
        costs[..., -1] = -logsumexp(-costs[..., [*absent, -1]], axis=2)
        costs[..., absent] = _NEVER
    chosen, shares = smoothest_labels(costs, small, smoothness), np.exp(-costs)
    confidence = np.take_along_axis(shares, chosen[..., None], axis=2)[..., 0] / shares.sum(axis=2)
    voters = [replace(neighbours[n], score=round(float(says[n]), 4)) for n in np.argsort(-says)[:_VOTERS_SHOWN]]
    ids, (height, width) = np.array([*labelled.names, UNLABELLED], np.uint16), picture.shape[:2]
    return Parsed(
        resized(ids[chosen], width, height, cv2.INTER_NEAREST_EXACT),
        resized(confidence, width, height, cv2.INTER_LINEAR),
        voters,
    )


def _undetected(labelled: LabelledImages, picture: np.ndarray, without: Collection[str]) -> list[int]:
    """Return the positions of the classes that are not there. Labelled objects, unlike scenes, leave much unsaid."""
    if labelled.task == "parse":
        return []
    classes = labelled.trained.classes
    found = labelled.detect(picture, None, without).found if classes else []
    there = {classes[each.position] for each in found if each.score >= LIKELY_SCORE}
    return [
        k for k, (number, name) in enumerate(labelled.names.items()) if not (number in there or is_background(name))
    ]


def _poll_alignments(labelled: LabelledImages, picture: np.ndarray, without: Collection[str], aligned: bool) -> _Poll:
    weights = TransferParameters()
    small, neighbours, votes = _votes(labelled, picture, PARSE_NEIGHBOURS, without, aligned=aligned)
    prior = np.dstack([resized(plane, small.shape[1], len(small), cv2.INTER_LINEAR) for plane in labelled.prior])
    says = softmax([-(weights.local + weights.overall) * mismatch(vote, weights).mean() for vote in votes])
    return _Poll(small, class_costs(votes, prior, weights), weights.smoothness, neighbours, says)


def _poll_patches(labelled: LabelledImages, picture: np.ndarray, without: Collection[str]) -> _Poll:
    query, neighbours = (
        labelled.trained.tokens(picture).patches(),
        labelled.neighbours(picture, PATCH_NEIGHBOURS, without),
    )
    patches, shares = [], []
    for row in map(labelled.row, neighbours):
        grid = labelled.tokens[row["content_hash"]].patches()
        patches.append(grid.reshape(-1, grid.shape[2]))
        shares.append(label_shares(labelled.positions.of(row), grid.shape, len(labelled.names) + 1))
    votes = patch_votes(query, np.concatenate(patches), np.concatenate(shares))
    says = np.add.reduceat(votes.influence, np.cumsum([0, *map(len, patches[:-1])]))
    small = scaled(picture, min(_PATCH_PARSE_SIDE / min(picture.shape[:2]), 1))
    return _Poll(small, patch_costs(votes, labelled.trained.probed(query), small.shape), SMOOTHNESS, neighbours, says)


def _votes(
    labelled: LabelledImages, picture: np.ndarray, k: int, without: Collection[str] = (), *, aligned: bool = True
) -> tuple[np.ndarray, list[Hit], list[Vote]]:
    """Return the query at the size of the votes, its neighbours, and their votes. A neighbour may be a mirror image."""
    neighbours, steps = labelled.neighbours_either_way(picture, k, without)
    warper, positions = LabelWarper(picture, aligned=aligned), labelled.positions

    def vote(given: tuple[Hit, dict[str, Any], int]) -> Vote:
        hit, frame, step = given
        classes = positions.of(labelled.row(hit))
        return warper.vote(jpeg.decode(frame["image"])[:, ::step].copy(), classes[:, ::step])

    frames = labelled.searcher.frames(neighbours, ["image"])
    return warper.picture, neighbours, on_all_cores(vote, zip(neighbours, frames, steps, strict=True))
