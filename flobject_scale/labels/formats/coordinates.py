"""Plain lists of points or boxes, in CSV or JSON."""

import csv
import io
import json
from typing import Any, NamedTuple

import numpy as np

from flobject_scale.errors import BadInputError
from flobject_scale.ingest.listing.csv_list import find_header, heading
from flobject_scale.labels.formats.records import numbers_in

POINT = ("x", "y")
BOX = ("x", "y", "width", "height")
_SHORT_NAMES = {"w": "width", "h": "height"}


class Coordinates(NamedTuple):
    """Points or boxes, each with whatever else its row says."""

    rows: list[dict[str, Any]]
    numbers: np.ndarray  # (n, 2) or (n, 4)

    @property
    def columns(self) -> tuple[str, ...]:
        return BOX[: self.numbers.shape[1]]


def coordinates_in_csv(text: str) -> Coordinates:
    """Parse a table with the columns x and y, and for boxes width and height."""
    lines = io.StringIO(text, newline="").readlines()
    found = find_header(lines, {"x"})
    if not found:
        raise BadInputError("it has no header; its first row should be `x,y`, or `x,y,width,height`")
    header_line, separator, header = found
    rows: list[dict[str, Any]] = []
    try:
        for cells in csv.reader(lines[header_line + 1 :], delimiter=separator, skipinitialspace=True, strict=True):
            if any(cell.strip() for cell in cells[len(header) :]):
                raise BadInputError(f"row {len(rows) + 1} has more cells than the header")
            if any(map(str.strip, cells)) and list(map(heading, cells)) != header:
                padded = [*map(str.strip, cells), *[""] * len(header)]
                rows.append({name: cell for name, cell in zip(header, padded, strict=False) if name})
    except csv.Error as error:
        raise BadInputError(f"{error}; check its quotes") from None
    return _checked(rows)


def coordinates_in_json(text: str) -> Coordinates:
    """Parse a list whose items are [x, y], [x, y, width, height], or objects with those keys."""
    rows = []
    for number, item in enumerate(parsed_json(text), 1):
        if isinstance(item, dict):
            rows.append({heading(key): value for key, value in item.items()})
        elif isinstance(item, list) and len(item) in (len(POINT), len(BOX)):
            rows.append(dict(zip(BOX, item, strict=False)))
        else:
            raise BadInputError(f"item {number} is neither [x, y] nor [x, y, width, height]")
    return _checked(rows)


def parsed_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"it is not JSON ({error})") from None


def _checked(rows: list[dict[str, Any]]) -> Coordinates:
    """Return rows with their numbers, or raise for the first that is no proper point or box."""
    if not rows:
        raise BadInputError("it has no points or boxes")
    rows = [{_SHORT_NAMES.get(name, name): value for name, value in row.items()} for row in rows]
    columns = BOX if any("width" in row or "height" in row for row in rows) else POINT
    numbers = []
    for number, row in enumerate(rows, 1):
        try:
            values = numbers_in([row.get(name) for name in columns], "coordinates").reshape(len(columns))
        except (BadInputError, ValueError):
            raise BadInputError(f"row {number} needs a number for each of {', '.join(columns)}") from None
        if (values[2:] <= 0).any():
            raise BadInputError(f"row {number} has a box with no area")
        numbers.append(values)
    return Coordinates(rows, np.array(numbers))
