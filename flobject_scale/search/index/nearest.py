"""The frames nearest to a vector. Short codes name the candidates, and exact distances decide between them."""

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import faiss
import numpy as np
from cachetools import LRUCache, cached

from flobject_scale.errors import DamagedStoreError
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.block_reader import BlockReader
from flobject_scale.search.index.blocks import IndexBlock, is_small
from flobject_scale.search.index.codes import ROW_BITS, as_float32
from flobject_scale.search.index.segment_reader import SegmentReader
from flobject_scale.store.folder import File
from flobject_scale.store.index_files import FRAME_BYTES, IndexFiles
from flobject_scale.store.ranges import REQUEST_BYTES, RangeCache

_WIDER = 4  # the factor by which a search grows each time that it has found too little
_PROBE_EXPONENT = 0.75  # the lists to probe grow more slowly than the candidates to find
_ALWAYS_EXACT = 30_000  # if no more frames than this pass a filter, they are all scanned
_CODE_SEARCH_COST = 2000  # a search by codes costs as much as scanning so many frames, times the filter's sparseness
_MOST_RESCORED = 200_000  # candidates
_QUERIES_AT_ONCE = 32  # whose lists and candidates are read together
_STRETCH_BITS = 5  # a stretch is 32 rows of a block, which are mostly one shot's frames and come in one request
_LEAST_STRETCHES = 64  # from which a first search takes candidates
_CANDIDATES_PER_STRETCH = 4  # and it takes more stretches for more candidates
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


Answer = tuple[Found, bool]  # the nearest frames, and whether there are no others


class FrameIndex(ABC):
    """A nearest-neighbour search over frames."""

    def widening(self, query: np.ndarray, count: int, allowed: FrameFilter) -> Iterator[Found]:
        """Yield the nearest frames that pass a filter: `count` or so, then ever more, and in the end all."""
        is_last = False
        wider = 1
        while not is_last:
            found, is_last = self.nearest(query, count * wider, allowed, wider)
            yield found
            wider *= _WIDER

    @abstractmethod
    def nearest(self, query: np.ndarray, count: int, allowed: FrameFilter, wider: int = 1) -> Answer:
        """Return up to `count` frames, searching `wider` times as far as usual, and whether there are no others."""

    def nearest_to_each(
        self, queries: Sequence[np.ndarray], count: int, allowed: FrameFilter, wider: int = 1
    ) -> list[Answer]:
        """Return what `nearest` does for each query. An index in a bucket reads for many of them at once."""
        return [self.nearest(query, count, allowed, wider) for query in queries]


class IndexWithout(FrameIndex):
    """A view of an index that lacks some rows. `is_left_out` gives an (n,) mask of them, among those that are found."""

    def __init__(self, index: FrameIndex, is_left_out: Callable[[Found], np.ndarray]) -> None:
        self._index = index
        self._is_left_out = is_left_out

    def nearest(self, query: np.ndarray, count: int, allowed: FrameFilter, wider: int = 1) -> Answer:
        found, is_last = self._index.nearest(query, count, allowed, wider)
        return found.take(~self._is_left_out(found)), is_last


class IndexSearchedAhead(FrameIndex):
    """A view of an index that has searched for some queries together, and later gives those answers one by one."""

    def __init__(self, index: FrameIndex, queries: Sequence[np.ndarray], count: int, allowed: FrameFilter) -> None:
        self._index = index
        self._count = count
        self._allowed = allowed
        queries = [query.astype(np.float32) for query in queries]
        self.answers = index.nearest_to_each(queries, count, allowed)
        self._by_query = {query.tobytes(): answer for query, answer in zip(queries, self.answers, strict=True)}

    def nearest(self, query: np.ndarray, count: int, allowed: FrameFilter, wider: int = 1) -> Answer:
        answer = self._by_query.get(query.tobytes())
        if answer is None or count > self._count or allowed is not self._allowed or wider != 1:
            return self._index.nearest(query, count, allowed, wider)
        found, is_last = answer
        return found.take(nearest_first(found.distances, count)), is_last and len(found.frames) < count


class BlockIndex(FrameIndex):
    """An index in the store's blocks and segments, of which it reads what each query needs. Threads may share it."""

    def __init__(self, cache: RangeCache, files: IndexFiles, earlier: FrameIndex | None = None) -> None:
        """`earlier` is this index at an earlier commit. What it has open is reused if it is still among `files`."""
        self._cache = cache
        self._files = files
        self._frame_count = files.frames
        self._uncoded = files.uncoded
        self._blocks = {(file.span or (0, 0))[0]: file for file in files.blocks}  # by first serial
        self._least_depth = max((int(file.notes["rescored"] or 0) for file in files.segments), default=0)
        self._gives_vectors = False
        self._opening = threading.Lock()
        self._is_open = threading.Event()

        # The segments of each quantizer. There are two groups only while a new quantizer takes over.
        segments = sorted(files.segments, key=lambda file: file.recipe)
        self._segment_groups = [tuple(group) for _, group in groupby(segments, lambda file: file.recipe)]

        earlier = earlier if isinstance(earlier, BlockIndex) else None
        self._block_reader: BlockReader = BlockReader(cache, files, earlier._block_reader if earlier else None)
        # A copy, since another thread may still be adding to it.
        readers = earlier._segment_readers.copy() if earlier else {}
        self._segment_readers: dict[tuple[File, ...], SegmentReader] = {
            group: readers[group] for group in self._segment_groups if group in readers
        }

    def open(self) -> None:
        """Read what all queries need: the quantizer, where each segment's lists are, and the blocks' layout.

        The first search does so, if nothing else has.
        """
        if self._is_open.is_set():
            return
        with self._opening:
            for group in self._segment_groups:
                if group not in self._segment_readers:
                    self._segment_readers[group] = SegmentReader(self._cache, group, self._files.quantizer)
            self._block_reader.open()
            self._is_open.set()

    def with_vectors(self) -> "BlockIndex":
        """Return a view of it whose `Found.arrays` are the frames' vectors, as (n, d) float32."""
        view = copy.copy(self)
        view._gives_vectors = True
        return view

    def nearest(self, query: np.ndarray, count: int, allowed: FrameFilter, wider: int = 1) -> Answer:
        [answer] = self.nearest_to_each([query], count, allowed, wider)
        return answer

    def nearest_to_each(
        self, queries: Sequence[np.ndarray], count: int, allowed: FrameFilter, wider: int = 1
    ) -> list[Answer]:
        """Return for each query up to `count` nearest frames that pass the filter, and whether there are no others.

        It searches by short codes, or exactly if there are none or a scan is cheaper. The codes know nothing of the
        filter, so the fewer frames pass, the more candidates they must name. `wider` has more lists probed.
        """
        self.open()
        passing = self._frame_count if allowed.frames is None else min(allowed.frames, self._frame_count)
        sparseness = self._frame_count / max(passing, 1)  # one frame in so many passes the filter
        # The candidates to ask the codes for: twice as many as are wanted, as only the nearer half is trusted.
        depth = round(max(2 * count, self._least_depth) * sparseness)
        # A caller asks for several frames for each shot that it wants. If the candidates lie far apart, they are of
        # different shots and each costs a request, so a first search makes do with fewer.
        stretches = depth
        if wider == 1:
            least = max(_LEAST_STRETCHES, round(self._least_depth * sparseness))
            stretches = min(max(least, depth // _CANDIDATES_PER_STRETCH), depth)

        is_exact = (
            not self._segment_groups
            or depth > min(_MOST_RESCORED, self._frame_count)
            or (allowed.frames is not None and self._is_scan_cheaper(allowed, passing, sparseness, stretches))
        )
        widening = (wider * sparseness) ** _PROBE_EXPONENT

        answers: list[Answer] = []
        step = min(max(_MOST_RESCORED // (count if is_exact else depth), 1), _QUERIES_AT_ONCE)
        for start in range(0, len(queries), step):
            # Rounded, so that a stored frame is at no distance from itself.
            batch = np.array(queries[start : start + step], np.float16).astype(np.float32)
            if is_exact:
                results = self._nearest_exactly(batch, count, allowed)
                answers += [(found, len(found.frames) < count) for found in results]
            else:
                results = self._nearest_by_codes(batch, count, allowed, depth, stretches, widening)
                answers += [(found, False) for found in results]
        return answers

    def _is_scan_cheaper(self, allowed: FrameFilter, passing: int, sparseness: float, stretches: int) -> bool:
        """Tell whether to scan the `passing` frames of a filter, and not to read so many stretches of candidates."""
        if passing <= _ALWAYS_EXACT or passing < _CODE_SEARCH_COST * sparseness:
            return True
        if not self._cache.is_remote:
            return False
        blocks = _that_may_pass(self._files.blocks, allowed)
        rows = sum(file.counts["rows"] for file in blocks)
        scanned_bytes = rows * FRAME_BYTES + sum(file.size for file in blocks) * passing / max(rows, 1)
        return scanned_bytes < 2 * stretches * REQUEST_BYTES  # a stretch's frames and vectors are a request each

    def _nearest_exactly(self, queries: np.ndarray, count: int, allowed: FrameFilter) -> list[Found]:
        """Scan every block that may have frames which pass the filter, for each of (m, d) queries."""
        blocks = self._files.blocks
        scanned = _that_may_pass(blocks, allowed) or blocks[:1]  # any block will do, to give an empty result its types
        return [Found.best(parts, count) for parts in self._scan(scanned, queries, count, allowed)]

    def _nearest_by_codes(
        self, queries: np.ndarray, count: int, allowed: FrameFilter, depth: int, stretches: int, widening: float
    ) -> list[Found]:
        """Take `depth` candidates from the short codes for each of (m, d) queries, and order them by exact distance.

        They come from so many `stretches` of rows at most. `widening` multiplies the number of lists to probe. Blocks
        that have no codes yet are scanned.
        """
        scanned = self._scan(_that_may_pass(self._uncoded, allowed), queries, count, allowed)
        by_reader = [reader.nearest(queries, depth, widening) for reader in self._segment_readers.values()]
        candidate_ids = []
        depths = []
        for named in zip(*by_reader, strict=True):
            reached = min(_depth_within(ids, stretches, depth) for ids in named)
            candidate_ids.append(np.concatenate([ids[:reached] for ids in named]))
            depths.append(reached)

        results = []
        for parts, candidates, reached in zip(scanned, self._rescored(candidate_ids, queries), depths, strict=True):
            # The codes are approximate, so among the further candidates they may have missed frames. Results are cut
            # off at the distance of the middle candidate, and the caller widens the search if that leaves too few.
            horizon = np.sort(candidates.distances)[: reached // 2].max(initial=0)
            results.append(Found.best([*parts, candidates.take(allowed.allows(candidates.frames))], count, horizon))
        return results

    def _scan(self, files: list[File], queries: np.ndarray, count: int, allowed: FrameFilter) -> list[list[Found]]:
        """Return for each query the `count` nearest frames of each block that pass the filter, by exact search."""
        results: list[list[Found]] = [[] for _ in queries]
        if not files:
            return results
        frames_only = self._block_reader.read((file, None) for file in files)
        passing = ((file, np.flatnonzero(allowed.allows(block.frames))) for file, _, block in frames_only)
        for file, rows, block in self._block_reader.read(passing):
            if is_small(file) and self._block_reader.is_whole(file):
                distances = _distances(_converted(block), queries)[:, rows]
            else:
                chunks = np.split(rows, range(_CHUNK, len(rows), _CHUNK))
                distances = np.hstack([_distances(as_float32(block.vectors[chunk]), queries) for chunk in chunks])
            # An older format of index kept only vectors that PCA had shortened. Those would seem too near, so the mean
            # squared length of what they lost, the residual, is added.
            if residual := file.notes.get("residual"):
                distances = np.sqrt(np.square(distances) + float(residual))
            for parts, of_query in zip(results, distances, strict=True):
                best = nearest_first(of_query, count)
                parts.append(self._found(of_query[best], block.take(rows[best])))
        return results

    def _rescored(self, candidate_ids: list[np.ndarray], queries: np.ndarray) -> Iterator[Found]:
        """Read the rows that have each query's ids from their blocks, and yield them with exact distances."""
        all_ids = np.unique(np.concatenate(candidate_ids))
        rows = self._rows_with(all_ids)
        for ids, query in zip(candidate_ids, queries, strict=True):
            candidates = rows if len(queries) == 1 else rows.take(np.searchsorted(all_ids, np.unique(ids)))
            [distances] = _distances(as_float32(candidates.vectors), query[None])
            yield self._found(distances, candidates)

    def _rows_with(self, ids: np.ndarray) -> IndexBlock:
        """Return the rows that have these sorted ids.

        An id holds its block's first serial in its high bits, and its row there in the low ones.
        """
        serials = ids >> ROW_BITS
        rows = ids & ((1 << ROW_BITS) - 1)
        block_changes = np.flatnonzero(serials[1:] != serials[:-1]) + 1
        edges = [0, *block_changes.tolist(), len(ids)]
        block_keys = serials.tolist() or list(self._blocks)  # with no ids, take no rows from any one block
        try:
            wanted = [(self._blocks[block_keys[start]], rows[start:stop]) for start, stop in pairwise(edges)]
            return IndexBlock.joined([block.take(taken) for _, taken, block in self._block_reader.read(wanted)])
        except LookupError:  # there is no such block or row
            raise self._damage() from None

    def _found(self, distances: np.ndarray, rows: IndexBlock) -> Found:
        """Pair rows with their distances. A view from `with_vectors` gives their vectors as the arrays."""
        if not (np.isfinite(distances).all() and rows.frames["source_id"].tobytes().isascii()):
            raise self._damage()
        return Found(distances, rows.frames, as_float32(rows.vectors) if self._gives_vectors else rows.arrays)

    def _damage(self) -> DamagedStoreError:
        """Return the error for bytes that make no sense. No digest has checked them, so their file is not known."""
        return damaged_index(f"{self._cache.folder.uri}/{self._files.place}")


def damaged_index(uri: str) -> DamagedStoreError:
    return DamagedStoreError(f"a file in {uri} is damaged; `flobject verify` and then `flobject run` rebuild it")


def _depth_within(ids: np.ndarray, stretches: int, depth: int) -> int:
    """Return how many of the first ids lie in so many stretches of rows, or `depth` if they all do."""
    if len(ids) <= stretches:
        return depth
    _, firsts = np.unique(ids >> _STRETCH_BITS, return_index=True)
    return int(np.sort(firsts)[stretches]) if len(firsts) > stretches else depth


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


def _distances(vectors: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the (m, n) Euclidean distances from (m, d) queries to (n, d) float32 vectors."""
    squares = np.empty((len(queries), len(vectors)), np.float32)
    for row, query in zip(squares, queries, strict=True):
        faiss.fvec_L2sqr_ny(*map(faiss.swig_ptr, (row, query, vectors)), len(query), len(vectors))
    return np.sqrt(squares)
