"""Timecode against OpenTimelineIO's, and as it is read from files."""

import struct
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentimelineio import opentime

from flobject_scale.media.video.timecode import Timecode, standard_rate
from flobject_scale.media.video.timeline import survey
from tests.support.broadcast import ffmpeg, two_shots
from tests.support.stores import quick_store

NTSC = 1000 / 1001
KINDS = [(24 * NTSC, ":"), (25, ":"), (30 * NTSC, ":"), (30 * NTSC, ";"), (50, ":"), (60 * NTSC, ";"), (60, ":")]


@given(st.integers(0, 2_000_000), st.sampled_from(KINDS))
def test_labels_are_those_of_opentimelineio(count, kind):
    rate, mark = kind
    theirs = opentime.to_timecode(opentime.from_frames(count, rate), rate, mark == ";")
    assert Timecode.of(rate, f"00:00:00{mark}00").label(count) == theirs


@given(st.integers(0, 2_000_000), st.sampled_from([29.97, 59.94, 119.88, 25, 23.976, 240]), st.sampled_from(":;"))
def test_timecode_is_read_as_it_is_written(count, rate, mark):
    assert Timecode.of(rate, Timecode.of(rate, f"00:00:00{mark}00").label(count)).origin == count


@pytest.mark.parametrize(
    ("rate", "standard"),
    [(25, 25), (23.976, 23.976), (119.88, 59.94), (100, 50), (240, 60), (15, 30), (12.5, 25), (29.83, 29.97)],
)
def test_standard_rates(rate, standard):
    assert standard_rate(rate) == pytest.approx(standard, abs=0.001)


@pytest.mark.parametrize("rate", [1 / 3, 2, 7.22, 12.5, 120])
def test_timecode_keeps_to_the_clock_at_an_unusual_rate(rate):
    assert Timecode.of(rate).at(300).startswith(("00:05:00", "00:04:59"))


@pytest.mark.parametrize(
    ("rate", "divisor", "label", "wanted"),
    [
        (50, 2, "10:00:00:20", "10:00:00:40"),
        (Fraction(60_000, 1001), 2, "00:01:00;02", "00:01:00;04"),
        (Fraction(120_000, 1001), 4, "10:00:00:29", "10:00:00:116"),
        (50, 1, "10:00:00:20", "10:00:00:20"),
    ],
)
def test_a_timecode_track_is_read_at_its_own_rate(tmp_path, rate, divisor, label, wanted):
    slow = two_shots(tmp_path / "slow.mp4", Fraction(rate) / divisor)
    labelled = ffmpeg("-i", slow, "-c", "copy", "-timecode", label, tmp_path / "labelled.mov")
    film = two_shots(tmp_path / "film.mp4", rate)
    both = ffmpeg("-i", film, "-i", labelled, "-map", "0:v", "-map", "1:d", "-c", "copy", tmp_path / "both.mov")
    if ";" in label:  # FFmpeg does not copy the flag for drop-frame
        both.write_bytes(both.read_bytes().replace(*(struct.pack(">III", flag, 30_000, 1001) for flag in (0, 1))))
    with both.open("rb") as file:
        assert survey(file)[0].timecode == wanted


def test_a_timecode_track_without_a_rate_is_passed_over(tmp_path):
    path = ffmpeg("-i", two_shots(tmp_path / "a.mp4"), "-c", "copy", "-timecode", "10:00:00:20", tmp_path / "a.mov")
    path.write_bytes(
        path.read_bytes().replace(struct.pack(">IIB", 12_800, 512, 25), struct.pack(">IIB", 12_800, 0, 25))
    )
    with path.open("rb") as file:
        assert survey(file)[0].timecode is None


@pytest.mark.parametrize("delay", [0.017, 0.025, 0.7])
def test_timecode_counts_from_the_first_picture_when_the_sound_starts_earlier(tmp_path, delay):
    film = two_shots(tmp_path / "a.mp4", Fraction(30_000, 1001))
    sound = ["-f", "lavfi", "-i", "sine=d=2", "-c:a", "pcm_s16le"]
    late = ffmpeg(
        "-itsoffset", delay, "-i", film, *sound, "-c:v", "copy", "-timecode", "01:00:00:00", tmp_path / "a.mkv"
    )
    store = quick_store(tmp_path / "store")
    store.extract(late)
    labels = [(shot.start_timecode, shot.end_timecode) for shot in store.shots()]
    assert labels == [("01:00:00:00", "01:00:00:24"), ("01:00:00:24", "01:00:01:20")]


def test_an_avi_that_reorders_its_frames_starts_at_zero(tmp_path):
    store = quick_store(tmp_path / "store")
    store.extract(ffmpeg("-i", two_shots(tmp_path / "a.mp4"), "-c:v", "mpeg4", "-bf", "2", tmp_path / "a.avi"))
    assert [shot.start_timecode for shot in store.shots()] == ["00:00:00:00", "00:00:00:24"]
