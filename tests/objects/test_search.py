"""Search by an object, with the real model on real footage."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks.common import decoded
from flobject_scale import open_store
from flobject_scale.errors import FlobjectError, NotFoundError, UsageError
from flobject_scale.media import jpeg
from flobject_scale.media.framing import read_picture
from flobject_scale.objects import search
from flobject_scale.objects.exemplar import cover_of, peaks
from flobject_scale.search.index.blocks import IndexBlock
from flobject_scale.settings import Settings
from flobject_scale.vision.boxes import overlaps
from flobject_scale.vision.picture import Box
from tests.support.films import scenery
from tests.support.stores import flobject, rows

NAMES = ("blackswan", "camel", "car-roundabout", "car-shadow", "dog")


def truth(real_data, name, frame=0):
    rows, columns = np.nonzero(
        read_picture(real_data / f"motion-masks/masks/davis-{name}/{frame:05d}.png", Settings())[..., 0]
    )
    return [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]


@pytest.fixture(scope="module")
def stores(real_data, tmp_path_factory):
    """One store before `discover`, and the same after."""
    folder = tmp_path_factory.mktemp("objects")
    options = {"workers": 0, "quiet": True, "settings": {"train.sweeps": 20, "features.words": 100}}
    plain = open_store(folder / "plain", **options)
    plain.run([real_data / f"motion-masks/videos/davis-{name}.mp4" for name in NAMES])
    discovered = open_store(shutil.copytree(folder / "plain", folder / "discovered"), **options)
    discovered.discover(every_frame=True)
    return {"plain": plain, "discovered": discovered}


@pytest.fixture(scope="module")
def car(real_data):
    """A picture with black bars, and the box of its car."""
    x, y, width, height = truth(real_data, "car-shadow")
    frame = next(decoded(real_data / "motion-masks/videos/davis-car-shadow.mp4"))
    return np.pad(frame, ((100, 100), (0, 0), (0, 0))), (x, y + 100, width, height)


@pytest.mark.parametrize("kind", ["plain", "discovered"])
def test_a_car_finds_its_own_box_and_then_the_other_car(stores, car, real_data, kind):
    hits = stores[kind].search(car[0], box=car[1], k=2)
    assert [Path(hit.source).stem for hit in hits] == ["davis-car-shadow", "davis-car-roundabout"]
    rate = stores[kind].reader.catalogue().sources.get(hits[0].source_id).rate
    assert (
        overlaps(np.array([hits[0].box]), np.array([truth(real_data, "car-shadow", round(hits[0].time * rate))])) > 0.6
    )


def test_stored_objects_spare_the_model(stores, car, monkeypatch):
    monkeypatch.setattr(search, "ExemplarLda", None)
    assert stores["discovered"].search(car[0], box=car[1], k=1)


def test_filters_hold(stores, car, real_data):
    dog = real_data / "motion-masks/videos/davis-dog.mp4"
    assert {hit.source for hit in stores["discovered"].search(car[0], box=car[1], sources=dog)} == {str(dog)}
    assert len(stores["discovered"].search(car[0], box=car[1], min_score=0.4)) == 2


def test_a_discovered_object_is_a_query_and_never_its_own_hit(stores, real_data, tmp_path):
    store = stores["discovered"]
    store.export_objects(tmp_path, real_data / "motion-masks/videos/davis-car-shadow.mp4")
    key = max(json.loads((tmp_path / "instances.json").read_text())["annotations"], key=lambda each: each["area"])[
        "object_id"
    ]
    answer = json.loads(flobject("search", "--object", key, "--store", store.folder.uri, "--json").stdout)
    assert Path(answer["hits"][0]["source"]).stem == "davis-car-roundabout"
    assert len(answer["hits"]) == len(NAMES) - 1
    with pytest.raises(NotFoundError):
        store.search(object_id=f"{key}99")


def test_removal_reaches_the_index_of_objects(stores, car, real_data, tmp_path):
    store = open_store(shutil.copytree(stores["discovered"].folder.uri, tmp_path / "store"), workers=0, quiet=True)
    [gone] = store.search(car[0], box=car[1], k=1)
    store.remove(gone.source)
    blocks = [file for file in store.reader.state().of_kind("index") if file.path.startswith("index/objects")]
    assert blocks
    assert all(
        gone.source_id.encode() not in IndexBlock.read(store.folder, file).frames["source_id"] for file in blocks
    )
    assert store.verify() == []


@pytest.mark.parametrize("options", [{"k": 1}, {"k": 10}, {"k": 10, "rerank": True}])
def test_hidden_groups_are_not_found_until_they_are_shown(stores, car, tmp_path, options):
    store = open_store(shutil.copytree(stores["discovered"].folder.uri, tmp_path / "store"), workers=0, quiet=True)
    before = store.search(car[0], box=car[1], **options)
    cars = {row["group"] for row in rows(store, "objects") if "-car-" in row["source"] and row["group"]}
    store.edit_groups(cars, hidden=True)
    hits = store.search(car[0], box=car[1], **options)
    assert hits
    for hit in hits:
        near = [row for row in rows(store, "objects") if row["frame_id"] == hit.frame_id and row["group"] in cars]
        assert all(overlaps(np.array([hit.stored_box]), np.array([row["box"]])) < 0.5 for row in near)
    store.edit_groups(cars, hidden=False)
    assert store.search(car[0], box=car[1], **options) == before


def test_a_named_group_is_a_label_of_shots_until_it_is_hidden(stores, tmp_path):
    store = open_store(shutil.copytree(stores["discovered"].folder.uri, tmp_path / "store"), workers=0, quiet=True)
    camel = max((row for row in rows(store, "objects") if "camel" in row["source"]), key=lambda row: row["score"] or 0)
    store.edit_groups(camel["group"], name="camel")
    assert [shot.source for shot in store.shots(labels="camel")] == [camel["source"]]
    store.edit_groups(camel["group"], hidden=True)
    with pytest.raises(UsageError, match="no labels"):
        store.shots(labels="camel")


def test_groups_get_guesses_that_are_no_labels(stores, tmp_path):
    store = open_store(shutil.copytree(stores["discovered"].folder.uri, tmp_path / "store"), workers=0, quiet=True)
    store.index("text")
    assert {"camel", "dog", "car"} <= {group.guess for group in store.groups()}
    assert "camel?" in flobject("groups", "--store", store.folder.uri).stdout
    assert store.labels() == []


@pytest.mark.parametrize(
    "box", [(0, 0, 0, 5), (5000, 0, 50, 50), (0.1, 0.1, 0.5, 0.5), (0, 0, np.nan, 9), (0, 0, 50, 50)]
)
def test_a_box_around_nothing_is_refused(stores, car, box):
    with pytest.raises(UsageError, match="box"):
        stores["plain"].search(car[0], box=box)


def test_a_classic_store_names_the_index_that_it_needs(reference):
    with pytest.raises(FlobjectError, match="index --by learned"):
        reference.search(jpeg.encode(scenery(0), 90), box=(0, 0, 30, 30))


def test_a_boxs_cover_gives_the_box_back():
    box = Box(0.2, 0.3, 0.7, 1.0)
    assert cover_of(box, (20, 30)).mean() == pytest.approx(box.area)
    assert next(peaks(cover_of(box, (20, 30))))[0] == pytest.approx(box, abs=0.03)
