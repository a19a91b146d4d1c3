"""Running a transformer on an NVIDIA GPU, through torch, which only the `gpu` extra installs."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from types import ModuleType

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flobject_scale.encoders.models.resampling import Filter, FilterChoice, resampled, resampling_matrix
from flobject_scale.encoders.models.transformer import Activation, Affine, Block, Transformer, Values

_TRIAL_WIDTH = 64  # that of one head in both models, so that attention takes the same kernel


def trial_error(device: str = "cuda") -> str:
    """Run a small transformer on a device, and return why that failed, or "" if it gave the right result.

    To count the devices is not enough: a build of torch may have no kernels for the card that it sees.
    """
    random = np.random.default_rng(0)

    def layer(outputs: int) -> Affine:
        weight = random.standard_normal((outputs, _TRIAL_WIDTH), np.float32) / _TRIAL_WIDTH
        return Affine(weight, np.zeros(outputs, np.float32))

    block = Block(layer(3 * _TRIAL_WIDTH), layer(_TRIAL_WIDTH), layer(_TRIAL_WIDTH), layer(_TRIAL_WIDTH))
    model = Transformer(layer(_TRIAL_WIDTH), [block], layer(_TRIAL_WIDTH), 1, 1e-6, "gelu")
    tokens = random.standard_normal((2, 16, _TRIAL_WIDTH), np.float32)

    def states_on(runtime: GpuRuntime) -> np.ndarray:
        states, _ = runtime(runtime.to_device(tokens))
        return runtime.to_host(states)

    try:
        states = states_on(GpuRuntime(model, "auto", device))
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises the second
        return str(error).strip().partition("\n")[0] or type(error).__name__
    expected = states_on(GpuRuntime(model, "float32", "cpu"))
    return "" if np.allclose(states, expected, atol=0.01) else "its results are wrong"


class GpuRuntime:
    """A `Runtime` on torch. It is also the `Operations` that the transformer calls."""

    batch_tokens = 20_000
    xp: ModuleType = torch

    def __init__(self, model: Transformer, precision: str, device: str = "cuda") -> None:
        self.precision = "float16" if precision in ("auto", "int8") else precision
        self._model = model
        self._device = device
        self._on_device = dict[int, list[Tensor]]()  # each layer's weight and bias, by the layer's id
        self._matrix = lru_cache(64)(lambda *arguments: self.to_device(resampling_matrix(*arguments)))

    @torch.inference_mode()
    def __call__(self, tokens: Tensor) -> list[Tensor]:
        """Return the final states and the last keys of (batch, tokens, d) embeddings, as float32."""
        return [output.float() for output in self._model.forward(self, tokens)]

    def to_device(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(np.require(array, requirements=["C", "W"]), device=self._device)

    def to_host(self, tensor: Tensor) -> np.ndarray:
        return tensor.cpu().numpy()

    def resized(self, pictures: Sequence[np.ndarray], width: int, height: int, filter_for: FilterChoice) -> Tensor:
        """Return pictures of any sizes as one uint8 tensor, within a level or two of what the CPU gives."""
        batches = []
        for (old_height, old_width, _), neighbours in groupby(pictures, np.shape):
            alike = list(neighbours)
            kind = filter_for(alike[0])
            is_separable = kind != "area" or (height <= old_height and width <= old_width)  # or OpenCV changes filter
            # For a lone size, such as a crop's, making the matrices would cost the host more than resizing does.
            if len(alike) > 1 and is_separable and (old_height, old_width) != (height, width):
                batches.append(self._resampled(self.to_device(np.stack(alike)), width, height, kind))
            else:
                batches.append(self.to_device(np.stack([resampled(picture, width, height, kind) for picture in alike])))
        return torch.cat(batches)

    def _resampled(self, pictures: Tensor, width: int, height: int, kind: Filter) -> Tensor:
        """Resize (n, height, width, 3) uint8 pictures, with a matrix product for each axis."""
        _, old_height, old_width, _ = pictures.shape
        planes = pictures.permute(0, 3, 1, 2).float() @ self._matrix(old_width, width, kind).T
        if kind == "antialiased cubic":  # Pillow keeps bytes between its two passes
            planes = planes.round().clamp(0, 255)
        planes = self._matrix(old_height, height, kind) @ planes
        return planes.round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)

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
