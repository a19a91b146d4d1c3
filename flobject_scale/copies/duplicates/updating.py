"""Keep the table of pairs current. Adding or removing a source redoes only the pairs of those connected to it."""

import hashlib
import json
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.copies.duplicates.batches import linked_batches
from flobject_scale.copies.duplicates.comparing import compare_copies
from flobject_scale.copies.duplicates.evidence import remembered_preference
from flobject_scale.copies.duplicates.families import stored_same_views
from flobject_scale.copies.duplicates.reviewing import known_pairs
from flobject_scale.stages.table import Context
from flobject_scale.stages.table_files import delete_rows, put_rows
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.copy_tables import COMPARED, DUPLICATES, FRESH, RECIPE, link_files, links_in, stored_pairs
from flobject_scale.store.entries import Source
from flobject_scale.store.folder import File

_SIDES = ["a_id", "b_id"]
_IS_NO_LINK = pc.field("b_id").is_null()  # the row marks a piece as done, or is a same view


def update_all_pairs(work: Work, prefer: Sequence[str]) -> None:
    """Check every linked file again, make the comparisons that are due, and write the pairs if they have changed."""
    pairs, is_settled = compare_copies(work, linked_batches(work.catalogue, prefer))
    _save(work, pairs, prefer, is_settled=is_settled)


def update_new_pairs(work: Work) -> None:
    """Update the table of duplicates for the sources that are connected to new links, or to a deleted file to keep.

    If the table is from older code, or an earlier run left comparisons unmade, all of it is redone.
    """
    prefer = remembered_preference(work.catalogue)
    if not _is_settled(work):
        update_all_pairs(work, prefer)
        return
    new_links = _linked_ids(work, _fresh_link_files(work))
    gone_ids = pa.array([name.source_id for name in work.catalogue.troubles.where(pc.field("gone"))], pa.string())
    if not (len(new_links) or len(gone_ids)):
        return
    pairs = stored_pairs(work.catalogue)
    gone_but_kept = pairs.filter(pc.field("keep_id").isin(gone_ids))["keep_id"]
    changed = pa.array([*new_links["a_id"].to_pylist(), *gone_but_kept.to_pylist()], pa.string())
    connected = _connected_ids(pa.concat_tables([pairs.select(_SIDES), new_links]), changed)
    redone, is_settled = compare_copies(work, linked_batches(work.catalogue, prefer, connected))
    _save(work, _with_pairs_redone(pairs, connected, redone), prefer, is_settled=is_settled)


def forget_links(work: Work, sources: Sequence[Source]) -> None:
    """Delete the links, comparisons and pairs of sources that are being removed, and redo the pairs around them.

    `connected` is all the sources that a chain of pairs or new links joins to them, themselves included.
    """
    removed = pa.array([source.source_id for source in sources], pa.string())
    pairs = stored_pairs(work.catalogue)
    fresh = _linked_ids(work, _fresh_link_files(work))
    connected = _connected_ids(pa.concat_tables([pairs.select(_SIDES), fresh]), removed)
    _reopen_sources_linked_to(work, removed, connected)
    delete_rows(work, link_files(work.catalogue, connected), _involves(removed), due_again=False)
    were_paired = len(pairs.filter(_involves(removed))) > 0
    were_linked = len(connected) > len(removed)
    if were_paired or were_linked:
        delete_rows(work, work.state.of_kind("comparisons"), _involves(removed), due_again=False)
    if were_paired:
        prefer = remembered_preference(work.catalogue)
        batches = linked_batches(work.catalogue, prefer, connected)
        redone = known_pairs(Context(work.catalogue, work.settings), batches)
        # It is not settled: the next run may have to compare another file of a group with the rest.
        _save(work, _with_pairs_redone(pairs, connected, redone), prefer, is_settled=False)


def _reopen_sources_linked_to(work: Work, removed: pa.Array, connected: pa.Array) -> None:
    """Have the next run link again the sources that have links to `removed` ones, or show the same views as those.

    Two of them may share footage, and have been joined only through a removed source. `connected` has the ids of all
    the sources whose links need to be read. Same views make no pairs, so all of those are read.
    """
    views = stored_same_views(work.catalogue).select(_SIDES)
    links = pa.concat_tables([_linked_ids(work, link_files(work.catalogue, connected)), views])
    linking = pc.unique(links.filter(pc.field("b_id").isin(removed) & ~pc.field("a_id").isin(removed))["a_id"])
    delete_rows(work, link_files(work.catalogue, linking), _IS_NO_LINK & pc.field("a_id").isin(linking), due_again=True)


def reopen_earlier_links(work: Work) -> None:
    """Have every piece linked again if an earlier release compared the store, since that recorded no same views.

    Its links stay, as some of them needed videos that may be out of reach by now.
    """
    pairs_file = work.state.newest("duplicates")
    if pairs_file and COMPARED not in pairs_file.notes:
        with work.writer.transaction():
            delete_rows(work, link_files(work.catalogue), _IS_NO_LINK, due_again=True)
            work.commit([pairs_file.model_copy(update={"notes": pairs_file.notes | {COMPARED: 0}})])


def _is_settled(work: Work) -> bool:
    """Tell whether the stored pairs are from today's code, with none of their comparisons still to be made."""
    file = work.state.newest("duplicates")
    return bool(file and file.recipe == RECIPE and file.notes.get("settled"))


def _fresh_link_files(work: Work) -> list[File]:
    """Return the files of links that the table of pairs has not taken in yet."""
    return [file for file in work.state.of_kind("links") if FRESH in file.counts]


def _linked_ids(work: Work, files: Iterable[File]) -> pa.Table:
    """Return the columns `a_id` and `b_id` of the links in these files."""
    parts = [DUPLICATES.empty_table().select(_SIDES), *(links.select(_SIDES) for links in links_in(work.folder, files))]
    return pa.concat_tables(parts).drop_null()


def _involves(source_ids: pa.Array) -> pc.Expression:
    """Return a filter for the rows that have one of these sources on either side."""
    return pc.field("a_id").isin(source_ids) | pc.field("b_id").isin(source_ids)


def _connected_ids(edges: pa.Table, source_ids: pa.Array) -> pa.Array:
    """Return all ids in these sources' connected components, in the graph whose edges go from `a_id` to `b_id`."""
    connected = pc.unique(source_ids)
    while True:
        adjacent = edges.filter(_involves(connected))
        reached = pc.unique(pa.chunked_array([connected, *adjacent["a_id"].chunks, *adjacent["b_id"].chunks]))
        if len(reached) == len(connected):
            return reached
        connected = reached


def _with_pairs_redone(pairs: pa.Table, source_ids: pa.Array, redone: pa.Table) -> pa.Table:
    """Return the table of pairs with other rows in place of these sources'."""
    return pa.concat_tables([pairs.filter(~_involves(source_ids)), redone])


def _save(work: Work, pairs: pa.Table, prefer: Sequence[str], *, is_settled: bool) -> None:
    """Commit the table of pairs unless it is unchanged, and record that it now includes all links.

    `is_settled` says that no comparison is still to be made.
    """
    notes = {"repeats": _digest_of_repeats(pairs), "prefer": json.dumps(list(prefer)), "settled": int(is_settled)}
    old = work.state.newest("duplicates")
    notes = (old.notes if old else {COMPARED: 0}) | notes  # `record_families` keeps that note current
    is_unchanged = old and old.recipe == RECIPE and old.notes == notes and stored_pairs(work.catalogue).equals(pairs)
    taken_in = list(map(_as_taken_in, _fresh_link_files(work)))
    if not is_unchanged:
        new = put_rows(work.outbox, "duplicates", pairs, RECIPE, None).model_copy(update={"notes": notes})
        work.commit([new, *taken_in], [old] if old else [])
    elif taken_in:
        work.commit(taken_in)


def _as_taken_in(file: File) -> File:
    """Return a file of links without its `FRESH` count, to be listed again."""
    return file.model_copy(update={"counts": {name: count for name, count in file.counts.items() if name != FRESH}})


def _digest_of_repeats(pairs: pa.Table) -> str:
    """Return a digest of the spans that count as repeats, or "" if there are none.

    Training is redone when it changes, so it does not depend on names, or on the order of the rows.
    """
    repeats = pairs.filter(pc.field("is_repeat")).select(["b_id", "b_start", "b_end"])
    if not len(repeats):
        return ""
    repeats = repeats.sort_by([(name, "ascending") for name in repeats.column_names]).combine_chunks()
    return hashlib.sha256(tables.encoded(repeats, row_group=None)).hexdigest()[:16]
