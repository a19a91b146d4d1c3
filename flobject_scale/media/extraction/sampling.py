"""Which frames of a piece are kept, with which partner, and where its shots change."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise, takewhile
from typing import NamedTuple

import av

from flobject_scale.media.extraction.forecast import Forecast
from flobject_scale.media.extraction.frames import Frame
from flobject_scale.media.shot_detection.cuts import look_unrelated, starts_shot
from flobject_scale.media.shot_detection.dividing import SLACK, Transition, merged
from flobject_scale.media.shot_detection.gradual import Timelapse
from flobject_scale.media.shot_detection.thumbnails import thumbnail_of
from flobject_scale.media.video.track import Timed
from flobject_scale.vision.flow import NOMINAL_GAP

MAX_GAP_SECONDS = 0.5  # flow over a longer gap is not to be trusted


class Shown(NamedTuple):
    frame: av.VideoFrame
    time: float


class Sample(NamedTuple):
    first: Shown
    follows_cut: bool
    partner: Shown | None = None


@dataclass
class Seen:
    """What sampling sees of a piece and its margins on the way."""

    timelapse: Timelapse = field(default_factory=Timelapse)
    times: list[float] = field(default_factory=list)  # of all frames
    cuts: list[Transition] = field(default_factory=list)

    def transitions(self) -> list[Transition]:
        gradual = (Transition(*span, is_gradual=True) for span in self.timelapse.transitions())
        ends = [Transition(time, time) for time in (self.times[0], self.times[-1] + SLACK)]  # for a fade to join
        return [each for each in merged([*ends, *self.cuts, *gradual], self.timelapse.is_plain) if each not in ends]


def samples(
    frames: Iterable[Frame], span: tuple[float, float], every: float, forecast: Forecast, seen: Seen
) -> Iterator[Sample]:
    """Yield the first frame after each cut and one every so often, each with the frame nearest the nominal gap."""
    waiting: list[Sample] = []
    origin, due = None, math.inf
    for frame in frames:
        time, is_cut = frame.time, starts_shot(frame)
        seen.times.append(time)
        if not frame.is_skipped:
            seen.timelapse.add(time, frame.thumbnail)
        if is_cut and not frame.is_first:
            *_, first_spoilt = frame, *takewhile(lambda earlier: earlier.is_spoilt, frame.earlier())
            seen.cuts.append(Transition(first_spoilt.time, time, (time,)))
        restarts = span[0] <= time and (is_cut or origin is None)
        forecast.observe(frame, is_cut or restarts)
        if restarts:
            yield from waiting
            waiting, origin, due = [], time, time
        if frame.is_spoilt:
            continue
        for number, sample in enumerate(waiting):
            if _is_better_partner(sample, time) and not frame.is_repeat:
                waiting[number] = sample._replace(partner=Shown(frame.picture, time))
        while waiting and _is_settled(waiting[0], time):
            yield waiting.pop(0)
        if origin is not None and due - SLACK <= time < span[1] and (restarts or not frame.is_repeat):
            waiting.append(Sample(Shown(frame.picture, time), is_cut))
            due = origin + every * (math.floor((time - origin + 2 * SLACK) / every) + 1)
    yield from waiting


def key_samples(frames: Iterable[Timed], spacing: float, seen: Seen) -> Iterator[Sample]:
    """Yield key frames that far apart, each with the next frame. One that is unlike the last starts a shot."""
    due, last = -math.inf, None
    for timed, following in pairwise(chain(frames, [None])):
        if timed and timed.frame.key_frame and timed.time >= due:
            own = thumbnail_of(timed.frame)
            sample = Sample(Shown(timed.frame, timed.time), last is not None and look_unrelated(last, own))
            seen.times.append(timed.time)
            seen.cuts += [Transition(timed.time, timed.time, (timed.time,))] * sample.follows_cut
            is_near = following and _is_better_partner(sample, following.time)
            if following and is_near and not look_unrelated(own, thumbnail_of(following.frame)):
                sample = sample._replace(partner=Shown(following.frame, following.time))
            yield sample
            due, last = timed.time + spacing, own


def _is_better_partner(sample: Sample, time: float) -> bool:
    def miss(other: float) -> float:
        return abs(other - sample.first.time - NOMINAL_GAP)

    fits = 0 < time - sample.first.time <= MAX_GAP_SECONDS + SLACK
    return fits and (sample.partner is None or miss(time) < miss(sample.partner.time))


def _is_settled(sample: Sample, time: float) -> bool:
    """Whether no frame after that time is a better partner."""
    return time - sample.first.time >= NOMINAL_GAP - SLACK and not _is_better_partner(sample, time)
