"""Training a box head on pictures whose objects are known, by stochastic gradient descent on one picture at a time."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit

from flobject_scale.objects.box_head import BoxHead, suppressed
from flobject_scale.objects.box_network import (
    DILATIONS,
    FIGURE_CUES,
    OUTPUTS,
    BoxNetwork,
    Inputs,
    neighbourhoods,
    patch_corners,
    side_distances,
)
from flobject_scale.objects.head import Head
from flobject_scale.objects.mask_branch import mask_features
from flobject_scale.vision.boxes import overlaps
from flobject_scale.vision.optimisers import AdamW, Muon, affine_gradient
from flobject_scale.vision.perceptron import Perceptron

UNKNOWN = -1  # in a map of instances: neither an object nor background
_CHANNELS = 48
_FIRST_BIASES = (-3, 1, 1, 1, 1)  # of the outputs: few patches are on objects, and boxes are a few patches wide
_BACKGROUND_VOTE = 0.5  # so a patch goes to an object that covers a third of it
_LEAST_DISTANCE = 0.3  # patches
_CENTRE_SHARPNESS = 1.5  # of the Gaussian by which a patch's score falls from a box's middle to its sides
_USUAL_PATCHES = 12  # of an object whose patches weigh as much as the background's
_SIZE_POWER = 0.5  # a larger object's patches each weigh less, by this power of their number
_RIM_WEIGHT = 0.25  # of the box loss, that a patch has however far it is from the middle
_BOX_WEIGHT = 2.0
_HUBER_WIDTH = 0.2  # in log distance
_TOKEN_DROPOUT = 0.2
_FIGURE_DROPOUT = 0.5  # of steps, in which the head must do without the figure: that merges things that touch
_MUON_RATE = 0.03
_ADAM_RATE = 4e-3
_WEIGHT_DECAY = 0.05
_WARM_UP_STEPS = 50
_ZOOM_CHANCE = 0.3
_LOG_ZOOMS = (-0.3, 0.7)
_LEAST_ZOOMED_SIDE = 2.5  # patches; repeating or skipping one would misplace a narrower object
_WINDOW = (20, 28)  # the most rows and columns that a step looks at

# The mask branch.
_HELD_OUT_ONE_IN = 4  # examples
_MOST_HELD_OUT = 128
_HELD_OUT_STEPS = 0.6  # the share of the steps that do without them
_LEAST_SCORE = 0.15  # of a box that it learns from,
_LEAST_IOU = 0.25  # and the least overlap with a true box
_LEAST_PICTURES = 10  # with such boxes
_JITTER = 0.15  # of a box's side
_PATCHES_A_BOX = 80
_MASK_HIDDEN = 32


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

    def augmented(self, random: np.random.Generator) -> Self:
        """Return a random window of the example, at times zoomed by repeating or skipping patches."""
        zoom = np.exp(random.uniform(*_LOG_ZOOMS)) if random.random() < _ZOOM_CHANCE else 1.0
        whole = np.ceil(zoom * np.array(self.owners.shape) - 0.5).astype(int)  # rows and columns
        size = np.minimum(whole, _WINDOW)
        start = random.integers(whole - size + 1)
        rows, columns = (
            ((first + np.arange(count) + 0.5) / zoom).astype(int) for first, count in zip(start, size, strict=True)
        )
        near = (zoom * self.boxes[:, :2] - start[::-1]).clip(0, size[::-1])
        far = (zoom * (self.boxes[:, :2] + self.boxes[:, 2:]) - start[::-1]).clip(0, size[::-1])
        owners = self.owners[np.ix_(rows, columns)]
        if zoom != 1:
            is_narrow = np.append(False, self.boxes[:, 2:].min(axis=1) < _LEAST_ZOOMED_SIDE)
            owners[is_narrow[owners.clip(0)]] = UNKNOWN
        inputs = self.inputs.resampled(rows, columns, zoom)
        return type(self)(inputs, owners, np.hstack([near, far - near]))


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
    """Train a box head for so many steps of one example each. `head` is the one that gave the examples' cues.

    Some examples are held out at first, so that the mask branch learns from boxes like those of unseen pictures.
    """
    random = np.random.default_rng(seed)
    descent = _Descent(examples[0].inputs, steps, random)
    order = random.permutation(len(examples))
    held_out, others = np.split(order, [min(len(order) // _HELD_OUT_ONE_IN, _MOST_HELD_OUT)])
    descent.run([examples[number] for number in others], round(_HELD_OUT_STEPS * steps))
    mask_branch = _fit_mask_branch(descent.network, [examples[number] for number in held_out], steps, random)
    descent.run(examples, steps)
    return BoxHead(descent.network, mask_branch, head)


class _Descent:
    """Trains a new network, with a learning rate that falls to zero over `steps`."""

    def __init__(self, inputs: Inputs, steps: int, random: np.random.Generator) -> None:
        self.network = _untrained(inputs, random)
        self._steps = steps
        self._steps_done = 0
        self._random = random
        hidden_layers = (self.network.first, *self.network.convolutions)
        self._optimisers: list[Muon | AdamW] = [Muon(layer, _MUON_RATE, _WEIGHT_DECAY) for layer in hidden_layers]
        self._optimisers.append(AdamW(self.network.last, _ADAM_RATE, _WEIGHT_DECAY))

    def run(self, examples: Sequence[BoxExample], until: int) -> None:
        """Take steps on some examples, until that many have been taken in all."""
        for example in islice(self._shuffled(examples), until - self._steps_done):
            self._steps_done += 1
            pace = min(self._steps_done / _WARM_UP_STEPS, 1) * (1 - self._steps_done / self._steps)
            gradients = layer_gradients(self.network, self._with_dropout(example.inputs), example)
            for optimiser, gradient in zip(self._optimisers, gradients, strict=True):
                optimiser.update(gradient, pace)

    def _shuffled(self, examples: Sequence[BoxExample]) -> Iterator[BoxExample]:
        while True:
            for number in self._random.permutation(len(examples)):
                yield examples[number].augmented(self._random)

    def _with_dropout(self, inputs: Inputs) -> np.ndarray:
        """Return the features without some of the tokens' coordinates, and at times without the figure."""
        features = inputs.features()
        token_size = len(inputs.mean)
        kept = np.ones(features.shape[2], np.float32)
        kept[:token_size] = (self._random.random(token_size) >= _TOKEN_DROPOUT) / (1 - _TOKEN_DROPOUT)
        kept[-FIGURE_CUES:] = self._random.random() >= _FIGURE_DROPOUT
        features *= kept
        return features


def _fit_mask_branch(
    network: BoxNetwork, examples: Sequence[BoxExample], steps: int, random: np.random.Generator
) -> Perceptron | None:
    """Learn which patches belong to the object that a predicted box is on. Return None if few boxes are on one."""
    samples = []
    targets = []
    for inputs, owners, true_boxes in examples:
        predicted = network.predict(inputs)
        boxes, _ = suppressed(predicted, _LEAST_SCORE)
        jittered = boxes + random.normal(0, _JITTER, boxes.shape) * np.tile(boxes[:, 2:], 2)
        boxes = np.vstack([boxes, jittered], dtype=np.float32)
        ious = overlaps(boxes, true_boxes)
        if (is_on_object := ious.max(axis=1, initial=0) > _LEAST_IOU).any():
            box_numbers, patches, features = mask_features(inputs, predicted, boxes[is_on_object])
            known = np.flatnonzero(owners.flat[patches] != UNKNOWN)
            chosen = random.permutation(known)[: _PATCHES_A_BOX * np.count_nonzero(is_on_object)]
            samples.append(features[chosen])
            targets.append(owners.flat[patches[chosen]] == ious[is_on_object].argmax(axis=1)[box_numbers[chosen]] + 1)
    if len(targets) < _LEAST_PICTURES:
        return None
    truth = np.concatenate(targets)[:, None]

    def gradient(rows: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return expit(logits) - truth[rows]

    return Perceptron.learn(np.concatenate(samples), gradient, (_MASK_HIDDEN, 1), 2 * steps, random, dropout=0)


def layer_gradients(network: BoxNetwork, features: np.ndarray, example: BoxExample) -> list[np.ndarray]:
    """Return the loss's gradient for each layer, first to last, by backpropagation from an example's `features`."""
    rows, columns = features.shape[:2]
    *hidden, outputs = (layer.reshape(rows * columns, -1) for layer in network.activations(features))
    channels = hidden[0].shape[1]
    slope = _Targets.of(example).output_gradient(outputs)  # of the loss, by what the present layer gives
    gradients = [affine_gradient(hidden[-1], slope)]
    slope = slope @ network.last[:-1].T
    for number in reversed(range(len(DILATIONS))):
        active = slope * (hidden[number + 1] > hidden[number])
        # A convolution's transpose is a convolution with its nine taps reversed.
        spread = neighbourhoods(active.reshape(rows, columns, -1), DILATIONS[number]).reshape(len(active), -1)
        by_tap = (hidden[number].T @ spread).reshape(channels, 9, channels)[:, ::-1].swapaxes(0, 1)
        gradients.append(np.vstack([by_tap.reshape(-1, channels), active.sum(axis=0)]))
        taps = network.convolutions[number, :-1].reshape(9, channels, channels)
        slope += spread @ taps[::-1].swapaxes(1, 2).reshape(-1, channels)
    slope *= hidden[0] > 0
    gradients.append(affine_gradient(features.reshape(len(slope), -1), slope))
    return gradients[::-1]


def _untrained(inputs: Inputs, random: np.random.Generator) -> BoxNetwork:
    """Return a network for such inputs, which gives every patch the same low score and small box."""
    taps = 9 * _CHANNELS
    first = random.normal(0, 0.15, (inputs.features().shape[2] + 1, _CHANNELS))
    first[: len(inputs.mean)] = 0  # random weights would stay on the directions that no training token has
    convolutions = random.normal(0, 0.5 * taps**-0.5, (len(DILATIONS), taps + 1, _CHANNELS))
    last = np.vstack([np.zeros((_CHANNELS, OUTPUTS)), _FIRST_BIASES])
    return BoxNetwork(first.astype(np.float32), convolutions.astype(np.float32), last.astype(np.float32))


def _owners(instances: np.ndarray, count: int, rows: int, columns: int) -> np.ndarray:
    """Return the map of instances on the grid of patches. Each of the `count` objects gets a patch, if seen."""
    values = np.arange(UNKNOWN, count + 1)
    height, width = instances.shape
    patches = np.add.outer(np.arange(height) * rows // height * columns, np.arange(width) * columns // width)
    bins = (instances.astype(int) - UNKNOWN) * rows * columns + patches
    votes = np.bincount(bins.ravel(), minlength=len(values) * rows * columns).reshape(len(values), -1).astype(float)
    votes[values == 0] *= _BACKGROUND_VOTE
    owners = values[votes.argmax(axis=0)]
    for number, own_votes in enumerate(votes[values > 0], 1):
        if own_votes.any() and number not in owners:
            owners[own_votes.argmax()] = number
    return owners.reshape(rows, columns)


def _area(distances: np.ndarray) -> np.ndarray:
    """Return the areas of boxes, from the (n, 4) distances to their sides. Those overlap by the patch's own width."""
    return (distances[:, :2] + distances[:, 2:] - 1).clip(0.05).prod(axis=1)
