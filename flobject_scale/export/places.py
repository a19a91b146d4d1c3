"""Where an export may write: never into a store, and never over somebody else's file."""

import posixpath
import re

from flobject_scale.errors import UsageError
from flobject_scale.files.clouds import root_of
from flobject_scale.store.folder import LENGTH, Folder

_HEAD_BYTES = 2**15  # a signature may hold a source's whole path


def check_outside_stores(out: Folder, store: Folder) -> None:
    """Raise if a folder, or any folder above it, is the exporting store or another store."""
    uri = out.uri
    while uri.strip("/") and uri.startswith(root_of(out.uri)):
        if uri == store.uri or _is_store(Folder(uri, out.access)):
            raise UsageError(f"{out.uri} is in the store {uri}, which holds only its own files; choose another folder")
        uri = posixpath.dirname(uri)


def check_file(out: Folder, name: str, store: Folder, signature: bytes) -> None:
    """Raise unless a file may be written: it is in no store, and is missing, empty, or an export of the same kind.

    `signature` is a regular expression for how such an export starts.
    """
    check_outside_stores(out, store)
    uri = f"{out.uri}/{name}"
    existing = out.storage.find([uri]).get(uri)
    if existing and existing.size and not re.match(signature, out.storage.read(uri, 0, _HEAD_BYTES), re.DOTALL):
        raise UsageError(f"{uri} exists, and this command did not write it; move it, or choose another name")


def _is_store(folder: Folder) -> bool:
    """Tell whether a folder has a store's log."""
    return bool(folder.storage.find([f"{folder.uri}/{LENGTH}"])) and folder.storage.is_folder(f"{folder.uri}/log")
