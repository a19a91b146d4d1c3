"""The paper's static image analyzer: a model and its vocabulary, in one small file."""

import json
import os
import zipfile
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from flobject_scale.encoders.builtin import model_file
from flobject_scale.encoders.feature_sets import patches_of, tokens_of
from flobject_scale.errors import FlobjectError, MissingError, UsageError
from flobject_scale.files.storage import absolute, storage_for
from flobject_scale.flda import stills
from flobject_scale.flda.descriptors import Norm, normalised, topic_histograms
from flobject_scale.flda.model import Model
from flobject_scale.media.framing import Framing, Query, framed, read_picture
from flobject_scale.names import DEFAULT_MODEL
from flobject_scale.settings import REMEMBERED, Choices, Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.tables import packed, unpacked
from flobject_scale.vision.picture import is_blank
from flobject_scale.vision.tokens import Tokens
from flobject_scale.vision.words import Vocabulary

THRESHOLD = 0.5
_FORMAT = 1  # of a model's file
_EVEN_ODDS = 2.5  # objectness is 0.5 where the odds of an object are this many times the training set's
_RIVALRY = 1.5  # tokens spread an object's look over its surroundings, so a picture's best part dims the rest
NO_TOPIC = -1
_MIN_OBJECT = 0.002  # of the picture's area


@dataclass(frozen=True)
class Region:
    box: tuple[int, int, int, int]  # x, y, width and height, in the image's pixels
    score: float  # its mean objectness


@dataclass(frozen=True)
class Analysis:
    """What an `Analyzer` finds in an image, on its pixels when upright.

    Attributes:
        objectness: (height, width) float32 from 0 to 1; how much a pixel looks like things that moved on their own.
        topics: (height, width) int16; the likeliest topic, and -1 on black bars.
        descriptor: (W * (T + 1),) float32; the histogram of words, and then each topic's part of it.
        objects: the connected regions above the threshold, best first.
    """

    objectness: np.ndarray
    topics: np.ndarray
    descriptor: np.ndarray
    objects: list[Region]


@dataclass(frozen=True)
class Analyzer:
    """A trained model with its vocabulary, which analyses stills deterministically and without a store."""

    model: Model
    vocabulary: Vocabulary
    settings: Settings
    file: str | None = None  # that it was loaded from

    def analyze(self, image: Query, *, threshold: float = THRESHOLD, norm: Norm = "l1") -> Analysis:
        """Return the objectness, topics, descriptor and objects of a path, a file's bytes or a uint8 array.

        `norm` applies to each histogram of the descriptor.
        """
        picture, framing = framed(read_picture(image, self.settings), self.settings)
        return self.interpret(self.words(picture), picture, framing, threshold=threshold, norm=norm)

    def words(self, picture: np.ndarray) -> np.ndarray:
        """Return the grid of visual words of a working picture."""
        return self.vocabulary.words(patches_of(picture, self.settings))

    def interpret(
        self,
        words: np.ndarray,
        picture: np.ndarray,
        framing: Framing,
        *,
        threshold: float = THRESHOLD,
        norm: Norm = "l1",
        tokens: Tokens | None = None,
    ) -> Analysis:
        from flobject_scale.vision.smoothing import along_edges, to_pixels

        by_cell = np.zeros(words.shape) if is_blank(picture) else self.model.objectness[words]
        if self.settings.features.is_learned:
            share = along_edges((tokens or tokens_of(picture, self.settings)).shared(by_cell), picture).clip(0, 1)
            share *= (share / (share.max() + 1e-9)) ** _RIVALRY
        else:
            share = along_edges(by_cell, picture).clip(0, 1)
        # Few tokens move, so responsibilities are all small. Rescaling their odds lets one threshold suit any corpus.
        usual = self.model.object_share
        calibrated = share / (share + (1 - share) * np.float32(_EVEN_ODDS * usual / max(1 - usual, 1e-6)))
        objectness = framing.restore(calibrated, interpolation=cv2.INTER_LINEAR)
        topics = self.model.topics
        [mixture] = stills.topic_mixtures(stills.histograms([words], topics.shape[1]), topics, self.model.priors.alpha)
        likeliest = stills.responsibilities(mixture, topics).argmax(axis=0).astype(np.int16)[words]
        return Analysis(
            objectness=objectness,
            topics=framing.restore(to_pixels(likeliest, picture.shape, cv2.INTER_NEAREST), NO_TOPIC, cv2.INTER_NEAREST),
            descriptor=normalised(topic_histograms([words], self.model), norm)[0],
            objects=_objects(objectness, threshold),
        )

    def beside(self, store: Settings) -> Self:
        """Return a copy that looks for its encoder's weights where the store does, if they are the same weights."""
        own = self.settings.features
        if own.weights != store.features.weights:
            return self
        features = own.model_copy(update={"model": store.features.model})
        return replace(self, settings=self.settings.model_copy(update={"features": features}))

    def to_bytes(self) -> bytes:
        settings = np.array(json.dumps(self.settings.flat(REMEMBERED)))
        return packed({"format": _FORMAT, "settings": settings, **self.model.arrays(), **vars(self.vocabulary)})

    def save(self, path: str | os.PathLike[str]) -> None:
        uri = absolute(path)
        storage_for(uri, self.settings.store).write(uri, self.to_bytes())

    @classmethod
    def from_bytes(cls, data: bytes, choices: Choices | None = None) -> Self:
        """Load what `to_bytes` gave. `choices` are for what a model does not remember, such as how to reach S3."""
        arrays = unpacked(data)
        if arrays["format"] > _FORMAT:
            raise FlobjectError("this model was made by a later release; upgrade")
        settings = Settings.in_force(json.loads(str(arrays["settings"])), choices or {})
        analyzer = cls(Model.from_arrays(arrays), Vocabulary(arrays["projection"], arrays["centres"]), settings)
        if analyzer.model.word_counts.shape != (len(analyzer.vocabulary), analyzer.model.priors.topics):
            raise ValueError("its counts do not fit its vocabulary")
        return analyzer


def stored_analyzer(catalogue: Catalogue, choices: Choices, name: str = DEFAULT_MODEL) -> Analyzer:
    settings = Settings.in_force(catalogue.state.settings, choices)
    if not (file := model_file(catalogue.state, settings.features, name)):
        options = f" --model {name}" * (name != DEFAULT_MODEL) + f" --store {catalogue.folder.uri}"
        raise FlobjectError(f"there is no model named {name}; train it with `flobject train{options}`")
    return Analyzer.from_bytes(catalogue.folder.fetch(file), choices).beside(settings)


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


def _objects(objectness: np.ndarray, threshold: float) -> list[Region]:
    count, regions, stats, _ = cv2.connectedComponentsWithStats((objectness > threshold).view(np.uint8))
    sums = np.bincount(regions.ravel(), objectness.ravel(), count)
    found = [
        Region((x, y, width, height), round(total / area, 4))
        for (x, y, width, height, area), total in zip(stats[1:].tolist(), sums[1:].tolist(), strict=True)
        if area >= _MIN_OBJECT * objectness.size
    ]
    return sorted(found, key=lambda region: -region.score)
