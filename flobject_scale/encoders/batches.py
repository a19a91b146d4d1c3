"""Pictures in batches, which keep a GPU busy, along with any tokens that the store has for them."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.encoders.descriptors import scenes_of_each, tokens_of, tokens_of_each
from flobject_scale.encoders.models.runtimes import uses_gpu
from flobject_scale.media import jpeg
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import Folder
from flobject_scale.vision.tokens import Tokens

_COLUMNS = ("frame_id", "shot_start", "content_hash", "image")
# A GPU takes frames faster than one thread reads and decodes them. These threads borrow cores from CPU workers,
# which would get through far fewer frames with them.
_GPU_READERS = 4


class Batch(list[np.ndarray]):
    """A list of RGB pictures. For stored frames, `hashes` are their content hashes, which `cached` tokens go by."""

    def __init__(
        self, pictures: Iterable[np.ndarray], hashes: Sequence[int] = (), cached: Mapping[int, Tokens] = {}
    ) -> None:
        super().__init__(pictures)
        self.hashes = hashes
        self._cached = cached

    def tokens(self, settings: Settings) -> list[Tokens]:
        """Return each picture's tokens, from the cache where it has them."""
        if not self.hashes:
            return [tokens_of(picture, settings) for picture in self]
        missing = {key: picture for key, picture in zip(self.hashes, self, strict=True) if key not in self._cached}
        tokens = tokens_of_each(list(missing.values()), settings) if missing else []
        computed = dict(zip(missing, tokens, strict=True))
        return [computed[key] if key in computed else self._cached[key] for key in self.hashes]

    def scenes(self, settings: Settings) -> list[np.ndarray]:
        """Return each picture's scene descriptor. A query's tokens are remembered, since a rerank wants them too."""
        most_patches = settings.features.scene_patches
        if not most_patches:  # pictures then go through the model whole, as those of the cached tokens did
            return [tokens.scene() for tokens in self.tokens(settings)]
        if not self.hashes:
            return [tokens_of(picture, settings, most_patches).scene() for picture in self]
        distinct = dict(zip(self.hashes, self, strict=True))
        scenes = dict(zip(distinct, scenes_of_each(list(distinct.values()), settings), strict=True))
        return [scenes[key] for key in self.hashes]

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
    thumbnails: list[np.ndarray]  # if they were asked for


def stored_batches(
    folder: Folder,
    shard: Shard,
    rows: Sequence[int] | np.ndarray,
    cached: Mapping[int, Tokens] = {},
    thumbnail_of: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Iterator[StoredBatch]:
    """Yield some ascending rows of a shard as decoded batches, one for each row group.

    A thread reads one batch ahead, and makes any thumbnails. For a GPU, several threads take the row groups in turn.
    """

    def batch_of(group: pa.Table) -> StoredBatch:
        frame_ids, _, hashes, images = group.to_pydict().values()
        pictures = Batch(map(jpeg.decode, images), hashes, cached)
        thumbnails = list(map(thumbnail_of, pictures)) if thumbnail_of else []
        return StoredBatch(frame_ids, tables.shot_keys(group), pictures, thumbnails)

    readers = _GPU_READERS if uses_gpu() else 1
    rows = np.asarray(rows)
    _, group_of_row = np.unique(rows // tables.ROW_GROUP, return_inverse=True)
    reader_of_row = group_of_row % readers
    streams = [
        map(batch_of, tables.read_rows(folder, shard.file, _COLUMNS, rows[reader_of_row == reader]))
        for reader in np.unique(reader_of_row)
    ]
    with ThreadPoolExecutor(readers) as threads:
        ahead = deque((stream, threads.submit(next, stream, None)) for stream in streams)
        while ahead:
            stream, reading = ahead.popleft()
            if batch := reading.result():
                ahead.append((stream, threads.submit(next, stream, None)))
                yield batch
