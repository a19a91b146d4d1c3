"""Choosing what a transformer runs on."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Protocol

import numpy as np

from flobject_scale.encoders.models.transformer import Transformer


class Runtime(Protocol):
    """A transformer that is ready to run on some device."""

    precision: str
    batch_tokens: int  # how many it takes to keep it busy

    def __call__(self, tokens: np.ndarray) -> list[np.ndarray]:
        """Return the final states and the last keys of (batch, tokens, d) float32 embeddings."""


def runtime_for(name: str, load: Callable[[], Transformer], precision: str) -> Runtime:
    """Return a runtime on the GPU if there is one, and else on the CPU.

    `load` reads the transformer. `name` identifies its weights, for the CPU's cache of compiled models.
    """
    if can_use_gpu():
        from flobject_scale.encoders.models.on_gpu import GpuRuntime

        return GpuRuntime(load(), precision)
    from flobject_scale.encoders.models.on_cpu import CpuRuntime

    return CpuRuntime(name, load, precision)


def best_precision() -> str:
    """Return the fastest precision for this processor: int8 if it has VNNI instructions, and else float32."""
    return "int8" if cpu_units() & {"avx512vnni", "avxvnni"} else "float32"


@cache
def cpu_units() -> frozenset[str]:
    """Return this processor's instruction sets under LLVM's names, such as "avx2"."""
    from llvmlite import binding

    return frozenset(name for name, is_there in binding.get_host_cpu_features().items() if is_there)


def can_use_gpu() -> bool:
    """Tell whether this process sees a GPU that torch can run on. Importing torch takes seconds, so that comes last."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not find_spec("torch"):
        return False
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    from flobject_scale.encoders.models import on_gpu

    return on_gpu.is_available()
