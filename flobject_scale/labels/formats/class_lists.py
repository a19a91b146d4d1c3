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
    has_ids: bool = True  # False if the file gave none, and its names were numbered in order


class _Entry(NamedTuple):
    """One class of a list, as its line gives it."""

    line: int
    id: int | None
    name: str
    colour: list[int]
    text_after_name: str = ""  # further cells of text, such as "van" in `3,car,van`


def read_class_list(text: str, uri: str) -> ClassList:
    """Parse a name on each line, with or without an id and a colour. Without ids, the names count from 0."""
    if re.search(r"^names\s*:", text, re.MULTILINE):
        return _from_yaml(text, uri)
    lines = list(_lines(text))
    entries = _below_headings(lines, uri)
    if entries is None:
        entries = _without_headings(lines, uri)
    if entries and entries[0].id is None and normal_name(entries[0].name) == "__ignore__":  # labelme numbers it -1
        del entries[0]
    if not entries:
        raise UsageError(f"{uri} names no class; write an id and a name on each line, like `3 car`")
    return _checked_list(entries, uri)


def _checked_list(entries: list[_Entry], uri: str) -> ClassList:
    """Build a class list from a file's entries, and raise at the first that is malformed or contradicts another."""
    class_list = ClassList(has_ids=entries[-1].id is not None)
    # The lines `3,car,red` and `4,car,blue` both give the name `car`. Only the text after it shows that they differ.
    text_after: dict[str, str] = {}
    for position, entry in enumerate(entries):
        where = f"{uri}, line {entry.line}"
        name = normal_name(entry.name)
        class_id = position if entry.id is None else entry.id
        has_id = entry.id is not None
        if not name or has_id != class_list.has_ids:  # either all entries have ids, or none has
            raise UsageError(f"{where}: expected an id and a name, like `3 car`")
        if class_id > MAX_CLASS_ID or class_list.names.get(class_id, name) != name:
            raise UsageError(f"{where}: id {class_id} is given twice, or is over {MAX_CLASS_ID}")
        if name in text_after and text_after[name] != entry.text_after_name:
            raise UsageError(f'{where}: two classes start with {entry.name}; quote each whole name, as "a, b"')
        class_list.names[class_id] = name
        text_after[name] = entry.text_after_name
        if len(entry.colour) == 3 and max(entry.colour) < 256:
            packed_rgb = int.from_bytes(entry.colour)
            class_list.colours.setdefault(packed_rgb, class_id)  # the first class with a colour keeps it
    return class_list


def read_yolo_names(text: str, uri: str) -> ClassList:
    """Parse the class list beside YOLO's labels. Each whole line is a name, unless it is YAML or numbered from 0."""
    names = dict(enumerate(map(normal_name, text.strip().splitlines())))
    is_numbered = all(re.match(rf"{number}\W+\w", name) for number, name in names.items())
    if is_numbered or uri.lower().endswith((".yaml", ".yml")):
        return read_class_list(text, uri)
    return ClassList({number: name for number, name in names.items() if name})


def read_synonyms(text: str, uri: str) -> dict[str, str]:
    """Parse lines like `car, auto, van`, and return each name's class, which is the first name on its line."""
    class_of: dict[str, str] = {}
    for number, line in _lines(text):
        where = f"{uri}, line {number}"
        cells = (quoted or plain for quoted, plain in re.findall(r'\s*"([^"]*)"|([^,;:=\t|]+)', line))
        names = [name for name in map(normal_name, cells) if name]
        if len(names) == 1 and re.search(r"\W", names[0]):  # several words, with an unknown separator
            raise UsageError(f"{where}: expected a class and its other names, like `car, auto, van`")
        for name in names:
            if name.startswith(">"):  # from an arrow, as in `auto => car`
                raise UsageError(f"{where}: put the class first, then a comma")
            if name in class_of and class_of[name] != names[0]:
                raise UsageError(f"{where}: {name} already means {class_of[name]}")
            class_of[name] = names[0]
    return class_of


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line that is not empty, a comment, or Excel's `sep=`."""
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line.strip(f' "{_SEPARATORS}') and not line.startswith(("#", "sep=")):
            yield number, line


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
    """Return the first of `_SEPARATORS` that a line has outside quotes, or else a comma."""
    unquoted = re.sub(r'"[^"]*"', "", line)
    return next((separator for separator in _SEPARATORS if separator in unquoted), ",")


def _split(line: str, separator: str) -> list[str]:
    """Split one line of CSV into cells without their quotes and outer spaces."""
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _below_headings(lines: list[tuple[int, str]], uri: str) -> list[_Entry] | None:
    """Find a line of headings among the first ten, and read the lines below it by its columns.

    Return None if there is no such line. `lines` are pairs of line number and text.
    """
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
            return [_Entry(number, None, row.strip('"'), []) for number, row in rows]  # one column, of names
        has_numbers = any(map(_NUMBER.fullmatch, words))  # then it is a class's line, as headings have none
        if len(columns) > 1 and not has_numbers:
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
    """Return the column numbers of "id", "name", "r", "g" and "b", for those that a line of headings has."""
    columns: dict[str, int] = {}
    for key, pattern in _HEADINGS.items():
        for column, word in enumerate(words):
            if pattern.fullmatch(word):
                columns.setdefault(key, column)
    return columns


def _in_columns(line_number: int, cells: list[str], columns: dict[str, int], heading_count: int, uri: str) -> _Entry:
    """Read one line's cells as an entry. `columns` says which cells hold the "name", and any "id", "r", "g" and "b"."""
    named_cells = {key: cells[column] if column < len(cells) else "" for key, column in columns.items()}
    name = named_cells.pop("name")
    for key, cell in named_cells.items():
        if not _WHOLE.fullmatch(cell):
            raise UsageError(f"{uri}, line {line_number}: {key} should be a whole number, and is {cell!r}")
    numbers = {key: int(float(cell)) for key, cell in named_cells.items()}
    colour = [numbers[channel] for channel in "rgb" if channel in numbers]
    return _Entry(line_number, numbers.get("id"), name, colour, text_after_name=", ".join(cells[heading_count:]))


def _without_headings(lines: list[tuple[int, str]], uri: str) -> list[_Entry]:
    """Read a list that has no headings: as lines with ids or colours, or else as `car 3`, or else as bare names."""
    entries = [_entry(*line) for line in lines]
    has_id_or_colour = [entry.id is not None or bool(entry.colour) for entry in entries]
    if any(has_id_or_colour):
        first = has_id_or_colour.index(True)  # any lines above it are a title
        is_half_or_more = sum(has_id_or_colour) * 2 >= len(entries)
        if is_half_or_more or all(has_id_or_colour[first:]):
            return entries[first:]

    ids_last = []
    for number, line in lines:
        if parts := re.fullmatch(r"(\D+?)[\s:=]+(\d{1,5})", line):
            ids_last.append(_Entry(number, int(parts[2]), parts[1], []))
    # Each line must have a name of its own. In `zone 1` and `zone 2`, the numbers are part of the names.
    if len({entry.name for entry in ids_last}) == len(lines):
        return ids_last

    has_skipped_line = any(later - earlier > 1 for (earlier, _), (later, _) in pairwise(lines))
    if has_skipped_line:  # it may or may not stand for an id, so the names cannot be numbered
        raise UsageError(
            f"{uri} has names without ids, and a gap between them; delete the gap and any title, or give ids"
        )
    return [_Entry(number, None, line.strip(f' "{_SEPARATORS}'), []) for number, line in lines]


def _entry(number: int, line: str) -> _Entry:
    """Read one line of a list without headings. Its first cell of text is the name.

    If it has exactly three whole numbers, they are a colour. Otherwise the first is the id, and a colour may follow.
    """
    cells = [cell for cell in _cells(line) if cell]
    texts = [cell for cell in cells if not _NUMBER.fullmatch(cell) and not re.fullmatch(r"#[0-9a-fA-F]{6}", cell)]
    if not texts and len(cells) > 1:  # a class whose name is a number
        texts = [cells.pop(1)]
    numbers = [int(float(cell)) for cell in cells if _WHOLE.fullmatch(cell)] if texts else []
    name, *text_after_name = texts or cells
    if len(numbers) == 3:
        return _Entry(number, None, name, numbers)
    return _Entry(number, numbers[0] if numbers else None, name, numbers[1:4], ", ".join(text_after_name))


def _from_yaml(text: str, uri: str) -> ClassList:
    """Parse YOLO's data.yaml, whose `names` are a list or a mapping from ids."""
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
