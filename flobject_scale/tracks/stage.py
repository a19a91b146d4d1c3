"""The batch stage that follows each moving thing through the events of the corpus."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from flobject_scale.encoders.builtin import model_file
from flobject_scale.names import DEFAULT_MODEL
from flobject_scale.objects.analyzer import stored_analyzer
from flobject_scale.objects.groups import Centres
from flobject_scale.objects.training.driver import settings_for, train_model
from flobject_scale.stages.coverage import Coverage, Covered
from flobject_scale.stages.filling import fill
from flobject_scale.stages.table_files import delete_source_rows, reopen
from flobject_scale.stages.work import Work, timed
from flobject_scale.store.entries import Source, serials_of
from flobject_scale.store.layout import TRACK_TABLES
from flobject_scale.store.originals import FileState
from flobject_scale.tracks.track_table import Tracks
from flobject_scale.tracks.tracklet_table import Tracklets
from flobject_scale.tracks.untracked import untracked_videos
from flobject_scale.tracks.windows import unknown_events

_MODEL_WITHOUT_FLOW = "lda"  # the name, and so the method, of the model for a store that has no moving pair
_REASONS = {
    FileState.MISSING: "its file is gone; `flobject relocate` follows one that was moved",
    FileState.DIFFERENT: "its file has changed; `flobject run` extracts the new one",
    FileState.UNPROVEN: "its file was touched; `flobject run` checks it",
    FileState.UNREACHABLE: "its file cannot be reached",
}


@dataclass(frozen=True)
class Untracked:
    """A video that could not be tracked, and is tried again by the next run."""

    source: str
    reason: str


@dataclass(frozen=True)
class Tracked:
    windows: int  # of footage, that were due
    core_seconds: float  # the estimate for them
    failed: list[Untracked]


def train_for_tracking(work: Work) -> None:
    """Train a model if one is due, as `run` does.

    Something may move although no stored pair shows it. FLDA then has nothing to train on, so a model without flow is
    trained under a name of its own, which only tracking uses.
    """
    if work.catalogue.total(work.settings.train.eligible) or model_file(work.state, work.settings.features):
        train_model(work, is_needed=True)
    elif work.catalogue.total("pairs") and untracked_videos(work.catalogue, None):
        work.progress.note("track: no frame pair shows independent motion, so the model is trained without flow")
        train_model(work, _MODEL_WITHOUT_FLOW, settings_for(work, _MODEL_WITHOUT_FLOW, {}), is_needed=True)


def tables_of(work: Work) -> tuple[Tracklets, Tracks]:
    """Return the two tables, for the store's model. Without a model, they can only estimate the work."""
    features = work.settings.features
    model = None
    for name in (DEFAULT_MODEL, _MODEL_WITHOUT_FLOW):
        if model := model_file(work.state, features, name):
            features = stored_analyzer(work.catalogue, work.settings.flat(), name).settings.features
            break
    tracklets = Tracklets(model, uses_gpus=features.feature_set.uses_gpus)
    return tracklets, Tracks(tracklets.recipe, Centres.of(work.catalogue, features))


@timed("track")
def track(work: Work, sources: Collection[Source] | None, *, dry_run: bool = False) -> Tracked:
    """Follow the windows that are not done, of some sources or of all, and join their tracklets into tracks."""
    tracklets, tracks = tables_of(work)
    if dry_run:
        return Tracked(*fill(work, tracklets, sources=sources, dry_run=True), failed=[])

    errors: dict[str, str] = {}  # by source id
    filled = fill(work, tracklets, sources=sources, on_skipped=errors.update)
    fill(work, tracks, sources=sources)
    untracked = untracked_videos(work.catalogue, sources, tracks.recipe)
    if grown := _grown_videos(work, tracklets, untracked):
        forget_tracks(work, grown, due_again=True)
        again = track(work, sources)
        return Tracked(filled.frames + again.windows, filled.core_seconds + again.core_seconds, again.failed)
    return Tracked(*filled, [Untracked(video.source, _reason(work, video, errors)) for video in untracked])


def forget_tracks(work: Work, sources: Sequence[Source], *, due_again: bool = False) -> None:
    """Delete the sources' tracklets and tracks. Set `due_again` if the sources stay in the store."""
    serials = serials_of(sources)
    for place in TRACK_TABLES:
        delete_source_rows(work, sources, place=place, due_again=due_again)
        if due_again:  # also where they had no rows
            reopen(work, [file for file in work.state.of_kind(place) if file.covers_any(serials)])


def _grown_videos(work: Work, tracklets: Tracklets, untracked: Sequence[Source]) -> list[Source]:
    """Return the videos that lack tracks although no window is due in their shards.

    Such a video has gained a piece since it was tracked, which has moved the borders of the windows in its others.
    """
    covered = Covered(filter(tracklets.is_current, tracklets.files(work.state)), Coverage.EVERY_FRAME)
    return [video for video in untracked if all((serial, serial + 1) in covered for serial in video.serials)]


def _reason(work: Work, video: Source, errors: Mapping[str, str]) -> str:
    """Return why a video was not tracked. `errors` are those that the workers met, by source id."""
    if reason := unknown_events(video) or errors.get(video.source_id):
        return reason
    states = [original.state for original in work.catalogue.originals(video, work.settings.source)]
    return _REASONS.get(states[0], _REASONS[FileState.UNREACHABLE]) if states else _REASONS[FileState.MISSING]
