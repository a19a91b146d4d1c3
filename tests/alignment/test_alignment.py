"""`align`: pictures of any shapes and scales, under both feature sets."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from flobject_scale import align
from flobject_scale.alignment.affine import fit_affine, mapped, mirroring, shift, stretch
from flobject_scale.alignment.tokens import token_flow
from flobject_scale.vision.flow import pixel_grid
from flobject_scale.vision.picture import scaled
from flobject_scale.vision.tokens import Tokens
from tests.support.films import difference, scenery
from tests.support.stores import flobject

both_feature_sets = pytest.mark.parametrize("features", ["classic", "learned"])


def errors(alignment, view):
    """Each pixel's distance from its match under an affine map."""
    grid = pixel_grid(*alignment.flow.shape[:2])
    return np.linalg.norm(grid + alignment.flow - mapped(view, grid), axis=2)


def test_align_writes_flow_in_the_first_pictures_pixels(tmp_path):
    world = scenery(1, 300, 200)
    Image.fromarray(world[30:150, 40:200]).save(tmp_path / "a.png")
    Image.fromarray(world).save(tmp_path / "b.png")
    result = json.loads(flobject("align", "a.png", "b.png", "--out", "x/f.flo", "--json", cwd=tmp_path).stdout)
    flow = cv2.readOpticalFlow(str(tmp_path / "x/f.flo"))
    assert flow.shape == (120, 160, 2)
    assert np.all(flow == (40, 30), axis=2).mean() > 0.98
    assert difference(np.asarray(Image.open(tmp_path / "x/f.warped.png")), world[30:150, 40:200]) < 1
    assert np.median(Image.open(tmp_path / "x/f.confidence.png")) == 255
    assert result["energy"] == pytest.approx(result["data"] + result["displacement"] + result["smoothness"])
    assert sorted(result["files"]) == sorted(f"x/{path.name}" for path in (tmp_path / "x").iterdir())


def test_classic_features_need_no_model(tmp_path):
    Image.fromarray(scenery(1)).save(tmp_path / "a.png")
    command = ("align", "a.png", "a.png", "--out", "f.flo", "--set", "features.model=/no/such/model")
    assert flobject(*command, cwd=tmp_path).returncode == 2
    assert flobject(*command, "--features", "classic", cwd=tmp_path).returncode == 0


@both_feature_sets
def test_large_and_resized_pictures_keep_their_own_coordinates(features):
    world = scenery(1, 700, 500)
    shrunk = align(world[:400, :600], world[20:420, 40:640], features=features, settings={"align.long_side": 300})
    np.testing.assert_allclose(np.median(shrunk.flow, axis=(0, 1)), (-40, -20), atol=0.01)
    resized = align(world, scaled(world, 0.5), features=features)
    np.testing.assert_allclose(resized.flow[300, 400], (-200.25, -150.25), atol=0.01)


@both_feature_sets
def test_a_small_crop_is_found_both_ways(features):
    world = scenery(1, 480, 360)
    crop = world[140:240, 350:450]
    assert np.mean(errors(align(crop, world, features=features), shift(350, 140)) == 0) > 0.98
    backwards = align(world, crop, features=features)
    assert np.mean(errors(backwards, shift(-350, -140)) == 0) > 0.98
    assert backwards.confidence[:, :340].max() == 0


@both_feature_sets
def test_an_enlarged_portrait_crop_aligns_with_its_landscape(features):
    world = scenery(1, 320, 180)
    portrait = scaled(world[:, 150:250], 1.8)
    view = shift(150, 0) @ stretch(portrait.shape, (180, 100))
    assert np.mean(errors(align(portrait, world, features=features), view) < 1) > 0.95


@both_feature_sets
def test_what_a_crop_does_not_show_has_no_counterpart(features):
    world = np.tile(scenery(1, 100, 200), (1, 3, 1)) // 2 + scenery(2, 300, 200) // 2  # each third is like the others
    alignment = align(world, world[:, 100:200], features=features)
    carried = alignment.mask(np.ones((200, 100), bool))
    assert carried[:, 100:200].mean() > 0.98
    assert carried[:, :100].mean() < 0.02
    assert alignment.confidence[:, 200:].mean() < 0.02


def test_points_between_pixels_follow_the_scale():
    world = scenery(1, 640, 480)
    points, _ = align(scaled(world, 1 / 8), world, features="classic").points([(40, 30), (40.5, 30.25)])
    np.testing.assert_allclose(points, [(323.5, 243.5), (327.5, 245.5)], atol=0.01)


@both_feature_sets
def test_a_mirrored_copy_is_found_unasked(features):
    world = scenery(1, 240, 160)
    alignment = align(world[10:150, 20:220], world[:, ::-1], features=features)
    assert alignment.mirrored
    assert np.mean(errors(alignment, mirroring(240) @ shift(20, 10)) < 0.01) > 0.95
    np.testing.assert_allclose(alignment.boxes([(30, 40, 50, 20)])[0], [(140, 50, 50, 20)], atol=0.1)
    np.testing.assert_allclose(alignment.points([(30.25, 40)])[0], [(188.75, 50)], atol=0.01)


def test_tokens_follow_a_thing_that_has_moved_far():
    first, second = scenery(1, 320, 240), scenery(1, 320, 240)
    first[80:150, 20:90] = second[100:170, 160:230] = scenery(2, 70, 70)[..., ::-1]
    flow = align(first, second).flow
    assert np.all(flow[95:135, 35:75] == (140, 20), axis=2).mean() > 0.9
    assert not flow[:50].any()


@both_feature_sets
@pytest.mark.parametrize("shapes", [((1, 1), (1, 1)), ((3, 90), (70, 5)), ((130, 17), (2, 2)), ((2, 9000), (40, 50))])
def test_any_two_shapes_give_a_finite_flow(shapes, features):
    first, second = (scenery(seed, max(width, 20), 200)[:height, :width] for seed, (height, width) in enumerate(shapes))
    alignment = align(first, second, features=features)
    assert alignment.flow.shape == (*shapes[0], 2)
    assert np.isfinite(alignment.flow).all()
    assert alignment.warp(second).shape == first.shape


def test_an_affine_map_is_fitted_though_most_pairs_are_wrong():
    random = np.random.default_rng(0)
    sources = random.uniform(0, 30, (300, 2))
    view = np.array([[1.6, 0.05, -8], [-0.05, 1.6, 3], [0, 0, 1]])
    targets = np.concatenate([mapped(view, sources[:120]), random.uniform(0, 50, (180, 2))])
    fitted = fit_affine(sources, targets, np.ones(300), tolerance=1)
    np.testing.assert_allclose(mapped(fitted, sources), mapped(view, sources), atol=0.3)


def test_continuity_places_patches_that_have_no_likeness():
    random = np.random.default_rng(0)
    grid = random.integers(-5, 6, (20, 24, 64), dtype=np.int8)
    part = grid[3:17, 6:22].copy()
    part[5:8, 5:8] = random.integers(-5, 6, (3, 3, 64))
    matches = token_flow(Tokens(part[0, 0], part), Tokens(grid[0, 0], grid))
    np.testing.assert_allclose(
        matches.positions(part.shape, grid.shape), pixel_grid(14, 16) + np.array([6, 3]), atol=0.4
    )
    assert matches.confidence[5:8, 5:8].max() < 0.2
    assert matches.confidence[:5].min() > 0.9


def test_like_parts_of_two_different_cars_match(real_data):
    keypoints = json.loads((real_data / "willow/keypoints.json").read_text())
    one, other = [name for name in keypoints if name.startswith("car-S/")][:2]
    truth = np.array(keypoints[other])
    first = real_data / "willow" / one
    second = np.asarray(Image.open(real_data / "willow" / other))

    def share_right(alignment, points):
        return np.mean(np.linalg.norm(alignment.points(keypoints[one])[0] - points, axis=1) < 0.1 * np.ptp(truth[:, 0]))

    assert share_right(align(first, second), truth) >= 0.8
    turned = align(first, second[:, ::-1], mirror=True)
    assert turned.mirrored
    assert share_right(turned, mapped(mirroring(second.shape[1]), truth)) >= 0.8
