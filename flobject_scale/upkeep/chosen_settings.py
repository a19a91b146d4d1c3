"""The settings of a batch command: the store's own and the caller's, checked against what the store was made with."""

from typing import NamedTuple

from flobject_scale.encoders.builtin import Learned
from flobject_scale.encoders.models.weights import DINOV2, SIGLIP, Family, Weights, find_weights, named_weights
from flobject_scale.encoders.text import Text
from flobject_scale.errors import NoWeightsError, UsageError
from flobject_scale.names import DEFAULT_MODEL, MOVABLE
from flobject_scale.settings import Choices, Features, Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.log import State
from flobject_scale.store.writer import Writer

# A section of the settings is fixed once the store has this kind of file. The text is the advice for a conflict.
_FIXED_BY = {
    "extract": ("frames", "leave it out, or use a new store"),
    "features": ("vocabulary", "leave it out, or change it with `flobject vocabulary --set {name}={value}`"),
    "train": (f"models/{DEFAULT_MODEL}", "leave it out, or change it with `flobject train --set {name}={value}`"),
}
_NEVER_FIXED = ("features.set", "features.scene_patches", *MOVABLE)


class Intent(NamedTuple):
    """What a command is going to do, as far as its settings depend on that."""

    adds_frames: bool
    may_change: str  # the section of the settings that it may change, or ""
    new_indexes: frozenset[str]  # the encoders whose indexes it asks for
    dropped_index: str | None


def batch_settings(writer: Writer, choices: Choices, intent: Intent) -> Settings:
    """Return the store's settings with the caller's choices, and with the models' weights pinned by their digests.

    Raises `UsageError` for a choice that conflicts with the store, or that would have no effect.
    """
    state = writer.state
    _refuse_conflicts(writer.catalogue, choices, intent.may_change)
    settings = Settings.of({**writer.settings, **choices})
    features = settings.features
    _refuse_unused_patches(features, state)

    indexes = {features.scene_kind, *state.indexes, *intent.new_indexes} - {intent.dropped_index}
    model_settings = {"weights": "", "text_weights": ""}
    if Learned.name in indexes:
        model_settings |= _pin_model(features, state, choices, intent)
    else:
        _refuse_unused_model(features, state, choices)
    if Text.name in indexes:
        model_settings |= _pin_text_model(features, state, choices, intent)
    return settings.model_copy(update={"features": features.model_copy(update=model_settings)})


def _pin_model(features: Features, state: State, choices: Choices, intent: Intent) -> dict[str, str]:
    """Return the settings `model` and `weights`: the learned features' model, and the digest of its weights.

    Once the store holds anything made with some weights, they are pinned, and a model with another digest is refused.
    The exception is a command that names a model and may change the features. The model's files are looked up only if
    nothing is pinned yet, the caller names a model, or frames are to be added.
    """
    is_named = "features.model" in choices
    has_vectors = any(recipe.encoder == Learned.name for recipe in state.recipes.values())
    is_pinned = bool(features.weights and (has_vectors or state.newest("vocabulary") or state.newest("tokens")))
    if is_pinned and not is_named and not intent.adds_frames:
        return {"model": features.model, "weights": features.weights}

    changes_features = intent.may_change == "features" or features.set != state.settings.get("features.set")
    may_differ = (not is_pinned or (is_named and changes_features)) and "features.weights" not in choices
    required_digest = "" if may_differ else features.weights
    try:
        weights = _weights_of(features.model, required_digest, DINOV2, state)
    except NoWeightsError as error:
        if is_pinned:
            raise
        raise NoWeightsError(f"{error}, or do without it: --features classic") from None
    return {"model": weights.model, "weights": weights.digest}


def _pin_text_model(features: Features, state: State, choices: Choices, intent: Intent) -> dict[str, str]:
    """Return the settings `text_model` and `text_weights`: the text index's model, and the digest of its weights.

    The digest must stay as stored, unless the command both names a model and asks for the text index. The model's files
    are looked up only if no digest is stored, the caller names a model, or frames are to be added.
    """
    is_named = "features.text_model" in choices
    if features.text_weights and not is_named and not intent.adds_frames:
        return {"text_model": features.text_model, "text_weights": features.text_weights}
    may_differ = is_named and Text.name in intent.new_indexes and "features.text_weights" not in choices
    required_digest = "" if may_differ else features.text_weights
    weights = _weights_of(features.text_model, required_digest, SIGLIP, state)
    return {"text_model": weights.model, "text_weights": weights.digest}


def _weights_of(model: str, required_digest: str, family: Family, state: State) -> Weights:
    """Find a model. The store will remember a new name, so the weights must be there, and a copy will not do."""
    find = find_weights if model == state.settings.get(family.setting) else named_weights
    return find(model, required_digest, family)


def _refuse_unused_model(features: Features, state: State, choices: Choices) -> None:
    """Refuse a new choice of `features.model` in a store that uses no learned features, and would ignore it."""
    if "features.model" in choices and features.model not in (Features().model, state.settings.get("features.model")):
        raise UsageError("features.model is for learned features; add --features learned")


def _refuse_unused_patches(features: Features, state: State) -> None:
    """Refuse a new choice of `features.patches` with learned features, which would ignore it."""
    is_new = features.patches not in (Features().patches, state.settings.get("features.patches"))
    if is_new and features.set != "classic":
        raise UsageError("features.patches is for classic features; add --features classic")


def _refuse_conflicts(catalogue: Catalogue, choices: Choices, may_change: str) -> None:
    """Raise `UsageError` if the caller chose a setting that differs from the one the store's files were made with.

    A section of the settings, such as "extract", is fixed once the store has files that depend on it. `may_change`
    names the one section that this command may change anyway.
    """
    state = catalogue.state
    stored = Settings.of(state.settings)
    # `max_pairs` may be stored as None, and naming the default that this stands for is no conflict.
    effective = state.settings | {"train.max_pairs": stored.train.most_pairs}
    for name, value in choices.items():
        section = name.partition(".")[0]
        if name in _NEVER_FIXED or section not in _FIXED_BY or section == may_change:
            continue
        agrees_or_is_unset = value in (state.settings.get(name, value), effective.get(name, value))
        if agrees_or_is_unset:
            continue
        dependent_folder, advice = _FIXED_BY[section]
        if state.of_kind(dependent_folder) or catalogue.total(dependent_folder):  # the catalogue counts "frames"
            advice = advice.format(name=name, value=value)
            raise UsageError(f"this store was made with {name}={effective[name]}, not {value}; {advice}")
