"""One class's detector on patch tokens.

With few boxes it is an exemplar LDA: one template, whose peaks in a picture are the detections. With many, it is a box
head, as `analyze` has. Boxes are (x, y, width, height) in pixels, and `shape` is always the picture's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

import cv2
import numpy as np
from scipy.special import logit

from flobject_scale.labels.methods.boxes import nms
from flobject_scale.labels.methods.class_examples import ClassExample, Encode, box_examples
from flobject_scale.labels.methods.close_ups import looked_closer
from flobject_scale.labels.methods.patch_labels import in_cells
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.objects.box_head import BoxHead
from flobject_scale.objects.box_learning import fit_box_head
from flobject_scale.objects.exemplar import figure_weights, peaks
from flobject_scale.vision.boxes import overlaps
from flobject_scale.vision.tokens import Tokens, unit

# A box head is trained for a class that has this many boxes, in this many images.
_MANY_BOXES = 40
_MANY_IMAGES = 16

# The exemplar LDA.
_RIDGE = 0.01
_BEST_PATCHES = 16  # a picture's similarity is the mean of its best few patches'
_USUAL_LEVEL = 0.45  # the held-out similarity that is assumed where there is only one exemplar
_LEAST_LEVEL = 0.25  # a lower one is raised to this
_MOST_EXEMPLARS = 30  # images with the class
_MOST_BACKGROUNDS = 60  # images without it
_LIKELY_SIMILARITY = 0.6  # from which an object is likely
_SIMILARITY_STEP = 0.06  # adds 1 to the log odds
_SAFE_IMAGES = 1000  # among so many, a box head has met most of what it could mistake for the class
_MOST_PEAKS = 8
_SAME_OBJECT = 0.6  # IoU
_PEAK_NMS_IOU = 0.3

# The box head.
_EPOCHS = 35
_MOST_STEPS = 2500
_MOST_SCORE = 0.999


@dataclass(frozen=True)
class PatchDetector:
    template: np.ndarray  # (d,): a patch's product with it is about `_LIKELY_SIMILARITY` or more on an object
    min_similarity: float  # below it, an object is unlikely
    box_head: BoxHead | None = None  # for a class with many boxes

    def detect(
        self, picture: np.ndarray, tokens: Tokens, objects: np.ndarray, encode: Encode
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, 4) boxes of the class in a picture, and their (n,) log odds.

        `objects` has the (m, 4) boxes of the picture's discovered objects, which only a class with no box head uses.
        One with a box head uses `encode` for close-ups.
        """
        similarity = tokens.patches() @ self.template
        if self.box_head is None:
            kept = nms(*self._peak_boxes(similarity, picture.shape, objects), _MOST_PEAKS, _PEAK_NMS_IOU)
            return np.array([box for box, _ in kept]), np.array([odds for _, odds in kept])
        find = self.box_head.boxes
        boxes, scores = looked_closer(
            picture, *find(tokens, picture.shape), lambda close_up: find(encode([close_up])[0], close_up.shape)
        )
        # The template can only lower the scores, in a picture where nothing resembles the class.
        penalty = min(self._log_odds(similarity) - logit(LIKELY_SCORE), 0)
        return boxes, logit(scores.clip(0, _MOST_SCORE)) + penalty

    def _peak_boxes(
        self, similarity: np.ndarray, shape: tuple[int, ...], objects: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (n, 4) boxes in pixels, and their (n,) log odds, for the peaks of the similarity to the template.

        `similarity` is (rows, columns), `shape` is the picture's, and `objects` has the (m, 4) boxes of its discovered
        objects. A peak that overlaps such an object enough takes its box, which follows the picture's edges better.
        """
        height, width = shape[:2]
        peak_boxes = []
        log_odds = []
        for box, without_stronger_peaks in islice(peaks(similarity), _MOST_PEAKS):
            peak_boxes.append(box.pixels(width, height))
            log_odds.append(self._log_odds(without_stronger_peaks))
        boxes = np.array(peak_boxes, np.float32)
        for number, ious in enumerate(overlaps(boxes, objects)):
            if ious.max(initial=0) > _SAME_OBJECT:
                boxes[number] = objects[ious.argmax()]
        return boxes, np.array(log_odds)

    def _log_odds(self, similarity: np.ndarray) -> float:
        """Return the log odds that the class is present, from its patches' similarity to the template."""
        return float(logit(LIKELY_SCORE) + (_mean_of_best(similarity) - self.min_similarity) / _SIMILARITY_STEP)

    @classmethod
    def learn(cls, examples: Sequence[ClassExample], labelled_images: int, encode: Encode) -> Self:
        """Train on images with and without the class. `labelled_images` is the size of the set they were drawn from.

        Every class gets a template. Only one with many boxes also gets a box head, for which `encode` is used.
        """
        positives = [example for example in examples if example.is_typical.any()]
        negatives = [example for example in examples if not len(example.boxes)]
        template = _exemplar_lda(positives[:_MOST_EXEMPLARS], negatives[:_MOST_BACKGROUNDS])
        if len(positives) < _MANY_IMAGES or sum(example.is_typical.sum() for example in positives) < _MANY_BOXES:
            return cls(template, _LIKELY_SIMILARITY)
        box_head = fit_box_head(box_examples(examples, encode), min(_EPOCHS * len(examples), _MOST_STEPS))
        # The more images the box head has met, the less the template may overrule it.
        trust = np.log(labelled_images / _MANY_IMAGES) / np.log(_SAFE_IMAGES / _MANY_IMAGES)
        return cls(template, _LIKELY_SIMILARITY * max(1 - trust, 0), box_head)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays of a detector file, by their stored names."""
        arrays = {"likeness": self.template, "least likeness": np.array(self.min_similarity)}
        return arrays | self.box_head.arrays() if self.box_head else arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Read what `arrays` wrote. Of an earlier release's file, only the template serves until it is replaced."""
        box_head = BoxHead.from_arrays(arrays)
        return cls(arrays["likeness"], float(arrays["least likeness"]) if box_head else _LIKELY_SIMILARITY, box_head)


def _exemplar_lda(positives: Sequence[ClassExample], negatives: Sequence[ClassExample]) -> np.ndarray:
    """Return a class's (d,) template by linear discriminant analysis: its mean patch, whitened by the background.

    No background mean is subtracted, so a patch that is unlike both scores about 0: a few pictures cannot show all that
    the class is not. The template is scaled by how well each image matches the template of the others, since the
    objects of some classes are more alike than those of others.
    """
    object_means = []
    object_patches = []
    scatter = 0
    background_count = 1
    for example in (*positives, *negatives):
        grid = example.tokens().grid
        patches = unit(grid).reshape(-1, grid.shape[2])
        cover = in_cells(example.mask().astype(np.float32), grid.shape, 1, cv2.INTER_AREA)[:, 0]
        background = patches[cover == 0]
        scatter = scatter + background.T @ background
        background_count += len(background)
        if len(example.boxes) and cover.any():
            weights = figure_weights(patches, cover)
            object_means.append(weights @ patches / weights.sum())
            object_patches.append(patches[cover > 0])
    if not object_means:  # other objects are painted over all of it
        return np.zeros(patches.shape[1], np.float32)
    whitened = np.linalg.solve(
        scatter / background_count + _RIDGE * np.eye(len(object_means[0])), np.transpose(object_means)
    ).T
    total = whitened.sum(axis=0)
    held_out = [
        _mean_of_best(inside @ unit(total - left_out))
        for inside, left_out in zip(object_patches, whitened, strict=True)
    ]
    usual_similarity = float(np.mean(held_out)) if len(object_means) > 1 else _USUAL_LEVEL
    return unit(total) / np.float32(max(usual_similarity, _LEAST_LEVEL) ** 0.5)


def _mean_of_best(values: np.ndarray) -> float:
    """Return the mean of the `_BEST_PATCHES` highest values."""
    return float(np.sort(values, axis=None)[-_BEST_PATCHES:].mean())
