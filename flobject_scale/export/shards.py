"""Export clips as tar shards in the WebDataset layout: encode those that the folder lacks, and then pack them."""

from flobject_scale.cluster.pool import Pool
from flobject_scale.export import packing
from flobject_scale.export.choosing import ChosenClips
from flobject_scale.export.clip_folder import overlapping
from flobject_scale.export.cutting import Cuts, Failed, PoolFor, recipe_of, run_tasks, without_lost_sources
from flobject_scale.export.descriptions import describe
from flobject_scale.export.folder import Row, export_folder
from flobject_scale.export.manifest import rows_for
from flobject_scale.export.outcome import ExportedClips, failures_of
from flobject_scale.export.shard_folder import SHARDS, ShardFolder
from flobject_scale.progress import Progress
from flobject_scale.settings import Access, Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import Folder


def export_shards(
    store: Folder,
    settings: Settings,
    selection: ChosenClips,
    shard_size: int,
    out: Folder,
    pool_for: PoolFor,
    progress: Progress,
) -> ExportedClips:
    """Replace the folder's set of shards by one of the chosen clips, in shards of about `shard_size` bytes.

    `pool_for` opens a pool of workers that can read the files which it is given.
    """
    with export_folder(store, out, SHARDS, progress) as folder:
        wanted, lost = without_lost_sources(folder.catalogue, rows_for(folder.catalogue, selection.table))
        descriptions = describe(store, settings, selection.table, progress)
        shards = ShardFolder(folder, wanted, recipe_of(settings), descriptions)
        due = shards.due()
        cuts = Cuts(folder.catalogue, settings, out, due)
        shards.begin_staging(cuts.names)
        try:
            with pool_for(cuts.probed_files) as pool:
                written, failed = cuts.run(pool, shards, progress)
                removed = len(shards.leaving())
                out_of_reach = _out_of_reach(folder.catalogue, settings.source, failed)
                is_unfinished = _would_lose_clips(shards, out_of_reach, selection.is_complete)
                if not is_unfinished:
                    _pack(pool, shards, shard_size, progress)
        finally:
            shards.save()
    return ExportedClips(
        written=written,
        kept=len(wanted) - len(due),
        failed=failures_of(lost + failed),
        removed=0 if is_unfinished else removed,
        shards=shards.counts(),
        is_unfinished=is_unfinished,
    )


def _out_of_reach(catalogue: Catalogue, access: Access, failed: Failed) -> list[Row]:
    """Return the failed clips whose source cannot be reached. The others would only fail again."""
    sources = catalogue.sources.get_many({row["source_id"] for row, _ in failed})
    missing_ids = {id_ for id_, source in sources.items() if not catalogue.unchanged_file(source, access)}
    return [row for row, _ in failed if row["source_id"] in missing_ids]


def _would_lose_clips(shards: ShardFolder, out_of_reach: list[Row], is_complete: bool) -> bool:
    """Tell whether clips would leave the shards only because a query failed, or their replacements are out of reach.

    To keep them in the new set would mix two shapes or lengths, so the old set then stays whole.
    """
    if out_of_reach and shards.has_unknown_shards:
        return True
    is_irreplaceable = overlapping(out_of_reach)
    return any(not is_complete or is_irreplaceable(row) for row in shards.leaving())


def _pack(pool: Pool, shards: ShardFolder, shard_size: int, progress: Progress) -> None:
    """Have the workers take apart the shards that must change, and write the missing ones."""
    if unpackings := shards.plan(shard_size):
        with progress.task("unpack", sum(len(task.clips) for task in unpackings), "clips") as advance:
            run_tasks(pool, packing.unpack, unpackings, shards, advance)
    if packings := shards.begin_packing(shard_size):
        with progress.task("pack", len(packings), "shards") as advance:
            run_tasks(pool, packing.pack, packings, shards, advance)
