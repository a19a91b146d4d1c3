"""The report's pictures."""

from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.flda.model import Model
from flobject_scale.flda.stills import responsibilities
from flobject_scale.media import jpeg
from flobject_scale.media.drawing import flow_colours, objectness_overlay
from flobject_scale.media.framing import Framing
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.store import tables
from flobject_scale.store.folder import Folder
from flobject_scale.store.log import State
from flobject_scale.vision import CELL
from flobject_scale.vision.picture import Box, resized, scaled

_GROUPS, _FRAMES = 24, 96  # read from a store of any size
_PATCHES, _PATCH_SIDE = 12, 48
_PANEL_SIDE = 400


class Frame(NamedTuple):
    source: str
    time: float | None
    picture: np.ndarray
    flow: np.ndarray | None  # like the next two, on the grid
    motion: np.ndarray | None
    words: np.ndarray | None  # None unless they are the model's


def some_frames(folder: Folder, state: State, feature_id: str) -> list[Frame]:
    """Spread over the store, and with independent motion wherever there is some."""
    features = {file.inputs[0]: file for file in state.of_kind("features") if file.recipe == feature_id}
    shards = [shard for shard in state.of_kind("frames") if shard.counts["usable"]]
    shards = _spread([shard for shard in shards if shard.counts["moving"]] or shards, _GROUPS)
    groups = _spread(
        [(s, group) for s in shards for group in range(-(-s.counts["frames"] // tables.ROW_GROUP))], _GROUPS
    )
    frames = []
    for shard, group in groups:
        table = tables.read_group(
            folder, shard, group, ["source", "time", "blank", "moving", "flow", "motion", "image"]
        )
        moving, usable = (np.flatnonzero(each) for each in (table["moving"].to_numpy(), ~table["blank"].to_numpy()))
        rows = _spread((moving if len(moving) else usable).tolist(), _FRAMES // len(groups))
        words = tables.read_group(folder, features[shard.path], group, ["words"])[0] if shard.path in features else None
        for number in rows:
            row = table.slice(number, 1).to_pylist()[0]
            picture = jpeg.decode(row["image"])
            grid = len(picture) // CELL, picture.shape[1] // CELL
            flow, motion = (
                np.float32(row[name]).reshape(*grid, 2) if row[name] else None for name in ("flow", "motion")
            )
            own = None if words is None else words[number].values.to_numpy().reshape(grid)
            frames.append(Frame(row["source"], row["time"], picture, flow, motion, own))
    return frames


def typical_patches(frames: list[Frame], model: Model) -> list[np.ndarray]:
    """For each topic, a strip of patches whose words are both common in it and rare elsewhere. One from a frame."""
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
        analysis = analyzer.interpret(frame.words, frame.picture, Framing(frame.picture.shape, Box()))
        found["objectness"] = resized(objectness_overlay(frame.picture, analysis), picture.shape[1], len(picture))
    return found


def showcase(frames: list[Frame], count: int) -> list[Frame]:
    """From as many sources as there are."""
    by_source: dict[str, list[Frame]] = {}
    for frame in frames:
        by_source.setdefault(frame.source, []).append(frame)
    each = -(-count // max(len(by_source), 1))
    return _spread([frame for _, own in sorted(by_source.items()) for frame in _spread(own, each)], count)


def _spread(items: list, count: int) -> list:
    count = min(count, len(items))
    return [items[(2 * number + 1) * len(items) // (2 * count)] for number in range(count)]
