"""Searches: by GET for a `text`, a `frame_id` or an `object_id`, and by POST for an upload."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query

from flobject_scale.arguments import box_in
from flobject_scale.names import FITTING_SCORE, OBJECT_SHORTLIST, SHORTLIST, Flag
from flobject_scale.web import answers
from flobject_scale.web.questions import By, Labels, SourceIds, uploaded
from flobject_scale.web.service import Picture, Served, Service

router = APIRouter(tags=["search"])


def _bound(description: str) -> Any:
    return Query(ge=0, allow_inf_nan=False, description=description)


def _flags(description: str) -> Any:
    return Query(default_factory=list, max_length=3, description=description)


async def _options(
    service: Served,
    label: Labels,
    source_id: SourceIds,
    flag: Annotated[list[Flag], _flags("Only shots with all of these flags.")],
    no_flag: Annotated[list[Flag], _flags("Only shots with none of these.")],
    box: Annotated[
        str | None, Query(max_length=100, description="`X,Y,W,H` in the picture's pixels: search for that object.")
    ] = None,
    k: Annotated[int, Query(ge=1, le=100, description="The most hits.")] = 10,
    by: By = None,
    rerank: Annotated[bool, Query(description="Order the shortlist by SIFT Flow, or by patch tokens.")] = False,
    shortlist: Annotated[
        int | None,
        Query(ge=1, le=100, description=f"Shots to rerank: {SHORTLIST}, or {OBJECT_SHORTLIST} for an object."),
    ] = None,
    min_score: Annotated[
        float | None, Query(ge=0, le=1, description=f"The least score; for a text, {FITTING_SCORE} by default.")
    ] = None,
    start: Annotated[float | None, _bound("Only from so many seconds into each video. 0 leaves out stills.")] = None,
    end: Annotated[float | None, _bound("Only up to so many.")] = None,
    min_duration: Annotated[float | None, _bound("Only shots of so many seconds or more.")] = None,
    max_duration: Annotated[float | None, _bound("Only shots of so many or fewer.")] = None,
    min_motion: Annotated[float | None, _bound("Only shots with this much motion; 1 is brisk.")] = None,
    max_motion: Annotated[float | None, _bound("Only shots with no more.")] = None,
    no_repeats: Annotated[bool, Query(description="Leave out the copies that `duplicates` found.")] = False,
) -> dict[str, Any]:
    return {
        "box": None if box is None else box_in(box),
        "k": k,
        "by": by,
        "rerank": rerank,
        "shortlist": shortlist,
        "min_score": min_score,
        "labels": label,
        "sources": await service.names_of(source_id),
        "start": start,
        "end": end,
        "min_duration": min_duration,
        "max_duration": max_duration,
        "min_motion": min_motion,
        "max_motion": max_motion,
        "flags": flag,
        "without_flags": no_flag,
        "without_repeats": no_repeats,
    }


Options = Annotated[dict[str, Any], Depends(_options)]


@router.get("/search")
async def search(
    service: Served,
    options: Options,
    text: Annotated[str | None, Query(description="A description, of about 48 words at most.")] = None,
    frame_id: Annotated[str | None, Query(max_length=64, description="A stored frame's id, or an upload's.")] = None,
    object_id: Annotated[str | None, Query(max_length=64, description="A discovered object's id.")] = None,
) -> answers.Hits:
    """The best shots for one of `text`, `frame_id` and `object_id`: one hit a shot, best first."""
    picture = None if frame_id is None else await service.quick.run(lambda: service.picture(frame_id))
    return await _answered(service, picture, options | {"text": text, "object_id": object_id})


@router.post("/search")
async def search_upload(
    service: Served, options: Options, picture: Annotated[Picture, Depends(uploaded)]
) -> answers.Hits:
    """The best shots for a picture, or for the object in its `box`."""
    return await _answered(service, picture, options)


async def _answered(service: Service, picture: Picture | None, options: dict[str, Any]) -> answers.Hits:
    def work() -> answers.Hits:
        hits = service.store.search(picture.data if picture else None, **options)
        return answers.Hits(hits=list(map(answers.Hit.of, hits)))

    is_heavy = options["rerank"] or options["box"] or options.get("object_id")
    if picture:
        return await (service.in_turn(picture, work) if is_heavy else service.lane_for(picture).run(work))
    return await (service.heavy if is_heavy else service.quick).run(work)
