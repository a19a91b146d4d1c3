"""Pictures in batches, so that one forward pass serves every encoder that wants their tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from flobject_scale.encoders.feature_sets import tokens_of, tokens_of_each
from flobject_scale.media import jpeg
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import Folder
from flobject_scale.vision.tokens import Tokens

_COLUMNS = ("frame_id", "content_hash", "image")


class Batch(list[np.ndarray]):
    """A list of RGB pictures. For stored frames, `hashes` are their content hashes, which `cached` tokens go by."""

    def __init__(
        self, pictures: Iterable[np.ndarray], hashes: Sequence[int] = (), cached: Mapping[int, Tokens] = {}
    ) -> None:
        super().__init__(pictures)
        self.hashes, self._cached = hashes, cached
        self._computed: dict[str, list[Tokens]] = {}

    def tokens(self, settings: Settings) -> list[Tokens]:
        if not self.hashes:
            return [tokens_of(picture, settings) for picture in self]
        if (weights := settings.features.weights) not in self._computed:
            new = {key: picture for key, picture in zip(self.hashes, self, strict=True) if key not in self._cached}
            fresh = dict(zip(new, tokens_of_each(list(new.values()), settings), strict=True)) if new else {}
            self._computed[weights] = [fresh.get(key) or self._cached[key] for key in self.hashes]
        return self._computed[weights]


class StoredBatch(NamedTuple):
    frame_ids: list[str]
    pictures: Batch


def stored_batches(
    folder: Folder, shard: Shard, rows: Sequence[int] | np.ndarray, cached: Mapping[int, Tokens] = {}
) -> Iterator[StoredBatch]:
    """Yield some of a shard's frames, a row group at a time."""
    groups = (group.to_pydict() for group in tables.read_rows(folder, shard.file, _COLUMNS, rows))
    batches = (
        StoredBatch(group["frame_id"], Batch(map(jpeg.decode, group["image"]), group["content_hash"], cached))
        for group in groups
    )
    with ThreadPoolExecutor(1) as reader:  # a GPU must not wait for S3 and JPEG
        ahead = reader.submit(next, batches, None)
        while batch := ahead.result():
            ahead = reader.submit(next, batches, None)
            yield batch
