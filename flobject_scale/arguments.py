"""The one declaration of the filters and of the search options, and the checks of arguments that calls share."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, cast, get_args, get_type_hints

from flobject_scale.errors import UsageError
from flobject_scale.names import FITTING_SCORE, FLAGS, OBJECT_SHORTLIST, SHORTLIST

PathName = str | os.PathLike[str]  # a path or an address, as a caller gives it
PathNames = PathName | Iterable[PathName]  # one, or several

FilterKind = Literal["paths", "classes", "flags", "seconds", "number", "switch", "expression"]
_LIST_KINDS = ("paths", "classes", "flags")


class Filter(NamedTuple):
    """How a filter is offered. The command line and HTTP each know how to read every kind of value."""

    option: str  # on the command line. HTTP writes it with underscores
    kind: FilterKind
    help: str
    lower_bound_of: str = ""  # "time", or a column of shots
    upper_bound_of: str = ""


class Filters(TypedDict, total=False):
    """The filters as keyword arguments. The command line's options and HTTP's parameters are made from these."""

    sources: Annotated[PathNames, Filter("source", "paths", "Only this file, folder or glob.")]
    labels: Annotated[str | Iterable[str], Filter("label", "classes", "Only this class.")]
    start: Annotated[float | None, Filter("start", "seconds", "Only from here in each video.", lower_bound_of="time")]
    end: Annotated[float | None, Filter("end", "seconds", "Only up to here in each video.", upper_bound_of="time")]
    min_duration: Annotated[
        float | None,
        Filter("min-duration", "seconds", "Only shots, events or tracks this long or more.", lower_bound_of="duration"),
    ]
    max_duration: Annotated[
        float | None,
        Filter("max-duration", "seconds", "Only shots, events or tracks this long or less.", upper_bound_of="duration"),
    ]
    min_motion: Annotated[
        float | None,
        Filter("min-motion", "number", "Only shots with at least this motion; 1 is brisk.", lower_bound_of="motion"),
    ]
    max_motion: Annotated[
        float | None, Filter("max-motion", "number", "Only shots with at most this motion.", upper_bound_of="motion")
    ]
    min_camera_motion: Annotated[
        float | None,
        Filter(
            "min-camera-motion",
            "number",
            "Only shots with at least this camera motion.",
            lower_bound_of="camera_motion",
        ),
    ]
    max_camera_motion: Annotated[
        float | None,
        Filter(
            "max-camera-motion", "number", "Only shots with at most this camera motion.", upper_bound_of="camera_motion"
        ),
    ]
    min_object_motion: Annotated[
        float | None,
        Filter(
            "min-object-motion",
            "number",
            "Only shots with at least this object motion.",
            lower_bound_of="object_motion",
        ),
    ]
    max_object_motion: Annotated[
        float | None,
        Filter(
            "max-object-motion", "number", "Only shots with at most this object motion.", upper_bound_of="object_motion"
        ),
    ]
    flags: Annotated[str | Iterable[str], Filter("flag", "flags", f"Only shots with this flag: {', '.join(FLAGS)}.")]
    without_flags: Annotated[str | Iterable[str], Filter("no-flag", "flags", "Only shots without this flag.")]
    without_repeats: Annotated[bool, Filter("no-repeats", "switch", "Leave out the copies that `duplicates` found.")]
    where: Annotated[
        str | None,
        Filter("where", "expression", "A condition on stored or computed columns, as in `rate > 30`."),
    ]


FILTERS: dict[str, Filter] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Filters, include_extras=True).items()
}


class SearchOption(NamedTuple):
    """How a search option is offered. The command line and HTTP each know how to read every kind of value."""

    kind: Literal["count", "encoder", "switch", "score"]
    help: str


ENCODER_HELP = "gist, learned, words, flda, sift-pyramid or text. The default is the scene descriptor."


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """How to search, whatever the query. The command line's options and HTTP's parameters are made from these."""

    k: Annotated[int, SearchOption("count", "The most hits for each query.")] = 10
    by: Annotated[str | None, SearchOption("encoder", ENCODER_HELP)] = None
    rerank: Annotated[
        bool, SearchOption("switch", "Order the shortlist by SIFT Flow alignment, or for an object by patch tokens.")
    ] = False
    shortlist: Annotated[
        int | None, SearchOption("count", f"Shots to rerank: {SHORTLIST}, or {OBJECT_SHORTLIST} for an object.")
    ] = None
    min_score: Annotated[
        float | None, SearchOption("score", f"Leave out hits that score less; for a text, {FITTING_SCORE} by default.")
    ] = None

    def __post_init__(self) -> None:
        require_at_least(1, k=self.k)
        if self.shortlist is not None:
            require_at_least(1, shortlist=self.shortlist)
        if not 0 <= (self.min_score or 0) <= 1:
            raise UsageError(f"min_score cannot be {self.min_score}; scores are from 0 to 1")


def search_parameters(reader_for: Callable[[str, SearchOption], object]) -> list[inspect.Parameter]:
    """Return a keyword parameter for each search option, for a signature that Typer or FastAPI reads.

    `reader_for(name, option)` gives the parameter's annotation: Typer's `Option`, or FastAPI's `Query`.
    """
    parameters = []
    for name, hint in get_type_hints(SearchOptions, include_extras=True).items():
        value_type, declared = get_args(hint)
        annotation = Annotated[value_type, reader_for(name, declared)]  # type: ignore[valid-type]
        default = getattr(SearchOptions, name)
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )
    return parameters


def checked_filters(filters: Mapping[str, Any]) -> Filters:
    """Check the filters' names, flags and bounds, and return a copy.

    In the copy, each filter that takes several values is a list, since an iterator can be read only once.
    """
    for name in filters:
        if name not in FILTERS:
            raise TypeError(f"{name!r} is no filter; there are {', '.join(FILTERS)}")
    checked = dict(filters)
    for name, declared in FILTERS.items():
        if declared.kind in _LIST_KINDS:
            checked[name] = listed(filters.get(name) or ())
        if declared.kind == "flags":
            for flag in checked[name]:
                if flag not in FLAGS:
                    raise UsageError(f"there is no flag {flag!r}; choose from {', '.join(FLAGS)}")
    for quantity, (least, most) in ranges_in(checked).items():
        if not least <= most:
            raise UsageError(f"no {quantity} is at least {least:g} and at most {most:g}")
    return cast(Filters, checked)


def limits_whole_shots(name: str) -> bool:
    """Tell whether a filter goes by a column of the shots table, and so is one that no still passes."""
    declared = FILTERS[name]
    quantity = declared.lower_bound_of or declared.upper_bound_of
    return declared.kind == "flags" or quantity not in ("", "time")


def has_shot_limits(filters: Mapping[str, Any]) -> bool:
    """Tell whether any filter that goes by a column of the shots table is set. They must be `checked_filters`."""
    for name, value in filters.items():
        is_set = bool(value) if isinstance(value, list) else value is not None
        if is_set and limits_whole_shots(name):
            return True
    return False


def ranges_in(filters: Mapping[str, Any]) -> dict[str, tuple[float, float]]:
    """Return the least and the most of each quantity that the filters bound, such as "duration"."""
    least = {}
    most = {}
    for name, value in filters.items():
        declared = FILTERS[name]
        if value is not None and declared.lower_bound_of:
            least[declared.lower_bound_of] = _number(name, value)
        if value is not None and declared.upper_bound_of:
            most[declared.upper_bound_of] = _number(name, value)
    return {quantity: (least.get(quantity, -math.inf), most.get(quantity, math.inf)) for quantity in least | most}


def _number(name: str, value: Any) -> float:
    """Return a filter's value as a number, or raise a `UsageError`."""
    try:
        return float(value)
    except (TypeError, ValueError):
        unit = " of seconds, as in 90.5" if FILTERS[name].kind == "seconds" else ""
        raise UsageError(f"{name} cannot be {value!r}; give a number{unit}") from None


def listed(names: PathNames) -> list[str]:
    """Return one name, or several, as a list of strings."""
    if isinstance(names, str | os.PathLike):
        return [os.fspath(names)]
    return [os.fspath(name) for name in names]


def optional_path(name: PathName | None) -> str | None:
    """Return a path as a string, or None if none was given."""
    return os.fspath(name) if name else None


def require_at_least(least: float, /, **values: float) -> None:
    """Raise a `UsageError` that names the first of the values that is below `least`, or NaN."""
    for name, value in values.items():
        if not value >= least:
            raise UsageError(f"{name} cannot be {value}; give {least} or more")


def check_zone(zone: Sequence[float] | None) -> None:
    """Raise a `UsageError` if a zone is given, and is no box."""
    if zone is not None and not (len(zone) == 4 and all(map(math.isfinite, zone)) and min(zone[2:]) > 0):
        raise UsageError("a zone is x, y, width and height in the source's pixels, with a width and height above 0")


def box_in(text: str) -> tuple[float, ...]:
    """Parse a box that is written as "X,Y,WIDTH,HEIGHT"."""
    try:
        x, y, width, height = map(float, text.split(","))
    except ValueError:
        raise UsageError("a box is X,Y,WIDTH,HEIGHT in the picture's pixels, as in 40,30,200,120") from None
    return x, y, width, height
