"""The timecodes of a store's sources."""

from collections.abc import Iterable

import pyarrow.compute as pc

from flobject_scale.media.pieces import PIECE_SECONDS
from flobject_scale.media.video.timecode import Timecode
from flobject_scale.shots.table import stored_shots
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source

_MOST_FOR_ONE_LABEL_A_FRAME = 30  # above this rate, a timecode track may count pairs of frames


def timecodes_of(catalogue: Catalogue, sources: Iterable[Source]) -> dict[str, Timecode]:
    """Return timecodes by source id, for the videos whose frame rate and first label are known."""
    return {
        source.source_id: Timecode.of(source.rate, source.timecode, source.first_time)
        for source in with_first_times(catalogue, sources)
        if source.rate and source.first_time is not None
    }


def with_first_times(catalogue: Catalogue, sources: Iterable[Source]) -> list[Source]:
    """Return the sources, with `first_time` taken from the first shot where it is all that an earlier release left out.

    A source that still has none must be probed.
    """
    by_id = {source.source_id: source for source in sources}
    lacking = [source for source in by_id.values() if source.first_time is None and _is_otherwise_complete(source)]
    starts: dict[str, float] = {}
    if videos := [source for source in lacking if source.kind == "video"]:
        is_first = (pc.field("begins") == "start") & (pc.field("start") < PIECE_SECONDS)
        shots = stored_shots(catalogue, is_first, [video.source_id for video in videos])
        starts = dict(zip(shots["source_id"].to_pylist(), shots["start"].to_pylist(), strict=True))
    for source in lacking:
        by_id[source.source_id] = source.model_copy(update={"first_time": starts.get(source.source_id, 0.0)})
    return list(by_id.values())


def _is_otherwise_complete(source: Source) -> bool:
    """Tell whether a source from an earlier release has its size and rate, and a label that has only one meaning."""
    if source.kind == "image":
        return source.width is not None
    if source.rate is None:
        return False
    timecode = Timecode.of(source.rate, source.timecode)
    frames = int(timecode.at(0)[len("00:00:00:") :])
    # Those releases stored a label as the file has it, without the rate that it counts at.
    return timecode.base <= _MOST_FOR_ONE_LABEL_A_FRAME or not 0 < frames < timecode.base / 2
