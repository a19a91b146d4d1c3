"""How well `motion` predicts the motion of stills, when it declines to, and how long it takes."""

import json
import time
import xml.etree.ElementTree as ElementTree

import numpy as np

from benchmarks.common import WORKERS, camvid_pairs, clips, cpu_seconds, data, parser_of, scratch, sized, table
from flobject_scale import evaluate, open_store
from flobject_scale.encoders.descriptors import tokens_of_each
from flobject_scale.media.framing import query_picture
from flobject_scale.vision.boxes import overlaps

COPIES = ("lrs-highway", "lrs-shop")  # of scenes in motion-masks
FACELESS = ("chair", "sofa", "tvmonitor")
MOVERS = ("person", "animal", "vehicle")


def extracted(uri, sources, every=1.0):
    store = open_store(uri, settings={"features.set": "classic", "extract.every": every}, workers=WORKERS)
    store.extract(sources)
    return store.folder.uri


def directions(store, folder):
    for name, pattern in (("motion-masks", "davis-*"), ("davis-train", "*")):
        asked = extracted(folder / name, sorted(data(f"{name}/videos").glob(pattern)), every=0.3)
        table = evaluate.motion(store=store, test_store=asked, masks=data(f"{name}/masks"), queries=sized(65, 1))
        print(f"DAVIS in {name}", table, sep="\n")


def fields(store, folder):
    msvd = sorted(data("msvd/videos").iterdir())
    camvid = extracted(folder / "camvid", camvid_pairs(folder))
    for title, queries, options in (
        ("motion-masks", 75, {"sources": data("motion-masks/videos")}),
        ("msvd, the half that was not tuned on", 72, {"sources": msvd[1::2] or msvd}),
        ("CamVid's val", 30, {"test_store": camvid}),
    ):
        print(title, evaluate.motion(store=store, queries=sized(queries, 1), **options), sep="\n")


def facing(store, _):
    """VOC's objects whose pose is Left or Right, where the model finds them."""
    outcomes = []
    for path in sorted(data("annotations/voc100/Annotations").iterdir()):
        things = ElementTree.parse(path).findall("object")
        things = [each for each in things if each.findtext("pose") in ("Left", "Right")]
        things = [each for each in things if each.findtext("name") not in FACELESS]
        prediction = things and store.motion(data(f"annotations/voc100/JPEGImages/{path.stem}.jpg"))
        for thing in things if prediction and prediction.objects and prediction.fields else ():
            x, y, right, bottom = (float(thing.findtext(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax"))
            found = np.array([region.box for region in prediction.objects])
            [shared] = overlaps(np.array([[x, y, right - x, bottom - y]]), found)
            if shared.max() >= 0.3 and (motion := prediction.fields[0].objects[shared.argmax()]):
                faces_right = thing.findtext("pose") == "Right"
                outcomes.append((faces_right, faces_right == (motion.velocity[0] > 0)))
    always_right, correct = np.mean(outcomes or [(0, 0)], axis=0)
    table(["VOC objects", "go the way that they face", "always right"], [(len(outcomes), correct, always_right)])


def refusals(store, _):
    """COCO's pictures, by whether they show what the store's videos do. Each is new, so this also times a query."""
    coco = json.loads(data("coco100/instances.json").read_text())
    movers = {kind["id"] for kind in coco["categories"] if kind["supercategory"] in MOVERS}
    outcomes = {"a person, animal or vehicle on 2% or more": [], "none at all": []}
    seconds = []
    ids = {image["file_name"]: image["id"] for image in coco["images"]}
    areas = {image["id"]: image["width"] * image["height"] for image in coco["images"]}
    for path in sorted(data("coco100/images").iterdir()):
        things = [each for each in coco["annotations"] if each["image_id"] == ids[path.name]]
        area = max((each["area"] for each in things if each["category_id"] in movers), default=0)
        if area and area < 0.02 * areas[ids[path.name]]:
            continue
        started = time.process_time()
        prediction = store.motion(path)
        seconds.append(time.process_time() - started)
        moves = bool(prediction.fields) and any(prediction.fields[0].objects)
        list(outcomes.values())[not area].append((not prediction.fields, moves))
    table(
        ["the picture has", "pictures", "no prediction", "an object moves"],
        [(kind, len(rows), *np.mean(rows, axis=0)) for kind, rows in outcomes.items() if rows],
    )
    picture = query_picture(path, store.settings())
    forward = cpu_seconds(lambda: tokens_of_each([picture], store.settings()), 5)
    table(
        ["a warm query: median CPU seconds", "in forward passes"], [(np.median(seconds), np.median(seconds) / forward)]
    )


def main():
    parts = {"directions": directions, "fields": fields, "facing": facing, "refusals": refusals}
    parser = parser_of(__doc__, parts)
    parser.add_argument("--store", help="measure this store as it is, and build none")
    arguments = parser.parse_args()

    def measure(title, store):
        print(f"\n## {title}")
        for part in arguments.parts:
            with scratch() as folder:
                parts[part](store, folder)

    if arguments.store:
        measure(arguments.store, open_store(arguments.store, workers=0))
        return
    with scratch() as place:
        store = open_store(place / "store", settings=sized({}, {"train.sweeps": 5}), workers=WORKERS)
        videos = [data(f"{name}/videos") for name in ("motion-masks", "davis-train", "msvd")]
        store.run([*videos, *(clip for clip in clips() if clip.stem not in COPIES)])
        measure("after run", store)
        store.discover()
        store.track(sized(videos, videos[1:2]))
        measure("after discover and track", store)


if __name__ == "__main__":
    main()
