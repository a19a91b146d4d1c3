"""DINOv2's forward pass (Oquab et al., 2023), straight from a safetensors file. No code comes with the weights."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from flobject_scale.encoders.weights import Weights
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.vision.picture import resized
from flobject_scale.vision.tokens import Tokens

_MEAN, _SPREAD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
_MAX_SHORT_SIDE = 518  # the largest that the models were trained at
_CPU_BATCH, _GPU_BATCH = 700, 20_000  # in tokens; on a CPU, more would leave the cache

Linear = tuple[Tensor, Tensor]


class _Block(NamedTuple):
    """Each norm's gain is folded into the layer after it, and each layer scale into the layer before."""

    attend: Linear  # queries, keys and values together
    merge: Linear
    widen: Linear
    narrow: Linear


def can_use_gpu() -> bool:
    """Whether this process sees a GPU that its build of torch can run on."""
    return torch.cuda.is_available()


def best_precision(device: torch.device) -> str:
    """Without units for it, bfloat16 is emulated, and many times slower than float32."""
    if device.type == "cuda":
        return "float16"
    units = torch.cpu.get_capabilities()
    return "bfloat16" if any(units.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16")) else "float32"


class Dinov2:
    def __init__(self, weights: Weights, precision: str = "auto") -> None:
        self.device = torch.device("cuda" if can_use_gpu() else "cpu")
        self.precision = best_precision(self.device) if precision == "auto" else precision
        self._dtype = getattr(torch, self.precision)
        self._heads, self._epsilon = weights.config["num_attention_heads"], weights.config["layer_norm_eps"]
        self._places = lru_cache(8)(self._interpolated_places)
        try:
            self._load(
                {name.partition("dinov2.")[2] or name: t.float() for name, t in load_file(weights.tensors).items()}
            )
            self.forward(np.zeros((1, self._patch, self._patch, 3), np.uint8))
        except (KeyError, RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise UsageError(f"{weights.model} does not run as DINOv2 ({reason}); fetch it again") from None

    def tokens(self, pictures: Sequence[np.ndarray]) -> list[Tokens]:
        """Each picture keeps its shape, to the nearest whole patch. Pictures of one shape go through together."""
        by_grid: dict[tuple[int, int], list[int]] = {}
        for number, picture in enumerate(pictures):
            scale = min(_MAX_SHORT_SIDE / min(picture.shape[:2]), 1) / self._patch
            rows, columns = (max(round(side * scale), 1) for side in picture.shape[:2])
            by_grid.setdefault((rows, columns), []).append(number)
        found = {}
        for (rows, columns), numbers in by_grid.items():
            step = max((_GPU_BATCH if self.device.type == "cuda" else _CPU_BATCH) // (rows * columns), 1)
            for batch in (numbers[start : start + step] for start in range(0, len(numbers), step)):
                size = columns * self._patch, rows * self._patch
                outputs = self.forward(
                    np.stack([resized(pictures[n], *size, _filter(pictures[n], size)) for n in batch])
                )
                if not np.isfinite(outputs).all():
                    raise FlobjectError("the model gives NaN; check its weights, or --set backbone.precision=float32")
                for number, output in zip(batch, outputs, strict=True):
                    found[number] = Tokens.of(output[0], output[-rows * columns :].reshape(rows, columns, -1))
        return [found[number] for number in range(len(pictures))]

    @torch.inference_mode()
    def forward(self, pictures: np.ndarray) -> np.ndarray:
        """From (n, height, width, 3) uint8 to (n, tokens, d): the class token, any registers, and then the patches."""
        count, rows, columns = len(pictures), pictures.shape[1] // self._patch, pictures.shape[2] // self._patch
        pixels = torch.tensor(pictures, device=self.device).view(count, rows, self._patch, columns, self._patch, 3)
        patches = pixels.permute(0, 1, 3, 5, 2, 4).reshape(count, rows * columns, -1).float()
        # The sum along the way stays in float32, where a few huge activations cannot swamp the rest.
        state = functional.linear(patches, *self._embed) + self._places(rows, columns)
        state = torch.cat([self._first.expand(count, -1, -1), state], dim=1)
        for block in self._blocks:
            parts = functional.linear(self._normed(state), *block.attend).view(
                count, state.shape[1], 3, self._heads, -1
            )
            attended = functional.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4))
            state += functional.linear(attended.transpose(1, 2).flatten(2), *block.merge)
            wide = functional.linear(self._normed(state), *block.widen)
            if self._is_gated:
                gate, value = wide.chunk(2, dim=-1)
                wide = functional.silu(gate) * value
            else:
                wide = functional.gelu(wide)
            state += functional.linear(wide, *block.narrow)
        return functional.layer_norm(state, state.shape[2:], *self._last_norm, self._epsilon).cpu().numpy()

    def _normed(self, state: Tensor) -> Tensor:
        return functional.layer_norm(state, state.shape[2:], eps=self._epsilon).to(self._dtype)

    def _interpolated_places(self, rows: int, columns: int) -> Tensor:
        grid = functional.interpolate(self._grid, (rows, columns), mode="bicubic", antialias=self._first.shape[1] > 1)
        return grid.flatten(2).transpose(1, 2).contiguous().to(self.device)

    def _load(self, tensors: dict[str, Tensor]) -> None:
        def layer(name: str) -> Linear:
            return tensors[f"{name}.weight"], tensors[f"{name}.bias"]

        def placed(weight: Tensor, bias: Tensor, dtype: torch.dtype = self._dtype) -> Linear:
            return weight.to(self.device, dtype), bias.to(self.device, dtype)

        def after(norm: str, weight: Tensor, bias: Tensor) -> Linear:
            gain, shift = layer(norm)
            return placed(weight * gain, bias + weight @ shift)

        def before(scale: str, weight: Tensor, bias: Tensor) -> Linear:
            return placed(weight * tensors[f"{scale}.lambda1"][:, None], bias * tensors[f"{scale}.lambda1"])

        weight, bias = layer("embeddings.patch_embeddings.projection")
        weight, self._patch = weight / _SPREAD[:, None, None], weight.shape[-1]
        self._embed = placed(weight.flatten(1) / 255, bias - weight.sum(dim=(2, 3)) @ _MEAN, torch.float32)
        places = tensors["embeddings.position_embeddings"]
        side = round((places.shape[1] - 1) ** 0.5)
        self._grid = places[:, 1:].reshape(1, side, side, -1).permute(0, 3, 1, 2)
        registers = tensors.get("embeddings.register_tokens", places[:, :0])
        self._first = torch.cat([tensors["embeddings.cls_token"] + places[:, :1], registers], dim=1).to(self.device)
        self._last_norm = placed(*layer("layernorm"), torch.float32)
        self._is_gated = "encoder.layer.0.mlp.weights_in.weight" in tensors
        wide, narrow = ("weights_in", "weights_out") if self._is_gated else ("fc1", "fc2")
        self._blocks = []
        for number in range(sum(name.endswith("norm1.weight") for name in tensors)):
            own = f"encoder.layer.{number}"
            parts = zip(
                *(layer(f"{own}.attention.attention.{part}") for part in ("query", "key", "value")), strict=True
            )
            self._blocks.append(
                _Block(
                    after(f"{own}.norm1", *map(torch.cat, parts)),
                    before(f"{own}.layer_scale1", *layer(f"{own}.attention.output.dense")),
                    after(f"{own}.norm2", *layer(f"{own}.mlp.{wide}")),
                    before(f"{own}.layer_scale2", *layer(f"{own}.mlp.{narrow}")),
                )
            )


def _filter(picture: np.ndarray, size: tuple[int, int]) -> int:
    """A slight change of size should not blur."""
    return cv2.INTER_CUBIC if picture.shape[1] < 1.3 * size[0] else cv2.INTER_AREA
