"""What a `remove` is to do. Planning only reads, so a dry run or a refusal leaves the store as it was."""

import posixpath
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow.compute as pc

from flobject_scale.errors import UsageError
from flobject_scale.files.naming import matching_names
from flobject_scale.ingest.listing.gone import absent
from flobject_scale.settings import Access
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.digests import first_file, is_whole
from flobject_scale.store.entries import NAME_ONLY, Content, Name, Source, serials_of
from flobject_scale.store.label_tables import labelled_images
from flobject_scale.store.pages import CatalogueRow
from flobject_scale.upkeep.identical import keys_of, names_with
from flobject_scale.upkeep.unmounted import perhaps_unmounted

_LISTED_NAMES = 10
_FEW_SHARDS = 16


class RemovalRequest(NamedTuple):
    """The arguments of `Store.remove`."""

    patterns: Sequence[str]
    undo: bool = False
    gone: bool = False
    only_these: bool = False
    all_names: bool = False
    with_labels: bool = False


@dataclass
class Removal:
    """A planned `remove`: what it deletes, and the catalogue's rows to put and to delete."""

    names: list[str]  # that leave the store, or that are let back in
    deleted: list[Source] = field(default_factory=list)  # with all their rows
    heirs: dict[str, Source] = field(default_factory=dict)  # by a deleted source's id: an identical one that stays
    unpaired: list[Source] = field(default_factory=list)  # pairs that become stills
    put: list[CatalogueRow] = field(default_factory=list)
    delete: list[CatalogueRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_small(self) -> bool:
        """Whether it rewrites too few shards to be worth starting workers."""
        return len(serials_of([*self.deleted, *self.unpaired])) <= _FEW_SHARDS

    def summary(self, catalogue: Catalogue) -> str:
        """Return a line that says what would be lost."""
        frames = sum(source.frames for source in self.deleted)
        deleted_ids = {source.source_id for source in self.deleted}
        labelled = _labelled_ids(catalogue) & (deleted_ids - self.heirs.keys())
        return (
            f"sources to delete: {len(self.deleted):,}, with {frames:,} frames; labelled pictures among them: "
            f"{len(labelled):,}; pairs to become stills: {len(self.unpaired):,}"
        )


def plan_removal(catalogue: Catalogue, request: RemovalRequest, access: Access) -> Removal:
    """Return what the request means for a store. Raises `UsageError` if that is in doubt."""
    if sum([request.undo, request.gone, request.only_these, request.all_names]) > 1:
        raise UsageError("give only one of --undo, --gone, --only-these and --all-names")
    if request.with_labels and not request.gone:
        raise UsageError("--with-labels is for --gone; any other removal takes a source's labels anyway")
    if request.undo:
        return _plan_undo(catalogue, request.patterns)
    if request.gone:
        return _plan_gone(catalogue, request, access)
    return _plan_named(catalogue, request, access)


def _plan_named(catalogue: Catalogue, request: RemovalRequest, access: Access) -> Removal:
    """Plan the removal of the names that the patterns mean.

    If other names have the same content, the request must say whether they stay or go too.
    """
    if not request.patterns:
        raise UsageError("name the sources to remove, or give --gone")
    pairs = catalogue.paired_names()
    matched = catalogue.matching(
        request.patterns, lambda prefix: (row.partner for row in pairs if row.partner.startswith(prefix))
    )
    rows = catalogue.names.get_many(matched)
    # Leave alone a name that was removed before. If its content was kept under other names, that stays unless
    # --all-names is given. If its content was banned with it, --only-these must not lift that ban.
    already_out = {name for name, row in rows.items() if row.is_removed_by_name_only and not request.all_names}
    already_out |= {name for name, row in rows.items() if row.banned and request.only_these}
    given = matched - already_out

    keys = keys_of(catalogue, given, pairs, access)
    other_keys = _other_names(catalogue, given, keys, pairs, access)
    if other_keys and not (request.only_these or request.all_names):
        raise UsageError(_ambiguity_message(sorted(other_keys)))

    if request.only_these:  # ban the names, but not their contents
        removal = _without_names(catalogue, given)
        removal.heirs = _heirs(catalogue, removal.deleted, keys, other_keys)
        removal.put += [_removed_row(name, keys.get(name, "") + NAME_ONLY, banned=True) for name in given]
    else:
        removal = _without_contents(catalogue, given, keys | other_keys)
    _drop_second_images(catalogue, removal, pairs)
    removal.names = sorted({*removal.names, *already_out})
    return removal


def _other_names(
    catalogue: Catalogue, given: set[str], keys: Mapping[str, str], pairs: Sequence[Name], access: Access
) -> dict[str, str]:
    """Return the further names that have the given names' contents, each with its key if that is known."""
    other_keys: dict[str, str] = {}
    for source in catalogue.sources.get_many(catalogue.source_ids(given)).values():
        given_name = next(name for name in source.names if name in given)
        other_keys |= dict.fromkeys(source.names, keys.get(given_name, ""))
    other_keys |= names_with(catalogue, set(keys.values()), pairs, access)
    return {name: key for name, key in other_keys.items() if name not in given}


def _ambiguity_message(others: list[str]) -> str:
    """Return the error for a removal whose content is also stored under these other names."""
    listed = ", ".join(others[:_LISTED_NAMES])
    if len(others) > _LISTED_NAMES:
        listed += f" and {len(others) - _LISTED_NAMES:,} more (--all-names --dry-run lists them)"
    return (
        f"nothing was removed, because the same content is also stored as {listed}; "
        "add --only-these to forget the given names and keep the content, with its rows and labels, under the others, "
        "or --all-names to remove it under all of them"
    )


def _without_names(catalogue: Catalogue, names: Collection[str]) -> Removal:
    """Return a removal that takes names from their sources, and deletes the sources that have no other."""
    removal = Removal(sorted(names))
    for source in catalogue.sources.get_many(catalogue.source_ids(names)).values():
        kept_names = [name for name in source.names if name not in names]
        if kept_names:
            removal.put.append(source.named(kept_names))
        else:
            removal.deleted.append(source)
    return removal


def _without_contents(catalogue: Catalogue, given: set[str], keys: Mapping[str, str]) -> Removal:
    """Return a removal of the `given` names and of their copies, which also keeps their contents out of later runs.

    `keys` has the content key of each name, given or copy, where that is known. A given name is banned for good, while
    a copy's name is let in again if its file changes.
    """
    names = given | keys.keys()
    # A copy may be a pair's second image whose file has since changed, and been stored on its own. That source stays.
    rows = catalogue.names.get_many(names - given)
    changed = {name for name, row in rows.items() if _has_other_content(row, keys[name])}
    removal = _without_names(catalogue, names - changed)
    removal.names = sorted(names)
    removal.put += [_removed_row(name, keys.get(name, ""), banned=name in given) for name in names - changed]
    removal.put += [Content(content=key) for key in set(keys.values()) if key]
    return removal


def _has_other_content(row: Name, key: str) -> bool:
    """Tell whether a name has a source whose first file is known to differ from that content key."""
    stored_key = first_file(row.content)
    return bool(row.source_id and key) and is_whole(stored_key) and stored_key != key


def _removed_row(name: str, content: str, *, banned: bool) -> Name:
    """Return the row of a removed name. A banned one stays out even if its file changes."""
    return Name(name=name, outcome="removed", banned=banned, content=content)


def _heirs(
    catalogue: Catalogue, deleted: Sequence[Source], keys: Mapping[str, str], others: Mapping[str, str]
) -> dict[str, Source]:
    """Return, by a deleted source's id, a source with the same content that stays and can take over its labels.

    `keys` has the content keys of the names that go, and `others` those of the names that stay.
    """
    rows = catalogue.names.get_many(others)
    sources = catalogue.sources.get_many(row.source_id for row in rows.values())
    staying = {others[name]: sources[row.source_id] for name, row in sorted(rows.items()) if row.frames}
    heirs = {}
    for source in deleted:
        key = keys.get(source.source)
        if key is not None and key in staying:
            heirs[source.source_id] = staying[key]
    return heirs


def _drop_second_images(catalogue: Catalogue, removal: Removal, pairs: Sequence[Name]) -> None:
    """Extend a removal, so that a pair whose second image goes, and whose first stays, becomes a still."""
    going = set(removal.names)
    staying = [row for row in pairs if row.name not in going]
    unpaired_rows = [row for row in staying if row.partner in going]
    still_paired = {row.source_id for row in staying if row.partner not in going}
    # Clearing the version makes the next run read the first image again. It needs a source of its own if its old one
    # stays a pair under another name.
    removal.put += [row.model_copy(update={"partner": "", "version": ""}) for row in unpaired_rows]
    removal.unpaired = list(
        catalogue.sources.get_many({row.source_id for row in unpaired_rows} - still_paired).values()
    )


def _plan_gone(catalogue: Catalogue, request: RemovalRequest, access: Access) -> Removal:
    """Plan to forget the names whose files no longer exist.

    Unless the request says otherwise, it keeps those on a disk that may not be mounted, and pictures that have labels.
    """
    names = catalogue.matching(request.patterns) if request.patterns else catalogue.names_below("")
    missing = absent(names, access)
    gone = {name: row for name, row in catalogue.names.get_many(missing).items() if row.outcome != "removed"}
    notes = []
    doubtful = set() if request.patterns else perhaps_unmounted(catalogue, gone.values(), missing)
    if doubtful:
        folder = shlex.quote(posixpath.dirname(min(doubtful)))
        notes.append(
            f"keeping {len(doubtful):,} missing files that may be on a disk that is not mounted; "
            f"to forget them, name their folder: flobject remove --gone {folder}"
        )
        gone = {name: row for name, row in gone.items() if name not in doubtful}
    labelled = set() if request.with_labels else _last_names_of_labelled(catalogue, gone)
    if labelled:
        notes.append(
            f"keeping {len(labelled):,} missing pictures that have labels, such as {min(labelled)}; if they have "
            "moved, `flobject run` on their new place finds them, and if not, add --with-labels"
        )
        gone = {name: row for name, row in gone.items() if name not in labelled}
    removal = _without_names(catalogue, gone)
    removal.delete += gone.values()
    removal.notes = notes
    return removal


def _last_names_of_labelled(catalogue: Catalogue, gone: Mapping[str, Name]) -> set[str]:
    """Return the names of the labelled pictures all of whose names are gone."""
    ids = _labelled_ids(catalogue) & {row.source_id for row in gone.values()}
    sources = catalogue.sources.get_many(ids).values()
    return {name for source in sources if gone.keys() >= set(source.names) for name in source.names}


def _labelled_ids(catalogue: Catalogue) -> set[str]:
    """Return the source ids of the labelled pictures, or none if the labels' file is marked as damaged."""
    if any(file.path in catalogue.state.damaged for file in catalogue.state.of_kind("labels")):
        return set()  # the next writer sets them aside
    return set(labelled_images(catalogue)["source_id"].to_pylist())


def _plan_undo(catalogue: Catalogue, patterns: Sequence[str]) -> Removal:
    """Plan to let the removed names that match the patterns back in, so that the next run extracts them.

    It deletes their rows, the rows that ban their contents, and the rows of other names that were kept out as copies.
    """
    if not patterns:
        raise UsageError("name the sources to let back in; `flobject status --json` lists them")
    removed = {row.name: row for row in catalogue.troubles.where(pc.field("outcome") == "removed")}
    names = matching_names(
        patterns, lambda prefix: (name for name in removed if name.startswith(prefix)), "removed source"
    )
    keys = {removed[name].removed_content for name in names} - {""}
    bans = [row for row in catalogue.contents.get_many(keys).values() if row.is_removed]
    banned_keys = {row.content for row in bans}
    names |= {name for name, row in removed.items() if row.content in banned_keys}
    return Removal(sorted(names), delete=[*(Name(name=name) for name in names), *bans])
