"""Copy-paste augmentation (Ghiasi et al., 2021): crowds of cut-outs, whose separate boxes are known."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.objects.box_learning import UNKNOWN
from flobject_scale.objects.training.cut_outs import CutOut
from flobject_scale.objects.training.frames import Masked
from flobject_scale.vision.boxes import areas, intersections
from flobject_scale.vision.picture import resized
from flobject_scale.vision.tokens import PATCH

_AREAS = (0.15, 0.85)  # the range of a collage's area, as a share of its background frame's
_ASPECTS = (0.7, 1.7)
_MOST_BACKGROUND_ZOOM = 1.8  # beyond what fills the collage
_LEAST_USUAL_SIZE = 32  # pixels
_LEAST_SIZE = 22
_MOST_OBJECTS = 13
_TRIES_AN_OBJECT = 3
_SHARP_ZOOM = 1.5  # a cut-out that must be enlarged by more is seldom chosen
_ALIKE_COSINE = 0.8  # cut-outs that are this alike share one chance of being chosen
_BESIDE_CHANCE = 0.7  # that an object is put against an earlier one,
_ALIKE_CHANCE = 0.7  # that it then resembles that one,
_ABOVE_CHANCE = 0.2  # and that it is above or below that one
_ALIKE_SHARPNESS = 8
_LEAST_INSIDE = 0.35  # of a box, that lies in the collage
_MOST_OVERLAP = 0.6  # of the smaller of two boxes
_LEAST_SEEN = 0.25  # of an object, for it to be labelled
_LEAST_PIXELS = 40
_RECOLOUR_CHANCE = 0.15


class Collage(NamedTuple):
    masked: Masked
    boxes: np.ndarray  # (n, 4), which include what other objects hide


class _Placement(NamedTuple):
    number: int  # of the cut-out
    size: float  # pixels
    box: tuple[int, int, int, int]  # which may reach past the collage's edges


class Collager:
    """Makes random collages of some cut-outs, on parts of some frames."""

    def __init__(self, backgrounds: Sequence[Masked], cut_outs: Sequence[CutOut], seed: int) -> None:
        self._backgrounds = backgrounds
        self._cut_outs = cut_outs
        self._random = np.random.default_rng(seed)
        embeddings = np.array([cut_out.embedding for cut_out in cut_outs])
        self._cosines = embeddings @ embeddings.T
        self._rarities = np.count_nonzero(self._cosines > _ALIKE_COSINE, axis=1) ** -0.5
        self._details = np.array([cut_out.detail for cut_out in cut_outs])

    def collage(self) -> Collage:
        """Paste objects of about one size onto a background, which keeps its own. Lower ones hide higher ones."""
        picture, instances = self._background()
        masks = [instances == number for number in range(1, instances.max() + 1)]
        placements = self._layout(picture.shape, [cv2.boundingRect(mask.view(np.uint8)) for mask in masks])
        for placement in sorted(placements, key=lambda placed: placed.box[1] + placed.box[3]):
            mask = self._paste(picture, placement)
            masks.append(mask)
            instances[mask] = len(masks)
        for number, mask in enumerate(masks, 1):
            is_seen = instances == number
            if np.count_nonzero(is_seen) < max(_LEAST_SEEN * np.count_nonzero(mask), _LEAST_PIXELS):
                instances[is_seen] = UNKNOWN
        boxes = np.reshape([cv2.boundingRect(mask.view(np.uint8)) for mask in masks], (-1, 4))
        return Collage(Masked(picture, instances), boxes)

    def _background(self) -> Masked:
        """Return a random part of a frame, at a random size. Objects that are mostly outside it become unknown."""
        random = self._random
        frame = self._backgrounds[int(random.integers(len(self._backgrounds)))]
        frame_size = np.array(frame.instances.shape[::-1])
        area = self._log_uniform(*_AREAS) * frame_size.prod()
        aspect = self._log_uniform(*_ASPECTS)
        size = PATCH * np.ceil(np.sqrt([area * aspect, area / aspect]) / PATCH).astype(int)
        zoom = (size / frame_size).max() * random.uniform(1, _MOST_BACKGROUND_ZOOM)
        width, height = np.maximum(size / zoom, 1).astype(int)
        x, y = random.integers(frame_size - (width, height) + 1)
        window = np.s_[y : y + height, x : x + width]

        part = frame.instances[window]
        instances = np.where(part, UNKNOWN, 0).astype(np.int16)
        for number in range(1, part.max() + 1):
            if np.count_nonzero(part == number) > _LEAST_INSIDE * np.count_nonzero(frame.instances == number):
                instances[part == number] = max(instances.max(), 0) + 1
        step = random.choice([-1, 1])  # mirrors half of them
        picture = resized(frame.picture[window], *size)[:, ::step].copy()
        return Masked(picture, resized(instances, size[0], size[1], cv2.INTER_NEAREST)[:, ::step].copy())

    def _layout(self, shape: tuple[int, ...], taken: Sequence[Sequence[int]]) -> list[_Placement]:
        """Choose objects and their boxes in a picture of that shape. `taken` has the boxes of its own objects."""
        height, width = shape[:2]
        usual_size = self._log_uniform(min(_LEAST_USUAL_SIZE, height), 1.2 * height)
        room = int(np.clip(1.3 * height * width / usual_size**2 + 2, 3, _MOST_OBJECTS))
        count = self._random.integers(2, room + 1)
        chances = self._rarities * np.minimum(_SHARP_ZOOM * self._details / usual_size, 1) ** 3
        placements: list[_Placement] = []
        for _ in range(_TRIES_AN_OBJECT * count):
            if placements and self._random.random() < _BESIDE_CHANCE:
                placement = self._beside(placements[self._random.integers(len(placements))], chances)
            else:
                placement = self._anywhere(shape, usual_size, chances)
            box = np.array([placement.box])
            others = np.reshape([*taken, *(earlier.box for earlier in placements)], (-1, 4))
            is_inside = intersections(box, np.array([[0, 0, width, height]])) >= _LEAST_INSIDE * areas(box)
            is_clear = intersections(box, others) <= _MOST_OVERLAP * np.minimum(areas(others), areas(box))
            if is_inside.all() and is_clear.all():
                placements.append(placement)
        return placements[:count]

    def _anywhere(self, shape: tuple[int, ...], usual_size: float, chances: np.ndarray) -> _Placement:
        """Place a random object anywhere, and often so that the picture's edge cuts it, above all the lower edge."""
        random = self._random
        number = random.choice(len(chances), p=chances / chances.sum())
        size = usual_size * random.lognormal(0, 0.4)
        width, height = self._sides(number, size)
        x = -0.25 * width + random.random() * (shape[1] - 0.5 * width)
        y = -0.1 * height + random.random() * (shape[0] - 0.55 * height)
        return _Placement(number, size, (round(x), round(y), width, height))

    def _beside(self, other: _Placement, chances: np.ndarray) -> _Placement:
        """Place an object of about another's size, and mostly of its kind, so that the two touch or overlap."""
        random = self._random
        if random.random() < _ALIKE_CHANCE:
            chances = chances * np.exp(_ALIKE_SHARPNESS * self._cosines[other.number])
            chances[other.number] *= 0.2  # a twin teaches less than a look-alike
        number = random.choice(len(chances), p=chances / chances.sum())
        size = other.size * random.lognormal(0, 0.2)
        sides = np.array(self._sides(number, size))
        other_corner, other_sides = np.reshape(other.box, (2, 2))
        offset = random.normal(0, 0.2, 2) * other_sides  # between their middles
        axis = int(random.random() < _ABOVE_CHANCE)
        offset[axis] = random.choice([-1, 1]) * random.uniform(0.3, 1.05) * (sides[axis] + other_sides[axis]) / 2
        x, y = np.rint(other_corner + (other_sides - sides) / 2 + offset).astype(int).tolist()
        return _Placement(number, size, (x, y, int(sides[0]), int(sides[1])))

    def _sides(self, number: int, size: float) -> tuple[int, int]:
        """Return a cut-out's width and height at a size, slightly stretched. A thin one is longer than a round one."""
        height, width = self._cut_outs[number].mask.shape
        zoom = max(size, _LEAST_SIZE) / (max(height, width) * (height * width) ** 0.5) ** 0.5
        stretch = self._random.lognormal(0, 0.1)
        return max(round(width * zoom * stretch), 1), max(round(height * zoom / stretch), 1)

    def _paste(self, picture: np.ndarray, placement: _Placement) -> np.ndarray:
        """Blend an object into a picture, perhaps mirrored and in other colours. Return its mask in the picture."""
        random = self._random
        cut_out = self._cut_outs[placement.number]
        x, y, width, height = placement.box
        step = random.choice([-1, 1])
        channels = random.permutation(3) if random.random() < _RECOLOUR_CHANCE else np.arange(3)
        colours = resized(cut_out.picture, width, height)[:, ::step, channels] * np.float32(random.uniform(0.7, 1.2))
        alpha = resized(cut_out.mask.astype(np.float32), width, height, cv2.INTER_LINEAR)
        alpha = cv2.GaussianBlur(alpha, (0, 0), 0.8)[:, ::step]

        window = np.s_[max(y, 0) : y + height, max(x, 0) : x + width]
        inside = np.s_[max(-y, 0) : picture.shape[0] - y, max(-x, 0) : picture.shape[1] - x]
        picture[window] = picture[window] + alpha[inside][..., None] * (colours[inside].clip(0, 255) - picture[window])
        mask = np.zeros(picture.shape[:2], bool)
        mask[window] = alpha[inside] > 0.5
        return mask

    def _log_uniform(self, low: float, high: float) -> float:
        return float(np.exp(self._random.uniform(np.log(low), np.log(high))))
