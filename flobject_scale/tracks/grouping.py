"""Bringing the groups and the indexes up to date with new tracks."""

from flobject_scale.objects.analyzer import stored_analyzer
from flobject_scale.objects.groups import FRESH, update_groups
from flobject_scale.objects.indexing import reopen_tracks, start_index
from flobject_scale.stages.table_files import merge_small_files
from flobject_scale.stages.work import Work, timed
from flobject_scale.store.folder import REPORT, File
from flobject_scale.store.index_files import TRACK_INDEX
from flobject_scale.store.object_tables import stored_groups
from flobject_scale.tracks.stage import tables_of, tracking_model


@timed("groups")
def group_tracks(work: Work) -> None:
    """Make groups of the new tracks that fit none, and have the indexes of tracks take the new tracks in."""
    _, table = tables_of(work)
    current = list(filter(table.is_current, table.files(work.state)))
    if fresh := [file for file in current if FRESH in file.counts]:
        _take_in(work, table.recipe, current, fresh)
    merge_small_files(work, table.place)


def _take_in(work: Work, recipe: str, current: list[File], fresh: list[File]) -> None:
    analyzer = stored_analyzer(work.catalogue, work.settings.flat(), tracking_model(work))
    features = analyzer.settings.features
    if features.feature_set.indexes_objects:
        start_index(work, TRACK_INDEX, recipe, features.weights, len(analyzer.vocabulary.projection))
    reopen_tracks(work, fresh)
    earlier_count = len(stored_groups(work.catalogue))
    update_groups(work, features, current)
    if new_ids := stored_groups(work.catalogue)["group"][earlier_count:].to_pylist():
        which = f"group {new_ids[0]} is" if len(new_ids) == 1 else f"groups {new_ids[0]} to {new_ids[-1]} are"
        work.progress.note(
            f"groups: {which} new, with no name; {REPORT} has pictures, and `flobject groups` gives names"
        )
