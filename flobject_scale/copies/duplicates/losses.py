"""Turn the measures of two files of the same footage into a list of what each file lacks beside the other.

A `side` is 0 for the first file and 1 for the second. It indexes the first axis of the measures' arrays.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flobject_scale.copies.duplicates.detail_losses import (
    detail_lead,
    detail_losses,
    has_unrelated_detail,
    is_one_exposure,
    is_resized,
)
from flobject_scale.copies.duplicates.spans import uncovered
from flobject_scale.media.comparison.measures import (
    INTERLACED,
    Extras,
    Interval,
    MomentMeasures,
    Overview,
    SoundLoss,
    SpanMeasures,
    Spectra,
)
from flobject_scale.vision.difference import SOME_TEXTURE

DAMAGED = "is damaged"
DIFFERS = "differs in a part of the picture"

_NO_COLOUR = "has no colour"
_SIDES = (0, 1)

_SAME_TONE = 6  # grey levels
_SAME_CHROMA = 2.0  # an error in chroma that is allowed
_SAME_CHROMA_SHARE = 0.16  # and the share of the chroma itself that is allowed on top
_WORST_SAMPLES = 0.9  # the quantile by which colours are judged: one scene may have been graded anew
_SOME_COLOUR = 1.3  # colourfulness
_MONOCHROME = 2.2  # the most colourfulness that sepia has, from its clipped highlights
_FAR_MORE_COLOUR = 2.5  # a ratio of colourfulness
_GREY_GAIN = 1.05  # the factor by which making a picture grey raises its bits

_SAME_FRAMING = 0.02  # of a frame's area
_AS_MANY_FRAMES = 0.9  # of the other's frames
_SAME_RATE = 0.995
_FRAMES_AT_THE_ENDS = 3
_MIN_MOVING = 12  # frames amid motion, that are needed to tell how many repeat


class Verdict(NamedTuple):
    """The outcome of comparing a first file with a second."""

    lacks: tuple[list[str], list[str]]  # for each side, phrases such as "has less detail"
    # The log of the ratio of the first's energy of detail to the second's. Re-encoding loses some, so it breaks ties.
    lead: float = 0
    # Whether one is the other turned, framed, resized, sped up or coarsely coded. A tie then shows no original.
    is_altered: bool = False
    shared: list[Interval] | None = None  # None for the same footage throughout, or else the first's times that match


_NOT_COPIES = Verdict(([], []), shared=[])


def still_verdict(sample: MomentMeasures, extras: Sequence[Extras]) -> Verdict:
    """Judge two stills. Two shots of one burst are not copies, however alike they look.

    `sample` has the measures of the two pictures, and `extras` what else each file holds.
    """
    is_shifted = sample.outside.min() > _SAME_FRAMING  # each shows something more, as in a handheld burst
    if sample.differs or is_shifted:
        return _NOT_COPIES
    verdict = _picture_verdict([sample], extras)
    if not any(verdict.lacks) and not is_one_exposure(sample.spectra):  # as in a burst from a tripod
        return _NOT_COPIES
    return verdict


def video_verdict(spans: Sequence[SpanMeasures], overview: Overview) -> Verdict:
    """Judge two videos by the measures of the spans that cover them, in order.

    If some footage is in only one of them, they are not copies, and the verdict lists just the intervals that they
    share. Otherwise it says what each lacks beside the other.
    """
    samples = [sample for span in spans for sample in span.samples]
    unshared = [interval for span in spans for interval in span.unshared]
    if unshared or not samples:
        starts, ends = _extents(spans)
        return _NOT_COPIES._replace(shared=uncovered((starts.max(), ends.min()), unshared))

    verdict = _picture_verdict(samples, overview.extras)
    if verdict is _NOT_COPIES:
        return verdict
    # There are many ways to make a picture grey, or to deinterlace it. If only one video is grey or interlaced, a
    # difference between their full-size frames therefore says nothing about their content.
    is_one_grey = any(_NO_COLOUR in lacks for lacks in verdict.lacks)
    is_one_interlaced = sum(INTERLACED in extras.formats for extras in overview.extras) == 1
    differs = _content_differs(spans, are_samples_comparable=not (is_one_grey or is_one_interlaced))
    for side in _SIDES:
        verdict.lacks[side].extend(_video_losses(spans, side, differs) + _sound_losses(overview.sound_losses[side]))
    # Another frame rate counts as an alteration, since a video in which little moves shows no other sign of it.
    is_altered = verdict.is_altered or _has_other_rate(spans) or any(span.has_other_aspect for span in spans)
    return verdict._replace(is_altered=is_altered)


def _extents(spans: Sequence[SpanMeasures]) -> tuple[np.ndarray, np.ndarray]:
    """Return when each of the two videos starts, and when each ends, on the first one's clock."""
    no_frames = (np.inf, -np.inf)
    extents = np.array([[extent or no_frames for extent in span.extents] for span in spans])  # (spans, sides, 2)
    return extents[..., 0].min(axis=0), extents[..., 1].max(axis=0)


def _content_differs(spans: Sequence[SpanMeasures], *, are_samples_comparable: bool) -> bool:
    """Tell whether something shows in only one of two videos, other than an overlay that is known to be on one side.

    Differences in the sampled full-size frames count only if `are_samples_comparable`.
    """
    if any(span.differs for span in spans):
        return True
    if are_samples_comparable and any(sample.differs for span in spans for sample in span.samples):
        return True
    has_known_overlay = any(span.overlaid is not None for span in spans)
    return not has_known_overlay and any(span.has_fixed_difference for span in spans)


def _video_losses(spans: Sequence[SpanMeasures], side: int, differs: bool) -> list[str]:
    """Return the phrases for one video's faults over time, such as damage, an overlay or missing frames.

    `side` is 0 for the first video, and 1 for the second. `differs` says that part of their pictures differs.
    """
    losses = []
    if any(span.has_errors[side] for span in spans):
        losses.append(DAMAGED)
    if any(span.overlaid == side for span in spans):
        losses.append("has an overlay")
    if differs:
        losses.append(DIFFERS)
    losses += _frame_losses(spans, side)
    if _is_shorter(spans, side):
        losses.append("is shorter")
    return losses


def _frame_losses(spans: Sequence[SpanMeasures], side: int) -> list[str]:
    """Return a phrase if a video has fewer distinct frames than the other, or only seems to have more.

    `side` is 0 for the first video, and 1 for the second.
    """
    other = 1 - side
    distinct = _distinct_frames(spans, [span.repeated for span in spans])
    if distinct[side] < _AS_MANY_FRAMES * distinct[other] or any(span.missing[side] for span in spans):
        return ["has fewer frames"]
    # Where the original repeats a frame, a re-encoding's noise can pass for a new one.
    surely_distinct = _distinct_frames(spans, [span.nearly_repeated for span in spans])
    seems_to_have_more = distinct[other] < _AS_MANY_FRAMES * distinct[side]
    surely_has_more = distinct[other] < _AS_MANY_FRAMES * surely_distinct[side]
    if seems_to_have_more and not surely_has_more:
        return ["may only have noisier repeats of frames"]
    return []


def _distinct_frames(spans: Sequence[SpanMeasures], repeats: Sequence[np.ndarray]) -> np.ndarray:
    """Return each video's number of frames, less the share that are repeats, if enough moves to tell.

    `repeats` has each span's count for both videos.
    """
    counts, moving = np.sum([(span.counts, span.moving) for span in spans], axis=0)
    return counts * (1 - np.sum(repeats, axis=0) / moving) if moving.min() >= _MIN_MOVING else counts


def _has_other_rate(spans: Sequence[SpanMeasures]) -> bool:
    """Tell whether two videos' numbers of frames differ by more than their ends can explain."""
    fewer, more = np.sort(np.sum([span.counts for span in spans], axis=0))
    return bool(fewer + _FRAMES_AT_THE_ENDS < _SAME_RATE * more)


def _is_shorter(spans: Sequence[SpanMeasures], side: int) -> bool:
    """Tell whether a video lacks over two frames at either end, in which the other video's picture still changes."""
    other = 1 - side
    starts, ends = _extents(spans)
    counts = np.sum([span.counts for span in spans], axis=0)
    frame_seconds = np.max((ends - starts) / np.maximum(counts, 1))
    missing_seconds = max(starts[side] - starts[other], ends[other] - ends[side])
    does_other_change = spans[0].changes_outside[other] or spans[-1].changes_outside[other]
    return bool(missing_seconds > 2 * frame_seconds and does_other_change)


def _sound_losses(loss: SoundLoss) -> list[str]:
    """Return the phrases for what one video lacks of the other's sound."""
    applies = {
        "has no sound": loss.everything,
        "lacks some of the sound": loss.passages,
        "has duller sound": loss.frequencies and not loss.passages,
        "has fewer channels of sound": loss.channels,
        "may have its sound out of step": loss.timing and not loss.passages,
    }
    return [phrase for phrase in applies if applies[phrase]]


def _picture_verdict(samples: Sequence[MomentMeasures], extras: Sequence[Extras]) -> Verdict:
    """Judge two files by pairs of full-size frames: their detail, colour and framing, and the files' extras.

    Extras are things such as subtitles or a higher bit depth. The lists and arrays below have one item for each of the
    two files.
    """
    # A wider picture has an area that the other lacks. That is either more of the scene, or a frame around it.
    is_wider = np.median([sample.outside for sample in samples], axis=0) > _SAME_FRAMING
    is_framed = np.mean([sample.is_framed for sample in samples], axis=0) >= 0.5  # in most samples
    is_textured = np.max([sample.textured_outside for sample in samples], axis=0) > SOME_TEXTURE
    if (is_wider & is_framed & is_textured).any():  # one shows the other as an inset, among other things
        return _NOT_COPIES
    shows_more = is_wider & ~is_framed

    pixels = np.median([sample.pixels for sample in samples], axis=0)
    colour_lacks = [_colour_losses(samples, side) for side in _SIDES]
    spectra = _total_spectra(samples, are_grey=[_NO_COLOUR in losses for losses in colour_lacks])
    detail_lacks = [detail_losses(spectra, pixels, side) for side in _SIDES]
    lacks: tuple[list[str], list[str]] = [], []
    for side in _SIDES:
        other = 1 - side
        lacks[side].extend(detail_lacks[side] + colour_lacks[side])
        if shows_more[other]:
            lacks[side].append("shows less of the picture")
        missing = extras[other].contents - extras[side].contents
        if not detail_lacks[other]:  # a richer format is worth nothing in the copy with the poorer picture
            missing |= extras[other].formats - extras[side].formats
        lacks[side].extend(f"lacks {extra}" for extra in sorted(missing))

    is_altered = is_resized(pixels) or is_wider.any() or has_unrelated_detail(spectra)
    return Verdict(lacks, detail_lead(spectra), bool(is_altered))


def _total_spectra(samples: Sequence[MomentMeasures], are_grey: list[bool]) -> Spectra:
    """Add up the samples' spectra, and mark down the bits and energy of a side that was made grey.

    Making a picture grey moves its colours' detail into its brightness, where it would pass for extra detail.
    """
    by_field = zip(*(sample.spectra for sample in samples), strict=True)
    spectra = Spectra(*(np.sum(values, axis=0) for values in by_field))
    gains = np.array([[_GREY_GAIN if is_grey else 1] for is_grey in are_grey])
    return spectra._replace(bits=spectra.bits / gains, energy=spectra.energy / gains)


def _colour_losses(samples: Sequence[MomentMeasures], side: int) -> list[str]:
    """Return a phrase if this side alone is monochrome, or if the two sides' colours differ, which counts for both."""
    colourfulness = np.mean([sample.colourfulness for sample in samples], axis=0)
    duller = int(colourfulness.argmin())
    is_monochrome = colourfulness[duller] < _MONOCHROME
    if is_monochrome and colourfulness.max() > max(_FAR_MORE_COLOUR * colourfulness[duller], _SOME_COLOUR):
        return [_NO_COLOUR] if side == duller else []
    chroma_errors = [sample.chroma_error - _SAME_CHROMA_SHARE * sample.chroma for sample in samples]
    tone_errors = [sample.tone_error for sample in samples]
    has_other_chroma = np.quantile(chroma_errors, _WORST_SAMPLES) > _SAME_CHROMA
    has_other_tone = np.quantile(tone_errors, _WORST_SAMPLES) > _SAME_TONE
    return ["has other colours"] if has_other_chroma or has_other_tone else []
