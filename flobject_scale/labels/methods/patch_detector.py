"""One class's detector on patch tokens. It works from a few boxes, and adds two networks where there are many."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import cv2
import numpy as np
from scipy.special import expit, logit

from flobject_scale.labels.methods.boxes import overlaps, pooled
from flobject_scale.labels.methods.patch_labels import CELLS, from_cells, in_cells, on_unit_vectors
from flobject_scale.labels.methods.perceptron import Perceptron
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.objects.exemplar import figure_weights, peaks
from flobject_scale.vision.tokens import unit

_MANY_BOXES, _MANY_IMAGES = 40, 16  # from which the networks are trained
_RIDGE, _BEST_PATCHES, _USUAL_LEVEL = 0.01, 16, 0.45
_MOST_EXEMPLARS, _MOST_GROUND = 30, 60  # images
_ALIKE, _DOUBT = 0.6, 0.06  # the likeness from which an object is likely; and that of a step in its log odds
_SAFE_IMAGES = 1000  # among so many, the networks have met most of what they could mistake for the class
_MOST_PEAKS, _SAME_OBJECT = 8, 0.6
_SAMPLES, _HIDDEN, _EPOCHS, _LEAST_STEPS = 50_000, 192, 8, 300
_LEVELS = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8)  # of a class's map, whose regions are proposals
_LEAST_PIXELS, _MOST_PROPOSALS = 20, 100
_JITTERS, _JITTER, _MOVE = 2, 0.18, 0.2  # copies of a proposal in training; their spread; and the unit of a refinement
_JUDGE_HIDDEN, _JUDGE_STEPS = 64, 1500


class Example(NamedTuple):
    """A labelled image, as one class sees it."""

    grid: Callable[[], np.ndarray]  # its `Tokens.grid`
    mask: Callable[[], np.ndarray]  # bool
    boxes: np.ndarray  # (n, 4)
    is_typical: np.ndarray  # (n,) bool; a crowd, say, is neither a positive nor a negative


@dataclass(frozen=True)
class PatchDetector:
    likeness: np.ndarray  # (d,): a patch's product with it is about `_ALIKE` or more on an object of the class
    least_likeness: float
    mappers: Sequence[Perceptron] = ()  # each gives the log odds that the cells of a patch are of the class
    judge: Perceptron | None = None  # gives a box's log odds, and how to move its corners

    def candidates(
        self, patches: np.ndarray, shape: tuple[int, ...], objects: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return boxes and their log odds, from a picture's grid of unit vectors and its discovered objects' boxes."""
        likeness = patches @ self.likeness
        if self.judge is None:
            return self._peaks(likeness, shape, objects)
        chances = np.mean([_map(mapper, patches, shape) for mapper in self.mappers], axis=0)
        regions = _regions(chances)
        if not len(regions):
            return regions[:, :4], regions[:, 4]
        boxes = np.concatenate([regions[:, :4], objects[overlaps(objects, regions).max(axis=1) > 0.3]])
        boxes = _moved(boxes, self.judge(_described(boxes, regions, chances))[:, 1:], shape)
        odds = self.judge(_described(boxes, regions, chances))[:, 0]
        return boxes, odds + min(self._log_odds(likeness) - logit(LIKELY_SCORE), 0)

    def _peaks(
        self, likeness: np.ndarray, shape: tuple[int, ...], objects: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        found = list(islice(peaks(likeness), _MOST_PEAKS))
        boxes = np.array([box.pixels(shape[1], shape[0]) for box, _ in found], np.float32)
        for box, own in zip(boxes, overlaps(boxes, objects), strict=True):
            if own.max(initial=0) > _SAME_OBJECT:  # whose outline follows the picture's edges
                box[:] = objects[own.argmax()]
        return boxes, np.array([self._log_odds(rest) for _, rest in found])

    def _log_odds(self, likeness: np.ndarray) -> float:
        return float(logit(LIKELY_SCORE) + (_best_mean(likeness) - self.least_likeness) / _DOUBT)

    @classmethod
    def learn(cls, examples: Sequence[Example], labelled_images: int) -> Self:
        """Train on some of so many labelled images: those with the class, and others."""
        having = [each for each in examples if each.is_typical.any()]
        likeness = _likeness(
            having[:_MOST_EXEMPLARS], [each for each in examples if not len(each.boxes)][:_MOST_GROUND]
        )
        if len(having) < _MANY_IMAGES or sum(each.is_typical.sum() for each in having) < _MANY_BOXES:
            return cls(likeness, _ALIKE)
        # Each half of the images is mapped by the other's network, so that the judge meets maps as they will be.
        random, ordered = np.random.default_rng(0), sorted(examples, key=lambda each: not len(each.boxes))
        mappers = [_mapper(ordered[half::2], random) for half in (0, 1)]
        trust = np.log(labelled_images / _MANY_IMAGES) / np.log(_SAFE_IMAGES / _MANY_IMAGES)
        return cls(likeness, _ALIKE * max(1 - trust, 0), mappers, _judge(ordered, mappers, random))

    def arrays(self) -> dict[str, np.ndarray]:
        networks = enumerate([*self.mappers, self.judge] if self.judge else [])
        layers = {f"{name} {n}": layer for n, network in networks for name, layer in network._asdict().items()}
        return {"likeness": self.likeness, "least likeness": np.array(self.least_likeness), **layers}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        networks = [Perceptron(arrays[f"first {n}"], arrays[f"second {n}"]) for n in range(len(arrays) // 2 - 1)]
        return cls(
            arrays["likeness"], float(arrays["least likeness"]), networks[:-1], networks[-1] if networks else None
        )


def _likeness(having: Sequence[Example], others: Sequence[Example]) -> np.ndarray:
    """Return the objects' mean patch, whitened by all other patches.

    It has no bias, so what is unlike both scores nothing: a handful of pictures cannot show all that the class is not.
    It is scaled by how each image scores when it is left out, as the objects of some classes are more alike.
    """
    means, insides, scatter, count = [], [], 0, 1
    for example in (*having, *others):
        grid = example.grid()
        patches = unit(grid).reshape(-1, grid.shape[2])
        cover = in_cells(example.mask().astype(np.float32), grid.shape, 1, cv2.INTER_AREA)[:, 0]
        ground = patches[cover == 0]
        scatter, count = scatter + ground.T @ ground, count + len(ground)
        if len(example.boxes) and cover.any():
            weights = figure_weights(patches, cover)
            means.append(weights @ patches / weights.sum())
            insides.append(patches[cover > 0])
    if not means:  # other objects are painted over all of it
        return np.zeros(patches.shape[1], np.float32)
    whitened = np.linalg.solve(scatter / count + _RIDGE * np.eye(len(means[0])), np.transpose(means)).T
    total = whitened.sum(axis=0)
    levels = [_best_mean(inside @ unit(total - own)) for inside, own in zip(insides, whitened, strict=True)]
    return unit(total) / np.float32(max(float(np.mean(levels)) if len(means) > 1 else _USUAL_LEVEL, 0.25) ** 0.5)


def _mapper(examples: Sequence[Example], random: np.random.Generator) -> Perceptron:
    """Train on as many patches on or beside objects as away from them."""
    each, inputs, targets = _SAMPLES // len(examples) // 2, [], []
    for example in examples:
        grid = example.grid()
        cells = in_cells(example.mask().astype(np.float32), grid.shape, CELLS, cv2.INTER_AREA)
        is_near = cv2.dilate(cells.any(axis=1).reshape(grid.shape[:2]).view(np.uint8), None).ravel() > 0
        rows = np.concatenate([random.permutation(np.flatnonzero(side))[:each] for side in (is_near, ~is_near)])
        inputs.append(grid.reshape(len(cells), -1)[rows])
        targets.append(cells[rows])
    points, truth = np.concatenate(inputs), np.concatenate(targets)
    steps, shape = max(_EPOCHS * len(points) // 256, _LEAST_STEPS), (_HIDDEN, CELLS**2)
    return on_unit_vectors(Perceptron.learn(points, lambda rows, odds: expit(odds) - truth[rows], shape, steps, random))


def _judge(
    examples: Sequence[Example], mappers: Sequence[Perceptron], random: np.random.Generator
) -> Perceptron | None:
    inputs, targets = [], []
    for number, example in enumerate(examples):
        shape = example.mask().shape
        regions = _regions(chances := _map(mappers[1 - number % 2], unit(example.grid()), shape))
        copies = regions[:, :4].repeat(_JITTERS, axis=0)
        boxes = np.concatenate([regions[:, :4], _moved(copies, random.normal(0, _JITTER / _MOVE, copies.shape), shape)])
        overlap = overlaps(boxes, true := np.vstack([example.boxes, (0, 0, 1, 1)]))
        best, nearest = overlap.max(axis=1), overlap.argmax(axis=1)
        counts = (best < 0.3) | np.append(example.is_typical, True)[nearest]
        moves = (_corners(true[nearest]) - _corners(boxes)) / np.tile(boxes[:, 2:], 2) / _MOVE
        inputs.append(_described(boxes, regions, chances)[counts])
        targets.append(np.column_stack([((best - 0.3) / 0.4).clip(0, 1), moves])[counts])
    points, truth = np.concatenate(inputs), np.concatenate(targets, dtype=np.float32)
    if not (truth[:, 0] > 0.5).any():
        return None

    def gradient(rows: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        own = truth[rows]
        misplacements = 0.3 * (outputs[:, 1:] - own[:, 1:]).clip(-1, 1) * (own[:, :1] > 0)
        return np.hstack([expit(outputs[:, :1]) - own[:, :1], misplacements])

    mean, spread = points.mean(axis=0), points.std(axis=0) + 0.05
    network = Perceptron.learn(
        (points - mean) / spread, gradient, (_JUDGE_HIDDEN, 5), _JUDGE_STEPS, random, dropout=0.05
    )
    return network.taking(mean, spread)


def _map(mapper: Perceptron, patches: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(from_cells(expit(mapper(patches.reshape(-1, patches.shape[2]))), patches.shape), shape[1::-1])


def _regions(chances: np.ndarray) -> np.ndarray:
    """Return the strongest connected regions above each level, as rows of a box and its level's number."""
    rows = [np.empty((0, 6))]
    for number, level in enumerate(level for level in _LEVELS if level < chances.max()):
        _, labels, stats, _ = cv2.connectedComponentsWithStats((chances > level).view(np.uint8))
        areas = stats[1:, cv2.CC_STAT_AREA]
        strengths = np.bincount(labels.ravel(), chances.ravel())[1:] / areas**0.8
        rows.append(np.column_stack([stats[1:, :4], np.full(len(areas), number), strengths])[areas > _LEAST_PIXELS])
    every = np.concatenate(rows, dtype=np.float32)
    return every[np.argsort(-every[:, 5])[:_MOST_PROPOSALS], :5]


def _described(boxes: np.ndarray, regions: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Return what the judge sees of each box: the map in and around it, how well it fits each level, and its size."""
    overlap = overlaps(boxes, regions)
    fits = [overlap[:, regions[:, 4] == number].max(axis=1, initial=0) for number in range(len(_LEVELS))]
    return np.column_stack([pooled(chances, boxes), *fits, np.log(boxes[:, 2:])]).astype(np.float32)


def _moved(boxes: np.ndarray, moves: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    corners = _corners(boxes) + _MOVE * moves.clip(-2, 2) * np.tile(boxes[:, 2:], 2)
    near, far = corners[:, :2].clip(0, np.subtract(shape[1::-1], 2)), corners[:, 2:].clip(0, shape[1::-1])
    return np.hstack([near, (far - near).clip(2)]).astype(np.float32)


def _corners(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def _best_mean(values: np.ndarray) -> float:
    return float(np.sort(values, axis=None)[-_BEST_PATCHES:].mean())
