"""From the measures of two files of the same footage to what each lacks that the other has."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flobject_scale.copies.duplicates.stretches import without
from flobject_scale.media.comparison.measures import INTERLACED, Extras, Frames, Interval, Overview, Sample, Spectra
from flobject_scale.vision.difference import SOME_TEXTURE

DAMAGED = "is damaged"
DIFFERS = "differs in a part of the picture"
LESS_DETAIL = "has less detail"

_NO_COLOUR = "has no colour"
_LOW, _MIDDLE, _HIGH = range(3)  # the bands of spectra
_AS_DETAILED = 0.95  # of the other's bits in the upper bands
_AS_STRONG = 0.9  # of the other's energy in the low band
_AS_FINE = 0.8  # of the other's bits in the high band alone
_AS_LARGE = 0.95  # of the other's pixels
_FILTERED = 1.2  # the gain at which one picture is the other amplified, and not the other with more in it
_ALL_SHOWS = 0.8  # the gain above which a band of one picture has nothing that the other lacks
_SOME_DETAIL = 1e4  # energy
_AS_SHARP = 1.03  # of the other's energy in the upper bands
_NARROW_LEAD = 0.82  # of the leader's bits in those bands, that the other then has
_UNCHANGED = (0.85, 1.1)  # the gains at which one picture's middle band is in the other as it is
_KEEPS_HIGH = 0.3  # the gain in the high band that undoing a sharpening leaves, at least
_REAL_BEYOND = 0.15  # of the smaller picture's energy in the upper bands
_EVEN = 0.8  # the error in plain blocks over that in busy ones, at which it is noise
_SAME_NOISE = 1.2  # grey levels by which two equally good copies of one exposure differ, at most
_SAME_DETAIL = 0.9  # and the share of the middle band that they have in common, at least
_SAME_TONE = 6  # grey levels
_SAME_CHROMA, _SAME_CHROMA_SHARE = 2.0, 0.16
_SOME_COLOUR = 1.3  # colourfulness
_MONOCHROME = 2.2  # the most that sepia has, from its clipped highlights
_GREY_GAIN = 1.05  # in bits
_SAME_FRAMING = 0.02  # of a frame's area
_AS_MANY_FRAMES = 0.9
_FEW_MOVING = 12  # frames, which are too few to tell how many repeat


class Verdict(NamedTuple):
    """What the comparison of a first file with a second comes to."""

    lacks: tuple[list[str], list[str]]  # for each, phrases such as "has less detail"
    lead: float = 0  # the log of the ratio of their energies of detail. Coding again takes a little, so it breaks ties
    is_altered: bool = (
        False  # one is the other turned, framed, resized, sped up or coded coarsely: a tie shows no original
    )
    shared: list[Interval] | None = None  # if their footage differs, the first's times at which it does not


_UNLIKE = Verdict(([], []), shared=[])


def still_verdict(sample: Sample, extras: Sequence[Extras]) -> Verdict:
    is_shifted = sample.outside.min() > _SAME_FRAMING  # as in a burst from the hand
    if sample.differs or is_shifted:
        return _UNLIKE
    verdict = _picture_verdict([sample], extras)
    if not any(verdict.lacks) and not _is_one_exposure(sample.spectra):  # as in a burst from a tripod
        return _UNLIKE
    return verdict


def _is_one_exposure(spectra: Spectra) -> bool:
    """Tell whether two equally good pictures have the same noise and the same fine detail."""
    unexplained = spectra.energy[:, _MIDDLE].min() * _SAME_DETAIL - spectra.product[_MIDDLE]
    return bool(spectra.errors[0] <= _SAME_NOISE and unexplained <= 0)


def video_verdict(spans: Sequence[Frames], overview: Overview) -> Verdict:
    """Judge two videos by the spans that cover them, in order."""
    extents = np.array([[extent or (np.inf, -np.inf) for extent in span.extents] for span in spans])
    starts = extents[..., 0].min(axis=0)
    ends = extents[..., 1].max(axis=0)
    samples = [sample for span in spans for sample in span.samples]
    unshared = [interval for span in spans for interval in span.unshared]
    if unshared or not samples:
        return _UNLIKE._replace(shared=without((starts.max(), ends.min()), unshared))

    verdict = _picture_verdict(samples, overview.extras)
    if verdict is _UNLIKE:
        return verdict
    sounds = overview.sound_losses
    overlaid = {span.overlaid for span in spans} - {None}
    differs = any(span.differs for span in spans)
    # Grey can be mixed from the colours in many ways, and fields can be joined in many.
    is_one_grey = any(_NO_COLOUR in lacks for lacks in verdict.lacks)
    is_one_interlaced = sum(INTERLACED in extras.formats for extras in overview.extras) == 1
    if not (is_one_grey or is_one_interlaced):
        differs |= any(sample.differs for sample in samples)
    differs |= not overlaid and any(span.has_fixed_difference for span in spans)
    counts, moving, repeated = np.sum([(span.counts, span.moving, span.repeated) for span in spans], axis=0)
    frames = _distinct_frames(counts, moving, repeated)
    two_frames = 2 * np.max((ends - starts) / np.maximum(counts, 1))
    changes_outside = spans[0].changes_outside | spans[-1].changes_outside
    for own, other in ((0, 1), (1, 0)):
        missing_seconds = max(starts[own] - starts[other], ends[other] - ends[own])
        found = {
            DAMAGED: any(span.has_errors[own] for span in spans),
            "has an overlay": own in overlaid,
            DIFFERS: differs,
            "has fewer frames": frames[own] < _AS_MANY_FRAMES * frames[other]
            or any(span.missing[own] for span in spans),
            "is shorter": missing_seconds > two_frames and changes_outside[other],
            "has no sound": sounds[own].everything,
            "lacks some of the sound": sounds[own].passages,
            "has duller sound": sounds[own].frequencies and not sounds[own].passages,
            "has fewer channels of sound": sounds[own].channels,
            "may have its sound out of step": sounds[own].timing and not sounds[own].passages,
        }
        verdict.lacks[own].extend(filter(found.get, found))
    return verdict._replace(is_altered=verdict.is_altered or any(span.has_other_aspect for span in spans))


def _distinct_frames(counts: np.ndarray, moving: np.ndarray, repeated: np.ndarray) -> np.ndarray:
    """Return each video's frames, less the share that only repeats, if enough moves to tell."""
    return counts * (1 - repeated / moving) if moving.min() >= _FEW_MOVING else counts


def _picture_verdict(samples: Sequence[Sample], extras: Sequence[Extras]) -> Verdict:
    spectra = Spectra(*(np.sum(values, axis=0) for values in zip(*(sample.spectra for sample in samples), strict=True)))
    pixels = np.median([sample.pixels for sample in samples], axis=0)
    shows_more, shows_others = _surroundings(samples)
    if shows_others.any():
        return _UNLIKE
    lacks: tuple[list[str], list[str]] = [], []
    colour_losses = [_colour_losses(samples, own) for own in (0, 1)]
    # Making a picture grey moves some detail from its colours into its brightness.
    credits = np.array([[_GREY_GAIN if _NO_COLOUR in losses else 1] for losses in colour_losses])
    spectra = spectra._replace(bits=spectra.bits / credits)
    for own, other in ((0, 1), (1, 0)):
        lacks[own].extend([*_detail_losses(spectra, pixels, own), *colour_losses[own]])
        if shows_more[other]:
            lacks[own].append("shows less of the picture")
        missing = extras[other].contents - extras[own].contents
        if not _detail_losses(spectra, pixels, other):
            missing |= extras[other].formats - extras[own].formats
        lacks[own].extend(f"lacks {extra}" for extra in sorted(missing))

    outside = np.median([sample.outside for sample in samples], axis=0)
    is_resized = pixels.min() < _AS_LARGE * pixels.max()
    energies = spectra.energy[:, _MIDDLE] + 1
    has_other_detail = energies.min() > _SOME_DETAIL and _gains(spectra)[:, _MIDDLE].max() < _UNCHANGED[0]
    is_altered = is_resized or outside.max() > _SAME_FRAMING or has_other_detail
    return Verdict(lacks, float(np.log(energies[0] / energies[1])), bool(is_altered))


def _has_less_detail(spectra: Spectra, own: int) -> bool:
    """Tell whether a picture has less than the other, at the frequencies that both can hold."""
    bits = spectra.bits + 0.002 * spectra.bits.sum() + 1  # a band that is empty in both tells nothing
    upper = bits[:, _MIDDLE:].sum(axis=1)
    return bool(
        upper[own] < _AS_DETAILED * upper[1 - own]
        or bits[own, _HIGH] < _AS_FINE * bits[1 - own, _HIGH]
        or spectra.energy[own, _LOW] < _AS_STRONG * spectra.energy[1 - own, _LOW]
    )


def _gains(spectra: Spectra) -> np.ndarray:
    """Return the (2, 3) least-squares gains by which each picture's bands show in the other."""
    return spectra.product / (spectra.energy + 1)


def _detail_losses(spectra: Spectra, pixels: np.ndarray, own: int) -> list[str]:
    """Return what a picture lacks in detail, or else any doubt that its own is real."""
    other = 1 - own
    is_larger = pixels[other] < _AS_LARGE * pixels[own]
    if _has_less_detail(spectra, own):
        return ["is enlarged, and has less detail" if is_larger else LESS_DETAIL]
    if pixels[own] < _AS_LARGE * pixels[other]:
        return [] if _is_enlarged(spectra, other) else ["has fewer pixels"]
    if _has_detail_beyond(spectra, own):
        return []
    if not _has_less_detail(spectra, other):
        return ["is only enlarged"] if is_larger else []
    if is_larger and _is_no_sharper(spectra, own):
        return ["is only enlarged"]
    return _doubts_about_lead(spectra, own)


def _upper_energies(spectra: Spectra) -> np.ndarray:
    return spectra.energy[:, _MIDDLE:].sum(axis=1) + 1


def _has_detail_beyond(spectra: Spectra, larger: int) -> bool:
    """Tell whether a picture has much that is too fine for the other's pixels."""
    return bool(spectra.beyond[larger] > _REAL_BEYOND * _upper_energies(spectra)[1 - larger])


def _is_enlarged(spectra: Spectra, larger: int) -> bool:
    """Tell whether the larger picture was made from the smaller, given that the smaller has as much detail."""
    upper = _upper_energies(spectra)
    excess = upper[1 - larger] - upper[larger]
    # Shrinking without a filter also leaves more energy, but only as much as it folds down from beyond.
    is_folded = spectra.beyond[larger] > excess / 2 and _gains(spectra)[larger, _HIGH] < _FILTERED
    return bool(excess > 0 and not is_folded and not _has_detail_beyond(spectra, larger))


def _is_no_sharper(spectra: Spectra, larger: int) -> bool:
    """Tell whether the larger picture leads only by the noise of its coding."""
    smaller = 1 - larger
    upper = _upper_energies(spectra)
    is_as_fine = spectra.bits[smaller, _HIGH] > _AS_FINE * spectra.bits[larger, _HIGH]
    has_nothing_more = is_as_fine or _gains(spectra)[larger, _HIGH] > _ALL_SHOWS
    return bool(upper[larger] < _AS_SHARP * upper[smaller] and has_nothing_more)


def _doubts_about_lead(spectra: Spectra, leader: int) -> list[str]:
    """Return why the picture with more detail may yet be the one that was made from the other."""
    other = 1 - leader
    gains = _gains(spectra)
    upper = _upper_energies(spectra)
    bits = spectra.bits[:, _MIDDLE:].sum(axis=1)
    # Coarse coding adds detail of its own, and quantising a second time can round the old detail up.
    is_narrow = bits[other] > _NARROW_LEAD * bits[leader]
    if is_narrow and not _UNCHANGED[0] < gains[other, _MIDDLE] < _UNCHANGED[1]:
        return ["may only have more artefacts"]
    if gains[other, _MIDDLE] > _FILTERED and gains[leader, _HIGH] > _KEEPS_HIGH:
        return ["may only be sharpened"]
    if spectra.errors[0] > _EVEN * spectra.errors[1] and upper[leader] > _FILTERED * upper[other]:
        return ["may only have noise added"]
    return []


def _colour_losses(samples: Sequence[Sample], own: int) -> list[str]:
    colourfulness = np.mean([sample.colourfulness for sample in samples], axis=0)
    poorer = int(colourfulness.argmin())
    if colourfulness[poorer] < _MONOCHROME and colourfulness.max() > max(2.5 * colourfulness[poorer], _SOME_COLOUR):
        return [_NO_COLOUR] if own == poorer else []
    # Only a few samples need differ, as when one scene was graded anew.
    chroma_excess = [sample.chroma_error - _SAME_CHROMA_SHARE * sample.chroma for sample in samples]
    tone_errors = [sample.tone_error for sample in samples]
    if np.quantile(chroma_excess, 0.9) > _SAME_CHROMA or np.quantile(tone_errors, 0.9) > _SAME_TONE:
        return ["has other colours"]
    return []


def _surroundings(samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
    """Tell for each file whether it shows more of the same picture, and whether it shows other things around it."""
    is_wider = np.median([sample.outside for sample in samples], axis=0) > _SAME_FRAMING
    is_framed = np.mean([sample.is_framed for sample in samples], axis=0) >= 0.5
    is_textured = np.max([sample.textured_outside for sample in samples], axis=0) > SOME_TEXTURE
    return is_wider & ~is_framed, is_wider & is_framed & is_textured
