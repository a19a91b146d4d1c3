"""The expected figures of the generated cases are those of TrackEval 1.3.0.

It is no dependency, since it brings a second OpenCV. Where it is installed, one test compares with it afresh.
"""

import cv2
import numpy as np
import pytest

from flobject_scale.evaluation.track_measures import boundary_f, identity_scores, mask_iou

FRAMES = 60


def crowd(seed):
    """True tracks that cross, with distractors, and found ones that are loose, broken, swapped and missing."""
    random = np.random.default_rng(seed)
    truth, found = [], []
    for track, (flag, kind) in enumerate([(1, 1)] * 8 + [(0, 7), (0, 12), (0, 3), (0, 1)], 1):
        place, speed = random.uniform(0, 90, 2), random.uniform(-1.5, 1.5, 2)
        first, last = sorted(random.integers(1, FRAMES + 1, 2))
        for frame in range(first, last + 1):
            box = np.array([*(place + frame * speed), 30, 60])
            truth.append([frame, track, *box, flag, kind])
            if random.random() < 0.85:
                found.append([frame, (track + frame // 25) % 12 + 1, *(box + random.normal(0, 4, 4))])
    return np.array(truth), np.array(found)


def walker(frames, track=1, more=()):
    return np.array([[frame, track, 10 * frame, 0, 20, 40, *more] for frame in frames], float)


def ellipse(centre, axes):
    return cv2.ellipse(np.zeros((240, 320), np.uint8), centre, axes, 20, 0, 360, 1, -1).view(bool)


@pytest.mark.parametrize(
    ("seed", "expected"),
    [
        (0, [0.52063, 0.38786, 0.65244, 6, 0.87417, 0.80488]),
        (1, [0.46197, 0.33417, 0.52809, 7, 0.78531, 0.7809]),
        (2, [0.43582, 0.34445, 0.41875, 10, 0.72, 0.7875]),
    ],
)
def test_crowds_score_as_in_trackeval(seed, expected):
    assert list(identity_scores(*crowd(seed)).values()) == pytest.approx(expected, abs=1e-5)


def trackeval_scores(truth, found, folder, benchmark="MOT16"):
    trackeval = pytest.importorskip("trackeval")
    (folder / "ours/data").mkdir(parents=True)
    np.savetxt(folder / "gt.txt", np.pad(truth, [(0, 0), (0, 1)]), delimiter=",")
    np.savetxt(folder / "ours/data/video.txt", np.pad(found, [(0, 0), (0, 4)], constant_values=-1), delimiter=",")
    quiet = {"PRINT_CONFIG": False}
    places = {"GT_LOC_FORMAT": str(folder / "gt.txt"), "TRACKERS_FOLDER": str(folder), "TRACKERS_TO_EVAL": ["ours"]}
    layout = {"SEQ_INFO": {"video": int(truth[:, 0].max())}, "SKIP_SPLIT_FOL": True, "BENCHMARK": benchmark}
    dataset = trackeval.datasets.MotChallenge2DBox(quiet | places | layout)
    video = dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data("ours", "video"), "pedestrian")
    clear = trackeval.metrics.CLEAR(dict(quiet)).eval_sequence(video)
    return [
        trackeval.metrics.Identity(dict(quiet)).eval_sequence(video)["IDF1"],
        trackeval.metrics.HOTA().eval_sequence(video)["HOTA"].mean(),
        *(clear[name] for name in ("MOTA", "IDSW", "CLR_Pr", "CLR_Re")),
    ]


def test_an_installed_trackeval_agrees(tmp_path):
    truth, found = crowd(7)
    assert list(identity_scores(truth, found).values()) == pytest.approx(trackeval_scores(truth, found, tmp_path))


def test_a_track_broken_in_the_middle_has_one_switch_and_half_the_idf1():
    found = np.vstack([walker(range(1, 6)), walker(range(6, 11), track=2)])
    scores = identity_scores(walker(range(1, 11), more=(1, 1)), found)
    expected = {"IDF1": 0.5, "HOTA": 0.5**0.5, "MOTA": 0.9, "switches": 1, "precision": 1, "recall": 1}
    assert scores == pytest.approx(expected)


def test_finding_nothing_scores_zero():
    assert set(identity_scores(walker([1, 2], more=(1, 1)), np.empty((0, 6))).values()) == {0}


def test_a_flagged_box_counts_whatever_its_class():
    assert identity_scores(walker([1, 2], more=(1, 2)), walker([1, 2]))["IDF1"] == 1


@pytest.mark.parametrize(
    ("centre", "expected"), [((283, 122), [0.89845, 0.77016]), ((270, 110), [0.77138, 0.34625]), ((60, 60), [0.0, 0.0])]
)
def test_masks_score_as_in_trackeval(centre, expected):
    truth, found = ellipse((280, 120), (60, 40)), ellipse(centre, (55, 42))
    assert [mask_iou(truth, found), boundary_f(truth, found)] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("measure", [mask_iou, boundary_f])
def test_an_empty_mask_is_right_only_for_an_empty_truth(measure):
    empty = np.zeros((240, 320), bool)
    assert [measure(empty, empty), measure(ellipse((99, 99), (9, 9)), empty)] == [1, 0]
