"""What `duplicates` found: each piece's links, the comparisons of whole files, and the pairs that follow."""

from collections.abc import Collection, Iterable, Iterator, Sequence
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

LOOKUPS = 32  # of sources' files, at once
RECIPE = "2"  # the version of the code that links and compares

# The other side's time is `offset` plus `speed` times `a`'s. `view` is the 2 x 3 map from its frame to `a`'s.
_ALIGNMENT = [("offset", pa.float64()), ("speed", pa.float64()), ("view", pa.list_(pa.float64()))]

# Each piece that is done has a row with no `b_id`, which says how much of the frame its picture has `filled`, and
# whether it `lacked_video` that it needed. A still lasts from 0 to 1 here.
LINKS = pa.schema(
    [
        ("a_id", pa.string()),
        ("piece", pa.int32()),
        ("b_id", pa.string()),
        *((name, pa.float64()) for name in ("a_start", "a_end", "score", "filled")),
        *_ALIGNMENT,
        *((name, pa.bool_()) for name in ("is_inset", "lacked_video")),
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

_STRIDE = 1e7  # seconds, which is more than any video has
_SLACK = 0.1


def link_files(catalogue: Catalogue, source_ids: pa.Array | None = None) -> list[File]:
    """Return the files that may have the links from some sources, or all files."""
    files = catalogue.state.of_kind("links")
    if source_ids is None:
        return files
    serials = serials_of(catalogue.sources.get_many(source_ids.to_pylist()).values())
    return [file for file in files if serials and file.covers_any(serials)]


def links_in(folder: Folder, files: Iterable[File]) -> Iterator[pa.Table]:
    return (with_all_columns(tables.read(folder, file), LINKS) for file in files)


def comparisons_in(catalogue: Catalogue) -> Iterator[pa.Table]:
    return (tables.read(catalogue.folder, file) for file in catalogue.state.of_kind("comparisons"))


def stored_pairs(catalogue: Catalogue) -> pa.Table:
    file = catalogue.state.newest("duplicates")
    return _pairs(catalogue.folder, file) if file else DUPLICATES.empty_table()


def _pairs(folder: Folder, file: File) -> pa.Table:
    table = tables.read(folder, file)
    if file.recipe != RECIPE:
        table = converted_pairs(table)
    return with_all_columns(table, DUPLICATES)


class Repeats:
    """The stretches of sources that a better source has too."""

    def __init__(self, pairs: pa.Table) -> None:
        ids = pairs["b_id"].to_numpy().astype("S32")
        self._ids, numbers = np.unique(ids, return_inverse=True)
        starts, ends = (pairs[name].fill_null(0).to_numpy() + _STRIDE * numbers for name in ("b_start", "b_end"))
        order = np.argsort(starts)
        starts, ends = (
            starts[order] - _SLACK,
            np.maximum.accumulate(ends[order] + _SLACK * pairs["b_end"].is_null().to_numpy()[order]),
        )
        is_first = np.append(True, starts[1:] > ends[:-1])[: len(starts)]
        edges = np.column_stack([starts[is_first], ends[np.roll(is_first, -1)]])
        covered = np.cumsum(np.column_stack([np.zeros(len(edges)), np.diff(edges)[:, 0]]).ravel())
        self._edges, self._covered = np.append(-1, edges.ravel()), np.append(0, covered)  # all on one line of time

    @classmethod
    def of(cls, catalogue: Catalogue, among: Collection[str] | None = None) -> "Repeats":
        """Return the repeats of any source, or only of some: a stretch must stay in one of those."""
        return _repeats(catalogue.folder, _pairs_file(catalogue), None if among is None else frozenset(among))

    @classmethod
    def of_files(cls, catalogue: Catalogue, among: Collection[str] | None, access: Access) -> "Repeats":
        """Return the same for a use that needs the files. One that has gone since is a repeat of those left."""
        pairs = _repeating_pairs(catalogue.folder, _pairs_file(catalogue), among)
        if among is not None:
            pairs = pairs.filter(pc.field("b_id").isin(pa.array(among, pa.string())))
        sources = catalogue.sources.get_many(pc.unique(pairs["a_id"]).to_pylist())
        with ThreadPoolExecutor(LOOKUPS) as threads:
            are_gone = threads.map(partial(catalogue.is_gone, access=access), sources.values())
        gone = pa.array(compress(sources, are_gone), pa.string())
        is_outlived = pc.field("a_id").isin(gone) & ~pc.field("b_id").isin(gone)
        sides = ["b_id", "b_start", "b_end"]
        outlived = pairs.filter(is_outlived).select(["a_id", "a_start", "a_end"]).rename_columns(sides)
        return cls(pa.concat_tables([pairs.filter(~is_outlived).select(sides), outlived]))

    def has(self, source_ids: Sequence[str] | np.ndarray, times: np.ndarray) -> np.ndarray:
        """Tell for each frame whether it is in a repeat. A still's time is NaN."""
        times = np.nan_to_num(times)
        return self.share(source_ids, times, times + 0.02) > 0.5

    def share(self, source_ids: Sequence[str] | np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return how much of each span is repeated."""
        ids = np.asarray(source_ids).astype("S32")
        if not len(self._ids):
            return np.zeros(len(ids))
        numbers = np.searchsorted(self._ids, ids).clip(max=len(self._ids) - 1)
        first, last = (np.interp(each + _STRIDE * numbers, self._edges, self._covered) for each in (starts, ends))
        return (self._ids[numbers] == ids) * (last - first) / np.maximum(ends - starts, 1e-3)


def _pairs_file(catalogue: Catalogue) -> File:
    if not (file := catalogue.state.newest("duplicates")):
        raise FlobjectError(
            f"repeats are not known yet; find them with `flobject duplicates --store {catalogue.folder.uri}`"
        )
    return file


def _repeating_pairs(folder: Folder, file: File, among: Collection[str] | None) -> pa.Table:
    pairs = _pairs(folder, file).filter(pc.field("is_repeat"))
    return pairs if among is None else pairs.filter(pc.field("a_id").isin(pa.array(among, pa.string())))


@lru_cache(maxsize=1)
def _repeats(folder: Folder, file: File, among: frozenset[str] | None) -> Repeats:
    return Repeats(_repeating_pairs(folder, file, among))
