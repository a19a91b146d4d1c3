"""A candidate's cut-out in each frame of a clip: from its track and its video if they are at hand, or else one pose."""

import math
from collections.abc import Sequence
from itertools import tee
from typing import NamedTuple, Self

import cv2
import numpy as np
import pyarrow.compute as pc

from flobject_scale.errors import BadInputError, UnavailableError
from flobject_scale.media.drawing import at_viewing_size
from flobject_scale.media.video.handle import Video
from flobject_scale.motion.clips import FRAMES, RATE
from flobject_scale.motion.clips.candidates import CLEARANCE, Candidate
from flobject_scale.motion.clips.grounds import ground_of
from flobject_scale.motion.clips.layers import Layer, grown
from flobject_scale.motion.clips.outlines import refined_figure, slices_around
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.search.searcher import Searcher
from flobject_scale.store.track_tables import tracklets_of
from flobject_scale.tracks.inbetween import Outline, masks_through
from flobject_scale.tracks.listing import paths_in
from flobject_scale.vision.boxes import areas, boxes_at, feet, overlaps
from flobject_scale.vision.picture import Box, grey, resized

_SAME_THING = 0.6  # the IoU from which a tracklet's box is around the candidate
_LONGEST_GAP = 0.4  # seconds between two views of a thing
_MOST_CHANGE = 1.7  # of a box's area between two views. More means that a part was lost, or something else gained
_LEAST_SECONDS = 0.8
_GROUND_POINTS = 200
_FLOW_REACH = 10  # pixels around a point, that its flow depends on
_SURROUNDINGS = 0.06  # of a frame's height, around a thing
_GROUND_COLOUR_RATIO = 0.35  # of a colour's share inside a thing's masks to its share around them
_MOST_TRAVEL = 1.0  # of its own width or height, for a thing in one pose


class _View(NamedTuple):
    """A part of one frame, around a tracked thing."""

    picture: np.ndarray
    mask: np.ndarray
    corner: tuple[int, int]  # its x and y in the frame


class Sprite(NamedTuple):
    """A thing's cut-outs, on a ground that stands still."""

    layers: list[Layer]  # one for each frame
    shifts: np.ndarray  # (frames, 2): the x and y by which each is moved, in its own pixels
    zoom: float  # its pixels for each of the stored frame's
    is_tracked: bool

    def boxes(self) -> np.ndarray:
        """Return its (frames, 4) boxes after the shifts, in the stored frame's pixels."""
        boxes = np.array([layer.box() for layer in self.layers], float)
        boxes[:, :2] += self.shifts
        return boxes / self.zoom

    def middle(self, frames: int) -> Self:
        """Return it with only that many frames, from the middle."""
        first = max(len(self.layers) - frames, 0) // 2
        return self._replace(layers=self.layers[first : first + frames], shifts=self.shifts[first : first + frames])


def straight_travel(candidate: Candidate) -> np.ndarray:
    """Return (frames, 2): how far a candidate goes in its stored frame's pixels, if it keeps one pose."""
    _, _, width, height = cv2.boundingRect(candidate.mask.view(np.uint8))
    travel = FRAMES * candidate.velocity
    excess = max(np.abs(travel / (width, height)).max() / _MOST_TRAVEL, 1)
    return np.linspace(-0.5, 0.5, FRAMES)[:, None] * travel / excess


def sprite_of(searcher: Searcher, analyzer: Analyzer, candidate: Candidate) -> Sprite:
    """Cut a candidate out of its video's frames along its track, or else out of one frame."""
    hit = candidate.hit
    [source] = searcher.catalogue.sources.get_many([hit.source_id]).values()
    picture = candidate.scene.picture
    if hit.time is not None and (file := searcher.catalogue.unchanged_file(source, searcher.settings.source)):
        try:
            video = Video.open(file, searcher.settings)
            if tracked := whole_outline(searcher, candidate):
                return _along_track(video, *tracked, candidate)
            picture = candidate.crop.of(video.frame_at(hit.time))
        except (BadInputError, UnavailableError):
            pass  # the stored frame will do
    return _in_one_pose(at_viewing_size(picture), candidate, analyzer)


def _in_one_pose(picture: np.ndarray, candidate: Candidate, analyzer: Analyzer) -> Sprite:
    """Cut a candidate out of its frame, at any size, and slide it along its velocity."""
    rough = resized(candidate.mask.view(np.uint8), picture.shape[1], len(picture), cv2.INTER_NEAREST_EXACT).view(bool)
    _, regions = cv2.connectedComponents(refined_figure(picture, rough, rough, analyzer).mask.view(np.uint8))
    shared = np.bincount(regions[rough], minlength=2)[1:]
    mask = regions == shared.argmax() + 1 if shared.any() else rough
    zoom = len(picture) / len(candidate.mask)
    return Sprite([Layer.cut_out(picture, mask)] * FRAMES, zoom * straight_travel(candidate), zoom, is_tracked=False)


def whole_outline(searcher: Searcher, candidate: Candidate) -> tuple[Outline, tuple[int, int]] | None:
    """Return a clip's length of the candidate's tracklet, in which it is whole, and the size of that footage.

    Return None if it was not tracked, or is whole for too short a time.
    """
    time = candidate.hit.time
    [source] = searcher.catalogue.sources.get_many([candidate.hit.source_id]).values()
    tracklets = tracklets_of(searcher.catalogue, source, ["tracklet_id", "width", "height", "times", "boxes"])
    if time is None or not len(tracklets):
        return None
    size = tracklets["width"][0].as_py(), tracklets["height"][0].as_py()
    in_frame = Box.from_pixels(cv2.boundingRect(candidate.mask.view(np.uint8)), *candidate.mask.shape[::-1])
    box = np.array([candidate.crop.inner(in_frame).pixels(*size)])
    paths = paths_in(tracklets)
    ious = [
        overlaps(box, boxes_at(times, boxes, np.array([time]))).item() if times[0] <= time <= times[-1] else 0
        for times, boxes in paths
    ]
    best = int(np.argmax(ious))
    times, boxes = paths[best]
    views = _whole_views(times, boxes, np.array(candidate.crop.pixels(*size)), time)
    if ious[best] < _SAME_THING or np.ptp(times[views]) < _LEAST_SECONDS:
        return None
    with_masks = tracklets_of(searcher.catalogue, source, ["tracklet_id", "masks"])
    [masks] = with_masks.filter(pc.field("tracklet_id") == tracklets["tracklet_id"][best])["masks"].to_pylist()
    return Outline(times[views], boxes[views], masks[views]), size


def _whole_views(times: np.ndarray, boxes: np.ndarray, frame: np.ndarray, time: float) -> slice:
    """Return a run of a tracklet's views whose boxes are steady and inside `frame`, of a clip's length at most.

    It is from the longest such run, and as near to `time` as it can be.
    """
    room = np.minimum(boxes[:, :2] - frame[:2], frame[:2] + frame[2:] - boxes[:, :2] - boxes[:, 2:]) / frame[2:]
    is_clear = room.min(axis=1) >= CLEARANCE
    is_steady = np.abs(np.diff(np.log(areas(boxes) + 1))) <= math.log(_MOST_CHANGE)
    is_joined = is_clear[:-1] & is_clear[1:] & is_steady & (np.diff(times) <= _LONGEST_GAP)
    runs = np.concatenate([[0], np.cumsum(~is_joined)])
    run = np.flatnonzero(runs == np.bincount(runs).argmax())
    seconds = FRAMES / RATE
    start = max(min(time - seconds / 2, times[run[-1]] - seconds), times[run[0]])
    return slice(times.searchsorted(start), min(times.searchsorted(start + seconds, "right"), run[-1] + 1))


def _along_track(video: Video, outline: Outline, size: tuple[int, int], candidate: Candidate) -> Sprite:
    """Cut a thing out of every frame of its outline's span, and take the camera's motion out of its path.

    Halfway, it has about the candidate's height, and stands where the candidate does.
    """
    frames, same_frames = tee(video.pictures(outline.times[0], math.nextafter(outline.times[-1], math.inf), size))
    times = []
    views = []
    ground_steps = []
    previous = None
    for (time, frame), masks in zip(frames, masks_through([outline], same_frames), strict=True):
        if masks and candidate.crop.of(masks[0]).any():
            picture = candidate.crop.of(frame)
            mask = np.ascontiguousarray(candidate.crop.of(masks[0]))
            window = slices_around(mask, _SURROUNDINGS * len(mask))
            times.append(time)
            views.append(_View(picture[window].copy(), mask[window].copy(), (window[1].start, window[0].start)))
            ground_steps.append(_ground_step(*previous, picture) if previous else np.zeros(2))
            previous = picture, mask
    if not views:
        raise BadInputError("it has no frame of that track")

    layers = _trimmed_layers(views)
    shifts = -np.cumsum(ground_steps, axis=0)
    boxes = np.array([layer.box() for layer in layers])
    own_box = np.array(cv2.boundingRect(candidate.mask.view(np.uint8)))
    zoom = float(np.median(boxes[:, 3]) / own_box[3])
    shifts += zoom * feet(own_box) - (feet(boxes) + shifts)[len(boxes) // 2]
    clip_times = np.arange(times[0], times[-1] + 0.5 / RATE, 1 / RATE)
    shown = np.abs(np.subtract.outer(clip_times, times)).argmin(axis=1)
    return Sprite([layers[number] for number in shown], shifts[shown], zoom, is_tracked=True)


def _trimmed_layers(views: Sequence[_View]) -> list[Layer]:
    """Cut a thing out of each view, without the ground that its masks take in, such as that between its legs.

    That is any patch which is open to the outside, and whose colours are far more common around the thing than in it.
    """
    all_colours = [(cv2.GaussianBlur(view.picture, (0, 0), 0.8) >> 4) @ np.array([256, 16, 1]) for view in views]
    counts = np.zeros((16**3, 2))  # by colour: outside the masks, and inside
    for view, colours in zip(views, all_colours, strict=True):
        counts += np.bincount((2 * colours + view.mask).ravel(), minlength=counts.size).reshape(-1, 2)
    outside, inside = (counts / (counts.sum(axis=0) + 1)).T
    is_ground = inside < _GROUND_COLOUR_RATIO * outside

    layers = []
    for (picture, mask, corner), colours in zip(views, all_colours, strict=True):
        ground = cv2.morphologyEx(
            (is_ground[colours] | ~mask).view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)
        )
        _, regions = cv2.connectedComponents(ground | ~mask)
        trimmed = ~np.isin(regions, regions[~mask])
        layer = Layer.cut_out(picture, trimmed if trimmed.any() else mask)
        layers.append(layer._replace(corner=(corner[0] + layer.corner[0], corner[1] + layer.corner[1])))
    return layers


def _ground_step(picture: np.ndarray, mask: np.ndarray, following: np.ndarray) -> np.ndarray:
    """Return the (x, y) by which the ground under a mask's thing moves from one picture to the next."""
    first = grey(picture)
    ground = ground_of(grown(mask, _FLOW_REACH))
    points = cv2.goodFeaturesToTrack(first, _GROUND_POINTS, 0.001, 4, mask=ground.view(np.uint8))
    if points is None:
        return np.zeros(2)
    moved, is_found, _ = cv2.calcOpticalFlowPyrLK(first, grey(following), points, points.copy())
    steps = (moved - points).reshape(-1, 2)[is_found.ravel() > 0]
    return np.median(steps, axis=0) if len(steps) else np.zeros(2)
