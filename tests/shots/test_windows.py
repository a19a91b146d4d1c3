"""Windows of shots: their bounds, their filters, the best few, the dry run, the card, and windows of stored frames."""

import json
import shlex
import shutil
from itertools import chain, pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from flobject_scale.api.clips import funnel_of, request_for
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.shots import windows as shot_windows
from tests.support.films import scenery, shot, transition, write_video
from tests.support.stores import flobject, quick_store

RATE = 10
SIZE = (160, 90)


def second(frames):
    return frames.times


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """In a.mp4, a thing moves from 6 s to 12 s, and after a cut another for 3 s. b.mp4 has a dissolve at 4.5 s."""
    folder = tmp_path_factory.mktemp("windows")
    moving = list(shot(1, 6 * RATE, *SIZE))
    write_video(folder / "a.mp4", chain([moving[0]] * 6 * RATE, moving, shot(2, 3 * RATE, *SIZE)), rate=RATE)
    dissolved = transition("dissolve", shot(3, 5 * RATE, *SIZE), shot(4, 5 * RATE, *SIZE), RATE)
    write_video(folder / "b.mp4", dissolved, rate=RATE)
    Image.fromarray(scenery(1, *SIZE)).save(folder / "still.png")
    store = quick_store(folder / ".store", extract__every=1)
    store.run(folder)
    store.compute(second)
    return store


def path_of(store, name):
    return store.folder.uri.removesuffix(".store") + name


def chosen(store, name="a.mp4", **arguments):
    return funnel_of(store, *request_for(None, {"sources": path_of(store, name)} | arguments)).clips.to_pylist()


def spans(rows):
    return [(row["start"], row["end"]) for row in rows]


def export(store, *options, name="a.mp4"):
    place = ["--store", store.folder.uri, "--source", path_of(store, name), "--workers", 0]
    return flobject("export", "clips", *place, *options)


def manifest(folder):
    return pq.read_table(folder / "manifest.parquet").to_pylist()


@pytest.mark.parametrize(
    ("arguments", "starts"),
    [
        ({"window": 4}, [0, 4, 8]),
        ({"window": 3}, [0, 3, 6, 9, 12]),
        ({"window": 5, "stride": 3}, [0, 3, 6]),
        ({"window": 2, "stride": 7}, [0, 7, 12]),
        ({"window": 2, "start": 5, "end": 14.5}, [5, 7, 9, 12]),
        ({"window": 13}, []),
        ({"window": 2, "end": 5, "flags": "static"}, [0, 2]),
        ({"window": 3, "min_object_motion": 0.01, "start": 1}, [4, 7, 12]),
        ({"window": 3, "max_duration": 3}, [0, 3, 6, 9, 12]),
        ({"window": 3, "where": "3 < second < 9"}, [3, 6]),
        ({"window": 4, "stride": 2, "where": "second > 5"}, [4, 6, 8]),
    ],
)
def test_windows_have_one_length_stay_in_their_shot_and_are_filtered_themselves(store, arguments, starts):
    assert spans(chosen(store, **arguments)) == [(start, start + arguments["window"]) for start in starts]


def test_no_window_shows_a_transition(store):
    windows = spans(chosen(store, "b.mp4", window=1, stride=0.1))
    assert len(windows) > 40
    assert all(end <= 4.2 or start >= 4.8 for start, end in windows)


def test_a_window_between_stored_frames_goes_by_the_nearest(store):
    windows = chosen(store, window=0.2, end=11)
    times = store.dataset(sources=path_of(store, "a.mp4")).to_arrow()["time"].to_numpy()
    distances = [abs(row["first_frame"] - row["start"] - 0.1) for row in windows]
    assert distances == pytest.approx([abs(times - row["start"] - 0.1).min() for row in windows])


def test_a_window_as_long_as_its_shot_has_the_shots_columns(store):
    names = ("motion", "object_motion", "sharpness", "brightness")
    [window] = chosen(store, window=12)
    whole = chosen(store)[0]
    assert [window[name] for name in names] == pytest.approx([whole[name] for name in names], abs=1e-3)


def test_the_best_of_each_shot_by_default_is_where_things_move(store):
    assert [row["start"] >= 6 for row in chosen(store, window=3, per_shot=1)] == [True, True]


def test_the_best_by_an_expression_do_not_overlap(store):
    best = chosen(store, window=4, stride=1, per_source=2, rank_by="second")
    assert spans(best) == [(4, 8), (8, 12)]


def test_whole_shots_can_be_ranked(store):
    assert spans(chosen(store, per_source=1, rank_by="-duration")) == [(12, 15)]


def test_a_clip_that_cannot_be_ranked_gets_advice_that_suits_a_number(store, tmp_path):
    def late(frames):
        return [time if time and time >= 12 else None for time in frames.times]

    copy = quick_store(shutil.copytree(store.folder.uri, tmp_path / "store"), extract__every=1)
    copy.compute(late)
    with pytest.raises(FlobjectError, match="--where 'late is not None'"):
        copy.count_clips(per_source=1, rank_by="late")
    assert copy.count_clips(per_source=1, rank_by="late", where="late is not None")[-1].clips == 1


def test_a_removed_sources_shot_that_cannot_be_ranked_is_named(store, tmp_path):
    copy = quick_store(shutil.copytree(store.folder.uri, tmp_path / "store"), extract__every=1)
    shots = copy.shots()
    copy.remove(path_of(store, "a.mp4"))
    with pytest.raises(FlobjectError, match=r"a\.mp4, which has no time"):
        copy.count_clips(shots, per_source=1, rank_by="time")


def test_events_are_divided_too(store, tmp_path):
    export(store, "--out", tmp_path, "--events", "--margin", 0, "--window", 2.5)
    assert [round(row["start"] / 3) for row in manifest(tmp_path)] == [2, 3, 4]


def test_a_hits_windows_are_filtered_and_keep_its_score(store, tmp_path):
    search = ["--like", path_of(store, "still.png"), "-k", 1]
    export(store, "--out", tmp_path, *search, "--window", 2, "--flag", "static", "--end", 5)
    assert [(row["start"], row["score"] > 0) for row in manifest(tmp_path)] == [(0, True), (2, True)]


def test_a_dry_run_counts_each_step_and_writes_nothing(store, tmp_path):
    options = ["--window", 4, "--end", 13, "--no-flag", "static", "--where", "second > 8"]
    steps = json.loads(export(store, "--out", tmp_path / "out", *options, "--dry-run", "--json").stdout)["steps"]
    assert [(step["name"], step["removed_clips"], round(3600 * step["removed_hours"])) for step in steps] == [
        ("shots", 0, 0),
        ("transitions", 0, 0),
        ("--end 13", 0, 2),
        ("shorter than 4 s", 1, 1),
        ("windows of 4 s", 0, 0),
        ("--no-flag static", 1, 4),
        ("--where second > 8", 1, 4),
    ]
    assert not (tmp_path / "out").exists()


def test_python_counts_what_it_would_export(store, tmp_path):
    assert store.count_clips(window=4, per_source=1)[-1].clips == 2
    assert store.export_clips(tmp_path, window=4, per_source=1).written == 2


def test_the_cards_command_is_the_same_export(store, tmp_path):
    options = ["--window", 3, "--no-flag", "static", "--where", "'<b>|' not in source", "--set", "clips.crf=30"]
    export(store, "--out", tmp_path, *options, "--fps", 5)
    card = (tmp_path / "card.md").read_text()
    [command] = [line for line in card.splitlines() if line.startswith("    flobject")]
    again = json.loads(flobject(*shlex.split(command)[1:], "--workers", 0, "--json").stdout)
    assert (again["written"], again["kept"], again["others"]) == (0, len(manifest(tmp_path)), 0)
    assert r"| --where '\<b\>\|' not in source | 0 |" in card
    assert Image.open(tmp_path / "card.jpg").height > 300  # a row of kept clips, and one of removed ones


@pytest.mark.parametrize("name", ["card.md", "card.jpg"])
def test_somebody_elses_card_is_safe(store, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match="did not write it"):
        store.export_clips(tmp_path, window=4)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"window": 0}, "--window cannot be 0"),
        ({"window": float("nan")}, "--window cannot be nan"),
        ({"stride": 1}, "--stride is for --window"),
        ({"window": 4, "rank_by": "motion"}, "give one of those"),
        ({"per_shot": 1, "rank_by": "motion > 1"}, "where a number is needed"),
        ({"per_shot": 0}, "per_shot cannot be 0"),
        ({"size": "big"}, "clips.size"),
        ({"size": (64, 32)}, "give a text"),
        ({"fit": "pad"}, "--fit is for --size"),
    ],
)
def test_bad_options_are_refused(store, arguments, words):
    with pytest.raises(UsageError, match=words):
        store.count_clips(**arguments)


def test_too_many_windows_are_refused(store, monkeypatch):
    monkeypatch.setattr(shot_windows, "MAX_WINDOWS", 100)
    with pytest.raises(UsageError, match="the limit is 100"):
        store.count_clips(window=1, stride=0.1)


def test_a_frames_own_built_in_values_add_up_to_its_shots(store):
    arguments = {"columns": ["sharpness"], "sources": path_of(store, "a.mp4"), "max_duration": 4}
    frames = store.dataset("frames", **arguments).to_arrow()["sharpness"].to_pylist()
    [of_shot] = store.dataset("shots", **arguments).to_arrow()["sharpness"].to_pylist()
    assert len(set(frames)) > 1
    assert np.mean(frames) == pytest.approx(of_shot, abs=1e-4)


def test_a_users_column_hides_a_built_in_one(store, tmp_path):
    def brightness(frames):
        return [1234] * len(frames)

    copy = quick_store(shutil.copytree(store.folder.uri, tmp_path / "store"), extract__every=1)
    copy.compute(brightness)
    assert copy.count_clips(window=4, where="brightness != 1234")[-1].clips == 0


def test_a_sample_can_be_consecutive_frames_of_one_shot(store):
    single = {sample["frame_id"]: sample for sample in store.samples((32, 48))}
    ids = sorted(single)
    samples = list(store.samples((32, 48), window=3, sources=path_of(store, "a.mp4")))
    assert [np.floor(sample["time"]).tolist() for sample in samples] == np.arange(15).reshape(5, 3).tolist()
    for sample in samples:
        frames = [single[frame_id] for frame_id in ids[ids.index(sample["frame_id"]) :][:3]]
        for key in ("image", "flow", "has_flow", "gap"):
            np.testing.assert_array_equal(sample[key], [frame[key] for frame in frames])


def test_windows_of_frames_are_filtered_as_a_whole(store):
    filters = {"sources": path_of(store, "a.mp4"), "start": 1, "end": 9.5, "where": "second > 4"}
    starts = [int(sample["time"][0]) for sample in store.samples((8, 8), window=4, stride=2, **filters)]
    assert starts == [3, 5]


def test_loaders_share_out_the_windows(store, monkeypatch):
    monkeypatch.setattr("flobject_scale.export.samples._RUN_FRAMES", 4)
    every = [sample["frame_id"] for sample in store.samples((8, 8), window=2)]
    shares = [
        [sample["frame_id"] for sample in store.samples((8, 8), window=2, seed=1, part=part, parts=2)]
        for part in range(2)
    ]
    assert sorted(chain(*shares)) == sorted(every)
    assert abs(len(shares[0]) - len(shares[1])) <= 1
    assert all(any(earlier > later for earlier, later in pairwise(share)) for share in shares)


def test_a_repeat_leaves_the_card_untouched(store, tmp_path):
    store.export_clips(tmp_path, window=4, size=32)
    written = [(tmp_path / name).stat().st_mtime_ns for name in ("card.md", "card.jpg")]
    store.export_clips(tmp_path, window=4, size=32)
    assert [(tmp_path / name).stat().st_mtime_ns for name in ("card.md", "card.jpg")] == written


def test_filters_that_pass_nothing_do_not_empty_a_set_of_shards(store, tmp_path):
    store.export_clips(tmp_path, window=4, size=32, format="webdataset")
    with pytest.raises(FlobjectError, match="no clip is left after the step `--min-motion 99`"):
        store.export_clips(tmp_path, window=4, size=32, format="webdataset", min_motion=99)
    assert (tmp_path / "shard-000000.tar").exists()


def test_other_windows_replace_a_folders_windows_and_leave_its_whole_shots(store, tmp_path):
    source = path_of(store, "a.mp4")
    store.export_clips(tmp_path, sources=source, max_duration=3)
    store.export_clips(tmp_path, sources=source, window=4, size=32)
    store.export_clips(tmp_path, sources=source, window=6, size=48, without_flags="static")
    assert [(row["start"], row["width"]) for row in manifest(tmp_path)] == [(6, 48), (12, SIZE[0])]


def test_a_rate_may_be_a_fraction(store, tmp_path):
    export(store, "--out", tmp_path, "--window", "0:10", "--fps", "30000/1001", "--size", 16)
    assert [row["frames"] for row in manifest(tmp_path)] == [300]


def test_the_remainders_of_shots_count_as_removed(store):
    last = store.count_clips(sources=path_of(store, "a.mp4"), window=5)[-1]
    assert round(3600 * last.removed_hours) == 2


def test_a_shard_in_the_way_is_met_before_any_encoding(store, tmp_path):
    (tmp_path / "shard-000000.tar").write_text("mine")
    with pytest.raises(UsageError, match="is in the way"):
        store.export_clips(tmp_path, window=4, format="webdataset")
    assert not [*tmp_path.rglob("*.mp4"), *tmp_path.glob("*.parquet")]
