"""Finding a model's files, and knowing them again."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flobject_scale.encoders.transformer import Affine
from flobject_scale.errors import FlobjectError, NoWeightsError, UsageError
from flobject_scale.files.room import writing_in

_CONFIG, _TENSORS = "config.json", "model.safetensors"
_KINDS = ("dinov2", "dinov2_with_registers")
_SHAPE = ("num_attention_heads", "layer_norm_eps")  # what the tensors themselves do not say


class Weights(NamedTuple):
    model: str  # its name on the hub, or its folder's absolute path
    tensors: Path
    config: dict[str, Any]
    digest: str


class Tensors(Mapping[str, np.ndarray]):
    """A model's tensors as float32, each read when it is asked for. Their names may have a prefix in the file."""

    def __init__(self, weights: Weights, prefix: str) -> None:
        from safetensors import safe_open

        self._file = safe_open(weights.tensors, "numpy")
        self._names = {name.partition(prefix)[2] or name: name for name in self._file.keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> np.ndarray:
        if self._file.get_slice(self._names[name]).get_dtype() == "BF16":
            import ml_dtypes  # noqa: F401  # it teaches numpy that type
        return self._file.get_tensor(self._names[name]).astype(np.float32, copy=False)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def affine(self, name: str) -> Affine:
        return Affine(self[f"{name}.weight"], self[f"{name}.bias"])


def find_weights(model: str, expected: str = "") -> Weights:
    """Find a local folder's model, or one on the Hugging Face hub. With a digest, any other weights are refused."""
    weights = _found(model)
    if expected and weights.digest != expected:
        raise UsageError(
            f"{model} is not the model that these features were made with (weights {weights.digest}, not {expected}); "
            f"point features.model at the right one, or change over with `flobject vocabulary --set features.model=...`"
        )
    return weights


def _found(model: str) -> Weights:
    folder = Path(model).expanduser()
    if folder.is_dir():
        model, (config_file, tensors) = str(folder.resolve()), (folder / name for name in (_CONFIG, _TENSORS))
    elif model.startswith(("/", ".", "~")):
        raise UsageError(f"there is no model folder {model} on this machine; copy it here, or set features.model")
    else:
        config_file, tensors = (_downloaded(model, name) for name in (_CONFIG, _TENSORS))
    try:
        config = json.loads(config_file.read_bytes())
        if config["model_type"] not in _KINDS:
            raise UsageError(f"{model} is a {config['model_type']} model; features.model takes a DINOv2 model")
        if config.get("hidden_act", "gelu") != "gelu" or not config.get("qkv_bias", True):
            raise UsageError(f"{model} differs from DINOv2 in hidden_act or qkv_bias; choose another features.model")
        version = tensors.stat().st_mtime_ns
        return Weights(model, tensors, config, _digest(tensors, version, repr([config[name] for name in _SHAPE])))
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(f"{model} needs a DINOv2 {_CONFIG} and {_TENSORS}; pickled weights are never read") from None


@lru_cache(maxsize=4)
def _digest(tensors: Path, version: int, shape: str) -> str:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(tensors, "numpy"), tensors.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    except SafetensorError:
        raise UsageError(f"{tensors} is damaged or cut short; fetch it again") from None
    digest.update(shape.encode())
    return digest.hexdigest()[:16]


def _downloaded(model: str, name: str) -> Path:
    """The hub's cache has a lock for each file, so a node's workers download it once between them."""
    from huggingface_hub import constants, hf_hub_download

    try:
        with suppress(FileNotFoundError):
            return Path(hf_hub_download(model, name, local_files_only=True))
        with writing_in(constants.HF_HUB_CACHE, "HF_HUB_CACHE"):
            return Path(hf_hub_download(model, name))
    except (FlobjectError, MemoryError):
        raise
    except Exception as error:  # the client passes on the errors of its transports, which share no other base
        reason = str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
        cure = "reach huggingface.co or name a copy with --set features.model=FOLDER"
        raise NoWeightsError(f"{model} is not on this machine and cannot be downloaded ({reason}); {cure}") from None
