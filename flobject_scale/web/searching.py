"""Searches: by GET for a `text`, a `frame_id` or an `object_id`, and by POST for an upload."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query

from flobject_scale.arguments import box_in
from flobject_scale.web import answers
from flobject_scale.web.parameters import Filters, MaybeFrame, MaybeObject, SearchOptions
from flobject_scale.web.questions import uploaded
from flobject_scale.web.service import Picture, Served, Service

router = APIRouter(tags=["search"])


async def _options(
    filters: Filters,
    options: SearchOptions,
    box: Annotated[
        str | None,
        Query(max_length=100, description="Search for the object in `X,Y,W,H` of the picture as it is kept."),
    ] = None,
) -> dict[str, Any]:
    """Return the keywords of `Store.search` that GET and POST share."""
    return filters | options | {"box": None if box is None else box_in(box)}


Options = Annotated[dict[str, Any], Depends(_options)]


@router.get("/search")
async def search(
    service: Served,
    options: Options,
    text: Annotated[str | None, Query(description="A description, of about 48 words at most.")] = None,
    frame_id: MaybeFrame = None,
    object_id: MaybeObject = None,
) -> answers.Hits:
    """The best shots and tracks for one of `text`, `frame_id` and `object_id`, best first."""
    picture = None if frame_id is None else await service.quick.run(lambda: service.picture(frame_id))
    return await _run_search(service, picture, options | {"text": text, "object_id": object_id})


@router.post("/search")
async def search_upload(
    service: Served, options: Options, picture: Annotated[Picture, Depends(uploaded)]
) -> answers.Hits:
    """The best shots for a picture, or for the object in its `box`."""
    return await _run_search(service, picture, options)


async def _run_search(service: Service, picture: Picture | None, options: dict[str, Any]) -> answers.Hits:
    """Run a search in the queue that suits its cost."""

    def work() -> answers.Hits:
        hits = service.store.search(picture.data if picture else None, **options)
        closest = getattr(hits, "closest", None)
        return answers.Hits(
            hits=list(map(answers.any_hit, hits)),
            closest=answers.Closest.of(closest) if closest else None,
        )

    is_heavy = options["rerank"] or options["box"] or options.get("object_id")
    if picture is None:
        lane = service.heavy if is_heavy else service.quick
        return await lane.run(work)
    if is_heavy:
        return await service.run_heavy(picture, work)
    return await service.search_lane_for(picture).run(work)
