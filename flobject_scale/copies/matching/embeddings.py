"""The vectors by which a query's frames are looked up in the index."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from flobject_scale.encoders.base import Encoder
from flobject_scale.encoders.batches import Batch
from flobject_scale.media.framing import QueryRegion, query_regions
from flobject_scale.settings import Settings
from flobject_scale.vision.picture import Box
from flobject_scale.vision.registration import GreyImage

Pictures = Mapping[float, tuple[np.ndarray, Box]]  # by time: an RGB picture, and the part of its frame that it shows


class QueryEmbedding(NamedTuple):
    """The vector of one frame of a query, of its mirror image, or of an inset (a picture within the picture)."""

    time: float
    vector: np.ndarray
    grey_image: Callable[[], GreyImage]  # made only if this frame is to be registered
    is_inset: bool = False


def query_embeddings(
    encoder: Encoder, settings: Settings, pictures: Pictures, *, are_stored: bool = False
) -> list[QueryEmbedding]:
    """Embed each picture, its mirror image and any inset.

    With `are_stored`, the pictures' own embeddings are left out, as the index has them.
    """
    embeddings = list[QueryEmbedding]()
    for time, (picture, crop) in pictures.items():
        embeddings += region_embeddings(encoder, query_regions(picture, settings), time, crop, is_stored=are_stored)
    return embeddings


def region_embeddings(
    encoder: Encoder, regions: Iterable[QueryRegion], time: float, crop: Box, *, is_stored: bool = False
) -> Iterator[QueryEmbedding]:
    """Embed the regions of one picture, which shows `crop` of its frame, and their mirror images.

    The mirror image is left out for learned features, which are much the same for it.
    """
    for region in regions:
        versions = []
        if region.is_inset or not is_stored:
            versions.append(region.working)
        if not encoder.runs_a_model:  # classic features
            versions.append(region.working[:, ::-1])
        grey_image = cache(partial(GreyImage, region.working, crop.inner(region.box)))
        for array in encoder.encode(Batch(map(np.ascontiguousarray, versions))):
            [vector] = encoder.vectors([array.ravel()])
            yield QueryEmbedding(time, vector, grey_image, region.is_inset)
