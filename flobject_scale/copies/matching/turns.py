"""Detect a rotated copy from a few of its frames, so that the others need not be encoded in every orientation."""

from collections.abc import Iterator
from functools import cache, partial

from flobject_scale.copies.matching.embeddings import Pictures, QueryEmbedding
from flobject_scale.copies.matching.shortlist import HoughVotes
from flobject_scale.encoders.base import Encoder
from flobject_scale.encoders.batches import Batch
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Searcher
from flobject_scale.vision.picture import turned
from flobject_scale.vision.registration import GreyImage

_MIN_AGREEMENT = 0.6


def turns_with_a_match(searcher: Searcher, pictures: Pictures, allowed: FrameFilter) -> Iterator[int]:
    """Yield each number of anticlockwise quarter turns, 1 to 3, after which a picture registers with a stored frame."""
    encoder, index = searcher.opened(searcher.default_by)
    for quarters in (1, 2, 3):
        voting = HoughVotes(_turned_embeddings(encoder, pictures, quarters), index, allowed)
        best = next(voting.candidates(), None)
        if not best:
            continue
        anchors = voting.anchors_for(searcher.catalogue, best, max_tries=len(pictures))
        if any(anchor.registration.agreement > _MIN_AGREEMENT for anchor in anchors):
            yield quarters


def _turned_embeddings(encoder: Encoder, pictures: Pictures, quarters: int) -> list[QueryEmbedding]:
    """Embed each picture after that many anticlockwise quarter turns."""
    embeddings = []
    for time, (upright, box) in pictures.items():
        picture = turned(upright, quarters)
        [array] = encoder.encode(Batch([picture]))
        [vector] = encoder.vectors([array.ravel()])
        embeddings.append(QueryEmbedding(time, vector, cache(partial(GreyImage, picture, box.turned(quarters)))))
    return embeddings
