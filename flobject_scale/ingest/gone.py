"""Names whose files are no longer there. Their sources keep their rows until they are forgotten."""

from collections.abc import Iterable

from flobject_scale.cluster.work import Work
from flobject_scale.ingest.inputs import Listing, find_again
from flobject_scale.settings import Access
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Name


def missing(catalogue: Catalogue, names: Iterable[str], access: Access) -> list[Name]:
    """Return the rows of those of the names that have no file now. Removed ones are left out."""
    found = find_again(((name, "video", "") for name in names), access)
    rows = catalogue.names.get_many(each.file.uri for each in found if not each.version)
    return [row for row in rows.values() if row.outcome != "removed"]


def note_gone(work: Work, listing: Listing) -> None:
    """Mark the names that a listing should have found and did not, and unmark those that are back."""
    catalogue, present = work.catalogue, {uri for uri, each in listing.inputs.items() if each.file.version}
    expected = {name for folder in listing.folders for name in catalogue.names_below(f"{folder}/")} | {*listing.inputs}
    marked = {row.name: row for row in catalogue.troubles.rows() if row.gone}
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
