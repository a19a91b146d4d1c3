"""Decide from two copies' spectra which has more detail, and whether that detail is real.

The spectra are sums over 8 x 8 cosine transforms in three bands. The middle and the high band are the upper bands.
A `side` is 0 for the first picture and 1 for the second.
"""

import numpy as np

from flobject_scale.media.comparison.measures import Spectra

LESS_DETAIL = "has less detail"

_LOW, _MIDDLE, _HIGH = range(3)

# Ratios of one picture's measure to the other's
_AS_DETAILED = 0.95  # bits in the upper bands
_AS_FINE = 0.8  # bits in the high band alone
_AS_STRONG = 0.9  # energy in the low band
_AS_LARGE = 0.95  # pixels
_AS_SHARP = 1.03  # energy in the upper bands
_NARROW_LEAD = 0.82  # the trailing picture's bits in the upper bands
_REAL_BEYOND = 0.15  # energy that is too fine for the smaller picture, over that picture's in the upper bands

# Gains, as `_gains` defines them
_AMPLIFIED = 1.2  # one picture is the other filtered, and not the other with more in it
_NOTHING_EXTRA = 0.8  # a band of one picture has nothing that the other lacks
_MIN_UNCHANGED = 0.85
_MAX_UNCHANGED = 1.1
_SURVIVES_SHARPENING = 0.3  # what undoing a sharpening leaves of the high band, at least

_SOME_DETAIL = 1e4  # energy
_MIN_ALIASED_SHARE = 0.5  # of a smaller picture's extra energy, that the larger one's finest detail must explain
_BITS_FLOOR_SHARE = 0.002  # of the bits in all bands of both pictures
_EVEN_ERROR = 0.8  # the error in plain blocks over that in busy ones, above which it is noise
_SAME_NOISE = 1.2  # grey levels by which two equally good copies of one exposure differ, at most
_SAME_DETAIL = 0.9  # the share of the middle band that they have in common, at least


def detail_losses(spectra: Spectra, pixels: np.ndarray, side: int) -> list[str]:
    """Return a phrase for what one picture lacks in detail, or for a doubt that its extra detail is real, or none.

    `side` is 0 to judge the first picture, and 1 for the second. `pixels` has each picture's number of pixels in the
    area that both show.
    """
    other = 1 - side
    is_larger = pixels[other] < _AS_LARGE * pixels[side]
    is_smaller = pixels[side] < _AS_LARGE * pixels[other]
    if _has_less_detail(spectra, side):
        return ["is enlarged, and has less detail" if is_larger else LESS_DETAIL]
    if is_smaller:  # that is no loss if the other is only an enlargement of it
        return [] if _is_upscaled(spectra, other) else ["has fewer pixels"]
    if _has_finer_detail(spectra, side):  # its extra pixels hold real detail
        return []
    has_more_detail = _has_less_detail(spectra, other)
    if is_larger and (not has_more_detail or _is_no_sharper(spectra, side)):
        return ["is only enlarged"]
    return _doubts_about_lead(spectra, side, is_larger=is_larger) if has_more_detail else []


def detail_lead(spectra: Spectra) -> float:
    """Return the log of the ratio of the first picture's energy to the second's, in the middle band."""
    first, second = spectra.energy[:, _MIDDLE] + 1
    return float(np.log(first / second))


def is_resized(pixels: np.ndarray) -> bool:
    """Tell whether one of two pictures has clearly fewer pixels than the other."""
    return bool(pixels.min() < _AS_LARGE * pixels.max())


def has_unrelated_detail(spectra: Spectra) -> bool:
    """Tell whether both pictures have detail, and neither's shows fully in the other, as after coarse coding."""
    do_both_have_detail = spectra.energy[:, _MIDDLE].min() + 1 > _SOME_DETAIL
    return bool(do_both_have_detail and _gains(spectra)[:, _MIDDLE].max() < _MIN_UNCHANGED)


def is_one_exposure(spectra: Spectra) -> bool:
    """Tell whether two equally good pictures are one photograph: they have the same noise and the same fine detail."""
    error_in_plain_blocks = spectra.errors[0]
    has_same_detail = spectra.product[_MIDDLE] >= spectra.energy[:, _MIDDLE].min() * _SAME_DETAIL
    return bool(error_in_plain_blocks <= _SAME_NOISE and has_same_detail)


def _gains(spectra: Spectra) -> np.ndarray:
    """Return the (sides, bands) least-squares factors that best turn each picture's coefficients into the other's.

    A gain is 1 where all of a picture's detail is in the other unchanged, and 0 where none of it is.
    """
    return spectra.product / (spectra.energy + 1)


def _upper_energies(spectra: Spectra) -> np.ndarray:
    """Return each picture's energy in the middle and high bands together. It is never 0."""
    return spectra.energy[:, _MIDDLE:].sum(axis=1) + 1


def _has_less_detail(spectra: Spectra, side: int) -> bool:
    """Tell whether a picture has less detail than the other, at the frequencies that both can hold.

    `side` is 0 for the first picture, and 1 for the second. It is enough to trail in the middle and high bands
    together, in the high band alone, or in the low band's energy.
    """
    other = 1 - side
    # The bits that it takes to code each (side, band). A floor is added, so that a band which is empty in both ties.
    bits = spectra.bits + _BITS_FLOOR_SHARE * spectra.bits.sum() + 1
    upper_bits = bits[:, _MIDDLE:].sum(axis=1)
    return bool(
        upper_bits[side] < _AS_DETAILED * upper_bits[other]
        or bits[side, _HIGH] < _AS_FINE * bits[other, _HIGH]
        or spectra.energy[side, _LOW] < _AS_STRONG * spectra.energy[other, _LOW]
    )


def _has_finer_detail(spectra: Spectra, side: int) -> bool:
    """Tell whether a picture has much detail that is too fine for the other picture's pixels."""
    return bool(spectra.beyond[side] > _REAL_BEYOND * _upper_energies(spectra)[1 - side])


def _is_upscaled(spectra: Spectra, larger: int) -> bool:
    """Tell whether the larger picture was made from the smaller, given that the smaller has as much detail.

    Enlarging blurs, so the original has more energy in the upper bands. `larger` is 0 or 1, and `spectra.beyond` is
    each picture's energy at frequencies that are too fine for the other's pixels.
    """
    energies = _upper_energies(spectra)
    excess_of_smaller = energies[1 - larger] - energies[larger]
    # A picture that was shrunk without a filter has an excess too: the larger one's finest detail has aliased into it.
    could_alias_enough = spectra.beyond[larger] > _MIN_ALIASED_SHARE * excess_of_smaller
    is_aliasing = could_alias_enough and _gains(spectra)[larger, _HIGH] < _AMPLIFIED
    return bool(excess_of_smaller > 0 and not is_aliasing and not _has_finer_detail(spectra, larger))


def _is_no_sharper(spectra: Spectra, larger: int) -> bool:
    """Tell whether the larger picture (side 0 or 1) only seems to have more detail, through the noise of its coding.

    That is so if it has hardly more energy in the upper bands, and its high band adds nothing real.
    """
    smaller = 1 - larger
    energies = _upper_energies(spectra)
    is_smaller_as_fine = spectra.bits[smaller, _HIGH] > _AS_FINE * spectra.bits[larger, _HIGH]
    is_high_band_in_smaller = _gains(spectra)[larger, _HIGH] > _NOTHING_EXTRA
    has_nothing_more = is_smaller_as_fine or is_high_band_in_smaller
    return bool(energies[larger] < _AS_SHARP * energies[smaller] and has_nothing_more)


def _doubts_about_lead(spectra: Spectra, leader: int, *, is_larger: bool) -> list[str]:
    """Return a phrase if the picture with more detail may still be a copy of the other, with false detail added.

    `leader` is that picture's side, 0 or 1, and `is_larger` says that it has more pixels. `gains[side, band]` is the
    factor by which one side's detail appears in the other side: 1 if it is unchanged, and more if it is amplified.
    """
    other = 1 - leader
    gains = _gains(spectra)
    energies = _upper_energies(spectra)
    if _may_lead_by_artefacts(spectra, leader, is_larger=is_larger):
        return ["may only have more artefacts"]
    if gains[other, _MIDDLE] > _AMPLIFIED and gains[leader, _HIGH] > _SURVIVES_SHARPENING:
        return ["may only be sharpened"]
    error_in_plain_blocks, error_in_busy_blocks = spectra.errors
    is_error_even = error_in_plain_blocks > _EVEN_ERROR * error_in_busy_blocks  # coding errs mostly in busy blocks
    if is_error_even and energies[leader] > _AMPLIFIED * energies[other]:
        return ["may only have noise added"]
    return []


def _may_lead_by_artefacts(spectra: Spectra, leader: int, *, is_larger: bool) -> bool:
    """Tell whether a picture's lead in bits is narrow, and shows any sign of coming from a second encoding."""
    other = 1 - leader
    bits = spectra.bits[:, _MIDDLE:].sum(axis=1)
    is_lead_narrow = bits[other] > _NARROW_LEAD * bits[leader]
    # Coarse coding adds detail of its own, and quantising a second time can round the old detail up.
    gains = _gains(spectra)[other]
    is_detail_changed = not _MIN_UNCHANGED < gains[_MIDDLE] < _MAX_UNCHANGED
    is_rounded_up = gains[_HIGH] > _AMPLIFIED and not is_larger  # shrinking also weakens that band
    # Faint noise adds bits. Real detail adds energy in the middle band too, though a copy that was shrunk without a
    # filter can have more still.
    energy_ratio = (spectra.energy[leader, _MIDDLE] + 1) / (spectra.energy[other, _MIDDLE] + 1)
    is_other_aliased = is_larger and energy_ratio < 1 / _AS_SHARP
    adds_no_energy = energy_ratio < _AS_SHARP and not is_other_aliased
    return bool(is_lead_narrow and (is_detail_changed or is_rounded_up or adds_no_energy))
