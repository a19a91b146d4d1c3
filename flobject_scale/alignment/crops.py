"""Matches of tokens between a crop of one picture and a crop of another, in the whole pictures' pixels."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from flobject_scale.alignment.affine import mapped, mirroring, shift, stretch
from flobject_scale.alignment.tokens import PatchMatches, token_flow
from flobject_scale.encoders.descriptors import tokens_of
from flobject_scale.settings import Settings
from flobject_scale.vision.flow import pixel_grid
from flobject_scale.vision.picture import resized
from flobject_scale.vision.tokens import in_whole_patches

Region = tuple[slice, slice]  # rows and columns

_PATCHES = 576  # of each crop, whatever its size
_BLUR_PATCHES = 0.8  # the sigma by which similarity and confidence are smoothed
_TEMPERATURE = 0.04  # in cosine, of the weights that pick out the best matches
_SIGMAS = 2.5  # how far a region reaches from the mean of those matches
_LEAST_SIDE = 0.25  # of a region, as a share of its picture's long side


@dataclass(frozen=True)
class CropMatches:
    """Where each patch of a crop of the first picture lies in the second picture."""

    region: Region  # of the first picture
    patches: PatchMatches
    to_second: np.ndarray  # the affine map from the second crop's patches to the second picture's pixels

    @classmethod
    def of(
        cls, first: np.ndarray, second: np.ndarray, regions: tuple[Region, Region], mirrored: bool, settings: Settings
    ) -> Self:
        """Encode a region of each RGB picture, the second `mirrored` or not, and match their tokens."""
        first_region, second_region = regions
        second_crop = second[second_region]
        from_crop = origin_of(second_region)
        if mirrored:
            second_crop = cv2.flip(second_crop, 1)
            from_crop = from_crop @ mirroring(second_crop.shape[1])
        first_tokens = tokens_of(in_whole_patches(first[first_region], _PATCHES), settings)
        second_tokens = tokens_of(in_whole_patches(second_crop, _PATCHES), settings)
        patches = token_flow(first_tokens, second_tokens, settings.align)
        return cls(first_region, patches, from_crop @ stretch(patches.second_shape, second_crop.shape))

    @property
    def affine(self) -> np.ndarray:
        """The one map between the pictures' pixels that fits the most matches."""
        return self.to_second @ self.patches.affine @ np.linalg.inv(self._to_first)

    @property
    def _to_first(self) -> np.ndarray:
        rows, columns = self.region
        crop_shape = (rows.stop - rows.start, columns.stop - columns.start)
        return origin_of(self.region) @ stretch(self.patches.offsets.shape, crop_shape)

    def fields(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the matches' positions in the second picture, their similarity and their confidence.

        Each covers the region with `shape` pixels, and is float32.
        """
        positions = mapped(self.to_second, self.patches.positions(shape, self.patches.second_shape))
        similarity = resized(_blurred(self.patches.similarity), shape[1], shape[0], cv2.INTER_LINEAR)
        confidence = resized(_blurred(self.patches.confidence), shape[1], shape[0], cv2.INTER_LINEAR)
        return positions, similarity, confidence

    def best_regions(self, first_shape: tuple[int, ...], second_shape: tuple[int, ...]) -> tuple[Region, Region]:
        """Return the region of each picture around the best matches: most often, the thing that both show."""
        shape = self.patches.similarity.shape
        positions, similarity, _ = self.fields(shape)
        weights = np.exp((similarity - similarity.max()) / _TEMPERATURE, dtype=float) * self.patches.agreement + 1e-12
        sources = mapped(self._to_first, pixel_grid(*shape))
        return _region_around(sources, weights, first_shape), _region_around(positions, weights, second_shape)


def whole(picture: np.ndarray) -> Region:
    """Return all of a picture's rows and columns."""
    return slice(0, picture.shape[0]), slice(0, picture.shape[1])


def origin_of(region: Region) -> np.ndarray:
    """Return the affine map from a region's pixels to its picture's."""
    rows, columns = region
    return shift(columns.start, rows.start)


def _blurred(grid: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(grid, (0, 0), _BLUR_PATCHES)


def _region_around(points: np.ndarray, weights: np.ndarray, shape: tuple[int, ...]) -> Region:
    """Return the part of a picture that holds most of some weighted (rows, columns, 2) points."""
    size = np.array(shape[1::-1])
    inside = points.reshape(-1, 2).clip(0, size - 1)
    mean = np.average(inside, axis=0, weights=weights.ravel())
    deviation = np.sqrt(np.average(np.square(inside - mean), axis=0, weights=weights.ravel()))
    reach = np.maximum(_SIGMAS * deviation, max(_LEAST_SIDE * size.max() / 2, 1))
    left, top = np.floor(mean - reach).clip(0).astype(int).tolist()
    right, bottom = np.minimum(np.ceil(mean + reach), size).astype(int).tolist()
    return slice(top, bottom), slice(left, right)
