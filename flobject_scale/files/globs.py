"""The one dialect of patterns, for sources, `--exclude`, `--source` and `remove` alike.

As in a shell, `*`, `?` and `[...]` stay within one name, and `**` crosses folders. A folder that matches takes all that
is below it, and a name always matches itself, brackets and all.
"""

import re
from fnmatch import fnmatchcase
from functools import reduce

Positions = frozenset[int]  # how many of a pattern's parts a path so far can have used up


class Glob:
    """Matches a path a name at a time, so that a walk can stay out of folders that cannot hold a match."""

    def __init__(self, pattern: str) -> None:
        self._parts = pattern.split("/")
        self.start = self._past_stars({0})

    def step(self, positions: Positions, name: str) -> Positions:
        """Return the positions after one more name. There are none if nothing below it can match."""
        if self.accepts(positions):
            return frozenset({len(self._parts)})
        parts = [(at, self._parts[at]) for at in positions]
        return self._past_stars({at + (part != "**") for at, part in parts if name == part or fnmatchcase(name, part)})

    def accepts(self, positions: Positions) -> bool:
        return len(self._parts) in positions

    def matches(self, path: str) -> bool:
        return self.accepts(reduce(self.step, path.split("/"), self.start))

    def _past_stars(self, positions: set[int]) -> Positions:
        for at, part in enumerate(self._parts):
            if at in positions and part == "**":
                positions.add(at + 1)
        return frozenset(positions)


def fixed_folder(pattern: str, magic: str = "*?[") -> str:
    """Return the folder above a pattern's first wildcard, or all of it if it has none."""
    first = re.search(f"[{re.escape(magic)}]", pattern)
    return pattern[: pattern.rfind("/", 0, first.start())] if first else pattern
