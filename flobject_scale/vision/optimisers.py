"""Optimisers for the small networks that are trained in numpy. Each updates one layer in place."""

import numpy as np

_MEAN_RATE = 0.1  # 1 less the momentum, which is Adam's beta 1
_SQUARE_RATE = 0.01  # 1 less its beta 2
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the coefficients of Muon's quintic iteration
_NEWTON_SCHULZ_STEPS = 4


def affine_gradient(inputs: np.ndarray, output_gradient: np.ndarray) -> np.ndarray:
    """Return the gradient of a layer whose last row is its bias, from its (n, i) inputs and the (n, o) gradient."""
    return np.vstack([inputs.T @ output_gradient, output_gradient.sum(axis=0)])


class AdamW:
    """Divides the gradient's running mean by the root of its running mean square (Loshchilov and Hutter, 2019)."""

    def __init__(self, layer: np.ndarray, rate: float, weight_decay: float) -> None:
        self._layer = layer
        self._rate = rate
        self._weight_decay = weight_decay
        self._steps = 0
        self._mean = np.zeros_like(layer)
        self._mean_square = np.zeros_like(layer)

    def update(self, gradient: np.ndarray, pace: float) -> None:
        """Take a step, at `pace` times the learning rate."""
        self._steps += 1
        self._mean += _MEAN_RATE * (gradient - self._mean)
        self._mean_square += _SQUARE_RATE * (gradient * gradient - self._mean_square)
        unbiased_square = self._mean_square / (1 - (1 - _SQUARE_RATE) ** self._steps)
        direction = self._mean / (np.sqrt(unbiased_square) + 1e-8)
        self._layer -= self._rate * pace * (direction + self._weight_decay * self._layer)


class Muon:
    """Orthogonalises the gradient's running mean (Jordan et al., 2024). Hidden layers then need far fewer steps."""

    def __init__(self, layer: np.ndarray, rate: float, weight_decay: float) -> None:
        self._layer = layer
        self._rate = rate
        self._weight_decay = weight_decay
        self._mean = np.zeros_like(layer)

    def update(self, gradient: np.ndarray, pace: float) -> None:
        """Take a step, at `pace` times the learning rate."""
        self._mean += _MEAN_RATE * (gradient - self._mean)
        direction = self._mean + _MEAN_RATE * (gradient - self._mean)  # Nesterov's look ahead
        direction /= np.linalg.norm(direction) + 1e-9
        self._layer -= self._rate * pace * (orthogonalised(direction) + self._weight_decay * self._layer)


def orthogonalised(matrix: np.ndarray) -> np.ndarray:
    """Bring the singular values of an (n, k) matrix, which are at most 1, near to 1 by Newton-Schulz iteration.

    Each step multiplies the matrix by a polynomial in its (k, k) Gram matrix. A layer has n far above k, so the steps
    work on those small factors alone.
    """
    linear, cubic, quintic = _NEWTON_SCHULZ
    gram = matrix.T @ matrix
    identity = np.eye(len(gram), dtype=gram.dtype)
    product = identity
    for _ in range(_NEWTON_SCHULZ_STEPS):
        factor = linear * identity + cubic * gram + quintic * gram @ gram
        gram = factor @ gram @ factor
        product = product @ factor
    return matrix @ product
