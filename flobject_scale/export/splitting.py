"""Dividing clips among the sides of a split, so that no footage is on two.

A seeded hash of a video's family gives its side. Two things are then left out: a video that shares footage with an
earlier one of another side, and a common intro on all sides but one.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.copies.duplicates.families import Videos, stored_families
from flobject_scale.copies.duplicates.graphs import components
from flobject_scale.copies.duplicates.intros import SharedSpans, are_common
from flobject_scale.export.seeding import draws
from flobject_scale.shots.table import durations_of, stored_shots
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.span_sets import SpanSet

_NOBODY = -1  # in place of a side
_TICK = 0.5  # seconds between the moments of a video that a side can hold
_BOUND_SLACK = 0.25  # seconds of a shared span that a clip may have, since a span's ends are only so exact
_REST_OF_SHOT = 5  # seconds; an intro takes its shot with it, if no more than this is left of that


class Split(NamedTuple):
    """The side of each of some videos, and what must be left out."""

    source_ids: pa.Array
    names: list[str]  # of the sides
    sides: np.ndarray  # (n,) positions among the names
    is_left_out: np.ndarray  # (n,)
    intros: pa.Table  # `source_id`, `start` and `end` of the common stretches that another side keeps

    @classmethod
    def of_store(cls, catalogue: Catalogue, shares: Mapping[str, float], seed: int) -> Self:
        """Split all of a store's videos, by what `duplicates` has found so far."""
        split = cls.of(*stored_families(catalogue), shares, seed)
        return split._replace(intros=_with_their_shots(catalogue, split.intros))

    @classmethod
    def of(cls, videos: Videos, spans: SharedSpans, shares: Mapping[str, float], seed: int) -> Self:
        """Split videos that have their families."""
        names = sorted(shares)  # so that the order in which they are given does not matter
        sizes = np.array([shares[name] for name in names]) / sum(shares.values())
        keys, families = np.unique(videos.families, return_inverse=True)
        first_families = np.unique(families[videos.arrivals == videos.arrivals.min(initial=2**62)])
        sides = _sides(draws(seed, "split", keys), sizes, first_families)[families]

        is_common = are_common(spans, videos.lengths, families, videos.arrivals)
        # Earlier videos win. Among those that came together, a small side can spare least.
        precedence = np.lexsort((videos.lengths, sizes[sides], videos.arrivals))
        ties = spans.take(~is_common)
        is_left_out = _clashing(ties, sides, precedence)

        stretches = _with_keepers(spans.take(is_common), sides, np.lexsort((sides, -sizes[sides], videos.arrivals)))
        stretches = pa.concat_tables([stretches, _in_tied_videos(stretches, ties)])
        lost = stretches.filter(sides[stretches["video"].to_numpy()] != stretches["keeper"].to_numpy())
        intros = lost.select(["start", "end"]).add_column(0, "source_id", videos.source_ids.take(lost["video"]))
        return cls(videos.source_ids, names, sides, is_left_out, intros)

    def without_clashes(self, clips: pa.Table) -> pa.Table:
        """Return the clips of the videos that are not left out, each with its side in the column `split`."""
        kept_ids = self.source_ids.filter(~self.is_left_out)
        sides = pa.array(self.sides[~self.is_left_out]).take(pc.index_in(clips["source_id"], kept_ids))
        return clips.append_column("split", pa.array(self.names).take(sides)).filter(sides.is_valid())

    def without_intros(self, clips: pa.Table) -> pa.Table:
        """Return the clips that have no part of a common stretch which another side keeps."""
        seconds = _seconds_in(clips, self.intros)
        return clips.filter(seconds <= np.minimum(_BOUND_SLACK, durations_of(clips).to_numpy() / 2))


def _sides(points: np.ndarray, sizes: np.ndarray, first_families: np.ndarray) -> np.ndarray:
    """Return the side of each family, from its point between 0 and 1. The sides divide that range by their sizes.

    A side that gets none of the store's first families takes the nearest that another can spare. Later families have
    no say in that, so it holds as the corpus grows.
    """
    bounds = np.cumsum(sizes)
    sides = np.searchsorted(bounds[:-1], points, "right")
    for side in np.argsort(-sizes, kind="stable"):
        counts = np.bincount(sides[first_families], minlength=len(sizes))
        can_spare = (counts > 1) | (sizes < sizes[side])
        spare = first_families[can_spare[sides[first_families]]]
        if not counts[side] and len(spare):
            sides[spare[np.abs(points[spare] - (bounds[side] - sizes[side] / 2)).argmin()]] = side
    return sides


def _clashing(ties: SharedSpans, sides: np.ndarray, precedence: np.ndarray) -> np.ndarray:
    """Tell which videos to leave out, so that no two that stay on different sides share footage.

    They are taken in the order `precedence`. One that stays holds, for its side, its spans in the videos that it is
    tied to. That also parts two videos whose only known tie is to the same moment of a third.
    """
    is_crossing = sides[ties.videos[:, 0]] != sides[ties.videos[:, 1]]
    is_contested = np.zeros(len(sides), bool)
    is_contested[ties.videos[is_crossing]] = True
    is_held = is_contested[ties.videos]
    holders = ties.videos[:, ::-1][is_held]
    held: dict[int, list[tuple[int, slice]]] = {}  # by holder: the contested videos that it is tied to, and where
    ticks: dict[int, int] = {}
    for holder, video, start, end in zip(holders.tolist(), *(each[is_held].tolist() for each in ties), strict=True):
        first = math.ceil((max(start, 0) + _BOUND_SLACK) / _TICK)
        stop = max(math.ceil((end - _BOUND_SLACK) / _TICK), first + 1)
        held.setdefault(holder, []).append((video, slice(first, stop)))
        ticks[video] = max(ticks.get(video, 0), stop)

    timelines = {video: np.full(count, _NOBODY, np.int8) for video, count in ticks.items()}
    is_left_out = np.zeros(len(sides), bool)
    for video in precedence[np.isin(precedence, holders)].tolist():
        wanted = [timelines[other][span] for other, span in held[video]]
        if video in timelines:
            wanted.append(timelines[video])
        is_left_out[video] = any(((moments != _NOBODY) & (moments != sides[video])).any() for moments in wanted)
        if not is_left_out[video]:
            for moments in wanted:
                moments[:] = sides[video]
    return is_left_out


def _with_keepers(common: SharedSpans, sides: np.ndarray, precedence: np.ndarray) -> pa.Table:
    """Return the `video`, `start` and `end` of each common stretch, with the side that is its `keeper`.

    Of all videos that common stretches connect, the first in `precedence` keeps them for its side.
    """
    connected = components(len(sides), common.videos)
    _, firsts = np.unique(connected[precedence], return_index=True)
    keepers = sides[precedence[firsts]][connected]
    videos, starts, ends = (column.ravel() for column in common)
    return pa.table({"video": videos, "start": starts, "end": ends, "keeper": keepers[videos]})


def _in_tied_videos(stretches: pa.Table, ties: SharedSpans) -> pa.Table:
    """Return where some stretches lie in the videos that are tied to theirs.

    A copy of a video need not be paired with the others that have its intro, and yet it has that intro too.
    """
    videos, starts, ends = (column.ravel() for column in ties)
    rounded = {name: pc.round(stretches[name], 1) for name in ("start", "end")}  # so that few are distinct
    distinct = pa.table({"video": stretches["video"], **rounded, "keeper": stretches["keeper"]})
    distinct = distinct.group_by(distinct.column_names).aggregate([])
    joined = distinct.join(pa.table({"video": videos, "here": np.arange(len(videos))}), "video", join_type="inner")
    here = joined["here"].to_numpy()
    there = here ^ 1  # a tie's two halves are neighbours
    start, end = (joined[name].to_numpy().clip(starts[here], ends[here]) - starts[here] for name in ("start", "end"))
    speeds = (ends - starts)[there] / np.maximum((ends - starts)[here], 1e-3)
    bounds = {"start": starts[there] + speeds * start, "end": starts[there] + speeds * end}
    return pa.table({"video": videos[there], **bounds, "keeper": joined["keeper"]}).filter(end - start > _BOUND_SLACK)


def _with_their_shots(catalogue: Catalogue, intros: pa.Table) -> pa.Table:
    """Add the shots that lie largely in these spans. A match misses the frames in which nothing moves, as on a logo."""
    if not len(intros):
        return intros
    shots = stored_shots(catalogue, source_ids=pc.unique(intros["source_id"]).to_pylist()).select(intros.column_names)
    seconds = _seconds_in(shots, intros)
    is_taken = (seconds > 2 * _BOUND_SLACK) & (durations_of(shots).to_numpy() - seconds <= _REST_OF_SHOT)
    return pa.concat_tables([intros, shots.filter(is_taken)])


def _seconds_in(clips: pa.Table, spans: pa.Table) -> np.ndarray:
    """Return how much of each clip lies in any of the spans."""
    source_ids = pc.unique(spans["source_id"])

    def arrays_of(table: pa.Table) -> list[np.ndarray]:
        numbers = pc.index_in(table["source_id"], source_ids).fill_null(-1)
        return [column.to_numpy() for column in (numbers, table["start"], table["end"])]

    return SpanSet(*arrays_of(spans)).seconds_in(*arrays_of(clips))
