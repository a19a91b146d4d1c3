"""Videos whose frames are decoded in another order than they are shown."""

import io
from itertools import chain

import av
import numpy as np
import pytest

from flobject_scale.media.extraction.piece import extract_piece
from flobject_scale.media.video.timeline import survey
from flobject_scale.settings import Extract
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


def pictures(lengths):
    return chain.from_iterable(shot(seed, length, 160, 96, 1) for seed, length in enumerate(lengths))


def extracted(data):
    file = io.BytesIO(data)
    [piece] = survey(file)
    return extract_piece(file, piece, Extract(size=64))


@pytest.mark.parametrize("name", ENCODINGS)
def test_cuts_on_and_beside_b_frames_are_exact(tmp_path, name):
    rows = extracted(write_video(tmp_path / name, pictures(LENGTHS), **ENCODINGS[name]).read_bytes()).rows
    assert sorted({row["shot_start"] for row in rows}) == pytest.approx(np.cumsum([0, *LENGTHS[:-1]]) / 25)


@pytest.mark.parametrize("number", range(37, 41), ids=["P", "B", "first b", "second b"])
def test_a_damaged_frame_is_reported(tmp_path, number):
    path = write_video(tmp_path / "a.mp4", pictures([100]), **ENCODINGS["no key at cuts.mp4"])
    with av.open(str(path)) as container:
        position, size = [(packet.pos, packet.size) for packet in container.demux()][number]
    data = bytearray(path.read_bytes())
    data[position : position + size] = b"\xff" * size
    assert "damaged" in extracted(bytes(data)).flaw
