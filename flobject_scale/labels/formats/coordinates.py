"""Plain lists of points or boxes, in CSV or JSON."""

import csv
import io
import json
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from flobject_scale.errors import BadInputError
from flobject_scale.ingest.listing.csv_list import find_header, heading
from flobject_scale.labels.formats.records import numbers_in

POINT = ("x", "y")
BOX = ("x", "y", "width", "height")
_TOTALS = ("total", "totals", "sum")


class Coordinates(NamedTuple):
    """Points or boxes, each with whatever else its row says."""

    rows: list[dict[str, Any]]  # by the file's own names
    columns: tuple[str, ...]  # its names for x and y, and for a box's width and height
    numbers: np.ndarray  # (n, 2) or (n, 4)


def coordinates_in_csv(text: str) -> Coordinates:
    """Parse a table with the columns x and y, and for boxes width and height."""
    lines = io.StringIO(text, newline="").readlines()
    found = find_header(lines, {"x"})
    if not found:
        raise BadInputError("it has no column `x`; its first row should be `x,y`, or `x,y,width,height`")
    header_line, separator, _ = found
    reader = csv.reader(lines[header_line:], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        header, *body = ([cell.strip() for cell in cells] for cells in reader)
    except csv.Error as error:
        raise BadInputError(f"{error}; check its quotes") from None
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise BadInputError("two of its columns have one name")
    rows: list[dict[str, Any]] = []
    for cells in body:
        if any(cells[len(header) :]):
            raise BadInputError(f"row {len(rows) + 1} has more cells than the header")
        if cells and heading(cells[0]).rstrip(":") in _TOTALS:
            raise BadInputError(f"row {len(rows) + 1} is a total; delete it")
        if any(cells) and cells != header:
            rows.append({name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name})
    return _checked(rows)


def coordinates_in_json(text: str) -> Coordinates:
    """Parse a list whose items are [x, y], [x, y, width, height], or objects with those keys."""
    rows = []
    for number, item in enumerate(parsed_json(text), 1):
        if isinstance(item, dict):
            rows.append(item)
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
    given = {heading(name): name for row in rows for name in row}
    wanted: tuple[str, ...] = POINT
    if "width" in given or "height" in given:
        wanted = BOX
    elif "w" in given and "h" in given:
        wanted = (*POINT, "w", "h")
    columns = tuple(given.get(name, name) for name in wanted)
    numbers = []
    for number, row in enumerate(rows, 1):
        try:
            values = numbers_in([row.get(name) for name in columns], "coordinates").reshape(len(columns))
        except (BadInputError, ValueError):
            raise BadInputError(f"row {number} needs a number for each of {', '.join(columns)}") from None
        if (values[2:] <= 0).any():
            raise BadInputError(f"row {number} has a box with no area")
        numbers.append(values)
    if np.max(numbers) <= 1 and np.min(numbers) >= 0 and np.any(np.mod(numbers, 1)):
        raise BadInputError("all its coordinates are between 0 and 1; give them in pixels")
    return Coordinates(rows, columns, np.array(numbers))
