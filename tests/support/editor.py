"""Reading an EDL as an editing program does."""

from fractions import Fraction

import opentimelineio as otio


def imported(text):
    """The picture clips that OpenTimelineIO finds in an EDL, at the rate that its title gives."""
    rate = float(text.splitlines()[0].split()[-2])
    exact_rate = rate if rate == round(rate) else float(round(rate) * Fraction(1000, 1001))
    [track] = otio.adapters.read_from_string(text, "cmx_3600", rate=exact_rate).video_tracks()
    return list(track)
