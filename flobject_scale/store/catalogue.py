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
    TroubledName,
    frame_id,
    serials_of,
    source_id_of,
    time_of,
)
from flobject_scale.store.folder import Blob, Folder
from flobject_scale.store.log import Record, State
from flobject_scale.store.originals import FileState, Original, find_original
from flobject_scale.store.pages import CatalogueRow, Paged, PagedTable


class Catalogue:
    """The tables of sources, names, contents and shards, as one commit left them."""

    def __init__(self, folder: Folder, state: State) -> None:
        self.folder = folder
        self.state = state
        self.sources = self.table(Source)
        self.names = self.table(Name)
        self.troubles = self.table(TroubledName)
        self.contents = self.table(Content)
        self.shards = self.table(Shard)

    def table(self, kind: Any) -> PagedTable:
        """Return the table whose rows are of that class."""
        return PagedTable(self.folder, kind, self.state.tables.get(kind.place, Paged()))

    def record_of(self, put: Iterable[CatalogueRow], delete: Iterable[CatalogueRow]) -> tuple[Record, set[str]]:
        """Return the log record that puts and deletes some rows, and the paths of the shards' files that it frees.

        A key that is both put and deleted is put.
        """
        record = Record()
        freed = set[str]()
        for kind, rows in _rows_by_table(put, delete).items():
            changes, totals, replaced = self.table(kind).difference(rows)
            if changes:
                record.rows[kind.place] = changes
                record.totals[kind.place] = totals
            if kind is Shard:
                freed = {path for shard in replaced for path in shard.files}
                freed -= {path for shard in rows.values() if shard for path in shard.files}
        return record, freed

    def with_names(self, sources: Iterable[Source], new: Iterable[Name] = ()) -> list[CatalogueRow]:
        """Return the rows to put for changed sources: themselves, and `names_of` them."""
        sources = list(sources)
        return [*sources, *self.names_of(sources, new)]

    def names_of(self, sources: Sequence[Source], new: Iterable[Name] = ()) -> list[Name]:
        """Return the rows of changed sources' names, which repeat some of their fields.

        A row in `new` is used in place of the stored row of that name.
        """
        rows = {row.name: row for row in new}
        rows |= self.names.get_many(name for source in sources for name in source.names if name not in rows)
        return [rows[name].with_source(source) for source in sources for name in source.names]

    def contents_of(self, sources: Collection[Source]) -> tuple[list[Content], list[Content]]:
        """Return the rows of the contents table to put, and those to delete, when these sources are committed.

        Only a source that is new, or whose content key has changed, needs a row. It is a twin if its key is taken.
        """
        stored = self.sources.get_existing(source.source_id for source in sources)
        changed = []
        outdated = []
        for source in sources:
            old = stored.get(source.source_id)
            if old is None or old.content != source.content:
                changed.append(source)
                if old:
                    outdated.append(old)
        taken_keys = set(self.contents.get_existing(source.content for source in changed))
        new_rows = []
        for source in changed:
            new_rows.append(Content.of(source, is_twin=source.content in taken_keys))
            taken_keys.add(source.content)
        return new_rows, self.content_rows(outdated)

    def content_rows(self, sources: Iterable[Source]) -> list[Content]:
        """Return the rows of the contents table that point at these sources, whether as twins or not."""
        possible = [Content.of(source, is_twin=is_twin) for source in sources for is_twin in (False, True)]
        stored = self.contents.get_many(row.content for row in possible)
        return [row for row in possible if stored.get(row.content) == row]

    def source_ids_by_content(self, prefixes: Iterable[str]) -> dict[str, list[str]]:
        """Return the source ids under each content key that starts with one of the prefixes.

        Twins share a key, so there may be several. A content that was removed has the id "".
        """
        ids_by_key = defaultdict(list)
        by_length = sorted(set(prefixes) - {""}, key=len)
        for _, of_one_length in groupby(by_length, len):  # `starting_with` takes prefixes of one length
            for row in self.contents.starting_with(list(of_one_length)):
                ids_by_key[row.digests].append(row.source_id)
        return {key: list(dict.fromkeys(ids)) for key, ids in ids_by_key.items()}

    def files(self) -> Iterator[Blob]:
        """Yield every file that the store lists."""
        yield from self.state.listed().values()
        for shard in self.shards.rows():
            yield from shard.files.values()

    def total(self, count: str) -> int:
        """Return a sum over all shards, such as "frames" or "bytes". `Shard.tally` has the names."""
        return self.shards.total(count)

    def read_ahead(self, source_ids: Collection[str]) -> None:
        """Fetch at once the pages that lookups of these sources and their frames will need, as far as that is known."""
        reads = [lambda: self.sources.read_ahead(source_ids), self.shards.read_ahead]
        self.folder.map_reads(lambda read: read(), reads)

    def current_names(self, source_ids: Iterable[str]) -> dict[str, str]:
        """Return the name that results show for each source, by id. An unknown id is left out."""
        names: dict[str, str] = {}
        for page in self.sources.select(source_ids, ["source_id", "source"]):
            names.update(zip(page["source_id"].to_pylist(), page["source"].to_pylist(), strict=True))
        return names

    def with_key_frames_only(self, source_ids: Iterable[str]) -> set[str]:
        """Return those of the ids whose sources have only their key frames extracted."""
        if not self.sources.total("approximate"):
            return set()
        chosen = set()
        for page in self.sources.select(source_ids, ["source_id", "key_frames_only"]):
            chosen.update(page["source_id"].filter(page["key_frames_only"]).to_pylist())
        return chosen

    def names_below(self, prefix: str) -> Iterator[str]:
        """Yield the stored names that start with a prefix, in order."""
        for page in self.names.scan(prefix, ["name"]):
            yield from page["name"].to_pylist()

    def matching(self, patterns: Sequence[str], more: Callable[[str], Iterable[str]] = lambda _: ()) -> set[str]:
        """Return the names that files, folders or globs mean. `more` gives further names that have a prefix."""
        return matching_names(
            patterns, lambda prefix: [*self.names_below(prefix), *more(prefix)], "source of this store"
        )

    def source_ids(self, names: Iterable[str]) -> set[str]:
        """Return the ids of the sources that have any of these names."""
        ids = set()
        for page in self.names.select(names, ["name", "source_id"]):
            ids.update(page["source_id"].to_pylist())
        return ids - {""}

    def chosen_sources(self, patterns: Sequence[str]) -> Iterable[Source]:
        """Return the sources that the patterns mean, or all of them if there are no patterns."""
        if not patterns:
            return self.sources.rows()
        return self.sources.get_many(self.source_ids(self.matching(patterns))).values()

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
        """Yield the shards that have any serial from `start` up to, but not including, `stop`."""
        return takewhile(lambda shard: shard.first < stop, self.shards.rows(Shard.key_of(start)))

    def shards_at(self, serials: Iterable[int]) -> list[Shard]:
        """Return the shards that have these serials, in order. A merged shard comes once."""
        shards: list[Shard] = []
        for serial in sorted(serials):
            covered_until = shards[-1].span[1] if shards else 0
            if serial >= covered_until:
                shards += self.shards_in(serial, serial + 1)
        return shards

    def shards_of(self, sources: Iterable[Source]) -> list[Shard]:
        """Return the shards that have frames of these sources, in order."""
        return self.shards_at(serials_of(sources))

    def rows_of(self, sources: Collection[Source], columns: Sequence[str]) -> Iterator[tuple[Shard, pa.Table]]:
        """Yield each shard of the sources with a table of their frames: `frame_id`, the columns, and `row`.

        `row` is the frame's position in the shard.
        """
        wanted = pa.array([source.source_id for source in sources], pa.string())
        for shard in self.shards_of(sources):
            rows = np.flatnonzero(tables.is_of(tables.read_columns(self.folder, shard.file, ["frame_id"]), wanted))
            table = pa.concat_tables(tables.read_rows(self.folder, shard.file, ["frame_id", *columns], rows))
            yield shard, table.append_column("row", [rows])

    def frames(self, frame_ids: Sequence[str], columns: Sequence[str]) -> list[dict[str, Any]]:
        """Return some columns of the frames table for each id. Raises `NotFoundError` for an unknown one."""
        sources = self.sources.get_many(map(source_id_of, frame_ids))
        serials = []
        for wanted_id in frame_ids:
            source = sources.get(source_id_of(wanted_id))
            serials.append(source.serial_at(time_of(wanted_id)) if source else -1)
        shards = self.shards_at(set(serials))

        def row_of(wanted: tuple[str, int]) -> dict[str, Any]:
            wanted_id, serial = wanted
            shard = next((shard for shard in shards if serial in range(*shard.span)), None)
            row = tables.find_frame(self.folder, shard.file, wanted_id, tuple(columns)) if shard else None
            if not row:
                raise NotFoundError("this store has no such frame; its source may have been changed or removed")
            return row

        return self.folder.map_reads(row_of, zip(frame_ids, serials, strict=True))

    def frames_between(self, source: Source, start: float, end: float, columns: Sequence[str]) -> list[dict[str, Any]]:
        """Return a source's rows of the frames table from one time to another, both included, in order."""
        start = max(start, 0)
        end = max(end, 0)
        pieces = range(source.piece_at(start), source.piece_at(end) + 1)
        serials = {receipt.serial for receipt in source.receipts if receipt.frames and receipt.piece in pieces}
        first_id = frame_id(source.source_id, start)
        last_id = frame_id(source.source_id, end)
        rows = []
        for shard in self.shards_at(serials):
            rows += tables.frames_between(self.folder, shard.file, first_id, last_id, tuple(columns))
        return sorted(rows, key=lambda row: row["frame_id"])

    def paired_names(self) -> list[Name]:
        """Return the rows of the names that are the first image of a pair."""
        return self.names.where(pc.field("partner") != "") if self.names.total("paired") else []


def _rows_by_table(
    put: Iterable[CatalogueRow], delete: Iterable[CatalogueRow]
) -> dict[type[CatalogueRow], dict[str, Any]]:
    """Sort rows to put and to delete by their class, and then by key. A row to delete becomes None.

    The troubles table holds a copy of each name that is not simply done, so a change to a name is made there too.
    """
    wanted: dict[type[CatalogueRow], dict[str, Any]] = defaultdict(dict)
    for row in delete:
        wanted[type(row)][row.key] = None
        if isinstance(row, Name):
            wanted[TroubledName][row.key] = None
    for row in put:
        wanted[type(row)][row.key] = row
        if isinstance(row, Name):
            is_trouble = row.outcome != "done" or row.gone
            wanted[TroubledName][row.key] = TroubledName(**dict(row)) if is_trouble else None
    return wanted
