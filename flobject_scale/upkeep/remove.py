"""Taking sources out of a store, with all that shows them, in one commit."""

from collections.abc import Callable, Sequence

from flobject_scale import pipeline
from flobject_scale.cluster.work import Work
from flobject_scale.errors import UsageError
from flobject_scale.files.naming import matching_names
from flobject_scale.files.storage import S3_SCHEME
from flobject_scale.ingest.digests import first_file, is_whole
from flobject_scale.ingest.gone import missing
from flobject_scale.ingest.identifying import learn_digests
from flobject_scale.labels.lookups import index_labelled
from flobject_scale.store import mirror
from flobject_scale.store.entries import Content, Name, Source, serials_of
from flobject_scale.store.index_files import IndexFiles
from flobject_scale.upkeep import damaged


def removal(*, undo: bool, gone: bool) -> Callable[[Work, Sequence[str]], list[str]]:
    if undo and gone:
        raise UsageError("--gone keeps nothing out, so there is nothing to undo; leave one of them out")
    return undo_remove if undo else forget_gone if gone else remove


def remove(work: Work, patterns: Sequence[str]) -> list[str]:
    """Delete sources, and have later runs leave out their names and their contents. Returns all of their names."""
    if not patterns:
        raise UsageError("name the sources to remove, or give --gone")
    paired = work.catalogue.paired_names()
    meant = work.catalogue.matching(
        patterns, lambda prefix: (r.partner for r in paired if r.partner.startswith(prefix))
    )
    learn_digests(work, work.catalogue.sources.get_many(work.catalogue.source_ids(meant)).values())
    catalogue, paired = work.catalogue, work.catalogue.paired_names()
    keys = {name: first_file(row.content) for name, row in catalogue.names.get_many(meant).items() if not row.refused}
    keys = {row.partner: row.content.partition("+")[2] for row in paired if row.partner in meant} | keys
    contents = {key for key in keys.values() if is_whole(key)}
    copies = {row.source_id for row in catalogue.contents.starting_with(contents)}
    sources = list(catalogue.sources.get_many(catalogue.source_ids(meant) | copies).values())
    keys |= {name: first_file(source.content) for source in sources for name in source.names}
    contents |= {key for key in keys.values() if is_whole(key)}
    names = meant | keys.keys()
    rows = [
        Name(name=n, outcome="removed", banned=True, content=keys[n] if keys.get(n) in contents else "") for n in names
    ]
    widows = [
        r for r in paired if r.name not in names and (r.partner in names or r.content.partition("+")[2] in contents)
    ]
    if widows or {row.name: row for row in rows} != catalogue.names.get_many(names):
        with work.writer.transaction():
            unpaired = list(catalogue.sources.get_many(row.source_id for row in widows).values())
            pipeline.forget(work, sources, unpaired=unpaired)
            # Their versions are void, so that the next run extracts them as the stills that they now are.
            voided = [row.model_copy(update={"partner": "", "version": ""}) for row in widows]
            stills = work.catalogue.with_names(map(_as_still, unpaired), voided)
            work.commit(put=[*rows, *stills, *(Content(content=key) for key in contents)])
    _clear_traces(work, sources)
    return sorted(names)


def forget_gone(work: Work, patterns: Sequence[str]) -> list[str]:
    """Drop the names that have no file any more, and the sources that have no other. They may come back."""
    catalogue = work.catalogue
    names = catalogue.matching(patterns) if patterns else catalogue.names_below("")
    gone = {row.name: row for row in missing(catalogue, names, work.settings.source)}
    sources = catalogue.sources.get_many(row.source_id for row in gone.values()).values()
    lost = [source for source in sources if gone.keys() >= {*source.names}]
    kept = [each.named(left) for each in sources if (left := [name for name in each.names if name not in gone])]
    if gone:
        with work.writer.transaction():
            pipeline.forget(work, lost)
            work.commit(put=kept, delete=gone.values())
    _clear_traces(work, lost)
    return sorted(gone)


def undo_remove(work: Work, patterns: Sequence[str]) -> list[str]:
    """Let later runs take removed sources again, under any name. Returns the names that were known."""
    if not patterns:
        raise UsageError("name the sources to let back in; `flobject status --json` lists them")
    removed = {row.name: row for row in work.catalogue.troubles.rows() if row.outcome == "removed"}
    meant = matching_names(
        patterns, lambda prefix: (name for name in removed if name.startswith(prefix)), "removed source"
    )
    keys = {removed[name].content for name in meant} - {""}
    meant |= {name for name, row in removed.items() if row.content in keys}
    contents = [row for row in work.catalogue.contents.get_many(keys).values() if not row.source_id]
    work.commit(delete=[*(Name(name=name) for name in meant), *contents])
    return sorted(meant)


def _as_still(source: Source) -> Source:
    receipts = [receipt.model_copy(update={"pairs": 0, "moving": 0}) for receipt in source.receipts]
    return source.with_receipts(receipts)


def _clear_traces(work: Work, sources: Sequence[Source]) -> None:
    """Deal with what lies outside the log, and with what was learnt from labels. A repeated command does it again."""
    damaged.scrub(work.catalogue)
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
