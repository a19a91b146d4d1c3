"""What `duplicates` found: each piece's links to other sources, and the pairs that follow from all links."""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.errors import FlobjectError
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import File, Folder

# Each piece that is done has a row with no `b_id`, which says how much of the frame its picture has `filled`, and
# whether it `lacked_video` that it needed. A still lasts from 0 to 1 here.
LINKS = pa.schema(
    [
        ("a_id", pa.string()),
        ("piece", pa.int32()),
        ("b_id", pa.string()),
        *((name, pa.float64()) for name in ("a_start", "a_end", "offset", "score", "filled")),
        ("lacked_video", pa.bool_()),
    ]
)

# `b` is the side that repeats the other.
DUPLICATES = pa.schema(
    [
        *((name, pa.string()) for name in ("a", "b")),
        *((name, pa.float64()) for name in ("a_start", "a_end", "b_start", "b_end", "score")),
        *((name, pa.string()) for name in ("kind", "keep")),
        ("shared_by", pa.int32()),
        *((name, pa.string()) for name in ("a_id", "b_id", "keep_id")),
    ]
)

_STRIDE = 1e7  # seconds, which is more than any video has
_SLACK = 0.1


def links_in(catalogue: Catalogue, columns: list[str] | None = None) -> Iterator[pa.Table]:
    return (tables.read(catalogue.folder, file, columns) for file in catalogue.state.of_kind("links"))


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
        if not (file := catalogue.state.newest("duplicates")):
            raise FlobjectError(
                f"repeats are not known yet; find them with `flobject duplicates --store {catalogue.folder.uri}`"
            )
        return _repeats(catalogue.folder, file, None if among is None else frozenset(among))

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


@lru_cache(maxsize=1)
def _repeats(folder: Folder, file: File, among: frozenset[str] | None) -> Repeats:
    pairs = tables.read(folder, file, ["a_id", "b_id", "b_start", "b_end"])
    return Repeats(pairs if among is None else pairs.filter(pc.field("a_id").isin(pa.array(among, pa.string()))))
