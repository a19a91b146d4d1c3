"""The real data set's cases of clips and timecode, through the command line."""

import json

import pytest

from tests.support.broadcast import clips_by_source, events_of, ffprobe, tones_of
from tests.support.editor import imported
from tests.support.stores import flobject

FOR_CLIPS = ("container-aspect.mkv", "aspect-switch.ts", "mono-tracks.mxf", "clip-tags.mov")
FOR_LISTS = ("late-picture.mkv", "half-rate-timecode.mov", "high-rate-timecode.mov", "mixed-rates")


def succeeding(*arguments):
    result = flobject(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def cases(real_data):
    return real_data / "field-clips"


@pytest.fixture(scope="module")
def store(cases, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    sources = [cases / name for name in (*FOR_CLIPS, *FOR_LISTS)]
    succeeding("extract", *sources, "--store", store, "--features=classic", "--workers=0")
    return store


@pytest.fixture(scope="module")
def clips(cases, store, tmp_path_factory):
    out = tmp_path_factory.mktemp("clips")
    sources = [f"--source={cases / name}" for name in FOR_CLIPS]
    succeeding("export", "clips", "--store", store, "--out", out, "--workers=0", *sources)
    return clips_by_source(out)


@pytest.fixture(scope="module")
def shots(store):
    return [json.loads(line) for line in succeeding("shots", "--store", store, "--json").splitlines()]


@pytest.mark.parametrize(
    ("name", "shapes"), [("container-aspect.mkv", ["16:9"] * 3), ("aspect-switch.ts", ["4:3", "16:9", "16:9"])]
)
def test_shapes(clips, name, shapes):
    assert [ffprobe(clip)["display_aspect_ratio"] for clip in clips[name]] == shapes


def test_mono_tracks(clips):
    assert [tones_of(clip) for clip in clips["mono-tracks.mxf"]] == [[[440, 1000]]] * 2


def test_clip_tags(clips):
    tags = [ffprobe(clip) for clip in clips["clip-tags.mov"]]
    assert [own["timecode"] for own in tags] == ["03:00:05:06", "03:00:06:05", "03:00:07:06"]
    assert [own["creation_time"][:10] for own in tags] == ["2021-06-05"] * 3


@pytest.mark.parametrize(
    ("name", "starts"),
    [
        ("half-rate-timecode.mov", ["14:09:42:40", "14:09:43:04", "14:09:43:30"]),
        ("high-rate-timecode.mov", ["03:00:05:100", "03:00:06:004", "03:00:06:030"]),
    ],
)
def test_timecodes(shots, name, starts):
    assert [shot["start_timecode"] for shot in shots if shot["source"].endswith(name)] == starts


def test_late_picture(cases, store):
    events = events_of(succeeding("shots", "--store", store, "--format=edl", "--source", cases / "late-picture.mkv"))
    assert [event[0] for event in events] == ["01:00:00:00", "01:00:00:24", "01:00:02:00"]
    assert events[-1][1] == "01:00:03:01"


def test_mixed_rates(cases, store):
    text = succeeding("shots", "--store", store, "--format=edl", "--source", cases / "mixed-rates")
    assert [event[0][:8] for event in events_of(text)[-3:]] == ["14:09:42", "14:09:42", "14:09:43"]
    assert [clip.media_reference.target_url for clip in imported(text)[-3:]] == [str(cases / "mixed-rates/b.mov")] * 3
