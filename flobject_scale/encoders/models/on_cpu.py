"""Running a transformer on a processor, as an OpenVINO graph that is compiled once for each machine."""

import hashlib
import io
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from flobject_scale.encoders.models.runtimes import best_precision, cpu_units
from flobject_scale.encoders.models.transformer import Activation, Affine, Tensor, Transformer, Values
from flobject_scale.errors import StorageError
from flobject_scale.files.disk import Disk
from flobject_scale.files.room import cache_folder

_CONVERTER = "openvino.tools.ovc"  # importing it sends telemetry; OpenVINO does without it if it cannot be imported
_SIGMAS = 4  # the range that eight bits cover of a normed value
_LOWEST_SHARE = 0.25  # of its peak, by which a GELU's output may be negative; it is never below -0.17
_HINTS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


def _import_without_telemetry() -> Any:
    if _CONVERTER in sys.modules:
        return sys.modules["openvino"]
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        del sys.modules[_CONVERTER]
    return openvino


openvino = _import_without_telemetry()
opset = openvino.opset13


class CpuRuntime:
    """Runs a transformer on one sequence at a time, so that no result depends on its neighbours in a batch."""

    batch_tokens = 1

    def __init__(self, name: str, load: Callable[[], Transformer], precision: str) -> None:
        """`name` must tell these weights from all others. `load` is called only if the cache lacks them."""
        self.precision = best_precision() if precision == "auto" else precision
        self._load, self._compiled, self._lock = load, dict[int, Any](), threading.Lock()
        code = b"".join(Path(__file__).with_name(f"{each}.py").read_bytes() for each in ("on_cpu", "transformer"))
        setup = repr((name, self.precision, openvino.__version__, sorted(cpu_units()))).encode()
        self._file = cache_folder() / "models" / f"{hashlib.sha256(code + setup).hexdigest()[:32]}.blob"

    def __call__(self, tokens: np.ndarray) -> list[np.ndarray]:
        threads = cv2.getNumThreads()  # one in batch work, and all cores for a query
        with self._lock:
            if threads not in self._compiled:
                self._compiled[threads] = self._compile(threads)
        request = self._compiled[threads].create_infer_request()
        outputs = [request.infer([each[None]]).to_tuple() for each in tokens]
        return list(map(np.concatenate, zip(*outputs, strict=True)))

    def _compile(self, threads: int) -> Any:
        floats = _HINTS.get(self.precision, "bf16" if "avx512bf16" in cpu_units() else "f32")
        options = {"INFERENCE_PRECISION_HINT": floats, "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        core = openvino.Core()
        with suppress(OSError, RuntimeError):
            data = self._file.read_bytes()
            if hashlib.sha256(memoryview(data)[32:]).digest() == data[:32]:
                return core.import_model(data[32:], "CPU", options)
        model, sink = self._load(), io.BytesIO()
        tokens = opset.parameter([1, -1, model.width], np.float32)
        outputs = model.forward(_Graph(self.precision == "int8"), tokens)
        graph = openvino.Model(list(map(opset.result, outputs)), [tokens])
        core.compile_model(graph, "CPU", options).export_model(sink)
        with suppress(StorageError):
            Disk().write(str(self._file), hashlib.sha256(sink.getbuffer()).digest() + sink.getvalue())
        return core.import_model(sink.getvalue(), "CPU", options)  # the very model that later runs load


class _Graph:
    """The operations as nodes. OpenVINO multiplies in eight bits wherever both sides of a product are quantised."""

    def __init__(self, quantises: bool) -> None:
        self._quantises = quantises

    def linear(self, values: Tensor, layer: Affine, kind: Values) -> Tensor:
        if kind == "exact" or not self._quantises:
            return opset.add(opset.matmul(values, _constant(layer.weight), False, True), _constant(layer.bias))
        steps = np.abs(layer.weight).max(axis=1, keepdims=True) / 127 + 1e-30
        levels = opset.convert(opset.constant(np.rint(layer.weight / steps).astype(np.int8)), "f32")
        weight = opset.multiply(levels, _constant(steps))
        if kind == "gaussian":
            product = opset.matmul(_quantised(values, -_SIGMAS * 128 / 127, _SIGMAS), weight, False, True)
            return opset.add(product, _constant(layer.bias))
        # Other values have no bound, so each token is scaled by its own peak.
        is_signed = kind == "signed"
        peaks = opset.reduce_max(opset.absolute(values) if is_signed else values, [-1], True)
        peaks = opset.maximum(peaks, _constant(1e-6 if is_signed else 0.17 / _LOWEST_SHARE))
        shares = _quantised(opset.divide(values, peaks), -128 / 127 if is_signed else -_LOWEST_SHARE, 1)
        return opset.add(opset.multiply(opset.matmul(shares, weight, False, True), peaks), _constant(layer.bias))

    def add(self, first: Tensor, second: Tensor) -> Tensor:
        return opset.add(first, second)

    def norm(self, values: Tensor, epsilon: float) -> Tensor:
        return opset.mvn(values, [2], True, epsilon, "inside_sqrt")

    def split(self, values: Tensor, parts: int) -> Sequence[Tensor]:
        return opset.split(values, 2, parts).outputs()

    def attention(self, parts: Sequence[Tensor], heads: int, width: int) -> Tensor:
        by_head = (opset.reshape(part, [0, 0, heads, width // heads], True) for part in parts)
        attended = opset.scaled_dot_product_attention(*(opset.transpose(part, [0, 2, 1, 3]) for part in by_head))
        return opset.reshape(opset.transpose(attended, [0, 2, 1, 3]), [0, 0, width], True)

    def activation(self, values: Tensor, kind: Activation) -> Tensor:
        if kind == "swiglu":
            gate, value = self.split(values, 2)
            return opset.multiply(opset.swish(gate), value)
        return opset.gelu(values, "erf" if kind == "gelu" else "tanh")


def _constant(values: np.ndarray | float) -> Tensor:
    return opset.constant(np.array(values, np.float32, order="C"))


def _quantised(values: Tensor, low: float, high: float) -> Tensor:
    return opset.fake_quantize(values, *map(_constant, (low, high, low, high)), 256)
