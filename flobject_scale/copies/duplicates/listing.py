"""The stored pairs under today's names, and those of identical files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, product
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.copies.duplicates.evidence import Row, preferred_names, remembered_preference
from flobject_scale.copies.duplicates.keeping import GONE, KEPT, NOT_COMPARED
from flobject_scale.copies.duplicates.stretches import MOST_PAIRED
from flobject_scale.settings import Access
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import stored_pairs
from flobject_scale.store.entries import Source
from flobject_scale.store.originals import FileState

Kind = Literal["identical", "whole", "contained", "partial"]

_PAIRS_AT_ONCE = 1024
_SAME_BYTES = "has the same bytes"
_STRETCH = ("a_start", "a_end", "b_start", "b_end", "score", "kind", "shared_by")


@dataclass(frozen=True)
class Duplicate:
    """A stretch that two sources share. `a` is the one to take it from. Stills have no times."""

    a: str
    b: str
    a_start: float | None
    a_end: float | None
    b_start: float | None
    b_end: float | None
    score: float
    kind: Kind
    keep: str | None  # the file that has all that the others of its group have, if one does
    shared_by: int  # sources that have this stretch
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
    """Yield the pairs with a side among `sources` and the other among `against`. None means any."""
    first, second = (catalogue.matching(patterns) if patterns else None for patterns in (sources, against))

    def is_wanted(a: str, b: str) -> bool:
        return (first is None or a in first) and (second is None or b in second)

    wanted = (pair for pair in _named_pairs(catalogue) if is_wanted(*pair.names) or is_wanted(*pair.names[::-1]))
    return filter(None, map(_Files(catalogue, access).advised, wanted))


def page_of_pairs(catalogue: Catalogue, offset: int, limit: int, access: Access) -> tuple[list[Duplicate], bool]:
    """Return a page of all pairs, and whether more follow. Only its own files are looked at, so it can be short."""
    pairs = list(islice(_named_pairs(catalogue), offset, offset + limit + 1))
    return list(filter(None, map(_Files(catalogue, access).advised, pairs[:limit]))), len(pairs) > limit


def _named_pairs(catalogue: Catalogue) -> Iterator[_NamedPair]:
    table = stored_pairs(catalogue)
    for batch in table.to_batches(_PAIRS_AT_ONCE):
        rows = batch.to_pylist()
        known = catalogue.sources.get_many(row[side] for row in rows for side in ("a_id", "b_id"))
        for row in rows:
            a, b = known[row["a_id"]], known[row["b_id"]]
            for names in product(a.names[:MOST_PAIRED], b.names[:MOST_PAIRED]):
                yield _NamedPair(names, (a, b), row)

    twins = catalogue.sources.where((pc.list_value_length(pc.field("names")) > 1) & (pc.field("frames") > 0))
    advice = _advice_by_source(table, [source.source_id for source in twins])
    for source in twins:
        keep_id, reason = advice.get(source.source_id, (None, None))
        row = _identical(source) | {"keep_id": keep_id, "a_reason": reason, "b_reason": reason}
        first, *others = source.names
        pairs = combinations(source.names, 2) if len(source.names) <= MOST_PAIRED else product([first], others)
        yield from (_NamedPair(names, (source, source), row) for names in pairs)


def _advice_by_source(pairs: pa.Table, source_ids: list[str]) -> dict[str, tuple[str | None, str | None]]:
    """Return for each of some sources that is a whole copy the id of its group's file to keep, and its own reason."""
    advice = {}
    for side in "ab":
        is_wanted = (pc.field("kind") == "whole") & pc.field(f"{side}_id").isin(pa.array(source_ids, pa.string()))
        for row in pairs.filter(is_wanted).to_pylist():
            advice[row[f"{side}_id"]] = row["keep_id"], row[f"{side}_reason"]
    return advice


def _identical(source: Source) -> dict[str, Any]:
    times = (0.0, source.duration) if source.kind == "video" else (None, None)
    return dict(zip(_STRETCH, (*times, *times, 1.0, "identical", len(source.names)), strict=True))


class _Files:
    """What is at the sources' names at this moment. Advice to delete must not rest on an earlier look."""

    def __init__(self, catalogue: Catalogue, access: Access) -> None:
        self._catalogue = catalogue
        self._access = access
        self._preferred = preferred_names(catalogue, remembered_preference(catalogue))
        self._states: dict[str, dict[str, FileState]] = {}  # by source id, and then by name

    def advised(self, pair: _NamedPair) -> Duplicate | None:
        """Return a pair with its advice, or None for copies of which one name now holds something else."""
        row = pair.row
        stretch = {name: row[name] for name in _STRETCH}
        a, b = pair.names
        if row["kind"] not in ("whole", "identical"):
            return Duplicate(a, b, keep=None, a_reason=row["a_reason"], b_reason=row["b_reason"], **stretch)
        states = [self._states_of(source)[name] for source, name in zip(pair.sources, pair.names, strict=True)]
        if FileState.DIFFERENT in states:
            return None

        keep = self._name_to_keep(row["keep_id"], pair.sources) if row["keep_id"] else None
        reasons = row["a_reason"], row["b_reason"]
        if row["kind"] == "identical" and not keep:  # whatever its group lacks, one of these names is enough
            keep = self._name_to_keep(pair.sources[0].source_id, pair.sources)
            reasons = KEPT, KEPT
        a_reason, b_reason = (_reason_now(*side, keep) for side in zip(pair.names, states, reasons, strict=True))
        return Duplicate(a, b, keep=keep, a_reason=a_reason, b_reason=b_reason, **stretch)

    def _states_of(self, source: Source) -> dict[str, FileState]:
        if source.source_id not in self._states:
            originals = self._catalogue.originals(source, self._access)
            self._states[source.source_id] = {original.name: original.state for original in originals}
        return self._states[source.source_id]

    def _name_to_keep(self, source_id: str, at_hand: Sequence[Source]) -> str | None:
        """Return the best of a source's names that still has it. A link may lead to one of the others."""
        source = {source.source_id: source for source in at_hand}.get(source_id) or self._catalogue.sources.get(
            source_id
        )
        states = self._states_of(source) if source else {}
        there = (name for name, state in states.items() if state not in (FileState.MISSING, FileState.DIFFERENT))
        return min(
            there,
            key=lambda name: (states[name] is not FileState.SAME, os.path.islink(name), name not in self._preferred),
            default=None,
        )


def _reason_now(name: str, state: FileState, stored: str | None, keep: str | None) -> str:
    if state is FileState.MISSING:
        return GONE
    if stored == KEPT and name != keep:
        return _SAME_BYTES
    return stored or NOT_COMPARED
