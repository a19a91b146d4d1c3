"""A class for each pixel. Labelled images vote, and a Markov random field decides."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy.special import logsumexp, softmax

from flobject_scale.alignment.labels import LabelVote, LabelWarper
from flobject_scale.cores import on_all_cores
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

    The sources in `without` do not vote. With classic features, `aligned` warps each voter by SIFT Flow first. If the
    labels are of single objects, a class is ruled out unless its detector finds it in the picture.
    """
    undetected = _undetected_classes(labelled, picture, without)
    picture = labelled.as_stored(picture)  # through JPEG, as the labelled images went
    if labelled.settings.features.feature_set.labels_from_tokens:
        voted = _costs_from_patches(labelled, picture, without)
    else:
        voted = _costs_from_alignments(labelled, picture, without, aligned)
    costs = voted.costs  # (height, width, classes + 1) minus log probabilities; the last is for "none of these"
    if undetected:
        _rule_out(costs, undetected)
    chosen = smoothest_labels(costs, voted.picture, voted.smoothness)
    shares = np.exp(-costs)
    confidence = np.take_along_axis(shares, chosen[..., None], axis=2)[..., 0] / shares.sum(axis=2)
    strongest = np.argsort(-voted.influence)[:_VOTERS_SHOWN]
    voters = [replace(voted.neighbours[number], score=round(float(voted.influence[number]), 4)) for number in strongest]
    id_by_position = np.array([*labelled.names.keys(), UNLABELLED], np.uint16)
    height, width = picture.shape[:2]
    return Parsed(
        resized(id_by_position[chosen], width, height, cv2.INTER_NEAREST_EXACT),
        resized(confidence, width, height, cv2.INTER_LINEAR),
        voters,
    )


def _rule_out(costs: np.ndarray, positions: list[int]) -> None:
    """Give the probability of the classes at some positions to "none of these", in place.

    `costs` are (height, width, C + 1) minus log probabilities, with "none of these" last.
    """
    costs[..., -1] = -logsumexp(-costs[..., [*positions, -1]], axis=2)
    costs[..., positions] = _NEVER


def _undetected_classes(labelled: LabelledImages, picture: np.ndarray, without: Collection[str]) -> list[int]:
    """Return the positions of the classes that the detectors do not find in a picture.

    This is only for labels of single objects, which say too little about the rest of a picture for the votes to decide.
    """
    if labelled.task == "parse":
        return []
    trained_ids = labelled.trained.classes
    detections = labelled.detect(picture, context=None, without=without).found if trained_ids else []
    detected_ids = {trained_ids[detection.position] for detection in detections if detection.score >= LIKELY_SCORE}
    return [
        position
        for position, (class_id, name) in enumerate(labelled.names.items())
        if class_id not in detected_ids and not is_background(name)
    ]


def _costs_from_alignments(
    labelled: LabelledImages, picture: np.ndarray, without: Collection[str], aligned: bool
) -> _PixelCosts:
    """Return each pixel's class costs, from the nearest labelled images' masks, warped by SIFT Flow if `aligned`."""
    parameters = TransferParameters()
    reduced_picture, neighbours, votes = _warped_votes(labelled, picture, PARSE_NEIGHBOURS, without, aligned=aligned)
    prior = np.dstack(
        [resized(plane, reduced_picture.shape[1], len(reduced_picture), cv2.INTER_LINEAR) for plane in labelled.prior]
    )
    # A neighbour's share of the votes falls with its mean matching error.
    influence = softmax(
        [-(parameters.local + parameters.overall) * mismatch(vote, parameters).mean() for vote in votes]
    )
    return _PixelCosts(
        reduced_picture, class_costs(votes, prior, parameters), parameters.smoothness, neighbours, influence
    )


def _costs_from_patches(labelled: LabelledImages, picture: np.ndarray, without: Collection[str]) -> _PixelCosts:
    """Return each pixel's class costs, from a vote of the nearest labelled images' patches and a trained classifier."""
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
    reduced_picture = scaled(picture, min(_PATCH_PARSE_SIDE / min(picture.shape[:2]), 1))
    costs = patch_costs(votes, labelled.trained.probed(query), reduced_picture.shape)
    return _PixelCosts(reduced_picture, costs, SMOOTHNESS, neighbours, influence)


def _warped_votes(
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
