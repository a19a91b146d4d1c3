"""A trained model, which is also the state of a chain between two merges."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from flobject_scale.flda import joint
from flobject_scale.flda.priors import Priors


@dataclass(frozen=True)
class Model:
    """Topics over visual words.

    Attributes:
        word_counts: (W, T) int64; how many training tokens of each word each topic holds.
        priors: what it was trained with.
        log_joint: the collapsed log joint after each merge.
    """

    word_counts: np.ndarray
    priors: Priors
    log_joint: tuple[float, ...] = ()

    @property
    def topics(self) -> np.ndarray:
        """(T, W): each topic's distribution over words, the paper's phi."""
        smoothed = self.word_counts.T + self.priors.beta
        return smoothed / smoothed.sum(axis=1, keepdims=True)

    def merged(self, change: np.ndarray, image_terms: Iterable[float]) -> Self:
        """The model after one more round. The sum is exact, so it does not matter which worker had which term."""
        counts = self.word_counts + change
        log_joint = math.fsum([joint.word_term(counts, self.priors), *image_terms])
        return type(self)(counts, self.priors, (*self.log_joint, log_joint))

    def arrays(self) -> dict[str, np.ndarray]:
        return {"word_counts": self.word_counts, "log_joint": np.array(self.log_joint), **self.priors.arrays()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        priors: dict[str, Any] = {field.name: arrays[field.name][()] for field in fields(Priors)}
        return cls(arrays["word_counts"], Priors(**priors), tuple(arrays["log_joint"].tolist()))


def sweep_rounds(sweeps: int, sync_every: int) -> Iterator[range]:
    """The numbers of the sweeps between one merge and the next."""
    for start in range(0, sweeps, sync_every):
        yield range(start, min(start + sync_every, sweeps))
