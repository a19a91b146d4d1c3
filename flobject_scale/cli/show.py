"""Results, for people and as JSON."""

import json
import os
import posixpath
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, TypeVar

from typer import Exit

from flobject_scale.errors import BadInputError, MissingInputError, NotFoundError, UnavailableError, UsageError
from flobject_scale.progress import clock, printable

if TYPE_CHECKING:
    from flobject_scale.ingest.extract import Intake
    from flobject_scale.search.by_text import Closest
    from flobject_scale.search.searcher import Hit
    from flobject_scale.settings import Settings
    from flobject_scale.store.folder import Folder
    from flobject_scale.upkeep.status import Status

Input = TypeVar("Input")

_FEW = 10
_DRAWN = (
    ".objectness.jpg",
    ".objects.jpg",
    ".topics.jpg",
    ".overlay.jpg",
    ".confidence.png",
    ".boxes.jpg",
    ".arrows.jpg",
)


def show(record: dict[str, Any], lines: Iterable[str], as_json: bool) -> None:
    print(json.dumps(record) if as_json else "\n".join(map(printable, lines)), flush=True)


def each_input(names: Sequence[Input], answer: Callable[[Input], None], key: str, as_json: bool) -> None:
    """A bad input among several is reported, and the others are still answered."""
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
    from flobject_scale.files.storage import absolute

    if not name.lower().endswith(suffix):
        raise UsageError(f"--out {name} should name a {suffix} file")
    place, file = posixpath.split(absolute(name))
    return out_folder(place, settings), file


def stems_of_images(names: Sequence[str], settings: "Settings") -> dict[str, str]:
    """The images that the names mean, without earlier results, and what each one's results are called."""
    from flobject_scale.ingest.listing.inputs import list_queries

    stems = distinct_stems(
        [uri for uri in list_queries(names, settings.source) if uri in names or not uri.endswith(_DRAWN)]
    )
    if not stems:
        raise UsageError("those folders hold only earlier results; name the original images")
    return stems


def distinct_stems(images: Sequence[str]) -> dict[str, str]:
    """What each image's results are called. Images that share a stem keep their folders and extensions too."""
    stems = {image: PurePosixPath(image).stem for image in images}
    uses = Counter(stem.casefold() for stem in stems.values())
    shared = {image: os.path.abspath(image) for image, stem in stems.items() if uses[stem.casefold()] > 1}
    common = os.path.commonpath(list(map(os.path.dirname, shared.values())) or ["/"])
    return stems | {image: os.path.relpath(path, common) for image, path in shared.items()}


def show_hits(query: str, hits: list["Hit"], column: str, as_json: bool) -> None:
    """Show a table with a column for the kind of query: whether each hit is the same picture, or its box."""

    def remark(hit: "Hit") -> str:
        box = ",".join(f"{number:.0f}" for number in getattr(hit, "box", ()))
        return {"picture": "same" if hit.same else "similar", "box": box}.get(column, "")

    width = max(map(len, (column, *map(remark, hits)))) + 2 if column else 0
    lines = [query, f"  {'score':<7}{column:<{width}}{'time':<12}{'shot':<26}source" if hits else "  nothing fits"]
    for hit in hits:
        shot = "" if hit.time is None else f"{'~' * hit.approximate}{clock(hit.start)} to {clock(hit.end)}"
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


def show_status(status: "Status", as_json: bool, intake: "Intake | None" = None, *, everything: bool = False) -> None:
    record = asdict(status) | ({"inputs": asdict(intake)} if intake else {})
    lines = (f"{label:<12}{text}" for label, text in _status_lines(status, intake, None if everything else _FEW))
    show(record, lines, as_json)


def _status_lines(status: "Status", intake: "Intake | None", most: int | None) -> Iterator[tuple[str, str]]:
    from flobject_scale.upkeep.status import ending_of

    if intake:
        parts = {"failed": intake.failed, "known by their contents": intake.recognised, "excluded": intake.excluded}
        parts["other files passed over"] = intake.passed_over
        rest = "".join(f", {count:,} {what}" for what, count in parts.items() if count)
        yield "inputs", f"{intake.listed:,} listed, {intake.processed:,} processed{rest}"
    yield "sources", f"{status.videos:,} videos, {status.images:,} images"
    yield "frames", f"{status.frames:,}; {status.pairs:,} pairs, {status.moving_pairs:,} with independent motion"
    if status.features == "learned":
        yield "features", f"learned, from {status.settings['features.model']}"
    words = status.vocabulary
    yield "vocabulary", "{words:,} words, from {sampled:,} of {frames:,} frames".format(**words) if words else "none"
    for name, model in status.models.items():
        text = "{method}, {topics} topics, {sweeps:,} sweeps on {pairs:,} of {available:,} pairs".format(**model)
        yield "model", f"{name}: {text}" + (f", perplexity {model['perplexity']:,.0f}" if model["perplexity"] else "")
        if not model["current"]:
            yield "", "it is of an earlier vocabulary, and `flobject train` replaces it"
    if not status.models:
        yield "model", "none"
    lacks = f"; it lacks {status.unindexed:,}, which `flobject index` adds" if status.unindexed else ""
    yield "index", f"{status.indexed:,} frames{lacks}"
    if encoded := sum(part["frames"] for part in status.indexes.get("text", ())):
        yield "text", f"{encoded:,} frames stand for their shots, by {status.settings['features.text_model']}"
    for name, column in status.columns.items():
        types = ", ".join(f"{key} ({value_type or 'no value'})" for key, value_type in column.columns.items())
        yield "column", f"{name}, version {column.version}: {types or 'no value'}; {column.frames:,} frames"
        if column.behind:
            yield "", f"it is behind by {column.behind:,} frames, which `flobject compute {column.function}` adds"
    yield "size", f"{status.bytes / 1e6:,.1f} MB"
    for run in [run for run in status.runs if run["seconds"]][-1:]:
        stages = ", ".join(f"{stage} {seconds:,.1f} s" for stage, seconds in run["seconds"].items())
        yield "last run", stages + "; it did not finish" * (not run["finished"])
    for run in status.unfinished_runs:
        yield "stopped", ending_of(run)
    if status.writer:
        yield "writer", status.writer
    if status.unfinished:
        yield "unfinished", f"{status.unfinished:,} videos, which the next run completes"
    if status.key_frames_only:
        what = f"{status.key_frames_only:,} videos have only these, and approximate shots"
        yield "key frames", f"{what}; `{status.upgrade}` extracts them in full"
    if status.outdated:
        yield (
            "outdated",
            f"{status.outdated:,} sources are from an older extractor; `flobject run --refresh` renews them",
        )
    if status.gone:
        yield "gone", f"{status.gone:,} sources have no file any more; `flobject remove --gone` forgets them"
    if status.removed:
        yield "removed", f"{len(status.removed):,} sources, which runs leave out"
    for path in status.damaged:
        yield "damaged", path
    for label, troubles in (
        ("quarantined", status.quarantined),
        ("partial", status.partial),
        ("skipped", status.skipped),
    ):
        for trouble in troubles[:most]:
            yield label, f"{trouble.source}: {trouble.reason}"
        if most and len(troubles) > most:
            yield label, f"and {len(troubles) - most:,} more, which `flobject status` lists"
