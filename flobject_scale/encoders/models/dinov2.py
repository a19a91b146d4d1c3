"""DINOv2 (Oquab et al., 2023), straight from a safetensors file. No code comes with the weights."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

import cv2
import numpy as np

from flobject_scale.encoders.models.runtimes import Runtime, runtime_for
from flobject_scale.encoders.models.transformer import Block, Transformer, patches_in
from flobject_scale.encoders.models.weights import Tensors, Weights
from flobject_scale.errors import FlobjectError
from flobject_scale.vision.picture import resized
from flobject_scale.vision.tokens import Tokens

_MEAN, _SPREAD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_MAX_SHORT_SIDE = 518  # the largest that the models were trained at
_SLIGHT_SHRINK = 1.3
_VERSION = 1  # of `_transformer`, whose result a runtime may cache


class Dinov2:
    """A DINOv2 model that turns pictures into tokens. Patches are embedded in numpy, and a runtime does the rest."""

    def __init__(self, weights: Weights, precision: str = "auto", on: Callable[..., Runtime] = runtime_for) -> None:
        """Read the embeddings, and have `on`, which is called like `runtime_for`, make the runtime."""
        self._positions = lru_cache(8)(self._interpolated_positions)
        with weights.blamed():
            tensors = Tensors(weights, "dinov2.")
            convolution = tensors.affine("embeddings.patch_embeddings.projection")
            self._embedding = convolution.on_pixels(_MEAN, _SPREAD)
            self._patch_side = convolution.weight.shape[-1]
            width = len(convolution.bias)
            [positions] = tensors["embeddings.position_embeddings"]  # the class token's, and then a square grid's
            self._position_grid = positions[1:].reshape(round((len(positions) - 1) ** 0.5), -1, width)
            [class_token] = tensors["embeddings.cls_token"]
            registers = tensors.get("embeddings.register_tokens", ())
            self._prefix = np.concatenate([class_token + positions[:1], *registers])  # the tokens before the patches
            if width % weights.config["num_attention_heads"]:
                raise ValueError("its width is no multiple of its heads")
        self.runtime = on(f"dinov2-{_VERSION}-{weights.digest}", lambda: _transformer(weights), precision)

    def tokens(self, pictures: Sequence[np.ndarray], most_patches: int = 0) -> list[Tokens]:
        """Return each RGB picture's tokens. It keeps its shape, and is shrunk to about `most_patches`, if set."""
        # Only pictures with the same grid of patches can share a batch.
        numbers_by_grid = defaultdict(list)
        for number, picture in enumerate(pictures):
            numbers_by_grid[self._grid_for(len(picture), picture.shape[1], most_patches)].append(number)
        tokens_by_number = dict[int, Tokens]()
        for (rows, columns), numbers in numbers_by_grid.items():
            batch_size = max(self.runtime.batch_tokens // (rows * columns), 1)
            for start in range(0, len(numbers), batch_size):
                batch = numbers[start : start + batch_size]
                tokens = self._batch_tokens([pictures[number] for number in batch], rows, columns)
                tokens_by_number.update(zip(batch, tokens, strict=True))
        return [tokens_by_number[number] for number in range(len(pictures))]

    def _batch_tokens(self, pictures: list[np.ndarray], rows: int, columns: int) -> list[Tokens]:
        """Resize pictures to one grid of patches, and run them through the model together."""
        width = columns * self._patch_side
        height = rows * self._patch_side
        states, keys = self.forward(np.stack([_resized_sharply(picture, width, height) for picture in pictures]))
        if not np.isfinite(states).all():
            raise FlobjectError("the model gives NaN; check its weights, or --set backbone.precision=float32")
        class_tokens = states[:, 0]
        patch_states = states[:, len(self._prefix) :].reshape(len(pictures), rows, columns, -1)
        patch_keys = keys[:, len(self._prefix) :].reshape(len(pictures), rows, columns, -1)
        return list(map(Tokens.of, class_tokens, patch_states, patch_keys))

    def forward(self, pictures: np.ndarray) -> list[np.ndarray]:
        """Run (n, height, width, 3) uint8 pictures through the model, and return the final states and the last keys.

        Both are (n, tokens, d), with the class token first, then any registers, and then the patches row by row.
        """
        count, height, width, _ = pictures.shape
        positions = self._positions(height // self._patch_side, width // self._patch_side)
        patches = patches_in(pictures, self._patch_side) @ self._embedding.weight.T + positions
        prefix = np.broadcast_to(self._prefix, (count, *self._prefix.shape))
        return self.runtime(np.concatenate([prefix, patches], axis=1))

    def _grid_for(self, height: int, width: int, most_patches: int) -> tuple[int, int]:
        """Return the rows and columns of patches for a picture of that size. `most_patches` of 0 sets no limit."""
        patches_a_pixel = min(_MAX_SHORT_SIDE / min(height, width), 1) / self._patch_side
        if most_patches:
            patches_a_pixel = min(patches_a_pixel, (most_patches / (height * width)) ** 0.5)
        return max(round(height * patches_a_pixel), 1), max(round(width * patches_a_pixel), 1)

    def _interpolated_positions(self, rows: int, columns: int) -> np.ndarray:
        """Resize the position embeddings to a grid, as (rows * columns, d), and add the patch embedding's bias."""
        has_registers = len(self._prefix) > 1  # those models were trained with antialiasing
        down = _bicubic_matrix(len(self._position_grid), rows, antialias=has_registers)
        across = _bicubic_matrix(len(self._position_grid), columns, antialias=has_registers)
        positions = across @ np.tensordot(down, self._position_grid, axes=1)
        return positions.reshape(rows * columns, -1) + self._embedding.bias


def _transformer(weights: Weights) -> Transformer:
    """Read a DINOv2 model's layers, with their norms and LayerScale gains folded into the weights."""
    tensors = Tensors(weights, "dinov2.")
    is_gated = "encoder.layer.0.mlp.weights_in.weight" in tensors
    mlp_input, mlp_output = ("weights_in", "weights_out") if is_gated else ("fc1", "fc2")

    def block(layer: str) -> Block:
        """Read the block whose tensors' names start with `layer`."""
        qkv = (f"{layer}.attention.attention.{part}" for part in ("query", "key", "value"))
        return Block(
            tensors.affine(*qkv).after(tensors.affine(f"{layer}.norm1")),
            tensors.affine(f"{layer}.attention.output.dense").scaled(tensors[f"{layer}.layer_scale1.lambda1"]),
            tensors.affine(f"{layer}.mlp.{mlp_input}").after(tensors.affine(f"{layer}.norm2")),
            tensors.affine(f"{layer}.mlp.{mlp_output}").scaled(tensors[f"{layer}.layer_scale2.lambda1"]),
        )

    with weights.blamed():
        depth = sum(name.endswith("norm1.weight") for name in tensors)
        blocks = [block(f"encoder.layer.{number}") for number in range(depth)]
        heads = weights.config["num_attention_heads"]
        epsilon = weights.config["layer_norm_eps"]
        return Transformer.of(blocks, tensors.affine("layernorm"), heads, epsilon, "swiglu" if is_gated else "gelu")


def _bicubic_matrix(old: int, new: int, *, antialias: bool) -> np.ndarray:
    """Return the (new, old) matrix that resamples an axis as torch's bicubic interpolation does."""
    if not antialias:
        return cv2.resize(np.eye(old, dtype=np.float32), (old, new), interpolation=cv2.INTER_CUBIC)
    # Keys' cubic kernel with a = -0.5, widened when shrinking. x is each old sample's distance from each new one.
    x = np.abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / max(old / new, 1)
    taps = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0))
    return (taps / taps.sum(axis=1, keepdims=True)).astype(np.float32)


def _resized_sharply(picture: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize a picture bicubically, or by area if it shrinks much. By area, a slight change of size would blur."""
    shrinks_much = picture.shape[1] >= _SLIGHT_SHRINK * width
    return resized(picture, width, height, cv2.INTER_AREA if shrinks_much else cv2.INTER_CUBIC)
