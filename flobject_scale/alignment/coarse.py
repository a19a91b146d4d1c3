"""The coarse levels of an alignment: how one picture lies on another, and with tokens, where each patch goes."""

from dataclasses import dataclass

import cv2
import numpy as np

from flobject_scale.alignment.affine import corners_of, mapped, mirroring, shift, stretch
from flobject_scale.alignment.same_view import same_view, shared_part
from flobject_scale.alignment.tokens import PatchMatches, token_flow
from flobject_scale.encoders.descriptors import tokens_of
from flobject_scale.settings import Settings
from flobject_scale.vision.picture import resized
from flobject_scale.vision.tokens import PATCH, Tokens

_PATCHES = 576  # of each picture, whatever its size
_SAME_SCENE_COSINE = 0.75  # of the median patch with its match
# A mirror image is encoded if the plain tokens, in reverse order, have this share of the support that they have as
# they are. Tokens tell left from right, so a symmetric thing does not pass.
_MIRROR_HINT = 0.6
_MIRROR_GAIN = 1.35  # the factor by which the mirror image must then raise the support
_SLIGHT_MOTION = 0.05  # of the long side
_SMALL_PART = 0.25  # of a picture's area
_UNLIKE_SIZES = 1.1  # the ratio of sides from which one picture may be a resized copy of the other
_FAR_SMALLER = 1.6


@dataclass(frozen=True)
class CoarseAlignment:
    """A rough correspondence. Its maps are affine, from and to the whole pictures' pixels."""

    affine: np.ndarray  # from the first picture to the second; it reverses x if that is mirrored
    region: tuple[slice, slice]  # the rows and columns of the first picture that may have a match
    is_same_scene: bool
    patches: PatchMatches | None = None  # of the region
    from_patches: np.ndarray | None = None  # from the second grid of `patches` to the second picture

    @property
    def is_mirrored(self) -> bool:
        return bool(np.linalg.det(self.affine) < 0)


def coarse_alignments(first: np.ndarray, second: np.ndarray, settings: Settings) -> list[CoarseAlignment]:
    """Return the ways in which one RGB picture may lie on another. Only classic features leave more than one."""
    view = same_view(first, second)
    if view is not None and (settings.align.mirror or np.linalg.det(view) > 0):
        return [_of_one_view(first, second, view, settings)]
    if settings.features.feature_set.has_tokens:
        return [_by_tokens(first, second, settings)]
    return [CoarseAlignment(affine, _whole(first), is_same_scene=True) for affine in _by_shapes(first, second)]


def _of_one_view(first: np.ndarray, second: np.ndarray, view: np.ndarray, settings: Settings) -> CoarseAlignment:
    """Align two pictures whose map is known. Tokens then find the things that have moved."""
    corners = corners_of(first.shape)
    if np.abs(mapped(view, corners) - corners).max() < _SLIGHT_MOTION * max(first.shape):
        view = np.eye(3)  # the solver reaches that far itself, and then works on the pixels as they are
    region = _part_to_align(first, second.shape, np.linalg.inv(view))
    if not settings.features.feature_set.has_tokens:
        return CoarseAlignment(view, region, is_same_scene=True)
    rows, columns = _part_to_align(second, first.shape, view)
    part = second[rows, columns]
    from_part = shift(columns.start, rows.start)
    if np.linalg.det(view) < 0:
        part = cv2.flip(part, 1)
        from_part = from_part @ mirroring(part.shape[1])
    patches = token_flow(_tokens(first[region], settings), _tokens(part, settings), settings.align)
    return CoarseAlignment(view, region, True, patches, from_part @ stretch(patches.second_shape, part.shape))


def _part_to_align(picture: np.ndarray, other_shape: tuple[int, ...], from_other: np.ndarray) -> tuple[slice, slice]:
    """Return all of a picture's rows and columns or, if the other picture covers little of it, just those."""
    part = shared_part(picture.shape, other_shape, from_other)
    return part if picture[part].size < _SMALL_PART * picture.size else _whole(picture)


def _by_tokens(first: np.ndarray, second: np.ndarray, settings: Settings) -> CoarseAlignment:
    """Align two pictures by their tokens alone, with the second mirrored if that is clearly better."""
    first_tokens = _tokens(first, settings)
    second_tokens = _tokens(second, settings)
    patches = token_flow(first_tokens, second_tokens, settings.align)
    from_patches = stretch(patches.second_shape, second.shape)
    is_same_scene = bool(np.median(patches.similarity) > _SAME_SCENE_COSINE)
    if settings.align.mirror:
        reversed_tokens = second_tokens._replace(grid=second_tokens.grid[:, ::-1])
        if token_flow(first_tokens, reversed_tokens, settings.align).support > _MIRROR_HINT * patches.support:
            mirrored = token_flow(first_tokens, _tokens(cv2.flip(second, 1), settings), settings.align)
            if mirrored.support > _MIRROR_GAIN * patches.support:
                patches = mirrored
                from_patches = mirroring(second.shape[1]) @ from_patches
    affine = from_patches @ patches.affine @ stretch(first.shape, patches.offsets.shape)
    return CoarseAlignment(affine, _whole(first), is_same_scene, patches, from_patches)


def _by_shapes(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Return the maps that two pictures' sizes suggest: one stretched over the other, or both at one scale, centred."""
    stretched = stretch(first.shape, second.shape)
    ratios = np.exp(np.abs(np.log(stretched.diagonal()[:2])))
    centre = (np.array(first.shape[1::-1]) - 1) / 2
    centred = shift(*np.rint(mapped(stretched, centre) - centre))
    if ratios.max() < _UNLIKE_SIZES:
        return [np.eye(3)]
    # A far smaller picture would fit somewhere in anything.
    return [stretched] if ratios.max() > _FAR_SMALLER else [stretched, centred]


def _tokens(picture: np.ndarray, settings: Settings) -> Tokens:
    """Return the tokens of a picture, enlarged or shrunk to about `_PATCHES` patches."""
    height, width = picture.shape[:2]
    rows = int(np.clip(round(np.sqrt(_PATCHES * height / width)), 1, _PATCHES))
    columns = round(_PATCHES / rows)
    return tokens_of(resized(picture, columns * PATCH, rows * PATCH), settings)


def _whole(picture: np.ndarray) -> tuple[slice, slice]:
    return slice(0, picture.shape[0]), slice(0, picture.shape[1])
