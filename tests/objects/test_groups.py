"""A group lasts as long as its videos do, however they leave."""

import shutil

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from flobject_scale.media.pieces import READER_VERSION
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.objects import sampling
from flobject_scale.stages import backlog, table_files
from flobject_scale.stages.table_files import delete_source_rows
from flobject_scale.store import tables
from tests.support.films import shot, write_video
from tests.support.stores import make_corpus, quick_store, rows


@pytest.fixture(scope="module")
def discovered(tmp_path_factory):
    """A store in which the films in `films`, and not the one in `others`, have a group named square."""
    folder = tmp_path_factory.mktemp("groups")
    store = quick_store(folder / "store", extract__size=128, features__words=300, train__sweeps=30)
    store.run([make_corpus(folder / "films", range(6)), make_corpus(folder / "others", [6])])
    store.discover(folder / "films")
    store.edit_groups(store.groups()[0].id, name="square")
    return folder


@pytest.fixture
def store(discovered, tmp_path):
    """A copy of it, with its own films."""
    shutil.copytree(discovered, tmp_path, dirs_exist_ok=True)
    store = quick_store(tmp_path / "store", extract__size=128, features__words=300, train__sweeps=30)
    store.relocate(discovered, tmp_path)
    return store


def names(store):
    return {row["name"] for row in rows(store, "groups") if row["name"] or row["centre"]}


def drop_objects(store):
    """Do as a new model does before it finds the objects again."""
    with store._editing() as work:
        delete_source_rows(work, list(work.catalogue.sources.rows()), place="objects", due_again=True)


def test_the_sample_is_the_same_however_few_rows_are_let_through_at_first(store, monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_CLUSTERED", 3)
    with store._editing() as work:
        objects = table_files.read_files(work.folder, work.state.of_kind("objects"))
        ungrouped = objects.drop_columns("group").append_column("group", pa.nulls(len(objects), pa.int32()))
        files = [table_files.put_rows(work.outbox, "objects", ungrouped, "", None)]
        samples = []
        for spare in (0.01, 1000):
            monkeypatch.setattr(sampling, "_SPARE", spare)
            samples.append(sampling.ungrouped_sample(work, files))
    assert len(samples[0]) == 3
    assert samples[0] == samples[1]


def test_regrouping_merges_small_files_and_changes_no_row(store, tmp_path, monkeypatch):
    before = sorted(rows(store, "objects"), key=repr)
    monkeypatch.setattr(backlog, "_TASK_SECONDS", (0, 0))
    monkeypatch.setattr(table_files, "_MOST_SMALL_FILES", 1)
    with store._editing() as work:
        work.commit(drop=[*work.state.of_kind("objects"), *work.state.of_kind("groups")])
    store.discover(tmp_path / "films")
    assert len(store.reader.state().of_kind("objects")) == 1
    assert sorted(rows(store, "objects"), key=repr) == before


def test_a_group_goes_with_videos_that_are_gone(store, tmp_path):
    shutil.rmtree(tmp_path / "films")
    store.remove(tmp_path / "films", gone=True)
    assert names(store) == set()


def test_a_group_goes_with_videos_that_are_replaced(store, tmp_path):
    for number, film in enumerate(sorted((tmp_path / "films").iterdir())):
        write_video(film, shot(20 + number, 30))
    store.extract(tmp_path / "films")
    assert names(store) == set()


def test_a_group_keeps_its_name_while_its_videos_are_extracted_again(store, tmp_path, monkeypatch):
    before = {row["source_id"] for row in rows(store, "sources")}
    monkeypatch.setattr("flobject_scale.ingest.upgrading.READER_VERSION", READER_VERSION + 1)
    monkeypatch.setattr("flobject_scale.pipeline.hand_on_rows", lambda *_, **__: None)  # as after a key-frame pass
    store.extract(tmp_path / "films", refresh=True)
    assert {row["source_id"] for row in rows(store, "sources")} != before
    assert rows(store, "objects") == []
    assert "square" in names(store)


def test_a_group_without_objects_lasts_until_its_last_video_goes(store, tmp_path):
    drop_objects(store)
    store.remove(tmp_path / "others")
    assert "square" in names(store)
    store.extract(make_corpus(tmp_path / "more", [7]))
    store.remove(tmp_path / "films")
    assert names(store) == set()


def test_unlikely_objects_do_not_keep_a_group(store, tmp_path):
    before = set(store.reader.state().of_kind("objects"))
    store.discover(tmp_path / "others")
    [other] = (row["source_id"] for row in rows(store, "sources") if "others" in row["source"])
    with store._editing() as work:
        for file in set(work.state.of_kind("objects")) - before:
            table = tables.read(work.folder, file)
            is_other = pa.array(tables.is_of(table, pa.array([other])))
            scores = pc.if_else(is_other, pa.scalar(LIKELY_SCORE / 2, pa.float32()), table["score"])
            data = tables.encoded(table.set_column(table.column_names.index("score"), "score", scores))
            fields = {"recipe": file.recipe, "span": file.span, "counts": file.counts}
            work.commit([work.outbox.put("objects", "parquet", data, **fields)], [file])
    [square] = (row["group"] for row in rows(store, "groups") if row["name"])
    assert any(row["group"] == square and row["frame_id"].startswith(other) for row in rows(store, "objects"))
    store.remove(tmp_path / "films")
    assert "square" not in names(store)
