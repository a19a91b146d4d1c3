"""Names whose files are no longer there. Their sources keep their rows until they are forgotten."""

from collections import defaultdict
from collections.abc import Iterable

import pyarrow.compute as pc

from flobject_scale.files.storage import storage_for
from flobject_scale.ingest.listing.inputs import Listing
from flobject_scale.settings import Access
from flobject_scale.stages.work import Work
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Name


def absent(names: Iterable[str], access: Access) -> set[str]:
    """Return the names that are known to have no file."""
    by_storage = defaultdict(list)
    for name in names:
        by_storage[storage_for(name, access)].append(name)
    return {name for storage, its_names in by_storage.items() for name in storage.absent(its_names)}


def missing(catalogue: Catalogue, names: Iterable[str], access: Access) -> list[Name]:
    """Return the rows of those of the names that have no file now. Removed ones are left out."""
    return [row for row in catalogue.names.get_many(absent(names, access)).values() if row.outcome != "removed"]


def note_gone(work: Work, listing: Listing) -> None:
    """Mark the names that a listing should have found and did not, and unmark those that are back."""
    catalogue, present = work.catalogue, {uri for uri, each in listing.inputs.items() if each.file.version}
    expected = {name for folder in listing.folders for name in catalogue.names_below(f"{folder}/")} | {*listing.inputs}
    marked = {row.name: row for row in catalogue.troubles.where(pc.field("gone"))}
    unseen = expected - present - listing.excluded - marked.keys()
    gone = {row.name: row for row in missing(catalogue, unseen, work.settings.source) if row.source_id}
    rows = [Name(**dict(marked[name]) | {"gone": False}) for name in marked.keys() & present]
    sources, dropped = [], []
    for source in catalogue.sources.get_many(row.source_id for row in gone.values()).values():
        left = [name for name in source.names if name not in gone] or [source.source]
        rows += [gone[name].model_copy(update={"gone": True}) for name in left if name in gone]
        dropped += [gone[name] for name in source.names if name not in left]
        sources.append(source.named(left))
    if rows or dropped:
        work.commit(put=[*sources, *rows], delete=dropped)
