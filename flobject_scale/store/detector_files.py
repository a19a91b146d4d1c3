"""Reading a store's detectors. Each class has a file, and one more file lists those and holds any probe."""

import math

import numpy as np

from flobject_scale.settings import Features
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.legacy import detectors as legacy
from flobject_scale.store.log import State


class DetectorFiles:
    """The arrays of the detectors that one file lists."""

    def __init__(self, folder: Folder, state: State, listing: File) -> None:
        """Read `listing`, whose inputs are the classes' own files. In format 1, it held all classes' SVMs itself."""
        self._folder = folder
        self._class_files = [state.files[path] for path in listing.inputs]
        self.shared_arrays = self._read(listing)  # the probe's, with learned features
        self.is_converted = legacy.holds_svms(self.shared_arrays)
        self._converted = legacy.split_by_class(self.shared_arrays) if self.is_converted else {}
        self.class_ids = [*self._converted, *(file.counts["class"] for file in self._class_files)]

    def class_arrays(self) -> list[dict[str, np.ndarray]]:
        """Read the arrays of each class's detector, in the order of `class_ids`."""
        return [*self._converted.values(), *map(self._read, self._class_files)]

    def _read(self, file: File) -> dict[str, np.ndarray]:
        return dict(tables.unpacked(self._folder.fetch(file)))


def images_learnt_from(listing: File, features: Features) -> float:
    """Return how many labelled images the detectors learnt from, which decides when they are trained again.

    `listing` is the file that lists the detectors. Format 1 did not record the number, so there it counts as all.
    Detectors of an outdated version count as having seen fewer than any store has.
    """
    if listing.counts.get("version", 1) < features.feature_set.detector_version:
        return -math.inf
    return listing.counts.get("images", math.inf)
