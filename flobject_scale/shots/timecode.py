"""The timecodes of a store's sources."""

from collections.abc import Iterable

import pyarrow.compute as pc

from flobject_scale.media.pieces import PIECE_SECONDS
from flobject_scale.media.video.timecode import Timecode
from flobject_scale.shots.table import stored_shots
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.store.legacy.extraction import lacks_only_first_time


def timecodes_of(catalogue: Catalogue, sources: Iterable[Source]) -> dict[str, Timecode]:
    """Return timecodes by source id, for the videos whose frame rate and first frame's time are known."""
    return {
        source.source_id: Timecode.of(source.rate, source.timecode, source.first_time)
        for source in with_first_times(catalogue, sources)
        if source.rate and source.first_time is not None
    }


def with_first_times(catalogue: Catalogue, sources: Iterable[Source]) -> list[Source]:
    """Return the sources, with `first_time`, the time of the first frame, filled in where no probe is needed for it.

    That is for a source whose row lacks nothing else. It gets the start of its first shot, or 0 if it has none.
    """
    by_id = {source.source_id: source for source in sources}
    lacking = [source for source in by_id.values() if source.first_time is None and lacks_only_first_time(source)]
    starts: dict[str, float] = {}
    videos = [source for source in lacking if source.kind == "video"]
    if videos:
        is_first = (pc.field("begins") == "start") & (pc.field("start") < PIECE_SECONDS)
        shots = stored_shots(catalogue, is_first, [video.source_id for video in videos])
        starts = dict(zip(shots["source_id"].to_pylist(), shots["start"].to_pylist(), strict=True))
    for source in lacking:
        by_id[source.source_id] = source.model_copy(update={"first_time": starts.get(source.source_id, 0.0)})
    return list(by_id.values())
