"""Which sound tracks a clip gets, and which of its source's channels go into each."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import av
from av.stream import Disposition

_LAYOUT_BY_COUNT = {1: "mono", 2: "stereo", 6: "5.1"}
_SURROUND = (["FL", "FR", "FC", "LFE", "BL", "BR"], ["FL", "FR", "FC", "LFE", "SL", "SR"])
# A mono stream of these kinds is a track by itself, and no channel of another.
_STANDS_ALONE = Disposition.comment | Disposition.hearing_impaired | Disposition.visual_impaired


class SoundTrack(NamedTuple):
    """A track of a clip."""

    streams: list[av.AudioStream]  # of the source
    channels: range  # numbered through the streams in turn, each in its `decoded_layout`

    @property
    def layout(self) -> str:
        """FFmpeg's name for its channel layout."""
        return _LAYOUT_BY_COUNT[len(self.channels)]


def sound_tracks(streams: Sequence[av.AudioStream]) -> list[SoundTrack]:
    """Return tracks that hold all of the streams, with the one that a player would choose first.

    Cameras and broadcasters write one mono stream for each channel, or one stream of many unnamed channels. Those
    become stereo pairs, since a player plays only one track.
    """
    tracks: list[SoundTrack] = []
    runs = groupby(streams, lambda stream: (_may_be_one_channel(stream), stream.language))
    for (are_single_channels, _), neighbours in runs:
        if are_single_channels:
            tracks += _joined(list(neighbours))
        else:
            tracks += (track for stream in neighbours for track in _split(stream))
    main = next((track for track in tracks if any(map(_is_default, track.streams))), None)
    return sorted(tracks, key=lambda track: track is not main)


def decoded_layout(stream: av.AudioStream) -> av.AudioLayout:
    """Return the channel layout to convert a sound stream to.

    A stream of 1, 2 or 6 channels becomes mono, stereo or 5.1. Any other is mixed down to stereo if its channels have
    names, as in 7.1. If they have none, they may be unrelated microphones, so the stream keeps them all.
    """
    if stream.channels in _LAYOUT_BY_COUNT:
        return av.AudioLayout(_LAYOUT_BY_COUNT[stream.channels])
    if any(_channel_names(stream)):
        return av.AudioLayout("stereo")
    return stream.layout


def _joined(streams: list[av.AudioStream]) -> Iterator[SoundTrack]:
    """Join mono streams into tracks: in pairs, or by six where they are named as the channels of 5.1."""
    while streams:
        is_surround = [_channel_names(stream)[0] for stream in streams[:6]] in _SURROUND
        group = streams[: 6 if is_surround else 2]
        yield SoundTrack(group, range(len(group)))
        streams = streams[len(group) :]


def _split(stream: av.AudioStream) -> list[SoundTrack]:
    """Return a stream as one track if it is decoded to mono, stereo or 5.1, and otherwise as pairs of channels."""
    channels = range(decoded_layout(stream).nb_channels)
    if len(channels) in _LAYOUT_BY_COUNT:
        return [SoundTrack([stream], channels)]
    return [SoundTrack([stream], channels[first : first + 2]) for first in channels[::2]]


def _channel_names(stream: av.AudioStream) -> list[str]:
    """Return names such as "FL", with "" for a channel that has none."""
    return ["" if channel.name == "NONE" else channel.name for channel in stream.layout.channels]


def _may_be_one_channel(stream: av.AudioStream) -> bool:
    """Tell whether a stream is mono, and may be one channel of a larger track."""
    return stream.channels == 1 and not stream.disposition & _STANDS_ALONE


def _is_default(stream: av.AudioStream) -> bool:
    """Tell whether the file marks a stream as the one to play."""
    return bool(stream.disposition & Disposition.default)
