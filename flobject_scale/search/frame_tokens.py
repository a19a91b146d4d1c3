"""The tokens of the stored frames that a query looks at closely. A process remembers the recent ones."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from cachetools import LRUCache

from flobject_scale.cores import on_all_cores
from flobject_scale.encoders.descriptors import tokens_of_each
from flobject_scale.encoders.models.runtimes import can_use_gpu
from flobject_scale.media import jpeg
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.vision.tokens import Tokens

Result = TypeVar("Result")

_MOST_BYTES = 80_000_000  # about 700 frames at a scene vector's size, or 180 as stored


def _size_of(tokens: Tokens) -> int:
    return sum(array.nbytes for array in tokens if array is not None)


_recent = LRUCache[tuple, Tokens](_MOST_BYTES, _size_of)
_lock = threading.Lock()


def tokens_of_frames(catalogue: Catalogue, settings: Settings, frame_ids: Sequence[str]) -> list[Tokens]:
    """Return each stored frame's tokens."""
    return on_tokens_of_frames(lambda tokens: tokens, catalogue, settings, frame_ids)


def on_tokens_of_frames(
    function: Callable[[Tokens], Result],
    catalogue: Catalogue,
    settings: Settings,
    frame_ids: Sequence[str],
    most_patches: int = 0,
) -> list[Result]:
    """Apply a function to each stored frame's tokens, on all cores. `most_patches` shrinks the pictures first.

    Each core takes one picture through both the model and the function, which may hold Python's lock meanwhile.
    """
    rows = catalogue.frames(frame_ids, ["content_hash", "image"])
    model = settings.features.weights, settings.backbone.precision
    keys = [(*model, most_patches, row["content_hash"]) for row in rows]
    images = {key: row["image"] for key, row in zip(keys, rows, strict=True)}
    with _lock:
        known = {key: _recent[key] for key in images if key in _recent}

    def compute(wanted: list[tuple]) -> None:
        """Add to `known` those of the wanted tokens that it lacks."""
        if missing := [key for key in wanted if key not in known]:
            pictures = [jpeg.decode(images[key]) for key in missing]
            known.update(zip(missing, tokens_of_each(pictures, settings, most_patches), strict=True))

    def result_for(key: tuple) -> Result:
        compute([key])
        return function(known[key])

    if can_use_gpu():  # which is faster on a batch
        compute(list(images))
    results = dict(zip(images, on_all_cores(result_for, images), strict=True))
    with _lock:
        _recent.update(known)
    return [results[key] for key in keys]
