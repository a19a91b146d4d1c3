"""From patches' scores to objects, on pictures whose answer is known."""

import cv2
import numpy as np
import pytest

from flobject_scale import evaluate, load_model, open_store
from flobject_scale.cli.demo import sample_clips
from flobject_scale.objects.segmentation import THRESHOLD, segmented
from flobject_scale.vision.tokens import Tokens

SHAPE, GRID = (252, 336), (18, 24)


def scene(*boxes):
    """Things of different colours and tokens on grass. Returns scores, picture, tokens and the true instances."""
    random, truth = np.random.default_rng(0), np.zeros(SHAPE, np.uint8)
    for number, (x, y, width, height) in enumerate(boxes, 1):
        truth[y : y + height, x : x + width] = number
    picture = np.uint8([(60, 140, 60), (200, 40, 40), (40, 40, 200)])[truth] + random.integers(
        12, size=(*SHAPE, 3), dtype="u1"
    )
    shares = cv2.resize(np.eye(3, dtype="f4")[truth], GRID[::-1], interpolation=cv2.INTER_AREA)
    grid = shares @ random.normal(size=(3, 48)) + 0.3 * random.normal(size=(*GRID, 48))
    scores = cv2.GaussianBlur(1 - shares[..., 0], (0, 0), 0.6) + 0.05 * random.normal(size=GRID).astype("f4")
    return scores, picture, Tokens.of(grid.mean(axis=(0, 1)), grid, grid), truth


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize(
    "box", [(117, 75, 101, 87), (0, 0, 101, 87), (235, 165, 101, 87)], ids=["middle", "first", "last"]
)
def test_a_mask_follows_edges_that_no_patch_does_wherever_it_is(box):
    *given, truth = scene(box)
    assert iou(segmented(*given, THRESHOLD).instances == 1, truth == 1) > 0.95


def test_separate_regions_are_separate_objects():
    *given, truth = scene((30, 60, 130, 130), (205, 80, 100, 90))
    found = segmented(*given, THRESHOLD)
    assert len(found.scores) == 2
    assert min(iou(found.instances == number, truth == number) for number in (1, 2)) > 0.85


def test_a_picture_without_an_object_gives_none():
    found = segmented(*scene()[:3], THRESHOLD)
    assert found.scores == []
    assert found.objectness.max() < THRESHOLD


@pytest.mark.parametrize("threshold", [THRESHOLD, 0.8])
def test_the_objects_are_the_pixels_above_the_threshold(threshold):
    found = segmented(*scene((117, 75, 101, 87))[:3], threshold)
    assert iou(found.instances > 0, found.objectness > threshold) > 0.99


def test_three_clips_teach_the_objects_of_photographs(real_data, tmp_path):
    store = open_store(tmp_path / "store", workers=0, quiet=True)
    store.run(sample_clips())
    store.analyzer().save(tmp_path / "model.npz")
    pictures, analyzer = sorted((real_data / "ecssd/images").iterdir())[:24:2], load_model(tmp_path / "model.npz")
    table = evaluate.objectness(pictures, masks=real_data / "ecssd/masks", model=analyzer, foreground=range(128, 256))
    assert table.rows[-1]["IoU"] > 0.6
    assert analyzer.box_head.mask_branch is not None
