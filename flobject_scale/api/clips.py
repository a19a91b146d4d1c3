"""What `Store.export_clips` does: choose the clips, have workers write them, and write the card."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import asdict, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from flobject_scale.arguments import Filters, PathName, checked_filters
from flobject_scale.copies.duplicates.families import are_families_current
from flobject_scale.errors import FlobjectError, StorageError, StoreBusyError, UsageError
from flobject_scale.export.card import check_room_for_card, command_for, write_card
from flobject_scale.export.choosing import ChosenClips, choose_clips
from flobject_scale.export.clip_options import ClipOptions
from flobject_scale.export.clips import export_clips
from flobject_scale.export.funnel import Funnel
from flobject_scale.export.manifest import MANIFEST, has_clips
from flobject_scale.export.outcome import ExportedClips
from flobject_scale.export.selection import ALL_SHOTS, Selection, select_given
from flobject_scale.export.shards import export_shards
from flobject_scale.export.shares import side_lines
from flobject_scale.files.storage import Info, absolute
from flobject_scale.shots.choosing import ShotChooser, Span
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import compared_until
from flobject_scale.store.folder import Folder
from flobject_scale.upkeep.node_check import check_exporting_node
from flobject_scale.upkeep.opening import pool_of

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.cluster.pool import Pool


def request_for(spans: Iterable[Span] | None, arguments: dict[str, Any]) -> tuple[Selection, Filters, ClipOptions]:
    """Sort a Python caller's arguments into a selection, filters and options."""
    names = {field.name for field in fields(ClipOptions)}
    options = ClipOptions(**{name: value for name, value in arguments.items() if name in names})
    filters = {name: value for name, value in arguments.items() if name not in names}
    if spans is not None and filters and not options.window:
        raise TypeError("give either shots or filters")
    selection = ALL_SHOTS if spans is None else select_given(spans)
    return selection, checked_filters(filters), options


def funnel_of(store: Store, selection: Selection, filters: Filters, options: ClipOptions) -> Funnel:
    """Choose an export's clips, and write nothing."""
    if options.shares and not are_families_current(store.reader.catalogue()):
        store.progress.note("this split is provisional: the export will first look for duplicates among new sources")
    access = _with_clip_settings(store, options).settings().source  # which also checks those settings
    _note_approximate(store, options)
    return store.reader.consistently(lambda catalogue: choose_clips(catalogue, access, selection, filters, options))


def export_selection(
    store: Store, out: PathName, selection: Selection, filters: Filters, options: ClipOptions
) -> ExportedClips:
    """Bring a folder up to date with the clips that a selection, filters and options choose."""
    store = _with_clip_settings(store, options)
    settings = store.settings()
    target = Folder(absolute(out), store.folder.access)
    if options.is_training_set:
        check_room_for_card(target, store.folder)
    choose = _split_funnel_of if options.shares else funnel_of
    funnel = choose(store, selection, filters, options)
    if not len(funnel.clips):
        _report_no_clips(store, funnel, target if selection.replaces_set(options) else None)
    is_complete = selection.is_complete or bool(options.shares)  # an earlier split's clips must go
    chosen = ChosenClips(selection.key_with(filters, options), funnel.clips, is_complete)
    pool_for = partial(_pool_for, store, target)
    if options.format == "webdataset":
        # A caller's own spans replace a set of shards, though they are only added to a folder of MP4 files.
        chosen = chosen._replace(is_complete=chosen.is_complete or selection.options is None)
        exported = export_shards(store.folder, settings, chosen, options.shard_bytes, target, pool_for, store.progress)
    else:
        exported = export_clips(store.folder, settings, chosen, target, pool_for, store.progress)
    if options.is_training_set and not exported.is_unfinished:
        command = _command(store, target, selection, filters, options)
        outcome = [*exported.contents(), *side_lines(funnel.steps[-1].sides, options.shares)]
        store.reader.consistently(lambda catalogue: write_card(catalogue, target, command, funnel, outcome))
    return replace(exported, steps=funnel.steps)


def _report_no_clips(store: Store, funnel: Funnel, replaced: Folder | None) -> None:
    """Say which step left no clip. Raise if that would empty the training set in the folder `replaced`."""
    first_empty = next(step for step in funnel.steps if not step.clips)
    if first_empty is funnel.steps[0]:  # then no filter is at fault, and removed sources' clips must go
        store.progress.note(f"there are no {first_empty.name}")
        return
    reason = f"no clip is left after the step `{first_empty.name}`"
    if replaced and has_clips(replaced):
        raise FlobjectError(f"{reason}, so the folder is left as it is; --dry-run shows every step")
    store.progress.note(reason)


def _split_funnel_of(store: Store, selection: Selection, filters: Filters, options: ClipOptions) -> Funnel:
    """Choose a split's clips, from a commit at which `duplicates` has compared every source."""
    if selection.options is not None and not selection.is_complete:
        raise FlobjectError("a query failed, and a split replaces the folder's last one whole; nothing was changed")
    access = store.settings().source
    if not are_families_current(store.reader.catalogue()):
        # Refuse a bad filter now, and not after the long comparison.
        ShotChooser(store.reader.catalogue(), filters | {"without_repeats": False}, access)
        _update_duplicates(store)

    def choose(catalogue: Catalogue) -> Funnel:
        if compared_until(catalogue.state) != catalogue.state.serial:
            raise StoreBusyError(f"sources are being added to {store.folder.uri}; split it when that has finished")
        return choose_clips(catalogue, access, selection, filters, options)

    _note_approximate(store, options)
    return store.reader.consistently(choose)


def _note_approximate(store: Store, options: ClipOptions) -> None:
    """Warn of what can go wrong with sources that have had only a pass over their key frames."""
    risks = {"a window may cross a cut": options.window, "the split may miss copies of them": options.shares}
    count = store.reader.catalogue().sources.total("approximate")
    if count and any(risks.values()):
        consequences = " and ".join(risk for risk, applies in risks.items() if applies)
        store.progress.note(f"{count:,} sources have only their key frames, so {consequences}")


def _update_duplicates(store: Store) -> None:
    """Compare the new sources with the rest, going by the last `--prefer`."""
    from flobject_scale import pipeline

    store.progress.note("looking for duplicates first, so that no footage gets on two sides")
    try:
        with store._working("duplicates") as work:
            pipeline.duplicates(work)
    except (StorageError, StoreBusyError) as error:
        command = shlex.join(["flobject", "duplicates", "--store", store.folder.uri])
        raise type(error)(f"--split needs `{command}` first, which writes to the store: {error}") from error


def _with_clip_settings(store: Store, options: ClipOptions) -> Store:
    """Return a handle on the store that has the options' size and rate among its settings."""
    store = replace(store, choices={**store.choices, **options.clip_settings})
    if options.fit and not store.settings().clips.size:
        raise UsageError("--fit is for --size")
    return store


def _pool_for(store: Store, target: Folder, sources: list[Info]) -> Pool:
    """Return a pool whose nodes are first checked to reach these sources and the target."""
    settings = store.settings()
    check = partial(check_exporting_node, settings, f"{target.uri}/{MANIFEST}", sources)
    without_backups = settings.faults.model_copy(update={"backup_seconds": 0})  # both would write one file
    pool_settings = settings.model_copy(update={"faults": without_backups})
    return pool_of(store.workers, store.address, pool_settings, store.progress, lambda: check)


def _command(store: Store, target: Folder, selection: Selection, filters: Filters, options: ClipOptions) -> str:
    """Return the command that makes these clips again. It has no option that could hold a secret."""
    defaults = asdict(ClipOptions())
    given = {name: value for name, value in asdict(options).items() if value != defaults[name]}
    if options.shares:
        given["split"] = ",".join(f"{name}={share!r}" for name, share in options.shares.items())
    other_settings = [name for name in store.choices if name.startswith("clips.") and name not in options.clip_settings]
    assignments = [f"{name}={store.choices[name]}" for name in other_settings]
    places = {"store": store.folder.uri, "out": target.uri}
    return command_for(places | selection.as_options(filters) | given | {"set": assignments})
