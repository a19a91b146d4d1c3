"""The time and space that each stage takes, from a trial on a few frames."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.copies.duplicates.finding import Links
from flobject_scale.encoders.descriptors import patches_of, tokens_of
from flobject_scale.encoders.lexicon import word_lists
from flobject_scale.encoders.models.weights import find_weights
from flobject_scale.encoders.text_index import BYTES_A_PICTURE, seconds_a_picture
from flobject_scale.encoders.vocabulary import vocabulary_of
from flobject_scale.media import jpeg
from flobject_scale.planning.trial import Trial, stored_bytes
from flobject_scale.shots.table import ShotsTable
from flobject_scale.store import tables
from flobject_scale.store.index_files import bytes_a_frame
from flobject_scale.vision.gist import gist

_TRAINED_COPIES = 16  # of each frame, so that the sampler's time is not all overhead
_TIMED_SWEEPS = 5
_BOX_HEAD_SECONDS = 21  # at most, on one core. It is too slow for a trial
_BOX_HEAD_PAIRS = 60  # from about which it takes that long
# These stages need a trained model, or a whole store, so their rates are from runs on real clips.
_ANALYSIS_SECONDS = 0.03  # for each frame of `discover`, once it has its words
_OBJECT_BYTES = 3500  # for each such frame
_TRACK_BYTES = 11_000  # for each second that is followed
_LINK_BYTES = 100  # for each piece
_LEXICON_WORD_SHARE = 0.4  # of a picture's time
_LEXICON_WORD_BYTES = 3100


class Cost(NamedTuple):
    """What one stage takes, for all of a run's inputs."""

    stage: str
    core_seconds: float = 0
    bytes: float = 0
    memory: float = 0  # the part of those bytes that every query goes through
    items: float = 0  # the pieces, pairs or windows that it makes requests for
    source_reads: float = 0


class _Encoded(NamedTuple):
    arrays: list[np.ndarray]  # one for each picture
    seconds: float  # for one picture
    bytes: float  # for one picture, in a file


class Costs:
    """Each method measures one stage on a trial's frames, and scales that up."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._settings = trial.settings
        self._has_tokens = trial.settings.features.feature_set.has_tokens
        self._totals = trial.totals
        self._frames = trial.totals.frames
        self._pictures = [jpeg.decode(row["image"]) for row in trial.rows]

    def extraction(self) -> Cost:
        totals = self._totals
        return Cost("extract", totals.core_seconds, totals.bytes, items=totals.pieces, source_reads=totals.source_reads)

    def features(self) -> Cost:
        """Return the cost of encoding all frames. Each gets a scene vector and, with classic features, its words."""
        encoded = [self._scenes] if self._has_tokens else [self._scenes, self._words]
        seconds = sum(part.seconds for part in encoded)
        size = sum(part.bytes for part in encoded)
        return Cost("features", self._frames * seconds, self._frames * size)

    def index(self) -> Cost:
        dimensions = len(self._scenes.arrays[0])
        on_disk, in_memory = bytes_a_frame(round(self._frames), dimensions, self._settings.index.type)
        return Cost("index", bytes=self._frames * on_disk, memory=self._frames * in_memory)

    def shots(self) -> Cost:
        return Cost(ShotsTable.stage, self._frames * ShotsTable.seconds_a_frame)

    def training(self) -> Cost:
        """Return the cost of training FLDA on the pairs with motion, up to the largest sample.

        With learned features, that includes finding those pairs' words, storing the chain's tokens, and the box head.
        """
        from flobject_scale.objects.training.folding import folding_sweeps
        from flobject_scale.objects.training.plan import most_chain_pairs

        train = self._settings.train
        pairs = min(self._totals.moving_pairs, train.most_pairs or np.inf)
        chain_pairs = min(pairs, most_chain_pairs(self._settings.features, train))
        seconds = self._seconds_a_sweep() * (chain_pairs * train.sweeps + (pairs - chain_pairs) * folding_sweeps(train))
        if not self._has_tokens:
            return Cost("train", seconds)
        seconds += pairs * self._words.seconds + _BOX_HEAD_SECONDS * min(pairs / _BOX_HEAD_PAIRS, 1)
        return Cost("train", seconds, chain_pairs * self._token_bytes(), items=pairs)

    def discovery(self) -> Cost:
        frames = self._totals.discovered_frames
        return Cost("discover", frames * (self._words.seconds + _ANALYSIS_SECONDS), frames * _OBJECT_BYTES)

    def tracking(self) -> Cost:
        totals = self._totals
        size = totals.tracked_seconds * _TRACK_BYTES
        source_reads = totals.tracked_blocks + totals.windows  # each window reads its file's header too
        return Cost("track", totals.tracking_core_seconds, size, items=totals.windows, source_reads=source_reads)

    def duplicates(self) -> Cost:
        """Return the cost of looking for copies. That of comparing those that are found is left out."""
        pieces = self._totals.pieces
        return Cost(Links.stage, self._frames * Links.seconds_a_frame, pieces * _LINK_BYTES, items=pieces)

    def text_index(self) -> Cost:
        """Return the cost of an index by text with the default model, which is not loaded for this."""
        frames = self._totals.text_frames
        words = len(word_lists().words())
        seconds = (frames + words * _LEXICON_WORD_SHARE) * seconds_a_picture()
        return Cost("text", seconds, frames * BYTES_A_PICTURE + words * _LEXICON_WORD_BYTES)

    def weights_bytes(self) -> int:
        """Return the size of the model of learned features, or 0 without those."""
        features = self._settings.features
        return find_weights(features.model, features.weights).size if self._has_tokens else 0

    @cached_property
    def _scenes(self) -> _Encoded:
        """The trial's scene vectors, with their time and size: gist, or the transformer's with learned features."""
        if not self._has_tokens:
            return self._timed(gist)
        patches = self._settings.features.scene_patches
        return self._timed(lambda picture: tokens_of(picture, self._settings, patches).scene())

    @cached_property
    def _words(self) -> _Encoded:
        """The trial's visual words, with their time and size, under a stand-in vocabulary from one picture."""
        upside_down = self._pictures[0][::-1].copy()  # flipped, so that the pictures to be timed are not cached yet
        vocabulary = vocabulary_of([(0, patches_of(upside_down, self._settings))], 1, self._settings.features)
        return self._timed(lambda picture: vocabulary.words(patches_of(picture, self._settings)))

    def _timed(self, encode: Callable[[np.ndarray], np.ndarray]) -> _Encoded:
        """Encode the trial's pictures, and return their arrays with the mean seconds and stored bytes for one.

        A mirrored picture goes first, untimed, to load the kernels and the model without caching any of the real ones.
        """
        encode(self._pictures[0][:, ::-1].copy())
        started = time.process_time()
        arrays = [encode(picture) for picture in self._pictures]
        seconds = time.process_time() - started
        size = stored_bytes(pa.table({"array": [array.ravel() for array in arrays]}))
        return _Encoded(arrays, seconds / len(arrays), size / len(arrays))

    def _token_bytes(self) -> float:
        """Return the stored size of one picture's tokens."""
        grids = []
        for picture in self._pictures:
            parts = tokens_of(picture, self._settings)
            grids.append(b"".join(part.tobytes() for part in parts if part is not None))
        return len(tables.encoded(pa.table({"grid": grids}))) / len(grids)

    def _seconds_a_sweep(self) -> float:
        """Return the sampler's time for one sweep over one pair."""
        from flobject_scale.flda.configured import priors_of  # imported late, as these load numba, which is slow
        from flobject_scale.flda.fit import fit_flda

        words = self._words.arrays * _TRAINED_COPIES
        flow = [row.get(self._settings.train.flow_column) for row in self._trial.rows] * _TRAINED_COPIES
        priors = priors_of(self._settings.train)
        fit_flda(words, flow, priors, sweeps=1)  # loads the kernel
        started = time.process_time()
        fit_flda(words, flow, priors, sweeps=_TIMED_SWEEPS)
        return (time.process_time() - started) / len(words) / _TIMED_SWEEPS
