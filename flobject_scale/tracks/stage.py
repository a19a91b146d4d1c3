"""The batch stage that follows each moving thing through the events of the corpus."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from flobject_scale.encoders.builtin import model_file
from flobject_scale.names import DEFAULT_MODEL
from flobject_scale.objects.analyzer import stored_analyzer
from flobject_scale.objects.groups import Centres
from flobject_scale.objects.training.driver import reason_to_train, settings_for, train_model
from flobject_scale.stages.filling import fill
from flobject_scale.stages.work import Work, timed
from flobject_scale.store.entries import Source
from flobject_scale.store.originals import FileState
from flobject_scale.tracks.forgetting import forget_tracks
from flobject_scale.tracks.track_table import Tracks
from flobject_scale.tracks.tracklet_table import Tracklets
from flobject_scale.tracks.untracked import untracked_videos
from flobject_scale.tracks.windows import unknown_events

_MODEL_WITHOUT_FLOW = "without-flow"  # the name of the model for a store that has no moving pair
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
    videos: int  # of those asked for, that now have all of their tracks; 0 in a dry run
    failed: list[Untracked]


def announce_training(work: Work, *, dry_run: bool) -> None:
    """Say why tracking starts by training the default model, if it does."""
    if reason := reason_to_train(work):
        uncounted = ", and the estimate leaves that out" if dry_run else ""
        work.progress.note(f"track: {reason}, so a model is trained first; every video is then due{uncounted}")


def train_for_tracking(work: Work) -> None:
    """Train a model if one is due, as `run` does.

    Something may move although no stored pair shows it. FLDA then has nothing to train on, so a model without flow is
    trained under a name of its own, which only tracking uses.
    """
    if work.catalogue.total(work.settings.train.eligible) or model_file(work.state, work.settings.features):
        train_model(work, is_needed=True)
    elif any(not unknown_events(video) for video in untracked_videos(work.catalogue, None)):
        work.progress.note("track: no frame pair shows independent motion, so the model is trained without flow")
        settings = settings_for(work, _MODEL_WITHOUT_FLOW, {"train.method": "lda", "train.every_pair": True})
        train_model(work, _MODEL_WITHOUT_FLOW, settings, is_needed=True)


def tracking_model(work: Work) -> str:
    """Return the name of the model that tracking uses, which the store may not have yet."""
    return DEFAULT_MODEL if model_file(work.state, work.settings.features) else _MODEL_WITHOUT_FLOW


def tables_of(work: Work) -> tuple[Tracklets, Tracks]:
    """Return the two tables, for the store's model. Without a model, they can only estimate the work."""
    features = work.settings.features
    name = tracking_model(work)
    if model := model_file(work.state, features, name):
        features = stored_analyzer(work.catalogue, work.settings.flat(), name).settings.features
    tracklets = Tracklets(model, uses_gpus=features.feature_set.uses_gpus)
    return tracklets, Tracks(tracklets.recipe, Centres.of(work.catalogue, features))


@timed("track")
def track(work: Work, sources: Collection[Source] | None, *, dry_run: bool = False) -> Tracked:
    """Follow the windows that are not done, of some sources or of all, and join their tracklets into tracks."""
    tracklets, tracks = tables_of(work)
    if dry_run:
        estimate = fill(work, tracklets, sources=sources, dry_run=True)
        # Finding the videos that cannot be tracked may read much, so it is done only to explain why nothing is due.
        reasons = {} if estimate.frames else _reasons(work, sources, tracks.recipe, errors={})
        return Tracked(*estimate, 0, [Untracked(video.source, reason) for video, reason in reasons.items() if reason])

    errors: dict[str, str] = {}  # by source id
    windows = 0
    core_seconds = 0.0
    for is_first_pass in (True, False):
        filled = fill(work, tracklets, sources=sources, on_skipped=errors.update)
        windows += filled.frames
        core_seconds += filled.core_seconds
        fill(work, tracks, sources=sources)
        reasons = _reasons(work, sources, tracks.recipe, errors)
        # A video that lacks its tracks for no reason has gained a piece, which has moved the windows in its others.
        grown = [video for video, reason in reasons.items() if not reason]
        if not (grown and is_first_pass):
            break
        forget_tracks(work, grown)
    failed = [Untracked(video.source, reason or _REASONS[FileState.UNREACHABLE]) for video, reason in reasons.items()]
    return Tracked(windows, core_seconds, _video_count(work, sources) - len(failed), failed)


def _reasons(
    work: Work, sources: Collection[Source] | None, recipe: str, errors: Mapping[str, str]
) -> dict[Source, str]:
    """Return the videos that lack their tracks, each with the reason, or with "" if nothing is in the way.

    `errors` are those that the workers met, by source id.
    """
    return {
        video: unknown_events(video) or errors.get(video.source_id) or _trouble_with_file(work, video)
        for video in untracked_videos(work.catalogue, sources, recipe)
    }


def _trouble_with_file(work: Work, video: Source) -> str:
    """Return why none of a video's names has the file that was extracted, or "" if one has."""
    states = [original.state for original in work.catalogue.originals(video, work.settings.source)]
    return "" if FileState.SAME in states else _REASONS[states[0] if states else FileState.MISSING]


def _video_count(work: Work, sources: Collection[Source] | None) -> int:
    """Return how many of some sources, or of all, are videos with frames."""
    if sources is None:
        return work.catalogue.sources.total("video")
    return sum(source.kind == "video" and source.frames > 0 for source in sources)
