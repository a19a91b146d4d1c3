"""What the routes share: the store, the queues, and the pictures that questions are about."""

import hashlib
import io
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

import joblib
import numpy as np
from cachetools import LRUCache
from fastapi import Depends, HTTPException, Request

from flobject_scale.api.store import Store, open_store
from flobject_scale.errors import BadInputError, NotFoundError
from flobject_scale.media.images import decode_image, header_of, upright_size
from flobject_scale.media.pieces import Piece
from flobject_scale.media.sandbox.decoder import Decoder, Readable
from flobject_scale.search.browse import source_by_id, stored_image
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.vision.picture import within
from flobject_scale.web.lanes import Lane
from flobject_scale.web.readiness import Readiness

Result = TypeVar("Result")

MAP_SIDE = 1280  # pictures and maps in answers are no larger
_QUICK_PIXELS = 4_000_000  # a larger picture is slow to decode, unless it is a JPEG, which is decoded reduced
_PIXELS_A_SECOND = 4096 * 2160 * 60  # of the largest clip: 4K at 60 Hz
_JPEG_START = b"\xff\xd8"
_RETRY_SECONDS = 3  # for a bucket, as a waiting client would rather get an error soon
_WAIT_SETTINGS = ("store.retry_seconds", "store.stall_seconds", "source.retry_seconds", "source.stall_seconds")
_FEW_WAITING = 8
_QUICK_WAITING = 1024  # a page asks for all of its thumbnails at once
_UPLOAD = "upload-"


@dataclass
class Picture:
    """An upload or a stored frame: its encoded bytes and its size. It is decoded on first use."""

    data: bytes
    width: int  # upright
    height: int
    is_upload: bool = True
    _shown: np.ndarray | None = field(default=None, init=False)

    @property
    def shown(self) -> np.ndarray:
        """The RGB picture, shrunk to `MAP_SIDE` at most.

        It is cached by hand, since up to Python 3.11 `cached_property` has one lock for all instances of a class.
        """
        if self._shown is None:
            short, long = sorted((self.width, self.height))
            picture = decode_image(self.data, at_least=max(short * MAP_SIDE // long, 1))
            self._shown = within(picture, MAP_SIDE)
        return self._shown

    def in_original_pixels(self, coordinates: np.ndarray | tuple[float, ...]) -> list[float]:
        """Scale x, y pairs from the pixels of `shown` to those of the original, and return them as a flat list."""
        shown_height, shown_width = self.shown.shape[:2]
        scale = np.array([self.width / shown_width, self.height / shown_height])
        return (np.reshape(coordinates, (-1, 2)) * scale).round(1).ravel().tolist()


class Service:
    """One server's store, queues of work, decoders and kept uploads."""

    def __init__(self, store: Store, token: str) -> None:
        choices = {**dict.fromkeys(_WAIT_SETTINGS, _RETRY_SECONDS), **store.choices}
        self.store = open_store(store.folder.uri, settings=choices, workers=0, quiet=True)
        self.token = token
        self.settings = Settings.of(choices)  # for what a store does not remember
        self.limits = self.settings.serve
        self.readiness = Readiness(self.store.reader)

        # A lane is a queue of work. Its arguments are its threads, and how many more requests may wait.
        cores = joblib.cpu_count()
        self.quick = Lane(max(cores, 4), _QUICK_WAITING)
        self.heavy = Lane(max(cores // 2, 1), self.limits.queue)
        self._searches = Lane(max(cores, 4), _QUICK_WAITING)  # they may wait for a decoder, and thumbnails must not
        self._large = Lane(max(cores // 4, 1), _FEW_WAITING)  # for decoding large pictures

        # A decoder does one thing at a time. Checking a video and converting it for playback each have their own,
        # so that neither waits for a match or an export.
        self.surveys = Lane(1, _FEW_WAITING)
        self.conversions = Lane(1, _FEW_WAITING)
        self.exports = Lane(1, _FEW_WAITING)
        self.surveyor = Decoder(self.settings.faults.stall_seconds)
        self.converter = Decoder(self.settings.faults.stall_seconds)

        cache_megabytes = max(4 * self.limits.upload_mb, 128)
        self._uploads = LRUCache[str, bytes](cache_megabytes * 10**6, getsizeof=len)
        self._lock = threading.Lock()

    @property
    def lanes(self) -> dict[str, Lane]:
        """Every queue, by the name that the metrics give it."""
        return {
            "quick": self.quick,
            "search": self._searches,
            "heavy": self.heavy,
            "large": self._large,
            "survey": self.surveys,
            "conversion": self.conversions,
            "export": self.exports,
        }

    def lane_for(self, picture: Picture) -> Lane:
        """Return the queue in which to decode a picture. Slow ones have their own."""
        is_quick = picture.width * picture.height <= _QUICK_PIXELS or picture.data.startswith(_JPEG_START)
        return self.quick if is_quick else self._large

    def search_lane_for(self, picture: Picture) -> Lane:
        """Return the queue for a plain search by a picture."""
        lane = self.lane_for(picture)
        return self._searches if lane is self.quick else lane

    async def decode(self, picture: Picture) -> None:
        """Decode a picture in the queue that suits its size. It keeps the result as `shown`."""
        await self.lane_for(picture).run(lambda: picture.shown)

    async def run_heavy(self, picture: Picture, work: Callable[[], Result]) -> Result:
        """Decode a picture, and then run `work` in the heavy queue. A damaged picture is refused before it waits."""
        await self.decode(picture)
        return await self.heavy.run(work)

    async def look_up(self, read: Callable[[Catalogue], Result]) -> Result:
        """Call `read` with the current catalogue, in the quick queue."""
        return await self.quick.run(lambda: self.read_catalogue(read))

    async def names_of(self, source_ids: list[str]) -> list[str]:
        """Return the paths of the sources with these ids."""
        if not source_ids:
            return []
        return await self.look_up(lambda catalogue: [source_by_id(catalogue, key).source for key in source_ids])

    def read_catalogue(self, read: Callable[[Catalogue], Result]) -> Result:
        """Call `read` with the current catalogue, on this thread."""
        return self.store.reader.consistently(read)

    def checked_picture(self, data: bytes) -> Picture:
        """Return an upload as a picture, unless its header says that it has too many pixels."""
        width, height, _ = upright_size(io.BytesIO(data))
        if width * height > self.limits.upload_megapixels * 10**6:
            raise HTTPException(413, f"the picture is over the limit of {self.limits.upload_megapixels} megapixels")
        return Picture(data, width, height)

    async def check_upload(self, data: bytes) -> Picture | Piece:
        """Check an upload against the limits without decoding it. Return it as a picture, or a clip's first piece."""
        header = await self.quick.run(lambda: header_of(io.BytesIO(data)))
        if header and not header.is_animated:
            return await self.quick.run(lambda: self.checked_picture(data))
        try:
            piece, *_ = await self.surveys.run(lambda: self.surveyor.survey(Readable.of(data)))
        except BadInputError as error:
            raise BadInputError(f"it is no picture, and no clip that can be read: {error}") from None
        pixels_in_all_frames = piece.shape[0] * piece.shape[1] * piece.rate * piece.last_time
        max_seconds = self.limits.clip_seconds
        if piece.last_time > max_seconds or pixels_in_all_frames > max_seconds * _PIXELS_A_SECOND:
            raise HTTPException(413, f"the clip is over the limit of {max_seconds} s, at up to 4K and 60 Hz")
        return piece

    def keep_upload(self, data: bytes) -> str:
        """Keep an upload in memory, and return an id that serves like a frame's until newer uploads crowd it out."""
        upload_id = _UPLOAD + hashlib.sha256(data).hexdigest()[:32]
        with self._lock:
            self._uploads[upload_id] = data
        return upload_id

    def kept_upload(self, upload_id: str) -> bytes:
        """Return the bytes of a kept upload."""
        with self._lock:
            data = self._uploads.get(upload_id)
        if data is None:
            raise NotFoundError("the server no longer has that upload; send it again")
        return data

    def data_of(self, frame_id: str) -> bytes:
        """Return an upload, or a stored frame's JPEG."""
        return (
            self.kept_upload(frame_id)
            if is_upload(frame_id)
            else self.read_catalogue(lambda catalogue: stored_image(catalogue, frame_id))
        )

    def picture(self, frame_id: str) -> Picture:
        """Return a kept upload or a stored frame, by its id."""
        data = self.data_of(frame_id)
        width, height, _ = upright_size(io.BytesIO(data))
        return Picture(data, width, height, is_upload=is_upload(frame_id))


def is_upload(name: str) -> bool:
    """Tell whether an id is a kept upload's, and not a stored frame's or a source's."""
    return name.startswith(_UPLOAD)


async def _service(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]  # a route's parameter of this type gets the server's `Service`
