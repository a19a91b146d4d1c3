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
    """Return the rows of those names that have no file now. Removed names are left out."""
    return [row for row in catalogue.names.get_many(absent(names, access)).values() if row.outcome != "removed"]


def note_gone(work: Work, listing: Listing) -> None:
    """Update the stored names whose files a listing should have found and did not, and those whose files are back.

    A name with no file is deleted if its source has another name that is left. Otherwise the source keeps its first
    name, marked as gone. The mark is cleared when the file is back.
    """
    catalogue = work.catalogue
    present = {name for name, given in listing.inputs.items() if given.file.version}
    expected = set(listing.inputs)
    for folder in listing.folders:
        expected.update(catalogue.names_below(f"{folder}/"))
    marked_gone = {row.name: row for row in catalogue.troubles.where(pc.field("gone"))}
    unseen = expected - present - listing.excluded - marked_gone.keys()
    newly_gone = {row.name: row for row in missing(catalogue, unseen, work.settings.source) if row.source_id}

    returned = marked_gone.keys() & present
    changed_rows = [Name(**dict(marked_gone[name]) | {"gone": False}) for name in returned]
    dropped_rows = []
    sources = []
    for source in catalogue.sources.get_many(row.source_id for row in newly_gone.values()).values():
        kept_names = [name for name in source.names if name not in newly_gone]
        if not kept_names:
            kept_names = [source.source]
            changed_rows.append(newly_gone[source.source].model_copy(update={"gone": True}))
        dropped_rows += [newly_gone[name] for name in source.names if name not in kept_names]
        sources.append(source.named(kept_names))
    if changed_rows or dropped_rows:
        work.commit(put=[*sources, *changed_rows], delete=dropped_rows)
