"""Checking that a zone or a line is in the picture, so that a mistake in it does not read as "nothing happened"."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from flobject_scale.errors import UsageError
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.shown_size import shown_size

_VIDEOS_AT_ONCE = 32  # as a rule, the first is enough
_NAMED_SIZES = 3  # in a message


def require_zone_in_picture(catalogue: Catalogue, shots: pa.Table, zone: Sequence[float]) -> None:
    """Raise a `UsageError` unless a pixel's width and height of a zone are in the picture of one of some shots."""
    start = np.array(zone[:2], float)
    stop = start + zone[2:]

    def fits(size: tuple[int, int]) -> bool:
        return bool((np.minimum(stop, size) - np.maximum(start, 0)).round(6).min() >= 1)

    _require_fit(catalogue, shots, fits, "that zone has no whole pixel in the picture")


def require_line_in_picture(catalogue: Catalogue, shots: pa.Table, line: Sequence[float]) -> None:
    """Raise a `UsageError` unless a line is in the picture of one of some shots, and not only in its first pixel."""
    ends = np.reshape(line, (2, 2)).astype(float)
    across, down = ends[1] - ends[0]

    def fits(size: tuple[int, int]) -> bool:
        corners = np.array([(0, 0), (0, 1), (1, 0), (1, 1)]) * size
        sides = (corners - ends[0]) @ (down, -across)
        is_beside = (ends.max(axis=0) < 0).any() or (ends.min(axis=0) > size).any()
        return bool(ends.max() > 1 and not is_beside and sides.min() < 0 < sides.max())

    _require_fit(catalogue, shots, fits, "that line does not pass through the picture")


def _require_fit(catalogue: Catalogue, shots: pa.Table, fits: Callable[[tuple[int, int]], bool], fault: str) -> None:
    """Raise with that `fault` and the pictures' sizes, if there are shots and `fits` accepts none of their sizes."""
    videos = shots.group_by("source_id").aggregate([("frame_id", "min")])
    sizes: set[tuple[int, int]] = set()
    for batch in videos.to_batches(_VIDEOS_AT_ONCE):
        source_ids = batch["source_id"].to_pylist()
        sources = catalogue.sources.get_many(source_ids)
        frames = catalogue.frames(batch["frame_id_min"].to_pylist(), ["width", "height", "crop"])
        sizes |= {shown_size(sources[source_id], frame) for source_id, frame in zip(source_ids, frames, strict=True)}
        if any(map(fits, sizes)):
            return
    if sizes:
        named = ", ".join(f"{width}x{height}" for width, height in sorted(sizes, reverse=True)[:_NAMED_SIZES])
        others = " or less wide" if len(sizes) > _NAMED_SIZES else ""
        raise UsageError(f"{fault}, which is {named}{others}; give it in the source's pixels")
