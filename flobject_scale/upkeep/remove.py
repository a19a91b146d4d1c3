"""Taking sources out of a store, with all that shows them, in one commit."""

from collections.abc import Iterable, Sequence

from flobject_scale import pipeline
from flobject_scale.files.storage import is_in_bucket
from flobject_scale.labels.label_rows import hand_on_labels
from flobject_scale.labels.lookups import index_labelled
from flobject_scale.stages.work import Work
from flobject_scale.store.digests import first_file
from flobject_scale.store.entries import Source, serials_of
from flobject_scale.store.index_files import IndexFiles
from flobject_scale.store.log import Record
from flobject_scale.upkeep import damaged
from flobject_scale.upkeep.removal import Removal


def remove(work: Work, removal: Removal) -> None:
    """Carry out a removal that was planned on this writer's catalogue."""
    changes, _ = work.catalogue.record_of(removal.put, removal.delete)
    if removal.deleted or changes != Record():
        with work.writer.transaction():
            hand_on_labels(work, removal.heirs, removal.deleted)
            pipeline.forget(work, removal.deleted, removal.unpaired)
            work.commit(put=removal.put, delete=removal.delete)
            _keep_as_stills(work, (pair.source_id for pair in removal.unpaired))
    _clear_traces(work, [*removal.deleted, *removal.unpaired])


def _keep_as_stills(work: Work, pair_ids: Iterable[str]) -> None:
    """Change the catalogue's rows of pairs that have lost their second images: each gets its first image's key."""
    stills = []
    for pair in work.catalogue.sources.get_many(pair_ids).values():
        receipts = [receipt.model_copy(update={"pairs": 0, "moving": 0}) for receipt in pair.receipts]
        stills.append(pair.model_copy(update={"content": first_file(pair.content)}).with_receipts(receipts))
    contents, outdated = work.catalogue.contents_of(stills)
    work.commit(put=[*work.catalogue.with_names(stills), *contents], delete=outdated)


def _clear_traces(work: Work, sources: Sequence[Source]) -> None:
    """After a removal, clear the sources from damaged copies, and learn from labels again.

    What cannot be cleared is noted. This runs even if nothing was removed, so repeating a killed command finishes it.
    """
    damaged.scrub(work, sources)
    pipeline.update(work, "detector")
    index_labelled(work)
    serials = serials_of(sources)
    segments = [segment for key in work.state.recipes for segment in IndexFiles.of(work.state, key).segments]
    if any(segment.covers_any(serials) for segment in segments):
        work.progress.note("the index keeps short codes of the frames, which match nothing, until `flobject compact`")
    if is_in_bucket(work.folder.uri):
        work.progress.note(
            "if the bucket keeps old versions, their pictures are still in those; "
            "another machine drops their vectors from its cache at its next search"
        )
