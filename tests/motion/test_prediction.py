"""What `motion` predicts for a still, and how that is scored."""

import json
import shutil
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from flobject_scale import evaluate, open_store
from flobject_scale.errors import FlobjectError
from flobject_scale.motion import films
from flobject_scale.motion.camera import camera_patterns, fit_camera, vanishing_point
from flobject_scale.motion.donors import find_donors
from flobject_scale.motion.guesses import Guess, representatives
from flobject_scale.motion.views import BothWays
from flobject_scale.search.filters import FrameFilter
from tests.support.films import scenery, shot, write_video
from tests.support.stores import flobject, quick_store


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two scenes, each filmed twice. In the second film the scene lies 40 px further left."""
    folder = tmp_path_factory.mktemp("twins")
    for seed, start in np.ndindex(2, 2):
        pictures = [picture[:, 40 * start : 320 + 40 * start].copy() for picture in shot(seed, 60, 360)][30:]
        write_video(folder / f"films/scene{seed}/{start}.mp4", pictures)
    store = quick_store(folder / "store", extract__size=180, extract__every=2)
    store.run(folder / "films")
    return store


def test_motion_lands_on_the_aligned_object(twins, tmp_path):
    Image.fromarray(list(shot(0, 31, 360))[-1][:, 20:340]).resize((640, 360)).save(tmp_path / "q.png")
    result = json.loads(
        flobject("motion", "q.png", "--store", twins.folder.uri, "--out", ".", "--json", cwd=tmp_path).stdout
    )
    assert len({field["source"] for field in result["fields"]}) == 4
    flow = cv2.readOpticalFlow(result["fields"][0]["flow"])
    np.testing.assert_allclose(np.median(flow[110:160, 160:210], axis=(0, 1)), (6, 0), atol=0.5)
    assert np.abs(flow[250:]).max() < 1


def test_evaluations_leave_the_querys_own_video_out(twins):
    def rows(*arguments):
        return json.loads(flobject("evaluate", *arguments, "--store", twins.folder.uri, "--json").stdout)["rows"]

    *_, reranked = rows("retrieval", Path(twins.folder.uri).with_name("films"))
    assert reranked["at 1"] == 1
    assert reranked["at 5"] == pytest.approx(1 / 5)
    errors = {row["prediction"]: row["end-point error"] for row in rows("motion")}
    assert 0 < errors["first field"] < 0.6 * errors["zero flow"]


SPEED = 4  # pixels a frame, against the scene
LENGTH = 64


def fish(length=LENGTH):
    """An RGBA picture of a striped fish that faces right."""
    picture = np.zeros((160, 256, 4), np.uint8)
    cv2.fillPoly(picture, [np.array([(0, 10), (90, 80), (0, 150)])], (200, 30, 30, 255))
    cv2.ellipse(picture, (155, 80), (100, 70), 0, 0, 360, (255, 150, 20, 255), -1)
    for x in (90, 125, 160):
        cv2.line(picture, (x, 32), (x, 128), (20, 20, 20, 255), 14)
    cv2.circle(picture, (212, 62), 20, (255, 255, 255, 255), -1)
    cv2.circle(picture, (216, 62), 10, (0, 0, 0, 255), -1)
    return cv2.resize(picture, (length, length * 5 // 8), interpolation=cv2.INTER_AREA)


def pond(seed, x, pan=0, length=LENGTH):
    """A picture of 256 x 144 with the fish at `x`, by a camera that has gone `pan` pixels to the right."""
    picture = Image.fromarray(scenery(seed, 400, 144)[:, pan : pan + 256] // np.array([3, 2, 1], np.uint8))
    sprite = Image.fromarray(fish(length))
    picture.paste(sprite, (x - pan, 50), sprite)
    return np.array(picture)


@pytest.fixture(scope="module")
def ponds(tmp_path_factory):
    """A learned store of a fish that swims right. One camera stands still, and one nearly keeps up with it."""
    folder = tmp_path_factory.mktemp("ponds")
    write_video(folder / "films/fixed.mp4", [pond(1, 30 + SPEED * step) for step in range(30)])
    write_video(folder / "films/following.mp4", [pond(2, 90 + SPEED * step, (SPEED - 1) * step) for step in range(30)])
    store = quick_store(folder / "store", features__set="learned", extract__size=144, train__sweeps=30)
    store.run(folder / "films")
    return store


def motion_of_fish(prediction, number=0):
    """The motion of the object under the picture's middle."""
    height, width = prediction.instances.shape
    return prediction.fields[number].objects[prediction.instances[height // 2, width // 2] - 1]


@pytest.fixture(scope="module")
def predicted(ponds):
    return ponds.motion(pond(3, 96))


def test_an_object_moves_as_its_like_did_against_the_scene(predicted):
    np.testing.assert_allclose(motion_of_fish(predicted).velocity, (SPEED, 0), atol=1.2)
    assert not motion_of_fish(predicted).mirrored


def test_a_donor_that_faces_the_other_way_is_mirrored(ponds):
    motion = motion_of_fish(ponds.motion(pond(3, 96)[:, ::-1].copy()))
    np.testing.assert_allclose(motion.velocity, (-SPEED, 0), atol=1.2)
    assert motion.mirrored


def test_fields_are_distinct_and_likeliest_first(predicted):
    likelihoods = [field.likelihood for field in predicted.fields]
    assert likelihoods == sorted(likelihoods, reverse=True)
    assert sum(likelihoods) == pytest.approx(1)
    flows = [predicted.flow(number) for number in range(5)]
    assert min(np.abs(first - second).max() for first, second in combinations(flows, 2)) > 0.5


def test_the_camera_may_stand_still_or_follow(predicted):
    numbers = {field.camera_move: number for number, field in reversed(list(enumerate(predicted.fields)))}
    assert np.abs(predicted.camera_flow(numbers["still"])).max() < 0.5
    assert predicted.camera_flow(numbers["follows"])[..., 0].max() < -1


def test_speed_is_in_the_images_pixels_and_grows_with_the_object(ponds, predicted):
    speed = motion_of_fish(predicted).velocity[0]
    enlarged = ponds.motion(cv2.resize(pond(3, 96), None, fx=3, fy=3))
    assert motion_of_fish(enlarged).velocity[0] == pytest.approx(3 * speed, rel=0.25)
    assert motion_of_fish(ponds.motion(pond(3, 70, length=112))).velocity[0] > 1.2 * speed


def minutes():
    """A page of text."""
    page = np.full((144, 256, 3), 255, np.uint8)
    for y in range(12, 144, 12):
        cv2.putText(page, "Minutes of the meeting, page 4 of 19", (4, y), cv2.FONT_HERSHEY_PLAIN, 0.8, (0, 0, 0))
    return page


def test_a_picture_like_nothing_in_the_store_gets_a_reason(ponds):
    prediction = ponds.motion(minutes())
    assert prediction.fields == []
    assert "nothing that moves in this store is like" in prediction.reason
    assert list(prediction.clip(0)) == []
    with pytest.raises(FlobjectError, match="no motion is predicted: nothing that moves"):
        prediction.flow(0)


def test_a_fields_donor_is_the_one_that_gave_most():
    def panning(weight, speed, donor):
        return Guess(weight, np.array([speed, 0, 0, 0]), np.zeros(0), np.zeros((0, 3)), donor)

    guesses = [panning(0.3, 7, "heavy"), *(panning(0.1, 1, f"light {number}") for number in range(7))]
    [field] = representatives(guesses, camera_patterns((4, 4)).reshape(4, -1, 2), 1)
    assert field.donor == "heavy"


def test_a_search_for_more_films_than_there_are_does_not_read_the_whole_index(tmp_path, monkeypatch):
    store = quick_store(tmp_path / "store", extract__size=144, extract__every=0.08)
    store.extract(write_video(tmp_path / "long.mp4", [pond(1, SPEED * step) for step in range(48)]))
    store.index()
    monkeypatch.setattr(films, "_ENOUGH_ROWS", 16)
    sizes = []

    def as_one_film(_, frames):
        sizes.append(len(frames))
        return np.zeros(len(frames), str)

    store.searching(lambda searcher: films.frames_like_picture(searcher, pond(1, 96), 2, None, grouping=as_one_film))
    assert sizes == [16]


@pytest.fixture(scope="module")
def followed(ponds, tmp_path_factory):
    """A store of only the film whose camera follows the fish, after `discover` and `track`."""
    folder = shutil.copytree(ponds.folder.uri, tmp_path_factory.mktemp("followed") / "store")
    store = open_store(folder, workers=0, quiet=True)
    store.remove(Path(ponds.folder.uri).with_name("films") / "fixed.mp4")
    store.discover()
    store.track()
    return store


def donors_of_fish(store, allowed):
    views = BothWays.of(fish()[..., :3].copy(), store.settings())
    return store.searching(lambda searcher: find_donors(searcher, [views.plain], [], None, allowed))


def test_a_source_that_is_left_out_gives_no_donor_of_any_kind(followed):
    source_id = donors_of_fish(followed, FrameFilter())[0].hit.source_id
    assert donors_of_fish(followed, FrameFilter(without=[source_id])) == []


def test_a_video_is_never_scored_against_itself(followed):
    with pytest.raises(FlobjectError, match="no other video with motion"):
        evaluate.motion(store=followed)


def test_a_track_gives_its_velocity_against_a_camera_that_follows_it(followed):
    [track] = followed.tracks()
    donors = donors_of_fish(followed, FrameFilter())
    assert donors[0].hit.track_id == track.track_id
    np.testing.assert_allclose(donors[0].motion[:2] * 144 / 240, (SPEED, 0), atol=0.6)


def test_a_store_without_a_model_moves_the_scene(tmp_path):
    store = quick_store(tmp_path / "store", features__set="learned", extract__size=144)
    store.extract(write_video(tmp_path / "fixed.mp4", [pond(1, 80 + SPEED * step) for step in range(10)]))
    store.index()
    prediction = store.motion(pond(1, 96))
    assert prediction.objects == []
    assert prediction.scene_flow(0)[70, 128, 0] > SPEED / 3
    assert np.abs(prediction.flow(0)[120:]).max() < 0.5
    assert "needs `flobject train`" in store.motion(minutes()).reason


def test_directions_are_scored_by_true_masks(ponds, tmp_path):
    (tmp_path / "following").mkdir()
    for number in range(0, 30, 2):
        mask = np.zeros((144, 256), np.uint8)
        mask[50:90, 90 + number : 90 + number + LENGTH] = 255 * (fish()[..., 3] > 127)
        Image.fromarray(mask).save(tmp_path / f"following/{number:05}.png")
    always_right, first = evaluate.motion(store=ponds, masks=tmp_path, queries=2).rows
    assert always_right["cosine when mirrored"] == pytest.approx(-1, abs=0.05)
    assert min(first["cosine"], first["cosine when mirrored"]) > 0.9


def test_the_cameras_motion_is_fitted_past_a_moving_thing():
    camera = np.array([2, -1, 3, 0.5])
    flow = np.tensordot(camera, camera_patterns((30, 40)), 1)
    flow[10:20, 10:22] += 6
    np.testing.assert_allclose(fit_camera(flow, np.zeros((30, 40), bool)), camera, atol=0.05)


def test_a_street_has_a_vanishing_point_and_a_field_has_none():
    street = np.full((200, 200, 3), 90, np.uint8)
    for x, y in [(0, 0), (0, 40), (0, 160), (20, 199), (199, 20), (199, 150), (180, 199), (199, 60)]:
        cv2.line(street, (x, y), ((x + 3 * 120) // 4, (y + 3 * 100) // 4), (240, 240, 240), 3, cv2.LINE_AA)
    position, confidence = vanishing_point(street)
    np.testing.assert_allclose(position, (0.2, 0), atol=0.04)
    assert confidence > 0.9
    assert vanishing_point(cv2.GaussianBlur(scenery(1), (0, 0), 8)).confidence == 0
