"""A cold `export clips` beside one ffmpeg command a clip. Both have all cores, and the same x264 and AAC settings."""

import math
import time
from itertools import count
from typing import NamedTuple

import av
import numpy as np
import psutil
import pyarrow.parquet as pq

from benchmarks.common import clips, data, parser_of, scratch, sized, table
from benchmarks.shots import X264, ffmpeg, flobject, stored
from benchmarks.whole_run import long_film

AAC = ["-c:a", "aac", "-aac_coder", "fast", "-b:a", "160k"]
LOSSLESS = ["-c:v", "libx264", "-preset", "ultrafast", "-qp", "0", "-an"]
SIDE = 256
WINDOW = sized(4, 0.4)
COMPARED = sized(3, 1)  # clips whose PSNR is measured


class Case(NamedTuple):
    loops: int  # of the footage
    has_sound: bool = False
    fps: int | None = 10
    stride: float = WINDOW


CASES = sized(
    [Case(1), Case(4), Case(4, True), Case(4, True, None), Case(4, True, stride=WINDOW / 2), Case(16)],
    [Case(1, True)],
)


def timed(function, *arguments):
    """The seconds that it takes, and the machine's CPU seconds, since Ray's processes are not waited for."""

    def cpu():
        return sum(psutil.cpu_times()[:3])

    before = np.array([time.perf_counter(), cpu()])
    function(*arguments)
    return [time.perf_counter(), cpu()] - before


def by_ffmpeg(rows, out, options):
    out.mkdir()
    for row in rows:
        ffmpeg("-ss", row["start"], "-i", row["source"], "-t", row["end"] - row["start"], *options, out / row["file"])


def psnr(rows, folder, reference):
    """Of the luma of some clips, in dB."""

    def lumas(path):
        with av.open(str(path)) as container:
            for frame in container.decode(video=0):
                yield frame.to_ndarray()[: frame.height].astype(np.float32)

    errors = [
        np.mean((own - true) ** 2)
        for row in rows
        for own, true in zip(lumas(folder / row["file"]), lumas(reference / row["file"]), strict=False)
    ]
    return float(10 * np.log10(255**2 / np.mean(errors))) if any(errors) else math.inf


def compared(store, options, filters):
    """The clips, ffmpeg's seconds, how many times as fast the export is and in CPU time, its bytes, and both PSNRs."""
    with scratch() as folder:
        ours, theirs, reference = (folder / name for name in ("ours", "theirs", "reference"))
        our_times = timed(flobject, "export", "clips", "--store", store, "--out", ours, *options)
        rows = pq.read_table(ours / "manifest.parquet").to_pylist()
        their_times = timed(by_ffmpeg, rows, theirs, [*filters, *X264, *AAC])
        our_bytes, their_bytes = (sum(path.stat().st_size for path in out.glob("*.mp4")) for out in (ours, theirs))
        longer = [row for row in rows if row["frames"] > 1]  # ffmpeg can cut a single frame wrongly
        some = longer[:: max(len(longer) // COMPARED, 1)][:COMPARED]
        by_ffmpeg(some, reference, [*filters, *LOSSLESS])
        quality = [psnr(some, out, reference) for out in (ours, theirs)]
    return len(rows), their_times[0], *their_times / our_times, our_bytes / their_bytes, *quality


def looped(footage, path, loops, has_sound):
    sound = ["-f", "lavfi", "-i", "anoisesrc=color=pink:seed=0", "-map", "1:a", "-ac", 2, *AAC, "-shortest"]
    ffmpeg("-stream_loop", loops - 1, "-i", footage, *(sound if has_sound else []), "-map", "0:v", "-c:v", "copy", path)
    return path


def windows(folder, footage):
    stores = {}
    for case, number in zip(CASES, count()):
        if case[:2] not in stores:
            stores[case[:2]] = stored(folder, [looped(footage, folder / f"{number}.mp4", *case[:2])])
        options = ["--window", WINDOW, "--stride", case.stride, "--size", SIDE]
        filters = f"crop=ih:ih,scale={SIDE}:{SIDE}"
        if case.fps:
            options += ["--fps", case.fps]
            filters = f"fps={case.fps}:round=up,{filters}"  # the frame that is showing, as the export takes
        name = f"{case.loops} x the footage, {'with' if case.has_sound else 'no'} sound, "
        name += f"{case.fps or 'its own'} fps, stride {case.stride:g} s"
        yield name, *compared(stores[case[:2]], options, ["-vf", filters])


def cameras(folder, _footage):
    """Windows of long shots, with key frames up to 10 s apart."""
    store = stored(folder, [long_film(folder / "film.mp4", seconds=240)])
    options = ["--window", WINDOW, "--size", SIDE]
    filters = f"crop=ih:ih,scale={SIDE}:{SIDE}"
    yield "10 fps", *compared(store, [*options, "--fps", 10], ["-vf", f"fps=10:round=up,{filters}"])
    yield "its own fps", *compared(store, options, ["-vf", filters])


def shots(folder, footage):
    film = looped(footage, folder / "film.mp4", sized(4, 1), has_sound=True)
    store = stored(folder, [film])
    yield "4 x the footage, with sound", *compared(store, ["--set=clips.copy_packets=false"], [])
    yield "the same, copied where possible", *compared(store, [], [])


def mixed(folder, _footage):
    sets = {"transitions": sorted(data("transitions").glob("*.mp4")), "clips": clips()}
    for name, paths in sized(sets, {}).items():
        yield name, *compared(stored(folder, paths), ["--set=clips.copy_packets=false"], [])


def main():
    parts = {"windows": windows, "cameras": cameras, "shots": shots, "mixed": mixed}
    parser = parser_of(__doc__, parts)
    parser.add_argument("--footage", help="an H.264 MP4 of about 30 s, in place of Big Buck Bunny")
    arguments = parser.parse_args()
    figures = ["clips", "ffmpeg, s", "times as fast", "in CPU time", "bytes", "PSNR", "ffmpeg's"]
    with scratch() as folder:
        footage = arguments.footage or folder / "footage.mp4"
        if not arguments.footage:
            film = data(sized("clips/movies/big_buck_bunny_0_30.webm", "clips/movies/bikes.mp4"))
            ffmpeg("-i", film, "-an", *X264, footage)
        for part in arguments.parts:
            with scratch() as own:
                table([part, *figures], parts[part](own, footage))


if __name__ == "__main__":
    main()
