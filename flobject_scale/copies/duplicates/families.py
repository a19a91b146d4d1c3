"""Families: the videos that shared footage ties together, which a split keeps on one side.

A video gets its family when `duplicates` first compares it, and keeps it. So families never merge, and a video that
ties two of them joins only one. The catalogue names a family only where that is not the video's own key.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.copies.duplicates.graphs import components, spanning_forest
from flobject_scale.copies.duplicates.intros import SharedSpans, are_common
from flobject_scale.stages.coverage import Coverage, Covered
from flobject_scale.stages.table_files import reading_batches
from flobject_scale.stages.work import Work
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import (
    COMPARED,
    FRESH,
    LINKS,
    RECIPE,
    SAME_VIEWS,
    compared_until,
    link_files,
    links_in,
    stored_pairs,
)
from flobject_scale.store.digests import head_of

_SAME_VIEW_SHARE = 0.5  # of the shorter video
_SOURCE_COLUMNS = ["source_id", "kind", "content", "duration", "frames", "arrival", "family"]
_VIDEOS = pa.schema(
    [("source_id", pa.string()), ("length", pa.float64()), ("arrival", pa.int64()), ("family", pa.string())]
)


class Videos(NamedTuple):
    """Some videos in the order of their ids, with (n,) arrays about them."""

    source_ids: pa.Array
    lengths: np.ndarray  # in seconds
    arrivals: np.ndarray
    families: np.ndarray  # the keys, as bytes

    @classmethod
    def stored(cls, catalogue: Catalogue, source_ids: Iterable[str] | None = None) -> Self:
        """Read the videos that have frames, among some sources or all."""
        sources = catalogue.sources
        pages = sources.scan("", _SOURCE_COLUMNS) if source_ids is None else sources.select(source_ids, _SOURCE_COLUMNS)
        table = pa.concat_tables([_VIDEOS.empty_table(), *map(_videos_in, pages)]).sort_by("source_id")
        ids, lengths, arrivals, families = table.columns
        return cls(ids.combine_chunks(), lengths.to_numpy(), arrivals.to_numpy(), families.to_numpy().astype("S"))


def _videos_in(page: pa.Table) -> pa.Table:
    page = page.filter((pc.field("kind") == "video") & (pc.field("frames") > 0))
    own_keys = pa.array(map(head_of, page["content"].to_pylist()), pa.string())
    lengths = pc.coalesce(page["duration"], page["frames"].cast(pa.float64()))
    columns = [page["source_id"], lengths, page["arrival"].fill_null(0), pc.coalesce(page["family"], own_keys)]
    return pa.table(columns, schema=_VIDEOS)


def are_families_current(catalogue: Catalogue) -> bool:
    """Tell from the log whether `duplicates` has compared every piece, and given every video its family."""
    state = catalogue.state
    pairs_file = state.newest("duplicates")
    if not (pairs_file and pairs_file.recipe == RECIPE and compared_until(state) == state.serial):
        return False
    links = [file for file in state.of_kind("links") if file.recipe == RECIPE]
    are_taken_in = not any(FRESH in file.counts for file in links)
    return are_taken_in and not any(Covered(links, Coverage.EVERY_FRAME).due_shards(catalogue))


def record_families(work: Work) -> None:
    """Commit the families of the videos that have arrived since the last call. The table of pairs must be current."""
    catalogue = work.catalogue
    pairs_file = work.state.newest("duplicates")
    first_new = compared_until(work.state)
    if not pairs_file or first_new == work.serial:
        return
    pairs = stored_pairs(catalogue)
    views = stored_same_views(catalogue, first_new)
    sides = [table[side] for table in (pairs, views) for side in ("a_id", "b_id")]
    videos = Videos.stored(catalogue, {source_id for side in sides for source_id in pc.unique(side).to_pylist()})
    families = families_with_newcomers(videos, _spans_among(videos, pairs, views), first_new)
    has_joined = families != videos.families
    joined = dict(zip(videos.source_ids.filter(has_joined).to_pylist(), families[has_joined].astype(str), strict=True))
    if not first_new:  # a source of format 1 has no hash yet, and must keep its family when it gets one
        has_no_hash = pc.match_substring(pc.field("content"), "--")
        unhashed = catalogue.sources.where(has_no_hash & (pc.field("kind") == "video"))
        joined = {source.source_id: source.family_key for source in unhashed} | joined
    sources = catalogue.sources.get_many(joined).values()
    rows = [source.model_copy(update={"family": str(joined[source.source_id])}) for source in sources]
    work.commit([pairs_file.model_copy(update={"notes": pairs_file.notes | {COMPARED: work.serial}})], put=rows)


def stored_families(catalogue: Catalogue) -> tuple[Videos, SharedSpans]:
    """Return all videos, and the spans that they are known to share. A newcomer gets its family by those."""
    videos = Videos.stored(catalogue)
    spans = _spans_among(videos, stored_pairs(catalogue), stored_same_views(catalogue))
    return videos._replace(families=families_with_newcomers(videos, spans, compared_until(catalogue.state))), spans


def stored_same_views(catalogue: Catalogue, first_serial: int = 0) -> pa.Table:
    """Return as pairs the spans in which a piece, from some shard on, shows another source's view and has no link."""
    stop = catalogue.state.serial or 0
    files = [file for file in link_files(catalogue) if SAME_VIEWS in file.counts and file.overlaps(first_serial, stop)]
    parts = [LINKS.empty_table()]
    for batch in reading_batches(files):
        parts += [links.filter(links["same_view_id"].is_valid()) for links in links_in(catalogue.folder, batch)]
    views = pa.concat_tables(parts)
    columns = {name: views[name] for name in ("a_id", "a_start", "a_end", "is_static")}
    columns["b_id"] = views["same_view_id"]
    for bound in ("start", "end"):
        columns[f"b_{bound}"] = pc.add(views["offset"], pc.multiply(views["speed"], views[f"a_{bound}"]))
    return pa.table(columns)


def _spans_among(videos: Videos, pairs: pa.Table, same_views: pa.Table) -> SharedSpans:
    """Return the pairs of some videos, along with their same views.

    A static view counts only if it makes up most of one video, or is a common intro. The others are what different
    hours of a fixed camera have in common.
    """
    is_static = pc.field("is_static")
    views = SharedSpans.of(same_views.filter(is_static), videos.source_ids)
    _, pair_numbers = np.unique(views.videos @ [len(videos.lengths), 1], return_inverse=True)
    seconds = np.bincount(pair_numbers, (views.ends - views.starts)[:, 0])[pair_numbers]
    is_most = seconds >= _SAME_VIEW_SHARE * videos.lengths[views.videos].min(axis=1)
    _, families = np.unique(videos.families, return_inverse=True)
    views = views.take(is_most | are_common(views, videos.lengths, families, videos.arrivals))
    others = [SharedSpans.of(table, videos.source_ids) for table in (pairs, same_views.filter(~is_static))]
    return SharedSpans(*map(np.concatenate, zip(*others, views, strict=True)))


def families_with_newcomers(videos: Videos, spans: SharedSpans, first_new: int) -> np.ndarray:
    """Return each video's family, once those with an arrival of `first_new` or more have joined one.

    A newcomer joins the older video that it is tied to most closely, directly or through other newcomers. Newcomers
    that are tied only to each other found a family, under their lowest key.
    """
    is_new = videos.arrivals >= first_new
    has_newcomer = is_new[spans.videos].any(axis=1)
    if not has_newcomer.any():
        return videos.families
    keys, numbers = np.unique(videos.families, return_inverse=True)
    is_common = are_common(spans, videos.lengths, numbers, videos.arrivals)
    # Copies of one compilation all start alike, which makes no intro. So count again, with tied videos as one.
    related = components(len(keys), numbers[spans.videos[has_newcomer & ~is_common]])
    is_common = are_common(spans, videos.lengths, related[numbers], videos.arrivals)

    trees = _closest_ties(spans.take(has_newcomer & ~is_common), videos.lengths, is_new)
    family_of_tree = np.full(len(numbers), len(keys))
    np.minimum.at(family_of_tree, trees, numbers)
    family_of_tree[trees[~is_new]] = numbers[~is_new]
    return keys[family_of_tree[trees]]


def _closest_ties(ties: SharedSpans, lengths: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """Number the trees of a spanning forest of the closest ties, in which no tree has two older videos.

    A tie with an older video is closest, and then one that covers more of a newcomer. All older videos hang from one
    more node, the root of a minimum spanning tree, and the forest is that tree without its root.
    """
    shares = ((ties.ends - ties.starts) / np.maximum(lengths[ties.videos], 1e-3) * is_new[ties.videos]).max(axis=1)
    edges = np.sort(ties.videos, axis=1)
    edges = edges[np.lexsort((*edges.T, -shares, is_new[edges].all(axis=1)))]
    root = len(lengths)
    older = np.flatnonzero(~is_new)
    edges = np.concatenate([np.column_stack([older, np.full(len(older), root)]), edges])
    tree = spanning_forest(root + 1, edges)
    return components(root, tree[(tree < root).all(axis=1)])
