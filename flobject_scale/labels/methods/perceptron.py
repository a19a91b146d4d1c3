"""A perceptron with one hidden layer. scikit-learn's has no dropout, and takes no soft, partial or grouped targets."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

_LEARNING_RATE = 2.5e-3  # at the start; it falls linearly to zero
_WEIGHT_DECAY = 0.08
_MEAN_RATE = 0.1  # 1 less Adam's beta 1
_SQUARE_RATE = 0.01  # 1 less its beta 2


class Perceptron(NamedTuple):
    """The last row of each layer is its bias."""

    first: np.ndarray  # (inputs + 1, hidden); detector files store the layers under these names
    second: np.ndarray  # (hidden + 1, outputs)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Return the (n, outputs) logits of (n, inputs) rows."""
        hidden = np.maximum(inputs @ self.first[:-1] + self.first[-1], 0)
        return hidden @ self.second[:-1] + self.second[-1]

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
        """Train by AdamW on (n, d) inputs of about unit variance. `shape` is the width of the hidden and last layers.

        `gradient` takes a batch's row numbers and outputs, and returns the loss's derivative by those outputs.
        """
        hidden_size, output_size = shape
        input_size = inputs.shape[1]
        initial_weights = random.normal(0, input_size**-0.5, (input_size, hidden_size))
        first = np.vstack([initial_weights, np.zeros(hidden_size)]).astype(np.float32)
        second = np.zeros((hidden_size + 1, output_size), np.float32)
        first_optimiser = _AdamW(first, steps)
        second_optimiser = _AdamW(second, steps)
        for step in range(1, steps + 1):
            rows = random.integers(len(inputs), size=batch)
            is_kept = random.random((batch, input_size), np.float32) > dropout
            batch_inputs = inputs[rows] * (is_kept / np.float32(1 - dropout))
            hidden = np.maximum(batch_inputs @ first[:-1] + first[-1], 0)
            output_gradient = gradient(rows, hidden @ second[:-1] + second[-1]) / batch
            hidden_gradient = output_gradient @ second[:-1].T * (hidden > 0)
            first_optimiser.update(step, batch_inputs, hidden_gradient)
            second_optimiser.update(step, hidden, output_gradient)
        return cls(first, second)

    def for_raw_inputs(self, shift: np.ndarray | float, scale: np.ndarray | float) -> Self:
        """Fold a standardisation into the first layer of a network that was trained on `(inputs - shift) / scale`."""
        weights = self.first[:-1] / np.reshape(scale, (-1, 1))
        bias = self.first[-1] - (np.reshape(shift, (-1, 1)) * weights).sum(axis=0)
        return self._replace(first=np.vstack([weights, bias]).astype(np.float32))


class _AdamW:
    """Updates one layer in place, from running means of its gradient and squared gradient."""

    def __init__(self, layer: np.ndarray, steps: int) -> None:
        self._layer = layer
        self._steps = steps
        self._mean = np.zeros_like(layer)
        self._mean_square = np.zeros_like(layer)

    def update(self, step: int, inputs: np.ndarray, output_gradient: np.ndarray) -> None:
        """Take a step, counted from 1, from a batch's inputs to the layer and the gradient at its outputs."""
        gradient = np.vstack([inputs.T @ output_gradient, output_gradient.sum(axis=0)])
        self._mean += _MEAN_RATE * (gradient - self._mean)
        self._mean_square += _SQUARE_RATE * (gradient * gradient - self._mean_square)
        unbiased_square = self._mean_square / (1 - (1 - _SQUARE_RATE) ** step)
        direction = self._mean / (np.sqrt(unbiased_square) + 1e-8)
        self._layer -= _LEARNING_RATE * (1 - step / self._steps) * (direction + _WEIGHT_DECAY * self._layer)
