"""What an encoder is, and which ones there are."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np

from flobject_scale.encoders.batches import Batch
from flobject_scale.errors import UsageError
from flobject_scale.names import MOVABLE
from flobject_scale.settings import Features, Settings
from flobject_scale.store.folder import Folder
from flobject_scale.store.log import Recipe, State


@dataclass(frozen=True)
class Encoder(ABC):
    """Turns pictures into arrays. The store keeps each frame's, and indexes the vectors that follow from them."""

    folder: Folder
    recipe: Recipe
    settings: Settings  # with the recipe's own in force

    name: ClassVar[str]
    version: ClassVar[int] = 1  # raise it when the output changes; stores then encode their frames again
    usable_versions: ClassVar[tuple[int, ...]] = ()  # older ones whose index answers until it is replaced
    needs: ClassVar[tuple[str, ...]] = ()  # the kinds in `pipeline.DERIVED` that its recipe is made from
    skips_unchanged: ClassVar[bool] = False  # whether a frame that has not changed gets the last one's array
    is_sparse: ClassVar[bool] = False  # whether a few frames of each shot get an array, and stand for the others
    memory: ClassVar[int] = 0  # bytes that a worker needs for it, if that is more than usual
    rescores: ClassVar[bool] = False  # whether its index keeps the arrays, for `similarity` to refine the order

    @classmethod
    def current_recipe(cls, state: State, features: Features) -> Recipe | None:
        """Return the recipe that a store should have now, or None while it lacks what that is made from."""
        return Recipe(encoder=cls.name, version=cls.version)

    @abstractmethod
    def encode(self, pictures: Batch) -> Sequence[np.ndarray]:
        """Return an array for each RGB picture."""

    def vectors(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Return (n, d) vectors of about unit length, between which Euclidean distance is what counts."""
        return np.stack(arrays)

    def similarity(self, query: np.ndarray, arrays: Sequence[np.ndarray]) -> list[float]:
        """Score stored arrays against a query's, higher for more alike. Only an encoder that `rescores` has this."""
        raise TypeError(f"an index by {self.name} keeps no arrays")

    def foreign_queries(self) -> np.ndarray | None:
        """Return typical queries, if those lie apart from the frames' vectors. The index is fitted to them."""
        return None

    @property
    def stored(self) -> "Encoder":
        """The encoder whose files hold this one's arrays."""
        return self

    @property
    def width(self) -> int:
        """The length of a sparse encoder's vectors, of which a shard may have none."""
        raise NotImplementedError

    @property
    def runs_a_model(self) -> bool:
        """Whether it uses a neural network, which its recipe shows by naming the digest of some weights."""
        return any(digest in self.recipe.settings for digest in MOVABLE.values())


AnyEncoder = TypeVar("AnyEncoder", bound=type[Encoder])
ENCODERS: dict[str, type[Encoder]] = {}


def register(kind: AnyEncoder) -> AnyEncoder:
    """Make an encoder known by its name to `index`, `search` and the rest."""
    ENCODERS[kind.name] = kind
    return kind


def encoder_kind(name: str) -> type[Encoder]:
    if name not in ENCODERS:
        raise UsageError(f"cannot search by {name!r}; choose from {', '.join(ENCODERS)}")
    return ENCODERS[name]


def encoder_of(folder: Folder, recipe: Recipe | None, settings: Settings) -> Encoder | None:
    """Return the encoder that follows a recipe, or None if this program lacks that encoder or that version of it."""
    if recipe is None or recipe.encoder not in ENCODERS:
        return None
    kind = ENCODERS[recipe.encoder]
    if recipe.version not in (kind.version, *kind.usable_versions):
        return None
    return kind(folder, recipe, _with_settings_of(recipe, settings))


def _with_settings_of(recipe: Recipe, settings: Settings) -> Settings:
    """Return `settings` with the feature settings that a recipe records put in force.

    The exception is a model's location. If both name the same weights by digest, the present location is kept.
    """
    overrides = {name.removeprefix("features."): value for name, value in recipe.settings.items()}
    for location_setting, digest_setting in MOVABLE.items():
        if recipe.settings.get(digest_setting) == getattr(settings.features, digest_setting.removeprefix("features.")):
            overrides.pop(location_setting.removeprefix("features."), None)  # the weights may have moved since
    return settings.model_copy(update={"features": settings.features.model_copy(update=overrides)})


def current_encoder(folder: Folder, state: State, settings: Settings, name: str) -> Encoder | None:
    """Return the named encoder with the recipe that the store should have now, if it can have one yet."""
    kind = ENCODERS.get(name)
    return encoder_of(folder, kind.current_recipe(state, settings.features) if kind else None, settings)


def serving_encoder(folder: Folder, state: State, settings: Settings, name: str) -> Encoder | None:
    """Return the encoder of the index that answers searches by that name."""
    return encoder_of(folder, state.recipes.get(state.indexes.get(name, "")), settings)
