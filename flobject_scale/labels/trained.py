"""A store's detectors and probe, as queries use them."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from flobject_scale.encoders.builtin import model_file
from flobject_scale.encoders.descriptors import tokens_of, tokens_of_each, zoomed
from flobject_scale.encoders.token_cache import LABELLED, token_files
from flobject_scale.labels.methods.appearance import Appearance
from flobject_scale.labels.methods.boxes import FeatureMap
from flobject_scale.labels.methods.detection import Detections, detect_in_windows, detect_on_patches
from flobject_scale.labels.methods.patch_detector import PatchDetector
from flobject_scale.labels.methods.patch_labels import Probe
from flobject_scale.labels.methods.scenes import Scene
from flobject_scale.media.framing import Framing
from flobject_scale.objects.analyzer import Analyzer, stored_analyzer
from flobject_scale.search.searcher import Searcher
from flobject_scale.store.detector_files import DetectorFiles
from flobject_scale.store.folder import File
from flobject_scale.vision.picture import Box
from flobject_scale.vision.tokens import Tokens


class Trained:
    """The detectors and the probe of a store's present labels. Each is loaded when it is first needed."""

    def __init__(self, searcher: Searcher, files: DetectorFiles) -> None:
        self._searcher = searcher
        self._files = files
        self.classes = files.class_ids  # of those that have a detector

    def tokens(self, picture: np.ndarray) -> Tokens:
        """Return a picture's tokens, at the scale at which the labelled images' were computed."""
        return tokens_of(zoomed(picture), self._searcher.settings)

    def token_files(self) -> list[File]:
        """Return the files that hold the labelled images' tokens."""
        return token_files(self._searcher.state, self._searcher.settings.features, LABELLED)

    def probed(self, patches: np.ndarray) -> np.ndarray:
        """Run the probe on (rows, columns, d) patches, and return a grid of C + 1 probabilities, with "none" last."""
        probe = Probe(self._files.shared_arrays["first"], self._files.shared_arrays["second"])
        return probe.probabilities(patches, len(self._searcher.state.classes) + 1)

    def detect(
        self, picture: np.ndarray, scenes: Sequence[Scene], rates: np.ndarray, context: str, *, prune: bool
    ) -> Detections:
        """Run the feature set's detectors on a picture. The other arguments are those of `detect_in_windows`."""
        if not self._searcher.settings.features.feature_set.labels_from_tokens:
            return detect_in_windows(FeatureMap(picture), self._appearance, scenes, rates, context, prune=prune)
        tokens = self.tokens(picture)
        objects = self._object_boxes(picture, tokens)
        encode = partial(tokens_of_each, settings=self._searcher.settings)
        by_class = [detector.detect(picture, tokens, objects, encode) for detector in self._detectors]
        return detect_on_patches(self._detectors, by_class, picture.shape, scenes, rates, context)

    def _object_boxes(self, picture: np.ndarray, tokens: Tokens) -> np.ndarray:
        """Return the (n, 4) boxes from the store's model of objects, if it has one and a detector needs them."""
        if all(detector.box_head for detector in self._detectors) or self._analyzer is None:
            return np.empty((0, 4), np.float32)
        described = self._analyzer.describe(picture, tokens)
        analysis = self._analyzer.interpret(described, Framing(picture.shape, Box()))
        return np.array([region.box for region in analysis.objects], np.float32).reshape(-1, 4)

    @cached_property
    def _analyzer(self) -> Analyzer | None:
        """The store's model of objects, if it has a segmentation head that reads the same tokens as the detectors."""
        settings = self._searcher.settings
        if not model_file(self._searcher.state, settings.features):
            return None
        analyzer = stored_analyzer(self._searcher.catalogue, settings.flat())
        has_same_weights = analyzer.settings.features.weights == settings.features.weights
        return analyzer if has_same_weights and analyzer.head else None

    @cached_property
    def _appearance(self) -> Appearance:
        return Appearance.joined(self._files.class_arrays())

    @cached_property
    def _detectors(self) -> list[PatchDetector]:
        return [PatchDetector.from_arrays(arrays) for arrays in self._files.class_arrays()]
