"""A hit's video: the source itself where a browser can play that, and else its shot encoded anew."""

import mimetypes
import re
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Response
from fastapi.responses import StreamingResponse

from flobject_scale.errors import NotFoundError
from flobject_scale.files.storage import Blocks, Info, storage_for
from flobject_scale.media.decoder import Readable, shared_decoder
from flobject_scale.search.browse import frame_by_id, source_by_id
from flobject_scale.settings import Access, Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.web.service import Id, Served

router = APIRouter(tags=["playback"])

Range = Annotated[str, Header(alias="Range", include_in_schema=False)]
_VIDEO: dict[int | str, dict] = {code: {"content": {"video/*": {}}} for code in (200, 206)}
_CHUNK = 2**21
_decoding = threading.Lock()


def reachable_video(catalogue: Catalogue, access: Access, source_id: str) -> Info | None:
    """Return a video's file, if it is still the one that was extracted."""
    source = source_by_id(catalogue, source_id)
    return catalogue.unchanged_file(source, access) if source.kind == "video" else None


@router.get("/sources/{source_id}/video", response_class=Response, responses=_VIDEO)
async def video(service: Served, source_id: Id, wanted: Range = "") -> Response:
    """The source's own bytes. A `Range` header is honoured."""
    file = await service.look_up(partial(_required, service.settings.source, source_id))
    kind = mimetypes.guess_type(f"video.{file.uri.rpartition('.')[2]}")[0] or ""
    read = partial(storage_for(file.uri, service.settings.source).read, file.uri)
    return _ranged(read, file.size, wanted, kind if kind.startswith("video/") else "video/mp4")


@router.get("/frames/{frame_id}/clip", response_class=Response, responses=_VIDEO)
async def clip(service: Served, frame_id: Id, wanted: Range = "") -> Response:
    """A frame's shot as H.264, without sound. This is heavy."""

    def work(catalogue: Catalogue) -> bytes:
        hit = frame_by_id(catalogue, frame_id)
        return _excerpt(
            _required(service.settings.source, hit.source_id, catalogue), service.settings, hit.start, hit.end
        )

    data = await service.heavy.run(lambda: service.browse(work))
    return _ranged(lambda start, stop: data[start:stop], len(data), wanted, "video/mp4")


def _required(access: Access, source_id: str, catalogue: Catalogue) -> Info:
    if not (file := reachable_video(catalogue, access, source_id)):
        raise NotFoundError("that source is no video, or has moved or changed, or this server cannot reach it")
    return file


@lru_cache(maxsize=4)
def _excerpt(file: Info, settings: Settings, start: float, end: float) -> bytes:
    with _decoding:
        video = Readable(file.size, Blocks(file, settings.source).read)
        return shared_decoder(settings.faults.stall_seconds).excerpt(video, start, end)


def _ranged(read: Callable[[int, int], bytes], size: int, wanted: str, kind: str) -> Response:
    start, stop, headers = 0, size, {"Accept-Ranges": "bytes"}
    if asked := re.fullmatch(r"bytes=(?:([0-9]{1,18})-([0-9]{0,18})|-([0-9]{1,18}))", wanted):
        start = int(asked[1]) if asked[1] else max(size - int(asked[3]), 0)
        stop = min(int(asked[2]) + 1, size) if asked[2] else size
        if start >= stop:
            raise HTTPException(416, "that range is outside the video", {"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    chunks = (read(at, min(at + _CHUNK, stop)) for at in range(start, stop, _CHUNK))
    return StreamingResponse(chunks, 206 if asked else 200, headers | {"Content-Length": str(stop - start)}, kind)
