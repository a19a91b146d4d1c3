"""The indexes of discovered objects and of tracks. Each has the form of a scene index, with a row for each thing."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.encoders.base import serving_encoder
from flobject_scale.encoders.encoding import drop_recipes
from flobject_scale.encoders.text import Text
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.objects.portraits import encode_portraits
from flobject_scale.search.index.blocks import FRAME, TRACK, IndexBlock, frames_in, read_frame_columns
from flobject_scale.search.index.segments import IvfBuilder
from flobject_scale.stages.coverage import FilesBySerial
from flobject_scale.stages.table import Context
from flobject_scale.stages.work import Work, runs_of, timed
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import File, Outbox
from flobject_scale.store.index_files import OBJECT_INDEX, PORTRAIT_INDEX, TRACK_INDEX, IndexFiles, index_named
from flobject_scale.store.log import Recipe, State
from flobject_scale.store.object_tables import PLACE

ROW_COLUMNS = (*PLACE, "box", "moved")
_FRAMES_A_BLOCK = 2**15  # so that a row's number fits its id, even with thirty things in every frame

# Makes the rows of a block: from its shards, the files that may have their things, and the length of a vector.
_BlockMaker = Callable[[Context, list[Shard], list[File], int], IndexBlock]


def object_index(state: State) -> Recipe | None:
    """Return the recipe of the store's index of objects, if it has one."""
    return index_named(state, OBJECT_INDEX)


def start_index(work: Work, name: str, found_by: str | None, weights: str, width: int) -> Recipe:
    """Set up the index of that name, and drop any that has another recipe.

    `found_by` is the recipe of the files to index, or None for all. `weights` names the model of the vectors, and
    `width` is their length.
    """
    recipe = Recipe(encoder=name, settings={"found by": found_by, "weights": weights, "width": width})
    old = index_named(work.state, name)
    if old != recipe:
        drop_recipes(work, {old.key} if old else set())
        work.commit(recipes=work.state.recipes | {recipe.key: recipe})
    return recipe


def indexed_files(state: State, recipe: Recipe) -> list[File]:
    """Return the files of objects or of tracks that the index with this recipe is built from."""
    files = state.of_kind("objects" if recipe.encoder == OBJECT_INDEX else "tracks")
    return [file for file in files if recipe.settings["found by"] in (None, file.recipe)]


def reopen_tracks(work: Work, files: list[File]) -> None:
    """Drop the parts of the indexes of tracks that these new files of tracks make outdated."""
    keys = [recipe.key for name in (TRACK_INDEX, PORTRAIT_INDEX) if (recipe := index_named(work.state, name))]
    drop_blocks_about(work, keys, files)


def drop_blocks_about(work: Work, keys: Iterable[str], files: Iterable[File]) -> None:
    """Drop the blocks and segments that share a shard with some files, from the indexes with those recipe keys."""
    changed = FilesBySerial(files)
    parts = (part for key in keys for part in work.state.of_kind(f"index/{key}"))
    if stale := [part for part in parts if part.span and changed.overlapping(*part.span)]:
        work.commit(drop=stale)


@timed("index")
def index_objects(work: Work) -> None:
    """Add the objects and tracks that their indexes lack. With an index by text, the tracks get one of those too."""
    if recipe := object_index(work.state):
        _add_blocks(work, recipe, _objects_block)
        IvfBuilder(work, recipe.key).update()
    if recipe := index_named(work.state, TRACK_INDEX):
        _add_blocks(work, recipe, partial(_tracks_block, "embedding"))
        IvfBuilder(work, recipe.key).update()
    encoder = serving_encoder(work.folder, work.state, work.settings, Text.name)
    if isinstance(encoder, Text) and work.state.newest("tracks"):
        recipe = start_index(work, PORTRAIT_INDEX, None, encoder.stored.recipe.key, encoder.width)
        gaps = list(IndexFiles.of(work.state, recipe.key).gaps(0, work.serial))
        due = [file for file in indexed_files(work.state, recipe) if any(file.overlaps(*gap) for gap in gaps)]
        encode_portraits(work, encoder, due)
        _add_blocks(work, recipe, partial(_tracks_block, "text_vector"))
        IvfBuilder(work, recipe.key, encoder.foreign_queries).update()


def index_rows(objects: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Convert a table with `ROW_COLUMNS` to (n,) `FRAME`s and (n, 4) corners, as fractions of the stored pictures."""
    columns = {name: objects[name] for name in PLACE}
    columns |= {"source_id": tables.source_ids(objects), "moving": objects["moved"].fill_null(False)}
    corners = np.array(tables.arrays_in(objects["box"]))
    corners[:, 2:] += corners[:, :2]
    sizes = np.tile(np.c_[objects["width"], objects["height"]], 2)
    return frames_in(columns), (corners / sizes).astype(np.float32)


def _add_blocks(work: Work, recipe: Recipe, make_block: _BlockMaker) -> None:
    """Add the blocks that an index lacks.

    It stops at the last shard that has rows. Empty blocks for later shards would be dropped as soon as `discover` or
    `track` reached those.
    """
    files = indexed_files(work.state, recipe)
    end_serial = max((file.span[1] if file.span else work.serial for file in files), default=0)
    files_by_serial = FilesBySerial(files)
    tasks = deque[tuple[list[Shard], list[File]]]()  # a run of unindexed shards, with the files that have their things
    for gap in IndexFiles.of(work.state, recipe.key).gaps(0, end_serial):
        for shards in runs_of(work.catalogue.shards_in(*gap), lambda shard: shard.usable, _FRAMES_A_BLOCK):
            tasks.append((shards, files_by_serial.overlapping(shards[0].first, shards[-1].span[1])))
    if tasks:
        put = partial(_put_block, Context(work.catalogue, work.settings), work.outbox, recipe, make_block)
        for blocks in work.pool.waves(put, tasks):
            work.commit(blocks)


def _put_block(
    context: Context, outbox: Outbox, recipe: Recipe, make_block: _BlockMaker, task: tuple[list[Shard], list[File]]
) -> File:
    shards, files = task
    block = make_block(context, shards, files, recipe.settings["width"])
    return block.put(outbox, f"index/{recipe.key}", (shards[0].first, shards[-1].span[1]))


def _objects_block(context: Context, shards: list[Shard], files: list[File], width: int) -> IndexBlock:
    """Return the block of some shards' objects. Its arrays are their boxes, as fractions of the stored picture."""
    folder = context.folder
    read_ids = partial(tables.read_columns, folder, columns=["frame_id"])
    frame_ids = pa.concat_tables(folder.map_reads(read_ids, [shard.file for shard in shards]))[0]
    blocks = [IndexBlock(np.zeros(0, FRAME), np.zeros((0, width), np.float16), np.zeros((0, 4), np.float32))]
    for table in folder.map_reads(partial(tables.read, folder, columns=[*ROW_COLUMNS, "embedding"]), files):
        objects = table.filter(pc.field("frame_id").isin(frame_ids) & pc.field("box").is_valid())
        if len(objects):
            frames, boxes = index_rows(objects)
            blocks.append(IndexBlock(frames, np.array(tables.arrays_in(objects["embedding"]), np.float16), boxes))
    return IndexBlock.joined(blocks)


def _tracks_block(column: str, context: Context, shards: list[Shard], files: list[File], width: int) -> IndexBlock:
    """Return the block of the likely tracks of the videos that end in some shards, with the vectors in a column."""
    catalogue = context.catalogue
    serials = range(shards[0].first, shards[-1].span[1])
    blocks = [IndexBlock(np.zeros(0, TRACK), np.zeros((0, width), np.float16))]
    for file in files:
        table = tables.read_columns(context.folder, file, ["frame_id", "track_id", "start", "end", "score", column])
        videos = catalogue.sources.get_many(pc.unique(tables.source_ids(table)).to_pylist()).values()
        ending = [video for video in videos if max(video.serials, default=-1) in serials]
        table = table.filter(tables.is_of(table, pa.array([video.source_id for video in ending], pa.string())))
        table = table.filter((pc.field("score") >= LIKELY_SCORE) & pc.field(column).is_valid())
        if len(table):
            read = partial(read_frame_columns, context.folder)
            frames = pa.concat_tables(context.folder.map_reads(read, catalogue.shards_of(ending)))
            blocks.append(_track_rows(table, frames, column))
    return IndexBlock.joined(blocks)


def _track_rows(tracks: pa.Table, frames: pa.Table, column: str) -> IndexBlock:
    """Convert tracks to rows of an index. A track whose stored frame is not among the `frames` is left out."""
    tracks = tracks.filter(pc.is_in(tracks["frame_id"], frames["frame_id"].combine_chunks()))
    own_frames = frames.take(pc.index_in(tracks["frame_id"], frames["frame_id"].combine_chunks()))
    rows = np.zeros(len(tracks), TRACK)
    rows[list(FRAME.names or ())] = frames_in(own_frames)
    rows["first"] = tracks["start"].to_numpy()
    rows["last"] = tracks["end"].to_numpy()
    rows["track_id"] = tracks["track_id"].to_numpy()
    return IndexBlock(rows, np.array(tables.arrays_in(tracks[column]), np.float16))
