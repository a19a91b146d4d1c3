"""The text model's vectors of the tracks' portraits, by which words find things that are small in their frames.

They are a column of the tracks table, so that building a part of their index again needs no model.
"""

from collections.abc import Sequence
from functools import partial
from itertools import compress

import numpy as np
import pyarrow as pa

from flobject_scale.encoders.batches import Batch
from flobject_scale.encoders.encoding import drop_recipes
from flobject_scale.encoders.text import Text
from flobject_scale.encoders.text_index import seconds_a_picture
from flobject_scale.media import jpeg
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.objects.stored import on_white_square
from flobject_scale.stages.runner import Stage, running
from flobject_scale.stages.table_files import put_successor
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.index_files import PORTRAIT_INDEX, index_named
from flobject_scale.store.track_tables import TRACKS

_PORTRAITS_AT_ONCE = 64
_LEAST_SIDE = 24  # pixels on a crop's long side. A smaller one is a blur, which fits some word by chance
_LEAST_SQUARE = 80  # pixels. The model knows a small thing better if it is enlarged less


def encode_portraits(work: Work, encoder: Text, files: list[File]) -> None:
    """Give the likely tracks in some files the vectors that they lack."""
    key = encoder.stored.recipe.key
    due = dict(work.pool.map(partial(_count_due, work.folder, key), files)) if files else {}
    total = sum(due.values())
    if not total:
        return

    def commit(changes: list[tuple[File, File]]) -> int:
        work.commit([new for _, new in changes], [old for old, _ in changes])
        return sum(due[old] for old, _ in changes)

    stage = Stage("portraits", total, "tracks", total * seconds_a_picture(), uses_gpus=True, memory=Text.memory)
    with running(work, stage) as runner:
        runner.run(partial(_encoded, work.outbox, encoder), [file for file in files if due[file]], commit)


def crop_vectors(encoder: Text, crops: Sequence[np.ndarray]) -> list[np.ndarray | None]:
    """Return a (d,) vector for each RGB crop of one thing, or None for one that is too small to make out."""
    is_clear = [max(crop.shape[:2]) >= _LEAST_SIDE for crop in crops]
    squares = (on_white_square(crop, max(*crop.shape[:2], _LEAST_SQUARE)) for crop in compress(crops, is_clear))
    vectors = iter(encoder.encode(Batch(squares)))
    return [next(vectors) if has_vector else None for has_vector in is_clear]


def drop_portrait_index(work: Work) -> None:
    """Drop the index of tracks by text, and its vectors."""
    recipe = index_named(work.state, PORTRAIT_INDEX)
    if recipe is None:
        return
    drop_recipes(work, {recipe.key})
    for file in work.state.of_kind("tracks"):
        if file.counts["rows"]:
            tracks = tables.read(work.folder, file)
            nothing = [None] * len(tracks)
            work.commit([put_successor(work.outbox, file, _with_vectors(tracks, nothing, nothing))], [file])


def _due_rows(tracks: pa.Table, key: str) -> list[int]:
    """Return the numbers of the likely tracks that have not been through the recipe with that key."""
    rows = tracks.select(["score", "text_recipe"]).to_pylist()
    return [
        number for number, row in enumerate(rows) if (row["score"] or 0) >= LIKELY_SCORE and row["text_recipe"] != key
    ]


def _count_due(folder: Folder, key: str, file: File) -> tuple[File, int]:
    return file, len(_due_rows(tables.read_columns(folder, file, ["score", "text_recipe"]), key))


def _encoded(outbox: Outbox, encoder: Text, file: File) -> tuple[File, File]:
    """Write a file of tracks again with the vectors that it lacked, and return the old file with the new."""
    key = encoder.stored.recipe.key
    tracks = tables.read(outbox.folder, file)
    recipes = tracks["text_recipe"].to_pylist()
    vectors = [cell.values.to_numpy() if cell.is_valid else None for cell in tracks["text_vector"]]
    for rows in runs_of(_due_rows(tracks, key), lambda _: 1, _PORTRAITS_AT_ONCE):
        portraits = list(map(jpeg.decode, tracks["portrait"].take(rows).to_pylist()))
        for row, vector in zip(rows, crop_vectors(encoder, portraits), strict=True):
            recipes[row] = key
            # The index has half precision, and so rounded a vector takes half the space.
            vectors[row] = None if vector is None else vector.astype(np.float16).astype(np.float32)
    return file, put_successor(outbox, file, _with_vectors(tracks, recipes, vectors))


def _with_vectors(tracks: pa.Table, recipes: list, vectors: list) -> pa.Table:
    """Return the tracks with other values in `text_recipe` and `text_vector`."""
    for field, values in ((TRACKS.field("text_recipe"), recipes), (TRACKS.field("text_vector"), vectors)):
        tracks = tracks.set_column(tracks.column_names.index(field.name), field, pa.array(values, field.type))
    return tracks
