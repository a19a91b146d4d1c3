"""Running a transformer on an NVIDIA GPU, through torch, which only the `gpu` extra installs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flobject_scale.encoders.models.transformer import Activation, Affine, Transformer, Values


def is_available() -> bool:
    return torch.cuda.is_available()


class GpuRuntime:
    batch_tokens = 20_000

    def __init__(self, model: Transformer, precision: str, device: str = "cuda") -> None:
        self.precision = "float16" if precision in ("auto", "int8") else precision
        self._model, self._device, self._layers = model, device, dict[int, list[Tensor]]()

    @torch.inference_mode()
    def __call__(self, tokens: np.ndarray) -> list[np.ndarray]:
        outputs = self._model.forward(self, torch.tensor(tokens, device=self._device))
        return [each.float().cpu().numpy() for each in outputs]

    def linear(self, values: Tensor, layer: Affine, kind: Values) -> Tensor:
        # The residual stream stays in float32, where a few huge activations cannot swamp the rest.
        dtype = torch.float32 if kind == "exact" else getattr(torch, self.precision)
        if id(layer) not in self._layers:
            self._layers[id(layer)] = [torch.tensor(part, dtype=dtype, device=self._device) for part in layer]
        return functional.linear(values.to(dtype), *self._layers[id(layer)])

    def add(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second

    def norm(self, values: Tensor, epsilon: float) -> Tensor:
        return functional.layer_norm(values, values.shape[2:], eps=epsilon)

    def split(self, values: Tensor, parts: int) -> Sequence[Tensor]:
        return values.chunk(parts, dim=-1)

    def attention(self, parts: Sequence[Tensor], heads: int, width: int) -> Tensor:
        queries, keys, values = (part.unflatten(2, (heads, width // heads)).transpose(1, 2) for part in parts)
        return functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)

    def activation(self, values: Tensor, kind: Activation) -> Tensor:
        if kind == "swiglu":
            gate, value = self.split(values, 2)
            return functional.silu(gate) * value
        return functional.gelu(values, approximate="none" if kind == "gelu" else "tanh")
