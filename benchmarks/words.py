"""Search by text: its quality beside `transformers`, near misses, the frames that it skips, and a large index."""

import csv
import json
import re
import time
from pathlib import Path
from unittest import mock

import faiss
import numpy as np
import pyarrow as pa
import requests
from PIL import Image

from benchmarks.common import WORKERS, clips, cpu_seconds, data, parser_of, scratch, sized, table
from benchmarks.near_misses import near_misses
from benchmarks.photographs import SETS
from flobject_scale import open_store, pipeline
from flobject_scale.cluster.pool import one_thread
from flobject_scale.encoders import few_frames
from flobject_scale.encoders.base import current_encoder
from flobject_scale.encoders.description import Description
from flobject_scale.encoders.models.siglip import PictureTower, TextTower
from flobject_scale.encoders.models.weights import SIGLIP, find_weights
from flobject_scale.encoders.prompts import prompt_for
from flobject_scale.encoders.text_index import encode_lexicon
from flobject_scale.media.framing import query_picture, read_picture
from flobject_scale.names import FITTING_SCORE
from flobject_scale.settings import Features, Settings
from flobject_scale.store import tables
from flobject_scale.store.index_files import IndexFiles, indexed_frames
from flobject_scale.store.shards import with_features
from flobject_scale.upkeep.opening import working
from flobject_scale.vision.tokens import unit
from tests.support.serving import served
from tests.support.vectors import add_vectors

MODEL = Features().text_model
LARGE, FILM, QUERIES = sized(200_000, 1000), 500, sized(300, 5)
# Model-labelled: none of these is in either set's photographs, or in the lexicon.
STRANGERS = re.split(
    ", ",
    "submarine, chess board, astronaut, pineapple, saxophone, sushi, igloo, pyramid, lobster, accordion, peacock, "
    "waffle, ostrich, bulldozer, harp, pumpkin, walrus, typewriter, gondola, koala, bagpipes, microscope, snowman, "
    "chameleon, ferris wheel, bowling alley, sewing machine, raccoon, starfish, totem pole",
)


def store_of(folder, sources):
    store = open_store(folder, features="classic", workers=WORKERS, quiet=True)
    store.extract(sources)
    store.index("text")
    return store


def captions():
    """Each caption of coco100 with the name of its picture."""
    dataset = json.loads(data("coco100/captions.json").read_text())
    names = {image["id"]: image["file_name"] for image in dataset["images"]}
    every = [(each["caption"], names[each["image_id"]]) for each in dataset["annotations"]]
    return [(text, name) for text, name in every if data(f"coco100/images/{name}").exists()]


def against_transformers(folder, _):
    import torch
    import transformers

    torch.set_num_threads(1)
    paths, (texts, truth) = sorted(data("coco100/images").iterdir()), zip(*captions(), strict=True)
    weights = find_weights(MODEL, family=SIGLIP)
    model = transformers.SiglipModel.from_pretrained(weights.tensors.parent).eval()
    tower, tokenizer, theirs = PictureTower(weights), TextTower(weights), []

    @torch.inference_mode()
    def loop():
        for path in paths:
            pixels = torch.tensor(np.array(Image.open(path).convert("RGB").resize((224, 224), Image.BICUBIC)))
            theirs.append(model.vision_model(pixels.permute(2, 0, 1)[None] / 127.5 - 1).pooler_output[0].numpy())

    pictures = [query_picture(path, Settings()) for path in paths]
    with one_thread(), torch.inference_mode():
        tower.vectors(pictures[:1])
        slow, quick = cpu_seconds(loop), cpu_seconds(lambda: tower.vectors(pictures))
        ids = torch.tensor([(tokenizer.tokens(text) + [1] * 64)[:64] for text in texts])
        said = np.concatenate([model.text_model(part).pooler_output.numpy() for part in ids.split(25)])
    store = store_of(folder / "captions", paths)
    firsts = {
        "transformers, float32, on the originals": [
            paths[n].name for n in (said @ unit(np.array(theirs)).T).argmax(axis=1)
        ],
        "flobject": ["".join(Path(hit.source).name for hit in store.search(text=text, k=1)) for text in texts],
    }
    rows = [
        (name, float(np.mean(np.equal(found, truth))), 1000 * seconds / len(paths), slow / seconds)
        for (name, found), seconds in zip(firsts.items(), (slow, quick), strict=True)
    ]
    table([f"{len(texts)} captions", "right picture first", "CPU ms a picture", "times as fast"], rows)


def absence(folder, _):
    """A class is prominent where one of its objects covers 2% of a picture."""
    rows = []
    for name, load in SETS.items():
        photographs, classes = load()
        store, areas = store_of(folder / name, [each.path for each in photographs]), {}
        for each in photographs:
            for label, box in each.objects:
                areas[label] = max(areas.get(label, 0), box[2] * box[3] / each.area)
        shown = {each.path.name: {label for label, _ in each.objects} for each in photographs}
        for title, labels in {
            "shown": list(areas),
            "shown prominently": [label for label, area in areas.items() if area >= 0.02],
            "its other classes": [label for label in classes if label not in areas],
            "strangers": STRANGERS,
        }.items():
            if answers := {label: store.search(text=label, k=100) for label in labels}:
                right = [[label in shown[Path(hit.source).name] for hit in hits] for label, hits in answers.items()]
                scores = [hit.score for hits in answers.values() for hit in hits]
                figures = np.mean([not own for own in right]), np.mean([any(own) for own in right])
                precision = np.mean(np.concatenate(right)) if scores else ""
                rows.append((name, title, len(labels), *figures, precision, np.mean(scores) if scores else ""))
    table(["set", "class names", "how many", "nothing fits", "a right hit", "right hits", "their mean score"], rows)


def skipped_frames(folder, _):
    """The descriptions are model-labelled, each with the start of a shot that it fits."""
    television = sorted(data("transitions").glob("*.mp4"))
    with Path(__file__).with_name("descriptions.csv").open() as file:
        wanted = list(csv.DictReader(file))
    few = store_of(folder / "few", clips() + television)
    every = open_store(folder / "all", features="classic", workers=0, quiet=True)
    every.extract(clips() + television)
    with mock.patch.object(few_frames, "medoids", lambda points: range(len(points))):
        every.index("text")
    rows, found = [], {}
    for name, store in (("all", every), ("the chosen ones", few)):
        hits = found[name] = [store.search(text=each["description"]) for each in wanted]
        is_right = [
            [Path(hit.source).name == each["source"] and abs(hit.start - int(each["start"])) < 1 for hit in own]
            for each, own in zip(wanted, hits, strict=True)
        ]
        kept = [
            any((hit.source, hit.start) == (other.source, other.start) for other in own)
            for own, full in zip(hits, found["all"], strict=True)
            for hit in full
            if hit.score >= 0.75
        ]
        share = indexed_frames(store.reader.state(), "text") / store.status().indexed
        rows.append(
            (name, share, np.mean([any(own[:1]) for own in is_right]), np.mean(list(map(any, is_right))), np.mean(kept))
        )
    header = ["encoded", "right shot first", f"among the hits from {FITTING_SCORE}", "hits from 0.75 that are kept"]
    table([f"frames, for {len(wanted)} descriptions", *header], rows)


def real_vectors(path):
    """Photographs, and random crops of them."""
    if not path.exists():
        tower, random, vectors = PictureTower(find_weights(MODEL, family=SIGLIP)), np.random.default_rng(0), []
        cropped = ["ecssd/images/*", "annotations/voc100/JPEGImages/*", "coco100/images/*"] * 8
        for pattern in ("siftflow-lmo/images/*", *cropped, "camvid/t*[nt]/*[02468].jpg", "caltech-cars/*/*.jpg"):
            for file in sorted(data("").glob(pattern))[: sized(None, 1)]:
                picture = read_picture(file, Settings())
                sides = picture.shape[:2] * (np.ones(2) if "lmo" in pattern else random.uniform(0.4, 1, 2))
                (top, left), (height, width) = (
                    random.uniform(0, picture.shape[:2] - sides).astype(int),
                    sides.astype(int),
                )
                vectors += tower.vectors([picture[top : top + height, left : left + width]])
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, vectors)
    return np.load(path)


def large_index(folder, out):
    """Every frame is a shot, and so has a vector: a blend of a real one with one of its 200 nearest."""
    real, random = real_vectors(out / "siglip.npy"), np.random.default_rng(0)
    near, first = faiss.knn(real, real, min(200, len(real)))[1], random.integers(len(real), size=LARGE)
    shares = random.uniform(0.5, 1, (LARGE, 1)).astype(np.float32)
    vectors = unit(shares * real[first] + (1 - shares) * real[near[first, random.integers(near.shape[1], size=LARGE)]])
    store = open_store(folder / "large", features="classic", workers=0, quiet=True)
    add_vectors(store, [random.random((LARGE, 512), np.float32)], FILM, index=False)
    with working(store.folder, store.choices, store.progress, workers=0, new_index="text") as work:
        encode_lexicon(work)
        encoder = current_encoder(work.folder, work.state, work.settings, "text")
        for shard in list(work.catalogue.shards.rows()):
            ids = tables.read_columns(work.folder, shard.file, ["frame_id"])[0]
            names = work.catalogue.current_names(key[:32] for key in ids.to_pylist())
            own = vectors[[int(Path(names[key[:32]]).stem) * FILM + int(key[33:]) // 10**6 for key in ids.to_pylist()]]
            features = {encoder.stored.recipe.key: pa.table({"frame_id": ids, "text": list(own)})}
            recipes = work.state.recipes | {encoder.stored.recipe.key: encoder.stored.recipe}
            work.commit(put=[with_features(work.outbox, shard, features)], recipes=recipes)
        pipeline.index(work)

    texts = [*STRANGERS, *SETS["coco100"]()[1], *(text for text, _ in captions()[::2])][:QUERIES]
    tower, client, recalls, alone, whole = TextTower(find_weights(MODEL, family=SIGLIP)), requests.Session(), [], [], []
    with one_thread(), served(store.folder.uri) as server:
        for text in texts:
            started = time.perf_counter()
            vector = tower.vector(prompt_for(text))
            alone.append(time.perf_counter() - started)
            hits = client.get(f"{server.url}/api/search", params={"text": text, "min_score": 0}).json()["hits"]
            whole.append(time.perf_counter() - started - alone[-1])
            exact = np.argpartition(-Description.of(text, vector, encoder.lexicon).margins(vectors), 10)[:10]
            recalls.append(np.isin(exact, [int(Path(hit["source"]).stem) * FILM + round(hit["time"]) for hit in hits]))
    quantizer = IndexFiles.of(store.reader.state(), encoder.recipe.key).quantizer
    probes = "{probes} of {lists}, {rescored} rescored".format(**quantizer.notes) if quantizer else ""
    times = 1000 * np.median(alone), 1000 * np.median(whole), np.median(whole) / np.median(alone)
    header = ["vectors", "probes", "recall at 10", "text tower, ms", "over HTTP, ms", "ratio"]
    table(header, [(f"{LARGE:,}", probes, float(np.mean(recalls)), *times)])


def main():
    parts = {
        "captions": against_transformers,
        "absence": absence,
        "near": lambda folder, _: near_misses(store_of, folder / "near"),
        "frames": skipped_frames,
        "large": large_index,
    }
    parser = parser_of(__doc__, parts)
    parser.add_argument("--out", type=Path, default=Path("scale-results"))
    options = parser.parse_args()
    with scratch() as folder:
        for part in options.parts:
            parts[part](folder, options.out.resolve())


if __name__ == "__main__":
    main()
