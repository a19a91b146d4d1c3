"""From a window of footage to its tracklets."""

import numpy as np
from pycocotools import mask as rle

from flobject_scale.encoders.descriptors import patches_of
from flobject_scale.media.pieces import Footage
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.tracks.detections import Detection, detections_in
from flobject_scale.tracks.figure import scenes_in
from flobject_scale.tracks.joining import chains
from flobject_scale.tracks.linking import Link, linked
from flobject_scale.tracks.parts import without_parts
from flobject_scale.tracks.tracklet import Path, Portrait, Tracklet
from flobject_scale.vision.picture import resized, scaled
from flobject_scale.vision.tokens import unit

VERSION = 1  # raise it when the tracklets of some footage change

_SAFE_ROUNDS = 1  # of joining; the others wait until the whole shot is known
_PORTRAIT_MARGIN = 0.15  # of the box's long side
_PORTRAIT_SIDE = 256  # at most


def follow(footage: Footage, analyzer: Analyzer) -> list[Tracklet]:
    """Return the tracklets of a window of one shot. They include things that stand still there."""
    if not footage.pictures:
        return []
    return tracklets_of(detect(footage, analyzer), footage, analyzer)


def detect(footage: Footage, analyzer: Analyzer) -> list[list[Detection]]:
    scenes = scenes_in(footage, analyzer)
    return [detections_in(picture, scene, analyzer) for picture, scene in zip(footage.pictures, scenes, strict=True)]


def tracklets_of(detections: list[list[Detection]], footage: Footage, analyzer: Analyzer) -> list[Tracklet]:
    detections = without_parts(detections, linked(detections, footage.times))
    runs = _runs(detections, footage)
    border = {0, len(footage.times) - 1}
    return [_tracklet(run, footage, analyzer) for run in runs if len(run) > 1 or run[0][0] in border]


def _runs(detections: list[list[Detection]], footage: Footage) -> list[list[Link]]:
    """Return each thing's detections, linked from frame to frame and across short gaps."""
    runs = linked(detections, footage.times)
    paths = [_path(run, footage, np.zeros(1)) for run in runs]
    return [[link for member in chain for link in runs[member]] for chain in chains(paths, _SAFE_ROUNDS)]


def _tracklet(run: list[Link], footage: Footage, analyzer: Analyzer) -> Tracklet:
    """Describe a run of detections. Its portrait is where it is largest, alone and whole in the frame."""
    shape = footage.pictures[0].shape[:2]
    number, clearest = max(run, key=lambda link: _clarity(link[1], shape))
    portrait = _portrait(footage.times[number], footage.pictures[number], clearest)
    embeddings = [detection.embedding for _, detection in run if detection.embedding is not None]
    embedding = unit(np.mean(embeddings, axis=0)) if embeddings else _classic_embedding(portrait, analyzer)
    masks = [rle.encode(_in_frame(detection, shape))["counts"].decode() for _, detection in run]
    return Tracklet(_path(run, footage, embedding), masks, portrait)


def _path(run: list[Link], footage: Footage, embedding: np.ndarray) -> Path:
    detections = [detection for _, detection in run]
    return Path(
        times=footage.times[[number for number, _ in run]],
        boxes=np.array([detection.box for detection in detections], np.float32),
        width=footage.pictures[0].shape[1],
        height=footage.pictures[0].shape[0],
        score=float(np.clip(np.mean([detection.objectness for detection in detections]), 0, 1)),
        motion=float(np.mean([detection.moves for detection in detections])),
        embedding=embedding,
        colours=np.mean([detection.colours for detection in detections], axis=0),
    )


def _clarity(detection: Detection, shape: tuple[int, ...]) -> tuple[bool, bool, int]:
    """Return a key by which the best view of a thing sorts last."""
    is_whole = all(part.start > 1 and part.stop < side - 1 for part, side in zip(detection.window, shape, strict=True))
    return is_whole, detection.is_alone, np.count_nonzero(detection.mask)


def _portrait(time: float, picture: np.ndarray, detection: Detection) -> Portrait:
    margin = round(_PORTRAIT_MARGIN * max(detection.mask.shape))
    window = tuple(slice(max(part.start - margin, 0), part.stop + margin) for part in detection.window)
    crop = scaled(picture[window], min(_PORTRAIT_SIDE / max(picture[window].shape), 1)).copy()
    mask = _in_frame(detection, picture.shape[:2])[window].astype(np.float32)
    return Portrait(float(time), crop, resized(mask, crop.shape[1], len(crop)) > 0.5)


def _in_frame(detection: Detection, shape: tuple[int, ...]) -> np.ndarray:
    """Return a detection's mask at the frame's size, as uint8 in column-major order."""
    mask = np.zeros(shape, np.uint8, order="F")
    mask[detection.window] = detection.mask
    return mask


def _classic_embedding(portrait: Portrait, analyzer: Analyzer) -> np.ndarray:
    descriptors = patches_of(resized(portrait.picture, 64, 64), analyzer.settings)
    cover = resized(portrait.mask.astype(np.float32), 8, 8)
    return unit(np.tensordot(cover, descriptors - descriptors.mean(axis=(0, 1))))
