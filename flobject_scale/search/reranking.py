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
from flobject_scale.search.frame_tokens import tokens_of_frames
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.vision.tokens import Tokens

if TYPE_CHECKING:
    from flobject_scale.search.searcher import Hit

_PATCHES = 144  # as for a scene vector by default, so that one pass of the query serves both
_INDEX_SHARE = 0.65  # its scores vary about half as much as SIFT Flow's, so the two have an equal say


def aligned_scores(
    catalogue: Catalogue, encoder: Encoder, picture: np.ndarray, hits: Sequence["Hit"], *, aligned: bool = True
) -> list[float]:
    """Score the hits that an encoder's index gave for an RGB picture, from 0 to 1.

    Tokens are aligned wherever the store or the index has learned features, and otherwise dense SIFT. Without
    `aligned`, each hit is only stretched over the picture: the control in evaluations.
    """
    if encoder.settings.features.feature_set.has_tokens or encoder.name == Learned.name:
        return _token_scores(catalogue, encoder.settings, picture, hits, aligned)
    return _sift_scores(catalogue, picture, hits, aligned)


def _token_scores(
    catalogue: Catalogue, settings: Settings, picture: np.ndarray, hits: Sequence["Hit"], aligned: bool
) -> list[float]:
    """Score each hit by its tokens' `likeness`."""
    model_digest = settings.features.weights
    query = WeightedTokens.of(tokens_of(picture, settings, _PATCHES), model_digest)

    def score(tokens: Tokens) -> float:
        return likeness(query, WeightedTokens.of(tokens, model_digest), aligned=aligned)

    frame_ids = [hit.frame_id for hit in hits]
    return on_all_cores(score, tokens_of_frames(catalogue, settings, frame_ids, _PATCHES))


def _sift_scores(catalogue: Catalogue, picture: np.ndarray, hits: Sequence["Hit"], aligned: bool) -> list[float]:
    """Score each hit by a weighted mean of SIFT Flow's fit and the index's own score."""
    matcher = Matcher(picture, aligned=aligned, halvings=1)
    rows = catalogue.frames([hit.frame_id for hit in hits], ["image"])
    fits = on_all_cores(lambda row: matcher.match(jpeg.decode(row["image"])).score, rows)
    return [max(_INDEX_SHARE * hit.score + (1 - _INDEX_SHARE) * fit, 0) for hit, fit in zip(hits, fits, strict=True)]
