"""A sample of the corpus that is spread over sources, and depends on the frames' contents alone."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.encoders.token_cache import StoredFrame
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store import tables
from flobject_scale.store.copy_tables import Repeats
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import Folder
from flobject_scale.vision import CELL

Eligible = Literal["usable", "pairs", "moving"]

_ROWS_A_TASK = 20_000


class Sample(NamedTuple):
    """Frames in the order of their content hashes."""

    shards: list[Shard]
    shard: np.ndarray  # each frame's position in `shards`
    row: np.ndarray
    tokens: np.ndarray  # the cells of its grid
    content_hash: np.ndarray
    rank: np.ndarray  # its place among the sampled frames of its source

    def by_shard(self, only_positions: np.ndarray | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each shard's number, and the positions of its frames in the sample, in row order."""
        positions = np.arange(len(self.row)) if only_positions is None else only_positions
        positions = positions[np.lexsort((self.row[positions], self.shard[positions]))]
        shard_starts = np.flatnonzero(np.diff(self.shard[positions], prepend=-1))
        for run in np.split(positions, shard_starts)[1:]:  # the part before the first start is empty
            yield int(self.shard[run[0]]), run

    def frames(self) -> Iterator[StoredFrame]:
        """Yield the shard, row and content hash of each frame."""
        for number, row, content_hash in zip(self.shard, self.row.tolist(), self.content_hash.tolist(), strict=True):
            yield StoredFrame(self.shards[number], row, content_hash)


class _Scan(NamedTuple):
    folder: Folder
    shards: list[tuple[int, Shard]]
    eligible: Eligible
    quota: int
    repeats: Repeats | None


def spread_sample(work: Work, eligible: Eligible, limit: int, repeats: Repeats | None = None) -> Sample:
    """Sample up to `limit` eligible frames evenly over the sources, or all of them if it is 0.

    It takes each source's frame of lowest content hash, then its next lowest, and so on.
    Frames in `repeats`, the footage that other sources also have, are left out. `eligible` is "usable" for frames that
    are not blank, "pairs" for those with flow, or "moving" for those in which something moves.
    """
    pages = work.catalogue.sources.scan("", ["source_id", eligible])
    frames_by_source = np.concatenate([page[1].to_numpy() for page in pages])  # each source's eligible frames
    limit = min(limit or frames_by_source.sum(), frames_by_source.sum())
    # The quota is the smallest cap on each source's frames under which all sources together still reach the limit.
    quota = bisect_left(
        range(frames_by_source.max() + 1), limit, key=lambda most: np.minimum(frames_by_source, most).sum()
    )

    shards = [shard for shard in work.catalogue.shards.rows() if getattr(shard, eligible)]
    runs = runs_of(enumerate(shards), lambda pair: pair[1].frames, _ROWS_A_TASK)
    scans = (_Scan(work.folder, run, eligible, quota, repeats) for run in runs)
    candidates = pa.concat_tables(work.pool.map(_scan, scans))

    hashes = candidates["content_hash"].to_numpy()
    ranks = _ranks(candidates)
    chosen = np.lexsort((hashes, ranks))[:limit]
    chosen = chosen[np.argsort(hashes[chosen])]
    used_shards, shard_positions = np.unique(candidates["shard"].to_numpy()[chosen], return_inverse=True)
    return Sample(
        shards=[shards[number] for number in used_shards],
        shard=shard_positions,
        row=candidates["row"].to_numpy()[chosen],
        tokens=candidates["tokens"].to_numpy()[chosen],
        content_hash=hashes[chosen],
        rank=ranks[chosen],
    )


def _scan(task: _Scan) -> pa.Table:
    """Return each source's `quota` eligible frames of lowest hash in some shards, with their shard and row.

    The column `tokens` has the number of 8 px cells in each frame, which is what it costs to train on.
    """
    parts = []
    for number, shard in task.shards:
        table = tables.read_columns(
            task.folder,
            shard.file,
            ["frame_id", "time", "content_hash", "blank", "moving", "width", "height", "camera"],
        )
        is_eligible = {
            "usable": pc.invert(table["blank"]),
            "pairs": table["camera"].is_valid(),  # only a frame with flow has a camera motion
            "moving": table["moving"],
        }
        is_wanted = is_eligible[task.eligible].to_numpy()
        if task.repeats:
            is_wanted = is_wanted & ~task.repeats.has(tables.source_ids(table).to_numpy(), table["time"].to_numpy())
        rows = np.flatnonzero(is_wanted)
        part = pa.table({"source": tables.source_ids(table), "content_hash": table["content_hash"]}).take(rows)
        tokens = (table["width"].to_numpy()[rows] // CELL) * (table["height"].to_numpy()[rows] // CELL)
        parts.append(
            part.append_column("tokens", [tokens])
            .append_column("row", [rows])
            .append_column("shard", [np.full(len(rows), number)])
        )
    candidates = pa.concat_tables(parts)
    return candidates.filter(_ranks(candidates) < task.quota)


def _ranks(candidates: pa.Table) -> np.ndarray:
    """Return each frame's rank among the frames of its source, from 0 for the lowest content hash."""
    sources = candidates["source"].combine_chunks().dictionary_encode().indices.to_numpy()
    order = np.lexsort((candidates["content_hash"].to_numpy(), sources))
    ranks = np.empty(len(order), int)
    first_of_source = np.searchsorted(sources[order], sources[order])
    ranks[order] = np.arange(len(order)) - first_of_source
    return ranks
