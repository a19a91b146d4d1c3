"""The manifest's columns, and the folders of MP4 files that a split makes."""

import json
import math
import shutil
from dataclasses import replace
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flobject_scale import quality
from flobject_scale.errors import UsageError
from flobject_scale.export import clip_folder
from flobject_scale.export.manifest import json_of
from tests.shots.test_clips import manifest
from tests.support.films import shot, write_video
from tests.support.stores import flobject, quick_store

SMALL = {"size": 32, "fps": 5}


def mine(frames):
    """Its names and values are all awkward."""
    return [{"Size": 2, "endless": math.inf, "colour": [1, 0.5], "word": "a", "late": time} for time in frames.times]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("manifest")
    store = quick_store(root / "store")
    store.extract(write_video(root / "a.mp4", chain(shot(1, 20, 96, 64, 1), shot(2, 20, 96, 64, 1))))
    return store


@pytest.fixture
def store(made, tmp_path):
    return quick_store(shutil.copytree(made.folder.uri, tmp_path / "store"))


def paths(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.mp4"))


def test_a_row_has_the_columns_of_its_own_clip(store, tmp_path):
    store.compute(mine)
    store.export_clips(tmp_path / "out", window=0.4, **SMALL)
    rows = manifest(tmp_path / "out")
    assert all(row["start"] <= row["late"] < row["end"] for row in rows)
    assert all(row[name] is not None for row in rows for name in quality.COLUMN_NAMES)
    expected = {"fps": 5, "_Size": 2, "endless": None, "colour": [1, 0.5], "word": "a", "tags": None, "split": None}
    assert {name: rows[0][name] for name in expected} == expected
    assert json.loads(json_of(rows[0])) == rows[0]


def test_a_column_that_is_behind_is_null_with_a_warning(store, tmp_path):
    store.compute(mine)
    store.extract(write_video(tmp_path / "b.mp4", shot(3, 20, 96, 64, 1)))
    done = flobject("export", "clips", "--store=store", "--out=out", "--workers=0", cwd=tmp_path)
    assert "1 clips have no mine; run `flobject compute" in done.stderr
    assert [(row["word"], row["fps"]) for row in manifest(tmp_path / "out")] == [("a", 25), ("a", 25), (None, 25)]


def test_another_selections_rows_keep_their_columns(store, tmp_path):
    store.compute(mine)
    store.export_clips(tmp_path / "out", end=0.1)
    before = manifest(tmp_path / "out")
    store.export_clips(tmp_path / "out", start=1)
    assert manifest(tmp_path / "out")[:1] == before


def test_an_earlier_releases_manifest_is_taken_up_and_an_extended_one_is_refused(store, tmp_path):
    path = tmp_path / "out/manifest.parquet"
    store.export_clips(path.parent)
    table = pq.read_table(path)
    pq.write_table(table.append_column("caption", pa.array(["one", "two"])), path)
    with pytest.raises(UsageError, match="is not from an export"):
        store.export_clips(path.parent)
    pq.write_table(table.select(range(table.column_names.index("score") + 1)).replace_schema_metadata(), path)
    shutil.rmtree(path.parent / ".flobject")
    assert store.export_clips(path.parent, end=0.1).others == 1


def test_a_window_is_stale_once_a_cut_runs_through_it(store, tmp_path, monkeypatch):
    out = tmp_path / "out"
    store.export_clips(out, window=0.4, **SMALL)
    first, second = store.shots()
    across = replace(store.events()[0], start=first.end - 0.2, end=second.start + 0.2)
    store.export_clips(out, [across], **SMALL)
    shots = clip_folder.stored_shots(store.reader.catalogue()).sort_by("start")
    moved = shots.drop_columns(["start", "end"]).append_column("start", [[0, 1.0]]).append_column("end", [[1.0, 1.6]])
    monkeypatch.setattr(clip_folder, "stored_shots", lambda *_, **__: moved)
    store.export_clips(out, min_duration=60)
    assert [round(row["start"], 1) for row in manifest(out)] == [0, 0.4, 0.6, 1.2]


def test_a_clip_moves_to_its_new_side_without_being_encoded_again(store, tmp_path):
    out = tmp_path / "out"
    store.export_clips(out, split={"train": 1}, **SMALL)
    assert store.export_clips(out, split={"val": 1}, **SMALL).written == 0
    assert [path.partition("/")[0] for path in paths(out)] == ["val", "val"]
    assert [(row["file"], row["split"]) for row in manifest(out)] == [(path, "val") for path in paths(out)]

    other = quick_store(shutil.copytree(store.folder.uri, tmp_path / "other"))
    with pytest.raises(UsageError, match="another store's split"):
        other.export_clips(out, split={"train": 1}, **SMALL)
