"""The paper's static image analyzer: a model and its vocabulary, in one small file."""

import json
import os
import zipfile
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import cv2
import numpy as np

from flobject_scale.encoders.builtin import model_file
from flobject_scale.encoders.descriptors import patches_of, tokens_of
from flobject_scale.errors import FlobjectError, MissingError, UsageError
from flobject_scale.files.storage import absolute, storage_for
from flobject_scale.flda import stills
from flobject_scale.flda.descriptors import Norm, normalised, topic_histograms
from flobject_scale.flda.model import Model
from flobject_scale.media.framing import Framing, Query, framed, read_picture
from flobject_scale.names import DEFAULT_MODEL
from flobject_scale.objects.box_head import BoxHead
from flobject_scale.objects.figure import on_patches
from flobject_scale.objects.head import Head
from flobject_scale.objects.segmentation import THRESHOLD, Segmentation, segmented
from flobject_scale.settings import REMEMBERED, Choices, Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.legacy.records import current_settings
from flobject_scale.store.tables import packed, unpacked
from flobject_scale.vision.picture import is_blank, to_pixels
from flobject_scale.vision.tokens import Tokens
from flobject_scale.vision.words import Vocabulary

_FORMAT = 1  # of a model's file
_EVEN_ODDS = 2.5  # a word scores 0.5 where its odds of an object are this many times the training set's
_CLASSIC_GAIN = 2.5  # restores the scale of classic scores, after they are squared
NO_TOPIC = -1
_CLASSIC_BLUR = 1.5  # patches


@dataclass(frozen=True)
class Region:
    """One object. The nth of an analysis covers the pixels where `instances` is n."""

    box: tuple[int, int, int, int]  # x, y, width and height, in the image's pixels
    score: float  # from 0 to 1, and comparable between pictures
    topic: int  # the object topic that explains most of it


@dataclass(frozen=True)
class Analysis:
    """What an `Analyzer` finds in an image, on its pixels when upright.

    Attributes:
        objectness: (height, width) float32 from 0 to 1; how much a pixel looks like things that moved on their own.
        topics: (height, width) int16; the likeliest topic, and -1 on black bars.
        descriptor: (W * (T + 1),) float32; the histogram of words, and then each topic's part of it.
        objects: the separate objects, best first.
        instances: (height, width) uint16; 0 for no object, and n for the nth.
    """

    objectness: np.ndarray
    topics: np.ndarray
    descriptor: np.ndarray
    objects: list[Region]
    instances: np.ndarray


class Described(NamedTuple):
    """A working picture, as a model sees it."""

    picture: np.ndarray
    words: np.ndarray  # (height // 8, width // 8)
    tokens: Tokens | None  # with learned features


@dataclass(frozen=True)
class Analyzer:
    """A trained model with its vocabulary, which analyses stills deterministically and without a store."""

    model: Model
    vocabulary: Vocabulary
    settings: Settings
    head: Head | None = None  # without one, a patch scores as its word does
    box_head: BoxHead | None = None  # without one, touching objects stay one
    file: str | None = None  # that it was loaded from

    def analyze(self, image: Query, *, threshold: float = THRESHOLD, norm: Norm = "l1") -> Analysis:
        """Return the objects, objectness, topics and descriptor of a path, a file's bytes or a uint8 array.

        `norm` applies to each histogram of the descriptor.
        """
        picture, framing = framed(read_picture(image, self.settings), self.settings)
        return self.interpret(self.describe(picture), framing, threshold=threshold, norm=norm)

    def describe(self, picture: np.ndarray, tokens: Tokens | None = None) -> Described:
        """Compute a working picture's words, and its tokens unless they are given."""
        if self.settings.features.feature_set.has_tokens:
            tokens = tokens or tokens_of(picture, self.settings)
        return Described(picture, self.vocabulary.words(patches_of(picture, self.settings, tokens)), tokens)

    def interpret(
        self, described: Described, framing: Framing, *, threshold: float = THRESHOLD, norm: Norm = "l1"
    ) -> Analysis:
        """Analyse a described picture. `framing` maps the results back to the original image's pixels."""
        picture, words, tokens = described
        scores = self.patch_scores(described)
        if is_blank(picture):
            scores = np.zeros_like(scores)
        segmentation = segmented(scores, picture, tokens, threshold, self.box_head)
        objectness = framing.restore(segmentation.objectness, interpolation=cv2.INTER_LINEAR)
        instances, boxes = _restored_instances(segmentation, framing, objectness, threshold)

        # Infer this picture's mixture of topics from its words, and so the likeliest topic of each pixel.
        topics = self.model.topics  # (topics, words)
        vocabulary_size = topics.shape[1]
        [mixture] = stills.topic_mixtures(stills.histograms([words], vocabulary_size), topics, self.model.priors.alpha)
        responsibilities = stills.responsibilities(mixture, topics)  # (T, W): each topic's share of each word here
        topic_of_word = responsibilities.argmax(axis=0).astype(np.int16)
        pixel_topics = to_pixels(topic_of_word[words], picture.shape, cv2.INTER_NEAREST)
        pixel_words = to_pixels(words, picture.shape, cv2.INTER_NEAREST)

        regions = []
        for number, box in boxes.items():
            word_counts = np.bincount(pixel_words[segmentation.instances == number], minlength=vocabulary_size)
            pixels_by_topic = responsibilities @ word_counts
            topic = int(np.argmax(pixels_by_topic * self.model.is_object))  # the best of the object topics
            regions.append(Region(box, segmentation.scores[number - 1], topic))
        return Analysis(
            objectness=objectness,
            topics=framing.restore(pixel_topics, NO_TOPIC, cv2.INTER_NEAREST),
            descriptor=normalised(topic_histograms([words], self.model), norm)[0],
            objects=regions,
            instances=instances,
        )

    def patch_scores(self, described: Described) -> np.ndarray:
        """Return a (rows, columns) grid that is about 1 on what looks like an object, and 0 elsewhere.

        The segmentation head gives it if there is one. Otherwise it comes from each word's share in the object topics.
        """
        _, words, tokens = described
        if tokens and self.head:
            return self.head.scores(tokens)
        share = self.model.objectness[words].astype(np.float32)
        # Smooth it: over similar patches if there are tokens, and else over neighbouring ones.
        share = tokens.shared(on_patches(share, tokens)) if tokens else cv2.GaussianBlur(share, (0, 0), _CLASSIC_BLUR)
        # Little of a corpus moves, so all shares are small. Dividing their odds by a multiple of the training set's own
        # odds lets one threshold suit any corpus.
        usual_share = self.model.object_share
        even_odds = np.float32(_EVEN_ODDS * usual_share / max(1 - usual_share, 1e-6))
        chance = share / (share + (1 - share) * even_odds + 1e-12)
        if tokens:
            return chance
        # Classic words give middling chances all over a scene, which squaring suppresses.
        return _CLASSIC_GAIN * np.square(chance)

    def with_weights_of(self, store: Settings) -> Self:
        """Return a copy that looks for its encoder's weights where the store does, if they are the same weights."""
        if self.settings.features.weights != store.features.weights:
            return self
        features = self.settings.features.model_copy(update={"model": store.features.model})
        return replace(self, settings=self.settings.model_copy(update={"features": features}))

    def to_bytes(self) -> bytes:
        """Return a model file: an .npz of the settings, the topic model, the vocabulary and any heads."""
        settings = np.array(json.dumps(self.settings.flat(REMEMBERED)))
        arrays = {"format": _FORMAT, "settings": settings, **self.model.arrays(), **vars(self.vocabulary)}
        if self.head:
            arrays["head"] = self.head.weights
        if self.box_head:
            arrays |= self.box_head.arrays()
        return packed(arrays)

    def save(self, path: str | os.PathLike[str]) -> None:
        uri = absolute(path)
        storage_for(uri, self.settings.store).write(uri, self.to_bytes())

    @classmethod
    def from_bytes(cls, data: bytes, choices: Choices | None = None) -> Self:
        """Load what `to_bytes` gave. `choices` are for what a model does not remember, such as a bucket's address."""
        arrays = unpacked(data)
        if arrays["format"] > _FORMAT:
            raise FlobjectError("this model was made by a later release; upgrade")
        settings = Settings.in_force(current_settings(json.loads(str(arrays["settings"]))), choices or {})
        head = Head(arrays["head"]) if "head" in arrays else None
        vocabulary = Vocabulary(arrays["projection"], arrays["centres"])
        analyzer = cls(Model.from_arrays(arrays), vocabulary, settings, head, BoxHead.from_arrays(arrays, head))
        if analyzer.model.word_counts.shape != (len(analyzer.vocabulary), analyzer.model.priors.topics):
            raise ValueError("its counts do not fit its vocabulary")
        return analyzer


def stored_analyzer(catalogue: Catalogue, choices: Choices, name: str = DEFAULT_MODEL) -> Analyzer:
    """Load one of a store's models. `choices` are the caller's settings."""
    settings = Settings.in_force(catalogue.state.settings, choices)
    if not (file := model_file(catalogue.state, settings.features, name)):
        options = "" if name == DEFAULT_MODEL else f" --model {name}"
        options += f" --store {catalogue.folder.uri}"
        raise FlobjectError(f"there is no model named {name}; train it with `flobject train{options}`")
    return Analyzer.from_bytes(catalogue.folder.fetch(file), choices).with_weights_of(settings)


def load_model(path: str | os.PathLike[str], settings: Choices | None = None) -> Analyzer:
    """Read a file that `flobject export model` or `Analyzer.save` wrote."""
    uri = absolute(path)
    try:
        data = storage_for(uri, Settings.of(settings or {}).store).read(uri)
        return replace(Analyzer.from_bytes(data, settings), file=uri)
    except MissingError:
        raise UsageError(f"{uri} does not exist; name a model file, or a model's name together with --store") from None
    except (ValueError, KeyError, IndexError, EOFError, zipfile.BadZipFile):
        raise UsageError(f"{uri} is not a model file; `flobject export model` writes one") from None


def _restored_instances(
    segmentation: Segmentation, framing: Framing, objectness: np.ndarray, threshold: float
) -> tuple[np.ndarray, dict[int, tuple[int, int, int, int]]]:
    """Map instances from the working picture to the original image, on whose pixels `objectness` already is.

    Return the new instance map, and the boxes by the instances' old numbers. An instance that keeps no pixel is
    dropped, and the map's later numbers close the gap.
    """
    # Grow them by a pixel, and take their outlines from the enlarged objectness, which has no steps.
    working_instances = segmentation.instances
    grown = np.where(working_instances, working_instances, cv2.dilate(working_instances, np.ones((3, 3), np.uint8)))
    instances = framing.restore(grown.copy(), interpolation=cv2.INTER_NEAREST_EXACT)
    instances *= objectness > threshold
    boxes = {}
    for number in range(1, len(segmentation.scores) + 1):
        # The image may be large, so look only in a window around the instance's rough box.
        working_box = np.array(cv2.boundingRect((grown == number).view(np.uint8)))
        rough_x, rough_y, rough_width, rough_height = map(int, framing.restore_box(working_box, grown.shape))
        left = max(rough_x - 1, 0)
        top = max(rough_y - 1, 0)
        window = instances[top : top + rough_height + 4, left : left + rough_width + 4]
        is_instance = window == number
        x, y, width, height = cv2.boundingRect(is_instance.view(np.uint8))
        if width:
            boxes[number] = left + x, top + y, width, height
            if len(boxes) < number:  # an earlier instance was dropped, so this one takes a lower number
                window[is_instance] = len(boxes)
    return instances, boxes
