"""Black bars: flat, dark bands on two opposite sides, with straight edges. Subtitles and logos may lie in them.

The functions here look for bars at the top and the bottom, and get the transposed picture for those at the sides.
`lit_shares` is always (height,): the share of each row's pixels that are brighter than a bar.
"""

from collections import Counter
from collections.abc import Sequence

import cv2
import numpy as np

from flobject_scale.vision.picture import Box, grey

_BAR_LEVEL = 28  # black that was encoded with the wrong range shows as 16, and compression adds to that
_BAR_NOISE = 7  # grey levels
_TEXT_HEIGHT = 1 / 14  # of the short side; what is lit for less is writing
_WIDER_THAN_LOGO = 0.3  # the share of a row above which it is no logo
_STRAIGHT = 0.75  # of what is lit a little further in, the share that is lit right at a straight edge
_CLEAR_EDGE_SHARE = 0.6  # the share of a row that an edge must span, if the opposite one cannot be seen
_PICTURE_SHARE = 0.45  # between two edges; less is large writing, or a lone object with margins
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
    # `Box()` is the whole picture, which means no bars. Nearly equal boxes all vote for the first of them.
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
    lit_shares = _lit_shares(luma)
    return _is_bar(lit_shares, rows.start) and _is_bar(lit_shares[::-1], len(lit_shares) - rows.stop)


def _bar_heights(luma: np.ndarray) -> tuple[int, int]:
    """Return the number of rows to drop at the top and at the bottom of a grey picture."""
    height, width = luma.shape
    for top, bottom in _candidate_heights(_lit_shares(luma), width):
        if height - top - bottom > _LEAST_INSIDE * height:
            return top, bottom
    return 0, 0


def _candidate_heights(lit_shares: np.ndarray, width: int) -> list[tuple[int, int]]:
    """List the plausible heights of the top and the bottom bar, in rows, likeliest first.

    `lit_shares` has the share of each row's pixels that are brighter than a bar. A dark scene can hide one bar's edge,
    and a boxed subtitle can fake one. Bars are mostly centred, so one clear edge suggests the height of both.
    """
    from_each_end = (lit_shares, lit_shares[::-1])
    top, bottom = map(_bar_height, from_each_end)
    has_both_edges = bool(
        top and bottom and top + bottom < len(lit_shares) and lit_shares[top:-bottom].mean() > _PICTURE_SHARE
    )
    clear_heights = [
        rows for side, rows in zip(from_each_end, (top, bottom), strict=True) if rows and side[rows] > _CLEAR_EDGE_SHARE
    ]
    clear_heights.sort(reverse=True)

    candidates = []
    # 1. Two edges at nearly the same height.
    if has_both_edges and abs(top - bottom) <= 2:
        candidates.append((top, bottom))
    # 2. One clear edge, mirrored, if that leaves a usual aspect ratio. The bars may then be fairly lit, as by
    # subtitles. The 2 gives back the blurred row that each height includes.
    for rows in clear_heights:
        if all(side[:rows].mean() < _PICTURE_SHARE for side in from_each_end) and _is_usual_shape(
            width, len(lit_shares) - 2 * rows + 2
        ):
            candidates.append((rows, rows))
    # 3. Two edges at different heights.
    if has_both_edges:
        is_roughly_centred = max(top, bottom) <= 2 * min(top, bottom)
        if is_roughly_centred or _is_usual_shape(width, len(lit_shares) - top - bottom + 2):
            candidates.append((top, bottom))
    # 4. One clear edge, mirrored, whatever shape that leaves, if both bars are dark.
    for rows in clear_heights:
        if all(_is_bar(side, rows) for side in from_each_end):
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
    if bar_level > _BAR_LEVEL:  # the outermost rows are too bright for bars, so everything counts as picture
        return np.ones(len(luma))
    is_lit = np.ascontiguousarray(luma > bar_level + _BAR_NOISE).view(np.uint8)
    # A morphological opening by an upright line erases whatever is less tall than that line, such as subtitles.
    upright = np.ones((round(_TEXT_HEIGHT * min(luma.shape)) | 1, 1), np.uint8)
    return cv2.morphologyEx(is_lit, cv2.MORPH_OPEN, upright, borderValue=0).mean(axis=1)


def _bar_height(lit_shares: np.ndarray) -> int:
    """Count the top bar's rows, its blurred edge included. No bar gives 0, and so does a round or soft edge.

    `lit_shares` has the share of each row's pixels that are brighter than a bar. At a straight edge it rises in one
    step, and at a round or soft one it goes on rising further in.
    """
    edge = int(np.argmax(lit_shares > _WIDER_THAN_LOGO))
    blur = max(2, len(lit_shares) // 128)  # rows over which an edge may be smeared
    if edge < 2 or edge + 6 * blur >= len(lit_shares):  # too near an end to read the rows on both sides
        return 0
    before = lit_shares[max(edge - blur - 1, 0)]
    after = lit_shares[edge + blur]
    # Compression artefacts light some pixels just outside a bright edge, so move on to where most of the step is made.
    edge += int(np.argmax(lit_shares[edge:] >= _STRAIGHT * after))
    further_in = lit_shares[edge + 4 * blur]
    is_straight = after - before > _STRAIGHT * (further_in - before) and before < after / 2
    return edge + 1 if is_straight and _is_bar(lit_shares, edge) else 0


def _is_bar(lit_shares: np.ndarray, rows: int) -> bool:
    """Tell whether so many rows at the top are a bar: mostly dark, or lit by nothing wider than a logo."""
    bar = lit_shares[: max(rows - 2, 1)]  # the last two may be blurred
    return bool(bar.mean() < _MOST_LIT or bar.max() < _WIDER_THAN_LOGO)
