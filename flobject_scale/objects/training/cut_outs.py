"""The objects that the segmentation head and the motion agree on, as labels for the box head."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, Self

import cv2
import numpy as np

from flobject_scale.encoders.descriptors import tokens_of_each
from flobject_scale.objects.box_learning import UNKNOWN
from flobject_scale.objects.figure import on_patches
from flobject_scale.objects.head import Head, has_moved
from flobject_scale.objects.segmentation import figure_regions
from flobject_scale.objects.training.frames import Frame, Masked
from flobject_scale.settings import Settings
from flobject_scale.vision import CELL
from flobject_scale.vision.picture import resized, scaled, to_pixels
from flobject_scale.vision.tokens import Tokens, unit

_DOUBTFUL_SCORE = 0.35  # from which a pixel outside every object is not taken for background
_RIM = np.ones((15, 15), np.uint8)  # scores spill this far past an object's edge
_LEAST_SIDE = 56  # pixels, of a cut-out's longer side
_MOST_ASPECT = 5
_CLOSE_UPS_A_FRAME = 2
_SMALL_SIDE = 96  # pixels; a smaller thing gets a close-up
_LEAST_PIXELS = 128  # of such a thing
_CLOSE_UP_SIDE = 154  # pixels, which make 11 patches
_CLOSE_UP_MARGIN = 0.4  # of the thing's longer side
_MOST_ZOOM = 5


class _Standard(NamedTuple):
    """What a region must meet."""

    least_score: float  # of its pixels, on average
    most_edges: int  # of the picture, that it touches
    least_moved: float  # the share of its pixels


_LABEL = _Standard(least_score=0.7, most_edges=2, least_moved=0)
_CUT_OUT = _Standard(least_score=0.8, most_edges=1, least_moved=0.1)
_IN_CLOSE_UP = _Standard(least_score=0.5, most_edges=0, least_moved=0.3)  # blur lowers the scores


class CutOut(NamedTuple):
    """One whole object, cropped to its box."""

    picture: np.ndarray
    mask: np.ndarray  # (height, width) bool
    embedding: np.ndarray  # (d,) of unit length
    detail: float  # its longer side, in the pixels of the stored frame

    @classmethod
    def of(cls, picture: np.ndarray, mask: np.ndarray, tokens: Tokens, zoom: float) -> Self:
        """Cut a mask out of a picture that has been enlarged by `zoom`."""
        x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
        window = np.s_[y : y + height, x : x + width]
        embedding = unit(np.tensordot(on_patches(mask, tokens) ** 2, tokens.patches()))
        return cls(picture[window].copy(), mask[window].copy(), embedding, max(width, height) / zoom)

    @property
    def is_usable(self) -> bool:
        """Whether it is large enough for a good outline, and is no mere strip."""
        short, long = sorted(self.mask.shape)
        return _LEAST_SIDE <= long < _MOST_ASPECT * short


class View(NamedTuple):
    """A frame or a close-up, with the objects found in it."""

    masked: Masked
    tokens: Tokens
    cut_outs: list[CutOut]
    is_close_up: bool


def views_of(frame: Frame, head: Head, settings: Settings, *, uses_motion: bool) -> list[View]:
    """Return a frame with its objects, and close-ups of its small ones, for which its patches are too coarse."""
    picture, tokens, motion, _ = frame
    scores = _pixel_scores(head, picture, tokens)
    if uses_motion:
        moved = to_pixels(has_moved(motion).view(np.uint8), picture.shape, cv2.INTER_NEAREST).view(bool)
    else:
        moved = scores > _DOUBTFUL_SCORE
    views = [_view(picture, tokens, head, moved, zoom=1)]
    for blob in islice(_small_blobs(moved & ~_large(views[0].masked.instances), scores), _CLOSE_UPS_A_FRAME):
        x, y, width, height = cv2.boundingRect(blob.view(np.uint8))
        margin = round(_CLOSE_UP_MARGIN * max(width, height)) + CELL // 2
        window = np.s_[max(y - margin, 0) : y + height + margin, max(x - margin, 0) : x + width + margin]
        zoom = min(_CLOSE_UP_SIDE / (max(width, height) + 2 * margin), _MOST_ZOOM)
        close_up = scaled(picture[window], zoom)
        has_moved_there = resized(blob[window].view(np.uint8), close_up.shape[1], len(close_up), cv2.INTER_NEAREST)
        [close_tokens] = tokens_of_each([close_up], settings)
        views.append(_view(close_up, close_tokens, head, has_moved_there.view(bool), zoom, is_close_up=True))
    return views


def _large(instances: np.ndarray) -> np.ndarray:
    """Return the mask of the objects that need no close-up, with their rims. It would show only their parts."""
    large = np.zeros(instances.shape, np.uint8)
    for number in range(1, instances.max() + 1):
        mask = (instances == number).view(np.uint8)
        if max(cv2.boundingRect(mask)[2:]) > _SMALL_SIDE:
            large |= mask
    return cv2.dilate(large, _RIM).view(bool)


def _small_blobs(moved: np.ndarray, scores: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a mask for each small region that moved and may be an object, largest first."""
    _, regions, stats, _ = cv2.connectedComponentsWithStats(moved.view(np.uint8))
    for number in np.argsort(-stats[1:, cv2.CC_STAT_AREA], kind="stable") + 1:
        _, _, width, height, area = stats[number]
        if area >= _LEAST_PIXELS and max(width, height) <= _SMALL_SIDE:
            blob = regions == number
            if scores[blob].mean() > _DOUBTFUL_SCORE:
                yield blob


def _view(
    picture: np.ndarray, tokens: Tokens, head: Head, moved: np.ndarray, zoom: float, *, is_close_up: bool = False
) -> View:
    """Segment a picture, label its likely regions, and cut out the best. `moved` is a mask of its moving pixels."""
    scores = _pixel_scores(head, picture, tokens)

    def meets(mask: np.ndarray, standard: _Standard) -> bool:
        return bool(
            scores[mask].mean() > standard.least_score
            and _edges_touched(mask) <= standard.most_edges
            and moved[mask].mean() >= standard.least_moved
        )

    regions = figure_regions(head.scores(tokens), picture, tokens)
    labelled = [mask for mask in regions if meets(mask, _IN_CLOSE_UP if is_close_up else _LABEL)]
    instances = np.where(scores > _DOUBTFUL_SCORE, UNKNOWN, 0).astype(np.int16)
    for mask in labelled:
        instances[cv2.dilate(mask.view(np.uint8), _RIM).view(bool)] = 0
    for mask in regions:
        instances[mask] = UNKNOWN
    for number, mask in enumerate(labelled, 1):
        instances[mask] = number
    cut_outs = [CutOut.of(picture, mask, tokens, zoom) for mask in labelled if is_close_up or meets(mask, _CUT_OUT)]
    return View(Masked(picture, instances), tokens, [cut_out for cut_out in cut_outs if cut_out.is_usable], is_close_up)


def _pixel_scores(head: Head, picture: np.ndarray, tokens: Tokens) -> np.ndarray:
    return resized(head.scores(tokens), picture.shape[1], len(picture), cv2.INTER_LINEAR)


def _edges_touched(mask: np.ndarray) -> int:
    return sum(bool(edge.any()) for edge in (mask[0], mask[-1], mask[:, 0], mask[:, -1]))
