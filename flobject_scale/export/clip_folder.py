"""Which clips a folder should hold, which of them are there and sound, and its manifest."""

import hashlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from flobject_scale.export.folder import Entry, ExportFolder, Layout, Row, Use
from flobject_scale.export.selection import bounds_of
from flobject_scale.files.storage import BLOCK, Info
from flobject_scale.media.pieces import ClipFacts
from flobject_scale.shots.choosing import Span
from flobject_scale.shots.table import stored_shots
from flobject_scale.store import tables
from flobject_scale.store.parquet import ParquetReader

MANIFEST = "manifest.parquet"
_COLUMNS = pa.schema(
    [
        *((name, pa.string()) for name in ("file", "source", "source_id")),
        *((name, pa.float64()) for name in ("start", "end")),
        *((name, pa.int32()) for name in ("frames", "width", "height")),
        ("has_sound", pa.bool_()),
        ("size", pa.int64()),
        ("begins", pa.string()),
        *((name, pa.float64()) for name in ("motion", "camera_motion", "object_motion")),
        ("flags", pa.list_(pa.string())),
        ("score", pa.float64()),
    ]
)
_FILE_COLUMNS = (*ClipFacts._fields, "size")
_SHOT_COLUMNS = ("begins", "motion", "camera_motion", "object_motion", "flags")
_NAME_BYTES = 80
_BOX_HEADER = 8
_MOST_BOXES = 8  # at the top level of a clip


def clip_name(source: str, source_id: str, start: float, end: float) -> str:
    """Return a name that is unique, sorts by time, and means nothing to a shell or any file system."""
    stem = re.sub(r"[\W_]+", "-", posixpath.splitext(posixpath.basename(source))[0])
    stem = stem.encode()[:_NAME_BYTES].decode(errors="ignore").strip("-") or "clip"
    return f"{stem}_{source_id[:10]}_{round(1000 * start):08d}-{round(1000 * end):08d}.mp4"


def version_of(file: Info) -> str:
    return f"{file.version}-{file.ctime}"


def _read_manifest(data: bytes) -> dict[str, Row] | None:
    with suppress(pa.ArrowException, OSError):
        table = ParquetReader.of(data).read()
        if table.schema.names == _COLUMNS.names:
            return {row.pop("file"): row for row in table.to_pylist()}
    return None


CLIPS = Layout("clips", MANIFEST, re.compile(r"[\w-]+_(?P<id>[0-9a-f]{10})_\d+-\d+\.mp4"), _read_manifest)


class ClipFolder:
    """A folder of clips. Opening it renames the store's clips, and marks its stale ones for `publish` to delete."""

    def __init__(self, folder: ExportFolder) -> None:
        self._folder = folder
        self._entries = folder.entries
        self._files = folder.find(self._entries)
        self.sound: set[str] = set()  # the clips that are as an export wrote them
        self.removed = 0  # clips that `publish` has deleted, other than for a new name
        self._damaged: set[str] = set()
        self._edited: set[str] = set()  # replaced by another whole video, and so the user's
        self._renamed: set[str] = set()
        self._inspect_files()
        self._follow_store()

    def rows_for(self, spans: Iterable[Span], clean: bool) -> dict[str, Row]:
        """Return what the manifest is to say of each span, by the name of its clip."""
        rows: list[Row] = []
        for span in spans:
            start, end = bounds_of(span, clean)
            if start < end:
                row = {name: getattr(span, name) for name in (*_SHOT_COLUMNS, "score") if hasattr(span, name)}
                rows.append(row | {"source": span.source, "source_id": span.source_id, "start": start, "end": end})
        sources = self._folder.catalogue.current_names(row["source_id"] for row in rows)
        by_name: dict[str, Row] = {}
        for row in rows:
            row["source"] = sources.get(row["source_id"], row["source"])
            by_name.setdefault(_name_of(row), row)
        return by_name

    def in_the_way(self, names: Iterable[str]) -> set[str]:
        """Return the names at which a file lies that no export wrote."""
        unlisted = self._folder.find_unlisted(names)
        if not self._folder.has_only_index:
            return set(unlisted)
        return {name for name, file in unlisted.items() if name in self._edited or not self._is_whole_mp4(file)}

    def add(self, selection: str, rows: dict[str, Row]) -> None:
        """Record that a selection wants these clips. It takes over those that only a manifest listed."""
        owner = self._folder.owner
        for name, row in rows.items():
            entry = self._entries.setdefault(name, Entry())
            entry.uses = [use for use in entry.uses if use.owner != owner or use.selection not in (selection, "")]
            entry.uses.append(Use(owner, selection, row))

    def due(self, rows: dict[str, Row], recipe: str) -> dict[str, Row]:
        """Return the clips to write: the wanted ones that are missing or outdated, and this store's damaged ones."""
        due = {}
        for name, entry in self._entries.items():
            own = [use for use in entry.uses if use.owner == self._folder.owner]
            if name in self.sound:
                is_shared = len(own) < len(entry.uses)  # another store's clip stays as that store made it
                if name in rows and entry.recipe != recipe and not is_shared:
                    due[name] = rows[name]
            elif name in rows:
                due[name] = rows[name]
            elif own and name in self._damaged:
                due[name] = own[-1].row
        return due

    def release_others(self, selection: str, rows: dict[str, Row], failed: Iterable[Row] = ()) -> None:
        """Record that a selection wants no other clips, but for those that stand in for one that `failed`."""
        gaps = defaultdict[str, list[Row]](list)
        for row in failed:
            gaps[row["source_id"]].append(row)

        def is_released(use: Use) -> bool:
            if use.owner != self._folder.owner or use.selection != selection:
                return False
            return not any(_overlap(use.row, row) for row in gaps.get(use.row["source_id"], ()))

        for name in self._entries.keys() - rows.keys():
            entry = self._entries[name]
            entry.uses = [use for use in entry.uses if not is_released(use)]

    def begin_writing(self, names: Iterable[str]) -> None:
        for name in names:
            self._entries[name].is_pending = True
        self.publish()
        self._folder.delete_staged_files()

    def record(self, name: str, written: Entry) -> None:
        self._entries[name] = replace(written, uses=self._entries[name].uses)
        self.sound.add(name)

    def listed(self) -> list[str]:
        """Return the clips that belong in the manifest."""
        return sorted(name for name, entry in self._entries.items() if name in self.sound and entry.uses)

    def publish(self) -> None:
        """Write the manifest, and delete the clips that no selection wants."""
        unused = {name for name, entry in self._entries.items() if not entry.uses}
        self.removed += len((unused & self._files.keys()) - self._renamed)
        rows = []
        for name in self.listed():
            entry = self._entries[name]
            row = {column: value for use in entry.uses for column, value in use.row.items() if value is not None}
            rows.append(row | entry.facts | {"file": name})
        self._folder.publish(tables.encoded(pa.Table.from_pylist(rows, _COLUMNS), row_group=None))

    def _inspect_files(self) -> None:
        """Sort the listed clips into sound, damaged, and those that have become somebody else's or have gone."""
        for name, entry in list(self._entries.items()):
            if entry.uses and not entry.facts and "size" in entry.uses[0].row:  # only the manifest listed it
                entry.facts = {column: entry.uses[0].row.pop(column) for column in _FILE_COLUMNS}
            file = self._files.get(name)
            if file is None:
                del self._entries[name]
            elif self._is_as_written(file, entry):
                entry.version = version_of(file)
                entry.is_pending = False
                self.sound.add(name)
            elif not entry.is_pending and file.size != entry.facts.get("size") and self._is_whole_mp4(file):
                self._edited.add(name)
                del self._entries[name]
            else:
                self._damaged.add(name)

    def _is_as_written(self, file: Info, entry: Entry) -> bool:
        if file.size != entry.facts.get("size"):
            return False
        if not entry.sha256 or entry.version == version_of(file):
            return True
        digest = hashlib.sha256()
        for block in self._blocks(file):
            digest.update(block)
        return digest.hexdigest() == entry.sha256

    def _is_whole_mp4(self, file: Info) -> bool:
        """Tell whether a file's boxes end where it does, and include the index and the media data."""
        kinds: list[bytes] = []
        position = 0
        while position + _BOX_HEADER <= file.size and len(kinds) < _MOST_BOXES:
            header = self._folder.out.storage.read(file.uri, position, position + 2 * _BOX_HEADER)
            size = int.from_bytes(header[:4])
            position += int.from_bytes(header[8:]) if size == 1 else size  # 1 announces a size of 64 bits
            kinds.append(header[4:8])
        return position == file.size and {b"moov", b"mdat"} <= set(kinds)

    def _follow_store(self) -> None:
        """Drop this store's uses of sources and shots that it no longer has, and rename those of renamed sources."""
        owner = self._folder.owner
        catalogue = self._folder.catalogue
        own = [(name, use) for name, entry in self._entries.items() for use in entry.uses if use.owner == owner]
        sources = catalogue.current_names(use.row["source_id"] for _, use in own)
        shots = self._shots_by_bounds({use.row["source_id"] for _, use in own if use.row.get("begins")})
        current = []
        for name, use in own:
            key = use.row["source_id"]
            shot = shots.get((key, use.row["start"], use.row["end"])) if use.row.get("begins") else {}
            if key in sources and shot is not None:
                current.append((name, use._replace(row=use.row | shot | {"source": sources[key]})))
        new_names = self._copy_to_new_names({name: _name_of(use.row) for name, use in current})
        for entry in self._entries.values():
            entry.uses = [use for use in entry.uses if use.owner != owner]
        for name, use in current:
            self._entries[new_names.get(name, name)].uses.append(use)

    def _shots_by_bounds(self, source_ids: set[str]) -> dict[tuple[str, float, float], Row]:
        """Return the manifest's columns for the sources' shots, by source id and both whole and clean bounds."""
        if not source_ids:
            return {}
        catalogue = self._folder.catalogue
        shots = {}
        for shot in stored_shots(catalogue, source_ids=source_ids).drop_columns("parts").to_pylist():
            columns = {name: shot[name] for name in _SHOT_COLUMNS}
            shots[shot["source_id"], shot["start"], shot["end"]] = columns
            shots[shot["source_id"], shot["clean_start"], shot["clean_end"]] = columns
        return shots

    def _copy_to_new_names(self, proper_names: dict[str, str]) -> dict[str, str]:
        """Copy clips to their proper names, which needs no source. Returns each new name by the old."""
        new_names = {old: new for old, new in proper_names.items() if old != new}
        # Some file systems find the old file under a name that differs only in case.
        blocked = self.in_the_way(new for old, new in new_names.items() if not _same_letters(old, new))
        new_names = {old: new for old, new in new_names.items() if new not in blocked}
        if not new_names:
            return {}
        for new in set(new_names.values()) - self.sound:
            self._entries.setdefault(new, Entry()).is_pending = True
        self._folder.save_ledger()
        for old, new in new_names.items():
            if old not in self.sound:
                self._damaged.add(new)
            elif new not in self.sound:
                self._copy(old, new)
        self._renamed.update(new_names)
        return new_names

    def _copy(self, old: str, new: str) -> None:
        storage = self._folder.out.storage
        entry = self._entries[old]
        uri = self._folder.uri_of(new)
        with storage.writing(uri) as path, open(path, "wb") as copy:
            copy.writelines(self._blocks(self._files[old]))
            if _same_letters(old, new) and all(use.owner == self._folder.owner for use in entry.uses):
                self._folder.out.delete(old)  # to delete it later could be to delete the copy
                del self._entries[old]
        self.record(new, replace(entry, version=version_of(storage.stat(uri))))

    def _blocks(self, file: Info) -> Iterator[bytes]:
        for start in range(0, file.size, BLOCK):
            yield self._folder.out.storage.read(file.uri, start, start + BLOCK)


def _name_of(row: Row) -> str:
    return clip_name(row["source"], row["source_id"], row["start"], row["end"])


def _same_letters(first: str, second: str) -> bool:
    return first.casefold() == second.casefold()


def _overlap(first: Row, second: Row) -> bool:
    return first["start"] < second["end"] and second["start"] < first["end"]
