"""Keeping a number of clips: at random, or evenly over clusters of scenes and over sources."""

import heapq
import math
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.export.scenes import NO_CLUSTER, VectorsOf, clusters_of
from flobject_scale.export.seeding import draws

_MOST_CLUSTERS = 256
_EXAMPLES = 16_384  # clips, to which the clusters are fitted
_ROWS_AT_ONCE = 65_536


def sample_of(
    clips: pa.Table, count: int, shares: Mapping[str, float], seed: int, vectors_of: VectorsOf | None = None
) -> pa.Table:
    """Return `count` of the clips, in their order. With `vectors_of` they are balanced.

    With `shares`, each side in the column `split` gets its share, and what one lacks goes to the others.
    """
    if len(clips) <= count:
        return clips
    luck = draws(seed, "sample", _keys_of(clips))  # the lowest go first
    sources = pc.index_in(clips["source_id"], pc.unique(clips["source_id"])).to_numpy()
    clusters = None
    if vectors_of:
        examples = np.lexsort((luck, _ranks_within(sources, luck)))[:_EXAMPLES]  # evenly over the sources
        cluster_count = min(math.ceil(math.sqrt(2 * count)), _MOST_CLUSTERS)
        clusters = clusters_of(clips["frame_id"], examples, sources, cluster_count, vectors_of)

    names = sorted(shares)
    sides = [np.flatnonzero(pc.equal(clips["split"], name)) for name in names] or [np.arange(len(clips))]
    quotas = _quotas(count, [shares[name] for name in names], list(map(len, sides))) if shares else [count]
    is_kept = np.zeros(len(clips), bool)
    for rows, quota in zip(sides, quotas, strict=True):
        order = np.argsort(luck[rows]) if clusters is None else _in_turns(clusters[rows], sources[rows], luck[rows])
        is_kept[rows[order[:quota]]] = True
    return clips.filter(is_kept)


def _keys_of(clips: pa.Table) -> Iterator[bytes]:
    """Yield what identifies each clip, whatever its source is called."""
    for batch in clips.select(["source_id", "start", "end"]).to_batches(_ROWS_AT_ONCE):
        for source_id, start, end in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            yield f"{source_id} {start:.3f} {end:.3f}".encode()


def _quotas(count: int, shares: list[float], available: list[int]) -> list[int]:
    """Apportion `count` by Sainte-Laguë's method, within what each side has. Each that has any gets one first."""
    quotas = [0] * len(shares)
    queue = sorted((-share, side) for side, share in enumerate(shares) if available[side])
    for _ in range(count):
        _, side = heapq.heappop(queue)
        quotas[side] += 1
        if quotas[side] < available[side]:
            heapq.heappush(queue, ((quotas[side] + 0.5) / shares[side], side))
    return quotas


def _in_turns(clusters: np.ndarray, sources: np.ndarray, luck: np.ndarray) -> np.ndarray:
    """Order n clips so that the first of them are spread evenly over the clusters, and over the sources of each.

    A source has no more turns than a cluster, or than its portion if there are fewer sources than clusters. So it gains
    nothing by having scenes in many clusters. Clips with no cluster come last.
    """
    is_blank = clusters == NO_CLUSTER
    turns_in_cell = _ranks_within(sources.astype(np.int64) * (_MOST_CLUSTERS + 1) + clusters, luck)
    turns_of_source = _ranks_within(sources, luck, turns_in_cell, is_blank)
    turns_of_cluster = _ranks_within(clusters, luck, turns_of_source)
    rounds_a_turn = min(len(np.unique(sources)) / max(len(np.unique(clusters[~is_blank])), 1), 1)
    rounds = np.maximum(turns_of_cluster, turns_of_source * rounds_a_turn)
    return np.lexsort((luck, turns_of_source, rounds, is_blank))


def _ranks_within(groups: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Return each item's position in its group, from 0, in the order of the keys. The last key counts most."""
    order = np.lexsort((*keys, groups))
    in_order = groups[order]
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(in_order, in_order)
    return ranks
