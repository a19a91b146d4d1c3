"""Making videos due for tracking again. It stands apart from the stage, which loads the tracker's kernels."""

from collections.abc import Sequence

from flobject_scale.objects.indexing import reopen_tracks
from flobject_scale.stages.table_files import delete_source_rows, reopen
from flobject_scale.stages.work import Work
from flobject_scale.store.entries import Source, serials_of
from flobject_scale.store.layout import TRACK_TABLES
from flobject_scale.store.track_tables import files_about


def forget_tracks(work: Work, sources: Sequence[Source]) -> None:
    """Delete the tracklets and tracks of sources that stay in the store, so that they are due again."""
    serials = serials_of(sources)
    reopen_tracks(work, files_about(work.catalogue, "tracks", sources))
    for place in TRACK_TABLES:
        delete_source_rows(work, sources, place=place, due_again=True)
        # That reopens only the files that had rows of theirs.
        reopen(work, [file for file in work.state.of_kind(place) if file.covers_any(serials)])
