"""Leaving frames out changes nothing but the time that it takes."""

import io
from itertools import chain

import av
import numpy as np
import pytest

from flobject_scale.media.extraction import skipping
from flobject_scale.media.extraction.forecast import Forecast
from flobject_scale.media.extraction.piece import extract_piece
from flobject_scale.media.video.timeline import survey
from flobject_scale.settings import Extract
from flobject_scale.store import tables
from tests.support.films import shot, write_video

FIXED_PATTERN = "bframes=3:b-adapt=0:scenecut=0:keyint=90"
ENCODINGS = {
    "no key at cuts.mp4": {"options": {"x264-params": FIXED_PATTERN}},
    "keys at cuts.mkv": {"options": {"x264-params": "bframes=3:b-adapt=0:scenecut=90:min-keyint=2:keyint=250"}},
    "no pyramid.mp4": {"options": {"x264-params": FIXED_PATTERN + ":b-pyramid=none"}},
    "open gop.ts": {"options": {"x264-params": FIXED_PATTERN + ":open-gop=1"}},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": FIXED_PATTERN + ":log-level=0:pools=none"}},
}
LENGTHS = (61, 57, 53, 49, 3, 58)  # so that cuts fall on each of the four places of the pattern


def pictures(lengths=LENGTHS):
    return chain.from_iterable(shot(seed, length, 160, 96, 1) for seed, length in enumerate(lengths))


def extracted(data, **options):
    file = io.BytesIO(data)
    pieces = [extract_piece(file, piece, Extract(size=64), **options) for piece in survey(file)]
    return [(piece.flaw, tables.table_of(piece.rows, tables.FRAMES)) for piece in pieces]


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(skipping, "_MIN_PIXELS", 0)


@pytest.fixture
def skipped(monkeypatch):
    """The times, in ticks, of the frames that were left out."""
    times, stand_in = [], skipping._Recall.stand_in
    monkeypatch.setattr(
        skipping._Recall, "stand_in", lambda self, pts, *rest: times.append(pts) or stand_in(self, pts, *rest)
    )
    return times


@pytest.fixture(params=["forecast", "blind"])
def either_guess(request, monkeypatch):
    """A blind guess skips all that it can, so every frame that matters has to be decoded again."""
    if request.param == "blind":
        monkeypatch.setattr(Forecast, "needs", lambda *_: False)


@pytest.fixture(scope="module", params=ENCODINGS)
def film(request, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("film") / request.param, pictures(), **ENCODINGS[request.param])


def test_cuts_on_and_beside_b_frames_are_exact(film, either_guess):
    [(_, table)] = extracted(film.read_bytes())
    assert sorted(set(table["shot_start"].to_pylist())) == pytest.approx(np.cumsum([0, *LENGTHS[:-1]]) / 25)


def test_rows_are_those_of_full_decoding(film, either_guess):
    assert extracted(film.read_bytes()) == extracted(film.read_bytes(), skip=False)


def test_frames_are_left_out(film, skipped):
    extracted(film.read_bytes())
    assert skipped


@pytest.mark.parametrize("copies", [(2,), (1, 1, 1, 2), (4, 1)], ids=str)
def test_repeated_frames_are_passed_over_as_in_full_decoding(tmp_path, either_guess, copies):
    frames = (each for n, picture in enumerate(pictures((41, 30))) for each in [picture] * copies[n % len(copies)])
    data = write_video(tmp_path / "a.mp4", frames, **ENCODINGS["no key at cuts.mp4"]).read_bytes()
    assert extracted(data) == extracted(data, skip=False)


def test_a_variable_rate_gives_the_rows_of_full_decoding(tmp_path, either_guess):
    times = np.cumsum(
        np.random.default_rng(0).choice([0.02, 0.04, 0.04, 0.1, 1.5], sum(LENGTHS), p=[0.245] * 4 + [0.02])
    )
    data = write_video(tmp_path / "a.mkv", pictures(), times=times, **ENCODINGS["no key at cuts.mp4"]).read_bytes()
    assert extracted(data) == extracted(data, skip=False)


@pytest.mark.parametrize("name", ["a.avi", "a.h264"])
def test_what_is_timed_by_counting_is_not_skipped(tmp_path, either_guess, skipped, name):
    extracted(write_video(tmp_path / name, pictures((60,)), **ENCODINGS["no key at cuts.mp4"]).read_bytes())
    assert not skipped


@pytest.mark.parametrize("number", range(37, 41), ids=["P", "B", "first b", "second b"])
def test_a_damaged_frame_is_reported(tmp_path, either_guess, number):
    path = write_video(tmp_path / "a.mp4", pictures((100,)), **ENCODINGS["no key at cuts.mp4"])
    with av.open(str(path)) as container:
        position, size = [(packet.pos, packet.size) for packet in container.demux()][number]
    data = bytearray(path.read_bytes())
    data[position : position + size] = b"\xff" * size
    [(flaw, _)] = extracted(bytes(data))
    assert "damaged" in flaw


def test_real_footage_gives_the_rows_of_full_decoding(real_data):
    patterns = ("clips/*/*", "transitions/*.mp4", "awkward/*")
    paths = (path for pattern in patterns for path in real_data.glob(pattern))
    films = {path.name: path.read_bytes() for path in paths if path.suffix != ".csv" and "audio" not in path.name}
    assert [name for name, data in films.items() if extracted(data) != extracted(data, skip=False)] == []
