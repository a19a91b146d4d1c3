"""Finding damaged files, and clearing the way for the pipeline to make them again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from flobject_scale.cluster.pool import Pool
from flobject_scale.encoders.encoding import drop_recipes
from flobject_scale.errors import DamagedStoreError, StorageError, StoreBusyError
from flobject_scale.files.overlap import overlapped
from flobject_scale.objects.indexing import reopen_tracks
from flobject_scale.progress import Progress
from flobject_scale.search.index.building import drop_spans
from flobject_scale.stages.table_files import reopen
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store import lease, log
from flobject_scale.store.folder import Blob, Folder
from flobject_scale.store.layout import MERGED_TABLES
from flobject_scale.store.reader import Reader, stored_files
from flobject_scale.store.sparse_copies import delete_copies
from flobject_scale.store.writer import Writer
from flobject_scale.upkeep.damaged import set_aside
from flobject_scale.upkeep.lost_frames import salvage_shard

LEFT_OVER = "left over"  # no commit lists it, but a glob over the store's folders would take it for data
_READERS = 4
_BYTES_A_SECOND = 200e6  # that one core reads and hashes
_SECONDS_A_FILE = 0.002
_TASK_SECONDS = 4
_FEW_TASKS = 4


@dataclass(frozen=True)
class Damage:
    path: str
    problem: str  # "missing", "cut short", "altered" or "left over"


def verify(folder: Folder, progress: Progress, pool: Pool) -> list[Damage]:
    """Check every file against the log, and mark what the next writer should mend.

    Returns the damaged files, and the left-over ones that no commit lists. Those are looked for only if no writer is at
    work, since a writer's new files are not listed yet either.
    """
    delete_copies(folder)  # this machine may have cached damage that the store no longer has
    reader = Reader(folder)
    suspects = _suspects(folder, list(reader.consistently(stored_files).values()), progress, pool)
    damage = find_damage(folder, suspects)  # a node's own fault, such as a lost mount, must not count as damage
    written = dict(folder.written())
    state, listed = reader.consistently(lambda catalogue: (catalogue.state, stored_files(catalogue)))
    log.check_end(folder, state, written)
    damage = [item for item in damage if item.path in listed]  # a writer may have dropped some meanwhile
    damaged_paths = [item.path for item in damage]
    left_over = []
    if not (state.claim and lease.is_alive(folder, state.claim)):
        unlisted = [f"{folder.uri}/{path}" for path in written.keys() - listed.keys()]
        left_over = sorted(folder.storage.find(unlisted))  # those that are still there
    has_new_findings = damaged_paths != state.damaged or (left_over and not state.untidy)
    if has_new_findings:
        try:
            with Writer(folder) as writer:
                writer.mark(damaged=damaged_paths, untidy=bool(left_over))
        except (StoreBusyError, StorageError) as error:
            progress.note(f"the findings are not recorded, so verify again before a run: {error}")
    return damage + [Damage(uri.removeprefix(f"{folder.uri}/"), LEFT_OVER) for uri in left_over]


def _suspects(folder: Folder, files: Sequence[Blob], progress: Progress, pool: Pool) -> list[Blob]:
    """Have the workers read every file, and return those that seem damaged. A small store is read in this process."""
    batches = list(runs_of(files, _seconds_to_read, _TASK_SECONDS))
    pool.expect(sum(map(_seconds_to_read, files)), _READERS)
    mapped = pool.map if len(batches) > _FEW_TASKS else map
    paths = set[str]()
    with progress.task("verify", sum(file.size for file in files) / 1e6, "MB") as advance:
        for size, damage in mapped(partial(_check_batch, folder), batches):
            advance(size / 1e6)
            paths.update(item.path for item in damage)
    return [file for file in files if file.path in paths]


def _seconds_to_read(file: Blob) -> float:
    return _SECONDS_A_FILE + file.size / _BYTES_A_SECOND


def _check_batch(folder: Folder, files: list[Blob]) -> tuple[int, list[Damage]]:
    """Return the size of some files, and the damage among them."""
    return sum(file.size for file in files), find_damage(folder, files)


def find_damage(folder: Folder, files: Iterable[Blob]) -> list[Damage]:
    """Read each file whole, and return those whose size or digest is not as listed."""

    def check(file: Blob) -> Damage | None:
        try:
            folder.fetch(file)
        except DamagedStoreError as error:
            return Damage(file.path, error.problem)
        return None

    return list(filter(None, overlapped(check, files, _READERS)))


def drop_damaged(work: Work) -> None:
    """Check again the files that `verify` marked, and restore, salvage or drop those that are still damaged.

    What depends on a dropped file is dropped too, so that the stages will build it again.
    """
    if not work.state.damaged:
        return
    listed = {file.path: file for file in work.catalogue.files()}
    damage = find_damage(work.folder, (listed[path] for path in work.state.damaged if path in listed))
    damaged_paths = {item.path for item in damage}
    missing_paths = {item.path for item in damage if item.problem == "missing"}
    _restore_pages(work, damaged_paths)
    with work.writer.transaction():
        _mend_shards(work, damaged_paths, missing_paths)
        _drop_other_files(work, damaged_paths, missing_paths)
    work.progress.note(f"repair: {len(damage)} damaged files will be rebuilt")


def _restore_pages(work: Work, damaged_paths: set[str]) -> None:
    """Overwrite each damaged page of the catalogue with its second copy."""
    for page in work.state.pages():
        for copy, other in ((page, page.spare), (page.spare, page)):
            if copy.path in damaged_paths:
                work.folder.write(copy.path, work.folder.fetch(other))


def _mend_shards(work: Work, damaged_paths: set[str], missing_paths: set[str]) -> None:
    """Drop the shards' damaged files of features, and salvage what is readable of damaged frames."""
    for shard in [shard for shard in work.catalogue.shards.rows() if damaged_paths & shard.files.keys()]:
        features = {key: file for key, file in shard.features.items() if file.path not in damaged_paths}
        cleared = shard.model_copy(update={"features": features})
        work.commit(put=[cleared])
        if shard.file.path in damaged_paths:
            salvage_shard(work, cleared, is_missing=shard.file.path in missing_paths)


def _drop_other_files(work: Work, damaged_paths: set[str], missing_paths: set[str]) -> None:
    """Drop the damaged files that are neither shards nor pages, with what was made from them, and clear the marks.

    `missing_paths` are those of the damaged files that are not there at all, so that no copy can be set aside.
    """
    files = [file for path, file in work.state.files.items() if path in damaged_paths]
    for file in files:
        top_folder = file.path.split("/")[0]
        if top_folder == "labels":
            work.progress.note("repair: the labels cannot be rebuilt from the store; import them again")
            if file.path not in missing_paths:
                set_aside(work.folder, file.path, set())
        if top_folder == "groups":
            work.progress.note("repair: the groups and their names are lost; `flobject discover` finds new ones")
            work.commit(drop=work.state.of_kind("objects"))
        if top_folder in ("groups", "tracklets"):  # tracks refer to both, and are quick to join again
            reopen_tracks(work, work.state.of_kind("tracks"))
            work.commit(drop=work.state.of_kind("tracks"))
        if top_folder == "tokens":
            work.commit(drop=work.state.of_kind("detector"))  # training it again caches the tokens again
        if top_folder == "index" and file.span and file.path.endswith(".arrow"):
            recipe_key = file.path.split("/")[1]
            drop_spans(work, [recipe_key], *file.span)  # the block, with the codes that were made from it
    recipes = work.state.recipes
    drop_recipes(work, {key for key in recipes if any(file.path in damaged_paths for file in recipes[key].files)})
    reopen(work, [file for file in files if file.path.partition("/")[0] in MERGED_TABLES])
    work.commit(drop=[*files, *work.state.of_kind("checkpoints")], damaged=[])
