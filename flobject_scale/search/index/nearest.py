"""The frames nearest to a vector. Short codes name the candidates, and exact distances decide between them."""

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import faiss
import numpy as np
from cachetools import LRUCache, cached

from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.blocks import IndexBlock, is_mapped
from flobject_scale.search.index.codes import ROW_BITS, Segments, as_float32
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.index_files import IndexFiles

_WIDER = 4  # the factor by which a search grows each time that it has found too little
_PROBE_EXPONENT = 0.75  # the lists to probe grow more slowly than the candidates to find
_ALWAYS_EXACT = 30_000  # if no more frames than this pass a filter, they are all scanned
_CODE_SEARCH_COST = 2000  # a search by codes costs as much as scanning so many frames, times the filter's sparseness
_MOST_RESCORED = 200_000  # candidates
_CHUNK = 4096  # vectors that are converted to float32 at once
_CONVERTED_BYTES = 2**27  # of the cache of small blocks' vectors in float32


class Found(NamedTuple):
    """Rows of an index with their distances from a query. An `FrameIndex` gives them nearest first."""

    distances: np.ndarray  # (n,), Euclidean
    frames: np.ndarray  # (n,), as in a `IndexBlock`
    arrays: np.ndarray | None = None  # (n, m), likewise

    def take(self, rows: np.ndarray) -> "Found":
        """Return some of the rows, given by their numbers or by a mask."""
        return Found(self.distances[rows], self.frames[rows], None if self.arrays is None else self.arrays[rows])

    @staticmethod
    def best(parts: "list[Found]", count: int, horizon: float = np.inf) -> "Found":
        """Merge several results, and return the `count` nearest rows that are no further than `horizon`.

        Rows that tie with the last are kept too, so that their order in the index decides nothing.
        """
        distances, frames, arrays = zip(*parts, strict=True)
        merged_arrays = None if arrays[0] is None else np.concatenate(arrays)
        merged = Found(np.concatenate(distances), np.concatenate(frames), merged_arrays)
        order = nearest_first(merged.distances, count)
        return merged.take(order[merged.distances[order] <= horizon])


class FrameIndex(ABC):
    """A nearest-neighbour search over frames."""

    files: list[File]  # those that must be on this machine

    def widening(self, query: np.ndarray, count: int, allowed: FrameFilter) -> Iterator[Found]:
        """Yield the nearest frames that pass a filter: `count` or so, then ever more, and in the end all."""
        is_last = False
        wider = 1
        while not is_last:
            found, is_last = self.nearest(query, count * wider, allowed, wider)
            yield found
            wider *= _WIDER

    @abstractmethod
    def nearest(self, query: np.ndarray, count: int, allowed: FrameFilter, wider: int = 1) -> tuple[Found, bool]:
        """Return up to `count` frames, searching `wider` times as far as usual, and whether there are no others."""


class IndexWithout(FrameIndex):
    """A view of an index that lacks some rows. `is_left_out` gives an (n,) mask of them, among those that are found."""

    def __init__(self, index: FrameIndex, is_left_out: Callable[[Found], np.ndarray]) -> None:
        self._index = index
        self._is_left_out = is_left_out
        self.files = index.files

    def nearest(self, query: np.ndarray, count: int, allowed: FrameFilter, wider: int = 1) -> tuple[Found, bool]:
        found, is_last = self._index.nearest(query, count, allowed, wider)
        return found.take(~self._is_left_out(found)), is_last


class BlockIndex(FrameIndex):
    """An index in the store's blocks and segments. It opens each when first needed, and threads may share it."""

    def __init__(self, folder: Folder, files: IndexFiles, earlier: FrameIndex | None = None) -> None:
        """`earlier` is this index at an earlier commit. What it has open is reused if it is still among `files`."""
        self.files = [*files.segments, *filter(is_mapped, files.blocks)]
        self._folder = folder
        self._frame_count = files.frames
        self._uncoded = files.uncoded
        self._blocks = {(file.span or (0, 0))[0]: file for file in files.blocks}  # by first serial
        self._least_depth = max((int(file.notes["rescored"] or 0) for file in files.segments), default=0)
        self._gives_vectors = False

        # The segments of each quantizer. There are two groups only while a new quantizer takes over.
        segments = sorted(files.segments, key=lambda file: file.recipe)
        self._segment_groups = [tuple(group) for _, group in groupby(segments, lambda file: file.recipe)]

        self._opened: dict = {}  # a `IndexBlock` for a file, and `Segments` for a group
        if isinstance(earlier, BlockIndex):
            current = {*files.blocks, *self._segment_groups}
            # A copy, since other threads may still be adding to it.
            self._opened = {key: value for key, value in earlier._opened.copy().items() if key in current}

    def with_vectors(self) -> "BlockIndex":
        """Return a view of it whose `Found.arrays` are the frames' vectors, as (n, d) float32."""
        view = copy.copy(self)
        view._gives_vectors = True
        return view

    def nearest(self, query: np.ndarray, count: int, allowed: FrameFilter, wider: int = 1) -> tuple[Found, bool]:
        """Return up to `count` nearest frames that pass the filter, and whether there are no others.

        It searches by short codes, or exactly if there are none or a scan is cheaper. The codes know nothing of the
        filter, so the fewer frames pass, the more candidates they must name. `wider` has more lists probed.
        """
        query = query.astype(np.float16).astype(np.float32)  # so that a stored frame is at no distance from itself
        passing = self._frame_count if allowed.frames is None else min(allowed.frames, self._frame_count)
        sparseness = self._frame_count / max(passing, 1)  # one frame in so many passes the filter
        # The candidates to ask the codes for: twice as many as are wanted, as only the nearer half is trusted.
        depth = round(max(2 * count, self._least_depth) * sparseness)

        few_pass = allowed.frames is not None and (passing <= _ALWAYS_EXACT or passing < _CODE_SEARCH_COST * sparseness)
        is_too_deep = depth > min(_MOST_RESCORED, self._frame_count)
        if not self._segment_groups or few_pass or is_too_deep:
            found = self._nearest_exactly(query, count, allowed)
            return found, len(found.frames) < count
        widening = (wider * sparseness) ** _PROBE_EXPONENT
        return self._nearest_by_codes(query, count, allowed, depth, widening), False

    def _nearest_exactly(self, query: np.ndarray, count: int, allowed: FrameFilter) -> Found:
        """Scan every block that may have frames which pass the filter."""
        blocks = list(self._blocks.values())
        scanned = _that_may_pass(blocks, allowed) or blocks[:1]  # any block will do, to give an empty result its types
        return Found.best([self._scan(file, query, count, allowed) for file in scanned], count)

    def _nearest_by_codes(
        self, query: np.ndarray, count: int, allowed: FrameFilter, depth: int, widening: float
    ) -> Found:
        """Take `depth` candidates from the short codes, and order them by their exact distances.

        `widening` multiplies the number of lists to probe. Blocks that have no codes yet are scanned.
        """
        results = [self._scan(file, query, count, allowed) for file in _that_may_pass(self._uncoded, allowed)]
        ids = [self._segments(group).nearest(query, depth, widening) for group in self._segment_groups]
        candidates = self._rescored(np.sort(np.concatenate(ids)), query)
        results.append(candidates.take(allowed.allows(candidates.frames)))
        # The codes are approximate, so among the further candidates they may have missed frames. Results are therefore
        # cut off at the distance of the middle candidate, and the caller widens the search if that leaves too few.
        horizon = np.sort(candidates.distances)[: depth // 2].max(initial=0)
        return Found.best(results, count, horizon)

    def _scan(self, file: File, query: np.ndarray, count: int, allowed: FrameFilter) -> Found:
        """Return the `count` nearest frames of one block that pass the filter, by exact search."""
        block = self._block(file)
        rows = np.flatnonzero(allowed.allows(block.frames))
        if is_mapped(file):
            chunks = np.split(rows, range(_CHUNK, len(rows), _CHUNK))
            distances = np.concatenate([_distances(as_float32(block.vectors[chunk]), query) for chunk in chunks])
        else:
            distances = _distances(_converted(block), query)[rows]
        # An older format of index kept only vectors that PCA had shortened. Those would seem too near, so the mean
        # squared length of what they lost, the residual, is added.
        if residual := file.notes.get("residual"):
            distances = np.sqrt(np.square(distances) + float(residual))
        best = nearest_first(distances, count)
        return self._found(distances[best], block.take(rows[best]))

    def _rescored(self, ids: np.ndarray, query: np.ndarray) -> Found:
        """Read the vectors that have these sorted ids from their blocks, and return them with exact distances.

        An id holds its block's first serial in its high bits, and its row there in the low ones.
        """
        serials = ids >> ROW_BITS
        rows = ids & ((1 << ROW_BITS) - 1)
        block_changes = np.flatnonzero(serials[1:] != serials[:-1]) + 1
        edges = [0, *block_changes.tolist(), len(ids)]
        block_keys = serials.tolist() or list(self._blocks)  # with no ids, take no rows from any one block
        parts = []
        for start, stop in pairwise(edges):
            file = self._blocks[block_keys[start]]
            parts.append(self._block(file).take(rows[start:stop]))
        candidates = IndexBlock.joined(parts)
        return self._found(_distances(as_float32(candidates.vectors), query), candidates)

    def _found(self, distances: np.ndarray, rows: IndexBlock) -> Found:
        """Pair rows with their distances. A view from `with_vectors` gives their vectors as the arrays."""
        return Found(distances, rows.frames, as_float32(rows.vectors) if self._gives_vectors else rows.arrays)

    def _block(self, file: File) -> IndexBlock:
        """Return a file's block, which is opened on first use."""
        return self._opened.get(file) or self._opened.setdefault(file, IndexBlock.open(self._folder, file))

    def _segments(self, files: tuple[File, ...]) -> Segments:
        """Return one quantizer's segments, which are opened on first use."""
        return self._opened.get(files) or self._opened.setdefault(files, Segments(self._folder, files))


def nearest_first(distances: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the `count` least distances and of any that tie with them, in order."""
    limit = np.partition(distances, count - 1)[count - 1] if len(distances) > count else np.inf
    near = np.flatnonzero(distances <= limit)
    return near[np.argsort(distances[near])]


def _that_may_pass(blocks: list[File], allowed: FrameFilter) -> list[File]:
    """Return the blocks that cover any of the shards to which a filter is limited, or all if it names none."""
    if allowed.serials is None:
        return blocks
    return [file for file in blocks if file.covers_any(allowed.serials)]


@cached(LRUCache(_CONVERTED_BYTES, getsizeof=lambda vectors: vectors.nbytes), lock=threading.Lock())
def _converted(block: IndexBlock) -> np.ndarray:
    """Return a small block's vectors as float32, which the cache keeps for later queries."""
    return as_float32(block.vectors)


def _distances(vectors: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Return the (n,) Euclidean distances from (n, d) float32 vectors to a (d,) query."""
    squares = np.empty(len(vectors), np.float32)
    faiss.fvec_L2sqr_ny(*map(faiss.swig_ptr, (squares, query, vectors)), len(query), len(vectors))
    return np.sqrt(squares)
