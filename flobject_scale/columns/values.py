"""Checking what a user's function returns, and converting it for Arrow. Each refusal says what the function gave."""

import math
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from flobject_scale.store.column_tables import ValueTypes

_LARGEST_EXACT_INTEGER = 2**53  # in float64


class BadValueError(Exception):
    """A result cannot be stored. Its message follows "the function gave"."""


def results_by_frame(returned: Any, frames: int) -> list[Any]:
    """Return one result for each frame of a batch. A dict of lists becomes a list of dicts."""
    if isinstance(returned, Mapping) and returned:
        columns = [_as_list(values, frames) for values in returned.values()]
        return [dict(zip(returned, row, strict=True)) for row in zip(*columns, strict=True)]
    return _as_list(returned, frames)


def typed_values(result: Any, function_name: str) -> tuple[dict[str, Any], ValueTypes]:
    """Return one frame's values by column, and their types. A lone value's column is named after the function."""
    if result is None:
        return {}, {}
    values: dict[str, Any] = {}
    types: ValueTypes = {}
    by_column = result if isinstance(result, Mapping) else {function_name: result}
    for name, value in by_column.items():
        values[name], types[name] = _typed_value(value)
    return values, types


def united_types(earlier: ValueTypes, new: ValueTypes) -> ValueTypes:
    """Merge two sets of column types, or raise if they disagree. Either may be empty, and None is an unknown type."""
    if not (earlier and new):
        return earlier or new
    if earlier.keys() != new.keys():
        raise BadValueError(
            f"the columns {', '.join(map(str, new))}, after {', '.join(earlier)} for other frames; "
            "give every frame the same keys, with None for no value"
        )
    for name, value_type in new.items():
        if value_type and earlier[name] and value_type != earlier[name]:
            raise BadValueError(
                f"a {value_type} for {name}, after a {earlier[name]} for other frames; "
                "keep to one type, or change the function's version to start again"
            )
    return {name: value_type or new[name] for name, value_type in earlier.items()}


def _as_list(values: Any, frames: int) -> list[Any]:
    """Return what a function gave for a batch as a list, after checking that it has one item for each frame."""
    if hasattr(values, "tolist"):  # an array of NumPy, torch or Arrow
        values = values.tolist()
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Set | Mapping):
        what = "None" if values is None else f"one {type(values).__name__}"
        raise BadValueError(f"{what} for a batch of {frames}; return a list with one value for each frame")
    values = list(values)
    if len(values) != frames:
        raise BadValueError(f"a list of {len(values)} for a batch of {frames}; return one value for each frame")
    return values


def _typed_value(value: Any) -> tuple[Any, str | None]:
    """Return one value in the form that is stored, with the name of its type. None has no type."""
    if hasattr(value, "tolist"):  # a scalar or array of NumPy or torch
        value = value.tolist()
    if value is None:
        return None, None
    if isinstance(value, bool):
        return value, "flag"
    if isinstance(value, int | float):
        return _number(value), "number"
    if isinstance(value, str):
        return value.encode(errors="replace").decode(), "text"  # Parquet cannot hold a lone surrogate
    if isinstance(value, list | tuple):
        return _vector(value), f"vector of {len(value)}"
    raise BadValueError(f"a value of type {type(value).__name__}; return a number, a text, a flag, a vector or None")


def _number(value: float) -> float | None:
    """Return any number as a float, so that a first value of 0 does not fix a column's type. NaN is no value."""
    if isinstance(value, int) and abs(value) > _LARGEST_EXACT_INTEGER:
        raise BadValueError("an integer too large to store exactly; return it as a text")
    return None if math.isnan(value) else float(value)


def _vector(values: list[Any] | tuple[Any, ...]) -> np.ndarray:
    """Convert a flat list of numbers to (n,) float32."""
    if not values:
        raise BadValueError("an empty list; return None for no value")
    if not all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        raise BadValueError("a list that is not flat, or not all numbers; flatten an array, or join texts into one")
    return np.array(values, np.float32)
