"""The recipes of vocabularies and FLDA models. This is the one place that writes and reads their stored text."""

import re
from typing import NamedTuple, Self

from flobject_scale.settings import Features, Train
from flobject_scale.store.folder import File, versioned

_VOCABULARY_VERSION = 1


class VocabularyRecipe(NamedTuple):
    """What a vocabulary was learnt from. It is stored as `[vVERSION.]SETTINGS:CORPUS`."""

    version: int  # of the code
    settings: str  # `Features.fingerprint`
    corpus: str  # `Work.corpus_digest`

    @classmethod
    def current(cls, features: Features, corpus: str = "") -> Self:
        """Return the recipe of a vocabulary that this code would learn now."""
        return cls(_VOCABULARY_VERSION, features.fingerprint(), corpus)

    @classmethod
    def of(cls, file: File) -> Self:
        """Read the recipe of a stored vocabulary."""
        return cls(*_fields(file.recipe))

    def has_setup_of(self, other: Self) -> bool:
        """Tell whether the two differ in their corpus at most."""
        return self._replace(corpus=other.corpus) == other

    def __str__(self) -> str:
        return f"{versioned(self.settings, self.version)}:{self.corpus}"


class ModelRecipe(NamedTuple):
    """What a model was trained from. It is stored as `[vVERSION.]FEATURE_SET-VOCABULARY-SETTINGS:CORPUS`."""

    version: int  # `FeatureSet.training_version`
    feature_set: str
    vocabulary: str  # the start of its file's digest
    settings: str  # `Train.fingerprint`
    corpus: str  # `Work.corpus_digest`, and then the digest of any repeated footage that was left out

    @classmethod
    def current(cls, features: Features, settings: Train, vocabulary: File, corpus: str) -> Self:
        """Return the recipe of a model that this code would train now."""
        feature_set = features.feature_set
        fingerprint = settings.fingerprint()
        return cls(feature_set.training_version, feature_set.name, _short_digest(vocabulary), fingerprint, corpus)

    @classmethod
    def of(cls, file: File) -> Self:
        """Read the recipe of a stored model."""
        version, setup, corpus = _fields(file.recipe)
        feature_set, vocabulary, settings = setup.split("-")
        return cls(version, feature_set, vocabulary, settings, corpus)

    def has_setup_of(self, other: Self) -> bool:
        """Tell whether the two differ in their corpus at most."""
        return self._replace(corpus=other.corpus) == other

    def uses(self, vocabulary: File) -> bool:
        """Tell whether the model was trained on this vocabulary's words."""
        return self.vocabulary == _short_digest(vocabulary)

    def __str__(self) -> str:
        setup = f"{self.feature_set}-{self.vocabulary}-{self.settings}"
        return f"{versioned(setup, self.version)}:{self.corpus}"


def _fields(text: str) -> tuple[int, str, str]:
    """Split `[vVERSION.]SETUP:CORPUS`. Without a version, it is the first."""
    setup, _, corpus = text.partition(":")
    if match := re.fullmatch(r"v(\d+)\.(.*)", setup):
        return int(match[1]), match[2], corpus
    return 1, setup, corpus


def _short_digest(file: File) -> str:
    return file.sha256[:16]
