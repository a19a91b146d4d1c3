"""What the routes share: the store, the queues, and the pictures that questions are about."""

import hashlib
import io
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, TypeVar

import joblib
import numpy as np
from cachetools import LRUCache
from fastapi import Depends, HTTPException, Path, Request

from flobject_scale.api import Store, open_store
from flobject_scale.errors import NotFoundError
from flobject_scale.media.decoder import Decoder, Readable
from flobject_scale.media.images import decode_image, header_of, upright_size
from flobject_scale.search.browse import source_by_id, stored_image
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.vision.picture import scaled
from flobject_scale.web.lanes import Lane

Result = TypeVar("Result")

MAP_SIDE = 1280  # pictures and maps in answers are no larger
_QUICK_PIXELS = 4_000_000  # a larger picture is slow to decode, unless it is a JPEG, which is decoded reduced
_PIXELS_A_SECOND = 4096 * 2160 * 60
_RETRY_SECONDS = 3  # for S3: a client that waits is better told
_LARGE_WAITING = 8
_QUICK_WAITING = 256  # a page asks for all of its thumbnails at once
_HEAVY_NICENESS = 3  # any more, and it is often set aside while it holds the GIL
_UPLOAD = "upload-"


@dataclass(frozen=True)
class Picture:
    data: bytes
    width: int  # upright
    height: int
    is_upload: bool = True

    @cached_property
    def shown(self) -> np.ndarray:
        picture = decode_image(
            self.data, at_least=max(min(self.width, self.height) * MAP_SIDE // max(self.width, self.height), 1)
        )
        return scaled(picture, min(MAP_SIDE / max(picture.shape[:2]), 1))

    def own_box(self, box: tuple[float, ...]) -> list[float]:
        """From the pixels of `shown` to the picture's own."""
        return (
            (np.array(box) * np.tile(np.divide((self.width, self.height), self.shown.shape[1::-1]), 2))
            .round(1)
            .tolist()
        )


class Service:
    def __init__(self, store: Store, token: str) -> None:
        limits = (f"{place}.{wait}_seconds" for place in ("store", "source") for wait in ("retry", "stall"))
        choices = {**dict.fromkeys(limits, _RETRY_SECONDS), **store.choices}
        self.store, self.token = open_store(store.folder.uri, settings=choices, quiet=store.progress.quiet), token
        self.settings = Settings.of(choices)  # for what a store does not remember
        self.limits = self.settings.serve
        cores = joblib.cpu_count()
        self.quick = Lane(max(cores, 4), _QUICK_WAITING)
        self.heavy = Lane(max(cores // 4, 1), self.limits.queue, niceness=_HEAVY_NICENESS)
        self._large = Lane(max(cores // 4, 1), _LARGE_WAITING)
        self._uploads = LRUCache[str, bytes](max(4 * self.limits.upload_mb, 128) * 10**6, getsizeof=len)
        self._lock = threading.Lock()
        self._surveyor = Decoder(self.settings.faults.stall_seconds)  # apart, so that a refusal waits for no match

    def lane_for(self, picture: Picture) -> Lane:
        is_quick = picture.width * picture.height <= _QUICK_PIXELS or picture.data.startswith(b"\xff\xd8")
        return self.quick if is_quick else self._large

    async def in_turn(self, picture: Picture, work: Callable[[], Result]) -> Result:
        """Heavy work on a picture. A damaged one is refused before it waits."""
        await self.lane_for(picture).run(lambda: picture.shown)
        return await self.heavy.run(work)

    async def look_up(self, read: Callable[[Catalogue], Result]) -> Result:
        return await self.quick.run(lambda: self.browse(read))

    async def names_of(self, source_ids: list[str]) -> list[str]:
        if not source_ids:
            return []
        return await self.look_up(lambda catalogue: [source_by_id(catalogue, each).source for each in source_ids])

    def browse(self, read: Callable[[Catalogue], Result]) -> Result:
        return self.store.reader.consistently(read)

    def checked(self, data: bytes) -> Picture:
        """From its header alone."""
        width, height, _ = upright_size(io.BytesIO(data))
        if width * height > self.limits.upload_megapixels * 10**6:
            raise HTTPException(413, f"the picture is over the limit of {self.limits.upload_megapixels} megapixels")
        return Picture(data, width, height)

    def checked_clip(self, data: bytes) -> bytes:
        """Return a clip or a picture, unless it is no such thing or past a limit. It is not decoded."""
        if (header := header_of(io.BytesIO(data))) and not header.is_animated:
            return self.checked(data).data
        piece, *_ = self._surveyor.survey(Readable(len(data), lambda start, stop: data[start:stop]))
        pixels = piece.shape[0] * piece.shape[1] * piece.rate * piece.last_time
        if piece.last_time > self.limits.clip_seconds or pixels > self.limits.clip_seconds * _PIXELS_A_SECOND:
            raise HTTPException(
                413, f"the clip is over the limit of {self.limits.clip_seconds} s, at up to 4K and 60 Hz"
            )
        return data

    def keep(self, picture: Picture) -> str:
        """An id that serves like a frame's, until newer uploads crowd it out."""
        name = _UPLOAD + hashlib.sha256(picture.data).hexdigest()[:32]
        with self._lock:
            self._uploads[name] = picture.data
        return name

    def picture(self, name: str) -> Picture:
        if name.startswith(_UPLOAD):
            with self._lock:
                data = self._uploads.get(name)
            if data is None:
                raise NotFoundError("the server no longer has that upload; send the picture again")
        else:
            data = self.browse(lambda catalogue: stored_image(catalogue, name))
        return Picture(data, *upright_size(io.BytesIO(data))[:2], is_upload=name.startswith(_UPLOAD))


async def _service(request: Request) -> Service:
    return request.app.state.service


Id = Annotated[str, Path(max_length=64)]
Served = Annotated[Service, Depends(_service)]
