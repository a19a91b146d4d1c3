"""Keeping an index's short codes current: its quantizer, its segments, and the joining of the blocks behind them.

All of it assumes that the index lacks no shard, so that blocks which follow each other can share one span.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flobject_scale.search.index.blocks import BLOCK_ROWS, IndexBlock
from flobject_scale.settings import Index
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store.folder import File, Outbox
from flobject_scale.store.index_files import FLAT_ROWS, IndexFiles, span_of

_MOST_UNCODED_BLOCKS = 8  # small ones, before they are joined
_CODED_ROWS_PER_TASK = 2**18  # 400 million vectors then make 1,500 tasks, of about 15 s
_PURGED_BLOCKS_PER_WORKER = 8  # in one commit
_SMALL_SEGMENT = 2**19  # rows, up to which a segment is always worth merging with the next
_SEGMENT_ROWS = 2**23  # a full one of the compact type is about 1 GB
_LARGE_INDEX = 2**20  # frames
_TRAINING_BYTES = 3 * 10**9  # of memory, to train a large index's quantizer
_MERGING_COPIES = 3  # merging needs memory for so many times its files' size
_SAMPLED_BLOCKS = 100  # at most, for a quantizer's training
_REQUANTIZING_GROWTH = 4  # times the frames that the quantizer was made for
_MOST_TOMBSTONES = 0.25  # of a segment


class _Sample(NamedTuple):
    """The vectors to train a quantizer on, in small blocks that are never committed."""

    place: str
    frames: int  # of the whole index
    parts: list[File]


@dataclass(frozen=True)
class IvfBuilder:
    """Maintains one index's inverted files: trains the quantizer, codes blocks into segments, and merges those."""

    work: Work
    key: str  # of the index's recipe
    foreign_queries: Callable[[], np.ndarray | None] = lambda: None  # see `codes.train`

    @property
    def files(self) -> IndexFiles:
        """The index's files as of the latest commit."""
        return IndexFiles.of(self.work.state, self.key)

    @property
    def _uncoded_runs(self) -> list[list[File]]:
        """The runs of consecutive blocks that have no codes yet."""
        return [blocks for segment, blocks in self.files.blocks_by_segment() if segment is None]

    @property
    def _coded_runs(self) -> dict[File, list[File]]:
        """Each segment's blocks."""
        return {segment: blocks for segment, blocks in self.files.blocks_by_segment() if segment}

    def update(self) -> None:
        """Code new blocks once there are enough, and code again what the quantizer or removals have outdated.

        A "flat" index is searched exactly, so any codes that it has are dropped. Small blocks without codes are joined
        first.
        """
        files = self.files
        is_flat = self.work.settings.index.type == "flat"
        if is_flat and files.quantizer:
            self.work.commit(drop=[files.quantizer, *files.segments])

        uncoded = self.files.uncoded
        has_enough_to_code = not is_flat and _frames(uncoded) >= FLAT_ROWS
        small_block_count = sum(_rows(block) < FLAT_ROWS for block in uncoded)
        if has_enough_to_code or small_block_count > _MOST_UNCODED_BLOCKS:
            self._join(self._uncoded_runs)

        if has_enough_to_code or self.files.segments:
            self._update_segments(codes_new_blocks=has_enough_to_code)
            self._merge(_is_worth_merging)

    def compact(self) -> None:
        """Join small blocks, purge tombstones with their codes, and merge all the segments that fit together."""
        self._join(self._uncoded_runs)
        self._purge({segment: blocks for segment, blocks in self._coded_runs.items() if _to_join(blocks)})
        self._merge(lambda *_: True)

    def _update_segments(self, *, codes_new_blocks: bool) -> None:
        """Write segments again that have many tombstones or an old quantizer, and optionally code new blocks."""
        quantizer = self._current_quantizer()
        self._purge({segment: run for segment, run in self._coded_runs.items() if _has_many_tombstones(segment, run)})
        outdated = {segment: run for segment, run in self._coded_runs.items() if segment.recipe != quantizer.sha256}
        self._code(outdated, self._uncoded_runs if codes_new_blocks else [])

    def _current_quantizer(self) -> File:
        """Return the quantizer, after training a new one if the settings or the corpus's size call for that."""
        work = self.work
        files = self.files
        settings = work.settings.index
        old = files.quantizer
        if old:
            is_outgrown = files.frames >= _REQUANTIZING_GROWTH * old.counts["frames"]
            is_outdated = is_outgrown or old.recipe != _recipe(settings)
            is_worth_training = is_outdated and files.frames >= FLAT_ROWS
            if not is_worth_training:
                return old
        work.progress.note(f"index: learning a quantizer for {files.frames:,} frames")
        sample = self._drawn_sample()
        is_large = files.frames > _LARGE_INDEX
        with work.pool.reserving(_TRAINING_BYTES if is_large else 0):
            [new] = work.pool.map(partial(_train, work.outbox, settings, self.foreign_queries()), [sample])
        work.folder.delete_many(part.path for part in sample.parts)
        work.commit([new], [old] if old else [])
        return new

    def _drawn_sample(self) -> _Sample:
        """Have the workers draw a quantizer's sample from evenly spaced blocks, each reading one."""
        from flobject_scale.search.index import codes

        files = self.files
        not_empty = [file for file in files.blocks if file.counts["frames"]]
        sampled = not_empty[:: math.ceil(len(not_empty) / _SAMPLED_BLOCKS)]
        share = codes.sample_size(files.frames) / _frames(sampled)
        parts = dict(self.work.pool.map(partial(_drawn, self.work.outbox, files.place, share), enumerate(sampled)))
        return _Sample(files.place, files.frames, [parts[number] for number in sorted(parts)])

    def _code(self, outdated: dict[File, list[File]], uncoded: Iterable[list[File]] = ()) -> None:
        """Write new segments for the blocks of `outdated` segments, and for runs of `uncoded` blocks.

        An outdated segment is dropped in the commit that adds all of its successors.
        """
        work = self.work
        files = self.files
        runs = [*outdated.values(), *uncoded]
        tasks = [task for run in runs for task in runs_of(run, _rows, _CODED_ROWS_PER_TASK)]
        if not tasks:
            return
        assert files.quantizer
        encode = partial(_encode, work.outbox, files.place, files.quantizer)
        takeover = _Takeover(outdated, tasks)
        with work.progress.task("index: codes", sum(map(_frames, tasks)), "frames") as advance:
            for segments in work.pool.waves(encode, deque(tasks)):
                added, dropped = takeover.changes_after(segments)
                if added:
                    work.commit(added, dropped)
                advance(sum(map(_rows, segments)))

    def _purge(self, blocks_by_segment: dict[File, list[File]]) -> None:
        """Rewrite some segments' blocks without tombstones. That renumbers rows, so the same commit has new codes."""
        if not blocks_by_segment:
            return
        most_blocks = _PURGED_BLOCKS_PER_WORKER * self.work.pool.size
        for segments in runs_of(blocks_by_segment, lambda segment: len(blocks_by_segment[segment]), most_blocks):
            with self.work.writer.transaction():
                self._join(blocks_by_segment[segment] for segment in segments)
                joined = self._coded_runs
                self._code({segment: joined[segment] for segment in segments})

    def _join(self, runs: Iterable[list[File]]) -> None:
        """Rewrite each run of consecutive blocks as fewer, larger ones without tombstones."""
        if tasks := [task for run in runs for task in _to_join(run)]:
            self._replace(_joined, tasks)

    def _merge(self, is_worthwhile: Callable[[File, File], bool]) -> None:
        """Merge neighbouring segments for as long as `is_worthwhile(earlier, later)` holds for any that fit in one."""
        work = self.work
        while runs := _to_merge(self.files, is_worthwhile):
            largest_run_bytes = max(sum(file.size for file in run) for run in runs)
            with work.pool.reserving(_MERGING_COPIES * largest_run_bytes):
                self._replace(_merged, runs)

    def _replace(
        self, rewrite: Callable[[Outbox, str, list[File]], tuple[list[File], File]], runs: list[list[File]]
    ) -> None:
        """Have the workers write one file in place of each run of files, and commit those that are ready together."""
        work = self.work
        for results in work.pool.waves(partial(rewrite, work.outbox, self.files.place), deque(runs)):
            work.commit([new for _, new in results], [old for run, _ in results for old in run])


class _Takeover:
    """Holds new segments back until all those that replace one outdated segment are ready."""

    def __init__(self, outdated: Iterable[File], tasks: list[list[File]]) -> None:
        spans = [span_of(*blocks) for blocks in tasks]
        self._replaced = {span: old for old in outdated for span in spans if old.overlaps(*span)}
        self._expected = Counter(self._replaced.values())
        self._ready = defaultdict[File, list[File]](list)

    def changes_after(self, segments: list[File]) -> tuple[list[File], list[File]]:
        """Take in finished segments, and return the segments that can now be added, and those to drop with them."""
        added = []
        dropped = []
        for segment in segments:
            old = self._replaced.get(span_of(segment))
            if old is None:
                added.append(segment)
                continue
            self._ready[old].append(segment)
            if len(self._ready[old]) == self._expected[old]:
                added += self._ready.pop(old)
                dropped.append(old)
        return added, dropped


def _has_many_tombstones(segment: File, blocks: list[File]) -> bool:
    return _frames(blocks) < (1 - _MOST_TOMBSTONES) * _rows(segment)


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


def _is_worth_merging(earlier: File, later: File) -> bool:
    """Tell whether to merge two neighbouring segments during a run.

    A large segment is not written again for the sake of a small one, so each code is copied a few times in all.
    """
    return _rows(earlier) <= max(2 * _rows(later), _SMALL_SEGMENT)


def _rows(file: File) -> int:
    """Return the number of rows in a block or segment, including those of removed frames."""
    return file.counts["rows"]


def _frames(blocks: list[File]) -> int:
    """Return the number of rows in some blocks, without tombstones."""
    return sum(block.counts["frames"] for block in blocks)


def _recipe(settings: Index) -> str:
    """Return a quantizer's recipe: the settings that it depends on."""
    return f"{settings.type}-{settings.recall}"


# What follows runs on workers. FAISS is loaded there, as a run with nothing to code should not wait for it.


def _joined(outbox: Outbox, place: str, files: list[File]) -> tuple[list[File], File]:
    """Write some blocks' live rows as one block, and return the old files with the new."""
    blocks = (IndexBlock.read(outbox.folder, file) for file in files)
    joined = IndexBlock.joined(block.take(block.is_live) for block in blocks)
    return files, joined.put(outbox, place, span_of(*files))


def _drawn(outbox: Outbox, place: str, share: float, task: tuple[int, File]) -> tuple[int, File]:
    """Write a random share of a numbered block's live rows as a block, and return that with the number."""
    number, file = task
    block = IndexBlock.read(outbox.folder, file)
    live_rows = np.flatnonzero(block.is_live)
    drawn_rows = np.random.default_rng(number).permutation(live_rows)[: math.ceil(share * len(live_rows))]
    return number, block.take(np.sort(drawn_rows)).put(outbox, place, file.span)


def _train(outbox: Outbox, settings: Index, foreign: np.ndarray | None, sample: _Sample) -> File:
    """Train a quantizer on a sample of the index's vectors, and write it. `foreign` is as for `codes.train`."""
    from flobject_scale.search.index import codes

    folder = outbox.folder
    vectors = np.concatenate(folder.map_reads(lambda part: IndexBlock.read(folder, part).vectors, sample.parts))
    data, notes = codes.train(vectors, sample.frames, settings.type, settings.recall, foreign)
    counts = {"frames": sample.frames}
    return outbox.put(sample.place, "faiss", data, recipe=_recipe(settings), counts=counts, notes=notes)


def _encode(outbox: Outbox, place: str, quantizer: File, blocks: list[File]) -> File:
    """Write the segment that holds the codes of some blocks' live rows."""
    from flobject_scale.search.index import codes

    def vectors_and_ids(file: File) -> tuple[np.ndarray, np.ndarray]:
        block = IndexBlock.read(outbox.folder, file)
        rows = np.flatnonzero(block.is_live)
        first_serial, _ = span_of(file)
        return block.vectors[rows], (first_serial << codes.ROW_BITS) | rows

    data = codes.encoded(outbox.folder.fetch(quantizer), map(vectors_and_ids, blocks))
    recipe = quantizer.sha256
    counts = {"rows": _frames(blocks)}
    return outbox.put(place, "faiss", data, recipe=recipe, span=span_of(*blocks), counts=counts, notes=quantizer.notes)


def _merged(outbox: Outbox, place: str, files: list[File]) -> tuple[list[File], File]:
    """Write several segments as one, and return the old files with the new."""
    from flobject_scale.search.index import codes

    data = codes.merged(map(outbox.folder.fetch, files))
    first = files[0]  # all have the same quantizer, and so the same recipe and notes
    span = span_of(*files)
    counts = {"rows": sum(map(_rows, files))}
    return files, outbox.put(place, "faiss", data, recipe=first.recipe, span=span, counts=counts, notes=first.notes)
