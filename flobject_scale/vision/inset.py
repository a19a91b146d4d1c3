"""The picture inside a screenshot: on a page or within borders, or over a blurred copy of itself."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flobject_scale.vision.picture import Box, grey, scaled

_SIDE = 400  # the short one, at which edges are looked for
_LEAST_SIDE = 48
_AREAS = (0.04, 0.93)  # the least and the most, of the whole
_ASPECTS = (0.4, 2.8)
_PAPER_NOISE = 6  # levels by which a pixel of the page may differ from its colour
_LEAST_PAPER = 0.06  # of a picture that must be plain, for it to be a page
_PAPER_COLOURS = 3
_FILLED = 0.6  # of a rectangle, and of its sides, that must be other than paper
_WELL_FILLED, _WELL_FILLED_SIDE = 0.97, 0.95  # the same for one that replaces a larger rectangle
_EDGE_STEP = 3  # grey levels
_LEAST_RISE = 0.9  # summed over two rows, in the share of their pixels that have a step
_BLURRED_SHARE = 0.35  # of the detail inside
_OUTER_ROWS = 9  # enough to hold an edge of the codec's blocks
_MOST_FILL_DETAIL = 1.6  # the mean second difference of a fill, in grey levels
_FAINT_EDGE = 2  # times that of the rows just outside
_SNAP_REACH = 3  # pixels of the shrunken picture
_FULL_STEP = 40  # levels; a larger step counts no more, so a long edge beats a short bright one
_STRONG_EDGE_SHARE = 0.75  # of the strongest nearby
_NO_DETAIL = 0.5  # grey levels of second difference, which count as blurred whatever is inside


class _Rectangle(NamedTuple):
    """In pixels."""

    left: int
    top: int
    width: int
    height: int


def inset_boxes(picture: np.ndarray) -> list[Box]:
    """Return the boxes in which a photograph may lie, if the picture has other things around one."""
    small = scaled(picture, min(_SIDE / min(picture.shape[:2]), 4 * _SIDE / max(picture.shape[:2]), 1))
    rows, columns = small.shape[:2]
    if min(rows, columns) < _LEAST_SIDE:
        return []
    boxes = []
    for left, top, width, height in filter(None, (_inset_over_blur(grey(small)), _inset_on_paper(small))):
        area = width * height / (rows * columns)
        if _AREAS[0] < area < _AREAS[1] and _ASPECTS[0] < width / height < _ASPECTS[1]:
            box = Box(left / columns, top / rows, (left + width) / columns, (top + height) / rows)
            boxes.append(_snapped(picture, box, reach=round(_SNAP_REACH * (len(picture) / rows))))
    return boxes


def _snapped(picture: np.ndarray, box: Box, reach: int) -> Box:
    """Move each side of a box to just inside the sharpest edge within `reach` pixels of it.

    A line of the page that stayed in the box would change a descriptor much.
    """
    rows, columns = box.slices(picture.shape)
    by_column = picture[rows].swapaxes(0, 1)
    by_row = picture[:, columns]
    return Box(
        _snapped_side(by_column, columns.start, reach, is_start=True),
        _snapped_side(by_row, rows.start, reach, is_start=True),
        _snapped_side(by_column, columns.stop, reach, is_start=False),
        _snapped_side(by_row, rows.stop, reach, is_start=False),
    )


def _snapped_side(lines: np.ndarray, position: int, reach: int, *, is_start: bool) -> float:
    """Move one side of a box to the innermost strong edge within `reach` lines, and return it as a fraction.

    `lines` are a picture's rows or columns, and `position` is the side's index among them. `is_start` says that the
    inside lies after it, as for a box's left and top. Near the border, or with no edge, the side stays where it is.
    """
    if not reach < position < len(lines) - reach:
        return position / len(lines)
    near = lines[position - reach : position + reach + 1].astype(np.int16)
    steps = np.abs(np.diff(near, axis=0)).clip(max=_FULL_STEP).reshape(2 * reach, -1).mean(axis=1)
    if not steps.any():
        return position / len(lines)
    edges = position - reach + 1 + np.flatnonzero(steps > _STRONG_EDGE_SHARE * steps.max())
    return int(edges[-1] if is_start else edges[0]) / len(lines)


def _inset_on_paper(picture: np.ndarray) -> _Rectangle | None:
    """Find a photograph on a page: the largest solid rectangle that has none of the page's plain colours."""
    best = None
    is_paper = np.zeros(picture.shape[:2], np.uint8)
    for colour in _paper_colours(picture):
        is_paper |= cv2.inRange(picture, colour - _PAPER_NOISE, colour + _PAPER_NOISE)
        # A further colour may be the photograph's own sky. If masking it leaves no rectangle, the last one stands.
        best = _solid_rectangle(is_paper == 0, best) or best
    return best


def _paper_colours(picture: np.ndarray) -> list[np.ndarray]:
    """Return up to three colours that fill large plain areas of a picture, commonest first."""
    edges = cv2.morphologyEx(grey(picture), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    is_plain = edges[::3, ::3] <= 1
    channels = picture.shape[2] if picture.ndim == 3 else 1
    plain = picture[::3, ::3][is_plain].reshape(-1, channels)
    if len(plain) < _LEAST_PAPER * is_plain.size:
        return []
    codes = (plain >> 2).astype(np.int64) @ (64 ** np.arange(channels))  # six bits a channel, as one number
    distinct, counts = np.unique(codes, return_counts=True)
    commonest = np.argsort(-counts)[:_PAPER_COLOURS]
    least_count = _LEAST_PAPER / 2 * is_plain.size
    return [plain[codes == distinct[index]].mean(axis=0) for index in commonest if counts[index] >= least_count]


def _solid_rectangle(is_ink: np.ndarray, earlier: _Rectangle | None) -> _Rectangle | None:
    """Return the bounds of a mask's largest region, if it fills them and has straight sides.

    A rectangle that is smaller than the `earlier` one must be nearly perfect.
    """
    # The opening erases writing: whatever is thinner than a twentieth of the picture. Its size must be odd.
    thickness = max(min(is_ink.shape) // 20, 3) | 1
    solid = cv2.morphologyEx(
        cv2.medianBlur(is_ink.view(np.uint8), 3), cv2.MORPH_OPEN, np.ones((thickness, thickness), np.uint8)
    )
    count, labels, stats, _ = cv2.connectedComponentsWithStats(solid)
    if count < 2:  # label 0 is the background
        return None
    largest = 1 + int(np.argmax(stats[1:, cv2.CC_STAT_AREA]))
    left, top, width, height, _ = stats[largest].tolist()
    region = labels[top : top + height, left : left + width] == largest
    # Trim the rows and columns that only something attached to the rectangle reaches.
    rows, columns = (np.flatnonzero(share > share.max() / 3) for share in (region.mean(axis=1), region.mean(axis=0)))
    region = region[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    # How much of each of the four sides is filled, just inside the bounds, from the least to the most.
    side_shares = sorted(line.mean() for line in (region[1], region[-2], region[:, 1], region[:, -2]))
    if earlier is not None and region.size < 0.9 * earlier.width * earlier.height:
        is_solid = region.mean() >= _WELL_FILLED and side_shares[0] >= _WELL_FILLED_SIDE
    else:
        is_solid = region.mean() > _FILLED and side_shares[1] >= _FILLED  # one side may fade into the page
    if not is_solid:
        return None
    return _Rectangle(left + int(columns[0]), top + int(rows[0]), region.shape[1], region.shape[0])


def _inset_over_blur(luma: np.ndarray) -> _Rectangle | None:
    """Find a picture over a blurred fill: the centred rectangle at whose straight edges the blur ends."""
    height, width = luma.shape
    # Each search keeps to a middle strip, which crosses the inset. Transposing turns columns into rows.
    top = _blurred_rows(luma[:, width // 4 : -width // 4])
    margin = max(top, height // 4)
    left = _blurred_rows(luma[margin:-margin].T)
    top = top or _blurred_rows_by_faint_edge(luma[:, width // 8 : -width // 8])
    left = left or _blurred_rows_by_faint_edge(luma[height // 8 : -height // 8].T)
    return _Rectangle(left, top, width - 2 * left, height - 2 * top) if top or left else None


def _second_differences(values: np.ndarray) -> np.ndarray:
    """Return the size of the second difference down each column, (height - 4, width). Steps show, and slopes do not."""
    return np.abs(values[:-4] - 2 * values[2:-2] + values[4:])


def _row_means(values: np.ndarray) -> np.ndarray:
    """Return the mean of each row of `_second_differences`, padded to the picture's (height,)."""
    return np.pad(values.mean(axis=1), 2, "edge")


def _blurred_rows(luma: np.ndarray) -> int:
    """Count the rows of blurred fill at the top of a grey picture. It is 0 unless the bottom has as many.

    The fill ends at the depth where the share of pixels with a sharp step rises most, which is a straight edge. The
    rows outside that edge must also have far less detail than those inside.
    """
    half = len(luma) // 2
    depths = np.arange(max(half // 12, 8), half - half // 8)  # the candidates: not very near the border or the middle
    if not len(depths):
        return 0
    second_differences = _second_differences(luma.astype(np.float32))
    # Each of these is folded in the middle, and so is indexed by the distance from the top or the bottom.
    step_shares = _row_means(second_differences > _EDGE_STEP)
    step_shares = (step_shares + step_shares[::-1])[:half] / 2
    detail = _row_means(second_differences.clip(max=4 * _EDGE_STEP))
    detail = np.maximum(detail, detail[::-1])[:half]
    detail_outside = np.cumsum(detail) / np.arange(1, half + 1)

    # A second difference smears an edge over four rows, so two rows at the edge are compared with two well outside.
    rise = step_shares[depths] + step_shares[depths - 1] - step_shares[depths - 4] - step_shares[depths - 5]
    if rise.max() < _LEAST_RISE:
        return 0
    edge = int(depths[np.argmax(rise)])
    is_blurred = detail_outside[edge - 4] <= max(_BLURRED_SHARE * detail[edge + 3 :].mean(), _NO_DETAIL)
    return edge - 1 if is_blurred else 0


def _blurred_rows_by_faint_edge(luma: np.ndarray) -> int:
    """Count the rows of blurred fill where the picture is as plain as its fill, like grass, or is smeared by motion.

    Its edge is then a step of a grey level or two. That shows only beside the smoother rows just outside it, and at
    the same depth from the top and from the bottom.
    """
    half = len(luma) // 2
    depths = np.arange(max(half // 12, _OUTER_ROWS + 3), half - half // 8)
    if not len(depths):
        return 0
    row_detail = _row_means(_second_differences(cv2.blur(luma.astype(np.float32), (5, 1))).clip(max=8))
    sides = np.stack([row_detail[:half], row_detail[::-1][:half]])  # (2, half), each from its own border inward
    # For each candidate depth: the detail there, the most in a band just outside, and the mean of all outside.
    # The last two leave a gap of three rows, over which the edge itself is smeared.
    edge = (sides[:, depths] + sides[:, depths - 1]) / 2
    just_outside = sliding_window_view(sides, _OUTER_ROWS, axis=1).max(axis=2)[:, depths - _OUTER_ROWS - 3]
    all_outside = (np.cumsum(sides, axis=1) / np.arange(1, half + 1))[:, depths - 4]
    contrast = np.sqrt(np.prod(edge / (just_outside + 0.1), axis=0))  # the geometric mean over both sides
    contrast[all_outside.max(axis=0) > _MOST_FILL_DETAIL] = 0  # what lies outside is not blurred
    return int(depths[np.argmax(contrast)]) if contrast.max() > _FAINT_EDGE else 0
