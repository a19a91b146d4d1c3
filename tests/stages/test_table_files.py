"""Merging the files of a derived table."""

import pyarrow as pa

from flobject_scale.settings import Settings
from flobject_scale.stages import table_files
from flobject_scale.store.folder import Folder, Outbox


def test_a_merged_file_has_the_sums_of_its_files_counts(tmp_path):
    outbox = Outbox(Folder(str(tmp_path), Settings().store), claim=0)
    rows = pa.table({"frame_id": ["a", "b"]})
    files = [table_files.put_rows(outbox, "sizes", rows, "1", None, counts) for counts in ({"new": 1}, {}, {"new": 2})]
    _, merged = table_files._merged(outbox, files)
    assert merged.counts == {"rows": 6, "new": 3}
