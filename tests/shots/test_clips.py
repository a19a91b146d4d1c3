"""Clips against their sources, frame for frame and by their sound. The sources are made by the `ffmpeg` program."""

import json
import subprocess
from itertools import chain
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from flobject_scale.export.manifest import clip_name
from flobject_scale.files import bucket as bucket_module
from tests.support.films import difference, scenery, shot, transition, write_video
from tests.support.stores import flobject, flobject_process, quick_store

LENGTHS, BITS = (33, 41, 26), 7
BEEPS = "aevalsrc='sin(6000*t)*lt(mod(t+0.5,1),0.1)':d=4"  # at 0.5 s, and then each second
X264 = "-c:v libx264 -preset veryfast -crf 16"
KEYS_AT_CUTS, KEYS_ELSEWHERE = f"{X264} -force_key_frames 1.32,2.96", f"{X264} -x264-params scenecut=0:keyint=30"
SOURCES = {
    "keys at cuts.mp4": KEYS_AT_CUTS,
    "keys at cuts.mkv": f"{KEYS_AT_CUTS} -c:a libopus",
    "open gop.mkv": f"{KEYS_ELSEWHERE}:open-gop=1 -c:a pcm_s16le -output_ts_offset 10",
    "keys elsewhere.mp4": f"{KEYS_ELSEWHERE} -ac 6 -ar 96000",
    "keys at cuts.ts": KEYS_AT_CUTS,
    "broadcast.ts": f"{KEYS_ELSEWHERE} -c:a ac3",
    "variable rate.mp4": f"{KEYS_ELSEWHERE} -vf select=mod(n\\,7)-3 -vsync vfr",
    "variable rate.mkv": f"{KEYS_AT_CUTS} -vf select=mod(n\\,7)-3 -vsync vfr",
    "old.avi": "-c:v mpeg4 -q:v 2 -c:a pcm_s16le",
}


def numbered(pictures):
    """Each picture with its number in bits along the top."""
    for number, picture in enumerate(pictures):
        picture[:8, : 8 * BITS] = np.repeat(255 * (number >> np.arange(BITS) & 1), 8)[:, None]
        yield picture


def frames_of(path):
    """Each frame's time and number."""
    with av.open(str(path)) as container:
        origin = container.start_time / av.time_base
        pairs = ((frame.time - origin, frame.to_ndarray(format="gray")) for frame in container.decode(video=0))
        return [(time, int((luma[4, 4 : 8 * BITS : 8] > 128) @ 2 ** np.arange(BITS))) for time, luma in pairs]


def beeps_of(path):
    """When each beep starts, after the first picture."""
    with av.open(str(path)) as container:
        origin = float(container.streams.video[0].start_time * container.streams.video[0].time_base)
        loud = []
        for frame in container.decode(audio=0):
            samples = np.abs(frame.to_ndarray()).max(axis=0) / (2**15 if frame.format.name == "s16" else 1)
            loud += list(frame.time - origin + np.flatnonzero(samples > 0.2) / frame.rate)
    return np.array(loud)[np.diff(loud, prepend=-1) > 0.3]


def manifest(folder):
    return pq.read_table(folder / "manifest.parquet").to_pylist()


def stored(folder, *sources):
    (store := quick_store(folder / "store")).run(sources)
    return store


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    pictures = numbered(chain.from_iterable(shot(seed, length) for seed, length in enumerate(LENGTHS)))
    return write_video(tmp_path_factory.mktemp("master") / "master.mp4", pictures, options={"crf": "4"})


def encoded(master, target, options):
    subprocess.run(
        ["ffmpeg", "-v", "error", "-i", master, "-f", "lavfi", "-i", BEEPS, *options.split(), target], check=True
    )
    return target


@pytest.fixture(scope="module", params=SOURCES)
def exported(request, master, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    source = encoded(master, folder / request.param, SOURCES[request.param])
    stored(folder, source).export_clips(folder / "out")
    return source, [folder / "out" / row["file"] for row in manifest(folder / "out")]


def test_each_clip_has_exactly_its_shots_frames_at_their_times(exported):
    source, clips = exported
    whole, edges = frames_of(source), np.cumsum([0, *LENGTHS])
    for clip, first, stop in zip(clips, edges[:-1], edges[1:], strict=True):
        wanted = np.array([each for each in whole if first <= each[1] < stop])
        np.testing.assert_allclose(frames_of(clip), wanted - (wanted[0, 0], 0), atol=0.002)


def test_sound_keeps_to_the_picture(exported):
    source, clips = exported
    whole = frames_of(source)
    times = {number: time - whole[0][0] for time, number in whole}
    heard = np.concatenate([beeps_of(clip) + times[frames_of(clip)[0][1]] for clip in clips])
    np.testing.assert_allclose(heard, beeps_of(source), atol=0.02)


def test_a_clip_lasts_as_long_as_its_shot(exported):
    for clip, row in zip(exported[1], manifest(exported[1][0].parent), strict=True):
        with av.open(str(clip)) as container:
            assert container.duration / av.time_base == pytest.approx(row["end"] - row["start"], abs=0.045)


def test_a_shot_between_key_frames_is_copied(master, tmp_path):
    source = encoded(master, tmp_path / "a.mkv", KEYS_AT_CUTS)
    stored(tmp_path, source).export_clips(tmp_path / "out")
    packets = [
        [bytes(packet) for path in paths for packet in av.open(str(path)).demux(video=0) if packet.size]
        for paths in ([source], sorted((tmp_path / "out").glob("*.mp4")))
    ]
    assert packets[0] == packets[1]


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_clip_is_upright(tmp_path, quarters, mirror):
    source = write_video(
        tmp_path / "a.mp4", [scenery(0)] * 3, prepare=lambda s: s.set_display_rotation(90 * quarters, hflip=mirror)
    )
    stored(tmp_path, source).export_clips(tmp_path / "out")
    frame = next(av.open(str(next((tmp_path / "out").glob("*.mp4")))).decode(video=0))
    assert not frame.rotation
    assert (
        difference(frame.to_ndarray(format="rgb24"), np.rot90(scenery(0), quarters)[:, :: -1 if mirror else 1].copy())
        < 3
    )


def test_a_shot_across_two_pieces_is_one_clip(tmp_path):
    stored(
        tmp_path,
        write_video(
            tmp_path / "a.ts", chain(shot(1, 580, 96, 64, 1), shot(2, 50, 96, 64, 1), shot(3, 9, 96, 64, 1)), rate=5
        ),
    ).export_clips(tmp_path / "out")
    assert [row["frames"] for row in manifest(tmp_path / "out")] == [580, 50, 9]


def test_clean_clips_leave_out_the_transition(tmp_path):
    store = stored(tmp_path, write_video(tmp_path / "a.mp4", transition("dissolve", shot(1, 70), shot(2, 70), 20)))
    store.export_clips(tmp_path / "out", clean=True)
    assert [row["frames"] for row in manifest(tmp_path / "out")] == pytest.approx([48, 48], abs=4)


def test_every_awkward_file_gives_clips_of_all_its_frames(real_data, tmp_path):
    store = stored(
        tmp_path,
        real_data / "awkward",
        *(real_data / "field" / name for name in ("animated.webp", "cctv.dav", "clap.mov", "alpha.webm")),
    )
    assert store.export_clips(tmp_path / "out").failed == []
    for row in manifest(tmp_path / "out"):
        assert sum(1 for _ in av.open(str(tmp_path / "out" / row["file"])).decode(video=0)) == row["frames"], row[
            "file"
        ]


def test_an_export_resumes(reference, tmp_path):
    reference.export_clips(tmp_path, reference.shots()[:4])
    (tmp_path / manifest(tmp_path)[0]["file"]).unlink()
    done = reference.export_clips(tmp_path)
    assert (done.written, done.kept) == (3, 3)
    whole = manifest(tmp_path)
    (tmp_path / "manifest.parquet").unlink()  # as after a kill
    assert reference.export_clips(tmp_path).written == 0
    assert manifest(tmp_path) == whole


def test_a_missing_source_is_reported_and_the_others_are_exported(tmp_path):
    sources = [write_video(tmp_path / f"{seed}.mp4", shot(seed, 10)) for seed in range(2)]
    store = stored(tmp_path, *sources)
    sources[0].unlink()
    result = flobject("export", "clips", "--store", store.folder.uri, "--out", tmp_path / "out", "--json")
    assert result.returncode == 1
    assert [each["source"] for each in json.loads(result.stdout)["failed"]] == [str(sources[0])]
    assert [row["source"] for row in manifest(tmp_path / "out")] == [str(sources[1])]


def test_hits_are_exported_by_workers(reference, tmp_path):
    av.VideoFrame.from_ndarray(scenery(2), "rgb24").to_image().save(tmp_path / "q.png")
    options = ["--like", tmp_path / "q.png", "-k", 1, "--workers", 1]
    flobject_process("export", "clips", "--store", reference.folder.uri, "--out", tmp_path / "out", *options)
    assert [Path(row["source"]).name for row in manifest(tmp_path / "out")] == ["clip2.mp4"]


def test_from_a_bucket_to_a_bucket_in_parts(s3, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket_module, "_PART_BYTES", 5 * 2**20)
    noise = np.random.default_rng(0).integers(0, 60, (16, 480, 640, 3), np.uint8)
    source = write_video(tmp_path / "a.mp4", chain(*[noise + scenery(0, 640, 480) // 2] * 2), options={"crf": "1"})
    s3.upload_file(str(source), bucket, "a.mp4")
    stored(tmp_path, f"s3://{bucket}/a.mp4").export_clips(f"s3://{bucket}/out")
    [clip] = (each for each in s3.list_objects_v2(Bucket=bucket, Prefix="out/")["Contents"] if ".mp4" in each["Key"])
    s3.download_file(bucket, clip["Key"], str(tmp_path / "clip.mp4"))
    assert clip["Size"] > 5 * 2**20
    assert len(frames_of(tmp_path / "clip.mp4")) == 32


@pytest.mark.parametrize(
    ("source", "stem"),
    [("/a/-rf $(x);.mp4", "rf-x"), ("s3://b/../..", "clip"), ("/a/猫 1.MOV", "猫-1"), ("/" + "é" * 200, "é" * 40)],
)
def test_names_are_safe(source, stem):
    assert clip_name(source, "0123456789abcdef", 1.5, 62) == f"{stem}_0123456789_00001500-00062000.mp4"
