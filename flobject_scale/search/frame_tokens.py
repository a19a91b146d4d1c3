"""The tokens of the stored frames that a query looks at closely. A process remembers the recent ones."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from cachetools import LRUCache

from flobject_scale.cores import on_all_cores
from flobject_scale.encoders.descriptors import tokens_of_each
from flobject_scale.media import jpeg
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.vision.tokens import Tokens

Key = TypeVar("Key", bound=Hashable)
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
    pictures = {row["content_hash"]: partial(jpeg.decode, row["image"]) for row in rows}

    def result_for(key: int) -> Result:
        return function(cached_tokens({key: pictures[key]}, settings, most_patches)[key])

    results = dict(zip(pictures, on_all_cores(result_for, pictures), strict=True))
    return [results[row["content_hash"]] for row in rows]


def cached_tokens(
    pictures: Mapping[Key, Callable[[], np.ndarray]], settings: Settings, most_patches: int = 0
) -> dict[Key, Tokens]:
    """Return the tokens of some pictures, and encode in one batch those that are not remembered.

    Each picture is a function that makes it, under a key that tells its content apart in all stores.
    """
    model = settings.features.weights, settings.backbone.precision, most_patches
    with _lock:
        known = {key: _recent[model, key] for key in pictures if (model, key) in _recent}
    if missing := [key for key in pictures if key not in known]:
        encoded = tokens_of_each([pictures[key]() for key in missing], settings, most_patches)
        known.update(zip(missing, encoded, strict=True))
        with _lock:
            _recent.update({(model, key): known[key] for key in missing})
    return known
