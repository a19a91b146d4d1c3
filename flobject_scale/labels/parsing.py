"""A class for each pixel. Labelled images vote, and a Markov random field decides."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy.special import logsumexp, softmax

from flobject_scale.alignment.labels import LabelVote, LabelWarper
from flobject_scale.alignment.matcher import on_all_cores
from flobject_scale.labels.kinds import is_background
from flobject_scale.labels.labelled_images import LabelledImages
from flobject_scale.labels.methods.patch_labels import SMOOTHNESS, label_shares, patch_costs, patch_votes
from flobject_scale.labels.methods.transfer import TransferParameters, class_costs, mismatch, smoothest_labels
from flobject_scale.media import jpeg
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.search.searcher import Hit
from flobject_scale.store.label_tables import UNLABELLED
from flobject_scale.vision.picture import resized, scaled

PARSE_NEIGHBOURS = 85
PATCH_NEIGHBOURS = 12
_PATCH_PARSE_SIDE = 256
_VOTERS_SHOWN = 9
_NEVER = 50  # a cost that rules a class out


class Parsed(NamedTuple):
    """On the working picture's pixels."""

    classes: np.ndarray  # uint16 ids, and `UNLABELLED` for none of them
    confidence: np.ndarray  # float32: the chosen class's share of the votes
    voters: list[Hit]  # the neighbours that counted most; each one's score is its share of the votes


class _PixelCosts(NamedTuple):
    """What either feature set brings to the one Markov random field."""

    picture: np.ndarray  # at the size of the costs
    costs: np.ndarray  # (height, width, C + 1), with "none of these" last
    smoothness: float
    neighbours: list[Hit]
    influence: np.ndarray  # each neighbour's share of the votes


def label_pixels(
    labelled: LabelledImages, picture: np.ndarray, without: Collection[str] = (), *, aligned: bool = True
) -> Parsed:
    """Label each pixel of a working picture: labelled images vote, and a Markov random field smooths the result.

    The sources in `without` do not vote. With classic features, `aligned` warps each voter by SIFT Flow first.
    """
    absent = _undetected(labelled, picture, without)
    picture = labelled.as_stored(picture)
    if labelled.settings.features.feature_set.labels_from_tokens:
        small, costs, smoothness, neighbours, influence = _costs_from_patches(labelled, picture, without)
    else:
        small, costs, smoothness, neighbours, influence = _costs_from_alignments(labelled, picture, without, aligned)
    if absent:  # costs are minus log probabilities, so this adds the absent classes' to that of "none of these"
        costs[..., -1] = -logsumexp(-costs[..., [*absent, -1]], axis=2)
        costs[..., absent] = _NEVER
    chosen = smoothest_labels(costs, small, smoothness)
    shares = np.exp(-costs)
    confidence = np.take_along_axis(shares, chosen[..., None], axis=2)[..., 0] / shares.sum(axis=2)
    strongest = np.argsort(-influence)[:_VOTERS_SHOWN]
    voters = [replace(neighbours[number], score=round(float(influence[number]), 4)) for number in strongest]
    ids = np.array([*labelled.names, UNLABELLED], np.uint16)
    height, width = picture.shape[:2]
    return Parsed(
        resized(ids[chosen], width, height, cv2.INTER_NEAREST_EXACT),
        resized(confidence, width, height, cv2.INTER_LINEAR),
        voters,
    )


def _undetected(labelled: LabelledImages, picture: np.ndarray, without: Collection[str]) -> list[int]:
    """Return the positions of the classes that the detectors do not find in a picture.

    This is only for labels of single objects, which say too little about the rest of a picture for the votes to decide.
    """
    if labelled.task == "parse":
        return []
    classes = labelled.trained.classes
    detections = labelled.detect(picture, None, without).found if classes else []
    detected = {classes[detection.position] for detection in detections if detection.score >= LIKELY_SCORE}
    return [
        position
        for position, (class_id, name) in enumerate(labelled.names.items())
        if class_id not in detected and not is_background(name)
    ]


def _costs_from_alignments(
    labelled: LabelledImages, picture: np.ndarray, without: Collection[str], aligned: bool
) -> _PixelCosts:
    """Transfer labels from the nearest labelled images, by SIFT Flow."""
    parameters = TransferParameters()
    small, neighbours, votes = _votes(labelled, picture, PARSE_NEIGHBOURS, without, aligned=aligned)
    prior = np.dstack([resized(plane, small.shape[1], len(small), cv2.INTER_LINEAR) for plane in labelled.prior])
    influence = softmax(
        [-(parameters.local + parameters.overall) * mismatch(vote, parameters).mean() for vote in votes]
    )
    return _PixelCosts(small, class_costs(votes, prior, parameters), parameters.smoothness, neighbours, influence)


def _costs_from_patches(labelled: LabelledImages, picture: np.ndarray, without: Collection[str]) -> _PixelCosts:
    """Combine the vote of the nearest labelled images' patches with the trained probe."""
    query = labelled.trained.tokens(picture).patches()
    neighbours = labelled.neighbours(picture, PATCH_NEIGHBOURS, without)
    patches = []
    shares = []
    for row in map(labelled.row, neighbours):
        grid = labelled.tokens[row["content_hash"]].patches()
        patches.append(grid.reshape(-1, grid.shape[2]))
        shares.append(label_shares(labelled.positions.of(row), grid.shape, len(labelled.names) + 1))
    votes = patch_votes(query, np.concatenate(patches), np.concatenate(shares))
    first_patches = np.cumsum([0, *map(len, patches[:-1])])
    influence = np.add.reduceat(votes.influence, first_patches)  # summed over each neighbour's patches
    small = scaled(picture, min(_PATCH_PARSE_SIDE / min(picture.shape[:2]), 1))
    costs = patch_costs(votes, labelled.trained.probed(query), small.shape)
    return _PixelCosts(small, costs, SMOOTHNESS, neighbours, influence)


def _votes(
    labelled: LabelledImages, picture: np.ndarray, k: int, without: Collection[str] = (), *, aligned: bool = True
) -> tuple[np.ndarray, list[Hit], list[LabelVote]]:
    """Warp the masks of a picture's `k` nearest labelled images onto it, mirroring those that fit better so.

    Return the picture at the size of the votes, the neighbours, and a vote for each.
    """
    neighbours, steps = labelled.neighbours_either_way(picture, k, without)
    warper = LabelWarper(picture, aligned=aligned)
    positions = labelled.positions

    def vote(given: tuple[Hit, dict[str, Any], int]) -> LabelVote:
        """Warp one neighbour, given as its hit, its stored frame, and a column step of -1 if it is mirrored."""
        hit, frame, step = given
        classes = positions.of(labelled.row(hit))
        return warper.vote(jpeg.decode(frame["image"])[:, ::step].copy(), classes[:, ::step])

    frames = labelled.searcher.frames(neighbours, ["image"])
    return warper.picture, neighbours, on_all_cores(vote, zip(neighbours, frames, steps, strict=True))
