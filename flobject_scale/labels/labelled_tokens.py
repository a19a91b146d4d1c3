"""Keeping the tokens that will be needed again, so that no picture goes through the model twice."""

from collections import deque
from collections.abc import Iterable, Set
from typing import NamedTuple

import numpy as np

from flobject_scale.cluster.work import Work, timed
from flobject_scale.encoders.stored_pictures import stored_pictures
from flobject_scale.encoders.token_files import LABELLED, Shelf, put_tokens
from flobject_scale.labels.label_rows import shards_of
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Outbox
from flobject_scale.store.label_tables import labelled_images

_PICTURES_A_FILE = 64


class _Task(NamedTuple):
    outbox: Outbox
    settings: Settings
    place: str
    shard: File
    rows: list[int]


def shelved(work: Work, place: str = "tokens") -> list[File]:
    return [file for file in work.state.of_kind(place) if file.recipe == work.settings.features.weights]


@timed("features")
def shelve(work: Work, place: str, shards: Iterable[File], hashes: Set[int]) -> None:
    """The tokens of those pictures of the shards, unless they are there already."""
    shelf, queue = Shelf(work.folder, shelved(work, LABELLED if place == LABELLED else "tokens")), deque[_Task]()
    lacking = {each for each in hashes if each not in shelf}
    for shard in shards if lacking else ():
        there = tables.read_columns(work.folder, shard, ["content_hash"])["content_hash"].to_numpy()
        rows = np.flatnonzero(np.isin(there, list(lacking))).tolist()
        lacking -= set(there.tolist())
        for start in range(0, len(rows), _PICTURES_A_FILE):
            queue.append(_Task(work.writer.outbox, work.settings, place, shard, rows[start : start + _PICTURES_A_FILE]))
    if queue:
        with work.for_the_model(), work.progress.task("tokens", sum(len(t.rows) for t in queue), "frames") as advance:
            for files in work.pool.waves(_shelve, queue):
                work.commit(files)
                advance(sum(file.counts["rows"] for file in files))


def shelve_labelled(work: Work) -> None:
    table = labelled_images(work.folder, work.state)
    shelve(work, LABELLED, shards_of(work, table["source"].to_pylist()), set(table["content_hash"].to_pylist()))


def drop_unneeded_tokens(work: Work) -> None:
    """All but the labelled images' under the present weights."""
    shelf = Shelf(work.folder, shelved(work, LABELLED))
    wanted = set(labelled_images(work.folder, work.state)["content_hash"].to_pylist() if shelf.hashes else ())
    old = [file for file in work.state.of_kind("tokens") if not wanted.issuperset(shelf.hashes.get(file, [None]))]
    new = []
    for file in old:
        if kept := {key: shelf.get(key) for key in shelf.hashes.get(file, ()) if key in wanted}:
            new.append(put_tokens(work.writer.outbox, LABELLED, file.recipe, kept, str(file.notes["shard"])))
    if old:
        work.commit(new, old)


def _shelve(task: _Task) -> File:
    pictures = stored_pictures(task.outbox.folder, task.shard, task.settings, task.rows)
    tokens = {each.content_hash: each.tokens for each in pictures if each.tokens}
    return put_tokens(task.outbox, task.place, task.settings.features.weights, tokens, task.shard.path)
