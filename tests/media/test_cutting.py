"""Windows of one size and rate against their sources, whose frames carry their numbers."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from flobject_scale.errors import BadInputError, UsageError
from flobject_scale.media.pieces import Clip
from flobject_scale.media.sandbox.decoder import Decoder, Readable, shared_decoder
from flobject_scale.media.video.clips.resampling import bicubic_taps, resampled
from flobject_scale.media.video.container import crop_of, open_video
from flobject_scale.media.video.handle import Video
from flobject_scale.settings import Clips, Settings
from tests.support.broadcast import ffmpeg, two_shots
from tests.support.films import difference, scenery, write_video

BITS = 8
NTSC = Fraction(30000, 1001)
B_FRAMES = {"bf": "3", "b_strategy": "0", "g": "60", "sc_threshold": "0"}
IRREGULAR = np.cumsum([0, *np.random.default_rng(0).choice([0.01, 0.033, 0.05, 0.3], 99)]).round(3).tolist()
# The true times of each source's frames.
TIMES = {
    "25.mp4": [Fraction(number, 25) for number in range(200)],
    "ntsc.mkv": [number / NTSC for number in range(240)],
    "ntsc.ts": [number / NTSC for number in range(240)],
    "25.avi": [Fraction(number, 25) for number in range(200)],
    "5.mp4": [Fraction(number, 5) for number in range(40)],
    "irregular.mp4": [Fraction(str(time)) for time in IRREGULAR],
    "slides.mkv": [Fraction(time) for time in (0, 3, 4, 20)],
}
STARTS = [Fraction(start) for start in ("0", "0.51", "1.001", "2", "2.39", "5.81")]  # of windows of 2 s


def numbered(count):
    """Pictures whose stripes are the bits of their numbers."""
    for number in range(count):
        stripes = np.repeat(40 + 180 * (number >> np.arange(BITS) & 1), 16)
        yield np.broadcast_to(stripes[:, None], (64, 16 * BITS, 3)).astype(np.uint8)


def frames_of(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def numbers_of(path):
    stripes = (frame.to_ndarray(format="gray", width=BITS, height=2)[0] for frame in frames_of(path))
    return [int((row > 128) @ 2 ** np.arange(BITS)) for row in stripes]


def showing(name, time):
    return sum(own <= time for own in TIMES[name]) - 1


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbered")
    for name, times in TIMES.items():
        is_constant = len(set(np.diff(times))) == 1
        timing = {"rate": 1 / times[1]} if is_constant else {"times": times}
        coding = {"codec": "mpeg4"} if name.endswith(".avi") else {"options": B_FRAMES}
        write_video(folder / name, numbered(len(times)), **timing, **coding)
    return folder


@pytest.fixture
def cut(tmp_path):
    """Write spans of a file, and return each clip's path, or why it failed."""
    counter = itertools.count()

    def cut(source, spans, *, crop=(0, 0, 1, 1), threads=0, **settings):
        video = Video(Readable.of(source.read_bytes()), shared_decoder(60))
        paths = [tmp_path / f"clip{next(counter)}.mp4" for _ in spans]
        clips = [Clip(*map(float, span), str(path), threads, crop) for span, path in zip(spans, paths, strict=True)]
        outcomes = video.write_clips(clips, Clips(**settings))
        return [outcome if isinstance(outcome, str) else path for outcome, path in zip(outcomes, paths, strict=True)]

    return cut


def windows(starts=STARTS):
    return [(start, start + 2) for start in starts]


@pytest.mark.parametrize(("fps", "size"), [(10, "64x32"), (4, None), (50, "64x32")])
@pytest.mark.parametrize("name", TIMES)
def test_each_frame_is_the_one_that_shows_at_its_moment(sources, cut, name, fps, size):
    clips = cut(sources / name, windows(), fps=fps, size=size)
    for start, clip in zip(STARTS, clips, strict=True):
        moments = [start + Fraction(number, fps) for number in range(2 * fps)]
        # A frame that comes within a container's rounding of a moment may be taken for it.
        allowed = [range(showing(name, moment), showing(name, moment + 0.002) + 1) for moment in moments]
        assert [number in own for number, own in zip(numbers_of(clip), allowed, strict=True)] == [True] * 2 * fps


def test_a_rate_with_rounded_times_repeats_and_drops_nothing(sources, cut):
    [clip] = cut(sources / "ntsc.mkv", [(0.234, 4.234)], fps=29.97)
    assert numbers_of(clip) == list(range(7, 127))


def test_frames_are_evenly_timed(sources, cut):
    [clip] = cut(sources / "irregular.mp4", [(1, 3)], fps=12.5)
    assert [frame.time for frame in frames_of(clip)] == pytest.approx(np.arange(25) / 12.5)


def test_a_span_shorter_than_a_frame_has_one(sources, cut):
    assert numbers_of(*cut(sources / "25.mp4", [(1, 1.04)], fps=2)) == [25]


@pytest.mark.parametrize("size", [None, "64x32"])
@pytest.mark.parametrize(("name", "count"), [("25.mp4", 50), ("ntsc.mkv", 60), ("ntsc.ts", 60), ("5.mp4", 10)])
def test_at_a_constant_rate_windows_have_one_number_of_frames(sources, cut, name, count, size):
    firsts = [showing(name, start) for start in STARTS]
    clips = cut(sources / name, windows(), size=size)
    assert list(map(numbers_of, clips)) == [list(range(first, first + count)) for first in firsts]


def test_a_copied_window_has_as_many_frames_as_an_encoded_one(cut, tmp_path):
    source = write_video(tmp_path / "a.mp4", numbered(50), rate=25, options={"bf": "0"})
    clips = cut(source, [(0, 0.5), (0.52, 1.02)])  # the first starts at a key frame
    assert list(map(numbers_of, clips)) == [list(range(12)), list(range(13, 25))]


def test_a_window_that_its_shot_cuts_short_by_a_rounding_keeps_its_number_of_frames(sources, cut):
    clips = cut(sources / "25.mp4", [(0, 1.5), (2, 3.499)], fps=5)
    assert [len(frames_of(clip)) for clip in clips] == [7, 7]


def test_opening_a_video_beside_an_encoder_prints_nothing(sources, capfd):
    def start_encoders():
        for _ in range(100):
            encoder = av.CodecContext.create("libx264", "w")
            encoder.width = encoder.height = 16
            encoder.pix_fmt = "yuv420p"
            encoder.open()  # which logs

    with open(sources / "25.mp4", "rb") as file, open_video(file) as (_, stream), ThreadPoolExecutor(1) as thread:
        encoding = thread.submit(start_encoders)
        while not encoding.done():
            crop_of(stream)
        encoding.result()
    assert capfd.readouterr().err == ""


def test_a_window_in_the_middle_of_a_slide_starts_with_it(sources, cut):
    clips = cut(sources / "slides.mkv", [(2, 5), (10, 12)])
    assert list(map(numbers_of, clips)) == [[0, 1, 2], [2]]
    assert [frame.time for frame in frames_of(clips[0])] == [0, 1, 2]
    assert [av.open(str(clip)).duration / av.time_base for clip in clips] == [3, 2]


@pytest.mark.parametrize("settings", [{"size": "64x32"}, {"copy_packets": False}], ids=str)
def test_a_clip_that_starts_or_ends_with_a_slide_has_its_length(cut, tmp_path, settings):
    times = [0, *(2 + np.arange(9) / 25), 5, 9]
    source = write_video(tmp_path / "a.mp4", [scenery(0)] * len(times), times=times)
    spans = [(0, 2.2), (1, 2.32), (2, 4), (2.04, 4), (2.08, 4), (2.12, 4), (1, 6), (2, 8)]
    lengths = [av.open(str(clip)).duration / av.time_base for clip in cut(source, spans, **settings)]
    assert lengths == pytest.approx([end - start for start, end in spans], abs=0.002)


@pytest.mark.parametrize("settings", [{"fps": 10, "size": "64x32"}, {"size": "640x360"}, {}])
def test_a_clips_bytes_depend_neither_on_its_neighbours_nor_on_the_cores(sources, cut, settings):
    spans = [(0.5, 1), (0.7, 1.2), (1.3, 1.8)]
    together = cut(sources / "25.mp4", spans, **settings)
    alone = [cut(sources / "25.mp4", [span], threads=1, **settings)[0] for span in spans]
    assert list(map(Path.read_bytes, together)) == list(map(Path.read_bytes, alone))


def test_a_window_past_the_end_fails_alone(sources, cut):
    whole, short = cut(sources / "25.mp4", windows([5, 7]), fps=10)
    assert len(frames_of(whole)) == 20
    assert "no frame at 8.00 s" in short


def test_a_window_with_lost_frames_fails_alone(sources, cut, tmp_path):
    data = bytearray((sources / "25.mp4").read_bytes())
    with av.open(str(sources / "25.mp4")) as container:
        for packet in container.demux(video=0):
            if packet.size and 3 <= packet.pts * packet.time_base < 3.6:
                data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    (tmp_path / "damaged.mp4").write_bytes(data)
    before, damaged, after = cut(tmp_path / "damaged.mp4", windows([0.5, 2.5, 5]), fps=5)
    assert "damaged" in damaged
    assert [numbers_of(before), numbers_of(after)] == [list(range(12, 62, 5)), list(range(125, 175, 5))]


def test_a_clip_that_crashes_the_decoder_fails_alone(sources, cut, monkeypatch):
    ask = Decoder.clips

    def crash_on_the_second(self, video, pieces, clips, settings):
        if any(clip.start == 2 for clip in clips):
            raise BadInputError("the decoder crashed twice")
        return ask(self, video, pieces, clips, settings)

    monkeypatch.setattr(Decoder, "clips", crash_on_the_second)
    assert [isinstance(clip, str) for clip in cut(sources / "25.mp4", windows([0, 2, 4]))] == [False, True, False]


def first_picture(clip):
    return frames_of(clip)[0].to_ndarray(format="rgb24")


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_the_bars_are_cropped_from_the_upright_picture(cut, tmp_path, quarters, mirror):
    source = write_video(
        tmp_path / "a.mp4",
        [scenery(0, 240, 240)],
        prepare=lambda stream: stream.set_display_rotation(90 * quarters, hflip=mirror),
    )
    upright = np.rot90(scenery(0, 240, 240), quarters)[:, :: -1 if mirror else 1]
    [clip] = cut(source, [(0, 0.04)], crop=(0.1, 0.5, 0.7, 0.8), size="96x48")
    assert difference(upright[120:192, 24:168].copy(), first_picture(clip)) < 3


@pytest.mark.parametrize(
    "coding",
    [
        {},
        {"pix_fmt": "yuv444p"},
        {"pix_fmt": "yuv420p10le"},
        {"codec": "mjpeg", "pix_fmt": "yuvj422p"},
        {"codec": "png", "pix_fmt": "rgb24"},
    ],
    ids=str,
)
def test_wide_pixels_become_square_in_their_own_colours(cut, tmp_path, coding):
    squeezed = np.array(Image.fromarray(scenery(0, 480, 240)).resize((240, 240)))
    source = write_video(tmp_path / "a.mov", [squeezed] * 2, sample_aspect_ratio=Fraction(2), **coding)
    [clip] = cut(source, [(0, 0.04)], size="96")
    assert frames_of(clip)[0].format.name == "yuv420p"
    assert av.open(str(clip)).streams.video[0].sample_aspect_ratio == 1
    assert difference(scenery(0, 480, 240)[:, 120:360], first_picture(clip)) < 3


@pytest.mark.parametrize("settings", [{"size": "64x32"}, {"fps": 5}])
def test_an_interlaced_frame_shows_its_earlier_field(cut, tmp_path, settings):
    fields = np.array(list(numbered(40)))
    fields[::2, ::2] = fields[1::2, ::2]  # the top field is the later one
    source = write_video(tmp_path / "a.mp4", fields[::2], options={"x264-params": "bff=1"})
    first = frames_of(*cut(source, [(0.2, 0.6)], **settings))[0].to_ndarray(format="gray")
    assert first[:, :4].max() < 70  # the lowest bit, which is set in the later field


def test_padding_keeps_the_whole_picture(cut, tmp_path):
    source = write_video(tmp_path / "a.mp4", [scenery(0, 320, 160)])
    picture = first_picture(*cut(source, [(0, 0.04)], size="128", fit="pad"))
    assert difference(scenery(0, 320, 160), picture[32:96]) < 3
    assert np.concatenate([picture[:30], picture[98:]]).max() < 4


@pytest.mark.parametrize(("rows", "crop"), [(30, (0, 1 / 6, 1, 5 / 6)), (2, (0, 0, 1, 1))], ids=["known", "too thin"])
def test_nothing_of_a_bar_is_left(cut, tmp_path, rows, crop):
    boxed = np.pad(np.full((180 - 2 * rows, 320, 3), 200, np.uint8), ((rows, rows), (0, 0), (0, 0)))
    [clip] = cut(write_video(tmp_path / "a.mp4", [boxed]), [(0, 0.04)], crop=crop, size="128")
    assert first_picture(clip).min() > 190


@pytest.mark.parametrize("size", [(37, 20), (100, 64), (300, 200)])
def test_the_resampler_agrees_with_ffmpegs(size):
    plane = np.ascontiguousarray(scenery(0, 192, 128)[..., 0])
    theirs = av.VideoFrame.from_ndarray(plane, "gray").reformat(*size, interpolation="BICUBIC").to_ndarray()
    ours = resampled(plane, bicubic_taps(0, 128, size[1]), bicubic_taps(0, 192, size[0])).T
    assert np.abs(ours.astype(int) - theirs).mean() < 0.6


@pytest.fixture(scope="module")
def with_sound(tmp_path_factory):
    """It beeps at 1 s, and has timecode."""
    folder = tmp_path_factory.mktemp("sound")
    beep = ["-f", "lavfi", "-i", "aevalsrc='sin(6000*t)*between(t,1,1.1)':d=2"]
    return ffmpeg(
        "-i", two_shots(folder / "a.mp4"), *beep, "-c:v", "copy", "-timecode", "10:00:00:00", folder / "a.mov"
    )


@pytest.mark.parametrize(("fps", "start", "seconds"), [(10, 0.5, 1.1), (None, 0.48, 1.08)])
def test_sound_is_in_step_and_as_long_as_the_picture(with_sound, cut, fps, start, seconds):
    [clip] = cut(with_sound, [(0.5, 1.58)], fps=fps, size="32")
    with av.open(str(clip)) as container:
        tracks = container.streams.video[0], container.streams.audio[0]
        assert [float(track.duration * track.time_base) for track in tracks] == pytest.approx([seconds] * 2, abs=0.002)
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
        assert np.argmax(np.abs(samples) > 0.3) / tracks[1].rate == pytest.approx(1 - start, abs=0.005)


@pytest.mark.parametrize(("fps", "timecode"), [(None, "10:00:00:10"), (25, "10:00:00:10"), (10, None)])
def test_only_a_clip_at_its_sources_rate_has_timecode(with_sound, cut, fps, timecode):
    [clip] = cut(with_sound, [(0.43, 1.43)], fps=fps)
    assert av.open(str(clip)).streams.video[0].metadata.get("timecode") == timecode


@pytest.mark.parametrize(
    ("size", "advice"),
    [("255x144", "try 256x144"), ("8", "from 16 to 4096"), ("9000x2", "from 16"), ("wide", "WIDTHx")],
)
def test_an_impossible_size_is_refused(size, advice):
    with pytest.raises(UsageError, match=advice):
        Settings.of({"clips.size": size})
