"""Which of the store's files make up one index."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple, Self, cast

from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import File
from flobject_scale.store.legacy.indexes import converted_blocks, old_files
from flobject_scale.store.log import Recipe, State

# The indexes that belong to no encoder, by the name in their recipes.
OBJECT_INDEX = "objects"
TRACK_INDEX = "tracks"
PORTRAIT_INDEX = "portraits"  # of tracks, by text

FLAT_ROWS = 10_000  # fewer frames need no codes: an exact search of them takes about a millisecond
COMPACT_BYTES = 128  # of a code of the compact type
FRAME_BYTES = 57  # of a frame's row in a block, beside its vector
ID_BYTES = 8  # beside each code in a segment


class IndexFiles(NamedTuple):
    """The files of one index, in order. A shard lies within one block, and a block within one segment at most."""

    place: str
    blocks: list[File]  # of frames and their vectors
    segments: list[File]  # of short codes
    quantizer: File | None  # the newest; a segment carries its own

    @classmethod
    def of(cls, state: State, key: str) -> Self:
        """Return the files of the index that has that recipe key, with its blocks and segments in order of serials."""
        files = sorted(state.of_kind(f"index/{key}"), key=lambda file: file.span or (-1, -1))
        blocks = [file for file in files if file.path.endswith(".arrow")]
        segments = [file for file in files if file.span and file.path.endswith(".faiss")]
        quantizer = next((file for file in files if not file.span), None)
        return cls(f"index/{key}", blocks, segments, quantizer)

    @property
    def frames(self) -> int:
        return sum(block.counts["frames"] for block in self.blocks)

    @property
    def uncoded(self) -> list[File]:
        """The blocks that no segment has codes for."""
        return [block for segment, blocks in self.blocks_by_segment() if segment is None for block in blocks]

    def blocks_by_segment(self) -> list[tuple[File | None, list[File]]]:
        """Return each segment with its blocks, in order. A run of blocks that has no codes comes with None."""
        starts = [span_of(segment)[0] for segment in self.segments]

        def segment_of(block: File) -> File | None:
            """Return the segment that covers a block, if any does."""
            if not starts:
                return None
            position = bisect_right(starts, span_of(block)[0]) - 1
            if position >= 0 and self.segments[position].overlaps(*span_of(block)):
                return self.segments[position]
            return None

        return [(segment, list(blocks)) for segment, blocks in groupby(self.blocks, segment_of)]

    def gaps(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the ranges of serials from `start` to `stop` that no block covers."""
        covered_until = start
        for block_start, block_stop in map(span_of, self.blocks):
            if block_start > covered_until:
                yield covered_until, block_start
            covered_until = max(covered_until, block_stop)
        if stop > covered_until:
            yield covered_until, stop


def span_of(*files: File) -> tuple[int, int]:
    """Return the range of serials from the start of the first file's to the end of the last's. They must have spans."""
    start, _ = cast(tuple[int, int], files[0].span)
    _, stop = cast(tuple[int, int], files[-1].span)
    return start, stop


def index_named(state: State, name: str) -> Recipe | None:
    """Return the recipe of the store's `OBJECT_INDEX`, `TRACK_INDEX` or `PORTRAIT_INDEX`, if it has that."""
    return next((recipe for recipe in state.recipes.values() if recipe.encoder == name), None)


def serving_files(state: State, by: str, key: str | None = None) -> IndexFiles:
    """Return the index files that answer searches by the encoder named `by`.

    `key` is its recipe's, by default the one in the log. An index of format 1 is used instead while there is one.
    """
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
    if not indexed or not lacking or read_only_files(state, by):  # the last are of format 1, which has no serials
        return lacking
    # A sparse encoder skips frames on purpose, so `lacking` may be too many. Count the shards that no block covers.
    gaps = IndexFiles.of(state, state.indexes[by]).gaps(0, state.serial or 0)
    return sum(shard.usable for gap in gaps for shard in catalogue.shards_in(*gap))


def bytes_a_frame(frames: int, dimensions: int, kind: str) -> tuple[int, int]:
    """Return an index's bytes for each frame: those on disk, and the part of them that every query scans.

    `kind` is the setting `index.type`. A flat or small index scans its vectors, and any other only their short codes.
    """
    block_bytes = FRAME_BYTES + 2 * dimensions  # a vector is in half precision
    if kind == "flat" or frames < FLAT_ROWS:
        return block_bytes, block_bytes
    code_bytes = ID_BYTES + (min(dimensions, COMPACT_BYTES) if kind == "compact" else dimensions)
    return block_bytes + code_bytes, code_bytes
