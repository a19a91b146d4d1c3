"""The stored pairs under today's names, and those of identical files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product
from typing import Any, Literal

import pyarrow.compute as pc

from flobject_scale.copies.evidence import preferred_names, remembered_preference
from flobject_scale.copies.keeping import GONE, KEPT, NOT_COMPARED
from flobject_scale.copies.stretches import MOST_PAIRED
from flobject_scale.settings import Access
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import stored_pairs
from flobject_scale.store.entries import Source
from flobject_scale.store.originals import FileState

Kind = Literal["identical", "whole", "contained", "partial"]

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


def listed_pairs(
    catalogue: Catalogue, sources: Sequence[str], against: Sequence[str], access: Access
) -> Iterator[Duplicate]:
    """Yield the pairs with a side among `sources` and the other among `against`. None means any."""
    first, second = (catalogue.matching(patterns) if patterns else None for patterns in (sources, against))

    def is_wanted(a: str, b: str) -> bool:
        return (first is None or a in first) and (second is None or b in second)

    def chosen(pairs: Iterable[tuple[str, ...]]) -> list[tuple[str, ...]]:
        return [pair for pair in pairs if is_wanted(*pair) or is_wanted(*pair[::-1])]

    table = stored_pairs(catalogue)
    twins = catalogue.sources.where((pc.list_value_length(pc.field("names")) > 1) & (pc.field("frames") > 0))
    known = catalogue.sources.get_many(key for side in ("a_id", "b_id") for key in pc.unique(table[side]).to_pylist())
    known |= {source.source_id: source for source in twins}
    files = _Files(catalogue, known, access)
    advice: dict[str, tuple[str | None, str | None]] = {}  # for each whole copy, its group's keeper and its own reason

    for row in (row for batch in table.to_batches(4096) for row in batch.to_pylist()):
        ids = row["a_id"], row["b_id"]
        reasons = row["a_reason"], row["b_reason"]
        if row["kind"] == "whole":
            advice |= {key: (row["keep_id"], reason) for key, reason in zip(ids, reasons, strict=True)}
        stretch = {name: row[name] for name in _STRETCH}
        for a, b in chosen(product(*(known[key].names[:MOST_PAIRED] for key in ids))):
            if row["kind"] == "whole":
                yield from files.advised(ids, (a, b), row["keep_id"], reasons, stretch)
            else:
                yield Duplicate(a, b, keep=None, a_reason=reasons[0], b_reason=reasons[1], **stretch)

    for source in twins:
        key = source.source_id
        names = source.names
        keep_id, reason = advice.get(key, (None, None))
        if not (keep_id and files.name_to_keep(keep_id)):
            keep_id, reason = key, KEPT
        for a, b in chosen(combinations(names, 2) if len(names) <= MOST_PAIRED else product(names[:1], names[1:])):
            yield from files.advised((key, key), (a, b), keep_id, (reason, reason), _identical(source))


def _identical(source: Source) -> dict[str, Any]:
    times = (0.0, source.duration) if source.kind == "video" else (None, None)
    return dict(zip(_STRETCH, (*times, *times, 1.0, "identical", len(source.names)), strict=True))


class _Files:
    """What is at the sources' names at this moment. Advice to delete must not rest on an earlier look."""

    def __init__(self, catalogue: Catalogue, sources: dict[str, Source], access: Access) -> None:
        self._preferred = preferred_names(catalogue, remembered_preference(catalogue))

        @cache
        def states(key: str) -> dict[str, FileState]:
            return {original.name: original.state for original in catalogue.originals(sources[key], access)}

        self._states = states

    def name_to_keep(self, key: str) -> str | None:
        """Return the best of a source's names that still has it. A link may lead to one of the others."""
        states = self._states(key)
        there = (name for name, state in states.items() if state not in (FileState.MISSING, FileState.DIFFERENT))
        return min(
            there,
            key=lambda name: (states[name] is not FileState.SAME, os.path.islink(name), name not in self._preferred),
            default=None,
        )

    def advised(
        self,
        ids: Sequence[str],
        names: Sequence[str],
        keep_id: str | None,
        reasons: Sequence[str | None],
        stretch: dict[str, Any],
    ) -> Iterator[Duplicate]:
        """Yield a pair of copies with its advice, unless one of the names now holds something else."""
        states = [self._states(key)[name] for key, name in zip(ids, names, strict=True)]
        if FileState.DIFFERENT in states:
            return
        keep = self.name_to_keep(keep_id) if keep_id else None
        current = []
        for name, state, reason in zip(names, states, reasons, strict=True):
            if state is FileState.MISSING:
                reason = GONE
            elif reason == KEPT and name != keep:
                reason = _SAME_BYTES
            current.append(reason or NOT_COMPARED)
        yield Duplicate(names[0], names[1], keep=keep, a_reason=current[0], b_reason=current[1], **stretch)
