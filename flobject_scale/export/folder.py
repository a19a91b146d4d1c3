"""The rules for a folder that exports write into.

A hidden ledger lists the files that exports have put there, and which stores want each of them. A file is listed before
it is written and until it has been deleted, so a killed export leaves nothing unaccounted for. A file that is not
listed is never overwritten or deleted, and a listed one is deleted only when no store wants it any more.

The folder's index is the list that users read, such as manifest.parquet or instances.json.
"""

import gzip
import hashlib
import os
import posixpath
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from flobject_scale.errors import MissingError, StorageError, UsageError
from flobject_scale.export.lock import locked
from flobject_scale.export.places import check_outside_stores
from flobject_scale.files.storage import BLOCK, Info, absolute, is_in_bucket
from flobject_scale.progress import Progress
from flobject_scale.store.folder import Folder
from flobject_scale.store.reader import Reader

BOOKKEEPING = ".flobject"  # the folder of the ledgers and the lock

Row = dict[str, Any]

_STAGED = re.compile(r"\.(?P<target>.+)\.[0-9a-f]+\.tmp")  # a file's name on a disk until it is whole


@dataclass(frozen=True)
class Layout:
    """What one kind of export puts in a folder."""

    kind: str
    index: str  # the file that lists the others for users
    names: re.Pattern[str]  # matches the others' paths; its group `id`, if any, starts the source's id
    # Returns an index's rows by path, each with `source` and `source_id`; or None if no export wrote these bytes.
    read_index: Callable[[bytes], dict[str, Row] | None]


class Owner(NamedTuple):
    """A store. The time tells it from a later one in the same place, and finds it after a move."""

    uri: str
    created: float | None


class Use(NamedTuple):
    """One reason for a file to be in the folder: a store's selection wants it."""

    owner: Owner | None  # None if only an index lists the file
    selection: str  # its key, or "" for an export that has no selections
    row: Row  # has `source` and `source_id`


@dataclass(slots=True)
class LedgerEntry:
    """A file in the ledger. All but `uses` is filled in only by exports that keep files which are already right."""

    uses: list[Use] = field(default_factory=list)
    facts: Row = field(default_factory=dict)  # about its contents, with `size`
    recipe: str = ""  # the code and settings that made it
    sha256: str = ""
    version: str = ""  # the storage's, when the contents were last checked
    is_pending: bool = False  # an export has set out to write it


class _Ledger(BaseModel):
    """The ledger as it is stored: the files by path, and the digest of the index that an export last wrote."""

    entries: dict[str, LedgerEntry] = {}
    index_digests: list[str] = []  # two while the index is being replaced


def entry_for(path: str, facts: Row, recipe: str) -> LedgerEntry:
    """Return the ledger's entry for a local file, without the `version` that it will have in its final place."""
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return LedgerEntry(facts=facts | {"size": os.path.getsize(path)}, recipe=recipe, sha256=digest)


def version_of(file: Info) -> str:
    """Return a text that changes whenever the file is written again."""
    return f"{file.version}-{file.ctime}"


class ExportFolder:
    """A locked export folder and its ledger. `owner` is the exporting store."""

    def __init__(self, store: Folder, out: Folder, layout: Layout, check_lock: Callable[[], None]) -> None:
        """Read the ledger, and add any files that only the index lists. The index is the list that users read."""
        self.out = out
        self.layout = layout
        self.catalogue = Reader(store).catalogue()  # the store may have changed during the wait for the lock
        self.owner = Owner(store.uri, self.catalogue.state.created)
        self._check_lock = check_lock
        self._ledger_path = f"{BOOKKEEPING}/{layout.kind}.json.gz"
        self._stored_ledger = b""
        self._ledger = self._read_ledger()
        self._index, rows = _read_index(out, layout)
        # A folder with an index and no ledger can hold exported files that neither lists, as after a killed export.
        self.has_only_index = self._index is not None and not self._ledger.index_digests
        for name, row in rows.items():
            if name not in self.entries:
                self.entries[name] = LedgerEntry([Use(owner=None, selection="", row=row)])
        # Anyone can edit the ledger or the index, so a path that no export would write is ignored.
        self._ledger.entries = {name: entry for name, entry in self.entries.items() if layout.names.fullmatch(name)}
        self._adopt_uses()

    @property
    def entries(self) -> dict[str, LedgerEntry]:
        """The files in the ledger, by their paths in the folder."""
        return self._ledger.entries

    @property
    def index(self) -> bytes | None:
        """The list that users read, or None if the folder has none yet."""
        return self._index

    @property
    def is_index_edited(self) -> bool:
        """Whether the index has changed since an export wrote it."""
        digests = self._ledger.index_digests
        return self._index is not None and bool(digests) and _digest(self._index) not in digests

    def uri_of(self, name: str) -> str:
        """Return the full URI of a path in the folder."""
        return f"{self.out.uri}/{name}"

    def find(self, names: Iterable[str]) -> dict[str, Info]:
        """Return those of the files that exist, by their paths in the folder."""
        files = self.out.storage.find(map(self.uri_of, names))
        return {uri.removeprefix(f"{self.out.uri}/"): file for uri, file in files.items()}

    def find_unlisted(self, names: Iterable[str]) -> dict[str, Info]:
        """Return those of the files that exist, and are not in the ledger."""
        return self.find(name for name in names if name not in self.entries)

    def is_as_written(self, file: Info, entry: LedgerEntry) -> bool:
        """Tell whether a file is what the ledger says. It is hashed only if it was touched since the last check."""
        if file.size != entry.facts.get("size"):
            return False
        if not entry.sha256 or entry.version == version_of(file):
            return True
        digest = hashlib.sha256()
        for block in self.blocks(file):
            digest.update(block)
        return digest.hexdigest() == entry.sha256

    def blocks(self, file: Info) -> Iterator[bytes]:
        """Read a file of the folder block by block."""
        for start in range(0, file.size, BLOCK):
            yield self.out.storage.read(file.uri, start, start + BLOCK)

    def save_ledger(self) -> None:
        """Write the ledger, if it has changed. Raise if another export has taken the lock."""
        self._check_lock()
        text = self._ledger.model_dump_json(exclude_defaults=True)
        data = gzip.compress(text.encode(), compresslevel=1, mtime=0)
        if data != self._stored_ledger:
            self.out.write(self._ledger_path, data)
            self._stored_ledger = data

    def publish(self, index: bytes) -> None:
        """Replace the list that users read, such as the manifest, and then delete the files that have no use.

        The ledger is saved before and after. In between it accepts the old and the new `index`, so that a killed export
        is not mistaken for a user's edit.
        """
        unused = [name for name, entry in self.entries.items() if not entry.uses]
        if index != self._index:
            earlier = [] if self._index is None else [_digest(self._index)]
            self._ledger.index_digests = [*earlier, _digest(index)]
            self.save_ledger()
            self.out.write(self.layout.index, index)
            self._index = index
        elif unused:
            self.save_ledger()
        self.out.delete_many(unused)
        for name in unused:
            del self.entries[name]
        self._remove_empty_folders({posixpath.dirname(name) for name in unused} - {""})
        self._ledger.index_digests = [_digest(index)]
        self.save_ledger()

    def delete_staged_files(self) -> None:
        """Delete the temporary files that killed exports have left."""
        if is_in_bucket(self.out.uri):  # an upload has no name until it is whole
            return
        for folder in {posixpath.dirname(name) for name in (self.layout.index, self._ledger_path, *self.entries)}:
            with suppress(FileNotFoundError, NotADirectoryError):
                for name in os.listdir(self.uri_of(folder)):
                    staged = _STAGED.fullmatch(name)
                    if staged and self._is_export_path(posixpath.join(folder, staged["target"])):
                        self.out.delete(posixpath.join(folder, name))

    def _is_export_path(self, path: str) -> bool:
        """Tell whether a path is one that this kind of export writes."""
        return path in (self.layout.index, self._ledger_path) or bool(self.layout.names.fullmatch(path))

    def _remove_empty_folders(self, folders: Iterable[str]) -> None:
        """Remove those of the subfolders that are empty. A bucket has no folders to remove."""
        if not is_in_bucket(self.out.uri):
            for folder in folders:
                with suppress(OSError):  # it has other files
                    os.rmdir(self.uri_of(folder))

    def _read_ledger(self) -> _Ledger:
        """Read the ledger, or return an empty one if there is none. Raise if it is damaged."""
        try:
            self._stored_ledger = self.out.read(self._ledger_path)
            return _Ledger.model_validate_json(gzip.decompress(self._stored_ledger))
        except MissingError:
            return _Ledger()
        except (ValidationError, EOFError, gzip.BadGzipFile, zlib.error):
            raise UsageError(
                f"{self.uri_of(self._ledger_path)} is damaged; delete it, and {self.layout.index} is taken for the list"
            ) from None

    def _adopt_uses(self) -> None:
        """Make this store the owner of the uses that are really its own.

        Those are uses from before the store was moved or made anew, and uses without an owner, of files that only the
        folder's index lists. An owner is a store's URI with its time of creation, which is None if unknown.
        """
        uses = [use for entry in self.entries.values() for use in entry.uses if use.owner != self.owner]
        known_ids = self.catalogue.current_names(use.row["source_id"] for use in uses)
        known_paths = self.catalogue.names.get_many(use.row["source"] for use in uses if use.owner is None)
        owners = {use.owner for use in uses if use.owner}
        # A store that is still at its old place has been copied, and the two are different stores from then on.
        moved = {owner for owner in owners if self._may_be_this_store(owner) and self._has_left(owner)}

        def is_own(use: Use) -> bool:
            has_source = use.row["source_id"] in known_ids
            if use.owner is None:
                return has_source or use.row["source"] in known_paths  # a path outlasts a replaced or removed source
            if use.owner.uri == self.owner.uri:  # a store that was made anew inherits only what it has too
                return has_source or self._may_be_this_store(use.owner)
            # The same time of creation proves a move. Where that time is unknown, the store must have the source too.
            return use.owner in moved and (has_source or use.owner.created is not None)

        for entry in self.entries.values():
            entry.uses = [use._replace(owner=self.owner) if is_own(use) else use for use in entry.uses]

    def _may_be_this_store(self, owner: Owner) -> bool:
        """Tell whether an owner was created at the same time as this store, or at an unknown time."""
        return owner.created in (None, self.owner.created)

    def _has_left(self, owner: Owner) -> bool:
        """Tell whether there is no longer a store at an owner's URI. If that is out of reach, say no."""
        with suppress(StorageError):
            place = replace(self.out, uri=owner.uri)
            return not place.storage.is_folder(f"{place.uri}/log")
        return False


@contextmanager
def export_folder(store: Folder, out: Folder, layout: Layout, progress: Progress) -> Iterator[ExportFolder]:
    """Lock and open an export folder for the block, waiting for any other export into it to end."""
    check_outside_stores(out, store)
    if out.storage.find([out.uri]):
        raise UsageError(f"{out.uri} is a file; --out takes a folder")
    _read_index(out, layout)  # so that a refusal leaves no trace in the folder
    with locked(replace(out, uri=f"{out.uri}/{BOOKKEEPING}"), progress) as check_lock:
        yield ExportFolder(store, out, layout, check_lock)


def begin_replacing(folder: ExportFolder, sources: dict[str, Row]) -> None:
    """Start an export that replaces the folder's last one, or raise if that is unsafe. `publish` ends it.

    `sources` has the `source` and `source_id` of each file that it will write, by path.
    """
    check_replaceable(folder)
    check_subfolders(folder, sources)
    earlier_files = list(folder.entries)
    if folder.has_only_index:  # with no ledger, an earlier export's files can be known only by their names
        earlier_files += _files_named_by_store(folder)
    for name in earlier_files:
        folder.entries[name] = LedgerEntry()  # it has no use, so `publish` deletes it unless it is written again
    check_names_free(folder, sources)
    for name, row in sources.items():
        folder.entries[name] = LedgerEntry([Use(folder.owner, selection="", row=row)])
    folder.save_ledger()
    folder.delete_staged_files()


def check_replaceable(folder: ExportFolder) -> None:
    """Raise if the folder's last export is another store's, or the user has edited its index."""
    index = folder.uri_of(folder.layout.index)
    owners = {use.owner for entry in folder.entries.values() for use in entry.uses}
    if owners and folder.owner not in owners:
        raise UsageError(f"{index} was exported from another store; choose another folder")
    if folder.is_index_edited:
        raise UsageError(f"{index} has been changed since it was exported; move it, or choose another folder")


def check_names_free(folder: ExportFolder, names: Iterable[str]) -> None:
    """Raise if a file that the ledger does not list has one of these paths."""
    if unlisted := folder.find_unlisted(names):
        reason = f"is in the way, and no export of {folder.layout.kind} into this folder wrote it"
        raise UsageError(f"{folder.uri_of(min(unlisted))} {reason}; move it, or choose another folder")


def _files_named_by_store(folder: ExportFolder) -> list[str]:
    """Return the paths that look like this store's exports: in the layout's form, with one of its sources' ids."""
    if "id" not in folder.layout.names.groupindex:  # then a name proves nothing
        return []
    matches = list(filter(None, map(folder.layout.names.fullmatch, folder.out.paths())))
    if not matches:
        return []
    prefix_length = len(matches[0]["id"])
    sources = folder.catalogue.sources.starting_with({match["id"] for match in matches})
    known_prefixes = {source.source_id[:prefix_length] for source in sources}
    return [match.string for match in matches if match["id"] in known_prefixes]


def check_subfolders(folder: ExportFolder, names: Collection[str]) -> None:
    """Raise if any of these files would go in a subfolder that is the store, or a symlink into it."""
    store = folder.catalogue.folder.uri
    for subfolder in {posixpath.dirname(name) for name in names}:
        if f"{absolute(folder.uri_of(subfolder))}/".startswith(f"{store}/"):
            raise UsageError(f"{folder.uri_of(subfolder)} is in the store; choose another folder")


def _read_index(out: Folder, layout: Layout) -> tuple[bytes | None, dict[str, Row]]:
    """Return the index's bytes, or None if it is missing, and its rows by path. Raise if no export wrote it."""
    try:
        data = out.read(layout.index)
    except MissingError:
        return None, {}
    rows = layout.read_index(data)
    if rows is None:
        raise UsageError(
            f"{out.uri}/{layout.index} is not from an export of {layout.kind}; move it, or choose another folder"
        )
    return data, rows


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
