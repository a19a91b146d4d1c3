"""The two feature sets, and every way in which the rest of the program differs between them."""

from dataclasses import dataclass

from flobject_scale.names import Context, FeatureSetName


@dataclass(frozen=True, kw_only=True)
class FeatureSet:
    """One way to describe pictures. `Settings.features.feature_set` is the one in force."""

    name: FeatureSetName

    # Describing pictures
    has_tokens: bool
    """Descriptors come from a pretrained transformer's tokens. Those cost enough to be worth caching in the store."""
    uses_gpus: bool
    """Stages that describe pictures run on GPUs where there are any."""
    scene_encoder: str
    """The encoder of the index that `run` builds, and that searches use by default."""
    descriptor_settings: tuple[str, ...]
    """The fields of `Features` that a patch's descriptor depends on. The first identifies the descriptors' space."""
    always_stores_words: bool
    """Every frame gets its visual words, even if no index needs them."""
    worker_gb: float
    """The memory that a worker needs, by default."""

    # Training and discovery
    training_version: int
    """Raise it when the choice of pairs, the sampler or a head changes. Stores then train again."""
    trains_head: bool
    """Training ends by fitting a segmentation head to FLDA's results, and a box head to that head's objects."""
    indexes_objects: bool
    """Discovered objects are indexed, for search by object."""

    # Labels
    labels_from_tokens: bool
    """`parse` and `detect` classify patch tokens. Otherwise they use SIFT Flow, and sliding windows over gradients."""
    detector_version: int
    """Raise it when the detectors change. Stores then train theirs again."""
    best_context: Context
    """The scene context that `detect` uses by default."""


CLASSIC = FeatureSet(
    name="classic",
    has_tokens=False,
    uses_gpus=False,
    scene_encoder="gist",
    descriptor_settings=("patches",),
    always_stores_words=True,
    worker_gb=0.7,
    training_version=1,
    trains_head=False,
    indexes_objects=False,
    labels_from_tokens=False,
    detector_version=1,
    best_context="clusters",
)

LEARNED = FeatureSet(
    name="learned",
    has_tokens=True,
    uses_gpus=True,
    scene_encoder="learned",
    descriptor_settings=("weights", "model"),
    always_stores_words=False,  # they need a finer grid of tokens than a scene vector does
    worker_gb=1.2,
    training_version=4,
    trains_head=True,
    indexes_objects=True,
    labels_from_tokens=True,
    detector_version=2,
    best_context="none",  # a token has already seen the scene
)

FEATURE_SETS = {feature_set.name: feature_set for feature_set in (CLASSIC, LEARNED)}
