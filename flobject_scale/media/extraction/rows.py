"""One row of the frames table, from a picture and perhaps its partner."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flobject_scale.media import jpeg
from flobject_scale.settings import Extract
from flobject_scale.vision import flow as flows
from flobject_scale.vision.bars import content_box
from flobject_scale.vision.picture import Box, grey, is_blank, resized, working_shape

_FLOW_STEP = 1 / 64  # in pixels; far below the flow's noise, and it halves the stored size

Render = Callable[[int, int], np.ndarray]  # draws a picture at a given width and height


class View(NamedTuple):
    """How to get the working picture: draw the whole at one size, then take a box of it at another."""

    whole: tuple[int, int]
    box: Box
    shape: tuple[int, int]

    @classmethod
    def within(cls, box: Box, width: float, height: float, size: int) -> "View":
        """Return the view of a box in a picture of that width and height."""
        across, down = box.right - box.left, box.bottom - box.top
        shape = working_shape(width * across, height * down, size)
        return cls((round(shape[0] / across), round(shape[1] / down)), box, shape)

    def of(self, render: Render) -> np.ndarray:
        return resized(self.box.of(render(*self.whole)), *self.shape)


def working_still(picture: np.ndarray, settings: Extract) -> tuple[np.ndarray, View]:
    render, (height, width) = still_render(picture), picture.shape[:2]
    whole = View.within(Box(), width, height, settings.size).of(render)
    view = View.within(content_box(whole) if settings.crop_bars else Box(), width, height, settings.size)
    return whole if view.box == Box() else view.of(render), view


def still_render(picture: np.ndarray) -> Render:
    return lambda width, height: resized(picture, width, height)


def row_of(
    picture: np.ndarray,
    box: Box,
    partner: np.ndarray | None,
    gap: float | None,
    settings: Extract,
    luma: np.ndarray | None = None,
) -> dict[str, Any]:
    """Return the row. The partner may be grey unless it is to be kept; `luma` is the picture drawn in the same way."""
    image, luma = jpeg.encode(picture, settings.quality), grey(picture) if luma is None else luma
    blank = is_blank(luma)
    row = {"image": image, "width": picture.shape[1], "height": picture.shape[0], "crop": list(box)}
    row |= {"blank": blank, "moving": False}
    if partner is not None:
        row |= _motion_columns(luma, grey(partner), gap, settings)
        row["moving"] &= not blank
        if settings.keep_pairs:
            row["next_image"] = jpeg.encode(partner, settings.quality)
    fields = () if partner is None else (row["flow"], row["motion"])
    return row | {"content_hash": content_hash(image, *fields)}


def content_hash(image: bytes, *fields: np.ndarray) -> int:
    """Return the hash of a picture with its flow and motion, if it has any: one picture can be in two pairs."""
    content = hashlib.blake2b(image, digest_size=8)
    for field in fields:
        content.update(field.tobytes())
    return int.from_bytes(content.digest(), signed=True)


def _motion_columns(first: np.ndarray, second: np.ndarray, gap: float | None, settings: Extract) -> dict[str, Any]:
    # A search frames its query with this module, and should not wait for numba.
    from flobject_scale.vision.fitting import camera_motion
    from flobject_scale.vision.motion import independent_motion, is_moving
    from flobject_scale.vision.tracking import grid_flow

    columns: dict[str, Any] = {"gap": gap}
    if settings.keep_pairs or settings.flow == "accurate":
        dense = flows.dense_flow(first, second, accurate=settings.flow == "accurate")
        columns |= {"dense_flow": _rounded(dense)} if settings.keep_pairs else {}
        flow = _rounded(flows.on_grid(dense))
    else:
        flow = _rounded(grid_flow(first, second))
    camera = camera_motion(flow)
    motion = _rounded(independent_motion(first, second, flow, camera, gap))
    return columns | {"flow": flow, "camera": camera, "motion": motion, "moving": is_moving(motion)}


def _rounded(flow: np.ndarray) -> np.ndarray:
    return np.rint(flow / _FLOW_STEP) * _FLOW_STEP
