"""Which clips a folder should hold, which of them are there and intact, and its manifest."""

import posixpath
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from operator import itemgetter

import pyarrow as pa

from flobject_scale.errors import UsageError
from flobject_scale.export.folder import ExportFolder, Layout, LedgerEntry, Row, Use, check_subfolders, version_of
from flobject_scale.export.manifest import (
    MANIFEST,
    SHOT_COLUMNS,
    encoded,
    manifest_of,
    name_of,
    read_manifest,
    undescribed,
)
from flobject_scale.files.storage import Info
from flobject_scale.media.pieces import ClipFacts
from flobject_scale.shots.table import SHOTS, stored_shots
from flobject_scale.shots.windows import SLACK, ShotsBySource
from flobject_scale.store.catalogue import Catalogue

_NAMES = re.compile(r"([\w-]+/)?[\w-]+_(?P<id>[0-9a-f]{10})_\d+-\d+\.mp4")
CLIPS = Layout("clips", MANIFEST, _NAMES, partial(read_manifest, of_shards=False))

_FILE_COLUMNS = (*ClipFacts._fields, "size", "fps")
_BOX_HEADER = 8  # bytes: an MP4 box's size, and then its type
_MAX_BOXES = 8  # at the top level of a clip

_Footage = defaultdict[str, list[list[float]]]  # by source id: the start and end of each span, in order


class _Shots:
    """The shots of some sources, for finding the one that a clip lies in."""

    def __init__(self, catalogue: Catalogue, source_ids: set[str]) -> None:
        shots = stored_shots(catalogue, source_ids=source_ids) if source_ids else SHOTS.empty_table()
        columns = ["source_id", "start", "end", "clean_start", "clean_end", *SHOT_COLUMNS]
        self._by_source = ShotsBySource(shots.select(columns))

    def around(self, clip: Row) -> Row | None:
        """Return the shot that has all of a clip, if one does."""
        shot = self._by_source.last_begun(clip["source_id"], (clip["start"] + clip["end"]) / 2)
        if shot and shot["start"] - SLACK <= clip["start"] and clip["end"] <= shot["end"] + SLACK:
            return shot
        return None

    def refreshed(self, clip: Row) -> Row | None:
        """Return a clip's row, with its shot's current columns if it is a whole one. Return None if it is stale."""
        shot = self.around(clip)
        if not clip.get("begins"):
            return clip if shot or not clip.get("is_in_shot") else None
        bounds = clip["start"], clip["end"]
        if shot and bounds in ((shot["start"], shot["end"]), (shot["clean_start"], shot["clean_end"])):
            return clip | {name: shot[name] for name in SHOT_COLUMNS}
        return None


class ClipFolder:
    """A folder of clips, with its ledger.

    Opening it checks the files, renames the clips of renamed sources, and marks stale clips for `save` to delete.
    """

    def __init__(self, folder: ExportFolder, selection: str, rows: Iterable[Row], descriptions: pa.Table) -> None:
        """Open the folder for the selection with that key, which has chosen these clips and described them."""
        self.chosen = {_path_of(row): row for row in rows}
        check_subfolders(folder, self.chosen)
        self._folder = folder
        self._descriptions = descriptions
        self._earlier_descriptions = undescribed(folder.index, descriptions)
        self._entries = folder.entries
        self._files = folder.find(self._entries)
        self._intact: set[str] = set()  # the clips that are still as an export wrote them
        self.removed = 0  # clips that `save` has deleted, other than for a new name
        self._damaged: set[str] = set()
        self._edited: set[str] = set()  # replaced by another whole video, and so the user's
        self._renamed: set[str] = set()
        self._inspect_files()
        self._follow_split(selection)
        self._sync_with_store()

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
        is_irreplaceable = overlapping(failed)

        def is_released(use: Use) -> bool:
            return use.owner == self._folder.owner and use.selection == selection and not is_irreplaceable(use.row)

        for name in self._entries.keys() - wanted.keys():
            entry = self._entries[name]
            entry.uses = [use for use in entry.uses if not is_released(use)]

    def begin_writing(self, names: Iterable[str]) -> None:
        """List these clips in the ledger before they are written, and clear away what killed exports left."""
        for name in names:
            self._entries[name].is_pending = True
        self.save()
        self._folder.delete_staged_files()

    def record(self, name: str, written: LedgerEntry) -> None:
        """Record that a clip has been written, with the facts in `written`. Its uses stay as they were."""
        self._entries[name] = replace(written, uses=self._entries[name].uses)
        self._intact.add(name)

    def listed(self) -> list[str]:
        """Return the names of the clips that belong in the manifest: those that are intact and wanted."""
        return sorted(name for name, entry in self._entries.items() if name in self._intact and entry.uses)

    def save(self) -> None:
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
        self._folder.publish(encoded(manifest_of(rows, self._descriptions, self._earlier_descriptions)))

    def _inspect_files(self) -> None:
        """Sort the ledger's clips into intact and damaged. Drop those that have gone, or that the user has replaced."""
        for name, entry in list(self._entries.items()):
            is_from_manifest_alone = entry.uses and not entry.facts and "size" in entry.uses[0].row
            if is_from_manifest_alone:  # so the facts about its file are still in that row
                entry.facts = {column: entry.uses[0].row.pop(column, None) for column in _FILE_COLUMNS}
            file = self._files.get(name)
            if file is None:
                del self._entries[name]
            elif self._folder.is_as_written(file, entry):
                entry.version = version_of(file)
                entry.is_pending = False
                self._intact.add(name)
            elif not entry.is_pending and file.size != entry.facts.get("size") and self._is_whole_mp4(file):
                # No export was writing it, and yet it is another whole video. It is the user's from now on.
                self._edited.add(name)
                del self._entries[name]
            else:
                self._damaged.add(name)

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

    def _follow_split(self, selection: str) -> None:
        """If the chosen clips are split, take over the folder's split set, and give its clips their sources' sides.

        Only the chosen footage is known to be safe on its side. So an earlier clip with any other goes at once, and
        neither a failure nor a kill can leave it there.
        """
        sides = {row["source_id"]: row["split"] for row in self.chosen.values() if row.get("split")}
        if not sides:
            return
        footage = _footage_of(self.chosen.values(), gap=SLACK)
        for entry in self._entries.values():
            split_uses = [use for use in entry.uses if use.row.get("split")]
            entry.uses = [use for use in entry.uses if not use.row.get("split")]
            for use in split_uses:
                if use.owner != self._folder.owner:  # the two splits could put the same footage on two sides
                    raise UsageError(f"{self._folder.out.uri} holds another store's split; choose another folder")
                if _lies_in(footage, use.row):
                    entry.uses.append(Use(use.owner, selection, use.row | {"split": sides[use.row["source_id"]]}))

    def _sync_with_store(self) -> None:
        """Drop this store's uses of sources and shots that it no longer has, and move clips to their proper paths."""
        owner = self._folder.owner
        uses = [(name, use) for name, entry in self._entries.items() for use in entry.uses if use.owner == owner]
        rows = [*(use.row for _, use in uses), *self.chosen.values()]
        source_names = self._folder.catalogue.current_names(row["source_id"] for row in rows)
        shots = _Shots(self._folder.catalogue, set(source_names))
        for row in self.chosen.values():
            row["is_in_shot"] = shots.around(row) is not None  # a caller's own span need not be
        valid_uses = []
        for name, use in uses:
            source = source_names.get(use.row["source_id"])
            if source and (current := shots.refreshed(use.row)):
                valid_uses.append((name, use._replace(row=current | {"source": source})))
        new_names = self._copy_to_new_names({name: _path_of(use.row) for name, use in valid_uses})
        for entry in self._entries.values():
            entry.uses = [use for use in entry.uses if use.owner != owner]
        for name, use in valid_uses:
            path = new_names.get(name, name)
            if posixpath.dirname(path) == (use.row.get("split") or ""):  # even one that cannot move leaves its side
                self._entries[path].uses.append(use)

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
        """Copy an intact clip to a new name, and record it. `save` later deletes the old one."""
        storage = self._folder.out.storage
        entry = self._entries[old]
        uri = self._folder.uri_of(new)
        with storage.writing(uri) as path, open(path, "wb") as copy:
            copy.writelines(self._folder.blocks(self._files[old]))
            if _equal_but_for_case(old, new) and all(use.owner == self._folder.owner for use in entry.uses):
                # Where case is ignored, both names are one file. So the old goes now, before the copy gets its name.
                self._folder.out.delete(old)
                del self._entries[old]
        self.record(new, replace(entry, version=version_of(storage.stat(uri))))


def overlapping(clips: Iterable[Row]) -> Callable[[Row], bool]:
    """Return a function that tells whether a clip shares any footage with one of these."""
    footage = _footage_of(clips)

    def overlaps(clip: Row) -> bool:
        spans = footage[clip["source_id"]]
        number = bisect_right(spans, clip["start"], key=itemgetter(1))
        return number < len(spans) and spans[number][0] < clip["end"]

    return overlaps


def _lies_in(footage: _Footage, clip: Row) -> bool:
    spans = footage[clip["source_id"]]
    number = bisect_right(spans, clip["start"] + SLACK, key=itemgetter(0)) - 1
    return number >= 0 and clip["end"] <= spans[number][1] + SLACK


def _footage_of(clips: Iterable[Row], gap: float = 0) -> _Footage:
    """Return the spans that some clips cover. Two that are no more than `gap` seconds apart are joined."""
    footage: _Footage = defaultdict(list)
    for clip in sorted(clips, key=itemgetter("start")):
        spans = footage[clip["source_id"]]
        if spans and clip["start"] <= spans[-1][1] + gap:
            spans[-1][1] = max(spans[-1][1], clip["end"])
        else:
            spans.append([clip["start"], clip["end"]])
    return footage


def _path_of(row: Row) -> str:
    """Return the proper path in the folder for the clip of a manifest's row."""
    return posixpath.join(row.get("split") or "", name_of(row))


def _equal_but_for_case(first: str, second: str) -> bool:
    return first.casefold() == second.casefold()
