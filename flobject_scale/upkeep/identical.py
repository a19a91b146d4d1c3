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
        stored_key = _source_key(catalogue, source, access) if source else row.removed_content
        keys[name] = stored_key or keys.get(name, "")
    return {name: key for name, key in keys.items() if key}


def names_with(catalogue: Catalogue, keys: set[str], pairs: Sequence[Name], access: Access) -> dict[str, str]:
    """Return the names of sources, and of pairs' second images, that have any of these contents, each with its key."""
    names = dict(_partners_with(keys, pairs, access))
    for source, key in _sources_with(catalogue, keys, access):
        names |= dict.fromkeys(source.names, key)
    return names


def _source_key(catalogue: Catalogue, source: Source, access: Access) -> str:
    """Return the best content key to be had for a source's file, or for a pair's first image, or else "".

    That is the stored key if it is whole, or else a hash of the file if that is unchanged. Failing both, it is the
    partial key joined with the source's sampled hash (`spots`).
    """
    key = first_file(source.content)
    if is_whole(key):
        return key
    if source.frames and (file := catalogue.unchanged_file(source, access)):
        with suppress(StorageError):
            return whole_key(file, access)
    return sampled_key(key, source.spots) if source.spots else ""


def _partner_key(row: Name, access: Access) -> str:
    """Return the whole key of a pair's second image, from the row or by hashing the unchanged file, or else ""."""
    key = second_file(row.content)
    if is_whole(key):
        return key
    if file := _unchanged_partner(row, access):
        with suppress(StorageError):
            return whole_key(file, access)
    return ""


def _sources_with(catalogue: Catalogue, keys: set[str], access: Access) -> Iterator[tuple[Source, str]]:
    """Yield each source whose file, or first image, has one of the content keys, together with that key.

    A source of the right size whose stored key is partial is judged by reading its file.
    """
    by_size = _by_size(keys)
    candidate_ids = []
    for row in catalogue.contents.starting_with({size_prefix(size) for size in by_size}):
        key = first_file(row.digests)
        if key in keys or not is_whole(key):
            candidate_ids.append(row.source_id)
    for source in catalogue.sources.get_many(candidate_ids).values():
        key = first_file(source.content)
        if not is_whole(key):
            key = _key_among(by_size, catalogue.unchanged_file(source, access), access)
        if key:
            yield source, key


def _partners_with(keys: set[str], pairs: Sequence[Name], access: Access) -> Iterator[tuple[str, str]]:
    """Yield the name and key of each pair's second image that has one of the keys.

    If its stored key is not whole, and it has the size of one of the keys, its file is read to compare.
    """
    by_size = _by_size(keys)
    for row in pairs:
        key = second_file(row.content)
        size = _partner_version(row).partition("-")[0]  # a version starts with the file's size
        if not is_whole(key) and size and int(size) in by_size:
            key = _key_among(by_size, _unchanged_partner(row, access), access)
        if key in keys:
            yield row.partner, key


def _by_size(keys: set[str]) -> dict[int, list[str]]:
    """Group content keys by the file size that they give."""
    by_size: dict[int, list[str]] = {}
    for key in keys:
        by_size.setdefault(size_in(key), []).append(key)
    return by_size


def _key_among(by_size: Mapping[int, list[str]], file: Info | None, access: Access) -> str:
    """Compare a file with the keys of its size, and return the one that it has, or ""."""
    if file is None:
        return ""
    with suppress(StorageError):
        for key in by_size[file.size]:
            if compare_content(file, key, "", access) is FileState.SAME:
                return key
    return ""


def _partner_version(row: Name) -> str:
    """Return the recorded version of a pair's second image, or "" if the row is of a refused version."""
    return "" if row.refused else row.version.partition("+")[2]


def _unchanged_partner(row: Name, access: Access) -> Info | None:
    """Return a pair's second image if it still has the recorded version."""
    with suppress(StorageError):
        file = storage_for(row.partner, access).stat(row.partner)
        if file.version == _partner_version(row):
            return file
    return None
