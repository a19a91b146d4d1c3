"""Searching an index's segments, of which only the probed lists are read.

FAISS writes an IVF index as its quantizer and then its inverted lists (`write_InvertedLists` in its index_write.cpp):
a header, a table of the lists' sizes, and for each list in turn its codes and then its ids.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import faiss
import numpy as np

from flobject_scale.search.index import codes
from flobject_scale.store.folder import File
from flobject_scale.store.index_files import ID_BYTES
from flobject_scale.store.ranges import MappedFile, Range, RangeCache

_HEADER = struct.Struct("<4sQQ4sQ")  # the mark, the lists, a code's bytes, the kind of table, and its numbers
_MARK = b"ilar"
_FULL = b"full"  # a table of each list's size
_SPARSE = b"sprs"  # one of the number and size of each list that has any codes, if those are half at most
_NUMBER = np.dtype("<u8")
_FIRST_LOOK = 2**20  # bytes, in which the start of the lists is looked for


class _Segment(NamedTuple):
    """Where a segment's lists are in its file."""

    file: File
    start: int  # of the lists' header
    bounds: np.ndarray  # (lists + 1,), the byte at which each list starts, and the file's size

    def ranges(self, lists: np.ndarray) -> Iterator[Range]:
        """Yield the ranges of bytes that FAISS needs to scan some lists."""
        yield self.start, int(self.bounds[0])
        yield from zip(self.bounds[lists].tolist(), self.bounds[lists + 1].tolist(), strict=True)


class SegmentReader:
    """Searches the segments of one quantizer, which it loads once for all of them. Threads may share it."""

    def __init__(self, cache: RangeCache, files: Sequence[File], newest_quantizer: File | None) -> None:
        self._cache = cache
        self._lists = int(files[0].notes["lists"] or 0)
        self._probes = int(files[0].notes["probes"] or 0)
        self._signature = _MARK + struct.pack("<Q", self._lists)

        if newest_quantizer and newest_quantizer.sha256 == files[0].recipe:
            quantizer = cache.whole(newest_quantizer)
        else:  # a new one is taking over, so this one is left only in the segments
            quantizer = self._quantizer_in(files[0])
        try:
            self._index = codes.loaded(quantizer)
        except RuntimeError:
            raise cache.folder.damage(files[0], "damaged") from None
        self._inverted = faiss.downcast_index(faiss.extract_index_ivf(self._index))

        start = len(quantizer) - _HEADER.size  # a quantizer's own file ends with an empty table
        tables = cache.read((file, [self._table_range(start)]) for file in files)
        self._segments = [self._segment(mapped, start) for mapped in tables]

    def nearest(self, queries: np.ndarray, count: int, widening: float = 1) -> list[np.ndarray]:
        """Return for each of (m, d) queries the ids of up to `count` codes, nearest first.

        `widening` multiplies the tuned number of inverted lists to probe.
        """
        probes = min(round(self._probes * widening), self._lists)
        # One query at a time, since a batch's sums would round differently.
        points = [codes.reduced(self._index, query[None]) for query in queries]
        assignments = [self._inverted.quantizer.search(point, probes) for point in points]
        probed = np.concatenate([lists[0] for _, lists in assignments])

        distances = np.empty((len(queries), len(self._segments), count), np.float32)
        ids = np.empty(distances.shape, np.int64)
        parameters = faiss.SearchParametersIVF(nprobe=probes)
        mapped_files = self._cache.read((segment.file, segment.ranges(probed)) for segment in self._segments)
        for column, mapped in enumerate(mapped_files):
            if mapped.parsed is None:
                mapped.parsed = self._index_in(mapped, self._segments[column].start)
            for row, (centroid_distances, lists) in enumerate(assignments):
                mapped.parsed.search_preassigned_c(
                    1,  # queries
                    faiss.swig_ptr(points[row]),
                    count,
                    faiss.swig_ptr(lists),
                    faiss.swig_ptr(centroid_distances),
                    faiss.swig_ptr(distances[row, column]),
                    faiss.swig_ptr(ids[row, column]),
                    False,  # store_pairs
                    parameters,
                )
        nearest = []
        for row in range(len(queries)):
            best = ids[row].ravel()[np.argsort(distances[row], axis=None, kind="stable")[:count]]
            nearest.append(best[best >= 0])  # FAISS pads with -1
        return nearest

    def _index_in(self, mapped: MappedFile, start: int) -> faiss.Index:
        """Return an IVF index whose lists are views of a mapped segment. It is valid for as long as that is."""
        shared = self._inverted
        index = faiss.IndexIVFScalarQuantizer(
            shared.quantizer, shared.d, shared.nlist, shared.sq.qtype, shared.metric_type, shared.by_residual
        )
        index.referenced_objects.append(self._index)  # which owns the centroids
        index.sq = shared.sq
        index.is_trained = True
        content = mapped.data[start:]
        try:
            lists = faiss.read_InvertedLists(faiss.ZeroCopyIOReader(faiss.swig_ptr(content), len(content)))
            index.replace_invlists(lists, True)  # the index owns them
        except RuntimeError:
            raise self._cache.folder.damage(mapped.file, "damaged") from None
        return index

    def _table_range(self, start: int) -> Range:
        """Return a range that holds the lists' header and table, of either kind, if the header is at `start`."""
        return start, start + _HEADER.size + self._lists * _NUMBER.itemsize

    def _segment(self, mapped: MappedFile, start: int) -> _Segment:
        """Parse a segment's table, which is expected at `start`. Raises unless its lists just fill the file."""
        file = mapped.file
        if mapped.data[start : start + len(self._signature)].tobytes() != self._signature:
            start = self._find_lists(file)  # another version of FAISS may have written the quantizer at another length
            [mapped] = self._cache.read([(file, [self._table_range(start)])])
        content = mapped.data[slice(*self._table_range(start))].tobytes()
        sizes = np.zeros(self._lists, np.int64)
        try:
            _, _, _, kind, length = _HEADER.unpack_from(content)
            table = np.frombuffer(content, _NUMBER, length, _HEADER.size)
            if kind == _FULL:
                sizes[:] = table
            elif kind == _SPARSE:
                sizes[table[::2]] = table[1::2]
        except (struct.error, ValueError, IndexError, OverflowError):
            raise self._cache.folder.damage(file, "damaged") from None
        lengths = sizes * (self._inverted.code_size + ID_BYTES)
        bounds = start + _HEADER.size + table.nbytes + np.concatenate([[0], np.cumsum(lengths)])
        if bounds[-1] != file.size:
            raise self._cache.folder.damage(file, "damaged")
        return _Segment(file, start, bounds)

    def _quantizer_in(self, file: File) -> bytes:
        """Return a segment's quantizer, as the file of an index with empty lists."""
        start = self._find_lists(file)
        [mapped] = self._cache.read([(file, [(0, start + _HEADER.size)])])
        _, _, code_bytes, _, _ = _HEADER.unpack_from(mapped.data.data, start)
        return mapped.data[:start].tobytes() + _HEADER.pack(_MARK, self._lists, code_bytes, _SPARSE, 0)

    def _find_lists(self, file: File) -> int:
        """Return where the lists' header is in a segment, by reading ever more of the file."""
        stop = _FIRST_LOOK
        while True:
            [mapped] = self._cache.read([(file, [(0, stop)])])
            start = mapped.data[:stop].tobytes().find(self._signature)
            if start >= 0:
                return start
            if stop >= file.size:
                raise self._cache.folder.damage(file, "damaged")
            stop *= 4
