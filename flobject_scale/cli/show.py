"""Results, for people and as JSON."""

import json
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, TypeVar

from typer import Exit

from flobject_scale import logs
from flobject_scale.errors import INPUT_ERRORS, UsageError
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


def for_each_input(inputs: Sequence[Input], answer: Callable[[Input], None], json_key: str, as_json: bool) -> None:
    """Call `answer` for each input. A bad one is reported, and the command fails only if all are bad.

    `json_key` names the input in an error's JSON.
    """
    failures = []
    for item in inputs:
        try:
            answer(item)
        except INPUT_ERRORS as error:
            failures.append(error)
            logs.write(f"error: {printable(str(error))}")
            if as_json and len(inputs) > 1:
                show({json_key: str(item), "error": str(error)}, (), as_json)
    if len(failures) == len(inputs):
        raise Exit(failures[0].exit_code)


def out_folder(name: str, settings: "Settings") -> "Folder":
    """Return the folder on disk or in a bucket that an `--out` option names."""
    from flobject_scale.files.storage import absolute
    from flobject_scale.store.folder import Folder

    return Folder(absolute(name), settings.store)


def out_file(name: str, suffix: str, settings: "Settings") -> tuple["Folder", str]:
    """Return the folder and the name of an `--out` file, which must have that suffix."""
    from flobject_scale.files.storage import absolute

    if not name.lower().endswith(suffix):
        raise UsageError(f"--out {name} should name a {suffix} file")
    folder_name, file = posixpath.split(absolute(name))
    return out_folder(folder_name, settings), file


def stems_of_images(names: Sequence[str], settings: "Settings") -> dict[str, str]:
    """List the images in some files or folders, and map each to the stem of its result files.

    Results of an earlier command are skipped, unless they are named themselves.
    """
    from flobject_scale.ingest.listing.inputs import list_queries

    uris = list_queries(names, settings.source)
    images = [uri for uri in uris if uri in names or not uri.endswith(_RESULT_SUFFIXES)]
    stems = distinct_stems(images)
    if not stems:
        raise UsageError("those folders hold only earlier results; name the original images")
    return stems


def distinct_stems(images: Sequence[str]) -> dict[str, str]:
    """Map each image to the stem of its result files.

    Images whose stems clash get their paths below their common folder instead, with the extensions.
    """
    stems = {image: PurePosixPath(image).stem for image in images}
    uses = Counter(stem.casefold() for stem in stems.values())
    clashing = {image: os.path.abspath(image) for image, stem in stems.items() if uses[stem.casefold()] > 1}
    if not clashing:
        return stems
    common_folder = os.path.commonpath([os.path.dirname(path) for path in clashing.values()])
    return stems | {image: os.path.relpath(path, common_folder) for image, path in clashing.items()}


def show_hits(query: str, hits: list["Hit"], extra_column: str, as_json: bool) -> None:
    """Print one query's hits, and for a text that nothing fits, what came closest.

    `extra_column` is "picture" to say whether each hit is the same picture, "box" to give its box, or "" for neither.
    """
    record: dict[str, Any] = {"query": query, "hits": list(map(asdict, hits))}
    lines = [query, *_hit_lines(hits, "box" if any(map(_track_id, hits)) else extra_column)]
    if closest := getattr(hits, "closest", None):
        record["closest"] = asdict(closest)
        lines.append(f"  closest: {_closest_in_words(closest)}")
    show(record, lines, as_json)


def _hit_lines(hits: list["Hit"], extra_column: str) -> Iterator[str]:
    """Yield a table of hits, with footnotes for the marks on its times. `extra_column` is as for `show_hits`."""
    if not hits:
        yield "  nothing fits"
        return
    cells = [_extra_cell(hit, extra_column) for hit in hits]
    width = max(map(len, (extra_column, *cells))) + 2 if extra_column else 0
    span_title = "shot or track" if any(map(_track_id, hits)) else "shot"
    yield f"  {'score':<7}{extra_column:<{width}}{'time':<12}{span_title:<26}source"
    for hit, cell in zip(hits, cells, strict=True):
        mark = "~" if hit.approximate else ""
        shot = "" if hit.time is None else f"{mark}{clock(hit.start)} to {clock(hit.end)}"
        time = f"?{clock(hit.time)}" if hit.ambiguous else clock(hit.time)
        track = f"  track {_track_id(hit)}" if _track_id(hit) else ""
        yield f"  {hit.score:<7.3f}{cell:<{width}}{time:<12}{shot:<26}{hit.source}{track}"
    if any(hit.ambiguous for hit in hits):
        yield "  ? the view is that source's, but the time is a guess"
    if any(hit.approximate for hit in hits):
        yield "  ~ approximate, from key frames only"


def _track_id(hit: "Hit") -> str:
    """Return the id of the track that a hit is, or "" for the hit of a shot."""
    return getattr(hit, "track_id", "")


def _extra_cell(hit: "Hit", extra_column: str) -> str:
    """Return a hit's text in the column that `show_hits` adds for its kind of query."""
    if extra_column == "picture":
        return "same" if hit.same else "similar"
    if extra_column == "box":
        return ",".join(f"{number:.0f}" for number in getattr(hit, "box", ()))
    return ""


def _closest_in_words(closest: "Closest") -> str:
    """Describe the frame that came closest to a text: where it is, its score, and what it looks like."""
    parts = [closest.source if closest.time is None else f"{closest.source} at {clock(closest.time)}"]
    parts.append(f"score {closest.score:.3f}")
    if closest.looks_like:
        parts.append(f'looks like "{closest.looks_like}"')
    return ", ".join(parts)
