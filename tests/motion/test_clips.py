"""The clips that animate a still, and the files of `flobject motion`."""

import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from flobject_scale.cli.motion import _lines
from flobject_scale.encoders.descriptors import tokens_of
from flobject_scale.media.drawing import Arrow, motion_overlay
from flobject_scale.media.encode import encode_flo, write_flo
from flobject_scale.motion.clips.candidates import Candidate
from flobject_scale.motion.clips.grounds import Scene
from flobject_scale.motion.clips.inpainting import inpainted
from flobject_scale.motion.clips.layers import Layer
from flobject_scale.motion.clips.moving import animated
from flobject_scale.motion.clips.outlines import refined_figure
from flobject_scale.motion.clips.placing import placement_for
from flobject_scale.motion.prediction import ObjectMotion
from flobject_scale.objects.embedding import cover
from flobject_scale.objects.head import Head, RidgeStatistics
from flobject_scale.settings import Settings
from flobject_scale.vision.picture import Box
from tests.support.films import scenery
from tests.support.stores import flobject, quick_store
from tests.support.traffic import SIDE, THINGS, WIDTH, road

RED = (220, 30, 30)
BLUE = (30, 30, 220)


def lawn():
    return np.random.default_rng(0).normal((90, 160, 90), 6, (160, 240, 3)).astype(np.uint8)


def going(x, y=0.0, growth=0.0):
    return ObjectMotion((x, y), growth, donor=None, mirrored=False)


def frames_of(things, ground=None):
    """The frames of a lawn with rectangles on it, each given as its colour, its box and its motion."""
    still = lawn() if ground is None else ground
    instances = np.zeros(still.shape[:2], np.uint16)
    for number, (colour, (x, y, width, height), _) in enumerate(things, 1):
        still[y : y + height, x : x + width] = colour
        instances[y : y + height, x : x + width] = number
    return list(animated(still, instances, instances > 0, [motion for _, _, motion in things]) or ())


def box_of(frame, colour):
    """The box around every pixel that has some of a thing's colour."""
    return cv2.boundingRect((frame[..., np.argmax(colour)] > frame[..., 1] + 5).view(np.uint8))


def test_a_fill_continues_a_line_and_its_textures():
    truth = lawn()
    truth[:80] = np.where(np.arange(240) % 12 < 6, 200, 120)[:, None]  # a fence above the lawn
    hole = np.zeros(truth.shape[:2], bool)
    hole[50:110, 100:140] = True
    filled = inpainted(np.where(hole[..., None], np.uint8(0), truth), hole)
    assert cv2.absdiff(filled, truth)[hole].mean() < 8
    assert filled[90:110, 105:135, 1].std() > 0.4 * truth[90:110, 105:135, 1].std()
    assert np.array_equal(filled[~hole], truth[~hole])


def test_a_fill_copies_nothing_that_is_avoided():
    picture = lawn()
    picture[40:120, 60:100] = RED
    hole = np.zeros(picture.shape[:2], bool)
    hole[40:120, 100:130] = True
    filled = inpainted(picture, hole, avoided=picture[..., 0] == RED[0])
    assert box_of(filled, RED) == (60, 40, 40, 80)


def test_a_hole_that_leaves_no_whole_patch_is_still_filled():
    picture = np.full((40, 40, 3), 77, np.uint8)
    hole = np.pad(np.ones((36, 36), bool), 2)
    assert np.array_equal(inpainted(np.where(hole[..., None], np.uint8(0), picture), hole), picture)


def test_a_cut_out_has_no_halo_of_its_old_background():
    coverage = cv2.circle(np.zeros((60, 60), np.uint8), (30, 30), 18, 255, -1, cv2.LINE_AA)[..., None] / 255
    picture = (coverage * RED + (1 - coverage) * 255).astype(np.uint8)
    black = np.zeros_like(picture)
    Layer.cut_out(picture, coverage[..., 0] > 0.2).draw(black)
    assert black[..., 1].max() < RED[1] + 20


def test_the_first_frame_is_the_picture_and_the_next_is_nearly_so():
    still = scenery(1, 240, 160)
    frames = frames_of([(RED, (60, 60, 40, 50), going(0.4))], still)
    assert np.array_equal(frames[0], still)
    assert cv2.absdiff(frames[1], still).mean() < 0.1


def test_an_object_goes_as_predicted_and_leaves_nothing_behind():
    last = frames_of([(RED, (60, 60, 40, 50), going(0.4, -0.2))])[-1]
    assert box_of(last, RED) == pytest.approx((80, 50, 40, 50), abs=1)


def test_a_fast_object_is_slowed_and_keeps_its_direction():
    x, y, _, _ = box_of(frames_of([(RED, (60, 60, 40, 50), going(40, 20))])[-1], RED)
    assert 15 < x - 60 < 40
    assert y - 60 == pytest.approx((x - 60) / 2, abs=1.5)


def test_an_approaching_object_grows_about_its_centre():
    last = frames_of([(RED, (100, 50, 40, 60), going(0, growth=0.002))])[-1]
    assert box_of(last, RED) == pytest.approx((98, 47, 44, 66), abs=1)


@pytest.mark.parametrize(("foot", "in_front"), [(100, RED), (130, BLUE)])
def test_the_nearer_object_hides_the_farther(foot, in_front):
    last = frames_of([(RED, (60, 60, 40, 55), going(0.5)), (BLUE, (108, foot - 50, 30, 50), None)])[-1]
    assert tuple(last[90, 116]) == in_front


def test_objects_that_touch_move_as_one():
    last = frames_of([(RED, (60, 80, 60, 40), going(0.4)), (BLUE, (80, 50, 20, 30), going(-0.4))])[-1]
    assert box_of(last, BLUE)[0] == pytest.approx(100, abs=1)


def test_a_small_object_on_a_large_one_that_stays_gives_no_clip():
    assert frames_of([(RED, (60, 80, 60, 40), None), (BLUE, (80, 50, 20, 30), going(0.4))]) == []


def test_an_edge_that_the_frame_cuts_never_comes_into_view():
    frames = frames_of([(RED, (0, 90, 70, 70), going(1, -1))])
    corners = [tuple(frame[-1, 0]) for frame in frames]
    assert set(corners) == {RED}
    assert box_of(frames[-1], RED)[2] > 72


def test_a_shadow_moves_with_its_object():
    ground = lawn()
    ground[104:120, 55:105] //= 2
    last = frames_of([(RED, (60, 60, 40, 50), going(0.5))], ground)[-1]
    assert last[113:118, 58:75, 1].mean() == pytest.approx(160, abs=10)
    assert last[113:118, 110:127, 1].mean() == pytest.approx(80, abs=15)


@pytest.mark.parametrize("direction", [-1, 1])
def test_an_objects_arrow_starts_at_its_centre_and_points_its_way(direction):
    mask = np.zeros((360, 480), bool)
    mask[150:210, 210:270] = True
    arrow = Arrow(mask, np.array([5.0 * direction, 0]), 0)
    drawn = motion_overlay(np.zeros((360, 480, 3), np.uint8), np.zeros((360, 480, 2), np.float32), [arrow])
    _, columns = np.nonzero((drawn[..., 0] > 200) & (drawn[..., 1] > 200))
    assert sorted(direction * (columns[[columns.argmin(), columns.argmax()]] - 240)) == pytest.approx([0, 96], abs=3)


def test_a_flow_is_enlarged_as_it_is_written():
    flow = np.random.default_rng(0).random((5, 7, 2), np.float32)
    file = io.BytesIO()
    write_flo(file, flow, 21, 15)
    assert file.getvalue() == encode_flo(flow.repeat(3, axis=0).repeat(3, axis=1))


def dark_square(frame):
    """The box of the road's dark thing, in the road's pixels."""
    is_dark = cv2.morphologyEx((frame.max(axis=2) < 60).view(np.uint8), cv2.MORPH_OPEN, np.ones((9, 9), np.uint8))
    return np.array(cv2.boundingRect(is_dark)) * WIDTH / frame.shape[1]


def test_a_tracked_thing_is_inserted_whole_at_its_own_pace(tracked):
    insertion = tracked.insertion(next(road(things=())))
    boxes = np.array([dark_square(frame) for frame in insertion.frames()])
    thing = THINGS[0]
    sides_a_frame = (thing.last_x - thing.first_x) / (thing.end - thing.start) / 25 / SIDE
    assert insertion.tracked
    assert boxes[:, 3] == pytest.approx(boxes[0, 3], abs=2)
    assert np.diff(boxes[:, 0] + boxes[:, 2]).mean() / boxes[0, 3] == pytest.approx(sides_a_frame, rel=0.2)


def test_a_thing_whose_video_is_gone_is_inserted_in_one_pose(tracked, tmp_path):
    store = quick_store(shutil.copytree(tracked.folder.uri, tmp_path / "store"))
    films = Path(tracked.folder.uri).with_name("films")
    store.relocate(films, shutil.copytree(films, tmp_path / "films"))
    shutil.rmtree(tmp_path / "films")
    insertion = store.insertion(next(road(things=())))
    first, *_, last = map(dark_square, insertion.frames())
    assert not insertion.tracked
    assert last[0] - first[0] > 10


def motion(tracked, folder, *arguments):
    return flobject("motion", *arguments, "--store", tracked.folder.uri, "--out", "out", cwd=folder)


def test_a_close_up_gives_back_the_leg_that_a_rough_mask_lacks(tracked):
    picture = lawn()
    body = np.zeros(picture.shape[:2], bool)
    body[40:90, 70:170] = True
    whole = body.copy()
    whole[90:108, 80:92] = True
    picture[whole] = scenery(3, 240, 160)[whole] // 3 + np.array([150, 0, 0], np.uint8)
    tokens = tokens_of(picture, Settings())
    head = Head.learn([RidgeStatistics.of([(tokens, cover(whole, tokens.grid.shape), 1)])])
    figure = refined_figure(picture, body, body, replace(tracked.analyzer(), settings=Settings(), head=head))
    assert figure.is_clear
    assert figure.mask[whole & ~body].mean() > 0.9
    assert figure.mask[~whole].mean() < 0.005


def test_tokens_put_a_thing_on_the_ground_that_it_had():
    def scene_of(picture):
        return Scene(picture, [], np.zeros((160, 240), np.uint16), tokens_of(picture, Settings()).patches(), True)

    mask = np.zeros((160, 240), bool)
    mask[70:110, 150:180] = True
    donor = scene_of(np.where(mask[..., None], np.uint8(RED), lawn()))
    candidate = Candidate(None, Box(), donor, mask, np.zeros(2), 1)
    half_lawn = np.hstack([lawn()[::-1, :120], scenery(2, 120, 160)])
    placement = placement_for(scene_of(half_lawn), candidate, np.zeros((2, 2)))
    assert placement.scale * 180 + placement.shift[0] < 125
    assert placement.scale == pytest.approx(1, abs=0.25)
    assert placement_for(scene_of(scenery(2, 240, 160)), candidate, np.zeros((2, 2))) is None


def test_nothing_is_inserted_on_a_ground_that_no_thing_had(tracked, tmp_path):
    Image.fromarray(scenery(5) // 3 + np.array([170, 0, 0], np.uint8)).save(tmp_path / "lava.png")
    result = motion(tracked, tmp_path, "lava.png", "--clip", "insert")
    assert "no clip: no whole, moving thing" in result.stdout
    assert not list(tmp_path.glob("out/*.mp4"))


@pytest.fixture(scope="module")
def answers(tracked, tmp_path_factory):
    """The JSON for a folder with a picture of the road, a large copy of it, and two bad files, by their stems."""
    folder = tmp_path_factory.mktemp("motion")
    (folder / "in").mkdir()
    picture = Image.fromarray(next(road(times=[3.0])))
    picture.save(folder / "in/road.png")
    picture.resize((3584, 2016)).save(folder / "in/large.jpg")
    Image.new("RGB", (64, 64)).save(folder / "in/blank.png")
    (folder / "in/broken.jpg").write_bytes((folder / "in/large.jpg").read_bytes()[:9000])
    lines = motion(tracked, folder, "in", "-k", "1", "--json").stdout.splitlines()
    return {answer["image"].rpartition("/")[2].partition(".")[0]: answer for answer in map(json.loads, lines)}


def test_bad_pictures_are_named_and_do_not_lose_the_others(answers):
    assert "blank.png: it is blank" in answers["blank"]["error"]
    assert "broken.jpg: the image is damaged" in answers["broken"]["error"]
    assert answers["road"]["fields"]


def test_a_fields_parts_add_up_to_it(answers):
    [field] = answers["road"]["fields"]
    parts = np.load(field["parts"])
    total = parts["objects"] + parts["scene"] + parts["camera"]
    np.testing.assert_allclose(total, cv2.readOpticalFlow(field["flow"]), atol=1e-4)
    assert not parts["objects"][parts["instances"] == 0].any()


def test_a_large_pictures_results_are_in_its_own_pixels(answers):
    [field] = answers["large"]["fields"]
    flow = cv2.readOpticalFlow(field["flow"])
    boxes = [region["box"] for region in answers["large"]["objects"]]
    position = np.argmax([y for _, y, _, _ in boxes])
    x, y, width, height = boxes[position]
    centre = (x + width // 2, y + height // 2)
    parts = np.load(field["parts"])
    others = (parts["scene"] + parts["camera"])[centre[1] * 640 // 3584, centre[0] * 640 // 3584]
    assert flow.shape == (2016, 3584, 2)
    assert centre == pytest.approx(14 * (np.array(THINGS[1].box_at(3.0)[:2]) + SIDE / 2), abs=50)
    assert flow[centre[::-1]] - others == pytest.approx(field["objects"][position]["velocity"], abs=1)


def test_the_command_writes_a_clip_that_starts_as_the_picture_and_changes(answers):
    with av.open(answers["road"]["clip"]) as film:
        first, *_, last = (frame.to_ndarray(format="rgb24", width=256, height=144) for frame in film.decode(video=0))
    picture = next(road(times=[3.0]))
    assert cv2.absdiff(first, picture).mean() < 4
    assert abs(dark_square(last)[0] - dark_square(first)[0]) > 5


def test_an_object_that_would_stay_in_place_is_not_counted_as_moving(tracked):
    prediction = tracked.motion(next(road(times=[3.0])), 1)
    resting = replace(prediction.fields[0], objects=[going(0.001)] * len(prediction.objects))
    _, line = _lines("road.png", "road", replace(prediction, fields=[resting]))
    assert prediction.objects
    assert ", 0 moving," in line


def test_no_clip_is_written_on_request(tracked, tmp_path):
    Image.fromarray(next(road(times=[3.0]))).save(tmp_path / "road.png")
    motion(tracked, tmp_path, "road.png", "--clip", "none", "-k", "1")
    assert {path.name for path in tmp_path.glob("out/*")} == {"road.1.flo", "road.1.parts.npz", "road.1.arrows.jpg"}
