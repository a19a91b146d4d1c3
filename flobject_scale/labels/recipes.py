"""The recipes of what is made from labels. Each class is the one place that writes and reads its stored text, `key`."""

from dataclasses import dataclass
from typing import Self

from flobject_scale.settings import Features
from flobject_scale.store.folder import File, versioned
from flobject_scale.store.log import State


@dataclass(frozen=True)
class LabelsRecipe:
    """What annotations, and the file that lists the detectors, depend on: all the labels and one feature space."""

    labels_version: str  # the labels table's digest, and the number of classes
    feature_space: str

    @classmethod
    def of(cls, state: State, features: Features) -> Self:
        digests = [file.recipe for file in state.of_kind("labels")]
        return cls("-".join([*digests, str(len(state.classes))]), feature_space(features))

    @property
    def key(self) -> str:
        return f"{self.labels_version}-{self.feature_space}"

    def differs_only_in_features(self, key: str) -> bool:
        """Tell whether a stored recipe is that of the same labels in another feature space."""
        return key != self.key and key.startswith(f"{self.labels_version}-")


@dataclass(frozen=True)
class ClassRecipe:
    """What one class's detector depends on."""

    feature_space: str
    image_count_bits: int  # the bit length of the number of labelled images, which changes when they double
    boxes_digest: str  # of the class's objects, and the pictures that they are in
    version: int  # `FeatureSet.detector_version`

    @property
    def key(self) -> str:
        return versioned(f"{self.feature_space}:{self.image_count_bits}:{self.boxes_digest}", self.version)


@dataclass(frozen=True)
class LabelledIndexRecipe:
    """What the labelled images' own index depends on."""

    labels_digest: str  # of the labels file, which also says which sources are labelled
    encoder_key: str

    @classmethod
    def of(cls, labels: File, encoder_key: str) -> Self:
        return cls(labels.sha256[:16], encoder_key)

    @classmethod
    def parse(cls, key: str) -> Self:
        labels_digest, _, encoder_key = key.partition("-")
        return cls(labels_digest, encoder_key)

    @property
    def key(self) -> str:
        return f"{self.labels_digest}-{self.encoder_key}"

    def is_for(self, labels: File) -> bool:
        """Tell whether the index was made from this labels file, by any encoder."""
        return self == self.of(labels, self.encoder_key)


def feature_space(features: Features) -> str:
    """Name the features that detectors are trained on: a model's weights, or else the feature set."""
    return features.weights if features.feature_set.labels_from_tokens else features.set
