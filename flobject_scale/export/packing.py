"""Tar shards: dealing clips into shards of one size, and the workers' tasks that write a shard or take one apart."""

import hashlib
import heapq
import io
import math
import shutil
import tarfile
from collections.abc import Iterable, Sequence
from functools import partial
from typing import IO, NamedTuple, cast

import pyarrow as pa

from flobject_scale.export.cutting import Done
from flobject_scale.export.folder import LedgerEntry, entry_for, version_of
from flobject_scale.export.manifest import json_of
from flobject_scale.files.storage import RangeFile
from flobject_scale.stages.work import runs_of
from flobject_scale.store.folder import Folder

_BYTES_AT_ONCE = 32 * 2**20  # of clips that are fetched together


class Place(NamedTuple):
    """Where a clip's bytes are: in a file of their own, or in a shard."""

    path: str
    offset: int
    size: int


class Packing(NamedTuple):
    """A task that writes one shard."""

    out: Folder
    path: str
    rows: pa.Table  # of the manifest
    places: list[Place]  # of their clips


class Unpacking(NamedTuple):
    """A task that copies some clips of one shard to files of their own."""

    out: Folder
    clips: list[tuple[Place, str, LedgerEntry]]  # each with its new path, and its facts and recipe


def dealt(sizes: Sequence[int], shard_size: int) -> list[list[int]]:
    """Divide items among shards of about `shard_size` and a smaller last one, and return each shard's indices.

    The largest item goes first, and each to the shard that has the most room. That evens the shards out, and spreads
    a source's clips over all of them. An item that is larger than a shard has one to itself.
    """
    weights = [min(size, shard_size) for size in sizes]
    full_count, rest = divmod(sum(weights), shard_size)
    rooms = [shard_size] * full_count + [rest]
    shards: list[list[int]] = [[] for _ in rooms]
    emptiest = [(-room, number) for number, room in enumerate(rooms)]  # in order, and so a heap
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        lack, number = emptiest[0]
        shards[number].append(index)
        heapq.heapreplace(emptiest, (lack + weights[index], number))
    return [indices for indices in shards if indices]


def sample_size(clip_size: int, json_size: int) -> int:
    """Return the bytes that a clip and its JSON take in a tar file, each with a header."""
    return sum(tarfile.BLOCKSIZE + _padded(size) for size in (clip_size, json_size))


def digest_of(rows: pa.Table) -> str:
    """Return a digest of the JSON files that a shard with these rows of the manifest has."""
    return hashlib.sha256(b"".join(map(json_of, rows.to_pylist()))).hexdigest()


def pack(task: Packing) -> Done:
    """Write a shard, on a worker. Its facts have the `offsets` of its clips, and the digest of its `rows`."""
    uri = f"{task.out.uri}/{task.path}"
    offsets = []
    with task.out.storage.writing(uri) as path:
        with tarfile.TarFile(path, "w", encoding="utf-8", copybufsize=_BYTES_AT_ONCE) as tar:
            for row, clip in zip(task.rows.to_pylist(), _opened(task.out, task.places), strict=True):
                _add(tar, row["file"], row["size"], clip)
                offsets.append(tar.offset - _padded(row["size"]))
                text = json_of(row)
                _add(tar, f"{row['file'].removesuffix('.mp4')}.json", len(text), io.BytesIO(text))
        entry = entry_for(path, {"offsets": offsets, "rows": digest_of(task.rows)}, recipe="")
    entry.version = version_of(task.out.storage.stat(uri))
    return Done(written={task.path: entry}, failed=[], deferred=[])


def unpack(task: Unpacking) -> Done:
    """Copy clips out of a shard, on a worker."""

    def copy(clip: tuple[Place, str, LedgerEntry]) -> tuple[str, LedgerEntry]:
        place, name, known = clip
        uri = f"{task.out.uri}/{name}"
        with task.out.storage.writing(uri) as path:
            with open(path, "wb") as file:
                shutil.copyfileobj(_reader(task.out, place), file, _BYTES_AT_ONCE)
            entry = entry_for(path, known.facts, known.recipe)
        entry.version = version_of(task.out.storage.stat(uri))
        return name, entry

    batches = runs_of(task.clips, lambda clip: clip[0].size, _BYTES_AT_ONCE)
    written = dict(pair for batch in batches for pair in task.out.map_reads(copy, batch))
    return Done(written, failed=[], deferred=[])


def _opened(out: Folder, places: Iterable[Place]) -> Iterable[IO[bytes]]:
    """Yield a file object for each clip. Small ones are fetched many at a time, and a large one as it is read."""
    for batch in runs_of(places, lambda place: place.size, _BYTES_AT_ONCE):
        if len(batch) == 1:
            yield _reader(out, batch[0])
        else:
            yield from out.map_reads(lambda place: io.BytesIO(_reader(out, place).read()), batch)


def _reader(out: Folder, place: Place) -> IO[bytes]:
    read = partial(out.storage.read, f"{out.uri}/{place.path}")
    return cast(IO[bytes], RangeFile(lambda start, stop: read(place.offset + start, place.offset + stop), place.size))


def _add(tar: tarfile.TarFile, name: str, size: int, contents: IO[bytes]) -> None:
    """Append a file that has no date and no owner, so that the same clips always make the same shard."""
    member = tarfile.TarInfo(name)
    member.size = size
    tar.addfile(member, contents)


def _padded(size: int) -> int:
    return tarfile.BLOCKSIZE * math.ceil(size / tarfile.BLOCKSIZE)
