"""What like scenes say about a picture: how their cameras moved, and how their water or foliage did."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.special import expit, softmax

from flobject_scale.motion.films import film_of
from flobject_scale.motion.frames import MovingFrame, moving_frames
from flobject_scale.motion.views import BothWays, View, stored_tokens
from flobject_scale.objects.head import Head
from flobject_scale.search.searcher import Hit, Searcher
from flobject_scale.vision import CELL
from flobject_scale.vision.picture import Box, resized

_VIEWED = 6  # the nearest scenes, whose own motion is carried over
_DISTANCE_POWER = 4  # a scene weighs as its distance to the minus this
_LEAST_DISTANCE = 0.05
_AGREEMENT_GAIN = 4  # from agreement to log odds
_SHARPNESS = 20  # of the soft match between patches
_LIKE_PATCHES = (0.45, 0.7)  # the cosines between which a patch takes from none to all of its match's motion
_OBJECT_SCORE = 0.4


class Scenes(NamedTuple):
    """The stored frames that are most like a picture, nearest first."""

    hits: list[Hit]
    weights: np.ndarray  # (n,) which sum to 1
    cameras: np.ndarray  # (n, 4)
    unmirrored: np.ndarray  # (n,) the chance that the picture moves as each does, and not as its mirror image
    flows: np.ndarray  # (m, rows, columns, 2): the first few's own motion, on the picture's cells

    def weight_of(self, hit: Hit) -> float:
        """Return the weight of the nearest scene in a hit's video, or the least of all if there is none."""
        weights = (
            weight for near, weight in zip(self.hits, self.weights, strict=True) if film_of(near) == film_of(hit)
        )
        return next(weights, self.weights[-1])


def like_scenes(searcher: Searcher, picture: np.ndarray, hits: Sequence[Hit], head: Head | None) -> Scenes:
    """Read the motion of a working picture's neighbours, which all have flow.

    With a `head`, their objects' motion is left out. Without one, it counts as the scene's.
    """
    by_id = moving_frames(searcher.catalogue, (hit.frame_id for hit in hits))
    frames = [by_id[hit.frame_id] for hit in hits]
    scores = np.array([hit.score for hit in hits]).clip(1e-3)
    weights = np.maximum(1 / scores - 1, _LEAST_DISTANCE) ** -_DISTANCE_POWER

    query = BothWays.of(picture, searcher.settings)
    unmirrored = np.full(len(hits), 0.5)
    flows = []
    viewed = stored_tokens([(frame, Box()) for frame in frames[:_VIEWED]], searcher.settings)
    for number, (frame, tokens) in enumerate(zip(frames, viewed, strict=False)):
        view = View.of(tokens)
        unmirrored[number] = expit(_AGREEMENT_GAIN * query.compare(view).agreement)
        own_flow = _on_patches(frame, view.mask.shape)
        if head:
            own_flow[head.scores(tokens) > _OBJECT_SCORE] = 0
        if unmirrored[number] >= 0.5:
            flow = _carried_over(own_flow, view, query.plain)
        else:
            flow = _carried_over(own_flow, view, query.mirrored)[:, ::-1] * np.array([-1, 1], np.float32)
        flows.append(resized(flow, picture.shape[1] // CELL, len(picture) // CELL, cv2.INTER_LINEAR))
    cameras = np.array([frame.camera for frame in frames])
    return Scenes(list(hits), weights / weights.sum(), cameras, unmirrored, np.array(flows))


def _on_patches(frame: MovingFrame, shape: tuple[int, ...]) -> np.ndarray:
    """Return what moves on its own in a frame, as a flow on a (rows, columns) grid."""
    return resized(frame.own_flow * frame.is_moving[..., None], shape[1], shape[0], cv2.INTER_AREA)


def _carried_over(flow: np.ndarray, donor: View, query: View) -> np.ndarray:
    """Give each patch of the query the flow of the donor's patches that are like it, or none if none is."""
    cosines = query.patches @ donor.patches.T
    carried = softmax(_SHARPNESS * cosines, axis=1) @ flow.reshape(-1, 2)
    carried *= np.interp(cosines.max(axis=1), _LIKE_PATCHES, (0, 1))[:, None]
    return carried.reshape(*query.mask.shape, 2)
