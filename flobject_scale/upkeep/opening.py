"""Opening a store for batch work: the settings in force, the pool, and the record of the run."""

import gc
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

from flobject_scale import pipeline
from flobject_scale.cluster.actors import RayPool
from flobject_scale.cluster.pool import LocalPool, Pool
from flobject_scale.cluster.session import would_embed
from flobject_scale.cluster.thrifty import ThriftyPool
from flobject_scale.encoders.base import ENCODERS, encoder_kind
from flobject_scale.encoders.models.keeping import copy_to_machine, update_stored_weights, weights_for_nodes
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.files.limits import limit_against_ray
from flobject_scale.files.storage import as_unicode
from flobject_scale.progress import Progress
from flobject_scale.settings import REMEMBERED, Choices, Settings
from flobject_scale.stages.work import Work
from flobject_scale.store import log
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.index_files import read_only_files
from flobject_scale.store.log import Run, unfinished_runs
from flobject_scale.store.reader import Reader
from flobject_scale.store.sparse_copies import delete_copies
from flobject_scale.store.weight_files import offer, stored_weights
from flobject_scale.store.writer import Writer
from flobject_scale.upkeep.chosen_settings import Intent, batch_settings
from flobject_scale.upkeep.node_check import Expected, check_node, some_sources, versions
from flobject_scale.upkeep.repair import drop_damaged

_OBJECTS_A_COLLECTION = 50_000
_ERROR_LENGTH = 1000  # characters of a failure's message that the log keeps


@contextmanager
def working(
    folder: Folder,
    choices: Choices,
    progress: Progress,
    *,
    workers: int | None,
    command: str = "",
    when_claimed: Callable[[], None] = lambda: None,
    address: str | None = None,
    new: bool = False,
    may_change: str = "",
    new_index: str | None = None,
    dropped_index: str | None = None,
) -> Iterator[Work]:
    """Open a store for batch work, and yield the `Work`. The claim and Ray wait until a stage has something to do.

    Args:
        folder: the store.
        choices: the settings that the caller chose.
        progress: where notes and bars go.
        workers: the most workers, 0 to work in this process, or None to let the pool decide.
        command: the name under which the log records how the work ended. A short edit has none, and is not recorded.
        when_claimed: called once, before any change can be seen.
        address: a Ray cluster to join.
        new: whether the command adds frames, and so may make the store.
        may_change: a section of the settings that the command may change, though the store was made with others.
        new_index: an encoder whose index is to be added.
        dropped_index: an encoder whose index is to be dropped, so that its model is not needed.
    """
    _check_workers(workers, address)
    if not new and log.recorded_length(folder) is None:
        Reader(folder).state()  # raises if there is no store
    with _collecting_seldom(), Writer(folder, command) as writer:
        writer.when_claimed = when_claimed
        length_before = writer.state.length
        offer(*stored_weights(folder, writer.state))

        new_indexes = frozenset([encoder_kind(new_index).name] if new_index else [])
        settings = batch_settings(writer, choices, Intent(new, may_change, new_indexes, dropped_index))
        writer.upgrade()

        has_other_machines = bool(address) or (workers != 0 and not would_embed(address))

        @cache
        def make_node_check() -> Callable[[], None]:
            """Return the check that each worker of a cluster runs before its first task."""
            # Nodes must be able to read the inputs. `duplicates` has none, but reads the files of stored sources.
            inputs = some_sources(work.catalogue, settings.source) if command == "duplicates" else work.some_inputs
            weights = weights_for_nodes(work) if has_other_machines else []  # a GPU here is checked too
            expected = Expected(writer.outbox, settings, versions(settings), inputs, weights, secrets.token_hex(8))
            return partial(check_node, expected)

        # Workers stop before the writer tidies up, so that no file arrives after it.
        with pool_of(workers, address, settings, progress, make_node_check) as pool:
            work = Work(writer, pool, settings, progress, new_indexes)
            with _recording(work, command) if command else nullcontext():
                drop_damaged(work)
                if workers != 0 and command:
                    copy_to_machine(work)
                _rebuild_read_only_indexes(work)
                yield work
                delete_copies(folder, but_for=work.state.of_kind("index"))
                _remember_settings(work)
                if work.state.length > length_before or (command and settings.backbone.in_store != "auto"):
                    update_stored_weights(work)
            writer.needs_garbage_collection |= pool.has_repeated_tasks


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Have Python look for reference cycles less often. Each look walks a driver's millions of objects."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def _recording(work: Work, command: str) -> Iterator[None]:
    """Have the log record how the block ended. A command that did nothing, and resumed nothing, leaves no record.

    `command` is the name under which the run is listed. The record is committed later, as the writer releases the
    store.
    """
    started = time.time()
    runs = work.state.runs_if_abandoned()

    def record(**ending: Any) -> None:
        """Give the writer the run to commit with its release. `ending` has further fields of `Run`."""
        work.writer.run = Run(command=command, started=started, seconds=work.seconds, workers=work.pool.peak, **ending)

    try:
        yield
    except Exception as error:
        record(finished=False, stop="failed", error=as_unicode(str(error) or type(error).__name__)[:_ERROR_LENGTH])
        raise
    except BaseException:
        record(finished=False, stop="interrupted")
        raise
    # A `run` has brought every stage up to date, so it also clears another command's failure.
    resumed = [run for run in unfinished_runs(runs) if run.is_resumed_by(command) or command == "run"]
    if work.seconds or resumed:
        record(finished=True)


def pool_of(
    workers: int | None,
    address: str | None,
    settings: Settings,
    progress: Progress,
    make_node_check: Callable[[], Callable[[], None]],
) -> Pool:
    """Return the pool for `--workers` and `--address`. With neither, it starts Ray only for work that repays that.

    `make_node_check` returns the check that each worker of a cluster must pass.
    """
    _check_workers(workers, address)
    may_use_gpu = settings.cluster.gpu_share > 0
    if workers == 0:
        return LocalPool(may_use_gpu=may_use_gpu)
    limit = limit_against_ray() if would_embed(address) else None
    if limit:
        if workers:
            raise FlobjectError(f"{limit}, which is too little memory for Ray; raise it, or use --workers 0")
        progress.note(f"{limit}, which is too little memory for Ray, so this process does all the work")
        return LocalPool(may_use_gpu=may_use_gpu)
    pool = RayPool(workers, address, settings, progress, make_node_check)
    return ThriftyPool(pool, may_use_gpu=may_use_gpu) if workers is None and would_embed(address) else pool


def _check_workers(workers: int | None, address: str | None) -> None:
    """Raise for a negative number of workers, or for none together with a cluster's address."""
    if workers is not None and (workers < 0 or (workers == 0 and address)):
        raise UsageError("--workers is 1 or more, or 0 to work in this process, without Ray")


def _rebuild_read_only_indexes(work: Work) -> None:
    """Rebuild the indexes of format 1, which can be searched but not changed, and only then drop their old files."""

    def old_files() -> list[File]:
        """Return the files of all such indexes."""
        return [file for by in ENCODERS for file in read_only_files(work.state, by)]

    if old_files():
        pipeline.update(work, "indexes")
        work.commit(drop=old_files())


def _remember_settings(work: Work) -> None:
    """Commit changed settings. They usually go with the first thing made under them, but there may have been none."""
    if work.state.length and Settings.of(work.state.settings).flat(REMEMBERED) != work.settings.flat(REMEMBERED):
        work.commit()
