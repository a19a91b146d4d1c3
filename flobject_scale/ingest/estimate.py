"""An estimate of a run, from a timed sample of its inputs. Nothing is written."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from flobject_scale.cluster.pool import one_thread
from flobject_scale.encoders.descriptors import patches_of, tokens_of
from flobject_scale.encoders.vocabulary import vocabulary_of
from flobject_scale.errors import BadInputError, FlobjectError, UnavailableError
from flobject_scale.files.storage import Blocks
from flobject_scale.flda.configured import priors_of
from flobject_scale.flda.fit import fit_flda
from flobject_scale.ingest.extract_task import readable
from flobject_scale.ingest.listing.inputs import Input, kind_by_content, list_inputs
from flobject_scale.media import jpeg
from flobject_scale.media.pieces import PIECE_SECONDS
from flobject_scale.media.sandbox.decoder import Readable, shared_decoder
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.store.index_files import bytes_a_frame
from flobject_scale.vision.gist import gist

_DESCRIBED = 8
_TRAINED, _SWEEPS = 16, 5


@dataclass(frozen=True)
class Estimate:
    videos: int
    images: int
    source_bytes: int
    sampled: int  # inputs that the rest is judged from
    video_hours: float
    frames: int
    core_hours: dict[str, float]  # by stage; training's is for all of `train.sweeps`, and it usually stops sooner
    store_bytes: int
    index_bytes: int  # a part of those
    index_memory: int  # the part of that which every query goes through, and which should fit in memory


def plan(
    sources: Sequence[str], exclude: Sequence[str], settings: Settings, count: int, progress: Progress
) -> Estimate:
    inputs = [each for each in list_inputs(sources, settings.source, exclude=exclude).inputs.values() if each.file.size]
    sample = [pair for kind in ("video", "image") for pair in _sample([i for i in inputs if i.kind == kind], count)]
    totals = defaultdict[str, float](float)
    rows: list[dict[str, Any]] = []
    with progress.task("plan", len(sample), "inputs") as advance:
        for source, weight in sample:
            try:
                found, figures = _extracted(source, settings, warm_up=not rows)
            except (BadInputError, UnavailableError) as error:
                progress.note(f"{source.file.uri}: {error}")
            else:
                rows += sorted(found, key=lambda row: not row["moving"])[:_TRAINED]
                for name, figure in figures.items():
                    totals[name] += weight * figure
            advance(1)
    if not rows:
        raise FlobjectError("no input of the sample was usable; mend or --exclude them, or raise --sample")

    with one_thread():
        each = _costs_a_frame([rows[n] for n in np.random.default_rng(0).permutation(len(rows))], settings)
    frames = totals["frames"]
    pairs = min(totals["moving"], settings.train.most_pairs(settings.features.feature_set) or np.inf)
    index_bytes, code_bytes = bytes_a_frame(round(frames), int(each["size"]), settings.index.type)
    seconds = {"extract": totals["seconds"], "features": frames * each["features"], "train": pairs * each["train"]}
    return Estimate(
        videos=sum(source.kind == "video" for source in inputs),
        images=sum(source.kind == "image" for source in inputs),
        source_bytes=sum(source.file.size for source in inputs),
        sampled=len(sample),
        video_hours=round(totals["duration"] / 3600, 4),
        frames=round(frames),
        core_hours={stage: round(value / 3600, 5) for stage, value in seconds.items()},
        store_bytes=round(totals["bytes"] + frames * (each["bytes"] + index_bytes) + pairs * each["trained bytes"]),
        index_bytes=round(frames * index_bytes),
        index_memory=round(frames * code_bytes),
    )


def _sample(inputs: list[Input], count: int) -> list[tuple[Input, float]]:
    """Some inputs, and how many like it each stands for. Large files hold most of the work, so they are likelier."""
    if len(inputs) <= count:
        return [(source, 1.0) for source in inputs]
    inputs = sorted(inputs, key=lambda source: (source.file.size, source.file.uri))
    # Length does not quite follow size, and small files must not be left out, so chances go by its root.
    chances = np.sqrt([source.file.size for source in inputs])
    step = chances.sum() / count
    drawn = Counter(np.searchsorted(np.cumsum(chances), (np.arange(count) + 0.5) * step).tolist())
    return [(inputs[number], times * step / chances[number]) for number, times in drawn.items()]


def _extracted(source: Input, settings: Settings, *, warm_up: bool) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """The rows of its middle piece, and the figures of the whole input."""
    decoder = shared_decoder(settings.faults.stall_seconds)
    if warm_up:
        blank = jpeg.encode(np.zeros((64, 64, 3), np.uint8), 90)
        decoder.still([Readable(len(blank), lambda start, stop: blank[start:stop])] * 2, settings.extract)
    key_frames_only = settings.extract.frames == "key" and source.kind == "video"
    files = [readable(Blocks(file, settings.source), key_frames_only) for file in source.files]
    started, pieces, duration = time.perf_counter(), 1.0, 0.0
    if kind_by_content(source, Blocks(source.file, settings.source).open()) == "image":
        rows = decoder.still(files, settings.extract).rows
    else:
        every = decoder.survey(files[0])
        piece = every[(len(every) - 1) // 2]
        rows = decoder.piece(files[0], piece, settings.extract).rows
        duration = max((row["shot_end"] for row in rows), default=0) - piece.span[0]
        pieces = max(piece.last_time / PIECE_SECONDS, 1)
    figures = {
        "seconds": time.perf_counter() - started,
        "duration": max(duration, 0),
        "frames": len(rows),
        "moving": sum(row["moving"] for row in rows),
        "bytes": len(tables.encoded(tables.table_of(rows, tables.FRAMES))) - _empty_size(tables.FRAMES),
    }
    return rows, {name: pieces * figure for name, figure in figures.items()}


def _costs_a_frame(rows: list[dict[str, Any]], settings: Settings) -> dict[str, float]:
    """Return the seconds and bytes that every frame takes, and those that a pair which is trained on adds."""
    rows, features = sorted(rows, key=lambda row: not row["moving"])[:_DESCRIBED], settings.features
    pictures = [jpeg.decode(row["image"]) for row in rows]
    vocabulary = vocabulary_of([(0, patches_of(pictures[0][::-1].copy(), settings))], 1, features)

    def scene_of(picture: np.ndarray) -> np.ndarray:
        if features.feature_set.has_tokens:
            return tokens_of(picture, settings, features.scene_patches).scene()
        return gist(picture)

    def measured(encode: Callable[[np.ndarray], np.ndarray]) -> tuple[list[np.ndarray], float, float]:
        encode(pictures[0][:, ::-1].copy())
        started, arrays = time.perf_counter(), list(map(encode, pictures))
        seconds, table = time.perf_counter() - started, pa.table({"array": list(map(np.ravel, arrays))})
        return arrays, seconds / len(rows), (len(tables.encoded(table)) - _empty_size(table.schema)) / len(rows)

    scenes, seconds, size = measured(scene_of)
    words, word_seconds, word_size = measured(lambda picture: vocabulary.words(patches_of(picture, settings)))
    if features.feature_set.has_tokens:
        grids = [
            b"".join(part.tobytes() for part in tokens_of(each, settings) if part is not None) for each in pictures
        ]
        kept = len(tables.encoded(pa.table({"grid": grids}))) / len(rows)
        costs = {"features": seconds, "bytes": size, "train": word_seconds, "trained bytes": kept}
    else:
        costs = {"features": seconds + word_seconds, "bytes": size + word_size, "train": 0, "trained bytes": 0}
    images = words * _TRAINED
    flow = [row.get(settings.train.flow_column) for row in rows] * _TRAINED
    for sweeps in (1, _SWEEPS):  # the first loads the kernel
        started = time.perf_counter()
        fit_flda(images, flow, priors_of(settings.train), sweeps=sweeps)
    costs["train"] += (time.perf_counter() - started) / len(images) / _SWEEPS * settings.train.sweeps
    return costs | {"size": len(scenes[0])}


def _empty_size(schema: Any) -> int:
    return len(tables.encoded(schema.empty_table()))
