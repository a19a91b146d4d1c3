import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from flobject_scale import evaluate
from flobject_scale.errors import UsageError
from flobject_scale.evaluation import classify
from flobject_scale.evaluation.classifiers import intersections
from flobject_scale.evaluation.labelled import Reading, read_labelled
from flobject_scale.evaluation.localisation import evaluate_boxes
from flobject_scale.evaluation.objectness import evaluate_objectness, masked_pictures, roc_auc
from flobject_scale.objects.analyzer import Region
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.store.label_tables import Instance, Labels
from tests.support.films import scenery
from tests.support.models import tiny_model
from tests.support.stores import flobject
from tests.support.streets import write_streets

SETTINGS = {"features.set": "classic", "extract.size": 64, "features.words": 30, "train.sweeps": 10}
QUIET = Progress(quiet=True)


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Pairs with a striped patch that moves, and stills without it, in three scenes."""
    folder, lines = tmp_path_factory.mktemp("set"), ["Image;Next image;Label;Scene;x;y;size"]
    for number in range(24):
        label = ("empty", "striped")[number % 2]
        (folder / label).mkdir(exist_ok=True)
        for step in range(1 + number % 2):
            picture = scenery(number, 64, 64)
            if number % 2:
                picture[8:56, 8 + 2 * step : 48 + 2 * step] = np.arange(40)[:, None] // 4 % 2 * 200 + 30
            Image.fromarray(picture).save(folder / label / f"{number}-{step}.png")
        partner = f"{label}/{number}-1.png" * (number % 2)
        lines.append(f"{label}/{number}-0.png;{partner};{label};{number // 8};8;0;32")
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder


def read(source, **reading):
    return read_labelled(str(source), Reading(**reading), Settings.of(SETTINGS), QUIET)


def test_the_command_prints_tables_and_writes_files(labelled, tmp_path):
    options = [f"--set={name}={value}" for name, value in SETTINGS.items()]
    arguments = [
        labelled / "labels.csv",
        "--group=scene",
        "--test",
        labelled,
        "--repeats=3",
        "--out",
        tmp_path,
        "--json",
    ]
    result = flobject("evaluate", "classify", *arguments, *options)
    tables = {line["table"]: line["rows"] for line in map(json.loads, result.stdout.splitlines())}
    accuracy = {row["descriptor"]: row["l1"] for row in tables["l2-nn"]}
    for descriptor in ("HOG", "FLDA", "gist"):
        assert accuracy[descriptor] > 85, descriptor
    assert [row["descriptor"] for row in tables["ik-svm"]] == list(accuracy)
    assert "A on B" in tables["cross-dataset"][0]
    assert {path.name for path in tmp_path.iterdir()} == {f"{name}.csv" for name in tables} | {
        "training-size.png",
        "flow-noise.png",
    }


def test_words_and_topics_never_see_the_test_group(labelled, monkeypatch):
    data, seen = read(labelled / "labels.csv", group="Scene"), []
    for name, size in (("vocabulary_of", lambda a: a[1]), ("fit_flda", lambda a: len(a[0]))):
        real = getattr(classify, name)
        monkeypatch.setattr(classify, name, lambda *a, real=real, size=size, **k: seen.append(size(a)) or real(*a, **k))
    classify.evaluate_classify(data, Settings.of(SETTINGS), QUIET, repeats=1, curves=False)
    assert seen == [16, 16, 16, 8]
    splits = [classify._Dataset(data, Settings()).split(repeat) for repeat in range(3)]
    assert sorted(group for _, test in splits for group in set(data.groups[test])) == ["0", "1", "2"]


def test_test_pictures_cannot_be_learnt_from(labelled):
    with pytest.raises(UsageError, match="both learnt from and tested on"):
        classify.evaluate_classify(read(labelled / "labels.csv"), Settings(), QUIET, teacher=read(labelled))


def test_windows_are_cropped_only_on_request(labelled):
    whole, cropped = (read(labelled / "labels.csv", crop=crop).pictures[0] for crop in (False, True))
    np.testing.assert_array_equal(whole, scenery(0, 64, 64))
    assert np.abs(cropped[::2, ::2].astype(int) - whole[:32, 8:40]).mean() < 6
    with pytest.raises(UsageError, match="no column camera"):
        read(labelled / "labels.csv", group="camera")


def test_the_measures_match_their_definitions():
    random = np.random.default_rng(0)
    first, second = (random.integers(3, size=(rows, 7)).astype(np.float32) for rows in (5, 11))
    np.testing.assert_array_equal(intersections(first, second), np.minimum(first[:, None], second).sum(axis=2))
    values, truth = random.integers(9, size=500) / 8, random.random(500) < 0.2
    assert roc_auc(values, truth) == pytest.approx(roc_auc_score(truth, values))


def test_masks_pair_with_frames_and_ignored_values_do_not_count(corpus, tmp_path):
    (tmp_path / "clip0").mkdir()
    for number in (0, 7, 29):
        mask = np.zeros((180, 320), np.uint8)
        mask[45:90, 3 * number : 3 * number + 45], mask[150:] = 255, 85
        Image.fromarray(mask).save(tmp_path / f"clip0/{number:05d}.png")
    pictures = list(masked_pictures([str(corpus)], str(tmp_path), Settings(), QUIET))
    squares = [picture[mask == 255].astype(int) for _, picture, mask in pictures]
    assert max(np.abs(square - squares[0]).mean() for square in squares) < 10
    masks = iter([mask for *_, mask in pictures])

    def perfect(_):
        mask = next(masks)
        return found(cv2.boundingRect(np.uint8(mask == 255)), objectness=np.float32(mask > 0))

    table = evaluate_objectness(perfect, pictures, ignore=[85])
    assert table.rows[-1] == pytest.approx({"group": "mean", "frames": 3, "AUC": 1, "IoU": 1, "CorLoc": 1, "AP50": 1})


def found(*boxes, objectness=None):
    return SimpleNamespace(
        objectness=objectness, objects=[Region(box, 1 / rank, 0) for rank, box in enumerate(boxes, 1)]
    )


def test_corloc_takes_the_best_box_and_ap50_all_of_them():
    right, wrong, picture = (0, 0, 10, 10), (50, 50, 10, 10), np.zeros((100, 100, 3), np.uint8)
    answers = iter([found(right), found(right), found(), found(wrong, right)])
    truths = [[Instance(1, right, ())]] * 3 + [[Instance(1, right, ()), Instance(1, wrong, ("crowd",))]]
    model, central = evaluate_boxes(lambda _: next(answers), ((picture, Labels(None, each)) for each in truths)).rows
    assert model["CorLoc"] == 0.5
    assert model["AP50"] == pytest.approx(0.75, abs=0.01)
    assert central["CorLoc"] == 0


def test_boxes_are_scored_against_any_annotations(reference, tmp_path):
    write_streets(tmp_path)
    arguments = [tmp_path / "images", "--store", reference.folder.uri, "--json"]
    done = flobject(
        "evaluate", "objectness", *arguments, "--annotations", tmp_path / "masks", "--only", tmp_path / "test.txt"
    )
    assert [row["images"] for row in json.loads(done.stdout)["rows"]] == [6, 6]
    assert "give --masks" in flobject("evaluate", "objectness", *arguments).stderr


def test_learned_features_add_the_token_descriptors(labelled, tmp_path):
    tiny_model(tmp_path)
    settings = SETTINGS | {"features.set": "learned", "features.model": str(tmp_path)}
    tables = evaluate.classify(labelled / "labels.csv", repeats=1, curves=False, settings=settings, quiet=True)
    assert {"mean token", "object-weighted token"} < {row["descriptor"] for row in tables["l2-nn"].rows}


def test_a_trained_model_can_stand_in_for_pairs(labelled, reference):
    tables = evaluate.classify(labelled, model=reference.analyzer(), repeats=1, settings=SETTINGS, quiet=True)
    assert "anchored FLDA" in {row["descriptor"] for row in tables["l2-nn"].rows}
