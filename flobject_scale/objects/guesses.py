"""A suggested name for each group, where the store has a model that reads text."""

from contextlib import suppress
from functools import partial

import numpy as np

from flobject_scale.encoders.base import serving_encoder
from flobject_scale.encoders.text import Text
from flobject_scale.errors import NotFoundError
from flobject_scale.objects.groups import save_groups
from flobject_scale.objects.portraits import crop_vectors
from flobject_scale.objects.stored import best_members, object_by_id
from flobject_scale.stages.work import Work, runs_of, timed
from flobject_scale.store.object_tables import stored_groups

_EXAMPLES = 6
_MARGIN = 0.1
_GROUPS_AT_ONCE = 256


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
    examples = best_members(work.catalogue, _EXAMPLES, due)
    guesses = dict.fromkeys(due, "")
    with (
        work.pool.on_gpus(),
        work.pool.reserving(Text.memory),
        work.progress.task("names", len(examples), "groups") as advance,
    ):
        for groups in runs_of(examples, lambda _: 1, _GROUPS_AT_ONCE):  # in batches, to limit the crops in memory
            crops = {group: _crops(work, examples[group]) for group in groups}
            tasks = [(group, crops[group]) for group in groups if crops[group]]
            for group, guess in work.pool.map(partial(_guess, encoder), tasks):
                guesses[group] = guess
                advance(1)
    save_groups(work, [row | {"guess": guesses.get(row["group"], row["guess"])} for row in rows])


def _crops(work: Work, ids: list[str]) -> list[np.ndarray]:
    """Return a picture of each of these objects and tracks, with a margin around it."""
    crops = []
    for object_id in ids:
        with suppress(NotFoundError):  # its frame was in a damaged file
            crops.append(object_by_id(work.catalogue, object_id).crop(_MARGIN))
    return crops


def _guess(encoder: Text, task: tuple[int, list[np.ndarray]]) -> tuple[int, str]:
    """Return a group's id, and the word that best fits the mean vector of its members' crops."""
    group, crops = task
    vectors = [vector for vector in crop_vectors(encoder, crops) if vector is not None]
    return group, encoder.name_for(np.mean(vectors, axis=0)) if vectors else ""
