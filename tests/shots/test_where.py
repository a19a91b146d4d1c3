"""Filtering by computed columns, and datasets that have them."""

import json
import shutil
from statistics import fmean

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from typer.testing import CliRunner

from flobject_scale.api import queries
from flobject_scale.cli import app
from flobject_scale.cluster.session import session
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.media import jpeg
from flobject_scale.shots import columns, table
from flobject_scale.shots.summaries import summarised
from flobject_scale.upkeep.opening import working
from tests.support.films import handheld, scenery, write_video
from tests.support.stores import quick_store, rows


def measures(frames):
    """Values that follow from a frame's time, so that a test knows them. A still's time counts as 9."""
    times = [9.0 if time is None else time for time in frames.times]
    return [
        {"late": time, "is_late": time > 0.1, "word": "late" if time > 0.1 else "early", "pair": [time, 1.0]}
        for time in times
    ]


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A film of two shots and a black one, a film of one shot, and a still; with the columns of `measures`."""
    folder = tmp_path_factory.mktemp("where")
    first, second, third = (scenery(seed, 128, 96) for seed in range(3))
    write_video(folder / "in/a.mp4", [first] * 20 + [second] * 30 + [np.zeros_like(first)] * 15)
    write_video(folder / "in/b.mp4", [third] * 40)
    Image.fromarray(scenery(3, 128, 96)).save(folder / "in/c.png")
    store = quick_store(folder / "store")
    store.extract(folder / "in")
    store.index()
    store.compute(measures)
    return store


@pytest.fixture
def copy(measured, tmp_path):
    return quick_store(shutil.copytree(measured.folder.uri, tmp_path / "store"))


@pytest.fixture
def behind(copy, tmp_path):
    """A copy with one more film, which has not been computed."""
    copy.extract(write_video(tmp_path / "new.mp4", [scenery(4, 128, 96)] * 10))
    copy.index()
    return copy


def places(spans):
    return sorted((span.source[-5:], span.start or 0) for span in spans)


def usable_frames(store):
    return [frame for frame in rows(store) if not frame["blank"]]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array([1, 2, 6, 4, None]), [3.0, None, None]),
        (pa.array([0.1, 0.1, 0.1, 1, float("nan")]), [0.1, None, None]),
        (pa.array([True, False, True, True, False]), [True, None, False]),
        (pa.array(["b", "a", "a", "z", "a"]), ["a", None, "z"]),
        (pa.array([[1, 0], [2, 0], [3, 3], [1, 1], None], pa.list_(pa.float32())), [[2, 1], None, None]),
        (pa.nulls(5), [None, None, None]),
    ],
    ids=["numbers", "equal numbers", "flags", "texts", "vectors", "no values"],
)
def test_a_shots_value_sums_up_those_of_its_frames(values, expected):
    shot_rows = pa.chunked_array([[0, 0, 0, 2, 2]])
    assert summarised(pa.chunked_array([values]), shot_rows, 3).to_pylist() == expected


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("late > 1", [("a.mp4", 0.8)]),
        ("late < 1 and duration < 1", [("a.mp4", 0)]),
        ("is_late and word == 'late' and pair[0] < 1", [("a.mp4", 0), ("b.mp4", 0)]),
        ("time < 1 and source_width == 128 and 'b.mp4' in source", [("b.mp4", 0)]),
    ],
)
def test_a_listing_and_a_search_choose_the_same_shots(measured, where, expected):
    assert places(measured.shots(where=f"not blank and {where}")) == expected
    assert places(measured.search(scenery(9), where=f"kind == 'video' and {where}")) == expected


def test_a_search_judges_a_still_by_its_own_value(measured):
    assert places(measured.search(scenery(9), where="late > 1")) == [("a.mp4", 0.8), ("c.png", 0)]


def test_a_search_refuses_a_still_that_lacks_a_value(measured):
    with pytest.raises(FlobjectError, match=r"the still .*c.png, which has no duration; write `duration is not None"):
        measured.search(scenery(9), where="duration > 1")


def test_samples_go_by_each_frames_own_value(measured):
    found = sorted(sample["frame_id"] for sample in measured.samples((8, 8), where="0.5 < late < 1.1"))
    assert found == [frame["frame_id"] for frame in usable_frames(measured) if 0.5 < (frame["time"] or 0) < 1.1]


def test_a_blank_shot_is_refused_with_the_way_to_go_on(measured):
    with pytest.raises(FlobjectError, match=r"the shot at 2 s of .*a.mp4, which is blank .* `not blank and"):
        measured.shots(where="late > 1")


def test_a_row_that_another_filter_drops_may_lack_a_value(measured):
    assert places(measured.shots(where="late > 1", without_flags="black")) == [("a.mp4", 0.8)]


@pytest.mark.parametrize("expression", ["late > 1", "late is not None and late > 1", "pair[0] is None or late > 1"])
def test_a_column_that_is_behind_is_refused_until_it_is_computed(behind, expression):
    for ask in (behind.shots, behind.samples, behind.dataset, lambda where: behind.search(scenery(9), where=where)):
        with pytest.raises(FlobjectError, match=r"new.mp4, for which late has not been computed yet; run `flobject"):
            ask(where=f"not blank and ({expression})")
    assert len(behind.shots(where="'new' not in source and late is not None and late > 1")) == 1
    behind.compute(measures)
    assert len(behind.shots(where="not blank and late > 1")) == 1


def test_a_repeat_that_a_search_leaves_out_may_lack_a_value(tmp_path):
    write_video(tmp_path / "in/film.mp4", handheld(1, 70))
    write_video(tmp_path / "in/small.mp4", (picture[::2, ::2] for picture in handheld(1, 70)))
    store = quick_store(tmp_path / "store", extract__size=180)
    store.extract(tmp_path / "in")
    store.duplicates()
    store.compute(measures, tmp_path / "in/film.mp4")
    hits = store.search(scenery(9), where="late >= 0", without_repeats=True)
    assert {hit.source for hit in hits} == {str(tmp_path / "in/film.mp4")}


def test_an_index_beyond_any_integer_is_refused(measured):
    with pytest.raises(UsageError, match="too large"):
        measured.shots(where=f"pair[{10**20}] > 0")


def test_an_unknown_name_gets_the_computed_columns_too(measured):
    with pytest.raises(UsageError, match=r"no column `lat`.*late \(number\)"):
        measured.shots(where="lat > 1")


def test_an_export_remembers_its_expression_however_it_is_spaced(copy, tmp_path):
    out = tmp_path / "clips"
    assert copy.export_clips(out, where="not blank and late > 1").written == 1

    def negated(frames):
        return [{"late": -value["late"]} for value in measures(frames)]

    copy.drop_column("measures")
    with pytest.raises(UsageError, match="no column `late`"):
        copy.export_clips(out, where="not blank and late > 1")
    assert len(pq.read_table(out / "manifest.parquet")) == 1

    copy.compute(negated)
    arguments = ["export", "clips", "--store", copy.folder.uri, "--out", str(out), "--workers=0", "--json"]
    said = CliRunner().invoke(app, [*arguments, "--where", "(not blank) and late>1"], catch_exceptions=False)
    assert json.loads(said.stdout)["removed"] == 1


def test_a_search_beside_a_run_decodes_only_the_videos_of_its_best_hits(copy, monkeypatch):
    with working(copy.folder, {}, copy.progress, workers=0) as work:
        work.commit(drop=work.state.of_kind("shots"))
    decoded = []
    parts_in = table.parts_in
    monkeypatch.setattr(table, "parts_in", lambda *given: decoded.extend(given[-1].values()) or parts_in(*given))
    monkeypatch.setattr(queries, "_FEW_FRAMES", 0)
    monkeypatch.setattr(queries, "_CANDIDATES_PER_HIT", (1,))
    for _ in range(2):
        assert places(copy.search(scenery(2, 128, 96), 1, min_duration=1)) == [("b.mp4", 0)]
    assert [video.source[-5:] for video in decoded] == ["b.mp4"]


def test_a_dataset_of_frames_has_their_computed_columns(measured):
    frames = measured.dataset().to_arrow().sort_by("frame_id")
    assert frames["frame_id"].to_pylist() == [frame["frame_id"] for frame in usable_frames(measured)]
    assert frames["late"].to_pylist() == frames["time"].fill_null(9).to_pylist()


def test_a_dataset_of_shots_has_the_means_of_their_frames(measured, monkeypatch):
    monkeypatch.setattr(columns, "_BATCH_SECONDS", 2)  # several parts
    *usable, blank = measured.dataset("shots").to_arrow().sort_by("start").to_pylist()
    for shot in usable:
        own = [frame for frame in rows(measured) if frame["source"] == shot["source"]]
        mean = fmean(frame["time"] for frame in own if shot["start"] <= frame["time"] < shot["end"])
        assert shot["late"] == pytest.approx(mean)
        assert shot["pair"] == pytest.approx([mean, 1])
    assert blank["late"] is None


def test_a_dataset_of_frames_can_have_pictures_and_their_shots_columns(measured):
    frames = pa.table(measured.dataset(columns=["image", "flow", "duration"], where="late > 1.5")).to_pylist()
    assert {jpeg.decode(frame["image"]).shape for frame in frames} == {(96, 128, 3)}
    assert {frame["duration"] for frame in frames} - {1.6} == {1.2, None}


@pytest.mark.parametrize("kind", ["frames", "shots"])
def test_an_empty_dataset_has_its_columns(measured, kind):
    assert measured.dataset(kind, where="width < 0").to_arrow().schema == measured.dataset(kind).schema


@pytest.mark.parametrize(("kind", "names"), [("clips", None), ("shots", ["image"]), ("frames", [])])
def test_a_wrong_dataset_is_refused(measured, kind, names):
    with pytest.raises(UsageError):
        measured.dataset(kind, columns=names)


def test_duckdb_queries_a_dataset_again_and_again(measured):
    frames = measured.dataset()
    for _ in range(2):
        assert duckdb.sql("SELECT count(*), max(late) FROM frames").fetchall() == [(len(frames), 9)]


def test_ray_datas_workers_read_a_dataset(measured):
    pytest.importorskip("pandas", reason="Ray Data needs pandas; `make test` runs this test apart, with it")
    frames = measured.dataset(columns=["frame_id", "late", "image"], where="late > 1")
    shots = measured.dataset("shots", columns=["source", "start", "word"])
    with pytest.raises(UsageError, match=r"call `ray.init` first"):
        frames.to_ray()
    with session(None, 1):
        assert frames.to_ray().take_all() == frames.to_arrow().to_pylist()
        assert shots.to_ray().take_all() == shots.to_arrow().to_pylist()
