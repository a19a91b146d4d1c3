"""A picture's descriptors under either feature set."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from flobject_scale.cores import threads_allowed
from flobject_scale.encoders.models.runtimes import RuntimeMaker, runtime_maker
from flobject_scale.encoders.models.weights import DINOV2, find_weights, weights_on_machine
from flobject_scale.settings import Settings
from flobject_scale.vision import CELL
from flobject_scale.vision.picture import scaled
from flobject_scale.vision.tokens import Tokens, stretched
from flobject_scale.vision.words import Vocabulary

if TYPE_CHECKING:
    from flobject_scale.encoders.models.dinov2 import Dinov2

# Rough times on one core, to judge whether workers are worth starting.
SECONDS_A_SCENE = 0.025
SECONDS_A_GRID = 0.1
_ZOOM = 1.75  # at most
_ZOOMED_PIXELS = 1400 * 14**2  # at most, which makes 1,400 patches
_CENTRING = 0.7  # words then say more about a thing than about the video that it is in


def patches_of(picture: np.ndarray, settings: Settings, tokens: Tokens | None = None) -> np.ndarray:
    """Return (height // 8, width // 8, d) float32 descriptors, on the flow's grid. `tokens` are the picture's own."""
    if not settings.features.feature_set.has_tokens:
        from flobject_scale.vision.patches import patch_descriptors

        return patch_descriptors(picture, settings.features.patches)
    return learned_patches(tokens or tokens_of(picture, settings), *picture.shape[:2])


def learned_patches(tokens: Tokens, height: int, width: int) -> np.ndarray:
    """Return a picture's partly centred tokens, resized to (height // 8, width // 8, d)."""
    return stretched(tokens.distinct(_CENTRING), height // CELL, width // CELL)


def learned_words(tokens: Tokens, height: int, width: int, vocabulary: Vocabulary) -> np.ndarray:
    """Return the words of `learned_patches`, in the way that is quickest for many pictures. It loads numba.

    Resizing is linear, so the projection can come first, where there are fewer points.
    """
    from flobject_scale.vision.nearest import nearest_centres

    points = stretched(tokens.distinct(_CENTRING) @ vocabulary.projection, height // CELL, width // CELL)
    return nearest_centres(points.reshape(-1, points.shape[2]), vocabulary.centres).reshape(points.shape[:2])


def tokens_of(picture: np.ndarray, settings: Settings, most_patches: int = 0) -> Tokens:
    """Return a picture's tokens. The last few are remembered, so that one forward pass serves every question."""
    return _remembered(picture.tobytes(), picture.shape, most_patches, _model(settings))


def zoomed(picture: np.ndarray) -> np.ndarray:
    """Return a picture enlarged for labels, whose small objects and outlines need finer patches."""
    height, width = picture.shape[:2]
    zoom = min(_ZOOM, (_ZOOMED_PIXELS / (height * width)) ** 0.5)
    return scaled(picture, max(zoom, 1))


def tokens_of_each(pictures: Sequence[np.ndarray], settings: Settings, most_patches: int = 0) -> list[Tokens]:
    """Return several pictures' tokens, in batches and without remembering them."""
    return _backbone(*_model(settings)).tokens(pictures, most_patches)


def scenes_of_each(pictures: Sequence[np.ndarray], settings: Settings) -> list[np.ndarray]:
    """Return several pictures' scene descriptors, in batches."""
    return _backbone(*_model(settings)).scenes(pictures, settings.features.scene_patches)


def start_loading_model(settings: Settings) -> None:
    """Have another core load the compiled model, while the caller imports the rest of what a query needs.

    Nothing is downloaded. A failure in that thread is dropped, as the query then meets it too.
    """
    features = settings.features
    if threads_allowed() > 1 and weights_on_machine(features.model, features.weights, DINOV2):
        one_pixel = np.zeros((1, 1, 3), np.uint8)
        thread = ThreadPoolExecutor(1)
        thread.submit(_backbone(*_model(settings)).tokens, [one_pixel])
        thread.shutdown(wait=False)


def _model(settings: Settings) -> tuple[str, str, str, RuntimeMaker]:
    """Return `_backbone`'s arguments for the caller."""
    return settings.features.model, settings.features.weights, settings.backbone.precision, runtime_maker()


@lru_cache(maxsize=8)
def _remembered(pixels: bytes, shape: tuple[int, ...], most_patches: int, model: tuple) -> Tokens:
    """Compute a picture's tokens from arguments that can be a cache's key. `model` is `_backbone`'s arguments."""
    return _backbone(*model).tokens([np.frombuffer(pixels, np.uint8).reshape(shape)], most_patches)[0]


@lru_cache(maxsize=2)
def _backbone(model: str, digest: str, precision: str, on: RuntimeMaker) -> "Dinov2":
    """Load DINOv2, once for each device. `model` says where its weights are, and `digest` which they must be."""
    weights = find_weights(model, digest)
    from flobject_scale.encoders.models.dinov2 import Dinov2

    return Dinov2(weights, precision, on)
