"""Running the learned detectors that `store.legacy` converts, until a writer has replaced them.

They are SVMs on sliding windows, as classic ones are, and each also sees the probe's probability of its class. No
conversion can turn them into detectors on patch tokens, and a store that is read-only cannot train those.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from flobject_scale.encoders.descriptors import tokens_of
from flobject_scale.encoders.token_cache import LABELLED
from flobject_scale.labels.methods.appearance import FEATURES, Appearance
from flobject_scale.labels.methods.boxes import CELLS, CHANNELS, FeatureMap
from flobject_scale.labels.methods.detection import Detections, detect_in_windows
from flobject_scale.labels.methods.scenes import Scene
from flobject_scale.labels.trained import Trained
from flobject_scale.store.folder import File
from flobject_scale.store.label_tables import class_positions
from flobject_scale.vision.tokens import Tokens


class ConvertedTrained(Trained):
    """Detectors and a probe that learnt from pictures at their stored size, with no zoom."""

    def tokens(self, picture: np.ndarray) -> Tokens:
        return tokens_of(picture, self._searcher.settings)

    def token_files(self) -> list[File]:
        return self._searcher.state.of_kind(LABELLED)

    def detect(
        self, picture: np.ndarray, scenes: Sequence[Scene], rates: np.ndarray, context: str, *, prune: bool
    ) -> Detections:
        """Score sliding windows on gradients, colour and the probe's probabilities of the detected classes."""
        probabilities = self.probed(self.tokens(picture).patches())
        positions = class_positions(self._searcher.state.classes)[self.classes]
        features = FeatureMap(picture, probabilities[..., positions])
        return detect_in_windows(features, self._appearance, scenes, rates, context, prune=prune)

    @cached_property
    def _appearance(self) -> Appearance:
        return _AppearanceWithProbe.joined(self._files.class_arrays())


class _AppearanceWithProbe(Appearance):
    """SVMs whose usual weights are followed by one for each cell of their own class's probability."""

    def products(self, features: np.ndarray) -> np.ndarray:
        """Return (n, C) dot products of the weights with features whose cells have a further channel for each class."""
        cells = features.reshape(len(features), CELLS, -1)
        usual = cells[..., :CHANNELS].reshape(-1, FEATURES)
        probabilities = cells[..., CHANNELS : CHANNELS + len(self.classes)]
        return usual @ self.weights[:FEATURES] + np.einsum("nck,ck->nk", probabilities, self.weights[FEATURES:])
