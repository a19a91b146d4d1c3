"""The index of discovered objects. It has the form of a scene index, with a row for each object."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.encoders.encoding import drop_recipes
from flobject_scale.search.index.blocks import FRAME, IndexBlock, frames_in
from flobject_scale.search.index.segments import IvfBuilder
from flobject_scale.stages.work import Work, runs_of, timed
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import File, Outbox
from flobject_scale.store.index_files import IndexFiles
from flobject_scale.store.log import Recipe, State
from flobject_scale.store.object_tables import PLACE

ROW_COLUMNS = (*PLACE, "box", "moved")
_NAME = "objects"
_FRAMES_A_BLOCK = 2**15  # so that a row's number fits its id, even with thirty objects in every frame


def object_index(state: State) -> Recipe | None:
    """Return the recipe of the store's index of objects, if it has one."""
    return next((recipe for recipe in state.recipes.values() if recipe.encoder == _NAME), None)


def start_index(work: Work, found_by: str, weights: str, width: int) -> Recipe:
    """Set up the index of objects, and drop any that has another recipe.

    `found_by` is the recipe of the table of objects, and `width` the length of their embeddings.
    """
    recipe = Recipe(encoder=_NAME, settings={"found by": found_by, "weights": weights, "width": width})
    old = object_index(work.state)
    if old != recipe:
        drop_recipes(work, {old.key} if old else set())
        work.commit(recipes=work.state.recipes | {recipe.key: recipe})
    return recipe


def indexed_files(state: State, recipe: Recipe) -> list[File]:
    """Return the files of objects that the index with this recipe is built from."""
    return [file for file in state.of_kind("objects") if file.recipe == recipe.settings["found by"]]


@timed("index")
def index_objects(work: Work) -> None:
    """Add the objects that the index lacks.

    It stops at the last shard that has objects. Empty blocks for later shards would be dropped as soon as `discover`
    reached those.
    """
    recipe = object_index(work.state)
    files = indexed_files(work.state, recipe) if recipe else []
    if not (recipe and files):
        return
    index = IndexFiles.of(work.state, recipe.key)
    end_serial = max(file.span[1] if file.span else work.serial for file in files)
    tasks = []  # a run of unindexed shards for each new block, with the files that have their objects
    for gap in index.gaps(0, end_serial):
        for shards in runs_of(work.catalogue.shards_in(*gap), lambda shard: shard.usable, _FRAMES_A_BLOCK):
            tasks.append((shards, [file for file in files if file.overlaps(shards[0].first, shards[-1].span[1])]))
    if tasks:
        for block in work.pool.map(partial(_build_block, work.outbox, recipe), tasks):
            work.commit([block])
    IvfBuilder(work, recipe.key).update()


def index_rows(objects: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Convert a table with `ROW_COLUMNS` to (n,) `FRAME`s and (n, 4) corners, as fractions of the stored pictures."""
    columns = {name: objects[name] for name in PLACE}
    columns |= {"source_id": tables.source_ids(objects), "moving": objects["moved"].fill_null(False)}
    corners = np.array(tables.arrays_in(objects["box"]))
    corners[:, 2:] += corners[:, :2]
    sizes = np.tile(np.c_[objects["width"], objects["height"]], 2)
    return frames_in(columns), (corners / sizes).astype(np.float32)


def _build_block(outbox: Outbox, recipe: Recipe, task: tuple[list[Shard], list[File]]) -> File:
    """Write the block of some shards' objects. Its arrays are their boxes, as fractions of the stored picture."""
    shards, files = task
    folder = outbox.folder
    frame_ids = pa.concat_tables(tables.read_columns(folder, shard.file, ["frame_id"]) for shard in shards)[0]
    no_vectors = np.zeros((0, recipe.settings["width"]), np.float16)
    blocks = [IndexBlock(np.zeros(0, FRAME), no_vectors, np.zeros((0, 4), np.float32))]  # in case there is no object
    for file in files:
        table = tables.read(folder, file, [*ROW_COLUMNS, "embedding"])
        table = table.filter(pc.field("frame_id").isin(frame_ids) & pc.field("box").is_valid())
        if len(table):
            frames, boxes = index_rows(table)
            blocks.append(IndexBlock(frames, np.array(tables.arrays_in(table["embedding"]), np.float16), boxes))
    return IndexBlock.joined(blocks).put(outbox, f"index/{recipe.key}", (shards[0].first, shards[-1].span[1]))
