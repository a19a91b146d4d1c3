"""Footage over a blurred copy of itself, where the picture is nearly as plain as the fill."""

import cv2
import numpy as np
import pytest

from flobject_scale.media import jpeg
from flobject_scale.vision.inset import inset_boxes
from tests.support.films import write_video
from tests.support.stores import quick_store

PAN = 14  # pixels a frame


def football(seed, frames):
    """A fast pan over striped grass, with a few lines and small players."""
    random = np.random.default_rng(seed)
    stripes = 3 * np.sign(np.sin((np.arange(1900) + np.arange(270)[:, None] / 3) / 45))
    light = cv2.resize(random.normal(0, 2, (4, 16)), (1900, 270), interpolation=cv2.INTER_CUBIC)
    pitch = ((70, 125, 55) + (stripes + light)[..., None]).astype(np.uint8)
    for top, bottom in random.integers(0, 1900, (5, 2)).tolist():
        cv2.line(pitch, (top, 0), (bottom, 270), (200, 215, 200), 1, cv2.LINE_AA)
    places = random.uniform((0, 30), (1900, 240), (95, 2))
    speeds = random.normal(0, (1.5, 0.3), (95, 2))
    for number in range(frames):
        picture = pitch.copy()
        for player, place in enumerate((places + number * speeds).astype(int).tolist()):
            cv2.ellipse(picture, place, (3, 9), 0, 0, 360, (220, 40, 40) if player % 2 else (235,) * 3, -1, cv2.LINE_AA)
        yield cv2.blur(picture[:, PAN * number : PAN * number + 480], (3, 1))


def filled(picture, width, height):
    """Centre a picture on a screen of that size, over a blurred copy that covers the screen."""
    ratios = np.divide((width, height), picture.shape[1::-1])
    cover = cv2.resize(picture, None, fx=ratios.max(), fy=ratios.max())
    screen = cv2.blur(cv2.getRectSubPix(cover, (width, height), np.divide(cover.shape[1::-1], 2).tolist()), (25, 25))
    inside = cv2.resize(picture, None, fx=ratios.min(), fy=ratios.min(), interpolation=cv2.INTER_AREA)
    top, left = np.subtract(screen.shape[:2], inside.shape[:2]) // 2
    screen[top : top + inside.shape[0], left : left + inside.shape[1]] = inside
    return screen


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("columns", "screen", "box"),
    [(480, (360, 640), (0, 0.342, 1, 0.658)), (152, (640, 360), (0.342, 0, 0.658, 1))],
    ids=["portrait fill", "landscape fill"],
)
def test_grass_is_told_from_its_blur(seed, columns, screen, box):
    [picture] = football(seed, 1)
    screenshot = jpeg.decode(jpeg.encode(filled(picture[:, :columns], *screen), 80))
    assert box in [pytest.approx(tuple(found), abs=0.015) for found in inset_boxes(screenshot)]


def test_fast_football_over_a_fill_is_placed(tmp_path):
    games = {tmp_path / f"{seed}.mp4": list(football(seed, 100)) for seed in range(3)}
    store = quick_store(tmp_path / "store", extract__size=180, extract__every=1)
    store.extract([write_video(path, pictures) for path, pictures in games.items()])
    store.index()
    for path, pictures in games.items():
        portrait = (filled(picture, 360, 640) for picture in pictures[20:90])
        found = store.match(write_video(tmp_path / "q.mp4", portrait, options={"crf": "26"}))
        assert [(match.source, match.start - match.query_start) for match in found] == [
            (str(path), pytest.approx(0.8, abs=0.05))
        ]
