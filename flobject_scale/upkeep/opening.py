"""Opening a store for batch work: the settings in force, the pool, and the record of the run."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from flobject_scale import pipeline
from flobject_scale.cluster.actors import RayPool
from flobject_scale.cluster.pool import LocalPool, Pool
from flobject_scale.cluster.session import would_embed
from flobject_scale.cluster.thrifty import ThriftyPool
from flobject_scale.encoders.base import ENCODERS, encoder_kind
from flobject_scale.encoders.builtin import Learned
from flobject_scale.encoders.models.weights import SIGLIP, find_weights
from flobject_scale.encoders.text import Text
from flobject_scale.errors import FlobjectError, NoWeightsError, UsageError
from flobject_scale.files.limits import limit_against_ray
from flobject_scale.files.storage import as_unicode
from flobject_scale.names import DEFAULT_MODEL, MOVABLE
from flobject_scale.progress import Progress
from flobject_scale.settings import REMEMBERED, Choices, Features, Settings
from flobject_scale.stages.work import Work
from flobject_scale.store import log
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.index_files import read_only_files
from flobject_scale.store.log import Run, State, unfinished_runs
from flobject_scale.store.reader import Reader
from flobject_scale.store.writer import Writer
from flobject_scale.upkeep.node_check import Probe, check_node, some_sources, versions
from flobject_scale.upkeep.repair import drop_damaged

# A section of the settings is bound once the store has this kind of file; the text is the way forward.
_BINDINGS = {
    "extract": ("frames", "leave it out, or use a new store"),
    "features": ("vocabulary", "leave it out, or change it with `flobject vocabulary --set {name}={value}`"),
    "train": (f"models/{DEFAULT_MODEL}", "leave it out, or change it with `flobject train --set {name}={value}`"),
}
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
    """Open a store for batch work. Neither is it claimed nor Ray started until a stage has something to do.

    The log records how the work ended under the name of its `command`. A short edit has none, and is not recorded.
    """
    _check_workers(workers, address)
    if not new and log.recorded_length(folder) is None:
        Reader(folder).state()  # there may be no store
    with Writer(folder, command) as writer:
        writer.when_claimed = when_claimed
        _refuse_conflicts(writer.catalogue, choices, may_change)
        new_indexes = frozenset([encoder_kind(new_index).name] if new_index else [])
        settings = Settings.of({**writer.settings, **choices})
        _refuse_unused_patches(settings.features, writer.state)
        indexes = {settings.features.scene_kind, *writer.state.indexes, *new_indexes} - {dropped_index}
        settings = _with_weights(settings, writer.state, choices, may_change, Learned.name in indexes, adds_frames=new)
        settings = _with_text_weights(
            settings, choices, Text.name in indexes, Text.name in new_indexes, adds_frames=new
        )
        writer.upgrade()

        def probe() -> Callable[[], None]:
            # Of the commands that take no inputs, only this one reads the sources' files.
            inputs = some_sources(work.catalogue, settings.source) if command == "duplicates" else work.some_inputs
            return partial(check_node, Probe(writer.outbox, settings, versions(settings), inputs))

        # Workers stop before the writer tidies up, so that no file arrives after it.
        with pool_of(workers, address, settings, progress, probe) as pool:
            work = Work(writer, pool, settings, progress, new_indexes)
            with _recording(work, command) if command else nullcontext():
                drop_damaged(work)
                _rebuild_read_only_indexes(work)
                yield work
                _remember_settings(work)


@contextmanager
def _recording(work: Work, command: str) -> Iterator[None]:
    """Give the writer the record of how the block ended. A command with nothing to do or to resume leaves none."""
    started = time.time()
    runs = work.state.runs_if_abandoned()

    def record(**ending: Any) -> None:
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
    probe: Callable[[], Callable[[], None]],
) -> Pool:
    """Return the pool that the caller asks for. `probe` makes the check that each worker of a cluster must pass."""
    _check_workers(workers, address)
    if workers != 0 and would_embed(address) and (limit := limit_against_ray()):
        if workers:
            raise FlobjectError(f"{limit}, which is too little memory for Ray; raise it, or use --workers 0")
        progress.note(f"{limit}, which is too little memory for Ray, so this process does all the work")
        workers = 0
    pool: Pool = LocalPool() if workers == 0 else RayPool(workers, address, settings, progress, probe)
    return ThriftyPool(pool) if workers is None and would_embed(address) else pool


def _check_workers(workers: int | None, address: str | None) -> None:
    if workers is not None and (workers < 0 or (workers == 0 and address)):
        raise UsageError("--workers is 1 or more, or 0 to work in this process, without Ray")


def _rebuild_read_only_indexes(work: Work) -> None:
    """Rebuild the indexes that can be searched but not changed. Each answers until its successor is whole."""

    def old_files() -> list[File]:
        return [file for by in ENCODERS for file in read_only_files(work.state, by)]

    if old_files():
        pipeline.update(work, "indexes")
        work.commit(drop=old_files())


def _remember_settings(work: Work) -> None:
    """Commit changed settings. They usually go with the first thing made under them, but there may have been none."""
    if work.state.length and Settings.of(work.state.settings).flat(REMEMBERED) != work.settings.flat(REMEMBERED):
        work.commit()


def _with_weights(
    settings: Settings, state: State, choices: Choices, may_change: str, is_used: bool, *, adds_frames: bool
) -> Settings:
    """Return the settings with learned features pinned to the weights that they are first made with."""
    features, is_named = settings.features, "features.model" in choices
    has_vectors = any(recipe.encoder == Learned.name for recipe in state.recipes.values())
    is_unbound = not (has_vectors or state.newest("vocabulary") or state.newest("tokens")) or not features.weights
    if not is_used:
        if is_named and features.model not in (Features().model, state.settings.get("features.model")):
            raise UsageError("features.model is for learned features; add --features learned")
        pinned = {"weights": ""}
    elif is_named or is_unbound or adds_frames:
        is_changing = may_change == "features" or features.set != state.settings.get("features.set")
        is_free = (is_unbound or (is_named and is_changing)) and "features.weights" not in choices
        try:
            found = find_weights(features.model, "" if is_free else features.weights)
        except NoWeightsError as error:
            raise NoWeightsError(f"{error}, or do without it: --features classic") if is_unbound else error from None
        pinned = {"model": found.model, "weights": found.digest}
    else:
        return settings
    return settings.model_copy(update={"features": features.model_copy(update=pinned)})


def _with_text_weights(
    settings: Settings, choices: Choices, is_used: bool, may_change: bool, *, adds_frames: bool
) -> Settings:
    """Return the settings with the text model pinned likewise. Only a call that asks for its index may change it."""
    features, is_named = settings.features, "features.text_model" in choices
    pinned = {} if is_used else {"text_weights": ""}
    if is_used and (is_named or adds_frames or not features.text_weights):
        is_free = is_named and may_change and "features.text_weights" not in choices
        found = find_weights(features.text_model, "" if is_free else features.text_weights, SIGLIP)
        pinned = {"text_model": found.model, "text_weights": found.digest}
    return settings.model_copy(update={"features": features.model_copy(update=pinned)})


def _refuse_unused_patches(features: Features, state: State) -> None:
    """Refuse a new choice of `features.patches` with learned features, which would ignore it."""
    is_new = features.patches not in (Features().patches, state.settings.get("features.patches"))
    if is_new and features.set != "classic":
        raise UsageError("features.patches is for classic features; add --features classic")


def _refuse_conflicts(catalogue: Catalogue, choices: Choices, may_change: str) -> None:
    state, own = catalogue.state, Settings.of(catalogue.state.settings)
    remembered = state.settings | {"train.max_pairs": own.train.most_pairs(own.features.feature_set)}
    for name, value in choices.items():
        section = "" if name in ("features.set", "features.scene_patches", *MOVABLE) else name.partition(".")[0]
        if (
            section in _BINDINGS
            and section != may_change
            and value not in (state.settings.get(name, value), remembered.get(name, value))
        ):
            kind, cure = _BINDINGS[section]
            if state.of_kind(kind) or catalogue.total(kind):
                way_forward = cure.format(name=name, value=value)
                raise UsageError(f"this store was made with {name}={remembered[name]}, not {value}; {way_forward}")
