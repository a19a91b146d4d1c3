"""Which clips a folder should hold, which of them are there and intact, and its manifest."""

import hashlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from flobject_scale.export.folder import ExportFolder, Layout, LedgerEntry, Row, Use
from flobject_scale.files.storage import BLOCK, Info
from flobject_scale.media.pieces import ClipFacts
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
_BOX_HEADER = 8  # bytes: an MP4 box's size, and then its type
_MAX_BOXES = 8  # at the top level of a clip


def clip_name(source: str, source_id: str, start: float, end: float) -> str:
    """Return a clip's file name, STEM_ID_START-END.mp4, in milliseconds and safe for any shell or file system."""
    stem = re.sub(r"[\W_]+", "-", posixpath.splitext(posixpath.basename(source))[0])
    stem = stem.encode()[:_NAME_BYTES].decode(errors="ignore").strip("-") or "clip"
    return f"{stem}_{source_id[:10]}_{round(1000 * start):08d}-{round(1000 * end):08d}.mp4"


def version_of(file: Info) -> str:
    """Return a text that changes whenever the file is written again."""
    return f"{file.version}-{file.ctime}"


def _read_manifest(data: bytes) -> dict[str, Row] | None:
    """Return a manifest's rows by file name, or None if the bytes are not a manifest that an export wrote."""
    with suppress(pa.ArrowException, OSError):
        table = ParquetReader.of(data).read()
        if table.schema.names == _COLUMNS.names:
            return {row.pop("file"): row for row in table.to_pylist()}
    return None


CLIPS = Layout("clips", MANIFEST, re.compile(r"[\w-]+_(?P<id>[0-9a-f]{10})_\d+-\d+\.mp4"), _read_manifest)


class ClipFolder:
    """A folder of clips, with its ledger.

    Opening it checks the files, renames the clips of renamed sources, and marks stale clips for `publish` to delete.
    """

    def __init__(self, folder: ExportFolder) -> None:
        self._folder = folder
        self._entries = folder.entries
        self._files = folder.find(self._entries)
        self._intact: set[str] = set()  # the clips that are still as an export wrote them
        self.removed = 0  # clips that `publish` has deleted, other than for a new name
        self._damaged: set[str] = set()
        self._edited: set[str] = set()  # replaced by another whole video, and so the user's
        self._renamed: set[str] = set()
        self._inspect_files()
        self._sync_with_store()

    def rows_for(self, clips: pa.Table) -> dict[str, Row]:
        """Return the manifest's row for each of the chosen clips, by its file's name."""
        rows = clips.select(["source", "source_id", "start", "end", "score", "crop", *_SHOT_COLUMNS]).to_pylist()
        source_names = self._folder.catalogue.current_names(row["source_id"] for row in rows)
        by_name: dict[str, Row] = {}
        for row in rows:
            row["source"] = source_names.get(row["source_id"], row["source"])
            by_name.setdefault(_name_of(row), row)
        return by_name

    def names_in_the_way(self, names: Iterable[str]) -> set[str]:
        """Return those of the names that are taken by a file which no export wrote.

        A folder can have a manifest and no ledger. There, a whole MP4 under a clip's name counts as an export's, unless
        the user is known to have replaced it.
        """
        unlisted = self._folder.find_unlisted(names)
        if not self._folder.has_only_index:
            return set(unlisted)
        return {name for name, file in unlisted.items() if name in self._edited or not self._is_whole_mp4(file)}

    def add(self, selection: str, rows: dict[str, Row]) -> None:
        """Record that a selection of this store wants these clips, given as manifest rows by file name.

        `selection` is its key. This replaces its earlier use of each clip, and any use with the key "", which stands
        for a clip that only the manifest listed.
        """
        owner = self._folder.owner
        for name, row in rows.items():
            entry = self._entries.setdefault(name, LedgerEntry())
            replaced = {(owner, selection), (owner, "")}
            entry.uses = [use for use in entry.uses if (use.owner, use.selection) not in replaced]
            entry.uses.append(Use(owner, selection, row))

    def due(self, wanted: dict[str, Row], recipe: str) -> dict[str, Row]:
        """Return the clips to write: the wanted ones that are missing or outdated, and this store's damaged ones.

        Both `wanted` and the result are manifest rows by file name. A clip is outdated if it was not made by `recipe`.
        """
        due = {}
        for name, entry in self._entries.items():
            own_uses = [use for use in entry.uses if use.owner == self._folder.owner]
            if name in self._intact:
                is_shared = len(own_uses) < len(entry.uses)  # another store's clip stays as that store made it
                if name in wanted and entry.recipe != recipe and not is_shared:
                    due[name] = wanted[name]
            elif name in wanted:
                due[name] = wanted[name]
            elif own_uses and name in self._damaged:
                due[name] = own_uses[-1].row
        return due

    def release_others(self, selection: str, wanted: dict[str, Row], failed: Iterable[Row] = ()) -> None:
        """Record that a selection no longer wants any clips but the `wanted` ones.

        An old clip stays if it overlaps one that `failed` to be written, which would have replaced it.
        """
        failed_by_source = defaultdict[str, list[Row]](list)
        for row in failed:
            failed_by_source[row["source_id"]].append(row)

        def is_released(use: Use) -> bool:
            if use.owner != self._folder.owner or use.selection != selection:
                return False
            return not any(_overlap(use.row, row) for row in failed_by_source.get(use.row["source_id"], ()))

        for name in self._entries.keys() - wanted.keys():
            entry = self._entries[name]
            entry.uses = [use for use in entry.uses if not is_released(use)]

    def begin_writing(self, names: Iterable[str]) -> None:
        """List these clips in the ledger before they are written, and clear away what killed exports left."""
        for name in names:
            self._entries[name].is_pending = True
        self.publish()
        self._folder.delete_staged_files()

    def record(self, name: str, written: LedgerEntry) -> None:
        """Record that a clip has been written, with the facts in `written`. Its uses stay as they were."""
        self._entries[name] = replace(written, uses=self._entries[name].uses)
        self._intact.add(name)

    def listed(self) -> list[str]:
        """Return the names of the clips that belong in the manifest: those that are intact and wanted."""
        return sorted(name for name, entry in self._entries.items() if name in self._intact and entry.uses)

    def publish(self) -> None:
        """Write the manifest, and delete the clips that no selection wants."""
        unused = {name for name, entry in self._entries.items() if not entry.uses}
        self.removed += len((unused & self._files.keys()) - self._renamed)
        rows = []
        for name in self.listed():
            entry = self._entries[name]
            row: Row = {}
            for use in entry.uses:  # one clip can be both a shot and a hit, which fill different columns
                row |= {column: value for column, value in use.row.items() if value is not None}
            rows.append(row | entry.facts | {"file": name})
        self._folder.publish(tables.encoded(pa.Table.from_pylist(rows, _COLUMNS), row_group=None))

    def _inspect_files(self) -> None:
        """Sort the ledger's clips into intact and damaged. Drop those that have gone, or that the user has replaced."""
        for name, entry in list(self._entries.items()):
            is_from_manifest_alone = entry.uses and not entry.facts and "size" in entry.uses[0].row
            if is_from_manifest_alone:  # so the facts about its file are still in that row
                entry.facts = {column: entry.uses[0].row.pop(column) for column in _FILE_COLUMNS}
            file = self._files.get(name)
            if file is None:
                del self._entries[name]
            elif self._is_as_written(file, entry):
                entry.version = version_of(file)
                entry.is_pending = False
                self._intact.add(name)
            elif not entry.is_pending and file.size != entry.facts.get("size") and self._is_whole_mp4(file):
                # No export was writing it, and yet it is another whole video. It is the user's from now on.
                self._edited.add(name)
                del self._entries[name]
            else:
                self._damaged.add(name)

    def _is_as_written(self, file: Info, entry: LedgerEntry) -> bool:
        """Tell whether a file is what the ledger says. It is hashed only if it was touched since the last check."""
        if file.size != entry.facts.get("size"):
            return False
        if not entry.sha256 or entry.version == version_of(file):
            return True
        digest = hashlib.sha256()
        for block in self._blocks(file):
            digest.update(block)
        return digest.hexdigest() == entry.sha256

    def _is_whole_mp4(self, file: Info) -> bool:
        """Tell whether a file's top-level MP4 boxes end where the file does, and include the index and the media."""
        kinds: list[bytes] = []
        position = 0
        while position + _BOX_HEADER <= file.size and len(kinds) < _MAX_BOXES:
            header = self._folder.out.storage.read(file.uri, position, position + 2 * _BOX_HEADER)
            size = int.from_bytes(header[:4])
            if size == 1:  # the real size follows, in 64 bits
                size = int.from_bytes(header[8:])
            position += size
            kinds.append(header[4:8])
        return position == file.size and {b"moov", b"mdat"} <= set(kinds)

    def _sync_with_store(self) -> None:
        """Drop this store's uses of sources and shots that it no longer has, and rename renamed sources' clips."""
        valid_uses = self._valid_uses()
        new_names = self._copy_to_new_names({name: _name_of(use.row) for name, use in valid_uses})
        for entry in self._entries.values():
            entry.uses = [use for use in entry.uses if use.owner != self._folder.owner]
        for name, use in valid_uses:
            self._entries[new_names.get(name, name)].uses.append(use)

    def _valid_uses(self) -> list[tuple[str, Use]]:
        """Return (clip name, use) for each of this store's uses whose source and shot still exist.

        Their rows get the source's current name and the shot's current columns. The clip of a search's hit needs only
        its source.
        """
        owner = self._folder.owner
        uses = [(name, use) for name, entry in self._entries.items() for use in entry.uses if use.owner == owner]
        source_names = self._folder.catalogue.current_names(use.row["source_id"] for _, use in uses)
        shots = self._shots_by_bounds({use.row["source_id"] for _, use in uses if _is_shot(use.row)})
        valid = []
        for name, use in uses:
            source_id = use.row["source_id"]
            shot_columns = shots.get((source_id, use.row["start"], use.row["end"])) if _is_shot(use.row) else {}
            if source_id in source_names and shot_columns is not None:
                row = use.row | shot_columns | {"source": source_names[source_id]}
                valid.append((name, use._replace(row=row)))
        return valid

    def _shots_by_bounds(self, source_ids: set[str]) -> dict[tuple[str, float, float], Row]:
        """Return each shot's manifest columns by (source id, start, end), under both its whole and clean bounds."""
        if not source_ids:
            return {}
        catalogue = self._folder.catalogue
        shots = {}
        for shot in (
            stored_shots(catalogue, source_ids=source_ids).drop_columns(["parts", "events", "crop"]).to_pylist()
        ):
            columns = {name: shot[name] for name in _SHOT_COLUMNS}
            shots[shot["source_id"], shot["start"], shot["end"]] = columns
            shots[shot["source_id"], shot["clean_start"], shot["clean_end"]] = columns
        return shots

    def _copy_to_new_names(self, proper_name_by_current: dict[str, str]) -> dict[str, str]:
        """Copy each clip whose proper name differs from its current one, and return the new names by the old.

        A damaged clip is not copied: its new name is marked as damaged. A name that is taken is left alone.
        """
        new_names = {old: new for old, new in proper_name_by_current.items() if old != new}
        # A name that differs only in case is not checked, as some file systems would find the old file under it.
        blocked = self.names_in_the_way(new for old, new in new_names.items() if not _equal_but_for_case(old, new))
        new_names = {old: new for old, new in new_names.items() if new not in blocked}
        if not new_names:
            return {}
        for new in set(new_names.values()) - self._intact:
            self._entries.setdefault(new, LedgerEntry()).is_pending = True
        self._folder.save_ledger()  # a file is listed before it is written
        for old, new in new_names.items():
            if old not in self._intact:
                self._damaged.add(new)
            elif new not in self._intact:
                self._copy(old, new)
        self._renamed.update(new_names)
        return new_names

    def _copy(self, old: str, new: str) -> None:
        """Copy an intact clip to a new name, and record it. `publish` later deletes the old one."""
        storage = self._folder.out.storage
        entry = self._entries[old]
        uri = self._folder.uri_of(new)
        with storage.writing(uri) as path, open(path, "wb") as copy:
            copy.writelines(self._blocks(self._files[old]))
            if _equal_but_for_case(old, new) and all(use.owner == self._folder.owner for use in entry.uses):
                # Where case is ignored, both names are one file. So the old goes now, before the copy gets its name.
                self._folder.out.delete(old)
                del self._entries[old]
        self.record(new, replace(entry, version=version_of(storage.stat(uri))))

    def _blocks(self, file: Info) -> Iterator[bytes]:
        """Read a file of the folder block by block."""
        for start in range(0, file.size, BLOCK):
            yield self._folder.out.storage.read(file.uri, start, start + BLOCK)


def _name_of(row: Row) -> str:
    """Return the proper name for the clip of a manifest's row."""
    return clip_name(row["source"], row["source_id"], row["start"], row["end"])


def _is_shot(row: Row) -> bool:
    """Tell whether a manifest's row is of a whole shot, and not of a search's hit."""
    return bool(row.get("begins"))


def _equal_but_for_case(first: str, second: str) -> bool:
    return first.casefold() == second.casefold()


def _overlap(first: Row, second: Row) -> bool:
    """Tell whether two clips overlap in time."""
    return first["start"] < second["end"] and second["start"] < first["end"]
