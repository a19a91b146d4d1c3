"""Making interlaced frames whole, each at the moment of its earlier field."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby

from flobject_scale.media.video.clips.timing import Shown
from flobject_scale.media.video.filtering import chain_for


def deinterlaced(frames: Iterator[Shown]) -> Iterator[Shown]:
    """Yield the frames, with those that are interlaced made whole. A change of format starts a new filter graph."""

    def interlaced_format(shown: Shown) -> tuple | None:
        frame = shown.frame
        return (frame.width, frame.height, frame.format.name) if frame.interlaced_frame else None

    for is_interlaced, run in groupby(frames, interlaced_format):
        if not is_interlaced:
            yield from run
            continue
        first = next(run)
        graph = chain_for(first.frame, "bwdif=send_frame")
        inside = deque[Shown]()  # the filter holds a frame back until it has seen the next
        for shown in chain([first], run, [None]):
            if shown:
                inside.append(shown)
            graph.vpush(shown.frame if shown else None)
            with suppress(BlockingIOError, EOFError):  # it needs another frame, or has given its last
                while True:
                    whole = graph.vpull()
                    yield inside.popleft()._replace(frame=whole)
