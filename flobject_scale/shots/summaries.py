"""One value for a shot, from the values of its frames."""

from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def summarised(values: pa.ChunkedArray, shot_rows: pa.ChunkedArray, shot_count: int) -> pa.Array:
    """Return each shot's mean number or vector, its most common text, or whether over half of its frames have a flag.

    A shot gets null if it has no frame here, or if any of its frames lacks the value.

    Args:
        values: one for each frame. A shot's frames are together, and in order of time.
        shot_rows: for each frame, its shot's number, which is below `shot_count`.
        shot_count: the length of the result.
    """
    rows = shot_rows.to_numpy()
    incomplete_shots = rows[pc.is_null(values, nan_is_null=True).to_numpy()]
    is_used = ~np.isin(rows, incomplete_shots)
    rows = rows[is_used]
    used = values.filter(is_used).combine_chunks()
    if not len(used):
        return pa.nulls(shot_count, _summary_type(values.type))

    starts = np.flatnonzero(np.diff(rows, prepend=-1))  # each shot's first frame
    # For each shot, the position of its summary, or null if it has none.
    positions = pc.index_in(np.arange(shot_count), pa.array(rows[starts]))
    return _summaries(used, starts).take(positions)


def _summary_type(frame_type: pa.DataType) -> pa.DataType:
    """Return the type of a shot's summary of frames' values. The mean of integers is a float."""
    return pa.float64() if pa.types.is_integer(frame_type) else frame_type


def _summaries(values: pa.Array, starts: np.ndarray) -> pa.Array:
    """Return the summary of each run of values, given where the runs start."""
    if pa.types.is_string(values.type):
        runs = np.split(values.to_numpy(zero_copy_only=False), starts[1:])
        return pa.array(map(mode, runs), pa.string())  # a tie goes to the earliest
    if pa.types.is_list(values.type):
        means = _means(values.flatten().to_numpy().reshape(len(values), -1), starts)
        return pa.FixedSizeListArray.from_arrays(means.ravel(), means.shape[1]).cast(values.type)
    means = _means(values.to_numpy(zero_copy_only=False)[:, None], starts)[:, 0]
    return pa.array(means > 0.5 if pa.types.is_boolean(values.type) else means)


def _means(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the (runs, d) float64 means of (frames, d) values."""
    sizes = np.diff(starts, append=len(values))
    means = np.add.reduceat(values, starts, dtype=np.float64) / sizes[:, None]
    # Rounding would make the mean of three times 0.1 a little more, and so fail `x <= 0.1`.
    return means.clip(np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts))
