"""The steps from footage to tracklets, and the masks between their frames."""

import cv2
import numpy as np
import pytest
from pycocotools import mask as rle

from benchmarks.common import decoded
from flobject_scale import evaluate, open_store
from flobject_scale.media.pieces import Footage
from flobject_scale.tracks.background import foregrounds, shakes_of
from flobject_scale.tracks.close_ups import close_ups
from flobject_scale.tracks.detections import Detection
from flobject_scale.tracks.inbetween import Outline, masks_through
from flobject_scale.tracks.motion import motion_of, motions_in, outruns_sampling
from flobject_scale.tracks.parts import without_parts
from flobject_scale.vision.picture import grey
from tests.support.films import scenery, write_video

VIEW = scenery(1, 520, 260)
TEXTURE = scenery(2, 48, 48) // 4


def frame(x=None, camera=(20, 20), light=1.0):
    """A picture of 320 x 180 with a dark square at `x`, and the square's mask."""
    picture = VIEW[camera[1] : camera[1] + 180, camera[0] : camera[0] + 320] // 2 + np.uint8(110)
    mask = np.zeros((180, 320), bool)
    if x is not None:
        picture[60:108, x : x + 48] = TEXTURE
        mask[60:108, x : x + 48] = True
    return cv2.convertScaleAbs(picture, alpha=light), mask


def iou(mask, other):
    return np.logical_and(mask, other).sum() / np.logical_or(mask, other).sum()


@pytest.mark.parametrize("trouble", ["none", "shake", "light"])
def test_the_foreground_is_what_passes(trouble):
    jolts = np.random.default_rng(0).integers(-2, 3, (15, 2)) * (trouble == "shake") * (np.arange(15) % 3 == 1)[:, None]
    lights = np.linspace(0.7, 1, 15) if trouble == "light" else np.ones(15)
    pictures, truths = zip(*map(frame, range(10, 250, 16), 20 + jolts, lights), strict=True)
    assert min(map(iou, foregrounds(pictures, shakes_of(pictures)), truths)) > 0.8


def test_a_slow_pan_is_no_fixed_camera():
    assert shakes_of([frame(camera=(20 + 4 * number, 20))[0] for number in range(15)]) is None


def test_objectness_keeps_a_thing_that_stands_out_of_the_background():
    pictures, truths = zip(*map(frame, [32] * 10 + [100, 140, 180, 220, 260]), strict=True)
    objectness = [cv2.resize(truth.astype(np.float32), (80, 45), interpolation=cv2.INTER_AREA) for truth in truths]
    assert iou(foregrounds(pictures, shakes_of(pictures), objectness)[0], truths[0]) > 0.8


@pytest.mark.parametrize(("shift", "moves"), [(-4, False), (0, True)], ids=["with the scene", "followed by the camera"])
def test_own_motion_is_relative_to_the_scene(shift, moves):
    motion = motion_of(frame(100)[0], frame(100 + shift, camera=(24, 20))[0], 0.04)
    cover = cv2.resize(frame(100)[1].astype(np.float32), motion.own_speed.shape[::-1])
    assert (motion.speed_of(np.nonzero(cover == 1)) > 0) == moves


@pytest.mark.parametrize(("step", "gap", "expected"), [(10, 0.04, True), (2, 0.04, False), (40, 0.16, False)])
def test_the_rate_is_raised_for_fast_things_if_the_source_allows(step, gap, expected):
    places = 20, 80, 140
    partners = [grey(frame(x + step)[0]) for x in places]
    footage = Footage(0.16 * np.arange(3), [frame(x)[0] for x in places], partners, np.full(3, gap))
    assert outruns_sampling(footage) == expected


@pytest.mark.parametrize(("focus", "expected"), [(0, True), (600, False)], ids=["forward", "sideways"])
def test_a_camera_travels_if_the_scene_streams_from_a_point_in_the_picture(focus, expected):
    picture = frame()[0]
    x, y = np.meshgrid(np.arange(320, dtype=np.float32), np.arange(180, dtype=np.float32))
    growth = 0.004 + 0.004 * ((x // 40 + y // 45) % 2)  # some parts are nearer
    partner = cv2.remap(grey(picture), x - growth * (x - 160 - focus), y - growth * (y - 90), cv2.INTER_CUBIC)
    [motion] = motions_in(Footage([0], [picture], [partner], [0.04]), [np.zeros((1, 1), np.float32)])
    assert motion.is_travelling == expected


def test_a_small_thing_beside_a_large_one_is_enlarged_more():
    is_wanted = np.zeros((720, 1280), bool)
    is_wanted[100:650, 100:400] = True
    is_wanted[300:340, 900:920] = True
    small, large = (
        len(each.picture) / each.box[3] for each in close_ups(np.zeros((720, 1280, 3), np.uint8), is_wanted)
    )
    assert small > 2 * large


def detection(x, width, speed):
    box = np.array([x, 0, width, 40], np.float32)
    mask = np.ones((40, width), bool)
    return Detection(box, np.s_[0:40, x : x + width], mask, 1, 1, np.array([speed, 0]), np.ones(1), np.ones(1), False)


def counts_without_parts(detections):
    return {len(found) for found in without_parts(detections, np.arange(len(detections)) / 6)}


def test_halves_that_are_seen_for_a_moment_become_one_thing():
    whole = [[detection(x, 60, 30)] for x in range(0, 60, 5)]
    whole[5:8] = [[detection(x, 30, 30), detection(x + 30, 30, 30)] for x in (25, 30, 35)]
    assert counts_without_parts(whole) == {1}


def test_one_who_is_glimpsed_beside_another_is_no_part_of_that_one():
    walker = [[detection(x, 30, 30)] for x in range(0, 60, 5)]
    walker[5].append(detection(55, 25, 30))
    assert counts_without_parts(walker) == {1, 2}


def test_two_that_touch_for_long_stay_two():
    assert counts_without_parts([[detection(x, 30, 30), detection(x + 30, 30, 30)] for x in range(0, 100, 5)]) == {2}


def outline(places_by_time):
    masks = [rle.encode(np.asfortranarray(frame(x)[1]))["counts"].decode() for x in places_by_time.values()]
    boxes = np.array([(x, 60, 48, 48) for x in places_by_time.values()], float)
    return Outline(np.array(list(places_by_time)), boxes, masks)


def test_a_mask_between_two_frames_follows_the_thing_and_not_a_straight_line():
    places = {0.0: 100, 0.08: 122, 0.16: 124}
    frames = [(time, frame(x)[0]) for time, x in places.items()]
    _, between, _ = masks_through([outline({0.0: 100, 0.16: 124})], frames)
    assert iou(between[0], frame(122)[1]) > 0.85


def test_a_thing_has_no_mask_while_it_is_hidden():
    frames = [(time, frame()[0]) for time in (0.0, 1.5, 3.0)]
    assert [list(masks) for masks in masks_through([outline({0.0: 100, 3.0: 200})], frames)] == [[0], [], [0]]


def test_learned_features_cut_out_a_real_thing_that_the_camera_follows(real_data, tmp_path):
    video = write_video(tmp_path / "lucia.mp4", list(decoded(real_data / "davis-train/videos/lucia.mp4"))[:21])
    (tmp_path / "truth/lucia").mkdir(parents=True)
    for mask in sorted((real_data / "davis-train/masks/lucia").iterdir())[:11]:
        (tmp_path / "truth/lucia" / mask.name).symlink_to(mask)
    settings = {"extract.every": 0.2, "train.sweeps": 20, "features.words": 50}
    store = open_store(tmp_path / "store", settings=settings, workers=0, quiet=True)
    store.extract(video)
    store.track()
    assert evaluate.tracks(tmp_path / "truth", store=store)["masks"].rows[-1]["IoU"] > 0.75
