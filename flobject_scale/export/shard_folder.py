"""A folder with one set of tar shards: which clips it has, and which shards to keep, take apart and write.

A clip is first a file of its own in a hidden folder, and that is deleted once the ledger has its shard. A shard that
must change is unpacked into that folder and deleted, and its number is used again. So a clip is encoded once, a killed
export loses none, and no two shards ever have the same clip.
"""

import hashlib
import posixpath
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

import pyarrow as pa

from flobject_scale.errors import UsageError
from flobject_scale.export import packing
from flobject_scale.export.folder import (
    BOOKKEEPING,
    ExportFolder,
    Layout,
    LedgerEntry,
    Row,
    Use,
    check_names_free,
    check_replaceable,
    check_subfolders,
    version_of,
)
from flobject_scale.export.manifest import (
    MANIFEST,
    SHARD,
    clip_id,
    encoded,
    json_of,
    manifest_of,
    name_of,
    read_manifest,
)
from flobject_scale.export.packing import Packing, Place, Unpacking
from flobject_scale.files.storage import Info

_STAGING = f"{BOOKKEEPING}/staged"
_NAMES = re.compile(rf"([\w-]+/)?shard-\d+\.tar|{re.escape(_STAGING)}/[0-9a-f]+_\d+-\d+\.mp4")
SHARDS = Layout("shards", MANIFEST, _NAMES, partial(read_manifest, of_shards=True))

_FULL = 0.9  # of the shard size: a split's last shard that has less is filled up when there are more clips
_TAR_END = bytes(2 * tarfile.BLOCKSIZE)


class _Stored(NamedTuple):
    """A clip that the folder has, encoded as it should be."""

    place: Place
    facts: Row


class ShardFolder:
    """A folder of shards, with its ledger. A shard's entry has a use for each of its clips, in order."""

    def __init__(self, folder: ExportFolder, wanted: dict[str, Row], recipe: str, descriptions: pa.Table) -> None:
        """Open the folder for the `wanted` clips, which are by id. Raise if its set is not this store's to replace."""
        check_replaceable(folder)
        first_shards = {_shard_path(row.get("split"), 0) for row in wanted.values()}
        check_subfolders(folder, first_shards)
        check_names_free(folder, first_shards)  # now, and not after all the encoding
        self._folder = folder
        self._entries = folder.entries
        self._wanted = wanted
        self._recipe = recipe
        self._descriptions = descriptions
        self._stored: dict[str, _Stored] = {}  # the wanted clips that need no encoding, by id
        self._intact: set[str] = set()  # the shards that are as an export wrote them
        self._planned: dict[str, list[str]] = {}  # the ids of the clips in each shard of the new set
        self._manifest = manifest_of([], descriptions)  # of the new set, without `SHARD`
        self._row_numbers: dict[str, int] = {}  # in that, by id
        self._is_packing = False
        folder.delete_staged_files()
        self._inspect_files()

    def due(self) -> dict[str, Row]:
        """Return the wanted clips that must be encoded, by their paths in the hidden folder."""
        return {_staged_path(id_): row for id_, row in self._wanted.items() if id_ not in self._stored}

    def leaving(self) -> list[Row]:
        """Return the clips that the shards have, and that the new set would lack if no more were encoded."""
        rows = (use.row for name in self._intact for use in self._entries[name].uses)
        return [row for row in rows if clip_id(row) not in self._stored]

    @property
    def has_unknown_shards(self) -> bool:
        """Whether the ledger was lost, so that the clips in some shards cannot be used again."""
        return any(not (entry.facts or entry.is_pending) for entry in self._entries.values())

    def begin_staging(self, names: Iterable[str]) -> None:
        """List these hidden clips in the ledger before they are written."""
        for name in names:
            row = self._wanted[_id_at(name)]
            self._entries[name] = LedgerEntry([self._use(row)], is_pending=True)
        if self._folder.index is None and not self._intact:  # so that the folder shows its format from the start
            self._publish()
        self._folder.save_ledger()

    def plan(self, shard_size: int) -> list[Unpacking]:
        """Choose the new set's shards, and return the tasks that copy their clips out of the shards that must go."""
        ids = sorted(self._stored, key=lambda id_: hashlib.sha256(id_.encode()).digest())  # which mixes the sources
        rows = [self._wanted[id_] | self._stored[id_].facts | {"file": name_of(self._wanted[id_])} for id_ in ids]
        self._manifest = manifest_of(rows, self._descriptions)
        self._row_numbers = {id_: number for number, id_ in enumerate(ids)}
        json_size = max(map(len, map(json_of, self._manifest.slice(0, 1).to_pylist())), default=0)
        sizes = defaultdict[str | None, dict[str, int]](dict)  # of each split's samples, by id
        for id_ in ids:
            sizes[self._wanted[id_].get("split")][id_] = packing.sample_size(self._stored[id_].place.size, json_size)
        self._intact = {name for name in self._intact if self._is_up_to_date(name, shard_size)}
        for split, of_split in sizes.items():
            self._plan_split(split, of_split, shard_size)
        check_names_free(self._folder, self._planned)

        by_shard = defaultdict[str, list[tuple[Place, str, LedgerEntry]]](list)
        for id_ in self._loose_ids():
            place, facts = self._stored[id_]
            if _is_shard(place.path):
                by_shard[place.path].append((place, _staged_path(id_), LedgerEntry(facts=facts, recipe=self._recipe)))
        self.begin_staging(name for clips in by_shard.values() for _, name, _ in clips)
        return [Unpacking(self._folder.out, clips) for clips in by_shard.values()]

    def begin_packing(self, shard_size: int) -> list[Packing]:
        """Delete all that the new set does not need, list its missing shards, and return the tasks that write them."""
        needed = self._intact | set(map(_staged_path, self._loose_ids()))
        for name in self._entries.keys() - needed:
            self._entries[name].uses = []
        self._is_packing = True
        self._publish()
        tasks = []
        for name in sorted(self._planned.keys() - self._intact):
            ids = self._planned[name]
            uses = [self._use(self._wanted[id_], facts=self._stored[id_].facts, recipe=self._recipe) for id_ in ids]
            self._entries[name] = LedgerEntry(uses, recipe=str(shard_size), is_pending=True)
            places = [self._stored[id_].place for id_ in ids]
            tasks.append(Packing(self._folder.out, name, self._rows_of(name, ids), places))
        self._folder.save_ledger()
        return tasks

    def record(self, name: str, written: LedgerEntry) -> None:
        """Record that a hidden clip or a shard has been written. A shard's hidden clips then have no use."""
        pending = self._entries[name]
        if _is_shard(name):
            self._entries[name] = replace(written, uses=pending.uses, recipe=pending.recipe)
            self._intact.add(name)
            for id_ in self._planned[name]:
                self._entries[_staged_path(id_)].uses = []
        else:
            self._entries[name] = replace(written, uses=pending.uses)
            self._note_file(name, self._entries[name])

    def save(self) -> None:
        """Write the ledger. Once packing has begun, also list the finished shards, and delete their hidden clips."""
        if self._is_packing:
            self._publish()
        else:
            self._folder.save_ledger()

    def counts(self) -> dict[str, int]:
        """Return how many shards each side of the new set has."""
        return dict(Counter(map(posixpath.dirname, sorted(self._planned))))

    def _inspect_files(self) -> None:
        """Find the intact shards and the usable clips, and forget the files that have gone."""
        files = self._folder.find(self._entries)
        for name in sorted(self._entries, key=_is_shard, reverse=True):  # a hidden copy wins, as it needs no unpacking
            entry = self._entries[name]
            file = files.get(name)
            if file is None:
                del self._entries[name]
            elif self._folder.is_as_written(file, entry):
                entry.version = version_of(file)
                self._note_file(name, entry)
            elif self._is_replaced(file, entry):
                raise UsageError(f"{file.uri} has been changed since its export; move it, or choose another folder")

    def _note_file(self, name: str, entry: LedgerEntry) -> None:
        """Note the clips in an intact file. One without uses was about to be deleted, and does not count."""
        if entry.uses and _is_shard(name):
            self._intact.add(name)
            for use, offset in zip(entry.uses, entry.facts["offsets"], strict=True):
                self._note_clip(clip_id(use.row), name, offset, use.row["facts"], use.row["recipe"])
        elif entry.uses:
            self._note_clip(_id_at(name), name, 0, entry.facts, entry.recipe)

    def _is_replaced(self, file: Info, entry: LedgerEntry) -> bool:
        """Tell whether a finished shard is now another whole tar file, as when the user has added captions to it."""
        if "offsets" not in entry.facts or file.size == entry.facts["size"] or file.size < len(_TAR_END):
            return False
        return self._folder.out.storage.read(file.uri, file.size - len(_TAR_END), file.size) == _TAR_END

    def _note_clip(self, id_: str, path: str, offset: int, facts: Row, recipe: str) -> None:
        if id_ in self._wanted and recipe == self._recipe:
            self._stored[id_] = _Stored(Place(path, offset, facts["size"]), facts)

    def _is_up_to_date(self, name: str, shard_size: int) -> bool:
        """Tell whether an intact shard was made for that size, and all of its clips and their rows are still right."""
        entry = self._entries[name]
        ids = self._ids_in(name)
        has_right_clips = all(use.row["recipe"] == self._recipe for use in entry.uses)
        if not (entry.recipe == str(shard_size) and has_right_clips and self._stored.keys() >= set(ids)):
            return False
        return entry.facts["rows"] == packing.digest_of(self._rows_of(name, ids))

    def _plan_split(self, split: str | None, sizes: dict[str, int], shard_size: int) -> None:
        """Plan one split's shards, given its samples' sizes by id.

        Those that are up to date stay, except at the end: the numbers must have no gap, and only the last be small.
        """
        kept = sorted((name for name in self._intact if posixpath.dirname(name) == (split or "")), key=_number_of)
        weights = {id_: min(size, shard_size) for id_, size in sizes.items()}
        kept_weights = [sum(weights[id_] for id_ in self._ids_in(name)) for name in kept]
        loose_weight = sum(weights.values()) - sum(kept_weights)
        while kept and (loose_weight or _number_of(kept[-1]) >= len(kept)):
            full_count = len(kept) + loose_weight // shard_size
            if _number_of(kept[-1]) < full_count and kept_weights[-1] >= _FULL * shard_size:
                break
            self._intact.remove(kept.pop())
            loose_weight += kept_weights.pop()
        self._planned |= {name: self._ids_in(name) for name in kept}
        packed = {id_ for name in kept for id_ in self._planned[name]}
        loose = [id_ for id_ in sizes if id_ not in packed]
        free_names = (name for name in map(partial(_shard_path, split), count()) if name not in self._intact)
        for indices, name in zip(packing.dealt([sizes[id_] for id_ in loose], shard_size), free_names, strict=False):
            self._planned[name] = [loose[index] for index in sorted(indices)]

    def _loose_ids(self) -> list[str]:
        """Return the ids of the clips whose shards have yet to be written."""
        return [id_ for name, ids in self._planned.items() if name not in self._intact for id_ in ids]

    def _ids_in(self, name: str) -> list[str]:
        return [clip_id(use.row) for use in self._entries[name].uses]

    def _rows_of(self, name: str, ids: list[str]) -> pa.Table:
        """Return the manifest's rows for some clips in a shard of that name."""
        rows = self._manifest.take(pa.array([self._row_numbers[id_] for id_ in ids], pa.int64()))
        return rows.append_column(SHARD, pa.repeat(name, len(ids)))

    def _publish(self) -> None:
        """Write the manifest of the finished shards, and delete the files that have no use."""
        parts = [self._rows_of(name, self._planned[name]) for name in sorted(self._intact)]
        self._folder.publish(encoded(pa.concat_tables([self._rows_of("", []), *parts]).combine_chunks()))

    def _use(self, row: Row, **more: object) -> Use:
        return Use(self._folder.owner, "", {name: row[name] for name in ("source", "source_id", "start", "end")} | more)


def _shard_path(split: str | None, number: int) -> str:
    return posixpath.join(split or "", f"shard-{number:06d}.tar")


def _number_of(shard: str) -> int:
    return int(shard.removesuffix(".tar").rpartition("-")[2])


def _is_shard(path: str) -> bool:
    return path.endswith(".tar")


def _staged_path(id_: str) -> str:
    return f"{_STAGING}/{id_}.mp4"


def _id_at(staged_path: str) -> str:
    return posixpath.basename(staged_path).removesuffix(".mp4")
