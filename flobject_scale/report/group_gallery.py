"""The report's pictures of discovered objects and tracks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from flobject_scale.errors import NotFoundError
from flobject_scale.objects.groups import Group, list_groups
from flobject_scale.objects.stored import object_by_id
from flobject_scale.stages.work import evenly_spaced
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import File
from flobject_scale.store.object_tables import MEMBER_TABLES, member_files

_GROUPS = 40
_SIDE = 100
_MOST_BYTES = 32 * 2**20  # of each table; about 30,000 objects


class GroupGallery(NamedTuple):
    strips: list[tuple[Group, np.ndarray]]  # each group, with its best members side by side
    is_sampled: bool  # whether the groups' counts are of a part of the members


def cut_outs(catalogue: Catalogue) -> GroupGallery:
    """Return the largest groups that are not hidden, each with a strip of its best members from various sources."""
    files = [file for place in MEMBER_TABLES for file in sampled_files(catalogue.state.of_kind(place))]
    groups = [group for group in list_groups(catalogue, files) if not group.hidden]
    strips = []
    for group in groups[:_GROUPS]:
        if tiles := list(_tiles(catalogue, group)):
            strips.append((group, np.hstack(tiles)))
    return GroupGallery(strips, is_sampled=len(files) < len(member_files(catalogue.state)))


def sampled_files(files: Sequence[File]) -> list[File]:
    """Return some of a table's files, from all over the store, so that the report costs the same in one of any size."""
    size = sum(file.size for file in files)
    if size <= _MOST_BYTES:
        return list(files)
    in_order = sorted(files, key=lambda file: file.span or (0, 0))
    return evenly_spaced(in_order, math.ceil(len(files) * _MOST_BYTES / size))


def _tiles(catalogue: Catalogue, group: Group) -> Iterator[np.ndarray]:
    for key in group.examples:
        with suppress(NotFoundError):  # it was in a damaged file, and has yet to be extracted again
            yield object_by_id(catalogue, key).cut_out(_SIDE)
