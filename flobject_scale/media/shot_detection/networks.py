"""The two small networks that judge changes of shot. `benchmarks/fit_shots.py` fits them to footage that it edits."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

WEIGHTS = Path(__file__).with_name("networks.npz")


def chance_of(name: str, features: np.ndarray) -> np.ndarray:
    """Return a row of probabilities for each row. Residual layers also see the rows 1, 2, 4 and so on around it."""
    weights = _weights()
    hidden = np.maximum(features.astype(np.float32) @ weights[f"{name}.in"] + weights[f"{name}.in.bias"], 0)
    for number, (taps, bias) in enumerate(zip(weights[f"{name}.taps"], weights[f"{name}.taps.bias"], strict=True)):
        reach = 2**number
        padded = np.pad(hidden, ((reach, reach), (0, 0)), "edge")
        hidden = hidden + np.maximum(np.hstack([padded[: -2 * reach], hidden, padded[2 * reach :]]) @ taps + bias, 0)
    return 0.5 + 0.5 * np.tanh((hidden @ weights[f"{name}.out"] + weights[f"{name}.out.bias"]) / 2)


@cache
def _weights() -> Mapping[str, np.ndarray]:
    with np.load(WEIGHTS) as arrays:
        return dict(arrays)
