"""The report's pictures."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from flobject_scale.encoders.descriptors import learned_patches
from flobject_scale.encoders.token_cache import SAMPLED, TokenCache, token_files
from flobject_scale.flda.model import Model
from flobject_scale.flda.stills import responsibilities
from flobject_scale.media import jpeg
from flobject_scale.media.drawing import flow_colours, objects_overlay
from flobject_scale.media.framing import Framing
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import source_id_of, time_of
from flobject_scale.vision import CELL
from flobject_scale.vision.picture import Box, resized, scaled
from flobject_scale.vision.tokens import Tokens

_CANDIDATE_SHARDS, _GROUPS, _FRAMES = 32, 24, 96  # read from a store of any size
_PATCHES, _PATCH_SIDE = 12, 48
_PANEL_SIDE = 400
_COLUMNS = ("frame_id", "time", "blank", "moving", "flow", "motion", "image")


class Frame(NamedTuple):
    source: str
    time: float | None
    picture: np.ndarray
    flow: np.ndarray | None  # like the next two, on the grid
    motion: np.ndarray | None
    words: np.ndarray | None  # None unless they are the model's
    tokens: Tokens | None = None


def some_frames(catalogue: Catalogue, words_key: str) -> list[Frame]:
    """Return frames from all over the store, with independent motion wherever there is some."""
    folder, step = catalogue.folder, max((catalogue.state.serial or 0) // _CANDIDATE_SHARDS, 1)
    shards = [shard for shard in catalogue.shards_at(range(0, catalogue.state.serial or 0, step)) if shard.usable]
    shards = spread([shard for shard in shards if shard.moving] or shards, _GROUPS)
    groups = spread([(s, group) for s in shards for group in range(-(-s.frames // tables.ROW_GROUP))], _GROUPS)
    rows = []
    for shard, group in groups:
        table = tables.read_group(folder, shard.file, group, _COLUMNS)
        moving, usable = (np.flatnonzero(each) for each in (table["moving"].to_numpy(), ~table["blank"].to_numpy()))
        if features := shard.features.get(words_key):
            table = table.append_column("words", tables.read_group(folder, features, group, ["words"])[0])
        rows += table.take(
            np.array(spread((moving if len(moving) else usable).tolist(), _FRAMES // len(groups)), int)
        ).to_pylist()
    return _frames(catalogue, rows)


def trained_frames(catalogue: Catalogue, analyzer: Analyzer) -> list[Frame]:
    """Return frames whose tokens the store has kept, so that the report need not run the model."""
    files = spread(token_files(catalogue.state, analyzer.settings.features, SAMPLED), _GROUPS)
    cache = TokenCache(catalogue.folder, files)
    hashes = dict(
        spread(sorted((place.frame_id, key) for key, place in cache.places.items() if place.frame_id), _FRAMES // 2)
    )
    known = catalogue.sources.get_many(map(source_id_of, hashes))
    ids = [key for key in hashes if (source := known.get(source_id_of(key))) and source.serial_at(time_of(key)) >= 0]
    rows = catalogue.frames(ids, _COLUMNS)
    rows = [row for row in rows if row["moving"]] or rows
    return [
        frame._replace(
            words=analyzer.vocabulary.words(learned_patches(tokens, *frame.picture.shape[:2])), tokens=tokens
        )
        for frame, tokens in zip(
            _frames(catalogue, rows), (cache[hashes[row["frame_id"]]] for row in rows), strict=True
        )
    ]


def _frames(catalogue: Catalogue, rows: list[dict[str, Any]]) -> list[Frame]:
    names, frames = catalogue.current_names(source_id_of(row["frame_id"]) for row in rows), []
    for row in rows:
        picture = jpeg.decode(row["image"])
        grid = len(picture) // CELL, picture.shape[1] // CELL
        flow, motion = (np.float32(row[name]).reshape(*grid, 2) if row[name] else None for name in ("flow", "motion"))
        words = np.reshape(row["words"], grid) if "words" in row else None
        frames.append(Frame(names[source_id_of(row["frame_id"])], row["time"], picture, flow, motion, words))
    return frames


def typical_patches(frames: list[Frame], model: Model) -> list[np.ndarray]:
    """Return for each topic a strip of patches, one from a frame, whose words are common in it and rare elsewhere."""
    merits = responsibilities(model.word_counts.sum(axis=0) + model.priors.alpha, model.topics) ** 4 * model.topics**0.5
    margin, strips = _PATCH_SIDE // CELL // 2, []
    described = [(frame, frame.words[margin:-margin, margin:-margin]) for frame in frames if frame.words is not None]
    for merit in merits:
        patches, merit = list[np.ndarray](), merit.copy()
        left = [(frame, words) for frame, words in described if words.size]
        uses = dict.fromkeys((frame.source for frame, _ in left), 0)
        while left and len(patches) < _PATCHES:
            frame, words = left.pop(int(np.argmax([merit[w].max() * 0.5 ** uses[f.source] for f, w in left])))
            row, column = np.unravel_index(merit[words].argmax(), words.shape)
            top, start = (CELL * int(place) + CELL // 2 for place in (row, column))
            patches.append(
                np.pad(frame.picture[top : top + _PATCH_SIDE, start : start + _PATCH_SIDE], ((0, 0), (0, 2), (0, 0)))
            )
            merit[words[row, column]] *= 0.5
            uses[frame.source] += 1
        strips += [np.hstack(patches)[:, :-2]] if patches else []
    return strips


def panels(frame: Frame, analyzer: Analyzer | None) -> dict[str, np.ndarray]:
    picture = scaled(frame.picture, min(_PANEL_SIDE / max(frame.picture.shape[:2]), 1))
    found = {"frame": picture}
    for name, field in (("flow", frame.flow), ("independent motion", frame.motion)):
        if field is not None:
            found[name] = flow_colours(resized(field, picture.shape[1], len(picture), cv2.INTER_LINEAR))
    if analyzer and frame.words is not None:
        analysis = analyzer.interpret(
            analyzer.describe(frame.picture, frame.tokens), Framing(frame.picture.shape, Box())
        )
        found["objects"] = resized(objects_overlay(frame.picture, analysis), picture.shape[1], len(picture))
    return found


def showcase(frames: list[Frame], count: int) -> list[Frame]:
    """Return some of the frames, from as many sources as possible."""
    by_source: dict[str, list[Frame]] = {}
    for frame in frames:
        by_source.setdefault(frame.source, []).append(frame)
    each = -(-count // max(len(by_source), 1))
    return spread([frame for _, own in sorted(by_source.items()) for frame in spread(own, each)], count)


def spread(items: list, count: int) -> list:
    """Return that many of the items, evenly spaced."""
    count = min(count, len(items))
    return [items[(2 * number + 1) * len(items) // (2 * count)] for number in range(count)]
