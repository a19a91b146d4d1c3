"""Two pictures of one moment, compared at full size."""

from typing import IO

import cv2
import numpy as np

from flobject_scale.media import images
from flobject_scale.media.comparison.measures import Extras, Sample
from flobject_scale.media.comparison.overlap import Overlap
from flobject_scale.media.comparison.spectra import spectra_of
from flobject_scale.media.comparison.thumbnails import IN_THUMBNAILS, THUMBNAIL_LINES, widened
from flobject_scale.vision.difference import (
    CELL,
    Tolerance,
    differing_cells,
    matched_tones,
    outside,
    shrunk,
    textured_share_outside,
)
from flobject_scale.vision.picture import Box, grey, resized

IN_STILLS = Tolerance(error=4, ratio=0.22, outlier=5, noise=4.5)
IN_FRAMES = Tolerance(error=20, ratio=0.45, outlier=6, contrast=0.6)  # video coding spoils some places far more

_MOST_LINES = 2000  # at which differences are looked for; small print on a page is legible
_COARSEST_LINES = 48
_COLOUR_SIDE = 32
_LUMA_BINS = 48
_SEAM_SIDE = 256
_PLAIN = 2.0  # grey levels
_SEAM = 2.5  # times the steps beside it


def compare_stills(files: list[IO[bytes]], view: np.ndarray) -> tuple[Sample, list[Extras]]:
    """Compare two image files, given the view from the second to the first."""
    extras = [Extras(*images.extras_of(file)) for file in files]
    first, second = (images.decode_image(_whole(file)) for file in files)
    overlap = Overlap.of(view)
    second = overlap.upright(second)
    sample, _ = compare_pictures(first, second, overlap.refitted(grey(first), grey(second)), IN_STILLS)
    return sample, extras


def _whole(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def compare_pictures(
    first: np.ndarray, second: np.ndarray, overlap: Overlap, tolerance: Tolerance
) -> tuple[Sample, np.ndarray]:
    """Return the measures of two upright RGB pictures, and a coarse mask of where their common part differs."""
    lumas = grey(first), grey(second)
    parts = overlap.parts(*lumas, overlap.shape(*lumas, _MOST_LINES))
    curves, tone_error = matched_tones(*parts)
    parts = cv2.LUT(parts[0], curves[0]), cv2.LUT(parts[1], curves[1])
    differing = _differences(*parts, tolerance)
    toned = cv2.LUT(lumas[0], curves[0]), cv2.LUT(lumas[1], curves[1])

    small = overlap.parts(first, second, overlap.shape(first, second, _COLOUR_SIDE))
    colours = [cv2.cvtColor(part, cv2.COLOR_RGB2YCrCb).reshape(-1, 3) - np.array([0, 128.0, 128.0]) for part in small]
    sides = list(zip(lumas, overlap.boxes, strict=True))
    sample = Sample(
        spectra=spectra_of(toned, overlap.inner_boxes, widened(differing | _overlays(*parts, differing.shape))),
        pixels=np.array([luma.size * box.area for luma, box in sides]),
        colourfulness=np.array([_colourfulness(own) for own in colours]),
        chroma=max(_length(own[:, 1:]) for own in colours),
        chroma_error=_length(colours[0][:, 1:] - colours[1][:, 1:]),
        tone_error=tone_error,
        outside=np.array([1 - box.area for box in overlap.boxes]),
        textured_outside=np.array([textured_share_outside(luma, box) for luma, box in sides]),
        is_framed=np.array([_is_framed(luma, box) for luma, box in sides]),
        differs=bool(differing.any()),
    )
    return sample, differing


def _differences(first: np.ndarray, second: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Return the cells that differ at any scale, on the grid of the coarsest."""
    masks = [differing_cells(first, second, tolerance)]
    while min(first.shape) >= 2 * _COARSEST_LINES:
        first, second = (resized(part, part.shape[1] // 2, len(part) // 2) for part in (first, second))
        masks.append(differing_cells(first, second, tolerance))
    grid = max(first.shape[1] // CELL, 1), max(len(first) // CELL, 1)
    return np.any([cv2.resize(mask.astype(np.float32), grid, interpolation=cv2.INTER_AREA) > 0 for mask in masks], 0)


def _overlays(first: np.ndarray, second: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """Return the cells of a grid that differ even in thumbnails. A logo's edges must not count as detail."""
    cells = differing_cells(shrunk(first, THUMBNAIL_LINES), shrunk(second, THUMBNAIL_LINES), IN_THUMBNAILS)
    return cv2.resize(cells.astype(np.float32), grid[::-1], interpolation=cv2.INTER_AREA) > 0


def _length(vectors: np.ndarray) -> float:
    """Return their root mean square length."""
    return float(np.sqrt(np.square(vectors).sum(axis=1).mean()))


def _colourfulness(pixels: np.ndarray) -> float:
    """Return how far the chroma of (n, 3) pixels is from a function of their luma."""
    ordered = pixels[np.argsort(pixels[:, 0], kind="stable")]
    means = np.array([part.mean(axis=0) for part in np.array_split(ordered, min(_LUMA_BINS, len(pixels)))])
    expected = [np.interp(pixels[:, 0], means[:, 0], means[:, channel]) for channel in (1, 2)]
    return _length(pixels[:, 1:] - np.column_stack(expected))


def _is_framed(luma: np.ndarray, box: Box) -> bool:
    """Tell whether what lies around a box is something added, and not more of the same picture."""
    if box == Box():
        return False
    small = shrunk(luma, _SEAM_SIDE).astype(np.float32)
    around = small[outside(box, small.shape)]
    if not len(around) or around.std() < _PLAIN:
        return bool(len(around))
    rows, columns = box.slices(small.shape)
    seams = []
    for lines, span in ((small[:, columns], rows), (small[rows].T, columns)):
        steps = np.abs(np.diff(lines, axis=0)).mean(axis=1)
        for edge in (edge for edge in (span.start, span.stop) if 6 <= edge <= len(steps) - 6):
            near = steps[edge - 6 : edge + 5]
            seams.append(near[4:7].max() > _SEAM * np.median(near) + 1)
    return any(seams)
