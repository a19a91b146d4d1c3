"""Finding a model's files, and knowing them again."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flobject_scale.encoders.models.transformer import Affine
from flobject_scale.errors import FlobjectError, NoWeightsError, StorageError, UsageError
from flobject_scale.files.disk import Disk
from flobject_scale.files.room import cache_folder, writing_in

_CONFIG, _TENSORS = "config.json", "model.safetensors"
_SLOW_TO_HASH = 2**26  # bytes

Config = dict[str, Any]


class Family(NamedTuple):
    """An architecture whose weights can be run."""

    name: str
    model_types: tuple[str, ...]
    setting: str  # that names a model of it
    command: str  # that changes a store over to another
    shape: Callable[[Config], list]  # what the tensors themselves do not say; ValueError if it is of a variant
    files: tuple[str, ...] = ()  # beside the configuration and the tensors


def _dinov2_shape(config: Config) -> list:
    if config.get("hidden_act", "gelu") != "gelu" or not config.get("qkv_bias", True):
        raise ValueError("hidden_act or qkv_bias")
    return [config["num_attention_heads"], config["layer_norm_eps"]]


def _siglip_shape(config: Config) -> list:
    towers = [config.get(f"{tower}_config") or {} for tower in ("text", "vision")]
    if any(tower.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh" for tower in towers):
        raise ValueError("hidden_act")
    return [(tower.get("num_attention_heads", 12), tower.get("layer_norm_eps", 1e-6)) for tower in towers]


DINOV2 = Family("DINOv2", ("dinov2", "dinov2_with_registers"), "features.model", "vocabulary", _dinov2_shape)
SIGLIP = Family(
    "SigLIP",
    ("siglip",),
    "features.text_model",
    "index --by text",
    _siglip_shape,
    ("tokenizer.json", "tokenizer_config.json"),
)


class Weights(NamedTuple):
    family: Family
    model: str  # its name on the hub, or its folder's absolute path
    tensors: Path
    config: Config
    digest: str
    files: Sequence[Path]  # the family's

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report what goes wrong in the block as a fault of these files."""
        try:
            yield
        except (KeyError, ValueError, TypeError) as error:
            raise UsageError(f"{self.model} does not run as {self.family.name} ({error}); fetch it again") from None


class Tensors(Mapping[str, np.ndarray]):
    """A model's tensors as float32, each read when it is asked for. Their names may have a prefix in the file."""

    def __init__(self, weights: Weights, prefix: str) -> None:
        import ml_dtypes  # noqa: F401  # it teaches numpy bfloat16
        from safetensors import safe_open

        self._file = safe_open(weights.tensors, "numpy")
        self._names = {name.partition(prefix)[2] or name: name for name in self._file.keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> np.ndarray:
        return self._file.get_tensor(self._names[name]).astype(np.float32, copy=False)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def rows(self, name: str, numbers: Sequence[int]) -> np.ndarray:
        """Return some rows of a table, without reading the others."""
        table = self._file.get_slice(self._names[name])
        return np.concatenate([table[number : number + 1] for number in numbers]).astype(np.float32, copy=False)

    def affine(self, *names: str) -> Affine:
        """Return a layer, or several on one input as one."""
        return Affine(*(np.concatenate([self[f"{name}.{part}"] for name in names]) for part in Affine._fields))


def find_weights(model: str, expected: str = "", family: Family = DINOV2) -> Weights:
    """Find a local folder's model, or one on the Hugging Face hub. With a digest, any other weights are refused."""
    weights = _found(model, family)
    if expected and weights.digest != expected:
        raise UsageError(
            f"{model} is not the model that these features were made with (weights {weights.digest}, not {expected}); "
            f"point {family.setting} at the right one, "
            f"or change over with `flobject {family.command} --set {family.setting}=...`"
        )
    return weights


def _found(model: str, family: Family) -> Weights:
    folder = Path(model).expanduser()
    if is_local := folder.is_dir():
        model = str(folder.resolve())
    elif model.startswith(("/", ".", "~")):
        raise UsageError(f"there is no model folder {model} on this machine; copy it here, or set {family.setting}")

    def path_of(name: str) -> Path:
        return folder / name if is_local else _downloaded(model, name, family)

    try:
        config = json.loads(path_of(_CONFIG).read_bytes())
        if config["model_type"] not in family.model_types:
            raise UsageError(f"{model} is a {config['model_type']} model; {family.setting} takes a {family.name} model")
        try:
            shape = repr(family.shape(config)).encode()
        except ValueError as error:
            raise UsageError(
                f"{model} differs from {family.name} in {error}; choose another {family.setting}"
            ) from None
        tensors, *files = map(path_of, (_TENSORS, *family.files))
        stat, rest = tensors.stat(), b"".join([shape, *(file.read_bytes() for file in files)])
        version = stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns
        return Weights(family, model, tensors, config, _digest(tensors, version, rest), files)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        names = ", ".join((_CONFIG, *family.files))
        raise UsageError(
            f"{model} needs a {family.name} {names} and {_TENSORS}; pickled weights are never read"
        ) from None


@lru_cache(maxsize=4)
def _digest(tensors: Path, version: tuple[int, ...], rest: bytes) -> str:
    """Hashing a large model takes longer than a search does, so the machine remembers it for this version."""
    from safetensors import SafetensorError, safe_open

    key = hashlib.sha256(repr((tensors.resolve(), version)).encode() + rest).hexdigest()[:32]
    note = cache_folder() / "models" / f"{key}.digest"
    with suppress(OSError):
        return note.read_text()
    try:
        with safe_open(tensors, "numpy"), tensors.open("rb") as file:
            whole = hashlib.file_digest(file, "sha256")
    except SafetensorError:
        raise UsageError(f"{tensors} is damaged or cut short; fetch it again") from None
    whole.update(rest)
    digest = whole.hexdigest()[:16]
    if version[0] >= _SLOW_TO_HASH:
        with suppress(StorageError):
            Disk().write(str(note), digest.encode())
    return digest


def _downloaded(model: str, name: str, family: Family) -> Path:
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
        cure = f"reach huggingface.co or name a copy with --set {family.setting}=FOLDER"
        raise NoWeightsError(f"{model} is not on this machine and cannot be downloaded ({reason}); {cure}") from None
