"""Finding every name under which a store has the contents of some files. It changes nothing in the store.

Most contents are known by their digests. Where there is none, as after a key-frame pass, the file itself is hashed.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from flobject_scale.errors import StorageError
from flobject_scale.files.storage import Info, storage_for
from flobject_scale.settings import Access
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.digests import first_file, is_whole, sampled_key, second_file, size_in, size_prefix
from flobject_scale.store.entries import Name, Source
from flobject_scale.store.originals import FileState, compare_content, whole_key


def keys_of(catalogue: Catalogue, names: Collection[str], pairs: Sequence[Name], access: Access) -> dict[str, str]:
    """Return the content key of each name's file, as it was extracted. A name whose key is unknown is left out.

    `pairs` are the rows of the store's pairs, whose second images count as names too.
    """
    keys = {row.partner: _partner_key(row, access) for row in pairs if row.partner in names}
    rows = catalogue.names.get_many(names)
    sources = catalogue.sources.get_many(row.source_id for row in rows.values())
    for name, row in rows.items():
        source = sources.get(row.source_id)
        own_key = _source_key(catalogue, source, access) if source else row.removed_content
        keys[name] = own_key or keys.get(name, "")
    return {name: key for name, key in keys.items() if key}


def names_with(catalogue: Catalogue, keys: set[str], pairs: Sequence[Name], access: Access) -> dict[str, str]:
    """Return the names of sources, and of pairs' second images, that have any of these contents, each with its key."""
    found = dict(_partners_with(keys, pairs, access))
    for source, key in _sources_with(catalogue, keys, access):
        found |= dict.fromkeys(source.names, key)
    return found


def _source_key(catalogue: Catalogue, source: Source, access: Access) -> str:
    key = first_file(source.content)
    if is_whole(key):
        return key
    if source.frames and (file := catalogue.unchanged_file(source, access)):
        with suppress(StorageError):
            return whole_key(file, access)
    return sampled_key(key, source.spots) if source.spots else ""


def _partner_key(row: Name, access: Access) -> str:
    key = second_file(row.content)
    if is_whole(key):
        return key
    if file := _unchanged_partner(row, access):
        with suppress(StorageError):
            return whole_key(file, access)
    return ""


def _sources_with(catalogue: Catalogue, keys: set[str], access: Access) -> Iterator[tuple[Source, str]]:
    by_size = _by_size(keys)
    rows = catalogue.contents.starting_with({size_prefix(size) for size in by_size})
    candidates = (row for row in rows if first_file(row.digests) in keys or not is_whole(first_file(row.digests)))
    for source in catalogue.sources.get_many(row.source_id for row in candidates).values():
        key = first_file(source.content)
        if not is_whole(key):
            key = _key_among(by_size, catalogue.unchanged_file(source, access), access)
        if key:
            yield source, key


def _partners_with(keys: set[str], pairs: Sequence[Name], access: Access) -> Iterator[tuple[str, str]]:
    by_size = _by_size(keys)
    for row in pairs:
        key = second_file(row.content)
        size = _partner_version(row).partition("-")[0]
        if not is_whole(key) and size and int(size) in by_size:
            key = _key_among(by_size, _unchanged_partner(row, access), access)
        if key in keys:
            yield row.partner, key


def _by_size(keys: set[str]) -> dict[int, list[str]]:
    by_size: dict[int, list[str]] = {}
    for key in keys:
        by_size.setdefault(size_in(key), []).append(key)
    return by_size


def _key_among(by_size: Mapping[int, list[str]], file: Info | None, access: Access) -> str:
    """Return the one of some keys that a file has, or nothing."""
    if file is None:
        return ""
    with suppress(StorageError):
        for key in by_size[file.size]:
            if compare_content(file, key, "", access) is FileState.SAME:
                return key
    return ""


def _partner_version(row: Name) -> str:
    return "" if row.refused else row.version.partition("+")[2]


def _unchanged_partner(row: Name, access: Access) -> Info | None:
    with suppress(StorageError):
        file = storage_for(row.partner, access).stat(row.partner)
        if file.version == _partner_version(row):
            return file
    return None
