"""Tables that Ray Data's workers read for themselves. Importing this needs pandas, as Ray Data does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.data import Dataset, Datasource, ReadTask, read_datasource
from ray.data.block import BlockMetadata

from flobject_scale.errors import UsageError

Part = tuple[int, Callable[[], pa.Table]]  # a count of rows, and a function that reads them


def read_parts(schema: pa.Schema, parts: Sequence[Part]) -> Dataset:
    """Return a lazy dataset with one task for each part."""
    # Ray Data would otherwise start a Ray with its own defaults, which ask cloud services where they run.
    if not ray.is_initialized():
        raise UsageError("a Ray Data dataset runs on your program's Ray; call `ray.init` first")
    parts = parts or [(0, schema.empty_table)]
    return read_datasource(_Store(schema, parts), override_num_blocks=len(parts))


class _Store(Datasource):
    """A Ray Data source whose blocks are read by the parts' own functions."""

    def __init__(self, schema: pa.Schema, parts: Sequence[Part]) -> None:
        super().__init__()
        self._schema = schema
        self._parts = parts

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        """Return one task for each part, whatever parallelism Ray asks for."""
        tasks = []
        for row_count, read in self._parts:
            metadata = BlockMetadata(num_rows=row_count, size_bytes=None, exec_stats=None)
            tasks.append(ReadTask(partial(_blocks, read), metadata, self._schema, per_task_row_limit))
        return tasks


def _blocks(read: Callable[[], pa.Table]) -> list[pa.Table]:
    """Read a part, as the list of blocks that a `ReadTask` must return."""
    return [read()]
