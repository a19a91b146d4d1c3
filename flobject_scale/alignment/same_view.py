"""Whether two pictures show one view, such as a frame and its crop, and how one then lies in the other."""

import cv2
import numpy as np

from flobject_scale.alignment.affine import corners_of, mapped, shift, stretch
from flobject_scale.vision.picture import grey, scaled, within
from flobject_scale.vision.registration import GreyImage, register

_SIDE = 512  # the long side to which both pictures are shrunk
_TEMPLATE_SIDE = 20  # the geometric mean of a crop's sides while it is looked for
_CROP_SHARES = 0.9 ** np.arange(16)  # the sizes that are tried, as shares of the largest that fits
_CROP_CORRELATION = 0.8  # above which a place is registered
_POLISH_SIDE = 192
_POLISH_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-4)
_POLISH_CORRELATION = 0.9  # below which too much has moved for intensities to fit a map


def same_view(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    """Return the affine map from one picture's pixels to another's if they show one view, and else None.

    The view may be cropped, resized, tilted or mirrored.
    """
    small_first = grey(within(first, _SIDE))
    small_second = grey(within(second, _SIDE))
    to_first = stretch(small_first.shape, first.shape)
    to_second = stretch(small_second.shape, second.shape)
    plain_scale = to_first[0, 0] / to_second[0, 0]  # of the small pictures, if one original is a plain crop
    view = _registered(small_first, small_second)
    if view is None:
        view = _as_crop(small_first, small_second, plain_scale)
    if view is None and (backwards := _as_crop(small_second, small_first, 1 / plain_scale)) is not None:
        view = np.linalg.inv(backwards)
    if view is None:
        return None
    return to_second @ _polished(small_first, small_second, view) @ np.linalg.inv(to_first)


def shared_part(shape: tuple[int, ...], other_shape: tuple[int, ...], from_other: np.ndarray) -> tuple[slice, slice]:
    """Return the rows and columns of a picture that another one covers, under an affine map."""
    corners = mapped(from_other, corners_of(other_shape)) + 0.5
    left, top = np.rint(corners.min(axis=0)).clip(0, np.subtract(shape[1::-1], 1)).astype(int).tolist()
    right, bottom = np.rint(corners.max(axis=0)).clip((left + 1, top + 1), shape[1::-1]).astype(int).tolist()
    return slice(top, bottom), slice(left, right)


def _registered(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    """Return the map between two grey pictures at about one scale, if their detail agrees under one."""
    registration = register(GreyImage(second), GreyImage(first))
    if registration is None:
        return None
    return np.linalg.solve(_to_fractions(second.shape), registration.view @ _to_fractions(first.shape))


def _to_fractions(shape: tuple[int, ...]) -> np.ndarray:
    """Return the map from a picture's pixels to fractions of its width and height."""
    return np.diag([1 / shape[1], 1 / shape[0], 1]) @ shift(0.5, 0.5)


def _as_crop(part: np.ndarray, picture: np.ndarray, plain_scale: float) -> np.ndarray | None:
    """Return the map from a grey picture into another of which it is a crop, at any scale, or else None.

    Keypoints do not bridge a large change of scale. So template matching finds the place, and that is registered.
    `plain_scale` is tried too, however small it makes the crop.
    """
    largest = min(np.divide(picture.shape, part.shape))
    scales = [scale for scale in (plain_scale, *largest * _CROP_SHARES) if 0.05 * largest < scale <= largest]
    template = scaled(part, _TEMPLATE_SIDE / np.sqrt(part.size))
    picture_pyramid = [picture, *(scaled(picture, 0.5**level) for level in (1, 2, 3))]
    best_correlation = _CROP_CORRELATION
    best_map = None
    for scale in scales:
        width = picture.shape[1] * template.shape[1] / (part.shape[1] * scale)
        source = min(picture_pyramid, key=lambda level: (level.shape[1] < width, abs(level.shape[1] - width)))
        size = np.rint([width, width * picture.shape[0] / picture.shape[1]]).astype(int)
        small = cv2.resize(source, np.maximum(size, template.shape[::-1]).tolist(), interpolation=cv2.INTER_AREA)
        _, correlation, _, place = cv2.minMaxLoc(cv2.matchTemplate(small, template, cv2.TM_CCOEFF_NORMED))
        if correlation > best_correlation:
            best_correlation = correlation
            best_map = stretch(small.shape, picture.shape) @ shift(*place) @ stretch(part.shape, template.shape)
    if best_map is None:
        return None
    rows, columns = shared_part(picture.shape, part.shape, _polished(part, picture, best_map))
    into_crop = _registered(part, picture[rows, columns])
    return None if into_crop is None else shift(columns.start, rows.start) @ into_crop


def _polished(first: np.ndarray, second: np.ndarray, view: np.ndarray) -> np.ndarray:
    """Refine a map between grey pictures by enhanced correlation (Evangelidis and Psarakis, 2008), if they agree."""
    rows, columns = shared_part(first.shape, second.shape, np.linalg.inv(view))
    template = within(first[rows, columns], _POLISH_SIDE)
    to_first = shift(columns.start, rows.start) @ stretch(template.shape, first[rows, columns].shape)
    small_second = scaled(second, min(abs(np.linalg.det(view @ to_first)) ** -0.5, 1))
    to_second = stretch(small_second.shape, second.shape)
    guess = np.linalg.solve(to_second, view @ to_first)[:2].astype(np.float32)
    try:
        correlation, fitted = cv2.findTransformECC(template, small_second, guess, cv2.MOTION_AFFINE, _POLISH_CRITERIA)
    except cv2.error:
        return view
    if not correlation > _POLISH_CORRELATION:
        return view
    return to_second @ np.vstack([fitted, (0, 0, 1)]) @ np.linalg.inv(to_first)
