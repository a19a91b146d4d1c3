"""Running the store's encoders over the shards that lack their output, and retiring replaced recipes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.encoders.base import ENCODERS, Encoder, current_encoder, serving_encoder
from flobject_scale.encoders.batches import Batch, stored_batches
from flobject_scale.encoders.builtin import Words
from flobject_scale.encoders.descriptors import SECONDS_A_SCENE
from flobject_scale.encoders.few_frames import chosen_rows
from flobject_scale.encoders.token_cache import SAMPLED, TokenCache, token_files
from flobject_scale.encoders.unchanged import Changes, whole_shots
from flobject_scale.stages.runner import Stage, running
from flobject_scale.stages.work import Work, runs_of, timed
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.log import Recipe
from flobject_scale.store.shards import with_features

_TASKS_A_WORKER = 4
_SHARDS_A_COMMIT = 5000
_SECONDS_A_FRAME = 0.006  # roughly, without a model


class _Task(NamedTuple):
    outbox: Outbox
    encoders: list[Encoder]
    shard: Shard
    rows: range
    tokens: list[File]


def index_encoder(work: Work, name: str) -> Encoder | None:
    """Return the encoder whose index should be kept current: the present one or, while there is none, the last."""
    arguments = work.folder, work.state, work.settings, name
    return current_encoder(*arguments) or serving_encoder(*arguments)


def stores_words(work: Work) -> bool:
    """Tell whether every frame gets words. Learned ones cost a fine grid of tokens, so only an index asks for that."""
    by_words = any(issubclass(ENCODERS[name], Words) for name in work.indexes if name in ENCODERS)
    return by_words or work.settings.features.feature_set.always_stores_words


@timed("features")
def encode_frames(work: Work, since: int = 0) -> None:
    """Give the shards from a serial on the output of every encoder that training or an index needs."""
    wanted = (encoder.stored for encoder in _wanted(work) if stores_words(work) or not isinstance(encoder, Words))
    encoders = {encoder.recipe.key: encoder for encoder in wanted}
    shards = list(_lacking(work, encoders, since))
    if not shards:
        return
    work.commit(recipes=work.state.recipes | {key: encoder.recipe for key, encoder in encoders.items()})
    frames = sum(shard.frames for shard in shards)
    due = [encoders[key] for key in {key for shard in shards for key in encoders.keys() - shard.features}]
    runs_a_model = any(encoder.runs_a_model for encoder in due)
    stage = Stage(
        "features",
        frames,
        core_seconds=frames * (SECONDS_A_SCENE if runs_a_model else _SECONDS_A_FRAME),
        uses_gpus=runs_a_model,
        memory=max(encoder.memory for encoder in due),
    )
    parts = defaultdict[str, list[tuple]](list)  # of each shard that is under way

    def commit(results: list[tuple[Shard, range, Shard | dict[str, pa.Table]]]) -> int:
        whole = []
        for shard, rows, output in results:
            parts[shard.key].append((rows, output))
            if sum(len(rows) for rows, _ in parts[shard.key]) == shard.frames:
                whole.append(_joined(work.outbox, shard, parts.pop(shard.key)))
        if whole:
            work.commit(put=whole)
        return sum(len(rows) for _, rows, _ in results)

    with running(work, stage) as runner:
        runner.run(_encode, _tasks(work, encoders, shards), commit)


def _tasks(work: Work, encoders: Mapping[str, Encoder], shards: Sequence[Shard]) -> Iterator[_Task]:
    """Yield a task for each shard, or several if the shards are too few to keep the workers busy."""
    frames = sum(shard.frames for shard in shards)
    step = math.ceil(frames / (work.pool.size * _TASKS_A_WORKER * tables.ROW_GROUP)) * tables.ROW_GROUP
    token_cache = token_files(work.state, work.settings.features, SAMPLED) if stores_words(work) else []
    for shard in shards:
        lacking = [encoder for key, encoder in encoders.items() if key not in shard.features]
        tokens = [file for file in token_cache if file.overlaps(*shard.span)]
        for start in range(0, shard.frames, step):
            yield _Task(work.outbox, lacking, shard, range(start, min(start + step, shard.frames)), tokens)


def stored_arrays(folder: Folder, shard: Shard, encoder: Encoder, rows: np.ndarray | None = None) -> Iterator[list]:
    """Yield the flat arrays that an encoder has for a shard's frames, a row group at a time."""
    file, column = shard.features[encoder.stored.recipe.key], encoder.stored.name
    return (tables.arrays_in(group[0]) for group in tables.read_rows(folder, file, [column], rows))


def retire_recipes(work: Work) -> None:
    """Drop the output of each recipe that another has replaced, once no index is searched by it."""
    wanted = _wanted(work)
    serving = [serving_encoder(work.folder, work.state, work.settings, by) for by in work.indexes]
    needed = {
        key for encoder in (*wanted, *serving) if encoder for key in (encoder.recipe.key, encoder.stored.recipe.key)
    }
    replaced = {_role(encoder.recipe) for encoder in wanted}
    unused = work.state.recipes.keys() - needed - {*work.state.indexes.values()}
    drop_recipes(work, {key for key in unused if _role(work.state.recipes[key]) in replaced})


def drop_recipes(work: Work, keys: set[str]) -> None:
    """Drop recipes with their features and indexes."""
    having = (shard for shard in work.catalogue.shards.rows() if keys & shard.features.keys())
    for shards in runs_of(having if any(map(work.catalogue.total, keys)) else (), lambda _: 1, _SHARDS_A_COMMIT):
        work.commit(put=[shard.model_copy(update={"features": _without(shard.features, keys)}) for shard in shards])
    if keys:
        files = [file for key in keys for file in work.state.of_kind(f"index/{key}")]
        work.commit(drop=files, recipes=_without(work.state.recipes, keys))


def _wanted(work: Work) -> list[Encoder]:
    """Return the encoders of the store's indexes, and that of its words."""
    words = current_encoder(work.folder, work.state, work.settings, Words.name)
    return [encoder for encoder in (*(index_encoder(work, name) for name in work.indexes), words) if encoder]


def _role(recipe: Recipe) -> tuple[str, str | None]:
    """Return what two recipes share if one replaces the other. Each feature set keeps its own words."""
    return recipe.encoder, recipe.settings.get("features.set") if recipe.encoder == Words.name else None


def _without(mapping: Mapping, keys: set[str]) -> dict:
    return {key: value for key, value in mapping.items() if key not in keys}


def _lacking(work: Work, keys: Iterable[str], since: int) -> Iterator[Shard]:
    """Yield the shards that lack any of these recipes' output, newest first. The totals tell when to stop."""
    shards = work.catalogue.shards
    wanted = set(keys)
    missing = sum(shards.total() - shards.total(key) for key in wanted)
    older = shards.backwards()
    while missing and (shard := next(older)).first >= since:
        if lacks := len(wanted - shard.features.keys()):
            missing -= lacks
            yield shard


def _encode(task: _Task) -> tuple[Shard, range, Shard | dict[str, pa.Table]]:
    """Encode a task's rows. For a whole shard, write the files and return it; for a part, return the tables."""
    folder = task.outbox.folder
    skips = any(encoder.skips_unchanged for encoder in task.encoders)
    is_sparse = any(encoder.is_sparse for encoder in task.encoders)
    rows = whole_shots(folder, task.shard, task.rows) if skips or is_sparse else task.rows
    is_representative = np.isin(rows, chosen_rows(folder, task.shard, rows) if is_sparse else ()).tolist()
    changes = Changes()
    frame_ids = list[str]()
    arrays = defaultdict[str, list](list)  # by recipe
    for batch in stored_batches(folder, task.shard, rows, _token_cache(task)):
        is_chosen = is_representative[len(frame_ids) : len(frame_ids) + len(batch.frame_ids)]
        frame_ids += batch.frame_ids
        changed = list(map(changes.has_changed, batch.shots, batch.pictures)) if skips else []
        for encoder in task.encoders:
            _extend(arrays[encoder.recipe.key], encoder, batch.pictures, is_chosen if encoder.is_sparse else changed)
    output = {}
    for encoder in task.encoders:
        column = pa.array(arrays[encoder.recipe.key], pa.list_(pa.float32()) if encoder.is_sparse else None)
        output[encoder.recipe.key] = pa.table({"frame_id": frame_ids, encoder.name: column})
    is_whole = len(task.rows) == task.shard.frames
    return task.shard, task.rows, with_features(task.outbox, task.shard, output) if is_whole else output


def _token_cache(task: _Task) -> TokenCache:
    """Return the cached tokens, provided that all of the task's encoders that use tokens have their weights."""
    users = (encoder for encoder in task.encoders if encoder.runs_a_model and not encoder.is_sparse)
    weights = {encoder.settings.features.weights for encoder in users}
    return TokenCache(task.outbox.folder, (file for file in task.tokens if weights == {file.recipe}))


def _extend(arrays: list, encoder: Encoder, pictures: Batch, is_new: Sequence[bool]) -> None:
    """Add each picture's array. Where the encoder skips one that is not new, that is none, or the one before."""
    if not (encoder.is_sparse or encoder.skips_unchanged):
        is_new = [True] * len(pictures)
    new = iter(encoder.encode(pictures.only(is_new)))
    for is_encoded in is_new:
        if is_encoded:
            arrays.append(next(new).ravel())
        else:
            arrays.append(None if encoder.is_sparse else arrays[-1])


def _joined(outbox: Outbox, shard: Shard, parts: Sequence[tuple]) -> Shard:
    """Join the results of a shard's tasks, and return the shard with its new files."""
    outputs = [output for _, output in sorted(parts, key=lambda part: part[0].start)]
    if isinstance(outputs[0], Shard):
        return outputs[0]
    joined = {key: pa.concat_tables(output[key] for output in outputs if len(output[key])) for key in outputs[0]}
    return with_features(outbox, shard, joined)
