"""Which files a user's names and patterns mean.

A file is known by its real path. Users may know it by a path through a linked folder, so those count too.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from flobject_scale.errors import UsageError
from flobject_scale.files.disk import linked_folders
from flobject_scale.files.globs import Glob, fixed_folder
from flobject_scale.files.storage import absolute, as_unicode, is_in_bucket

Known = Callable[[str], Iterable[str]]  # gives the known names that have a prefix


def matching_names(patterns: Sequence[str], known: Known, what: str) -> set[str]:
    """Return the known names that a user's files, folders or globs mean. The files need not exist any more.

    `known(prefix)` gives the names with that prefix. Each pattern is tried as a file, then as a folder, and then as a
    glob. One that means nothing raises an error, which says that it is not a `what`.
    """
    names: set[str] = set()
    for pattern in patterns:
        uri = as_unicode(absolute(pattern))
        matches = _exact_names({as_unicode(pattern), uri}, known)
        if not matches:
            matches = set(_Links(uri).known_below(known))
        if not matches:
            matches = _glob_matches(uri, known)
        if not matches:
            raise UsageError(f"{uri} is not a {what}; name it as `flobject search` does")
        names |= matches
    return names


def _exact_names(spellings: set[str], known: Known) -> set[str]:
    """Return those spellings of a path that are known names."""
    return {spelling for spelling in spellings if "/" in spelling and spelling in known(spelling)}


def _glob_matches(pattern: str, known: Known) -> set[str]:
    """Return the known names that match an absolute glob, by their real paths or through a link."""
    root = fixed_folder(pattern)
    if root == pattern:  # it has no wildcard
        return set()
    links = _Links(root, pattern[len(root) + 1 :])
    glob = Glob(pattern)
    return {name for name in links.known_below(known) if any(map(glob.matches, links.paths_of(name)))}


def exclusion(patterns: Sequence[str], root: str) -> Callable[[str], bool]:
    """Return a function that tells whether `--exclude` leaves out a file that was found in `root`.

    A pattern is a whole path, or any run of names below the root.
    """
    relative_globs = [Glob(f"**/{pattern.rstrip('/')}") for pattern in patterns]
    absolute_globs = [Glob(absolute(pattern)) for pattern in patterns if "/" in pattern.rstrip("/")]
    links = _Links(root)

    def is_excluded(path: str) -> bool:
        """Tell whether one of a file's paths matches any pattern."""
        below = path.removeprefix(f"{root}/")
        return any(glob.matches(below) for glob in relative_globs) or any(glob.matches(path) for glob in absolute_globs)

    return lambda uri: bool(patterns) and any(map(is_excluded, links.paths_of(uri)))


class _Links:
    """The linked folders below one folder, as far as a pattern reaches from there."""

    def __init__(self, root: str, pattern: str = "**") -> None:
        self._root = root
        self._pattern = pattern

    @cached_property
    def _by_target(self) -> dict[str, list[str]]:
        """The links' paths, by the folder that they lead to."""
        return {} if is_in_bucket(self._root) else linked_folders(self._root, self._pattern)

    def known_below(self, known: Known) -> Iterator[str]:
        """Yield the known names below the root, and below the targets of its links."""
        for folder in (self._root, *self._by_target):
            yield from known(f"{as_unicode(folder).rstrip('/')}/")

    def paths_of(self, uri: str) -> Iterator[str]:
        """Yield a file's real path, and its path through each link to a folder above it."""
        yield uri
        if not self._by_target:
            return
        folder = uri.rpartition("/")[0]
        while folder:
            for link in self._by_target.get(folder, ()):
                yield link + uri[len(folder) :]
            folder = folder.rpartition("/")[0]
