"""The coarse levels of an alignment: how one picture lies on another, and with tokens, where each patch goes."""

import math
from dataclasses import dataclass

import numpy as np

from flobject_scale.alignment.affine import corners_of, mapped, mirroring, shift, stretch
from flobject_scale.alignment.crops import CropMatches, Region, whole
from flobject_scale.alignment.same_view import same_view, shared_part
from flobject_scale.settings import Settings

_SLIGHT_MOTION = 0.05  # of the long side
_SMALL_PART = 0.25  # the share of a picture's area below which the rest is left out of an alignment with a crop
_SAME_SCENE_COSINE = 0.75  # of the median patch with its match
_MIRROR_GAIN = 1.2  # the factor by which a mirror image must fit better, lest a symmetric thing's sides be swapped
_CLOSE_UP_AREA = 0.6  # the share of a picture below which the best matches' region is encoded again
_CLOSE_UP_ALLOWANCE = 0.1  # the cosine by which its matches may be worse, since smaller patches are less alike
_UNLIKE_SIZES = 1.1  # the ratio of sides from which one picture may be a resized copy of the other
_FAR_SMALLER = 1.6


@dataclass(frozen=True)
class CoarseAlignment:
    """A rough correspondence between two pictures."""

    affine: np.ndarray  # from the first picture's pixels to the second's; it reverses x if that is mirrored
    region: Region  # the part of the first picture that may have a match
    needs_sift: bool  # to refine it: the pictures show one scene, or there are no tokens
    matches: CropMatches | None = None  # of that region
    close_up: CropMatches | None = None  # of a part of the first picture; `region` is then all of it

    @property
    def is_mirrored(self) -> bool:
        return bool(np.linalg.det(self.affine) < 0)

    def by_tokens(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the region's (height, width, 2) positions in the second picture, and their confidence, at a shape."""
        assert self.matches
        positions, similarity, confidence = self.matches.fields(shape)
        if self.close_up:
            part = _scaled_region(self.close_up.region, self.region, shape)
            close_positions, close_similarity, close_confidence = self.close_up.fields(similarity[part].shape)
            is_better = close_similarity > similarity[part] - _CLOSE_UP_ALLOWANCE
            positions[part][is_better] = close_positions[is_better]
            confidence[part][is_better] = close_confidence[is_better]
        return positions, confidence


def coarse_alignments(first: np.ndarray, second: np.ndarray, settings: Settings) -> list[CoarseAlignment]:
    """Return the ways in which one RGB picture may lie on another. Only classic features leave more than one."""
    if (view := same_view(first, second)) is not None:
        return [_of_one_view(first, second, view, settings)]
    if settings.features.feature_set.has_tokens:
        return [_by_tokens(first, second, settings)]
    maps = _by_shapes(first, second)
    if settings.align.mirror:
        maps += [mirroring(second.shape[1]) @ affine for affine in maps]
    return [CoarseAlignment(affine, whole(first), needs_sift=True) for affine in maps]


def _of_one_view(first: np.ndarray, second: np.ndarray, view: np.ndarray, settings: Settings) -> CoarseAlignment:
    """Align two pictures whose map is known. Tokens then find the things that have moved."""
    corners = corners_of(first.shape)
    if np.abs(mapped(view, corners) - corners).max() < _SLIGHT_MOTION * max(first.shape):
        view = np.eye(3)  # the solver reaches that far itself, and then works on the pixels as they are
    regions = _part_to_align(first, second.shape, np.linalg.inv(view)), _part_to_align(second, first.shape, view)
    matches = None
    if settings.features.feature_set.has_tokens:
        matches = CropMatches.of(first, second, regions, bool(np.linalg.det(view) < 0), settings)
    return CoarseAlignment(view, regions[0], needs_sift=True, matches=matches)


def _part_to_align(picture: np.ndarray, other_shape: tuple[int, ...], from_other: np.ndarray) -> Region:
    """Return all of a picture or, if the other picture covers little of it, just that part."""
    part = shared_part(picture.shape, other_shape, from_other)
    return part if picture[part].size < _SMALL_PART * picture.size else whole(picture)


def _by_tokens(first: np.ndarray, second: np.ndarray, settings: Settings) -> CoarseAlignment:
    """Align two pictures by their tokens alone. If what they have in common is small, look at that more closely."""
    regions = whole(first), whole(second)
    matches = CropMatches.of(first, second, regions, False, settings)
    mirrored = False
    if settings.align.mirror:
        turned = CropMatches.of(first, second, regions, True, settings)
        if turned.patches.agreement.mean() > _MIRROR_GAIN * matches.patches.agreement.mean():
            matches = turned
            mirrored = True
    if np.median(matches.patches.similarity) > _SAME_SCENE_COSINE:
        return CoarseAlignment(matches.affine, whole(first), needs_sift=True, matches=matches)

    first_part, second_part = matches.best_regions(first.shape, second.shape)
    close_up = None
    if min(first[first_part].size / first.size, second[second_part].size / second.size) < _CLOSE_UP_AREA:
        close_up = CropMatches.of(first, second, (first_part, second_part), mirrored, settings)
    return CoarseAlignment(matches.affine, whole(first), needs_sift=False, matches=matches, close_up=close_up)


def _scaled_region(part: Region, picture: Region, shape: tuple[int, ...]) -> Region:
    """Return the pixels that cover a part of a picture once that picture is resized to a shape."""
    rows, columns = part
    y_scale = shape[0] / picture[0].stop
    x_scale = shape[1] / picture[1].stop
    return (
        slice(math.floor(rows.start * y_scale), math.ceil(rows.stop * y_scale)),
        slice(math.floor(columns.start * x_scale), math.ceil(columns.stop * x_scale)),
    )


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
