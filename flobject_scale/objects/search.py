"""The shots and tracks that show an object or its like: by stored objects and tracks, and else on patch tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice, zip_longest

import numpy as np

from flobject_scale.encoders.builtin import Learned
from flobject_scale.encoders.descriptors import tokens_of
from flobject_scale.errors import UsageError
from flobject_scale.media.framing import Query, blank_query, framed, read_picture
from flobject_scale.objects.exemplar import Exemplar, ExemplarLda, cover_of
from flobject_scale.objects.hidden import hidden_objects
from flobject_scale.objects.indexing import indexed_files
from flobject_scale.objects.stored import StoredObject, object_by_id
from flobject_scale.search.browse import frame_by_id
from flobject_scale.search.by_track import as_tracks, hits_of_tracks, merged, nearest_tracks, track_at
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.frame_tokens import tokens_of_frames
from flobject_scale.search.index.blocks import shot_keys
from flobject_scale.search.index.nearest import Found, FrameIndex, IndexWithout
from flobject_scale.search.object_hits import ObjectHit, TrackHit, object_hits
from flobject_scale.search.searcher import Hit, Searcher, best_first
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.index_files import OBJECT_INDEX, TRACK_INDEX, index_named
from flobject_scale.vision.picture import Box, is_blank, resized, working_size
from flobject_scale.vision.tokens import Tokens

_LEAST_SIDE = 4  # pixels
_WINDOW = 5  # times a box's size. A small object is seen in so much of its picture, and so covers enough patches
_SURE_COSINE = 0.55  # the cosine from which a stored object needs no look at its picture
_COSINE_A_SCORE = 0.72  # which puts `ExemplarLda`'s scores on the scale of stored objects' cosines
_LEAST_WINDOW = 1.5  # times a box's longer side


def search_box(
    searcher: Searcher, image: Query, box: Sequence[float], k: int, allowed: FrameFilter, rerank: bool, shortlist: int
) -> list[Hit]:
    """Return the best `k` shots and tracks for the object in a picture's `box`: x, y, width and height in pixels.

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
    return _search(searcher, tokens, Exemplar.of(tokens, cover), k, allowed, rerank, shortlist)


def search_object(
    searcher: Searcher, object_id: str, k: int, allowed: FrameFilter, rerank: bool, shortlist: int
) -> list[Hit]:
    """Return the best shots and tracks for a discovered object or a track, other than itself.

    Its own shot is left out too, but not the other tracks in it.
    """
    catalogue = searcher.catalogue
    stored = object_by_id(catalogue, object_id)
    settings = searcher.opened(Learned.name)[0].settings
    height, width = stored.mask.shape
    tokens = tokens_of(resized(stored.picture, *working_size(width, height, settings.extract.size)), settings)
    exemplar = Exemplar.of(tokens, resized(stored.mask.astype(np.float32), *tokens.grid.shape[1::-1]))
    # The search is on learned tokens whatever the store's feature set, so a classic embedding is of no use.
    if stored.embedding is not None and stored.space == settings.features.weights:
        exemplar = exemplar._replace(embedding=stored.embedding)
    hits = _search(searcher, tokens, exemplar, k + 2, allowed, rerank, shortlist)
    own_shot = frame_by_id(catalogue, stored.frame_id).shot
    own_track = stored.track_id or _track_of(catalogue, stored)
    others = [hit for hit in hits if (hit.track_id != own_track if isinstance(hit, TrackHit) else hit.shot != own_shot)]
    return others[:k]


def _track_of(catalogue: Catalogue, stored: StoredObject) -> str | None:
    """Return the id of the track that a discovered object is a view of, if there is one."""
    box = Box.from_pixels(stored.box, *stored.mask.shape[::-1])
    [hit] = object_hits(catalogue, {frame_by_id(catalogue, stored.frame_id): box})
    track = track_at(catalogue, hit)
    return track.track_id if track else None


def _search(
    searcher: Searcher, tokens: Tokens, exemplar: Exemplar, k: int, allowed: FrameFilter, rerank: bool, shortlist: int
) -> list[Hit]:
    """Return the best `k` shots and tracks for an object. A shot's hit whose box is around a track is that track."""
    tracks = like_tracks(searcher, exemplar.embedding, k, allowed)
    shots = _shot_hits(searcher, tokens, exemplar, k, allowed, rerank, shortlist)
    return merged([*as_tracks(searcher.catalogue, shots), *tracks])[:k]


def like_tracks(searcher: Searcher, embedding: np.ndarray, k: int, allowed: FrameFilter) -> list[TrackHit]:
    """Return the tracks whose embeddings are nearest to an object's, with their cosines as scores."""
    index = _index(searcher, TRACK_INDEX)
    if not index:
        return []
    nearest = nearest_tracks(searcher, index, embedding, k, allowed)
    return hits_of_tracks(searcher.catalogue, nearest, _cosines(nearest))


def _shot_hits(
    searcher: Searcher, tokens: Tokens, exemplar: Exemplar, k: int, allowed: FrameFilter, rerank: bool, shortlist: int
) -> list[ObjectHit]:
    """Return the best `k` shots for an object. `tokens` are of the query's picture.

    Candidates come from the index of discovered objects and from the scene index. A stored object that matches closely
    is sure, and is taken as it is unless `rerank` is set. The doubtful ones are scored and located on their patch
    tokens. Objects of hidden groups are left out.
    """
    encoder, scene_index = searcher.opened(Learned.name)
    count = max(k, shortlist)
    as_scene = Tokens(tokens.whole, exemplar.embedding[None, None]).scene()  # as if the object filled the picture
    nearest = searcher.nearest_shots(scene_index, as_scene, count, allowed)
    scene_hits = searcher.hits(nearest.frames, (-nearest.distances).tolist())
    stored_boxes = like_objects(searcher, exemplar.embedding, count, allowed)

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
    return object_hits(searcher.catalogue, {hit: boxes[hit] for hit in best_first(boxes)[:k]})


def _index(searcher: Searcher, name: str) -> FrameIndex | None:
    """Return the index of objects or of tracks, if the store has one whose embeddings compare with a query's."""
    recipe = index_named(searcher.state, name)
    weights = searcher.opened(Learned.name)[0].settings.features.weights
    return searcher.index_of(recipe) if recipe and recipe.settings["weights"] == weights else None


def _cosines(found: Found) -> list[float]:
    """Convert the distances between unit vectors to cosines, from 0 to 1."""
    return (1 - found.distances**2 / 2).clip(0, 1).tolist()


def like_objects(searcher: Searcher, embedding: np.ndarray, count: int, allowed: FrameFilter) -> dict[Hit, Box]:
    """Return the shots of the nearest stored objects, best first, each with that object's box."""
    index = _index(searcher, OBJECT_INDEX)
    if not index:
        return {}
    if hidden := hidden_objects(searcher.catalogue):
        index = IndexWithout(index, hidden.are_hidden)
    nearest = searcher.nearest_shots(index, embedding, count, allowed)
    assert nearest.arrays is not None
    hits = searcher.hits(nearest.frames, _cosines(nearest))
    return {hit: Box(*corners) for hit, corners in zip(hits, nearest.arrays.tolist(), strict=True)}


def _undiscovered(searcher: Searcher, hits: list[Hit]) -> list[Hit]:
    """Return the hits in shots that `discover` has not looked at."""
    sources = searcher.catalogue.sources.get_many(hit.source_id for hit in hits)
    recipe = index_named(searcher.state, OBJECT_INDEX)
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
    lda = ExemplarLda(exemplar, tokens_of_frames(searcher.catalogue, settings, [hit.frame_id for hit in hits]))
    scores = (_COSINE_A_SCORE * lda.scores).clip(0, 1).astype(float).round(6)
    for number in np.argsort(-scores, kind="stable"):
        yield replace(hits[number], score=float(scores[number])), lda.box_in(number)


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
        firsts.setdefault(hit.shot, hit)
    return list(firsts.values())
