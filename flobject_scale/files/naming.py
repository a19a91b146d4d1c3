"""Which files a user's names and patterns mean.

A file is known by its real path. Users may know it by a path through a linked folder, so those count too.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from flobject_scale.errors import UsageError
from flobject_scale.files.disk import linked_folders
from flobject_scale.files.globs import Glob, fixed_folder
from flobject_scale.files.storage import S3_SCHEME, absolute, as_unicode

Known = Callable[[str], Iterable[str]]  # gives the known names that have a prefix


def matching_names(patterns: Sequence[str], known: Known, what: str) -> set[str]:
    """Return the known names that files, folders or globs mean. The files themselves need not exist any more."""
    meant: set[str] = set()
    for pattern in patterns:
        uri = as_unicode(absolute(pattern))
        found = {name for each in (as_unicode(pattern), uri) if ("/" in each) for name in known(each) if name == each}
        found = found or set(_Links(uri).known_below(known))
        if not found and (root := fixed_folder(uri)) != uri:
            links = _Links(root, uri[len(root) + 1 :])
            glob = Glob(uri)
            found = {name for name in links.known_below(known) if any(map(glob.matches, links.paths_of(name)))}
        if not found:
            raise UsageError(f"{uri} is not a {what}; name it as `flobject search` does")
        meant |= found
    return meant


def exclusion(patterns: Sequence[str], root: str) -> Callable[[str], bool]:
    """Return a test of the files found in `root`. A pattern is a whole path, or any run of names below the root."""
    anywhere = [Glob(f"**/{pattern.rstrip('/')}") for pattern in patterns]
    whole = [Glob(absolute(pattern)) for pattern in patterns if "/" in pattern.rstrip("/")]
    links = _Links(root)

    def is_excluded(path: str) -> bool:
        below = path.removeprefix(f"{root}/")
        return any(glob.matches(below) for glob in anywhere) or any(glob.matches(path) for glob in whole)

    return lambda uri: bool(patterns) and any(map(is_excluded, links.paths_of(uri)))


class _Links:
    """The linked folders below one folder, as far as a pattern reaches from there."""

    def __init__(self, root: str, pattern: str = "**") -> None:
        self._root = root
        self._pattern = pattern

    @cached_property
    def _by_target(self) -> dict[str, list[str]]:
        return {} if self._root.startswith(S3_SCHEME) else linked_folders(self._root, self._pattern)

    def known_below(self, known: Known) -> Iterator[str]:
        return (
            name for folder in (self._root, *self._by_target) for name in known(f"{as_unicode(folder).rstrip('/')}/")
        )

    def paths_of(self, uri: str) -> Iterator[str]:
        """Yield a file's real path, and its paths through the links."""
        yield uri
        folder = uri if self._by_target else ""
        while folder := folder.rpartition("/")[0]:
            yield from (link + uri[len(folder) :] for link in self._by_target.get(folder, ()))
