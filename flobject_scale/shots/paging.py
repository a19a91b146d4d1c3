"""A page of the list of shots, at a cost that follows the page and not the store."""

from collections.abc import Iterator
from itertools import dropwhile, islice

import pyarrow.compute as pc

from flobject_scale.arguments import Filters
from flobject_scale.errors import NotFoundError
from flobject_scale.settings import Access
from flobject_scale.shots.choosing import Shot, ShotChooser, as_shots, sorted_shots
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import source_id_of

# How many names are looked at in each step. If the page is still not full, few shots pass, and all the rest are read.
_NAMES_A_STEP = (16, 16, 32, 64, 512, 4096)


def shots_after(catalogue: Catalogue, filters: Filters, access: Access, frame_id: str | None) -> Iterator[Shot]:
    """Return the shots that pass the filters, in order and lazily: all, or those after the one with `frame_id`."""
    chooser = ShotChooser(catalogue, filters, access)
    if frame_id is None:
        return _shots_from(catalogue, chooser, "")
    source = catalogue.sources.get(source_id_of(frame_id))
    if not source:
        raise NotFoundError("this store has no such shot; its source may have been changed or removed")
    shots = _shots_from(catalogue, chooser, source.source)
    return dropwhile(lambda shot: shot.source_id == source.source_id and shot.frame_id <= frame_id, shots)


def _shots_from(catalogue: Catalogue, chooser: ShotChooser, first_name: str) -> Iterator[Shot]:
    """Yield the chosen shots in order, from the source that has `first_name` on.

    Names are taken in growing steps, so that a first page reads few files. After the last step, all the rest is read.
    """
    is_remaining = pc.field("source") >= first_name
    if chooser.source_ids is None:  # if the filters name sources, only those are read anyway
        names = catalogue.names.rows(first_name)
        for count in _NAMES_A_STEP:
            name_rows = list(islice(names, count))
            shown_names = catalogue.current_names(row.source_id for row in name_rows)
            # A source with several names is listed under the one that results show.
            source_ids = {row.source_id for row in name_rows if shown_names.get(row.source_id) == row.name}
            yield from as_shots(catalogue, sorted_shots(catalogue, chooser.among(source_ids)))
            if len(name_rows) < count:
                return
            is_remaining = pc.field("source") > name_rows[-1].name
    yield from as_shots(catalogue, sorted_shots(catalogue, chooser.all()).filter(is_remaining))
