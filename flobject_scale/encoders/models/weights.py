"""Finding a model's files, identifying them by a digest, and reading their tensors."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flobject_scale.encoders.models import hub
from flobject_scale.encoders.models.transformer import Affine
from flobject_scale.errors import FlobjectError, NoWeightsError, StorageError, UsageError
from flobject_scale.files.disk import Disk
from flobject_scale.files.room import cache_folder
from flobject_scale.locks import making
from flobject_scale.store.weight_files import StoredWeights, offered

_CONFIG, _TENSORS = "config.json", "model.safetensors"
_SLOW_TO_HASH = 2**26  # bytes
_DIGEST = re.compile(r"[0-9a-f]{16}")

Config = dict[str, Any]


class Family(NamedTuple):
    """An architecture whose weights can be run."""

    name: str
    model_types: tuple[str, ...]
    setting: str  # that names a model of it
    command: str  # that changes a store over to another
    hyperparameters: Callable[[Config], list]  # those that the tensors do not show; ValueError for a variant
    files: tuple[str, ...] = ()  # beside the configuration and the tensors

    @property
    def all_files(self) -> tuple[str, ...]:
        return _CONFIG, *self.files, _TENSORS


def _dinov2_hyperparameters(config: Config) -> list:
    """Return the number of heads and the norms' epsilon. Raises ValueError, naming the keys, for a variant."""
    if config.get("hidden_act", "gelu") != "gelu" or not config.get("qkv_bias", True):
        raise ValueError("hidden_act or qkv_bias")
    return [config["num_attention_heads"], config["layer_norm_eps"]]


def _siglip_hyperparameters(config: Config) -> list:
    """Return (heads, epsilon) for the text and the vision tower. Raises ValueError, naming the key, for a variant."""
    towers = [config.get(f"{tower}_config") or {} for tower in ("text", "vision")]
    if any(tower.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh" for tower in towers):
        raise ValueError("hidden_act")
    return [(tower.get("num_attention_heads", 12), tower.get("layer_norm_eps", 1e-6)) for tower in towers]


DINOV2 = Family(
    "DINOv2",
    ("dinov2", "dinov2_with_registers"),
    "features.model",
    "vocabulary",
    _dinov2_hyperparameters,
)
SIGLIP = Family(
    "SigLIP",
    ("siglip",),
    "features.text_model",
    "index --by text",
    _siglip_hyperparameters,
    ("tokenizer.json", "tokenizer_config.json"),
)


class Weights(NamedTuple):
    """A model's files on this machine."""

    family: Family
    model: str  # its name on the hub, or its folder's absolute path
    tensors: Path
    config: Config
    digest: str  # of the tensors, the hyperparameters and `files`
    files: Sequence[Path]  # those that `Family.files` names

    @property
    def paths(self) -> dict[str, Path]:
        """All of the files, by name."""
        return {name: self.tensors.with_name(name) for name in self.family.all_files}

    @property
    def size(self) -> int:
        """The bytes of all files."""
        return sum(path.stat().st_size for path in self.paths.values())

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn a missing tensor or a wrong shape within the block into a `UsageError` that names this model."""
        try:
            yield
        except (KeyError, ValueError, TypeError) as error:
            raise UsageError(f"{self.model} does not run as {self.family.name} ({error}); fetch it again") from None


class Tensors(Mapping[str, np.ndarray]):
    """A model's tensors as float32, each read when it is asked for. Their names may have a prefix in the file."""

    def __init__(self, weights: Weights, prefix: str) -> None:
        """Open the file. A tensor whose name has the prefix is known by what follows it."""
        from safetensors import safe_open

        self._file = safe_open(weights.tensors, "numpy")
        self._names = {name.partition(prefix)[2] or name: name for name in self._file.keys()}  # noqa: SIM118
        if any(self._file.get_slice(name).get_dtype() == "BF16" for name in self._names.values()):
            import ml_dtypes  # noqa: F401  # it teaches numpy bfloat16, and takes half a second to load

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
        """Read the named layer's weight and bias. Several layers on one input are joined into one, in that order."""
        weight = np.concatenate([self[f"{name}.weight"] for name in names])
        bias = np.concatenate([self[f"{name}.bias"] for name in names])
        return Affine(weight, bias)


def find_weights(model: str, expected: str = "", family: Family = DINOV2) -> Weights:
    """Find a model, which is a local folder or a name on the Hugging Face hub.

    If its digest is `expected`, any files with that digest will do. They are looked for on this machine, then in the
    stores that this process has opened, and only then on the hub.
    """
    if weights := weights_on_machine(model, expected, family):
        return weights
    stored = offered(expected)
    if stored is None or not _DIGEST.fullmatch(expected):
        return named_weights(model, expected, family)
    try:
        return _copied(model, stored, family)
    except FlobjectError as store_error:
        with suppress(FlobjectError):
            return named_weights(model, expected, family)
        raise NoWeightsError(f"{model} cannot be copied from the store: {store_error}") from None


def named_weights(model: str, expected: str = "", family: Family = DINOV2) -> Weights:
    """Find a model only where its name says. If `expected` is set, its digest must be that."""
    try:
        weights = _located(model, family, hub.downloaded)
    except NoWeightsError as error:
        cure = f"reach huggingface.co or name a copy with --set {family.setting}=FOLDER"
        raise NoWeightsError(f"{error}; {cure}") from None
    if expected and weights.digest != expected:
        raise UsageError(
            f"{model} is not the model that these features were made with (weights {weights.digest}, not {expected}); "
            f"point {family.setting} at the right one, "
            f"or change over with `flobject {family.command} --set {family.setting}=...`"
        )
    return weights


def weights_on_machine(model: str, digest: str, family: Family) -> Weights | None:
    """Return the weights with that digest if they need no download: a copy from a store, or the named model."""
    if not _DIGEST.fullmatch(digest):
        return None
    if weights := _cached_copy(model, digest, family):
        return weights
    with suppress(FlobjectError):
        weights = _located(model, family, hub.cached)
    return weights if weights and weights.digest == digest else None


def _copied(model: str, stored: StoredWeights, family: Family) -> Weights:
    """Copy a model from a store into this machine's cache, unless another process has done so meanwhile."""
    folder = _copy_folder(stored.digest)
    with making(folder):
        if weights := _cached_copy(model, stored.digest, family):
            return weights
        shutil.rmtree(folder, ignore_errors=True)  # what a killed process has left, or a damaged copy
        for name in family.all_files:
            stored.download(name, folder / name)
        if weights := _cached_copy(model, stored.digest, family):
            return weights
    raise FlobjectError(f"the files in {stored.folder.uri} do not have the digest {stored.digest}")


def _cached_copy(model: str, digest: str, family: Family) -> Weights | None:
    """Return this machine's copy of a store's model, if it has a sound one."""
    with suppress(UsageError):
        weights = _read(model, family, _copy_folder(digest).joinpath)
        if weights.digest == digest:
            return weights
    return None


def _copy_folder(digest: str) -> Path:
    return cache_folder() / "models" / digest


def _located(model: str, family: Family, from_hub: Callable[[str, str], Path]) -> Weights:
    """Read a model in a local folder, or else one whose files `from_hub` gives by the model's and their own names."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return _read(str(folder.resolve()), family, folder.joinpath)
    if model.startswith(("/", ".", "~")):
        raise UsageError(f"there is no model folder {model} on this machine; copy it here, or set {family.setting}")
    return _read(model, family, partial(from_hub, model))


def _read(model: str, family: Family, path_of: Callable[[str], Path]) -> Weights:
    """Check that a model's files are of the family, and compute their digest. `path_of` finds a file by its name."""
    try:
        config = json.loads(path_of(_CONFIG).read_bytes())
        hyperparameters = _checked_hyperparameters(model, config, family)
        tensors = path_of(_TENSORS)
        files = [path_of(name) for name in family.files]
        stat = tensors.stat()
        file_version = stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns
        also_hashed = repr(hyperparameters).encode() + b"".join(file.read_bytes() for file in files)
        return Weights(family, model, tensors, config, _digest(tensors, file_version, also_hashed), files)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        names = ", ".join((_CONFIG, *family.files))
        raise UsageError(
            f"{model} needs a {family.name} {names} and {_TENSORS}; pickled weights are never read"
        ) from None


def _checked_hyperparameters(model: str, config: Config, family: Family) -> list:
    """Return a model's hyperparameters. Raises `UsageError` if it is of another architecture, or of a variant."""
    if config["model_type"] not in family.model_types:
        raise UsageError(f"{model} is a {config['model_type']} model; {family.setting} takes a {family.name} model")
    try:
        return family.hyperparameters(config)
    except ValueError as error:
        raise UsageError(f"{model} differs from {family.name} in {error}; choose another {family.setting}") from None


@lru_cache(maxsize=4)
def _digest(tensors: Path, version: tuple[int, ...], extra: bytes) -> str:
    """Return 16 hex digits of the SHA-256 of a safetensors file followed by some extra bytes.

    Hashing a large model takes longer than a search does, so the result is cached on disk for this `version` of the
    file: its size, inode and times.
    """
    size = version[0]
    if size < _SLOW_TO_HASH:
        return _hashed(tensors, extra)
    key = hashlib.sha256(repr((tensors.resolve(), version)).encode() + extra).hexdigest()[:32]
    cached = cache_folder() / "models" / f"{key}.digest"
    with suppress(OSError):
        return cached.read_text()
    with making(cached):
        with suppress(OSError):
            return cached.read_text()  # from the process that had the lock before
        digest = _hashed(tensors, extra)
        with suppress(StorageError):
            Disk().write(str(cached), digest.encode())
    return digest


def _hashed(tensors: Path, extra: bytes) -> str:
    """Compute what `_digest` returns. Raises `UsageError` if the file's header or length is wrong."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(tensors, "numpy"), tensors.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256")
    except SafetensorError:
        raise UsageError(f"{tensors} is damaged or cut short; fetch it again") from None
    sha256.update(extra)
    return sha256.hexdigest()[:16]
