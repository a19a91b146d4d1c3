"""The report's pictures of discovered objects."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from pycocotools import mask as rle

from flobject_scale.errors import NotFoundError
from flobject_scale.media import jpeg
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.objects.groups import Group, list_groups
from flobject_scale.report.gallery import spread
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import source_id_of
from flobject_scale.store.object_tables import objects_in
from flobject_scale.vision.picture import scaled

_FILES, _GROUPS, _OBJECTS = 16, 40, 10  # the most that are read or shown
_SIDE, _GAP = 96, 4


def cut_outs(catalogue: Catalogue) -> list[tuple[Group, np.ndarray]]:
    """Return the largest groups that are not hidden, each with a strip of its best objects from various sources."""
    groups = [group for group in list_groups(catalogue) if not group.hidden][:_GROUPS]
    files, members = spread(catalogue.state.of_kind("objects"), _FILES), defaultdict(list)
    for table in objects_in(catalogue, ["frame_id", "box", "mask"], LIKELY_SCORE, files):
        for row in table.to_pylist():
            members[row["group"]].append(row)
    strips = (
        (group, [tile for row in _varied(members[group.id]) if (tile := _tile(catalogue, row)) is not None])
        for group in groups
    )
    return [(group, np.hstack(tiles)) for group, tiles in strips if tiles]


def _varied(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each source's best object, then its next best, and so on."""
    seen, ranked = Counter[str](), []
    for row in sorted(rows, key=lambda row: -row["score"]):
        ranked.append((seen[source_id_of(row["frame_id"])], row))
        seen[source_id_of(row["frame_id"])] += 1
    return [row for _, row in sorted(ranked, key=lambda pair: pair[0])[:_OBJECTS]]


def _tile(catalogue: Catalogue, row: dict[str, Any]) -> np.ndarray | None:
    try:
        picture = jpeg.decode(catalogue.frames([row["frame_id"]], ["image"])[0]["image"])
    except NotFoundError:  # it was in a damaged file, and has yet to be extracted again
        return None
    (x, y, width, height), mask = row["box"], rle.decode({"size": picture.shape[:2], "counts": row["mask"]})
    cut = scaled(
        np.where(mask[..., None], picture, np.uint8(255))[y : y + height, x : x + width], _SIDE / max(width, height)
    )
    room = (_SIDE + _GAP - side for side in cut.shape[:2])
    return np.pad(cut, [*((each // 2, each - each // 2) for each in room), (0, 0)], constant_values=255)
