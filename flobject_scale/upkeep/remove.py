"""Taking sources out of a store, with all that shows them, in one commit."""

import posixpath
import shlex
from collections.abc import Callable, Iterable, Sequence

import pyarrow.compute as pc

from flobject_scale import pipeline
from flobject_scale.cluster.work import Work
from flobject_scale.errors import UsageError
from flobject_scale.files.naming import matching_names
from flobject_scale.files.storage import S3_SCHEME, storage_for
from flobject_scale.ingest.gone import missing
from flobject_scale.ingest.identifying import learn_digests
from flobject_scale.labels.lookups import index_labelled
from flobject_scale.objects.groups import drop_if_empty, groups_of
from flobject_scale.settings import Access
from flobject_scale.store import mirror
from flobject_scale.store.digests import first_file, is_whole, second_file, spotted_key
from flobject_scale.store.entries import Content, Name, Source, serials_of
from flobject_scale.store.index_files import IndexFiles
from flobject_scale.upkeep import damaged


def removal(*, undo: bool, gone: bool) -> Callable[[Work, Sequence[str]], list[str]]:
    if undo and gone:
        raise UsageError("--gone keeps nothing out, so there is nothing to undo; leave one of them out")
    return undo_remove if undo else forget_gone if gone else remove


def remove(work: Work, patterns: Sequence[str]) -> list[str]:
    """Delete sources, and have later runs leave out the given names and their contents. Returns all of their names."""
    if not patterns:
        raise UsageError("name the sources to remove, or give --gone")
    pairs = work.catalogue.paired_names()
    given = work.catalogue.matching(
        patterns, lambda prefix: (row.partner for row in pairs if row.partner.startswith(prefix))
    )
    learn_digests(work, work.catalogue.sources.get_many(work.catalogue.source_ids(given)).values())
    catalogue, pairs = work.catalogue, list(work.catalogue.names.get_many(row.name for row in pairs).values())
    keys = {row.partner: second_file(row.content) for row in pairs if row.partner in given}
    keys |= {name: first_file(row.content) for name, row in catalogue.names.get_many(given).items() if row.content}
    keys = {name: key for name, key in keys.items() if is_whole(key)}
    contents = set(keys.values())

    copies = {key for ids in catalogue.holders(contents).values() for key in ids}
    sources = list(catalogue.sources.get_many(catalogue.source_ids(given) | copies).values())
    keys |= {name: first_file(each.content) for each in sources if is_whole(each.content) for name in each.names}
    spotted = [each for each in sources if each.spots and not is_whole(each.content)]
    keys |= {name: spotted_key(each.content, each.spots) for each in spotted for name in each.names}
    contents |= {keys[each.source] for each in spotted}
    names = given.union(*(source.names for source in sources))
    rows = {
        name: Name(name=name, outcome="removed", banned=name in given, content=keys.get(name, "")) for name in names
    }
    # A pair whose second image goes is left as a still.
    halved = [
        row for row in pairs if row.name not in names and (row.partner in given or second_file(row.content) in contents)
    ]
    unpaired = list(catalogue.sources.get_many(row.source_id for row in halved).values())
    if halved or rows != catalogue.names.get_many(names):
        with work.writer.transaction():
            _forget(work, sources, unpaired)
            work.commit(put=[*rows.values(), *(Content(content=key) for key in contents)])
            _keep_as_stills(work, unpaired, halved)
    _clear_traces(work, [*sources, *unpaired])
    return sorted(names)


def forget_gone(work: Work, patterns: Sequence[str]) -> list[str]:
    """Drop the names that have no file any more, and the sources that have no other. They may come back."""
    catalogue = work.catalogue
    names = catalogue.matching(patterns) if patterns else catalogue.names_below("")
    gone = {row.name: row for row in missing(catalogue, names, work.settings.source)}
    if not patterns and (bare := _bare_folders(gone, work.settings.source)):
        work.progress.note(
            f"keeping the sources of {len(bare):,} folders that have no files, as on a disk that is not mounted; "
            f"to forget them, name the folder: flobject remove --gone {shlex.quote(min(bare))}"
        )
        gone = {name: row for name, row in gone.items() if posixpath.dirname(name) not in bare}
    sources = catalogue.sources.get_many(row.source_id for row in gone.values()).values()
    lost = [source for source in sources if gone.keys() >= {*source.names}]
    kept = [each.named(left) for each in sources if (left := [name for name in each.names if name not in gone])]
    if gone:
        with work.writer.transaction():
            _forget(work, lost)
            work.commit(put=kept, delete=gone.values())
    _clear_traces(work, lost)
    return sorted(gone)


def undo_remove(work: Work, patterns: Sequence[str]) -> list[str]:
    """Let later runs take removed sources again, under any name. Returns the names that were known."""
    if not patterns:
        raise UsageError("name the sources to let back in; `flobject status --json` lists them")
    removed = {row.name: row for row in work.catalogue.troubles.where(pc.field("outcome") == "removed")}
    meant = matching_names(
        patterns, lambda prefix: (name for name in removed if name.startswith(prefix)), "removed source"
    )
    keys = {removed[name].content for name in meant} - {""}
    meant |= {name for name, row in removed.items() if row.content in keys}
    contents = [row for row in work.catalogue.contents.get_many(keys).values() if not row.source_id]
    work.commit(delete=[*(Name(name=name) for name in meant), *contents])
    return sorted(meant)


def _forget(work: Work, sources: Sequence[Source], unpaired: Sequence[Source] = ()) -> None:
    groups = groups_of(work.catalogue, sources)
    pipeline.forget(work, sources, unpaired)
    drop_if_empty(work, groups)


def _bare_folders(names: Iterable[str], access: Access) -> set[str]:
    folders = set(map(posixpath.dirname, names))
    return {folder for folder in folders if not any(storage_for(folder, access).walk(folder))}


def _keep_as_stills(work: Work, pairs: Iterable[Source], names: Iterable[Name]) -> None:
    stills = [
        pair.model_copy(update={"content": first_file(pair.content)}).with_receipts(
            receipt.model_copy(update={"pairs": 0, "moving": 0}) for receipt in pair.receipts
        )
        for pair in pairs
    ]
    rows = [row.model_copy(update={"partner": "", "version": ""}) for row in names]  # the next run reads them
    contents, outdated = work.catalogue.contents_of(stills)
    work.commit(put=[*rows, *work.catalogue.with_names(stills, rows), *contents], delete=outdated)


def _clear_traces(work: Work, sources: Sequence[Source]) -> None:
    """Deal with what lies outside the log, and with what was learnt from labels. A repeated command does it again."""
    damaged.scrub(work, sources)
    mirror.drop_unlisted(work.folder, work.state.of_kind("index"))
    pipeline.update(work, "detector")
    index_labelled(work)
    serials = serials_of(sources)
    if any(f.covers_any(serials) for key in work.state.recipes for f in IndexFiles.of(work.state, key).segments):
        work.progress.note("the index keeps short codes of the frames, which match nothing, until `flobject compact`")
    if work.folder.uri.startswith(S3_SCHEME):
        work.progress.note(
            "if the bucket keeps old versions, their pictures are still in those; "
            "another machine drops its copy of the index at its next search"
        )
