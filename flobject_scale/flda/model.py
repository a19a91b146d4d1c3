"""A trained model, which is also the state of a chain between two merges."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from flobject_scale.flda import stills
from flobject_scale.flda.priors import Priors

_SETTLING_MERGES = 10
_PERPLEXITY_EVERY = 5  # merges


@dataclass(frozen=True)
class Model:
    """Topics over visual words.

    Attributes:
        word_counts: (W, T) int64; how many training tokens of each word each topic holds.
        priors: what it was trained with.
        moving_counts: (W,) int64; how many of each word's tokens moved.
        log_joint: the collapsed log joint after each merge; scaled up to all tokens, if some were folded in.
        perplexity: the held-out perplexity after every fifth merge and after the last; empty if nothing was held out.
    """

    word_counts: np.ndarray
    priors: Priors
    moving_counts: np.ndarray
    log_joint: tuple[float, ...] = ()
    perplexity: tuple[float, ...] = ()

    @property
    def topics(self) -> np.ndarray:
        """(T, W): each topic's distribution over words, the paper's phi."""
        smoothed = self.word_counts.T + self.priors.beta
        return smoothed / smoothed.sum(axis=1, keepdims=True)

    @property
    def is_object(self) -> np.ndarray:
        """Which topics are objects, (T,). Where the priors name none, they are the quarter whose words moved most."""
        if self.priors.is_object.any():
            return self.priors.is_object
        moving_share_by_word = self.moving_counts / np.maximum(self.word_counts.sum(axis=1), 1)
        moving_share_by_topic = self.topics @ moving_share_by_word
        ranks = np.argsort(np.argsort(-moving_share_by_topic, kind="stable"))
        return ranks < max(self.priors.topics // 4, 1)

    @property
    def objectness(self) -> np.ndarray:
        """(W,): for each word, the probability that a token of it belongs to an object topic."""
        mixture = self.word_counts.sum(axis=0) + self.priors.alpha
        return stills.responsibilities(mixture, self.topics)[self.is_object].sum(axis=0)

    @property
    def object_share(self) -> float:
        """The objects' share of the training tokens, which is the objectness of a word that says nothing either way."""
        mixture = self.word_counts.sum(axis=0) + self.priors.alpha
        return float(mixture[self.is_object].sum() / mixture.sum())

    def merged(self, change: np.ndarray, image_terms: Iterable[float]) -> Self:
        """Return the model after one more round of sampling, with its log joint recorded.

        `change` is the round's (W, T) change to the counts, and `image_terms` each partition's part of the log joint.
        Their sum is exact, so it does not depend on which worker had which partition.
        """
        from flobject_scale.flda import joint  # it loads scipy, which a query can do without

        counts = self.word_counts + change
        log_joint = math.fsum([joint.word_term(counts, self.priors), *image_terms])
        return replace(self, word_counts=counts, log_joint=(*self.log_joint, log_joint))

    def extended(self, word_counts: np.ndarray, moving_counts: np.ndarray) -> Self:
        """Return the model with the (W, T) and (W,) counts of further images added."""
        all_counts = self.word_counts + word_counts
        growth = float(all_counts.sum() / self.word_counts.sum())
        log_joint = tuple(growth * value for value in self.log_joint)
        return replace(
            self, word_counts=all_counts, moving_counts=self.moving_counts + moving_counts, log_joint=log_joint
        )

    def has_settled(self, tolerance: float) -> bool:
        """Tell whether the last ten merges moved the log joint by less than that many nats a token."""
        recent = self.log_joint[-_SETTLING_MERGES - 1 :]
        return len(recent) > _SETTLING_MERGES and max(recent) - min(recent) < tolerance * self.word_counts.sum()

    def scored(self, held_out: np.ndarray, *, is_last: bool) -> Self:
        """Return the model with its held-out perplexity recorded, after every fifth merge and after the last.

        `held_out` is (2, images, W), from `stills.halves`.
        """
        is_due = is_last or len(self.log_joint) % _PERPLEXITY_EVERY == 0
        if not is_due or not held_out[1].any():
            return self
        perplexity = stills.perplexity(held_out, self.topics, self.priors.alpha)
        return replace(self, perplexity=(*self.perplexity, perplexity))

    def arrays(self) -> dict[str, np.ndarray]:
        """Return its fields and those of its priors as named arrays, for saving."""
        names = ("word_counts", "moving_counts", "log_joint", "perplexity")
        return {name: np.asarray(getattr(self, name)) for name in names} | self.priors.arrays()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild a model from what `arrays` returned."""
        # Indexing by () turns an array without axes into a scalar, and leaves any other as it is.
        priors: dict[str, Any] = {field.name: arrays[field.name][()] for field in fields(Priors)}
        return cls(
            word_counts=arrays["word_counts"],
            priors=Priors(**priors),
            moving_counts=arrays["moving_counts"],
            log_joint=tuple(arrays["log_joint"].tolist()),
            perplexity=tuple(arrays["perplexity"].tolist()),
        )


def sweep_rounds(sweeps: int, sync_every: int) -> Iterator[range]:
    """Divide the sweeps into rounds of `sync_every`, each of which ends in a merge, and yield their ranges."""
    for start in range(0, sweeps, sync_every):
        yield range(start, min(start + sync_every, sweeps))
