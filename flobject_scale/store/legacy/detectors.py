"""Detectors of format 1, which kept an SVM for every class in the one file that now only lists the classes' files."""

from collections.abc import Mapping

import numpy as np

_SVM_ARRAYS = ("classes", "weights", "bias", "slopes")  # each has the classes along its last axis


def holds_svms(arrays: Mapping[str, np.ndarray]) -> bool:
    """Tell whether these are the arrays of a detector file of format 1."""
    return "classes" in arrays


def split_by_class(arrays: Mapping[str, np.ndarray]) -> dict[int, dict[str, np.ndarray]]:
    """Return the arrays that each class's file would hold today, by class id."""
    return {
        class_id: {name: arrays[name][..., [position]] for name in _SVM_ARRAYS}
        for position, class_id in enumerate(arrays["classes"].tolist())
    }
