"""The frames nearest to a vector. Short codes name the candidates, and exact distances decide between them."""

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import faiss
import numpy as np
from cachetools import LRUCache, cached

from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.blocks import Block, is_mapped
from flobject_scale.search.index.codes import ROW_BITS, Segments, as_float32
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.index_files import IndexFiles

_WIDER = 4
_ALWAYS_EXACT = 30_000  # frames that pass a filter
_CODES_A_FRAME = 2000  # with a filter, codes are worth using where the corpus is under so many times its size squared
_MOST_RESCORED = 200_000
_CHUNK = 4096
_CONVERTED_BYTES = 2**27


class Found(NamedTuple):
    """Frames, nearest first."""

    distances: np.ndarray
    frames: np.ndarray
    arrays: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Found":
        return Found(self.distances[rows], self.frames[rows], None if self.arrays is None else self.arrays[rows])

    @staticmethod
    def best(parts: "list[Found]", count: int, horizon: float = np.inf) -> "Found":
        """Return the nearest of all, up to a distance. Ties with the last are kept, so row order decides nothing."""
        distances, frames, arrays = zip(*parts, strict=True)
        whole = Found(
            np.concatenate(distances), np.concatenate(frames), None if arrays[0] is None else np.concatenate(arrays)
        )
        order = nearest_first(whole.distances, count)
        return whole.take(order[whole.distances[order] <= horizon])


class Index(ABC):
    files: list[File]  # those that must be on this machine

    def widening(self, query: np.ndarray, count: int, allowed: FrameFilter) -> Iterator[Found]:
        """Yield the nearest frames that pass a filter: `count` or so, then ever more, and in the end all."""
        is_last, wider = False, 1
        while not is_last:
            found, is_last = self.nearest(query, count * wider, allowed, wider)
            yield found
            wider *= _WIDER

    @abstractmethod
    def nearest(self, query: np.ndarray, count: int, allowed: FrameFilter, wider: int = 1) -> tuple[Found, bool]:
        """Return up to `count` frames, searching `wider` times as far as usual, and whether there are no others."""


class BlockIndex(Index):
    """An index in the store's blocks and segments. It opens each when first needed, and threads may share it."""

    def __init__(self, folder: Folder, files: IndexFiles, earlier: Index | None = None) -> None:
        self._folder = folder
        self._frames = files.frames
        self._uncoded = files.uncoded
        self._blocks = {(file.span or (0, 0))[0]: file for file in files.blocks}
        by_quantizer = groupby(sorted(files.segments, key=lambda file: file.recipe), lambda file: file.recipe)
        self._groups = [tuple(group) for _, group in by_quantizer]  # two only while a new quantizer takes over
        self._least_depth = max((int(file.notes["rescored"] or 0) for file in files.segments), default=0)
        self.files = [*files.segments, *filter(is_mapped, files.blocks)]
        listed = {*files.blocks, *self._groups}
        opened = earlier._opened if isinstance(earlier, BlockIndex) else {}
        self._opened: dict = {key: value for key, value in opened.copy().items() if key in listed}
        self._gives_vectors = False

    def with_vectors(self) -> "BlockIndex":
        """Return a view of it whose `Found.arrays` are the frames' vectors, as (n, d) float32."""
        view = copy.copy(self)
        view._gives_vectors = True
        return view

    def nearest(self, query: np.ndarray, count: int, allowed: FrameFilter, wider: int = 1) -> tuple[Found, bool]:
        query = query.astype(np.float16).astype(np.float32)  # so that a stored frame is at no distance from itself
        passing = min(allowed.frames if allowed.frames is not None else self._frames, self._frames)
        sparseness = self._frames / max(passing, 1)
        depth = round(max(2 * count, self._least_depth) * sparseness)
        is_few = allowed.frames is not None and (passing <= _ALWAYS_EXACT or passing < _CODES_A_FRAME * sparseness)
        is_exact = not self._groups or is_few or depth > min(_MOST_RESCORED, self._frames)
        scanned = list(self._blocks.values()) if is_exact else self._uncoded
        if allowed.serials is not None:
            scanned = [file for file in scanned if file.covers_any(allowed.serials)]
        if is_exact and not scanned:  # any block will do, to give the empty result its types
            scanned = list(self._blocks.values())[:1]
        parts = [self._scan(file, query, count, allowed) for file in scanned]
        if is_exact:
            found = Found.best(parts, count)
            return found, len(found.frames) < count
        ids = [self._segments(group).nearest(query, depth, (wider * sparseness) ** 0.75) for group in self._groups]
        candidates = self._rescored(np.sort(np.concatenate(ids)), query)
        # Beyond the nearer half of the candidates, frames may be missing that the filter would have let through.
        horizon = np.sort(candidates.distances)[: depth // 2].max(initial=0)
        parts.append(candidates.take(allowed.allows(candidates.frames)))
        return Found.best(parts, count, horizon), False

    def _scan(self, file: File, query: np.ndarray, count: int, allowed: FrameFilter) -> Found:
        """Search one block exactly."""
        block = self._block(file)
        rows = np.flatnonzero(allowed.allows(block.frames))
        if is_mapped(file):
            chunks = np.split(rows, range(_CHUNK, len(rows), _CHUNK))
            distances = np.concatenate([_distances(as_float32(block.vectors[chunk]), query) for chunk in chunks])
        else:
            distances = _distances(_converted(block), query)[rows]
        if residual := file.notes.get("residual"):  # vectors that were restored from codes would seem too near
            distances = np.sqrt(np.square(distances) + float(residual))
        best = nearest_first(distances, count)
        return self._found(distances[best], block.take(rows[best]))

    def _rescored(self, ids: np.ndarray, query: np.ndarray) -> Found:
        """Return the candidates with these sorted ids, at their exact distances."""
        serials, rows = ids >> ROW_BITS, ids & (1 << ROW_BITS) - 1
        edges = [0, *(np.flatnonzero(serials[1:] != serials[:-1]) + 1).tolist(), len(ids)]
        firsts = serials.tolist() or list(self._blocks)
        block = Block.joined(self._block(self._blocks[firsts[a]]).take(rows[a:b]) for a, b in pairwise(edges))
        return self._found(_distances(as_float32(block.vectors), query), block)

    def _found(self, distances: np.ndarray, rows: Block) -> Found:
        return Found(distances, rows.frames, as_float32(rows.vectors) if self._gives_vectors else rows.arrays)

    def _block(self, file: File) -> Block:
        return self._opened.get(file) or self._opened.setdefault(file, Block.open(self._folder, file))

    def _segments(self, files: tuple[File, ...]) -> Segments:
        return self._opened.get(files) or self._opened.setdefault(files, Segments(self._folder, files))


def nearest_first(distances: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the `count` least distances and of any that tie with them, in order."""
    limit = np.partition(distances, count - 1)[count - 1] if len(distances) > count else np.inf
    near = np.flatnonzero(distances <= limit)
    return near[np.argsort(distances[near])]


@cached(LRUCache(_CONVERTED_BYTES, getsizeof=lambda vectors: vectors.nbytes), lock=threading.Lock())
def _converted(block: Block) -> np.ndarray:
    return as_float32(block.vectors)


def _distances(vectors: np.ndarray, query: np.ndarray) -> np.ndarray:
    squares = np.empty(len(vectors), np.float32)
    faiss.fvec_L2sqr_ny(*map(faiss.swig_ptr, (squares, query, vectors)), len(query), len(vectors))
    return np.sqrt(squares)
