"""The labelled images of a store, and what they say about another picture."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from flobject_scale.encoders.feature_sets import tokens_of
from flobject_scale.encoders.token_files import LABELLED, Shelf
from flobject_scale.errors import FlobjectError
from flobject_scale.media import jpeg
from flobject_scale.search.searcher import Among, Neighbour, Searcher
from flobject_scale.store import tables
from flobject_scale.store.label_tables import (
    Labels,
    class_positions,
    current_detector,
    labelled_images,
    objects_of,
)
from flobject_scale.store.log import State
from flobject_scale.vision.picture import resized

if TYPE_CHECKING:
    from flobject_scale.labels.methods.appearance import Appearance
    from flobject_scale.labels.methods.detection import Detections
    from flobject_scale.labels.methods.patch_labels import Probe

DETECT_NEIGHBOURS = 50
_PRIOR_SIDE, _PRIOR_IMAGES = 32, 1000


@dataclass
class LabelledImages:
    searcher: Searcher
    state: State

    def __post_init__(self) -> None:
        self.table = labelled_images(self.searcher.folder, self.state)
        if not len(self.table):
            uri = self.searcher.folder.uri
            raise FlobjectError(f"this store has no labels; add some with `flobject import-labels ... --store {uri}`")
        self.names = {number: name for name, number in sorted(self.state.classes.items(), key=lambda item: item[1])}
        self.settings, self.positions = self.searcher.settings(self.state), class_positions(self.state.classes)
        self._rows = {source: row for row, source in enumerate(self.table["source"].to_pylist())}

    def row(self, source: str) -> dict[str, Any]:
        return self.table.slice(self._rows[source], 1).to_pylist()[0]

    def twins(self, source: str, content_hash: int) -> list[str]:
        """The labelled images that are this very one, by name or by content."""
        same = np.flatnonzero(self.table["content_hash"].to_numpy() == content_hash)
        return [source, *self.table["source"].take(same).to_pylist()]

    def neighbours(self, picture: np.ndarray, k: int, without: Collection[str] = ()) -> list[Neighbour]:
        found = self.searcher.nearest(
            self.state, picture, k, among=Among(sources=self.table["source"], without=without)
        )
        if not found:
            raise FlobjectError("there is no other labelled image to learn from; import more labels")
        return found

    def neighbours_either_way(
        self, picture: np.ndarray, k: int, without: Collection[str] = ()
    ) -> tuple[list[Neighbour], list[int]]:
        """Among the images and their mirror images. Each one's step along x is 1, or -1 if it is mirrored."""
        both = [(each, step) for step in (1, -1) for each in self.neighbours(picture[:, ::step].copy(), k, without)]
        best = sorted(both, key=lambda pair: -pair[0].hit.score)[:k]
        return [each for each, _ in best], [step for _, step in best]

    def detect(
        self, picture: np.ndarray, context: str, without: Collection[str] = (), *, prune: bool = True
    ) -> "Detections":
        from flobject_scale.labels.methods.appearance import MIN_SIDE
        from flobject_scale.labels.methods.boxes import FeatureMap, as_fractions
        from flobject_scale.labels.methods.detection import detect
        from flobject_scale.labels.methods.scenes import Scene

        picture, appearance, scenes = self.as_stored(picture), self.appearance, []
        positions = {class_id: k for k, class_id in enumerate(appearance.classes.tolist())}
        for neighbour in self.neighbours(picture, DETECT_NEIGHBOURS, without) if context != "none" else ():
            row = self.row(neighbour.hit.source)
            known = [
                each
                for each in objects_of(row)
                if each.id in positions and min(each.box[2:]) >= MIN_SIDE and "crowd" not in each.flags
            ]
            boxes = as_fractions(np.array([each.box for each in known]), (row["height"], row["width"]))
            scenes.append(Scene(np.array([positions[each.id] for each in known], int), boxes))
        further = None
        if self.settings.features.is_learned:
            probed = self.probe.probabilities(tokens_of(picture, self.settings).patches())
            further = probed[..., self.positions[appearance.classes]]
        return detect(FeatureMap(picture, further), appearance, scenes, context, prune=prune)

    def as_stored(self, picture: np.ndarray) -> np.ndarray:
        """Compression takes the grain out of the labelled images' skies, so a query's must go too."""
        return jpeg.decode(jpeg.encode(picture, self.settings.extract.quality))

    @cached_property
    def appearance(self) -> "Appearance":
        from flobject_scale.labels.methods.appearance import Appearance

        if not len(self._trained["classes"]):
            raise FlobjectError("no class has five boxes of 12 px or more to learn from; import more labels")
        return Appearance(*(self._trained[field.name] for field in fields(Appearance)))

    @cached_property
    def probe(self) -> "Probe":
        from flobject_scale.labels.methods.patch_labels import Probe

        return Probe(*(self._trained[field.name] for field in fields(Probe)))

    @cached_property
    def _trained(self) -> dict[str, np.ndarray]:
        file = current_detector(self.state, self.settings.features)
        if file is None:
            uri = self.searcher.folder.uri
            raise FlobjectError(
                f"this store has not learnt from its present labels; run `flobject index --store {uri}`"
            )
        return dict(tables.unpacked(self.searcher.folder.fetch(file)))

    @cached_property
    def shelf(self) -> Shelf:
        files = self.state.of_kind(LABELLED)
        return Shelf(self.searcher.folder, [file for file in files if file.recipe == self.settings.features.weights])

    @cached_property
    def prior(self) -> list[np.ndarray]:
        """For each class, how often it is at each place."""
        counts = np.zeros((len(self.names) + 1, _PRIOR_SIDE, _PRIOR_SIDE), np.float32)
        for row in self.table.take(np.argsort(self.table["content_hash"].to_numpy())[:_PRIOR_IMAGES]).to_pylist():
            mask = resized(Labels.of(row).mask, _PRIOR_SIDE, _PRIOR_SIDE, cv2.INTER_NEAREST_EXACT)
            counts[(self.positions[mask], *np.indices(mask.shape))] += 1
        smooth = np.array([cv2.GaussianBlur(plane, (0, 0), 2) for plane in counts[:-1]]) + 1e-6
        return list(smooth / smooth.sum(axis=0))
