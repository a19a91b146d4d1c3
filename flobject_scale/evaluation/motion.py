"""Predicted motion against the flow that was really measured."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from flobject_scale.errors import FlobjectError
from flobject_scale.evaluation.results import Table
from flobject_scale.evaluation.stored_queries import stored_frames
from flobject_scale.media import jpeg
from flobject_scale.motion.neighbours import find_donors, nominal_flow
from flobject_scale.progress import Progress
from flobject_scale.search.searcher import Searcher, video_of
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.vision.flow import on_grid

_ALTERNATIVES = 5
_NOMINAL_LINES = 240  # errors are given as if the picture's short side had so many pixels
_MOVING_SPEED = 0.5


def evaluate_motion(
    searcher: Searcher, test_store: Catalogue, progress: Progress, *, by: str | None = None, queries: int = 100
) -> Table:
    """Predict the motion of stored frames from their neighbours, and tabulate the error against their measured flow.

    The frames are moving pairs of `test_store`, which may be the searched one. No frame's own video is among its
    neighbours, and each source has the same weight in the mean.
    """
    sources = sorted(
        (source for source in test_store.sources.rows() if source.moving), key=lambda source: source.source
    )
    if not sources:
        raise FlobjectError(f"{test_store.folder.uri} has no pairs with motion to test on")
    sources = [sources[number] for number in np.random.default_rng(0).permutation(len(sources))[:queries]]

    def video(source: Source) -> str:
        return video_of(source.source, source.kind == "image")

    same_video = defaultdict(list)
    for source in searcher.catalogue.sources.rows():
        same_video[video(source)].append(source.source_id)
    scores: dict[str, dict[str, list[tuple[float, float]]]] = {}
    with progress.task("motion", len(sources), "sources") as advance:
        for source in sources:
            for row in stored_frames(test_store, source, queries // len(sources), moving=True):
                without = [source.source_id, *same_video[video(source)]]
                for method, score in _method_scores(searcher, row, by, without):
                    scores.setdefault(method, {}).setdefault(source.source_id, []).append(score)
            advance(1)
    rows = []
    for method, by_source in scores.items():
        source_means = [np.mean(source_scores, axis=0) for source_scores in by_source.values()]
        error, cosine = np.mean(source_means, axis=0).tolist()
        rows.append({"prediction": method, "end-point error": error, "cosine where it moves": cosine})
    return Table("motion", f"against measured flow on {len(sources)} sources, in pixels per 1/25 s at 240 lines", rows)


def _method_scores(
    searcher: Searcher, frame: dict[str, Any], by: str | None, without: list[str]
) -> Iterator[tuple[str, tuple[float, float]]]:
    """Predict a stored frame's motion in each way from sources other than `without`, and yield the names and scores.

    A score is the end-point error and the cosine with the measured flow. `by` is the encoder that finds the donors.
    """
    picture = jpeg.decode(frame["image"])
    height, width = picture.shape[:2]
    truth = nominal_flow(frame, picture) * (width, height)
    for name, aligned in (("unaligned", False), ("aligned", True)):
        donors = find_donors(searcher, picture, _ALTERNATIVES, by, without=without, aligned=aligned)
        fields = [on_grid(donor.flow_at(width, height)) for donor in donors]
        yield "zero flow", _score(np.zeros_like(truth), truth, picture)
        yield f"{name}: first neighbour", _score(fields[0], truth, picture)
        yield f"{name}: median of {_ALTERNATIVES}", _score(np.median(fields, axis=0), truth, picture)
        yield f"{name}: best of {_ALTERNATIVES}, by hindsight", min(_score(field, truth, picture) for field in fields)


def _score(predicted: np.ndarray, truth: np.ndarray, picture: np.ndarray) -> tuple[float, float]:
    """Return the mean end-point error, and the mean cosine of the angle between the two where the truth moves."""
    lines = min(picture.shape[:2])
    predicted = predicted * _NOMINAL_LINES / lines
    truth = truth * _NOMINAL_LINES / lines
    moves = np.linalg.norm(truth, axis=2) > _MOVING_SPEED
    lengths = np.linalg.norm(predicted, axis=2) * np.linalg.norm(truth, axis=2)
    cosines = np.sum(predicted * truth, axis=2) / np.maximum(lengths, 1e-9)
    return float(np.linalg.norm(predicted - truth, axis=2).mean()), float(cosines[moves].sum() / max(moves.sum(), 1))
