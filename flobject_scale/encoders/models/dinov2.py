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
_VERSION = 1  # of `_transformer`, whose result a runtime may cache


class Dinov2:
    def __init__(self, weights: Weights, precision: str = "auto", on: Callable[..., Runtime] = runtime_for) -> None:
        self._weights, self._places = weights, lru_cache(8)(self._interpolated_places)
        with weights.blamed():
            tensors = Tensors(weights, "dinov2.")
            weight, bias = convolution = tensors.affine("embeddings.patch_embeddings.projection")
            self._embed, self._patch = convolution.on_pixels(_MEAN, _SPREAD), weight.shape[-1]
            [places], [whole] = tensors["embeddings.position_embeddings"], tensors["embeddings.cls_token"]
            self._grid = places[1:].reshape(round((len(places) - 1) ** 0.5), -1, len(bias))
            self._first = np.concatenate([whole + places[:1], *tensors.get("embeddings.register_tokens", ())])
            if len(bias) % weights.config["num_attention_heads"]:
                raise ValueError("its width is no multiple of its heads")
        self.runtime = on(f"dinov2-{_VERSION}-{weights.digest}", lambda: _transformer(weights), precision)

    def tokens(self, pictures: Sequence[np.ndarray], most_patches: int = 0) -> list[Tokens]:
        """Return each picture's tokens. It keeps its shape, and its size unless that is over `most_patches`."""
        by_grid, found = defaultdict(list), {}
        for number, picture in enumerate(pictures):
            by_grid[self._grid_for(len(picture), picture.shape[1], most_patches)].append(number)
        for (rows, columns), numbers in by_grid.items():
            step, size = (
                max(self.runtime.batch_tokens // (rows * columns), 1),
                (columns * self._patch, rows * self._patch),
            )
            for batch in (numbers[start : start + step] for start in range(0, len(numbers), step)):
                states, keys = self.forward(
                    np.stack([resized(pictures[n], *size, _filter(pictures[n], size)) for n in batch])
                )
                if not np.isfinite(states).all():
                    raise FlobjectError("the model gives NaN; check its weights, or --set backbone.precision=float32")
                for number, *outputs in zip(batch, states, keys, strict=True):
                    grids = (each[len(self._first) :].reshape(rows, columns, -1) for each in outputs)
                    found[number] = Tokens.of(outputs[0][0], *grids)
        return [found[number] for number in range(len(pictures))]

    def forward(self, pictures: np.ndarray) -> list[np.ndarray]:
        """Return the states and keys of (n, height, width, 3) uint8: class token, any registers, and then patches."""
        count, rows, columns = len(pictures), pictures.shape[1] // self._patch, pictures.shape[2] // self._patch
        embedded = patches_in(pictures, self._patch) @ self._embed.weight.T
        first = np.broadcast_to(self._first, (count, *self._first.shape))
        return self.runtime(np.concatenate([first, embedded + self._places(rows, columns)], axis=1))

    def _grid_for(self, height: int, width: int, most_patches: int) -> tuple[int, int]:
        scale = min(_MAX_SHORT_SIDE / min(height, width), 1) / self._patch
        scale = min(scale, (most_patches / (height * width)) ** 0.5) if most_patches else scale
        return max(round(height * scale), 1), max(round(width * scale), 1)

    def _interpolated_places(self, rows: int, columns: int) -> np.ndarray:
        """Return the position embeddings of a grid, with the patches' bias."""
        down, across = (_bicubic(len(self._grid), side, antialias=len(self._first) > 1) for side in (rows, columns))
        return (across @ np.tensordot(down, self._grid, axes=1)).reshape(rows * columns, -1) + self._embed.bias


def _transformer(weights: Weights) -> Transformer:
    tensors, config = Tensors(weights, "dinov2."), weights.config
    is_gated = "encoder.layer.0.mlp.weights_in.weight" in tensors
    widen, narrow = ("weights_in", "weights_out") if is_gated else ("fc1", "fc2")

    def block(own: str) -> Block:
        parts = (f"{own}.attention.attention.{part}" for part in ("query", "key", "value"))
        return Block(
            tensors.affine(*parts).after(tensors.affine(f"{own}.norm1")),
            tensors.affine(f"{own}.attention.output.dense").scaled(tensors[f"{own}.layer_scale1.lambda1"]),
            tensors.affine(f"{own}.mlp.{widen}").after(tensors.affine(f"{own}.norm2")),
            tensors.affine(f"{own}.mlp.{narrow}").scaled(tensors[f"{own}.layer_scale2.lambda1"]),
        )

    with weights.blamed():
        blocks = [block(f"encoder.layer.{n}") for n in range(sum(name.endswith("norm1.weight") for name in tensors))]
        shape = config["num_attention_heads"], config["layer_norm_eps"]
        return Transformer.of(blocks, tensors.affine("layernorm"), *shape, "swiglu" if is_gated else "gelu")


def _bicubic(old: int, new: int, *, antialias: bool) -> np.ndarray:
    """Return the (new, old) matrix that resamples an axis as torch does."""
    if not antialias:
        return cv2.resize(np.eye(old, dtype=np.float32), (old, new), interpolation=cv2.INTER_CUBIC)
    x = np.abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / max(old / new, 1)
    taps = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0))
    return (taps / taps.sum(axis=1, keepdims=True)).astype(np.float32)


def _filter(picture: np.ndarray, size: tuple[int, int]) -> int:
    """Choose an interpolation under which a slight change of size does not blur."""
    return cv2.INTER_CUBIC if picture.shape[1] < 1.3 * size[0] else cv2.INTER_AREA
