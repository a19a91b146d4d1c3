"""What a comparison of two files measures. In an array or a pair, index 0 is the first file and 1 the second."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flobject_scale.media.pieces import Piece

Interval = tuple[float, float]  # start and end, in seconds


class Spectra(NamedTuple):
    """Sums over 8 x 8 blocks on the smaller picture's pixels, in a low, a middle and a high band. They can be added."""

    energy: np.ndarray  # (2, 3), by picture and band
    bits: np.ndarray  # (2, 3). Compression leaves fewer, even where its artefacts add energy
    product: np.ndarray  # (3,), of the two pictures' coefficients
    beyond: np.ndarray  # (2,), the energy that is too fine for the smaller picture
    errors: np.ndarray  # (2,), the size of the difference in the plainest blocks, and in the busiest


class MomentMeasures(NamedTuple):
    """The measures of two pictures of one moment, at full size."""

    spectra: Spectra
    pixels: np.ndarray  # the number that each has in the part which both show
    colourfulness: np.ndarray  # the chroma that does not follow from the luma; grey and sepia have none
    chroma: float  # the RMS chroma of the more saturated picture
    chroma_error: float
    tone_error: float  # grey levels
    outside: np.ndarray  # the share of each frame that the other does not show
    textured_outside: np.ndarray  # and the share that also has texture
    is_framed: np.ndarray  # whether that part is plain, or set off by a straight edge
    differs: bool  # whether something is in only one of them


class SpanMeasures(NamedTuple):
    """The measures of all frames in a span of two videos. Times are on the first's clock."""

    samples: list[MomentMeasures]
    extents: list[Interval | None]  # from each one's first frame to the end of its last
    changes_outside: np.ndarray  # whether each one's picture still changes before or after the other's extent
    counts: np.ndarray  # of frames
    moving: np.ndarray  # how many frames have motion just before and after them
    repeated: np.ndarray  # how many of those only repeat the frame before
    nearly_repeated: np.ndarray  # how many repeat it, or change far less than their neighbours do
    missing: np.ndarray  # how many of the other's frames each lacks
    has_errors: np.ndarray  # whether the decoder reported damage
    unshared: list[Interval]  # where they show different footage
    differs: bool  # whether anything differs for a while, if only a subtitle
    has_fixed_difference: bool  # whether some place differs throughout
    overlaid: int | None  # which of them has something laid over that place, if it can be told
    has_other_aspect: bool  # whether a player shows the same part in another shape


class SoundLoss(NamedTuple):
    """What one file lacks of the other's sound."""

    everything: bool = False
    passages: bool = False  # or a whole track
    frequencies: bool = False
    channels: bool = False
    timing: bool = False  # against the picture. Either file may be the one that is wrong


INTERLACED = "the second field of each frame"


class Extras(NamedTuple):
    """What a file holds beside its pictures and sound, in words."""

    contents: frozenset[str] = frozenset()  # such as subtitles, which the other file must have too
    formats: frozenset[str] = frozenset()  # such as 10 bits, which a copy can have without holding more


class Overview(NamedTuple):
    """What is found of two whole videos, before their spans are compared."""

    pieces: Sequence[Sequence[Piece]]  # each video's survey
    sound_losses: tuple[SoundLoss, SoundLoss]
    extras: list[Extras]
