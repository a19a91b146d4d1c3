"""A CSV list of inputs, however a spreadsheet saved it."""

import csv
import io
import posixpath
import re

from charset_normalizer import from_bytes

from flobject_scale.errors import UsageError
from flobject_scale.store.storage import S3_SCHEME, absolute

_ONE_COLUMN = "\x1f"  # a separator that no name holds: in a list of one column, a comma is part of a name
_SEPARATORS = (_ONE_COLUMN, ",", ";", "\t", "|")
_HEADER_WITHIN = 50  # lines


def read_list(data: bytes, uri: str) -> list[tuple[str, str]]:
    """Each row's source and next image (or ""), as URIs. Relative paths start from the list's own folder."""
    text = str(from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best() or "")
    lines = io.StringIO(text, newline="").readlines()
    start, separator, header = _find_header(lines, uri)
    first = header.index("path" if "path" in header else "image")
    second = header.index("next_image") if "next_image" in header else None
    if any(header.count(name) > 1 for name in ("path", "image", "next_image")) or {"path", "image"} <= {*header}:
        raise UsageError(f"{uri} has more than one column of paths; keep `path`, or `image` and `next_image`")

    rows = []
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            where = f"{uri}, line {start + 1 + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UsageError(
                    f"{where}: more cells than the header has; put quotes around a name with a {separator!r}"
                )
            source, partner = (
                cells[at].strip() if at is not None and at < len(cells) else "" for at in (first, second)
            )
            if partner and not source:
                raise UsageError(f"{where}: a next_image without an image")
            if source and _heading(source) != header[first]:
                rows.append((_resolved(source, uri), partner and _resolved(partner, uri)))
    except csv.Error as error:
        raise UsageError(f"{uri}, line {start + 1 + reader.line_num}: {error}; check its quotes") from None
    return rows


def _find_header(lines: list[str], uri: str) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
            header = [_heading(cell) for cell in cells]
            if "path" in header or "image" in header:
                return number, separator, header
    raise UsageError(f"{uri} has no header; its first row should be `path`, or `image,next_image`")


def _heading(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().casefold())


def _resolved(path: str, list_uri: str) -> str:
    if "://" in path:
        return absolute(path)
    path = path.replace("\\", "/")
    if path.startswith(("/", "~/")):
        return absolute(path)
    joined = posixpath.join(posixpath.dirname(list_uri), path)
    if joined.startswith(S3_SCHEME):
        return S3_SCHEME + posixpath.normpath(joined.removeprefix(S3_SCHEME))
    return absolute(joined)
