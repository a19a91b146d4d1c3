"""Other shots that show an object or its like: by the objects that `discover` stored, and else on patch tokens."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, zip_longest
from typing import Annotated

import numpy as np
from cachetools import LRUCache
from pydantic import Field

from flobject_scale.encoders.builtin import Learned
from flobject_scale.encoders.descriptors import tokens_of, tokens_of_each
from flobject_scale.errors import UsageError
from flobject_scale.media import jpeg
from flobject_scale.media.framing import Query, blank_query, framed, read_picture
from flobject_scale.objects.exemplar import Exemplar, ExemplarLda, cover_of
from flobject_scale.objects.hidden import WithoutHidden, hidden_objects
from flobject_scale.objects.indexing import indexed_files, object_index
from flobject_scale.objects.stored import object_by_id
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.blocks import shot_keys
from flobject_scale.search.searcher import Hit, Searcher, best_first
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.store.entries import Source
from flobject_scale.store.folder import File, Folder
from flobject_scale.vision.picture import Box, is_blank, resized, working_size
from flobject_scale.vision.tokens import Tokens

Rectangle = tuple[float, float, float, float]  # x, y, width and height

_LEAST_SIDE = 4  # pixels
_WINDOW = 5  # times a box's size. A small object is seen in so much of its picture, and so covers enough patches
_SURE_COSINE = 0.55  # the cosine from which a stored object needs no look at its picture
_COSINE_A_SCORE = 0.72  # which puts `ExemplarLda`'s scores on the scale of stored objects' cosines
_token_cache = LRUCache[tuple[str, int], Tokens](256)  # about 60 MB, by weights and content hash
_lock = threading.Lock()
_LEAST_WINDOW = 1.5  # times a box's longer side


@dataclass(frozen=True, kw_only=True)
class ObjectHit(Hit):
    box: Annotated[Rectangle, Field(description="The object's x, y, width and height in the source's upright pixels.")]
    stored_box: Annotated[
        Rectangle, Field(description="In the stored picture's, as a search by `frame_id` takes them.")
    ]


def search_box(
    searcher: Searcher, image: Query, box: Sequence[float], k: int, allowed: FrameFilter, rerank: bool, shortlist: int
) -> list[ObjectHit]:
    """Return the best `k` shots for the object in a box of a picture. `box` is x, y, width and height in pixels.

    The model sees only a window around the box, so that a small object covers enough patches.
    """
    settings = searcher.opened(Learned.name)[0].settings
    picture = read_picture(image, settings)
    object_box = _checked_box(box, picture.shape)
    _, framing = framed(picture, settings)
    window = _window_around(object_box, framing.box, picture.shape)
    crop = window.of(picture)
    if is_blank(crop):
        raise blank_query(image)
    tokens = tokens_of(resized(crop, *working_size(crop.shape[1], len(crop), settings.extract.size)), settings)
    cover = cover_of(window.relative(object_box), tokens.grid.shape)  # each patch's share inside the box
    if not cover.any():
        raise UsageError("that box lies on the picture's black bars; draw it around an object")
    return _search(searcher, tokens, cover, k, allowed, rerank, shortlist)


def search_object(
    searcher: Searcher, object_id: str, k: int, allowed: FrameFilter, rerank: bool, shortlist: int
) -> list[ObjectHit]:
    """Return the best shots for a discovered object, other than its own."""
    stored = object_by_id(searcher.catalogue, object_id)
    settings = searcher.opened(Learned.name)[0].settings
    tokens = tokens_of(stored.picture, settings)
    cover = resized(stored.mask.astype(np.float32), *tokens.grid.shape[1::-1])
    hits = _search(searcher, tokens, cover, k + 1, allowed, rerank, shortlist)
    return [hit for hit in hits if _shot(hit) != stored.shot][:k]


def _search(
    searcher: Searcher, tokens: Tokens, cover: np.ndarray, k: int, allowed: FrameFilter, rerank: bool, shortlist: int
) -> list[ObjectHit]:
    """Return the best `k` shots for an object. `cover` is its (rows, columns) share of each of the query's patches.

    Candidates come from the index of discovered objects and from the scene index. A stored object that matches closely
    is sure, and is taken as it is unless `rerank` is set. The doubtful ones are scored and located on their patch
    tokens. Objects of hidden groups are left out.
    """
    encoder, scene_index = searcher.opened(Learned.name)
    exemplar = Exemplar.of(tokens, cover)
    count = max(k, shortlist)
    as_scene = Tokens(tokens.whole, exemplar.embedding[None, None]).scene()  # as if the object filled the picture
    nearest = searcher.nearest_shots(scene_index, as_scene, count, allowed)
    scene_hits = searcher.hits(nearest.frames, (-nearest.distances).tolist())
    stored_boxes = _stored_hits(searcher, encoder.settings, exemplar, count, allowed)

    sure_boxes = {hit: box for hit, box in stored_boxes.items() if hit.score >= _SURE_COSINE and not rerank}
    if len(sure_boxes) >= k:  # then only a shot that `discover` has not looked at could do better
        doubtful = _undiscovered(searcher, scene_hits)
    else:  # check all candidates, as `discover` misses small things, and those that never move
        # Take from each list in turn.
        doubtful = [hit for pair in zip_longest(stored_boxes, scene_hits) for hit in pair if hit]
    one_a_shot = _first_of_each_shot([*sure_boxes, *doubtful])
    to_check = one_a_shot[len(sure_boxes) : len(sure_boxes) + count]

    hidden = hidden_objects(searcher.catalogue)
    if hidden:  # they can be recognised only in the frames that they were found in
        to_check = [hidden.at_discovered_frame(hit, allowed) for hit in to_check]
    reranked = _reranked(searcher, encoder.settings, exemplar, to_check)
    shown = ((hit, box) for hit, box in reranked if not (hidden and hidden.is_in_box(hit, box)))
    boxes = sure_boxes | dict(islice(shown, k))
    return _object_hits(searcher, {hit: boxes[hit] for hit in best_first(boxes)[:k]})


def _stored_hits(
    searcher: Searcher, settings: Settings, exemplar: Exemplar, count: int, allowed: FrameFilter
) -> dict[Hit, Box]:
    """Return the shots of the nearest stored objects, best first, each with that object's box."""
    recipe = object_index(searcher.state)
    if not recipe or recipe.settings["weights"] != settings.features.weights:
        return {}
    index = searcher.index_of(recipe)
    if not index:
        return {}
    if hidden := hidden_objects(searcher.catalogue):
        index = WithoutHidden(index, hidden)
    nearest = searcher.nearest_shots(index, exemplar.embedding, count, allowed)
    assert nearest.arrays is not None
    cosines = (1 - nearest.distances**2 / 2).clip(0, 1)  # as the vectors have unit length
    hits = searcher.hits(nearest.frames, cosines.tolist())
    return {hit: Box(*corners) for hit, corners in zip(hits, nearest.arrays.tolist(), strict=True)}


def _undiscovered(searcher: Searcher, hits: list[Hit]) -> list[Hit]:
    """Return the hits in shots that `discover` has not looked at."""
    sources = searcher.catalogue.sources.get_many(hit.source_id for hit in hits)
    recipe = object_index(searcher.state)
    files = indexed_files(searcher.state, recipe) if recipe else []

    def is_done(hit: Hit) -> bool:
        """Tell whether a file of objects has rows for the hit's shot."""
        [key] = shot_keys(np.array([hit.source_id]), np.array([hit.start], float))
        serial = sources[hit.source_id].serial_at(hit.time)
        return any(key in _shots_in(searcher.folder, file) for file in files if file.covers_any([serial]))

    return [hit for hit in hits if not is_done(hit)]


@lru_cache(maxsize=256)
def _shots_in(folder: Folder, file: File) -> np.ndarray:
    """Return the `shot_keys` of the shots that have rows in a file of objects."""
    table = tables.read_columns(folder, file, ["frame_id", "shot_start"])
    return np.unique(shot_keys(tables.source_ids(table).to_numpy(), table["shot_start"].to_numpy()))


def _reranked(searcher: Searcher, settings: Settings, exemplar: Exemplar, hits: list[Hit]) -> Iterator[tuple[Hit, Box]]:
    """Yield the hits in order of their patch tokens' fit, each with its new score and its box."""
    if not hits:
        return
    lda = ExemplarLda(exemplar, _tokens_of_hits(searcher, settings, hits))
    scores = (_COSINE_A_SCORE * lda.scores).clip(0, 1).astype(float).round(6)
    for number in np.argsort(-scores, kind="stable"):
        yield replace(hits[number], score=float(scores[number])), lda.box_in(number)


def _tokens_of_hits(searcher: Searcher, settings: Settings, hits: list[Hit]) -> list[Tokens]:
    """Return the tokens of each hit's frame. Recent ones are cached in memory."""
    rows = searcher.frames(hits, ["content_hash", "image"])
    keys = [(settings.features.weights, row["content_hash"]) for row in rows]
    with _lock:
        known = {key: _token_cache[key] for key in keys if key in _token_cache}
    missing = {key: jpeg.decode(row["image"]) for key, row in zip(keys, rows, strict=True) if key not in known}
    computed = tokens_of_each(list(missing.values()), settings)
    # The attention keys are dropped to save memory, as only the segmentation head reads them.
    known |= {key: tokens._replace(keys=None) for key, tokens in zip(missing, computed, strict=True)}
    with _lock:
        _token_cache.update(known)
    return [known[key] for key in keys]


def _object_hits(searcher: Searcher, boxes: dict[Hit, Box]) -> list[ObjectHit]:
    """Return the hits with their boxes in pixels, of both the source and the stored picture."""
    sources = searcher.catalogue.sources.get_many(hit.source_id for hit in boxes)
    frames = searcher.frames(list(boxes), ["width", "height", "crop"])
    hits = []
    for (hit, box), frame in zip(boxes.items(), frames, strict=True):
        crop = Box(*frame["crop"])
        width_with_bars = frame["width"] / (crop.right - crop.left)
        height_with_bars = frame["height"] / (crop.bottom - crop.top)
        source_size = _upright_size(sources[hit.source_id], width_with_bars, height_with_bars)
        stored_box = box.pixels(frame["width"], frame["height"])
        hits.append(ObjectHit(**vars(hit), box=crop.inner(box).pixels(*source_size), stored_box=stored_box))
    return hits


def _upright_size(source: Source, width: float, height: float) -> tuple[float, float]:
    """Return a source's width and height as it is shown, which are swapped if the file is stored on its side.

    That is judged by the shape of its stored picture with its bars, `width` by `height`. If the source's size is
    unknown, those are returned.
    """
    if not (source.width and source.height):
        return width, height
    orientations = (source.width, source.height), (source.height, source.width)
    return min(orientations, key=lambda size: abs(np.log(size[0] / size[1] * height / width)))


def _checked_box(box: Sequence[float], shape: tuple[int, ...]) -> Box:
    """Check a user's box in pixels, and return it as fractions of a picture of that shape."""
    height, width = shape[:2]
    if len(box) != 4 or not np.isfinite(box).all() or min(box[2:]) <= 0:
        raise UsageError("a box is x, y, width and height, in the picture's pixels")
    corners = np.array([box[:2], np.add(box[:2], box[2:])]).clip(0, (width, height))
    if (corners[1] - corners[0]).min() < _LEAST_SIDE:
        raise UsageError(
            f"a box is in pixels, and needs {_LEAST_SIDE} on each side inside the picture's {width}x{height}"
        )
    return Box(*(corners / (width, height)).ravel().tolist())


def _window_around(box: Box, inside: Box, shape: tuple[int, ...]) -> Box:
    """Return the crop that the model sees: a square around `box`, moved and cut to fit into `inside`.

    It is a few times as large as the box. All boxes are fractions of a picture of that `shape`.
    """
    size = np.array(shape[1::-1])  # like the other arrays here, (x, y)
    low, high = np.reshape(inside, (2, 2))
    start, stop = np.reshape(box, (2, 2))
    side_in_pixels = max(_WINDOW * (box.area * size.prod()) ** 0.5, _LEAST_WINDOW * ((stop - start) * size).max())
    sides = np.minimum(side_in_pixels / size, high - low)
    corner = np.clip((start + stop - sides) / 2, low, high - sides)
    return Box(*np.clip([*corner, *(corner + sides)], 0, 1).tolist())


def _first_of_each_shot(hits: list[Hit]) -> list[Hit]:
    """Keep only the first hit of each shot, in the given order."""
    firsts: dict[tuple, Hit] = {}
    for hit in hits:
        firsts.setdefault(_shot(hit), hit)
    return list(firsts.values())


def _shot(hit: Hit) -> tuple[str, float | None]:
    return hit.source_id, hit.start
