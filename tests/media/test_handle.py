"""The handle through which other packages decode a video."""

import pytest

from flobject_scale.media.sandbox.decoder import Readable, shared_decoder
from flobject_scale.media.video.handle import Video
from tests.support.films import difference, scenery, write_video

SECONDS_A_FRAME = 10
PICTURES = [scenery(seed, 160, 96) for seed in range(60)]  # five pieces


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    times = [SECONDS_A_FRAME * number for number in range(len(PICTURES))]
    path = tmp_path_factory.mktemp("stream") / "long.ts"
    return Readable.of(write_video(path, PICTURES, times=times, options={"g": "5", "bf": "0"}).read_bytes())


def test_a_long_stream_is_surveyed_once_for_frames_from_all_of_its_pieces(stream, decoded):
    video = Video(stream, shared_decoder(60))
    assert len(video.pieces) == 5
    numbers = range(3, len(PICTURES), 4)
    for number in numbers:
        assert difference(video.frame_at(SECONDS_A_FRAME * number), PICTURES[number]) < 3
    Video(stream, shared_decoder(60), video.pieces).frame_at(0)
    assert decoded == ["survey"] + ["frame"] * (len(numbers) + 1)


@pytest.mark.parametrize("count", [1, 30, 1000])
def test_frame_times_run_on_across_pieces_and_stop_at_the_end(stream, count):
    times = [SECONDS_A_FRAME * number for number in range(len(PICTURES))]
    assert Video(stream, shared_decoder(60)).frame_times(count) == times[:count]
