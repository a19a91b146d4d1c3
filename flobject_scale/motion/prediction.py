"""What `motion` returns: a picture's objects, and several ways in which they, the scene and the camera may move.

Velocities and flows are (x, y) in the image's pixels per 1/25 s.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from flobject_scale.errors import FlobjectError
from flobject_scale.media.framing import Framing
from flobject_scale.objects.analyzer import Analyzer, Region
from flobject_scale.search.searcher import Hit
from flobject_scale.vision.picture import resized

CameraMove = Literal["still", "follows", "pans", "forward", "backward"]


@dataclass(frozen=True)
class ObjectMotion:
    """How one object moves against the scene."""

    velocity: tuple[float, float]  # of its box's centre
    growth: float  # the share by which its sides grow per 1/25 s; negative as it goes away
    donor: Hit  # the stored frame with the like object that moved most nearly so
    mirrored: bool  # whether that object went the other way, from side to side

    def flow_at(self, points: np.ndarray, box: tuple[int, int, int, int]) -> np.ndarray:
        """Return the flow at (..., 2) points of the object, which has that box."""
        x, y, width, height = box
        centre = (x + (width - 1) / 2, y + (height - 1) / 2)
        return self.velocity + self.growth * (points - centre)


@dataclass(frozen=True)
class Field:
    """One way in which a picture may move. Its grids are (rows, columns, 2), and cover the picture inside any bars."""

    likelihood: float  # those of a prediction's fields sum to 1
    objects: list[ObjectMotion | None]  # for each of the picture's objects; None if the store has nothing like it
    camera_move: CameraMove
    camera: np.ndarray  # the flow that the camera's own motion gives everything
    scene: np.ndarray  # the flow of what is no object, such as water or foliage, apart from the camera's
    donor: Hit  # the stored frame that gave most to this field


@dataclass(frozen=True)
class Prediction:
    """Plausible motions of one image. Its fields are distinct, and numbered from 0, likeliest first.

    Attributes:
        image: the upright RGB image.
        framing: where the picture lies inside the image's black bars.
        objects: the picture's own objects, best first. A store without a model finds none.
        instances: (height, width) uint16; 0 for no object, and n for the nth.
        fields: empty if the store has nothing like the picture.
        reason: why there are no fields, or else None.
        analyzer: the model that found the objects, if the store has one.
    """

    image: np.ndarray
    framing: Framing
    objects: list[Region]
    instances: np.ndarray
    fields: list[Field]
    reason: str | None = None
    analyzer: Analyzer | None = None

    @property
    def hits(self) -> list[Hit]:
        """The stored frame that gave most to each field."""
        return [field.donor for field in self.fields]

    def mask(self, position: int) -> np.ndarray:
        """Return the (height, width) bool mask of `objects[position]`."""
        return self.instances == position + 1

    def working_instances(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return `instances` without any black bars, resized to that shape."""
        return resized(self.framing.box.of(self.instances), shape[1], shape[0], cv2.INTER_NEAREST_EXACT)

    def flow(self, number: int) -> np.ndarray:
        """Return one field as (height, width, 2) float32: the sum of its objects', scene's and camera's flow."""
        field = self._field(number)
        flow = self._on_pixels(field.camera + field.scene)
        flow += self.object_flow(number)
        return flow

    def object_flow(self, number: int) -> np.ndarray:
        """Return the objects' part of a field, which is 0 outside them."""
        flow = np.zeros((*self.instances.shape, 2), np.float32)
        for position, (region, motion) in enumerate(zip(self.objects, self._field(number).objects, strict=True)):
            if motion:
                rows, columns = np.nonzero(self.mask(position))
                flow[rows, columns] = motion.flow_at(np.column_stack([columns, rows]), region.box)
        return flow

    def scene_flow(self, number: int) -> np.ndarray:
        """Return the scene's own part of a field."""
        return self._on_pixels(self._field(number).scene)

    def camera_flow(self, number: int) -> np.ndarray:
        """Return the camera's part of a field."""
        return self._on_pixels(self._field(number).camera)

    def clip(self, number: int) -> Iterator[np.ndarray]:
        """Return RGB frames at 25 a second, in which the picture's objects move as in that field.

        There are no frames if no object moves in it, or if they cannot be cut out cleanly.
        """
        from flobject_scale.motion.clips.moving import clip_of

        frames = clip_of(self, number) if self.fields else None
        return frames or iter(())

    def _field(self, number: int) -> Field:
        if not self.fields:
            raise FlobjectError(f"no motion is predicted: {self.reason}")
        return self.fields[number]

    def _on_pixels(self, grid: np.ndarray) -> np.ndarray:
        return self.framing.restore(grid.astype(np.float32), interpolation=cv2.INTER_LINEAR)
