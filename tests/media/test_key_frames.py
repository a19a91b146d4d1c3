"""The pass over key frames, on one file."""

import io
from itertools import chain

import pytest

from flobject_scale.media.extraction.piece import extract_piece
from flobject_scale.media.video.timeline import survey
from flobject_scale.settings import Extract
from tests.support.films import shot, write_video

H264 = {"options": {"x264-params": "scenecut=0"}}
FORMATS = {
    "mp4": H264,
    "open-gop.mkv": {"options": {"x264-params": "open-gop=1:scenecut=0"}},
    "ts": H264,
    "flv": H264,
    "h264": H264,
    "avi": {"codec": "mpeg4", "gop_size": 50, "options": {"sc_threshold": "1000000000"}},
}


def extracted(path, **settings):
    file = io.BytesIO(path.read_bytes())
    return [extract_piece(file, piece, Extract(size=64, **settings)) for piece in survey(file)]


def column(pieces, name):
    return [row.get(name) for piece in pieces for row in piece.rows]


@pytest.fixture(scope="module", params=FORMATS)
def film(request, tmp_path_factory):
    """150 s, with a key frame every 10 s, and one cut at 134 s."""
    pictures = chain(shot(1, 134 * 5, 96, 64, 0), shot(2, 16 * 5, 96, 64, 1))
    path = tmp_path_factory.mktemp("film") / f"film.{request.param}"
    return write_video(path, pictures, rate=5, **FORMATS[request.param])


@pytest.fixture(scope="module")
def pieces(film):
    return extracted(film, frames="key")


def test_each_key_frame_is_taken(pieces):
    assert column(pieces, "time") == pytest.approx(range(0, 150, 10), abs=0.01)


def test_its_partner_is_the_next_frame(pieces):
    assert column(pieces, "gap") == pytest.approx([0.2] * 15, abs=0.01)


def test_its_picture_is_that_of_full_decoding(film, pieces):
    assert column(pieces, "image")[:14] == column(extracted(film, every=10), "image")[:14]


def test_a_shot_starts_at_the_first_key_frame_after_its_cut(pieces):
    assert sorted(set(column(pieces, "shot_end"))) == pytest.approx([30, 60, 90, 120, 140, 150], abs=0.01)


def test_passing_frames_over_is_no_flaw(pieces):
    assert [piece.flaw for piece in pieces] == ["", ""]


@pytest.mark.parametrize("gop", [1, 5])
def test_frequent_key_frames_give_one_frame_in_each_interval(tmp_path, gop):
    film = write_video(tmp_path / "a.mp4", shot(1, 130, 96, 64, 1), options={"g": str(gop)})
    assert column(extracted(film, frames="key", every=2), "time") == [0, 2, 4]


def test_a_pair_does_not_cross_a_cut(tmp_path):
    film = write_video(tmp_path / "a.mp4", chain(shot(1, 51), shot(2, 9)), **H264)
    assert column(extracted(film, frames="key"), "gap") == [0.04, None]
