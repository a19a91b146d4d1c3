"""The arguments that the Python calls share, and their checks."""

import os
from collections.abc import Iterable

from flobject_scale.errors import UsageError

Name = str | os.PathLike[str]
Names = Name | Iterable[Name]


def listed(names: Names) -> list[str]:
    return [os.fspath(name) for name in ([names] if isinstance(names, str | os.PathLike) else names)]


def require_at_least(least: float, /, **values: float) -> None:
    for name, value in values.items():
        if not value >= least:
            raise UsageError(f"{name} cannot be {value}; give {least} or more")
