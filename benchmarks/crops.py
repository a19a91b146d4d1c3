"""Large data sets from a few real clips, by cropping and flipping. Each part is a file, so that a run resumes."""

from itertools import islice

import cv2
import numpy as np

from benchmarks.common import clips, decoded, sized
from flobject_scale import gist
from flobject_scale.vision.picture import scaled
from tests.support.films import scenery, write_video

FRAMES_A_FILM = sized(216, 24)  # cuts and repeated frames leave about 200 pairs
GISTS_A_PART = sized(2500, 125)


def by_clip(paths):
    """Each missing file with its number, and the frames of the clip that it is cut from."""
    for first, clip in enumerate(clips()):
        missing = [(n, path) for n, path in enumerate(paths) if n % len(clips()) == first and not path.exists()]
        if missing:
            frames = [scaled(frame, min(360 / len(frame), 1)) for frame in islice(decoded(clip), sized(300, 24))]
            yield from ((number, path, frames) for number, path in missing)


def window(shape, random):
    """Of 4:3, and from half of the largest that fits."""
    height = round(min(shape[0], shape[1] * 3 / 4) * random.uniform(0.5, 1))
    width = min(height * 4 // 3, shape[1])
    top, left = random.integers(shape[0] - height + 1), random.integers(shape[1] - width + 1)
    return slice(top, top + height), slice(left, left + width)


def films(folder, count, size):
    paths = [folder / f"{number:05d}.mp4" for number in range(count)]
    for number, path, frames in by_clip(paths):
        random = np.random.default_rng(number)
        box, step, last = window(frames[0].shape, random), random.choice([-1, 1]), len(frames) - 1
        to_and_fro = np.abs((random.integers(last) + np.arange(FRAMES_A_FILM)) % (2 * last) - last)
        pictures = (cv2.resize(frames[n][box], (size * 2 // 3 * 2, size))[:, ::step].copy() for n in to_and_fro)
        write_video(path.with_name(".part.mp4"), pictures, options={"preset": "ultrafast"}).rename(path)
    return paths


def gists(folder, count):
    """Each crop is drawn on its own, and comes in its four flips."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:04d}.npy" for number in range(count // 4 // GISTS_A_PART)]
    for number, path, frames in by_clip(paths):
        random, greys = np.random.default_rng(number), [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames]
        crops = [greys[n][window(greys[0].shape, random)] for n in random.integers(len(greys), size=GISTS_A_PART)]
        np.save(folder / "part.npy", [gist(crop) for crop in crops])
        (folder / "part.npy").rename(path)
    check = scenery(0)
    assert np.linalg.norm(flips(gist(check))[1] - gist(check[:, ::-1].copy())) < 0.03 * np.linalg.norm(gist(check))
    return (flips(np.load(path)) for path in paths)


def flips(some):
    """A flipped picture's gist is the same numbers in another order."""
    cells = some.reshape(-1, 4, 8, 4, 4)
    turned = cells[:, :, -np.arange(8) % 8]
    return np.concatenate([cells, turned[..., ::-1], turned[..., ::-1, :], cells[..., ::-1, ::-1]]).reshape(-1, 512)
