"""The batch stage that links each new piece of a source to the corpus, and brings the table of pairs up to date."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa

from flobject_scale.copies.duplicates.families import record_families
from flobject_scale.copies.duplicates.linking import links_of
from flobject_scale.copies.duplicates.updating import reopen_earlier_links, update_all_pairs, update_new_pairs
from flobject_scale.copies.matching.footage import COLUMNS
from flobject_scale.encoders.encoding import stored_arrays
from flobject_scale.search.searcher import Searcher, searcher_for
from flobject_scale.stages.coverage import Coverage
from flobject_scale.stages.filling import due_shards, fill
from flobject_scale.stages.table import Choice, Context, DerivedTable, Result, Row, ShardRequest, frame_ids_at
from flobject_scale.stages.work import Work, timed
from flobject_scale.store import tables
from flobject_scale.store.copy_tables import FRESH, LINKS, RECIPE, SAME_VIEWS
from flobject_scale.store.entries import Shard, Source, source_id_of
from flobject_scale.store.folder import File, Folder

PieceId = tuple[str, int]  # a source's id, and the piece's number


class Links(DerivedTable):
    """The derived table of the spans that each piece of a source shares with other sources."""

    stage = "duplicates"
    place = "links"
    schema = LINKS
    recipe = RECIPE
    seconds_a_frame = 0.01

    def choose(self, context: Context, request: ShardRequest) -> Choice:
        """Return the shard's row numbers for each piece that is still to be linked.

        If linking a piece needed its video and could not read it, the piece is tried again only once that file is back.
        Until then the shard is not complete.
        """
        done, lacking_video = _linked_pieces(context.folder, request.current)
        groups = []
        is_complete = True
        for (source, number), rows in _pieces_in(context, request.shard).items():
            piece = source.source_id, number
            if piece in lacking_video and not context.catalogue.unchanged_file(source, context.settings.source):
                is_complete = False
            elif piece not in done:
                groups.append(rows)
        return Choice(groups, is_complete)

    def compute(self, context: Context, shard: Shard, rows: list[int]) -> Result:
        """Link each piece among these rows. The result is incomplete if a piece needed a video that is unreadable."""
        searcher = searcher_for(context)
        frames = _frames_with_vectors(context, searcher, shard, rows)
        sources = context.catalogue.sources.get_many(map(source_id_of, frame_ids_at(context.folder, shard, rows)))
        links = []
        for (source_id, number), piece_frames in groupby(frames, partial(_piece_of, sources)):
            for link in links_of(searcher, sources[source_id], list(piece_frames)):
                links.append(link | {"a_id": source_id, "piece": number})
        has_lacked_video = any(link.get("lacked_video") for link in links)
        return Result(pa.Table.from_pylist(links, LINKS), not has_lacked_video)

    def counts(self, rows: pa.Table) -> dict[str, int]:
        """Count a new file's links as fresh, so that the table of pairs takes them in. Count its same views too."""
        columns = {FRESH: rows["b_id"], SAME_VIEWS: rows["same_view_id"]}
        return {name: count for name, ids in columns.items() if (count := len(ids) - ids.null_count)}


@timed("duplicates")
def find_duplicates(work: Work, prefer: Sequence[str] | None = None) -> None:
    """Find the spans that new pieces share with the corpus, and update the table of pairs of duplicate sources.

    `prefer` has patterns of file names: of two equally good copies, the one that matches is kept. With it, even if it
    is empty, all pairs are redone. With None, only those around new links are, with the last run's patterns.
    """
    files = [*work.state.of_kind("links"), *work.state.of_kind("comparisons")]
    if outdated := [file for file in files if file.recipe != RECIPE]:
        work.commit(drop=outdated)
    reopen_earlier_links(work)
    fill(work, Links())
    # A shard stays incomplete if one of its videos had to be decoded, and could not be read.
    incomplete_shards = due_shards(work, Links(), Coverage.EVERY_FRAME)
    if incomplete_shards:
        start_serial, _ = incomplete_shards[0].span
        _, stop_serial = incomplete_shards[-1].span
        _report_unreadable_videos(work, start_serial, stop_serial)
    if prefer is None:
        update_new_pairs(work)
    else:
        update_all_pairs(work, prefer)
    record_families(work)


def _report_unreadable_videos(work: Work, start: int, stop: int) -> None:
    """Tell the user how many videos could not be read for linking, in the shards with serials `start` to `stop`."""
    files = [file for file in work.state.of_kind(Links.place) if file.overlaps(start, stop)]
    _, lacking_video = _linked_pieces(work.folder, files)
    if count := len({source_id for source_id, _ in lacking_video}):
        work.progress.note(
            f"sources that could not be read: {count:,}; some of their copies are found only when they can"
        )


def _linked_pieces(folder: Folder, files: Iterable[File]) -> tuple[set[PieceId], set[PieceId]]:
    """Return the pieces that these files of links mark as done, and those whose video was needed but unreadable.

    Each attempt at a piece leaves one marker row, which is the only kind of row in which `lacked_video` is not null.
    """
    done = set()
    lacking_video = set()
    for file in files:
        markers = tables.read(folder, file, ["a_id", "piece", "lacked_video"]).drop_null()
        for source_id, number, has_lacked_video in zip(*markers.to_pydict().values(), strict=True):
            if has_lacked_video:
                lacking_video.add((source_id, number))
            else:
                done.add((source_id, number))
    return done, lacking_video - done


def _pieces_in(context: Context, shard: Shard) -> dict[tuple[Source, int], list[int]]:
    """Return a shard's row numbers by source and piece number. Pieces with only blank frames are left out."""
    frames = tables.read_columns(context.folder, shard.file, ["frame_id", "time", "blank"]).to_pylist()
    sources = context.catalogue.sources.get_many(source_id_of(frame["frame_id"]) for frame in frames)
    rows_by_piece = defaultdict[PieceId, list[int]](list)
    for row, frame in enumerate(frames):
        rows_by_piece[_piece_of(sources, frame)].append(row)
    return {
        (sources[source_id], number): rows
        for (source_id, number), rows in rows_by_piece.items()
        if not all(frames[row]["blank"] for row in rows)
    }


def _frames_with_vectors(context: Context, searcher: Searcher, shard: Shard, rows: list[int]) -> Iterator[Row]:
    """Read some of a shard's frames, each with its `vector` in the default index."""
    encoder, _ = searcher.opened(searcher.default_by)
    frame_batches = tables.read_rows(context.folder, shard.file, ["frame_id", "blank", *COLUMNS], rows)
    array_batches = stored_arrays(context.folder, shard, encoder, np.array(rows))
    for frames, arrays in zip(frame_batches, array_batches, strict=True):
        for frame, vector in zip(frames.to_pylist(), encoder.vectors(arrays), strict=True):
            yield frame | {"vector": vector}


def _piece_of(sources: Mapping[str, Source], frame: Row) -> PieceId:
    """Return the piece that a stored frame belongs to."""
    source_id = source_id_of(frame["frame_id"])
    return source_id, sources[source_id].piece_at(frame["time"])
