"""The stored pairs under today's names, and those of identical files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache
from itertools import combinations, product
from typing import Literal

import pyarrow.compute as pc

from flobject_scale.copies.stretches import MOST_PAIRED
from flobject_scale.settings import Access
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import DUPLICATES

Kind = Literal["identical", "whole", "contained", "partial"]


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
    keep: str | None  # for whole copies, the best of their group
    shared_by: int  # sources that have this stretch


def listed_pairs(
    catalogue: Catalogue, sources: Sequence[str], against: Sequence[str], access: Access
) -> Iterator[Duplicate]:
    """Yield the pairs with a side among `sources` and the other among `against`. None means any."""
    first, second = (catalogue.matching(patterns) if patterns else None for patterns in (sources, against))
    file = catalogue.state.newest("duplicates")
    table = tables.read(catalogue.folder, file) if file else DUPLICATES.empty_table()
    twins = catalogue.sources.where((pc.list_value_length(pc.field("names")) > 1) & (pc.field("frames") > 0))
    known = catalogue.sources.get_many(key for side in ("a_id", "b_id") for key in pc.unique(table[side]).to_pylist())
    known |= {source.source_id: source for source in twins}
    wholes = table.select(["a_id", "b_id", "keep_id"]).drop_null().to_pylist()
    keepers = {key: row["keep_id"] for row in wholes for key in (row["a_id"], row["b_id"])}

    def is_wanted(a: str, b: str) -> bool:
        return (first is None or a in first) and (second is None or b in second)

    def chosen(pairs: Iterable[tuple[str, ...]]) -> Iterator[tuple[str, ...]]:
        return (pair for pair in pairs if is_wanted(*pair) or is_wanted(*pair[::-1]))

    @cache
    def name_to_keep(key: str) -> str:
        there = catalogue.unchanged_file(known[key], access) if len(known[key].names) > 1 else None
        return there.uri if there else known[key].source

    for row in (row for batch in table.to_batches(4096) for row in batch.to_pylist()):
        own = {field.name: row[field.name] for field in fields(Duplicate)[2:]}
        for a, b in chosen(product(*(known[row[side]].names[:MOST_PAIRED] for side in ("a_id", "b_id")))):
            own["keep"] = name_to_keep(row["keep_id"]) if row["keep_id"] else None
            yield Duplicate(a=a, b=b, **own)
    for source in twins:
        names, (start, end) = source.names, (0.0, source.duration) if source.kind == "video" else (None, None)
        for a, b in chosen(combinations(names, 2) if len(names) <= MOST_PAIRED else product(names[:1], names[1:])):
            keep = name_to_keep(keepers.get(source.source_id, source.source_id))
            yield Duplicate(a, b, start, end, start, end, 1.0, "identical", keep, len(names))
