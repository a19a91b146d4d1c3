"""Search with learned features, and the model's speed against a plain loop. The other scripts take --features."""

from pathlib import Path

import cv2
import torch
import transformers

from benchmarks.common import WORKERS, clips, cpu_seconds, parser_of, scratch, sized, table
from benchmarks.retrieval import category_precision, clip_frames, lmo, right_video_first
from flobject_scale import open_store
from flobject_scale.encoders.dinov2 import Dinov2
from flobject_scale.encoders.weights import find_weights
from flobject_scale.settings import Features


def cropped(picture):
    """A quarter of the width and of the height is lost, mostly on one side."""
    height, width = picture.shape[:2]
    return picture[height // 16 : height // 16 + height * 3 // 4, width // 4 :]


def captioned(picture):
    result, (height, width) = picture.copy(), picture.shape[:2]
    for line, text in enumerate(("Nobody expected what", "would happen next")):
        place, size = (width // 10, round(height * (0.78 + 0.14 * line))), min(width / 480, height / 270)
        for colour, weight in (((0, 0, 0), 7), ((255, 255, 255), 3)):
            cv2.putText(result, text, place, cv2.FONT_HERSHEY_SIMPLEX, size, colour, max(round(weight * size), 1))
    return result


def altered_queries(folder):
    chosen = sized(clips(), clips()[2:4])
    store = open_store(folder / "clips", features="learned", workers=WORKERS)
    store.extract(chosen)
    for by in ("learned", "gist"):
        store.index(by)
    frames = list(clip_frames(sized(4, 1), chosen))
    for name, alter in (("cropped", cropped), ("mirrored", lambda picture: picture[:, ::-1]), ("captioned", captioned)):
        queries = [(clip, alter(picture).copy()) for clip, picture in frames]
        yield name, len(queries), *(right_video_first(store, queries, by=by) for by in ("learned", "gist"))


def speed():
    torch.set_num_threads(1)
    weights = find_weights(Features().model)
    ours, plain = Dinov2(weights), transformers.AutoModel.from_pretrained(weights.tensors.parent).eval()
    for width, height in ((252, 252), (448, 252)):
        pictures = [cv2.resize(cv2.imread(str(path)), (width, height)) for path in lmo("train")[:4]]

        @torch.inference_mode()
        def loop(pictures=pictures):
            for picture in pictures:
                plain(torch.tensor(picture[None]).permute(0, 3, 1, 2) / 255)

        runs = [(cpu_seconds(lambda p=pictures: ours.tokens(p)), cpu_seconds(loop)) for _ in range(sized(4, 1))]
        own, theirs = map(min, zip(*runs, strict=True))
        yield f"{width} x {height}", ours.precision, round(250 * own), round(250 * theirs), own / theirs


def main():
    parser = parser_of(__doc__, ["scenes", "altered", "speed"])
    parser.add_argument("--out", type=Path, default=Path("recognition-results"), help="shared with that benchmark")
    options = parser.parse_args()
    if "scenes" in options.parts:
        store = open_store(
            options.out / "siftflow-lmo-learned", features="learned", workers=WORKERS, settings={"features.words": 20}
        )
        store.extract(lmo("train"))
        store.index()
        table(["siftflow-lmo", "result"], [("category precision at 10", category_precision(store, lmo("test"), 10))])
    if "altered" in options.parts:
        with scratch() as folder:
            table(["right video first", "queries", "learned", "gist"], altered_queries(folder))
    if "speed" in options.parts:
        table(["picture", "precision", "ms", "transformers in float32, ms", "ratio"], speed())


if __name__ == "__main__":
    main()
