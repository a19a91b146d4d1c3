"""Sorted tables of any length, of which a lookup or a change costs one page.

A table is a run of Parquet pages, plus the changes that the log has recorded since they were written.
"""

import threading
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import Any, ClassVar, Generic, TypeVar, get_args, get_origin

import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached
from pydantic import BaseModel

from flobject_scale.errors import DamagedStoreError
from flobject_scale.store import tables
from flobject_scale.store.folder import Blob, Folder, Outbox
from flobject_scale.store.parquet import ParquetReader

PAGE_ROWS = 4096
_CACHED_BYTES = 160 * 2**20
_LAST_LETTER = "\U0010ffff"
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}

Changes = dict[str, dict[str, Any] | None]  # rows by key; None deletes


class Row(BaseModel, frozen=True):
    """A row of the table that `place` names. Its first field is its key."""

    place: ClassVar[str]

    @property
    def key(self) -> str:
        return next(iter(self.__dict__.values()))

    def tally(self) -> Mapping[str, int]:
        """Return what it adds to its table's running totals."""
        return {}


class Page(Blob, frozen=True):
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


AnyRow = TypeVar("AnyRow", bound=Row)


class Table(Generic[AnyRow]):
    def __init__(self, folder: Folder, kind: type[AnyRow], paged: Paged) -> None:
        self._folder, self._kind, self._paged = folder, kind, paged
        self._schema = _schema_of(kind)
        self._key = self._schema.names[0]

    def total(self, name: str = "rows") -> int:
        return self._paged.totals.get(name, 0)

    def get(self, key: str) -> AnyRow | None:
        return self.get_many([key]).get(key)

    def get_many(self, keys: Iterable[str]) -> dict[str, AnyRow]:
        return {row.key: row for part in self.select(keys) for row in self.rows_in(part)}

    def select(self, keys: Iterable[str], columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the rows that have these keys, a page at a time."""
        stored, changed = defaultdict(list), []
        for key in set(keys):
            if key not in self._paged.changes:
                stored[self._page_of(key)].append(key)
            elif row := self._paged.changes[key]:
                changed.append(row)
        if changed:
            yield self._as_arrow(changed, columns)
        for number, wanted in stored.items() if self._paged.pages else ():
            page = self._stored(number, columns)
            yield page.filter(pc.is_in(page[self._key], pa.array(wanted)))

    def starting_with(self, prefixes: Collection[str]) -> Iterator[AnyRow]:
        """Yield the rows whose keys start with any of these prefixes, which are all of one length."""
        by_page = defaultdict(list)
        for prefix in prefixes:
            for number in range(self._page_of(prefix), self._page_of(prefix + _LAST_LETTER) + 1):
                by_page[number].append(prefix)
        for number, wanted in by_page.items():
            page = self._current(number, None)
            starts = pc.utf8_slice_codeunits(page[self._key], 0, len(wanted[0]))
            yield from self.rows_in(page.filter(pc.is_in(starts, pa.array(wanted))))

    def scan(self, prefix: str = "", columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the rows whose keys have a prefix, in order and a page at a time. `columns` starts with the key."""
        for number in range(self._page_of(prefix), self._page_of(prefix + _LAST_LETTER) + 1):
            page = self._current(number, columns)
            yield page.filter(pc.starts_with(page[self._key], prefix)) if prefix else page

    def rows(self, start: str = "") -> Iterator[AnyRow]:
        """Yield the rows from a key on, in order."""
        for number in range(self._page_of(start), max(len(self._paged.pages), 1)):
            page = self._current(number, None)
            for batch in page.filter(pc.greater_equal(page[self._key], start)).to_batches(64):
                yield from self.rows_in(batch)

    def where(self, condition: pc.Expression) -> list[AnyRow]:
        return [row for page in self.scan() for row in self.rows_in(page.filter(condition))]

    def backwards(self) -> Iterator[AnyRow]:
        for number in reversed(range(max(len(self._paged.pages), 1))):
            for batch in reversed(self._current(number, None).to_batches(64)):
                yield from reversed(self.rows_in(batch))

    def rows_in(self, part: pa.Table | pa.RecordBatch) -> list[AnyRow]:
        return list(map(self._kind.model_validate, part.to_pylist(maps_as_pydicts="strict")))

    def difference(self, new: Mapping[str, AnyRow | None]) -> tuple[Changes, dict[str, int], list[AnyRow]]:
        """Return the real changes among these, the totals after them, and the rows that they replace."""
        old, totals, changes = self.get_many(new), Counter(self._paged.totals), Changes()
        for key, row in new.items():
            if row != (before := old.get(key)):
                changes[key] = row.model_dump(mode="json") if row else None
                totals.update({"rows": 1, **row.tally()} if row else {})
                totals.subtract({"rows": 1, **before.tally()} if before else {})
        return changes, {name: count for name, count in totals.items() if count}, [old[k] for k in changes if k in old]

    def folded(self, outbox: Outbox) -> tuple[Page, ...]:
        """Write the pages that have changes again, and return the whole run of pages."""
        touched, pages = set(map(self._page_of, self._paged.changes)), list[Page]()
        for number in range(max(len(self._paged.pages), 1)):
            if number not in touched:
                pages += self._paged.pages[number : number + 1]
            elif count := len(rows := self._current(number, None)):
                step = -(-count // -(-count // PAGE_ROWS))
                pages += [self._put(outbox, rows.slice(start, step)) for start in range(0, count, step)]
        return tuple(pages)

    def _put(self, outbox: Outbox, rows: pa.Table) -> Page:
        file = outbox.put(self._kind.place, "parquet", data := tables.encoded(rows, row_group=None))
        page = Page(path=file.path, size=file.size, sha256=file.sha256, first=rows[self._key][0].as_py())
        outbox.folder.write(page.spare.path, data)
        return page

    def _page_of(self, key: str) -> int:
        return max(bisect_right(self._firsts, key) - 1, 0)

    @cached_property
    def _firsts(self) -> list[str]:
        return [page.first for page in self._paged.pages]

    @cached_property
    def _changed_keys(self) -> list[str]:
        return sorted(self._paged.changes)

    def _current(self, number: int, columns: Sequence[str] | None) -> pa.Table:
        """Return a page's rows with the changes that fall within it."""
        start, stop = (bisect_left(self._changed_keys, at, key=self._page_of) for at in (number, number + 1))
        page = self._stored(number, columns) if self._paged.pages else self._as_arrow([], columns)
        if not (keys := self._changed_keys[start:stop]):
            return page
        new = self._as_arrow([row for key in keys if (row := self._paged.changes[key])], columns)
        kept = page.filter(pc.invert(pc.is_in(page[self._key], pa.array(keys))))
        return pa.concat_tables([kept, new]).sort_by(self._key)

    def _stored(self, number: int, columns: Sequence[str] | None) -> pa.Table:
        names = tuple(columns or self._schema.names)
        page = _read(self._folder, self._paged.pages[number], names)
        if page.num_columns < len(names):  # it was written before its kind of row had them all
            return pa.concat_tables([self._as_arrow([], names), page], promote_options="default")
        return page

    def _as_arrow(self, rows: list[dict[str, Any]], columns: Sequence[str] | None) -> pa.Table:
        return pa.Table.from_pylist(rows, pa.schema(map(self._schema.field, columns or self._schema.names)))


@cached(LRUCache(_CACHED_BYTES, getsizeof=pa.Table.get_total_buffer_size), lock=threading.Lock())
def _read(folder: Folder, page: Page, columns: tuple[str, ...]) -> pa.Table:
    for copy in (page, page.spare):
        with suppress(DamagedStoreError):
            return ParquetReader.of(folder.fetch(copy)).read(columns).replace_schema_metadata()
    raise DamagedStoreError(f"{folder.uri}/{page.path} and its spare are damaged; restore one from a copy of the store")


@cache
def _schema_of(model: type[BaseModel]) -> pa.Schema:
    return pa.schema((name, _arrow_type(field.annotation)) for name, field in model.model_fields.items())


def _arrow_type(annotation: Any) -> pa.DataType:
    origin, arguments = get_origin(annotation), [each for each in get_args(annotation) if each is not NoneType]
    if origin is UnionType:
        return _arrow_type(arguments[0])
    if origin is tuple:
        return pa.list_(pa.field("element", _arrow_type(arguments[0])))
    if origin is dict:
        return pa.map_(*map(_arrow_type, arguments))
    if origin:  # a Literal
        return pa.string()
    return _TYPES.get(annotation) or pa.struct(_schema_of(annotation))
