"""Whole shots: their rows, their filters and their formats."""

import csv
import io
import json
import shutil
from itertools import chain, pairwise

import duckdb
import numpy as np
import pytest

from flobject_scale.errors import UsageError
from flobject_scale.shots.joining import ShotPart, shots_from
from flobject_scale.shots.looks import LOOK
from flobject_scale.stages.table_files import put_rows
from flobject_scale.store import tables
from flobject_scale.store.entries import Source
from flobject_scale.upkeep.opening import working
from tests.support.films import scenery, shot, slide, transition, write_video
from tests.support.stores import flobject, quick_store, rows


def pan(seed, frames):
    world = scenery(seed, 1280, 180)
    return (world[:, 3 * n : 3 * n + 320].copy() for n in range(frames))


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    """A film of five kinds of shot, and one of a single shot of 250 s."""
    folder = tmp_path_factory.mktemp("edited")
    first = transition("dissolve", shot(1, 70), pan(2, 85), 20)
    rest = chain([scenery(3)] * 25, [np.zeros((180, 320, 3), np.uint8)] * 50, [slide(0, 320, 180)] * 40)
    write_video(folder / "=film.mp4", chain(first, rest), prepare=lambda s: s.metadata.update(timecode="10:00:00:00"))
    write_video(folder / "long.mp4", shot(4, 1250, 96, 64, 1), rate=5)
    store = quick_store(folder / ".store", extract__every=0.5, extract__size=180)
    store.run(folder)
    return store


@pytest.fixture
def copy(edited, tmp_path):
    return quick_store(shutil.copytree(edited.folder.uri, tmp_path / "store"), extract__every=0.5, extract__size=180)


def starts(shots):
    return [round(each.start) for each in shots]


def test_how_each_shot_begins(edited):
    assert [each.begins for each in edited.shots()] == ["start", "gradual", "cut", "cut", "cut", "start"]


def test_shots_follow_each_other_without_a_gap(edited):
    shots = edited.shots()[:5]
    assert [each.end for each in shots] == [*(each.start for each in shots[1:]), 10]


def test_a_long_shot_is_whole(edited):
    assert [(each.start, each.end) for each in edited.shots(min_duration=10)] == [(0, 250)]


def test_flags(edited):
    assert [each.flags for each in edited.shots()] == [
        (),
        ("rigid", "blurred"),  # its scenery is stretched sideways
        ("static",),
        ("static", "black", "dark"),
        ("static", "title", "text"),
        (),
    ]


def test_motion_is_told_apart(edited):
    moving, panning = edited.shots()[:2]
    assert moving.camera_motion < 0.1 < moving.object_motion
    assert panning.camera_motion == pytest.approx(3 * 240 / 180, rel=0.05)
    assert panning.object_motion < 0.02


@pytest.mark.parametrize(
    ("filters", "wanted"),
    [
        ({"max_duration": 1.6}, [5, 8]),
        ({"min_motion": 2}, [2]),
        ({"max_motion": 0.01, "without_flags": ["black", "title"]}, [5]),
        ({"flags": "title"}, [8]),
        ({"start": 5.8, "end": 7, "max_duration": 9}, [5, 6]),
    ],
    ids=str,
)
def test_filters_choose_the_same_shots_for_a_listing_and_a_search(edited, filters, wanted):
    assert starts(edited.shots(**filters)) == wanted
    searchable = [start for start in wanted if start != 6]  # the black shot is not indexed
    assert sorted(starts(edited.search(scenery(1), **filters))) == searchable


@pytest.mark.parametrize("filters", [{"flags": "dull"}, {"min_duration": 3, "max_duration": 2}, {"min_motion": np.nan}])
def test_a_senseless_filter_is_refused(edited, filters):
    with pytest.raises(UsageError):
        edited.shots(**filters)


def test_the_table_is_plain_parquet(edited):
    query = f"SELECT start, \"end\" FROM '{edited.folder.uri}/shots/*.parquet' ORDER BY source, start"
    assert duckdb.sql(query).fetchall() == [(each.start, each.end) for each in edited.shots()]


def test_shots_that_no_file_has_yet_are_worked_out(edited, copy):
    with working(copy.folder, {}, copy.progress, workers=0) as work:
        work.commit(drop=work.state.of_kind("shots"))
    assert copy.shots() == edited.shots()


def test_shots_of_an_earlier_release_ask_for_an_index_until_it_has_run(copy):
    with working(copy.folder, {}, copy.progress, workers=0) as work:
        files = work.state.of_kind("shots")
        older = [put_rows(work.outbox, "shots", tables.read(work.folder, file), "", file.span) for file in files]
        work.commit(older, files)
    assert flobject("shots", "--store", copy.folder.uri).stderr.count("flobject index") == 1
    assert "run `flobject index` once" in flobject("status", "--store", copy.folder.uri).stdout
    copy.index()
    assert not copy.status().outdated_shots


def test_each_shot_is_stored_once_as_the_store_grows_and_is_compacted(copy, tmp_path):
    for seed in range(3):
        copy.run(write_video(tmp_path / f"{seed}.mp4", shot(seed, 10)))
    copy.compact()
    assert len(rows(copy, "shots")) == len(copy.shots()) == 9


def test_json_has_a_line_for_each_shot(edited):
    lines = flobject("shots", "--store", edited.folder.uri, "--json", "--flag=black").stdout.splitlines()
    assert [{key: row[key] for key in ("start", "end", "begins", "flags")} for row in map(json.loads, lines)] == [
        {"start": 6.4, "end": 8.4, "begins": "cut", "flags": ["static", "black", "dark"]}
    ]


def test_csv_has_the_sources_own_timecode(edited, tmp_path):
    flobject("shots", "--store", edited.folder.uri, "--out", tmp_path / "shots.CSV", "--flag=static")
    table = csv.DictReader(io.StringIO((tmp_path / "shots.CSV").read_text("utf-8-sig")))
    assert [row["start_timecode"] for row in table] == ["10:00:05:10", "10:00:06:10", "10:00:08:10"]


def test_an_edit_list_plays_the_shots_in_turn(edited):
    text = flobject("shots", "--store", edited.folder.uri, "--format=edl", "--flag=static", "--no-flag=black").stdout
    assert [line.split() for line in text.splitlines() if line[:1].isdigit()] == [
        ["001", "AX", "AA/V", "C", "10:00:05:10", "10:00:06:10", "00:00:00:00", "00:00:01:00"],
        ["002", "AX", "AA/V", "C", "10:00:08:10", "10:00:10:00", "00:00:01:00", "00:00:02:15"],
    ]


def test_samples_have_one_size_and_flow_in_its_pixels(edited):
    samples = list(edited.samples((90, 120), min_motion=2))
    assert {(each["image"].shape, each["flow"].shape) for each in samples} == {((3, 90, 120), (2, 90, 120))}
    assert np.median(samples[0]["flow"], axis=(1, 2)) == pytest.approx([-1.5, 0], abs=0.05)


@pytest.mark.parametrize("seed", [None, 3])
def test_parts_share_the_samples_out(edited, seed):
    found = [each["frame_id"] for part in range(3) for each in edited.samples((8, 8), seed=seed, part=part, parts=3)]
    assert sorted(found) == [row["frame_id"] for row in rows(edited) if not row["blank"]]


@pytest.mark.parametrize(
    ("edges", "wanted"),
    [
        ([0, 30, 60, 90, 120, 130, 157.5, 185], [0, 130]),
        ([0, 10, 20, 30], [0, 10, 20]),
        ([0, 20, 40, 60, 80], [0, 20, 40, 60]),
    ],
)
def test_an_older_extractors_divisions_are_undone(edges, wanted):
    look = dict.fromkeys(LOOK.names) | {"flags": []}
    parts = [ShotPart(start, end, None, "", [look], [], [0, 0, 1, 1]) for start, end in pairwise(edges)]
    source = Source(source_id="", source="", names=(), kind="video")
    assert [row["start"] for row in shots_from(parts, source)] == wanted


def test_shots_are_the_same_from_files_of_many_row_groups(store, corpus, monkeypatch):
    every, some = store.shots(), store.shots(sources=corpus / "clip3.mp4")
    monkeypatch.setattr("flobject_scale.stages.table_files._ROWS_A_GROUP", {"shots": 1})
    with working(store.folder, store.choices, store.progress, workers=0) as work:
        work.commit(drop=work.state.of_kind("shots"))
    store.index()
    assert store.shots() == every
    assert store.shots(sources=corpus / "clip3.mp4") == some != []
