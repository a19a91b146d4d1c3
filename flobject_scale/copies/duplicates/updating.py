"""Keeping the table of pairs current. A new or removed source costs only the pairs of those that it is related to."""

import hashlib
import json
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.copies.duplicates.comparing import compare_copies
from flobject_scale.copies.duplicates.evidence import Evidence, remembered_preference
from flobject_scale.copies.duplicates.pairs import pairs_of
from flobject_scale.stages.table_files import delete_rows, put_rows
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.copy_tables import DUPLICATES, RECIPE, link_files, links_in, stored_pairs
from flobject_scale.store.entries import Source
from flobject_scale.store.folder import File

FRESH = "fresh links"  # a count that a file of links has until the pairs have been brought up to date

_SIDES = ["a_id", "b_id"]


def update_all_pairs(work: Work, prefer: Sequence[str]) -> None:
    """Look at every linked file again, compare what is due, and write the pairs if anything has changed."""
    evidence = Evidence.read(work.catalogue, prefer, work.settings.source)
    is_settled = compare_copies(work, evidence)
    _save(work, pa.Table.from_pylist(pairs_of(evidence), DUPLICATES), prefer, is_settled=is_settled)


def update_new_pairs(work: Work) -> None:
    """Do the same around fresh links and kept files that have gone, unless earlier work has been left undone."""
    prefer = remembered_preference(work.catalogue)
    if not _is_settled(work):
        update_all_pairs(work, prefer)
        return
    fresh = _sides_in(work, _fresh_links(work))
    gone = pa.array([name.source_id for name in work.catalogue.troubles.where(pc.field("gone"))], pa.string())
    if not (len(fresh) or len(gone)):
        return
    pairs = stored_pairs(work.catalogue)
    changed = [*fresh["a_id"].to_pylist(), *pairs.filter(pc.field("keep_id").isin(gone))["keep_id"].to_pylist()]
    related = _related(pa.concat_tables([pairs.select(_SIDES), fresh]), pa.array(changed, pa.string()))
    evidence = Evidence.read(work.catalogue, prefer, work.settings.source, among=related)
    is_settled = compare_copies(work, evidence)
    _save(work, _with_pairs_of(pairs, related, evidence), prefer, is_settled=is_settled)


def forget_links(work: Work, sources: Sequence[Source]) -> None:
    """Drop the sources' links. Those that linked to them are due again, as they may have met only through them."""
    ids = pa.array([source.source_id for source in sources], pa.string())
    pairs = stored_pairs(work.catalogue)
    related = _related(pa.concat_tables([pairs.select(_SIDES), _sides_in(work, _fresh_links(work))]), ids)
    links = _sides_in(work, link_files(work.catalogue, related))
    linking = pc.unique(links.filter(pc.field("b_id").isin(ids) & ~pc.field("a_id").isin(ids))["a_id"])
    says_done = pc.field("b_id").is_null() & pc.field("a_id").isin(linking)
    delete_rows(work, link_files(work.catalogue, linking), says_done, reopens=True)
    delete_rows(work, link_files(work.catalogue, related), _touches(ids), reopens=False)
    if len(related) > len(ids) or len(pairs.filter(_touches(ids))):
        delete_rows(work, work.state.of_kind("comparisons"), _touches(ids), reopens=False)
    if len(pairs.filter(_touches(ids))):
        prefer = remembered_preference(work.catalogue)
        evidence = Evidence.read(work.catalogue, prefer, work.settings.source, among=related)
        # Another file of a group may now have to be compared with the rest.
        _save(work, _with_pairs_of(pairs, related, evidence), prefer, is_settled=False)


def _is_settled(work: Work) -> bool:
    """Tell whether the stored pairs rest on all the comparisons that they call for."""
    file = work.state.newest("duplicates")
    return bool(file and file.recipe == RECIPE and file.notes.get("settled"))


def _fresh_links(work: Work) -> list[File]:
    return [file for file in work.state.of_kind("links") if FRESH in file.counts]


def _sides_in(work: Work, files: Iterable[File]) -> pa.Table:
    """Return `a_id` and `b_id` of the files' links."""
    parts = [DUPLICATES.empty_table().select(_SIDES), *(links.select(_SIDES) for links in links_in(work.folder, files))]
    return pa.concat_tables(parts).drop_null()


def _touches(ids: pa.Array) -> pc.Expression:
    return pc.field("a_id").isin(ids) | pc.field("b_id").isin(ids)


def _related(sides: pa.Table, ids: pa.Array) -> pa.Array:
    """Return these source ids with all that some pairs join to them, through any number of others."""
    related = pc.unique(ids)
    while True:
        touched = sides.filter(_touches(related))
        reached = pc.unique(pa.chunked_array([related, *touched["a_id"].chunks, *touched["b_id"].chunks]))
        if len(reached) == len(related):
            return reached
        related = reached


def _with_pairs_of(pairs: pa.Table, related: pa.Array, evidence: Evidence) -> pa.Table:
    """Return the table with the pairs of some related sources worked out again."""
    return pa.concat_tables([pairs.filter(~_touches(related)), pa.Table.from_pylist(pairs_of(evidence), DUPLICATES)])


def _save(work: Work, pairs: pa.Table, prefer: Sequence[str], *, is_settled: bool) -> None:
    # Training follows this digest, so it must not change with names, or with how links lie in files.
    repeats = pairs.filter(pc.field("is_repeat")).select(["b_id", "b_start", "b_end"])
    repeats = repeats.sort_by([(name, "ascending") for name in repeats.column_names]).combine_chunks()
    notes = {
        "repeats": hashlib.sha256(tables.encoded(repeats, row_group=None)).hexdigest()[:16] if len(repeats) else "",
        "prefer": json.dumps(list(prefer)),
        "settled": int(is_settled),
    }
    old = work.state.newest("duplicates")
    is_same = old and old.recipe == RECIPE and old.notes == notes and stored_pairs(work.catalogue).equals(pairs)
    taken_in = [file.model_copy(update={"counts": {"rows": file.counts["rows"]}}) for file in _fresh_links(work)]
    if not is_same:
        new = put_rows(work.outbox, "duplicates", pairs, RECIPE, None).model_copy(update={"notes": notes})
        work.commit([new, *taken_in], [old] if old else [])
    elif taken_in:
        work.commit(taken_in)
