"""The parameters that several routes share, each with its description."""

from typing import Annotated, Any

from fastapi import Depends, Path, Query

from flobject_scale.names import Flag
from flobject_scale.web.service import Served

_OF_A_FRAME, _OF_AN_OBJECT = "A stored frame's id, or an upload's.", "A discovered object's id."

FrameId = Annotated[str, Path(max_length=64, description=_OF_A_FRAME)]
SourceId = Annotated[str, Path(max_length=64, description="A source's `id`.")]
ObjectId = Annotated[str, Path(max_length=64, description=_OF_AN_OBJECT)]
Frame = Annotated[str, Query(max_length=64, description=_OF_A_FRAME)]
MaybeFrame = Annotated[str | None, Query(max_length=64, description=_OF_A_FRAME)]
MaybeObject = Annotated[str | None, Query(max_length=64, description=_OF_AN_OBJECT)]
By = Annotated[str | None, Query(max_length=64, description="An encoder; by default, the store's scene descriptor.")]
Labels = Annotated[list[str], Query(default_factory=list, max_length=20, description="Only these classes.")]
SourceIds = Annotated[list[str], Query(default_factory=list, max_length=20, description="Only in these sources.")]
Offset = Annotated[int, Query(ge=0, le=10**9, description="How many to pass over.")]
Limit = Annotated[int, Query(ge=1, le=1000, description="The most to give.")]


def seconds(description: str) -> Any:
    return Query(ge=0, le=10**7, allow_inf_nan=False, description=description)


def _flags(description: str) -> Any:
    return Query(default_factory=list, max_length=3, description=description)


async def _filters(
    service: Served,
    label: Labels,
    source_id: SourceIds,
    flag: Annotated[list[Flag], _flags("Only shots with all of these flags.")],
    no_flag: Annotated[list[Flag], _flags("Only shots with none of these.")],
    start: Annotated[float | None, seconds("Only from so many seconds into each video.")] = None,
    end: Annotated[float | None, seconds("Only up to so many.")] = None,
    min_duration: Annotated[float | None, seconds("Only shots of so many seconds or more.")] = None,
    max_duration: Annotated[float | None, seconds("Only shots of so many or fewer.")] = None,
    min_motion: Annotated[float | None, seconds("Only shots with this much motion; 1 is brisk.")] = None,
    max_motion: Annotated[float | None, seconds("Only shots with no more.")] = None,
    videos_only: Annotated[bool, Query(description="Leave out stills.")] = False,
    no_repeats: Annotated[bool, Query(description="Leave out the copies that `duplicates` found.")] = False,
) -> dict[str, Any]:
    return {
        "labels": label,
        "sources": await service.names_of(source_id),
        "start": 0 if videos_only and start is None else start,  # a still has no time
        "end": end,
        "min_duration": min_duration,
        "max_duration": max_duration,
        "min_motion": min_motion,
        "max_motion": max_motion,
        "flags": flag,
        "without_flags": no_flag,
        "without_repeats": no_repeats,
    }


Filters = Annotated[dict[str, Any], Depends(_filters)]
