"""The built-in encoders: gist, DINOv2, visual words, their topics, and the pyramid of dense SIFT."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from flobject_scale.encoders.base import Encoder, register
from flobject_scale.encoders.batches import Batch
from flobject_scale.encoders.descriptors import patches_of
from flobject_scale.encoders.recipes import ModelRecipe, VocabularyRecipe
from flobject_scale.names import DEFAULT_MODEL
from flobject_scale.settings import Features
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.log import Recipe, State
from flobject_scale.vision.words import Vocabulary

if TYPE_CHECKING:
    from flobject_scale.flda.model import Model

TEXTONS = "index/textons"  # the folder of the dense SIFT words
_SKETCH = 512  # dimensions, to which histograms are reduced
_NOISE_TOKENS = 10  # added to a histogram's total before it is normalised


@register
class Gist(Encoder):
    name = "gist"

    def encode(self, pictures: Batch) -> list[np.ndarray]:
        from flobject_scale.vision.gist import gist

        return [gist(picture) for picture in pictures]

    def vectors(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        from flobject_scale.vision.gist import scene_vectors

        return scene_vectors(np.stack(arrays))


@register
class Learned(Encoder):
    """DINOv2's scene vector: the class token and the mean patch."""

    name = "learned"
    skips_unchanged = True

    @classmethod
    def current_recipe(cls, state: State, features: Features) -> Recipe | None:
        settings = _recipe_settings(features, "weights", "model", "scene_patches")
        return Recipe(encoder=cls.name, version=cls.version, settings=settings) if features.weights else None

    def encode(self, pictures: Batch) -> list[np.ndarray]:
        return pictures.scenes(self.settings)


@register
class Words(Encoder):
    """The nearest word to each patch, compared by their histogram."""

    name = "words"
    needs = ("vocabulary",)

    @classmethod
    def current_recipe(cls, state: State, features: Features) -> Recipe | None:
        if not (vocabulary := current_vocabulary(state, features)):
            return None
        settings = _recipe_settings(features, "set", *features.feature_set.descriptor_settings)
        return Recipe(encoder=cls.name, version=cls.version, settings=settings, files=(vocabulary,))

    def encode(self, pictures: Batch) -> list[np.ndarray]:
        """Return a grid of word numbers for each picture."""
        vocabulary = load_vocabulary(self.folder, self.recipe.files[0])
        with_tokens = zip(pictures, pictures.tokens_if_used(self.settings), strict=True)
        return [vocabulary.words(patches_of(picture, self.settings, tokens)) for picture, tokens in with_tokens]

    def vectors(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Return (n, 512) vectors of word grids: their histograms, each normalised, joined and then sketched."""
        blocks = self._histograms(arrays)
        # A topic that is absent still has a few tokens' worth of noise, which must not be scaled up to a whole block.
        return _count_sketch((blocks / (blocks.sum(axis=2, keepdims=True) + _NOISE_TOKENS)).reshape(len(arrays), -1))

    def _histograms(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Return the (n, 1, words) counts of each picture's words."""
        from flobject_scale.flda.descriptors import word_histogram

        return word_histogram(arrays, self.recipe.files[0].counts["words"])


@register
class Topics(Words):
    """The same words, compared by their histogram and each topic's part of it."""

    name = "flda"
    needs = ("model",)

    @classmethod
    def current_recipe(cls, state: State, features: Features) -> Recipe | None:
        """Return the words' recipe with the default model added, or None unless that was trained on those words."""
        words = super().current_recipe(state, features)
        model = model_file(state, features)
        if not (words and model and ModelRecipe.of(model).uses(words.files[0])):
            return None
        return Recipe(encoder=cls.name, version=cls.version, settings=words.settings, files=(*words.files, model))

    @property
    def stored(self) -> Encoder:
        """The encoder of words. Topics are inferred from its files, and have none of their own."""
        vocabulary = self.recipe.files[0]
        recipe = Recipe(encoder=Words.name, version=Words.version, settings=self.recipe.settings, files=(vocabulary,))
        return Words(self.folder, recipe, self.settings)

    def _histograms(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Return (n, topics + 1, words): each picture's counts of words, and then each topic's part of them."""
        from flobject_scale.flda.descriptors import topic_histograms

        return topic_histograms(arrays, _load_model(self.folder, self.recipe.files[1]))


@register
class SiftPyramid(Encoder):
    """Words of dense SIFT, compared by the intersection of their spatial pyramids."""

    name = "sift-pyramid"
    needs = ("textons",)
    rescores = True

    @classmethod
    def current_recipe(cls, state: State, features: Features) -> Recipe | None:
        textons = state.newest(TEXTONS)
        return Recipe(encoder=cls.name, version=cls.version, files=(textons,)) if textons else None

    def encode(self, pictures: Batch) -> list[np.ndarray]:
        from flobject_scale.vision.textons import texton_descriptors

        textons = load_vocabulary(self.folder, self.recipe.files[0])
        return [textons.words(texton_descriptors(picture)) for picture in pictures]

    def vectors(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        from flobject_scale.vision.textons import pyramid_histogram

        return _count_sketch(np.array([pyramid_histogram(words) for words in arrays]))

    def similarity(self, query: np.ndarray, arrays: Sequence[np.ndarray]) -> list[float]:
        """Return the histogram intersection of the query's spatial pyramid with that of each grid of words."""
        from flobject_scale.vision.textons import pyramid_histogram

        wanted = pyramid_histogram(query)
        return [float(np.minimum(wanted, pyramid_histogram(words)).sum()) for words in arrays]


def current_vocabulary(state: State, features: Features) -> File | None:
    """Return the vocabulary of these settings. A store keeps one for each feature set that it has had."""
    wanted = VocabularyRecipe.current(features)
    return next((file for file in state.of_kind("vocabulary") if VocabularyRecipe.of(file).has_setup_of(wanted)), None)


def model_file(state: State, features: Features, name: str = DEFAULT_MODEL) -> File | None:
    """Return the model of that name on this feature set, or failing that on the other."""
    files = state.of_kind(f"models/{name}")
    return max(files, key=lambda file: ModelRecipe.of(file).feature_set == features.set, default=None)


@lru_cache(maxsize=2)
def load_vocabulary(folder: Folder, file: File) -> Vocabulary:
    return Vocabulary(**tables.unpacked(folder.fetch(file)))


@lru_cache(maxsize=1)
def _load_model(folder: Folder, file: File) -> "Model":
    from flobject_scale.flda.model import Model

    return Model.from_arrays(tables.unpacked(folder.fetch(file)))


def _recipe_settings(features: Features, *names: str) -> dict[str, Any]:
    """Return some of the feature settings by their full names, as a recipe records them."""
    return {f"features.{name}": getattr(features, name) for name in names}


def _count_sketch(histograms: np.ndarray) -> np.ndarray:
    """Reduce (n, bins) histograms to (n, 512) vectors whose Euclidean distance is about Hellinger's.

    Each bin's square root is added, with a fixed sign, to a fixed coordinate.
    """
    coordinates, signs = _hashes(histograms.shape[1])
    roots = np.sqrt(histograms / histograms.sum(axis=1, keepdims=True))
    return np.array([np.bincount(coordinates, root * signs, _SKETCH) for root in roots], np.float32)


@cache
def _hashes(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the count sketch's coordinate and sign for each of `size` bins."""
    # An index outlives library versions, and numpy promises a stable stream only for a bit generator's raw output.
    bits = np.random.PCG64(0).random_raw(size)
    return np.argsort(bits) % _SKETCH, (bits & 1) * 2.0 - 1
