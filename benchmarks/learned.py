"""Search with learned features, and the model's speed against a plain loop. The other scripts take --features."""

import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
import transformers

from benchmarks.common import WORKERS, clips, cpu_seconds, parser_of, scratch, sized, table
from benchmarks.retrieval import category_precision, clip_frames, lmo, right_video_first
from flobject_scale import open_store
from flobject_scale.cluster.gpu_access import allowing_gpu
from flobject_scale.cluster.pool import one_thread
from flobject_scale.encoders.batches import stored_batches
from flobject_scale.encoders.models.dinov2 import Dinov2
from flobject_scale.encoders.models.runtimes import best_precision, gpu_problem
from flobject_scale.encoders.models.weights import find_weights
from flobject_scale.encoders.unchanged import cell_means
from flobject_scale.settings import Features
from flobject_scale.vision.tokens import unit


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


def transformers_loop(pictures):
    """A function that runs the float32 model on each picture in turn, at 448 x 252."""
    plain = transformers.AutoModel.from_pretrained(find_weights(Features().model).tensors.parent).eval()

    @torch.inference_mode()
    def loop():
        pixels = (
            (cv2.resize(each, (448, 252)) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225) for each in pictures
        )
        return [plain(torch.tensor(each[None]).permute(0, 3, 1, 2).float())[0].numpy() for each in pixels]

    return loop


def speed():
    """Each precision against a loop at 448 x 252, from 16:9 frames as they are stored."""
    torch.set_num_threads(1)
    weights, features = find_weights(Features().model), Features()
    pictures = [cv2.resize(picture, (455, 256)) for _, picture in clip_frames(1, clips()[:4])]
    loop = transformers_loop(pictures)
    for precision in dict.fromkeys([best_precision(), *sized(["bfloat16"], []), "float32"]):
        ours = Dinov2(weights, precision)
        outputs, _ = ours.forward(np.stack([cv2.resize(each, (448, 252)) for each in pictures]))
        cosine = float((unit(outputs) * unit(np.concatenate(loop()))).sum(axis=2).mean())
        calls = loop, partial(ours.tokens, pictures, features.scene_patches), partial(ours.tokens, pictures)
        runs = [[1000 * cpu_seconds(call) / len(pictures) for call in calls] for _ in range(sized(3, 1))]
        theirs, scene, grid = np.min(runs, axis=0)
        yield precision, round(theirs), round(scene), theirs / scene, round(grid), theirs / grid, cosine


def gpu(folder):
    """One worker's frames a second from a stored shard, on a core and on a GPU if there is one."""
    store = open_store(folder / "store", features="classic", workers=0, quiet=True)
    store.extract(sized(clips(), clips()[2:3]))
    shards = list(store.reader.catalogue().shards.rows())
    settings = store.settings()
    jobs = {
        "reading and decoding alone": lambda pictures: [None] * len(pictures),
        "scene vectors": lambda pictures: pictures.scenes(settings),
        "whole grids": lambda pictures: [tokens.grid for tokens in pictures.tokens(settings)],
    }

    def measured(job, device, passes):
        """Frames a second, the host's processor ms a frame, and the last pass's results."""
        with device:
            for number in range(passes + 1):
                if number == 1:  # the first pass loads the model
                    started = time.perf_counter(), time.process_time()
                results = []
                for shard in shards:
                    for batch in stored_batches(store.folder, shard, range(shard.frames), thumbnail_of=cell_means):
                        results += job(batch.pictures)
        frames = passes * len(results)
        seconds, host_seconds = np.subtract((time.perf_counter(), time.process_time()), started)
        return round(frames / seconds), 1000 * host_seconds / frames, results

    for name, job in jobs.items():
        *on_cpu, expected = measured(job, nullcontext(), 1)
        if gpu_problem():
            yield name, *on_cpu, "no GPU", "", ""
            continue
        *on_gpu, results = measured(job, allowing_gpu(), sized(20, 1))
        pairs = [pair for pair in zip(results, expected, strict=True) if pair[0] is not None]
        cosines = [(unit(ours) * unit(theirs)).sum(axis=-1).mean() for ours, theirs in pairs]
        yield name, *on_cpu, *on_gpu, float(np.mean(cosines)) if cosines else ""


def main():
    parser = parser_of(__doc__, ["scenes", "altered", "speed", "gpu"])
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
        with one_thread():
            table(["precision", "transformers, ms", "scene, ms", "speed-up", "grid, ms", "speed-up", "cosine"], speed())
    if "gpu" in options.parts:
        print(gpu_problem() or torch.cuda.get_device_name())
        with scratch() as folder, one_thread():
            table(["job", "frames/s on a core", "ms", "frames/s on a GPU", "the host's ms", "cosine"], gpu(folder))


if __name__ == "__main__":
    main()
