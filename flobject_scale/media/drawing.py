"""Pictures of results."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np

from flobject_scale.vision.picture import grey, resized, scaled

_LEAST_LONG_SIDE = 480
_MOST_LONG_SIDE = 1280
_HUES = (215, 30, 120, 0, 280, 58, 180, 325)  # in degrees; each is far from all before it
_SHADES = ((235, 255), (100, 255), (255, 130))  # the saturation and value of strong, pale and dark colours
_GREEN = (80, 255, 160)
_YELLOW = (255, 230, 40)
_WHITE = (255, 255, 255)
_TINT_OPACITY = 0.55
_TRACK_OPACITY = 0.35
_LEAST_NAMED = 0.003  # the share of a picture that a class must cover to have its name written
_SUBPIXEL_BITS = 4  # of the ends of arrows
_BRIGHTNESS_UNDER_ARROWS = 0.65
_ARROWS_ALONG_LONG_SIDE = 24
_LONGEST_ARROW = 0.9  # times the arrows' spacing
_LONGEST_OBJECT_ARROW = 0.2  # of the long side
_MOST_DRAWN_GROWTH = 0.4  # of an object's sides
_BAND_ROWS = 16
_TOP_QUANTILE = 0.99  # of a flow's speeds, which is drawn at full strength
_LEAST_TOP_SPEED = 1.5 / 240  # of the short side, per 1/25 s; arrows of a slower flow stay short


class Maps(Protocol):
    """Objectness, topics and instances on a picture's pixels, and objects that each have a `box`."""

    @property
    def objectness(self) -> np.ndarray: ...
    @property
    def topics(self) -> np.ndarray: ...
    @property
    def instances(self) -> np.ndarray: ...
    @property
    def objects(self) -> Sequence[Any]: ...


class Arrow(NamedTuple):
    """How an object moves in 1/25 s."""

    mask: np.ndarray  # (height, width) bool
    velocity: np.ndarray  # (2,) x and y pixels
    growth: float  # the share by which its sides grow


def at_viewing_size(picture: np.ndarray) -> np.ndarray:
    """Scale a picture up or down, if need be, so that its long side is between 480 and 1,280 pixels."""
    long_side = max(picture.shape[:2])
    return scaled(picture, np.clip(long_side, _LEAST_LONG_SIDE, _MOST_LONG_SIDE) / long_side)


def objectness_overlay(picture: np.ndarray, maps: Maps) -> np.ndarray:
    """Draw objectness as a heat map over the picture in grey, with a box around each object."""
    shown = at_viewing_size(picture)
    strength = resized(maps.objectness, shown.shape[1], shown.shape[0], cv2.INTER_LINEAR)
    heat = cv2.applyColorMap((strength * 255).astype(np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1]
    result = np.ascontiguousarray(0.5 * grey(shown)[..., None] + 0.5 * heat, np.uint8)
    for instance in maps.objects:
        _draw_box(result, instance.box, picture.shape[1], _GREEN)
    return result


def objects_overlay(picture: np.ndarray, maps: Maps) -> np.ndarray:
    """Dim all but the objects, and outline each in a colour of its own."""
    shown = at_viewing_size(picture)
    instances = resized(maps.instances, shown.shape[1], shown.shape[0], cv2.INTER_NEAREST_EXACT)
    result = np.where(instances[..., None] > 0, shown, grey(shown)[..., None] // 3)
    for number, colour in enumerate(_colours(len(maps.objects)).tolist(), 1):
        cv2.drawContours(result, outlines(instances == number), -1, colour, 2, cv2.LINE_AA)
    return result


def outlines(mask: np.ndarray) -> list[np.ndarray]:
    """Return the polygons around a mask and its holes, to within a pixel."""
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return [cv2.approxPolyDP(contour, 0.8, True) for contour in contours]


def topic_overlay(picture: np.ndarray, maps: Maps, is_object: np.ndarray) -> np.ndarray:
    """Draw object topics in warm colours, and scene topics in cool ones. `is_object` has a flag for each topic."""
    hues = np.empty(len(is_object))
    hues[is_object] = np.linspace(0, 26, is_object.sum())  # red to yellow, in OpenCV's half degrees
    hues[~is_object] = np.linspace(55, 135, (~is_object).sum())  # green to violet
    saturations = np.where(is_object, 255, 170)  # the scene's colours are paler and darker
    values = np.where(is_object, 255, 190)
    swatches = np.dstack([hues, saturations, values]).astype(np.uint8)
    palette = np.vstack([cv2.cvtColor(swatches, cv2.COLOR_HSV2RGB)[0], [0, 0, 0]])  # topic -1, on black bars, is black
    shown = at_viewing_size(picture)
    topics = resized(maps.topics, shown.shape[1], shown.shape[0], cv2.INTER_NEAREST)
    return (0.5 * grey(shown)[..., None] + 0.5 * palette[topics]).astype(np.uint8)


def flow_colours(flow: np.ndarray) -> np.ndarray:
    """Colour-code a flow. Hue is direction (red to the right, then clockwise through yellow), and white is at rest."""
    step = max(flow.shape) // _MOST_LONG_SIDE + 1  # a sample of a large flow is enough to find its top speed
    top_speed = max(float(np.quantile(np.linalg.norm(flow[::step, ::step], axis=2), _TOP_QUANTILE)), 1)
    colours = np.empty((*flow.shape[:2], 3), np.uint8)
    for top in range(0, len(flow), _BAND_ROWS):  # a band stays in the cache
        speed, angle = cv2.cartToPolar(*cv2.split(flow[top : top + _BAND_ROWS]), angleInDegrees=True)
        hsv = cv2.merge([angle, (speed / top_speed).clip(0, 1), np.ones_like(speed)])
        colours[top : top + _BAND_ROWS] = cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), alpha=255)
    return colours


def motion_overlay(picture: np.ndarray, flow: np.ndarray, objects: Sequence[Arrow]) -> np.ndarray:
    """Draw each moving object's outline and arrow, and around them a grid of thin arrows for the flow of the rest.

    Everything is on the pixels of the picture, which is not resized. Each kind of arrow has its own scale, on which
    the fastest has a fixed length, unless nothing of that kind moves by much.
    """
    is_object = np.any([np.zeros(picture.shape[:2], bool), *(arrow.mask for arrow in objects)], axis=0)
    result = np.where(is_object[..., None], picture, cv2.convertScaleAbs(picture, alpha=_BRIGHTNESS_UNDER_ARROWS))
    least_top_speed = _LEAST_TOP_SPEED * min(picture.shape[:2])
    _draw_arrow_grid(result, flow, ~is_object, least_top_speed)

    long_side = max(picture.shape[:2])
    thickness = max(long_side // 200, 2)
    top_speed = max([least_top_speed, *(float(np.hypot(*arrow.velocity)) for arrow in objects)])
    frames = _LONGEST_OBJECT_ARROW * long_side / top_speed  # of motion, that an arrow shows
    for arrow, colour in zip(objects, _colours(len(objects)).tolist(), strict=True):
        cv2.drawContours(result, outlines(arrow.mask), -1, colour, thickness // 2 + 1, cv2.LINE_AA)
    for arrow in objects:
        x, y, width, height = cv2.boundingRect(arrow.mask.view(np.uint8))
        centre = np.array([x + width / 2, y + height / 2])
        corners = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]]) * (width / 2, height / 2)
        growth = np.clip(frames * arrow.growth, -_MOST_DRAWN_GROWTH, _MOST_DRAWN_GROWTH)
        strokes = [(centre + (0.8 - growth / 2) * corner, growth * corner, thickness // 2) for corner in corners]
        for tail, vector, weight in [*strokes, (centre, frames * arrow.velocity, thickness)]:
            if np.hypot(*vector) >= 4 * thickness:
                _draw_arrow(result, tail, vector, (0, 0, 0), weight + 3)
                _draw_arrow(result, tail, vector, _YELLOW, weight)
    return result


def _draw_arrow_grid(picture: np.ndarray, flow: np.ndarray, is_wanted: np.ndarray, least_top_speed: float) -> None:
    """Draw a flow as a grid of arrows that start on a mask. The fastest are about as long as they are apart."""
    spacing = max(picture.shape[:2]) // _ARROWS_ALONG_LONG_SIDE
    columns, rows = (max(side // spacing, 1) for side in picture.shape[1::-1])
    vectors = resized(flow, columns, rows, cv2.INTER_AREA)
    top_speed = max(float(np.quantile(np.linalg.norm(vectors, axis=2), _TOP_QUANTILE)), least_top_speed)
    vectors = vectors * (_LONGEST_ARROW * spacing / top_speed)
    for row, column in np.ndindex(rows, columns):
        tail = np.array([(column + 0.5) / columns, (row + 0.5) / rows]) * picture.shape[1::-1]
        if np.hypot(*vectors[row, column]) >= spacing / 6 and is_wanted[int(tail[1]), int(tail[0])]:
            _draw_arrow(picture, tail, vectors[row, column], _WHITE, 1 + spacing // 40)


def _draw_arrow(picture: np.ndarray, tail: np.ndarray, vector: np.ndarray, colour: Sequence[int], weight: int) -> None:
    ends = (np.rint(2**_SUBPIXEL_BITS * point).astype(int).tolist() for point in (tail, tail + vector))
    cv2.arrowedLine(picture, *ends, colour, weight, cv2.LINE_AA, shift=_SUBPIXEL_BITS, tipLength=0.3)


def class_overlay(picture: np.ndarray, classes: np.ndarray, names: Mapping[int, str]) -> np.ndarray:
    """Tint each class's pixels, and write its name at the point that lies deepest inside them."""
    result, legend = tinted(picture, classes, names)
    classes = resized(classes, result.shape[1], result.shape[0], cv2.INTER_NEAREST_EXACT)
    for class_id in legend:
        is_of_class = classes == class_id
        if is_of_class.mean() > _LEAST_NAMED:
            depth = cv2.distanceTransform(np.pad(is_of_class, 1).view(np.uint8), cv2.DIST_L2, 3)
            y, x = np.unravel_index(depth.argmax(), depth.shape)
            _write(result, names[class_id], int(x), int(y), is_centred=True)
    return result


def tinted(picture: np.ndarray, classes: np.ndarray, known: Container[int]) -> tuple[np.ndarray, dict[int, list[int]]]:
    """Tint the pixels of the `known` classes. Return the picture, and the RGB colour of each such class in it.

    `classes` is a (height, width) map of ids. Those with the most pixels get the most distinct colours.
    """
    shown = at_viewing_size(picture)
    counts = np.bincount(classes.ravel())
    ids = [class_id for class_id in np.flatnonzero(counts).tolist() if class_id in known]
    ids.sort(key=lambda class_id: -counts[class_id])
    colours = _colours(len(ids))
    palette = np.zeros((len(counts), 4), np.float32)  # RGB and opacity
    palette[ids] = np.column_stack([colours, np.full(len(ids), _TINT_OPACITY)])
    tints = palette[resized(classes, shown.shape[1], shown.shape[0], cv2.INTER_NEAREST_EXACT)]
    result = (shown + tints[..., 3:] * (tints[..., :3] - shown)).astype(np.uint8)
    return result, dict(zip(ids, colours.tolist(), strict=True))


def box_overlay(picture: np.ndarray, boxes: Sequence[tuple[str, int, Sequence[float]]]) -> np.ndarray:
    """Draw boxes, each given as a caption, a class id, and (x, y, width, height). The first ends up on top."""
    result = at_viewing_size(picture).copy()
    ids = dict.fromkeys(class_id for _, class_id, _ in boxes)
    colours = dict(zip(ids, _colours(len(ids)).tolist(), strict=True))
    for caption, class_id, box in reversed(boxes):
        x, y = _draw_box(result, box, picture.shape[1], colours[class_id])
        _write(result, caption, x + 2, y + 2)
    return result


def tracks_overlay(
    picture: np.ndarray,
    masks: Mapping[int, tuple[tuple[slice, slice], np.ndarray]],
    boxes: Mapping[int, Sequence[float]],
) -> np.ndarray:
    """Tint and outline each track's mask in a colour that follows from its id, and write the id above it.

    `masks` has, by id, a window of the picture and the boolean mask inside it. A track that has no mask is drawn as
    its box: x, y, width and height.
    """
    result = picture.copy()
    palette = _colours(2 * len(_HUES))  # the dark ones would not show
    thickness = max(round(max(picture.shape[:2]) / 640), 1)
    for number, (window, mask) in masks.items():
        colour = palette[(number - 1) % len(palette)]
        part = result[window]
        part[mask] = (1 - _TRACK_OPACITY) * part[mask] + _TRACK_OPACITY * colour
        corner = (window[1].start, window[0].start)
        cv2.drawContours(result, outlines(mask), -1, colour.tolist(), thickness, cv2.LINE_AA, offset=corner)
    windows = {number: window for number, (window, _) in masks.items()}
    for number in sorted(boxes.keys() - masks.keys()):
        x, y = _draw_box(result, boxes[number], picture.shape[1], palette[(number - 1) % len(palette)].tolist())
        windows[number] = np.s_[y:, x : x + round(boxes[number][2])]
    for number, (rows, columns) in windows.items():
        middle = (columns.start + columns.stop) // 2
        _write(result, str(number), middle, rows.start - _text_size(result) // 2, is_centred=True)
    return result


def _draw_box(shown: np.ndarray, box: Sequence[float], original_width: int, colour: Sequence[int]) -> tuple[int, int]:
    """Draw the original's (x, y, width, height) on its resized picture, and return the top left corner there."""
    x, y, width, height = np.rint(np.array(box) * shown.shape[1] / original_width).astype(int).tolist()
    cv2.rectangle(shown, (x, y), (x + width - 1, y + height - 1), colour, 2)
    return x, y


def _colours(count: int) -> np.ndarray:
    """Return (count, 3) distinct RGB colours: strong hues, then the same ones pale, and then dark."""
    numbers = np.arange(count + 1)  # one extra, as OpenCV refuses an empty picture
    shade_numbers, hue_numbers = np.divmod(numbers, len(_HUES))
    hues = np.take(_HUES, hue_numbers) / 2  # OpenCV counts half degrees
    saturations, values = np.take(_SHADES, shade_numbers % len(_SHADES), axis=0).T
    swatches = np.dstack([hues, saturations, values]).astype(np.uint8)
    return cv2.cvtColor(swatches, cv2.COLOR_HSV2RGB)[0, :count]


def _write(picture: np.ndarray, text: str, x: int, y: int, *, is_centred: bool = False) -> None:
    """Write white text on a darkened patch, with its top left or its centre at (x, y), but inside the picture."""
    font = cv2.FontFace("sans")
    size = _text_size(picture)
    left, top, width, height = cv2.getTextSize((0, 0), text, (0, 0), font, size)
    if is_centred:
        x -= width // 2
        y -= height // 2
    x = max(min(x, picture.shape[1] - width - 2), 2)
    y = max(min(y, picture.shape[0] - height - 2), 2)
    picture[y - 2 : y + height + 2, x - 2 : x + width + 2] //= 3
    cv2.putText(picture, text, (x - left, y - top), (255, 255, 255), font, size)


def _text_size(picture: np.ndarray) -> int:
    """Return the height in pixels of the text that is written on a picture."""
    return max(max(picture.shape[:2]) // 48, 13)
