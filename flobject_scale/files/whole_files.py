"""Reading a user's file into memory at once, within a limit for its kind."""

from typing import NamedTuple

from flobject_scale.errors import BadInputError
from flobject_scale.files.storage import Info, storage_for
from flobject_scale.settings import Access


class Limit(NamedTuple):
    """The largest size for one kind of file, with the words for the error."""

    kind: str
    megabytes: int
    advice: str


LIST = Limit("a list", 1000, "split it")  # ten million paths
COORDINATES = Limit("points or boxes", 20, "split it")
CLASS_NAMES = Limit("class names", 50, "check the path")
ANNOTATIONS = Limit("an annotation file", 2000, "split it")  # four times COCO's training set


class TooLargeError(BadInputError):
    """A file was refused by its size, unread."""


def read_whole(file: Info, limit: Limit, access: Access) -> bytes:
    """Return all of a file's bytes, or raise `TooLargeError` if it is over the limit."""
    if file.size > limit.megabytes * 10**6:
        raise TooLargeError(f"{file.uri} is over the limit of {limit.megabytes:,} MB for {limit.kind}; {limit.advice}")
    return storage_for(file.uri, access).read(file.uri)
