"""What a column's function needs: the `column` decorator, and the batch that it is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, overload

from flobject_scale.errors import UsageError

if TYPE_CHECKING:
    import numpy as np

Target = TypeVar("Target", bound=Callable[..., Any])

_ATTRIBUTE = "_flobject_column"
_BATCH_SIZE = 32


@dataclass(frozen=True)
class Frames:
    """A batch of stored frames. Each list has one item a frame."""

    images: list["np.ndarray"]  # uint8 RGB, (height, width, 3). Those of different sources can differ in size
    frame_ids: list[str]
    sources: list[str]
    times: list[float | None]  # seconds into the video; None for a still
    # The camera's path in the second around the frame, (n, 4): seconds from it, and how far the scene moves right, down
    # and outward, in pixels at 240 lines. None for a still or a key frame, and for an older extractor's frames.
    camera_paths: list["np.ndarray | None"] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.images)


@dataclass(frozen=True)
class ColumnOptions:
    name: str | None = None
    version: str = "1"
    gpus: float = 0
    batch_size: int = _BATCH_SIZE


@overload
def column(target: Target, /) -> Target: ...


@overload
def column(
    *, name: str | None = ..., version: int | str = ..., gpus: float = ..., batch_size: int = ...
) -> Callable[[Target], Target]: ...


def column(
    target: Any = None,
    /,
    *,
    name: str | None = None,
    version: int | str = 1,
    gpus: float = 0,
    batch_size: int = _BATCH_SIZE,
) -> Any:
    """Declare a function of `Frames`, or a class whose instances are such functions, as a column.

    It returns one value for each frame: a number, a text, a flag, a vector, None, or a dict of those by column name.
    A class is made once in each process, with no arguments.

    Args:
        target: the function or class. It is returned, and can be called as before.
        name: of the column; by default the function's own.
        version: change it when the values would change, and all are computed again.
        gpus: the share of one GPU that each worker gets, if there is any.
        batch_size: the most frames in one call. No batch has more than 64.
    """
    if not isinstance(gpus, int | float) or not 0 <= gpus <= 1:
        raise UsageError(f"gpus cannot be {gpus!r}; give a share of one GPU, from 0 to 1")
    if not isinstance(batch_size, int) or batch_size < 1:
        raise UsageError(f"batch_size cannot be {batch_size!r}; give 1 or more")
    if not isinstance(version, int | float | str):
        raise UsageError(f"version cannot be {version!r}; give a number or a text")
    options = ColumnOptions(name, str(version), gpus, batch_size)

    def declare(target: Target) -> Target:
        if not callable(target):
            raise UsageError(f"{target!r} is not a function or class; give options by name, as in column(version=2)")
        setattr(target, _ATTRIBUTE, options)
        return target

    return declare if target is None else declare(target)


def options_of(target: Callable[..., Any]) -> ColumnOptions:
    """Return what `column` declared of a function or class, or else the defaults."""
    return getattr(target, _ATTRIBUTE, ColumnOptions())
