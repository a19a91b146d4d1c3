"""Tracks among a search's hits. An index of tracks has the form of a scene index, with a row for each track."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from flobject_scale.names import LIKELY_SCORE
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.nearest import Found, FrameIndex, IndexWithout
from flobject_scale.search.object_hits import ObjectHit, TrackHit, track_hits
from flobject_scale.search.searcher import Hit, Searcher, best_first
from flobject_scale.search.track_paths import TrackPath, paths_near
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.object_tables import hidden_groups
from flobject_scale.vision.boxes import overlaps

_SAME_THING = 0.3  # the IoU from which a box is around a track


def nearest_tracks(searcher: Searcher, index: FrameIndex, query: np.ndarray, k: int, allowed: FrameFilter) -> Found:
    """Return the rows of the `k` nearest tracks in an index of them, without those of hidden groups."""
    if hidden := hidden_groups(searcher.catalogue):
        index = IndexWithout(index, partial(_are_hidden, searcher.catalogue, hidden))
    return searcher.nearest_shots(index, query, k, allowed, grouping=lambda _, rows: rows["track_id"])


def hits_of_tracks(catalogue: Catalogue, found: Found, scores: Sequence[float]) -> list[TrackHit]:
    """Return some rows of an index of tracks as hits. A track that an unfinished run has replaced is left out."""
    scored = [(track, score) for track, score in zip(_paths_of(catalogue, found), scores, strict=True) if track]
    return track_hits(catalogue, [track for track, _ in scored], [score for _, score in scored])


def as_tracks(catalogue: Catalogue, hits: Sequence[ObjectHit]) -> list[ObjectHit]:
    """Replace each hit whose box is around a track by that track, with the hit's score. Drop it if that is hidden."""
    hidden = hidden_groups(catalogue)
    result = []
    for hit in hits:
        track = track_at(catalogue, hit)
        if track is None:
            result.append(hit)
        elif track.group not in hidden:
            result += track_hits(catalogue, [track], [hit.score])
    return result


def track_at(catalogue: Catalogue, hit: ObjectHit) -> TrackPath | None:
    """Return the likely track that a hit's box is around at the hit's time, if there is one."""
    nearby = paths_near(catalogue, [hit.source_id]).values()
    tracks = [track for track in nearby if track.score >= LIKELY_SCORE and track.is_on_screen(hit.source_id, hit.time)]
    if not tracks or hit.time is None:
        return None
    [shared] = overlaps(np.array([hit.box]), np.array([track.box_at(hit.time) for track in tracks]))
    return tracks[shared.argmax()] if shared.max() >= _SAME_THING else None


def merged(hits: Iterable[Hit]) -> list[Hit]:
    """Sort hits of shots and of tracks by falling score, and keep each track only with its best."""
    best: dict[object, Hit] = {}
    for hit in best_first(hits):
        best.setdefault(hit.track_id if isinstance(hit, TrackHit) else hit, hit)
    return list(best.values())


def _paths_of(catalogue: Catalogue, found: Found) -> list[TrackPath | None]:
    """Look up the track of each of an index's rows."""
    paths = paths_near(catalogue, np.unique(found.frames["source_id"]).astype(str).tolist())
    return [paths.get(track_id) for track_id in found.frames["track_id"].astype(str).tolist()]


def _are_hidden(catalogue: Catalogue, hidden: set[int], found: Found) -> np.ndarray:
    """Tell for each of an index's rows whether its track is in one of these groups."""
    return np.array([track is not None and track.group in hidden for track in _paths_of(catalogue, found)], bool)
