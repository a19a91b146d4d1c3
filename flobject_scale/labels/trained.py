"""A store's detectors and probe, as queries use them."""

from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property

import numpy as np

from flobject_scale.encoders.builtin import model_file
from flobject_scale.encoders.descriptors import tokens_of, zoomed
from flobject_scale.errors import FlobjectError
from flobject_scale.labels.label_rows import current_detector
from flobject_scale.labels.methods.appearance import MIN_EXAMPLES, MIN_SIDE, Appearance
from flobject_scale.labels.methods.boxes import FeatureMap
from flobject_scale.labels.methods.detection import Detections, detect_in_windows, detect_on_patches
from flobject_scale.labels.methods.patch_detector import PatchDetector
from flobject_scale.labels.methods.patch_labels import Probe
from flobject_scale.labels.methods.scenes import Scene
from flobject_scale.media.framing import Framing
from flobject_scale.objects.analyzer import Analyzer, stored_analyzer
from flobject_scale.search.searcher import Searcher
from flobject_scale.store import tables
from flobject_scale.store.label_tables import class_positions
from flobject_scale.vision.picture import Box
from flobject_scale.vision.tokens import Tokens


class Trained:
    """Format 1 has all classes in one file. With learned features they are SVMs too, on pictures as they are stored."""

    def __init__(self, searcher: Searcher) -> None:
        self._searcher, state = searcher, searcher.state
        file = current_detector(state, searcher.settings.features)
        if file is None:
            uri = searcher.folder.uri
            raise FlobjectError(
                f"this store has not learnt from its present labels; run `flobject index --store {uri}`"
            )
        self._arrays = dict(tables.unpacked(searcher.folder.fetch(file)))
        self._files, self.is_of_format1 = [state.files[path] for path in file.inputs], "classes" in self._arrays
        self.classes: list[int] = [*self._arrays.get("classes", ()), *(each.counts["class"] for each in self._files)]

    def tokens(self, picture: np.ndarray) -> Tokens:
        return tokens_of(picture if self.is_of_format1 else zoomed(picture), self._searcher.settings)

    def probed(self, patches: np.ndarray) -> np.ndarray:
        """Return a grid with the chance of each class, and last of none."""
        probe = Probe(self._arrays["first"], self._arrays["second"])
        return probe.probabilities(patches, len(self._searcher.state.classes) + 1)

    def detect(
        self, picture: np.ndarray, scenes: Sequence[Scene], rates: np.ndarray, context: str, *, prune: bool
    ) -> Detections:
        if not self.classes:
            raise FlobjectError(f"no class has {MIN_EXAMPLES} boxes of {MIN_SIDE} px to learn from; import more labels")
        if not self._searcher.settings.features.feature_set.labels_from_tokens:
            return detect_in_windows(FeatureMap(picture), self._appearance, scenes, rates, context, prune=prune)
        tokens = self.tokens(picture)
        if self.is_of_format1:
            further = self.probed(tokens.patches())[..., class_positions(self._searcher.state.classes)[self.classes]]
            return detect_in_windows(
                FeatureMap(picture, further), self._appearance, scenes, rates, context, prune=prune
            )
        objects = self._objects(picture, tokens)
        return detect_on_patches(self._detectors, tokens.patches(), picture.shape, objects, scenes, rates, context)

    def _objects(self, picture: np.ndarray, tokens: Tokens) -> np.ndarray:
        """Return the boxes that the store's model of objects proposes, if it has one."""
        analyzer = self._analyzer
        found = (
            analyzer.interpret(analyzer.describe(picture, tokens), Framing(picture.shape, Box())).objects
            if analyzer
            else []
        )
        return np.array([each.box for each in found], np.float32).reshape(-1, 4)

    @cached_property
    def _analyzer(self) -> Analyzer | None:
        searcher = self._searcher
        if not model_file(searcher.state, searcher.settings.features):
            return None
        analyzer = stored_analyzer(searcher.catalogue, searcher.settings.flat())
        return (
            analyzer
            if analyzer.settings.features.weights == searcher.settings.features.weights and analyzer.head
            else None
        )

    @cached_property
    def _appearance(self) -> Appearance:
        parts = self._parts() or [self._arrays]
        return Appearance(
            *(np.concatenate([part[each.name] for part in parts], axis=-1) for each in fields(Appearance))
        )

    @cached_property
    def _detectors(self) -> list[PatchDetector]:
        return list(map(PatchDetector.from_arrays, self._parts()))

    def _parts(self) -> list[dict[str, np.ndarray]]:
        return [dict(tables.unpacked(self._searcher.folder.fetch(file))) for file in self._files]
