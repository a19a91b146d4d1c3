"""Which shards a derived table is complete for. The log alone says so: each file has a span of serials, and a note."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import File

Span = tuple[int, int]  # of serials, without the second

_NOTE = "coverage"
_SERIALS_A_BUCKET = 16


class Coverage(IntEnum):
    """How much of a span of shards a table has results for, in all of its files together."""

    SOME = 0
    EVERY_SHOT = 1
    EVERY_FRAME = 2


class DueShard(NamedTuple):
    shard: Shard
    span: Span  # its own, and the unused serials beside it, so that finished spans touch


def coverage_of(file: File) -> Coverage:
    return Coverage(int(file.notes.get(_NOTE) or 0))


def with_coverage(file: File, coverage: Coverage, span: Span | None) -> File:
    return file.model_copy(update={"span": span, "notes": file.notes | {_NOTE: int(coverage)}})


class Covered:
    """The serials for which some files give at least a certain coverage."""

    def __init__(self, files: Iterable[File], coverage: Coverage) -> None:
        self._spans = joined_spans(file.span for file in files if file.span and coverage_of(file) >= coverage)
        self._starts = [start for start, _ in self._spans]

    def __contains__(self, span: Span) -> bool:
        before = bisect_right(self._starts, span[0])
        return before > 0 and span[1] <= self._spans[before - 1][1]

    def due_shards(self, catalogue: Catalogue) -> Iterator[DueShard]:
        """Yield the shards that are not covered, in order. It reads only the catalogue's pages that have them."""
        next_serial = 0  # the first that has been neither yielded nor found covered
        end = catalogue.state.serial or 0
        # Look in the gap before each covered span. An empty span at the end brings in the gap after the last one.
        for covered_start, covered_stop in (*self._spans, (end, end)):
            if next_serial < covered_start:
                for shard in catalogue.shards_in(next_serial, covered_start):
                    yield DueShard(shard, (min(next_serial, shard.first), shard.span[1]))
                    next_serial = shard.span[1]
            next_serial = max(next_serial, covered_stop)


class FilesBySerial:
    """Finds the files that are about some shards, without a look at every file."""

    def __init__(self, files: Iterable[File]) -> None:
        self._without_span: list[File] = []
        self._by_bucket = defaultdict[int, list[File]](list)
        for file in files:
            if file.span is None:
                self._without_span.append(file)
            else:
                for bucket in _buckets(*file.span):
                    self._by_bucket[bucket].append(file)

    def overlapping(self, start: int, stop: int) -> list[File]:
        return [file for file in self._in(_buckets(start, stop)) if file.overlaps(start, stop)]

    def covering_any(self, serials: Sequence[int]) -> list[File]:
        """Return the files whose spans have one of these serials, which are sorted."""
        buckets = dict.fromkeys(serial // _SERIALS_A_BUCKET for serial in serials)
        return [file for file in self._in(buckets) if file.covers_any(serials)] if serials else []

    def _in(self, buckets: Iterable[int]) -> list[File]:
        by_path = {file.path: file for bucket in buckets for file in self._by_bucket.get(bucket, ())}
        return [*self._without_span, *by_path.values()]


def _buckets(start: int, stop: int) -> range:
    return range(start // _SERIALS_A_BUCKET, (stop - 1) // _SERIALS_A_BUCKET + 1)


def joined_spans(spans: Iterable[Span]) -> list[Span]:
    """Return the spans in order, with those that touch or overlap as one."""
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], stop)
        else:
            joined.append((start, stop))
    return joined
