"""Reading some rows of an index's blocks."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, tee
from typing import NamedTuple, TypeVar

import numpy as np

from flobject_scale.files.overlap import overlapped
from flobject_scale.search.index.blocks import IndexBlock, is_converted, is_small
from flobject_scale.store.folder import File
from flobject_scale.store.index_files import IndexFiles
from flobject_scale.store.ranges import MappedFile, Range, RangeCache

_METADATA_BYTES = 4096  # at most, at each end of a block's file
_ALIGNMENT = 8  # bytes, to which Arrow pads each column

Rows = TypeVar("Rows", np.ndarray, None)  # ascending row numbers, or None for the `frames` alone of all rows


class _Layout(NamedTuple):
    """Where the columns of a block are in its Arrow file."""

    size: int  # of the file
    rows: int
    types: list[np.dtype]  # of one row, for each column
    offsets: list[int]

    @classmethod
    def parsed(cls, block: IndexBlock, mapped: MappedFile) -> "_Layout":
        """Return the layout of a block whose columns are views of a mapped file."""
        types = [np.dtype((column.dtype, column.shape[1:])) for column in block.columns]
        offsets = [column.ctypes.data - mapped.data.ctypes.data for column in block.columns]
        return cls(mapped.file.size, len(block.frames), types, offsets)

    def adapted_to(self, file: File) -> "_Layout | None":
        """Work out another block's layout from its number of rows, or return None if its size does not bear that out.

        An index's blocks have one schema, so their metadata have one length. That saves a request for each block.
        """
        rows = file.counts["rows"]
        lengths = self._column_lengths(rows)
        if file.size - sum(lengths) != self.size - sum(self._column_lengths(self.rows)):
            return None
        return _Layout(file.size, rows, self.types, list(accumulate(lengths[:-1], initial=self.offsets[0])))

    def ranges(self, rows: np.ndarray | None) -> Iterator[Range]:
        """Yield the ranges of bytes that hold some rows."""
        if rows is None:
            yield self.offsets[0], self.offsets[0] + self.rows * self.types[0].itemsize
            return
        is_dense = len(rows) and rows[-1] - rows[0] < 2 * len(rows)
        runs = [(int(rows[0]), int(rows[-1]) + 1)] if is_dense else [(row, row + 1) for row in rows.tolist()]
        for offset, row_type in zip(self.offsets, self.types, strict=True):
            for first, stop in runs:
                yield offset + first * row_type.itemsize, offset + stop * row_type.itemsize

    def view(self, mapped: MappedFile) -> IndexBlock:
        """Return the block in a mapped file, without copying or reading it."""
        places = zip(self.types, self.offsets, strict=True)
        return IndexBlock(*(np.frombuffer(mapped.data, row_type, self.rows, offset) for row_type, offset in places))

    def _column_lengths(self, rows: int) -> list[int]:
        return [-(-rows * row_type.itemsize // _ALIGNMENT) * _ALIGNMENT for row_type in self.types]


class BlockReader:
    """Reads the blocks of one index, by ranges through a cache. Threads may share it.

    A small block is read whole instead, checked against the log, and kept. In a bucket that holds only for one without
    codes, which every query scans.
    """

    def __init__(self, cache: RangeCache, files: IndexFiles, earlier: "BlockReader | None" = None) -> None:
        """`earlier` is the reader of this index at an earlier commit, which hands on what is still of use."""
        self._cache = cache
        self._files = files.blocks
        may_be_whole = files.uncoded if cache.is_remote else files.blocks
        self._whole_paths = {file.path for file in may_be_whole if is_small(file) or is_converted(file)}
        self._whole_paths |= {file.path for file in files.blocks if file.counts.get("rows") == 0}  # with no layout
        self._whole: dict[str, IndexBlock] = {}
        self._layouts: dict[str, _Layout] = {}
        self._model: _Layout | None = None  # from which the layouts of other blocks follow
        if earlier:
            # A copy, since other threads may still be adding to it.
            self._whole = {path: block for path, block in earlier._whole.copy().items() if path in self._whole_paths}
            self._model = earlier._model

    def open(self) -> None:
        """Fetch from a bucket what any query will need: the blocks that are read whole, and one layout."""
        if self._cache.is_remote:
            whole = [file for file in self._files if self.is_whole(file)]
            others = [file for file in self._files if not self.is_whole(file)]
            overlapped(lambda file: (self._block if self.is_whole(file) else self._layout)(file), whole + others[:1])

    def is_whole(self, file: File) -> bool:
        """Tell whether a block is read whole and kept."""
        return file.path in self._whole_paths

    def read(self, wanted: Iterable[tuple[File, Rows]]) -> Iterator[tuple[File, Rows, IndexBlock]]:
        """Yield each file and its rows with its block, in which only those rows need be valid."""
        wanted, ahead = tee(wanted)
        mapped_files = self._cache.read(
            (file, self._layout(file).ranges(rows)) for file, rows in ahead if not self.is_whole(file)
        )
        for file, rows in wanted:
            if self.is_whole(file):
                yield file, rows, self._block(file)
                continue
            mapped = next(mapped_files)
            if mapped.parsed is None:
                mapped.parsed = self._layout(file).view(mapped)
            yield file, rows, mapped.parsed

    def _block(self, file: File) -> IndexBlock:
        """Return a block that is read whole."""
        if file.path not in self._whole:
            if is_converted(file):
                block = IndexBlock.read(self._cache.folder, file)
            else:
                block = IndexBlock.decoded(self._cache.folder, file, self._cache.whole(file))
            self._whole.setdefault(file.path, block)
        return self._whole[file.path]

    def _layout(self, file: File) -> _Layout:
        """Return a block's layout, which is read from the file only if it does not follow from another block's."""
        layout = self._layouts.get(file.path) or (self._model.adapted_to(file) if self._model else None)
        if layout is None:
            ends = [(0, _METADATA_BYTES), (max(file.size - _METADATA_BYTES, 0), file.size)]
            [mapped] = self._cache.read([(file, ends)])
            layout = _Layout.parsed(IndexBlock.decoded(self._cache.folder, file, mapped.data), mapped)
            self._model = layout
        self._layouts[file.path] = layout
        return layout
