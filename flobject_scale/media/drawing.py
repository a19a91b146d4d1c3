"""Pictures of results."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, Protocol

import cv2
import numpy as np

from flobject_scale.vision.picture import grey, resized, scaled

_LONG_SIDE = (480, 1280)
_HUES = (215, 30, 120, 0, 280, 58, 180, 325)  # in degrees; each is far from all before it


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


def at_viewing_size(picture: np.ndarray) -> np.ndarray:
    long_side = max(picture.shape[:2])
    return scaled(picture, np.clip(long_side, *_LONG_SIDE) / long_side)


def objectness_overlay(picture: np.ndarray, maps: Maps) -> np.ndarray:
    """Draw objectness as a heat map over the picture in grey, with a box around each object."""
    shown = at_viewing_size(picture)
    strength = resized(maps.objectness, shown.shape[1], shown.shape[0], cv2.INTER_LINEAR)
    heat = cv2.applyColorMap((strength * 255).astype(np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1]
    result = np.ascontiguousarray(0.5 * grey(shown)[..., None] + 0.5 * heat, np.uint8)
    for found in maps.objects:
        x, y, width, height = np.rint(np.array(found.box) * shown.shape[1] / picture.shape[1]).astype(int).tolist()
        cv2.rectangle(result, (x, y), (x + width - 1, y + height - 1), (80, 255, 160), 2)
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
    return [cv2.approxPolyDP(each, 0.8, True) for each in contours]


def topic_overlay(picture: np.ndarray, maps: Maps, is_object: np.ndarray) -> np.ndarray:
    """Draw object topics in warm colours, and scene topics in cool ones."""
    hues = np.empty(len(is_object))
    hues[is_object], hues[~is_object] = np.linspace(0, 26, is_object.sum()), np.linspace(55, 135, (~is_object).sum())
    swatches = np.dstack([hues, np.where(is_object, 255, 170), np.where(is_object, 255, 190)]).astype(np.uint8)
    palette = np.vstack([cv2.cvtColor(swatches, cv2.COLOR_HSV2RGB)[0], [0, 0, 0]])  # the last is for -1, on bars
    shown = at_viewing_size(picture)
    topics = resized(maps.topics, shown.shape[1], shown.shape[0], cv2.INTER_NEAREST)
    return (0.5 * grey(shown)[..., None] + 0.5 * palette[topics]).astype(np.uint8)


def flow_colours(flow: np.ndarray) -> np.ndarray:
    """Colour-code a flow. Hue is direction (red to the right, then clockwise through yellow), and white is at rest."""
    speed, angle = cv2.cartToPolar(*cv2.split(flow), angleInDegrees=True)
    step = max(speed.shape) // _LONG_SIDE[1] + 1
    saturation = (speed / max(float(np.quantile(speed[::step, ::step], 0.99)), 1)).clip(0, 1)
    return cv2.convertScaleAbs(
        cv2.cvtColor(cv2.merge([angle, saturation, np.ones_like(speed)]), cv2.COLOR_HSV2RGB), alpha=255
    )


def arrows(picture: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Draw a flow as arrows. The fastest are as long as they are apart, unless nothing moves by much."""
    shown = (0.65 * at_viewing_size(picture)).astype(np.uint8)
    spacing = max(shown.shape[:2]) // 32
    columns, rows = (max(side // spacing, 1) for side in shown.shape[1::-1])
    vectors = resized(flow, columns, rows, cv2.INTER_AREA) * (240 / min(picture.shape[:2]))
    vectors *= 1.2 * spacing / max(float(np.quantile(np.linalg.norm(vectors, axis=2), 0.99)), 1.5)
    for row, column in np.ndindex(rows, columns):
        if np.hypot(*vectors[row, column]) >= spacing / 6:
            tail = np.array([(column + 0.5) / columns, (row + 0.5) / rows]) * shown.shape[1::-1]
            ends = (np.rint(16 * point).astype(int).tolist() for point in (tail, tail + vectors[row, column]))
            cv2.arrowedLine(shown, *ends, (255, 230, 40), 1 + spacing // 20, cv2.LINE_AA, shift=4, tipLength=0.3)
    return shown


def class_overlay(picture: np.ndarray, classes: np.ndarray, names: Mapping[int, str]) -> np.ndarray:
    """Tint each class's pixels, and write its name in its largest region."""
    result, legend = tinted(picture, classes, names)
    classes = resized(classes, result.shape[1], result.shape[0], cv2.INTER_NEAREST_EXACT)
    for class_id in legend:
        if (is_own := classes == class_id).mean() > 0.003:
            depth = cv2.distanceTransform(np.pad(is_own, 1).view(np.uint8), cv2.DIST_L2, 3)
            y, x = np.unravel_index(depth.argmax(), depth.shape)
            _write(result, names[class_id], int(x), int(y), is_centred=True)
    return result


def tinted(picture: np.ndarray, classes: np.ndarray, known: Container[int]) -> tuple[np.ndarray, dict[int, list[int]]]:
    """Tint the pixels of the known classes, and return each one's colour too. The largest get the most distinct."""
    shown, counts = at_viewing_size(picture), np.bincount(classes.ravel())
    ids = sorted((each for each in np.flatnonzero(counts).tolist() if each in known), key=lambda each: -counts[each])
    palette = np.zeros((len(counts), 4), np.float32)
    palette[ids] = np.column_stack([_colours(len(ids)), np.full(len(ids), 0.55)])
    tints = palette[resized(classes, shown.shape[1], shown.shape[0], cv2.INTER_NEAREST_EXACT)]
    result = (shown + tints[..., 3:] * (tints[..., :3] - shown)).astype(np.uint8)
    return result, dict(zip(ids, _colours(len(ids)).tolist(), strict=True))


def box_overlay(picture: np.ndarray, boxes: Sequence[tuple[str, int, Sequence[float]]]) -> np.ndarray:
    """Draw boxes, each given as a caption, a class id, and (x, y, width, height)."""
    result, ids = at_viewing_size(picture).copy(), dict.fromkeys(class_id for _, class_id, _ in boxes)
    colours = dict(zip(ids, _colours(len(ids)).tolist(), strict=True))
    for caption, class_id, box in reversed(boxes):
        x, y, width, height = np.rint(np.array(box) * result.shape[1] / picture.shape[1]).astype(int).tolist()
        cv2.rectangle(result, (x, y), (x + width - 1, y + height - 1), colours[class_id], 2)
        _write(result, caption, x + 2, y + 2)
    return result


def _colours(count: int) -> np.ndarray:
    """Return so many colours: strong hues, then the same ones pale, and then dark."""
    rounds, places = np.divmod(np.arange(count + 1), len(_HUES))
    swatches = np.dstack([np.take(_HUES, places) / 2, *np.take([(235, 255), (100, 255), (255, 130)], rounds % 3, 0).T])
    return cv2.cvtColor(swatches.astype(np.uint8), cv2.COLOR_HSV2RGB)[0, :count]


def _write(picture: np.ndarray, text: str, x: int, y: int, *, is_centred: bool = False) -> None:
    """Write from a corner or around a middle, at a size that suits the picture."""
    font, size = cv2.FontFace("sans"), max(max(picture.shape[:2]) // 48, 13)
    left, top, width, height = cv2.getTextSize((0, 0), text, (0, 0), font, size)
    x, y = (
        max(min(at - is_centred * side // 2, room - side - 2), 2)
        for at, side, room in zip((x, y), (width, height), picture.shape[1::-1], strict=True)
    )
    picture[y - 2 : y + height + 2, x - 2 : x + width + 2] //= 3
    cv2.putText(picture, text, (x - left, y - top), (255, 255, 255), font, size)
