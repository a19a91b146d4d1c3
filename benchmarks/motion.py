"""How well `motion` predicts the motion of stills."""

from benchmarks.common import WORKERS, camvid_pairs, data, parser_of, scratch, sized
from flobject_scale import evaluate, open_store


def indexed(uri, sources):
    store = open_store(uri, settings={"features.set": "classic", "features.words": 20}, workers=WORKERS)
    store.extract(sources)
    store.index()
    return store


def motion(folder):
    masks, drive = (
        indexed(folder / "masks", data("motion-masks/videos")),
        indexed(folder / "camvid", camvid_pairs(folder)),
    )
    traffic = indexed(folder / "others", [data("clips/traffic"), data("motion-masks/videos")])
    for title, store, asked in (("motion-masks", masks, masks), ("CamVid's val, from other videos", traffic, drive)):
        print(title, evaluate.motion(store=store, test_store=asked.folder.uri, queries=sized(50, 2)), sep="\n")


if __name__ == "__main__":
    parts = {"motion": motion}
    for part in parser_of(__doc__, parts).parse_args().parts:
        with scratch() as place:
            parts[part](place)
