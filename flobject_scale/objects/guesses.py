"""A suggested name for each group, where the store has a model that reads text."""

from contextlib import suppress
from functools import partial

import numpy as np

from flobject_scale.encoders.base import serving_encoder
from flobject_scale.encoders.text import Text
from flobject_scale.errors import NotFoundError
from flobject_scale.objects.groups import save_groups
from flobject_scale.objects.portraits import crop_vectors
from flobject_scale.objects.stored import best_ids, object_by_id, scored_members
from flobject_scale.stages.table import Context
from flobject_scale.stages.table_files import reading_batches
from flobject_scale.stages.work import Work, timed
from flobject_scale.store.folder import File
from flobject_scale.store.object_tables import member_files, stored_groups

_EXAMPLES = 6
_MARGIN = 0.1


@timed("names")
def guess_names(work: Work) -> None:
    """Suggest a name for each group that has not had a guess: the lexicon's word that best fits its members.

    The guess is empty if no word fits well. Nothing is done unless the store has an index by text.
    """
    encoder = serving_encoder(work.folder, work.state, work.settings, Text.name)
    rows = stored_groups(work.catalogue).to_pylist() if encoder else []
    # A group that has ended has no centre.
    due = [row["group"] for row in rows if row["guess"] is None and row["centre"]]
    if not due:
        return
    assert isinstance(encoder, Text)
    context = Context(work.catalogue, work.settings)
    batches = reading_batches(member_files(work.state))
    examples = best_ids(work.pool.map(partial(_best_members, context, due), batches), _EXAMPLES)
    guesses = dict.fromkeys(due, "")
    with (
        work.pool.on_gpus(),
        work.pool.reserving(Text.memory),
        work.progress.task("names", len(examples), "groups") as advance,
    ):
        for group, guess in work.pool.map(partial(_guess, context, encoder), examples.items()):
            guesses[group] = guess
            advance(1)
    save_groups(work, [row | {"guess": guesses.get(row["group"], row["guess"])} for row in rows])


def _best_members(context: Context, groups: list[int], files: list[File]) -> dict[int, list[tuple[float, str]]]:
    return scored_members(context.catalogue, _EXAMPLES, groups, files)


def _crops(context: Context, ids: list[str]) -> list[np.ndarray]:
    """Return a picture of each of these objects and tracks, with a margin around it."""
    crops = []
    for object_id in ids:
        with suppress(NotFoundError):  # its frame was in a damaged file
            crops.append(object_by_id(context.catalogue, object_id).crop(_MARGIN))
    return crops


def _guess(context: Context, encoder: Text, task: tuple[int, list[str]]) -> tuple[int, str]:
    """Return a group's id, and the word that best fits the mean vector of its members' crops."""
    group, ids = task
    crops = _crops(context, ids)
    vectors = [vector for vector in crop_vectors(encoder, crops) if vector is not None] if crops else []
    return group, encoder.name_for(np.mean(vectors, axis=0)) if vectors else ""
