"""Export clips as MP4 files. A clip that is already right is kept, so an export resumes."""

from flobject_scale.export.choosing import ChosenClips
from flobject_scale.export.clip_folder import CLIPS, ClipFolder
from flobject_scale.export.cutting import Cuts, PoolFor, recipe_of, without_lost_sources
from flobject_scale.export.descriptions import describe
from flobject_scale.export.folder import export_folder
from flobject_scale.export.manifest import rows_for
from flobject_scale.export.outcome import ExportedClips, failures_of
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.store.folder import Folder


def export_clips(
    store: Folder,
    settings: Settings,
    selection: ChosenClips,
    out: Folder,
    pool_for: PoolFor,
    progress: Progress,
) -> ExportedClips:
    """Write the clips that the folder lacks, delete the store's stale ones, and list all in the manifest.

    `pool_for` opens a pool of workers that can read the files which it is given.
    """
    with export_folder(store, out, CLIPS, progress) as folder:
        rows = rows_for(folder.catalogue, selection.table)
        descriptions = describe(store, settings, selection.table, progress)
        clips = ClipFolder(folder, selection.key, rows.values(), descriptions)
        wanted, failed = without_lost_sources(folder.catalogue, clips.chosen)
        for name in sorted(clips.names_in_the_way(wanted)):
            failed.append((wanted.pop(name), f"{name} is in the way, and is not as an export wrote it; move it"))
        clips.add(selection.key, wanted)
        due = clips.due(wanted, recipe_of(settings))
        cuts = Cuts(folder.catalogue, settings, out, due)
        clips.begin_writing(cuts.names)
        try:
            with pool_for(cuts.probed_files) as pool:
                written, failed_to_write = cuts.run(pool, clips, progress)
            failed += failed_to_write
            if selection.is_complete:
                clips.release_others(selection.key, wanted, [row for row, _ in failed])
        finally:
            clips.save()
    return ExportedClips(
        written=written,
        kept=len(wanted.keys() - due.keys()),
        failed=failures_of(failed),
        removed=clips.removed,
        others=len(set(clips.listed()) - wanted.keys() - due.keys()),
    )
