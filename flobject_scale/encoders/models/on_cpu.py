"""Running a transformer on a processor, as an OpenVINO graph that is compiled once for each machine."""

import hashlib
import io
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from flobject_scale.cores import threads_allowed
from flobject_scale.encoders.models.resampling import FilterChoice, resampled
from flobject_scale.encoders.models.runtimes import best_precision, cpu_units
from flobject_scale.encoders.models.transformer import Activation, Affine, Tensor, Transformer, Values
from flobject_scale.errors import StorageError
from flobject_scale.files.disk import Disk
from flobject_scale.files.room import cache_folder
from flobject_scale.locks import making

_CONVERTER = "openvino.tools.ovc"  # importing it sends telemetry; OpenVINO does without it if it cannot be imported
_SIGMAS = 4  # the range that eight bits cover of a normed value
_GELU_DIP = 0.17  # a GELU's output is never below minus this
_LOWEST_SHARE = 0.25  # of its peak, by which a GELU's output may be negative once quantised
_CHECKSUM_BYTES = 32
_HINTS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


def _import_without_telemetry() -> Any:
    """Import and return `openvino`, with its model converter blocked meanwhile."""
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
# OpenVINO connects to NumPy at its first array, and deadlocks if two threads get there at once.
openvino.Tensor(np.zeros(1, np.float32))


class CpuRuntime:
    """Runs a transformer on one sequence at a time, so that no result depends on its neighbours in a batch."""

    batch_tokens = 1
    xp: ModuleType = np

    def __init__(self, name: str, load: Callable[[], Transformer], precision: str) -> None:
        """`name` must tell these weights from all others. `load` is called only if the cache lacks them."""
        self.precision = best_precision() if precision == "auto" else precision
        self._load = load
        self._compiled = dict[int, Any]()  # by the number of threads
        self._lock = threading.Lock()
        # The cached file is named after all that the compiled model depends on.
        code = b"".join(Path(__file__).with_name(file).read_bytes() for file in ("on_cpu.py", "transformer.py"))
        setup = repr((name, self.precision, openvino.__version__, sorted(cpu_units()))).encode()
        self._file = cache_folder() / "models" / f"{hashlib.sha256(code + setup).hexdigest()[:32]}.blob"

    def __call__(self, tokens: np.ndarray) -> list[np.ndarray]:
        """Return the final states and the last keys of (batch, tokens, d) embeddings. The first call compiles."""
        threads = threads_allowed()
        with self._lock:
            if threads not in self._compiled:
                self._compiled[threads] = self._compile(threads)
        request = self._compiled[threads].create_infer_request()
        outputs = [request.infer([sequence[None]]).to_tuple() for sequence in tokens]
        states, keys = zip(*outputs, strict=True)
        return [np.concatenate(states), np.concatenate(keys)]

    def to_device(self, array: np.ndarray) -> np.ndarray:
        return array

    def to_host(self, tensor: np.ndarray) -> np.ndarray:
        return tensor

    def resized(self, pictures: Sequence[np.ndarray], width: int, height: int, filter_for: FilterChoice) -> np.ndarray:
        return np.stack([resampled(picture, width, height, filter_for(picture)) for picture in pictures])

    def _compile(self, threads: int) -> Any:
        """Return the compiled model for so many threads: from the machine's cache, or else built and cached now."""
        float_type = _HINTS.get(self.precision, "bf16" if "avx512bf16" in cpu_units() else "f32")
        options = {
            "INFERENCE_PRECISION_HINT": float_type,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,
        }
        core = openvino.Core()
        if compiled := self._cached(core, options):
            return compiled
        with making(self._file):
            if compiled := self._cached(core, options):  # from the process that had the lock before
                return compiled
            exported = io.BytesIO()
            core.compile_model(self._graph(), "CPU", options).export_model(exported)
            with suppress(StorageError):
                Disk().write(str(self._file), hashlib.sha256(exported.getbuffer()).digest() + exported.getvalue())
        return core.import_model(exported.getvalue(), "CPU", options)  # the very model that later runs load

    def _cached(self, core: Any, options: dict[str, Any]) -> Any:
        """Return the compiled model from the machine's cache, or None if it is missing or damaged."""
        with suppress(OSError, RuntimeError), self._file.open("rb", buffering=0) as file:
            checksum = file.read(_CHECKSUM_BYTES)
            model = file.read()
            if hashlib.sha256(model).digest() == checksum:
                return core.import_model(model, "CPU", options)
        return None

    def _graph(self) -> Any:
        """Load the transformer, and express it as an OpenVINO model of one sequence of any length."""
        transformer = self._load()
        tokens = opset.parameter([1, -1, transformer.width], np.float32)
        outputs = transformer.forward(_GraphBuilder(quantises=self.precision == "int8"), tokens)
        return openvino.Model([opset.result(output) for output in outputs], [tokens])


class _GraphBuilder:
    """The transformer's `Operations`, each of which adds nodes to an OpenVINO graph."""

    def __init__(self, quantises: bool) -> None:
        self._quantises = quantises

    def linear(self, values: Tensor, layer: Affine, kind: Values) -> Tensor:
        """Apply a layer. OpenVINO multiplies in eight bits wherever both the values and the weights are quantised."""
        if kind == "exact" or not self._quantises:
            product = _times_transposed(values, _constant(layer.weight))
        elif kind == "gaussian":
            quantised = _quantised(values, -_SIGMAS * 128 / 127, _SIGMAS)
            product = _times_transposed(quantised, _quantised_weight(layer.weight))
        else:
            # Other values have no bound, so each token is divided by its own peak, and multiplied by it afterwards.
            if kind == "signed":
                peaks = opset.maximum(opset.reduce_max(opset.absolute(values), [-1], True), _constant(1e-6))
                lowest = -128 / 127
            else:
                peaks = opset.maximum(opset.reduce_max(values, [-1], True), _constant(_GELU_DIP / _LOWEST_SHARE))
                lowest = -_LOWEST_SHARE
            quantised = _quantised(opset.divide(values, peaks), lowest, 1)
            product = opset.multiply(_times_transposed(quantised, _quantised_weight(layer.weight)), peaks)
        return opset.add(product, _constant(layer.bias))

    def add(self, first: Tensor, second: Tensor) -> Tensor:
        return opset.add(first, second)

    def norm(self, values: Tensor, epsilon: float) -> Tensor:
        """Apply a layer norm without gain or shift."""
        return opset.mvn(values, [2], True, epsilon, "inside_sqrt")

    def split(self, values: Tensor, parts: int) -> Sequence[Tensor]:
        """Divide the last axis into equal parts."""
        return opset.split(values, 2, parts).outputs()

    def attention(self, parts: Sequence[Tensor], heads: int, width: int) -> Tensor:
        """Apply multi-head attention to queries, keys and values of (batch, tokens, width)."""
        swap_tokens_and_heads = [0, 2, 1, 3]
        # In a new shape, 0 keeps that axis as it is.
        by_head = [opset.reshape(part, [0, 0, heads, width // heads], True) for part in parts]
        queries, keys, values = (opset.transpose(part, swap_tokens_and_heads) for part in by_head)
        attended = opset.scaled_dot_product_attention(queries, keys, values)
        return opset.reshape(opset.transpose(attended, swap_tokens_and_heads), [0, 0, width], True)

    def activation(self, values: Tensor, kind: Activation) -> Tensor:
        """Apply SwiGLU, which halves the last axis, or one of the two forms of GELU."""
        if kind == "swiglu":
            gate, value = self.split(values, 2)
            return opset.multiply(opset.swish(gate), value)
        return opset.gelu(values, "erf" if kind == "gelu" else "tanh")


def _constant(values: np.ndarray | float) -> Tensor:
    """Return a node that holds these values as float32."""
    return opset.constant(np.array(values, np.float32, order="C"))


def _times_transposed(values: Tensor, weight: Tensor) -> Tensor:
    """Return a node for `values @ weight.T`."""
    return opset.matmul(values, weight, transpose_a=False, transpose_b=True)


def _quantised(values: Tensor, low: float, high: float) -> Tensor:
    """Return a node that clips values to a range, and rounds them to 256 levels in it."""
    return opset.fake_quantize(values, *map(_constant, (low, high, low, high)), 256)


def _quantised_weight(weight: np.ndarray) -> Tensor:
    """Return a node for an (outputs, inputs) weight that is stored as int8, with a scale for each output."""
    scales = np.abs(weight).max(axis=1, keepdims=True) / 127 + 1e-30
    levels = opset.convert(opset.constant(np.rint(weight / scales).astype(np.int8)), "f32")
    return opset.multiply(levels, _constant(scales))
