"""The picture inside a screenshot: on a page or within borders, or over a blurred copy of itself."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flobject_scale.vision.picture import Box, grey, scaled

_SIDE = 400  # the short one, at which edges are looked for
_AREAS = (0.04, 0.93)  # of the whole
_ASPECTS = (0.4, 2.8)
_PAPER_NOISE, _LEAST_PAPER = 6, 0.06
_FILLED = 0.8
_STEP = 3  # grey levels
_BLURRED = 0.35  # of the detail inside
_OUTER_ROWS = 9  # enough to hold an edge of the codec's blocks
_SMOOTH = 1.6  # the mean second difference of a fill, in grey levels
_FAINT_EDGE = 2  # times that of the rows just outside


def inset_boxes(picture: np.ndarray) -> list[Box]:
    """Return the boxes in which a photograph may lie, if the picture has other things around one."""
    small = scaled(picture, min(_SIDE / min(picture.shape[:2]), 4 * _SIDE / max(picture.shape[:2]), 1))
    rows, columns = small.shape[:2]
    found = (_over_blur(grey(small)), _on_paper(small)) if min(rows, columns) >= 48 else ()
    return [
        _snapped(
            picture,
            Box(left / columns, top / rows, (left + width) / columns, (top + height) / rows),
            len(picture) / rows,
        )
        for left, top, width, height in filter(None, found)
        if _AREAS[0] < width * height / (rows * columns) < _AREAS[1] and _ASPECTS[0] < width / height < _ASPECTS[1]
    ]


def _snapped(picture: np.ndarray, box: Box, scale: float) -> Box:
    """Move each side to just inside the sharpest step near it. A line of the page would change a descriptor much."""
    rows, columns, reach = *box.slices(picture.shape), round(3 * scale)

    def side(lines: np.ndarray, place: int, inward: int) -> float:
        if not reach < place < len(lines) - reach:
            return place / len(lines)
        near = lines[place - reach : place + reach + 1].astype(np.int16)
        steps = np.abs(np.diff(near, axis=0)).clip(max=40).reshape(2 * reach, -1).mean(axis=1)
        edges = np.flatnonzero(steps > 0.75 * steps.max()) if steps.any() else [reach - 1]
        return int(place - reach + 1 + edges[-1 if inward > 0 else 0]) / len(lines)

    across, down = picture[rows].swapaxes(0, 1), picture[:, columns]
    return Box(
        side(across, columns.start, 1),
        side(down, rows.start, 1),
        side(across, columns.stop, -1),
        side(down, rows.stop, -1),
    )


def _on_paper(picture: np.ndarray) -> tuple[int, int, int, int] | None:
    """Find the largest solid rectangle that has none of the colours of which the page's plain areas are."""
    edges = cv2.morphologyEx(grey(picture), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    plain = picture[::3, ::3][edges[::3, ::3] <= 1].reshape(-1, picture.shape[2] if picture.ndim == 3 else 1)
    if len(plain) < _LEAST_PAPER * edges[::3, ::3].size:
        return None
    codes = (plain >> 2).astype(np.int64) @ (64 ** np.arange(plain.shape[1]))
    kinds, counts = np.unique(codes, return_counts=True)
    best = None
    is_paper = np.zeros(edges.shape, np.uint8)
    for rank in np.argsort(-counts)[:3]:
        if counts[rank] < _LEAST_PAPER / 2 * edges[::3, ::3].size:
            break
        colour = plain[codes == kinds[rank]].mean(axis=0)
        is_paper |= cv2.inRange(picture, colour - _PAPER_NOISE, colour + _PAPER_NOISE)
        # A further colour may be the picture's own sky, so it counts only if a rectangle is left.
        best = _solid_rectangle(is_paper == 0, best) or best
    return best


def _solid_rectangle(is_ink: np.ndarray, within: tuple[int, int, int, int] | None) -> tuple[int, int, int, int] | None:
    side = max(min(is_ink.shape) // 20, 3) | 1  # what is thinner is writing
    solid = cv2.morphologyEx(cv2.medianBlur(is_ink.view(np.uint8), 3), cv2.MORPH_OPEN, np.ones((side, side), np.uint8))
    count, labels, boxes, _ = cv2.connectedComponentsWithStats(solid)
    if count < 2:
        return None
    largest = 1 + int(np.argmax(boxes[1:, 4]))
    left, top, width, height, _ = boxes[largest].tolist()
    own = labels[top : top + height, left : left + width] == largest
    rows, columns = (np.flatnonzero(share > share.max() / 3) for share in (own.mean(axis=1), own.mean(axis=0)))
    own = own[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    straight = sorted(line.mean() for line in (own[1], own[-2], own[:, 1], own[:, -2]))
    is_smaller = within is not None and own.size < 0.9 * within[2] * within[3]
    if (
        own.mean() < (0.97 if is_smaller else _FILLED - 0.2)
        or straight[0 if is_smaller else 1] < 0.6 + 0.35 * is_smaller
    ):
        return None
    return left + int(columns[0]), top + int(rows[0]), own.shape[1], own.shape[0]


def _over_blur(luma: np.ndarray) -> tuple[int, int, int, int] | None:
    """Find the centred rectangle at whose straight edges the blur ends."""
    height, width = luma.shape
    top = _blur_depth(luma[:, width // 4 : -width // 4])
    left = _blur_depth(luma[max(top, height // 4) : -max(top, height // 4)].T)
    top = top or _faint_blur_depth(luma[:, width // 8 : -width // 8])
    left = left or _faint_blur_depth(luma[height // 8 : -height // 8].T)
    return (left, top, width - 2 * left, height - 2 * top) if top or left else None


def _blur_depth(luma: np.ndarray) -> int:
    """Count the blurred rows at the top, if as many at the bottom are."""
    values = luma.astype(np.float32)
    bends = np.abs(values[:-4] - 2 * values[2:-2] + values[4:])  # a step shows here, and a slope does not
    steps, detail = (np.pad(each.mean(axis=1), 2, "edge") for each in (bends > _STEP, bends.clip(max=4 * _STEP)))
    half = len(luma) // 2
    steps, detail = (steps + steps[::-1])[:half] / 2, np.maximum(detail, detail[::-1])[:half]
    outside = np.cumsum(detail) / np.arange(1, half + 1)
    depths = np.arange(max(half // 12, 8), half - half // 8)
    rise = steps[depths] + steps[depths - 1] - steps[depths - 4] - steps[depths - 5]
    if not len(depths) or rise.max() < 0.9:
        return 0
    near = int(depths[np.argmax(rise)])
    return near - 1 if outside[near - 4] <= max(_BLURRED * detail[near + 3 :].mean(), 0.5) else 0


def _faint_blur_depth(luma: np.ndarray) -> int:
    """Count the blurred rows where the picture is as plain as its fill, like grass, or is smeared by motion.

    Its edge is then a step of a grey level or two. That shows only beside the smoother rows just outside it, and at
    the same depth from the top and from the bottom.
    """
    half = len(luma) // 2
    depths = np.arange(max(half // 12, _OUTER_ROWS + 3), half - half // 8)
    if not len(depths):
        return 0
    values = cv2.blur(luma.astype(np.float32), (5, 1))
    bends = np.abs(values[:-4] - 2 * values[2:-2] + values[4:]).clip(max=8)
    rows = np.pad(bends.mean(axis=1), 2, "edge")
    sides = np.stack([rows[:half], rows[::-1][:half]])  # (2, half), each from its own border inward
    edge = (sides[:, depths] + sides[:, depths - 1]) / 2
    just_outside = sliding_window_view(sides, _OUTER_ROWS, axis=1).max(axis=2)[:, depths - _OUTER_ROWS - 3]
    all_outside = (np.cumsum(sides, axis=1) / np.arange(1, half + 1))[:, depths - 4]
    contrast = np.sqrt(np.prod(edge / (just_outside + 0.1), axis=0))
    contrast[all_outside.max(axis=0) > _SMOOTH] = 0
    return int(depths[np.argmax(contrast)]) if contrast.max() > _FAINT_EDGE else 0
