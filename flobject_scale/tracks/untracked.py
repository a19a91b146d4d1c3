"""Which videos lack their tracks."""

from collections.abc import Collection

from flobject_scale.shots.table import sources_in
from flobject_scale.stages.coverage import Coverage, Covered
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.store.track_tables import files_about, tracked_ids
from flobject_scale.tracks.windows import unknown_events, windows_of


def untracked_videos(
    catalogue: Catalogue, sources: Collection[Source] | None, recipe: str | None = None
) -> list[Source]:
    """Return the videos that have events, or may have, but no result of `track`, in order of their names.

    It looks at some sources or, with None, at all. With a `recipe`, results by any other do not count.
    """
    files = [file for file in catalogue.state.of_kind("tracks") if recipe in (None, file.recipe)]
    covered = Covered(files, Coverage.EVERY_FRAME)
    if sources is None:
        sources = sources_in(catalogue, (shard for shard, _ in covered.due_shards(catalogue)))
    videos = [source for source in sources if source.kind == "video" and source.serials]
    uncovered = [video for video in videos if (max(video.serials), max(video.serials) + 1) not in covered]
    with_rows = [file for file in files_about(catalogue, "tracks", uncovered) if recipe in (None, file.recipe)]
    tracked = tracked_ids(catalogue.folder, with_rows, uncovered)
    without_rows = [video for video in uncovered if video.source_id not in tracked]
    with_events = windows_of(catalogue, [video.source_id for video in without_rows])
    untracked = [video for video in without_rows if video.source_id in with_events or unknown_events(video)]
    return sorted(untracked, key=lambda video: video.source)
