"""Motion for a still picture, carried over from aligned frames of other videos."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from flobject_scale.alignment.matcher import Matcher, on_all_cores
from flobject_scale.errors import FlobjectError
from flobject_scale.media import jpeg
from flobject_scale.media.drawing import at_viewing_size
from flobject_scale.media.framing import Framing, Query, as_scene, read_picture
from flobject_scale.motion.synthesis import Sprite, animate, sprites_of
from flobject_scale.names import SHORTLIST
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Hit, Searcher, by_video
from flobject_scale.vision import CELL
from flobject_scale.vision.flow import NOMINAL_GAP, pixel_grid
from flobject_scale.vision.picture import resized

_FINEST = 1024  # pixels a side at which flow is transferred: four for each that was aligned


@dataclass(frozen=True)
class Donor:
    """A stored frame with motion, aligned with the query so that its flow can be transferred."""

    hit: Hit
    picture: np.ndarray
    flow: np.ndarray  # its grid, in fractions of its width and height per 1/25 s
    motion: np.ndarray  # its grid of independent motion
    matches: np.ndarray  # for each place of the aligned picture, where it is in this one, in the same fractions

    def flow_at(self, width: int, height: int) -> np.ndarray:
        """Transfer the flow to the query at that size, in pixels per 1/25 s. Each pixel takes the flow at its match."""
        scale = min(_FINEST / max(width, height), 1)
        cells = self._places(max(round(width * scale), 1), max(round(height * scale), 1)) / CELL + (0.5 / CELL - 0.5)
        carried = cv2.remap(self.flow, cells, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return resized(carried * np.array([width, height], np.float32), width, height, cv2.INTER_LINEAR)

    @cached_property
    def sprites(self) -> list[Sprite]:
        return sprites_of(self.picture, self.motion)

    def clip(self, still: np.ndarray) -> Iterator[np.ndarray]:
        """Frames in which this one's moving things move across the aligned picture, given at any size."""
        return animate(still, self.picture, self.sprites, self._places(still.shape[1], still.shape[0]))

    def _places(self, width: int, height: int) -> np.ndarray:
        size = np.array(self.picture.shape[1::-1], np.float32)
        return resized(self.matches, width, height, cv2.INTER_LINEAR) * size - 0.5


def find_donors(
    searcher: Searcher,
    picture: np.ndarray,
    k: int,
    by: str | None,
    *,
    without: Collection[str] = (),
    aligned: bool = True,
) -> list[Donor]:
    """Return the best aligned frames, each of another video; without `aligned`, the nearest, merely stretched."""
    count = max(k, SHORTLIST) if aligned and k > 0 else k
    shortlist = searcher.nearest(picture, count, by, FrameFilter(without=without, moving=True), by_video)
    if not shortlist:
        raise FlobjectError("this store has no other video with motion to carry over; add some with `flobject run`")
    matcher = Matcher(picture, aligned=aligned)

    def donor(pair: tuple[Hit, dict[str, Any]]) -> Donor:
        hit, row = pair
        frame = jpeg.decode(row["image"])
        match = matcher.match(frame)
        targets = match.alignment.flow + pixel_grid(*match.query.shape[:2]) + 0.5
        matches = targets / np.array(match.neighbour.shape[1::-1], np.float32)
        motion = np.array(row["motion"], np.float32).reshape(len(frame) // CELL, -1, 2)
        return Donor(replace(hit, score=round(match.score, 6)), frame, nominal_flow(row, frame), motion, matches)

    rows = searcher.frames(shortlist, ["gap", "flow", "motion", "image"])
    donors = on_all_cores(donor, zip(shortlist, rows, strict=True))
    return sorted(donors, key=lambda each: -each.hit.score)[:k] if aligned else donors


def nominal_flow(row: dict[str, Any], frame: np.ndarray) -> np.ndarray:
    """Return a stored frame's flow grid, in fractions of its width and height per 1/25 s."""
    flow = np.array(row["flow"], np.float32).reshape(len(frame) // CELL, -1, 2)
    return flow * (NOMINAL_GAP / (row["gap"] or NOMINAL_GAP) / np.array(frame.shape[1::-1])).astype(np.float32)


@dataclass(frozen=True)
class Prediction:
    """Plausible motions of one image. They are numbered from 0, best aligned first."""

    image: np.ndarray
    framing: Framing
    donors: list[Donor]

    @property
    def hits(self) -> list[Hit]:
        """The frame that each motion comes from."""
        return [donor.hit for donor in self.donors]

    def flow(self, number: int) -> np.ndarray:
        """Return one motion field, camera included: (height, width, 2) float32, in the image's pixels per 1/25 s."""
        height, width = self.framing.box.of(self.image).shape[:2]
        return self.framing.restore(self.donors[number].flow_at(width, height))

    def liveliest(self) -> int | None:
        """Choose the motion for a clip: the first with a whole moving thing, else with any. None if nothing moves."""
        for wanted in (True, False):
            for number, donor in enumerate(self.donors):
                if any(sprite.is_whole == wanted for sprite in donor.sprites):
                    return number
        return None

    def clip(self, number: int) -> Iterator[np.ndarray]:
        """RGB frames at 25 a second, in which that neighbour's moving things move across the image."""
        return self.donors[number].clip(at_viewing_size(self.framing.box.of(self.image)))


def predict_motion(searcher: Searcher, image: Query, k: int, by: str | None) -> Prediction:
    whole = read_picture(image, searcher.settings)
    picture, framing = as_scene(whole, image, searcher.settings)
    return Prediction(whole, framing, find_donors(searcher, picture, k, by))
