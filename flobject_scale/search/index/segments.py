"""Keeping an index's short codes current: its quantizer, its segments, and the joining of the blocks behind them.

All of it assumes that the index lacks no shard, so that blocks which follow each other can share one span.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from flobject_scale.search.index.blocks import BLOCK_ROWS, Block
from flobject_scale.settings import Index
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store.folder import File, Outbox
from flobject_scale.store.index_files import FLAT_ROWS, IndexFiles, span_of

_MOST_UNCODED_BLOCKS = 8
_CODED_A_TASK = 2**20
_SMALL_SEGMENT, _SEGMENT_ROWS = 2**19, 2**23  # a full one of the compact type is about 1 GB
_TRAINING_BYTES = 2 * 10**9
_SAMPLED_BLOCKS = 100
_REQUANTIZED_AT = 4  # times the frames that the quantizer was made for
_MOST_TOMBSTONES = 0.25  # of a segment


@dataclass(frozen=True)
class IvfBuilder:
    """Maintains one index's inverted files: trains the quantizer, codes blocks into segments, and merges those."""

    work: Work
    key: str  # of the index's recipe
    foreign_queries: Callable[[], np.ndarray | None] = lambda: None

    @property
    def files(self) -> IndexFiles:
        return IndexFiles.of(self.work.state, self.key)

    def update(self) -> None:
        """Code new blocks once there are enough, and code again what the quantizer or removals have outdated."""
        files = self.files
        is_flat = self.work.settings.index.type == "flat"
        if is_flat and files.quantizer:
            self.work.commit(drop=[files.quantizer, *files.segments])
        uncoded = self.files.uncoded
        is_due = not is_flat and _frames(uncoded) >= FLAT_ROWS
        if is_due or sum(_rows(block) < FLAT_ROWS for block in uncoded) > _MOST_UNCODED_BLOCKS:
            for blocks in [blocks for segment, blocks in self.files.blocks_by_segment() if segment is None]:
                self._join(blocks)
        if not (is_due or self.files.segments):
            return
        quantizer = self._current_quantizer()
        for segment, blocks in self.files.blocks_by_segment():
            if segment and _frames(blocks) < (1 - _MOST_TOMBSTONES) * _rows(segment):
                self._purge(segment, blocks)
            elif (segment and segment.recipe != quantizer.sha256) or (not segment and is_due):
                self._code(blocks, segment)
        # A large segment is not written again for the sake of a small one, so each code is copied a few times in all.
        self._merge(lambda earlier, later: _rows(earlier) <= max(2 * _rows(later), _SMALL_SEGMENT))

    def compact(self) -> None:
        """Join small blocks, purge tombstones with their codes, and merge all the segments that fit together."""
        for segment, blocks in self.files.blocks_by_segment():
            if segment is None:
                self._join(blocks)
            elif _to_join(blocks):
                self._purge(segment, blocks)
        self._merge(lambda *_: True)

    def _current_quantizer(self) -> File:
        """Return the quantizer, after training a new one if the settings or the corpus's size call for that."""
        work, files, settings = self.work, self.files, self.work.settings.index
        old = files.quantizer
        is_outgrown = old and files.frames >= _REQUANTIZED_AT * old.counts["frames"]
        if old and (files.frames < FLAT_ROWS or (old.recipe == _recipe(settings) and not is_outgrown)):
            return old
        work.progress.note(f"index: learning a quantizer for {files.frames:,} frames")
        with work.pool.reserving(_TRAINING_BYTES if files.frames > _CODED_A_TASK else 0):
            [new] = work.pool.map(partial(_train, work.outbox, settings, self.foreign_queries()), [files])
        work.commit([new], [old] if old else [])
        return new

    def _code(self, blocks: list[File], replaced: File | None) -> None:
        """Give blocks their codes. Those that had a segment get their new ones in one commit."""
        work = self.work
        files = self.files
        new = []
        assert files.quantizer
        encode = partial(_encode, work.outbox, files.place, files.quantizer)
        with work.progress.task("index: codes", _frames(blocks), "frames") as advance:
            for segment in work.pool.map(encode, runs_of(blocks, _rows, _CODED_A_TASK)):
                if replaced:
                    new.append(segment)
                else:
                    work.commit([segment])
                advance(_rows(segment))
        if replaced:
            work.commit(new, [replaced])

    def _purge(self, segment: File, blocks: list[File]) -> None:
        """Join a segment's blocks. That renumbers their rows, so their codes change in the same commit."""
        with self.work.writer.transaction():
            self._join(blocks)
            self._code(dict(self.files.blocks_by_segment())[segment], segment)

    def _join(self, blocks: list[File]) -> None:
        if runs := _to_join(blocks):
            for run, block in self.work.pool.map(partial(_joined, self.work.outbox, self.files.place), runs):
                self.work.commit([block], run)

    def _merge(self, is_worthwhile: Callable[[File, File], bool]) -> None:
        work = self.work
        while runs := _to_merge(self.files, is_worthwhile):
            with work.pool.reserving(3 * max(sum(file.size for file in run) for run in runs)):
                for run, segment in work.pool.map(partial(_merged, work.outbox, self.files.place), runs):
                    work.commit([segment], run)


def _to_join(blocks: list[File]) -> list[list[File]]:
    """Return the runs of blocks that fit into one, and the single ones that have tombstones."""
    runs = runs_of(blocks, lambda block: _frames([block]), BLOCK_ROWS)
    return [run for run in runs if len(run) > 1 or _frames(run) < _rows(run[0])]


def _to_merge(files: IndexFiles, is_worthwhile: Callable[[File, File], bool]) -> list[list[File]]:
    """Return the runs of neighbouring segments of one quantizer that are worth merging."""
    neighbours = set(pairwise(segment for segment, _ in files.blocks_by_segment()))

    def can_follow(earlier: File, later: File) -> bool:
        return (earlier, later) in neighbours and earlier.recipe == later.recipe and is_worthwhile(earlier, later)

    return [run for run in runs_of(files.segments, _rows, _SEGMENT_ROWS, can_follow) if len(run) > 1]


def _rows(file: File) -> int:
    return file.counts["rows"]


def _frames(blocks: list[File]) -> int:
    return sum(block.counts["frames"] for block in blocks)


def _recipe(settings: Index) -> str:
    return f"{settings.type}-{settings.recall}"


# What follows runs on workers. FAISS is loaded there, as a run with nothing to code should not wait for it.


def _joined(outbox: Outbox, place: str, files: list[File]) -> tuple[list[File], File]:
    """Write some blocks' live rows as one block, and return the old files with the new."""
    blocks = (Block.read(outbox.folder, file) for file in files)
    return files, Block.joined(block.take(block.is_live) for block in blocks).put(outbox, place, span_of(*files))


def _train(outbox: Outbox, settings: Index, foreign: np.ndarray | None, files: IndexFiles) -> File:
    """Train a quantizer on a sample of the index's vectors, and write it."""
    from flobject_scale.search.index import codes

    chosen = [block for block in files.blocks if block.counts["frames"]]
    chosen = chosen[:: -(-len(chosen) // _SAMPLED_BLOCKS)]
    share = codes.sample_size(files.frames) / _frames(chosen)
    random = np.random.default_rng(0)
    parts = []
    for block in (Block.read(outbox.folder, file) for file in chosen):
        live = np.flatnonzero(block.is_live)
        parts.append(block.vectors[np.sort(random.permutation(live)[: int(np.ceil(share * len(live)))])])
    data, notes = codes.train(np.concatenate(parts), files.frames, settings.type, settings.recall, foreign)
    return outbox.put(
        files.place, "faiss", data, recipe=_recipe(settings), counts={"frames": files.frames}, notes=notes
    )


def _encode(outbox: Outbox, place: str, quantizer: File, blocks: list[File]) -> File:
    """Write the segment that holds the codes of some blocks' live rows."""
    from flobject_scale.search.index import codes

    def live_vectors(file: File) -> tuple[np.ndarray, np.ndarray]:
        block = Block.read(outbox.folder, file)
        rows = np.flatnonzero(block.is_live)
        return block.vectors[rows], span_of(file)[0] << codes.ROW_BITS | rows

    data = codes.encoded(outbox.folder.fetch(quantizer), map(live_vectors, blocks))
    recipe, counts = quantizer.sha256, {"rows": _frames(blocks)}
    return outbox.put(place, "faiss", data, recipe=recipe, span=span_of(*blocks), counts=counts, notes=quantizer.notes)


def _merged(outbox: Outbox, place: str, files: list[File]) -> tuple[list[File], File]:
    """Write several segments as one, and return the old files with the new."""
    from flobject_scale.search.index import codes

    data, first = codes.merged(map(outbox.folder.fetch, files)), files[0]
    span, counts = span_of(*files), {"rows": sum(map(_rows, files))}
    return files, outbox.put(place, "faiss", data, recipe=first.recipe, span=span, counts=counts, notes=first.notes)
