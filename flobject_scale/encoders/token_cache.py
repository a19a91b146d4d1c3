"""Stored tokens, so that no picture goes through the model twice: labelled images', and those that are trained on."""

import math
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import lru_cache, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.encoders.batches import Batch, StoredBatch, stored_batches
from flobject_scale.encoders.descriptors import SECONDS_A_GRID, zoomed
from flobject_scale.settings import Features, Settings
from flobject_scale.stages.runner import Stage, running
from flobject_scale.stages.work import Work, runs_of, timed
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard, Source, serials_of, source_id_of
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.log import State
from flobject_scale.store.token_footer import footer_for, pictures_in
from flobject_scale.vision.tokens import Tokens

LABELLED = "tokens/labelled"
SAMPLED = "tokens/sampled"
_SCHEMA = pa.schema([("content_hash", pa.int64()), ("rows", pa.int32()), *((f, pa.binary()) for f in Tokens._fields)])
_MOST_PICTURES_IN_MEMORY = 192  # about 100 MB of labelled images
_MOST_PICTURES_A_FILE = 64
_LEAST_PICTURES_A_FILE = 16  # more files would each cost their readers a request
_PICTURES_AT_ONCE = 32
_LEAST_PRUNED = 1000  # pictures; a smaller cache is not worth rewriting


class Location(NamedTuple):
    """Where a picture's tokens are."""

    file: File
    group: int  # its row group
    frame_id: str  # empty if the file does not say


class StoredFrame(NamedTuple):
    shard: Shard
    row: int
    content_hash: int


class TokenCache(Mapping[int, Tokens]):
    """The tokens in some files, by content hash."""

    def __init__(self, folder: Folder, files: Iterable[File]) -> None:
        self._folder = folder
        self._get = lru_cache(_MOST_PICTURES_IN_MEMORY)(self.read)
        self.locations = dict[int, Location]()  # by content hash
        for locations in folder.map_reads(partial(_locations_in, folder), files):
            self.locations |= locations

    def __getitem__(self, content_hash: int) -> Tokens:
        return self._get(content_hash)

    def __contains__(self, content_hash: object) -> bool:
        return content_hash in self.locations

    def __iter__(self) -> Iterator[int]:
        return iter(self.locations)

    def __len__(self) -> int:
        return len(self.locations)

    def read(self, content_hash: int) -> Tokens:
        """Read one picture's tokens from its row group: the class token, the patches and, if stored, their keys."""
        file, group, _ = self.locations[content_hash]
        [row] = tables.read_group(self._folder, file, group, _SCHEMA.names).to_pylist()
        class_token, *flat_grids = (np.frombuffer(row[name], np.int8) for name in Tokens._fields if row.get(name))
        grid_shape = (row["rows"], -1, len(class_token))
        return Tokens(class_token, *(grid.reshape(grid_shape) for grid in flat_grids))


class _Task(NamedTuple):
    outbox: Outbox
    settings: Settings
    place: str
    frames: list[StoredFrame]


def read_tokens(folder: Folder, files: Sequence[File], frames: Sequence[StoredFrame]) -> Iterator[Tokens]:
    """Yield the cached tokens of some frames in order, reading several at once."""
    hashes = [frame.content_hash for frame in frames]
    cache = TokenCache(folder, files_with_tokens_of(files, frames))
    if not all(content_hash in cache for content_hash in hashes):  # another shard has the same picture, say
        cache = TokenCache(folder, files)
    for start in range(0, len(hashes), _PICTURES_AT_ONCE):
        yield from folder.map_reads(cache.read, hashes[start : start + _PICTURES_AT_ONCE])


def files_with_tokens_of(files: Iterable[File], frames: Iterable[StoredFrame]) -> list[File]:
    """Return the files of tokens that were made from the shards of some frames."""
    serials = sorted(frame.shard.first for frame in frames)
    return [file for file in files if file.covers_any(serials)]


def token_files(state: State, features: Features, place: str) -> list[File]:
    """Return the files of tokens in `LABELLED` or `SAMPLED` that the present weights made."""
    return [file for file in state.of_kind(place) if file.recipe == _recipe(features, place)]


def _recipe(features: Features, place: str) -> str:
    """Return the recipe of a file of tokens: the model's weights, and for labelled images that they are zoomed."""
    return f"{features.weights}-zoomed" if place == LABELLED else features.weights


@timed("tokens")
def cache_tokens(work: Work, place: str, frames: Iterable[StoredFrame]) -> None:
    """Compute and store the frames' tokens in `LABELLED` or `SAMPLED`, once for each picture that is not there yet."""
    known = TokenCache(work.folder, token_files(work.state, work.settings.features, place))
    lacking = {frame.content_hash: frame for frame in frames if frame.content_hash not in known}
    if not lacking:
        return
    in_store_order = sorted(lacking.values(), key=lambda frame: (frame.shard.first, frame.row))

    def commit(files: list[File]) -> int:
        work.commit(files)
        return sum(file.counts["rows"] for file in files)

    stage = Stage("tokens", len(lacking), core_seconds=len(lacking) * SECONDS_A_GRID, uses_gpus=True)
    with running(work, stage) as runner:
        pictures_a_worker = math.ceil(len(lacking) / work.pool.size)
        pictures_a_file = min(max(pictures_a_worker, _LEAST_PICTURES_A_FILE), _MOST_PICTURES_A_FILE)
        runs = runs_of(in_store_order, lambda _: 1, pictures_a_file)
        runner.run(_compute_file, (_Task(work.outbox, work.settings, place, run) for run in runs), commit)


def cache_sampled(work: Work, frames: Iterable[StoredFrame]) -> None:
    """Store the tokens of frames that are to be learnt from, if the feature set has tokens."""
    if work.settings.features.feature_set.has_tokens:
        cache_tokens(work, SAMPLED, frames)


def retain_tokens(work: Work, files: Iterable[File], is_kept: Callable[[int, str], bool]) -> None:
    """Rewrite files of tokens with only the pictures for which `is_kept(content_hash, frame_id)` holds."""
    for file in files:
        cache = TokenCache(work.folder, [file])
        kept = {}  # frame ids, by content hash
        for content_hash, location in cache.locations.items():
            if is_kept(content_hash, location.frame_id):
                kept[content_hash] = location.frame_id
        if len(kept) == len(cache):
            continue
        pictures = [(content_hash, frame_id, cache[content_hash]) for content_hash, frame_id in kept.items()]
        rewritten = [_put(work.outbox, posixpath.dirname(file.path), file.recipe, pictures, file.span)] if kept else []
        work.commit(rewritten, drop=[file])


def forget_sampled(work: Work, sources: Sequence[Source]) -> None:
    """Delete the tokens of these sources' frames from the training sample's cache."""
    serials = serials_of(sources)
    source_ids = {source.source_id for source in sources}
    files = [file for file in work.state.of_kind(SAMPLED) if file.covers_any(serials)]
    retain_tokens(work, files, lambda _, frame_id: source_id_of(frame_id) not in source_ids)


def prune_sampled(work: Work, wanted: Set[int]) -> None:
    """Shrink the training sample's cache. `wanted` has the content hashes of the present sample.

    Tokens of other weights always go. Those of frames that left the sample go once they are over half of the cache.
    """
    files = token_files(work.state, work.settings.features, SAMPLED)
    if of_other_weights := [file for file in work.state.of_kind(SAMPLED) if file not in files]:
        work.commit(drop=of_other_weights)
    if sum(file.counts["rows"] for file in files) > max(2 * len(wanted), _LEAST_PRUNED):
        retain_tokens(work, files, lambda content_hash, _: content_hash in wanted)


@lru_cache(maxsize=1024)
def _locations_in(folder: Folder, file: File) -> dict[int, Location]:
    """Return where each picture's tokens are in a file, by content hash."""
    pictures = enumerate(pictures_in(folder, file))
    return {content_hash: Location(file, group, frame_id) for group, (content_hash, frame_id) in pictures}


def _compute_file(task: _Task) -> File:
    """Compute the tokens of a task's frames, and write them as one file.

    Labelled images are enlarged first, since their small objects and outlines need finer patches.
    """

    def batches_in(frames: list[StoredFrame]) -> list[StoredBatch]:
        return list(stored_batches(task.outbox.folder, frames[0].shard, [frame.row for frame in frames]))

    by_shard = [list(frames) for _, frames in groupby(task.frames, lambda frame: frame.shard)]
    pictures: list[tuple[int, str, Tokens]] = []
    for batches in task.outbox.folder.map_reads(batches_in, by_shard):
        for batch in batches:
            inputs = batch.pictures
            if task.place == LABELLED:
                inputs = Batch(map(zoomed, inputs), inputs.hashes)
            pictures += zip(inputs.hashes, batch.frame_ids, inputs.tokens(task.settings), strict=True)
    if task.place == LABELLED:  # attention keys serve only the segmentation of objects
        pictures = [(content_hash, frame_id, tokens._replace(keys=None)) for content_hash, frame_id, tokens in pictures]
    span = task.frames[0].shard.first, task.frames[-1].shard.span[1]
    return _put(task.outbox, task.place, _recipe(task.settings.features, task.place), pictures, span)


def _put(outbox: Outbox, place: str, recipe: str, pictures: list[tuple[int, str, Tokens]], span: tuple | None) -> File:
    """Write pictures' content hashes, frame ids and tokens as one file.

    Each picture has a row group, so that a query can fetch just the pictures that it needs. `place` is the file's
    folder, and `span` the range of serials that the frames come from.
    """
    hashes, frame_ids, _ = zip(*pictures, strict=True)
    rows = [
        {"content_hash": content_hash, "rows": len(tokens.grid)}
        | {name: array.tobytes() for name, array in tokens._asdict().items() if array is not None}
        for content_hash, _, tokens in pictures
    ]
    schema = _SCHEMA.with_metadata(footer_for(hashes, frame_ids))
    data = tables.encoded(pa.Table.from_pylist(rows, schema), row_group=1)
    return outbox.put(place, "parquet", data, recipe=recipe, span=span, counts={"rows": len(rows)})
