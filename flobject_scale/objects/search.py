"""Other shots that show an object or its like: by the objects that `discover` stored, and else on patch tokens."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, zip_longest

import numpy as np
from cachetools import LRUCache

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
from flobject_scale.vision.picture import Box, is_blank, resized, working_shape
from flobject_scale.vision.tokens import Tokens

Rectangle = tuple[float, float, float, float]  # x, y, width and height

_LEAST_SIDE = 4  # pixels
_WINDOW = 5  # times a box's size. A small object is seen in so much of its picture, and so covers enough patches
_SURE = 0.55  # the cosine from which a stored object needs no look at its picture
_COSINE_A_SCORE = 0.72  # which puts a `ExemplarLda`'s scores on the scale of stored objects' cosines
_tokens = LRUCache[tuple[str, int], Tokens](256)  # about 60 MB, by weights and content hash
_lock = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class ObjectHit(Hit):
    box: Rectangle  # in the source's pixels, upright
    stored_box: Rectangle  # and in the stored picture's


def search_box(
    searcher: Searcher, image: Query, box: Sequence[float], k: int, allowed: FrameFilter, rerank: bool, shortlist: int
) -> list[ObjectHit]:
    """Return the best shots for the object in a box of a picture."""
    settings = searcher.opened(Learned.name)[0].settings
    picture = read_picture(image, settings)
    part = _checked(box, picture.shape)
    window = _window_around(part, framed(picture, settings)[1].box, picture.shape)
    seen = window.of(picture)
    if is_blank(seen):
        raise blank_query(image)
    tokens = tokens_of(resized(seen, *working_shape(seen.shape[1], len(seen), settings.extract.size)), settings)
    if not (cover := cover_of(window.relative(part), tokens.grid.shape)).any():
        raise UsageError("that box lies on the picture's black bars; draw it around an object")
    return _search(searcher, tokens, cover, k, allowed, rerank, shortlist)


def search_object(
    searcher: Searcher, object_id: str, k: int, allowed: FrameFilter, rerank: bool, shortlist: int
) -> list[ObjectHit]:
    """Return the best shots for a discovered object, other than its own."""
    found, settings = object_by_id(searcher.catalogue, object_id), searcher.opened(Learned.name)[0].settings
    tokens = tokens_of(found.picture, settings)
    cover = resized(found.mask.astype(np.float32), *tokens.grid.shape[1::-1])
    hits = _search(searcher, tokens, cover, k + 1, allowed, rerank, shortlist)
    return [hit for hit in hits if _shot(hit) != found.shot][:k]


def _search(
    searcher: Searcher, tokens: Tokens, cover: np.ndarray, k: int, allowed: FrameFilter, rerank: bool, shortlist: int
) -> list[ObjectHit]:
    (encoder, index), exemplar, count = searcher.opened(Learned.name), Exemplar.of(tokens, cover), max(k, shortlist)
    as_scene = Tokens(tokens.whole, exemplar.embedding[None, None]).scene()
    near = searcher.nearest_shots(index, as_scene, count, allowed)
    scenes = searcher.hits(near.frames, (-near.distances).tolist())
    stored = _stored_hits(searcher, encoder.settings, exemplar, count, allowed)
    sure = {hit: box for hit, box in stored.items() if hit.score >= _SURE and not rerank}
    if len(sure) >= k:
        doubtful = _undiscovered(searcher, scenes)
    else:  # `discover` misses small things, and those that never move
        doubtful = [hit for pair in zip_longest(stored, scenes) for hit in pair if hit]
    others = _one_a_shot([*sure, *doubtful])[len(sure) :][:count]
    if hidden := hidden_objects(searcher.catalogue):
        others = [hidden.at_discovered_frame(hit, allowed) for hit in others]
    reranked = _reranked(searcher, encoder.settings, exemplar, others)
    shown = ((hit, box) for hit, box in reranked if not (hidden and hidden.is_in_box(hit, box)))
    boxes = sure | dict(islice(shown, k))
    return _placed(searcher, {hit: boxes[hit] for hit in best_first(boxes)[:k]})


def _stored_hits(
    searcher: Searcher, settings: Settings, exemplar: Exemplar, count: int, allowed: FrameFilter
) -> dict[Hit, Box]:
    """Return the shots of the nearest stored objects, best first, each with that object's box."""
    recipe = object_index(searcher.state)
    if not (
        recipe and recipe.settings["weights"] == settings.features.weights and (index := searcher.index_of(recipe))
    ):
        return {}
    if hidden := hidden_objects(searcher.catalogue):
        index = WithoutHidden(index, hidden)
    found = searcher.nearest_shots(index, exemplar.embedding, count, allowed)
    assert found.arrays is not None
    hits = searcher.hits(found.frames, (1 - found.distances**2 / 2).clip(0, 1).tolist())
    return {hit: Box(*corners) for hit, corners in zip(hits, found.arrays.tolist(), strict=True)}


def _undiscovered(searcher: Searcher, hits: list[Hit]) -> list[Hit]:
    recipe, sources = object_index(searcher.state), searcher.catalogue.sources.get_many(hit.source_id for hit in hits)
    files = indexed_files(searcher.state, recipe) if recipe else []

    def is_done(hit: Hit) -> bool:
        key = shot_keys(np.array([hit.source_id]), np.array([hit.start], float))
        own = (file for file in files if file.covers_any([sources[hit.source_id].serial_at(hit.time)]))
        return any(key[0] in _shots_in(searcher.folder, file) for file in own)

    return [hit for hit in hits if not is_done(hit)]


@lru_cache(maxsize=256)
def _shots_in(folder: Folder, file: File) -> np.ndarray:
    table = tables.read_columns(folder, file, ["frame_id", "shot_start"])
    return np.unique(shot_keys(tables.source_ids(table).to_numpy(), table["shot_start"].to_numpy()))


def _reranked(searcher: Searcher, settings: Settings, exemplar: Exemplar, hits: list[Hit]) -> Iterator[tuple[Hit, Box]]:
    """Yield the hits in order of their patch tokens' fit, each with its new score and its box."""
    if not hits:
        return
    rows = searcher.frames(hits, ["content_hash", "image"])
    keys = [(settings.features.weights, row["content_hash"]) for row in rows]
    with _lock:
        known = {key: _tokens[key] for key in keys if key in _tokens}
    new = {key: jpeg.decode(row["image"]) for key, row in zip(keys, rows, strict=True) if key not in known}
    fresh = tokens_of_each(list(new.values()), settings)
    known |= {key: tokens._replace(keys=None) for key, tokens in zip(new, fresh, strict=True)}
    with _lock:
        _tokens.update(known)
    finder = ExemplarLda(exemplar, [known[key] for key in keys])
    scores = (_COSINE_A_SCORE * finder.scores).clip(0, 1).astype(float).round(6)
    for number in np.argsort(-scores, kind="stable"):
        yield replace(hits[number], score=float(scores[number])), finder.box_in(number)


def _placed(searcher: Searcher, boxes: dict[Hit, Box]) -> list[ObjectHit]:
    """Return the hits with their boxes in pixels."""
    sources, hits = searcher.catalogue.sources.get_many(hit.source_id for hit in boxes), []
    for (hit, box), row in zip(boxes.items(), searcher.frames(list(boxes), ["width", "height", "crop"]), strict=True):
        crop, size = Box(*row["crop"]), (row["width"], row["height"])
        whole = _upright_size(
            sources[hit.source_id], size[0] / (crop.right - crop.left), size[1] / (crop.bottom - crop.top)
        )
        hits.append(ObjectHit(**vars(hit), box=crop.inner(box).pixels(*whole), stored_box=box.pixels(*size)))
    return hits


def _upright_size(source: Source, width: float, height: float) -> tuple[float, float]:
    """Return a source's size, turned as a stored picture is whose size with its bars is given."""
    if not (source.width and source.height):
        return width, height
    turns = (source.width, source.height), (source.height, source.width)
    return min(turns, key=lambda size: abs(np.log(size[0] / size[1] * height / width)))


def _checked(box: Sequence[float], shape: tuple[int, ...]) -> Box:
    """Return the part of a picture that a box covers."""
    height, width = shape[:2]
    if len(box) != 4 or not np.isfinite(box).all() or min(box[2:]) <= 0:
        raise UsageError("a box is x, y, width and height, in the picture's pixels")
    corners = np.array([box[:2], np.add(box[:2], box[2:])]).clip(0, (width, height))
    if (corners[1] - corners[0]).min() < _LEAST_SIDE:
        raise UsageError(
            f"a box is in pixels, and needs {_LEAST_SIDE} on each side inside the picture's {width}x{height}"
        )
    return Box(*(corners / (width, height)).ravel().tolist())


def _window_around(part: Box, inside: Box, shape: tuple[int, ...]) -> Box:
    """Return as much of `inside` as a box should be seen in."""
    size, (low, high), (start, stop) = np.array(shape[1::-1]), np.reshape(inside, (2, 2)), np.reshape(part, (2, 2))
    side = max(_WINDOW * (part.area * size.prod()) ** 0.5, 1.5 * ((stop - start) * size).max())
    sides = np.minimum(side / size, high - low)
    corner = np.clip((start + stop - sides) / 2, low, high - sides)
    return Box(*np.clip([*corner, *(corner + sides)], 0, 1).tolist())


def _one_a_shot(hits: list[Hit]) -> list[Hit]:
    firsts: dict[tuple, Hit] = {}
    for hit in hits:
        firsts.setdefault(_shot(hit), hit)
    return list(firsts.values())


def _shot(hit: Hit) -> tuple[str, float | None]:
    return hit.source_id, hit.start
