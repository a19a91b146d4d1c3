"""Browsing a store. A request names ids, and only the store says which files those mean."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from flobject_scale.encoders.base import ENCODERS
from flobject_scale.media import jpeg
from flobject_scale.search import browse
from flobject_scale.search.searcher import Searcher
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.upkeep.abilities import enabling_commands
from flobject_scale.web import answers
from flobject_scale.web.playback import reachable_video
from flobject_scale.web.questions import uploaded
from flobject_scale.web.service import Id, Picture, Served

router = APIRouter(tags=["the corpus"])

_JPEG: dict[int | str, dict] = {200: {"content": {"image/jpeg": {}}}}


@router.get("/store")
async def summary(service: Served) -> answers.Summary:
    """What the store holds, and what it cannot answer yet."""

    def read(searcher: Searcher) -> answers.Summary:
        return answers.Summary(
            store=searcher.folder.uri,
            sources=sum(map(searcher.catalogue.sources.total, ("video", "image"))),
            frames=searcher.catalogue.total("frames"),
            commit=searcher.state.length,
            descriptors=list(ENCODERS),
            default_by=searcher.default_by,
            lacks=enabling_commands(searcher),
            upload_bytes=service.limits.upload_mb * 10**6,
        )

    return await service.quick.run(lambda: service.store.searching(read))


@router.get("/sources")
async def sources(
    service: Served,
    contains: Annotated[str, Query(max_length=1000, description="Text in the name, in any letter case.")] = "",
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 48,
) -> answers.Sources:
    """Videos and images, by name."""

    def read(catalogue: Catalogue) -> answers.Sources:
        total, rows = browse.names_page(catalogue, contains, offset, limit)
        page = [
            answers.Source(
                id=row.source_id,
                source=row.name,
                kind=row.kind,
                frames=row.frames,
                thumbnail=f"/api/sources/{row.source_id}/image",
            )
            for row in rows
        ]
        return answers.Sources(total=total, sources=page)

    return await service.look_up(read)


@router.get("/sources/{source_id}/shots")
async def shots(service: Served, source_id: Id, page: Annotated[int, Query(ge=0)] = 0) -> answers.Shots:
    """The middle frame of each shot, ten minutes to a page."""

    def read(catalogue: Catalogue) -> answers.Shots:
        found, more = browse.shots_page(catalogue, source_id, page)
        return answers.Shots(
            source=browse.source_by_id(catalogue, source_id).source, shots=list(map(answers.Hit.of, found)), more=more
        )

    return await service.look_up(read)


@router.get("/sources/{source_id}/image", response_class=Response, responses=_JPEG)
async def cover(service: Served, source_id: Id) -> Response:
    """One of its frames."""

    def read(catalogue: Catalogue) -> bytes:
        found, _ = browse.shots_page(catalogue, source_id)
        return browse.stored_image(catalogue, found[len(found) // 2].frame_id)

    return _cached(await service.look_up(read))


@router.get("/frames/{frame_id}")
async def frame(service: Served, frame_id: Id) -> answers.Frame:
    """Where a stored frame is from, and how to play its shot."""

    def read(catalogue: Catalogue) -> answers.Frame:
        found = browse.frame_by_id(catalogue, frame_id)
        hit, source_id = answers.Hit.of(found), found.source_id
        plays = reachable_video(catalogue, service.settings.source, source_id)
        video, clip = (f"/api/sources/{source_id}/video", f"/api/frames/{frame_id}/clip") if plays else (None, None)
        return answers.Frame(**dict(hit), source_id=source_id, video=video, clip=clip)

    return await service.look_up(read)


@router.get("/frames/{frame_id}/image", response_class=Response, responses=_JPEG)
async def thumbnail(service: Served, frame_id: Id) -> Response:
    """The stored picture, or an upload as a JPEG."""
    picture = await service.quick.run(lambda: service.picture(frame_id))
    if not picture.is_upload:
        return _cached(picture.data)
    return _cached(await service.lane_for(picture).run(lambda: jpeg.encode(picture.shown, 90)))


@router.post("/uploads")
async def upload(service: Served, picture: Annotated[Picture, Depends(uploaded)]) -> answers.Upload:
    """Keep a picture in memory, to ask several questions about it."""
    await service.lane_for(picture).run(lambda: picture.shown)  # a damaged one is refused now
    return answers.Upload(frame_id=service.keep(picture), width=picture.width, height=picture.height)


def _cached(image: bytes) -> Response:
    return Response(image, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})
