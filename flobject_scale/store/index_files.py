"""Which of the store's files make up one index."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple, Self, cast

from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import File
from flobject_scale.store.legacy.indexes import converted_blocks, old_files
from flobject_scale.store.log import State

FLAT_ROWS = 10_000  # fewer frames need no codes: an exact search of them takes about a millisecond
COMPACT_BYTES = 128  # of a code of the compact type
_FRAME_BYTES, _ID_BYTES = 57, 8


class IndexFiles(NamedTuple):
    """Each shard lies within one block, and each block within one segment at most. Both lists are in order."""

    place: str
    blocks: list[File]  # of frames and their vectors
    segments: list[File]  # of short codes
    quantizer: File | None  # the newest; a segment carries its own

    @classmethod
    def of(cls, state: State, key: str) -> Self:
        files = sorted(state.of_kind(f"index/{key}"), key=lambda file: file.span or (-1, -1))
        blocks = [file for file in files if file.path.endswith(".arrow")]
        segments = [file for file in files if file.span and file.path.endswith(".faiss")]
        return cls(f"index/{key}", blocks, segments, next((file for file in files if not file.span), None))

    @property
    def frames(self) -> int:
        return sum(block.counts["frames"] for block in self.blocks)

    @property
    def uncoded(self) -> list[File]:
        return [block for segment, blocks in self.blocks_by_segment() if segment is None for block in blocks]

    def blocks_by_segment(self) -> list[tuple[File | None, list[File]]]:
        """Return the blocks in runs, each with its segment, or with None if it has no codes."""
        starts = [span_of(segment)[0] for segment in self.segments]

        def segment_of(block: File) -> File | None:
            before = bisect_right(starts, span_of(block)[0]) if starts else 0
            return self.segments[before - 1] if before and self.segments[before - 1].overlaps(*span_of(block)) else None

        return [(segment, list(blocks)) for segment, blocks in groupby(self.blocks, segment_of)]

    def gaps(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the ranges of serials that no block covers."""
        for first, end in (*map(span_of, self.blocks), (stop, stop)):
            if first > start:
                yield start, first
            start = max(start, end)


def span_of(*files: File) -> tuple[int, int]:
    """Return the range of serials from the first file's to the last's."""
    first, last = (cast(tuple[int, int], file.span) for file in (files[0], files[-1]))
    return first[0], last[1]


def serving_files(state: State, by: str, key: str | None = None) -> IndexFiles:
    """Return the files that answer searches by an encoder. `key` is its recipe's, by default the one in the log."""
    files = IndexFiles.of(state, key or state.indexes[by])
    if blocks := converted_blocks(state, by):
        return IndexFiles(files.place, list(blocks), [], None)
    return files


def read_only_files(state: State, by: str) -> list[File]:
    """Return the files of an index that can be searched but not changed. They go once it has been rebuilt."""
    return old_files(state, by)


def indexed_frames(state: State, by: str) -> int:
    """Return how many frames a search by that encoder can find."""
    return serving_files(state, by).frames if state.indexes.get(by) else 0


def unindexed_frames(catalogue: Catalogue, by: str) -> int:
    """Return how many usable frames are in shards that an index has yet to take in."""
    state = catalogue.state
    indexed = indexed_frames(state, by)
    lacking = catalogue.total("usable") - indexed
    if not (indexed and lacking) or read_only_files(state, by):
        return lacking
    gaps = IndexFiles.of(state, state.indexes[by]).gaps(0, state.serial or 0)  # a sparse index has fewer rows anyway
    return sum(shard.usable for gap in gaps for shard in catalogue.shards_in(*gap))


def bytes_a_frame(frames: int, dimensions: int, kind: str) -> tuple[int, int]:
    """Return the size of an index of that type, and of the part of it that every query goes through."""
    block = _FRAME_BYTES + 2 * dimensions
    if kind == "flat" or frames < FLAT_ROWS:
        return block, block
    code = _ID_BYTES + (min(dimensions, COMPACT_BYTES) if kind == "compact" else dimensions)
    return block + code, code
