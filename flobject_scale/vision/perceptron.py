"""A perceptron with one hidden layer. scikit-learn's has no dropout, and takes no soft, partial or grouped targets."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from flobject_scale.vision.optimisers import AdamW, affine_gradient

_LEARNING_RATE = 2.5e-3  # at the start; it falls linearly to zero
_WEIGHT_DECAY = 0.08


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
        first_optimiser = AdamW(first, _LEARNING_RATE, _WEIGHT_DECAY)
        second_optimiser = AdamW(second, _LEARNING_RATE, _WEIGHT_DECAY)
        for step in range(1, steps + 1):
            rows = random.integers(len(inputs), size=batch)
            is_kept = random.random((batch, input_size), np.float32) > dropout
            batch_inputs = inputs[rows] * (is_kept / np.float32(1 - dropout))
            hidden = np.maximum(batch_inputs @ first[:-1] + first[-1], 0)
            output_gradient = gradient(rows, hidden @ second[:-1] + second[-1]) / batch
            hidden_gradient = output_gradient @ second[:-1].T * (hidden > 0)
            pace = 1 - step / steps
            first_optimiser.update(affine_gradient(batch_inputs, hidden_gradient), pace)
            second_optimiser.update(affine_gradient(hidden, output_gradient), pace)
        return cls(first, second)

    def for_raw_inputs(self, shift: np.ndarray | float, scale: np.ndarray | float) -> Self:
        """Fold a standardisation into the first layer of a network that was trained on `(inputs - shift) / scale`."""
        weights = self.first[:-1] / np.reshape(scale, (-1, 1))
        bias = self.first[-1] - (np.reshape(shift, (-1, 1)) * weights).sum(axis=0)
        return self._replace(first=np.vstack([weights, bias]).astype(np.float32))
