"""The encoder that puts pictures and descriptions into one space, and the lexicon that its scores are measured by."""

import re
import tomllib
from collections.abc import Sequence
from functools import lru_cache
from importlib import resources
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flobject_scale.encoders.base import Encoder, register
from flobject_scale.encoders.batches import Batch
from flobject_scale.encoders.weights import SIGLIP, find_weights
from flobject_scale.errors import UsageError
from flobject_scale.settings import Features, Settings
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.log import Recipe, State
from flobject_scale.vision.tokens import unit

if TYPE_CHECKING:
    from flobject_scale.encoders.siglip import PictureTower, TextTower

LEXICON = "index/lexicon"
_MOST_WORDS_OF_A_NAME = 3
_DETERMINER = re.compile(r"(an?|the|some|one|two|three|four|five|many|several|\d+)\b", re.IGNORECASE)
_SLOPE, _EVEN = 0.58, 8.3  # of the log odds that a frame shows what is named, fitted to Pascal VOC and LabelMe Outdoor


class Lexicon(NamedTuple):
    """The vectors of some hundreds of everyday descriptions, those of things first."""

    things: np.ndarray  # their names
    vectors: np.ndarray
    scale: np.ndarray  # from the model's cosines to its logits

    def direction(self, vectors: np.ndarray) -> np.ndarray:
        """Return what a picture's vector is multiplied by for its margin: its logit, less its mean logit for these.

        Some pictures suit any text a little. Without that mean, no one threshold would tell whether something is there.
        """
        return (vectors - self.vectors.mean(axis=0)) * self.scale


def chance_of(margins: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(_SLOPE * (_EVEN - margins)))


@register
class Text(Encoder):
    name, needs, is_sparse = "text", ("lexicon",), True
    memory = 2 * 10**9  # to compile the model, once for each machine

    @classmethod
    def current_recipe(cls, state: State, features: Features) -> Recipe | None:
        settings = {"features.text_weights": features.text_weights, "features.text_model": features.text_model}
        lexicon = tuple(file for file in state.of_kind(LEXICON) if file.recipe == features.text_weights)
        return Recipe(encoder=cls.name, version=cls.version, settings=settings, files=lexicon) if lexicon else None

    @property
    def stored(self) -> Encoder:
        recipe = Recipe(encoder=self.name, version=self.version, settings=self.recipe.settings)
        return Text(self.folder, recipe, self.settings)

    @property
    def lexicon(self) -> Lexicon:
        return _lexicon(self.folder, self.recipe.files[0])

    @property
    def width(self) -> int:
        return self.lexicon.vectors.shape[1]

    def encode(self, pictures: Batch) -> list[np.ndarray]:
        return _picture_tower(*_model(self.settings)).vectors(pictures) if pictures else []

    def foreign_queries(self) -> np.ndarray:
        return unit(self.lexicon.direction(self.lexicon.vectors))

    def direction(self, text: str) -> np.ndarray:
        """Return the `Lexicon.direction` of a description."""
        return self.lexicon.direction(text_tower(self.settings).vector(prompt_for(text)))

    def best_name(self, pictures: Sequence[np.ndarray]) -> tuple[str, float]:
        """Return the thing in the lexicon that some pictures are most likely of, and how likely."""
        things, vectors, _ = self.lexicon
        margins = self.lexicon.direction(vectors[: len(things)]) @ np.mean(self.encode(Batch(pictures)), axis=0)
        return str(things[margins.argmax()]), float(chance_of(margins.max()))


def prompt_for(text: str) -> str:
    """Return a description as the model should read it. It learnt from captions, so a bare name becomes one."""
    if not re.search(r"[^\W_]", text):
        raise UsageError('there is no word in that text; describe what to look for, as in "a dog on a beach"')
    words = text.encode(errors="replace").decode().split()
    if len(words) <= _MOST_WORDS_OF_A_NAME:
        words = ["a photo of", *["a"] * (not _DETERMINER.match(words[0])), *words]
    return " ".join(words)


def lexicon_entries() -> tuple[list[str], list[str]]:
    """Return the names of things, and the other descriptions."""
    lists = tomllib.loads(resources.files(__package__).joinpath("lexicon.toml").read_text())
    things, scenes = ([item.strip() for item in lists[name].split(",")] for name in ("things", "scenes"))
    return things, scenes


def text_tower(settings: Settings) -> "TextTower":
    return _text_tower(*_model(settings))


def _model(settings: Settings) -> tuple[str, str, str]:
    return settings.features.text_model, settings.features.text_weights, settings.backbone.precision


@lru_cache(maxsize=1)
def _picture_tower(model: str, digest: str, precision: str) -> "PictureTower":
    from flobject_scale.encoders.siglip import PictureTower

    return PictureTower(find_weights(model, digest, SIGLIP), precision)


@lru_cache(maxsize=1)
def _text_tower(model: str, digest: str, precision: str) -> "TextTower":
    from flobject_scale.encoders.siglip import TextTower

    return TextTower(find_weights(model, digest, SIGLIP), precision)


@lru_cache(maxsize=2)
def _lexicon(folder: Folder, file: File) -> Lexicon:
    return Lexicon(**tables.unpacked(folder.fetch(file)))
