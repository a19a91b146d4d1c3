"""The names that users choose between. This imports nothing heavy, so that `--help` can list them."""

from typing import Literal, get_args

FeatureSetName = Literal["classic", "learned"]
Method = Literal["anchored", "symmetric", "lda"]
Context = Literal["none", "scene", "clusters"]
Task = Literal["parse", "detect"]
Begins = Literal["start", "cut", "gradual"]
Flag = Literal["static", "rigid", "black", "title", "blurred", "dark", "text"]
TrackFormat = Literal["mot", "davis", "coco", "video"]
ShotFormat = Literal["table", "json", "csv", "edl"]

SCENE_KINDS = ("gist", "learned")  # the encoders that describe a scene under each feature set
METHODS: tuple[str, ...] = get_args(Method)
CONTEXTS: tuple[str, ...] = get_args(Context)
TASKS: tuple[str, ...] = get_args(Task)
FLAGS: tuple[str, ...] = get_args(Flag)

DEFAULT_MODEL = "default"
MAX_EXPRESSION_LENGTH = 1000  # characters of `--where`
SHORTLIST, OBJECT_SHORTLIST = 20, 32  # shots that are reranked
LIKELY_SCORE = 0.3  # a box that scores this much is shown, and counts as an object of its shot
SHARD_MEGABYTES = 100  # the size of a training set's tar shards, unless the user gives one
FITTING_SCORE = 0.5  # a frame that scores this much for a description is a hit
# The remembered settings that any call may override, as weights can lie anywhere; and the digest that pins each.
MOVABLE = {"features.model": "features.weights", "features.text_model": "features.text_weights"}
