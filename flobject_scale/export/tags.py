"""Words for what clips show, from the vectors that the index by text has stored. No model is loaded."""

from collections import defaultdict
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from flobject_scale.encoders.base import serving_encoder
from flobject_scale.encoders.description import chance_of
from flobject_scale.encoders.lexicon import word_lists
from flobject_scale.encoders.text import Text
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import source_id_of

# The best of hundreds of words scores well by chance, so a tag needs far more than a search's hit.
_SURE_SCORE = 0.96


class _Representatives(NamedTuple):
    """The frames of one source that have a vector, in order of time."""

    times: np.ndarray
    parts: np.ndarray  # the start of each one's part of its shot
    margins: np.ndarray  # (frames, words)


class Tagger:
    """Gives a clip the thing and the scene of the lexicon that fit its frames best, where the fit is very good."""

    def __init__(self, catalogue: Catalogue, encoder: Text) -> None:
        self._catalogue = catalogue
        self._key = encoder.stored.recipe.key
        self._words = encoder.lexicon.words
        self._directions = encoder.lexicon.directions_of(set(self._words.tolist()))
        is_scene = np.isin(self._words, word_lists().scenes)
        self._kinds = [np.flatnonzero(~is_scene), np.flatnonzero(is_scene)]

    @classmethod
    def of(cls, catalogue: Catalogue, settings: Settings) -> Self | None:
        """Return a store's tagger, or None if it has no index by text."""
        encoder = serving_encoder(catalogue.folder, catalogue.state, settings, Text.name)
        return cls(catalogue, encoder) if isinstance(encoder, Text) else None

    def tags(self, clips: pa.Table) -> list[list[str] | None]:
        """Return each clip's tags, or None for one that the index has no frame for."""
        by_source = self._representatives(clips["source_id"].unique().to_pylist())
        tags: list[list[str] | None] = []
        for clip in clips.select(["source_id", "start", "end", "parts"]).to_pylist():
            frames = by_source.get(clip["source_id"])
            margins = _margins_for(clip, frames) if frames else np.empty(0)
            tags.append(self._sure_words(np.mean(margins, axis=0)) if len(margins) else None)
        return tags

    def _sure_words(self, margins: np.ndarray) -> list[str]:
        """Return the best word of each kind, if it fits well enough."""
        best = [words[margins[words].argmax()] for words in self._kinds if len(words)]
        return [str(self._words[word]) for word in best if chance_of(margins[word]) >= _SURE_SCORE]

    def _representatives(self, source_ids: list[str]) -> dict[str, _Representatives]:
        """Read the stored vectors of some sources, and score them against every word."""
        folder = self._catalogue.folder
        found = defaultdict[str, list[tuple[float, float, np.ndarray]]](list)
        for shard in self._catalogue.shards_of(self._catalogue.sources.get_many(source_ids).values()):
            if self._key not in shard.features:
                continue
            frames = tables.read_columns(folder, shard.file, ["frame_id", "time", "shot_start"])
            vectors = tables.read(folder, shard.features[self._key], [Text.name])[Text.name]  # in the frames' order
            is_wanted = tables.is_of(frames, pa.array(source_ids)) & vectors.is_valid().to_numpy()
            rows = frames.filter(is_wanted).to_pylist()
            for frame, vector in zip(rows, tables.arrays_in(vectors.filter(is_wanted)), strict=True):
                margins = self._directions @ vector
                found[source_id_of(frame["frame_id"])].append((frame["time"], frame["shot_start"], margins))
        return {
            source_id: _Representatives(*map(np.array, zip(*sorted(rows, key=lambda row: row[0]), strict=True)))
            for source_id, rows in found.items()
        }


def _margins_for(clip: dict, frames: _Representatives) -> np.ndarray:
    """Return the margins of the representatives in a clip or, if it has none, of the nearest one in its shot."""
    first, stop = np.searchsorted(frames.times, [clip["start"], clip["end"]])
    if first < stop:
        return frames.margins[first:stop]
    neighbours = range(max(first - 1, 0), min(first + 1, len(frames.times)))
    in_shot = [number for number in neighbours if frames.parts[number] in (clip["parts"] or ())]
    middle = (clip["start"] + clip["end"]) / 2
    return frames.margins[sorted(in_shot, key=lambda number: abs(frames.times[number] - middle))[:1]]
