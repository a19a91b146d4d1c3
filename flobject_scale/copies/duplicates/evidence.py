"""All that a store knows about its copies: the links, the comparisons of whole files, and each source's merit."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.copies.duplicates.losses import Verdict
from flobject_scale.copies.duplicates.merit import Merit, merits_of
from flobject_scale.copies.duplicates.stretches import Span, spans_by_pair, without
from flobject_scale.errors import UsageError
from flobject_scale.media.comparison.alignment import Alignment, TimeMap
from flobject_scale.settings import Access
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import LINKS, comparisons_in, link_files, links_in
from flobject_scale.store.entries import Source

AS_LONG = 0.5  # seconds by which whole copies' ends may differ

_LINKED_SHARE = 0.25  # the share of two sources that links must cover for the files to be compared

Pair = tuple[str, str]  # source ids
Row = dict[str, Any]


class Link(NamedTuple):
    source_id: str
    span: Span
    view: np.ndarray  # from fractions of the other's frame to fractions of its own
    is_inset: bool = False

    @classmethod
    def of_row(cls, row: Row) -> Self:
        alignment = _alignment_of(row)
        span = Span(row["a_start"], row["a_end"], row["b_id"], alignment.clock, row["score"])
        return cls(row["a_id"], span, alignment.view, bool(row["is_inset"]))

    @property
    def pair(self) -> Pair:
        return ordered(self.source_id, self.span.source_id)


class Comparison(NamedTuple):
    """Of a first source's file with a second's."""

    alignment: Alignment
    verdict: Verdict

    @classmethod
    def of_row(cls, row: Row) -> Self:
        shared = None if row["shared"] is None else [(start, end) for start, end in row["shared"]]
        lacks = row["a_lacks"], row["b_lacks"]
        return cls(_alignment_of(row), Verdict(lacks, row["lead"], row["is_altered"], shared))

    def as_row(self, pair: Pair) -> Row:
        (a_lacks, b_lacks), lead, is_altered, shared = self.verdict
        return {
            "a_id": pair[0],
            "b_id": pair[1],
            "offset": self.alignment.clock.offset,
            "speed": self.alignment.clock.speed,
            "view": self.alignment.view[:2].ravel().tolist(),
            "a_lacks": a_lacks,
            "b_lacks": b_lacks,
            "lead": lead,
            "is_altered": is_altered,
            "shared": shared,
        }

    @property
    def is_same_footage(self) -> bool:
        return self.verdict.shared is None


@dataclass
class Evidence:
    links: Sequence[Link]
    sources: Mapping[str, Source]  # those that have links
    merits: Mapping[str, Merit]
    comparisons: dict[Pair, Comparison] = field(default_factory=dict)  # the lower id is first

    @classmethod
    def read(cls, catalogue: Catalogue, prefer: Sequence[str], access: Access, among: pa.Array | None = None) -> Self:
        """Read the tables, for some source ids or all, and look whether each linked source's file is still there."""
        table = pa.concat_tables([LINKS.empty_table(), *links_in(catalogue.folder, link_files(catalogue, among))])
        if among is not None:
            table = table.filter(
                pc.field("a_id").isin(among) & (pc.field("b_id").is_null() | pc.field("b_id").isin(among))
            )
        links = [Link.of_row(row) for row in table.filter(pc.field("b_id").is_valid()).to_pylist()]
        sources = catalogue.sources.get_many(key for link in links for key in link.pair)
        pieces = table.filter(
            pc.field("filled").is_valid() & pc.field("a_id").isin(pa.array(list(sources), pa.string()))
        )
        filled = dict(zip(pieces["a_id"].to_pylist(), pieces["filled"].to_pylist(), strict=True))
        merits = merits_of(catalogue, sources.values(), filled, preferred_names(catalogue, prefer), access)
        compared = (row for table in comparisons_in(catalogue) for row in table.to_pylist())
        comparisons = {(row["a_id"], row["b_id"]): Comparison.of_row(row) for row in compared}
        return cls(links, sources, merits, {pair: each for pair, each in comparisons.items() if {*pair} <= {*sources}})

    @cached_property
    def lengths(self) -> dict[str, float]:
        """Each source's seconds. A still lasts 1, and a video that was never probed as far as anything shows."""
        lengths = {key: source.duration or float(source.frames) for key, source in self.sources.items()}
        for link in self.links:
            for key, end in ((link.source_id, link.span.end), (link.span.source_id, link.span.clock(link.span.end))):
                if not self.sources[key].duration:
                    lengths[key] = max(lengths[key], end)
        return lengths

    @cached_property
    def candidates(self) -> dict[Pair, Alignment]:
        """The linked pairs that may be whole copies: they begin and end together, and agree in good part."""
        return {pair: alignment for pair, alignment, _ in self._candidates}

    @cached_property
    def covered(self) -> set[Pair]:
        """The candidate videos whose links leave nothing out."""
        return {pair for pair, _, is_covered in self._candidates if is_covered}

    @cached_property
    def _candidates(self) -> list[tuple[Pair, Alignment, bool]]:
        by_pair = defaultdict[Pair, list[Link]](list)
        for link in self.links:
            by_pair[link.pair].append(link)
        return [found for pair, links in sorted(by_pair.items()) for found in self._candidate(pair, links)]

    def _candidate(self, pair: Pair, links: list[Link]) -> Iterator[tuple[Pair, Alignment, bool]]:
        best = max(links, key=lambda link: (round(link.span.length), link.span.score, link.source_id, link.span))
        spans = spans_by_pair((link.source_id, link.span) for link in links)[pair]
        clock = max(spans, key=lambda span: span.length).clock
        length, other_length = (self.lengths[key] for key in pair)
        is_as_long = max(abs(clock(0.0)), abs(clock(length) - other_length)) <= AS_LONG
        if is_as_long and not best.is_inset and sum(span.length for span in spans) >= _LINKED_SHARE * length:
            view = best.view if best.source_id == pair[0] else np.linalg.inv(best.view)
            yield pair, Alignment(clock, view), self.sources[pair[0]].kind == "video" and is_within(length, spans)


def ordered(first: str, second: str) -> Pair:
    return (first, second) if first < second else (second, first)


def is_within(length: float, spans: Sequence[Span]) -> bool:
    """Tell whether one span has all of a source, but for a moment at either end."""
    return any(not without((0, length), [(span.start, span.end)], AS_LONG) for span in spans)


def remembered_preference(catalogue: Catalogue) -> list[str]:
    """Return the patterns that the last `duplicates` was told to prefer."""
    file = catalogue.state.newest("duplicates")
    return json.loads(str(file.notes.get("prefer", "[]"))) if file else []


def preferred_names(catalogue: Catalogue, patterns: Sequence[str]) -> set[str]:
    names = set()
    for pattern in patterns:
        with suppress(UsageError):  # its sources have left the store since it was given
            names |= catalogue.matching([pattern])
    return names


def _alignment_of(row: Row) -> Alignment:
    view = np.reshape([*(row["view"] or (1, 0, 0, 0, 1, 0)), 0, 0, 1], (3, 3)).astype(float)
    return Alignment(TimeMap(row["offset"], row["speed"] or 1.0), view)
