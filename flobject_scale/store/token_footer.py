"""The footer of a file of cached tokens, which says what picture each row group holds."""

import json
from collections.abc import Sequence

from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.legacy.rows import with_frame_ids

_HASHES = b"flobject.hashes"
_FRAME_IDS = b"flobject.frames"


def footer_for(hashes: Sequence[int], frame_ids: Sequence[str]) -> dict[bytes, str]:
    """Return the Parquet metadata that lists these pictures, in the order of their row groups."""
    return {_HASHES: json.dumps(hashes), _FRAME_IDS: json.dumps(frame_ids)}


def pictures_in(folder: Folder, file: File) -> list[tuple[int, str]]:
    """Return the content hash and frame id of each row group's picture. The id is empty if it is not known."""
    footer = tables.footer(folder, file)
    frame_ids = json.loads(footer[_FRAME_IDS]) if _FRAME_IDS in footer else None
    return with_frame_ids(json.loads(footer[_HASHES]), frame_ids)
