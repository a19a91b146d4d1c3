"""A hit's video: the source itself where a browser can play that on the store's clock, and else a part encoded anew."""

import mimetypes
import re
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Annotated

from cachetools import LRUCache, cached
from fastapi import APIRouter, Header, HTTPException, Query, Response
from fastapi.responses import StreamingResponse

from flobject_scale.errors import NotFoundError, UsageError
from flobject_scale.files.storage import Info, storage_for
from flobject_scale.media.pieces import Piece
from flobject_scale.media.sandbox.decoder import Decoder, Readable
from flobject_scale.media.video.handle import Video
from flobject_scale.search.browse import hit_by_id, source_by_id
from flobject_scale.settings import Access
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.web import answers
from flobject_scale.web.parameters import FrameId, SourceId, seconds
from flobject_scale.web.service import Served, is_upload

router = APIRouter(tags=["playback"])

Range = Annotated[str, Header(alias="Range", include_in_schema=False)]
_VIDEO: dict[int | str, dict] = {code: {"content": {"video/*": {}}} for code in (200, 206)}
_CHUNK = 2**21
_REMEMBERED_PIECES = 50_000  # of all surveyed files together
_SHORTEST = 0.01  # seconds, so that a shot of one frame has a clip
_LONGEST = 31  # seconds that are encoded at once: a part of a shot, and a little


def reachable_video(catalogue: Catalogue, access: Access, source_id: str) -> Info | None:
    """Return a video's file, if it is still the one that was extracted."""
    source = catalogue.sources.get(source_id)
    if not (source and source.frames and source.kind == "video"):
        return None
    return catalogue.unchanged_file(source, access)


@router.get("/playable")
async def playable(
    service: Served,
    source_id: Annotated[
        list[str], Query(default_factory=list, max_length=100, description="The sources to look for.")
    ],
) -> answers.Playable:
    """Those of some sources that are videos, can be reached, and have not changed."""

    def read(catalogue: Catalogue) -> list[str]:
        return [key for key in source_id if reachable_video(catalogue, service.settings.source, key)]

    return answers.Playable(source_ids=await service.look_up(read))


@router.get("/sources/{source_id}/playback")
async def playback(service: Served, source_id: SourceId) -> answers.Playback:
    """How to play a source."""
    file = await service.look_up(partial(_video_file, service.settings.source, source_id))
    is_direct = await service.surveys.run(lambda: _suits_browsers(service.surveyor, file, service.settings.source))
    address = f"/api/sources/{source_id}"
    return answers.Playback(video=f"{address}/video" if is_direct else None, clip=f"{address}/clip")


@router.get("/sources/{source_id}/video", response_class=Response, responses=_VIDEO)
async def video(service: Served, source_id: SourceId, byte_range: Range = "") -> Response:
    """The source's own bytes. A `Range` header is honoured."""
    file = await service.look_up(partial(_video_file, service.settings.source, source_id))
    read = partial(storage_for(file.uri, service.settings.source).read, file.uri)
    return _range_response(read, file.size, byte_range, _media_type(file.uri))


@router.get("/sources/{source_id}/clip", response_class=Response, responses=_VIDEO)
async def span(
    service: Served,
    source_id: SourceId,
    start: Annotated[float, seconds("Where the clip begins in the source.")],
    end: Annotated[float, seconds(f"Where it ends, {_LONGEST} s later at most.")],
    byte_range: Range = "",
) -> Response:
    """A span of a source, or of an uploaded clip, as H.264 without sound."""
    if not start < end <= start + _LONGEST:
        raise UsageError(f"a clip ends after it starts, and lasts {_LONGEST} s at most")
    if is_upload(source_id):
        upload = Readable.of(service.kept_upload(source_id))
        data = await service.conversions.run(lambda: Video(upload, service.converter).excerpt(start, end))
    else:
        file = await service.look_up(partial(_video_file, service.settings.source, source_id))
        data = await service.conversions.run(
            lambda: _excerpt(service.converter, file, service.settings.source, start, end)
        )
    return _range_response(lambda first, stop: data[first:stop], len(data), byte_range, "video/mp4")


@router.get("/frames/{frame_id}/clip", response_class=Response, responses=_VIDEO)
async def clip(service: Served, frame_id: FrameId, byte_range: Range = "") -> Response:
    """A frame's shot or a track's span, as H.264 without sound."""
    hit = await service.look_up(lambda catalogue: hit_by_id(catalogue, frame_id))
    start = hit.start or 0
    end = min(max(hit.end or 0, start + _SHORTEST), start + _LONGEST)
    return await span(service, hit.source_id, start, end, byte_range)


def _video_file(access: Access, source_id: str, catalogue: Catalogue) -> Info:
    """Return a source's video file, or raise `NotFoundError` with the reason."""
    source_by_id(catalogue, source_id)  # an unknown id has a message of its own
    file = reachable_video(catalogue, access, source_id)
    if not file:
        raise NotFoundError("that source is no video, or has moved or changed, or this server cannot reach it")
    return file


def _media_type(uri: str) -> str:
    """Guess a video's MIME type from its extension. An unknown one is called MP4."""
    extension = uri.rpartition(".")[2]
    media_type, _ = mimetypes.guess_type(f"video.{extension}")
    return media_type if media_type and media_type.startswith("video/") else "video/mp4"


@cached(
    LRUCache(_REMEMBERED_PIECES, getsizeof=len), key=lambda decoder, file, access: (file, access), lock=threading.Lock()
)
def _survey(decoder: Decoder, file: Info, access: Access) -> tuple[Piece, ...]:
    """Return a file's pieces. They are remembered for all decoders, since a survey reads the whole of a stream."""
    return Video(Readable.from_storage(file, access), decoder).pieces


def _suits_browsers(decoder: Decoder, file: Info, access: Access) -> bool:
    """Tell whether a browser can play the file itself, with the same clock as the store's."""
    return _survey(decoder, file, access)[0].suits_browsers


@lru_cache(maxsize=4)
def _excerpt(decoder: Decoder, file: Info, access: Access, start: float, end: float) -> bytes:
    """Encode a span of a video for browsers. It is cached, as a player asks for one clip in several ranges."""
    video = Video(Readable.from_storage(file, access), decoder, _survey(decoder, file, access))
    return video.excerpt(start, end)


def _range_response(read: Callable[[int, int], bytes], size: int, byte_range: str, media_type: str) -> Response:
    """Stream the bytes that a Range header asks for, or all of them. `read` takes a start and a stop."""
    asked = _parse_range(byte_range, size)
    start, stop = asked or (0, size)
    headers = {"Accept-Ranges": "bytes"}
    if asked:
        if start >= stop:
            raise HTTPException(416, "that range is outside the video", {"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    headers["Content-Length"] = str(stop - start)
    chunks = (read(offset, min(offset + _CHUNK, stop)) for offset in range(start, stop, _CHUNK))
    return StreamingResponse(chunks, 206 if asked else 200, headers, media_type)


def _parse_range(header: str, size: int) -> tuple[int, int] | None:
    """Return the start and stop of "bytes=FIRST-LAST", "bytes=FIRST-" or "bytes=-LENGTH". Other forms give None."""
    parsed = re.fullmatch(r"bytes=(?:([0-9]{1,18})-([0-9]{0,18})|-([0-9]{1,18}))", header)
    if not parsed:
        return None
    first, last, tail_length = parsed.groups()
    start = int(first) if first else max(size - int(tail_length), 0)
    stop = min(int(last) + 1, size) if last else size
    return start, stop
