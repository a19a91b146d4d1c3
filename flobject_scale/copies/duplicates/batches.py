"""Dividing the linked sources into batches with no link between them, so that each can be reviewed on its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.copies.duplicates.evidence import Row, preferred_names
from flobject_scale.copies.duplicates.graphs import components
from flobject_scale.copies.duplicates.spans import Pair
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import COMPARISONS, LINKS, comparisons_in, link_files, links_in

_ROWS_A_BATCH = 256  # of the table of links, unless one connected component has more


@dataclass
class Batch:
    """Some connected components of the graph of links, with all that the store has recorded of them."""

    number: int
    links: pa.Table  # with the rows that mark their sources' pieces as done
    linked_pairs: int
    comparisons: list[Row] = field(default_factory=list)
    preferred: set[str] = field(default_factory=set)  # names
    failed: dict[Pair, str] = field(default_factory=dict)  # the comparisons that could not be made, with the reasons


def linked_batches(catalogue: Catalogue, prefer: Sequence[str], among: pa.Array | None = None) -> list[Batch]:
    """Read the links and comparisons among some source ids, or all, and divide them into batches.

    `prefer` has patterns for the names of the files that the user would rather keep.
    """
    rows = _link_rows(catalogue, among)
    edges = rows.select(["a_id", "b_id"]).drop_null()
    if not len(edges):
        return []
    ids = pc.unique(pa.chunked_array([*edges["a_id"].chunks, *edges["b_id"].chunks])).sort()
    rows = rows.filter(pc.field("a_id").isin(ids)).combine_chunks()
    comparisons = pa.concat_tables(
        [COMPARISONS.empty_table(), *comparisons_in(catalogue)], promote_options="permissive"
    )
    comparisons = comparisons.filter(pc.field("a_id").isin(ids) & pc.field("b_id").isin(ids))

    linked = _positions_of_sides(edges, ids)
    compared = _positions_of_sides(comparisons, ids)
    owners = pc.index_in(rows["a_id"], ids).to_numpy()
    batch_of = _batch_numbers(np.concatenate([linked, compared]), np.bincount(owners, minlength=len(ids)))
    pair_counts = np.bincount(batch_of[np.unique(np.sort(linked, axis=1), axis=0)[:, 0]])
    in_order = np.argsort(batch_of[owners], kind="stable")
    parts = np.split(in_order, np.cumsum(np.bincount(batch_of[owners]))[:-1])
    batches = [Batch(number, rows.take(part), int(pair_counts[number])) for number, part in enumerate(parts)]

    for number, row in zip(batch_of[compared[:, 0]], comparisons.to_pylist(), strict=True):
        batches[number].comparisons.append(row)
    pages = list(catalogue.names.select(preferred_names(catalogue, prefer), ["name", "source_id"]))
    if pages:
        names = pa.concat_tables(pages).filter(pc.field("source_id").isin(ids))
        numbers = batch_of[pc.index_in(names["source_id"], ids).to_numpy()]
        for number, name in zip(numbers, names["name"].to_pylist(), strict=True):
            batches[number].preferred.add(name)
    return batches


def _link_rows(catalogue: Catalogue, among: pa.Array | None) -> pa.Table:
    """Read the links among some source ids, or all links, together with the rows that mark their pieces as done.

    Such a marker has a null `b_id`. So have the rows of same views, which come along and are not used.
    """
    table = pa.concat_tables([LINKS.empty_table(), *links_in(catalogue.folder, link_files(catalogue, among))])
    if among is None:
        return table
    return table.filter(pc.field("a_id").isin(among) & (pc.field("b_id").is_null() | pc.field("b_id").isin(among)))


def _positions_of_sides(pairs: pa.Table, ids: pa.Array) -> np.ndarray:
    """Return the (n, 2) positions of each row's `a_id` and `b_id` among the ids."""
    return np.column_stack([pc.index_in(pairs[side], ids).to_numpy() for side in ("a_id", "b_id")])


def _batch_numbers(edges: np.ndarray, row_counts: np.ndarray) -> np.ndarray:
    """Return the batch of each of n sources, from the (m, 2) pairs that must share one, and the (n,) rows of each."""
    connected = components(len(row_counts), edges)
    sizes = np.bincount(connected, row_counts)
    rows_before = np.cumsum(sizes) - sizes
    _, batch_of_component = np.unique(rows_before // _ROWS_A_BATCH, return_inverse=True)
    return batch_of_component[connected]
