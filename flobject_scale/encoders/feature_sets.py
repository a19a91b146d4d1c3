"""A picture's descriptors under either feature set."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from flobject_scale.encoders.weights import find_weights
from flobject_scale.settings import Settings
from flobject_scale.vision import CELL
from flobject_scale.vision.tokens import Tokens, stretched

if TYPE_CHECKING:
    from flobject_scale.encoders.dinov2 import Dinov2

_CENTRING = 0.7  # words then say more about a thing than about the video that it is in


def patches_of(picture: np.ndarray, settings: Settings, tokens: Tokens | None = None) -> np.ndarray:
    """Return (height // 8, width // 8, d) float32 descriptors, on the flow's grid. `tokens` are the picture's own."""
    if not settings.features.is_learned:
        from flobject_scale.vision.patches import patch_descriptors

        return patch_descriptors(picture, settings.features.patches)
    return stretched(
        (tokens or tokens_of(picture, settings)).distinct(_CENTRING), len(picture) // CELL, picture.shape[1] // CELL
    )


def tokens_of(picture: np.ndarray, settings: Settings) -> Tokens:
    """Return a picture's tokens. The last few are remembered, so that one forward pass serves every question."""
    model = settings.features.model, settings.features.weights, settings.backbone.precision
    return _remembered(picture.tobytes(), picture.shape, *model)


def tokens_of_each(pictures: Sequence[np.ndarray], settings: Settings) -> list[Tokens]:
    return _backbone(settings.features.model, settings.features.weights, settings.backbone.precision).tokens(pictures)


@lru_cache(maxsize=8)
def _remembered(pixels: bytes, shape: tuple[int, ...], *model: str) -> Tokens:
    return _backbone(*model).tokens([np.frombuffer(pixels, np.uint8).reshape(shape)])[0]


@lru_cache(maxsize=1)
def _backbone(model: str, digest: str, precision: str) -> "Dinov2":
    weights = find_weights(model, digest)
    from flobject_scale.encoders.dinov2 import Dinov2

    return Dinov2(weights, precision)
