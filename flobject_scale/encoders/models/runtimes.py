"""Choosing what a transformer runs on."""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Protocol

import numpy as np

from flobject_scale.cluster.gpu_access import may_use_gpu
from flobject_scale.encoders.models.resampling import FilterChoice
from flobject_scale.encoders.models.transformer import Tensor, Transformer
from flobject_scale.errors import FlobjectError


class Runtime(Protocol):
    """A transformer that is ready to run on some device, with the means to do there what comes before and after it."""

    precision: str
    batch_tokens: int  # how many it takes to keep it busy
    xp: ModuleType  # numpy or torch: the library of its tensors, of which models call only what both have

    def __call__(self, tokens: Tensor) -> Sequence[Tensor]:
        """Return the final states and the last keys of (batch, tokens, d) embeddings. All are float32."""

    def to_device(self, array: np.ndarray) -> Tensor:
        """Return an array as a tensor on the device."""

    def to_host(self, tensor: Tensor) -> np.ndarray:
        """Return a tensor as an array."""

    def resized(self, pictures: Sequence[np.ndarray], width: int, height: int, filter_for: FilterChoice) -> Tensor:
        """Return uint8 pictures of any sizes as one (n, height, width, 3) uint8 tensor."""


# Takes a name that identifies the weights in a cache, a function that reads them, and the precision.
RuntimeMaker = Callable[[str, Callable[[], Transformer], str], Runtime]


def cpu_runtime(name: str, load: Callable[[], Transformer], precision: str) -> Runtime:
    from flobject_scale.encoders.models.on_cpu import CpuRuntime

    return CpuRuntime(name, load, precision)


def gpu_runtime(name: str, load: Callable[[], Transformer], precision: str) -> Runtime:
    from flobject_scale.encoders.models.on_gpu import GpuRuntime

    return GpuRuntime(load(), precision)


def runtime_maker() -> RuntimeMaker:
    """Return the maker of the runtime that the caller is to use now."""
    return gpu_runtime if uses_gpu() else cpu_runtime


def uses_gpu() -> bool:
    """Tell whether the caller runs models on a GPU: only in a batch stage, and only on one that works."""
    return may_use_gpu() and not gpu_problem()


def require_finite(runtime: Runtime, outputs: Tensor) -> None:
    """Raise if a model's outputs have NaN or infinity."""
    if not runtime.to_host(runtime.xp.isfinite(outputs).all()):
        raise FlobjectError("the model gives NaN; check its weights, or --set backbone.precision=float32")


def best_precision() -> str:
    """Return the fastest precision for this processor: int8 if it has VNNI instructions, and else float32."""
    return "int8" if cpu_units() & {"avx512vnni", "avxvnni"} else "float32"


@cache
def cpu_units() -> frozenset[str]:
    """Return this processor's instruction sets under LLVM's names, such as "avx2"."""
    from llvmlite import binding

    return frozenset(name for name, is_there in binding.get_host_cpu_features().items() if is_there)


@cache
def gpu_problem() -> str:
    """Return why this process cannot run a model on a GPU, or "" if it can. Importing torch is slow, and comes last."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return "CUDA_VISIBLE_DEVICES is empty"
    if not find_spec("torch"):
        return "torch is not installed"
    try:
        ctypes.CDLL("libcuda.so.1")
        from flobject_scale.encoders.models.on_gpu import trial_error
    except (OSError, ImportError) as error:
        return str(error)
    return trial_error()
