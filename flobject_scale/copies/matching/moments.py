"""Decide whether a source shows a picture, and when: from its stored frames and, if that can be read, its video."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flobject_scale.copies.matching.exact_frame import MAX_GAP, Decoding, FrameSearch
from flobject_scale.copies.matching.footage import COLUMNS, Footage
from flobject_scale.copies.matching.placing import SAME_SLIDE, WIDE_MARGIN
from flobject_scale.copies.matching.shortlist import Anchor
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.vision.picture import Box, grey, resized, working_size
from flobject_scale.vision.registration import agreement, from_box, is_on_paper, overlap, unit

# The agreement that a picture needs
_SAME_FRAME_AGREEMENT = 0.6  # with its own frame, or with the best stored frame if there is no video
_SAME_SCENE_AGREEMENT = 0.7  # with any other frame
_UNREGISTERED_AGREEMENT = 0.8  # with a decoded frame, where no stored frame registered with it
_MAX_OVERLAID_SHARE = 0.2  # the share of a picture that logos and captions may cover

_STEADY = 0.6  # the correlation of neighbouring stored frames, where the scene changes slowly
_SAME_SCENE_SHARE = 0.8  # of the best correlation
_SCORED_FRAMES = 4  # stored frames that the picture is scored against
_BASELINE_FRAMES = 8  # stored frames that show how well the scene agrees with itself
_MAX_GUESSES = 4  # voted times that are decoded around, where no stored frame registered
_SIDE = 192  # pixels


class Moment(NamedTuple):
    """When a source shows a picture."""

    time: float
    score: float  # the agreement, from 0 to 1
    is_ambiguous: bool  # the scene is the same, but other times would fit too


def moment_of(
    decoding: Decoding, source: Source, picture: np.ndarray, anchor: Anchor, voted_times: Sequence[float]
) -> Moment | None:
    """Return when a source shows a picture, looking near the anchor and the voted times. None if it does not.

    `voted_times` are those of the source's stored frames that the index found near the picture. An anchor that is not
    registered is only a guess at the frame.
    """
    if source.kind == "image":
        score = anchor.registration.agreement
        return Moment(0, score, is_ambiguous=False) if score >= _SAME_SCENE_AGREEMENT else None
    query = _as_footage(picture)
    if anchor.is_registered:
        return _moment_near_anchor(decoding, source, query, anchor, voted_times)
    return _moment_in_fast_footage(decoding, source, query, anchor, voted_times[:_MAX_GUESSES])


def _as_footage(picture: np.ndarray) -> Footage:
    """Return an RGB picture as footage of one small grey frame."""
    height, width = picture.shape[:2]
    luma = resized(grey(picture), *working_size(width, height, min(width, height, _SIDE)))
    return Footage(np.zeros(1), [luma], [Box()], 0, is_dense=True)


def _moment_near_anchor(
    decoding: Decoding, source: Source, picture: Footage, anchor: Anchor, voted_times: Sequence[float]
) -> Moment | None:
    """Find the moment of a picture that has registered with a stored frame.

    The picture is compared with the stored frames nearby, and then the video is decoded around the likeliest. If that
    singles out one frame, it is the answer. Otherwise the answer is ambiguous, or None if it agrees too little.
    """
    view = anchor.registration.view
    stored = _stored_around(decoding.catalogue, source, anchor.time, WIDE_MARGIN, voted_times)
    anchor_frame = int(stored.nearest(anchor.time))
    shared_box = overlap(view, anchor.box, stored.boxes[anchor_frame])
    if not shared_box:
        return None
    stored_details = stored.details(from_box(shared_box))
    [picture_detail] = picture.details(view @ from_box(shared_box))
    stored_vectors = unit(stored_details)
    [picture_vector] = unit(picture_detail[None])
    same_scene = _frames_of_same_scene(stored_vectors, picture_vector, anchor_frame)
    score = max(agreement(picture_detail, stored_details[number]) or 0 for number in same_scene[:_SCORED_FRAMES])
    time = anchor.time

    video = decoding.video(source)
    if video:
        likely = list(dict.fromkeys([*same_scene, *stored.nearest(np.array(voted_times)).tolist()]))
        search = FrameSearch(video, stored, likely, picture, anchor)
        result = search.run(decoding, stored_correlations=stored_vectors @ picture_vector)
        if result:
            best, is_sure = result
            if is_sure and best.score > _SAME_FRAME_AGREEMENT:
                return Moment(best.time, best.score, is_ambiguous=False)
            time = best.time
            score = max(score, best.score)

    if is_on_paper(stored_details[anchor_frame]) or _is_slide(picture, anchor.box):
        threshold = SAME_SLIDE  # higher, as different slides of one template look much alike
    else:
        # The picture must agree about as well as the scene's own frames do, less what a logo or caption may hide.
        baseline = _self_agreement(stored_details, same_scene)
        threshold = max(_SAME_SCENE_AGREEMENT if video else _SAME_FRAME_AGREEMENT, baseline - _MAX_OVERLAID_SHARE)
    return Moment(time, score, is_ambiguous=True) if score >= threshold else None


def _moment_in_fast_footage(
    decoding: Decoding, source: Source, picture: Footage, anchor: Anchor, voted_times: Sequence[float]
) -> Moment | None:
    """Find the moment of a picture that registered with no stored frame, by decoding where the footage changes fast.

    Where it changes slowly, a stored frame would have registered, so those places are skipped. Return None if there is
    no video to decode, or if no frame agrees well enough.
    """
    stored = _stored_around(decoding.catalogue, source, anchor.time, margin=0, other_times=voted_times)
    guesses = dict.fromkeys(stored.nearest(np.array([anchor.time, *voted_times])).tolist())
    likely = [number for number in guesses if not _is_steady(stored, number)]
    video = decoding.video(source) if likely else None
    if not video:
        return None
    search = FrameSearch(video, stored, likely, picture, anchor)
    result = search.run(decoding, stored_correlations=np.zeros(len(stored.times)))
    if not result:
        return None
    best, is_sure = result
    threshold = SAME_SLIDE if not is_sure and _is_slide(picture, anchor.box) else _UNREGISTERED_AGREEMENT
    return Moment(best.time, best.score, is_ambiguous=not is_sure) if best.score > threshold else None


def _is_slide(picture: Footage, box: Box) -> bool:
    """Tell whether a box of the picture has large plain areas, as a slide or a document does."""
    [detail] = picture.details(from_box(box))
    return is_on_paper(detail)


def _self_agreement(details: np.ndarray, numbers: list[int]) -> float:
    """Return the median agreement of the first numbered frame with the next few, or 0 if there are no others."""
    first, *others = numbers
    agreements = [agreement(details[other], details[first]) or 0 for other in others[:_BASELINE_FRAMES]]
    return float(np.median(agreements or [0]))


def _is_steady(stored: Footage, number: int) -> bool:
    """Tell whether a stored frame correlates well with the frames beside it, so that little changes between them."""
    details = stored.details(from_box(stored.boxes[number]), [number, *stored.neighbours(number)])
    vector, *neighbours = unit(details)
    return bool(neighbours) and all(vector @ neighbour > _STEADY for neighbour in neighbours)


def _stored_around(
    catalogue: Catalogue, source: Source, time: float, margin: float, other_times: Sequence[float]
) -> Footage:
    """Read the stored frames within `margin` seconds of a time, and three frames around each time outside that."""
    spans = [(time - margin, time + margin)]
    for centre in (time, *other_times):
        if abs(centre - time) >= margin:
            spans.append(_span_of_three_frames(catalogue, source, centre))
    rows = {row["frame_id"]: row for span in spans for row in catalogue.frames_between(source, *span, COLUMNS)}
    return Footage.of_rows([rows[frame_id] for frame_id in sorted(rows)])


def _span_of_three_frames(catalogue: Catalogue, source: Source, time: float) -> tuple[float, float]:
    """Return the times of the stored frames before and after the one that is nearest to a time."""
    rows = catalogue.frames_between(source, time - MAX_GAP, time + MAX_GAP, ("time",))
    times = np.array([row["time"] for row in rows])
    nearest = int(np.argmin(np.abs(times - time)))
    return times[max(nearest - 1, 0)], times[min(nearest + 1, len(times) - 1)]


def _frames_of_same_scene(frames: np.ndarray, picture: np.ndarray, first: int) -> list[int]:
    """Return frame number `first`, and then those of the frames that show the picture's scene, the most alike first.

    `frames` is (frames, values) and `picture` is (values,), at unit length. The scene's mean frame is subtracted from
    both for the ranking, so that it goes by what moves and not by the background.
    """
    correlations = frames @ picture
    same_scene = np.flatnonzero(correlations >= _SAME_SCENE_SHARE * correlations.max())
    background = frames[same_scene].mean(axis=0)
    foreground_similarity = (frames[same_scene] - background) @ (picture - background)
    ranked = same_scene[np.argsort(-foreground_similarity)].tolist()
    return list(dict.fromkeys([first, *ranked]))
