"""Times, shots, partners and pieces."""

import io
from itertools import chain

import av
import numpy as np
import pytest

from flobject_scale.errors import BadInputError
from flobject_scale.media.extraction.piece import extract_piece
from flobject_scale.media.video import timeline
from flobject_scale.media.video.timeline import PieceReader, survey
from flobject_scale.settings import Extract
from flobject_scale.store import tables
from tests.support.films import restarted, scenery, shot, write_video

SMALL = Extract(size=64)
FORMATS = {
    "mp4": {},
    "open-gop.mkv": {"options": {"x264-params": "open-gop=1:scenecut=0"}},
    "ts": {},
    "mpg": {"codec": "mpeg2video", "max_b_frames": 2, "bit_rate": 100_000},
    "avi": {"codec": "mpeg4", "bit_rate": 100_000},
    "flv": {},
    "h264": {},
}


def extracted(data, settings=SMALL, **options):
    file = io.BytesIO(data)
    return [extract_piece(file, piece, settings, **options) for piece in survey(file)]


def rows_of(data, settings=SMALL, **options):
    return [row for piece in extracted(data, settings, **options) for row in piece.rows]


def times_of(data):
    file = io.BytesIO(data)
    return [timed.time for piece in survey(file) for timed in PieceReader(file, piece)]


@pytest.fixture(scope="module", params=FORMATS)
def long_film(request, tmp_path_factory):
    """250 s, with one cut at 130 s."""
    pictures = chain(shot(1, 130 * 5, 96, 64, 1), shot(2, 120 * 5, 96, 64, 1))
    path = tmp_path_factory.mktemp("film") / f"film.{request.param}"
    return write_video(path, pictures, rate=5, **FORMATS[request.param]).read_bytes()


def test_seeking_gives_the_rows_of_decoding_from_the_start(long_film):
    sparse = Extract(size=64, every=5)
    sought, straight = (tables.table_of(rows_of(long_film, sparse, seek=seek), tables.FRAMES) for seek in (True, False))
    assert sought == straight
    assert sought["time"].to_pylist() == pytest.approx(range(0, 250, 5), abs=0.01)
    starts = sorted(set(sought["shot_start"].to_pylist()))
    assert starts == pytest.approx([0, 30, 60, 90, 120, 130, 157.5, 185, 212.5, 240], abs=0.01)


def test_a_late_piece_does_not_decode_the_early_ones(long_film):
    file, frames = io.BytesIO(long_film), []
    extract_piece(file, survey(file)[2], SMALL, lambda: frames.append(1))
    assert 50 <= len(frames) < 150


@pytest.mark.parametrize(("pixels", "bytes_a_pixel"), [("yuv420p", 1.5), ("yuv420p10le", 3), ("yuv444p", 3)])
@pytest.mark.parametrize("name", ["mp4", "ts"])
def test_a_survey_tells_the_size_of_a_decoded_frame(tmp_path, name, pixels, bytes_a_pixel):
    [piece] = survey(io.BytesIO(write_video(tmp_path / f"a.{name}", shot(1, 3), pix_fmt=pixels).read_bytes()))
    assert piece.shape == (320, 180)
    assert piece.frame_bytes == 320 * 180 * bytes_a_pixel


def test_recordings_joined_end_to_end_keep_one_clock(tmp_path):
    part = write_video(tmp_path / "part.ts", shot(1, 450, 96, 64, 1), rate=5).read_bytes()
    times = [row["time"] for row in rows_of(part * 3, Extract(size=64, every=10))]
    assert times == pytest.approx(range(0, 270, 10), abs=0.01)


@pytest.mark.parametrize(
    "parts",
    [[(1, 10), (1, 10)], [(1, 130), (61, 130)], [(1, 20), (9000, 10), (31, 100)]],
    ids=["reset", "overlap", "far ahead and back"],
)
@pytest.mark.parametrize("name", ["flv", "mkv", "mp4"])
def test_a_clock_that_jumps_is_taken_to_run_on(tmp_path, name, parts):
    data, sparse = restarted(tmp_path / f"a.{name}", parts).read_bytes(), Extract(size=64, every=10)
    sought, straight = (tables.table_of(rows_of(data, sparse, seek=seek), tables.FRAMES) for seek in (True, False))
    assert sought == straight
    assert times_of(data) == pytest.approx(np.arange(5 * sum(seconds for _, seconds in parts)) / 5, abs=0.01)


@pytest.mark.parametrize("name", ["flv", "mkv", "mp4"])
def test_a_late_piece_does_not_decode_what_came_before_a_jump(tmp_path, name):
    file, frames = io.BytesIO(restarted(tmp_path / f"a.{name}", [(1, 130), (1, 120)]).read_bytes()), []
    extract_piece(file, survey(file)[2], SMALL, lambda: frames.append(1))
    assert 50 <= len(frames) < 150


@pytest.mark.parametrize("name", ["flv", "mkv", "mp4"])
def test_a_jump_is_found_in_a_file_that_is_too_large_to_read_for_no_reason(tmp_path, monkeypatch, name):
    monkeypatch.setattr(timeline, "_PROBED_BYTES", 15_000)
    assert len(times_of(restarted(tmp_path / f"a.{name}", [(1, 60), (31, 70)]).read_bytes())) == 650


def with_false_times(path, frames):
    """150 s without B-frames, in which those frames claim to be shown 70 s later than they are."""
    source = write_video(path.with_stem("source"), shot(1, 750, 96, 64, 1), rate=5, options={"bf": "0"})
    with av.open(source) as reading, av.open(path, "w") as writing:
        stream = writing.add_stream_from_template(reading.streams.video[0])
        for number, packet in enumerate(packet for packet in reading.demux() if packet.size):
            packet.pts += round(70 / packet.time_base) * (number in frames)
            packet.stream = stream
            writing.mux(packet)
    return path.read_bytes()


def test_one_false_timestamp_costs_one_frame(tmp_path):
    assert len(times_of(with_false_times(tmp_path / "a.mp4", [310]))) == 749


@pytest.mark.parametrize("frames", [[310], range(10, 20), range(310, 320)], ids=["one", "in the piece", "beyond it"])
def test_frames_that_false_timestamps_cost_are_reported(tmp_path, frames):
    assert (
        "times are false" in extracted(with_false_times(tmp_path / "a.mp4", frames), Extract(size=64, every=30))[0].flaw
    )


@pytest.mark.parametrize("name", ["flv", "mkv", "mp4"])
def test_a_long_pause_is_no_jump(tmp_path, name):
    times = [*np.arange(23) / 5, *(500 + np.arange(27) / 5)]
    data = write_video(tmp_path / f"a.{name}", shot(1, 50, 96, 64, 1), rate=5, times=times).read_bytes()
    assert times_of(data) == pytest.approx(times, abs=0.01)
    assert not any(piece.flaw for piece in extracted(data))


@pytest.mark.parametrize("name", ["avi", "mkv", "mp4"])
def test_tags_need_not_be_utf_8(tmp_path, name):
    def tag(stream):
        stream.metadata["title"] = stream.container.metadata["title"] = "cafe au lait"

    data = write_video(tmp_path / f"a.{name}", shot(1, 3), prepare=tag).read_bytes()
    assert b"cafe au lait" in data
    assert rows_of(data.replace(b"cafe au lait", "café au lait".encode("latin-1")))


def test_every_shot_is_sampled_and_no_pair_crosses_a_cut(tmp_path):
    lengths = {1: 26, 2: 5, 3: 60}
    path = write_video(tmp_path / "a.mp4", chain(*(shot(seed, length) for seed, length in lengths.items())))
    found = [(row["time"], row["shot_start"], row["shot_end"], row.get("gap")) for row in rows_of(path.read_bytes())]
    assert found == [
        (0, 0, 1.04, 0.04),
        (1, 0, 1.04, None),
        (1.04, 1.04, 1.24, 0.04),
        (1.24, 1.24, 3.64, 0.04),
        (2.24, 1.24, 3.64, 0.04),
        (3.24, 1.24, 3.64, 0.04),
    ]


def test_a_flash_and_a_fast_pan_are_not_cuts(tmp_path):
    world = scenery(4, 1280, 180)
    pictures = [world[:, x : x + 320].copy() for x in [0] * 10 + list(range(0, 600, 20)) + [600] * 20]
    pictures[50] = np.full_like(pictures[50], 255)
    assert {row["shot_start"] for row in rows_of(write_video(tmp_path / "a.mp4", pictures).read_bytes())} == {0}


@pytest.mark.parametrize(("rate", "copies", "gap"), [(25, 1, 0.04), (100, 1, 0.04), (10, 1, 0.1), (30, 3, 0.1)])
def test_the_partner_is_the_new_picture_nearest_a_25th_of_a_second(tmp_path, rate, copies, gap):
    pictures = (picture for picture in shot(1, 2 * rate // copies) for _ in range(copies))
    rows = rows_of(write_video(tmp_path / "a.mp4", pictures, rate=rate).read_bytes(), Extract(size=180, every=0.71))
    assert [row["gap"] for row in rows] == pytest.approx([gap] * 3)
    assert all(np.abs(row["flow"]).max() > 2 for row in rows)


def test_times_follow_timestamps_and_start_at_zero(tmp_path):
    times = [10, 10.1, 10.2, 11.5, 11.52, 11.54, 14, 14.3]
    rows = rows_of(write_video(tmp_path / "a.mkv", shot(1, 8), times=times).read_bytes())
    assert [(row["time"], row["gap"]) for row in rows] == [(0, 0.1), (1.5, 0.04), (4, 0.3)]


@pytest.mark.parametrize("name", ["mkv", "ts", "avi", "flv", "mp4"])
def test_a_file_cut_short_keeps_its_start_and_says_so(tmp_path, name):
    data = write_video(
        tmp_path / f"a.{name}", shot(1, 150), muxer={"movflags": "faststart"} if name == "mp4" else None
    ).read_bytes()
    [whole], [cut] = extracted(data), extracted(data[: len(data) * 6 // 10 | 1])
    assert not whole.flaw
    assert "cut short" in cut.flaw
    assert 1 < len(cut.rows) < len(whole.rows)
    assert cut.rows[1]["image"] == whole.rows[1]["image"]


def test_damage_in_the_middle_is_flagged(tmp_path):
    data = bytearray(write_video(tmp_path / "a.mp4", shot(1, 150)).read_bytes())
    data[len(data) // 3 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 3)
    [piece] = extracted(bytes(data))
    assert "damaged" in piece.flaw
    assert piece.rows[-1]["time"] > 4


def test_a_playlist_cannot_name_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "private.ts", shot(1, 5))
    playlist = tmp_path / "film.mp4"
    playlist.write_text("ffconcat version 1.0\nfile private.ts\n")
    with av.open(str(playlist)) as unguarded:
        assert next(unguarded.decode(video=0))
    for text in (playlist.read_bytes(), b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nprivate.ts\n#EXT-X-ENDLIST\n"):
        with pytest.raises(BadInputError, match="supported container"):
            survey(io.BytesIO(text))


def test_a_seek_does_not_start_at_an_avis_filler(real_data):
    data = (real_data / "clips/people/lrs-shop.avi").read_bytes()
    [piece] = survey(io.BytesIO(data))
    sought, whole = (
        next(iter(PieceReader(io.BytesIO(data), piece, may_seek=seek, span=(3, 4)))) for seek in (True, False)
    )
    assert np.array_equal(sought.frame.to_ndarray(), whole.frame.to_ndarray())
