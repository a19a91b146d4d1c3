"""Reading Parquet without Arrow's threads, which can abort the interpreter as it exits."""

import re
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given
from hypothesis import strategies as st

from flobject_scale.files.s3 import S3
from flobject_scale.settings import Access
from flobject_scale.store import tables
from flobject_scale.store.folder import Folder, Outbox
from flobject_scale.store.parquet import RangeParquetReader
from tests.support.stores import shards


def test_only_one_module_calls_a_parquet_reader_of_arrow():
    call = re.compile(r"\b(ParquetFile|ParquetDataset|read_table)\(|pyarrow\.dataset")
    package = Path(tables.__file__).parents[1]
    assert [path.name for path in package.rglob("*.py") if call.search(path.read_text())] == ["parquet.py"]


def frames_file(store):
    return store.folder.fetch(shards(store)[0].file)


def test_neighbouring_columns_come_from_s3_in_one_request_on_the_calling_thread(reference, bucket, monkeypatch):
    folder = Folder(f"s3://{bucket}/store", Access())
    file = Outbox(folder, 0).put("frames", "parquet", frames_file(reference))
    threads = []
    read = S3.read
    monkeypatch.setattr(S3, "read", lambda *arguments: threads.append(threading.get_ident()) or read(*arguments))
    tables.read_group(folder, file, 0, ["frame_id", "time", "shot", "blank", "crop"])
    assert threads == [threading.get_ident()] * 2  # the footer, and then the columns


@given(st.lists(st.sampled_from(tables.FRAMES.names), min_size=1, unique=True))
def test_any_columns_read_by_ranges_are_those_that_arrow_reads(reference, columns):
    data = frames_file(reference)
    reader = RangeParquetReader(lambda start, stop: data[start:stop], len(data))
    assert reader.read_group(0, columns).equals(pq.ParquetFile(pa.BufferReader(data)).read_row_group(0, columns))
