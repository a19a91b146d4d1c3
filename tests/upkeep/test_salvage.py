"""A damaged frames file keeps the rows that can be proved right."""

import random
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from flobject_scale.store import tables
from flobject_scale.store.shards import PARTNER_COLUMNS
from flobject_scale.upkeep.salvage import readable_frames
from tests.support.films import scenery, shot, write_video
from tests.support.stores import contents, quick_store, rows


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A store whose one frames file has three row groups, and its films."""
    folder = tmp_path_factory.mktemp("salvage")
    for seed in range(5):
        write_video(folder / f"films/clip{seed}.mp4", shot(seed, 30, 96, 64), rate=5)
    store = quick_store(folder / "store")
    store.run(folder / "films")
    store.compact()
    return store, folder / "films"


def frames_file(store):
    [path] = Path(store.folder.uri).glob("frames/*")
    return path


def flipped(data, at, mask=1):
    return data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :]


def middle_of(path, group, column):
    """The position of a byte in the middle of one row group's column."""
    chunks = pq.read_metadata(path).row_group(group).to_dict()["columns"]
    chunk = next(chunk for chunk in chunks if chunk["path_in_schema"].split(".")[0] == column)
    return (chunk["dictionary_page_offset"] or chunk["data_page_offset"]) + chunk["total_compressed_size"] // 2


def test_no_flipped_byte_gives_a_wrong_row(whole):
    data = frames_file(whole[0]).read_bytes()
    right = {row["frame_id"]: row for row in rows(whole[0])}
    as_still = dict.fromkeys(PARTNER_COLUMNS) | {"moving": False}
    choose = random.Random(0)
    footer = int.from_bytes(data[-8:-4], "little")
    for start in [0, len(data) - footer] * 15:
        damaged = flipped(data, choose.randrange(start, len(data)), choose.randrange(1, 256))
        for row in readable_frames(damaged, len(data)).to_pylist():
            assert row in (right[row["frame_id"]], right[row["frame_id"]] | as_still)


@pytest.mark.parametrize("column", ["frame_id", "image", "flow"])
def test_compact_keeps_the_readable_rows_until_the_videos_are_back(whole, tmp_path, column):
    reference, films = whole
    store = quick_store(shutil.copytree(reference.folder.uri, tmp_path / "store"))
    path = frames_file(store)
    path.write_bytes(flipped(path.read_bytes(), middle_of(path, 1, column)))
    away = films.rename(tmp_path / "away")
    try:
        store.verify()
        store.compact()
        before = reference.status()
        status = store.status()
        assert before.pairs - tables.ROW_GROUP <= status.pairs < before.pairs
        assert status.frames == (before.frames if column == "flow" else len(rows(store)))
        assert status.partial
        assert status.unindexed == 0
        assert store.search(scenery(0))
        assert store.shots()
        assert store.verify() == []
    finally:
        away.rename(films)
    store.run(films)
    assert contents(store) == contents(reference)
