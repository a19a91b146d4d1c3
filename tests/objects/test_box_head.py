"""The box head, and the collages that teach it, on pictures whose answer is known."""

import cv2
import numpy as np
import pytest

from flobject_scale.labels.methods.class_examples import ClassExample, box_examples
from flobject_scale.labels.methods.close_ups import looked_closer
from flobject_scale.labels.methods.patch_detector import PatchDetector
from flobject_scale.objects import box_learning
from flobject_scale.objects.box_head import BoxHead
from flobject_scale.objects.box_learning import fit_box_head, layer_gradients
from flobject_scale.objects.segmentation import THRESHOLD, segmented
from flobject_scale.objects.training.collages import Collager
from flobject_scale.objects.training.cut_outs import CutOut
from flobject_scale.objects.training.frames import Masked
from flobject_scale.vision.boxes import centres, overlaps
from flobject_scale.vision.tokens import Tokens
from tests.support.crowds import SHAPE, TOUCHING, crowd, examples, pair_of_boxes, tokens_for

COLOURS = np.uint8([(60, 140, 60), (200, 40, 40), (40, 40, 200)])
UNSEEN, TRUTH = crowd(TOUCHING, seed=500)


@pytest.fixture(scope="module")
def box_head():
    return fit_box_head(list(examples(60)), 500)


def segmentation(box_head, threshold=THRESHOLD):
    scores = cv2.resize(np.float32(TRUTH > 0), UNSEEN.grid.shape[1::-1], interpolation=cv2.INTER_AREA)
    return segmented(scores, COLOURS[TRUTH], UNSEEN, threshold, box_head)


def test_touching_things_get_a_box_each(box_head):
    boxes, scores = box_head.boxes(UNSEEN, SHAPE)
    assert np.count_nonzero(scores > 0.3) == 2
    assert overlaps(TOUCHING, boxes[:2]).max(axis=1).min() > 0.7


def test_boxes_are_in_the_pixels_of_the_given_shape(box_head):
    boxes, _ = box_head.boxes(UNSEEN, SHAPE)
    stretched, _ = box_head.boxes(UNSEEN, (3 * SHAPE[0], 2 * SHAPE[1], 3))
    np.testing.assert_allclose(stretched, boxes * (2, 3, 2, 3), rtol=1e-5)


@pytest.mark.parametrize("window", [np.s_[:, 10:], np.s_[:1, :1]], ids=["empty ground", "one patch"])
def test_nothing_is_likely_in(box_head, window):
    tokens = Tokens(UNSEEN.whole, UNSEEN.grid[window])
    assert box_head.boxes(tokens, SHAPE)[1].max(initial=0) < 0.3


def test_a_saved_head_gives_the_same_boxes(box_head):
    loaded = BoxHead.from_arrays(box_head.arrays())
    np.testing.assert_array_equal(loaded.boxes(UNSEEN, SHAPE)[0], box_head.boxes(UNSEEN, SHAPE)[0])


def test_a_figure_is_divided_among_touching_things(box_head):
    instances = segmentation(box_head).instances
    assert instances.max() == 2
    for number in (1, 2):
        true = number == TRUTH
        found = instances == np.bincount(instances[true]).argmax()
        assert (found & true).sum() / (found | true).sum() > 0.8


def test_without_a_box_head_touching_things_are_one_object():
    assert len(segmentation(None).scores) == 1


@pytest.mark.parametrize("threshold", [THRESHOLD, 0.8])
def test_divided_objects_are_the_pixels_above_the_threshold(box_head, threshold):
    found = segmentation(box_head, threshold)
    np.testing.assert_array_equal(found.instances > 0, found.objectness > threshold)


def test_one_example_teaches_no_mask_branch_and_objects_stay_whole():
    untaught = fit_box_head(list(examples(1)), 5)
    assert untaught.mask_branch is None
    assert segmentation(untaught).scores == segmentation(None).scores


def test_backpropagation_agrees_with_finite_differences(box_head, monkeypatch):
    [example] = examples(1)
    features = example.inputs.features()
    random = np.random.default_rng(0)
    slope = random.normal(size=(example.owners.size, 5)).astype(np.float32)
    monkeypatch.setattr(box_learning._Targets, "output_gradient", lambda *_: slope)
    network = box_head.network
    first, *convolutions, last = layer_gradients(network, features, example)
    for name, gradient in zip(network._fields, (first, np.array(convolutions), last), strict=True):
        step = 1e-3 * gradient / np.linalg.norm(gradient)
        moved = (network._replace(**{name: getattr(network, name) + sign * step}) for sign in (1, -1))
        ahead, behind = (np.vdot(each.activations(features)[-1], slope) for each in moved)
        assert (ahead - behind) / 2 == pytest.approx(np.vdot(gradient, step), rel=0.03)


def test_a_collages_boxes_hold_what_is_seen_of_its_objects():
    apart = np.array([(10, 30, 50, 70), (110, 40, 60, 50)], np.float32)
    tokens, instances = crowd(apart)
    cut_outs = [CutOut.of(COLOURS[instances], instances == number, tokens, zoom=1) for number in (1, 2)]
    collager = Collager([Masked(COLOURS[instances], instances)], cut_outs, seed=0)
    overlapping = 0
    for _ in range(30):
        (_, pasted), boxes = collager.collage()
        for number, (x, y, width, height) in enumerate(boxes, 1):
            assert np.count_nonzero(pasted[y : y + height, x : x + width] == number) == np.sum(pasted == number)
        overlapping += np.count_nonzero(overlaps(boxes + 1e-3, boxes + 1e-3)) > len(boxes)
    assert overlapping > 10


def made_up_tokens(pictures):
    """From the colours back to the instances, and so to tokens."""
    maps = (np.abs(picture[..., None, :] - np.int16(COLOURS)).sum(axis=3).argmin(axis=2) for picture in pictures)
    return [tokens_for(instances, seed) for seed, instances in enumerate(maps)]


@pytest.fixture(scope="module")
def detector():
    def labelled(seed):
        boxes = pair_of_boxes(seed)
        tokens, instances = crowd(boxes, seed)
        is_clear = np.ones(2, bool)
        return ClassExample(lambda: COLOURS[instances], lambda: tokens, lambda: instances > 0, boxes, *[is_clear] * 2)

    return PatchDetector.learn(list(map(labelled, range(20))), labelled_images=20, encode=made_up_tokens)


def test_a_mosaic_of_labelled_images_keeps_its_boxes_on_their_objects():
    def encode(pictures):  # a patch's token is its colour
        grids = (cv2.resize(picture, None, fx=1 / 4, fy=1 / 4, interpolation=cv2.INTER_AREA) for picture in pictures)
        return [Tokens(np.ones(3, np.int8), np.int8(grid // 2)) for grid in grids]

    picture, is_clear = COLOURS[TRUTH], np.ones(2, bool)
    image = ClassExample(lambda: picture, lambda: encode([picture])[0], lambda: TRUTH > 0, TOUCHING, *[is_clear] * 2)
    learnt = box_examples([image] * 8, encode)
    assert max(len(example.boxes) for example in learnt) == 32
    for inputs, owners, boxes in learnt:
        for number in np.unique(owners[owners > 0]):
            x, y = centres(boxes[number - 1]).astype(int)
            np.testing.assert_allclose(inputs.grid[y, x], COLOURS[2 - number % 2] // 2, atol=15)


def test_a_class_with_many_boxes_is_detected_one_by_one(detector):
    boxes, _ = PatchDetector.from_arrays(detector.arrays()).detect(
        COLOURS[TRUTH], UNSEEN, np.empty((0, 4)), made_up_tokens
    )
    assert overlaps(TOUCHING, boxes[:2]).max(axis=1).min() > 0.6


def test_an_earlier_releases_detector_answers_by_its_template(detector):
    arrays = {"likeness": detector.template, "least likeness": 0, "first 0": np.ones((25, 4)), "second 0": np.ones(5)}
    alone = TOUCHING[:1]
    tokens, instances = crowd(alone)
    boxes, _ = PatchDetector.from_arrays(arrays).detect(COLOURS[instances], tokens, np.empty((0, 4)), made_up_tokens)
    assert overlaps(alone, boxes[:1]) > 0.5


def test_a_close_up_replaces_a_small_rough_box_and_no_large_one():
    picture = np.zeros((200, 300, 3), np.uint8)
    picture[50:74, 100:110] = picture[50:74, 114:124] = 255

    def white_regions(close_up):
        stats = cv2.connectedComponentsWithStats(np.uint8(close_up[..., 0] > 127))[2]
        return np.float32(stats[1:, :4]), np.full(len(stats) - 1, 0.8)

    rough = np.float32([(94, 42, 36, 40), (150, 20, 120, 150)])
    boxes, _ = looked_closer(picture, rough, np.array([0.6, 0.5]), white_regions)
    np.testing.assert_allclose(boxes, [(100, 50, 10, 24), (114, 50, 10, 24), rough[1]], atol=0.5)
