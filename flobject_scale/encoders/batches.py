"""Pictures in batches, which keep a GPU busy, along with any tokens that the store has for them."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.encoders.descriptors import tokens_of, tokens_of_each
from flobject_scale.media import jpeg
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import Folder
from flobject_scale.vision.tokens import Tokens

_COLUMNS = ("frame_id", "shot_start", "content_hash", "image")


class Batch(list[np.ndarray]):
    """A list of RGB pictures. For stored frames, `hashes` are their content hashes, which `cached` tokens go by."""

    def __init__(
        self, pictures: Iterable[np.ndarray], hashes: Sequence[int] = (), cached: Mapping[int, Tokens] = {}
    ) -> None:
        super().__init__(pictures)
        self.hashes = hashes
        self._cached = cached

    def tokens(self, settings: Settings, most_patches: int = 0) -> list[Tokens]:
        """Return each picture's tokens, from the cache where it has them. `most_patches` shrinks pictures first."""
        if not self.hashes:
            return [tokens_of(picture, settings, most_patches) for picture in self]
        cached = {} if most_patches else self._cached  # cached tokens are of whole pictures
        missing = {key: picture for key, picture in zip(self.hashes, self, strict=True) if key not in cached}
        tokens = tokens_of_each(list(missing.values()), settings, most_patches) if missing else []
        computed = dict(zip(missing, tokens, strict=True))
        return [computed[key] if key in computed else cached[key] for key in self.hashes]

    def tokens_if_used(self, settings: Settings) -> Sequence[Tokens | None]:
        """Return `tokens`, or None for each picture if the feature set has none."""
        return self.tokens(settings) if settings.features.feature_set.has_tokens else [None] * len(self)

    def only(self, is_kept: Sequence[bool]) -> "Batch":
        """Return a batch of the pictures whose flag is set, with their hashes and the same cache."""
        return Batch(compress(self, is_kept), list(compress(self.hashes, is_kept)), self._cached)


class StoredBatch(NamedTuple):
    frame_ids: list[str]
    shots: Sequence[Hashable]
    pictures: Batch


def stored_batches(
    folder: Folder, shard: Shard, rows: Sequence[int] | np.ndarray, cached: Mapping[int, Tokens] = {}
) -> Iterator[StoredBatch]:
    """Yield some rows of a shard as decoded batches, one for each row group. A thread reads one batch ahead."""

    def batch_of(group: pa.Table) -> StoredBatch:
        frame_ids, _, hashes, images = group.to_pydict().values()
        return StoredBatch(frame_ids, tables.shot_keys(group), Batch(map(jpeg.decode, images), hashes, cached))

    batches = map(batch_of, tables.read_rows(folder, shard.file, _COLUMNS, rows))
    with ThreadPoolExecutor(1) as reader:  # a GPU must not wait for S3 and JPEG
        ahead = reader.submit(next, batches, None)
        while batch := ahead.result():
            ahead = reader.submit(next, batches, None)
            yield batch
