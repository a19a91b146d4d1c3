"""Objectness against masks."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from flobject_scale.errors import BadInputError, FlobjectError
from flobject_scale.evaluation.localisation import Boxes, box_scores
from flobject_scale.evaluation.results import Table
from flobject_scale.files.storage import Info, absolute
from flobject_scale.ingest.listing.inputs import list_inputs, list_queries
from flobject_scale.media.framing import read_image_file, read_picture
from flobject_scale.media.images import decode_grey_mask
from flobject_scale.media.video.handle import Video
from flobject_scale.objects.analyzer import Analysis
from flobject_scale.objects.segmentation import THRESHOLD
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.vision.picture import resized

_LEVELS = 4096  # objectness is ranked in this many steps
_SPECK = 0.05  # of the area of a mask's largest region


class MaskedPicture(NamedTuple):
    group: str  # a video, or a folder of images
    picture: np.ndarray
    mask: np.ndarray


def masked_pictures(
    sources: Sequence[str], masks: str, settings: Settings, progress: Progress, *, frames: int = 20
) -> Iterator[MaskedPicture]:
    """Pair pictures with their masks in the folder `masks`, and yield them. Those without one are skipped.

    An image's mask has its stem. A video's are STEM/NUMBER, counted from 0, and up to `frames` of them are used.
    """
    root = absolute(masks)
    by_stem: dict[str, list[str]] = defaultdict(list)
    by_folder: dict[str, dict[int, str]] = defaultdict(dict)
    for uri in list_queries([root], settings.source):
        by_stem[_stem(uri)].append(uri)
        if _stem(uri).isdecimal():
            by_folder[uri.split("/")[-2].casefold()][int(_stem(uri))] = uri
    inputs = list_inputs(sources, settings.source, store=root).inputs
    with progress.task("objectness", len(inputs), "inputs") as advance:
        for uri, source in sorted(inputs.items()):
            try:
                if source.kind == "video":
                    yield from _frames(source.file, by_folder[_stem(uri)], frames, settings)
                else:
                    mask = _read_mask(_mask_for(uri, by_stem[_stem(uri)]), settings)
                    yield _checked_aspect(MaskedPicture(posixpath.dirname(uri), read_picture(uri, settings), mask))
            except BadInputError as error:
                progress.warn(f"skipped {uri}: {error}")
            advance(1)


def evaluate_objectness(
    analyze: Callable[[np.ndarray], Analysis],
    pictures: Iterable[MaskedPicture],
    *,
    foreground: Collection[int] = (255,),
    ignore: Collection[int] = (),
    threshold: float = THRESHOLD,
) -> Table:
    """Tabulate ROC AUC and IoU by frame, and boxes against the masks' connected regions, by group and over groups.

    A frame counts if it has both object and background. `foreground` has the mask values that mean an object, and
    `ignore` those that count as neither. A group is one video or one folder of images.
    """
    scores = defaultdict(list)  # each frame's AUC and IoU, by group
    boxes = defaultdict(list)
    for group, picture, mask in pictures:
        counted = ~np.isin(mask, list(ignore))
        is_object = np.isin(mask, list(foreground))
        truth = is_object[counted]
        if truth.all() or not truth.any():
            continue
        analysis = analyze(picture)
        values = resized(analysis.objectness, mask.shape[1], mask.shape[0], cv2.INTER_LINEAR)[counted]
        above = values > threshold
        iou = (above & truth).sum() / (above | truth).sum()
        scores[group].append((roc_auc(values, truth), iou))
        true_boxes = _regions(is_object) * picture.shape[1] / mask.shape[1]  # in the picture's pixels
        boxes[group].append(Boxes(analysis.objects, true_boxes))
    if not scores:
        raise FlobjectError("no picture has a mask with both object and background; check --masks and --foreground")
    rows: list[dict[str, Any]] = []
    for group, frame_scores in scores.items():
        auc, iou = np.mean(frame_scores, axis=0).tolist()
        rows.append({"group": group, "frames": len(frame_scores), "AUC": auc, "IoU": iou, **box_scores(boxes[group])})
    means = {name: float(np.mean([row[name] for row in rows])) for name in ("AUC", "IoU", "CorLoc", "AP50")}
    mean = {"group": "mean", "frames": sum(map(len, scores.values())), **means}
    return Table("objectness", f"objectness against masks (IoU at {threshold:g})", [*rows, mean])


def roc_auc(values: np.ndarray, is_object: np.ndarray) -> float:
    """Return the area under the ROC curve of values from 0 to 1. A tie counts half."""
    levels = np.rint(values * (_LEVELS - 1)).astype(np.intp)
    objects = np.bincount(levels[is_object], minlength=_LEVELS) / is_object.sum()
    others = np.bincount(levels[~is_object], minlength=_LEVELS) / (~is_object).sum()
    others_below = np.cumsum(others) - others / 2  # at each level
    return float(objects @ others_below)


def _regions(is_object: np.ndarray) -> np.ndarray:
    """Return the (n, 4) boxes of a mask's connected regions, without those that are specks beside its largest."""
    _, _, stats, _ = cv2.connectedComponentsWithStats(is_object.view(np.uint8))
    areas = stats[1:, cv2.CC_STAT_AREA]  # row 0 is the background
    return stats[1:, :4][areas >= _SPECK * areas.max()]


def _stem(uri: str) -> str:
    return posixpath.splitext(posixpath.basename(uri))[0].casefold()


def _mask_for(image: str, masks: list[str]) -> str:
    """Choose an image's mask. Where several have its stem, as numbered frames do, the folder's name decides."""
    if len(masks) > 1:
        masks = [mask for mask in masks if mask.split("/")[-2] == image.split("/")[-2]]
    if len(masks) != 1:
        raise BadInputError("no one mask has its name")
    return masks[0]


def _read_mask(uri: str, settings: Settings) -> np.ndarray:
    try:
        return decode_grey_mask(read_image_file(uri, settings))
    except BadInputError as error:
        raise BadInputError(f"{uri}: {error}") from None


def _checked_aspect(masked: MaskedPicture) -> MaskedPicture:
    """Return a masked picture as it is, or raise if the aspect ratios of picture and mask differ by over 3%."""
    height, width = masked.picture.shape[:2]
    rows, columns = masked.mask.shape
    if abs(height * columns / (width * rows) - 1) > 0.03:
        raise BadInputError(f"it is {width}x{height}, and its mask is {columns}x{rows}")
    return masked


def _frames(file: Info, masks: dict[int, str], count: int, settings: Settings) -> Iterator[MaskedPicture]:
    """Yield up to `count` of a video's frames, evenly spread over those that have masks. `masks` is by frame number."""
    if not masks:
        raise BadInputError("no folder of masks has its name")
    numbers = sorted(masks)
    wanted = {numbers[round(at)] for at in np.linspace(0, len(numbers) - 1, min(count, len(numbers)))}
    video = Video.open(file, settings)
    for number, time in enumerate(video.frame_times(numbers[-1] + 1)):
        if number in wanted:
            yield _checked_aspect(MaskedPicture(file.uri, video.frame_at(time), _read_mask(masks[number], settings)))
