"""The one way to read Parquet from bytes or through Python code.

Arrow's threads release Python objects late. One that does so while the interpreter exits aborts the process
(apache/arrow#34314), so everything here is read on the calling thread.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from flobject_scale.files.overlap import overlapped
from flobject_scale.files.storage import RangeFile

_BYTES_AT_ONCE = 8 * 2**20
_LARGEST_GAP = 8192  # bytes between two columns that are fetched along with them, to save a request


class ParquetReader:
    """Reads one file. A damaged one raises Arrow's errors or OSError, as does a wrong checksum if `checks_pages`."""

    def __init__(self, source: pa.NativeFile | RangeFile, *, checks_pages: bool = True) -> None:
        self._file = pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=checks_pages)
        self.metadata: pq.FileMetaData = self._file.metadata

    @staticmethod
    def of(data: bytes, *, checks_pages: bool = True) -> "ParquetReader":
        """Return a reader of a file that is in memory."""
        return ParquetReader(pa.BufferReader(data), checks_pages=checks_pages)

    @property
    def schema(self) -> pa.Schema:
        return self._file.schema_arrow

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        return self._file.read(columns, use_threads=False)

    def read_group(self, group: int, columns: Sequence[str] | None = None) -> pa.Table:
        [table] = self.read_groups([group], columns)
        return table

    def read_groups(self, groups: Iterable[int], columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield some columns of each of some row groups, which are in order."""
        for group in groups:
            yield self._file.read_row_group(group, columns, use_threads=False)


class RangeParquetReader(ParquetReader):
    """Reads a file by ranges of bytes, with one request for a row group's neighbouring columns."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._ranges = _Prefetcher(read_range)
        super().__init__(RangeFile(self._ranges.read, size))

    def read_groups(self, groups: Iterable[int], columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield some columns of each of some row groups. A few megabytes of them are fetched at once."""
        waiting = deque(groups)
        while waiting:
            batch = []
            ranges: list[tuple[int, int]] = []
            batch_bytes = 0
            while waiting and batch_bytes < _BYTES_AT_ONCE:
                batch.append(waiting.popleft())
                for start, stop in _column_ranges(self.metadata.row_group(batch[-1]), columns):
                    ranges.append((start, stop))
                    batch_bytes += stop - start
            self._ranges.expect(ranges)
            yield from super().read_groups(batch, columns)


class _Prefetcher:
    """Answers a read that lies within an expected range by fetching all of those ranges, at once."""

    def __init__(self, read_range: Callable[[int, int], bytes]) -> None:
        self._read_range = read_range
        self._expected: list[tuple[int, int]] = []
        self._fetched: list[bytes] = []

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Announce the (start, stop) byte ranges of the coming reads, in order. Close ones are joined into one."""
        joined: list[tuple[int, int]] = []
        for start, stop in ranges:
            if joined and start - joined[-1][1] <= _LARGEST_GAP:
                start = joined.pop()[0]
            joined.append((start, stop))
        self._expected = joined
        self._fetched = []

    def read(self, start: int, stop: int) -> bytes:
        """Return a range of bytes."""
        for number, (range_start, range_stop) in enumerate(self._expected):
            if range_start <= start and stop <= range_stop:
                self._fetched = self._fetched or overlapped(lambda bounds: self._read_range(*bounds), self._expected)
                return self._fetched[number][start - range_start : stop - range_start]
        return self._read_range(start, stop)


def _column_ranges(group: pq.RowGroupMetaData, columns: Sequence[str] | None) -> Iterator[tuple[int, int]]:
    """Yield where some columns of a row group start and stop, in the order of the file."""
    for chunk in map(group.column, range(group.num_columns)):
        if columns is None or chunk.path_in_schema.partition(".")[0] in columns:
            start = chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset
            yield start, start + chunk.total_compressed_size
