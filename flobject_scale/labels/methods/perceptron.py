"""A perceptron with one hidden layer. scikit-learn's has no dropout, and takes no soft, partial or grouped targets."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

_RATE, _DECAY = 2.5e-3, 0.08


class Perceptron(NamedTuple):
    """The last row of each layer is its bias."""

    first: np.ndarray
    second: np.ndarray

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return np.maximum(inputs @ self.first[:-1] + self.first[-1], 0) @ self.second[:-1] + self.second[-1]

    @classmethod
    def learn(
        cls,
        inputs: np.ndarray,
        gradient: Callable[[np.ndarray, np.ndarray], np.ndarray],
        shape: tuple[int, int],
        steps: int,
        random: np.random.Generator,
        *,
        batch: int = 256,
        dropout: float = 0.2,
    ) -> Self:
        """Train by AdamW on inputs of about unit variance. `shape` is the width of the hidden and the last layer.

        `gradient` takes some rows' numbers and their outputs, and returns the derivative of their loss.
        """
        (hidden, outputs), size = shape, inputs.shape[1]
        first = np.vstack([random.normal(0, size**-0.5, (size, hidden)), np.zeros(hidden)]).astype(np.float32)
        layers = first, second = first, np.zeros((hidden + 1, outputs), np.float32)
        means, squares = ([np.zeros_like(layer) for layer in layers] for _ in range(2))
        for step in range(1, steps + 1):
            rows = random.integers(len(inputs), size=batch)
            seen = inputs[rows] * ((random.random((batch, size), np.float32) > dropout) / np.float32(1 - dropout))
            middle = np.maximum(seen @ first[:-1] + first[-1], 0)
            outer = gradient(rows, middle @ second[:-1] + second[-1]) / batch
            inner = outer @ second[:-1].T * (middle > 0)
            for layer, mean, square, below, above in zip(
                layers, means, squares, (seen, middle), (inner, outer), strict=True
            ):
                slope = np.vstack([below.T @ above, above.sum(axis=0)])
                mean += 0.1 * (slope - mean)
                square += 0.01 * (slope * slope - square)
                layer -= (
                    _RATE * (1 - step / steps) * (mean / (np.sqrt(square / (1 - 0.99**step)) + 1e-8) + _DECAY * layer)
                )
        return cls(first, second)

    def taking(self, shift: np.ndarray | float, scale: np.ndarray | float) -> Self:
        """Return it for raw inputs, where it was trained on `(inputs - shift) / scale`."""
        weights = self.first[:-1] / np.reshape(scale, (-1, 1))
        first = np.vstack([weights, self.first[-1] - (np.reshape(shift, (-1, 1)) * weights).sum(axis=0)])
        return self._replace(first=first.astype(np.float32))
