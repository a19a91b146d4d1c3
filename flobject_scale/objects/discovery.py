"""The objects of a frame of each shot, across the corpus."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pycocotools import mask as rle

from flobject_scale.encoders.batches import Batch
from flobject_scale.encoders.builtin import model_file
from flobject_scale.media import jpeg
from flobject_scale.media.framing import Framing
from flobject_scale.objects.analyzer import Analyzer, Described, stored_analyzer
from flobject_scale.objects.embedding import cover, descriptors_for_embedding, masked_mean, rounded_embedding
from flobject_scale.objects.groups import FRESH, Centres, update_groups
from flobject_scale.objects.indexing import drop_blocks_about, object_index, start_index
from flobject_scale.settings import Settings
from flobject_scale.stages.coverage import Coverage
from flobject_scale.stages.filling import fill
from flobject_scale.stages.frame_table import FrameTable
from flobject_scale.stages.table import Context, Row
from flobject_scale.stages.table_files import merge_small_files
from flobject_scale.stages.work import Work, timed
from flobject_scale.store.folder import File, Folder, versioned
from flobject_scale.store.index_files import OBJECT_INDEX
from flobject_scale.store.object_tables import OBJECTS, PLACE
from flobject_scale.vision.picture import Box

_VERSION = 1
_MOVING_SPEED = 0.75  # from which a cell of the motion grid moves
_MOVING_SHARE = 0.15  # of an object, that must lie in such cells for it to have moved


@dataclass(frozen=True)
class Discovered:
    frames: int  # that were due
    core_seconds: float  # the estimate for them


class Objects(FrameTable):
    """The table of discovered objects, with a row for each object of a frame."""

    stage = "discover"
    place = "objects"
    schema = OBJECTS
    reads = (*PLACE, "content_hash", "motion", "image")
    is_merged_by_its_stage = True

    def __init__(self, model: File, centres: Centres, *, uses_gpus: bool) -> None:
        self._model = model
        self._centres = centres
        self.recipe = versioned(model.sha256[:16], _VERSION)
        self.uses_gpus = uses_gpus

    def rows_for(self, context: Context, frames: pa.Table) -> Iterator[Row]:
        """Yield a row for each object in each frame, with the existing group that it fits, if any."""
        analyzer = _analyzer(context.folder, self._model, context.settings)
        pictures = Batch(map(jpeg.decode, frames["image"].to_pylist()), frames["content_hash"].to_pylist())
        all_tokens = pictures.tokens_if_used(analyzer.settings)
        for frame, picture, tokens in zip(frames.drop_columns("image").to_pylist(), pictures, all_tokens, strict=True):
            frame_columns = {name: frame[name] for name in PLACE}
            objects = list(_object_fields(analyzer, analyzer.describe(picture, tokens), frame["motion"]))
            for fields in objects:
                yield frame_columns | fields | {"group": self._centres.group_of(fields["embedding"])}
            if not objects:
                yield frame_columns  # a row without a box records that the frame is done

    def counts(self, rows: pa.Table) -> dict[str, int]:
        """Mark a new file as one that `update_groups` has yet to see."""
        return {FRESH: len(pc.unique(rows["frame_id"]))}

    def supersede(self, work: Work, files: Sequence[File]) -> None:
        """Drop the part of the index of objects that was built without the new rows."""
        if index := object_index(work.state):
            drop_blocks_about(work, [index.key], files)


@timed("discover")
def discover(
    work: Work, sources: Sequence[str] = (), *, every_frame: bool = False, dry_run: bool = False
) -> Discovered:
    """Find the objects in one stored frame of each shot, or in every frame, and sort them into groups.

    Frames that have results from the present model are left as they are.
    """
    analyzer = stored_analyzer(work.catalogue, work.settings.flat())
    features = analyzer.settings.features
    model = model_file(work.state, work.settings.features)
    assert model
    table = Objects(model, Centres.of(work.catalogue, features), uses_gpus=features.feature_set.uses_gpus)
    wanted = list(work.catalogue.chosen_sources(sources)) if sources else None
    if features.feature_set.indexes_objects and not dry_run:
        start_index(work, OBJECT_INDEX, table.recipe, features.weights, len(analyzer.vocabulary.projection))
    coverage = Coverage.EVERY_FRAME if every_frame else Coverage.EVERY_SHOT
    filled = fill(work, table, coverage=coverage, sources=wanted, dry_run=dry_run)
    current = list(filter(table.is_current, table.files(work.state)))
    if not dry_run and any(FRESH in file.counts for file in current):
        update_groups(work, features, current)
    if not dry_run:
        merge_small_files(work, table.place)
    return Discovered(*filled)


@lru_cache(maxsize=1)
def _analyzer(folder: Folder, model: File, settings: Settings) -> Analyzer:
    return Analyzer.from_bytes(folder.fetch(model), settings.flat())


def _object_fields(analyzer: Analyzer, described: Described, motion: list[float] | None) -> Iterator[dict[str, Any]]:
    """Yield the columns of each object in a stored frame. `motion` is the frame's flattened flow, if it has any."""
    picture, words, tokens = described
    analysis = analyzer.interpret(described, Framing(picture.shape, Box()))
    descriptors = descriptors_for_embedding(picture, tokens, analyzer.settings)
    speeds = np.linalg.norm(np.reshape(motion, (*words.shape, 2)), axis=2) if motion else None
    for number, region in enumerate(analysis.objects, 1):
        mask = analysis.instances == number
        yield vars(region) | {
            "moved": None if speeds is None else _has_moved(mask, speeds),
            "mask": rle.encode(np.asfortranarray(mask))["counts"].decode(),
            "embedding": rounded_embedding(masked_mean(mask, descriptors)),
        }


def _has_moved(mask: np.ndarray, speeds: np.ndarray) -> bool:
    """Tell whether enough of an object's (height, width) mask lies on moving cells of (rows, columns) speeds."""
    shares = cover(mask, speeds.shape)
    return bool(shares[speeds > _MOVING_SPEED].sum() >= _MOVING_SHARE * shares.sum())
