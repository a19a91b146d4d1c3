"""A pre-norm transformer's layers, written once for every model and every runtime."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

Activation = Literal["gelu", "tanh gelu", "swiglu"]
Values = Literal["exact", "gaussian", "signed", "mostly positive"]  # what a layer takes in, for a runtime to quantise
Tensor = Any  # a runtime's own


class Affine(NamedTuple):
    """A linear layer, whose weight is (outputs, inputs); or a norm's gain and shift."""

    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, values: Tensor) -> Tensor:
        """Apply the layer to (..., inputs) values, which must be on the same device."""
        return values @ self.weight.T + self.bias

    def after(self, norm: "Affine") -> "Affine":
        """Return this layer with the gain and shift of the norm before it folded in."""
        return Affine(self.weight * norm.weight, self.bias + self.weight @ norm.bias)

    def scaled(self, gains: np.ndarray) -> "Affine":
        """Return this layer with its outputs multiplied by (outputs,) gains, as LayerScale does."""
        return Affine(self.weight * gains[:, None], self.bias * gains)

    def on_pixels(self, mean: np.ndarray, spread: np.ndarray) -> "Affine":
        """Turn a patch embedding, whose weight is (d, 3, side, side), into a linear layer on the rows of `patches_in`.

        The model's normalisation of colours from 0 to 1, by (3,) `mean` and `spread`, is folded in.
        """
        weight = self.weight.transpose(0, 2, 3, 1) / spread
        return Affine(weight.reshape(len(weight), -1) / 255, self.bias - weight.sum(axis=(1, 2)) @ mean)


class Block(NamedTuple):
    """One attention layer and one MLP. The gain and shift of their norms must be folded in, by `Affine.after`."""

    qkv: Affine  # queries, keys and values together
    attention_output: Affine
    mlp_input: Affine
    mlp_output: Affine


class Operations(Protocol):
    """What a runtime provides, on tensors of (batch, tokens, d). They may compute, or build a graph."""

    def linear(self, values: Tensor, layer: Affine, kind: Values) -> Tensor:
        """Apply a layer. `kind` says how its input is distributed, and so how it may be quantised."""

    def add(self, first: Tensor, second: Tensor) -> Tensor:
        """Add two tensors of one shape."""

    def norm(self, values: Tensor, epsilon: float) -> Tensor:
        """Give each token zero mean and unit variance: a layer norm without gain or shift."""

    def split(self, values: Tensor, parts: int) -> Sequence[Tensor]:
        """Divide the last axis into equal parts."""

    def attention(self, parts: Sequence[Tensor], heads: int, width: int) -> Tensor:
        """Apply multi-head attention. `parts` are the queries, keys and values, whose d is `width`."""

    def activation(self, values: Tensor, kind: Activation) -> Tensor:
        """Apply the MLP's nonlinearity. SwiGLU halves the last axis."""


@dataclass(frozen=True)
class Transformer:
    """Maps embedded tokens to their final, normed states, and to the keys of the last layer of attention.

    The residual stream runs in a rotated basis (Ashkboos et al., 2024). That changes no output, but spreads the few
    huge coordinates over all, so normed values are about Gaussian and fit eight bits with no calibration.
    """

    enter: Affine  # rotates the tokens into that basis
    blocks: Sequence[Block]
    leave: Affine  # rotates them back, and applies the last norm's gain and shift
    heads: int
    epsilon: float
    activation: Activation

    @classmethod
    def of(
        cls, blocks: Iterable[Block], last_norm: Affine, heads: int, epsilon: float, activation: Activation
    ) -> "Transformer":
        """Build a transformer from a model's own layers, by folding the rotation into their weights."""
        identity = Affine(np.eye(len(last_norm.bias), dtype=np.float32), np.zeros_like(last_norm.bias))
        rotation = _rotation(len(last_norm.bias))

        def with_rotated_input(layer: Affine) -> Affine:
            return Affine(layer.weight @ rotation.T, layer.bias)

        def with_rotated_output(layer: Affine) -> Affine:
            return Affine(rotation @ layer.weight, rotation @ layer.bias)

        rotated_blocks = [
            Block(
                with_rotated_input(block.qkv),
                with_rotated_output(block.attention_output),
                with_rotated_input(block.mlp_input),
                with_rotated_output(block.mlp_output),
            )
            for block in blocks
        ]
        enter = with_rotated_output(identity)
        leave = with_rotated_input(identity.after(last_norm))
        return cls(enter, rotated_blocks, leave, heads, epsilon, activation)

    @property
    def width(self) -> int:
        """The size of a token, d."""
        return len(self.enter.bias)

    def forward(self, ops: Operations, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Run the layers with a runtime's operations. Returns the final states and the last attention's keys.

        Those and the embedded `tokens` are all (batch, tokens, d).
        """
        state = ops.linear(tokens, self.enter, "exact")
        activated_kind: Values = "signed" if self.activation == "swiglu" else "mostly positive"
        for block in self.blocks:
            queries, keys, values = ops.split(ops.linear(ops.norm(state, self.epsilon), block.qkv, "gaussian"), 3)
            attended = ops.attention((queries, keys, values), self.heads, self.width)
            state = ops.add(state, ops.linear(attended, block.attention_output, "signed"))

            hidden = ops.linear(ops.norm(state, self.epsilon), block.mlp_input, "gaussian")
            activated = ops.activation(hidden, self.activation)
            state = ops.add(state, ops.linear(activated, block.mlp_output, activated_kind))
        return ops.linear(ops.norm(state, self.epsilon), self.leave, "exact"), keys


def patches_in(pictures: Tensor, side: int, xp: ModuleType) -> Tensor:
    """Cut (n, height, width, 3) pictures into squares, as (n, patches, side * side * 3) float32, row by row.

    The height and the width must be multiples of the side. `xp` is numpy or torch, whichever holds the pictures.
    """
    count, height, width, _ = pictures.shape
    rows = height // side
    columns = width // side
    patches = pictures.reshape(count, rows, side, columns, -1).swapaxes(2, 3)
    return xp.asarray(patches.reshape(count, rows * columns, -1), dtype=xp.float32)


@cache
def _rotation(size: int) -> np.ndarray:
    """Return a fixed, dense orthogonal matrix that keeps a vector's mean, and so commutes with a layer norm."""
    # numpy promises a stable stream only for a bit generator's raw output.
    noise = np.random.PCG64(0).random_raw((2, size, size)) / 2.0**64 - 0.5
    noise[:, :, 0] = 1  # both bases then start with the all-ones direction, so the product leaves it in place
    first, second = (basis * np.sign(np.diag(triangle)) for basis, triangle in map(np.linalg.qr, noise))
    return (first @ second.T).astype(np.float32)
