"""The paper's clip, in which a thing from a similar scene moves through a still (Liu et al., 2008)."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from flobject_scale.media.drawing import at_viewing_size
from flobject_scale.media.framing import Query, as_scene, read_picture
from flobject_scale.motion.clips import RATE
from flobject_scale.motion.clips.candidates import Candidate, candidates_for
from flobject_scale.motion.clips.grounds import Scene, ground_of
from flobject_scale.motion.clips.layers import Layer, grown
from flobject_scale.motion.clips.outlines import refined_figure
from flobject_scale.motion.clips.placing import Placement, placement_for
from flobject_scale.motion.clips.shadows import contact_shadow
from flobject_scale.motion.clips.sprites import Sprite, sprite_of, straight_travel, whole_outline
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.search.searcher import Hit, Searcher
from flobject_scale.vision.boxes import feet, intersections
from flobject_scale.vision.picture import grey, resized

_TRIES = 3  # candidates whose real paths are tried, as each costs a decoding
_SCORE_WEIGHT = 0.3  # of a candidate's score, beside its place's fit
_TRACK_BONUS = 0.1  # for a thing that can change its pose
_BLUR_COST = 0.1  # for each time that a stored frame's pixels are enlarged
_SMOOTHING_FRAMES = 3.0  # of the boxes that place the shadow
_REACH = 0.02  # of the long side, by which a refined outline may pass the rough one
_LIGHT_POWER = 0.35  # how far the thing's brightness follows that of the two grounds
_GAINS = (0.7, 1.25)
_LEAST_COLOUR = 3.0  # mean levels between a picture's channels, under which it is grey


@dataclass(frozen=True)
class Insertion:
    """A clip in which a thing from the store moves through a still.

    Attributes:
        donor: the stored frame that the thing was found in.
        tracked: whether it changes pose as in its video. Otherwise one pose slides along.
    """

    donor: Hit
    tracked: bool
    _still: np.ndarray = field(repr=False)
    _draws: list[list[tuple[Layer, float, np.ndarray]]] = field(repr=False)  # each frame's layers, scales and shifts

    def frames(self) -> Iterator[np.ndarray]:
        """Yield RGB frames at 25 a second."""
        for draws in self._draws:
            frame = self._still.copy()
            for layer, scale, shift in draws:
                layer.draw(frame, scale, shift)
            yield frame


def find_insertion(searcher: Searcher, analyzer: Analyzer, image: Query, by: str | None) -> Insertion | None:
    """Return the clip of the neighbour's thing that fits a picture best, or None if none fits."""
    whole = at_viewing_size(read_picture(image, searcher.settings))
    picture, framing = as_scene(whole, image, searcher.settings)
    scene = Scene.of(picture, analyzer)
    ranked = []
    for candidate in candidates_for(searcher, analyzer, picture, by):
        can_be_coloured = _is_grey(picture) or not _is_grey(candidate.scene.picture)
        if can_be_coloured and (placement := placement_for(scene, candidate, straight_travel(candidate) / 2)):
            merit = placement.fit + _SCORE_WEIGHT * candidate.score - _BLUR_COST * max(placement.scale - 1, 0)
            if whole_outline(searcher, candidate):
                merit += _TRACK_BONUS
            ranked.append((merit, candidate))

    for _, candidate in sorted(ranked, key=lambda pair: -pair[0])[:_TRIES]:
        longest = sprite_of(searcher, analyzer, candidate)
        own_foot = feet(np.array(cv2.boundingRect(candidate.mask.view(np.uint8))))
        for sprite in (longest, longest.middle(RATE)):  # a shorter path needs less ground
            if placement := placement_for(scene, candidate, feet(sprite.boxes()) - own_foot):
                still = np.ascontiguousarray(framing.box.of(whole))
                draws = _draws(still, scene, _relit(sprite, candidate, scene, placement), placement, analyzer)
                return Insertion(candidate.hit, sprite.is_tracked, still, draws)
    return None


def _draws(
    still: np.ndarray, scene: Scene, sprite: Sprite, placement: Placement, analyzer: Analyzer
) -> list[list[tuple[Layer, float, np.ndarray]]]:
    """Return what to draw in each frame: the shadow, the thing, and the still's own objects that are nearer."""
    to_still = len(still) / len(scene.picture)
    scale = to_still * placement.scale / sprite.zoom
    shift = to_still * placement.shift
    boxes = to_still * placement.scale * gaussian_filter1d(sprite.boxes(), _SMOOTHING_FRAMES, axis=0, mode="nearest")
    boxes[:, :2] += shift
    in_front = [(layer, 1.0, np.zeros(2)) for layer in _nearer_objects(still, scene, boxes, analyzer)]
    return [
        [(contact_shadow(box), 1.0, np.zeros(2)), (layer, scale, shift + scale * own_shift), *in_front]
        for layer, own_shift, box in zip(sprite.layers, sprite.shifts, boxes, strict=True)
    ]


def _nearer_objects(still: np.ndarray, scene: Scene, boxes: np.ndarray, analyzer: Analyzer) -> list[Layer]:
    """Return the layer of the still's objects that a thing with these (frames, 4) boxes passes behind, if any."""
    own_boxes = len(still) / len(scene.picture) * np.array([region.box for region in scene.objects]).reshape(-1, 4)
    shared = intersections(own_boxes, boxes)
    is_nearer = shared.any(axis=1) & (feet(own_boxes)[:, 1] > feet(boxes)[shared.argmax(axis=1), 1])
    instances = resized(scene.instances, still.shape[1], len(still), cv2.INTER_NEAREST_EXACT)
    nearer = np.concatenate([[False], is_nearer])[instances]
    if not nearer.any():
        return []
    mask = refined_figure(still, instances > 0, nearer, analyzer).mask & grown(nearer, _REACH * max(still.shape))
    return [Layer.cut_out(still, mask)] if mask.any() else []


def _relit(sprite: Sprite, candidate: Candidate, scene: Scene, placement: Placement) -> Sprite:
    """Return the sprite brighter or darker, as its new ground is, and grey if the scene is."""
    ground = ground_of(candidate.mask).view(np.uint8)
    matrix = np.column_stack([placement.scale * np.eye(2), placement.shift])
    own_brightness = cv2.mean(grey(candidate.scene.picture), ground)[0]
    new_ground = cv2.warpAffine(ground, matrix, scene.instances.shape[::-1], flags=cv2.INTER_NEAREST)
    brightness = cv2.mean(grey(scene.picture), new_ground)[0] if new_ground.any() else own_brightness
    gain = np.clip(((brightness + 1) / (own_brightness + 1)) ** _LIGHT_POWER, *_GAINS)
    colours = np.eye(4)
    colours[:3, :3] = gain * (np.full((3, 3), 1 / 3) if _is_grey(scene.picture) else np.eye(3))
    return sprite._replace(
        layers=[layer._replace(pixels=cv2.transform(layer.pixels, colours)) for layer in sprite.layers]
    )


def _is_grey(picture: np.ndarray) -> bool:
    return bool(np.ptp(picture[::4, ::4], axis=2).mean() < _LEAST_COLOUR)
