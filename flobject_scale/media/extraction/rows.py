"""One row of the frames table, from a picture and perhaps its partner."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import cv2
import numpy as np

from flobject_scale.media import jpeg
from flobject_scale.media.movements import region_boxes
from flobject_scale.settings import Extract
from flobject_scale.vision import flow as flows
from flobject_scale.vision.bars import content_box
from flobject_scale.vision.picture import Box, grey, is_blank, resized, working_size

_FLOW_STEP = 1 / 64  # in pixels; far below the flow's noise, and it halves the stored size
_DIM_RANGE = (
    48  # grey levels; a pair with fewer between its darkest and brightest is amplified before its flow is found
)
_MOST_GAIN = 6
_LEAST_REGION = 0.012  # the share of the cells of flow that a thing covers; rain gives smaller regions

Render = Callable[[int, int], np.ndarray]  # draws a picture at a given width and height


class View(NamedTuple):
    """How to make a working picture: render the whole frame at one size, crop a box, and resize that."""

    whole: tuple[int, int]  # the width and height to render at
    box: Box
    shape: tuple[int, int]  # the result's width and height

    @classmethod
    def within(cls, box: Box, width: float, height: float, size: int) -> "View":
        """Return the view of a box in a picture of that width and height, at the working size `size`."""
        across = box.right - box.left
        down = box.bottom - box.top
        shape = working_size(width * across, height * down, size)
        return cls((round(shape[0] / across), round(shape[1] / down)), box, shape)

    def of(self, render: Render) -> np.ndarray:
        """Make the working picture, from a function that renders the whole frame."""
        return resized(self.box.of(render(*self.whole)), *self.shape)


def working_still(picture: np.ndarray, settings: Extract) -> tuple[np.ndarray, View]:
    """Crop an image's black bars, and resize it to the working size. Return the result, and the view that made it."""
    render = still_render(picture)
    height, width = picture.shape[:2]
    uncropped = View.within(Box(), width, height, settings.size).of(render)
    box = content_box(uncropped) if settings.crop_bars else Box()
    view = View.within(box, width, height, settings.size)
    working = uncropped if box == Box() else view.of(render)
    return working, view


def still_render(picture: np.ndarray) -> Render:
    """Return a function that resizes this picture to a given width and height."""
    return lambda width, height: resized(picture, width, height)


def row_of(
    picture: np.ndarray,
    box: Box,
    partner: np.ndarray | None,
    gap: float | None,
    settings: Extract,
    luma: np.ndarray | None = None,
) -> dict[str, Any]:
    """Make a row of the frames table from an RGB working picture that was cropped from `box`.

    With a `partner`, the picture `gap` seconds later, the row also has flow and motion. The partner may be grey unless
    `settings.keep_pairs` stores it. A caller that renders the partner in grey passes the first picture, rendered the
    same way, as `luma`, so that the flow sees no false change of brightness.
    """
    image = jpeg.encode(picture, settings.quality)
    if luma is None:
        luma = grey(picture)
    row: dict[str, Any] = {
        "image": image,
        "width": picture.shape[1],
        "height": picture.shape[0],
        "crop": list(box),
        "blank": is_blank(luma),
        "moving": False,
    }
    if partner is None:
        return row | {"content_hash": content_hash(image)}
    row |= _motion_columns(*_amplified(luma, grey(partner)), box, gap, settings)
    row["moving"] &= not row["blank"]
    if settings.keep_pairs:
        row["next_image"] = jpeg.encode(partner, settings.quality)
    return row | {"content_hash": content_hash(image, row["flow"], row["motion"])}


def content_hash(image: bytes, *fields: np.ndarray) -> int:
    """Return a 64-bit hash of a JPEG with its flow and motion, if it has any: one picture can be in two pairs."""
    content = hashlib.blake2b(image, digest_size=8)
    for field in fields:
        content.update(field.tobytes())
    return int.from_bytes(content.digest(), signed=True)


def _amplified(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Raise the contrast of two grey pictures if they are dim, since flow and motion have limits in grey levels."""
    darkest, brightest, _, _ = cv2.minMaxLoc(first)
    if brightest - darkest >= _DIM_RANGE:
        return first, second
    gain = min(3 * _DIM_RANGE / (brightest - darkest + 1), _MOST_GAIN)
    offset = _DIM_RANGE - gain * darkest
    return cv2.addWeighted(first, gain, first, 0, offset), cv2.addWeighted(second, gain, second, 0, offset)


def _motion_columns(
    first: np.ndarray, second: np.ndarray, box: Box, gap: float | None, settings: Extract
) -> dict[str, Any]:
    """Return the columns of a pair of grey pictures: their flow, the camera's motion, and what moves on its own.

    `flow_boxes` is not stored. It has the regions that move, in fractions of the frame that `box` was cropped from.
    """
    # A search frames its query with this module, and should not wait for numba.
    from flobject_scale.vision.motion import is_moving, pair_motion
    from flobject_scale.vision.tracking import grid_flow

    columns: dict[str, Any] = {"gap": gap}
    if settings.keep_pairs or settings.flow == "accurate":
        dense = flows.dense_flow(first, second, accurate=settings.flow == "accurate")
        if settings.keep_pairs:
            columns["dense_flow"] = _rounded(dense)
        flow = _rounded(flows.on_grid(dense))
    else:
        flow = _rounded(grid_flow(first, second))
    measured = pair_motion(first, second, flow, gap)
    motion = _rounded(measured.field)
    regions = region_boxes(measured.is_fast, round(_LEAST_REGION * measured.is_fast.size))
    return columns | {
        "flow": flow,
        "camera": measured.camera,
        "motion": motion,
        "object_speed": measured.object_speed,
        "moving": is_moving(motion),
        "flow_boxes": np.reshape([box.inner(Box(*region)) for region in regions], (-1, 4)),
    }


def _rounded(flow: np.ndarray) -> np.ndarray:
    """Round a flow to multiples of `_FLOW_STEP`, so that it compresses better."""
    return np.rint(flow / _FLOW_STEP) * _FLOW_STEP
