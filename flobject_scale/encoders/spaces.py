"""The spaces that pictures are searched in. A picture is described by a cell, and its vector follows from that."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from flobject_scale.encoders.feature_sets import patches_of, tokens_of
from flobject_scale.errors import UsageError
from flobject_scale.media import jpeg
from flobject_scale.names import DEFAULT_MODEL, SEARCH_KINDS
from flobject_scale.settings import Features, Settings
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.log import State
from flobject_scale.vision.words import Vocabulary

if TYPE_CHECKING:
    from flobject_scale.flda.model import Model

TEXTONS = "index/textons"  # the folder of the dense SIFT words
_SKETCH = 512


@dataclass(frozen=True)
class Space(ABC):
    folder: Folder
    by: str

    bound: ClassVar[float | None] = 0.4  # of a vector's coordinates, where that lets one byte hold each
    rescores: ClassVar[bool] = False  # whether the index keeps the cells, for `similarity` to refine its order

    @property
    @abstractmethod
    def recipe(self) -> str: ...

    @abstractmethod
    def cell(self, picture: np.ndarray, settings: Settings) -> np.ndarray: ...

    @abstractmethod
    def stored_cells(self, frames: File, features: File, rows: np.ndarray) -> Iterator[list[np.ndarray]]:
        """Those of some frames, a few at a time."""

    @abstractmethod
    def vectors(self, cells: Sequence[np.ndarray]) -> np.ndarray:
        """(n, d) float32, in which Euclidean distance is what counts."""

    def can_use(self, features: File) -> bool:
        return True

    def similarity(self, query: np.ndarray, cells: Sequence[np.ndarray]) -> list[float]:
        raise TypeError(f"an index by {self.by} keeps no cells")

    def _column(self, features: File, name: str, rows: np.ndarray) -> Iterator[list[np.ndarray]]:
        return (tables.arrays_in(group[name]) for group in tables.read_rows(self.folder, features, [name], rows))


@dataclass(frozen=True)
class _Gist(Space):
    bound = None

    @property
    def recipe(self) -> str:
        return self.by

    def cell(self, picture: np.ndarray, settings: Settings) -> np.ndarray:
        from flobject_scale.vision.gist import gist

        return gist(picture)

    def stored_cells(self, frames: File, features: File, rows: np.ndarray) -> Iterator[list[np.ndarray]]:
        return self._column(features, "gist", rows)

    def vectors(self, cells: Sequence[np.ndarray]) -> np.ndarray:
        from flobject_scale.vision.gist import scene_vectors

        return scene_vectors(np.stack(cells))


@dataclass(frozen=True)
class _Learned(Space):
    vocabulary: File
    weights: str

    bound = None

    @property
    def recipe(self) -> str:
        return f"{self.by}-{self.weights}"

    def can_use(self, features: File) -> bool:
        return features.recipe == feature_id(self.vocabulary)

    def cell(self, picture: np.ndarray, settings: Settings) -> np.ndarray:
        return tokens_of(picture, settings).scene()

    def stored_cells(self, frames: File, features: File, rows: np.ndarray) -> Iterator[list[np.ndarray]]:
        return self._column(features, "learned", rows)

    def vectors(self, cells: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(cells)


@dataclass(frozen=True)
class _Words(Space):
    """The histogram of words and, with a model, each topic's part of it."""

    vocabulary: File
    model: File | None = None

    @property
    def recipe(self) -> str:
        return f"{self.by}-{(self.model or self.vocabulary).sha256[:16]}"

    def can_use(self, features: File) -> bool:
        return features.recipe == feature_id(self.vocabulary)

    def cell(self, picture: np.ndarray, settings: Settings) -> np.ndarray:
        return load_vocabulary(self.folder, self.vocabulary).words(patches_of(picture, settings))

    def stored_cells(self, frames: File, features: File, rows: np.ndarray) -> Iterator[list[np.ndarray]]:
        return self._column(features, "words", rows)

    def vectors(self, cells: Sequence[np.ndarray]) -> np.ndarray:
        from flobject_scale.flda.descriptors import topic_histograms, word_histogram

        if self.model:
            blocks = topic_histograms(cells, _load_model(self.folder, self.model))
        else:
            blocks = word_histogram(cells, self.vocabulary.counts["words"])
        # A topic that is absent still has a few tokens' worth of noise, which must not be scaled up to a whole block.
        return _sketched((blocks / (blocks.sum(axis=2, keepdims=True) + 10)).reshape(len(cells), -1))


@dataclass(frozen=True)
class _SiftPyramid(Space):
    textons: File

    rescores = True

    @property
    def recipe(self) -> str:
        return f"{self.by}-{self.textons.sha256[:16]}"

    def cell(self, picture: np.ndarray, settings: Settings | None = None) -> np.ndarray:
        from flobject_scale.vision.siftflow.textons import texton_descriptors

        return load_vocabulary(self.folder, self.textons).words(texton_descriptors(picture)).ravel()

    def stored_cells(self, frames: File, features: File, rows: np.ndarray) -> Iterator[list[np.ndarray]]:
        for group in tables.read_rows(self.folder, frames, ["image"], rows):
            yield [self.cell(jpeg.decode(image)) for image in group["image"].to_pylist()]

    def vectors(self, cells: Sequence[np.ndarray]) -> np.ndarray:
        from flobject_scale.vision.siftflow.textons import pyramid_histogram

        return _sketched(np.array([pyramid_histogram(cell) for cell in cells]))

    def similarity(self, query: np.ndarray, cells: Sequence[np.ndarray]) -> list[float]:
        from flobject_scale.vision.siftflow.textons import pyramid_histogram

        wanted = pyramid_histogram(query)
        return [float(np.minimum(wanted, pyramid_histogram(cell)).sum()) for cell in cells]


def current_space(folder: Folder, state: State, by: str) -> Space | None:
    """None while the store lacks what that kind of search is built on."""
    features = Settings.of(state.settings).features
    vocabulary, model = current_vocabulary(state, features), state.newest(f"models/{DEFAULT_MODEL}")
    match by:
        case "gist":
            return _Gist(folder, by)
        case "learned":
            return _Learned(folder, by, vocabulary, features.weights) if vocabulary and features.is_learned else None
        case "words":
            return _Words(folder, by, vocabulary) if vocabulary else None
        case "flda":
            fits = vocabulary and model and model.recipe.startswith(feature_id(vocabulary))
            return _Words(folder, by, vocabulary, model) if vocabulary and fits else None
        case "sift-pyramid":
            return _SiftPyramid(folder, by, textons) if (textons := state.newest(TEXTONS)) else None
    raise UsageError(f"cannot search by {by!r}; choose from {', '.join(SEARCH_KINDS)}")


def current_vocabulary(state: State, features: Features) -> File | None:
    """None too while a change of the features' settings is unfinished."""
    vocabulary = state.newest("vocabulary")
    return vocabulary if vocabulary and vocabulary.recipe.startswith(features.fingerprint()) else None


def feature_id(vocabulary: File) -> str:
    return f"{vocabulary.notes['set']}-{vocabulary.sha256[:16]}"


@lru_cache(maxsize=2)
def load_vocabulary(folder: Folder, file: File) -> Vocabulary:
    return Vocabulary(**tables.unpacked(folder.fetch(file)))


@lru_cache(maxsize=1)
def _load_model(folder: Folder, file: File) -> "Model":
    from flobject_scale.flda.model import Model

    return Model.from_arrays(tables.unpacked(folder.fetch(file)))


def _sketched(histograms: np.ndarray) -> np.ndarray:
    """Roots, so that distance is Hellinger's, each added with a fixed sign to one of 512. That needs no training."""
    places, signs = _hashes(histograms.shape[1])
    roots = np.sqrt(histograms / histograms.sum(axis=1, keepdims=True))
    return np.array([np.bincount(places, root * signs, _SKETCH) for root in roots], np.float32)


@cache
def _hashes(size: int) -> tuple[np.ndarray, np.ndarray]:
    # An index outlives library versions, and numpy promises a stable stream only for a bit generator's raw output.
    bits = np.random.PCG64(0).random_raw(size)
    return np.argsort(bits) % _SKETCH, (bits & 1) * 2.0 - 1
