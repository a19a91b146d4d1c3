"""A mask as COCO polygons."""

import cv2
import numpy as np

_TOLERANCE = 0.8  # pixels by which an outline may be simplified, which turns steps into slopes
_LEAST_SIMPLIFIED = 2500  # pixels within an outline. A smaller one follows its pixels exactly


def polygons_of(mask: np.ndarray) -> list[list[int]]:
    """Return a polygon for each part of a (height, width) mask, as x, y, x, y and so on.

    COCO takes the union of an object's polygons, and so has no holes. Each hole is therefore joined to its part's
    outline by a slit of no width.
    """
    mask = np.ascontiguousarray(mask, np.uint8)
    x, y, width, height = cv2.boundingRect(mask)
    # OpenCV's contours run through pixels' centres. On a mask of twice the size, those round to the pixels' corners.
    doubled = mask[y : y + height, x : x + width].repeat(2, axis=0).repeat(2, axis=1)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return []
    outlines = [_simplified((contour[:, 0] + 1) // 2) + np.array([x, y]) for contour in contours]
    parents = hierarchy[0, :, 3]
    polygons = []
    for part in np.flatnonzero(parents < 0):
        polygon = outlines[part]
        for hole in np.flatnonzero(parents == part):
            polygon = _with_hole(polygon, outlines[hole])
        polygons.append(polygon.ravel().tolist())
    return polygons


def _simplified(outline: np.ndarray) -> np.ndarray:
    """Return a closed outline of (n, 2) points without repeated ones, and with fewer if it is large."""
    outline = outline[(outline != np.roll(outline, 1, axis=0)).any(axis=1)]
    if cv2.contourArea(outline) < _LEAST_SIMPLIFIED:
        return outline
    return cv2.approxPolyDP(outline, _TOLERANCE, closed=True)[:, 0]


def _with_hole(polygon: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Return a polygon of (n, 2) points that goes from its point nearest to a hole, around that, and back."""
    from scipy.spatial import KDTree

    distances, nearest = KDTree(polygon).query(hole)
    entry = distances.argmin()
    junction = nearest[entry]
    return np.vstack([polygon[: junction + 1], hole[entry:], hole[: entry + 1], polygon[junction:]])
