"""What a clip keeps beside its frames: the shape, every sound channel, the timecode and the date."""

from fractions import Fraction
from pathlib import Path

import av
import pytest

from tests.support.broadcast import clips_by_source, ffmpeg, ffprobe, tones_of, two_shots
from tests.support.films import shot, write_video
from tests.support.stores import quick_store

NTSC = Fraction(1000, 1001)
# A source's rate and first timecode, and then its second shot's, 24 frames on.
TIMECODES = {
    "film.mov": (24 * NTSC, "00:59:59:12", "01:00:00:12"),
    "drop frame.mov": (30 * NTSC, "00:00:59;20", "00:01:00;16"),
    "fifty.mov": (50, "10:00:00:41", "10:00:01:15"),
    "sixty drop frame.mov": (60 * NTSC, "00:00:59;51", "00:01:00;19"),
    "sixty.mkv": (60 * NTSC, "02:00:00:47", "02:00:01:11"),
    "slow motion.mov": (120, "03:00:05:110", "03:00:06:014"),
    "midnight.mov": (25, "23:59:59:10", "00:00:00:09"),
}
# The shapes of a source's two shots.
SHAPES = {
    "wide.mkv": ["16/9", "16/9"],
    "wide.mov": ["16/9", "16/9"],
    "turned.mov": ["9/16", "9/16"],
    "overruled.mkv": ["3/2", "3/2"],
    "libx264 switches at the cut.ts": ["4/3", "16/9"],
    "libx264 switches after the cut.ts": ["4/3", "16/9"],
    "mpeg2video switches at the cut.ts": ["4/3", "16/9"],
    "mpeg2video switches after the cut.ts": ["4/3", "16/9"],
}


def tones(count):
    return list(range(400, 400 + 200 * count, 200))


def in_pairs(pitches):
    return [pitches[first : first + 2] for first in range(0, len(pitches), 2)]


def with_sound(film, target, streams, *options):
    """Add a sound stream for each list of pitches."""
    inputs = []
    for pitches in streams:
        inputs += ["-f", "lavfi", "-i", f"aevalsrc={'|'.join(f'sin(2*PI*{hz}*t)/4' for hz in pitches)}:s=48000:d=2"]
    maps = [word for number in range(len(streams) + 1) for word in ("-map", number)]
    return ffmpeg("-i", film, *inputs, *maps, "-c:v", "copy", "-c:a", "pcm_s16le", *options, target)


def make_sounds(film, folder):
    for count in (2, 3, 4, 8, 16):
        with_sound(film, folder / f"{count} mono.mxf", [[hz] for hz in tones(count)], "-c:v", "mpeg2video")
    with_sound(film, folder / "16 channels.mkv", [tones(16)])
    with_sound(film, folder / "stereos.mkv", in_pairs(tones(4)), "-disposition:a:0", "0", "-disposition:a:1", "default")
    languages = ["-metadata:s:a:0", "language=eng", "-metadata:s:a:1", "language=fra"]
    with_sound(film, folder / "languages.mov", [[400], [600]], *languages)
    with_sound(film, folder / "short right.mov", [[400], [600]], "-filter:a:1", "atrim=end=0.9")
    names = ("FL", "FR", "FC", "LFE", "BL", "BR")
    labels = [word for number, name in enumerate(names) for word in (f"-filter:a:{number}", f"channelmap=0:{name}")]
    with_sound(film, folder / "surround.mov", [[400], [600], [800], [60], [1000], [1200]], *labels)
    programs = ["-program", "st=1", "-program", "st=0:st=2", "-c:a", "mp2"]
    with_sound(film, folder / "programs.ts", in_pairs(tones(4)), *programs)


def make_shapes(film, folder, scratch):
    for suffix in ("mkv", "mov"):
        ffmpeg("-i", film, "-c", "copy", "-aspect", "16:9", folder / f"wide.{suffix}")
    ffmpeg("-i", film, "-c", "copy", "-aspect", "16:9", "-metadata:s:v", "rotate=90", folder / "turned.mov")
    squeezed = ffmpeg("-i", film, "-c", "copy", "-bsf:v", "h264_metadata=sample_aspect_ratio=2/1", scratch / "a.mp4")
    ffmpeg("-i", squeezed, "-c", "copy", "-aspect", "3:2", folder / "overruled.mkv")
    for codec in ("libx264", "mpeg2video"):
        for name, switch in (("at", 24), ("after", 27)):
            frames = [*shot(1, 24, 96, 64, 1), *shot(2, 26, 96, 64, 1)]
            halves = (frames[:switch], Fraction(8, 9)), (frames[switch:], Fraction(32, 27))
            parts = [
                write_video(scratch / "a.ts", own, codec=codec, sample_aspect_ratio=shape).read_bytes()
                for own, shape in halves
            ]
            (folder / f"{codec} switches {name} the cut.ts").write_bytes(b"".join(parts))


def make_tags(film, folder, scratch):
    for name, (rate, first, _) in TIMECODES.items():
        ffmpeg("-i", two_shots(scratch / "b.mp4", rate), "-c", "copy", "-timecode", first, folder / name)
    date = ["-metadata", "creation_time=2021-06-05T10:00:00Z"]
    ffmpeg("-i", two_shots(scratch / "b.mp4", 12), "-c", "copy", *date, folder / "dated.mkv")
    ffmpeg("-i", film, "-c:v", "mpeg2video", "-timecode", "10:00:00:00", *date, folder / "dated.mxf")
    ffmpeg("-i", film, "-c", "copy", "-metadata", "timecode=soon", "-metadata", "date=spring", folder / "nonsense.mkv")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    scratch = tmp_path_factory.mktemp("scratch")
    film = two_shots(scratch / "film.mp4")
    make_sounds(film, folder)
    make_shapes(film, folder, scratch)
    make_tags(film, folder, scratch)
    store = quick_store(scratch / "store", extract__every=1)
    store.extract(folder)
    return store


def exported(store, folder, shots, **settings):
    assert quick_store(store.folder.uri, extract__every=1, **settings).export_clips(folder, shots).failed == []
    return clips_by_source(folder)


@pytest.fixture(scope="module")
def clips(store, tmp_path_factory):
    """Copied wherever that can be done."""
    return exported(store, tmp_path_factory.mktemp("clips"), store.shots())


@pytest.fixture(scope="module")
def encoded_clips(store, tmp_path_factory):
    shots = [shot for shot in store.shots() if Path(shot.source).name in TIMECODES | SHAPES]
    return exported(store, tmp_path_factory.mktemp("clips"), shots, clips__copy_packets=False)


@pytest.fixture(params=["clips", "encoded_clips"])
def any_clips(request):
    return request.getfixturevalue(request.param)


def header_of(clip):
    """The timecode, date and shape. Starting ffprobe for each clip would take most of these tests' time."""
    with av.open(str(clip)) as container:
        picture = container.streams.video[0]
        shape = Fraction(picture.codec_context.width, picture.codec_context.height) * picture.sample_aspect_ratio
        return container.metadata | picture.metadata | {"shape": shape}


@pytest.mark.parametrize("name", SHAPES)
def test_a_clip_has_the_shape_that_its_shot_is_shown_in(any_clips, name):
    assert [str(header_of(clip)["shape"]) for clip in any_clips[name]] == SHAPES[name]


def test_a_shape_from_the_container_does_not_stop_copying(clips):
    with av.open(str(clips["wide.mkv"][0])) as container:
        assert container.streams.video[0].codec_context.sample_aspect_ratio in (None, 1)  # the bitstream's
    assert ffprobe(clips["wide.mkv"][0])["display_aspect_ratio"] == "16:9"


@pytest.mark.parametrize(
    ("name", "tracks"),
    [
        *((f"{count} mono.mxf", in_pairs(tones(count))) for count in (2, 3, 4, 8, 16)),
        ("16 channels.mkv", in_pairs(tones(16))),
        ("stereos.mkv", [[800, 1000], [400, 600]]),
        ("languages.mov", [[400], [600]]),
        ("surround.mov", [[400, 600, 800, 60, 1000, 1200]]),
        ("programs.ts", [[800, 1000]]),
    ],
)
def test_every_channel_is_kept(clips, name, tracks):
    assert [tones_of(clip) for clip in clips[name]] == [tracks] * 2


def test_a_channel_that_ends_early_is_silent_from_there(clips):
    assert [tones_of(clip) for clip in clips["short right.mov"]] == [[[400, 600]], [[400, 0]]]


def test_tracks_keep_their_languages_and_only_the_first_plays(clips):
    with av.open(str(clips["languages.mov"][1])) as container:
        assert [track.language for track in container.streams.audio] == ["eng", "fra"]
        assert [bool(track.disposition & av.stream.Disposition.default) for track in container.streams.audio] == [
            True,
            False,
        ]


@pytest.mark.parametrize("name", TIMECODES)
def test_a_clip_starts_at_its_shots_timecode(any_clips, name):
    assert [header_of(clip)["timecode"] for clip in any_clips[name]] == list(TIMECODES[name][1:])


@pytest.mark.parametrize("name", TIMECODES)
def test_the_list_of_shots_has_the_same_timecodes(store, name):
    shots = [shot for shot in store.shots() if shot.source.endswith(f"/{name}")]
    assert [shot.start_timecode for shot in shots] == list(TIMECODES[name][1:])


@pytest.mark.parametrize(("name", "times"), [("dated.mkv", ["10:00:00", "10:00:02"]), ("dated.mxf", ["10:00:00"] * 2)])
def test_a_clip_is_dated_by_its_first_frame(clips, name, times):
    assert [header_of(clip)["creation_time"][:19] for clip in clips[name]] == [f"2021-06-05T{time}" for time in times]


@pytest.mark.parametrize("name", ["wide.mkv", "nonsense.mkv"])
def test_no_timecode_or_date_is_made_up(clips, name):
    assert not header_of(clips[name][1]).keys() & {"timecode", "creation_time"}
