"""DINOv2 (Oquab et al., 2023), straight from a safetensors file. No code comes with the weights."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np

from flobject_scale.encoders.models.resampling import Filter, resampling_matrix
from flobject_scale.encoders.models.runtimes import RuntimeMaker, cpu_runtime, require_finite
from flobject_scale.encoders.models.transformer import Block, Tensor, Transformer, patches_in
from flobject_scale.encoders.models.weights import Tensors, Weights
from flobject_scale.vision.tokens import Tokens

Result = TypeVar("Result")

_MEAN, _SPREAD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_MAX_SHORT_SIDE = 518  # the largest that the models were trained at
_SLIGHT_SHRINK = 1.3
_VERSION = 1  # of `_transformer`, whose result a runtime may cache


class Dinov2:
    """A DINOv2 model that turns pictures into tokens, with every step on its runtime's device."""

    def __init__(self, weights: Weights, precision: str = "auto", on: RuntimeMaker = cpu_runtime) -> None:
        """Read the embeddings, and have `on` make the runtime."""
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
            prefix = np.concatenate([class_token + positions[:1], *registers])  # the tokens before the patches
            if width % weights.config["num_attention_heads"]:
                raise ValueError("its width is no multiple of its heads")
        self.runtime = on(f"dinov2-{_VERSION}-{weights.digest}", lambda: _transformer(weights), precision)
        self._prefix = self.runtime.to_device(prefix)
        self._patch_weight = self.runtime.to_device(self._embedding.weight)

    def tokens(self, pictures: Sequence[np.ndarray], most_patches: int = 0) -> list[Tokens]:
        """Return each RGB picture's tokens. It keeps its shape, and is shrunk to about `most_patches`, if set."""
        return self._in_batches(pictures, most_patches, lambda batch: map(Tokens, *map(self.runtime.to_host, batch)))

    def scenes(self, pictures: Sequence[np.ndarray], most_patches: int = 0) -> list[np.ndarray]:
        """Return the scene descriptor of each picture's `tokens`, which then need not leave the device."""
        runtime = self.runtime
        return self._in_batches(pictures, most_patches, lambda batch: runtime.to_host(batch.scene(runtime.xp)))

    def _in_batches(
        self, pictures: Sequence[np.ndarray], most_patches: int, results_of: Callable[[Tokens], Iterable[Result]]
    ) -> list[Result]:
        """Return a result for each picture. `results_of` gives those of one batch, from its tokens on the device."""
        # Only pictures with the same grid of patches can share a batch.
        numbers_by_grid = defaultdict(list)
        for number, picture in enumerate(pictures):
            numbers_by_grid[self._grid_for(len(picture), picture.shape[1], most_patches)].append(number)
        results = dict[int, Result]()  # by the picture's number
        for (rows, columns), numbers in numbers_by_grid.items():
            batch_size = max(self.runtime.batch_tokens // (rows * columns), 1)
            for start in range(0, len(numbers), batch_size):
                batch = numbers[start : start + batch_size]
                tokens = self._batch_tokens([pictures[number] for number in batch], rows, columns)
                results.update(zip(batch, results_of(tokens), strict=True))
        return [results[number] for number in range(len(pictures))]

    def _batch_tokens(self, pictures: list[np.ndarray], rows: int, columns: int) -> Tokens:
        """Resize pictures to one grid of patches, and return their tokens as one batch on the device."""
        width = columns * self._patch_side
        height = rows * self._patch_side
        states, keys = self.forward(self.runtime.resized(pictures, width, height, partial(_sharp_filter, width)))
        require_finite(self.runtime, states)
        class_tokens = states[:, 0]
        patch_states = states[:, len(self._prefix) :].reshape(len(pictures), rows, columns, -1)
        patch_keys = keys[:, len(self._prefix) :].reshape(len(pictures), rows, columns, -1)
        return Tokens.of(class_tokens, patch_states, patch_keys, self.runtime.xp)

    def forward(self, pictures: Tensor) -> Sequence[Tensor]:
        """Run (n, height, width, 3) uint8 pictures on the device, and return the final states and the last keys.

        Both are (n, tokens, d), with the class token first, then any registers, and then the patches row by row.
        """
        xp = self.runtime.xp
        count, height, width, _ = pictures.shape
        positions = self._positions(height // self._patch_side, width // self._patch_side)
        patches = patches_in(pictures, self._patch_side, xp) @ self._patch_weight.T + positions
        prefix = xp.broadcast_to(self._prefix, (count, *self._prefix.shape))
        return self.runtime(xp.concatenate([prefix, patches], axis=1))

    def _grid_for(self, height: int, width: int, most_patches: int) -> tuple[int, int]:
        """Return the rows and columns of patches for a picture of that size. `most_patches` of 0 sets no limit."""
        patches_a_pixel = min(_MAX_SHORT_SIDE / min(height, width), 1) / self._patch_side
        if most_patches:
            patches_a_pixel = min(patches_a_pixel, (most_patches / (height * width)) ** 0.5)
        return max(round(height * patches_a_pixel), 1), max(round(width * patches_a_pixel), 1)

    def _interpolated_positions(self, rows: int, columns: int) -> Tensor:
        """Resize the position embeddings to a grid, as (rows * columns, d), and add the patch embedding's bias."""
        has_registers = len(self._prefix) > 1  # those models were trained with antialiasing
        kind: Filter = "antialiased cubic" if has_registers else "cubic"
        down = resampling_matrix(len(self._position_grid), rows, kind)
        across = resampling_matrix(len(self._position_grid), columns, kind)
        positions = across @ np.tensordot(down, self._position_grid, axes=1)
        return self.runtime.to_device(positions.reshape(rows * columns, -1) + self._embedding.bias)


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


def _sharp_filter(new_width: int, picture: np.ndarray) -> Filter:
    """Choose the cubic filter, or area for a picture that shrinks much. By area, a slight change of size would blur."""
    return "area" if picture.shape[1] >= _SLIGHT_SHRINK * new_width else "cubic"
