"""From a window of footage to its tracklets.

1. `figure` finds the pixels of the things that move, from `motion`, `background` and the model's objectness.
2. `detections` divides each frame's figure into things.
3. `linking` follows those from frame to frame, and `parts` mends the ones that have come apart for a moment.
4. `association` closes gaps of a frame. `joining` does the rest, once the whole shot has its tracklets.
"""

import numpy as np
from pycocotools import mask as rle

from flobject_scale.media.pieces import Footage
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.objects.embedding import rounded_embedding
from flobject_scale.tracks.association import SAFE_ROUNDS, chains
from flobject_scale.tracks.detections import Detection, detections_in
from flobject_scale.tracks.figure import scenes_in
from flobject_scale.tracks.linking import linked
from flobject_scale.tracks.parts import without_parts
from flobject_scale.tracks.tracklet import Path, Portrait, Tracklet
from flobject_scale.vision.picture import resized, within

VERSION = 1  # raise it when the tracklets of some footage change

_SURE_OBJECTNESS = 0.7
_PORTRAIT_MARGIN = 0.15  # of the mask's long side
_PORTRAIT_SIDE = 256  # at most
_COLOUR_STEP = 2**-10  # to which a histogram is rounded, so that it compresses

Run = dict[int, Detection]  # one thing's detections by the numbers of their frames, in order


def follow(footage: Footage, analyzer: Analyzer) -> list[Tracklet]:
    """Return the tracklets of two or more frames of one shot. They include things that stand still there."""
    scenes = zip(footage.pictures, scenes_in(footage, analyzer), strict=True)
    return tracklets_from([detections_in(picture, scene, analyzer) for picture, scene in scenes], footage)


def tracklets_from(detections: list[list[Detection]], footage: Footage) -> list[Tracklet]:
    """Link each frame's detections into tracklets. A doubtful one of a single frame is left out."""
    detections = without_parts(detections, footage.times)
    runs = [{frame: detections[frame][at] for frame, at in links} for links in linked(detections, footage.times)]
    tracklets = []
    for members in chains([_path(run, footage) for run in runs], SAFE_ROUNDS):
        run = {frame: detection for member in members for frame, detection in runs[member].items()}
        is_at_border = 0 in run or len(detections) - 1 in run
        if len(run) > 1 or is_at_border or next(iter(run.values())).objectness > _SURE_OBJECTNESS:
            tracklets.append(_tracklet(run, footage))
    return tracklets


def _tracklet(run: Run, footage: Footage) -> Tracklet:
    """Describe a run by its path, its masks and its portrait."""
    shape = footage.pictures[0].shape[:2]
    masks = [rle.encode(_in_frame(detection, shape))["counts"].decode() for detection in run.values()]
    clearest = max(run, key=lambda frame: _clarity(run[frame], shape))
    portrait = _portrait(footage.times[clearest], footage.pictures[clearest], run[clearest])
    return Tracklet(_path(run, footage), masks, portrait)


def _path(run: Run, footage: Footage) -> Path:
    detections = run.values()
    height, width = footage.pictures[0].shape[:2]
    colours = np.mean([detection.colours for detection in detections], axis=0)
    return Path(
        times=footage.times[list(run)],
        boxes=np.array([detection.box for detection in detections], np.float32),
        width=width,
        height=height,
        score=float(np.mean([detection.objectness for detection in detections]).clip(0, 1)),
        motion=float(np.mean([detection.pace > 0 for detection in detections])),
        embedding=rounded_embedding(np.mean([detection.embedding for detection in detections], axis=0)),
        colours=np.rint(colours / _COLOUR_STEP) * _COLOUR_STEP,
    )


def _clarity(detection: Detection, shape: tuple[int, ...]) -> tuple[bool, bool, int]:
    """Return a key by which the best view of a thing sorts last: whole in the frame, then alone, then large."""
    is_whole = all(part.start > 1 and part.stop < side - 1 for part, side in zip(detection.window, shape, strict=True))
    return is_whole, detection.is_alone, detection.area


def _portrait(time: float, picture: np.ndarray, detection: Detection) -> Portrait:
    margin = round(_PORTRAIT_MARGIN * max(detection.mask.shape))
    window = tuple(slice(max(part.start - margin, 0), part.stop + margin) for part in detection.window)
    crop = picture[window].copy()
    crop = within(crop, _PORTRAIT_SIDE)
    mask = _in_frame(detection, picture.shape[:2])[window].astype(np.float32)
    return Portrait(float(time), crop, resized(mask, crop.shape[1], len(crop)) > 0.5)


def _in_frame(detection: Detection, shape: tuple[int, ...]) -> np.ndarray:
    """Return a detection's mask at the frame's size, as uint8 in the column-major order of run-length codes."""
    mask = np.zeros(shape, np.uint8, order="F")
    mask[detection.window] = detection.mask
    return mask
