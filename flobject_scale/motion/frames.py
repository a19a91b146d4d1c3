"""Stored frames with their flow, in one unit for all videos: pixels per 1/25 s at 240 lines."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from flobject_scale.media import jpeg
from flobject_scale.motion.camera import camera_patterns, fit_camera
from flobject_scale.objects.head import has_moved
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.vision import CELL
from flobject_scale.vision.flow import NOMINAL_GAP, NOMINAL_LINES

COLUMNS = ("time", "content_hash", "width", "height", "gap", "flow", "motion", "image")
_SURROUNDINGS = 0.25  # their width, as a share of the object's size
_LEAST_SURROUNDINGS = 2  # cells


class MovingFrame:
    """A row of the frames table that has `COLUMNS`, and flow. Its grids have a cell for each 8 pixels."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        self.time: float | None = row["time"]
        self.content_hash: int = row["content_hash"]
        self.shape: tuple[int, int] = row["height"], row["width"]
        self.scale = to_nominal(self.shape)
        grid_shape = (row["height"] // CELL, row["width"] // CELL, 2)
        time_scale = NOMINAL_GAP / (row["gap"] or NOMINAL_GAP)
        self.flow = np.array(row["flow"], np.float32).reshape(grid_shape) * np.float32(self.scale * time_scale)
        self.is_moving = has_moved(np.array(row["motion"], np.float32).reshape(grid_shape))
        self._image = row["image"]

    @cached_property
    def picture(self) -> np.ndarray:
        return jpeg.decode(self._image)

    @cached_property
    def camera(self) -> np.ndarray:
        """The four numbers of the camera's motion."""
        return fit_camera(self.flow, self.is_moving)

    @cached_property
    def own_flow(self) -> np.ndarray:
        """The (rows, columns, 2) flow that the camera does not explain."""
        return self.flow - np.tensordot(self.camera, camera_patterns(self.flow.shape), 1).astype(np.float32)


def moving_frames(catalogue: Catalogue, frame_ids: Iterable[str]) -> dict[str, MovingFrame]:
    """Read stored frames, and return those that have flow, by id."""
    distinct_ids = sorted(set(frame_ids))
    rows = zip(distinct_ids, catalogue.frames(distinct_ids, COLUMNS), strict=True)
    return {frame_id: MovingFrame(row) for frame_id, row in rows if row["flow"]}


def to_nominal(shape: tuple[int, ...]) -> float:
    """Return the factor from the pixels of a picture of that shape to those at 240 lines."""
    return NOMINAL_LINES / min(shape[:2])


def flow_around(flow: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the median of a (rows, columns, 2) flow in a band around a mask of its cells, or 0 if there is no room.

    The cells that touch the mask are left out, since an object's flow spills over its outline.
    """
    width = max(_SURROUNDINGS * np.sqrt(mask.sum()), _LEAST_SURROUNDINGS)
    distances = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_C, 3)
    band = (distances > 1) & (distances <= 1 + width)
    return np.median(flow[band], axis=0) if band.any() else np.zeros(2, np.float32)


def velocity_in(flow: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the (x, y) velocity of what is in a mask against its surroundings. The mask is not empty."""
    return np.median(flow[mask], axis=0) - flow_around(flow, mask)
