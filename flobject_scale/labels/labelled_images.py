"""The labelled images of a store, and what they say about another picture."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from flobject_scale.encoders.base import Encoder, serving_encoder
from flobject_scale.encoders.token_cache import LABELLED, TokenCache, token_files
from flobject_scale.errors import FlobjectError
from flobject_scale.labels.kinds import Positions, is_typical, task_for, typical_counts
from flobject_scale.labels.lookups import LABELLED_INDEX, labelled_index
from flobject_scale.labels.methods.boxes import as_fractions
from flobject_scale.labels.methods.detection import Detections
from flobject_scale.labels.methods.scenes import Scene
from flobject_scale.labels.trained import Trained
from flobject_scale.media import jpeg
from flobject_scale.names import Task
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.nearest import BlockIndex, Index
from flobject_scale.search.searcher import Hit, Searcher
from flobject_scale.store.index_files import IndexFiles
from flobject_scale.store.label_tables import HOW_TO_LABEL, labelled_images, objects_of
from flobject_scale.vision.picture import resized

DETECT_NEIGHBOURS = 50
_PRIOR_SIDE, _PRIOR_IMAGES = 32, 1000


@dataclass
class LabelledImages:
    searcher: Searcher

    def __post_init__(self) -> None:
        self.table, self.state = labelled_images(self.searcher.catalogue), self.searcher.state
        if not len(self.table):
            raise FlobjectError(f"this store has no labels; {HOW_TO_LABEL}")
        self.names = {number: name for name, number in sorted(self.state.classes.items(), key=lambda item: item[1])}
        self.settings = self.searcher.settings
        self._rows = {key: row for row, key in enumerate(self.table["source_id"].to_pylist())}

    def row(self, hit: Hit) -> dict[str, Any]:
        return self.table.slice(self._rows[hit.source_id], 1).to_pylist()[0]

    def twins(self, name: str, content_hash: int) -> list[str]:
        """Return the ids of the labelled images that are this very one, by name or by content."""
        same = np.flatnonzero(self.table["content_hash"].to_numpy() == content_hash)
        return [*self.searcher.catalogue.source_ids([name]), *self.table["source_id"].take(same).to_pylist()]

    def neighbours(self, picture: np.ndarray, k: int, without: Collection[str] = ()) -> list[Hit]:
        encoder, index, sources = self._index
        allowed = FrameFilter(sources, without, frames=len(self._rows))
        if not (found := self.searcher.nearest_in(encoder, index, picture, k, allowed)):
            raise FlobjectError("there is no other labelled image to learn from; import more labels")
        return found

    def neighbours_either_way(
        self, picture: np.ndarray, k: int, without: Collection[str] = ()
    ) -> tuple[list[Hit], list[int]]:
        """Return the nearest of the images and their mirror images, and for each 1, or -1 if it is mirrored."""
        both = [(each, step) for step in (1, -1) for each in self.neighbours(picture[:, ::step].copy(), k, without)]
        best = sorted(both, key=lambda pair: -pair[0].score)[:k]
        return [each for each, _ in best], [step for _, step in best]

    @cached_property
    def _index(self) -> tuple[Encoder, Index, Collection[str] | None]:
        """Their own index or, until a writer has made that, the store's and their ids."""
        folder, by = self.searcher.folder, self.settings.features.scene_kind
        encoder = serving_encoder(folder, self.state, self.settings, by)
        if encoder and (file := labelled_index(self.state, encoder)):
            return encoder, BlockIndex(folder, IndexFiles(LABELLED_INDEX, [file], [], None)), None
        return *self.searcher.opened(by), self._rows.keys()

    @cached_property
    def task(self) -> Task:
        """The one that suits the labels."""
        return task_for(self.table, self.state.classes)

    @cached_property
    def positions(self) -> Positions:
        return Positions(self.state.classes, self.task)

    @cached_property
    def trained(self) -> Trained:
        return Trained(self.searcher)

    def detect(
        self, picture: np.ndarray, context: str | None, without: Collection[str] = (), *, prune: bool = False
    ) -> Detections:
        picture = self.as_stored(picture)
        context = context or self.settings.features.feature_set.best_context
        scenes = []
        positions = {class_id: k for k, class_id in enumerate(self.trained.classes)}
        for row in map(self.row, self.neighbours(picture, DETECT_NEIGHBOURS, without) if context != "none" else ()):
            known = [each for each in objects_of(row) if each.id in positions and is_typical(each)]
            boxes = as_fractions(np.array([each.box for each in known]), (row["height"], row["width"]))
            scenes.append(Scene(np.array([positions[each.id] for each in known], int), boxes))
        return self.trained.detect(picture, scenes, self._rates, context, prune=prune)

    @cached_property
    def _rates(self) -> np.ndarray:
        counts = typical_counts(self.table.select(["objects"]).to_pylist())
        return np.array([counts[class_id] for class_id in self.trained.classes]) / len(self.table)

    def as_stored(self, picture: np.ndarray) -> np.ndarray:
        """Return it through JPEG, which takes the grain out of its sky as it did from the labelled images'."""
        return jpeg.decode(jpeg.encode(picture, self.settings.extract.quality))

    @cached_property
    def tokens(self) -> TokenCache:
        files = token_files(self.state, self.settings.features, LABELLED)
        return TokenCache(self.searcher.folder, self.state.of_kind(LABELLED) if self.trained.is_of_format1 else files)

    @cached_property
    def prior(self) -> list[np.ndarray]:
        """For each class, and then for none of them, how often it is at each place."""
        counts = np.zeros((len(self.names) + 2, _PRIOR_SIDE, _PRIOR_SIDE), np.float32)
        for row in self.table.take(np.argsort(self.table["content_hash"].to_numpy())[:_PRIOR_IMAGES]).to_pylist():
            positions = resized(self.positions.of(row), _PRIOR_SIDE, _PRIOR_SIDE, cv2.INTER_NEAREST_EXACT)
            counts[(positions, *np.indices(positions.shape))] += 1
        smooth = np.array([cv2.GaussianBlur(plane, (0, 0), 2) for plane in counts[:-1]]) + 1e-6
        return list(smooth / smooth.sum(axis=0))
