"""A worker's stream of stored pictures, with their tokens where the features are learned."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from flobject_scale.encoders.feature_sets import tokens_of_each
from flobject_scale.encoders.token_files import Shelf
from flobject_scale.media import jpeg
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder
from flobject_scale.vision.tokens import Tokens


class Stored(NamedTuple):
    frame_id: str
    content_hash: int
    picture: np.ndarray
    tokens: Tokens | None = None


def stored_pictures(
    folder: Folder,
    shard: File,
    settings: Settings,
    rows: Sequence[int] | np.ndarray | None = None,
    shelved: Sequence[File] = (),
) -> Iterator[Stored]:
    """Tokens that are in the `shelved` files are not computed again."""
    groups = (
        [Stored(row["frame_id"], row["content_hash"], jpeg.decode(row["image"])) for row in group.to_pylist()]
        for group in tables.read_rows(folder, shard, ["frame_id", "content_hash", "image"], rows)
    )
    if not settings.features.is_learned:
        yield from (each for group in groups for each in group)
        return
    shelf = Shelf(folder, [file for file in shelved if file.notes["shard"] == shard.path])
    with ThreadPoolExecutor(1) as reader:  # a GPU must not wait for S3 and JPEG
        ahead = reader.submit(next, groups, None)
        while group := ahead.result():
            ahead = reader.submit(next, groups, None)
            new = {each.content_hash: each.picture for each in group if each.content_hash not in shelf}
            fresh = dict(zip(new, tokens_of_each(list(new.values()), settings), strict=True)) if new else {}
            for each in group:
                yield each._replace(tokens=fresh.get(each.content_hash) or shelf.get(each.content_hash))
