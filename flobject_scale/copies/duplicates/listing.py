"""List the stored pairs under their sources' current names, together with the pairs of identical files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, product
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.copies.duplicates.evidence import Row, preferred_names, remembered_preference
from flobject_scale.copies.duplicates.keeping import GONE, KEPT, NOT_COMPARED
from flobject_scale.copies.duplicates.spans import MAX_PAIRED
from flobject_scale.settings import Access
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import stored_pairs
from flobject_scale.store.entries import Source
from flobject_scale.store.originals import FileState

Kind = Literal["identical", "whole", "contained", "partial"]

_PAIRS_AT_ONCE = 1024
_SAME_BYTES = "has the same bytes"
_SPAN_COLUMNS = ("a_start", "a_end", "b_start", "b_end", "score", "kind", "shared_by")


@dataclass(frozen=True)
class Duplicate:
    """A span that two sources share. `a` is the one to take it from. Stills have no times."""

    a: str
    b: str
    a_start: float | None
    a_end: float | None
    b_start: float | None
    b_end: float | None
    score: float
    kind: Kind
    keep: str | None  # the file that has all that the others of its group have, if one does
    shared_by: int  # sources that have this span
    a_reason: str | None  # why `a` is kept or not, such as "has no sound"
    b_reason: str | None


class _NamedPair(NamedTuple):
    """A stored pair, or two names of one source, before the files have been looked at."""

    names: tuple[str, ...]
    sources: Sequence[Source]
    row: Row


def listed_pairs(
    catalogue: Catalogue, sources: Sequence[str], against: Sequence[str], access: Access
) -> Iterator[Duplicate]:
    """Yield the pairs with one side among the patterns `sources`, and the other among `against`. Empty means any."""
    first_names = catalogue.matching(sources) if sources else None
    second_names = catalogue.matching(against) if against else None

    def is_wanted(a: str, b: str) -> bool:
        return (first_names is None or a in first_names) and (second_names is None or b in second_names)

    wanted = (pair for pair in _named_pairs(catalogue) if is_wanted(*pair.names) or is_wanted(*reversed(pair.names)))
    return filter(None, map(_FileChecker(catalogue, access).checked, wanted))


def page_of_pairs(catalogue: Catalogue, offset: int, limit: int, access: Access) -> tuple[list[Duplicate], bool]:
    """Return a page of all pairs, and whether more follow. Pairs whose files have changed leave the page short."""
    pairs = list(islice(_named_pairs(catalogue), offset, offset + limit + 1))
    page = list(filter(None, map(_FileChecker(catalogue, access).checked, pairs[:limit])))
    return page, len(pairs) > limit


def _named_pairs(catalogue: Catalogue) -> Iterator[_NamedPair]:
    """Yield each stored pair once for each combination of its sources' names, and then the pairs of identical files."""
    table = stored_pairs(catalogue)
    for batch in table.to_batches(_PAIRS_AT_ONCE):
        rows = batch.to_pylist()
        sources = catalogue.sources.get_many(row[side] for row in rows for side in ("a_id", "b_id"))
        for row in rows:
            a = sources[row["a_id"]]
            b = sources[row["b_id"]]
            for names in product(a.names[:MAX_PAIRED], b.names[:MAX_PAIRED]):
                yield _NamedPair(names, (a, b), row)
    yield from _identical_pairs(catalogue, table)


def _identical_pairs(catalogue: Catalogue, stored: pa.Table) -> Iterator[_NamedPair]:
    """Yield the pairs of names that have one source, and so are files with the same bytes.

    If the `stored` table has whole copies of that source too, the pairs get its advice on which to keep. With very many
    names, each is paired only with the first.
    """
    sources = catalogue.sources.where((pc.list_value_length(pc.field("names")) > 1) & (pc.field("frames") > 0))
    advice = _advice_by_source(stored, [source.source_id for source in sources])
    for source in sources:
        keep_id, reason = advice.get(source.source_id, (None, None))
        row = _identical_row(source) | {"keep_id": keep_id, "a_reason": reason, "b_reason": reason}
        first, *others = source.names
        name_pairs = combinations(source.names, 2) if len(source.names) <= MAX_PAIRED else product([first], others)
        for names in name_pairs:
            yield _NamedPair(names, (source, source), row)


def _advice_by_source(pairs: pa.Table, source_ids: list[str]) -> dict[str, tuple[str | None, str | None]]:
    """Return, for each of these sources that has a whole copy, the id of the source to keep and its own reason."""
    advice = {}
    for side in ("a", "b"):
        is_wanted = (pc.field("kind") == "whole") & pc.field(f"{side}_id").isin(pa.array(source_ids, pa.string()))
        for row in pairs.filter(is_wanted).to_pylist():
            advice[row[f"{side}_id"]] = row["keep_id"], row[f"{side}_reason"]
    return advice


def _identical_row(source: Source) -> Row:
    """Return the `_SPAN_COLUMNS` for two names of one source, which share all of it."""
    start, end = (0.0, source.duration) if source.kind == "video" else (None, None)
    times = {"a_start": start, "a_end": end, "b_start": start, "b_end": end}
    return times | {"score": 1.0, "kind": "identical", "shared_by": len(source.names)}


class _FileChecker:
    """Checks stored advice against the files as they are now. Advice to delete must not rest on an earlier look."""

    def __init__(self, catalogue: Catalogue, access: Access) -> None:
        self._catalogue = catalogue
        self._access = access
        self._preferred = preferred_names(catalogue, remembered_preference(catalogue))
        self._states: dict[str, dict[str, FileState]] = {}  # by source id, and then by name

    def checked(self, pair: _NamedPair) -> Duplicate | None:
        """Return a pair with up-to-date advice, or None for whole copies of which one now has other contents.

        Pairs that share only some footage have no advice, so their files are not looked at.
        """
        row = pair.row
        span = {name: row[name] for name in _SPAN_COLUMNS}
        a, b = pair.names
        a_reason = row["a_reason"]
        b_reason = row["b_reason"]
        if row["kind"] not in ("whole", "identical"):
            return Duplicate(a, b, keep=None, a_reason=a_reason, b_reason=b_reason, **span)
        a_source, b_source = pair.sources
        a_state = self._states_of(a_source)[a]
        b_state = self._states_of(b_source)[b]
        if FileState.DIFFERENT in (a_state, b_state):
            return None

        keep = self._name_to_keep(row["keep_id"], pair.sources) if row["keep_id"] else None
        if row["kind"] == "identical" and not keep:  # of two identical files, one can go in any case
            keep = self._name_to_keep(a_source.source_id, pair.sources)
            a_reason = b_reason = KEPT
        a_reason = _current_reason(a, a_state, a_reason, keep)
        b_reason = _current_reason(b, b_state, b_reason, keep)
        return Duplicate(a, b, keep=keep, a_reason=a_reason, b_reason=b_reason, **span)

    def _states_of(self, source: Source) -> dict[str, FileState]:
        """Return the state of the file at each of a source's names. Each source is looked at once."""
        if source.source_id not in self._states:
            originals = self._catalogue.originals(source, self._access)
            self._states[source.source_id] = {original.name: original.state for original in originals}
        return self._states[source.source_id]

    def _name_to_keep(self, source_id: str, loaded: Sequence[Source]) -> str | None:
        """Return the best name that still has a source's file, or None if there is none.

        A file that is known to be unchanged comes first, then one that is no symlink, and then one that the user
        prefers. If the source is among `loaded`, it is not read from the catalogue again.
        """
        loaded_by_id = {source.source_id: source for source in loaded}
        source = loaded_by_id.get(source_id) or self._catalogue.sources.get(source_id)
        states = self._states_of(source) if source else {}

        def rank(name: str) -> tuple[bool, bool, bool]:
            return states[name] is not FileState.SAME, os.path.islink(name), name not in self._preferred

        existing = (name for name, state in states.items() if state not in (FileState.MISSING, FileState.DIFFERENT))
        return min(existing, key=rank, default=None)


def _current_reason(name: str, state: FileState, stored_reason: str | None, keep: str | None) -> str:
    """Return why the file at one name is kept or not, given its state now and the reason stored for its source."""
    if state is FileState.MISSING:
        return GONE
    if stored_reason == KEPT and name != keep:  # the source is kept, but under another of its names
        return _SAME_BYTES
    return stored_reason or NOT_COMPARED
