"""Whether the corpus has some pictures turned by quarters. A few are tried, so that the rest need not be encoded."""

from collections.abc import Iterator, Mapping
from functools import cache, partial

import numpy as np

from flobject_scale.copies.matching.shortlist import HoughVotes, QueryEmbedding
from flobject_scale.encoders.batches import Batch
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Searcher
from flobject_scale.vision.picture import Box, turned
from flobject_scale.vision.registration import GreyImage

_AGREES = 0.6


def turns_with_a_match(
    searcher: Searcher, pictures: Mapping[float, tuple[np.ndarray, Box]], allowed: FrameFilter
) -> Iterator[int]:
    """Yield the anticlockwise quarter turns after which some picture shows a stored frame's view.

    Each picture comes by its time, with the box of its frame that it shows.
    """
    encoder, index = searcher.opened(searcher.default_by)
    for quarters in (1, 2, 3):
        keys = []
        for time, (upright, box) in pictures.items():
            picture = turned(upright, quarters)
            [array] = encoder.encode(Batch([picture]))
            [vector] = encoder.vectors([array.ravel()])
            keys.append(QueryEmbedding(time, vector, cache(partial(GreyImage, picture, box.turned(quarters)))))
        voting = HoughVotes(keys, index, allowed)
        best = next(voting.candidates(), None)
        anchors = voting.verified_pairs(searcher.catalogue, best, len(keys)) if best else ()
        if any(anchor.registration.agreement > _AGREES for anchor in anchors):
            yield quarters
