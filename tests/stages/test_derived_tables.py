"""The contract of a derived table, for each of them and for one that is new."""

import re
import shutil
import sys
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pytest
import ray

from flobject_scale import column, pipeline
from flobject_scale.cluster.pool import LocalPool
from flobject_scale.columns.loading import load_function
from flobject_scale.columns.table import ColumnTable
from flobject_scale.copies.duplicates.finding import Links
from flobject_scale.encoders.builtin import model_file
from flobject_scale.ingest.rewriting import merge_all_shards
from flobject_scale.labels.annotate import Annotations
from flobject_scale.media.pieces import READER_VERSION
from flobject_scale.objects.discovery import Objects
from flobject_scale.objects.groups import Centres
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.shots.table import ShotsTable
from flobject_scale.stages import backlog, filling, filling_task, table_files
from flobject_scale.stages.coverage import Coverage
from flobject_scale.stages.filling import due_shards, fill
from flobject_scale.stages.frame_table import FrameTable
from flobject_scale.stages.table import Choice
from flobject_scale.store import tables
from flobject_scale.tracks.stage import tables_of
from flobject_scale.upkeep.opening import pool_of, working
from tests.support.films import shot, write_video
from tests.support.stores import make_corpus, quick_store, rows
from tests.support.streets import few_negatives, imported, write_streets


class Sizes(FrameTable):
    """All that a new table needs. It lies where users' columns do, so that the store looks after it."""

    stage = "sizes"
    place = "columns/sizes"
    schema = pa.schema([("frame_id", pa.string()), ("bytes", pa.int64())])
    reads = ("frame_id", "image")

    def __init__(self, recipe="1"):
        self.recipe = recipe

    def rows_for(self, context, frames):
        return [{"frame_id": frame["frame_id"], "bytes": len(frame["image"])} for frame in frames.to_pylist()]


@column
def corners(frames):
    return [{"corner": image[0, 0], "is_wide": image.shape[1] > 150} for image in frames.images]


def objects_table(work):
    features = work.settings.features
    return Objects(model_file(work.state, features), Centres.of(work.catalogue, features), uses_gpus=False)


class Case(NamedTuple):
    place: str
    make: Callable
    coverage: Coverage = Coverage.EVERY_FRAME


CASES = [
    Case("shots", lambda _: ShotsTable()),
    Case("links", lambda _: Links()),
    Case("tracklets", lambda work: tables_of(work)[0]),
    Case("tracks", lambda work: tables_of(work)[1]),
    Case("objects", objects_table, Coverage.EVERY_SHOT),
    Case("annotations/detect", lambda work: Annotations(work, "detect"), Coverage.EVERY_SHOT),
    Case(Sizes.place, lambda _: Sizes()),
    Case("columns/corners", lambda work: ColumnTable(load_function(corners), work.state)),
]


@pytest.fixture(params=CASES, ids=lambda case: case.place)
def case(request):
    return request.param


@contextmanager
def opened(store):
    with working(store.folder, store.choices, store.progress, workers=0) as work:
        yield work


def filled(store, case, pool=None, **options):
    with opened(store) as work:
        if case.place == "tracks":
            fill(work, tables_of(work)[0])  # they are joined from the tracklets
        work.pool = pool or LocalPool()
        return fill(work, case.make(work), **{"coverage": case.coverage} | options)


def rows_of(store, case):
    return sorted(rows(store, case.place), key=repr)


def is_complete(store, case):
    with opened(store) as work:
        return not due_shards(work, case.make(work), case.coverage)


def emptied(store, case):
    with opened(store) as work:
        work.commit(drop=work.state.of_kind(case.place))
    return store


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A store with every table, and shards of labelled pictures and of two runs' films."""
    folder = tmp_path_factory.mktemp("derived")
    store = quick_store(folder / "store", features__words=20, train__sweeps=2)
    with few_negatives():
        imported(store, write_streets(folder))
    store.extract(make_corpus(folder / "films", range(2)))
    store.run(make_corpus(folder / "films", range(4)))
    for case in CASES:
        filled(store, case)
    return store


@pytest.fixture
def store(finished, tmp_path):
    return quick_store(shutil.copytree(finished.folder.uri, tmp_path / "store"), features__words=20, train__sweeps=2)


@pytest.fixture
def films(finished):
    return Path(finished.folder.uri).with_name("films")


@pytest.fixture(scope="module")
def two_workers():
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests
    with pool_of(2, None, Settings(), Progress(quiet=True), lambda: bool) as pool:
        yield pool


@pytest.fixture
def small_tasks(monkeypatch):
    monkeypatch.setattr(backlog, "_TASK_SECONDS", (0, 0))


def test_a_finished_table_is_not_read_or_written_again(store, case, monkeypatch):
    commits = store.reader.state().length
    monkeypatch.setattr(filling_task, "choose", lambda *_: 1 / 0)
    assert filled(store, case).frames == 0
    assert store.reader.state().length == commits


def test_a_dry_run_counts_the_frames_and_writes_nothing(store, case):
    commits = emptied(store, case).reader.state().length
    estimate = filled(store, case, dry_run=True)
    assert store.reader.state().length == commits
    assert 0 < estimate.frames == filled(store, case).frames


def test_an_interrupted_run_keeps_its_work_and_ends_the_same(store, finished, case, small_tasks, monkeypatch):
    due = filled(emptied(store, case), case, dry_run=True).frames
    outputs = []
    run_task = filling_task.run_task

    def stop_after_some_frames(*given):
        if any(done.frames for output in outputs for done in output.done):
            raise ZeroDivisionError
        outputs.append(run_task(*given))
        return outputs[-1]

    with monkeypatch.context() as patch:
        patch.setattr(filling_task, "run_task", stop_after_some_frames)
        with pytest.raises(ZeroDivisionError):
            filled(store, case)
    assert 0 < filled(store, case).frames < due
    assert rows_of(store, case) == rows_of(finished, case)


def test_two_workers_give_the_same_rows(store, finished, case, two_workers, small_tasks, monkeypatch):
    monkeypatch.setattr(filling, "_SAMPLED_SHARDS", 1)  # so that tasks choose frames too
    monkeypatch.setattr(filling, "_FEW_SHARDS", 1)
    filled(emptied(store, case), case, two_workers)
    assert rows_of(store, case) == rows_of(finished, case)


def test_workers_remove_and_verify(store, films, two_workers, monkeypatch):
    monkeypatch.setattr("flobject_scale.upkeep.opening.pool_of", lambda *_: nullcontext(two_workers))
    monkeypatch.setattr("flobject_scale.upkeep.repair._TASK_SECONDS", 0.01)
    [source_id] = store.reader.catalogue().source_ids([str(films / "clip1.mp4")])
    store.remove(films / "clip1.mp4")
    assert not any(source_id in repr(rows_of(store, case)) for case in CASES)
    damaged = store.reader.state().newest("shots")
    Path(store.folder.uri, damaged.path).write_bytes(b"")
    assert [damage.path for damage in store.verify()] == [damaged.path]


def test_merging_along_the_way_changes_no_row(store, finished, case, small_tasks, monkeypatch):
    monkeypatch.setattr(filling, "_FILES_BETWEEN_MERGES", 1)
    monkeypatch.setattr(filling, "_FILES_A_WORKER", 1)
    monkeypatch.setattr(table_files, "_MOST_SMALL_FILES", 1)
    filled(emptied(store, case), case)
    assert rows_of(store, case) == rows_of(finished, case)
    assert len(store.reader.state().of_kind(case.place)) == 1
    assert is_complete(store, case)


def test_a_task_whose_file_was_replaced_meanwhile_is_asked_again(store, finished, small_tasks, monkeypatch):
    monkeypatch.setattr(filling, "_SAMPLED_SHARDS", 1)
    monkeypatch.setattr("flobject_scale.store.writer._SNAPSHOT_EVERY", 1)  # which deletes what a commit has dropped
    with opened(store) as work:
        table_files.merge_files(work, place=Sizes.place)
        fill(work, Sizes("2"))
    assert sorted(rows(store, Sizes.place), key=repr) == sorted(rows(finished, Sizes.place), key=repr)


def test_a_new_recipe_replaces_rows_from_before_shards_were_merged(store, finished, small_tasks, monkeypatch):
    monkeypatch.setattr(table_files, "_MOST_SMALL_FILES", 1000)
    case = Case(Sizes.place, lambda _: Sizes())
    filled(emptied(store, case), case)
    with opened(store) as work:
        shards_before = len(list(work.catalogue.shards.rows()))
        work.commit(drop=work.state.of_kind("index"))  # shards are not merged across its blocks
        merge_all_shards(work)
        assert len(list(work.catalogue.shards.rows())) < shards_before
        fill(work, Sizes("2"))
    assert rows_of(store, case) == rows_of(finished, case)


def test_the_parts_of_a_shard_share_its_estimate():
    choice = Choice([[row] for row in range(10)], core_seconds=100)
    shares = backlog.Backlog([filling_task.Share(None, (0, 1), choice)], seconds_a_frame=1, due_share=1)
    assert [part.choice.seconds(1) for [part] in shares.take(seconds=40)] == [40, 40, 20]


def test_only_new_frames_are_computed(store, case, tmp_path):
    before = rows_of(store, case)
    with opened(store) as work:
        request = pipeline.ExtractRequest([str(write_video(tmp_path / "new.mp4", shot(9, 30)))], [], False, False)
        pipeline.extract_frames(work, request, pipeline._replace)
        pipeline.update(work, "indexes")
    assert 0 < filled(store, case).frames <= 6
    assert [row for row in rows_of(store, case) if row in before] == before


def test_a_removed_source_leaves_no_row_and_no_work(store, films, case):
    [source_id] = store.reader.catalogue().source_ids([str(films / "clip1.mp4")])
    others = [row for row in rows_of(store, case) if source_id not in repr(row)]
    assert len(others) < len(rows_of(store, case))
    store.remove(films / "clip1.mp4")
    assert rows_of(store, case) == others
    assert is_complete(store, case)


@pytest.fixture(scope="module")
def refreshed(finished, tmp_path_factory):
    """A copy of `finished` in which a later extractor has read every source again."""
    uri = shutil.copytree(finished.folder.uri, tmp_path_factory.mktemp("refreshed") / "store")
    store = quick_store(uri, features__words=20, train__sweeps=2)
    with pytest.MonkeyPatch.context() as patch, few_negatives():
        for name, module in list(sys.modules.items()):
            if name.startswith("flobject_scale.") and hasattr(module, "READER_VERSION"):
                patch.setattr(module, "READER_VERSION", READER_VERSION + 1)
        store.run(refresh=True)
    return store


def rows_by_name(store, case):
    """The table's rows as text, with each source's name in place of its id, which a refresh changes."""
    names = {row["source_id"]: row["source"] for row in rows(store, "sources")}
    any_id = re.compile("|".join(names))
    return sorted(any_id.sub(lambda match: names[match[0]], repr(row)) for row in rows(store, case.place))


def test_a_refresh_gives_the_same_rows_to_the_new_sources(refreshed, finished, case):
    old_ids, new_ids = ({row["source_id"] for row in rows(store, "sources")} for store in (finished, refreshed))
    assert old_ids.isdisjoint(new_ids)
    # `run` keeps links current only in a store that has had `duplicates`, and new frames may have other events.
    if case.place not in ("links", "tracklets", "tracks"):
        assert rows_by_name(refreshed, case) == rows_by_name(finished, case)
    filled(refreshed, case)
    assert rows_by_name(refreshed, case) == rows_by_name(finished, case)
    assert is_complete(refreshed, case)


def test_compacting_leaves_one_file_and_no_work(store, finished, case):
    store.compact()
    assert rows_of(store, case) == rows_of(finished, case)
    assert len(store.reader.state().of_kind(case.place)) == 1
    assert is_complete(store, case)


def test_a_damaged_file_is_made_again(store, finished, case, small_tasks):
    filled(emptied(store, case), case)
    damaged = next(file for file in store.reader.state().of_kind(case.place) if file.counts["rows"])
    Path(store.folder.uri, damaged.path).write_bytes(b"")
    assert len(store.verify()) == 1
    filled(store, case)
    assert rows_of(store, case) == rows_of(finished, case)


@pytest.mark.parametrize("case", CASES[4:], ids=lambda case: case.place)
def test_a_new_recipe_redoes_every_frame_that_had_rows(store, case):
    with opened(store) as work:
        table = case.make(work)
        fill(
            work,
            table,
            coverage=Coverage.EVERY_FRAME,
            sources=work.catalogue.sources.where(pc.field("kind") == "video")[:1],
        )
        before = [row for file in table.files(work.state) for row in tables.read(work.folder, file).to_pylist()]
        table.recipe = "another"
        fill(work, table, coverage=Coverage.EVERY_SHOT)
        assert {file.recipe for file in table.files(work.state)} == {"another"}
    assert rows_of(store, case) == sorted(before, key=repr)
