"""The two sets of photographs with boxes, read apart from the product's own readers."""

import json
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from benchmarks.common import data

SPELT_OUT = {"diningtable": "dining table", "pottedplant": "potted plant", "tvmonitor": "tv monitor"}


class Photograph(NamedTuple):
    path: Path
    area: int
    objects: list  # of a class, and x, y, width and height


def voc():
    """The photographs, and the set's classes."""
    photographs = []
    for root in map(ElementTree.parse, sorted(data("annotations/voc100/Annotations").iterdir())):
        objects = []
        for each in root.findall("object"):
            x, y, right, bottom = (float(each.findtext(f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax"))
            objects.append((SPELT_OUT.get(name := each.findtext("name"), name), (x, y, right - x, bottom - y)))
        area = int(root.findtext("size/width")) * int(root.findtext("size/height"))
        photographs.append(Photograph(data("annotations/voc100/JPEGImages") / root.findtext("filename"), area, objects))
    return photographs, sorted({label for each in photographs for label, _ in each.objects})


def coco():
    dataset = json.loads(data("coco100/instances.json").read_text())
    names = {each["id"]: each["name"] for each in dataset["categories"]}
    photographs = [
        Photograph(
            data("coco100/images") / image["file_name"],
            image["width"] * image["height"],
            [(names[a["category_id"]], a["bbox"]) for a in dataset["annotations"] if a["image_id"] == image["id"]],
        )
        for image in dataset["images"]
    ]
    return [each for each in photographs if each.path.exists()], list(names.values())


SETS = {"voc100": voc, "coco100": coco}
