"""Which frame each vector of a shard is. The table is in Arrow's own format, so that it can be memory-mapped."""

import posixpath
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.store.ledger import frame_id

Found = tuple[float, dict[str, Any]]  # a distance, and a row of the index

FRAME_COLUMNS = ("frame_id", "source", "time", "shot_start", "shot_end", "moving")


def encoded(rows: pa.Table) -> bytes:
    """A video's frames share their source and the start of their ids, so each is stored once."""
    identities = pc.list_element(pc.split_pattern(rows["frame_id"], "-"), 0)
    table = rows.drop_columns("frame_id").append_column("identity", identities).combine_chunks()
    columns = {name: table[name] for name in table.column_names}
    table = pa.table(columns | {name: columns[name].dictionary_encode() for name in ("identity", "source", "shard")})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def decoded(source: pa.NativeFile) -> pa.RecordBatch:
    return pa.ipc.open_file(source).get_batch(0)


def rows_at(rows: pa.RecordBatch, numbers: list[int]) -> list[dict[str, Any]]:
    found = rows.take(pa.array(numbers, pa.int64())).to_pylist()
    return [row | {"frame_id": frame_id(row["identity"], row["time"])} for row in found]


@dataclass(frozen=True)
class Among:
    """Which frames a search may return."""

    sources: pa.Array | pa.ChunkedArray | None = None
    shots: pa.Table | None = None  # with `source` and `shot_start`
    without: Collection[str] = ()  # sources
    videos: bool = False  # only moving pairs, and one hit for each source
    start: float | None = None  # seconds into a video; a still has no time, and so never passes these two
    end: float | None = None

    def allows(self, rows: pa.RecordBatch) -> np.ndarray | None:
        """None for all of them."""

        def by_source(test: Callable[[pa.Array], pa.Array]) -> pa.Array:
            return test(rows["source"].dictionary).take(rows["source"].indices)

        tests = [rows["moving"]] if self.videos else []
        if self.sources is not None:
            tests.append(by_source(lambda sources: pc.is_in(sources, self.sources)))
        if self.without:
            tests.append(by_source(lambda sources: pc.invert(pc.is_in(sources, pa.array(list(self.without))))))
        if self.shots is not None:
            tests.append(pc.is_in(_shot_keys(rows), _shot_keys(self.shots)))
        for compare, limit in ((pc.greater_equal, self.start), (pc.less_equal, self.end)):
            if limit is not None:
                tests.append(compare(rows["time"], float(limit)).fill_null(False))
        return np.logical_and.reduce([test.to_numpy(zero_copy_only=False) for test in tests]) if tests else None


def video_of(source: str, time: float | None) -> str:
    """Listed pairs in one folder are most likely frames of one film."""
    return posixpath.dirname(source) if time is None else source


def nearest_of_shots(rows: pa.RecordBatch, distances: list[float], numbers: pa.Array) -> list[Found]:
    """Of rows in order of distance, each shot's nearest and any that tie with it. A long shot can have thousands."""
    keys = rows.select(["source", "time", "shot_start"]).take(numbers).append_column("number", numbers)
    shots = keys["source"].indices.to_numpy() + 1j * keys["shot_start"].fill_null(-1).to_numpy()
    _, firsts, shot = np.unique(shots, return_index=True, return_inverse=True)
    lengths = np.array(distances)
    kept = np.flatnonzero(lengths == lengths[firsts][shot])
    return list(zip(lengths[kept].tolist(), keys.take(kept).to_pylist(), strict=True))


def best_of_each(found: Iterable[Found], *, videos: bool) -> list[Found]:
    """The nearest frame of each shot or video, nearest first."""
    best: dict[tuple[str, float | None], Found] = {}
    for distance, row in sorted(found, key=lambda pair: (pair[0], pair[1]["source"], pair[1]["time"] or 0.0)):
        key = (video_of(row["source"], row["time"]), None) if videos else (row["source"], row["shot_start"])
        best.setdefault(key, (distance, row))
    return list(best.values())


def _shot_keys(rows: pa.Table | pa.RecordBatch) -> pa.Array:
    source, start = (rows[name].cast(pa.string()).fill_null("") for name in ("source", "shot_start"))
    return pc.binary_join_element_wise(source, start, "\n")
