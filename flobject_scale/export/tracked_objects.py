"""The masks of tracks at about one moment a second, as objects of single pictures."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pycocotools import mask as rle

from flobject_scale.export.folder import Row
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.store.track_tables import tracklets_of
from flobject_scale.vision.picture import Box

TRACK_COLUMNS = ("frame_id", "track_id", "start", "end", "score", "group", "tracklets")


def objects_by_time(catalogue: Catalogue, video: Source, tracks: Sequence[Row]) -> dict[float, list[Row]]:
    """Return some of a video's tracks as the objects of a few frames, by those frames' times.

    An object is its track's row with a `mask`, and the `width` and `height` of that. Masks are the measured ones, less
    any black bars that the track's stored frame lacks.
    """
    tracklets = tracklets_of(catalogue, video, ["tracklet_id", "width", "height", "times", "masks"])
    positions = {tracklet_id: row for row, tracklet_id in enumerate(tracklets["tracklet_id"].to_pylist())}
    views = defaultdict[float, dict[int, tuple[int, int]]](dict)  # by time and track: a tracklet's row, and its frame
    for number, track in enumerate(tracks):
        for row in map(positions.__getitem__, track["tracklets"]):
            for position, time in enumerate(tracklets["times"][row].as_py()):
                views[time].setdefault(number, (row, position))

    objects = {}
    for time in _one_a_second({time: len(seen) for time, seen in views.items()}, tracks):
        [frame] = catalogue.frames([tracks[min(views[time])]["frame_id"]], ["crop"])
        of_frame = []
        for number, (row, position) in views[time].items():
            size = [tracklets["height"][row].as_py(), tracklets["width"][row].as_py()]
            mask = Box(*frame["crop"]).of(
                rle.decode({"size": size, "counts": tracklets["masks"][row][position].as_py()})
            )
            if mask.any():
                counts = rle.encode(np.asfortranarray(mask))["counts"].decode()
                shape = {"width": mask.shape[1], "height": len(mask), "crop": frame["crop"]}
                of_frame.append(tracks[number] | shape | {"mask": counts})
        if of_frame:
            objects[time] = of_frame
    return objects


def _one_a_second(masks_by_time: dict[float, int], tracks: Sequence[Row]) -> list[float]:
    """Choose a time in each second: that at which the fewest tracks lack a mask, and then the nearest to its middle.

    A thing that is in a picture without its mask would teach a detector to miss it.
    """
    times = np.array(sorted(masks_by_time))
    starts, ends = np.sort([[track[name] for track in tracks] for name in ("start", "end")])
    present = starts.searchsorted(times, "right") - ends.searchsorted(times, "right")
    lacking = present - np.array([masks_by_time[time] for time in times])
    seconds, fractions = np.divmod(times, 1)
    best_first = np.lexsort((np.abs(fractions - 0.5), lacking))
    _, firsts = np.unique(seconds[best_first], return_index=True)
    return times[best_first[firsts]].tolist()
