"""The tokens of the stored frames that a query looks at closely. A process remembers the recent ones."""

import threading
from collections.abc import Sequence

from cachetools import LRUCache

from flobject_scale.cores import on_all_cores
from flobject_scale.encoders.descriptors import tokens_of_each
from flobject_scale.encoders.models.runtimes import can_use_gpu
from flobject_scale.media import jpeg
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.vision.tokens import Tokens

_MOST_BYTES = 80_000_000  # about 700 frames at a scene vector's size, or 180 as stored


def _size_of(tokens: Tokens) -> int:
    return sum(array.nbytes for array in tokens if array is not None)


_recent = LRUCache[tuple, Tokens](_MOST_BYTES, _size_of)
_lock = threading.Lock()


def tokens_of_frames(
    catalogue: Catalogue, settings: Settings, frame_ids: Sequence[str], most_patches: int = 0
) -> list[Tokens]:
    """Return each stored frame's tokens. `most_patches` shrinks the pictures first."""
    rows = catalogue.frames(frame_ids, ["content_hash", "image"])
    model = settings.features.weights, settings.backbone.precision
    keys = [(*model, most_patches, row["content_hash"]) for row in rows]
    with _lock:
        known = {key: _recent[key] for key in keys if key in _recent}
    missing = {key: row["image"] for key, row in zip(keys, rows, strict=True) if key not in known}
    known.update(zip(missing, _computed(list(missing.values()), settings, most_patches), strict=True))
    with _lock:
        _recent.update(known)
    return [known[key] for key in keys]


def _computed(images: list[bytes], settings: Settings, most_patches: int) -> list[Tokens]:
    """Run JPEG images through the model: together on a GPU, and otherwise one on each core."""
    if can_use_gpu():
        return tokens_of_each([jpeg.decode(image) for image in images], settings, most_patches)
    return on_all_cores(lambda image: tokens_of_each([jpeg.decode(image)], settings, most_patches)[0], images)
