"""Slow changes within a shot that look like a dissolve. They are put on a film's thumbnails, which costs little."""

import cv2
import numpy as np

from benchmarks.edits import WORDS, Film
from flobject_scale.media.shot_detection.thumbnails import Thumbnail

BLACK = 16


def disturbed(film, random):
    """The film with some of: titles that fade, swings of exposure, soft shadows, and blended frames."""
    planes = np.array([thumbnail.fine for thumbnail in film.thumbnails], np.float32)
    for disturb, probability in ((swing_exposure, 0.5), (cast_shadow, 0.4), (add_title, 0.5), (blend_frames, 0.2)):
        if random.random() < probability:
            disturb(planes, film, random)
    thumbnails = []
    for plane, old in zip(planes, film.thumbnails, strict=True):
        fine = cv2.convertScaleAbs(plane)
        coarse = cv2.resize(fine, old.coarse.shape[::-1], interpolation=cv2.INTER_AREA)
        thumbnails.append(Thumbnail(fine, coarse, old.chroma))
    return Film(thumbnails, *film[1:])


def comings_and_goings(times, random):
    """A strength from 0 to 1 for each time, which rises, holds, falls and rests, again and again."""
    seconds = random.uniform((0.3, 0.2, 0.3, 0.5), (2, 2.5, 2, 4), (40, 4))
    return np.interp(times, np.cumsum(seconds) - random.uniform(0, 5), np.tile([1, 1, 0, 0], 40)).astype(np.float32)


def swing_exposure(planes, film, random):
    gains = np.exp(random.uniform(-0.9, 0.6) * comings_and_goings(film.times, random))
    planes[:] = (BLACK + (planes - BLACK) * gains[:, None, None]).clip(0, 235)


def cast_shadow(planes, film, random):
    """Someone out of view comes between the lamp and a part of the scene."""
    cells = random.integers(2, 6)
    depths = random.uniform(0, random.uniform(0.15, 0.6), (cells, cells)) * (random.random((cells, cells)) < 0.5)
    shadow = cv2.resize(depths.astype(np.float32), planes.shape[:0:-1], interpolation=cv2.INTER_CUBIC)
    planes -= (planes - BLACK) * shadow * comings_and_goings(film.times, random)[:, None, None]


def add_title(planes, film, random):
    height, width = planes.shape[1:]
    letters = np.zeros((height, width), np.uint8)
    size = random.uniform(0.35, 0.9)
    left, top = random.integers((2, 15), (40, 40))
    for line in range(random.integers(1, 4)):
        place = int(left), int(top + 26 * size * line)
        text = " ".join(random.choice(WORDS, random.integers(1, 3)))
        cv2.putText(letters, text, place, cv2.FONT_HERSHEY_SIMPLEX, size, 255, 1)
    letters = cv2.dilate(letters, np.ones((random.integers(1, 4),) * 2, np.uint8))
    opacity = letters / np.float32(255) * comings_and_goings(film.times, random)[:, None, None]
    planes += (np.float32(random.choice([235, 235, 180, BLACK])) - planes) * opacity


def blend_frames(planes, film, random):
    """A change of frame rate mixes each frame with the next, by a share that goes round."""
    shares = np.arange(len(planes) - 1) * random.choice([0.04, 0.17, 0.2, 0.4]) % 1
    shares *= film.shots[1:] == film.shots[:-1]
    planes[:-1] += (planes[1:] - planes[:-1]) * shares.astype(np.float32)[:, None, None]
