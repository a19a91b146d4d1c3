"""The parameters that several routes share, each with its description."""

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, Path, Query

from flobject_scale.arguments import ENCODER_HELP, FILTERS, Filter, SearchOption, search_parameters
from flobject_scale.names import FLAGS, MAX_EXPRESSION_LENGTH, Flag
from flobject_scale.web.service import Served

_OF_A_FRAME = "A stored frame's id, or an upload's."
_OF_AN_OBJECT = "A discovered object's id, or a track's."

FrameId = Annotated[str, Path(max_length=64, description=_OF_A_FRAME)]
SourceId = Annotated[str, Path(max_length=64, description="A source's `id`.")]
ObjectId = Annotated[str, Path(max_length=64, description=_OF_AN_OBJECT)]
Frame = Annotated[str, Query(max_length=64, description=_OF_A_FRAME)]
MaybeFrame = Annotated[str | None, Query(max_length=64, description=_OF_A_FRAME)]
MaybeObject = Annotated[str | None, Query(max_length=64, description=_OF_AN_OBJECT)]
By = Annotated[str | None, Query(max_length=64, description=ENCODER_HELP)]
Labels = Annotated[list[str], Query(default_factory=list, max_length=20, description="Only these classes.")]
SourceIds = Annotated[list[str], Query(default_factory=list, max_length=20, description="Only in these sources.")]
Offset = Annotated[int, Query(ge=0, le=10**9, description="How many to pass over.")]
Limit = Annotated[int, Query(ge=1, le=1000, description="The most to give.")]


def seconds(description: str) -> Any:
    """Return a query parameter for a time in a video."""
    return Query(ge=0, le=10**7, allow_inf_nan=False, description=description)


def _filter_parameter(name: str, declared: Filter) -> inspect.Parameter:
    """Return the parameter from which FastAPI reads a filter."""
    query = partial(Query, alias=_alias_of(declared), description=declared.help)
    repeated = partial(query, default_factory=list, max_length=20)
    number = partial(query, ge=0, le=10**7, allow_inf_nan=False)
    no_default = inspect.Parameter.empty  # FastAPI takes a list's default from its factory
    annotations_and_defaults = {
        "paths": (Annotated[list[str], repeated(description="Only in these sources.")], no_default),
        "classes": (Annotated[list[str], repeated()], no_default),
        "flags": (Annotated[list[Flag], repeated(max_length=len(FLAGS))], no_default),
        "seconds": (Annotated[float | None, number(description=f"{declared.help} In seconds.")], None),
        "number": (Annotated[float | None, number()], None),
        "switch": (Annotated[bool, query()], False),
        "expression": (Annotated[str | None, query(max_length=MAX_EXPRESSION_LENGTH)], None),
    }
    annotation, default = annotations_and_defaults[declared.kind]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _alias_of(declared: Filter) -> str:
    """Return a filter's name in a request. A request names sources by id, and never by path."""
    name = declared.option.replace("-", "_")
    return f"{name}_id" if declared.kind == "paths" else name


def _search_option(name: str, declared: SearchOption) -> Any:
    """Return the query parameter that reads a search option, within the limits of one request."""
    limits: dict[str, dict[str, Any]] = {
        "count": {"ge": 1, "le": 100},
        "encoder": {"max_length": 64},
        "switch": {},
        "score": {"ge": 0, "le": 1},
    }
    return Query(alias=name, description=declared.help, **limits[declared.kind])


def _collected(parameters: Iterable[inspect.Parameter]) -> Any:
    """Return a dependency that reads these parameters from a request, and gives them as a dict."""

    async def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    collect.__signature__ = inspect.Signature(list(parameters))  # type: ignore[attr-defined]
    return Depends(collect)


_DECLARED_FILTERS = _collected(_filter_parameter(name, declared) for name, declared in FILTERS.items())


async def _filters(
    service: Served,
    filters: Annotated[dict[str, Any], _DECLARED_FILTERS],
    videos_only: Annotated[bool, Query(description="Leave out stills.")] = False,
) -> dict[str, Any]:
    """Return a request's filters as the `Store` takes them."""
    filters = filters | {"sources": await service.names_of(filters["sources"])}
    if videos_only and filters["start"] is None:
        filters["start"] = 0  # any bound on time leaves out stills, which have none
    return filters


FILTER_PARAMETERS = [*map(_alias_of, FILTERS.values()), "videos_only"]
Filters = Annotated[dict[str, Any], Depends(_filters)]
SearchOptions = Annotated[dict[str, Any], _collected(search_parameters(_search_option))]
