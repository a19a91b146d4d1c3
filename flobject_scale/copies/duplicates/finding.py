"""The batch stage that links each new piece of a source to the corpus, and brings the table of pairs up to date."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa

from flobject_scale.copies.duplicates.linking import links_of
from flobject_scale.copies.duplicates.updating import FRESH, update_all_pairs, update_new_pairs
from flobject_scale.copies.matching.footage import COLUMNS
from flobject_scale.encoders.encoding import stored_arrays
from flobject_scale.search.searcher import searcher_for
from flobject_scale.stages.coverage import Coverage
from flobject_scale.stages.filling import due_shards, fill
from flobject_scale.stages.table import Choice, Context, DerivedTable, Request, Result, Row, frame_ids_at
from flobject_scale.stages.work import Work, timed
from flobject_scale.store import tables
from flobject_scale.store.copy_tables import LINKS, RECIPE
from flobject_scale.store.entries import Shard, Source, source_id_of
from flobject_scale.store.folder import File, Folder

Piece = tuple[str, int]  # a source's id, and the piece's number


class Links(DerivedTable):
    stage = "duplicates"
    place = "links"
    schema = LINKS
    recipe = RECIPE
    seconds_a_frame = 0.01

    def choose(self, context: Context, request: Request) -> Choice:
        """Return the frames of each piece that is not done. One that lacked its video waits until that is at hand."""
        done, lacking = _compared_pieces(context.folder, request.current)
        groups = []
        is_complete = True
        for (source, number), rows in _pieces_in(context, request.shard).items():
            piece = source.source_id, number
            if piece in lacking and not context.catalogue.unchanged_file(source, context.settings.source):
                is_complete = False
            elif piece not in done:
                groups.append(rows)
        return Choice(groups, is_complete)

    def compute(self, context: Context, shard: Shard, rows: list[int]) -> Result:
        searcher = searcher_for(context)
        encoder, _ = searcher.opened(searcher.default_by)
        batches = zip(
            tables.read_rows(context.folder, shard.file, ["frame_id", "blank", *COLUMNS], rows),
            stored_arrays(context.folder, shard, encoder, np.array(rows)),
            strict=True,
        )
        frames = (
            frame | {"vector": vector}
            for table, arrays in batches
            for frame, vector in zip(table.to_pylist(), encoder.vectors(arrays), strict=True)
        )
        sources = context.catalogue.sources.get_many(map(source_id_of, frame_ids_at(context.folder, shard, rows)))
        links = []
        for (key, number), own in groupby(frames, partial(_piece_of, sources)):
            links += [link | {"a_id": key, "piece": number} for link in links_of(searcher, sources[key], list(own))]
        return Result(pa.Table.from_pylist(links, LINKS), not any(link.get("lacked_video") for link in links))

    def counts(self, rows: pa.Table) -> dict[str, int]:
        links = len(rows) - rows["b_id"].null_count
        return {FRESH: links} if links else {}


@timed("duplicates")
def find_duplicates(work: Work, prefer: Sequence[str] | None = None) -> None:
    """Compare what is new with all the rest. Of equal copies, those in `prefer` are kept.

    With no `prefer`, it only adds to the last result, and goes by that one's preference.
    """
    files = (file for kind in ("links", "comparisons") for file in work.state.of_kind(kind))
    if outdated := [file for file in files if file.recipe != RECIPE]:
        work.commit(drop=outdated)
    fill(work, Links())
    if due := due_shards(work, Links(), Coverage.EVERY_FRAME):
        _note_unread_sources(work, due[0].span[0], due[-1].span[1])
    if prefer is None:
        update_new_pairs(work)
    else:
        update_all_pairs(work, prefer)


def _note_unread_sources(work: Work, start: int, stop: int) -> None:
    files = [file for file in work.state.of_kind(Links.place) if file.overlaps(start, stop)]
    _, lacking = _compared_pieces(work.folder, files)
    if count := len({source_id for source_id, _ in lacking}):
        work.progress.note(
            f"sources that could not be read: {count:,}; some of their copies are found only when they can"
        )


def _compared_pieces(folder: Folder, files: Iterable[File]) -> tuple[set[Piece], set[Piece]]:
    """Return the pieces that have been compared in full, and those that lacked their video."""
    pieces = defaultdict[bool, set[Piece]](set)
    for file in files:
        table = tables.read(folder, file, ["a_id", "piece", "lacked_video"]).drop_null()
        for source_id, piece, has_lacked in zip(*table.to_pydict().values(), strict=True):
            pieces[has_lacked].add((source_id, piece))
    return pieces[False], pieces[True] - pieces[False]


def _pieces_in(context: Context, shard: Shard) -> dict[tuple[Source, int], list[int]]:
    """Return the row numbers of each piece in a shard, unless all of its frames are blank."""
    frames = tables.read_columns(context.folder, shard.file, ["frame_id", "time", "blank"]).to_pylist()
    sources = context.catalogue.sources.get_many(source_id_of(frame["frame_id"]) for frame in frames)
    rows = defaultdict[Piece, list[int]](list)
    for row, frame in enumerate(frames):
        rows[_piece_of(sources, frame)].append(row)
    usable = {_piece_of(sources, frame) for frame in frames if not frame["blank"]}
    return {(sources[key], number): own for (key, number), own in rows.items() if (key, number) in usable}


def _piece_of(sources: Mapping[str, Source], frame: Row) -> Piece:
    source_id = source_id_of(frame["frame_id"])
    return source_id, sources[source_id].piece_at(frame["time"])
