"""Training a box head on pictures whose objects are known, by stochastic gradient descent on one picture at a time."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np
from scipy.special import expit

from flobject_scale.objects.box_head import (
    DILATIONS,
    FIGURE_CUES,
    OUTPUTS,
    BoxHead,
    Inputs,
    neighbourhoods,
    patch_corners,
    side_distances,
)
from flobject_scale.objects.head import Head
from flobject_scale.vision.optimisers import AdamW, Muon, affine_gradient

UNKNOWN = -1  # in a map of instances: neither an object nor background
_CHANNELS = 48
_FIRST_BIASES = (-3, 1, 1, 1, 1)  # of the outputs: few patches are on objects, and boxes are a few patches wide
_BACKGROUND_VOTE = 0.5  # so a patch goes to an object that covers a third of it
_LEAST_DISTANCE = 0.3  # patches
_CENTRE_SHARPNESS = 2.0  # of the Gaussian by which a patch's score falls from a box's middle to its sides
_USUAL_PATCHES = 12  # of an object whose patches weigh as much as the background's
_SIZE_POWER = 0.5  # a larger object's patches each weigh less, by this power of their number
_RIM_WEIGHT = 0.25  # of the box loss, that a patch has however far it is from the middle
_BOX_WEIGHT = 2.0
_HUBER_WIDTH = 0.2  # in log distance
_TOKEN_DROPOUT = 0.3
_FIGURE_DROPOUT = 0.3  # of steps, in which the head must do without the figure: that merges things that touch
_MUON_RATE = 0.02
_ADAM_RATE = 4e-3
_WEIGHT_DECAY = 0.05
_WARM_UP_STEPS = 50


class BoxExample(NamedTuple):
    """A picture's inputs, with its objects."""

    inputs: Inputs
    owners: np.ndarray  # (rows, columns): k on the kth object, 0 on the background, and `UNKNOWN` elsewhere
    boxes: np.ndarray  # (m, 4) in patches; they may include hidden parts

    @classmethod
    def of(cls, inputs: Inputs, instances: np.ndarray, boxes: np.ndarray) -> Self:
        """Make an example from a (height, width) map of instances, like `owners`, and the boxes in its pixels."""
        rows, columns = inputs.grid.shape[:2]
        patches_a_pixel = np.tile([columns / instances.shape[1], rows / instances.shape[0]], 2)
        return cls(inputs, _owners(instances, len(boxes), rows, columns), boxes * patches_a_pixel)


class _Targets(NamedTuple):
    """What the head should predict for an example, of whose patches n lie on objects."""

    weights: np.ndarray  # (patches,) in the loss; 0 where nothing is known
    positives: np.ndarray  # (n,) the flat indices of those patches
    distances: np.ndarray  # (n, 4) from each to its box's sides
    centreness: np.ndarray  # (n,) 1 for each object's most central patch

    @classmethod
    def of(cls, example: BoxExample) -> Self:
        owners = example.owners.ravel()
        positives = np.flatnonzero(owners > 0)
        numbers = owners[positives] - 1
        origins = patch_corners(*example.owners.shape).reshape(-1, 4)[positives]
        distances = side_distances(example.boxes[numbers], origins).clip(_LEAST_DISTANCE).astype(np.float32)
        offsets = (distances[:, :2] - distances[:, 2:]) / (distances[:, :2] + distances[:, 2:])  # from -1 to 1
        centreness = np.exp(-_CENTRE_SHARPNESS * np.square(offsets).sum(axis=1))
        peaks = np.zeros(len(example.boxes), np.float32)
        np.maximum.at(peaks, numbers, centreness)
        weights = (owners != UNKNOWN).astype(np.float32)
        weights[positives] = (_USUAL_PATCHES / np.bincount(numbers)[numbers]) ** _SIZE_POWER
        return cls(weights, positives, distances, centreness / peaks[numbers])

    def output_gradient(self, outputs: np.ndarray) -> np.ndarray:
        """Differentiate the loss by the head's (patches, OUTPUTS) outputs.

        A score has a cross-entropy loss, against the patch's centreness times its own box's IoU. The distances have a
        Huber loss on their logs, weighted by their share of the box's side, which approximates an IoU loss.
        """
        log_distances = outputs[self.positives, 1:]
        true = self.distances
        spans = np.tile(true[:, :2] + true[:, 2:], 2)
        predicted = np.exp(log_distances.clip(-3, 5))
        shared = _area(np.minimum(predicted, true))
        target_scores = np.zeros(len(outputs), np.float32)
        target_scores[self.positives] = self.centreness * shared / (_area(predicted) + _area(true) - shared)

        gradient = np.zeros_like(outputs)
        gradient[:, 0] = expit(outputs[:, 0]) - target_scores
        slopes = ((log_distances - np.log(true)) / _HUBER_WIDTH).clip(-1, 1)
        shares = np.sqrt(np.minimum(predicted, spans) * true) / spans
        gradient[self.positives, 1:] = _BOX_WEIGHT * slopes * shares * (self.centreness[:, None] + _RIM_WEIGHT)
        return gradient * self.weights[:, None]


def fit_box_head(examples: Sequence[BoxExample], steps: int, head: Head | None = None, seed: int = 0) -> BoxHead:
    """Train a box head for so many steps of one example each. `head` is the one that gave the examples' cues."""
    random = np.random.default_rng(seed)
    token_size = len(examples[0].inputs.mean)
    feature_count = examples[0].inputs.features().shape[2]
    box_head = _untrained(feature_count, head, random)
    optimisers = [Muon(layer, _MUON_RATE, _WEIGHT_DECAY) for layer in (box_head.first, *box_head.convolutions)]
    last_optimiser = AdamW(box_head.last, _ADAM_RATE, _WEIGHT_DECAY)
    order = np.concatenate([random.permutation(len(examples)) for _ in range(steps // len(examples) + 1)])
    for step, number in enumerate(order[:steps], 1):
        kept = np.ones(feature_count, np.float32)
        kept[:token_size] = (random.random(token_size) >= _TOKEN_DROPOUT) / (1 - _TOKEN_DROPOUT)
        kept[-FIGURE_CUES:] = random.random() >= _FIGURE_DROPOUT
        example = examples[number]
        *gradients, last_gradient = layer_gradients(box_head, example.inputs.features() * kept, example)
        pace = min(step / _WARM_UP_STEPS, 1) * (1 - step / steps)
        for optimiser, gradient in zip(optimisers, gradients, strict=True):
            optimiser.update(gradient, pace)
        last_optimiser.update(last_gradient, pace)
    return box_head


def layer_gradients(box_head: BoxHead, features: np.ndarray, example: BoxExample) -> list[np.ndarray]:
    """Return the loss's gradient for each layer, first to last, by backpropagation from an example's `features`."""
    rows, columns = features.shape[:2]
    *hidden, outputs = (layer.reshape(rows * columns, -1) for layer in box_head.activations(features))
    channels = hidden[0].shape[1]
    slope = _Targets.of(example).output_gradient(outputs)  # of the loss, by what the present layer gives
    gradients = [affine_gradient(hidden[-1], slope)]
    slope = slope @ box_head.last[:-1].T
    for number in reversed(range(len(DILATIONS))):
        active = slope * (hidden[number + 1] > hidden[number])
        # A convolution's transpose is a convolution with its nine taps reversed.
        spread = neighbourhoods(active.reshape(rows, columns, -1), DILATIONS[number]).reshape(len(active), -1)
        by_tap = (hidden[number].T @ spread).reshape(channels, 9, channels)[:, ::-1].swapaxes(0, 1)
        gradients.append(np.vstack([by_tap.reshape(-1, channels), active.sum(axis=0)]))
        taps = box_head.convolutions[number, :-1].reshape(9, channels, channels)
        slope += spread @ taps[::-1].swapaxes(1, 2).reshape(-1, channels)
    slope *= hidden[0] > 0
    gradients.append(affine_gradient(features.reshape(len(slope), -1), slope))
    return gradients[::-1]


def _untrained(feature_count: int, head: Head | None, random: np.random.Generator) -> BoxHead:
    """Return a box head with random weights, which gives every patch the same low score and small box."""
    taps = 9 * _CHANNELS
    first = random.normal(0, feature_count**-0.5, (feature_count + 1, _CHANNELS))
    convolutions = random.normal(0, 0.5 * taps**-0.5, (len(DILATIONS), taps + 1, _CHANNELS))
    last = np.vstack([np.zeros((_CHANNELS, OUTPUTS)), _FIRST_BIASES])
    return BoxHead(first.astype(np.float32), convolutions.astype(np.float32), last.astype(np.float32), head)


def _owners(instances: np.ndarray, count: int, rows: int, columns: int) -> np.ndarray:
    """Return the map of instances on the grid of patches. Each of the `count` objects gets a patch, if seen."""
    values = np.arange(UNKNOWN, count + 1)
    masks = ((instances == value).astype(np.float32) for value in values)
    covers = np.array([cv2.resize(mask, (columns, rows), interpolation=cv2.INTER_AREA).ravel() for mask in masks])
    covers[values == 0] *= _BACKGROUND_VOTE
    owners = values[covers.argmax(axis=0)]
    for number, cover in enumerate(covers[values > 0], 1):
        if cover.any() and number not in owners:
            owners[cover.argmax()] = number
    return owners.reshape(rows, columns)


def _area(distances: np.ndarray) -> np.ndarray:
    """Return the areas of boxes, from the (n, 4) distances to their sides. Those overlap by the patch's own width."""
    return (distances[:, :2] + distances[:, 2:] - 1).clip(0.05).prod(axis=1)
