"""A pre-norm transformer's layers, written once for every model and every runtime."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

Activation = Literal["gelu", "tanh gelu", "swiglu"]
Values = Literal["exact", "gaussian", "signed", "mostly positive"]  # what a layer takes in, for a runtime to quantise
Tensor = Any  # a runtime's own


class Affine(NamedTuple):
    """A linear layer, whose weight is (outputs, inputs); or a norm's gain and shift."""

    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return values @ self.weight.T + self.bias

    def after(self, norm: "Affine") -> "Affine":
        """Return this layer with the gain and shift of the norm before it folded in."""
        return Affine(self.weight * norm.weight, self.bias + self.weight @ norm.bias)

    def scaled(self, gains: np.ndarray) -> "Affine":
        return Affine(self.weight * gains[:, None], self.bias * gains)

    def on_pixels(self, mean: np.ndarray, spread: np.ndarray) -> "Affine":
        """Return this convolution of normalised colours as a layer on `patches_in`."""
        weight = self.weight.transpose(0, 2, 3, 1) / spread
        return Affine(weight.reshape(len(weight), -1) / 255, self.bias - weight.sum(axis=(1, 2)) @ mean)


class Block(NamedTuple):
    """One layer of attention and one of perceptrons. Their norms have no gain or shift: fold those in."""

    attend: Affine  # queries, keys and values together
    merge: Affine
    widen: Affine
    narrow: Affine


class Operations(Protocol):
    """What a runtime provides, on tensors of (batch, tokens, d). They may compute, or build a graph."""

    def linear(self, values: Tensor, layer: Affine, kind: Values) -> Tensor: ...
    def add(self, first: Tensor, second: Tensor) -> Tensor: ...
    def norm(self, values: Tensor, epsilon: float) -> Tensor: ...
    def split(self, values: Tensor, parts: int) -> Sequence[Tensor]: ...
    def attention(self, parts: Sequence[Tensor], heads: int, width: int) -> Tensor: ...
    def activation(self, values: Tensor, kind: Activation) -> Tensor: ...


@dataclass(frozen=True)
class Transformer:
    """Maps embedded tokens to their final, normed states, and to the keys of the last layer of attention.

    The residual stream runs in a rotated basis (Ashkboos et al., 2024). That changes no output, but spreads the few
    huge coordinates over all, so normed values are about Gaussian and fit eight bits with no calibration.
    """

    enter: Affine
    blocks: Sequence[Block]
    leave: Affine
    heads: int
    epsilon: float
    activation: Activation

    @classmethod
    def of(
        cls, blocks: Iterable[Block], last_norm: Affine, heads: int, epsilon: float, activation: Activation
    ) -> "Transformer":
        identity = Affine(np.eye(len(last_norm.bias), dtype=np.float32), np.zeros_like(last_norm.bias))
        rotation = _rotation(len(last_norm.bias))

        def reading(layer: Affine) -> Affine:
            return Affine(layer.weight @ rotation.T, layer.bias)

        def writing(layer: Affine) -> Affine:
            return Affine(rotation @ layer.weight, rotation @ layer.bias)

        turned = [Block(reading(b.attend), writing(b.merge), reading(b.widen), writing(b.narrow)) for b in blocks]
        return cls(writing(identity), turned, reading(identity.after(last_norm)), heads, epsilon, activation)

    @property
    def width(self) -> int:
        return len(self.enter.bias)

    def forward(self, ops: Operations, tokens: Tensor) -> tuple[Tensor, Tensor]:
        state = ops.linear(tokens, self.enter, "exact")
        activated: Values = "signed" if self.activation == "swiglu" else "mostly positive"
        for block in self.blocks:
            parts = ops.split(ops.linear(ops.norm(state, self.epsilon), block.attend, "gaussian"), 3)
            state = ops.add(state, ops.linear(ops.attention(parts, self.heads, self.width), block.merge, "signed"))
            wide = ops.linear(ops.norm(state, self.epsilon), block.widen, "gaussian")
            state = ops.add(state, ops.linear(ops.activation(wide, self.activation), block.narrow, activated))
        return ops.linear(ops.norm(state, self.epsilon), self.leave, "exact"), parts[1]


def patches_in(pictures: np.ndarray, side: int) -> np.ndarray:
    """Return (n, patches, side * side * 3) float32 for (n, height, width, 3), whose sides are multiples of that."""
    count, rows, columns = len(pictures), pictures.shape[1] // side, pictures.shape[2] // side
    patches = pictures.reshape(count, rows, side, columns, -1).swapaxes(2, 3)
    return patches.reshape(count, rows * columns, -1).astype(np.float32)


@cache
def _rotation(size: int) -> np.ndarray:
    """Return a fixed, dense orthogonal matrix that keeps a vector's mean, and so commutes with a layer norm."""
    # numpy promises a stable stream only for a bit generator's raw output.
    noise = np.random.PCG64(0).random_raw((2, size, size)) / 2.0**64 - 0.5
    noise[:, :, 0] = 1
    first, second = (basis * np.sign(np.diag(triangle)) for basis, triangle in map(np.linalg.qr, noise))
    return (first @ second.T).astype(np.float32)
