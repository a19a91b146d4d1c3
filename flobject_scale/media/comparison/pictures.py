"""Two pictures of one moment, compared at full size."""

from typing import IO

import cv2
import numpy as np

from flobject_scale.media import images
from flobject_scale.media.comparison.measures import Extras, MomentMeasures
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
_PLAIN_DEVIATION = 2.0  # the standard deviation of a plain border, in grey levels
_SEAM_RATIO = 2.5  # times the steps of brightness beside it
_SEAM_REACH = 6  # lines on each side of a box's edge that are looked at


def compare_stills(files: list[IO[bytes]], view: np.ndarray) -> tuple[MomentMeasures, list[Extras]]:
    """Measure how two image files differ, and list each one's extras. `view` is as in `FileAlignment`."""
    extras = [Extras(*images.extras_of(file)) for file in files]
    first, second = (images.decode_image(_read_all(file)) for file in files)
    overlap = Overlap.of(view)
    second = overlap.upright(second)
    sample, _ = compare_pictures(first, second, overlap.refitted(grey(first), grey(second)), IN_STILLS)
    return sample, extras


def _read_all(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def compare_pictures(
    first: np.ndarray, second: np.ndarray, overlap: Overlap, tolerance: Tolerance
) -> tuple[MomentMeasures, np.ndarray]:
    """Measure two upright RGB pictures' detail, colour and framing. Also return a coarse mask of where they differ.

    The mask covers the part that both show. Brightness is matched first, so that it does not count as a difference.
    """
    lumas = grey(first), grey(second)
    common_lumas = overlap.parts(*lumas, overlap.common_size(*lumas, _MOST_LINES))
    tone_curves, tone_error = matched_tones(*common_lumas)
    toned_common = cv2.LUT(common_lumas[0], tone_curves[0]), cv2.LUT(common_lumas[1], tone_curves[1])
    toned_lumas = cv2.LUT(lumas[0], tone_curves[0]), cv2.LUT(lumas[1], tone_curves[1])
    differing = _differing_at_any_scale(*toned_common, tolerance)
    # Detail is measured only where both show the same, so that a logo or a caption does not count as sharpness.
    is_left_out = widened(differing | _overlays(*toned_common, differing.shape))

    small_common = overlap.parts(first, second, overlap.common_size(first, second, _COLOUR_SIDE))
    colours = [_luma_and_chroma(part) for part in small_common]
    lumas_and_boxes = list(zip(lumas, overlap.boxes, strict=True))
    sample = MomentMeasures(
        spectra=spectra_of(toned_lumas, overlap.inner_boxes, is_left_out),
        pixels=np.array([luma.size * box.area for luma, box in lumas_and_boxes]),
        colourfulness=np.array([_colourfulness(pixels) for pixels in colours]),
        chroma=max(_rms_length(pixels[:, 1:]) for pixels in colours),
        chroma_error=_rms_length(colours[0][:, 1:] - colours[1][:, 1:]),
        tone_error=tone_error,
        outside=np.array([1 - box.area for box in overlap.boxes]),
        textured_outside=np.array([textured_share_outside(luma, box) for luma, box in lumas_and_boxes]),
        is_framed=np.array([_is_framed(luma, box) for luma, box in lumas_and_boxes]),
        differs=bool(differing.any()),
    )
    return sample, differing


def _differing_at_any_scale(first: np.ndarray, second: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Compare two grey pictures at each level of a pyramid. Return a mask of the coarsest cells where any differs."""
    masks = [differing_cells(first, second, tolerance)]
    while min(first.shape) >= 2 * _COARSEST_LINES:
        first, second = (resized(part, part.shape[1] // 2, len(part) // 2) for part in (first, second))
        masks.append(differing_cells(first, second, tolerance))
    grid = max(len(first) // CELL, 1), max(first.shape[1] // CELL, 1)
    return np.any([_on_grid(mask, grid) for mask in masks], axis=0)


def _overlays(first: np.ndarray, second: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """Return a mask, of shape `grid`, of where even thumbnails differ. A logo's edges must not count as detail."""
    cells = differing_cells(shrunk(first, THUMBNAIL_LINES), shrunk(second, THUMBNAIL_LINES), IN_THUMBNAILS)
    return _on_grid(cells, grid)


def _on_grid(mask: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """Resize a mask to (rows, columns). A new cell is set if it covers any set cell."""
    return cv2.resize(mask.astype(np.float32), grid[::-1], interpolation=cv2.INTER_AREA) > 0


def _luma_and_chroma(picture: np.ndarray) -> np.ndarray:
    """Return an RGB picture's pixels as (n, 3) Y, Cr and Cb, with the chroma of grey at 0."""
    return cv2.cvtColor(picture, cv2.COLOR_RGB2YCrCb).reshape(-1, 3) - np.array([0, 128.0, 128.0])


def _rms_length(vectors: np.ndarray) -> float:
    """Return the root mean square length of the rows."""
    return float(np.sqrt(np.square(vectors).sum(axis=1).mean()))


def _colourfulness(pixels: np.ndarray) -> float:
    """Return how much of the chroma of (n, 3) YCrCb pixels their luma does not predict, as an RMS.

    It is near 0 for a grey or sepia picture, in which each brightness has one tint.
    """
    ordered = pixels[np.argsort(pixels[:, 0], kind="stable")]
    # Each bin of pixels of like luma has a mean chroma, and a pixel's expected chroma is interpolated between those.
    means = np.array([part.mean(axis=0) for part in np.array_split(ordered, min(_LUMA_BINS, len(pixels)))])
    expected = [np.interp(pixels[:, 0], means[:, 0], means[:, channel]) for channel in (1, 2)]
    return _rms_length(pixels[:, 1:] - np.column_stack(expected))


def _is_framed(luma: np.ndarray, box: Box) -> bool:
    """Tell whether a box has an added border around it, which is plain or set off by a seam, and not more footage."""
    if box == Box():
        return False
    small = shrunk(luma, _SEAM_SIDE).astype(np.float32)
    around = small[outside(box, small.shape)]
    if not len(around):
        return False
    if around.std() < _PLAIN_DEVIATION:
        return True
    rows, columns = box.slices(small.shape)
    return _has_seam(small[:, columns], rows) or _has_seam(small[rows].T, columns)


def _has_seam(lines: np.ndarray, inside: slice) -> bool:
    """Tell whether a grey picture has a straight horizontal edge at the top or the bottom of the rows `inside`.

    That is so if brightness changes far more from one row to the next there than in the rows nearby.
    """
    steps = np.abs(np.diff(lines, axis=0)).mean(axis=1)
    for edge in (inside.start, inside.stop):
        if _SEAM_REACH <= edge <= len(steps) - _SEAM_REACH:
            nearby = steps[edge - _SEAM_REACH : edge + _SEAM_REACH - 1]
            at_edge = steps[edge - 2 : edge + 1]
            if at_edge.max() > _SEAM_RATIO * np.median(nearby) + 1:  # one grey level more, for plain pictures
                return True
    return False
