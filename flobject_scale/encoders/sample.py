"""A sample of the corpus that is spread over sources, and depends on the frames' contents alone."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.encoders.token_cache import StoredFrame
from flobject_scale.files.overlap import overlapped
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import Repeats
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import Blob, Folder
from flobject_scale.vision import CELL

Eligible = Literal["usable", "pairs", "moving"]

_COLUMNS = ("frame_id", "time", "content_hash", "blank", "moving", "width", "height")
_CANDIDATE_COLUMNS = ("shard", "row", "tokens", "content_hash")
_SHARDS_AT_ONCE = 16  # that a worker scans, each with many requests
_FRAMES_AT_ONCE = 256
_LEAST_ROWS_A_TASK = 2000
_MOST_ROWS_A_TASK = 100_000
_HASH_SHARES = np.geomspace(1e-12, 1, 200)  # to choose a bound on the hash from
_SOURCES_A_FRAME = 3  # that a bound is expected to let through, for each frame that is wanted
_MOST_SOURCES = 0.95  # of all, that it is to let through; the last few would need a far higher one
_LEAST_SPARE_SOURCES = 500  # with fewer, chance alone might call for a second scan
_WIDENING = 8  # of a bound that has let too few through


class Sample(NamedTuple):
    """Frames in the order of their content hashes."""

    shards: list[Shard]
    shard: np.ndarray  # each frame's position in `shards`
    row: np.ndarray
    tokens: np.ndarray  # the cells of its grid
    content_hash: np.ndarray
    rank: np.ndarray  # its place among the sampled frames of its source

    def in_store_order(self, only_positions: np.ndarray | None = None) -> np.ndarray:
        """Return the positions of frames in the sample, sorted by shard and row."""
        positions = np.arange(len(self.row)) if only_positions is None else only_positions
        return positions[np.lexsort((self.row[positions], self.shard[positions]))]

    def by_shard(self, only_positions: np.ndarray | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each shard's number, and the positions of its frames in the sample, in row order."""
        positions = self.in_store_order(only_positions)
        shard_starts = np.flatnonzero(np.diff(self.shard[positions], prepend=-1))
        for run in np.split(positions, shard_starts)[1:]:  # the part before the first start is empty
            yield int(self.shard[run[0]]), run

    def read(
        self, folder: Folder, columns: Sequence[str], only_positions: np.ndarray | None = None, features: str = ""
    ) -> Iterator[tuple[int, list[pa.Scalar]]]:
        """Yield each frame's position and its values of some columns, `in_store_order`.

        They are from the frames table, or else from the `features` with that recipe key. In a large store nearly every
        frame is in a shard of its own, so many are read at once.
        """

        def rows_in(run: tuple[int, np.ndarray]) -> pa.Table:
            number, positions = run
            shard = self.shards[number]
            file = shard.features[features] if features else shard.file
            return pa.concat_tables(tables.read_rows(folder, file, columns, self.row[positions]))

        in_order = self.in_store_order(only_positions)
        for start in range(0, len(in_order), _FRAMES_AT_ONCE):
            batch = in_order[start : start + _FRAMES_AT_ONCE]
            table = pa.concat_tables(folder.map_reads(rows_in, self.by_shard(batch)))
            for position, *values in zip(batch.tolist(), *(table[name] for name in columns), strict=True):
                yield position, values

    def frames(self) -> list[StoredFrame]:
        """Return the shard, row and content hash of each frame."""
        places = zip(self.shard, self.row.tolist(), self.content_hash.tolist(), strict=True)
        return [StoredFrame(self.shards[number], row, content_hash) for number, row, content_hash in places]

    def subset(self, positions: np.ndarray) -> "Sample":
        """Return the frames at some positions, with only the shards that they are in."""
        used_shards, shard = np.unique(self.shard[positions], return_inverse=True)
        arrays = (self.row, self.tokens, self.content_hash, self.rank)
        return Sample([self.shards[number] for number in used_shards], shard, *(array[positions] for array in arrays))

    def first(self, limit: int) -> "Sample":
        """Return the sample that a lower limit gives."""
        return self._in_turns(slice(limit))

    def beyond(self, limit: int) -> "Sample":
        """Return the frames that a lower limit leaves out."""
        return self._in_turns(slice(limit, None))

    def _in_turns(self, part: slice) -> "Sample":
        """Return a part of the frames, as the sources take turns to give their lowest hash."""
        chosen = np.lexsort((self.content_hash, self.rank))[part]
        return self.subset(chosen[np.argsort(self.content_hash[chosen])])


class SampleRequest(NamedTuple):
    """Which frames to sample."""

    eligible: Eligible  # "usable" if not blank, "pairs" if they have flow, or "moving" if something moves in them
    limit: int  # 0 for all
    repeats: Repeats | None = None  # footage to leave out, as other sources also have it


class _Sieve(NamedTuple):
    """Which frames workers report for a request."""

    request: SampleRequest
    quota: int  # the most from one source
    hash_share: float = 1  # only frames in this lowest part of the range of hashes

    def has_low_hash(self, hashes: np.ndarray) -> np.ndarray:
        return hashes / 2**64 + 0.5 <= self.hash_share


def spread_sample(work: Work, eligible: Eligible, limit: int, repeats: Repeats | None = None) -> Sample:
    """Sample up to `limit` eligible frames evenly over the sources, or all of them if it is 0.

    It takes each source's frame of lowest content hash, then its next lowest, and so on.
    """
    [sample] = spread_samples(work, [SampleRequest(eligible, limit, repeats)])
    return sample


def spread_samples(work: Work, requests: Sequence[SampleRequest]) -> list[Sample]:
    """Take several `spread_sample`s in one scan of the store."""
    shards = [
        shard for shard in work.catalogue.shards.rows() if any(getattr(shard, request.eligible) for request in requests)
    ]
    sieves = [_sieve_for(work.catalogue, request) for request in requests]
    samples = []
    for sieve, sample in zip(sieves, _samples_through(work, shards, sieves), strict=True):
        while len(sample.row) < sieve.request.limit and sieve.hash_share < 1:  # many frames are repeats, or identical
            sieve = sieve._replace(hash_share=_WIDENING * sieve.hash_share)
            [sample] = _samples_through(work, shards, [sieve])
        samples.append(sample)
    return samples


def _sieve_for(catalogue: Catalogue, request: SampleRequest) -> _Sieve:
    """Work out from the sources' counts of frames how few of them workers need report.

    Where sources far outnumber the limit, only the lowest hashes can be chosen. A few pages of the catalogue then tell
    how low, since ids are digests and each page is a random sample.
    """
    enough_sources = _SOURCES_A_FRAME * request.limit + _LEAST_SPARE_SOURCES
    pages = []
    for page in catalogue.sources.scan("", ["source_id", request.eligible]):
        pages.append(page[1].to_numpy())
        if request.limit and sum(map(np.count_nonzero, pages)) >= enough_sources:
            break
    frames_by_source = np.concatenate(pages)  # each source's eligible frames
    counts, sources = np.unique(frames_by_source[frames_by_source > 0], return_counts=True)
    limit = int(min(request.limit or counts @ sources, counts @ sources))
    request = request._replace(limit=limit)
    # The quota is the smallest cap on each source's frames under which all sources together still reach the limit.
    quota = bisect_left(range(counts.max(initial=0) + 1), limit, key=lambda most: np.minimum(counts, most) @ sources)

    all_sources = sources * catalogue.sources.total() / len(frames_by_source)
    wanted_sources = min(enough_sources, _MOST_SOURCES * all_sources.sum())
    if wanted_sources < limit + _LEAST_SPARE_SOURCES:
        return _Sieve(request, quota)
    expected_sources = (1 - (1 - _HASH_SHARES[:, None]) ** counts) @ all_sources  # with a frame in each share
    return _Sieve(request, quota, _HASH_SHARES[np.searchsorted(expected_sources, wanted_sources)])


def _samples_through(work: Work, shards: list[Shard], sieves: list[_Sieve]) -> list[Sample]:
    """Have the workers scan the shards, and return the sample that each sieve's frames give."""
    rows_a_worker = sum(shard.frames for shard in shards) / work.pool.size
    rows_a_task = min(max(rows_a_worker, _LEAST_ROWS_A_TASK), _MOST_ROWS_A_TASK)
    runs = runs_of(range(len(shards)), lambda number: shards[number].frames, rows_a_task)
    tasks = [[(number, shards[number].file) for number in run] for run in runs]
    found = list(work.pool.map(partial(_scan, work.folder, sieves), tasks))
    samples = []
    for sieve, parts in zip(sieves, zip(*found, strict=True), strict=True):
        candidates = pa.concat_tables(parts)
        ranks = _ranks(candidates)
        shard, row, tokens, hashes = (candidates[name].to_numpy() for name in _CANDIDATE_COLUMNS)
        within_quota = int(np.count_nonzero(ranks < sieve.quota))
        unsorted = Sample(shards, shard, row, tokens, hashes, ranks)
        samples.append(unsorted.first(min(sieve.request.limit, within_quota)))
    return samples


def _scan(folder: Folder, sieves: list[_Sieve], files: list[tuple[int, Blob]]) -> list[pa.Table]:
    """Return for each sieve the frames of some numbered shards that pass it."""
    wants_pairs = any(sieve.request.eligible == "pairs" for sieve in sieves)
    columns = [*_COLUMNS, "camera"] if wants_pairs else _COLUMNS

    def candidates_in(numbered_file: tuple[int, Blob]) -> list[pa.Table]:
        number, file = numbered_file
        frames = tables.read_columns(folder, file, columns)
        return [_candidates(frames, number, sieve) for sieve in sieves]

    by_sieve = zip(*overlapped(candidates_in, files, _SHARDS_AT_ONCE), strict=True)
    return [_within_quota(parts, sieve.quota) for sieve, parts in zip(sieves, by_sieve, strict=True)]


def _candidates(frames: pa.Table, shard_number: int, sieve: _Sieve) -> pa.Table:
    """Return a shard's eligible frames of low enough hash, with their source, shard and row.

    The column `tokens` has the number of 8 px cells in each frame, which is what it costs to train on.
    """
    eligible, _, repeats = sieve.request
    if eligible == "pairs":
        is_eligible = frames["camera"].is_valid()  # only a frame with flow has a camera motion
    else:
        is_eligible = frames["moving"] if eligible == "moving" else pc.invert(frames["blank"])
    is_wanted = is_eligible.to_numpy() & sieve.has_low_hash(frames["content_hash"].to_numpy())
    if repeats:
        is_wanted &= ~repeats.has(tables.source_ids(frames).to_numpy(), frames["time"].to_numpy())
    rows = np.flatnonzero(is_wanted)
    frames = frames.take(rows)
    return pa.table(
        {
            "source": tables.source_ids(frames),
            "content_hash": frames["content_hash"],
            "tokens": (frames["width"].to_numpy() // CELL) * (frames["height"].to_numpy() // CELL),
            "row": rows,
            "shard": np.full(len(rows), shard_number),
        }
    )


def _within_quota(parts: Sequence[pa.Table], quota: int) -> pa.Table:
    """Join tables of candidates, and keep each source's `quota` of lowest hash."""
    candidates = pa.concat_tables(parts).combine_chunks()
    return candidates.filter(_ranks(candidates) < quota)


def _ranks(candidates: pa.Table) -> np.ndarray:
    """Return each frame's rank among the frames of its source, from 0 for the lowest content hash."""
    sources = candidates["source"].combine_chunks().dictionary_encode().indices.to_numpy()
    order = np.lexsort((candidates["content_hash"].to_numpy(), sources))
    ranks = np.empty(len(order), int)
    first_of_source = np.searchsorted(sources[order], sources[order])
    ranks[order] = np.arange(len(order)) - first_of_source
    return ranks
