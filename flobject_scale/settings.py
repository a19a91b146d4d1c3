"""Every setting, declared once. `--set`, TOML files and the reference page all derive from these classes."""

import ast
import difflib
import hashlib
import inspect
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import to_json

from flobject_scale.errors import UsageError
from flobject_scale.feature_sets import FEATURE_SETS, FeatureSet
from flobject_scale.names import MOVABLE, FeatureSetName, Method

Choices = Mapping[str, Any]  # settings by their dotted names, such as {"train.sweeps": 50}

REMEMBERED = ("extract", "features", "train", "index")
FUNCTIONS = "columns.functions"
LARGE_SAMPLE = 50_000  # pairs; earlier releases trained on so many classic ones by default
_DEFAULT_MAX_PAIRS = 5000
_LEAST_CLIP_SIDE = 16
_MAX_CLIP_SIDE = 4096
_MAX_CONFIG_BYTES = 10**6


class SettingsSection(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def fingerprint(self) -> str:
        """Return a digest of the values that are not the defaults, so that adding a setting outdates no files."""
        return _digest(self.model_dump(exclude_defaults=True))

    @classmethod
    def descriptions(cls) -> dict[str, str]:
        """Return the docstring under each setting, by its key. Pydantic would parse them as every command starts."""
        [definition] = ast.parse(inspect.getsource(cls)).body
        descriptions = {}
        for statements in pairwise(ast.iter_child_nodes(definition)):
            match statements:
                case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(value=ast.Constant(value=str(docstring))):
                    descriptions[key] = inspect.cleandoc(docstring)
        return descriptions


class Extract(SettingsSection):
    """How frames are taken from videos. All but `frames` are fixed once a store has frames."""

    frames: Literal["all", "key"] = "all"
    """`key` is a quick pass over key frames, with approximate shots. Not remembered: a later run completes it."""
    every: float = Field(1.0, ge=0.04)
    """Seconds between sampled frames. Each shot gets at least one."""
    size: int = Field(256, ge=64, le=1024)
    """The stored picture's short side, in pixels."""
    quality: int = Field(90, ge=30, le=100)
    """JPEG quality of the stored picture."""
    crop_bars: bool = True
    """Crop black bars from frames and queries."""
    flow: Literal["fast", "accurate"] = "fast"
    """Inverse search. `accurate` adds dense patches and variational refinement, at many times the cost."""
    keep_pairs: bool = False
    """Also store each pair's second frame and its dense flow, at about 10 times the size."""


class Features(SettingsSection):
    """What pictures are described by. Change the set with `--features`, and the words with `flobject vocabulary`."""

    set: FeatureSetName = "learned"
    """A pretrained DINOv2 model, or the papers' gradients and colour, which need no download."""
    model: str = Field("facebook/dinov2-small", min_length=1)
    """For learned features: a DINOv2 model's name on the Hugging Face hub, or its folder."""
    weights: str = ""
    """The digest of that model's weights. The store fills it in, and then refuses any others."""
    text_model: str = Field("google/siglip-base-patch16-224", min_length=1)
    """For search by text: a SigLIP model's name on the Hugging Face hub, or its folder."""
    text_weights: str = ""
    """The digest of that model, which the store fills in likewise."""
    scene_patches: int = Field(144, ge=0)
    """For learned features: a picture is shrunk to about this many patches for its scene vector; 0 leaves it whole."""
    patches: Literal["contrast", "hog"] = "contrast"
    """For classic features: `hog` is the paper's grey HOG. `contrast` adds colour and how a patch stands out."""
    words: int = Field(1000, ge=2, le=16384)
    """Words in the vocabulary."""
    seed: int = Field(0, ge=0)
    """Seed of the vocabulary's sample and its k-means."""

    @property
    def feature_set(self) -> FeatureSet:
        return FEATURE_SETS[self.set]

    @property
    def descriptor_space(self) -> str:
        """A name that is equal for two settings if their patch descriptors can be compared."""
        return getattr(self, self.feature_set.descriptor_settings[0])

    @property
    def scene_kind(self) -> str:
        """The index that `run` builds, and that searches use by default."""
        return self.feature_set.scene_encoder

    def fingerprint(self) -> str:
        """Return a digest of what the vocabulary depends on. Where the weights lie does not count."""
        values = self.model_dump(include={"weights", "patches", "words", "seed"}, exclude_defaults=True)
        if self.feature_set.has_tokens:  # only learned features use the model's weights
            return _digest({"set": self.set} | values)
        values.pop("weights", None)
        return _digest(values)


class Train(SettingsSection):
    """The FLDA sampler. Change these with `flobject train`."""

    method: Method = "anchored"
    """Anchored FLDA, the paper's symmetric FLDA, or plain LDA."""
    motion: Literal["independent", "raw"] = "independent"
    """`independent` is flow without the camera's motion, scaled for time gap and noise. The paper uses `raw`."""
    topics: int = Field(2, ge=2, le=256)
    """Topics of a symmetric or LDA model."""
    scene_topics: int = Field(6, ge=1, le=128)
    """Topics of an anchored model that move with the scene."""
    object_topics: int = Field(2, ge=1, le=128)
    """Topics of an anchored model that move on their own."""
    components: int = Field(4, ge=2, le=16)
    """Flow components in each image (the paper's L)."""
    alpha: float = Field(1.0, ge=1e-4, le=1e4)
    """Dirichlet weight of each topic in an image."""
    beta: float = Field(0.1, ge=1e-4, le=1e4)
    """Dirichlet weight of each word in a topic."""
    gamma: float = Field(0.1, ge=1e-4, le=1e4)
    """Dirichlet weight of each flow component in a topic of a symmetric model."""
    scene_variance: float = Field(0.25, ge=1e-3, le=1e3)
    """Flow noise of what moves with the scene, in squared pixels per 1/25 s at 240 lines."""
    sweeps: int = Field(100, ge=1)
    """The most Gibbs sweeps. Pairs that are folded in after the chain get 20 at most."""
    tolerance: float = Field(0.005, ge=0)
    """Stop once ten merges move the log joint by less than this many nats a token; 0 never stops early."""
    sync_every: int = Field(1, ge=1)
    """Sweeps between merges of the partitions' counts."""
    partitions: int = Field(64, ge=1)
    """Parts that the chain's pairs are split into, and so its most workers. Folding further pairs in uses all."""
    every_pair: bool = False
    """Also train on pairs in which nothing moves on its own."""
    max_pairs: int | None = Field(None, ge=0)
    """The most pairs to train on, spread over sources; 0 for all. By default 5,000."""
    seed: int = Field(0, ge=0)
    """Seed of the sampler."""

    @property
    def most_pairs(self) -> int:
        """`max_pairs`, or its default if it is not set. 0 means no limit."""
        return _DEFAULT_MAX_PAIRS if self.max_pairs is None else self.max_pairs

    def fingerprint(self) -> str:
        """Return a digest of these settings. As in stored recipes, it names any limit on pairs but `LARGE_SAMPLE`."""
        max_pairs = None if self.most_pairs == LARGE_SAMPLE else self.most_pairs
        return SettingsSection.fingerprint(self.model_copy(update={"max_pairs": max_pairs}))

    @property
    def eligible(self) -> Literal["pairs", "moving"]:
        """The name of the count of frames that may be trained on: all pairs, or only the moving ones."""
        return "pairs" if self.every_pair else "moving"

    @property
    def flow_column(self) -> str:
        """The column of the frames table that the sampler sees."""
        return "flow" if self.motion == "raw" else "motion"


class Index(SettingsSection):
    """The short codes that name a search's candidates. A change rebuilds them. Under 10,000 frames need none."""

    type: Literal["flat", "ivf", "compact"] = "compact"
    """`compact` takes 128 bytes a frame. `ivf` takes a byte a coordinate. `flat` has no codes, and is exact."""
    recall: float = Field(0.98, ge=0.5, le=1)
    """A search probes the fewest lists that found this share of the ten nearest frames in trials."""


class Search(SettingsSection):
    """How queries read an index. Not remembered."""

    cache_gb: float = Field(20, ge=0, le=1e6)
    """Disk space in which a machine keeps what it has read of indexes in buckets. With 0, nothing is written."""


class Columns(SettingsSection):
    """Your own columns. Not remembered, since a store never says what code to run."""

    functions: tuple[str, ...] = ()
    """Those that `run` keeps current, each as FILE.py:NAME or MODULE:NAME. Paths start from the settings file."""

    @field_validator("functions", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        """Accept a single string in place of a list."""
        return [given] if isinstance(given, str) else given


class Align(SettingsSection):
    """The energy that `flobject align` minimises. Not remembered."""

    long_side: int = Field(1024, ge=16, le=2048)
    """Larger pictures are shrunk to this, and the flow is scaled back."""
    mirror: bool = False
    """Also try the second picture's mirror image, and keep the better fit. A mirrored copy is found without this."""
    smoothness: int = Field(510, ge=0, le=12_000)
    """The cost of each pixel by which neighbours' flows differ (alpha). 0 turns continuity off."""
    smoothness_cap: int = Field(10_200, ge=0, le=12_000)
    """The most that such a difference can cost (d)."""
    displacement: float = Field(1.275, ge=0, le=1000)
    """The cost of each pixel of flow (gamma)."""
    data_cap: int | None = Field(None, ge=1)
    """The most that a mismatch of descriptors can cost (t)."""


class Clips(SettingsSection):
    """How `flobject export clips` encodes. Not remembered."""

    copy_packets: bool = True
    """Copy an H.264 shot that starts at a key frame and needs no later one: it is exact, lossless and far faster."""
    crf: int = Field(18, ge=1, le=51)
    """x264's constant rate factor for the others. Lower is better and larger."""
    preset: Literal["ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow"] = "veryfast"
    """x264's preset. A slower one gives smaller files."""
    size: str | None = None
    """Every clip's WIDTHxHEIGHT, or one number for a square. Black bars are left out. By default, its source's size."""
    fit: Literal["crop", "pad"] = "crop"
    """How a picture of another shape gets that size: its middle fills the clip, or all of it is padded with black."""
    fps: float | None = Field(None, ge=0.1, le=240)
    """Every clip's frames a second. By default, it has its source's frames."""

    @field_validator("size", mode="before")
    @classmethod
    def _as_width_and_height(cls, size: object) -> str | None:
        """Return a size as WIDTHxHEIGHT, so that one size has one spelling. Refuse one that no clip can have."""
        if size is None:
            return None
        match = re.fullmatch(r"([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", str(size))
        if not match:
            raise ValueError("give WIDTHxHEIGHT, such as 256x144, or one number for a square")
        sides = int(match[1]), int(match[2] or match[1])
        if min(sides) < _LEAST_CLIP_SIDE or max(sides) > _MAX_CLIP_SIDE:
            raise ValueError(f"each side must be from {_LEAST_CLIP_SIDE} to {_MAX_CLIP_SIDE} pixels")
        if any(side % 2 for side in sides):
            even = "x".join(str(side + side % 2) for side in sides)
            raise ValueError(f"each side must be even, as 4:2:0 video needs; try {even}")
        return "x".join(map(str, sides))

    @property
    def dimensions(self) -> tuple[int, int] | None:
        """The `size` as a width and a height."""
        if not self.size:
            return None
        width, height = map(int, self.size.split("x"))
        return width, height


class Access(SettingsSection):
    """How to reach a bucket, where its cloud's usual variables do not say it. Not remembered, and never a secret."""

    profile: str | None = None
    """A profile of the AWS configuration files."""
    endpoint_url: str | None = None
    """The S3 server, if it is not the profile's or `AWS_ENDPOINT_URL`."""
    azure_account: str | None = Field(None, pattern=r"^[a-z0-9]{3,24}$")
    """The storage account of `az://` addresses, if it is not `AZURE_STORAGE_ACCOUNT`."""
    anonymous: bool = False
    """Send no credentials, for a public bucket."""
    requester_pays: bool = False
    """Accept the charges of an S3 or GCS bucket that bills its readers."""
    retry_seconds: float = Field(60.0, ge=0)
    """How long a failing request is retried."""
    stall_seconds: float = Field(15.0, gt=0)
    """A request that moves no bytes for this long is sent again, with twice the patience."""


class Backbone(SettingsSection):
    """How the models of learned features and of text run. Not remembered."""

    precision: Literal["auto", "int8", "bfloat16", "float16", "float32"] = "auto"
    """`auto` is float16 on a GPU, int8 on a processor with VNNI, and float32 on any other."""
    in_store: Literal["auto", "always", "never"] = "auto"
    """Whether the store keeps a copy of the weights. `auto` copies them into a bucket, and for a run on a cluster."""


class Cluster(SettingsSection):
    """What each worker asks of Ray, beside one CPU, and how a run uses them. Not remembered."""

    worker_gb: float | None = Field(None, gt=0)
    """Memory that each worker reserves; by default 0.7, or 1.2 with learned features."""
    gpu_share: float = Field(0.25, ge=0, le=1)
    """The part of a GPU that each worker takes for learned features; 0 keeps all work off GPUs, and asks for none."""
    growth_seconds: float = Field(600.0, gt=0)
    """Training that needs more memory than a cluster has waits this long for each further node."""
    index_seconds: float = Field(30.0, gt=0)
    """`run` indexes what it has extracted after this long, and then at intervals that double up to half an hour."""
    idle_seconds: float = Field(60.0, gt=0)
    """A cluster's worker with nothing to do for this long is let go, so that its node can be."""


class Serve(SettingsSection):
    """Limits of `flobject serve`. Not remembered."""

    upload_mb: int = Field(32, ge=1, le=2000)
    """The largest upload."""
    upload_megapixels: int = Field(64, ge=1, le=250)
    """The most pixels in one."""
    clip_seconds: int = Field(120, ge=1)
    """The longest clip to match."""
    queue: int = Field(64, ge=0)
    """Heavy questions that may wait their turn. Further ones are answered with 429."""


class Faults(SettingsSection):
    """How a run guards against faults. Not remembered; none of these changes a result."""

    stall_seconds: float = Field(60.0, gt=0)
    """A decoder that makes no progress for this long has hung."""
    task_seconds: float = Field(7200.0, gt=0)
    """A worker that does not finish a task in this time is replaced."""
    backup_seconds: float = Field(10.0, ge=0)
    """A task gets a backup after this long, or sooner beyond 100 workers, if most take half as long; 0 for never."""
    checkpoint_every: int = Field(20, ge=1)
    """Merges between checkpoints of training."""


class Settings(SettingsSection):
    extract: Extract = Extract()
    features: Features = Features()
    train: Train = Train()
    index: Index = Index()
    search: Search = Search()
    columns: Columns = Columns()
    align: Align = Align()
    clips: Clips = Clips()
    backbone: Backbone = Backbone()
    cluster: Cluster = Cluster()
    serve: Serve = Serve()
    source: Access = Access()
    store: Access = Access()
    faults: Faults = Faults()

    def flat(self, sections: Iterable[str] | None = None) -> dict[str, Any]:
        """Return settings by their dotted names: all, or those of some sections as a store remembers them.

        A store never remembers `extract.frames`.
        """
        if sections is None:
            return _flattened(self.model_dump())
        return _flattened(self.model_dump(include=set(sections), exclude={"extract": {"frames"}}))

    def as_toml(self) -> str:
        """Return the settings as a TOML file, with each one's description as a comment."""
        lines = []
        for name, section in self:
            lines += ["", f"# {section.__doc__}", f"[{name}]"]
            descriptions = section.descriptions()
            for key, value in section:
                assignment = f"# {key} =" if value is None else f"{key} = {json.dumps(value)}"
                lines += [f"# {descriptions[key]}", assignment]
        return "\n".join(lines[1:]) + "\n"

    @classmethod
    def in_force(cls, remembered: Choices, choices: Choices) -> Self:
        """Return the settings for a query. The store's own win over the caller's, except for where a model lies."""
        return cls.of({**choices, **remembered} | {name: choices[name] for name in MOVABLE if name in choices})

    @classmethod
    def of(cls, choices: Choices) -> Self:
        """Return the defaults with some choices applied. Raises `UsageError` for an unknown name or a bad value."""
        known = cls().flat()
        nested: dict[str, dict[str, Any]] = {}
        for name, value in _flattened(choices).items():
            if name not in known:
                similar_names = difflib.get_close_matches(name, known, n=1)
                advice = f"did you mean {similar_names[0]}?" if similar_names else "`flobject settings` lists them"
                raise UsageError(f"unknown setting {name!r}; {advice}")
            section, key = name.split(".")
            nested.setdefault(section, {})[key] = value
        try:
            return cls.model_validate(nested)
        except ValidationError as error:
            first_error = error.errors()[0]
            name = ".".join(map(str, first_error["loc"]))
            reason = first_error.get("ctx", {}).get("error") or first_error["msg"].lower()  # a validator's own words
            raise UsageError(f"setting {name} cannot be {first_error['input']!r}: {reason}") from None


def choices_from(config: str | Path | None, *overrides: Choices) -> dict[str, Any]:
    """Merge a TOML file and further choices, of which later ones win. Returns them checked, by dotted name."""
    try:
        chosen = _flattened(tomllib.loads(_config_text(config))) if config else {}
    except OSError as error:
        raise UsageError(f"cannot read the settings file {config}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{config} is not a TOML file in UTF-8: {error}") from None
    if config and FUNCTIONS in chosen and os.path.isfile(config):
        chosen[FUNCTIONS] = _relative_to_config(config, Settings.of(chosen).columns.functions)
    for choices in overrides:
        chosen |= _flattened(choices)
    return {name: value for name, value in Settings.of(chosen).flat().items() if name in chosen}


def _relative_to_config(config: str | Path, functions: Iterable[str]) -> list[str]:
    """Return the functions with their files' paths taken from the folder of the settings file."""
    folder = os.path.dirname(os.path.abspath(config))
    return [os.path.join(folder, os.path.expanduser(text)) if ".py:" in text else text for text in functions]


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(to_json(values)).hexdigest()[:16]


def _config_text(config: str | Path) -> str:
    """Read a settings file as UTF-8, and refuse one that is too large to be one."""
    with open(config, "rb") as file:  # it may be a pipe, which has no size
        data = file.read(_MAX_CONFIG_BYTES + 1)
    if len(data) > _MAX_CONFIG_BYTES:
        raise UsageError(f"{config} is over the limit of 1 MB for a settings file; check the path")
    return data.decode("utf-8-sig")


def _flattened(choices: Choices, prefix: str = "") -> dict[str, Any]:
    """Turn nested mappings into one with dotted names: {"train": {"seed": 1}} becomes {"train.seed": 1}."""
    flat: dict[str, Any] = {}
    for name, value in choices.items():
        flat |= _flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat
