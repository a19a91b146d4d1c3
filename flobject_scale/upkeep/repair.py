"""Finding damaged files, and clearing the way for the pipeline to make them again."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from flobject_scale.encoders.encoding import drop_recipes
from flobject_scale.errors import DamagedStoreError, StorageError, StoreBusyError
from flobject_scale.progress import Progress
from flobject_scale.search.index.building import drop_spans
from flobject_scale.stages.table_files import reopen
from flobject_scale.stages.work import Work
from flobject_scale.store import lease, log
from flobject_scale.store.folder import Blob, Folder
from flobject_scale.store.layout import MERGED_TABLES
from flobject_scale.store.reader import Reader, stored_files
from flobject_scale.store.writer import Writer
from flobject_scale.upkeep.damaged import set_aside
from flobject_scale.upkeep.lost_frames import salvage_shard

LEFT_OVER = "left over"  # no commit lists it, but a glob over the store's folders would take it for data
_READERS = 4


@dataclass(frozen=True)
class Damage:
    path: str
    problem: str  # "missing", "cut short", "altered" or "left over"


def verify(folder: Folder, progress: Progress) -> list[Damage]:
    """Check every file against the log, and mark what the next writer should mend."""
    reader = Reader(folder)
    damage = find_damage(folder, reader.consistently(stored_files).values(), progress)
    written = dict(folder.written())
    state, listed = reader.consistently(lambda catalogue: (catalogue.state, stored_files(catalogue)))
    log.check_end(folder, state, written)
    damage = [found for found in damage if found.path in listed]  # a writer may have dropped some meanwhile
    paths = [found.path for found in damage]
    left_over = []
    if not (state.claim and lease.is_alive(folder, state.claim)):
        left_over = sorted(folder.storage.find(f"{folder.uri}/{path}" for path in written.keys() - listed.keys()))
    if paths != state.damaged or (left_over and not state.untidy):
        try:
            with Writer(folder) as writer:
                writer.mark(damaged=paths, untidy=bool(left_over))
        except (StoreBusyError, StorageError) as error:
            progress.note(f"the findings are not recorded, so verify again before a run: {error}")
    return damage + [Damage(uri.removeprefix(f"{folder.uri}/"), LEFT_OVER) for uri in left_over]


def find_damage(folder: Folder, files: Iterable[Blob], progress: Progress) -> list[Damage]:
    """Read each file whole, and return those whose size or digest is not as listed."""

    def check(file: Blob) -> Damage | None:
        try:
            folder.fetch(file)
        except DamagedStoreError as error:
            return Damage(file.path, error.problem)
        return None

    files = list(files)
    found = []
    with (
        progress.task("verify", sum(file.size for file in files) / 1e6, "MB") as advance,
        ThreadPoolExecutor(_READERS) as readers,
    ):
        for file, damage in zip(files, readers.map(check, files), strict=True):
            advance(file.size / 1e6)
            if damage:
                found.append(damage)
    return found


def drop_damaged(work: Work) -> None:
    """Drop what `verify` marked, if it is still damaged, along with what cannot stand without it."""
    if not work.state.damaged:
        return
    listed = {file.path: file for file in work.catalogue.files()}
    damage = find_damage(work.folder, (listed[path] for path in work.state.damaged if path in listed), Progress(True))
    bad = {found.path for found in damage}
    missing = {found.path for found in damage if found.problem == "missing"}
    _restore_pages(work, bad)
    with work.writer.transaction():
        _mend_shards(work, bad, missing)
        _drop_listed(work, bad, missing)
    work.progress.note(f"repair: {len(damage)} damaged files will be rebuilt")


def _restore_pages(work: Work, bad: set[str]) -> None:
    """Overwrite each damaged page of the catalogue with its second copy."""
    for page in work.state.pages():
        for copy, other in ((page, page.spare), (page.spare, page)):
            if copy.path in bad:
                work.folder.write(copy.path, work.folder.fetch(other))


def _mend_shards(work: Work, bad: set[str], missing: set[str]) -> None:
    """Drop the shards' damaged files of features, and salvage what is readable of damaged frames."""
    for shard in [shard for shard in work.catalogue.shards.rows() if bad & shard.files.keys()]:
        features = {key: file for key, file in shard.features.items() if file.path not in bad}
        cleared = shard.model_copy(update={"features": features})
        work.commit(put=[cleared])
        if shard.file.path in bad:
            salvage_shard(work, cleared, is_missing=shard.file.path in missing)


def _drop_listed(work: Work, bad: set[str], missing: set[str]) -> None:
    """Drop the damaged files that the log lists itself."""
    files = [file for path, file in work.state.files.items() if path in bad]
    for file in files:
        kind, name = file.path.split("/")[:2]
        if kind == "labels":
            work.progress.note("repair: the labels cannot be rebuilt from the store; import them again")
            if file.path not in missing:
                set_aside(work.folder, file.path, set())
        if kind == "groups":
            work.progress.note("repair: the groups and their names are lost; `flobject discover` finds new ones")
            work.commit(drop=work.state.of_kind("objects"))
        if kind == "tokens":
            work.commit(drop=work.state.of_kind("detector"))  # its stage brings the tokens back
        if kind == "index" and file.span and file.path.endswith(".arrow"):
            drop_spans(work, [name], *file.span)
    drop_recipes(work, {key for key, recipe in work.state.recipes.items() if any(f.path in bad for f in recipe.files)})
    reopen(work, [file for file in files if file.path.partition("/")[0] in MERGED_TABLES])
    work.commit(drop=[*files, *work.state.of_kind("checkpoints")], damaged=[])
