"""Predict the motion of a still picture.

With learned features, the steps are: find its objects; find like `scenes`, and `donors` that are like the objects; let
those vote on each object (`voting`); and reduce the many `guesses` that follow to a few fields. With classic features,
each of its aligned `neighbours` gives one field, as in the paper.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from flobject_scale.arguments import require_at_least
from flobject_scale.encoders.builtin import Learned, model_file
from flobject_scale.errors import FlobjectError
from flobject_scale.media.framing import Query, as_scene, read_picture
from flobject_scale.motion.camera import camera_move, camera_patterns, vanishing_point
from flobject_scale.motion.donors import find_donors
from flobject_scale.motion.films import frames_like_picture, two_a_video
from flobject_scale.motion.frames import to_nominal
from flobject_scale.motion.guesses import Guess, all_guesses, representatives
from flobject_scale.motion.neighbours import transferred_fields
from flobject_scale.motion.prediction import Field, ObjectMotion, Prediction
from flobject_scale.motion.scenes import Scenes, like_scenes
from flobject_scale.motion.views import BothWays, window_around
from flobject_scale.motion.voting import Vote, least_likeness, vote_on
from flobject_scale.names import SHORTLIST
from flobject_scale.objects.analyzer import stored_analyzer
from flobject_scale.objects.embedding import cover
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Hit, Searcher, by_video
from flobject_scale.settings import Choices
from flobject_scale.vision import CELL
from flobject_scale.vision.picture import Box, resized

_SCENES = 32
_SEARCHED_OBJECTS = 3  # the best, for which donors are sought. The others share those
_SCENE_DONORS = 8  # the nearest scenes, whose moving things are donors too
_LEAST_SCENE_SCORE = 0.5  # of the nearest scene by learned features, which is a cosine of 0.5
_COMPARED_CELLS = 80  # on which guesses are compared
_NOTHING_ALIKE = "nothing that moves in this store is like the picture or its objects; add videos of such things"
_NO_LIKE_SCENE = "no scene in this store is like the picture, and finding its objects needs `flobject train`"


class Predictor:
    """Predicts motion from one commit of a store. `by` names the index that finds like scenes."""

    def __init__(self, searcher: Searcher, choices: Choices, by: str | None = None) -> None:
        self._searcher = searcher
        self._by = by or searcher.default_by
        features = searcher.settings.features
        self._has_tokens = features.feature_set.has_tokens and searcher.default_by == Learned.name
        self._analyzer = stored_analyzer(searcher.catalogue, choices) if model_file(searcher.state, features) else None
        is_comparable = self._analyzer and self._analyzer.settings.features.weights == features.weights
        self._head = self._analyzer.head if self._analyzer and is_comparable else None

    def predict(self, image: Query, k: int, without: Collection[str] = ()) -> Prediction:
        """Return up to k ways in which an image may move. `without` has the ids of sources to leave out."""
        require_at_least(1, k=k)
        settings = self._searcher.settings
        whole = read_picture(image, settings)
        picture, framing = as_scene(whole, image, settings)
        allowed = FrameFilter(without=without)
        still = Prediction(whole, framing, [], np.zeros(whole.shape[:2], np.uint16), [], analyzer=self._analyzer)
        if self._analyzer:
            analysis = self._analyzer.analyze(whole)
            still = replace(still, objects=analysis.objects, instances=analysis.instances)
        count, grouping = (_SCENES, two_a_video) if self._has_tokens else (max(k, SHORTLIST), by_video)
        hits = frames_like_picture(self._searcher, picture, count, self._by, allowed, grouping)
        if not hits:
            videos = "other video" if without else "video"
            raise FlobjectError(f"this store has no {videos} with motion to carry over; add some with `flobject run`")
        if not self._has_tokens:
            return replace(still, fields=transferred_fields(self._searcher, still, picture, hits, k))

        scenes = like_scenes(self._searcher, picture, hits, self._head)
        votes = self._votes(still, scenes, allowed)
        if not votes and not self._has_like_scene(picture, hits, allowed):
            return replace(still, reason=_NOTHING_ALIKE if self._analyzer else _NO_LIKE_SCENE)
        return replace(still, fields=_fields(still, picture, scenes, votes, k))

    def _votes(self, still: Prediction, scenes: Scenes, allowed: FrameFilter) -> dict[int, Vote]:
        """Return the donors' vote on each object that some of them are like, by its position among the objects."""
        if not still.objects:
            return {}
        scale = to_nominal(still.framing.box.of(still.image).shape)
        views = []
        sizes = []
        for position, region in enumerate(still.objects):
            window = window_around(Box.from_pixels(region.box, *still.instances.shape[::-1]), still.image.shape)
            mask = window.of(still.instances) == position + 1
            views.append(BothWays.of(window.of(still.image), self._searcher.settings, mask))
            sizes.append(scale * np.sqrt(mask.sum()))
        searched = [both.plain for both in views[:_SEARCHED_OBJECTS]]
        donors = find_donors(self._searcher, searched, scenes.hits[:_SCENE_DONORS], self._head, allowed)
        moving_frames = self._searcher.catalogue.total("moving")
        votes = (
            vote_on(both, size, donors, scenes, least_likeness(region.score, moving_frames))
            for both, size, region in zip(views, sizes, still.objects, strict=True)
        )
        return {position: vote for position, vote in enumerate(votes) if vote}

    def _has_like_scene(self, picture: np.ndarray, hits: Sequence[Hit], allowed: FrameFilter) -> bool:
        """Tell whether a moving frame is like the picture. `hits` are its nearest in the chosen index."""
        if self._by != Learned.name:  # the threshold is for that index
            hits = frames_like_picture(self._searcher, picture, 1, Learned.name, allowed)
        return bool(hits) and hits[0].score >= _LEAST_SCENE_SCORE


def _fields(still: Prediction, picture: np.ndarray, scenes: Scenes, votes: dict[int, Vote], k: int) -> list[Field]:
    """Return the k fields that best stand for all guesses at the motion of a still, which has that working picture."""
    grid_shape = (len(picture) // CELL, picture.shape[1] // CELL)
    instances = still.working_instances(picture.shape)
    covers = [cover(instances == position + 1, grid_shape) for position in votes]
    street = vanishing_point(picture)
    camera = camera_patterns(grid_shape, street.position)
    scene = scenes.flows * (1 - cover(instances > 0, grid_shape))[..., None]
    patterns = np.concatenate([camera, scene, *map(_object_patterns, covers)])

    leads = np.array([still.objects[position].score * each.sum() for position, each in zip(votes, covers, strict=True)])
    leads = (leads + 1e-6) / np.sum(leads + 1e-6)
    guesses = list(all_guesses(scenes, list(votes.values()), leads, street.confidence))
    scale = 1 / to_nominal(still.framing.box.of(still.image).shape)

    def field_of(guess: Guess) -> Field:
        motions: list[ObjectMotion | None] = [None] * len(still.objects)
        for (position, vote), motion in zip(votes.items(), guess.objects, strict=True):
            motions[position] = vote.credited(motion, scale)
        return Field(
            likelihood=guess.weight,
            objects=motions,
            camera_move=camera_move(guess.camera, guess.objects[:, :2]),
            camera=np.tensordot(scale * guess.camera, camera, 1).astype(np.float32),
            scene=np.tensordot(scale * guess.scene, scene, 1).astype(np.float32),
            donor=guess.donor,
        )

    return list(map(field_of, representatives(guesses, _coarse(patterns), k)))


def _object_patterns(shares: np.ndarray) -> np.ndarray:
    """Return the (3, rows, columns, 2) flows of an object that covers those shares of cells, for a unit of its motions.

    Growth moves it too little to tell guesses apart, and so has no flow here.
    """
    return shares[None, ..., None] * np.eye(3, 2, dtype=np.float32)[:, None, None]


def _coarse(patterns: np.ndarray) -> np.ndarray:
    """Shrink (n, rows, columns, 2) flows to (n, cells, 2), with about `_COMPARED_CELLS`."""
    _, rows, columns, _ = patterns.shape
    scale = min(np.sqrt(_COMPARED_CELLS / (rows * columns)), 1)
    size = max(round(columns * scale), 1), max(round(rows * scale), 1)
    return np.array([resized(pattern, *size).reshape(-1, 2) for pattern in patterns])
