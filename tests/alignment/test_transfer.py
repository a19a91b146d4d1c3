"""`align --transfer` and `evaluate alignment`. In every test, A is B moved 30 px left and 20 px up."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

from flobject_scale import FlobjectError, align, evaluate
from flobject_scale.vision.picture import scaled
from tests.support.films import scenery
from tests.support.stores import flobject

WORLD = scenery(1, 200, 140)
VOC = """<annotation><filename>b.png</filename><size><width>200</width><height>140</height></size><object>
<name>cow</name><bndbox><xmin>61</xmin><ymin>51</ymin><xmax>100</xmax><ymax>80</ymax></bndbox></object></annotation>"""


@pytest.fixture
def folder(tmp_path):
    Image.fromarray(WORLD[20:, 30:]).save(tmp_path / "a.png")
    Image.fromarray(WORLD).save(tmp_path / "b.png")
    return tmp_path


def transfer(folder, *names):
    paths = [folder / name for name in names]
    align(folder / "a.png", folder / "b.png", out=folder / "out/f.flo", transfer=paths, features="classic")


def true_mask():
    mask = np.zeros((140, 200), np.uint8)
    mask[50:80, 60:100] = 1
    return mask


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "I;16"])
def test_a_mask_keeps_its_values(folder, mode):
    mask = Image.fromarray(true_mask() * 255).convert(mode)
    mask.save(folder / "cow.png")
    transfer(folder, "cow.png")
    carried = Image.open(folder / "out/f.cow.png")
    assert carried.mode == mode
    np.testing.assert_array_equal(carried, np.asarray(mask)[20:, 30:])


def test_a_resized_mask_is_carried_too(folder):
    Image.fromarray(true_mask()[::2, ::2]).save(folder / "cow.png")
    transfer(folder, "cow.png")
    np.testing.assert_array_equal(Image.open(folder / "out/f.cow.png"), true_mask()[20:, 30:])


@pytest.mark.parametrize(
    "text",
    [
        "name,x,y\neye,70.5,60\n",
        "\ufeffMy points\r\n\r\nName;X;Y;\r\neye;70,5;60;\r\n;;;\r\n",
        "name\ty\tx\neye\t60\t70.5",
    ],
)
def test_points_in_a_table_keep_their_other_columns(folder, text):
    (folder / "eyes.csv").write_bytes(text.encode())
    transfer(folder, "eyes.csv")
    rows = list(csv.DictReader((folder / "out/f.eyes.csv").read_text("utf-8-sig").splitlines()))
    rows = [{name.lower(): value for name, value in row.items()} for row in rows]
    assert rows == [{"name": "eye", "x": "40.5", "y": "40.0", "confidence": "1.0"}]


def test_the_users_own_names_and_confidence_stay(folder):
    (folder / "eyes.json").write_text('[{"Track ID": 7, "X": 70, "Y": 60, "H": 2, "Confidence": 0.3}]')
    transfer(folder, "eyes.json")
    [row] = json.loads((folder / "out/f.eyes.json").read_text())
    assert row == {"Track ID": 7, "X": 40, "Y": 40, "H": 2, "Confidence": 0.3, "match_confidence": 1}


def test_a_box_grows_with_its_picture(folder):
    (folder / "boxes.json").write_text("[[60, 50, 40, 30]]")
    enlarged = scaled(WORLD[20:, 30:], 2)
    align(enlarged, folder / "b.png", out=folder / "f.flo", transfer=folder / "boxes.json")
    [box] = json.loads((folder / "f.boxes.json").read_text())
    np.testing.assert_allclose([box[name] for name in ("x", "y", "width", "height")], (60, 60, 80, 60), atol=1)


def test_the_command_carries_boxes_and_annotations(folder):
    (folder / "boxes.json").write_text("[[60, 50, 40, 30]]")
    (folder / "voc.xml").write_text(VOC)
    flobject("align", "a.png", "b.png", "--out=f.flo", "--transfer=boxes.json", "--transfer=voc.xml", cwd=folder)
    [box] = json.loads((folder / "f.boxes.json").read_text())
    assert box == pytest.approx({"x": 30, "y": 30, "width": 40, "height": 30, "confidence": 1}, abs=0.1)
    [cow] = json.loads((folder / "f.voc.json").read_text())
    assert cow == pytest.approx(box | {"label": "cow", "mask_value": 1}, abs=0.1)
    assert np.mean(np.asarray(Image.open(folder / "f.voc.png")) != true_mask()[20:, 30:]) < 0.01


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.csv", "70,60\n", "no column `x`"),
        ("p.csv", "x,y\n0.4,0.7\n", "give them in pixels"),
        ("p.csv", "name,x,y\neye,20,30\nTotal,20,30\n", "is a total"),
        ("p.xml", VOC.replace("b.png", "a.png"), "give the picture that it marks second"),
        ("p.csv", "x,y\n70,\n", "row 1 needs a number"),
        ("p.csv", "x,y\n70,60\n700,60\n", "row 2 is outside the second picture"),
        ("p.csv", "x,y,w,h\n70,60,0,5\n", "no area"),
        ("p.json", "[[1, 2, 3]]", "neither"),
        ("p.json", "[[1, 2]", "not JSON"),
        ("p.png", "words", "cannot be read"),
        ("p.doc", "", "should be a mask"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_written(folder, name, text, cause):
    (folder / name).write_text(text)
    with pytest.raises(FlobjectError, match=f"{name}.*{cause}"):
        transfer(folder, name)
    assert not (folder / "out").exists()


def test_a_mask_of_another_shape_is_refused(folder):
    Image.fromarray(true_mask().T).save(folder / "cow.png")
    with pytest.raises(FlobjectError, match="give the picture that it marks second"):
        transfer(folder, "cow.png")


def test_a_result_does_not_replace_another(folder):
    Image.fromarray(true_mask()).save(folder / "warped.png")
    with pytest.raises(FlobjectError, match="rename it"):
        transfer(folder, "warped.png")


def test_keypoints_are_scored_beside_resizing(folder):
    points = {"a.png": [[20, 20], [40, 50], None], "b.png": [[50, 40], [70, 70], [60, 60]]}
    (folder / "points.json").write_text(json.dumps(points))
    result = flobject("evaluate", "alignment", "points.json", "--features=classic", "--json", cwd=folder)
    *_, mean = json.loads(result.stdout)["rows"]
    assert mean["pairs"] == 2
    assert mean["aligned at 0.05"] == 1
    assert mean["resized at 0.1"] == 0


def test_masks_are_scored_beside_resizing(folder):
    (folder / "masks").mkdir()
    Image.fromarray(true_mask()[20:, 30:]).save(folder / "masks/a.png")
    Image.fromarray(true_mask()).save(folder / "masks/b.png")
    (folder / "images").mkdir()
    for name in ("a.png", "b.png"):
        (folder / name).rename(folder / "images" / name)
    table = evaluate.alignment(folder / "masks", images=folder / "images", masks=True, features="classic", quiet=True)
    [row] = [row for row in table.rows if row["class"] == "1"]
    assert row["aligned"] > 0.99
    assert row["resized"] < 0.3
