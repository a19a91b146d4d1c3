"""The files that name classes: lists and label maps of any tool, YOLO's data.yaml, and synonyms."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import yaml

from flobject_scale.errors import UsageError
from flobject_scale.store.label_tables import MAX_CLASS_ID, normal_name

_SEPARATORS = "\t;|,"
_HEADINGS = {
    "id": re.compile(r"(class|label|category|pixel|train)?[ _]?(id|idx|index|value|number)"),
    "name": re.compile(r"(class|label|category)?[ _]?names?|class(es)?|labels?|categor(y|ies)"),
    **{colour[0]: re.compile(f"{colour[0]}|{colour}") for colour in ("red", "green", "blue")},
}
_NAME = r"(?:\d+[ -]?(?=[^\W\d]))?[^\d\s;|,#:=-].*?"  # it may start with a number, as `2-wheeler` does
_WHOLE = re.compile(r"[0-9]{1,9}(\.0*)?")
_NUMBER = re.compile(r"-?[0-9][0-9.,]*")


@dataclass
class ClassList:
    """The classes that a file names, by id."""

    names: dict[int, str] = field(default_factory=dict)
    colours: dict[int, int] = field(default_factory=dict)  # ids, by red, green and blue as one number
    has_key_points: bool = False  # YOLO's, which follow each box
    has_ids: bool = True  # or else the names were counted


class _Entry(NamedTuple):
    """One class of a list, as its line gives it."""

    line: int
    id: int | None
    name: str
    colour: list[int]
    more: str = ""  # a text that follows the name


def read_class_list(text: str, uri: str) -> ClassList:
    """Parse a name on each line, with or without an id and a colour. Without ids, the names count from 0."""
    if re.search(r"^names\s*:", text, re.MULTILINE):
        return _from_yaml(text, uri)
    lines = list(_lines(text))
    if (entries := _below_headings(lines, uri)) is None:
        entries = _without_headings(lines, uri)
    if entries and entries[0].id is None and normal_name(entries[0].name) == "__ignore__":  # labelme's -1
        del entries[0]
    if not entries:
        raise UsageError(f"{uri} names no class; write an id and a name on each line, like `3 car`")
    class_list = ClassList(has_ids=entries[-1].id is not None)
    text_after = dict[str, str]()
    for position, (line, given, name, colour, more) in enumerate(entries):
        number = position if given is None else given
        if not normal_name(name) or (given is None) != (entries[-1].id is None):
            raise UsageError(f"{uri}, line {line}: expected an id and a name, like `3 car`")
        if number > MAX_CLASS_ID or class_list.names.setdefault(number, normal_name(name)) != normal_name(name):
            raise UsageError(f"{uri}, line {line}: id {number} is given twice, or is over {MAX_CLASS_ID}")
        if text_after.setdefault(normal_name(name), more) != more:
            raise UsageError(f'{uri}, line {line}: two classes start with {name}; quote each whole name, as "a, b"')
        if len(colour) == 3 and max(colour) < 256:
            class_list.colours.setdefault(int.from_bytes(colour), number)
    return class_list


def read_yolo_names(text: str, uri: str) -> ClassList:
    """Parse a list of YOLO's tools. Each line is a name, whatever it looks like, unless they are numbered from 0."""
    names = dict(enumerate(map(normal_name, text.strip().splitlines())))
    if uri.lower().endswith((".yaml", ".yml")) or all(re.match(rf"{n}\W+\w", name) for n, name in names.items()):
        return read_class_list(text, uri)
    return ClassList({number: name for number, name in names.items() if name})


def read_synonyms(text: str, uri: str) -> dict[str, str]:
    """Parse lines that each give a class and then its other names."""
    merged: dict[str, str] = {}
    for number, line in _lines(text):
        names = [normal_name(quoted or plain) for quoted, plain in re.findall(r'\s*"([^"]*)"|([^,;:=\t|]+)', line)]
        names = list(filter(None, names))
        if len(names) < 2 and re.search(r"\W", "".join(names)):
            raise UsageError(f"{uri}, line {number}: expected a class and its other names, like `car, auto, van`")
        for name in names:
            if name.startswith(">") or merged.setdefault(name, names[0]) != names[0]:
                problem = (
                    f"{name} already means {merged[name]}" if name in merged else "put the class first, then a comma"
                )
                raise UsageError(f"{uri}, line {number}: {problem}")
    return merged


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line that is not empty, a comment, or Excel's `sep=`."""
    stripped = enumerate((line.strip() for line in text.splitlines()), 1)
    return ((n, line) for n, line in stripped if line.strip(f' "{_SEPARATORS}') and not line.startswith(("#", "sep=")))


def _cells(line: str) -> list[str]:
    """Split a line into cells, by the first known layout that fits it."""
    if parts := re.fullmatch(r"(.+?):(\d+),(\d+),(\d+)(?::.*)?", line):  # CVAT's label map
        return list(parts.groups())
    if parts := re.fullmatch(r"((?:\d+\s+){3,4})(\D.*)", line):  # a colour first, as CamVid has it
        return [*parts[1].split(), parts[2]]
    # `3 car`, `3: car` or `3 - car`, perhaps with a colour after it.
    if parts := re.fullmatch(rf"(\d+)(?:\s*[:=]\s*| +- +| +)({_NAME})((?: +\d+){{3}})?", line):
        return [parts[1], parts[2].strip('"'), *(parts[3] or "").split()]
    return _split(line, _separator_of(line))


def _separator_of(line: str) -> str:
    unquoted = re.sub(r'"[^"]*"', "", line)
    return next((separator for separator in _SEPARATORS if separator in unquoted), ",")


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _below_headings(lines: list[tuple[int, str]], uri: str) -> list[_Entry] | None:
    """Return the entries by the columns that a line of headings names, or None if there is no such line."""
    for position, (heading_number, heading) in enumerate(lines[:10]):
        words = [normal_name(cell) for cell in _cells(heading)]
        rows = lines[position + 1 :]
        columns = _named_columns(words)
        is_lone_heading = position == 0 and len(words) == 1 and "name" in columns
        if is_lone_heading and all(_entry(*row).id is None for row in rows):
            if words == ["label"]:
                raise UsageError(
                    f"{uri}, line {heading_number}: `label` may be a heading or a class; delete it, or give ids"
                )
            return [_Entry(number, None, row.strip('"'), []) for number, row in rows]
        if len(columns) > 1 and not any(map(_NUMBER.fullmatch, words)):
            if "name" not in columns:
                raise UsageError(f"{uri}, line {heading_number}: no column is headed `name`")
            separator = _separator_of(heading)
            entries = []
            for number, row in rows:
                cells = _split(row, separator) if separator in row else _cells(row)
                entries.append(_in_columns(number, cells, columns, len(words), uri))
            return entries
    return None


def _named_columns(words: list[str]) -> dict[str, int]:
    """Return the first column that each of `_HEADINGS` fits, if any does."""
    columns: dict[str, int] = {}
    for key, pattern in _HEADINGS.items():
        for column, word in enumerate(words):
            if pattern.fullmatch(word):
                columns.setdefault(key, column)
    return columns


def _in_columns(line: int, cells: list[str], columns: dict[str, int], width: int, uri: str) -> _Entry:
    """Read a line's cells by their headings, of which there are `width`."""
    named_cells = {key: "".join(cells[column : column + 1]) for key, column in columns.items()}
    name = named_cells.pop("name")
    for key, cell in named_cells.items():
        if not _WHOLE.fullmatch(cell):
            raise UsageError(f"{uri}, line {line}: {key} should be a whole number, and is {cell!r}")
    numbers = {key: int(float(cell)) for key, cell in named_cells.items()}
    return _Entry(
        line, numbers.get("id"), name, [numbers[key] for key in "rgb" if key in named_cells], ", ".join(cells[width:])
    )


def _without_headings(lines: list[tuple[int, str]], uri: str) -> list[_Entry]:
    """Return the entries by what each line looks like. Lines above the first with an id or a colour are a title."""
    entries = [_entry(*line) for line in lines]
    has_id_or_colour = [entry.id is not None or bool(entry.colour) for entry in entries]
    if any(has_id_or_colour):
        first = has_id_or_colour.index(True)
        if sum(has_id_or_colour) * 2 >= len(entries) or all(has_id_or_colour[first:]):
            return entries[first:]
    trailing = [re.fullmatch(r"(\D+?)[\s:=]+(\d{1,5})", line) for _, line in lines]
    if all(trailing) and len({parts[1] for parts in trailing if parts}) == len(lines):  # `car 3`, but not `zone 3`
        return [_Entry(n, int(parts[2]), parts[1], []) for (n, _), parts in zip(lines, trailing, strict=True) if parts]
    if len(lines) > 1 and any(later - earlier > 1 for (earlier, _), (later, _) in pairwise(lines)):
        raise UsageError(
            f"{uri} has names without ids, and a gap between them; delete the gap and any title, or give ids"
        )
    return [_Entry(number, None, line.strip(f' "{_SEPARATORS}'), []) for number, line in lines]


def _entry(number: int, line: str) -> _Entry:
    """Read a line that has no headings. Three whole numbers are a colour; otherwise the first is the id."""
    cells = [cell for cell in _cells(line) if cell]
    texts = [cell for cell in cells if not _NUMBER.fullmatch(cell) and not re.fullmatch(r"#[0-9a-fA-F]{6}", cell)]
    if not texts and len(cells) > 1:  # a class whose name is a number
        texts = [cells.pop(1)]
    numbers = [int(float(cell)) for cell in cells if _WHOLE.fullmatch(cell)] if texts else []
    name, *more = texts or cells
    if len(numbers) == 3:
        return _Entry(number, None, name, numbers)
    return _Entry(number, numbers[0] if numbers else None, name, numbers[1:4], ", ".join(more))


def _from_yaml(text: str, uri: str) -> ClassList:
    try:
        document = yaml.load(text, yaml.BaseLoader)  # every value stays text, a class named "no" too
        given = document["names"]
        pairs = enumerate(given) if isinstance(given, list) else given.items()
        names = {int(number): normal_name(name) for number, name in pairs}
    except (yaml.YAMLError, RecursionError, TypeError, ValueError, KeyError, AttributeError):
        raise UsageError(f"{uri} should be YAML with a list of `names`, like `names: [car, bus]`") from None
    if not all(name and 0 <= number <= MAX_CLASS_ID for number, name in names.items()):
        raise UsageError(f"{uri} has an empty name, or an id that is not from 0 to {MAX_CLASS_ID}")
    return ClassList(names, has_key_points="kpt_shape" in document)
