"""Motion for a still picture, carried over from aligned frames of other videos."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from flobject_scale.alignment.matcher import Matcher, on_all_cores
from flobject_scale.errors import FlobjectError
from flobject_scale.media import jpeg
from flobject_scale.names import SHORTLIST
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Hit, Searcher, by_video
from flobject_scale.vision import CELL
from flobject_scale.vision.flow import NOMINAL_GAP, pixel_grid
from flobject_scale.vision.picture import resized

_MAX_SIDE = 1024  # pixels a side at which flow is transferred: four for each that was aligned


@dataclass(frozen=True)
class Donor:
    """A stored frame with motion, aligned with the query so that its flow can be transferred."""

    hit: Hit
    picture: np.ndarray
    flow: np.ndarray  # (rows, columns, 2) on its grid of cells, in fractions of its width and height per 1/25 s
    motion: np.ndarray  # (rows, columns, 2): its motion apart from the camera's
    matches: np.ndarray  # (height, width, 2): each query pixel's (x, y) in this frame, in the same fractions

    def flow_at(self, width: int, height: int) -> np.ndarray:
        """Return this frame's flow carried over to the query, as (height, width, 2) in pixels per 1/25 s.

        Each pixel of the query takes the flow at its match. A large size is computed smaller, and then enlarged.
        """
        scale = min(_MAX_SIDE / max(width, height), 1)
        in_pixels = self._matches_in_pixels(max(round(width * scale), 1), max(round(height * scale), 1))
        # This is (x + 0.5) / CELL - 0.5, since whole numbers are at the centres of both pixels and cells.
        in_cells = in_pixels / CELL + (0.5 / CELL - 0.5)
        transferred = cv2.remap(self.flow, in_cells, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return resized(transferred * np.array([width, height], np.float32), width, height, cv2.INTER_LINEAR)

    def _matches_in_pixels(self, width: int, height: int) -> np.ndarray:
        """Return (height, width, 2): for each pixel of the query at that size, its (x, y) in this frame's pixels."""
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
    """Return the k moving frames that SIFT Flow aligns best with a picture, each from a different video.

    Without `aligned`, return the k nearest frames, merely resized onto the picture. That is the evaluation's control.
    `by` names the index to search, and `without` has the ids of sources to leave out.
    """
    count = max(k, SHORTLIST) if aligned and k > 0 else k
    shortlist = searcher.nearest(picture, count, by, FrameFilter(without=without, moving=True), by_video)
    if not shortlist:
        raise FlobjectError("this store has no other video with motion to carry over; add some with `flobject run`")
    matcher = Matcher(picture, aligned=aligned)
    rows = searcher.frames(shortlist, ["gap", "flow", "motion", "image"])
    donors = on_all_cores(lambda hit_and_row: _donor(matcher, *hit_and_row), zip(shortlist, rows, strict=True))
    return sorted(donors, key=lambda donor: -donor.hit.score)[:k] if aligned else donors


def _donor(matcher: Matcher, hit: Hit, row: dict[str, Any]) -> Donor:
    """Align a stored frame with the matcher's query. The hit's score becomes that of the alignment."""
    frame = jpeg.decode(row["image"])
    aligned = matcher.match(frame)
    matches_in_pixels = aligned.alignment.flow + pixel_grid(*aligned.query.shape[:2]) + 0.5
    return Donor(
        hit=replace(hit, score=round(aligned.score, 6)),
        picture=frame,
        flow=nominal_flow(row, frame),
        motion=np.array(row["motion"], np.float32).reshape(len(frame) // CELL, -1, 2),
        matches=matches_in_pixels / np.array(aligned.neighbour.shape[1::-1], np.float32),
    )


def nominal_flow(row: dict[str, Any], frame: np.ndarray) -> np.ndarray:
    """Return a stored frame's flow grid, in fractions of its width and height per 1/25 s."""
    flow = np.array(row["flow"], np.float32).reshape(len(frame) // CELL, -1, 2)
    time_scale = NOMINAL_GAP / (row["gap"] or NOMINAL_GAP)
    width_and_height = np.array(frame.shape[1::-1])
    return flow * (time_scale / width_and_height).astype(np.float32)
