"""Many weighted guesses at how a picture moves, and the few that stand for them best.

A guess is a vector of coefficients: four for the camera, one for each like scene's own flow, and three for each object.
Its flow is linear in them, so a weighted mean of guesses is a guess too.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from flobject_scale.motion.camera import MIRRORED, is_at_rest
from flobject_scale.motion.scenes import Scenes
from flobject_scale.motion.voting import Vote
from flobject_scale.search.searcher import Hit

_SCENE_SHARE = 0.4  # of the weight, for guesses in which the camera does as in a like scene
_FOLLOWING_SHARE = 0.2  # of the rest, for those in which it follows an object whatever its donor's camera did
_FOLLOWED = 0.9  # of the object's velocity
_FORWARD_SHARE = 0.5  # of all, for travel along a street, if the picture surely shows one
_FORWARD_SPEEDS = (1.5, 2.5, 4, 6)  # from a walk to a drive through town
_DRAWS = 400
_SPEED_SPREAD = 0.5  # the deviation of the log of a drawn guess's speed
_TILT_SPREAD = 0.15  # the deviation of the tilt that it gains, as a share of its pan
_FAST = 8  # a faster pan is slowed to the geometric mean of this and its speed, since few videos have one
_ERROR_POWER = 0.8  # below 1, so that no field is spent on a rare and wild guess
_SWAPS = 2
_REFINEMENTS = 4
_NOISE = 0.2  # the end-point error within which guesses count as equal, at 240 lines
_LEAST_DIFFERENCE = 0.01


class Guess(NamedTuple):
    weight: float
    camera: np.ndarray  # (4,)
    scene: np.ndarray  # (m,)
    objects: np.ndarray  # (n, 3)
    donor: Hit

    def coefficients(self) -> np.ndarray:
        return np.concatenate([self.camera, self.scene, self.objects.ravel()])

    def with_coefficients(self, coefficients: np.ndarray) -> "Guess":
        camera, scene, objects = np.split(coefficients, np.cumsum([len(self.camera), len(self.scene)]))
        return self._replace(camera=camera, scene=scene, objects=objects.reshape(-1, 3))


def all_guesses(scenes: Scenes, votes: Sequence[Vote], leads: np.ndarray, street: float) -> Iterator[Guess]:
    """Yield a guess for each like scene and each donor, both plain and mirrored, and some for a camera that travels.

    Args:
        scenes: the picture's neighbours.
        votes: one for each of its objects that has donors.
        leads: each of those objects' chance of being the one that a camera attends to.
        street: from 0 to 1, how surely the picture looks along a street.
    """
    viewed = len(scenes.flows)
    usual = Guess(
        weight=0,
        camera=np.zeros(4),
        scene=scenes.weights[:viewed] / scenes.weights[:viewed].sum(),
        objects=np.reshape([vote.usual_motion() for vote in votes], (-1, 3)),
        donor=scenes.hits[0],
    )
    forward_share = _FORWARD_SHARE * street
    scene_share = (1 - forward_share) * (_SCENE_SHARE if votes else 1)
    for speed in _FORWARD_SPEEDS:
        yield usual._replace(weight=forward_share / len(_FORWARD_SPEEDS), camera=np.array([0, 0, speed, 0]))
    yield from _from_scenes(usual._replace(weight=scene_share), scenes)
    for position, (vote, lead) in enumerate(zip(votes, leads, strict=True)):
        yield from _from_donors(usual._replace(weight=lead * (1 - forward_share - scene_share)), position, vote)


def _from_scenes(usual: Guess, scenes: Scenes) -> Iterator[Guess]:
    """Divide a guess's weight among guesses with the camera and the own motion of each like scene."""
    for number, (hit, weight, camera) in enumerate(zip(scenes.hits, scenes.weights, scenes.cameras, strict=True)):
        guess = usual._replace(donor=hit)
        if number < len(usual.scene):
            guess = guess._replace(scene=np.eye(len(usual.scene))[number])
        chance = scenes.unmirrored[number]
        yield guess._replace(weight=usual.weight * weight * chance, camera=camera)
        yield guess._replace(weight=usual.weight * weight * (1 - chance), camera=camera * MIRRORED)


def _from_donors(usual: Guess, position: int, vote: Vote) -> Iterator[Guess]:
    """Divide a guess's weight among guesses in which the object at that position does as each of its donors did."""
    for donor, weight, motion, camera in zip(vote.donors, vote.weights, vote.motions, vote.cameras, strict=True):
        for is_rightward, chance in ((True, vote.rightward), (False, 1 - vote.rightward)):
            objects = usual.objects.copy()
            objects[position] = motion if is_rightward else motion * (-1, 1, 1)
            guess = usual._replace(objects=objects, donor=donor.hit.plain())
            share = usual.weight * weight * chance
            own_camera = camera if is_rightward else camera * MIRRORED
            following = np.array([*(-_FOLLOWED * objects[position, :2]), 0, 0])
            yield guess._replace(weight=share * (1 - _FOLLOWING_SHARE), camera=own_camera)
            yield guess._replace(weight=share * _FOLLOWING_SHARE, camera=following)


def representatives(guesses: Sequence[Guess], patterns: np.ndarray, k: int) -> list[Guess]:
    """Return up to k distinct guesses, such that a guess drawn by its weight is as near as can be to one of them.

    This is k-medians under end-point error. `patterns` is (coefficients, cells, 2): the flow of a unit of each. A
    result has the share of the weight that is nearest to it, and the donor that gave most of that. The heaviest comes
    first.
    """
    guesses, points = _drawn(guesses)
    centres = points[_medoids(_errors(points, points, patterns), k)]
    for _ in range(_REFINEMENTS):  # Weiszfeld's iteration
        errors = _errors(points, centres, patterns)
        is_nearest = errors.argmin(axis=1)[:, None] == np.arange(len(centres))
        pulls = is_nearest * (errors + _NOISE) ** (_ERROR_POWER - 2)
        is_used = is_nearest.any(axis=0)
        centres[is_used] = pulls.T[is_used] @ points / pulls.sum(axis=0)[is_used, None]
    centres[is_at_rest(centres[:, :4]), :4] = 0
    # Two may have come together, and the earlier then takes the other's share.
    is_distinct = ~np.tril(_errors(centres, centres, patterns) < _LEAST_DIFFERENCE, -1).any(axis=1)
    centres = centres[is_distinct]
    nearest = _errors(points, centres, patterns).argmin(axis=1)
    results = []
    for number in np.unique(nearest):
        members = list(compress(guesses, nearest == number))
        [(donor, _)] = Counter(guess.donor for guess in members).most_common(1)
        centre = members[0].with_coefficients(centres[number])
        results.append(centre._replace(weight=len(members) / len(guesses), donor=donor))
    return sorted(results, key=lambda guess: -guess.weight)


def _drawn(guesses: Sequence[Guess]) -> tuple[list[Guess], np.ndarray]:
    """Draw guesses by their weights, and return them with their (draws, coefficients), each varied a little.

    A store has few like videos, whose exact speeds would otherwise count for too much. The draws are seeded.
    """
    random = np.random.default_rng(0)
    totals = np.cumsum([guess.weight for guess in guesses])
    drawn = [guesses[number] for number in np.searchsorted(totals, (np.arange(_DRAWS) + 0.5) / _DRAWS * totals[-1])]
    points = np.array([guess.coefficients() for guess in drawn])
    points /= np.maximum(np.hypot(points[:, :1], points[:, 1:2]) / _FAST, 1) ** 0.5
    points *= random.lognormal(0, _SPEED_SPREAD, (_DRAWS, 1))
    points[:, 1] += points[:, 0] * random.normal(0, _TILT_SPREAD, _DRAWS)
    points[1::2, 1] *= -1  # a picture hardly shows whether its camera tilts up or down
    return drawn, points


def _errors(first: np.ndarray, second: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """Return the mean end-point error between each of (n, coefficients) guesses and each of m others, as (n, m)."""
    total = np.zeros((len(first), len(second)))
    for cell in patterns.transpose(1, 0, 2):
        total += cdist(first @ cell, second @ cell)
    return total / patterns.shape[1]


def _medoids(errors: np.ndarray, k: int) -> list[int]:
    """Choose up to k distinct points, given (n, n) errors between all: greedily, and then by swapping each in turn."""
    costs = errors**_ERROR_POWER

    def best_beside(others: list[int]) -> int | None:
        """Return the point that lowers the expected cost most, or None if all are too like the others."""
        expected = np.minimum(costs, costs[:, others].min(axis=1, keepdims=True, initial=np.inf)).mean(axis=0)
        expected[(errors[others] < _LEAST_DIFFERENCE).any(axis=0)] = np.inf
        return int(expected.argmin()) if np.isfinite(expected.min()) else None

    chosen: list[int] = []
    while len(chosen) < k and (point := best_beside(chosen)) is not None:
        chosen.append(point)
    for _ in range(_SWAPS * len(chosen)):
        point = best_beside(chosen[1:])
        assert point is not None  # the first is distinct from the others
        chosen = [*chosen[1:], point]
    return chosen
