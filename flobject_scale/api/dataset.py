"""Chosen frames or shots with their columns, for Arrow, DuckDB and Ray Data."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from flobject_scale.arguments import Filters
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.search.frame_choice import FrameChoice
from flobject_scale.settings import Access
from flobject_scale.shots.choosing import ShotChooser, sorted_shots
from flobject_scale.shots.columns import BULKY, KnownColumns, batches_of_frames, batches_of_shots
from flobject_scale.store.catalogue import Catalogue

if TYPE_CHECKING:
    import ray.data

_FRAME_COLUMNS = ("frame_id", "source", "time", "width", "height", "moving")
_SHOT_COLUMNS = (
    *("frame_id", "source", "start", "end", "duration", "begins", "clean_start", "clean_end"),
    *("motion", "camera_motion", "object_motion", "flags"),
)
_PICTURES_A_PART = 2048  # about 60 MB


class Part(NamedTuple):
    """Some rows of a dataset. It can be sent to another process, and read there."""

    row_count: int
    read: Callable[[], pa.Table]


class Dataset:
    """Rows that were chosen at one commit of a store. Their values are read a part at a time, at each use.

    It has Arrow's stream interface, so `pyarrow.table(rows)` and `duckdb.sql("FROM rows")` take it as it is.
    """

    def __init__(self, schema: pa.Schema, parts: Sequence[Part]) -> None:
        self.schema = schema
        self._parts = parts

    def __len__(self) -> int:
        return sum(part.row_count for part in self._parts)

    def __arrow_c_schema__(self) -> Any:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.batches().__arrow_c_stream__(requested_schema)

    def batches(self) -> pa.RecordBatchReader:
        """Return a new stream of the rows, which need not fit in memory together."""
        batches = (batch for part in self._parts for batch in part.read().to_batches())
        return pa.RecordBatchReader.from_batches(self.schema, batches)

    def to_arrow(self) -> pa.Table:
        """Return all rows in one table."""
        return self.batches().read_all()

    def to_ray(self) -> "ray.data.Dataset":
        """Return a Ray Data dataset whose workers read the store. The program must have called `ray.init`."""
        try:
            from flobject_scale.cluster.ray_data import read_parts
        except ModuleNotFoundError as error:
            raise FlobjectError(f"Ray Data needs {error.name}; run `pip install 'ray[data]'`") from None
        return read_parts(self.schema, self._parts)


def frames_dataset(catalogue: Catalogue, names: Sequence[str] | None, filters: Filters) -> Dataset:
    """Return the frames that pass the filters and are not blank, in the store's order."""
    columns = KnownColumns(catalogue)
    names = _chosen_columns(names, [*_FRAME_COLUMNS, *columns.computed], [*columns.types, *BULKY])
    chosen = FrameChoice(catalogue, filters)
    is_bulky = any(name in BULKY for name in names)
    batches = batches_of_frames(chosen, _PICTURES_A_PART) if is_bulky else batches_of_frames(chosen)
    parts = []
    for batch in batches:
        row_count = sum(len(rows) for _shard, rows in batch)
        parts.append(Part(row_count, partial(columns.of_frames, batch, names)))
    empty = columns.of_frames([], names)
    return Dataset(empty.schema, parts)


def shots_dataset(catalogue: Catalogue, names: Sequence[str] | None, filters: Filters, access: Access) -> Dataset:
    """Return the shots that pass the filters, by source and time."""
    columns = KnownColumns(catalogue)
    names = _chosen_columns(names, [*_SHOT_COLUMNS, *columns.computed], columns.types)
    shots = sorted_shots(catalogue, ShotChooser(catalogue, filters, access).all())
    parts = [Part(len(batch), partial(columns.of_shots, batch, names)) for batch in batches_of_shots(shots)]
    empty = columns.of_shots(shots.slice(0, 0), names)
    return Dataset(empty.schema, parts)


def _chosen_columns(names: Sequence[str] | None, default: Sequence[str], known: Collection[str]) -> Sequence[str]:
    """Return the columns that a caller named, after checking that they are `known`. None means the `default` ones."""
    if names is None:
        return default
    if not names:
        raise UsageError("a dataset needs a column; leave `columns` out for the usual ones")
    for name in names:
        if name not in known:
            raise UsageError(f"there is no column {name!r} for these rows; choose from {', '.join(known)}")
    return names
