"""The encoder that puts pictures and descriptions into one space."""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from flobject_scale.encoders.base import Encoder, register
from flobject_scale.encoders.batches import Batch
from flobject_scale.encoders.description import Description, chance_of
from flobject_scale.encoders.lexicon import Lexicon
from flobject_scale.encoders.models.runtimes import RuntimeMaker, runtime_maker
from flobject_scale.encoders.models.weights import SIGLIP, find_weights
from flobject_scale.encoders.prompts import prompt_for
from flobject_scale.names import FITTING_SCORE
from flobject_scale.settings import Features, Settings
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.log import Recipe, State
from flobject_scale.vision.tokens import unit

if TYPE_CHECKING:
    from flobject_scale.encoders.models.siglip import PictureTower, TextTower

LEXICON = "index/lexicon"


@register
class Text(Encoder):
    """SigLIP's vector of a picture, which a description's vector can be compared with."""

    name = "text"
    needs = ("lexicon",)
    is_sparse = True
    version = 2  # raise it when the lexicon changes, too
    usable_versions = (1,)  # it resized pictures in another way, and had fewer words
    memory = 2 * 10**9  # to compile the model, once for each machine

    @classmethod
    def current_recipe(cls, state: State, features: Features) -> Recipe | None:
        """Return the recipe for the store's text model, or None until its lexicon has been encoded."""
        settings = {"features.text_weights": features.text_weights, "features.text_model": features.text_model}
        lexicon = tuple(file for file in state.of_kind(LEXICON) if file.recipe == lexicon_recipe(features))
        return Recipe(encoder=cls.name, version=cls.version, settings=settings, files=lexicon) if lexicon else None

    @property
    def stored(self) -> Encoder:
        """The same encoder without its lexicon, on which the frames' vectors do not depend."""
        recipe = Recipe(encoder=self.name, version=self.recipe.version, settings=self.recipe.settings)
        return Text(self.folder, recipe, self.settings)

    @property
    def lexicon(self) -> Lexicon:
        return _lexicon(self.folder, self.recipe.files[0])

    @property
    def width(self) -> int:
        return self.lexicon.vectors.shape[1]

    def encode(self, pictures: Batch) -> list[np.ndarray]:
        return _picture_tower(*_model(self.settings), runtime_maker()).vectors(pictures) if pictures else []

    def foreign_queries(self) -> np.ndarray:
        """Return the directions of the lexicon's words, as typical queries by text."""
        return unit(self.lexicon.direction(self.lexicon.vectors))

    def description(self, text: str) -> Description:
        """Run the model on a user's text, and return what pictures are scored against."""
        return Description.of(text, text_tower(self.settings).vector(prompt_for(text)), self.lexicon)

    def name_for(self, vector: np.ndarray) -> str:
        """Return the thing in the lexicon that a picture's vector fits best, or "" if even that fits badly."""
        thing, margin = self.lexicon.best_thing(vector)
        return thing if chance_of(np.array(margin)) >= FITTING_SCORE else ""


def lexicon_recipe(features: Features) -> str:
    """Return the recipe of the lexicon's file, which changes with the weights and the encoder's version."""
    return f"{features.text_weights}-{Text.version}"


def text_tower(settings: Settings) -> "TextTower":
    return _text_tower(*_model(settings))


def _model(settings: Settings) -> tuple[str, str, str]:
    """Return a tower's arguments: where the weights are, their digest, and the precision."""
    return settings.features.text_model, settings.features.text_weights, settings.backbone.precision


@lru_cache(maxsize=1)
def _picture_tower(model: str, digest: str, precision: str, on: RuntimeMaker) -> "PictureTower":
    from flobject_scale.encoders.models.siglip import PictureTower

    return PictureTower(find_weights(model, digest, SIGLIP), precision, on)


@lru_cache(maxsize=1)
def _text_tower(model: str, digest: str, precision: str) -> "TextTower":
    from flobject_scale.encoders.models.siglip import TextTower

    return TextTower(find_weights(model, digest, SIGLIP), precision)


@lru_cache(maxsize=2)
def _lexicon(folder: Folder, file: File) -> Lexicon:
    return Lexicon(*tables.unpacked(folder.fetch(file)).values())
