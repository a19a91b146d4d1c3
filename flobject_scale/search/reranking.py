"""New scores for a search's shortlist, from aligning each hit with the query."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from flobject_scale.alignment.likeness import WeightedTokens, likeness
from flobject_scale.alignment.matcher import Matcher
from flobject_scale.cores import on_all_cores
from flobject_scale.encoders.base import Encoder
from flobject_scale.encoders.builtin import Learned
from flobject_scale.encoders.descriptors import tokens_of
from flobject_scale.media import jpeg
from flobject_scale.search.frame_tokens import on_tokens_of_frames
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.vision.tokens import Tokens

if TYPE_CHECKING:
    from flobject_scale.search.searcher import Hit

_PATCHES = 144  # as for a scene vector by default, so that one pass of the query serves both
_QUERY_SHARE = 0.25  # of the expanded query
_COPY_COSINE = 0.97
_TEMPERATURE = 0.07  # a hit that scores so much more counts e times as much in the expanded query
_ONE_WAY_POWER = 0.75  # puts a one-way likeness on the scale of the other scores
_INDEX_SHARE = 0.65  # its scores vary about half as much as SIFT Flow's, so the two have an equal say


def aligned_scores(
    catalogue: Catalogue, encoder: Encoder, picture: np.ndarray, hits: Sequence["Hit"], *, aligned: bool = True
) -> list[float]:
    """Score the hits that an encoder's index gave for an RGB picture, from 0 to 1.

    Tokens are aligned wherever the store or the index has learned features, and otherwise dense SIFT. Without
    `aligned`, each hit is only stretched over the picture: the control in evaluations.
    """
    if not hits:
        return []
    if encoder.settings.features.feature_set.has_tokens or encoder.name == Learned.name:
        return _token_scores(catalogue, encoder.settings, picture, hits, aligned)
    return _sift_scores(catalogue, picture, hits, aligned)


def _token_scores(
    catalogue: Catalogue, settings: Settings, picture: np.ndarray, hits: Sequence["Hit"], aligned: bool
) -> list[float]:
    """Score each hit by its mutual `likeness` with the picture, and by its cosine with an expanded query.

    Both scores undervalue the frame that the picture is a crop of, since most of that frame shows other things. So the
    hit with the best one-way likeness may take that as its score instead.
    """
    model_digest = settings.features.weights
    query = WeightedTokens.of(tokens_of(picture, settings, _PATCHES), model_digest)

    def compared(tokens: Tokens) -> tuple[float, float, np.ndarray]:
        frame = WeightedTokens.of(tokens, model_digest)
        return *likeness(query, frame, aligned=aligned), frame.mean

    results = on_tokens_of_frames(compared, catalogue, settings, [hit.frame_id for hit in hits], _PATCHES)
    mutual, one_way, means = map(np.array, zip(*results, strict=True))
    cosines = expanded_cosines(query.mean, means, mutual, np.array([hit.source_id for hit in hits]))
    # With a geometric mean of the two distances, the same picture scores 1 whatever the other hits are.
    scores = 1 - np.sqrt((1 - mutual) * (1 - cosines.clip(0, 1)))
    return np.where(one_way == one_way.max(), np.maximum(scores, one_way**_ONE_WAY_POWER), scores).tolist()


def expanded_cosines(query: np.ndarray, hits: np.ndarray, scores: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Return each hit's mean cosine with the query and with the other good hits, as (n,). This is query expansion.

    `query` is (d,) and `hits` is (n, d), all unit vectors. Hits with better (n,) `scores` count more. Copies do not
    count for each other, nor do hits with the same one of the (n,) `sources`, since a video's shots are all alike.
    """
    with_query = hits @ query
    cosines = hits @ hits.T
    counts = (sources[:, None] != sources) & (cosines < _COPY_COSINE)
    # The query takes each hit's own place and weight, so that far worse hits have no say in its score.
    np.fill_diagonal(cosines, with_query)
    np.fill_diagonal(counts, True)
    with_others = np.average(cosines, axis=1, weights=counts * np.exp(scores / _TEMPERATURE))
    return _QUERY_SHARE * with_query + (1 - _QUERY_SHARE) * with_others


def _sift_scores(catalogue: Catalogue, picture: np.ndarray, hits: Sequence["Hit"], aligned: bool) -> list[float]:
    """Score each hit by a weighted mean of SIFT Flow's fit and the index's own score."""
    matcher = Matcher(picture, aligned=aligned, halvings=1)
    rows = catalogue.frames([hit.frame_id for hit in hits], ["image"])
    fits = on_all_cores(lambda row: matcher.match(jpeg.decode(row["image"])).score, rows)
    return [max(_INDEX_SHARE * hit.score + (1 - _INDEX_SHARE) * fit, 0) for hit, fit in zip(hits, fits, strict=True)]
