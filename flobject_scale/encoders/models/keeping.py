"""Which models a store keeps a copy of, and when it gets them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from flobject_scale.encoders.models.weights import DINOV2, SIGLIP, Family, Weights, find_weights, weights_on_machine
from flobject_scale.errors import FlobjectError
from flobject_scale.files.storage import is_in_bucket
from flobject_scale.names import MOVABLE
from flobject_scale.settings import Features
from flobject_scale.stages.work import Work
from flobject_scale.store.weight_files import WEIGHTS, StoredWeights, put_weights, stored_weights


class PinnedModel(NamedTuple):
    """A model that some settings name. The fields are the arguments of `find_weights`."""

    model: str
    digest: str
    family: Family


def pinned_models(features: Features) -> Iterator[PinnedModel]:
    """Yield the models that a store with these settings uses."""
    if features.weights:
        yield PinnedModel(features.model, features.weights, DINOV2)
    if features.text_weights:
        yield PinnedModel(features.text_model, features.text_weights, SIGLIP)


def update_stored_weights(work: Work) -> None:
    """Drop the copies that the store no longer needs, and give a store in a bucket those that it lacks.

    Nothing is downloaded for that: a model that this machine does not have waits for a command that runs it.
    """
    _drop_unneeded(work)
    in_store = work.settings.backbone.in_store
    if in_store == "always" or (in_store == "auto" and is_in_bucket(work.folder.uri)):
        for model in _lacking(work):
            if weights := weights_on_machine(*model):
                _put(work, weights)


def weights_for_nodes(work: Work) -> list[StoredWeights]:
    """Put the models in the store, wherever it is, and return the copies for a cluster's nodes to read."""
    _drop_unneeded(work)
    if work.settings.backbone.in_store != "never":
        for model in _lacking(work):
            try:
                weights = find_weights(*model)
            except FlobjectError as error:  # a model's folder may be on the workers' nodes alone
                work.progress.note(f"each node must find the weights itself, since the driver cannot: {error}")
            else:
                _put(work, weights)
    return list(stored_weights(work.folder, work.state))


def copy_to_machine(work: Work) -> None:
    """Give this machine the models that the store has, for workers here, who do not know the store's copy."""
    lacking = _lacking(work)
    for model in pinned_models(work.settings.features):
        if model not in lacking:
            with suppress(FlobjectError):  # a stage that needs the model raises this again
                find_weights(*model)


def _lacking(work: Work) -> list[PinnedModel]:
    """Return the models that the store uses, and has no whole copy of."""
    stored = {model.digest for model in stored_weights(work.folder, work.state)}
    return [model for model in pinned_models(work.settings.features) if model.digest not in stored]


def _put(work: Work, weights: Weights) -> None:
    """Upload a model's files, and commit them."""
    work.progress.note(f"copying {weights.model} into the store ({weights.size / 1e6:,.0f} MB), for other machines")
    work.commit(put_weights(work.outbox, weights.digest, weights.paths))


def _drop_unneeded(work: Work) -> None:
    """Drop the models that neither the settings nor an index that answers searches use, and any that lacks a part."""
    needed = {model.digest for model in pinned_models(work.settings.features)}
    for key in work.state.recipes.keys() & work.state.indexes.values():
        needed |= {work.state.recipes[key].settings.get(setting, "") for setting in MOVABLE.values()}
    whole = {model.digest for model in stored_weights(work.folder, work.state)}
    kept = set() if work.settings.backbone.in_store == "never" else needed & whole
    if unneeded := [file for file in work.state.of_kind(WEIGHTS) if file.recipe not in kept]:
        work.commit(drop=unneeded)
