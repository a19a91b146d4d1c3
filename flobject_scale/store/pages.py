"""Sorted tables of any length, of which a lookup or a change costs one page.

A table is a run of Parquet pages, plus the changes that the log has recorded since they were written.
"""

import math
import threading
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import compress, islice
from types import NoneType, UnionType
from typing import Any, ClassVar, Generic, TypeVar, get_args, get_origin

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached
from pydantic import BaseModel

from flobject_scale.errors import DamagedStoreError
from flobject_scale.store import tables
from flobject_scale.store.caching import file_cache
from flobject_scale.store.folder import Blob, Folder, Outbox
from flobject_scale.store.parquet import ParquetReader

PAGE_ROWS = 4096
_CACHED_BYTES = 160 * 2**20
_CACHED_FILE_BYTES = 32 * 2**20  # so that other columns of a page take no second request
_SHORT_TABLE = 4  # pages
_HASHED_KEYS = 2**25  # at 8 bytes each
_PAGES_AT_ONCE = 32
_BATCH_ROWS = 64  # that become Python objects at a time, since a caller often stops early
_LAST_LETTER = "\U0010ffff"  # a prefix with this after it sorts behind every key that has the prefix
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}

Changes = dict[str, dict[str, Any] | None]  # rows by key; None deletes
Result = TypeVar("Result")

_key_hashes = LRUCache[str, np.ndarray](_HASHED_KEYS, getsizeof=len)  # by the page's path
_key_hashes_lock = threading.Lock()


class CatalogueRow(BaseModel, frozen=True):
    """A row of the table that `place` names. Its first field is its key."""

    place: ClassVar[str]

    @property
    def key(self) -> str:
        """The value of its first field."""
        return next(iter(self.__dict__.values()))

    def tally(self) -> Mapping[str, int]:
        """Return what it adds to its table's running totals."""
        return {}


class Page(Blob, frozen=True):
    """One Parquet file of a table, with a sorted run of its rows."""

    first: str  # its lowest key

    def __hash__(self) -> int:
        return hash(self.path)

    @cached_property
    def spare(self) -> Blob:
        """A second copy, because the records that a page was made from do not outlast it."""
        return Blob(path=f"catalogue/spare/{self.path.rpartition('/')[2]}", size=self.size, sha256=self.sha256)


class Paged(BaseModel, frozen=True):
    """What the log knows of a table."""

    pages: tuple[Page, ...] = ()
    changes: Changes = {}
    totals: dict[str, int] = {}


AnyRow = TypeVar("AnyRow", bound=CatalogueRow)


class PagedTable(Generic[AnyRow]):
    """One table of the catalogue. A lookup reads only the pages that it needs, and applies the log's changes."""

    def __init__(self, folder: Folder, kind: type[AnyRow], paged: Paged) -> None:
        self._folder = folder
        self._kind = kind
        self._paged = paged
        self._schema = _schema_of(kind)
        self._key = self._schema.names[0]

    def total(self, name: str = "rows") -> int:
        """Return the number of rows, or another running total that the rows' `tally` names. It reads nothing."""
        return self._paged.totals.get(name, 0)

    def get(self, key: str) -> AnyRow | None:
        return self.get_many([key]).get(key)

    def get_many(self, keys: Iterable[str]) -> dict[str, AnyRow]:
        """Return the rows that have these keys, by key. An unknown key is left out."""
        keys = set(keys)
        changes = self._paged.changes
        changed = [changes[key] for key in keys if key in changes]
        rows = [self._kind.model_validate(row) for row in changed if row]
        for part in self.select(key for key in keys if key not in changes):
            rows += self.rows_in(part)
        return {row.key: row for row in rows}

    def select(self, keys: Iterable[str], columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the rows that have these keys, a page at a time and in no order. `columns` must include the key.

        A key with a pending change in the log is answered from that, and not from its page.
        """
        keys_by_page = defaultdict(list)
        changed_rows = []
        for key in set(keys):
            if key not in self._paged.changes:
                keys_by_page[self._page_of(key)].append(key)
            elif row := self._paged.changes[key]:  # None if the row has been deleted
                changed_rows.append(row)
        if changed_rows:
            yield self._as_arrow(changed_rows, columns)
        if not self._paged.pages:
            return

        def rows_in_page(number: int) -> pa.Table:
            page = self._stored_page(number, columns)
            return page.filter(pc.is_in(page[self._key], pa.array(keys_by_page[number])))

        yield from self._map_pages(rows_in_page, keys_by_page, first_batch=_PAGES_AT_ONCE)

    def get_existing(self, keys: Iterable[str]) -> dict[str, AnyRow]:
        """Like `get_many`, for keys of which most are new. Hashes of the pages' keys rule those out.

        A run's new keys fall all over a table, so each of its commits would otherwise read every page.
        """
        changed = []
        keys_by_page = defaultdict(list)
        for key in keys:
            if key in self._paged.changes:
                changed.append(key)
            elif self._paged.pages:
                keys_by_page[self._page_of(key)].append(key)
        pages = {number: self._paged.pages[number] for number in keys_by_page}
        unseen = [page for page in pages.values() if page.path not in _key_hashes]
        self._folder.map_reads(self._hashes_in, unseen)
        possible = list[str]()
        for number, wanted in keys_by_page.items():
            stored = self._hashes_in(pages[number])
            hashes = _hashes_of(wanted)
            possible += compress(wanted, stored[np.searchsorted(stored[:-1], hashes)] == hashes)
        return self.get_many([*changed, *possible])

    def _hashes_in(self, page: Page) -> np.ndarray:
        """Return the sorted hashes of a page's keys."""
        with _key_hashes_lock:
            hashes = _key_hashes.get(page.path)
        return _remember_keys(page, _read_page(self._folder, page, (self._key,))[0]) if hashes is None else hashes

    def _map_pages(
        self, function: Callable[[int], Result], numbers: Iterable[int], first_batch: int = 1
    ) -> Iterator[Result]:
        """Map a function that reads a page over some pages' numbers, in order.

        They go in batches that double in size, so a caller that stops early has not paid for many more.
        """
        numbers = iter(numbers)
        size = first_batch
        while batch := list(islice(numbers, size)):
            yield from self._folder.map_reads(function, batch)
            size = min(2 * size, _PAGES_AT_ONCE)

    def read_ahead(self, keys: Iterable[str] | None = None) -> None:
        """Fetch the pages that have these keys, for lookups that will follow. With None, those of a short table."""
        if keys is None:
            keys = self._first_keys if self._page_count <= _SHORT_TABLE else ()
        numbers = set(map(self._page_of, keys)) if self._paged.pages else ()
        self._folder.map_reads(lambda number: self._stored_page(number, [self._key]), numbers)

    def starting_with(self, prefixes: Collection[str]) -> Iterator[AnyRow]:
        """Yield the rows whose keys start with any of these prefixes, which are all of one length."""
        by_page = defaultdict(list)
        for prefix in prefixes:
            for number in self._pages_with(prefix):
                by_page[number].append(prefix)
        pages = self._map_pages(lambda number: self._current_page(number, None), by_page, _PAGES_AT_ONCE)
        for page, wanted in zip(pages, by_page.values(), strict=True):
            starts = pc.utf8_slice_codeunits(page[self._key], 0, len(wanted[0]))
            yield from self.rows_in(page.filter(pc.is_in(starts, pa.array(wanted))))

    def scan(self, prefix: str = "", columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the rows whose keys have a prefix, in order and a page at a time. `columns` starts with the key."""
        for page in self._map_pages(lambda number: self._current_page(number, columns), self._pages_with(prefix)):
            yield page.filter(pc.starts_with(page[self._key], prefix)) if prefix else page

    def rows(self, start: str = "") -> Iterator[AnyRow]:
        """Yield the rows from a key on, in order."""
        numbers = range(self._page_of(start), self._page_count)
        for page in self._map_pages(lambda number: self._current_page(number, None), numbers):
            for batch in page.filter(pc.greater_equal(page[self._key], start)).to_batches(_BATCH_ROWS):
                yield from self.rows_in(batch)

    def where(self, condition: pc.Expression) -> list[AnyRow]:
        """Return the rows that pass a condition. It reads the whole table."""
        return [row for page in self.scan() for row in self.rows_in(page.filter(condition))]

    def backwards(self) -> Iterator[AnyRow]:
        """Yield all rows, from the highest key down."""
        for number in reversed(range(self._page_count)):
            for batch in reversed(self._current_page(number, None).to_batches(_BATCH_ROWS)):
                yield from reversed(self.rows_in(batch))

    def rows_in(self, part: pa.Table | pa.RecordBatch) -> list[AnyRow]:
        """Convert Arrow rows that have all of the table's columns to objects of its class."""
        return list(map(self._kind.model_validate, part.to_pylist(maps_as_pydicts="strict")))

    def difference(self, new: Mapping[str, AnyRow | None]) -> tuple[Changes, dict[str, int], list[AnyRow]]:
        """Compare wanted rows, by key, with the stored ones. None stands for a deletion.

        Returns the changes that make a difference, the table's totals after them, and the rows that they replace.
        """
        stored = self.get_existing(new)
        changes = Changes()
        totals = defaultdict(int, self._paged.totals)
        replaced = []
        for key, row in new.items():
            old = stored.get(key)
            if row is old or (old and row == old):
                continue
            changes[key] = row.model_dump(mode="json") if row else None
            if row:
                _add_to(totals, row, 1)
            if old:
                _add_to(totals, old, -1)
                replaced.append(old)
        return changes, {name: count for name, count in totals.items() if count}, replaced

    def write_pages(self, outbox: Outbox) -> tuple[Page, ...]:
        """Rewrite the pages that have pending changes, and return all of the table's pages.

        A page that has grown too long is split evenly, and one that has become empty is dropped.
        """
        changed_pages = [number for number in range(self._page_count) if self._changed_keys_in(number)]
        rewritten = self._map_pages(partial(self._rewrite_page, outbox), changed_pages, _PAGES_AT_ONCE)
        successors = dict(zip(changed_pages, rewritten, strict=True))
        pages = list[Page]()
        for number in range(self._page_count):
            pages += successors.get(number, self._paged.pages[number : number + 1])  # the table may have no page yet
        pa.default_memory_pool().release_unused()  # each thread's heap would keep its pages' memory
        return tuple(pages)

    def _rewrite_page(self, outbox: Outbox, number: int) -> list[Page]:
        """Write a page with its pending changes, as so many pages as it now needs."""
        rows = self._current_page(number, None)
        if not len(rows):
            return []
        step = math.ceil(len(rows) / math.ceil(len(rows) / PAGE_ROWS))
        return [self._write_page(outbox, rows.slice(start, step)) for start in range(0, len(rows), step)]

    def _write_page(self, outbox: Outbox, rows: pa.Table) -> Page:
        """Write sorted rows as one page, with a spare copy from which a damaged page can be restored."""
        data = tables.encoded(rows, row_group=None)
        file = outbox.put(self._kind.place, "parquet", data)
        page = Page(path=file.path, size=file.size, sha256=file.sha256, first=rows[self._key][0].as_py())
        outbox.folder.write(page.spare.path, data)
        _remember_keys(page, rows[self._key])
        return page

    @property
    def _page_count(self) -> int:
        """The number of pages. A table with none counts as one empty page, in which all changes fall."""
        return max(len(self._paged.pages), 1)

    def _page_of(self, key: str) -> int:
        """Return the number of the page in which a key is, or would be."""
        return max(bisect_right(self._first_keys, key) - 1, 0)

    def _pages_with(self, prefix: str) -> range:
        """Return the numbers of the pages that may have keys with a prefix."""
        return range(self._page_of(prefix), self._page_of(prefix + _LAST_LETTER) + 1)

    @cached_property
    def _first_keys(self) -> list[str]:
        return [page.first for page in self._paged.pages]

    @cached_property
    def _changed_keys(self) -> list[str]:
        """The keys that have pending changes in the log, in order."""
        return sorted(self._paged.changes)

    def _changed_keys_in(self, number: int) -> list[str]:
        """Return the keys with pending changes that fall within a page, in order."""
        start = bisect_left(self._changed_keys, number, key=self._page_of)
        stop = bisect_left(self._changed_keys, number + 1, key=self._page_of)
        return self._changed_keys[start:stop]

    def _current_page(self, number: int, columns: Sequence[str] | None) -> pa.Table:
        """Return a page's rows in order, with the pending changes that fall within it applied.

        Pending changes are those that the log has recorded since the page was written. None deletes a row.
        """
        page = self._stored_page(number, columns) if self._paged.pages else self._as_arrow([], columns)
        changed_keys = self._changed_keys_in(number)
        if not changed_keys:
            return page
        changes = [self._paged.changes[key] for key in changed_keys]
        new = self._as_arrow([row for row in changes if row], columns)
        kept = page.filter(pc.invert(pc.is_in(page[self._key], pa.array(changed_keys))))
        return pa.concat_tables([kept, new]).sort_by(self._key)

    def _stored_page(self, number: int, columns: Sequence[str] | None) -> pa.Table:
        """Return a page as its file has it. A column that the file lacks is all null."""
        names = tuple(columns or self._schema.names)
        page = _read_page(self._folder, self._paged.pages[number], names)
        if page.num_columns < len(names):
            return pa.concat_tables([self._as_arrow([], names), page], promote_options="default")
        return page

    def _as_arrow(self, rows: list[dict[str, Any]], columns: Sequence[str] | None) -> pa.Table:
        """Convert rows as the log has them to an Arrow table with those columns, or with all."""
        return pa.Table.from_pylist(rows, pa.schema(map(self._schema.field, columns or self._schema.names)))


def _add_to(totals: dict[str, int], row: CatalogueRow, sign: int) -> None:
    """Add a row to its table's running totals, or with a sign of -1 take it out."""
    totals["rows"] += sign
    for name, count in row.tally().items():
        totals[name] += sign * count


def _hashes_of(keys: list[str]) -> np.ndarray:
    return np.fromiter(map(hash, keys), np.int64, len(keys))


def _remember_keys(page: Page, keys: pa.ChunkedArray) -> np.ndarray:
    """Keep and return the sorted hashes of a page's keys."""
    hashes = np.sort(_hashes_of(keys.to_pylist()))
    with _key_hashes_lock:
        _key_hashes[page.path] = hashes
    return hashes


@cached(LRUCache(_CACHED_BYTES, getsizeof=pa.Table.get_total_buffer_size), lock=threading.Lock())
def _read_page(folder: Folder, page: Page, columns: tuple[str, ...]) -> pa.Table:
    """Read some columns of a page."""
    return ParquetReader.of(_fetch_page(folder, page)).read(columns).replace_schema_metadata()


@cached(file_cache(_CACHED_FILE_BYTES, len), condition=threading.Condition())
def _fetch_page(folder: Folder, page: Page) -> bytes:
    """Return a page's file, or its spare copy if it is damaged."""
    for copy in (page, page.spare):
        with suppress(DamagedStoreError):
            return folder.fetch(copy)
    raise DamagedStoreError(f"{folder.uri}/{page.path} and its spare are damaged; restore one from a copy of the store")


@cache
def _schema_of(model: type[BaseModel]) -> pa.Schema:
    """Return the Arrow schema that has a column for each field of a model."""
    return pa.schema((name, _arrow_type(field.annotation)) for name, field in model.model_fields.items())


def _arrow_type(annotation: Any) -> pa.DataType:
    """Return the Arrow type for a field's annotation. An optional field has its inner type, and a model is a struct."""
    origin = get_origin(annotation)
    arguments = [argument for argument in get_args(annotation) if argument is not NoneType]
    if origin is UnionType:
        return _arrow_type(arguments[0])
    if origin is tuple:
        return pa.list_(pa.field("element", _arrow_type(arguments[0])))
    if origin is dict:
        return pa.map_(*map(_arrow_type, arguments))
    if origin:  # a Literal
        return pa.string()
    return _TYPES.get(annotation) or pa.struct(_schema_of(annotation))
