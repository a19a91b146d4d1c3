"""The report's pictures."""

import math
from collections import Counter, defaultdict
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
from flobject_scale.stages.work import evenly_spaced
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Shard, source_id_of, time_of
from flobject_scale.vision import CELL
from flobject_scale.vision.picture import Box, resized, within
from flobject_scale.vision.tokens import Tokens

# What is read from a store of any size, at most
_MOST_SHARDS = 32
_MOST_ROW_GROUPS = 24
_MOST_TOKEN_FILES = 24
_MOST_FRAMES = 96
_MOST_CACHED_FRAMES = _MOST_FRAMES // 2

_PATCHES_A_STRIP = 12
_PATCH_SIDE = 48  # pixels
_PATCH_GAP = 2  # pixels
_REUSE_PENALTY = 0.5  # for each patch in a strip that has the same word, or is from the same source
# For a topic's strip, it matters far more that a word is specific to the topic than that it is frequent there.
_SPECIFICITY_POWER = 4
_FREQUENCY_POWER = 0.5
_PANEL_SIDE = 400  # pixels
_COLUMNS = ("frame_id", "time", "blank", "moving", "flow", "motion", "image")


class SampledFrame(NamedTuple):
    """A stored frame that the report may show. Its arrays are on its grid of cells."""

    source: str
    time: float | None
    picture: np.ndarray
    flow: np.ndarray | None  # (rows, columns, 2)
    motion: np.ndarray | None  # (rows, columns, 2), apart from the camera's
    words: np.ndarray | None  # (rows, columns); None unless they are from the model's vocabulary
    tokens: Tokens | None = None


def sample_frames(catalogue: Catalogue, words_key: str) -> list[SampledFrame]:
    """Return frames from all over the store, preferring those with independent motion.

    They have their words if their shard has features under `words_key`.
    """
    row_groups = _sample_row_groups(catalogue)
    rows = []
    for shard, group in row_groups:
        table = tables.read_group(catalogue.folder, shard.file, group, _COLUMNS)
        if words_file := shard.features.get(words_key):
            table = table.append_column("words", tables.read_group(catalogue.folder, words_file, group, ["words"])[0])
        moving = np.flatnonzero(table["moving"].to_numpy()).tolist()
        usable = np.flatnonzero(~table["blank"].to_numpy()).tolist()
        chosen = evenly_spaced(moving or usable, _MOST_FRAMES // len(row_groups))
        rows += table.take(np.array(chosen, int)).to_pylist()
    return _decode_frames(catalogue, rows)


def _sample_row_groups(catalogue: Catalogue) -> list[tuple[Shard, int]]:
    """Return a few (shard, row group) pairs from all over the store, from shards with motion if there are any."""
    serial_count = catalogue.state.serial or 0
    step = max(serial_count // _MOST_SHARDS, 1)
    usable = [shard for shard in catalogue.shards_at(range(0, serial_count, step)) if shard.usable]
    moving = [shard for shard in usable if shard.moving]
    row_groups = []
    for shard in evenly_spaced(moving or usable, _MOST_ROW_GROUPS):
        row_groups += [(shard, group) for group in range(math.ceil(shard.frames / tables.ROW_GROUP))]
    return evenly_spaced(row_groups, _MOST_ROW_GROUPS)


def sample_cached_frames(catalogue: Catalogue, analyzer: Analyzer) -> list[SampledFrame]:
    """Return frames whose tokens the store kept in training, so that the report need not run the transformer.

    Tokens are the transformer's outputs for a frame's patches. Only moving frames are returned, if there are any.
    """
    training_files = token_files(catalogue.state, analyzer.settings.features, SAMPLED)
    cache = TokenCache(catalogue.folder, evenly_spaced(training_files, _MOST_TOKEN_FILES))
    hash_by_frame_id = {
        location.frame_id: content_hash
        for content_hash, location in cache.locations.items()
        if location.frame_id  # a file of tokens need not say which frames they are from
    }
    frame_ids = evenly_spaced(sorted(hash_by_frame_id), _MOST_CACHED_FRAMES)
    rows = catalogue.frames(_still_stored(catalogue, frame_ids), _COLUMNS)
    rows = [row for row in rows if row["moving"]] or rows
    frames = []
    for row, frame in zip(rows, _decode_frames(catalogue, rows), strict=True):
        tokens = cache[hash_by_frame_id[row["frame_id"]]]
        words = analyzer.vocabulary.words(learned_patches(tokens, *frame.picture.shape[:2]))
        frames.append(frame._replace(words=words, tokens=tokens))
    return frames


def _still_stored(catalogue: Catalogue, frame_ids: list[str]) -> list[str]:
    """Return those of the frame ids that have not been removed from the store."""
    sources = catalogue.sources.get_many(map(source_id_of, frame_ids))
    stored = []
    for frame_id in frame_ids:
        source = sources.get(source_id_of(frame_id))
        if source and source.serial_at(time_of(frame_id)) >= 0:  # some shard holds that time
            stored.append(frame_id)
    return stored


def _decode_frames(catalogue: Catalogue, rows: list[dict[str, Any]]) -> list[SampledFrame]:
    """Decode the rows' pictures, and give their flat arrays the shape of the grid."""
    names = catalogue.current_names(source_id_of(row["frame_id"]) for row in rows)
    frames = []
    for row in rows:
        picture = jpeg.decode(row["image"])
        grid = picture.shape[0] // CELL, picture.shape[1] // CELL
        flow = np.float32(row["flow"]).reshape(*grid, 2) if row["flow"] else None
        motion = np.float32(row["motion"]).reshape(*grid, 2) if row["motion"] else None
        words = np.reshape(row["words"], grid) if "words" in row else None
        frames.append(SampledFrame(names[source_id_of(row["frame_id"])], row["time"], picture, flow, motion, words))
    return frames


def typical_patches(frames: list[SampledFrame], model: Model) -> list[np.ndarray]:
    """Return a strip of patches for each topic, whose words are common in that topic and rare in the others."""
    topic_given_word = responsibilities(model.word_counts.sum(axis=0) + model.priors.alpha, model.topics)
    word_scores = topic_given_word**_SPECIFICITY_POWER * model.topics**_FREQUENCY_POWER  # (topics, words)
    margin = _PATCH_SIDE // CELL // 2  # cells at the edge, around which no whole patch fits
    inner_words = [(frame, frame.words[margin:-margin, margin:-margin]) for frame in frames if frame.words is not None]
    candidates = [(frame, words) for frame, words in inner_words if words.size]
    return [_strip_of(candidates, scores) for scores in word_scores] if candidates else []


def _strip_of(candidates: list[tuple[SampledFrame, np.ndarray]], word_scores: np.ndarray) -> np.ndarray:
    """Greedily pick the best-scoring patches, at most one from a frame, and return them side by side.

    Each candidate is a frame with its grid of visual words, less a margin. `word_scores` has a score for each word of
    the vocabulary. Words and sources count for less once used.
    """
    remaining = list(candidates)
    word_scores = word_scores.copy()
    source_uses = Counter[str]()
    patches: list[np.ndarray] = []
    while remaining and len(patches) < _PATCHES_A_STRIP:
        scores = [word_scores[words].max() * _REUSE_PENALTY ** source_uses[frame.source] for frame, words in remaining]
        frame, words = remaining.pop(int(np.argmax(scores)))
        row, column = np.unravel_index(word_scores[words].argmax(), words.shape)
        # `row` and `column` leave out a margin of half a patch. A patch that starts at them in the whole picture is
        # therefore centred on the chosen cell.
        top = CELL * int(row) + CELL // 2
        left = CELL * int(column) + CELL // 2
        patch = frame.picture[top : top + _PATCH_SIDE, left : left + _PATCH_SIDE]
        patches.append(np.pad(patch, ((0, 0), (0, _PATCH_GAP), (0, 0))))
        word_scores[words[row, column]] *= _REUSE_PENALTY
        source_uses[frame.source] += 1
    return np.hstack(patches)[:, :-_PATCH_GAP]


def panels(frame: SampledFrame, analyzer: Analyzer | None) -> dict[str, np.ndarray]:
    """Return a frame's pictures by caption: itself and, where known, its flow, independent motion and objects."""
    picture = within(frame.picture, _PANEL_SIDE)
    height, width = picture.shape[:2]
    pictures = {"frame": picture}
    for caption, field in (("flow", frame.flow), ("independent motion", frame.motion)):
        if field is not None:
            pictures[caption] = flow_colours(resized(field, width, height, cv2.INTER_LINEAR))
    if analyzer and frame.words is not None:
        description = analyzer.describe(frame.picture, frame.tokens)
        analysis = analyzer.interpret(description, Framing(frame.picture.shape, Box()))
        pictures["objects"] = resized(objects_overlay(frame.picture, analysis), width, height)
    return pictures


def varied_frames(frames: list[SampledFrame], count: int) -> list[SampledFrame]:
    """Return up to `count` of the frames, from as many sources as possible."""
    by_source = defaultdict[str, list[SampledFrame]](list)
    for frame in frames:
        by_source[frame.source].append(frame)
    count_a_source = math.ceil(count / max(len(by_source), 1))
    chosen = [frame for source in sorted(by_source) for frame in evenly_spaced(by_source[source], count_a_source)]
    return evenly_spaced(chosen, count)
