"""A query picture, treated exactly as a stored frame was."""

import os

import numpy as np

from flobject_scale.errors import BadInputError, MissingError, MissingInputError
from flobject_scale.media import images
from flobject_scale.media.rows import working_still
from flobject_scale.settings import Settings
from flobject_scale.store.storage import absolute, storage_for
from flobject_scale.vision.picture import checked, is_blank

Query = str | os.PathLike[str] | bytes | np.ndarray


def query_picture(query: Query, settings: Settings) -> np.ndarray:
    name = "the query" if isinstance(query, bytes | np.ndarray) else os.fspath(query)
    try:
        if isinstance(query, np.ndarray):
            full = checked(query)
        else:
            data = query if isinstance(query, bytes) else _read(absolute(query), settings)
            full = images.decode_image(data, at_least=2 * settings.extract.size)
        picture, _ = working_still(full, settings.extract)
        if is_blank(picture):
            raise BadInputError("it is blank, and so resembles no scene")
    except BadInputError as error:
        raise BadInputError(f"{name}: {error}") from None
    return picture


def _read(uri: str, settings: Settings) -> bytes:
    storage = storage_for(uri, settings.source)
    try:
        size = storage.stat(uri).size
    except MissingError as error:
        raise MissingInputError(f"{error}; name an image") from None
    if size > images.MAX_BYTES:
        raise BadInputError(f"it is over the limit of {images.MAX_BYTES:,} bytes for an image")
    return storage.read(uri)
