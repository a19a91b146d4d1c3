"""`export objects` from tracks, and with polygons."""

import json
import shutil
from collections import defaultdict

import cv2
import numpy as np
import pytest
from pycocotools import mask as rle
from pycocotools.coco import COCO

from flobject_scale.export.polygons import polygons_of
from flobject_scale.vision.boxes import overlaps
from tests.support.stores import flobject, quick_store
from tests.support.traffic import RATE, THINGS, Thing, road, write_road


def exported(store, folder, *options):
    flobject("export", "objects", "--from-tracks", *options, "--store", store.folder.uri, "--out", folder)
    return COCO(str(folder / "instances.json"))


def read_back(mask):
    return rle.decode(rle.merge(rle.frPyObjects(polygons_of(mask), *mask.shape))).view(bool)


@pytest.mark.parametrize("share", [0.05, 0.3, 0.5])
def test_polygons_keep_every_small_part_and_hole(share):
    mask = np.random.default_rng(0).random((40, 50)) < share
    assert (read_back(mask) == mask).all()


def test_a_large_ring_with_an_island_has_few_points_and_nearly_its_pixels():
    radii = np.hypot(*np.mgrid[-120:120, -100:140])  # it touches the picture's edge
    mask = (radii < 20) | ((radii > 60) & (radii < 110))
    assert (read_back(mask) != mask).sum() < 0.02 * mask.sum()
    assert sum(map(len, polygons_of(mask))) / 2 < 400


def test_each_picture_has_the_masks_of_its_own_moment(tracked, tmp_path):
    coco = exported(tracked, tmp_path)
    assert [int(image["time"]) for image in coco.imgs.values()] == [1, 2, 3, 4, 5]
    frames = list(road())
    for image in coco.imgs.values():
        picture = cv2.imread(str(tmp_path / "images" / image["file_name"]), cv2.IMREAD_COLOR_RGB).astype(int)
        assert np.argmin([np.abs(frame - picture).mean() for frame in frames]) == round(RATE * image["time"])
        true = np.array([box for thing in THINGS if (box := thing.box_at(image["time"]))])
        found = np.array([annotation["bbox"] for annotation in coco.imgToAnns[image["id"]]])
        assert overlaps(true, found).max(axis=1).min() > 0.6


def test_a_track_has_one_category(tracked, tmp_path):
    categories = defaultdict(set)
    for annotation in exported(tracked, tmp_path).anns.values():
        categories[annotation["track_id"]].add(annotation["category_id"])
    assert categories == {track.track_id: {track.group + 1} for track in tracked.tracks()}


def test_polygons_give_the_masks_of_run_lengths(tracked, tmp_path):
    runs = exported(tracked, tmp_path / "runs")
    outlines = exported(tracked, tmp_path / "outlines", "--polygons")
    assert outlines.anns.keys() == runs.anns.keys()
    for key, annotation in outlines.anns.items():
        assert isinstance(annotation["segmentation"], list)
        assert (outlines.annToMask(annotation) == runs.annToMask(runs.anns[key])).all()


def test_a_source_that_is_gone_keeps_its_earlier_pictures_and_gives_no_new_ones(tracked, tmp_path):
    store = quick_store(shutil.copytree(tracked.folder.uri, tmp_path / "store"))
    film = write_road(tmp_path / "second.mp4", [Thing(0.5, 2.5, 0, 120, 50)], seconds=3, seed=1)
    store.extract(film)
    store.track()
    before = store.export_objects(tmp_path / "out", film, from_tracks=True)
    film.unlink()
    assert store.export_objects(tmp_path / "out", film, from_tracks=True) == before
    done = flobject(
        "export", "objects", film, "--from-tracks", "--store", store.folder.uri, "--out", tmp_path / "new", "--json"
    )
    assert (done.returncode, json.loads(done.stdout)["left_out"]) == (1, before.images)
