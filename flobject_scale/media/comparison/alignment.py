"""The mapping between two files' times, and between their pixels."""

from typing import NamedTuple, TypeVar

import numpy as np

Time = TypeVar("Time", float, np.ndarray)


class TimeMap(NamedTuple):
    """A linear map from one clock to another."""

    offset: float = 0.0
    speed: float = 1.0  # the other clock's seconds for each of this one's

    def __call__(self, time: Time) -> Time:
        """Convert seconds on this clock to the other's."""
        return self.offset + self.speed * time

    def inverse(self) -> "TimeMap":
        return TimeMap(-self.offset / self.speed, 1 / self.speed)

    def then(self, following: "TimeMap") -> "TimeMap":
        """Compose two maps: apply this one, and then `following`."""
        return TimeMap(following(self.offset), self.speed * following.speed)


class FileAlignment(NamedTuple):
    """The relation of a first file to a second."""

    clock: TimeMap  # from the first's seconds to the second's
    view: np.ndarray  # 3 x 3, from fractions of the second's frame to fractions of the first's

    def inverse(self) -> "FileAlignment":
        """Return the second file's relation to the first."""
        return FileAlignment(self.clock.inverse(), np.linalg.inv(self.view))

    def then(self, following: "FileAlignment") -> "FileAlignment":
        """Return the first file's relation to a third, given the second's."""
        return FileAlignment(self.clock.then(following.clock), self.view @ following.view)
