"""The two small networks that judge changes of shot. `benchmarks/fit_shots.py` fits them to footage that it edits."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

WEIGHTS_FILE = Path(__file__).with_name("networks.npz")


def chance_of(name: str, features: np.ndarray) -> np.ndarray:
    """Run the network "cut" or "gradual" on (steps, features), and return (steps, outputs) probabilities.

    It is a temporal convolutional network: a dense layer, residual layers that see the steps 1, 2, 4 and so on before
    and after each, and a dense layer with a sigmoid.
    """
    weights = _weights()
    hidden = np.maximum(features.astype(np.float32) @ weights[f"{name}.in"] + weights[f"{name}.in.bias"], 0)
    for number, (taps, bias) in enumerate(zip(weights[f"{name}.taps"], weights[f"{name}.taps.bias"], strict=True)):
        reach = 2**number
        padded = np.pad(hidden, ((reach, reach), (0, 0)), "edge")
        with_neighbours = np.hstack([padded[: -2 * reach], hidden, padded[2 * reach :]])
        hidden = hidden + np.maximum(with_neighbours @ taps + bias, 0)
    logits = hidden @ weights[f"{name}.out"] + weights[f"{name}.out.bias"]
    return 0.5 + 0.5 * np.tanh(logits / 2)  # the sigmoid, without overflow


@cache
def _weights() -> Mapping[str, np.ndarray]:
    """Load both networks' arrays, by names such as "cut.in.bias"."""
    with np.load(WEIGHTS_FILE) as arrays:
        return dict(arrays)
