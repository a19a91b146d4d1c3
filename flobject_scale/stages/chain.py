"""The batch commands, as chains of stages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from flobject_scale.analysis.spaces import TEXTONS, current_space
from flobject_scale.cluster.actors import RayPool
from flobject_scale.cluster.pool import LocalPool
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.progress import Progress
from flobject_scale.settings import DEFAULT_MODEL, Choices, Settings, Train
from flobject_scale.stages.extract import Intake, extract_frames
from flobject_scale.stages.features import compute_features, learn_textons, learn_vocabulary
from flobject_scale.stages.index import build_index, refresh_indexes
from flobject_scale.stages.repair import drop_damaged
from flobject_scale.stages.train import train_model
from flobject_scale.stages.work import Work
from flobject_scale.store.folder import Folder
from flobject_scale.store.log import State
from flobject_scale.store.writer import Writer

if TYPE_CHECKING:
    from flobject_scale.annotations.sets import AnnotatedSet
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
        settings = Settings.of({**writer.state.settings, **choices})
        # Workers stop before the writer tidies up, so that no file arrives after it.
        with LocalPool() if workers == 0 else RayPool(workers, address, settings.faults.task_seconds, progress) as pool:
            work = Work(writer, pool, settings, progress)
            drop_damaged(work)
            yield work


def extract(work: Work, sources: Sequence[str], exclude: Sequence[str] = (), retry_failed: bool = False) -> Intake:
    intake = extract_frames(work, sources, exclude, retry_failed)
    learn_vocabulary(work)
    compute_features(work)
    return intake


def run(work: Work, sources: Sequence[str], exclude: Sequence[str] = (), retry_failed: bool = False) -> Intake:
    intake = extract(work, sources, exclude, retry_failed)
    build_index(work, "gist")  # first, so that the store is searchable while it trains
    train_model(work)
    _refresh(work)
    return intake


def import_labels(work: Work, given: "AnnotatedSet") -> "Imported":
    from flobject_scale.stages import labels

    imported = labels.import_labels(work, given)
    learn_vocabulary(work)
    compute_features(work)
    build_index(work, "gist")
    _refresh(work)
    return imported


def _refresh(work: Work) -> None:
    """Whatever else the store has that follows from its frames or labels."""
    if work.state.newest(TEXTONS):
        learn_textons(work)
    refresh_indexes(work)
    if work.state.newest("labels"):
        from flobject_scale.stages.labels import train_detector

        train_detector(work)


def vocabulary(work: Work) -> None:
    _describe(work, new_words=True)


def train(work: Work, name: str, settings: Train | None) -> None:
    _describe(work)
    train_model(work, name, settings, on_request=True)
    if name == DEFAULT_MODEL and work.state.of_kind("index/flda"):
        build_index(work, "flda")


def index(work: Work, by: str) -> None:
    _describe(work)
    if by == "sift-pyramid":
        learn_textons(work)
    elif current_space(work.folder, work.state, by) is None:
        train_model(work, on_request=True)
    build_index(work, by)
    _refresh(work)


def _describe(work: Work, *, new_words: bool = False) -> None:
    if not work.state.total("frames", "usable"):
        raise FlobjectError(f"{work.folder.uri} has no usable frames; add some with `flobject extract`")
    if new_words or not work.state.newest("vocabulary"):
        learn_vocabulary(work, on_request=True)
    compute_features(work)


def _refuse_conflicts(state: State, choices: Choices, may_change: str) -> None:
    for name, value in choices.items():
        section = name.partition(".")[0]
        if section in _BINDINGS and section != may_change and state.settings.get(name, value) != value:
            kind, cure = _BINDINGS[section]
            if state.of_kind(kind):
                way_forward = cure.format(name=name, value=value)
                raise UsageError(f"this store was made with {name}={state.settings[name]}, not {value}; {way_forward}")
