"""Which names a user's column may have. Case does not tell names apart, as in SQL and on some disks."""

import keyword
import re
from collections.abc import Iterable

from flobject_scale.errors import UsageError
from flobject_scale.shots.columns import OF_SHOTS
from flobject_scale.store.column_tables import StoredFunction
from flobject_scale.store.tables import FRAMES

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_ALSO_OF_SHOTS = ("source_id", "parts", "events", "labels", "start_timecode", "end_timecode", "approximate")


def taken_names(other_functions: Iterable[StoredFunction]) -> dict[str, str]:
    """Return the names that a new column cannot have, in lower case, each with words for what has it."""
    taken = dict.fromkeys(FRAMES.names, "a column of frames")
    taken |= dict.fromkeys([*OF_SHOTS, *_ALSO_OF_SHOTS], "a column of shots")
    for function in other_functions:
        for name in (function.name, *function.types):
            taken[name.lower()] = f"the function {function.name}"
    return taken


def check_names(names: Iterable[object], taken: dict[str, str]) -> None:
    """Refuse names that an expression could not use, that are taken, or that differ only in case."""
    taken = dict(taken)
    for name in names:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise UsageError(
                f"a column cannot be named {name!r}; start with a letter, and use up to 64 letters, digits and "
                "underscores. `column(name=...)` gives a function another name"
            )
        if keyword.iskeyword(name):
            raise UsageError(f"a column cannot be named {name}, which is a keyword in expressions; choose another")
        if name.lower() in taken:
            raise UsageError(f"the name {name} is taken by {taken[name.lower()]}; choose another")
        taken[name.lower()] = f"the column {name}"
