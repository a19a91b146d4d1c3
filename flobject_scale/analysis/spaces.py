"""The spaces that pictures are searched in. In each, Euclidean distance is what counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from flobject_scale.errors import UsageError
from flobject_scale.settings import DEFAULT_MODEL, SEARCH_KINDS, Settings
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.log import State
from flobject_scale.vision.words import Vocabulary

_SKETCH = 512


@dataclass(frozen=True)
class Space:
    by: str
    vocabulary: File | None = None
    model: File | None = None

    @classmethod
    def current(cls, by: str, state: State) -> "Space | None":
        """None while the store lacks what that kind of search is built on."""
        if by not in SEARCH_KINDS:
            raise UsageError(f"cannot search by {by!r}; choose from {', '.join(SEARCH_KINDS)}")
        vocabulary, model = state.newest("vocabulary"), state.newest(f"models/{DEFAULT_MODEL}")
        if by == "gist":
            return cls(by)
        if by == "words":
            return cls(by, vocabulary) if vocabulary else None
        return (
            cls(by, vocabulary, model)
            if vocabulary and model and model.recipe.startswith(feature_id(vocabulary))
            else None
        )

    @property
    def recipe(self) -> str:
        basis = self.model or self.vocabulary
        return f"{self.by}-{basis.sha256[:16]}" if basis else self.by

    @property
    def column(self) -> str:
        """Of the features table."""
        return "gist" if self.by == "gist" else "words"

    @property
    def bound(self) -> float | None:
        """The range that a coordinate stays within, where that is known beforehand and so one byte can hold it."""
        return None if self.by == "gist" else 0.4

    def can_use(self, features: File) -> bool:
        return self.vocabulary is None or features.recipe == feature_id(self.vocabulary)

    def of_features(self, folder: Folder, cells: Sequence[np.ndarray]) -> np.ndarray:
        """(n, d) float32, from n cells of `column`."""
        if self.vocabulary is None:
            from flobject_scale.vision.gist import scene_vectors

            return scene_vectors(np.stack(cells))
        blocks = _histograms(folder, self.vocabulary, self.model)(cells)
        # Roots of shares, so that distance is Hellinger's. A topic that is absent has a few tokens' worth of noise.
        roots = np.sqrt(blocks / (blocks.sum(axis=2, keepdims=True) + 10)).reshape(len(cells), -1)
        return _sketched(roots / np.linalg.norm(roots, axis=1, keepdims=True))

    def of_picture(self, folder: Folder, picture: np.ndarray, settings: Settings) -> np.ndarray:
        if self.vocabulary is None:
            from flobject_scale.vision.gist import gist

            cell = gist(picture)
        else:
            from flobject_scale.vision.patches import patch_descriptors

            cell = load_vocabulary(folder, self.vocabulary).words(patch_descriptors(picture, settings.features.patches))
        return self.of_features(folder, [cell])[0]


def feature_id(vocabulary: File) -> str:
    return f"classic-{vocabulary.sha256[:16]}"


@lru_cache(maxsize=2)
def load_vocabulary(folder: Folder, file: File) -> Vocabulary:
    return Vocabulary(**tables.unpacked(folder.fetch(file)))


@lru_cache(maxsize=2)
def _histograms(folder: Folder, vocabulary: File, model: File | None) -> Callable[[Sequence[np.ndarray]], np.ndarray]:
    from flobject_scale.flda.descriptors import topic_histograms, word_histogram
    from flobject_scale.flda.model import Model

    if model is None:
        return lambda words: word_histogram(words, vocabulary.counts["words"])
    trained = Model.from_arrays(tables.unpacked(folder.fetch(model)))
    return lambda words: topic_histograms(words, trained)


def _sketched(vectors: np.ndarray) -> np.ndarray:
    """Each coordinate is added, with a fixed sign, to one of 512. That keeps distances, and needs no training."""
    places, signs = _hashes(vectors.shape[1])
    return np.array([np.bincount(places, vector * signs, _SKETCH) for vector in vectors], np.float32)


@cache
def _hashes(size: int) -> tuple[np.ndarray, np.ndarray]:
    # An index outlives library versions, and numpy promises a stable stream only for a bit generator's raw output.
    bits = np.random.PCG64(0).random_raw(size)
    return np.argsort(bits) % _SKETCH, (bits & 1) * 2.0 - 1
