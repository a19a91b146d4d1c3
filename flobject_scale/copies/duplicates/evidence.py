"""All that a store knows about its copies: the links, the comparisons of whole files, and each source's merit."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.copies.duplicates.losses import Verdict
from flobject_scale.copies.duplicates.merit import Merit, merits_of
from flobject_scale.copies.duplicates.spans import Pair, SharedSpan, spans_by_pair, uncovered
from flobject_scale.errors import UsageError
from flobject_scale.media.comparison.alignment import FileAlignment, TimeMap
from flobject_scale.settings import Access
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source

_END_TOLERANCE = 0.5  # seconds by which the ends of whole copies may differ
_MIN_LINKED_SHARE = 0.25  # of two sources, that links must cover for the files to be compared

Row = dict[str, Any]


class Link(NamedTuple):
    """A span that a source has been verified to share with another."""

    source_id: str
    span: SharedSpan
    view: np.ndarray  # 3 x 3, from fractions of the other source's frame to fractions of this one's
    is_inset: bool = False  # whether one side shows the other small, among footage of its own

    @classmethod
    def of_row(cls, row: Row) -> Self:
        """Read a row of the table of links."""
        alignment = _alignment_of(row)
        span = SharedSpan(row["a_start"], row["a_end"], row["b_id"], alignment.clock, row["score"])
        return cls(row["a_id"], span, alignment.view, bool(row["is_inset"]))

    @property
    def pair(self) -> Pair:
        return ordered(self.source_id, self.span.other_id)


class Comparison(NamedTuple):
    """The result of decoding two sources' files side by side."""

    alignment: FileAlignment
    verdict: Verdict

    @classmethod
    def of_row(cls, row: Row) -> Self:
        """Read a row of the table of comparisons."""
        shared = None if row["shared"] is None else [(start, end) for start, end in row["shared"]]
        lacks = row["a_lacks"], row["b_lacks"]
        return cls(_alignment_of(row), Verdict(lacks, row["lead"], row["is_altered"], shared))

    def as_row(self, pair: Pair) -> Row:
        """Return it as a row of the table of comparisons."""
        return {
            "a_id": pair[0],
            "b_id": pair[1],
            "offset": self.alignment.clock.offset,
            "speed": self.alignment.clock.speed,
            "view": self.alignment.view[:2].ravel().tolist(),
            "a_lacks": self.verdict.lacks[0],
            "b_lacks": self.verdict.lacks[1],
            "lead": self.verdict.lead,
            "is_altered": self.verdict.is_altered,
            "shared": self.verdict.shared,
        }

    @property
    def is_same_footage(self) -> bool:
        """Whether the two files show the same thing throughout."""
        return self.verdict.shared is None


class LikelyCopies(NamedTuple):
    """Two linked sources that begin and end together, and so may be whole copies."""

    alignment: FileAlignment
    is_fully_linked: bool  # they are videos, and one link covers them from start to end


@dataclass
class Evidence:
    """The links and comparisons among some sources. The mappings go by source id."""

    links: Sequence[Link]
    sources: Mapping[str, Source]  # those that have links
    merits: Mapping[str, Merit]
    comparisons: dict[Pair, Comparison] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        catalogue: Catalogue,
        link_rows: pa.Table,
        comparison_rows: Iterable[Row],
        preferred: Collection[str],
        access: Access,
    ) -> Self:
        """Look up the sources of some rows of links, and check whether each one's file still exists.

        `preferred` has the names of the files that the user would rather keep.
        """
        links = [Link.of_row(row) for row in link_rows.filter(pc.field("b_id").is_valid()).to_pylist()]
        sources = catalogue.sources.get_many(source_id for link in links for source_id in link.pair)
        merits = merits_of(catalogue, sources.values(), _filled_shares(link_rows), preferred, access)
        comparisons = {(row["a_id"], row["b_id"]): Comparison.of_row(row) for row in comparison_rows}
        return cls(links, sources, merits, comparisons)

    @cached_property
    def lengths(self) -> dict[str, float]:
        """Each source's length in seconds, by id.

        Without a known duration, a source counts a second for each stored frame, so a still lasts 1. It also lasts at
        least to the end of its last link.
        """
        lengths = {source_id: source.duration or float(source.frames) for source_id, source in self.sources.items()}
        for link in self.links:
            span = link.span
            for source_id, end in ((link.source_id, span.end), (span.other_id, span.clock(span.end))):
                if not self.sources[source_id].duration:
                    lengths[source_id] = max(lengths[source_id], end)
        return lengths

    @cached_property
    def likely_copies(self) -> dict[Pair, LikelyCopies]:
        """The linked pairs that may be whole copies, in order."""
        links_by_pair = defaultdict[Pair, list[Link]](list)
        for link in self.links:
            links_by_pair[link.pair].append(link)
        likely = {}
        for pair, links in sorted(links_by_pair.items()):
            if copies := self._as_likely_copies(pair, links):
                likely[pair] = copies
        return likely

    def _as_likely_copies(self, pair: Pair, links: list[Link]) -> LikelyCopies | None:
        """Return how two linked sources are aligned if they may be whole copies, or else None.

        They must begin and end together, the links must cover a good share of them, and neither may show the other as
        an inset. The clock comes from the longest shared span, and the view from the best link.
        """
        first, second = pair
        length = self.lengths[first]
        # The longest link is best. The last two keys only make ties repeatable.
        best = max(links, key=lambda link: (round(link.span.length), link.span.score, link.source_id, link.span))
        spans = spans_by_pair((link.source_id, link.span) for link in links)[pair]
        clock = max(spans, key=lambda span: span.length).clock
        start_gap = abs(clock(0.0))
        end_gap = abs(clock(length) - self.lengths[second])
        do_ends_match = max(start_gap, end_gap) <= _END_TOLERANCE
        is_well_linked = sum(span.length for span in spans) >= _MIN_LINKED_SHARE * length
        if best.is_inset or not (do_ends_match and is_well_linked):
            return None
        view = best.view if best.source_id == first else np.linalg.inv(best.view)
        is_fully_linked = self.sources[first].kind == "video" and any_covers(spans, length)
        return LikelyCopies(FileAlignment(clock, view), is_fully_linked)


def ordered(first: str, second: str) -> Pair:
    """Return two source ids with the lower one first."""
    return (first, second) if first < second else (second, first)


def any_covers(spans: Sequence[SharedSpan], length: float) -> bool:
    """Tell whether one of the spans covers a whole source of that length, but for a moment at either end."""
    return any(not uncovered((0, length), [(span.start, span.end)], _END_TOLERANCE) for span in spans)


def remembered_preference(catalogue: Catalogue) -> list[str]:
    """Return the `--prefer` patterns that the last `duplicates` was given."""
    file = catalogue.state.newest("duplicates")
    return json.loads(str(file.notes.get("prefer", "[]"))) if file else []


def preferred_names(catalogue: Catalogue, patterns: Sequence[str]) -> set[str]:
    """Return the sources' names that match any of the patterns."""
    names = set()
    for pattern in patterns:
        with suppress(UsageError):  # it matches nothing: its sources have left the store since it was given
            names |= catalogue.matching([pattern])
    return names


def _filled_shares(link_rows: pa.Table) -> dict[str, float]:
    """Return the share of each source's frame that lies inside any borders, as its last piece recorded it."""
    pieces = link_rows.filter(pc.field("filled").is_valid())
    return dict(zip(pieces["a_id"].to_pylist(), pieces["filled"].to_pylist(), strict=True))


def _alignment_of(row: Row) -> FileAlignment:
    """Read the alignment in a row of links or comparisons. A null view or speed means no change."""
    view = np.eye(3)
    if row["view"]:
        view[:2] = np.reshape(row["view"], (2, 3))
    return FileAlignment(TimeMap(row["offset"], row["speed"] or 1.0), view)
