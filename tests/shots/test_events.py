"""Events, from extraction to lists, clips and the choice of frames."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from flobject_scale import open_store
from flobject_scale.encoders.few_frames import chosen_rows
from flobject_scale.errors import UsageError
from flobject_scale.shots.events import event_spans
from flobject_scale.stages.coverage import Coverage
from flobject_scale.stages.frame_table import FrameTable
from flobject_scale.stages.table import Context, ShardRequest
from tests.support.films import scenery, shot, write_video
from tests.support.stores import flobject, quick_store, rows, shards

RATE = 10
# When a square passes, the row that it follows, and its pixels a second. One is between two stored frames, and one
# crosses the border of a piece.
PASSES = [(10, 14, 10, 20), (20.2, 20.9, 50, 100), (118, 123, 50, 16)]
LOWER_HALF = (0, 40, 128, 32)


def road(seconds, passes=PASSES):
    empty = scenery(1, 128, 72)
    for time in np.arange(seconds * RATE) / RATE:
        picture = empty.copy()
        for start, end, top, speed in passes:
            if start <= time < end:
                left = 10 + round(speed * (time - start))
                picture[top : top + 14, left : left + 14] = 0
        yield picture


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("events") / "road.mp4", road(130), rate=RATE, options={"g": "10"})


@pytest.fixture(scope="module")
def store(film):
    store = quick_store(film.with_name("store"), extract__every=1, extract__size=72)
    store.extract(film)
    return store


def spans(events):
    return np.array([(event.start, event.end) for event in events])


def passes(*numbers, margin=0, within=0.35):
    return pytest.approx(np.array(PASSES)[list(numbers), :2] + (-margin, margin), abs=within)


def passes_at(times):
    return [number for time in times for number, (start, end, *_) in enumerate(PASSES) if start <= time < end]


def test_each_pass_is_one_event(store):
    assert spans(store.events()) == passes(0, 1, 2)


def test_an_events_box_is_around_its_path(store):
    assert store.events()[0].box == pytest.approx((10, 10, 94, 14), abs=10)


def test_the_stage_of_tracks_gets_the_same_spans(store):
    events = store.events()
    expected = [{"source_id": event.source_id, "start": event.start, "end": event.end} for event in events]
    assert event_spans(store.reader.catalogue(), [events[0].source_id]).to_pylist() == expected


def test_frames_are_moving_during_events_alone(store):
    frames = rows(store)
    inner = [frame for frame in frames if not any(frame["time"] in bounds[:2] for bounds in PASSES)]
    assert [frame["moving"] for frame in inner] == [bool(passes_at([frame["time"]])) for frame in inner]


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({"zone": LOWER_HALF}, (1, 2)),
        ({"min_duration": 2}, (0, 2)),
        ({"max_duration": 2}, (1,)),
        ({"start": 12, "end": 30}, (0, 1)),
        ({"flags": "static"}, ()),
    ],
    ids=str,
)
def test_filters(store, options, numbers):
    assert spans(store.events(**options)).reshape(-1, 2) == passes(*numbers)


def test_a_zone_gives_the_time_in_it(store):
    assert spans(store.events(zone=(70, 0, 58, 36))) == pytest.approx(np.array([(12.3, 14)]), abs=0.6)


def test_margins_that_touch_are_joined_and_end_with_the_shot(store):
    assert spans(store.events(margin=11)) == pytest.approx(np.array([(0, 31.9), (107, 130)]), abs=0.35)


@pytest.mark.parametrize("options", [{"zone": (0, 0, 0, 5)}, {"zone": (1, 2, 3)}, {"margin": -1}], ids=str)
def test_a_bad_zone_or_margin_is_refused(store, options):
    with pytest.raises(UsageError):
        store.events(**options)


def test_the_command_prints_one_object_for_each(store, film):
    printed = flobject("events", "--store", store.folder.uri, "--zone", "0,0,128,36", "--json").stdout
    [event] = store.events(zone=(0, 0, 128, 36))
    assert json.loads(printed) == vars(event) | {"source": str(film), "box": list(event.box)}


def test_clips_of_events_follow_their_latest_margin(store, tmp_path):
    for margin in (2, 1):
        options = ["--events", f"--margin={margin}", "--zone=0,40,128,32", "--workers=0"]
        flobject("export", "clips", "--store", store.folder.uri, "--out", tmp_path, *options).check_returncode()
    clips = pq.read_table(tmp_path / "manifest.parquet").to_pylist()
    assert np.array([(clip["start"], clip["end"]) for clip in clips]) == passes(1, 2, margin=1)


@pytest.mark.parametrize("options", [["--margin=1"], ["--events", "--clean"]], ids=str)
def test_clips_refuse_options_that_do_not_go_together(store, tmp_path, options):
    assert flobject("export", "clips", "--store", store.folder.uri, "--out", tmp_path, *options).returncode == 2


class Nothing(FrameTable):
    def rows_for(self, context, frames):
        return []


def test_a_table_of_frames_takes_one_from_each_event(store):
    [shard] = shards(store)
    context = Context(store.reader.catalogue(), store.settings())
    choice = Nothing().choose(context, ShardRequest(shard, Coverage.EVERY_SHOT, None, [], []))
    frames = rows(store)
    assert passes_at(frames[row]["time"] for group in choice.groups for row in group) == [0, 1, 2, 2]  # on each piece


def test_a_slow_encoder_sees_each_event(store):
    [shard] = shards(store)
    frames = rows(store)
    chosen = chosen_rows(store.folder, shard, range(shard.frames))
    assert set(passes_at(frames[row]["time"] for row in chosen)) == {0, 1, 2}


def test_key_frames_give_approximate_events_and_a_hint(film, tmp_path):
    store = quick_store(tmp_path, extract__frames="key", extract__every=1, extract__size=72)
    store.extract(film)
    assert spans(store.events(zone=LOWER_HALF)) == passes(2, within=1)
    assert "`flobject extract`" in flobject("events", "--store", tmp_path).stderr


def test_a_store_of_an_earlier_release_has_approximate_events_and_a_hint(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "store/format-2.zip", tmp_path)
    events = open_store(tmp_path / "store", quiet=True).events()
    assert {event.approximate for event in events} == {True}
    assert "--refresh" in flobject("events", "--store", tmp_path / "store").stderr


def test_boxes_are_in_the_upright_picture(tmp_path):
    def turn(stream):
        stream.set_display_rotation(90)  # anticlockwise, which takes the top to the left

    film = write_video(tmp_path / "turned.mp4", road(4, [(0, 4, 10, 20)]), rate=RATE, prepare=turn)
    store = quick_store(tmp_path / "store")
    store.extract(film)
    assert store.events()[0].box == pytest.approx((10, 24, 14, 94), abs=14)


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flags")
    world = scenery(2, 500, 180)
    write_video(folder / "pan.mp4", (world[:, 3 * step : 3 * step + 320].copy() for step in range(50)))
    write_video(folder / "dim.mp4", (picture // 12 for picture in shot(1, 50)))
    write_video(folder / "rgb.mkv", shot(1, 30), codec="ffv1", pix_fmt="bgr0")
    store = quick_store(folder / ".store")
    store.extract(folder)
    return {Path(shot.source).stem: shot.flags for shot in store.shots()}


@pytest.mark.parametrize(("name", "expected"), [("pan", ("rigid",)), ("dim", ("dark",)), ("rgb", ())])
def test_flags_follow_events(flags, name, expected):
    assert tuple(flag for flag in flags[name] if flag != "blurred") == expected  # the drawn scenery is soft


def test_boxes_and_zones_are_in_the_pixels_that_a_player_shows(tmp_path):
    pictures = road(4, [(1, 3, 50, 40)])
    store = quick_store(tmp_path / "store", extract__size=72)
    store.extract(write_video(tmp_path / "wide.mp4", pictures, rate=RATE, sample_aspect_ratio=2))
    [event] = store.events(zone=(170, 40, 80, 32))
    assert event.box[0] + event.box[2] == pytest.approx(2 * 100, abs=16)
