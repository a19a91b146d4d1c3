"""`flobject tracks`, on a film of two things that pass each other."""

import json
import shutil

import numpy as np
import pytest

from flobject_scale.errors import UsageError
from flobject_scale.objects.groups import save_groups
from flobject_scale.stages.table_files import put_successor
from flobject_scale.store import tables
from flobject_scale.upkeep.opening import working
from tests.support.stores import flobject, quick_store
from tests.support.traffic import HEIGHT, SIDE, THINGS, WIDTH, write_road

LINE = (128, 0, 128, HEIGHT)


@pytest.fixture
def store(tracked, tmp_path):
    return quick_store(shutil.copytree(tracked.folder.uri, tmp_path / "store"))


@pytest.fixture
def grouped(store):
    """The first thing is in group 1, which is named "car", and the second in group 2."""
    with working(store.folder, store.choices, store.progress, workers=0) as work:
        [file] = work.state.of_kind("tracks")
        table = tables.read(work.folder, file)
        table = table.set_column(table.column_names.index("group"), table.field("group"), [np.int32([1, 2])])
        work.commit([put_successor(work.outbox, file, table)], [file])
        blank = {"hidden": False, "space": "", "centre": [1.0]}
        save_groups(work, [blank | {"group": 1, "name": "car"}, blank | {"group": 2, "name": ""}])
    return store


def rows_in(tracks):
    """Which of the two things each track is."""
    return [int(track.box[1] > HEIGHT / 2) for track in tracks]


def test_each_thing_is_one_line_of_json(tracked):
    said = flobject("tracks", "--store", tracked.folder.uri, "--json").stdout
    tracks = [json.loads(line) for line in said.splitlines()]
    assert tracks[0].keys() >= {"source", "track_id", "start", "end", "group", "score"}
    spans = [(track["start"], track["end"]) for track in tracks]
    np.testing.assert_allclose(spans, [thing[:2] for thing in THINGS], atol=0.45)
    true_boxes = [thing.box_at(track["time"]) for thing, track in zip(THINGS, tracks, strict=True)]
    np.testing.assert_allclose([track["box"] for track in tracks], true_boxes, atol=SIDE / 2)


@pytest.mark.parametrize(
    ("options", "things"),
    [
        ({"zone": (100, 100, 1, 1)}, [1]),
        ({"zone": (0, 0, 30, HEIGHT), "end": 3}, [0]),
        ({"start": 5.5}, [1]),
        ({"end": 1.5}, [0]),
        ({"min_duration": 6}, []),
        ({"max_duration": 6}, [0, 1]),
        ({"flags": "black"}, []),
        ({"min_score": 1}, []),
        ({"labels": "Car"}, [0]),
        ({"labels": "group 2"}, [1]),
    ],
    ids=str,
)
def test_filters(grouped, options, things):
    assert rows_in(grouped.tracks(**options)) == things


def test_a_hidden_group_is_left_out(grouped):
    grouped.edit_groups([1], hidden=True)
    assert rows_in(grouped.tracks()) == [1]


def test_counts_are_by_direction_and_group(grouped):
    counts = [(count.direction, count.group, count.name, count.count) for count in grouped.count_crossings(LINE)]
    assert counts == [("left to right", 1, "car", 1), ("right to left", 2, "", 1)]


def test_a_count_goes_by_the_time_of_the_crossing(tracked):
    [count] = tracked.count_crossings(LINE, start=3.5)
    assert count.times == pytest.approx([4], abs=0.1)


def test_the_table_of_counts_ends_with_their_sums(tracked):
    said = flobject("tracks", "--store", tracked.folder.uri, "--line", "128,0,128,144").stdout
    assert said.splitlines()[-1] == "in all: 1 left to right, 1 right to left"


@pytest.mark.parametrize(
    "options",
    ["--line=1,2,3", "--line=5,5,5,5", "--line=0,0,nan,1", "--zone=0,0,0,9", "--zone=a", "--label=bus"],
)
def test_a_wrong_option_is_refused(tracked, options):
    assert flobject("tracks", "--store", tracked.folder.uri, options).returncode == 2


def test_a_store_that_was_not_tracked_says_so(reference):
    done = flobject("tracks", "--store", reference.folder.uri)
    assert done.returncode == 1
    assert "not tracked yet" in done.stderr


def test_a_video_that_was_not_tracked_is_named_beside_the_others(store, tmp_path):
    film = write_road(tmp_path / "later.mp4", seconds=3, seed=1)
    store.extract(film)
    assert "later.mp4" in flobject("tracks", "--store", store.folder.uri, "--line=128,0,128,144").stderr
    assert flobject("tracks", "--store", store.folder.uri, "--source", film).returncode == 1
    assert flobject("tracks", "--store", store.folder.uri, "--source", store.tracks()[0].source).stderr == ""


def test_a_label_says_what_it_leaves_out_for_lack_of_a_name(grouped, capsys):
    grouped.tracks(labels="car")
    assert "leaves out 1 tracks" in capsys.readouterr().err
    grouped.count_crossings(LINE, labels="car")
    assert "leaves out 1 crossings" in capsys.readouterr().err
    grouped.edit_groups([2], name="bus")
    grouped.count_crossings(LINE, labels="car")
    assert "leaves out" not in capsys.readouterr().err


@pytest.mark.parametrize("call", ["tracks", "events"])
@pytest.mark.parametrize("zone", [(WIDTH, 0, 50, 50), (-60, 0, 50, 50), (0.5, 0.5, 0.5, 0.5)], ids=str)
def test_a_zone_outside_the_picture_is_refused_with_its_size(tracked, call, zone):
    with pytest.raises(UsageError, match=f"{WIDTH}x{HEIGHT}"):
        getattr(tracked, call)(zone=zone)


@pytest.mark.parametrize("line", [(0, 400, 640, 400), (-50, 20, 20, -50), (300, 9, 400, 9), (0.5, 0, 0.5, 1)], ids=str)
def test_a_line_outside_the_picture_is_refused_with_its_size(tracked, line):
    with pytest.raises(UsageError, match=f"{WIDTH}x{HEIGHT}"):
        tracked.count_crossings(line)


def test_a_time_that_is_no_number_is_refused(tracked):
    with pytest.raises(UsageError, match="number of seconds"):
        tracked.tracks(start="1:30")


def test_a_track_has_its_path(tracked):
    track = tracked.tracks()[0]
    middle = len(track.times) // 2
    np.testing.assert_allclose(track.boxes[middle], THINGS[0].box_at(track.times[middle]), atol=SIDE / 2)


def test_no_events_are_said_in_words(tracked):
    assert flobject("events", "--store", tracked.folder.uri, "--min-duration=100").stdout == "no events\n"
