"""Objects across a corpus: finding, grouping, naming, exporting and forgetting them."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools import mask as rle
from pycocotools.coco import COCO

from flobject_scale import FlobjectError, open_store
from flobject_scale.objects import discovery
from flobject_scale.report import group_gallery
from flobject_scale.upkeep.opening import working
from tests.support.films import scenery, shot, write_video
from tests.support.stores import flobject, make_corpus, quick_store, rows


@pytest.fixture(scope="module")
def discovered(tmp_path_factory):
    """Eight films of one moving square, and a still that has none."""
    folder = tmp_path_factory.mktemp("discovered")
    store = quick_store(folder / "store", extract__size=128, features__words=300, train__sweeps=30)
    films = make_corpus(folder / "films", range(8))
    cv2.imwrite(str(films / "plain.png"), np.linspace(60, 200, 320, dtype="u1")[None].repeat(180, 0))
    store.run(films)
    store.discover()
    return store


@pytest.fixture
def store(discovered, tmp_path):
    return open_store(shutil.copytree(discovered.folder.uri, tmp_path / "store"), workers=0, quiet=True)


def objects(store):
    return sorted(
        (row for row in rows(store, "objects") if row["mask"]), key=lambda row: (row["frame_id"], -row["score"])
    )


def square(time):
    """Its true box in the film's pixels."""
    return [3 * round(25 * time), 45, 45, 45]


def test_each_shots_moving_object_is_stored_with_its_mask(store):
    moved = [row for row in objects(store) if row["moved"]]
    assert len({row["source"] for row in moved}) == 8
    masks = [{"size": [row["height"], row["width"]], "counts": row["mask"]} for row in moved]
    assert rle.toBbox(masks).tolist() == [row["box"] for row in moved]
    found, true = np.array([row["box"] for row in moved]) * 180 / 128, [square(row["time"]) for row in moved]
    assert np.median(rle.iou(found, np.array(true, float), [0] * len(true)).diagonal()) > 0.4


def test_a_frame_without_objects_is_done_too(store):
    assert [row["score"] for row in rows(store, "objects") if row["source"].endswith("plain.png")] == [None]
    commits = store.reader.state().length
    assert store.discover().frames == 0
    assert store.reader.state().length == commits


def test_an_estimate_writes_nothing(store):
    commits, estimate = store.reader.state().length, store.discover(every_frame=True, dry_run=True)
    assert estimate.frames == 8 * 5
    assert store.reader.state().length == commits


def undiscovered(store):
    with working(store.folder, {}, store.progress, workers=0) as work:
        work.commit(drop=work.state.of_kind("objects") + work.state.of_kind("groups"))


def test_a_discovery_that_stops_before_grouping_ends_as_an_unbroken_one(store, monkeypatch):
    unbroken = objects(store)
    undiscovered(store)
    with monkeypatch.context() as patch:
        patch.setattr(discovery, "update_groups", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            store.discover()
    assert store.discover().frames == 0
    assert objects(store) == unbroken


def test_a_new_model_redoes_every_frame_that_was_done(store):
    store.discover(every_frame=True)
    frames = {row["frame_id"] for row in rows(store, "objects")}
    open_store(store.folder.uri, settings={"train.sweeps": 4}, workers=0, quiet=True).train()
    assert store.discover().frames == len(frames)
    assert {row["frame_id"] for row in rows(store, "objects")} == frames


def test_objects_that_come_one_by_one_are_grouped(store):
    sources = sorted({row["source"] for row in objects(store) if row["group"] == store.groups()[0].id})
    undiscovered(store)
    for source in sources:
        store.discover(source)
    assert store.groups()[0].sources > len(sources) / 2


def test_a_named_group_is_a_label_until_it_is_hidden(store):
    largest = store.groups()[0]
    assert flobject("groups", largest.id, "--name", " Sliding  SQUARE", "--store", store.folder.uri).returncode == 0
    sources = {row["source"] for row in objects(store) if row["group"] == largest.id and row["score"] >= 0.3}
    assert len(sources) == largest.sources
    assert {hit.source for hit in store.search(scenery(1), labels="sliding square")} == sources
    assert [(each.label, each.shots) for each in store.labels()] == [("sliding square", len(sources))]
    assert "sliding square" in store.folder.read("report.html").decode()
    store.edit_groups(largest.id, hidden=True)
    assert "sliding square" not in store.folder.read("report.html").decode()
    with pytest.raises(FlobjectError, match="has no labels"):
        store.having("sliding square")
    with pytest.raises(FlobjectError, match="no group 999"):
        store.edit_groups(999, name="x")


def test_a_name_outlasts_a_new_model_and_reaches_new_films(store, tmp_path):
    store.edit_groups(store.groups()[0].id, name="<b>square</b>")
    film = write_video(tmp_path / "new.mp4", shot(3, 30, speed=4))
    store.run(film)
    store.train()
    assert store.discover().frames == 10
    assert str(film) in [place["source"] for place in store.having("<b>square</b>")]
    assert len({file.recipe for file in store.reader.state().of_kind("objects")}) == 1
    assert "<b>square" not in store.folder.read("report.html").decode()


@pytest.mark.parametrize(("options", "height"), [([], 128), (["--full-size"], 180)])
def test_an_export_loads_in_pycocotools(store, tmp_path, options, height):
    store.edit_groups(store.groups()[0].id, name="square")
    done = flobject(
        "export", "objects", "--store", store.folder.uri, "--out", tmp_path, "--label=square", "--json", *options
    )
    coco = COCO(str(tmp_path / "instances.json"))
    assert len(coco.anns) == json.loads(done.stdout)["objects"] == store.groups()[0].objects
    assert [each["name"] for each in coco.cats.values()] == ["square"]
    for annotation in coco.anns.values():
        image = coco.imgs[annotation["image_id"]]
        picture = cv2.imread(str(tmp_path / "images" / image["file_name"]), cv2.IMREAD_COLOR_RGB)
        assert picture.shape[:2] == coco.annToMask(annotation).shape == (height, image["width"])
        shown = list(shot(int(Path(image["source"]).stem[-1]), 30))[round(25 * image["time"])]
        assert (
            np.abs(cv2.resize(shown, picture.shape[1::-1], interpolation=cv2.INTER_AREA) - picture.astype(int)).mean()
            < 6
        )


def test_an_export_says_which_sources_are_not_at_hand(store, tmp_path):
    film = write_video(tmp_path / "new.mp4", shot(3, 30, speed=4))
    store.run(film)
    store.discover(film)
    film.unlink()
    exported = store.export_objects(tmp_path / "out", film, full_size=True, min_score=0)
    assert exported.at_stored_size == exported.images == 1


def test_an_export_of_many_frames_surveys_a_stream_once(store, tmp_path, decoded):
    pictures = [picture for seed in range(20, 32) for picture in shot(seed, 15, speed=4)]
    times = [25 * (number // 15) + number % 15 / 25 for number in range(len(pictures))]  # over three pieces
    film = write_video(tmp_path / "broadcast.ts", pictures, times=times)
    store.run(film)
    store.discover(film)
    decoded.clear()
    exported = store.export_objects(tmp_path / "out", film, full_size=True, min_score=0)
    assert exported.images > 8  # more than are decoded at once
    assert exported.at_stored_size == 0
    assert decoded == ["survey"] + ["frame"] * exported.images


def exported_files(folder):
    return {path.name: path.read_bytes() for path in [folder / "instances.json", *folder.glob("images/*")]}


def category_ids(folder):
    dataset = json.loads((folder / "instances.json").read_text())
    return {annotation["object_id"]: annotation["category_id"] for annotation in dataset["annotations"]}


@pytest.mark.parametrize("has_ledger", [True, False])
def test_an_export_replaces_the_last_and_leaves_other_files(store, tmp_path, has_ledger):
    store.export_objects(tmp_path / "out", min_score=0, full_size=True)
    (tmp_path / "out/images/mine.jpg").write_bytes(b"mine")
    if not has_ledger:
        shutil.rmtree(tmp_path / "out/.flobject")
    store.remove(objects(store)[0]["source"])
    store.export_objects(tmp_path / "out")
    store.export_objects(tmp_path / "fresh")
    assert exported_files(tmp_path / "out") == exported_files(tmp_path / "fresh") | {"mine.jpg": b"mine"}


def test_full_size_pictures_outlast_their_source(store, tmp_path):
    film = write_video(tmp_path / "new.mp4", shot(3, 30, speed=4))
    store.extract(film)
    store.discover(film)
    store.export_objects(tmp_path / "out", film, full_size=True, min_score=0)
    before = exported_files(tmp_path / "out")
    film.unlink()
    assert store.export_objects(tmp_path / "out", film, full_size=True, min_score=0).at_stored_size == 0
    assert exported_files(tmp_path / "out") == before


def test_no_name_or_filter_changes_a_categorys_id(store, tmp_path, monkeypatch):
    with store._editing() as work:  # group them again, more strictly
        work.commit(drop=[*work.state.of_kind("objects"), *work.state.of_kind("groups")])
    monkeypatch.setattr("flobject_scale.objects.groups._LINKAGE", 0.8)
    monkeypatch.setattr("flobject_scale.objects.groups._MEMBER_COSINE", 0.9)
    store.discover()
    store.export_objects(tmp_path / "out", min_score=0)
    before = category_ids(tmp_path / "out")
    assert len(set(before.values())) > 1
    store.edit_groups(store.groups()[0].id, name="zebra")
    store.export_objects(tmp_path / "out", min_score=0)
    assert category_ids(tmp_path / "out") == before
    store.export_objects(tmp_path / "out", min_score=0, labels="zebra")
    assert category_ids(tmp_path / "out").items() < before.items()


def test_an_export_overwrites_nobody_elses_work(store, discovered, tmp_path):
    index = tmp_path / "out/instances.json"
    discovered.export_objects(index.parent)
    with pytest.raises(FlobjectError, match="from another store"):
        store.export_objects(index.parent)
    index.write_text(index.read_text().replace("group", "corrected"))
    with pytest.raises(FlobjectError, match="has been changed"):
        discovered.export_objects(index.parent)
    index.write_text('{"images": [], "annotations": []}')
    with pytest.raises(FlobjectError, match="is not from an export"):
        discovered.export_objects(index.parent)
    index.unlink()
    shutil.rmtree(tmp_path / "out/.flobject")
    with pytest.raises(FlobjectError, match="is in the way"):
        discovered.export_objects(index.parent)
    with pytest.raises(FlobjectError, match="is in the store"):
        store.export_objects(f"{store.folder.uri}/objects")


def test_removal_takes_a_sources_objects(store):
    gone = objects(store)[0]["source"]
    others = [row for row in objects(store) if row["source"] != gone]
    store.remove(gone)
    assert objects(store) == others
    store.edit_groups(store.groups()[0].id, name="square")
    store.remove({row["source"] for row in others})
    assert {(row["name"], len(row["centre"])) for row in rows(store, "groups")} == {("", 0)}


@pytest.mark.parametrize("kind", ["objects", "groups"])
def test_damage_is_made_good(store, kind):
    before = objects(store)
    next(Path(store.folder.uri, kind).iterdir()).write_bytes(b"")
    assert len(store.verify()) == 1
    store.discover()
    assert objects(store) == before


def test_the_report_of_a_large_store_samples_the_objects_and_says_so(store, tmp_path, monkeypatch):
    store.run(write_video(tmp_path / "new.mp4", shot(3, 30, speed=4)))
    store.discover()
    assert "a sample of the objects" not in Path(store.report()).read_text()
    monkeypatch.setattr(group_gallery, "_MOST_BYTES", 1)
    assert len(group_gallery.sampled_files(store.reader.state().of_kind("objects"))) == 1
    assert "a sample of the objects" in Path(store.report()).read_text()


def test_status_says_when_new_shots_lack_their_objects(store, tmp_path):
    assert store.status().tables["objects"].rows == len(rows(store, "objects"))
    assert store.status().tables["objects"].is_complete
    store.run(write_video(tmp_path / "new.mp4", shot(3, 30, speed=4)))
    assert not store.status().tables["objects"].is_complete
    assert store.status().tables["shots"].is_complete
