import csv
import json
import unicodedata

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as coco_masks

from flobject_scale.errors import BadInputError, UsageError
from flobject_scale.labels.formats.class_lists import ClassList, read_class_list, read_synonyms
from flobject_scale.labels.formats.classes import Classes
from flobject_scale.labels.formats.pairing import ImageFinder
from flobject_scale.labels.formats.placing import Canvas, place, reframed
from flobject_scale.labels.formats.reading import read_annotations
from flobject_scale.labels.formats.records import Annotation, Shape
from flobject_scale.labels.formats.sets import AnnotatedSet
from flobject_scale.media.images import upright_size
from flobject_scale.settings import Access
from flobject_scale.store.label_tables import UNLABELLED, Instance, Labels
from tests.support.stores import quick_store, rows
from tests.support.streets import street

CANVAS = Canvas(40, 30, 1, (0, 0, 1, 1), (30, 40))
CAR = np.zeros((30, 40), bool)
CAR[10:20, 4:24] = True
CORNERS = [[4, 10], [24, 10], [24, 20], [4, 20]]
POLYGON = "<polygon>" + "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in CORNERS) + "</polygon>"
RUNS = np.diff(np.flatnonzero(np.diff(CAR.T.ravel(), prepend=True, append=True))).tolist()


def coco(**record):
    images, categories = [{"id": 7, "file_name": "a.jpg", "width": 40, "height": 30}], [{"id": 3, "name": " Café "}]
    return json.dumps(
        {"images": images, "categories": categories, "annotations": [{"image_id": 7, "category_id": 3, **record}]},
        ensure_ascii=False,
    )


FORMATS = {
    "labelme.xml": f"<annotation><object><name>\r\nCAFÉ crop\r\n</name>{POLYGON}</object>"
    "<object><name>x</name><deleted>1</deleted></object></annotation>",
    "voc.xml": "<?xml version='1.0' encoding='UTF-8'?>\n<Annotation><object><name>café</name>"
    "<bndbox><xmin>5</xmin><ymin>11</ymin><xmax>24</xmax><ymax>20</ymax></bndbox></object></Annotation>",
    "labelme.json": json.dumps(
        {"shapes": [{"label": "Café", "points": CORNERS[::-2], "shape_type": "rectangle"}]}, ensure_ascii=False
    ),
    "polygons.json": coco(segmentation=[np.ravel(CORNERS).tolist()]),
    "flat.json": coco(segmentation=np.ravel(CORNERS).tolist(), image_id=7.0),
    "turned.json": coco(bbox=[9, 5, 10, 20], attributes={"rotation": 90}),
    "roboflow.xml": "<annotation><object><name>café</name><polygon>"
    + "".join(f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(CORNERS, 1))
    + "</polygon></object></annotation>",
    **{
        f"cvat-{name}.xml": f'<annotations><image name="a.jpg" width="40" height="30"><tag label="day"/><{shape} '
        'label="café"/></image></annotations>'
        for name, shape in {
            "box": 'box xtl="9" ytl="5" xbr="19" ybr="25" rotation="270"',
            "polygon": 'polygon points="4,10;24,10;24,20;4,20"',
            "mask": 'mask rle="0, 200" left="4" top="10" width="20" height="10"',
        }.items()
    },
    "runs.json": coco(segmentation={"size": [30, 40], "counts": RUNS}),
    "packed.json": coco(
        segmentation={"size": [30, 40], "counts": coco_masks.encode(np.asfortranarray(CAR))["counts"].decode()}
    ),
}


def read(path):
    complaints = []
    return list(read_annotations(str(path), Access(), complaints.append)), complaints


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_object(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(FORMATS[name].encode(encoding))
    ([annotation], complaints), classes = read(tmp_path), Classes({})
    mask, [car] = place(annotation, CANVAS, classes, pytest.fail)
    assert complaints == []
    assert car.box == (4, 10, 20, 10)
    assert classes.ids == {"café": car.id}
    assert (mask[CAR] == car.id).all()
    assert (mask != UNLABELLED).sum() < 1.2 * CAR.sum()
    assert car.flags == (("crop",) if name == "labelme.xml" else ())


def test_bad_records_are_named_and_entities_refused(tmp_path):
    (tmp_path / "a.xml").write_text('<!DOCTYPE a [<!ENTITY b "car">]><annotation>&b;</annotation>')
    (tmp_path / "b.xml").write_text(
        f"<annotation><object><name>x</name><polygon/></object><object><name>y</name>{POLYGON}</object></annotation>"
    )
    (tmp_path / "c.json").write_text(coco(category_id=9, bbox=[1, 1, 2, 2]))
    annotations, complaints = read(tmp_path)
    assert [[shape.name for shape in each.shapes] for each in annotations] == [["y"], []]
    assert all(
        words in line
        for words, line in zip(("entities", "object 1 (x)", "annotation 1"), sorted(complaints), strict=True)
    )


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_unturned_coordinates_follow_exif(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(CAR).save(tmp_path / "a.png", exif=exif)
    with (tmp_path / "a.png").open("rb") as file:
        canvas = Canvas(*upright_size(file), (0, 0, 1, 1), (40, 30))
    mask, _ = place(Annotation("", [], (40, 30), [Shape("car", box=(4, 10, 24, 20))]), canvas, Classes({}), pytest.fail)
    np.testing.assert_array_equal(mask != UNLABELLED, ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))


def test_coordinates_follow_scaling_and_cropped_bars():
    annotation = Annotation("", [], (80, 60), [Shape("car", box=(8, 20, 48, 40))])
    _, [car] = place(annotation, Canvas(400, 300, 1, (0, 0.2, 1, 0.8), (36, 80)), Classes({}), pytest.fail)
    assert car.box == (8, 8, 40, 20)
    with pytest.raises(BadInputError, match="80x60"):
        place(annotation, CANVAS._replace(height=40), Classes({}), pytest.fail)


def test_masks_keep_their_ids_and_give_boxes():
    values = np.where(CAR, 0, 5).astype(np.uint8)
    values[:, 12:16] = 2
    classes = Classes(
        {}, read_synonyms("road: street, lane", ""), read_class_list("id,name\n0,Car\n2;Street\n5 void", "")
    )
    mask, objects = place(Annotation("", [], class_mask=lambda _: values), CANVAS, classes, pytest.fail)
    assert classes.ids == {"car": 0, "road": 2}
    np.testing.assert_array_equal(mask, np.where(values == 5, UNLABELLED, values.astype(int)))
    assert [(each.id, each.box) for each in objects] == [(0, (4, 10, 8, 10)), (0, (16, 10, 8, 10)), (2, (12, 0, 4, 30))]
    for clash in ({0: "bus"}, {1: "car"}):
        with pytest.raises(UsageError, match="car has id 0"):
            Classes(dict(classes.ids), listed=ClassList(clash))


def test_folders_decide_between_images_of_one_stem():
    finder = ImageFinder(["/i/day/a.JPG", "/i/night/a.jpg", "/i/b.1.jpg"])
    assert finder.find(["/m/night/A.png"]) == "/i/night/a.jpg"
    assert finder.find(["c.xml", "x\\B.1.png"]) == "/i/b.1.jpg"
    with pytest.raises(BadInputError, match="both"):
        finder.find(["a.png"])


@pytest.mark.parametrize(
    ("source", "images", "objects"),
    [
        ("voc100/Annotations", 100, 273),
        ("voc100/coco/instances_default.json", 100, 273),
        ("coco/rle", 2, 50),
        ("coco/labelme-export", 3, 12),
        ("labelme-json/primitives", 1, 5),
        ("labelme-mit/datumaro", 1, 7),
        ("labelme-mit/webtool/Annotations_upstream", 1, 2),
    ],
)
def test_real_files(real_data, source, images, objects):
    root = real_data / "annotations"
    folder = root / source.split("/")[0] / ("" if "voc" in source else source.split("/")[1])
    images_there = [str(p) for p in folder.rglob("*.*g")]
    found, classes = AnnotatedSet(str(root / source), "").read(images_there, {}, Access(), lambda _: None)
    placed = []
    for image, annotation in found.items():
        with open(image, "rb") as file:
            width, height, _ = upright_size(file)
        placed += place(
            annotation, Canvas(width, height, 1, (0, 0, 1, 1), (height, width)), classes, pytest.fail
        ).objects
    assert len(found) == images
    assert len(placed) == objects


def test_a_run_length_text_that_falls_short_is_refused(tmp_path):
    (tmp_path / "a.json").write_text(coco(segmentation={"size": [30, 40], "counts": "52"}))
    [annotation], complaints = read(tmp_path)
    with pytest.raises(BadInputError, match="none of its objects"):
        place(annotation, CANVAS, Classes({}), complaints.append)
    assert "do not add up" in complaints[0]


def test_bare_values_do_not_join_named_classes():
    with pytest.raises(UsageError, match="--classes"):
        Classes({"red": 1}).id_of_value(1)


def test_labels_follow_a_new_crop_of_their_image():
    mask = np.zeros((100, 100), np.uint16)
    mask[40:60, 10:30] = 1
    old = Labels(mask, [Instance(1, (10, 40, 20, 20), ()), Instance(2, (0, 0, 50, 10), ())])
    new = reframed(old, (0, 0, 1, 1), (0, 0.25, 1, 0.75), (100, 200))
    assert new.objects == [Instance(1, (20, 30, 40, 40), ())]
    assert cv2.boundingRect(new.mask.astype(np.uint8)) == (20, 30, 40, 40)


@pytest.mark.parametrize(
    ("encoding", "name"), [("GBK", "猫"), ("gb2312", "镕"), ("Shift_JIS", "自転車"), ("utf-16", "é")]
)
def test_xml_is_read_in_the_encoding_that_it_declares(tmp_path, encoding, name):
    text = f'<?xml version="1.0" encoding="{encoding}"?><annotation><object><name>{name}</name>{POLYGON}</object>'
    real = {"gb2312": "gbk", "utf-16": "utf-8"}.get(encoding, encoding)  # as Windows and .NET write them
    (tmp_path / "a.xml").write_bytes(f"{text}</annotation>".encode(real))
    assert read(tmp_path)[0][0].shapes[0].name == name


@pytest.mark.parametrize(
    "line", ["1 0.35 0.5 0.5 0.3333", "1.0 0,35 0,5 0,5 0,3333 0,9", "1 .1 .3333 .6 .3333 .6 .6667 .1 .6667"]
)
@pytest.mark.parametrize(
    ("listing", "text"), [("data.yaml", "names:\n  0: no\n  1: Café"), ("labels/classes.txt", "no\ncafé")]
)
def test_yolo_finds_its_names(tmp_path, line, listing, text):
    (tmp_path / "labels/train").mkdir(parents=True)
    (tmp_path / "labels/train/a.txt").write_text(f"{line}\n\n7 0.1 0.1 0.1 0.1\n1 14 15 20 10")
    (tmp_path / listing).write_text(text)
    ([annotation], complaints), classes = read(tmp_path / "labels/train"), Classes({})
    [car] = place(annotation, CANVAS, classes, pytest.fail).objects
    assert car.box == pytest.approx((4, 10, 20, 10), abs=0.02)
    assert classes.ids == {"café": 1}
    assert [each.rpartition(": ")[2][:14] for each in complaints] == ["its class is 7", "its coordinate"]


@pytest.mark.parametrize(
    "outline", [[[1, 2, 3, 4, 5, "x"]], [[1, 2, 3, 4, 5, 6, 7]], {"size": [30, 40], "counts": [5]}, 7]
)
def test_a_bad_outline_keeps_its_good_box(tmp_path, outline):
    (tmp_path / "a.json").write_text(coco(bbox=[4, 10, 20, 10], segmentation=outline))
    [annotation], complaints = read(tmp_path)
    assert [each.box for each in place(annotation, CANVAS, Classes({}), complaints.append).objects] == [(4, 10, 20, 10)]
    assert [line[:14] for line in complaints] == ["the outline in"]


@pytest.mark.parametrize(
    "text",
    [
        "0 sky\n1 chair, swivel",
        'My classes\n\nid;name;r;g;b\n0;sky;1;2;3\n1;"chair, swivel";9;9;9',
        '0,70,130,180,sky\n1,1,1,1,"chair, swivel"',
        'name,id\n"chair, swivel",1\nsky,0.0',
        "Idx\tRatio\tName\n0\t0.15\tsky\n1\t0.1\tchair, swivel",
        "# label:color_rgb:parts:actions\nsky:1,2,3::\nchair, swivel:9,9,9::",
        "1 2 3\tSky\n9 9 9\tchair, swivel",
        "__ignore__\nsky\nchair, swivel\n\n",
        "class\nsky\nchair, swivel",
        "0 - sky\n1 - chair, swivel",
        "sky 0\nchair, swivel 1",
        "nc: 2\nnames: [sky, 'chair, swivel']",
    ],
)
def test_class_lists_as_tools_write_them(text):
    assert read_class_list(text, "").names == {0: "sky", 1: "chair, swivel"}


@pytest.mark.parametrize("name", ["2-wheeler", "747 jet", "<b>r&amp;d</b>"])
@pytest.mark.parametrize("form", ["3 {}", "id,name\n3,{}"])
def test_a_class_may_have_any_name(form, name):
    assert read_class_list(form.format(name), "").names == {3: name}


@pytest.mark.parametrize(
    ("read_list", "text"),
    [
        (read_class_list, "1,chair, armchair\n2,chair, swivel"),
        (read_class_list, "0 sky\n1 road\ncar"),
        (read_class_list, "My classes\n\nsky\nroad"),
        (read_class_list, "names: car"),
        (read_class_list, "names: [car, '']"),
        (read_class_list, "id,name"),
        (read_class_list, "id,r,g,b\n0,70,130,180"),
        (read_class_list, "id,name,r,g,b\n0,sky,n/a,130,180"),
        (read_synonyms, "car automobile van"),
        (read_synonyms, "auto => car"),
    ],
)
def test_a_list_that_could_be_misread_is_refused(read_list, text):
    with pytest.raises(UsageError, match=r"^list"):
        read_list(text, "list")


@pytest.mark.parametrize("name", ["upload/1/5e1f03ab-caf%C3%A9%20a.jpg", "5e1f03ab__café a.txt", "CAFÉ A_mask.png"])
def test_names_that_tools_have_changed_find_their_image(name):
    image = unicodedata.normalize("NFD", "/i/café a.jpg")
    assert ImageFinder([image, "/i/a.jpg"]).find([name]) == image


@pytest.mark.parametrize(
    ("images", "masks", "pairs"),
    [
        ("a.jpg b.jpg", "a_segmentation.png b_Segmentation.png", "a.jpg b.jpg"),
        ("a.jpg", "a_segmentation.png", "a.jpg"),
        ("1.jpg 2.jpg", "1m.png 2m.png", "1.jpg 2.jpg"),
        ("a.jpg b.jpg", "a.jpg.gt_v2.png b.jpg.gt_v2.png", "a.jpg b.jpg"),
        ("a.jpg a_1.jpg", "a_1st_HO.png a_1_1st_HO.png", "a.jpg a_1.jpg"),
        ("1_left8bit.png 2_left8bit.png", "1_gtFine_ids.png 2_gtFine_ids.png", "1_left8bit.png 2_left8bit.png"),
        ("1_sat.jpg 2_sat.jpg", "1_mask.png 2_mask.png", "1_sat.jpg 2_sat.jpg"),
        ("x/a.jpg y/a.jpg", "x/a_truth.png y/a_truth.png", "x/a.jpg y/a.jpg"),
        ("1.jpg 2.jpg", "10.png 20.png", "- -"),
        ("c.jpg", "camel.png", "-"),
        ("a.jpg b.jpg c.jpg", "a_1_truth.png b_truth.png c_truth.png", "- b.jpg c.jpg"),
        ("a.jpg b.jpg", "a_drawn.png a.png b_drawn.png b.png", "- a.jpg - b.jpg"),
        ("a.jpg b.jpg", "a_color.png a_ids.png b_color.png b_ids.png", "- - - -"),
    ],
)
def test_masks_pair_by_a_shared_suffix_unless_that_is_a_guess(images, masks, pairs):
    paired = ImageFinder(f"/i/{name}" for name in images.split()).pair_masks([f"/m/{name}" for name in masks.split()])
    assert [image.removeprefix("/i/") if isinstance(image, str) else "-" for image in paired.values()] == pairs.split()


@pytest.mark.parametrize("masks", ["images", "masks"])
def test_masks_with_a_suffix_are_imported_from_their_own_folder_or_the_images(tmp_path, masks):
    for folder in {"images", masks}:
        (tmp_path / folder).mkdir()
    for number in (1, 2):
        picture, mask, _ = street(number)
        Image.fromarray(picture).save(tmp_path / f"images/ISIC_{number}.png")
        Image.fromarray(mask).save(tmp_path / masks / f"ISIC_{number}_segmentation.png")
    store = quick_store(tmp_path / "store")
    assert store.import_labels(tmp_path / masks, tmp_path / "images").skipped == []
    assert [place["source"] for place in store.having("3")] == [str(tmp_path / f"images/ISIC_{n}.png") for n in (1, 2)]


def test_the_cases_from_the_field(real_data, tmp_path):
    with (real_data / "field/index.csv").open() as file:
        cases = [row for row in csv.DictReader(file) if row["trial"] == "labels"]
    for case in cases:
        folder, store = real_data / "field" / case["file"], quick_store(tmp_path / case["file"], extract__size=270)
        store.import_labels(folder / "annotations", folder / "images", classes=case["given"] and folder / case["given"])
        found = {each["label"]: each["box"] for each in rows(store, "labels")[0]["objects"]}
        true = json.loads(case["expected"][case["expected"].index("[") : case["expected"].index("]") + 1])
        assert found["255" if case["file"] == "binary-mask" else "bird"] == pytest.approx(true, abs=1), case["file"]
    assert len(cases) == 8


@pytest.mark.parametrize(("value", "listing"), [(3, "0 void\n3 car"), (255, "car"), (255, "0 background\n1 car")])
def test_a_later_list_names_the_classes_of_masks(tmp_path, value, listing):
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
    for number in (1, 2):
        Image.fromarray(np.random.default_rng(number).integers(256, size=(30, 40, 3), dtype=np.uint8)).save(
            tmp_path / f"images/{number}.png"
        )
        Image.fromarray(CAR * np.uint8(value)).save(tmp_path / f"masks/{number}.png")
    (tmp_path / "classes").write_text(listing)
    store = quick_store(tmp_path / "store")
    assert "--classes" in store.import_labels(tmp_path / "masks", tmp_path / "images").notes[0]
    named = store.import_labels(tmp_path / "masks/1.png", tmp_path / "images", classes=tmp_path / "classes")
    assert [(each.label, each.images) for each in store.labels() if each.label != "background"] == [("car", 2)]
    assert named.notes == ["car has 2 clear boxes of 12 px, and needs 5; `detect` cannot find it"]


def imported(store, folder, files, **options):
    """Import some files about the pictures a, b and c, and return the result and each class's count of images."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content) if isinstance(content, str) else Image.fromarray(content).save(path)
    (images := folder.parent / "images").mkdir(exist_ok=True)
    for name in set("abc") - {path.stem for path in images.iterdir()}:
        pixels = np.random.default_rng(ord(name)).integers(256, size=(30, 40, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(images / f"{name}.png")
    result = store.import_labels(folder, images, **{key: folder / name for key, name in options.items()})
    return result, {each.label: each.images for each in store.labels() if each.label != "background"}


BOX, WHITE = " 0.5 0.5 0.5 0.5", CAR * np.uint8(255)


def test_each_yolo_folder_has_its_own_names_whatever_they_look_like(store, tmp_path):
    files = {
        "x/classes.txt": "label\nbarcode",
        "x/a.txt": f"0{BOX}",
        "y/obj.names": "1 euro\n2 euro",
        "y/b.txt": f"1{BOX}",
    }
    assert imported(store, tmp_path / "set", files)[1] == {"label": 1, "2 euro": 1}


def test_a_wholly_bad_file_leaves_an_images_labels_and_a_lost_class_is_named(store, tmp_path):
    imported(store, tmp_path / "good", {"classes.txt": "car", "a.txt": f"0{BOX}", "b.txt": f"0{BOX}"})
    result, counts = imported(store, tmp_path / "bad", {"classes.txt": "bus", "a.txt": "0 9 9 5 5", "b.txt": f"0{BOX}"})
    assert counts == {"car": 1, "bus": 1}
    assert "car is gone from 1" in result.notes[0]


def test_masks_without_ids_of_their_own_join_any_store(store, tmp_path):
    soft = cv2.GaussianBlur(WHITE, (5, 5), 0)
    imported(store, tmp_path / "1", {"a.png": WHITE, "list": "0 background\n1 crack"}, classes="list")
    imported(store, tmp_path / "2", {"b.png": soft, "list": "0 background\n1 rust"}, classes="list")
    red, colours = WHITE[..., None] * np.uint8([1, 0, 0]), "background:0,0,0::\npaint:255,0,0::"
    files = {"SegmentationClass/c.png": red, "SegmentationObject/c.png": red // 2, "list": colours}
    result, counts = imported(store, tmp_path / "3", files, classes="list")
    assert counts == {"crack": 1, "rust": 1, "paint": 1}
    assert result.skipped == []


def test_white_is_not_guessed_among_several_classes(store, tmp_path):
    with pytest.raises(UsageError, match="255 car"):
        imported(store, tmp_path / "set", {"a.png": WHITE, "list": "background\ncat\ndog"}, classes="list")
