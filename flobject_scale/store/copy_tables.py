"""What `duplicates` found: each piece's links, the comparisons of whole files, and the pairs that follow."""

from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.errors import FlobjectError
from flobject_scale.settings import Access
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import serials_of
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.legacy.rows import converted_pairs, with_all_columns
from flobject_scale.store.log import State
from flobject_scale.store.span_sets import SpanSet

LOOKUPS = 32  # of sources' files, at once
RECIPE = "2"  # the version of the code that links and compares
COMPARED = "compared until"  # a note on the file of pairs, which an earlier release's lacks
FRESH = "fresh links"  # a count that a file of links has until the pairs have been brought up to date
SAME_VIEWS = "same views"  # a count that a file of links has if it has any, so that the others need not be read

# The other side's time is `offset` plus `speed` times `a`'s. `view` is the 2 x 3 map from its frame to `a`'s.
_ALIGNMENT = [("offset", pa.float64()), ("speed", pa.float64()), ("view", pa.list_(pa.float64()))]

# Each piece that is done has a row with no `b_id`, which says how much of the frame its picture has `filled`, and
# whether it `lacked_video` that it needed. A still lasts from 0 to 1 here. A row with a `same_view_id` has no `b_id`
# either: that source shows the same view, but no copy could be verified, perhaps because it `is_static`.
LINKS = pa.schema(
    [
        ("a_id", pa.string()),
        ("piece", pa.int32()),
        ("b_id", pa.string()),
        *((name, pa.float64()) for name in ("a_start", "a_end", "score", "filled")),
        *_ALIGNMENT,
        *((name, pa.bool_()) for name in ("is_inset", "lacked_video")),
        ("same_view_id", pa.string()),
        ("is_static", pa.bool_()),
    ]
)

# The last five columns are a `copies.duplicates.losses.Verdict`.
COMPARISONS = pa.schema(
    [
        *((name, pa.string()) for name in ("a_id", "b_id")),
        *_ALIGNMENT,
        *((name, pa.list_(pa.string())) for name in ("a_lacks", "b_lacks")),
        ("lead", pa.float64()),
        ("is_altered", pa.bool_()),
        ("shared", pa.list_(pa.list_(pa.float64()))),
    ]
)

# `b` is the side that repeats the other, if one `is_repeat`.
DUPLICATES = pa.schema(
    [
        *((name, pa.string()) for name in ("a", "b")),
        *((name, pa.float64()) for name in ("a_start", "a_end", "b_start", "b_end", "score")),
        *((name, pa.string()) for name in ("kind", "keep")),
        ("shared_by", pa.int32()),
        *((name, pa.string()) for name in ("a_reason", "b_reason", "a_id", "b_id", "keep_id")),
        ("is_repeat", pa.bool_()),
    ]
)

_SLACK = 0.1  # seconds by which a repeat starts early. A still's, which has no times, lasts this long
_FRAME_SECONDS = 0.02  # that one frame counts as


def link_files(catalogue: Catalogue, source_ids: pa.Array | None = None) -> list[File]:
    """Return the files that may have the links from some sources, or all files."""
    files = catalogue.state.of_kind("links")
    if source_ids is None:
        return files
    serials = serials_of(catalogue.sources.get_many(source_ids.to_pylist()).values())
    return [file for file in files if serials and file.covers_any(serials)]


def links_in(folder: Folder, files: Iterable[File]) -> list[pa.Table]:
    """Return the table in each of some files of links."""
    return folder.map_reads(lambda file: with_all_columns(tables.read(folder, file), LINKS), files)


def comparisons_in(catalogue: Catalogue) -> list[pa.Table]:
    """Return each stored table of comparisons between whole files."""
    folder = catalogue.folder
    return folder.map_reads(partial(tables.read, folder), catalogue.state.of_kind("comparisons"))


def compared_until(state: State) -> int:
    """Return the next shard's serial at the time that `duplicates` last finished, or 0 if that is not known."""
    file = state.newest("duplicates")
    return int(file.notes.get(COMPARED) or 0) if file else 0


def stored_pairs(catalogue: Catalogue) -> pa.Table:
    """Return the pairs that `duplicates` last found, or an empty table if it has not run."""
    file = catalogue.state.newest("duplicates")
    return _read_pairs(catalogue.folder, file) if file else DUPLICATES.empty_table()


def _read_pairs(folder: Folder, file: File) -> pa.Table:
    """Read a file of duplicate pairs, in today's columns."""
    table = tables.read(folder, file)
    if file.recipe != RECIPE:
        table = converted_pairs(table)
    return with_all_columns(table, DUPLICATES)


class Repeats:
    """The spans of sources that a better source has too. It tells how much of any given span is repeated."""

    def __init__(self, pairs: pa.Table) -> None:
        """Take side `b` of each pair as a repeat. It starts a little early, and a still gets a short span around 0."""
        is_still = pairs["b_end"].is_null().to_numpy()
        starts = pairs["b_start"].fill_null(0).to_numpy() - _SLACK
        ends = pairs["b_end"].fill_null(0).to_numpy() + np.where(is_still, _SLACK, 0)
        self._spans = SpanSet(pairs["b_id"].to_numpy().astype("S32"), starts, ends)

    @classmethod
    def of(cls, catalogue: Catalogue, among: Collection[str] | None = None) -> "Repeats":
        """Return a store's repeats. With `among`, a span counts only if the better source is one of those ids."""
        return _cached_repeats(catalogue.folder, _pairs_file(catalogue), None if among is None else frozenset(among))

    @classmethod
    def of_files(cls, catalogue: Catalogue, among: Collection[str] | None, access: Access) -> "Repeats":
        """Return the repeats for a use that needs the sources' files, such as an export.

        In each pair of duplicates, `b` repeats the better source `a`. If the file of `a` has gone and that of `b` has
        not, the two change roles. With `among`, both must be among those source ids.
        """
        pairs = _repeating_pairs(catalogue.folder, _pairs_file(catalogue), among)
        if among is not None:
            pairs = pairs.filter(pc.field("b_id").isin(pa.array(among, pa.string())))
        sources = catalogue.sources.get_many(pc.unique(pairs["a_id"]).to_pylist())
        with ThreadPoolExecutor(LOOKUPS) as threads:
            are_gone = threads.map(partial(catalogue.is_gone, access=access), sources.values())
        gone_ids = pa.array(compress(sources, are_gone), pa.string())
        is_swapped = pc.field("a_id").isin(gone_ids) & ~pc.field("b_id").isin(gone_ids)
        columns = ["b_id", "b_start", "b_end"]
        swapped = pairs.filter(is_swapped).select(["a_id", "a_start", "a_end"]).rename_columns(columns)
        return cls(pa.concat_tables([pairs.filter(~is_swapped).select(columns), swapped]))

    def has(self, source_ids: Sequence[str] | np.ndarray, times: np.ndarray) -> np.ndarray:
        """Tell for each of n frames whether it is in a repeat. Times are in seconds, and a still's is NaN."""
        times = np.nan_to_num(times)
        return self.share(source_ids, times, times + _FRAME_SECONDS) > 0.5

    def share(self, source_ids: Sequence[str] | np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the share, from 0 to 1, of each of n spans that is repeated. Times are in seconds."""
        seconds = self._spans.seconds_in(np.asarray(source_ids).astype("S32"), starts, ends)
        return seconds / np.maximum(ends - starts, 1e-3)


def _pairs_file(catalogue: Catalogue) -> File:
    """Return the file of duplicate pairs, or raise with the command that makes it."""
    if not (file := catalogue.state.newest("duplicates")):
        raise FlobjectError(
            f"repeats are not known yet; find them with `flobject duplicates --store {catalogue.folder.uri}`"
        )
    return file


def _repeating_pairs(folder: Folder, file: File, among: Collection[str] | None) -> pa.Table:
    """Return the pairs in which `b` repeats `a`. With `among`, `a` must be one of those ids."""
    pairs = _read_pairs(folder, file).filter(pc.field("is_repeat"))
    return pairs if among is None else pairs.filter(pc.field("a_id").isin(pa.array(among, pa.string())))


@lru_cache(maxsize=1)
def _cached_repeats(folder: Folder, file: File, among: frozenset[str] | None) -> Repeats:
    return Repeats(_repeating_pairs(folder, file, among))
