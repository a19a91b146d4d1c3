"""Choosing the frames of a piece that are stored, and each one's partner: the later frame that its flow leads to."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise, takewhile
from typing import NamedTuple

import av

from flobject_scale.media.extraction.frames import LinkedFrame
from flobject_scale.media.extraction.watching import Watcher
from flobject_scale.media.shot_detection.cuts import look_unrelated, starts_shot
from flobject_scale.media.shot_detection.dividing import SLACK, Transition, merged
from flobject_scale.media.shot_detection.gradual import Timelapse
from flobject_scale.media.shot_detection.thumbnails import thumbnail_of
from flobject_scale.media.video.track import Timed
from flobject_scale.vision.flow import NOMINAL_GAP

MAX_GAP_SECONDS = 0.5  # flow over a longer gap is not to be trusted


class Shown(NamedTuple):
    """A frame, and the seconds at which a player shows it."""

    frame: av.VideoFrame
    time: float


class FrameToStore(NamedTuple):
    """A frame to store, with its partner if it has one."""

    first: Shown
    follows_cut: bool
    partner: Shown | None = None


@dataclass
class ShotEvidence:
    """What sampling collects about a piece and its margins, from which its shots and events are found later."""

    timelapse: Timelapse = field(default_factory=Timelapse)
    watcher: Watcher | None = None  # None for key frames
    times: list[float] = field(default_factory=list)  # of all frames
    cuts: list[Transition] = field(default_factory=list)

    def transitions(self) -> list[Transition]:
        """Find the gradual transitions, and return them merged with the cuts, in order."""
        gradual = [Transition(start, end, is_gradual=True) for start, end in self.timelapse.transitions()]
        # The two ends count as cuts for the moment, so that a fade near one is extended to it.
        ends = [Transition(time, time) for time in (self.times[0], self.times[-1] + SLACK)]
        transitions = merged([*ends, *self.cuts, *gradual], self.timelapse.is_plain)
        return [transition for transition in transitions if transition not in ends]


def samples(
    frames: Iterable[LinkedFrame], span: tuple[float, float], every: float, evidence: ShotEvidence
) -> Iterator[FrameToStore]:
    """Yield the span's first frame, the first after each cut, and one every `every` seconds from there.

    Each gets as its partner the frame of its shot that is nearest to `NOMINAL_GAP` later. Flashes, blends and repeated
    frames are passed over. All frames, those in the margins too, are recorded in `evidence`.
    """
    waiting: list[FrameToStore] = []  # those that may still find a better partner
    count_start = None  # the time from which samples are counted; None before the span
    next_sample_time = math.inf
    for frame in frames:
        time = frame.time
        is_cut = starts_shot(frame)
        evidence.times.append(time)
        evidence.timelapse.add(time, frame.thumbnail)
        if is_cut and not frame.is_first:
            evidence.cuts.append(_cut_before(frame))
        # The count of intervals starts at the span's first frame, and again at each cut.
        starts_count = span[0] <= time and (is_cut or count_start is None)
        if starts_count:
            yield from waiting
            waiting = []
            count_start = next_sample_time = time
        if frame.is_spoilt:
            continue
        if evidence.watcher:
            evidence.watcher.add(time, frame.picture)
        for number, sample in enumerate(waiting):
            if _is_better_partner(sample, time) and not frame.is_repeat:
                waiting[number] = sample._replace(partner=Shown(frame.picture, time))
        while waiting and _is_settled(waiting[0], time):
            yield waiting.pop(0)
        is_due = next_sample_time - SLACK <= time < span[1]
        if count_start is not None and is_due and (starts_count or not frame.is_repeat):
            waiting.append(FrameToStore(Shown(frame.picture, time), is_cut))
            intervals_passed = math.floor((time - count_start + 2 * SLACK) / every)
            next_sample_time = count_start + every * (intervals_passed + 1)
    yield from waiting


def _cut_before(frame: LinkedFrame) -> Transition:
    """Return the cut that leads to a shot's first frame. It takes in any flash or blend just before that frame."""
    spoilt = list(takewhile(lambda earlier: earlier.is_spoilt, frame.earlier()))
    start = spoilt[-1].time if spoilt else frame.time
    return Transition(start, frame.time, cuts=(frame.time,))


def key_samples(frames: Iterable[Timed], spacing: float, evidence: ShotEvidence) -> Iterator[FrameToStore]:
    """Yield key frames that are at least `spacing` seconds apart, each with the next frame as its partner for flow.

    There is no partner if the next frame is too far off, or looks like another shot. Each sample's time is recorded in
    `evidence`, and so is a cut if it looks unrelated to the sample before.
    """
    next_sample_time = -math.inf
    last_thumbnail = None
    for timed, following in pairwise(chain(frames, [None])):
        if not (timed and timed.frame.key_frame and timed.time >= next_sample_time):
            continue
        thumbnail = thumbnail_of(timed.frame)
        is_cut = last_thumbnail is not None and look_unrelated(last_thumbnail, thumbnail)
        evidence.times.append(timed.time)
        if is_cut:
            evidence.cuts.append(Transition(timed.time, timed.time, cuts=(timed.time,)))
        sample = FrameToStore(Shown(timed.frame, timed.time), is_cut)
        is_near = following and _is_better_partner(sample, following.time)
        if following and is_near and not look_unrelated(thumbnail, thumbnail_of(following.frame)):
            sample = sample._replace(partner=Shown(following.frame, following.time))
        yield sample
        next_sample_time = timed.time + spacing
        last_thumbnail = thumbnail


def _is_better_partner(sample: FrameToStore, time: float) -> bool:
    """Tell whether a frame at that time may be the sample's partner, and is nearer `NOMINAL_GAP` than any so far."""
    gap = time - sample.first.time
    if not 0 < gap <= MAX_GAP_SECONDS + SLACK:
        return False
    if sample.partner is None:
        return True
    return abs(gap - NOMINAL_GAP) < abs(sample.partner.time - sample.first.time - NOMINAL_GAP)


def _is_settled(sample: FrameToStore, time: float) -> bool:
    """Whether no frame after that time is a better partner."""
    return time - sample.first.time >= NOMINAL_GAP - SLACK and not _is_better_partner(sample, time)
