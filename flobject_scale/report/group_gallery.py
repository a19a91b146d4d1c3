"""The report's pictures of discovered objects."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from flobject_scale.errors import NotFoundError
from flobject_scale.objects.groups import Group, list_groups
from flobject_scale.objects.stored import object_by_id
from flobject_scale.store.catalogue import Catalogue

_GROUPS = 40
_SIDE = 100


def cut_outs(catalogue: Catalogue) -> list[tuple[Group, np.ndarray]]:
    """Return the largest groups that are not hidden, each with a strip of its best objects from various sources."""
    groups = [group for group in list_groups(catalogue) if not group.hidden][:_GROUPS]
    return [(group, np.hstack(tiles)) for group in groups if (tiles := list(_tiles(catalogue, group)))]


def _tiles(catalogue: Catalogue, group: Group) -> Iterator[np.ndarray]:
    for key in group.examples:
        with suppress(NotFoundError):  # it was in a damaged file, and has yet to be extracted again
            yield object_by_id(catalogue, key).cut_out(_SIDE)
