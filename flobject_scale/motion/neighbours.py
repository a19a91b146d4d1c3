"""The paper's motion for a still: each pixel takes the flow at its match in an aligned frame of another video."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from scipy.special import softmax

from flobject_scale.alignment.matcher import AlignedPair, Matcher
from flobject_scale.cores import on_all_cores
from flobject_scale.motion.camera import camera_move, camera_patterns, fit_camera
from flobject_scale.motion.frames import MovingFrame, moving_frames, to_nominal
from flobject_scale.motion.prediction import Field, ObjectMotion, Prediction
from flobject_scale.search.searcher import Hit, Searcher
from flobject_scale.vision import CELL
from flobject_scale.vision.flow import on_grid, pixel_grid
from flobject_scale.vision.picture import resized

_SHARPNESS = 10  # a field's log likelihood, for each unit of its alignment's score


def transferred_fields(
    searcher: Searcher, still: Prediction, picture: np.ndarray, hits: Sequence[Hit], k: int
) -> list[Field]:
    """Return a field from each of the k hits that SIFT Flow aligns best with a still's working picture."""
    frames = moving_frames(searcher.catalogue, (hit.frame_id for hit in hits))
    matcher = Matcher(picture)
    pairs = on_all_cores(lambda hit: matcher.match(frames[hit.frame_id].picture), hits)
    best = sorted(zip(hits, pairs, strict=True), key=lambda aligned: -aligned[1].score)[:k]
    likelihoods = softmax([_SHARPNESS * pair.score for _, pair in best]).tolist()
    fields = []
    for (hit, pair), likelihood in zip(best, likelihoods, strict=True):
        flow = _flow_at_matches(frames[hit.frame_id], pair, picture.shape)
        fields.append(_in_parts(flow, still, replace(hit, score=round(pair.score, 6)), likelihood))
    return fields


def _flow_at_matches(frame: MovingFrame, pair: AlignedPair, shape: tuple[int, ...]) -> np.ndarray:
    """Return the frame's flow at the match of each pixel of a picture of that shape, as (height, width, 2)."""
    matches = pair.alignment.flow + pixel_grid(*pair.query.shape[:2]) + 0.5
    matches = resized(matches / np.array(pair.neighbour.shape[1::-1], np.float32), shape[1], shape[0], cv2.INTER_LINEAR)
    in_cells = matches * (np.array(frame.shape[::-1], np.float32) / CELL) - 0.5
    return cv2.remap(frame.flow, in_cells, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _in_parts(flow: np.ndarray, still: Prediction, donor: Hit, likelihood: float) -> Field:
    """Divide a (height, width, 2) flow at 240 lines among the camera, the still's objects and the scene.

    An object has the median of what the camera leaves, and the scene all the rest, so their sum is still that flow.
    """
    instances = still.working_instances(flow.shape)
    camera = fit_camera(on_grid(flow), on_grid((instances > 0).astype(np.float32)) > 0.5)
    camera_flow = np.tensordot(camera, camera_patterns(flow.shape), 1).astype(np.float32)
    scene_flow = flow - camera_flow
    velocities = np.zeros((len(still.objects), 2))
    for position in range(len(still.objects)):
        if (mask := instances == position + 1).any():
            velocities[position] = np.median(scene_flow[mask], axis=0)
            scene_flow[mask] -= velocities[position]
    scale = 1 / to_nominal(still.framing.box.of(still.image).shape)
    motions: list[ObjectMotion | None] = [
        ObjectMotion((x, y), 0.0, donor, mirrored=False) for x, y in (scale * velocities).tolist()
    ]
    return Field(likelihood, motions, camera_move(camera, velocities), scale * camera_flow, scale * scene_flow, donor)
