"""Results, for people and as JSON."""

import json
import os
import posixpath
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, TypeVar

from typer import Exit

from flobject_scale.errors import BadInputError, MissingInputError, NotFoundError, UnavailableError, UsageError
from flobject_scale.progress import clock, printable

if TYPE_CHECKING:
    from flobject_scale.search.by_text import Closest
    from flobject_scale.search.searcher import Hit
    from flobject_scale.settings import Settings
    from flobject_scale.store.folder import Folder

Input = TypeVar("Input")

_RESULT_SUFFIXES = (
    ".objectness.jpg",
    ".objects.jpg",
    ".topics.jpg",
    ".overlay.jpg",
    ".confidence.png",
    ".boxes.jpg",
    ".arrows.jpg",
)


def show(record: dict[str, Any], lines: Iterable[str], as_json: bool) -> None:
    """Print a result: the record as one line of JSON, or else the lines for people."""
    print(json.dumps(record) if as_json else "\n".join(map(printable, lines)), flush=True)


def each_input(names: Sequence[Input], answer: Callable[[Input], None], key: str, as_json: bool) -> None:
    """Call `answer` for each input. A bad one is reported, and the command fails only if all are bad.

    `key` names the input in an error's JSON.
    """
    failures = []
    for name in names:
        try:
            answer(name)
        except (BadInputError, MissingInputError, NotFoundError, UnavailableError) as error:
            failures.append(error)
            print(f"error: {printable(str(error))}", file=sys.stderr)
            if as_json and len(names) > 1:
                show({key: str(name), "error": str(error)}, (), as_json)
    if len(failures) == len(names):
        raise Exit(failures[0].exit_code)


def out_folder(name: str, settings: "Settings") -> "Folder":
    from flobject_scale.files.storage import absolute
    from flobject_scale.store.folder import Folder

    return Folder(absolute(name), settings.store)


def out_file(name: str, suffix: str, settings: "Settings") -> tuple["Folder", str]:
    """Return the folder and the name of an `--out` file, which must have that suffix."""
    from flobject_scale.files.storage import absolute

    if not name.lower().endswith(suffix):
        raise UsageError(f"--out {name} should name a {suffix} file")
    place, file = posixpath.split(absolute(name))
    return out_folder(place, settings), file


def stems_of_images(names: Sequence[str], settings: "Settings") -> dict[str, str]:
    """Map each image that the names mean to the stem of its results. Earlier results in a folder are skipped."""
    from flobject_scale.ingest.listing.inputs import list_queries

    images = [uri for uri in list_queries(names, settings.source) if uri in names or not uri.endswith(_RESULT_SUFFIXES)]
    stems = distinct_stems(images)
    if not stems:
        raise UsageError("those folders hold only earlier results; name the original images")
    return stems


def distinct_stems(images: Sequence[str]) -> dict[str, str]:
    """Map each image to the stem of its results. Images that share a stem keep their folders and extensions too."""
    stems = {image: PurePosixPath(image).stem for image in images}
    uses = Counter(stem.casefold() for stem in stems.values())
    shared = {image: os.path.abspath(image) for image, stem in stems.items() if uses[stem.casefold()] > 1}
    common = os.path.commonpath(list(map(os.path.dirname, shared.values())) or ["/"])
    return stems | {image: os.path.relpath(path, common) for image, path in shared.items()}


def show_hits(query: str, hits: list["Hit"], column: str, as_json: bool) -> None:
    """Show a table with a column for the kind of query: whether each hit is the same picture, or its box."""

    def remark(hit: "Hit") -> str:
        if column == "picture":
            return "same" if hit.same else "similar"
        if column == "box":
            return ",".join(f"{number:.0f}" for number in getattr(hit, "box", ()))
        return ""

    width = max(map(len, (column, *map(remark, hits)))) + 2 if column else 0
    lines = [query, f"  {'score':<7}{column:<{width}}{'time':<12}{'shot':<26}source" if hits else "  nothing fits"]
    for hit in hits:
        mark = "~" if hit.approximate else ""
        shot = "" if hit.time is None else f"{mark}{clock(hit.start)} to {clock(hit.end)}"
        time = f"?{clock(hit.time)}" if hit.ambiguous else clock(hit.time)
        lines.append(f"  {hit.score:<7.3f}{remark(hit):<{width}}{time:<12}{shot:<26}{hit.source}")
    if any(hit.ambiguous for hit in hits):
        lines.append("  ? the view is that source's, but the time is a guess")
    if any(hit.approximate for hit in hits):
        lines.append("  ~ approximate, from key frames only")
    record: dict[str, Any] = {"query": query, "hits": list(map(asdict, hits))}
    if closest := getattr(hits, "closest", None):
        record["closest"] = asdict(closest)
        lines.append(f"  closest: {_closest_in_words(closest)}")
    show(record, lines, as_json)


def _closest_in_words(closest: "Closest") -> str:
    parts = [closest.source if closest.time is None else f"{closest.source} at {clock(closest.time)}"]
    parts.append(f"score {closest.score:.3f}")
    if closest.looks_like:
        parts.append(f'looks like "{closest.looks_like}"')
    return ", ".join(parts)
