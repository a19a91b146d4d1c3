"""A CSV list of inputs, however a spreadsheet saved it."""

import csv
import difflib
import io
import posixpath
import re
from typing import NamedTuple

from flobject_scale.errors import UsageError
from flobject_scale.files.clouds import cloud_of
from flobject_scale.files.storage import Info, absolute, decoded_text
from flobject_scale.files.whole_files import LIST, read_whole
from flobject_scale.settings import Access

_ONE_COLUMN = "\x1f"  # a separator that no name holds: in a list of one column, a comma is part of a name
_SEPARATORS = (_ONE_COLUMN, ",", ";", "\t", "|")
_HEADER_WITHIN = 50  # lines


class CsvRow(NamedTuple):
    """One line of a list."""

    where: str  # the list and line, for messages
    path: str  # a URI
    partner: str  # the next image's URI, or ""
    cells: dict[str, str]  # by `heading`

    def as_written(self, folder: str) -> str:
        """Return the path without following its links, so that `--exclude` can match it. `folder` is the list's."""
        if not self.path.startswith("/"):
            return self.path
        written = self.cells.get("path") or self.cells["image"]
        return posixpath.normpath(posixpath.join(folder, written))


def read_list(file: Info, access: Access, root: str | None = None) -> list[CsvRow]:
    """Read and parse a CSV list of inputs, as `read_rows` does."""
    return read_rows(read_whole(file, LIST, access), file.uri, root)


def read_rows(data: bytes, uri: str, root: str | None = None) -> list[CsvRow]:
    """Parse a CSV list of inputs. Relative paths start from `root`, which by default is the list's own folder."""
    lines = io.StringIO(decoded_text(data), newline="").readlines()
    folder = root or posixpath.dirname(uri)
    found = find_header(lines, {"path", "image"})
    if not found:
        raise UsageError(f"{uri} has no header; its first row should be `path`, or `image,next_image`")
    header_line, separator, header = found
    _check_header(header, uri)
    path_column = "path" if "path" in header else "image"
    reader = csv.reader(lines[header_line + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    first_line = header_line + 2  # the one after the header, counted from 1
    where = f"{uri}, line {first_line}"
    rows = []
    try:
        for values in reader:
            cells = _cells_by_heading(values, header, separator)
            path = cells[path_column].rstrip(",;")  # a list of one column may have stray separators after its paths
            partner = cells.get("next_image", "")
            if partner and not path:
                raise UsageError("a next_image without an image")
            if path and heading(path) != path_column:  # concatenated lists repeat the header line
                rows.append(
                    CsvRow(where, _resolved(path, folder), _resolved(partner, folder) if partner else "", cells)
                )
            where = f"{uri}, line {first_line + reader.line_num}"  # of the next row
    except csv.Error as error:
        raise UsageError(f"{where}: {error}; check its quotes") from None
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return rows


def _cells_by_heading(values: list[str], header: list[str], separator: str) -> dict[str, str]:
    """Return a line's cells by column, with "" for those that it lacks. A cell beyond the header is an error."""
    if any(value.strip() for value in values[len(header) :]):
        raise UsageError(f"more cells than the header has; put quotes around a name with a {separator!r}")
    return dict.fromkeys(header, "") | dict(zip(header, map(str.strip, values), strict=False))


def heading(cell: str) -> str:
    """Return a column's name in its standard spelling: "Next image" becomes "next_image"."""
    return re.sub(r"[\s-]+", "_", cell.strip().casefold())


def find_header(lines: list[str], columns: set[str]) -> tuple[int, str, list[str]] | None:
    """Find the first line that has one of these columns. Return its index, its separator and its headings."""
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
            header = [heading(cell) for cell in cells]
            if columns.intersection(header):
                return number, separator, header
    return None


def _check_header(header: list[str], uri: str) -> None:
    """Raise if the header has several columns of paths, or one that looks like a misspelt `next_image`."""
    if header.count("path") + header.count("image") > 1 or header.count("next_image") > 1:
        raise UsageError(f"{uri} has more than one column of paths; keep `path`, or `image` and `next_image`")
    if "next_image" in header:
        return
    similar = difflib.get_close_matches("next_image", header, cutoff=0.85)
    if "next" in header:
        similar.append("next")
    if similar:
        raise UsageError(
            f"{uri} has a column `{similar[0]}`; name it `next_image` if it holds each pair's second image"
        )


def _resolved(path: str, folder: str) -> str:
    """Return the URI of a listed path. A relative one starts from `folder`, and may have Windows' backslashes."""
    if "://" in path:
        return absolute(path)
    path = path.replace("\\", "/")
    if path.startswith(("/", "~/")):
        return absolute(path)
    joined = posixpath.join(folder, path)
    if cloud := cloud_of(joined):
        return cloud.scheme + posixpath.normpath(joined.removeprefix(cloud.scheme))
    return absolute(joined)
