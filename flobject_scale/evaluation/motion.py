"""Predicted motion against the flow that was really measured. Speeds are in pixels per 1/25 s at 240 lines."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from flobject_scale.errors import FlobjectError, UnavailableError, UsageError
from flobject_scale.evaluation.results import Table
from flobject_scale.evaluation.stored_queries import stored_frames
from flobject_scale.evaluation.track_truth import find_truth, read_mask
from flobject_scale.evaluation.tracks import truth_by_source
from flobject_scale.export.tracked_video import TrackedVideo
from flobject_scale.motion.frames import COLUMNS, MovingFrame, velocity_in
from flobject_scale.motion.predicting import Predictor
from flobject_scale.objects.embedding import cover
from flobject_scale.progress import Progress
from flobject_scale.search.searcher import Searcher, video_of
from flobject_scale.settings import Choices
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.store.track_tables import TRACKS
from flobject_scale.vision.flow import on_grid
from flobject_scale.vision.picture import Box, resized
from flobject_scale.vision.tokens import unit

_FIELDS = 5
_DRAWS = 20  # of five random donors, whose scores are averaged
_RANDOM_SOURCES = 100  # at most, and so many frames of each, to draw from
_RANDOM_FRAMES = 4
_MOVING_SPEED = 0.5
_LEAST_OBJECT_SPEED = 0.25  # below which its direction is noise
_MASK_REACH = 1  # frames, for videos with a mask of every second one

Scores = Iterator[tuple[str, Sequence[float]]]  # a row's name, and one query's value for each column


class MotionTest:
    """Predicts stored frames' motion from their pictures alone, with the frame's own video left out of the store.

    The frames are from some `patterns` of the sources in `queries`, which may be the searched catalogue.
    """

    def __init__(
        self,
        searcher: Searcher,
        choices: Choices,
        by: str | None,
        queries: Catalogue,
        patterns: Sequence[str],
        progress: Progress,
    ) -> None:
        self._searcher = searcher
        self._predictor = Predictor(searcher, choices, by)
        self._queries = queries
        self._progress = progress
        self._sources = _shuffled([source for source in queries.chosen_sources(patterns) if source.moving])
        if not self._sources:
            raise FlobjectError(f"{queries.folder.uri} has no pairs with motion to test on")
        self._films = defaultdict[str, list[str]](list)  # the searched store's source ids
        for source in searcher.catalogue.sources.rows():
            self._films[_film_of(source)].append(source.source_id)
        self._asked = 0
        self._unanswered = 0

    def fields(self, count: int) -> Table:
        """Tabulate whole fields against the flow of `count` moving frames, beside zero flow and random donors."""
        sources = self._sources[:count]
        random = np.random.default_rng(0)

        def scores(source: Source) -> Scores:
            others = [flows for film, flows in self._random_flows.items() if film != _film_of(source)]
            for row in stored_frames(self._queries, source, count // len(sources), COLUMNS, moving=True):
                frame = MovingFrame(row)
                predicted = [_field_score(flow, frame.flow) for flow in self._flows(frame.picture, frame, source)]
                yield "zero flow", _field_score(np.zeros_like(frame.flow), frame.flow)
                for _ in range(_DRAWS if others else 0):
                    drawn = [others[number] for number in random.permutation(len(others))[:_FIELDS]]
                    flows = (resized(each[random.integers(len(each))], *frame.flow.shape[1::-1]) for each in drawn)
                    yield f"best of {_FIELDS} random donors", min(_field_score(flow, frame.flow) for flow in flows)
                yield "first field", predicted[0]
                yield f"best of {_FIELDS} fields", min(predicted)

        title = "against measured flow, in pixels per 1/25 s at 240 lines"
        return self._table("motion", title, ["end-point error", "cosine where it moves"], sources, scores)

    def directions(self, path: str, count: int) -> Table:
        """Tabulate the first field's cosine with the velocity of what is in the true masks at `path`.

        Each of about `count` frames is asked about as it is, and mirrored.
        """
        settings = self._searcher.settings
        videos = [source for source in self._sources if source.kind == "video"]
        masks = truth_by_source(find_truth(path, settings.source).mask_folders, videos)
        sources = [source for source in videos if source.source_id in masks][:count]
        if not sources:
            raise UsageError(f"nothing at {path} is named for a video with motion; STEM.mp4 needs STEM/00000.png")

        def scores(source: Source) -> Scores:
            for frame, mask in self._masked_frames(source, masks[source.source_id], count // len(sources)):
                truth = velocity_in(frame.flow, mask)
                if np.hypot(*truth) < _LEAST_OBJECT_SPEED:
                    continue
                plain = self._flows(frame.picture, frame, source)[0]
                mirrored = self._flows(frame.picture[:, ::-1].copy(), frame, source)[0]
                unmirrored = mirrored[:, ::-1] * np.array([-1, 1], np.float32)
                yield "always right", _direction_scores(np.array([(1, 0), (-1, 0)]), truth)
                velocities = np.array([velocity_in(flow, mask) for flow in (plain, unmirrored)])
                yield "first field", _direction_scores(velocities, truth)

        columns = ["cosine", "cosine when mirrored", "left or right correct"]
        return self._table("directions", "objects' motion against their surroundings", columns, sources, scores)

    def _table(
        self,
        name: str,
        title: str,
        columns: Sequence[str],
        sources: Sequence[Source],
        scores: Callable[[Source], Scores],
    ) -> Table:
        """Return the mean of each row's scores, in which every source has the same weight."""
        by_row = defaultdict[str, dict[str, list[Sequence[float]]]](dict)
        with self._progress.task("motion", len(sources), "sources") as advance:
            for source in sources:
                for row, values in scores(source):
                    by_row[row].setdefault(source.source_id, []).append(values)
                advance(1)
        if not by_row:
            raise FlobjectError("no stored frame has both a true mask and something that moves in it")
        rows = []
        for row, by_source in by_row.items():
            means = np.mean([np.mean(values, axis=0) for values in by_source.values()], axis=0)
            rows.append({"prediction": row, **dict(zip(columns, means.tolist(), strict=True))})
        scored = {source_id for by_source in by_row.values() for source_id in by_source}
        counts = f"{self._asked} pictures of {len(scored)} sources, {self._unanswered} of them like nothing stored"
        return Table(name, f"{title}: {counts}", rows)

    def _flows(self, picture: np.ndarray, frame: MovingFrame, source: Source) -> list[np.ndarray]:
        """Predict a picture's fields on the grid of its frame. No prediction counts as zero flow."""
        prediction = self._predictor.predict(picture, _FIELDS, [source.source_id, *self._films[_film_of(source)]])
        self._asked += 1
        self._unanswered += not prediction.fields
        flows = [on_grid(prediction.flow(number)) * frame.scale for number in range(len(prediction.fields))]
        return flows or [np.zeros_like(frame.flow)]

    @cached_property
    def _random_flows(self) -> dict[str, list[np.ndarray]]:
        """The flows of some moving frames of the searched store, by film."""
        catalogue = self._searcher.catalogue
        flows = defaultdict(list)
        for source in _shuffled([source for source in catalogue.sources.rows() if source.moving])[:_RANDOM_SOURCES]:
            for row in stored_frames(catalogue, source, _RANDOM_FRAMES, COLUMNS, moving=True):
                flows[_film_of(source)].append(MovingFrame(row).flow)
        return flows

    def _masked_frames(
        self, source: Source, masks: Mapping[int, str], count: int
    ) -> Iterator[tuple[MovingFrame, np.ndarray]]:
        """Yield up to `count` of a video's stored pairs, each with the cells of its true mask."""
        settings = self._searcher.settings
        try:
            times = TrackedVideo(self._queries, settings, source, TRACKS.empty_table()).times
        except UnavailableError as error:
            self._progress.warn(f"skipped {source.source}: {error}")
            return
        for row in stored_frames(self._queries, source, count, [*COLUMNS, "crop"]):
            number = int(np.abs(times - row["time"]).argmin())
            nearest = min(masks, key=lambda masked: abs(masked - number))
            if row["flow"] and abs(nearest - number) <= _MASK_REACH:
                frame = MovingFrame(row)
                shares = cover(Box(*row["crop"]).of(read_mask(masks[nearest], settings, (), ())[0]), frame.flow.shape)
                if shares.any():
                    yield frame, shares >= shares.max() / 2


def _film_of(source: Source) -> str:
    return video_of(source.source, source.kind == "image")


def _shuffled(sources: list[Source]) -> list[Source]:
    """Return sources in a random order that depends only on their names."""
    by_name = sorted(sources, key=lambda source: source.source)
    return [by_name[number] for number in np.random.default_rng(0).permutation(len(by_name))]


def _field_score(predicted: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """Return the mean end-point error of a flow, and the mean cosine between the two where the truth moves."""
    moves = np.linalg.norm(truth, axis=2) > _MOVING_SPEED
    cosines = np.sum(unit(predicted) * unit(truth), axis=2)
    return float(np.linalg.norm(predicted - truth, axis=2).mean()), float(cosines[moves].sum() / max(moves.sum(), 1))


def _direction_scores(velocities: np.ndarray, truth: np.ndarray) -> list[float]:
    """Return the cosine of each of (2, 2) velocities with the true one, and the share that go to its side."""
    return [*(unit(velocities) @ unit(truth)).tolist(), float(np.mean(velocities[:, 0] * truth[0] > 0))]
