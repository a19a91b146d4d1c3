"""The pictures of an export of objects: from their sources at full size, or from the store."""

from contextlib import suppress

import numpy as np

from flobject_scale.errors import BadInputError, FlobjectError, MissingError, UnavailableError
from flobject_scale.export.folder import Row
from flobject_scale.media import jpeg
from flobject_scale.media.framing import read_picture
from flobject_scale.media.video.handle import Video
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.store.folder import Folder
from flobject_scale.vision.picture import Box

_QUALITY = 95
_END_OF_JPEG = b"\xff\xd9"


class Originals:
    """Reads the frames of one source from its file, and tells the user if that fails."""

    def __init__(self, catalogue: Catalogue, settings: Settings, source: Source, progress: Progress) -> None:
        self._settings = settings
        self._source = source
        self._progress = progress
        self._has_failed = False
        self._video = None
        self._file = catalogue.unchanged_file(source, settings.source)
        if not self._file:
            progress.note(
                f"{source.source} has moved, changed or is out of reach, so it gives no new pictures at full size"
            )
        elif source.kind != "image":
            try:
                self._video = Video.open(self._file, settings)
            except (BadInputError, UnavailableError) as error:
                self._note_failure(error)

    def at(self, time: float | None) -> np.ndarray | None:
        """Return the RGB picture of a video's frame or of a still, or None if it cannot be read."""
        try:
            if self._video:
                return self._video.frame_at(time or 0)
            if self._file and self._source.kind == "image":
                return read_picture(self._file.uri, self._settings)
        except (BadInputError, UnavailableError) as error:
            self._note_failure(error)
        return None

    def _note_failure(self, error: FlobjectError) -> None:
        if not self._has_failed:
            self._progress.note(f"{self._source.source}: {error}; it lacks new pictures at full size")
        self._has_failed = True


def path_of(frame_id: str) -> str:
    """Return the path of a frame's picture within the export's folder."""
    return f"images/{frame_id}.jpg"


def write_stored(out: Folder, frame: Row) -> dict[str, int]:
    """Write a stored frame's picture, and return its width and height."""
    out.write(path_of(frame["frame_id"]), frame["image"])
    return {"width": frame["width"], "height": frame["height"]}


def write_full_size(out: Folder, frame: Row, originals: Originals) -> dict[str, int] | None:
    """Write a frame's original without its bars, and return its width and height.

    If the source is unreadable, an earlier export may have left the picture. Failing that too, return None.
    """
    original = originals.at(frame["time"])
    if original is None:
        return _earlier_full_size(out, frame)
    picture = Box(*frame["crop"]).of(original)
    out.write(path_of(frame["frame_id"]), jpeg.encode(picture, _QUALITY))
    return {"width": picture.shape[1], "height": picture.shape[0]}


def _earlier_full_size(out: Folder, frame: Row) -> dict[str, int] | None:
    """Return the size of a frame's picture that is already in the folder, if it is whole and above any stored size."""
    with suppress(MissingError):
        data = out.read(path_of(frame["frame_id"]))
        if data.endswith(_END_OF_JPEG):
            height, width = jpeg.decode(data).shape[:2]
            if height > frame.get("height", 0):
                return {"width": width, "height": height}
    return None
