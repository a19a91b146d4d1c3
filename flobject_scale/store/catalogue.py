"""A store's tables at one commit, and the lookups that go through them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.errors import NotFoundError
from flobject_scale.files.naming import matching_names
from flobject_scale.files.storage import Info
from flobject_scale.settings import Access
from flobject_scale.store import tables
from flobject_scale.store.entries import (
    Content,
    Name,
    Shard,
    Source,
    Trouble,
    frame_id,
    serials_of,
    source_id_of,
    time_of,
)
from flobject_scale.store.folder import Blob, Folder
from flobject_scale.store.log import Record, State
from flobject_scale.store.originals import FileState, Original, find_original
from flobject_scale.store.pages import Paged, Row, Table


class Catalogue:
    def __init__(self, folder: Folder, state: State) -> None:
        self.folder, self.state = folder, state
        self.sources, self.names, self.troubles = self.table(Source), self.table(Name), self.table(Trouble)
        self.contents, self.shards = self.table(Content), self.table(Shard)

    def table(self, kind: Any) -> Table:
        return Table(self.folder, kind, self.state.tables.get(kind.place, Paged()))

    def record_of(self, put: Iterable[Row], delete: Iterable[Row]) -> tuple[Record, set[str]]:
        """Return the record of a change to the tables, in which `put` wins, and the paths that it frees."""
        wanted: dict[type[Row], dict[str, Any]] = defaultdict(dict)
        for row, is_kept in (*((row, False) for row in delete), *((row, True) for row in put)):
            wanted[type(row)][row.key] = row if is_kept else None
            if isinstance(row, Name):
                is_trouble = is_kept and (row.outcome != "done" or row.gone)
                wanted[Trouble][row.key] = Trouble(**dict(row)) if is_trouble else None
        record, freed = Record(), set[str]()
        for kind, rows in wanted.items():
            changes, totals, replaced = self.table(kind).difference(rows)
            if changes:
                record.rows[kind.place], record.totals[kind.place] = changes, totals
            if kind is Shard:
                freed = {path for shard in replaced for path in shard.files}
                freed -= {path for shard in rows.values() if shard for path in shard.files}
        return record, freed

    def with_names(self, sources: Iterable[Source], new: Iterable[Name] = ()) -> list[Row]:
        """Return sources along with their names' rows, brought up to date. `new` rows replace stored ones."""
        sources, given = list(sources), {row.name: row for row in new}
        names = self.names.get_many(name for source in sources for name in source.names if name not in given) | given
        return [*sources, *(names[name].of(source) for source in sources for name in source.names)]

    def contents_of(self, sources: Collection[Source]) -> tuple[list[Content], list[Content]]:
        """Return the rows to put and to delete for the sources that are new, or whose keys have become whole."""
        before = self.sources.get_many(source.source_id for source in sources)
        keyed = [s for s in sources if s.source_id not in before or s.content != before[s.source_id].content]
        taken, new = set(self.contents.get_many(source.content for source in keyed)), []
        for source in keyed:
            new.append(Content.of(source, is_twin=source.content in taken))
            taken.add(source.content)
        return new, self.content_rows(before[s.source_id] for s in keyed if s.source_id in before)

    def content_rows(self, sources: Iterable[Source]) -> list[Content]:
        """Return the stored rows by which these sources are found."""
        possible = [Content.of(source, is_twin=is_twin) for source in sources for is_twin in (False, True)]
        stored = self.contents.get_many(row.content for row in possible)
        return [row for row in possible if stored.get(row.content) == row]

    def source_ids_by_content(self, keys: Iterable[str]) -> dict[str, list[str]]:
        """Return the ids of the sources that have each content, by each key that starts with one of these."""
        holders = defaultdict(list)
        for _, alike in groupby(sorted(set(keys) - {""}, key=len), len):
            for row in self.contents.starting_with(list(alike)):
                holders[row.digests].append(row.source_id)
        return {key: list(dict.fromkeys(ids)) for key, ids in holders.items()}

    def files(self) -> Iterator[Blob]:
        """Yield every file that the store lists."""
        yield from self.state.listed().values()
        for shard in self.shards.rows():
            yield from shard.files.values()

    def total(self, count: str) -> int:
        return self.shards.total(count)

    def current_names(self, source_ids: Iterable[str]) -> dict[str, str]:
        parts = self.sources.select(source_ids, ["source_id", "source"])
        return {key: name for part in parts for key, name in zip(*part.to_pydict().values(), strict=True)}

    def with_key_frames_only(self, source_ids: Iterable[str]) -> set[str]:
        wanted = source_ids if self.sources.total("approximate") else ()
        parts = self.sources.select(wanted, ["source_id", "key_frames_only"])
        return {key for part in parts for key in part[0].filter(part[1]).to_pylist()}

    def names_below(self, prefix: str) -> Iterator[str]:
        return (name for part in self.names.scan(prefix, ["name"]) for name in part[0].to_pylist())

    def matching(self, patterns: Sequence[str], more: Callable[[str], Iterable[str]] = lambda _: ()) -> set[str]:
        """Return the names that files, folders or globs mean. `more` gives further names that have a prefix."""
        return matching_names(
            patterns, lambda prefix: [*self.names_below(prefix), *more(prefix)], "source of this store"
        )

    def source_ids(self, names: Iterable[str]) -> set[str]:
        return {each for part in self.names.select(names, ["name", "source_id"]) for each in part[1].to_pylist()} - {""}

    def chosen_sources(self, patterns: Sequence[str]) -> Iterable[Source]:
        """Return the sources that the patterns mean, or all of them if there are none."""
        return (
            self.sources.get_many(self.source_ids(self.matching(patterns))).values()
            if patterns
            else self.sources.rows()
        )

    def originals(self, source: Source, access: Access) -> Iterator[Original]:
        """Yield what is at each of a source's names now. A file is read only if it was touched since its last run."""
        rows = self.names.get_many(source.names)
        return (find_original(rows[name], source, access) for name in source.names if name in rows)

    def unchanged_file(self, source: Source, access: Access) -> Info | None:
        """Return the file at the first of a source's names that still has the bytes which were extracted."""
        originals = self.originals(source, access)
        return next((original.file for original in originals if original.state is FileState.SAME), None)

    def is_gone(self, source: Source, access: Access) -> bool:
        """Tell whether every name of a source is known to have no file, or other content. An error proves neither."""
        return all(original.is_gone for original in self.originals(source, access))

    def shards_in(self, start: int, stop: int) -> Iterator[Shard]:
        return takewhile(lambda shard: shard.first < stop, self.shards.rows(Shard.key_of(start)))

    def shards_at(self, serials: Iterable[int]) -> list[Shard]:
        found: list[Shard] = []
        for serial in sorted(serials):
            if serial >= (found[-1].span[1] if found else 0):
                found += self.shards_in(serial, serial + 1)
        return found

    def shards_of(self, sources: Iterable[Source]) -> list[Shard]:
        return self.shards_at(serials_of(sources))

    def rows_of(self, sources: Collection[Source], columns: Sequence[str]) -> Iterator[tuple[Shard, pa.Table]]:
        """Yield each shard with the sources' frames in it: `frame_id`, the columns, and each one's `row` there."""
        wanted = pa.array([source.source_id for source in sources], pa.string())
        for shard in self.shards_of(sources):
            rows = np.flatnonzero(tables.is_of(tables.read_columns(self.folder, shard.file, ["frame_id"]), wanted))
            table = pa.concat_tables(tables.read_rows(self.folder, shard.file, ["frame_id", *columns], rows))
            yield shard, table.append_column("row", [rows])

    def frames(self, frame_ids: Sequence[str], columns: Sequence[str]) -> list[dict[str, Any]]:
        """Return those frames' rows of the frames table."""
        sources = self.sources.get_many(map(source_id_of, frame_ids))
        serials = [(each := sources.get(source_id_of(key))) and each.serial_at(time_of(key)) for key in frame_ids]
        shards, found = self.shards_at({serial for serial in serials if serial is not None}), []
        for key, serial in zip(frame_ids, serials, strict=True):
            shard = next((shard for shard in shards if serial in range(*shard.span)), None)
            if not (row := shard and tables.find_frame(self.folder, shard.file, key, tuple(columns))):
                raise NotFoundError("this store has no such frame; its source may have been changed or removed")
            found.append(row)
        return found

    def frames_between(self, source: Source, start: float, end: float, columns: Sequence[str]) -> list[dict[str, Any]]:
        """Return a source's rows from one time to another, in order."""
        first, last = (source.piece_at(max(time, 0)) for time in (start, end))
        shards = self.shards_at({r.serial for r in source.receipts if r.frames and first <= r.piece <= last})
        low, high = (frame_id(source.source_id, max(time, 0)) for time in (start, end))
        rows = (
            row for shard in shards for row in tables.frames_between(self.folder, shard.file, low, high, tuple(columns))
        )
        return sorted(rows, key=lambda row: row["frame_id"])

    def paired_names(self) -> list[Name]:
        return self.names.where(pc.field("partner") != "") if self.names.total("paired") else []
