"""Black bars: flat, dark bands on two opposite sides, with straight edges. Subtitles and logos may lie in them.

The functions here look for bars at the top and the bottom, and get the transposed picture for those at the sides.
`lit` is always (height,): the share of each row's pixels that are brighter than a bar.
"""

from collections import Counter
from collections.abc import Sequence

import cv2
import numpy as np

from flobject_scale.vision.picture import Box, grey

_BAR_LEVEL = 28  # black that was encoded with the wrong range shows as 16, and compression adds to that
_BAR_NOISE = 7  # grey levels
_TEXT_HEIGHT = 1 / 14  # of the short side; what is lit for less is writing
_WIDE = 0.3  # the share of a row above which it is no logo
_STRAIGHT = 0.75  # of what is lit a little further in, the share that is lit right at a straight edge
_ALONE = 0.6  # the share of a row that an edge must span, if the opposite one cannot be seen
_FILLED = 0.45  # between two edges; less is large writing, or a lone object with margins
_MOST_LIT = 0.15  # of a bar
_LEAST_INSIDE = 0.1  # of the rows, which must be left between the bars
_USUAL_SHAPES = (1, 4 / 3, 16 / 9, 1.85, 2.35, 2.4)
_SHAPE_TOLERANCE = 0.02
_SAME = 0.012  # of a side, by which two findings of one bar differ


def content_box(picture: np.ndarray) -> Box:
    """Return the box inside a picture's black bars, or the whole picture if it has none."""
    if not may_have_bars(picture):
        return Box()
    luma = grey(picture)
    height, width = luma.shape
    top, bottom = _bar_heights(luma)
    left, right = _bar_heights(luma[top : height - bottom].T)
    if left and not top:  # the side bars may have hidden the others
        top, bottom = _bar_heights(luma[:, left : width - right])
    return Box(left / width, top / height, 1 - right / width, 1 - bottom / height)


def may_have_bars(picture: np.ndarray) -> bool:
    """Tell whether any of a picture's four outermost lines is dark on average. This is the quick first test."""
    edges = (picture[0], picture[-1], picture[:, 0], picture[:, -1])
    return any(edge.sum(dtype=np.uint32) <= _BAR_LEVEL * edge.size for edge in edges)


def shared_box(lumas: Sequence[np.ndarray], boxes: Sequence[Box], previous: Box) -> Box:
    """Return one crop for all pictures of a shot: the commonest of their `content_box`es that cuts into none of them.

    A dark shot may show no edge at all. It keeps the bars of the `previous` shot, if they fit.
    """
    votes = Counter[Box]()
    for box in boxes:
        if box != Box():
            similar = [known for known in (previous, *votes) if _is_same(known, box)]
            votes[similar[0] if similar else box] += 1
    candidates = [box for box, _ in votes.most_common()]
    for candidate in (*candidates, previous):
        if candidate == Box():
            break
        pictures = zip(lumas, boxes, strict=True)
        if all(_is_same(box, candidate) or _crops_only_bars(luma, candidate) for luma, box in pictures):
            return candidate
    return Box()


def _is_same(first: Box, second: Box) -> bool:
    """Tell whether two boxes differ by no more than two findings of the same bars do."""
    return np.allclose(first, second, rtol=0, atol=_SAME)


def _crops_only_bars(luma: np.ndarray, box: Box) -> bool:
    """Tell whether all that lies outside a box in a grey picture is dark enough to be bars."""
    rows, columns = box.slices(luma.shape)
    return _is_dark_outside(luma, rows) and _is_dark_outside(luma[rows].T, columns)


def _is_dark_outside(luma: np.ndarray, rows: slice) -> bool:
    """Tell whether a grey picture is dark enough to be a bar, both above and below some rows."""
    if rows.start == 0 and rows.stop >= len(luma):
        return True
    lit = _lit_shares(luma)
    return _is_bar(lit, rows.start) and _is_bar(lit[::-1], len(lit) - rows.stop)


def _bar_heights(luma: np.ndarray) -> tuple[int, int]:
    """Return the number of rows to drop at the top and at the bottom of a grey picture."""
    height, width = luma.shape
    for top, bottom in _candidate_heights(_lit_shares(luma), width):
        if height - top - bottom > _LEAST_INSIDE * height:
            return top, bottom
    return 0, 0


def _candidate_heights(lit: np.ndarray, width: int) -> list[tuple[int, int]]:
    """List the plausible heights of the top and the bottom bar, likeliest first.

    A dark scene can hide one edge, and a boxed subtitle can fake one. Bars are mostly centred, so one clear edge
    suggests the height of both.
    """
    sides = (lit, lit[::-1])
    top, bottom = map(_bar_height, sides)
    has_both_edges = bool(top and bottom and top + bottom < len(lit) and lit[top:-bottom].mean() > _FILLED)
    clear_heights = [rows for side, rows in zip(sides, (top, bottom), strict=True) if rows and side[rows] > _ALONE]
    clear_heights.sort(reverse=True)

    candidates = []
    if has_both_edges and abs(top - bottom) <= 2:
        candidates.append((top, bottom))
    # Bars may be fairly lit, as by subtitles, if they leave a usual aspect ratio. Each height has one blurred row.
    for rows in clear_heights:
        if all(side[:rows].mean() < _FILLED for side in sides) and _is_usual_shape(width, len(lit) - 2 * rows + 2):
            candidates.append((rows, rows))
    if has_both_edges:
        is_roughly_centred = max(top, bottom) <= 2 * min(top, bottom)
        if is_roughly_centred or _is_usual_shape(width, len(lit) - top - bottom + 2):
            candidates.append((top, bottom))
    for rows in clear_heights:
        if all(_is_bar(side, rows) for side in sides):
            candidates.append((rows, rows))
    return candidates


def _is_usual_shape(width: int, height: int) -> bool:
    """Tell whether a size has one of the common aspect ratios, lying or upright."""
    if height <= 0:
        return False
    aspect = max(width / height, height / width)
    return any(abs(aspect / usual - 1) < _SHAPE_TOLERANCE for usual in _USUAL_SHAPES)


def _lit_shares(luma: np.ndarray) -> np.ndarray:
    """Return the share of each row that is brighter than a bar, (height,). Writing does not count."""
    bar_level = np.median(luma[[0, -1]])
    if bar_level > _BAR_LEVEL:
        return np.ones(len(luma))
    is_lit = np.ascontiguousarray(luma > bar_level + _BAR_NOISE).view(np.uint8)
    # Opening by an upright line erases whatever is lower than that line.
    upright = np.ones((round(_TEXT_HEIGHT * min(luma.shape)) | 1, 1), np.uint8)
    return cv2.morphologyEx(is_lit, cv2.MORPH_OPEN, upright, borderValue=0).mean(axis=1)


def _bar_height(lit: np.ndarray) -> int:
    """Count the top bar's rows, its blurred edge included. No bar gives 0, and so does a round or soft edge."""
    edge = int(np.argmax(lit > _WIDE))
    blur = max(2, len(lit) // 128)  # rows over which an edge may be smeared
    if edge < 2 or edge + 6 * blur >= len(lit):
        return 0
    before = lit[max(edge - blur - 1, 0)]
    after = lit[edge + blur]
    # Compression rings outside a bright edge, so the edge is where most of the step has been made.
    edge += int(np.argmax(lit[edge:] >= _STRAIGHT * after))
    further_in = lit[edge + 4 * blur]
    is_straight = after - before > _STRAIGHT * (further_in - before) and before < after / 2
    return edge + 1 if is_straight and _is_bar(lit, edge) else 0


def _is_bar(lit: np.ndarray, rows: int) -> bool:
    """Tell whether so many rows at the top are a bar: mostly dark, or lit by nothing wider than a logo."""
    bar = lit[: max(rows - 2, 1)]  # the last two may be blurred
    return bool(bar.mean() < _MOST_LIT or bar.max() < _WIDE)
