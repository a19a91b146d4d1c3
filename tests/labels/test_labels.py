"""From imported masks to parses, boxes and an annotated corpus."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from flobject_scale import open_store
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.labels.importing import Imported
from flobject_scale.labels.kinds import is_scene
from flobject_scale.store import log
from flobject_scale.store.label_tables import UNLABELLED, Instance, Labels
from flobject_scale.vision.boxes import overlaps
from tests.support.films import write_video
from tests.support.stores import flobject, quick_store
from tests.support.streets import imported, street, write_streets


@pytest.fixture(scope="module")
def streets(tmp_path_factory):
    folder = write_streets(tmp_path_factory.mktemp("streets"))
    imported(quick_store(folder / "store"), folder)
    return folder


def answers(folder, *arguments):
    return [
        json.loads(line) for line in flobject(*arguments, "--store=store", "--json", cwd=folder).stdout.splitlines()
    ]


def test_importing_twice_changes_nothing(streets):
    store = quick_store(streets / "store")
    before = log.load(store.folder)
    again = imported(store, streets)
    assert again == Imported(images=24, objects=again.objects, changed=0)
    assert log.load(store.folder).length == before.length
    assert [(each.label, each.id, each.images) for each in store.labels()] == [
        ("road", 7, 24),
        ("sky", 0, 24),
        ("car", 3, 16),
    ]
    assert {int(Path(hit.source).stem) % 3 for hit in store.search(street(99, False)[0], k=30, labels=["Car"])} == {
        1,
        2,
    }


def test_labels_outlast_a_new_date_but_not_a_new_picture(streets, tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
        for number in (0, 3, 6):
            shutil.copy(streets / name / f"{number}.png", tmp_path / name)
    store = quick_store(tmp_path / "store")
    store.import_labels(tmp_path / "masks", tmp_path / "images")
    shutil.copy(streets / "images/0.png", tmp_path / "images")
    shutil.copy(streets / "images/9.png", tmp_path / "images/3.png")
    assert store.extract(tmp_path / "images").processed == 1
    assert [Path(each["source"]).name for each in store.having("7")] == ["0.png", "6.png"]


def test_parse_and_detect_answer_in_the_images_own_pixels(streets, tmp_path):
    picture, mask, box = street(50)
    Image.fromarray(np.pad(cv2.resize(picture, None, fx=2, fy=2), ((40, 40), (0, 0), (0, 0)))).save(tmp_path / "12.png")
    [parsed] = answers(streets, "parse", tmp_path / "12.png", "--out", tmp_path / "out")
    guess = np.asarray(Image.open(parsed["mask"]))
    assert guess.shape == (272, 256)
    assert (guess[:38] == 255).all()
    assert (guess[40:-40:2, ::2] == mask).mean() > 0.95
    assert (guess[40:-40:2, ::2] == 3)[mask == 3].mean() > 0.7
    assert "overwrite" in flobject("parse", "12.png", "--out=.", "--store", streets / "store", cwd=tmp_path).stderr

    for context in ("none", "scene", "clusters"):
        best = quick_store(streets / "store").detect(tmp_path / "12.png", context=context, labels="car")[0]
        assert overlaps(np.array([best.box]), 2 * np.array([box]) + (0, 40, 0, 0)) > 0.6
    answers(streets, "detect", tmp_path / "12.png", "--label=car", "--out", tmp_path / "out")
    assert {
        (each["image_id"], each["category_id"]) for each in json.loads((tmp_path / "out/coco-results.json").read_text())
    } == {(12, 3)}


def test_the_evaluations(streets, tmp_path):
    test_set = ["masks", "--images=images", "--classes=classes.txt", "--only=test.txt", "--out", tmp_path]
    [parse], [detect] = (answers(streets, "evaluate", what, *test_set) for what in ("parse", "detect"))
    [presence] = answers(streets, "evaluate", "presence", *test_set, "--least=2")
    assert parse["rows"][-1]["aligned"] > max(parse["rows"][-1]["unaligned"], 95)
    assert detect["rows"][0]["class"] == "car"
    assert detect["rows"][0]["scene"] > 60
    assert detect["rows"][-1]["clusters, pruned"] <= 20
    assert presence["rows"][0]["class"] == "car"
    assert presence["rows"][0]["SVM"] == 1
    assert {"detect.png", "presence.png", "parse.csv"} <= {path.name for path in tmp_path.iterdir()}


def test_questions_about_labels_read_only_the_labelled_images_own_index(streets, tmp_path):
    store = quick_store(shutil.copytree(streets / "store", tmp_path / "store"))
    shutil.rmtree(next(tmp_path.glob("store/index/gist-*")))
    assert store.detect(street(50)[0], labels="car")[0].score > 0.3


def test_a_copy_of_a_stored_image_is_not_its_own_neighbour(streets, tmp_path):
    from flobject_scale.evaluation.annotated import cases
    from flobject_scale.labels.formats.sets import AnnotatedSet

    store = quick_store(streets / "store")
    shutil.copy(streets / "images/4.png", tmp_path)
    labelled = store.searching(store.labelled)
    [case] = cases(
        labelled,
        AnnotatedSet(str(streets / "masks/4.png"), str(tmp_path), str(streets / "classes.txt")),
        store.progress,
    )
    nearest = [
        [Path(each.source).name for each in labelled.neighbours(case.picture, 30, without)]
        for without in ((), case.twins)
    ]
    assert nearest[0] == ["4.png", *nearest[1]]


@pytest.mark.parametrize("task", ["parse", "detect"])
def test_which_shots_have_a_car(streets, tmp_path, task, quick_detectors):
    store = quick_store(shutil.copytree(streets / "store", tmp_path / "store"))
    for name in ("car", "empty", "later"):
        write_video(tmp_path / f"films/{name}.mp4", [street(60, name != "empty")[0]] * (12 + len(name)))
    store.extract(tmp_path / "films")
    store.index()
    assert store.annotate(task, dry_run=True).frames == 3
    assert store.annotate(task, tmp_path / "films/[ce]*").frames == 2
    assert store.annotate(task).frames == 1
    assert store.annotate(task).frames == 0

    def films():
        return [Path(each["source"]).name for each in store.having(["car"]) if each["time"] is not None]

    assert films() == ["car.mp4", "later.mp4"]
    assert [hit.time is not None for hit in store.search(street(60)[0], k=3, labels="car")] == [True, True, False]
    store.remove([tmp_path / "films/car.mp4", streets / "images/1.png"])
    assert films() == ["later.mp4"]
    assert store.labels()[-1].images == 15
    assert store.verify() == []


def test_newer_results_replace_the_other_tasks_and_can_be_dropped(streets, tmp_path):
    store = quick_store(shutil.copytree(streets / "store", tmp_path / "store"))
    store.run(write_video(tmp_path / "car.mp4", [street(60)[0]] * 12))

    def tasks():
        return [each["by"] for each in store.having("car") if each["time"] is not None]

    assert store.annotate().task == "parse"
    assert tasks() == [["parse"]]
    store.annotate("detect")
    assert tasks() == [["detect"]]
    assert store.drop_annotations() == 1
    assert tasks() == []


def boxes_of(folder, label, numbers):
    """Write YOLO labels for the cars of some streets."""
    folder.mkdir()
    (folder / "classes.txt").write_text(label)
    for number in numbers:
        x, y, width, height = street(number)[2]
        (folder / f"{number}.txt").write_text(f"0 {(x + width / 2) / 128} {(y + height / 2) / 96} 0.25 0.25")
    return folder


def test_only_a_class_whose_labels_changed_is_trained_again(streets, tmp_path, quick_detectors):
    store = quick_store(tmp_path / "store")

    def files():
        return {
            file.counts["class"]: file.path
            for file in store.reader.state().of_kind("detector")
            if "class" in file.counts
        }

    store.import_labels(boxes_of(tmp_path / "cars", "car", (1, 2, 4, 5, 7, 8, 10, 11)), streets / "images")
    before = files()
    store.import_labels(boxes_of(tmp_path / "vans", "van", (13, 14, 16, 17, 19)), streets / "images")
    assert files()[0] == before[0]
    assert len(files()) == 2
    assert store.verify() == []


def test_boxes_mean_detect_and_a_parse_of_them_can_find_nothing(streets, tmp_path, quick_detectors):
    store = quick_store(tmp_path / "store")
    store.import_labels(boxes_of(tmp_path / "cars", "car", (1, 2, 4, 5, 7, 8)), streets / "images")
    assert store.annotate(dry_run=True).task == "detect"
    assert store.parse(street(51, has_car=False)[0]).shares() == {}
    assert store.parse(street(51)[0]).shares() == {"car": pytest.approx(1 / 16, abs=0.03)}


@pytest.mark.parametrize(("slope", "expected"), [(0.2, True), (0, False)])
def test_a_scene_with_an_unlabelled_margin_is_not_taken_for_boxes(slope, expected):
    rows, columns = np.indices((100, 100))
    mask = np.where(rows < 40 + slope * columns, 0, 1).astype(np.uint16)
    mask[:, 95:] = UNLABELLED
    objects = [Instance(class_id, cv2.boundingRect(np.uint8(mask == class_id)), ()) for class_id in (0, 1)]
    assert is_scene(Labels(mask, objects), {"sky": 0, "hill": 1}) == expected


def test_a_class_comes_back_with_its_images(streets, tmp_path, quick_detectors):
    store, images = quick_store(tmp_path / "store"), shutil.copytree(streets / "images", tmp_path / "images")
    store.import_labels(boxes_of(tmp_path / "cars", "car", (1, 2, 4, 5, 7, 8)), images)
    images.rename(tmp_path / "away")
    for kind in ("frames", "detector"):
        for path in store.folder.paths(kind):
            store.folder.write(path, b"damaged")
    store.verify()
    store.run(write_video(tmp_path / "car.mp4", [street(60)[0]] * 12))
    with pytest.raises(FlobjectError, match="not learnt"):
        store.detect(street(50)[0])
    store.run((tmp_path / "away").rename(images))
    assert store.detect(street(50)[0])[0].label == "car"


def test_a_filter_by_label_on_a_store_without_any_says_how_to_add_some(reference):
    with pytest.raises(UsageError, match="import-labels"):
        reference.shots(labels="car")


def test_five_boxes_of_a_dog_find_the_dog_and_neither_camel_nor_swan(real_data, tmp_path):
    voc, store = real_data / "annotations/voc100", open_store(tmp_path / "store", workers=0, quiet=True)
    having = [path.stem for path in sorted(voc.glob("Annotations/*")) if "<name>dog<" in path.read_text()]
    (tmp_path / "few.txt").write_text("\n".join(having[:5]))
    store.import_labels(voc / "Annotations", voc / "JPEGImages", only=tmp_path / "few.txt")
    store.extract([real_data / f"motion-masks/videos/davis-{name}.mp4" for name in ("dog", "camel", "blackswan")])
    store.annotate()
    assert [Path(each["source"]).stem for each in store.having("dog") if each["time"] is not None] == ["davis-dog"]
