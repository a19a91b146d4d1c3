"""Whether the file at a name is still the one that was extracted.

A file with the recorded size and times (or ETag) is trusted without being read. Any other is compared with the
source's content digest, once in a process. Everything here may be called from several threads.
"""

import threading
from enum import Enum, auto
from typing import NamedTuple

from cachetools import LRUCache, cached

from flobject_scale.errors import MissingError, StorageError, UnavailableError
from flobject_scale.files.storage import Blocks, Info, storage_for
from flobject_scale.settings import Access
from flobject_scale.store.digests import first_block_of, first_file, head_of, is_whole, read_key, read_sampled_hash
from flobject_scale.store.entries import Name, Source

_REMEMBERED_FILES = 100_000


class FileState(Enum):
    """How the file at a name compares with the one that was extracted."""

    SAME = auto()
    UNPROVEN = auto()  # it was touched, and agrees with all that is known of a source which has no whole digest
    DIFFERENT = auto()
    MISSING = auto()
    UNREACHABLE = auto()  # forbidden, still being written, or on a storage that failed


class Original(NamedTuple):
    """What is at one of a source's names now."""

    name: str
    state: FileState
    file: Info | None = None  # unless it is missing or unreachable

    @property
    def is_gone(self) -> bool:
        """Whether the name is known not to have the source's content."""
        return self.state in (FileState.MISSING, FileState.DIFFERENT)


def find_original(row: Name, source: Source, access: Access) -> Original:
    """Return the state of the file at one of a source's names. Of a pair, that is the first image."""
    try:
        file = _stat(row.name, access)
        if file is None:
            return Original(row.name, FileState.MISSING)
        return Original(row.name, _state_of(file, row, source, access), file)
    except StorageError:
        return Original(row.name, FileState.UNREACHABLE)


def _stat(uri: str, access: Access) -> Info | None:
    """Return a file's size and version, or None if it is known not to exist."""
    storage = storage_for(uri, access)
    try:
        return storage.stat(uri)
    except MissingError:
        # A server also says "missing" for a wrong bucket or endpoint, so have it confirm that the file is absent.
        if storage.absent([uri]):
            return None
        raise


def _state_of(file: Info, row: Name, source: Source, access: Access) -> FileState:
    """Tell whether a name's file is still the source's, by size, then by version and change time, then by content.

    `row` is what the store recorded of the name.
    """
    if file.size != source.size:
        return FileState.DIFFERENT
    # A pair's row joins its two files' versions with "+", and has the later of their change times. A refused row has
    # the version of an unusable file, and not of the source. A change time of 0 means that none was recorded.
    has_same_version = not row.refused and file.version == row.version.partition("+")[0]
    has_same_ctime = row.ctime in (0, file.ctime) or (bool(row.partner) and file.ctime < row.ctime)
    if has_same_version and has_same_ctime:
        return FileState.SAME
    sampled_hash = source.spots
    state = compare_content(file, first_file(source.content), sampled_hash, access)
    if state is FileState.UNPROVEN and has_same_version:  # as after a chmod, or a copy that kept the times
        return FileState.SAME
    return state


@cached(LRUCache(_REMEMBERED_FILES), condition=threading.Condition())
def compare_content(file: Info, key: str, sampled_hash: str, access: Access) -> FileState:
    """Compare a file with a content key of its size, and with a sampled hash if the key is not whole.

    Raises `StorageError` if the file cannot be read, or changes meanwhile.
    """
    state = _compare_blocks(Blocks(file, access), key, sampled_hash)
    _check_unchanged(file, access)
    return state


@cached(LRUCache(_REMEMBERED_FILES), condition=threading.Condition())
def whole_key(file: Info, access: Access) -> str:
    """Hash a whole file, and return its content key. Raises `StorageError` if it cannot be read, or changes."""
    key = read_key([Blocks(file, access)], whole=True)
    _check_unchanged(file, access)
    return key


def _check_unchanged(file: Info, access: Access) -> None:
    """Raise `UnavailableError` if a file's size, version or change time is no longer as in `file`."""
    if storage_for(file.uri, access).stat(file.uri) != file:
        raise UnavailableError(f"{file.uri} changed while it was read")


def _compare_blocks(blocks: Blocks, key: str, sampled_hash: str) -> FileState:
    """Compare a file's first block with a key, and then all of it, or its sampled hash if the key is partial.

    A file that agrees with a partial key is only `UNPROVEN`, since its other blocks may differ.
    """
    if not first_block_of(key):  # it was stored without digests
        return FileState.UNPROVEN
    if head_of(read_key([blocks], whole=False)) != head_of(key):
        return FileState.DIFFERENT
    if is_whole(key):
        return FileState.SAME if read_key([blocks], whole=True) == key else FileState.DIFFERENT
    if sampled_hash and read_sampled_hash(blocks) != sampled_hash:
        return FileState.DIFFERENT
    return FileState.UNPROVEN
