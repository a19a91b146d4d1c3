"""Finding damaged files, and clearing the way for the stages to make them again."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from flobject_scale.cluster.work import Work
from flobject_scale.errors import DamagedStoreError, StorageError, StoreBusyError
from flobject_scale.names import SEARCH_KINDS
from flobject_scale.progress import Progress
from flobject_scale.search.shard import ShardFiles
from flobject_scale.store import lease, log
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.ledger import Ledger, receipts_in
from flobject_scale.store.reader import current_state
from flobject_scale.store.writer import Writer
from flobject_scale.upkeep.damaged import set_aside

LEFT_OVER = "left over"  # no commit lists it, but a glob over the store's folders would take it for data
_READERS = 4


@dataclass(frozen=True)
class Damage:
    path: str
    problem: str  # "missing", "cut short", "altered" or "left over"


def verify(folder: Folder, progress: Progress) -> list[Damage]:
    state = current_state(folder)
    damage, written = find_damage(folder, state.files.values(), progress), dict(folder.written())
    log.check_end(folder, log.caught_up(folder, state), written)  # files that were dropped meanwhile do not count
    damage = [found for found in damage if found.path in state.files]
    paths = [found.path for found in damage]
    if not (state.claim and lease.is_alive(folder, state.claim)):
        unlisted = folder.storage.find(f"{folder.uri}/{path}" for path in written.keys() - state.files.keys())
        damage += [Damage(uri.removeprefix(f"{folder.uri}/"), LEFT_OVER) for uri in sorted(unlisted)]
    if paths != state.damaged:
        try:
            with Writer(folder) as writer:
                writer.commit(damaged=paths)
        except (StoreBusyError, StorageError) as error:
            progress.note(f"the findings are not recorded, so verify again before a run: {error}")
    return damage


def find_damage(folder: Folder, files: Iterable[File], progress: Progress) -> list[Damage]:
    def check(file: File) -> Damage | None:
        try:
            folder.fetch(file)
        except DamagedStoreError as error:
            return Damage(file.path, error.problem)
        return None

    files, found = list(files), []
    with (
        progress.task("verify", sum(file.size for file in files) / 1e6, "MB") as advance,
        ThreadPoolExecutor(_READERS) as readers,
    ):
        for file, damage in zip(files, readers.map(check, files), strict=True):
            advance(file.size / 1e6)
            found += [damage] if damage else []
    return found


def drop_damaged(work: Work) -> None:
    """Drop what `verify` marked, if it is still damaged, along with what cannot stand without it."""
    state = work.state
    if not state.damaged:
        return
    marked = [state.files[path] for path in state.damaged if path in state.files]
    damage = find_damage(work.folder, marked, Progress(quiet=True))
    bad = {state.files[found.path] for found in damage}
    for found in damage:
        if found.problem != "missing" and found.path.startswith(("frames/", "labels/")):
            set_aside(work.folder, found.path, _sources_in(work, found.path))

    if any(found.path.startswith("labels/") for found in damage):
        work.progress.note("repair: the labels cannot be rebuilt from the store; import them again")
    paths, shards = {file.path for file in bad}, state.of_kind("frames")
    bad |= {file for file in state.of_kind("features") if file.inputs[0] in paths}
    for shard in (shard for by in SEARCH_KINDS for shard in ShardFiles.all_in(state, by)):
        bad |= {*shard.both} if bad & {*shard.both} else set()
    bad |= set(state.of_kind("checkpoints") if bad else ())
    if any(path.startswith("tokens/") for path in paths):
        bad |= set(state.of_kind("detector"))  # its stage brings the tokens back
    with work.writer.transaction():
        work.commit(drop=bad, damaged=[])
        if any(path.startswith("ledger/") for path in paths):
            work.ledger = Ledger.load(work.folder, work.state)
            for file in shards:
                try:
                    work.ledger.enter(receipts_in(work.folder, file))
                except DamagedStoreError:
                    frames = file.counts["frames"]
                    work.progress.note(
                        f"repair: {frames:,} frames and their sources' names are lost; run on all sources"
                    )
        lost = [
            receipt for receipt in work.ledger.receipts() if receipt.shard and receipt.shard not in work.state.files
        ]
        work.ledger.enter(receipt.lost() for receipt in lost)
        work.commit_ledger()
    work.progress.note(f"repair: {len(damage)} damaged files will be rebuilt")


def _sources_in(work: Work, path: str) -> set[str]:
    """Return those that a damaged frames file shows, or none if that is not known."""
    with suppress(DamagedStoreError):
        return {name for r in work.ledger.receipts() if r.shard == path for name in (r.source, r.partner) if name}
    return set()
