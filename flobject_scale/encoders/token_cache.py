"""Stored tokens, so that no picture goes through the model twice: labelled images', and those that are trained on."""

import json
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.encoders.batches import Batch, stored_batches
from flobject_scale.encoders.descriptors import SECONDS_A_GRID, zoomed
from flobject_scale.settings import Features, Settings
from flobject_scale.stages.runner import Stage, running
from flobject_scale.stages.work import Work, runs_of, timed
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard, Source, serials_of, source_id_of
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.log import State
from flobject_scale.vision.tokens import Tokens

LABELLED, SAMPLED = "tokens/labelled", "tokens/sampled"
_SCHEMA = pa.schema([("content_hash", pa.int64()), ("rows", pa.int32()), *((f, pa.binary()) for f in Tokens._fields)])
_HASHES, _FRAME_IDS = b"flobject.hashes", b"flobject.frames"  # in the footer
_IN_MEMORY = 192  # about 100 MB of labelled images
_PICTURES_A_FILE = 64
_LEAST_PRUNED = 1000


class Place(NamedTuple):
    """Where a picture's tokens are."""

    file: File
    group: int
    frame_id: str  # empty for labelled images of format 1


class StoredFrame(NamedTuple):
    shard: Shard
    row: int
    content_hash: int


class TokenCache(Mapping[int, Tokens]):
    """The tokens in some files, by content hash."""

    def __init__(self, folder: Folder, files: Iterable[File]) -> None:
        self._folder = folder
        self._get = lru_cache(_IN_MEMORY)(self._read)
        self.places = {key: place for file in files for key, place in _places_in(folder, file).items()}

    def __getitem__(self, content_hash: int) -> Tokens:
        return self._get(content_hash)

    def __contains__(self, content_hash: object) -> bool:
        return content_hash in self.places

    def __iter__(self) -> Iterator[int]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)

    def _read(self, content_hash: int) -> Tokens:
        file, group, _ = self.places[content_hash]
        [row] = tables.read_group(self._folder, file, group, _SCHEMA.names).to_pylist()
        whole, *grids = (np.frombuffer(row[name], np.int8) for name in Tokens._fields if row.get(name))
        return Tokens(whole, *(grid.reshape(row["rows"], -1, len(whole)) for grid in grids))


class _Task(NamedTuple):
    outbox: Outbox
    settings: Settings
    place: str
    frames: list[StoredFrame]


def token_files(state: State, features: Features, place: str) -> list[File]:
    """Return the files of tokens in `LABELLED` or `SAMPLED` that the present weights made."""
    return [file for file in state.of_kind(place) if file.recipe == _recipe(features, place)]


def _recipe(features: Features, place: str) -> str:
    return f"{features.weights}-zoomed" if place == LABELLED else features.weights


@timed("tokens")
def cache_tokens(work: Work, place: str, frames: Iterable[StoredFrame]) -> None:
    """Store the tokens of frames, given in the store's order, unless they are there already."""
    known = TokenCache(work.folder, token_files(work.state, work.settings.features, place))
    lacking = list({frame.content_hash: frame for frame in frames if frame.content_hash not in known}.values())
    if not lacking:
        return
    runs = runs_of(sorted(lacking, key=lambda frame: (frame.shard.first, frame.row)), lambda _: 1, _PICTURES_A_FILE)

    def commit(files: list[File]) -> int:
        work.commit(files)
        return sum(file.counts["rows"] for file in files)

    with running(
        work, Stage("tokens", len(lacking), core_seconds=len(lacking) * SECONDS_A_GRID, uses_gpus=True)
    ) as runner:
        runner.run(_cache, (_Task(work.outbox, work.settings, place, run) for run in runs), commit)


def retain_tokens(work: Work, files: Iterable[File], is_kept: Callable[[int, str], bool]) -> None:
    """Cut files down to the pictures that pass, going by content hash and frame id."""
    for file in files:
        own = TokenCache(work.folder, [file])
        kept = {key: place.frame_id for key, place in own.places.items() if is_kept(key, place.frame_id)}
        if len(kept) < len(own):
            place = posixpath.dirname(file.path)
            pictures = [(key, frame_id, own[key]) for key, frame_id in kept.items()]
            work.commit([_put(work.outbox, place, file.recipe, pictures, file.span)] if kept else [], [file])


def forget_sampled(work: Work, sources: Sequence[Source]) -> None:
    serials, gone = serials_of(sources), {source.source_id for source in sources}
    files = [file for file in work.state.of_kind(SAMPLED) if file.covers_any(serials)]
    retain_tokens(work, files, lambda _, frame_id: source_id_of(frame_id) not in gone)


def prune_sampled(work: Work, wanted: Set[int]) -> None:
    """Drop the tokens of other weights and, once they are the most, those of frames that have left the sample."""
    files = token_files(work.state, work.settings.features, SAMPLED)
    if others := [file for file in work.state.of_kind(SAMPLED) if file not in files]:
        work.commit(drop=others)
    if sum(file.counts["rows"] for file in files) > max(2 * len(wanted), _LEAST_PRUNED):
        retain_tokens(work, files, lambda key, _: key in wanted)


@lru_cache(maxsize=1024)
def _places_in(folder: Folder, file: File) -> dict[int, Place]:
    """Return where each picture's tokens are in a file, by content hash."""
    footer = tables.footer(folder, file)
    hashes = json.loads(footer[_HASHES])
    frame_ids = json.loads(footer[_FRAME_IDS]) if _FRAME_IDS in footer else [""] * len(hashes)
    return {key: Place(file, group, frame_ids[group]) for group, key in enumerate(hashes)}


def _cache(task: _Task) -> File:
    """Compute the tokens of a task's frames, and write them as one file."""
    pictures: list[tuple[int, str, Tokens]] = []
    for shard, frames in groupby(task.frames, lambda frame: frame.shard):
        for batch in stored_batches(task.outbox.folder, shard, [frame.row for frame in frames]):
            seen = (
                Batch(map(zoomed, batch.pictures), batch.pictures.hashes) if task.place == LABELLED else batch.pictures
            )
            pictures += zip(seen.hashes, batch.frame_ids, seen.tokens(task.settings), strict=True)
    if task.place == LABELLED:  # which need no outlines
        pictures = [(key, frame_id, tokens._replace(keys=None)) for key, frame_id, tokens in pictures]
    span = task.frames[0].shard.first, task.frames[-1].shard.span[1]
    return _put(task.outbox, task.place, _recipe(task.settings.features, task.place), pictures, span)


def _put(outbox: Outbox, place: str, recipe: str, pictures: list[tuple[int, str, Tokens]], span: tuple | None) -> File:
    """Write a file with a row group for each picture, so that a query fetches its neighbours alone."""
    hashes, frame_ids, _ = zip(*pictures, strict=True)
    rows = [
        {"content_hash": key, "rows": len(tokens.grid)}
        | {name: part.tobytes() for name, part in tokens._asdict().items() if part is not None}
        for key, _, tokens in pictures
    ]
    schema = _SCHEMA.with_metadata({_HASHES: json.dumps(hashes), _FRAME_IDS: json.dumps(frame_ids)})
    data = tables.encoded(pa.Table.from_pylist(rows, schema), row_group=1)
    return outbox.put(place, "parquet", data, recipe=recipe, span=span, counts={"rows": len(rows)})
