"""Which of a store's sources a user's names mean."""

from collections.abc import Sequence, Set
from fnmatch import fnmatchcase

from flobject_scale.errors import UsageError
from flobject_scale.store.storage import absolute


def matching_sources(names: Sequence[str], known: Set[str], what: str) -> set[str]:
    """A name is a source, a folder of sources or a glob. The files themselves need not exist any more."""
    meant: set[str] = set()
    for name in names:
        uri = name if name in known else absolute(name)
        found = {uri} & known or {source for source in known if source.startswith(f"{uri.rstrip('/')}/")}
        parts = uri.split("/")
        found = found or {source for source in known if _glob_matches(source.split("/"), parts)}
        if not found:
            raise UsageError(f"{uri} is not a {what}; name it as `flobject search` does")
        meant |= found
    return meant


def _glob_matches(names: list[str], patterns: list[str]) -> bool:
    """As in a shell, `*` stays within one name and `**` crosses folders. A folder that matches takes all below it."""
    if not patterns or not names:
        return not patterns
    if patterns[0] == "**":
        return _glob_matches(names, patterns[1:]) or _glob_matches(names[1:], patterns)
    return (names[0] == patterns[0] or fnmatchcase(names[0], patterns[0])) and _glob_matches(names[1:], patterns[1:])
