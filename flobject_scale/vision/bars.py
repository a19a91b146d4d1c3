"""Black bars: flat, dark bands on two opposite sides, with straight edges. Subtitles and logos may lie in them."""

from collections import Counter
from collections.abc import Sequence

import cv2
import numpy as np

from flobject_scale.vision.picture import Box, grey

_BAR_LEVEL = 28  # black that was encoded with the wrong range shows as 16, and compression adds to that
_BAR_NOISE = 7
_TEXT_HEIGHT = 1 / 14  # of the short side; what is lit for less is writing
_WIDE = 0.3  # the share of a row above which it is no logo
_STRAIGHT = 0.75  # of what is lit a little further in, the share that is lit right at a straight edge
_ALONE = 0.6  # the share of a row that an edge must span, if the opposite one cannot be seen
_FILLED = 0.45  # between two edges; less is large writing, or a lone object with margins
_MOST_LIT = 0.15  # of a bar
_LEAST_INSIDE = 0.1
_USUAL_SHAPES = (1, 4 / 3, 16 / 9, 1.85, 2.35, 2.4)
_SAME = 0.012  # of a side, by which two findings of one bar differ


def content_box(picture: np.ndarray) -> Box:
    """Find the box inside any bars."""
    if not may_have_bars(picture):
        return Box()
    luma = grey(picture)
    height, width = luma.shape
    top, bottom = _bars(luma)
    left, right = _bars(luma[top : height - bottom].T)
    if left and not top:
        top, bottom = _bars(luma[:, left : width - right])
    return Box(left / width, top / height, 1 - right / width, 1 - bottom / height)


def may_have_bars(picture: np.ndarray) -> bool:
    edges = (picture[0], picture[-1], picture[:, 0], picture[:, -1])
    return any(edge.sum(dtype=np.uint32) <= _BAR_LEVEL * edge.size for edge in edges)


def shared_box(lumas: Sequence[np.ndarray], found: Sequence[Box], usual: Box) -> Box:
    """Return the box for all pictures of a shot: the commonest of those found that cuts into none of them.

    A dark shot may show no edge at all. It keeps the `usual` bars, those of the shot before, if they fit.
    """
    votes = Counter[Box]()
    for box in found:
        if box != Box():
            votes[next((each for each in (usual, *votes) if np.allclose(each, box, 0, _SAME)), box)] += 1
    for box in (*(box for box, _ in votes.most_common()), usual):
        if box == Box() or all(
            np.allclose(own, box, 0, _SAME) or _fits(luma, box) for luma, own in zip(lumas, found, strict=True)
        ):
            return box
    return Box()


def _fits(luma: np.ndarray, box: Box) -> bool:
    rows, columns = box.slices(luma.shape)
    return _is_dark_outside(luma, rows) and _is_dark_outside(luma[rows].T, columns)


def _is_dark_outside(luma: np.ndarray, inside: slice) -> bool:
    if not (inside.start or inside.stop < len(luma)):
        return True
    lit = _lit_shares(luma)
    return all(_is_bar(each, depth) for each, depth in ((lit, inside.start), (lit[::-1], len(lit) - inside.stop)))


def _bars(luma: np.ndarray) -> tuple[int, int]:
    """Return the rows to drop at the top and at the bottom."""
    lit = _lit_shares(luma)
    sides = (lit, lit[::-1])
    depths = first, second = _depth(lit), _depth(lit[::-1])
    is_filled = bool(first and second and first + second < len(lit) and lit[first:-second].mean() > _FILLED)
    # A dark scene can hide one edge, and a boxed subtitle can fake one. Bars are mostly centred, so the other tells.
    sure = sorted(
        (depth for side, depth in zip(sides, depths, strict=True) if depth and side[depth] > _ALONE), reverse=True
    )
    centred = [(depth, depth) for depth in sure if all(_is_bar(side, depth) for side in sides)]
    usual = [(each, each) for each in sure if max(side[:each].mean() for side in sides) < _FILLED]
    usual += [depths] if is_filled else []
    likely = [
        *([depths] if is_filled and abs(first - second) <= 2 else []),
        *(pair for pair in usual if _is_usual_shape(luma.shape[1], len(lit) - sum(pair) + 2)),
        *([depths] if is_filled and max(depths) <= 2 * min(depths) else []),
        *centred,
    ]
    return next((pair for pair in likely if len(lit) - sum(pair) > _LEAST_INSIDE * len(lit)), (0, 0))


def _is_usual_shape(width: int, height: int) -> bool:
    return height > 0 and any(abs(max(width / height, height / width) / each - 1) < 0.02 for each in _USUAL_SHAPES)


def _lit_shares(luma: np.ndarray) -> np.ndarray:
    """Return the share of each row that is brighter than a bar, writing aside."""
    level = np.median(luma[[0, -1]])
    if level > _BAR_LEVEL:
        return np.ones(len(luma))
    lit = np.ascontiguousarray(luma > level + _BAR_NOISE).view(np.uint8)
    upright = np.ones((round(_TEXT_HEIGHT * min(luma.shape)) | 1, 1), np.uint8)
    return cv2.morphologyEx(lit, cv2.MORPH_OPEN, upright, borderValue=0).mean(axis=1)


def _depth(lit: np.ndarray) -> int:
    """Count a bar's rows, its blurred edge included. No bar gives 0, and so does an edge that is round or soft."""
    edge, blur = int(np.argmax(lit > _WIDE)), max(2, len(lit) // 128)
    if edge < 2 or edge + 6 * blur >= len(lit):
        return 0
    before, after = lit[max(edge - blur - 1, 0)], lit[edge + blur]
    # Compression rings outside a bright edge, so the edge is where most of the step has been made.
    edge += int(np.argmax(lit[edge:] >= _STRAIGHT * after))
    is_straight = after - before > _STRAIGHT * (lit[edge + 4 * blur] - before) and before < after / 2
    return edge + 1 if is_straight and _is_bar(lit, edge) else 0


def _is_bar(lit: np.ndarray, depth: int) -> bool:
    inside = lit[: max(depth - 2, 1)]
    return bool(inside.mean() < _MOST_LIT or inside.max() < _WIDE)
