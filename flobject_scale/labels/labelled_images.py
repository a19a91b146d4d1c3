"""The labelled images of a store, and what they say about another picture."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from flobject_scale.encoders.base import Encoder, serving_encoder
from flobject_scale.encoders.token_cache import TokenCache
from flobject_scale.errors import FlobjectError
from flobject_scale.labels.converted import ConvertedTrained
from flobject_scale.labels.kinds import Positions, is_typical, task_for, typical_counts
from flobject_scale.labels.label_rows import current_detector
from flobject_scale.labels.lookups import LABELLED_INDEX, labelled_index
from flobject_scale.labels.methods.appearance import MIN_EXAMPLES, MIN_SIDE
from flobject_scale.labels.methods.boxes import as_fractions
from flobject_scale.labels.methods.detection import Detections
from flobject_scale.labels.methods.scenes import Scene
from flobject_scale.labels.trained import Trained
from flobject_scale.media import jpeg
from flobject_scale.names import Task
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.nearest import BlockIndex, FrameIndex
from flobject_scale.search.searcher import Hit, Searcher
from flobject_scale.store.detector_files import DetectorFiles
from flobject_scale.store.index_files import IndexFiles
from flobject_scale.store.label_tables import HOW_TO_LABEL, labelled_images, objects_of
from flobject_scale.vision.picture import resized

DETECT_NEIGHBOURS = 50
_PRIOR_SIDE = 32
_PRIOR_IMAGES = 1000


@dataclass
class LabelledImages:
    """A store's labels, with what has been indexed and trained from them. Each part is loaded when first needed."""

    searcher: Searcher

    def __post_init__(self) -> None:
        self.table = labelled_images(self.searcher.catalogue)
        if not len(self.table):
            raise FlobjectError(f"this store has no labels; {HOW_TO_LABEL}")
        self.state = self.searcher.state
        self.settings = self.searcher.settings
        self.names = dict(sorted((class_id, name) for name, class_id in self.state.classes.items()))
        self._row_numbers = {source_id: number for number, source_id in enumerate(self.table["source_id"].to_pylist())}

    def row(self, hit: Hit) -> dict[str, Any]:
        """Return the row of the labels table for a hit's image."""
        return self.table.slice(self._row_numbers[hit.source_id], 1).to_pylist()[0]

    def twins(self, name: str, content_hash: int) -> list[str]:
        """Return the ids of the sources that are the same image as a query: by its name, or labelled with its hash."""
        same = np.flatnonzero(self.table["content_hash"].to_numpy() == content_hash)
        return [*self.searcher.catalogue.source_ids([name]), *self.table["source_id"].take(same).to_pylist()]

    def neighbours(self, picture: np.ndarray, k: int, without: Collection[str] = ()) -> list[Hit]:
        """Return the `k` labelled images whose scenes are most like a picture's, but for the sources in `without`."""
        encoder, index, sources = self._index
        allowed = FrameFilter(sources, without, frames=len(self._row_numbers))
        hits = self.searcher.nearest_in(encoder, index, picture, k, allowed)
        if not hits:
            raise FlobjectError("there is no other labelled image to learn from; import more labels")
        return hits

    def neighbours_either_way(
        self, picture: np.ndarray, k: int, without: Collection[str] = ()
    ) -> tuple[list[Hit], list[int]]:
        """Return the `k` best neighbours of a picture and of its mirror image, with a column step for each.

        The step is 1, or -1 if the neighbour must be mirrored, as in `image[:, ::step]`.
        """
        candidates = []
        for step in (1, -1):
            candidates += [(hit, step) for hit in self.neighbours(picture[:, ::step].copy(), k, without)]
        best = sorted(candidates, key=lambda pair: -pair[0].score)[:k]
        return [hit for hit, _ in best], [step for _, step in best]

    @cached_property
    def _index(self) -> tuple[Encoder, FrameIndex, Collection[str] | None]:
        """The encoder and index that find neighbours, and the sources to keep to, or None for all in the index.

        The labelled images have an index of their own. Until a writer has made it, the store's whole index serves.
        """
        folder = self.searcher.folder
        by = self.settings.features.scene_kind
        encoder = serving_encoder(folder, self.state, self.settings, by)
        if encoder and (file := labelled_index(self.state, encoder)):
            return encoder, BlockIndex(self.searcher.cache, IndexFiles(LABELLED_INDEX, [file], [], None)), None
        encoder, index = self.searcher.opened(by)
        return encoder, index, self._row_numbers.keys()

    @cached_property
    def task(self) -> Task:
        """The task that suits the labels: "parse" for whole scenes, and "detect" for single objects."""
        return task_for(self.table, self.state.classes)

    @cached_property
    def positions(self) -> Positions:
        return Positions(self.state.classes, self.task)

    @cached_property
    def trained(self) -> Trained:
        """The detectors and probe of the present labels. It is an error if there are none yet."""
        folder = self.searcher.folder
        listing = current_detector(self.state, self.settings.features)
        if listing is None:
            raise FlobjectError(
                f"this store has not learnt from its present labels; run `flobject index --store {folder.uri}`"
            )
        files = DetectorFiles(folder, self.state, listing)
        if files.is_converted and self.settings.features.feature_set.labels_from_tokens:
            return ConvertedTrained(self.searcher, files)
        return Trained(self.searcher, files)

    def detect(
        self, picture: np.ndarray, context: str | None, without: Collection[str] = (), *, prune: bool = False
    ) -> Detections:
        """Detect objects in a working picture. Unless `context` is "none", its neighbours say where to expect them."""
        trained = self.trained
        picture = self.as_stored(picture)
        context = context or self.settings.features.feature_set.best_context
        neighbours = [] if context == "none" else self.neighbours(picture, DETECT_NEIGHBOURS, without)
        if not trained.classes:
            raise FlobjectError(f"no class has {MIN_EXAMPLES} boxes of {MIN_SIDE} px to learn from; import more labels")
        position_of = {class_id: position for position, class_id in enumerate(trained.classes)}
        scenes = [_scene_of(self.row(hit), position_of) for hit in neighbours]
        return trained.detect(picture, scenes, self._rates, context, prune=prune)

    @cached_property
    def _rates(self) -> np.ndarray:
        """The mean number of objects in a labelled image, for each class that has a detector."""
        counts = typical_counts(self.table.select(["objects"]).to_pylist())
        return np.array([counts[class_id] for class_id in self.trained.classes]) / len(self.table)

    def as_stored(self, picture: np.ndarray) -> np.ndarray:
        """Pass a picture through JPEG at the store's quality, so that it loses its grain as the labelled images did."""
        return jpeg.decode(jpeg.encode(picture, self.settings.extract.quality))

    @cached_property
    def tokens(self) -> TokenCache:
        """The labelled images' stored tokens, by content hash."""
        return TokenCache(self.searcher.folder, self.trained.token_files())

    @cached_property
    def prior(self) -> list[np.ndarray]:
        """The location prior: a (32, 32) map of each class's probability, and then a map for "none of these"."""
        # The last plane collects the unknown pixels, whose position is -1, and is dropped.
        counts = np.zeros((len(self.names) + 2, _PRIOR_SIDE, _PRIOR_SIDE), np.float32)
        ys, xs = np.indices((_PRIOR_SIDE, _PRIOR_SIDE))
        sample = np.argsort(self.table["content_hash"].to_numpy())[:_PRIOR_IMAGES]
        for row in self.table.take(sample).to_pylist():
            positions = resized(self.positions.of(row), _PRIOR_SIDE, _PRIOR_SIDE, cv2.INTER_NEAREST_EXACT)
            counts[positions, ys, xs] += 1  # at each pixel, in the plane of its class
        smooth = np.array([cv2.GaussianBlur(plane, (0, 0), 2) for plane in counts[:-1]]) + 1e-6
        return list(smooth / smooth.sum(axis=0))


def _scene_of(row: dict[str, Any], position_of: dict[int, int]) -> Scene:
    """Return a labelled image's typical objects of the detected classes. `position_of` numbers those, by class id."""
    instances = [instance for instance in objects_of(row) if instance.id in position_of and is_typical(instance)]
    positions = np.array([position_of[instance.id] for instance in instances], int)
    boxes = np.array([instance.box for instance in instances])
    return Scene(positions, as_fractions(boxes, (row["height"], row["width"])))
