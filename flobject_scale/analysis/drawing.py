"""Pictures of results."""

import cv2
import numpy as np

from flobject_scale.analysis.analyzer import NO_TOPIC, Analysis
from flobject_scale.vision.picture import grey, resized

_LONG_SIDE = (480, 1280)


def at_viewing_size(picture: np.ndarray) -> np.ndarray:
    height, width = picture.shape[:2]
    scale = np.clip(max(height, width), *_LONG_SIDE) / max(height, width)
    return resized(picture, max(round(width * scale), 1), max(round(height * scale), 1))


def objectness_overlay(picture: np.ndarray, analysis: Analysis) -> np.ndarray:
    """The scene in dim grey, objects glowing, and a box around each."""
    shown = at_viewing_size(picture)
    strength = (2 * resized(analysis.objectness, shown.shape[1], shown.shape[0], cv2.INTER_LINEAR) - 0.4).clip(0, 1)
    heat = cv2.applyColorMap((strength * 255).astype(np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1]
    result = np.ascontiguousarray(0.5 * grey(shown)[..., None] + 0.5 * heat, np.uint8)
    for found in analysis.objects:
        x, y, width, height = np.rint(np.array(found.box) * shown.shape[1] / picture.shape[1]).astype(int).tolist()
        cv2.rectangle(result, (x, y), (x + width - 1, y + height - 1), (80, 255, 160), 2)
    return result


def topic_overlay(picture: np.ndarray, analysis: Analysis, is_object: np.ndarray) -> np.ndarray:
    """Object topics in warm colours, and scene topics in cool ones."""
    hues = np.empty(len(is_object))
    hues[is_object], hues[~is_object] = np.linspace(0, 26, is_object.sum()), np.linspace(55, 135, (~is_object).sum())
    swatches = np.dstack([hues, np.where(is_object, 255, 170), np.where(is_object, 255, 190)]).astype(np.uint8)
    palette = np.insert(cv2.cvtColor(swatches, cv2.COLOR_HSV2RGB)[0], len(hues) + 1 + NO_TOPIC, 0, axis=0)
    shown = at_viewing_size(picture)
    topics = resized(analysis.topics, shown.shape[1], shown.shape[0], cv2.INTER_NEAREST)
    return (0.5 * grey(shown)[..., None] + 0.5 * palette[topics]).astype(np.uint8)
