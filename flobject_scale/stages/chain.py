"""The batch commands, as chains of stages."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from flobject_scale.analysis.spaces import TEXTONS, current_space, current_vocabulary
from flobject_scale.backbone.weights import find_weights
from flobject_scale.cluster.actors import RayPool
from flobject_scale.cluster.pool import LocalPool
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.names import DEFAULT_MODEL, MOVABLE
from flobject_scale.progress import Progress
from flobject_scale.settings import Choices, Features, Settings, Train
from flobject_scale.stages import purge
from flobject_scale.stages.detector import has_detector, train_detector
from flobject_scale.stages.extract import Intake, extract_frames
from flobject_scale.stages.features import compute_features, learn_textons, learn_vocabulary
from flobject_scale.stages.index import build_index, refresh_indexes
from flobject_scale.stages.probe import Probe, check_node, versions
from flobject_scale.stages.repair import drop_damaged
from flobject_scale.stages.tokens import shelve_labelled
from flobject_scale.stages.train import train_model
from flobject_scale.stages.work import Work
from flobject_scale.store.folder import Folder
from flobject_scale.store.log import Run, State
from flobject_scale.store.writer import Writer

if TYPE_CHECKING:
    from flobject_scale.annotations.sets import AnnotatedSet
    from flobject_scale.stages.annotate import Annotated
    from flobject_scale.stages.compact import Compacted
    from flobject_scale.stages.labels import Imported

# A section of the settings is bound once the store has this kind of file; the text is the way forward.
_BINDINGS = {
    "extract": ("frames", "leave it out, or use a new store"),
    "features": ("vocabulary", "leave it out, or change it with `flobject vocabulary --set {name}={value}`"),
    "train": (f"models/{DEFAULT_MODEL}", "leave it out, or change it with `flobject train --set {name}={value}`"),
}


@contextmanager
def working(
    folder: Folder,
    choices: Choices,
    progress: Progress,
    *,
    workers: int | None,
    address: str | None = None,
    may_change: str = "",
) -> Iterator[Work]:
    """Neither the store is claimed nor Ray started until a stage has something to do."""
    if workers is not None and (workers < 0 or (workers == 0 and address)):
        raise UsageError("--workers is 1 or more, or 0 to work in this process, without Ray")
    with Writer(folder) as writer:
        _refuse_conflicts(writer.state, choices, may_change)
        settings = _with_weights(Settings.of({**writer.state.settings, **choices}), writer.state, choices, may_change)

        def probe() -> Callable[[], None]:
            return partial(check_node, Probe(writer.outbox, settings, versions(settings), work.some_inputs))

        # Workers stop before the writer tidies up, so that no file arrives after it.
        with LocalPool() if workers == 0 else RayPool(workers, address, settings, progress, probe) as pool:
            work, started, finished = Work(writer, pool, settings, progress), time.time(), False
            try:
                drop_damaged(work)
                _remember_moved_weights(work)
                yield work
                finished = True
            finally:
                if work.seconds:
                    writer.run = Run(started=started, seconds=work.seconds, workers=pool.peak, finished=finished)


def extract(work: Work, sources: Sequence[str], exclude: Sequence[str] = (), retry_failed: bool = False) -> Intake:
    intake = extract_frames(work, sources, exclude, retry_failed)
    _describe(work)
    train_detector(work)  # an image that has changed loses its labels
    return intake


def run(work: Work, sources: Sequence[str], exclude: Sequence[str] = (), retry_failed: bool = False) -> Intake:
    intake = extract(work, sources, exclude, retry_failed)
    build_index(work, work.settings.features.scene_kind)  # first, so that the store is searchable while it trains
    train_model(work)
    _refresh(work)
    return intake


def import_labels(work: Work, given: "AnnotatedSet") -> "Imported":
    from flobject_scale.stages import labels

    imported = labels.import_labels(work, given)
    _describe(work)
    build_index(work, work.settings.features.scene_kind)
    _refresh(work)
    return imported


def annotate(work: Work, task: str, sources: Sequence[str], every_frame: bool, dry_run: bool) -> "Annotated":
    from flobject_scale.stages.annotate import annotate

    if work.state.newest("labels") and not has_detector(work):
        if dry_run:
            raise UsageError("the store has yet to learn from its labels with these features; run `flobject index`")
        index(work, None)
    return annotate(work, task, sources, every_frame=every_frame, dry_run=dry_run)


def compact(work: Work) -> "Compacted":
    from flobject_scale.stages.compact import compact

    if not current_vocabulary(work.state, work.settings.features):
        index(work, None)
    _need_words(work)
    return compact(work)


def remove(work: Work, sources: Sequence[str]) -> list[str]:
    meant = purge.remove(work, sources)
    train_detector(work)
    return meant


def vocabulary(work: Work) -> None:
    _need_frames(work)
    _describe(work, new_words=True)


def train(work: Work, name: str, settings: Train | None) -> None:
    _need_words(work)
    train_model(work, name, settings, on_request=True)
    if name == DEFAULT_MODEL and work.state.of_kind("index/flda"):
        build_index(work, "flda")


def index(work: Work, by: str | None) -> None:
    by = by or work.settings.features.scene_kind
    if by == "learned" and not work.settings.features.is_learned:
        raise UsageError("this store has classic features; add --features learned to change it over")
    _need_words(work)
    if by == "sift-pyramid":
        learn_textons(work)
    elif current_space(work.folder, work.state, by) is None:
        train_model(work, on_request=True)
    build_index(work, by)
    _refresh(work)


def _describe(work: Work, *, new_words: bool = False, keep_words: bool = False) -> None:
    if work.settings.features.is_learned and work.state.newest("labels") and not has_detector(work):
        shelve_labelled(work)  # first, so that words and scene descriptors come from the same forward pass
    if not (keep_words and current_vocabulary(work.state, work.settings.features)):
        learn_vocabulary(work, on_request=new_words)
    compute_features(work)


def _refresh(work: Work) -> None:
    """Whatever else the store has that follows from its frames or labels."""
    if work.state.newest(TEXTONS):
        learn_textons(work)
    refresh_indexes(work)
    train_detector(work)


def _need_words(work: Work) -> None:
    _need_frames(work)
    _describe(work, keep_words=True)


def _need_frames(work: Work) -> None:
    if not work.state.total("frames", "usable"):
        raise FlobjectError(f"{work.folder.uri} has no usable frames; add some with `flobject extract`")


def _remember_moved_weights(work: Work) -> None:
    before, now = Settings.of(work.state.settings).features, work.settings.features
    if now.weights and before.weights == now.weights and before.model != now.model:
        work.commit()


def _with_weights(settings: Settings, state: State, choices: Choices, may_change: str) -> Settings:
    """Learned features are pinned to the weights that they are first made with."""
    features, is_named = settings.features, MOVABLE in choices
    is_unused = not any(state.newest(kind) for kind in ("vocabulary", "tokens"))
    if not features.is_learned:
        if is_named and features.model not in (Features().model, state.settings.get(MOVABLE)):
            raise UsageError("features.model is for learned features; add --features learned")
        pinned = {"weights": ""}
    elif is_named or is_unused or not features.weights:
        is_free = (is_unused or (is_named and may_change == "features")) and "features.weights" not in choices
        found = find_weights(features.model, "" if is_free else features.weights)
        pinned = {"model": found.model, "weights": found.digest}
    else:
        return settings
    return settings.model_copy(update={"features": features.model_copy(update=pinned)})


def _refuse_conflicts(state: State, choices: Choices, may_change: str) -> None:
    for name, value in choices.items():
        section = "" if name in ("features.set", MOVABLE) else name.partition(".")[0]
        if section in _BINDINGS and section != may_change and state.settings.get(name, value) != value:
            kind, cure = _BINDINGS[section]
            if state.of_kind(kind):
                way_forward = cure.format(name=name, value=value)
                raise UsageError(f"this store was made with {name}={state.settings[name]}, not {value}; {way_forward}")
