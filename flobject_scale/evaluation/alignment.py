"""How well alignment carries keypoints and masks from one picture to another, beside resizing."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import permutations
from typing import Any, NamedTuple

import cv2
import numpy as np

from flobject_scale.alignment.affine import mapped, stretch
from flobject_scale.alignment.pictures import align_pictures
from flobject_scale.alignment.result import Alignment
from flobject_scale.errors import BadInputError, FlobjectError, MissingInputError
from flobject_scale.evaluation.annotated import annotated_pictures
from flobject_scale.evaluation.results import Table
from flobject_scale.files.storage import absolute, decoded_text, storage_for
from flobject_scale.files.whole_files import COORDINATES, read_whole
from flobject_scale.labels.formats.coordinates import parsed_json
from flobject_scale.labels.formats.sets import AnnotatedSet
from flobject_scale.media.encode import encode_png
from flobject_scale.media.framing import read_picture
from flobject_scale.media.images import decode_grey_mask
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.vision.picture import resized

_ALPHAS = (0.1, 0.05)  # of PCK, as shares of the target keypoints' extent
_LEAST_AREA = 0.03  # the share of a picture that a class must cover


class _Example(NamedTuple):
    image: str
    truth: Any  # (n, 2) keypoints, NaN where one is missing; or a mask as PNG


Scorer = Callable[[Alignment, Any, Any], dict[str, float]]  # takes the first picture's truth, and the second's


def evaluate_keypoints(path: str, images: str | None, pairs: int, settings: Settings, progress: Progress) -> Table:
    """Tabulate PCK for pairs of pictures in one folder. The file is a JSON object of each picture's [x, y] points.

    Its names start from `images`, or else from the file's own folder.
    """
    uri = absolute(path)
    root = absolute(images) if images else posixpath.dirname(uri)
    text = decoded_text(read_whole(storage_for(uri, settings.source).stat(uri), COORDINATES, settings.source))
    by_folder = defaultdict(list)
    for name, points in sorted(_keypoints_in(text, uri).items()):
        by_folder[posixpath.dirname(name) or "."].append(_Example(posixpath.join(root, name), points))
    for folder, examples in by_folder.items():
        if len({len(example.truth) for example in examples}) > 1:
            raise BadInputError(f"{uri}: the pictures in {folder} differ in their number of points; write null for one")
    rows = _rows(by_folder, "folder", _keypoint_scores, pairs, settings, progress)
    return Table("alignment", "PCK: the share of keypoints within a fraction of the keypoints' extent", rows)


def evaluate_masks(given: AnnotatedSet, pairs: int, settings: Settings, progress: Progress) -> Table:
    """Tabulate the IoU of each class's mask, carried between pairs of pictures in which that class is large enough."""
    by_class = defaultdict[str, list[_Example]](list)
    for image, _, truth, names in annotated_pictures(given, {}, settings, progress):
        for class_id in sorted({thing.id for thing in truth.objects}):
            mask = truth.mask == class_id
            examples = by_class[names[class_id]]
            if mask.mean() >= _LEAST_AREA and len(examples) <= pairs:
                examples.append(_Example(image, encode_png(mask.view(np.uint8))))
    rows = _rows(dict(sorted(by_class.items())), "class", _mask_scores, pairs, settings, progress)
    return Table("alignment", "IoU of masks that are carried to another picture of their class", rows)


def _keypoints_in(text: str, uri: str) -> dict[str, np.ndarray]:
    """Parse a JSON object of lists of [x, y] or null, into (n, 2) arrays with NaN for null."""
    keypoints = {}
    try:
        for name, points in parsed_json(text).items():
            filled = [point or (None, None) for point in points]
            keypoints[name.replace("\\", "/")] = np.array(filled, float).reshape(len(points), 2)
    except BadInputError as error:
        raise BadInputError(f"{uri}: {error}") from None
    except (AttributeError, TypeError, ValueError):
        raise BadInputError(f"{uri} should give each picture's name a list of [x, y]; for masks, add --masks") from None
    return keypoints


def _rows(
    groups: dict[str, list[_Example]], heading: str, score: Scorer, most: int, settings: Settings, progress: Progress
) -> list[dict[str, Any]]:
    """Score up to `most` random pairs of each group's first pictures. Return a row for each group, and their mean."""
    chosen: list[tuple[str, _Example, _Example]] = []
    for name, examples in groups.items():
        every = list(permutations(examples[: most + 1], 2))
        for number in sorted(np.random.default_rng(0).permutation(len(every))[:most]):
            first, second = every[number]
            chosen.append((name, first, second))
    scores = defaultdict(list)
    with progress.task("alignment", len(chosen), "pairs") as advance:
        for name, first, second in chosen:
            try:
                first_picture = read_picture(first.image, settings)
                second_picture = read_picture(second.image, settings)
            except (BadInputError, MissingInputError) as error:
                progress.warn(f"skipped {error}")
            else:
                alignment = align_pictures(first_picture, second_picture, settings)
                if measures := score(alignment, first.truth, second.truth):
                    scores[name].append(measures)
            advance(1)
    if not scores:
        raise FlobjectError(f"no {heading} has two usable pictures to align")
    rows = [{heading: name, "pairs": len(measures), **_means(measures)} for name, measures in scores.items()]
    overall = _means(_means(measures) for measures in scores.values())
    return [*rows, {heading: "mean", "pairs": sum(map(len, scores.values())), **overall}]


def _means(measures: Iterable[dict[str, float]]) -> dict[str, float]:
    listed = list(measures)
    return {name: float(np.mean([row[name] for row in listed])) for name in listed[0]}


def _keypoint_scores(alignment: Alignment, first: np.ndarray, second: np.ndarray) -> dict[str, float]:
    """Return PCK with and without alignment, or nothing if the pictures share fewer than two keypoints."""
    is_shared = np.isfinite(first + second).all(axis=1)
    if is_shared.sum() < 2:
        return {}
    extent = np.ptp(second[np.isfinite(second).all(axis=1)], axis=0).max()
    guesses = {
        "aligned": alignment.points(first[is_shared])[0],
        "resized": mapped(stretch(alignment.flow.shape, alignment.second_shape), first[is_shared]),
    }
    errors = {method: np.linalg.norm(points - second[is_shared], axis=1) for method, points in guesses.items()}
    return {f"{name} at {alpha}": np.mean(errors[name] <= alpha * extent) for alpha in _ALPHAS for name in errors}


def _mask_scores(alignment: Alignment, first: bytes, second: bytes) -> dict[str, float]:
    """Return the IoU of the first picture's mask with the second's, once aligned and once resized."""
    truth = decode_grey_mask(first) > 0
    given = decode_grey_mask(second)
    guesses = {
        "aligned": alignment.mask(given) > 0,
        "resized": resized(given, truth.shape[1], truth.shape[0], cv2.INTER_NEAREST_EXACT) > 0,
    }
    return {method: (mask & truth).sum() / (mask | truth).sum() for method, mask in guesses.items()}
