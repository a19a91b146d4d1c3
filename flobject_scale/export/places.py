"""Where an export may write: never into a store, and never over somebody else's file."""

import posixpath
import re

from flobject_scale.errors import UsageError
from flobject_scale.files.storage import S3_SCHEME
from flobject_scale.store.folder import LENGTH, Folder

_HEAD_BYTES = 2**15  # a signature may hold a source's whole path


def check_outside_stores(out: Folder, store: Folder) -> None:
    """Refuse a folder that lies in the exporting store, or in any other."""
    uri = out.uri
    while uri.removeprefix(S3_SCHEME).strip("/") and uri != S3_SCHEME.rstrip("/"):
        if uri == store.uri or _is_store(Folder(uri, out.access)):
            raise UsageError(f"{out.uri} is in the store {uri}, which holds only its own files; choose another folder")
        uri = posixpath.dirname(uri)


def check_file(out: Folder, name: str, store: Folder, signature: bytes) -> None:
    """Refuse a single file's place unless it is free, empty, or has an earlier export of the same kind.

    `signature` is a regular expression for how such an export starts.
    """
    check_outside_stores(out, store)
    uri = f"{out.uri}/{name}"
    existing = out.storage.find([uri]).get(uri)
    if existing and existing.size and not re.match(signature, out.storage.read(uri, 0, _HEAD_BYTES), re.DOTALL):
        raise UsageError(f"{uri} exists, and this command did not write it; move it, or choose another name")


def _is_store(folder: Folder) -> bool:
    return bool(folder.storage.find([f"{folder.uri}/{LENGTH}"])) and folder.storage.is_folder(f"{folder.uri}/log")
