"""How a command names a function: FILE.py:NAME or MODULE:NAME."""

from typing import NamedTuple

from flobject_scale.errors import UsageError

METAVAR = "FILE.py:NAME"  # `submit` knows by this that a parameter names a function


class Reference(NamedTuple):
    location: str  # a file's path, or a module's dotted name
    name: str

    @classmethod
    def parse(cls, text: str) -> "Reference":
        """Parse FILE.py:NAME or MODULE:NAME, or raise `UsageError`."""
        location, _, name = text.rpartition(":")
        reference = cls(location, name)
        is_module = all(part.isidentifier() for part in location.split("."))
        if not (name.isidentifier() and (reference.is_file or is_module)):
            raise UsageError(f"{text} names no function; write FILE.py:NAME or MODULE:NAME")
        return reference

    @property
    def is_file(self) -> bool:
        return self.location.endswith(".py")

    def __str__(self) -> str:
        return f"{self.location}:{self.name}"
