"""A store's tracks against true ones. What is scored is what `export tracks` writes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

import cv2
import numpy as np

from flobject_scale.arguments import Filters
from flobject_scale.errors import BadInputError, FlobjectError, UnavailableError, UsageError
from flobject_scale.evaluation.results import Table
from flobject_scale.evaluation.track_measures import boundary_f, identity_scores, mask_iou
from flobject_scale.evaluation.track_truth import find_truth, read_mask, read_mot
from flobject_scale.export.tracked_video import TrackedVideo, tracked_videos
from flobject_scale.export.tracks import stem_of, stem_with_id
from flobject_scale.files.storage import Info
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.vision.picture import resized

_SAME_ASPECT = 0.03  # by which the aspect ratios of a video and its masks may differ
_COUNTS = ("frames", "true tracks", "tracks", "switches")  # the last row has their sums, and the others' means

Found = TypeVar("Found")


def evaluate_tracks(
    catalogue: Catalogue,
    settings: Settings,
    path: str,
    progress: Progress,
    *,
    sources: Sequence[str],
    labels: Sequence[str],
    min_score: float,
    foreground: Collection[int],
    ignore: Collection[int],
) -> list[Table]:
    """Score each video that has a MOT file or a folder of masks at `path`, and return a table for each of those kinds.

    `sources` and `labels` choose videos and groups, and none means all.
    """
    truth = find_truth(path, settings.source)
    candidates = [source for source in catalogue.chosen_sources(sources) if source.kind == "video"]
    mot_files = truth_by_source(truth.mot_files, candidates)
    mask_folders = truth_by_source(truth.mask_folders, candidates)
    names = [
        source.source for source in candidates if source.source_id in mot_files or source.source_id in mask_folders
    ]
    if not names:
        raise UsageError(
            f"nothing at {path} is named for a video of this store; "
            "STEM.mp4 needs STEM.gt.txt, STEM.txt, STEM/gt/gt.txt, or masks such as STEM/00000.png"
        )
    videos, _ = tracked_videos(catalogue, settings, Filters(sources=names, labels=labels), min_score)

    identity_rows = []
    mask_rows = []
    with progress.task("score", len(videos), "videos") as advance:
        for video in videos:
            source = video.source
            try:
                if file := mot_files.get(source.source_id):
                    identity_rows.append(_identity_row(video, file, settings))
                if masks := mask_folders.get(source.source_id):
                    mask_rows.append(_mask_row(video, masks, settings, foreground, ignore))
            except UnavailableError as error:
                progress.warn(f"skipped {source.source}: {error}")
            advance(1)

    tables = []
    if identity_rows:
        tables.append(Table("identities", "tracks against true boxes (matched at IoU 0.5)", _with_mean(identity_rows)))
    if mask_rows:
        tables.append(Table("masks", "all tracks together against true masks", _with_mean(mask_rows)))
    if not tables:
        raise FlobjectError("no video could be scored")
    return tables


def truth_by_source(by_stem: Mapping[str, list[Found]], videos: Iterable[Source]) -> dict[str, Found]:
    """Return the truth that is named for each video, by its source id. Raise if a stem fits several of either."""
    owners: dict[str, Source] = {}  # by stem
    truth = {}
    for video in videos:
        stems = [stem.casefold() for stem in (stem_with_id(video), *map(stem_of, video.names))]
        stem = next((stem for stem in stems if stem in by_stem), None)
        if stem is None:
            continue
        if stem in owners:
            raise UsageError(f"{owners[stem].source} and {video.source} have the same stem; choose one with --source")
        if len(by_stem[stem]) > 1:
            raise UsageError(f"several folders have the truth for {video.source}; give the one that you mean")
        owners[stem] = video
        truth[video.source_id] = by_stem[stem][0]
    return truth


def _identity_row(video: TrackedVideo, file: Info, settings: Settings) -> dict[str, Any]:
    """Score a video's boxes against a MOT file."""
    truth = read_mot(file, settings.source)
    frames = len(video.times)
    if truth[:, 0].max() > frames:
        raise BadInputError(f"{file.uri} goes on to frame {truth[:, 0].max():.0f}, and its video has only {frames}")
    counted_ids = truth[truth[:, 6] != 0, 1]
    if not len(counted_ids):
        raise BadInputError(f"no box of {file.uri} counts: all have a 0 in the seventh column")
    counts = {"frames": frames, "true tracks": len(np.unique(counted_ids)), "tracks": len(video.tracks)}
    return {"video": video.source.source, **counts, **identity_scores(truth, video.mot_lines()[:, :6])}


def _mask_row(
    video: TrackedVideo,
    uris: Mapping[int, str],
    settings: Settings,
    foreground: Collection[int],
    ignore: Collection[int],
) -> dict[str, Any]:
    """Score the union of a video's masks against true masks, which are given by frame number."""
    last = max(uris)
    if last >= len(video.times):
        raise BadInputError(f"{uris[last]} has no frame: its video has {len(video.times)}, which are counted from 0")
    ones = {track["id"]: 1 for track in video.tracks}
    scores = []
    has_object = False
    for frame, masks in enumerate(islice(video.masks(), last + 1)):
        if frame in uris:
            truth, is_counted = read_mask(uris[frame], settings, foreground, ignore)
            found = _at_size_of(truth, video.painted(masks, ones), uris[frame]) & is_counted
            scores.append((mask_iou(truth, found), boundary_f(truth, found)))
            has_object |= bool(truth.any())
    if not has_object and not foreground:
        raise BadInputError(f"no mask beside {uris[last]} has an object; give its values, as in --foreground 1,2")
    iou, boundary = np.mean(scores, axis=0).tolist()
    counts = {"frames": len(scores), "tracks": len(video.tracks)}
    return {"video": video.source.source, **counts, "IoU": iou, "boundary F": boundary}


def _at_size_of(truth: np.ndarray, found: np.ndarray, uri: str) -> np.ndarray:
    """Return a mask of zeros and ones as a boolean one of the truth's size, or raise if their shapes are unlike."""
    rows, columns = truth.shape
    height, width = found.shape
    if abs(height * columns / (width * rows) - 1) > _SAME_ASPECT:
        raise BadInputError(f"{uri} is {columns}x{rows}, and its video is {width}x{height}")
    return resized(255 * found, columns, rows, cv2.INTER_LINEAR) > 127


def _with_mean(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the videos' rows and one more, with the mean of each measure and the sum of each count."""
    mean: dict[str, Any] = {"video": "mean"}
    for name in list(rows[0])[1:]:
        total = sum(row[name] for row in rows)
        mean[name] = total if name in _COUNTS else total / len(rows)
    return [*rows, mean]
