"""Browsing a store. A request names ids, and only the store says which files those mean."""

import hashlib
from itertools import islice
from typing import Annotated, cast

from fastapi import APIRouter, File, Header, Query, Response, UploadFile

from flobject_scale import arguments
from flobject_scale.encoders.base import ENCODERS
from flobject_scale.media import jpeg
from flobject_scale.objects.groups import list_groups
from flobject_scale.objects.stored import object_by_id
from flobject_scale.search import browse
from flobject_scale.search.searcher import Searcher
from flobject_scale.shots.paging import shots_after
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.index_files import unindexed_frames
from flobject_scale.store.object_tables import group_names
from flobject_scale.upkeep.abilities import enabling_commands
from flobject_scale.web import answers
from flobject_scale.web.parameters import (
    FILTER_PARAMETERS,
    Filters,
    FrameId,
    Limit,
    ObjectId,
    Offset,
    SourceId,
    seconds,
)
from flobject_scale.web.playback import reachable_video
from flobject_scale.web.service import Picture, Served

router = APIRouter(tags=["the corpus"])

KnownETag = Annotated[str, Header(alias="If-None-Match", include_in_schema=False)]
_JPEG: dict[int | str, dict] = {200: {"content": {"image/jpeg": {}}}}
_JPEG_QUALITY = 90
_CUT_OUT_SIDE = 160


@router.get("/store")
async def summary(service: Served) -> answers.Summary:
    """What the store holds, and what it cannot answer yet."""

    def read(searcher: Searcher) -> answers.Summary:
        catalogue = searcher.catalogue
        state = searcher.state
        return answers.Summary(
            store=searcher.folder.uri,
            sources=sum(map(catalogue.sources.total, ("video", "image"))),
            frames=catalogue.total("frames"),
            commit=state.length,
            descriptors=list(ENCODERS),
            default_by=searcher.default_by,
            lacks=enabling_commands(searcher),
            unindexed={by: unindexed_frames(catalogue, by) for by in state.indexes},
            labels=sorted({*state.classes, *group_names(catalogue).values()}),
            filters=FILTER_PARAMETERS,
            root=browse.common_folder(catalogue),
            upload_bytes=service.limits.upload_mb * 10**6,
            has_token=bool(service.token),
        )

    return await service.quick.run(lambda: service.store.searching(read))


@router.get("/sources")
async def sources(
    service: Served,
    contains: Annotated[str, Query(max_length=1000, description="Text in the whole path, in any letter case.")] = "",
    named: Annotated[str, Query(max_length=1000, description="Text in the file's own name, likewise.")] = "",
    offset: Offset = 0,
    limit: Limit = 48,
) -> answers.Sources:
    """Videos and images, by name."""
    total, rows = await service.look_up(lambda catalogue: browse.names_page(catalogue, contains, named, offset, limit))
    return answers.Sources(total=total, sources=[answers.Source.of(row, row.name) for row in rows])


@router.get("/sources/{source_id}")
async def source(service: Served, source_id: SourceId) -> answers.Source:
    """One video or image, by its id."""
    row = await service.look_up(lambda catalogue: browse.source_by_id(catalogue, source_id))
    return answers.Source.of(row, row.source)


@router.get("/sources/{source_id}/shots")
async def parts(
    service: Served, source_id: SourceId, page: Annotated[int, Query(ge=0, description="Which ten minutes.")] = 0
) -> answers.Parts:
    """The middle frame of each shot, in parts of 30 s at most, as hits have them."""

    def read(catalogue: Catalogue) -> answers.Parts:
        hits, more = browse.shots_page(catalogue, source_id, page)
        name = browse.source_by_id(catalogue, source_id).source
        return answers.Parts(source=name, shots=list(map(answers.Hit.of, hits)), more=more)

    return await service.look_up(read)


@router.get("/shots")
async def shots(
    service: Served,
    filters: Filters,
    after: Annotated[
        str | None, Query(max_length=64, description="Go on after the shot with this `frame_id`: a page's last.")
    ] = None,
    offset: Offset = 0,
    limit: Limit = 1000,
) -> answers.Shots:
    """Whole shots with their motion and flags, by source and time. Without a `source_id` this is heavy."""

    def read(catalogue: Catalogue) -> answers.Shots:
        following = shots_after(catalogue, cast(arguments.Filters, filters), service.settings.source, after)
        page = list(islice(following, offset, offset + limit + 1))  # one extra tells whether more follow
        return answers.Shots(shots=page[:limit], more=len(page) > limit)

    lane = service.quick if filters["sources"] else service.heavy
    return await lane.run(lambda: service.read_catalogue(read))


@router.get("/sources/{source_id}/image", response_class=Response, responses=_JPEG)
async def cover(
    service: Served,
    source_id: SourceId,
    time: Annotated[float | None, seconds("Take the first frame from here on, not a middle one.")] = None,
    etag: KnownETag = "",
) -> Response:
    """A frame that stands for a source, as a JPEG."""
    image = await service.look_up(lambda catalogue: browse.cover(catalogue, source_id, time))
    return _jpeg_response(image, etag)


@router.get("/frames/{frame_id}")
async def frame(service: Served, frame_id: FrameId) -> answers.Frame:
    """Where a stored frame is from, and how to play its shot. A track's id gives its span, and its nearest frame."""

    def read(catalogue: Catalogue) -> answers.Frame:
        hit = browse.hit_by_id(catalogue, frame_id)
        video = clip = None
        if reachable_video(catalogue, service.settings.source, hit.source_id):
            video = f"/api/sources/{hit.source_id}/video"
            clip = f"/api/frames/{frame_id}/clip"
        return answers.Frame(**vars(answers.Hit.of(hit.plain())), video=video, clip=clip)

    return await service.look_up(read)


@router.get("/frames/{frame_id}/image", response_class=Response, responses=_JPEG)
async def thumbnail(service: Served, frame_id: FrameId, etag: KnownETag = "") -> Response:
    """The stored picture, or an upload as a JPEG."""
    picture = await service.quick.run(lambda: service.picture(frame_id))
    if not picture.is_upload:
        return _jpeg_response(picture.data, etag)
    image = await service.lane_for(picture).run(lambda: jpeg.encode(picture.shown, _JPEG_QUALITY))
    return _jpeg_response(image, etag)


@router.get("/groups")
async def groups(service: Served) -> answers.Groups:
    """The groups of discovered objects and tracks, largest first. This is heavy."""
    return answers.Groups(groups=await service.heavy.run(lambda: service.read_catalogue(list_groups)))


@router.get("/objects/{object_id}/image", response_class=Response, responses=_JPEG)
async def cut_out(service: Served, object_id: ObjectId, etag: KnownETag = "") -> Response:
    """A discovered object or a track alone, on white."""

    def read(catalogue: Catalogue) -> bytes:
        return jpeg.encode(object_by_id(catalogue, object_id).cut_out(_CUT_OUT_SIDE), _JPEG_QUALITY)

    return _jpeg_response(await service.look_up(read), etag)


@router.post("/uploads")
async def upload(
    service: Served,
    file: Annotated[UploadFile, File(description="A clip or a picture, whichever it turns out to be.")],
) -> answers.Upload:
    """Keep a picture or a clip in memory, to ask several questions about it."""
    data = await service.quick.run(file.file.read)
    media = await service.check_upload(data)
    if isinstance(media, Picture):
        await service.decode(media)  # a damaged one is refused now
        frame_id = service.keep_upload(data)
        return answers.Upload(frame_id=frame_id, kind="picture", width=media.width, height=media.height)
    frame_id = service.keep_upload(data)
    return answers.Upload(frame_id=frame_id, kind="clip", width=media.shape[0], height=media.shape[1])


@router.get("/uploads/{frame_id}")
async def kept(service: Served, frame_id: FrameId) -> answers.Sized:
    """The size of an uploaded picture, if the server still has it."""
    picture = await service.quick.run(lambda: service.checked_picture(service.kept_upload(frame_id)))
    return answers.Sized(width=picture.width, height=picture.height)


def _jpeg_response(image: bytes, browser_etag: str) -> Response:
    """Return a JPEG, or status 304 if the browser has it already.

    A browser must ask each time, or it would go on showing what has been removed.
    """
    headers = {"Cache-Control": "private, no-cache", "ETag": f'"{hashlib.sha256(image).hexdigest()[:16]}"'}
    if browser_etag == headers["ETag"]:
        return Response(None, 304, headers)
    return Response(image, 200, headers, "image/jpeg")
