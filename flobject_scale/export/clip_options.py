"""The options of an export of clips, beside its filters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from flobject_scale.arguments import require_at_least
from flobject_scale.errors import UsageError
from flobject_scale.export.shares import shares_in
from flobject_scale.names import SHARD_MEGABYTES

SHORTEST_WINDOW = 0.04  # seconds, for a stride too
_SMALLEST_SHARD = 0.01  # MB


@dataclass(frozen=True, kw_only=True)
class ClipOptions:
    """Which clips to make of the footage that passes the filters, and how. The command's options have these names."""

    clean: bool = False
    window: float | None = None
    stride: float | None = None
    per_shot: int | None = None
    per_source: int | None = None
    rank_by: str | None = None
    split: str | Mapping[str, float] | None = None
    sample: int | None = None
    balance: bool = False
    seed: int | None = None
    size: str | int | None = None
    fit: Literal["crop", "pad"] | None = None
    fps: float | None = None
    format: Literal["mp4", "webdataset"] = "mp4"
    shard_size: float | None = None  # in MB

    def __post_init__(self) -> None:
        for name in ("window", "stride"):
            seconds = getattr(self, name)
            if seconds is not None and not SHORTEST_WINDOW <= seconds < math.inf:
                raise UsageError(f"--{name} cannot be {seconds:g}; give {SHORTEST_WINDOW} seconds or more")
        for name in ("per_shot", "per_source"):
            if getattr(self, name) is not None:
                require_at_least(1, **{name: getattr(self, name)})
        if self.format not in ("mp4", "webdataset"):
            raise UsageError(f"--format cannot be {self.format!r}; choose mp4 or webdataset")
        if self.shard_size is not None and self.format != "webdataset":
            raise UsageError("--shard-size is for --format webdataset")
        if self.shard_size is not None and not _SMALLEST_SHARD <= self.shard_size < math.inf:
            raise UsageError(f"--shard-size cannot be {self.shard_size:g}; give {_SMALLEST_SHARD} MB or more")
        if not isinstance(self.size, str | Integral | None):
            raise UsageError(f'size cannot be {self.size!r}; give a text such as "256x144", or one number for a square')
        if self.stride is not None and self.window is None:
            raise UsageError("--stride is for --window")
        if self.rank_by is not None and not (self.per_shot or self.per_source):
            raise UsageError("--rank-by says which clips --per-shot or --per-source keeps; give one of those")
        self._check_random_choices()

    def _check_random_choices(self) -> None:
        for name in ("sample", "seed"):
            if not isinstance(getattr(self, name), Integral | None):
                raise UsageError(f"--{name} cannot be {getattr(self, name)!r}; give a whole number")
        if self.sample is not None:
            require_at_least(1, sample=self.sample)
        if self.balance and self.sample is None:
            raise UsageError("--balance says which clips --sample keeps; give --sample N")
        if not self.shares and self.sample is None and self.seed is not None:
            raise UsageError("--seed is for --split and --sample")

    @property
    def shares(self) -> dict[str, float]:
        """Each side of the split with its share. It is empty if there is no split."""
        return {} if self.split is None else shares_in(self.split)

    @property
    def choices(self) -> dict[str, object]:
        """The options that make another selection of whole shots, hits or events."""
        return {name: getattr(self, name) for name in ("per_shot", "per_source", "rank_by")}

    @property
    def clip_settings(self) -> dict[str, object]:
        """The settings that some options stand for, by name."""
        size = None if self.size is None else str(self.size)
        given = {"clips.size": size, "clips.fit": self.fit, "clips.fps": self.fps}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def shard_bytes(self) -> int:
        return round(1e6 * (self.shard_size or SHARD_MEGABYTES))

    @property
    def is_training_set(self) -> bool:
        """Whether the export is more than shots as they are, and so gets a card."""
        return self not in (ClipOptions(), ClipOptions(clean=True))
