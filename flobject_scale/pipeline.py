"""The batch commands, as chains of stages."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flobject_scale.cluster.work import Work
from flobject_scale.encoders.encoding import compute_features, learn_textons, learn_vocabulary
from flobject_scale.encoders.spaces import TEXTONS, current_space, current_vocabulary
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.ingest.extract import Intake, extract_frames
from flobject_scale.labels.detector import has_detector, train_detector
from flobject_scale.labels.labelled_tokens import shelve_labelled
from flobject_scale.names import DEFAULT_MODEL
from flobject_scale.objects.train import train_model
from flobject_scale.search.indexing import build_index, refresh_indexes
from flobject_scale.settings import Train
from flobject_scale.upkeep import remove as purge

if TYPE_CHECKING:
    from flobject_scale.labels.annotate import Annotated
    from flobject_scale.labels.formats.sets import AnnotatedSet
    from flobject_scale.labels.importing import Imported
    from flobject_scale.upkeep.compact import Compacted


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
    from flobject_scale.labels import importing as labels

    imported = labels.import_labels(work, given)
    _describe(work)
    build_index(work, work.settings.features.scene_kind)
    _refresh(work)
    return imported


def annotate(work: Work, task: str, sources: Sequence[str], every_frame: bool, dry_run: bool) -> "Annotated":
    from flobject_scale.labels.annotate import annotate

    if work.state.newest("labels") and not has_detector(work):
        if dry_run:
            raise UsageError("the store has yet to learn from its labels with these features; run `flobject index`")
        index(work, None)
    return annotate(work, task, sources, every_frame=every_frame, dry_run=dry_run)


def compact(work: Work) -> "Compacted":
    from flobject_scale.upkeep.compact import compact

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
