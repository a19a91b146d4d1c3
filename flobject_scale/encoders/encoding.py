"""Running the store's encoders over the shards that lack their output, and retiring replaced recipes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.encoders.base import ENCODERS, Encoder, current_encoder, serving_encoder
from flobject_scale.encoders.batches import Batch, stored_batches
from flobject_scale.encoders.builtin import Words
from flobject_scale.encoders.descriptors import SECONDS_A_SCENE
from flobject_scale.encoders.few_frames import chosen_rows
from flobject_scale.encoders.token_cache import SAMPLED, TokenCache, token_files
from flobject_scale.encoders.unchanged import Changes, cell_means, whole_shots
from flobject_scale.files.overlap import overlapped
from flobject_scale.stages.runner import Stage, running
from flobject_scale.stages.work import Work, runs_of, timed
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.log import Recipe
from flobject_scale.store.shards import with_features

_TASKS_A_WORKER = 4
_MOST_DIVIDED_FRAMES = 100_000  # the output of a shard that several tasks share passes through the driver
_SHARDS_A_COMMIT = 5000
_SECONDS_A_FRAME = 0.006  # roughly, without a model


class _Task(NamedTuple):
    outbox: Outbox
    encoders: list[Encoder]
    shard: Shard
    rows: range
    tokens: list[File]


class _Result(NamedTuple):
    """What came of a task."""

    shard: Shard
    rows: range
    output: Shard | dict[str, pa.Table]  # a whole shard with its new files, or else a table for each recipe


def index_encoder(work: Work, name: str) -> Encoder | None:
    """Return the encoder whose index should be kept current: the present one or, while there is none, the last."""
    arguments = work.folder, work.state, work.settings, name
    return current_encoder(*arguments) or serving_encoder(*arguments)


def stores_words(work: Work) -> bool:
    """Tell whether every frame's visual words are stored: always with classic features, and else for an index.

    Learned words cost a fine grid of tokens, so they are stored only if an index by words or topics needs them.
    """
    by_words = any(issubclass(ENCODERS[name], Words) for name in work.indexes if name in ENCODERS)
    return by_words or work.settings.features.feature_set.always_stores_words


@timed("features")
def encode_frames(work: Work, since: int = 0) -> None:
    """Run each encoder that training or an index needs on the shards that lack its output, from serial `since` on."""
    # `stored` is the encoder whose files hold the arrays: an index by topics, say, reads those of the words.
    wanted = (
        encoder.stored for encoder in _wanted_encoders(work) if stores_words(work) or not isinstance(encoder, Words)
    )
    encoders = {encoder.recipe.key: encoder for encoder in wanted}
    shards = list(_shards_lacking(work, encoders, since))
    if not shards:
        return
    work.commit(recipes=work.state.recipes | {key: encoder.recipe for key, encoder in encoders.items()})
    frames = sum(shard.frames for shard in shards)
    due_encoders = [encoder for key, encoder in encoders.items() if any(key not in shard.features for shard in shards)]
    runs_a_model = any(encoder.runs_a_model for encoder in due_encoders)
    stage = Stage(
        "features",
        frames,
        core_seconds=frames * (SECONDS_A_SCENE if runs_a_model else _SECONDS_A_FRAME),
        uses_gpus=runs_a_model,
        memory=max(encoder.memory for encoder in due_encoders),
    )
    results_by_shard = defaultdict[str, list[_Result]](list)  # of each shard that is under way

    def commit(results: list[_Result]) -> int:
        """Commit the shards whose last result has arrived, and return the number of frames in these results."""
        finished = []
        for result in results:
            shard = result.shard
            results_by_shard[shard.key].append(result)
            if sum(len(arrived.rows) for arrived in results_by_shard[shard.key]) == shard.frames:
                finished.append(results_by_shard.pop(shard.key))
        if finished:
            work.commit(put=overlapped(partial(_joined, work.outbox), finished))
        return sum(len(result.rows) for result in results)

    with running(work, stage) as runner:
        runner.run(_encode, _tasks(work, encoders, shards), commit)


def _tasks(work: Work, encoders: Mapping[str, Encoder], shards: Sequence[Shard]) -> Iterator[_Task]:
    """Yield a task for each shard, or several if the shards are too few to keep the workers busy."""
    frames = sum(shard.frames for shard in shards)
    row_groups_a_task = math.ceil(frames / (work.pool.size * _TASKS_A_WORKER * tables.ROW_GROUP))
    rows_a_task = row_groups_a_task * tables.ROW_GROUP if frames <= _MOST_DIVIDED_FRAMES else frames
    token_cache = token_files(work.state, work.settings.features, SAMPLED) if stores_words(work) else []
    for shard in sorted(shards, key=lambda shard: -shard.frames):  # the smallest end the stage
        lacking = [encoder for key, encoder in encoders.items() if key not in shard.features]
        tokens = [file for file in token_cache if file.overlaps(*shard.span)]
        for start in range(0, shard.frames, rows_a_task):
            yield _Task(work.outbox, lacking, shard, range(start, min(start + rows_a_task, shard.frames)), tokens)


def stored_arrays(folder: Folder, shard: Shard, encoder: Encoder, rows: np.ndarray | None = None) -> Iterator[list]:
    """Yield the flat arrays that an encoder has for a shard's frames, a row group at a time."""
    file = shard.features[encoder.stored.recipe.key]
    column = encoder.stored.name
    return (tables.arrays_in(group[0]) for group in tables.read_rows(folder, file, [column], rows))


def retire_recipes(work: Work) -> None:
    """Drop the output of each recipe that another has replaced, once no index is searched by it.

    A recipe is replaced if a wanted encoder has its role: the same encoder and, for words, the same feature set.
    """
    wanted = _wanted_encoders(work)
    serving = [serving_encoder(work.folder, work.state, work.settings, by) for by in work.indexes]
    needed = set(work.state.indexes.values())
    for encoder in (*wanted, *serving):
        if encoder:
            needed |= {encoder.recipe.key, encoder.stored.recipe.key}
    filled_roles = {_role(encoder.recipe) for encoder in wanted}
    unused = work.state.recipes.keys() - needed
    drop_recipes(work, {key for key in unused if _role(work.state.recipes[key]) in filled_roles})


def drop_recipes(work: Work, keys: set[str]) -> None:
    """Drop the recipes with these keys, along with their features and indexes."""
    if not keys:
        return
    if any(work.catalogue.total(key) for key in keys):  # the totals say whether any shard has such features
        having = (shard for shard in work.catalogue.shards.rows() if keys & shard.features.keys())
        for shards in runs_of(having, lambda _: 1, _SHARDS_A_COMMIT):
            work.commit(put=[shard.model_copy(update={"features": _without(shard.features, keys)}) for shard in shards])
    files = [file for key in keys for file in work.state.of_kind(f"index/{key}")]
    work.commit(drop=files, recipes=_without(work.state.recipes, keys))


def _wanted_encoders(work: Work) -> list[Encoder]:
    """Return the encoders of the store's indexes, and that of its words."""
    words = current_encoder(work.folder, work.state, work.settings, Words.name)
    of_indexes = [index_encoder(work, name) for name in work.indexes]
    return [encoder for encoder in (*of_indexes, words) if encoder]


def _role(recipe: Recipe) -> tuple[str, str | None]:
    """Return what two recipes share if one replaces the other. Each feature set keeps its own words."""
    feature_set = recipe.settings.get("features.set") if recipe.encoder == Words.name else None
    return recipe.encoder, feature_set


def _without(mapping: Mapping, keys: set[str]) -> dict:
    return {key: value for key, value in mapping.items() if key not in keys}


def _shards_lacking(work: Work, recipe_keys: Iterable[str], since: int) -> Iterator[Shard]:
    """Yield the shards from serial `since` on that lack any of these recipes' output, newest first.

    The catalogue's totals say how many outputs are missing, so the walk stops once it has met them all.
    """
    shards = work.catalogue.shards
    wanted = set(recipe_keys)
    missing_outputs = sum(shards.total() - shards.total(key) for key in wanted)
    newest_first = shards.backwards()
    while missing_outputs:
        shard = next(newest_first)
        if shard.first < since:
            return
        if lacking_keys := wanted - shard.features.keys():
            missing_outputs -= len(lacking_keys)
            yield shard


def _encode(task: _Task) -> _Result:
    """Encode a task's rows. If they are a whole shard, write its files too."""
    frame_ids, arrays = _encoded_arrays(task)
    output = {}
    for encoder in task.encoders:
        # A sparse encoder's arrays may all be None, from which Arrow could infer no type.
        column = pa.array(arrays[encoder.recipe.key], pa.list_(pa.float32()) if encoder.is_sparse else None)
        output[encoder.recipe.key] = pa.table({"frame_id": frame_ids, encoder.name: column})
    if len(task.rows) == task.shard.frames:
        return _Result(task.shard, task.rows, with_features(task.outbox, task.shard, output))
    return _Result(task.shard, task.rows, output)


def _encoded_arrays(task: _Task) -> tuple[list[str], dict[str, list]]:
    """Return the ids of a task's frames and, by recipe key, each encoder's flat array for each frame.

    An encoder that leaves frames out must see whole shots, so the rows are then those of the shots that start here.

    A sparse encoder encodes only each shot's representatives, and one that skips unchanged frames only those that
    differ from the last that it encoded.
    """
    folder = task.outbox.folder
    any_skips = any(encoder.skips_unchanged for encoder in task.encoders)
    any_sparse = any(encoder.is_sparse for encoder in task.encoders)
    rows = whole_shots(folder, task.shard, task.rows) if any_skips or any_sparse else task.rows
    representatives = chosen_rows(folder, task.shard, rows) if any_sparse else []
    row_is_representative = np.isin(rows, representatives).tolist()
    changes = Changes()
    frame_ids = list[str]()
    arrays = defaultdict[str, list](list)
    for batch in stored_batches(folder, task.shard, rows, _token_cache(task), cell_means if any_skips else None):
        start = len(frame_ids)
        frame_ids += batch.frame_ids
        is_representative = row_is_representative[start : len(frame_ids)]
        has_changed = list(map(changes.has_changed, batch.shots, batch.thumbnails)) if any_skips else []
        for encoder in task.encoders:
            if encoder.is_sparse:
                is_due = is_representative
            elif encoder.skips_unchanged:
                is_due = has_changed
            else:
                is_due = [True] * len(batch.pictures)
            _append_arrays(arrays[encoder.recipe.key], encoder, batch.pictures, is_due)
    return frame_ids, arrays


def _token_cache(task: _Task) -> TokenCache:
    """Return the task's cached tokens if they are of the weights that all its DINOv2 encoders use, and else none."""
    dinov2_encoders = (encoder for encoder in task.encoders if encoder.runs_a_model and not encoder.is_sparse)
    weight_digests = {encoder.settings.features.weights for encoder in dinov2_encoders}
    return TokenCache(task.outbox.folder, (file for file in task.tokens if weight_digests == {file.recipe}))


def _append_arrays(arrays: list, encoder: Encoder, pictures: Batch, is_due: Sequence[bool]) -> None:
    """Encode the pictures that are due, and append an entry to `arrays` for every picture.

    One that is not due gets None from a sparse encoder, and else the array of the frame before it.
    """
    encoded = iter(encoder.encode(pictures.only(is_due)))
    for is_encoded in is_due:
        if is_encoded:
            arrays.append(next(encoded).ravel())
        else:
            arrays.append(None if encoder.is_sparse else arrays[-1])


def _joined(outbox: Outbox, results: Sequence[_Result]) -> Shard:
    """Join the results of a shard's tasks, and return the shard with its new files."""
    tables_by_key = defaultdict[str, list[pa.Table]](list)
    for result in sorted(results, key=lambda result: result.rows.start):
        if isinstance(result.output, Shard):  # one task did it all, and has written the files
            return result.output
        for key, table in result.output.items():
            if len(table):  # it is empty if no shot starts in the task's rows
                tables_by_key[key].append(table)
    features = {key: pa.concat_tables(recipe_tables) for key, recipe_tables in tables_by_key.items()}
    return with_features(outbox, results[0].shard, features)
