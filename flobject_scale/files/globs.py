"""The one dialect of patterns, for sources, `--exclude`, `--source` and `remove` alike.

As in a shell, `*`, `?` and `[...]` stay within one name, and `**` crosses folders. A folder that matches takes all that
is below it, and a name always matches itself, brackets and all.
"""

import re
from fnmatch import fnmatchcase
from functools import reduce

# The states of a match, as in an NFA: each number of the pattern's parts that the path so far can have used up.
Positions = frozenset[int]


class Glob:
    """Matches a path a name at a time, so that a walk can stay out of folders that cannot hold a match."""

    def __init__(self, pattern: str) -> None:
        self._parts = pattern.split("/")
        self.start = self._past_stars({0})

    def step(self, positions: Positions, name: str) -> Positions:
        """Advance a match by one more name of a path, and return the new positions.

        A position is a number of the pattern's parts, between slashes, that the path so far can have matched. An empty
        result means that nothing at or below this name can match.
        """
        if self.accepts(positions):  # all that is below a match matches too
            return frozenset({len(self._parts)})
        reached = set()
        for position in positions:
            part = self._parts[position]
            if name == part or fnmatchcase(name, part):
                reached.add(position if part == "**" else position + 1)  # `**` may take further names
        return self._past_stars(reached)

    def accepts(self, positions: Positions) -> bool:
        """Tell whether the path so far matches the whole pattern."""
        return len(self._parts) in positions

    def matches(self, path: str) -> bool:
        """Tell whether a path, or a folder above it, matches the pattern."""
        return self.accepts(reduce(self.step, path.split("/"), self.start))

    def _past_stars(self, positions: set[int]) -> Positions:
        """Return the positions, and also the one after each `**` among them, since that may match no name at all."""
        for position, part in enumerate(self._parts):
            if position in positions and part == "**":
                positions.add(position + 1)
        return frozenset(positions)


def fixed_folder(pattern: str, wildcards: str = "*?[") -> str:
    """Return the folder above a pattern's first wildcard, or all of it if it has none."""
    first = re.search(f"[{re.escape(wildcards)}]", pattern)
    return pattern[: pattern.rfind("/", 0, first.start())] if first else pattern
