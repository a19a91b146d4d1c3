"""Which sources a user's names and patterns mean.

A source is named by its real path. Users may know it by a path through a linked folder, so those count too.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from functools import cache, partial

from flobject_scale.errors import UsageError
from flobject_scale.files.disk import linked_folders
from flobject_scale.files.globs import Glob, fixed_folder
from flobject_scale.files.storage import S3_SCHEME, absolute


def matching_sources(names: Sequence[str], known: Set[str], what: str) -> set[str]:
    """Return the known sources that files, folders or globs name. The files themselves need not exist any more."""
    meant: set[str] = set()
    for name in names:
        uri = name if name in known else absolute(name)
        found = {uri} & known or _having_path(known, uri, partial(_is_below, folder=uri))
        found = found or _having_path(known, fixed_folder(uri), Glob(uri).matches)
        if not found:
            raise UsageError(f"{uri} is not a {what}; name it as `flobject search` does")
        meant |= found
    return meant


def exclusion(patterns: Sequence[str], root: str) -> Callable[[str], bool]:
    """Return a test of the sources found in `root`. A pattern is a whole path, or any run of names below the root."""
    anywhere = [Glob(f"**/{pattern.rstrip('/')}") for pattern in patterns]
    whole = [Glob(absolute(pattern)) for pattern in patterns if "/" in pattern.rstrip("/")]
    paths_of = _Paths(root)

    def is_excluded(path: str) -> bool:
        below = path.removeprefix(f"{root}/")
        return any(glob.matches(below) for glob in anywhere) or any(glob.matches(path) for glob in whole)

    return lambda uri: bool(patterns) and any(map(is_excluded, paths_of(uri)))


def _having_path(sources: Set[str], root: str, test: Callable[[str], bool]) -> set[str]:
    paths_of = _Paths(root)
    return {source for source in sources if any(map(test, paths_of(source)))}


def _is_below(path: str, folder: str) -> bool:
    return path.startswith(f"{folder.rstrip('/')}/")


class _Paths:
    """Gives a source's real path, and its paths through the links below one folder."""

    def __init__(self, root: str) -> None:
        self._links = cache(lambda: {} if root.startswith(S3_SCHEME) else linked_folders(root))

    def __call__(self, uri: str) -> Iterator[str]:
        yield uri
        folder = uri if self._links() else ""
        while folder := folder.rpartition("/")[0]:
            yield from (link + uri[len(folder) :] for link in self._links().get(folder, ()))
