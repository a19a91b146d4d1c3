"""`plan`, `align` and `evaluate` from Python, as a user would call them."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

import flobject_scale
from flobject_scale import FlobjectError, evaluate
from tests.support.films import scenery, shot, write_video
from tests.support.stores import QUICK, quick_store
from tests.support.streets import imported, write_streets


@pytest.fixture(scope="module")
def streets(tmp_path_factory):
    """The arguments that name a store of labelled streets and its test set."""
    folder = write_streets(tmp_path_factory.mktemp("streets"))
    imported(store := quick_store(folder / "store"), folder)
    lists = {"classes": folder / "classes.txt", "only": folder / "test.txt"}
    return {"annotations": folder / "masks", "images": folder / "images", "store": store, **lists}


def test_plan_a_run(corpus, reference, capsys):
    estimate = flobject_scale.plan(corpus, exclude="clip[0-2].mp4", settings=QUICK, quiet=True)
    assert estimate.videos == 3
    assert estimate.frames == reference.status().frames / 2
    assert capsys.readouterr().err == ""


def test_align_a_path_bytes_or_an_array(tmp_path):
    world = scenery(1, 150, 100)
    Image.fromarray(world).save(path := tmp_path / "world.png")
    for second in (path, path.read_bytes(), world):
        alignment = flobject_scale.align(world[30:90, 40:120], second, out=tmp_path / "out/f.flo")
        assert np.median(alignment.flow, axis=(0, 1)).tolist() == [40, 30]
    np.testing.assert_array_equal(cv2.readOpticalFlow(str(tmp_path / "out/f.flo")), alignment.flow)


def test_compare_descriptors_on_class_folders(tmp_path):
    for number in range(8):
        (folder := tmp_path / "set" / ("upright", "level")[number % 2]).mkdir(parents=True, exist_ok=True)
        stripes = scenery(number, 64, 64) // 4 + (np.arange(64)[:, None] // 4 % 2 * 150).astype(np.uint8)
        Image.fromarray(stripes.swapaxes(0, 1) if number % 2 else stripes).save(folder / f"{number}.png")
    settings = {"extract.size": 64, "features.words": 30, "train.sweeps": 5}
    tables = evaluate.classify(tmp_path / "set", repeats=2, settings=settings, out=tmp_path / "out")
    assert {row["descriptor"]: row["l1"] for row in tables["l2-nn"].rows}["gist"] == 100
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {"training-size.png"}


def test_score_objectness_with_an_analyzer_or_its_file(corpus, reference, tmp_path):
    mask = np.zeros((180, 320), np.uint8)
    mask[45:90, :45] = 1
    (tmp_path / "masks/clip0").mkdir(parents=True)
    Image.fromarray(mask).save(tmp_path / "masks/clip0/0.png")
    reference.analyzer().save(tmp_path / "model.npz")
    first, second = (
        evaluate.objectness(corpus / "clip0.mp4", masks=tmp_path / "masks", model=model, foreground=[1])
        for model in (reference.analyzer(), tmp_path / "model.npz")
    )
    assert first.rows[-1]["AUC"] > 0.5
    assert first == second


def test_score_search_and_motion_on_scenes_filmed_twice(tmp_path):
    for seed, take in np.ndindex(2, 2):
        pictures = [picture[:, 8 * take : 320 + 8 * take].copy() for picture in shot(seed, 10, 328)]
        write_video(tmp_path / f"films/scene{seed}/{take}.mp4", pictures)
    (store := quick_store(tmp_path / "store")).run(tmp_path / "films")
    [row] = evaluate.retrieval(tmp_path / "films", store=store, rerank=False).rows
    assert row["at 1"] == 1
    table = evaluate.motion(store=tmp_path / "store", queries=1)
    errors = {row["prediction"]: row["end-point error"] for row in table.rows}
    assert errors["first field"] < errors["zero flow"]


def test_score_presence(streets):
    table = evaluate.presence(**streets, least=2)
    assert table.rows[0]["SVM"] == 1
    assert str(table).splitlines()[2].split()[0] == "car"


def test_score_parsing(streets):
    assert evaluate.parse(**streets, unaligned=False).rows[-1]["aligned"] > 95


def test_score_detection_and_keep_its_plots(streets, tmp_path):
    assert evaluate.detect(**streets, labels="car", out=tmp_path).rows[0]["scene"] > 60
    assert {path.name for path in tmp_path.iterdir()} == {"detect.csv", "detect.png"}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: flobject_scale.plan("videos", sample=0), "sample cannot be 0"),
        (lambda: flobject_scale.align(scenery(0), scenery(0), out="flow.png"), "should name a .flo file"),
        (lambda: flobject_scale.align(b"words", scenery(0)), "not an image"),
        (lambda: evaluate.classify("set", repeats=0), "repeats cannot be 0"),
        (lambda: evaluate.objectness("frames", masks="masks", model="m.npz", threshold=2), "threshold cannot be 2"),
        (lambda: evaluate.motion(store="nowhere"), "no store at"),
    ],
)
def test_a_wrong_call_says_why(call, words):
    with pytest.raises(FlobjectError, match=words):
        call()


@pytest.mark.parametrize("code", ["import flobject_scale.cli", "from flobject_scale import align, evaluate, plan"])
def test_no_heavy_library_loads_before_a_call(code):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"av", "cv2", "faiss", "matplotlib", "numba", "ray", "sklearn", "torch"} & set(loaded)
