"""Running a transformer on an NVIDIA GPU, through torch, which only the `gpu` extra installs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flobject_scale.encoders.models.transformer import Activation, Affine, Transformer, Values


def is_available() -> bool:
    """Tell whether torch sees a GPU."""
    return torch.cuda.is_available()


class GpuRuntime:
    """A `Runtime` on torch. It is also the `Operations` that the transformer calls."""

    batch_tokens = 20_000

    def __init__(self, model: Transformer, precision: str, device: str = "cuda") -> None:
        self.precision = "float16" if precision in ("auto", "int8") else precision
        self._model = model
        self._device = device
        self._on_device = dict[int, list[Tensor]]()  # each layer's weight and bias, by the layer's id

    @torch.inference_mode()
    def __call__(self, tokens: np.ndarray) -> list[np.ndarray]:
        """Return the final states and the last keys of (batch, tokens, d) embeddings, as float32 arrays."""
        outputs = self._model.forward(self, torch.tensor(tokens, device=self._device))
        return [output.float().cpu().numpy() for output in outputs]

    def linear(self, values: Tensor, layer: Affine, kind: Values) -> Tensor:
        """Apply a layer at the runtime's precision. Its weights are copied to the GPU on first use."""
        # The residual stream stays in float32, where a few huge activations cannot swamp the rest.
        dtype = torch.float32 if kind == "exact" else getattr(torch, self.precision)
        if id(layer) not in self._on_device:
            self._on_device[id(layer)] = [torch.tensor(part, dtype=dtype, device=self._device) for part in layer]
        return functional.linear(values.to(dtype), *self._on_device[id(layer)])

    def add(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second

    def norm(self, values: Tensor, epsilon: float) -> Tensor:
        """Apply a layer norm without gain or shift."""
        return functional.layer_norm(values, values.shape[2:], eps=epsilon)

    def split(self, values: Tensor, parts: int) -> Sequence[Tensor]:
        """Divide the last axis into equal parts."""
        return values.chunk(parts, dim=-1)

    def attention(self, parts: Sequence[Tensor], heads: int, width: int) -> Tensor:
        """Apply multi-head attention to queries, keys and values of (batch, tokens, width)."""
        queries, keys, values = (part.unflatten(2, (heads, width // heads)).transpose(1, 2) for part in parts)
        return functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)

    def activation(self, values: Tensor, kind: Activation) -> Tensor:
        """Apply SwiGLU, which halves the last axis, or one of the two forms of GELU."""
        if kind == "swiglu":
            gate, value = self.split(values, 2)
            return functional.silu(gate) * value
        return functional.gelu(values, approximate="none" if kind == "gelu" else "tanh")
