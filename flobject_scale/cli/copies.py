"""Where a clip or a picture is from, and which sources repeat each other."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from flobject_scale.cli.options import AsJson, with_store, with_store_and_workers
from flobject_scale.cli.show import for_each_input, show
from flobject_scale.progress import clock, printable

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.copies.duplicates.listing import Duplicate
    from flobject_scale.copies.matching.match import Match

app = Typer()


@app.command()
@with_store
def match(
    store: "Store",
    files: Annotated[list[str], Argument(metavar="FILE...", help="Clips or pictures, or folders of them.")],
    source: Annotated[
        list[str] | None, Option(metavar="PATH", help="Only in this file, folder or glob; may be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say where in the corpus each clip or picture is from, if anywhere."""
    from flobject_scale.ingest.listing.inputs import list_queries

    def answer(query: str) -> None:
        show_matches(query, store.match(query, sources=source or ()), as_json)

    for_each_input(list_queries(files, store.settings().source, videos=True), answer, "query", as_json)


@app.command()
@with_store_and_workers
def duplicates(
    store: "Store",
    sources: Annotated[
        list[str] | None, Argument(metavar="[SOURCE...]", help="List only pairs with a side among these.")
    ] = None,
    against: Annotated[
        list[str] | None, Option(metavar="PATH", help="And with the other side here, as for leaks; may be repeated.")
    ] = None,
    prefer: Annotated[
        list[str] | None, Option(metavar="PATH", help="Of equally good copies, keep the one here; may be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find the spans that sources share. Run again, it compares only what is new. It deletes nothing."""
    pairs = store.duplicates(sources or (), against=against or (), prefer=prefer or ())
    if as_json:
        for pair in pairs:
            print(json.dumps(vars(pair)))
    else:
        for line in _duplicate_lines(pairs, is_grouped=not against):
            print(printable(line))


def show_matches(query: str, matches: list["Match"], as_json: bool) -> None:
    show({"query": query, "matches": list(map(asdict, matches))}, [query, *_match_lines(matches)], as_json)


def _time_range(start: float | None, end: float | None) -> str:
    """Format a span's start and end, or one time if they are equal."""
    return clock(start) if start == end else f"{clock(start)} to {clock(end)}"


def _match_lines(matches: list["Match"]) -> Iterator[str]:
    """Yield a table of one query's matches, with a footnote if any time is a guess."""
    yield f"  {'score':<7}{'in the query':<26}{'in the source':<27}source" if matches else "  no match"
    for match in matches:
        in_query = _time_range(match.query_start, match.query_end)
        in_source = _time_range(match.start, match.end)
        if match.ambiguous:
            in_source = f"?{in_source}"
        yield f"  {match.score:<7.2f}{in_query:<26}{in_source:<27}{match.source}"
    if any(match.ambiguous for match in matches):
        yield "  ? the view is that source's, but the time is a guess"


def _duplicate_lines(pairs: Iterable["Duplicate"], is_grouped: bool) -> Iterator[str]:
    """Yield the listing for people: groups of whole copies if `is_grouped`, the other pairs, and then the counts."""
    copies: list[Duplicate] = []
    spans: list[Duplicate] = []
    for pair in pairs:
        if is_grouped and pair.kind in ("identical", "whole"):
            copies.append(pair)
        else:
            spans.append(pair)
    groups = _groups(copies)
    for keep, reasons in groups:
        yield from _group_lines(keep, reasons)
        yield ""
    yield from map(_span_line, spans)
    count = f"shared spans: {len(spans):,}"
    yield f"groups of whole copies: {len(groups):,}; other {count}" if is_grouped else count


def _groups(copies: list["Duplicate"]) -> list[tuple[str | None, dict[str, str | None]]]:
    """Gather pairs of whole copies into groups, and return each as (file to keep, reasons by file).

    The file to keep is None if no copy is known to be the best. A reason says why that file is not the one to keep.
    """
    from scipy.cluster.hierarchy import DisjointSet

    # A group is known by its file to keep. Without one, it is the files that pairs connect.
    undecided = DisjointSet(name for pair in copies for name in (pair.a, pair.b))
    for pair in copies:
        if not pair.keep:
            undecided.merge(pair.a, pair.b)
    reasons_by_group: dict[tuple[str | None, str], dict[str, str | None]] = defaultdict(dict)
    for pair in copies:
        group_name = pair.keep or undecided[pair.a]  # the latter is one fixed member of the connected files
        reasons_by_group[pair.keep, group_name] |= {pair.a: pair.a_reason, pair.b: pair.b_reason}
    return [(keep, reasons) for (keep, _), reasons in reasons_by_group.items()]


def _group_lines(keep: str | None, reasons: dict[str, str | None]) -> Iterator[str]:
    """Yield a group of whole copies: the file to keep, and then each other file with the reason against it."""
    if keep:
        yield f"keep  {keep}"
    else:
        yield "no file has all that the others have, as far as is known:"
    label = "copy" if keep else "    "
    for name, reason in sorted(reasons.items()):
        if name != keep:
            yield f"{label}  {name}  ({reason})"


def _span_line(pair: "Duplicate") -> str:
    """Describe a span that two sources share, as in "0:05 to 0:09 of B is 1:00 to 1:04 of A"."""
    a = pair.a
    b = pair.b
    if pair.a_end is not None:  # stills have no times
        a = f"{_time_range(pair.a_start, pair.a_end)} of {a}"
        b = f"{_time_range(pair.b_start, pair.b_end)} of {b}"
    if pair.kind == "partial" and pair.b_reason:
        return f"{b} is like {a}  ({pair.b_reason})"
    others = f", and in {pair.shared_by - 2:,} more" if pair.shared_by > 2 else ""
    return f"{b} is {a}{others}"
