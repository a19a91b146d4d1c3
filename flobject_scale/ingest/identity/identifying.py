"""Telling known contents from new ones with as little reading as possible, and without decoding."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from flobject_scale.errors import StorageError, UnavailableError
from flobject_scale.files.storage import BLOCK
from flobject_scale.ingest.extract_task import MAX_TASK_BYTES, MAX_TASK_INPUTS, Job, blocks_of, check_unchanged
from flobject_scale.ingest.listing.inputs import Input, find_again
from flobject_scale.settings import Access
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store.digests import (
    SMALL_BYTES,
    SPOTTED,
    Digests,
    head_of,
    is_whole,
    read_key,
    read_spots,
    size_in,
    size_prefix,
    spotted_key,
)
from flobject_scale.store.entries import Content, Name, Source

_MOST_PEERS = 64  # stored contents of one size that a worker is told of


class _Reading(NamedTuple):
    input: Input
    digests: Sequence[Digests] = ()  # that are known already


def identified(work: Work, inputs: list[Input], names: Mapping[str, Name]) -> list[Job]:
    """Return a job for each new or changed input, with the key of its content wherever that may be a known one.

    A file whose size no other has is new. A small one is left for its worker to look up, who then has it at hand.
    """
    sizes = {size_prefix(file.size) for each in inputs for file in each.files}
    alike = list(work.catalogue.contents.starting_with(sizes))
    undigested = _undigested(work, alike)
    lookalikes = dict(_alike_in_spots(work, inputs, undigested))
    if suspects := [each for each in undigested if not each.spots or each.content in lookalikes.values()]:
        learn_digests(work, suspects)
        alike = list(work.catalogue.contents.starting_with(sizes))
    stored: dict[int, list[Content]] = defaultdict(list)
    for row in alike:
        stored[size_in(row.content)].append(row)
    crowds, skimmed = Counter(each.file.size for each in inputs), _for_key_frames(work, inputs, names)

    def is_large(each: Input) -> bool:
        return any(file.size > (BLOCK if each.file.uri in skimmed else SMALL_BYTES) for file in each.files)

    def must_be_read_first(each: Input) -> bool:
        size, is_changed = each.file.size, each.file.uri in names and names[each.file.uri].source_id
        if any(not row.source_id for file in each.files for row in stored[file.size]):  # it may have been removed
            return True
        if is_changed or is_large(each):
            return bool(stored[size]) or crowds[size] > 1
        return len(stored[size]) > _MOST_PEERS or crowds[size] > min(MAX_TASK_INPUTS, MAX_TASK_BYTES // max(size, 1))

    # With the original out of reach, what is known of it has to do.
    undigested = _undigested(work, alike)
    unproven = {each.content for each in undigested}
    moved = dict(_moved_undigested(work, inputs, [each for each in undigested if not each.spots]))
    moved |= {name: key for name, key in lookalikes.items() if key in unproven}
    moved |= _removed_by_spots(work, inputs, {row.content for row in alike if SPOTTED in row.content})
    doubtful = [each for each in inputs if each.file.uri not in moved and must_be_read_first(each)]
    heads = _keys(work, (_Reading(each) for each in doubtful if is_large(each) and not each.partner), False)
    taken = Counter(map(head_of, [*heads.values(), *(row.content for row in alike)]))
    doubtful = [each for each in doubtful if each.file.uri not in heads or taken[head_of(heads[each.file.uri])] > 1]
    keys = _keys(work, map(_Reading, doubtful), whole=True) | moved
    peers = {size: frozenset(row.digests for row in rows) for size, rows in stored.items() if len(rows) <= _MOST_PEERS}
    unread = {each.file.uri for each in doubtful} - keys.keys()
    return [
        Job(
            each,
            earlier=names.get(each.file.uri),
            content=keys.get(each.file.uri, ""),
            peers=None if each.file.uri in unread else peers.get(each.file.size, frozenset()),
            key_frames_only=each.file.uri in skimmed,
        )
        for each in inputs
    ]


def learn_digests(work: Work, sources: Iterable[Source], known: Mapping[str, Sequence[Digests]] = {}) -> None:
    """Complete the keys of sources that still have an unchanged file. `known` has the blocks that were read, by id."""
    lacking = {source.source_id: source for source in sources if source.frames and not is_whole(source.content)}
    rows = work.catalogue.names.get_many(name for source in lacking.values() for name in source.names)
    rows = {name: row for name, row in rows.items() if not row.refused}
    unchanged = {
        rows[each.file.uri].source_id: each for each in _found(work, rows.values()) if each.is_as(rows[each.file.uri])
    }
    for keys in _key_waves(work, [_Reading(each, known.get(key, ())) for key, each in unchanged.items()], whole=True):
        learnt = [lacking[rows[name].source_id].model_copy(update={"content": key}) for name, key in keys.items()]
        seen = [rows[name].model_copy(update={"ctime": unchanged[rows[name].source_id].ctime}) for name in keys]
        contents, outdated = work.catalogue.contents_of(learnt)
        work.commit(put=[*work.catalogue.with_names(learnt, seen), *contents], delete=outdated)


def learn_removed(work: Work, inputs: list[Input], names: Mapping[str, Name]) -> None:
    """Learn the contents of files that were removed by name alone, so that they stay out wherever they go."""
    for keys in _key_waves(work, [_Reading(each._replace(partner=None)) for each in inputs], whole=True):
        new = set(keys.values()) - work.catalogue.contents.get_many(keys.values()).keys()
        rows = [names[name].model_copy(update={"content": key}) for name, key in keys.items()]
        work.commit(put=[*rows, *(Content(content=key) for key in new)])


def _undigested(work: Work, rows: Iterable[Content]) -> list[Source]:
    return list(work.catalogue.sources.get_many(row.source_id for row in rows if not is_whole(row.content)).values())


def _for_key_frames(work: Work, inputs: list[Input], names: Mapping[str, Name]) -> set[str]:
    """Return the names of the videos to take only key frames from. One that was extracted in full stays so."""
    if work.settings.extract.frames != "key":
        return set()
    videos = {each.file.uri for each in inputs if each.kind == "video"}
    earlier = work.catalogue.sources.get_many(names[name].source_id for name in videos if name in names).values()
    return videos.difference(*(source.names for source in earlier if source.frames and not source.key_frames_only))


def _alike_in_spots(work: Work, inputs: list[Input], sources: Iterable[Source]) -> Iterator[tuple[str, str]]:
    """Yield the names and keys of files that have, under other names, what a key-frame pass saw of these sources."""
    known = {(source.content, source.spots): source for source in sources if source.spots}
    for name, key, spots in _spots_of(work, inputs, {source.size for source in known.values()}):
        if (source := known.get((key, spots))) and name not in source.names:
            yield name, key


def _removed_by_spots(work: Work, inputs: list[Input], removed: set[str]) -> dict[str, str]:
    seen = _spots_of(work, inputs, set(map(size_in, removed)))
    return {name: own for name, key, spots in seen if (own := spotted_key(key, spots)) in removed}


def _spots_of(work: Work, inputs: list[Input], sizes: set[int]) -> Iterable[tuple[str, str, str]]:
    candidates = [each for each in inputs if each.file.size in sizes and not each.partner]
    return work.pool.map(partial(_read_spots, work.settings.source), candidates) if candidates else ()


def _read_spots(access: Access, given: Input) -> tuple[str, str, str]:
    with suppress(UnavailableError):
        files = blocks_of(given, access)
        found = given.file.uri, read_key(files, whole=False), read_spots(files[0])
        check_unchanged(given, access)
        return found
    return given.file.uri, "", ""


def _moved_undigested(work: Work, inputs: list[Input], sources: Iterable[Source]) -> Iterator[tuple[str, str]]:
    """Yield the names and keys of files that moved before their digests were learnt, going by what a move keeps."""
    names = (name for source in sources for name in source.names)
    rows = {name: row for name, row in work.catalogue.names.get_many(names).items() if not row.refused}
    gone = [rows[each.file.uri] for each in _found(work, rows.values()) if not each.file.version]
    keys = defaultdict(list)
    for row in gone:
        keys[posixpath.basename(row.name), row.version].append(row.content)
    for each in inputs:
        if len(found := keys.pop((posixpath.basename(each.file.uri), each.version), [])) == 1:
            yield each.file.uri, found[0]


def _found(work: Work, rows: Iterable[Name]) -> list[Input]:
    with suppress(StorageError):  # they may be in a bucket that this run was not set up for
        return list(find_again(((row.name, row.kind, row.partner) for row in rows), work.settings.source))
    return []


def _keys(work: Work, readings: Iterable[_Reading], whole: bool) -> dict[str, str]:
    return {name: key for keys in _key_waves(work, list(readings), whole) for name, key in keys.items()}


def _key_waves(work: Work, readings: list[_Reading], whole: bool) -> Iterator[dict[str, str]]:
    """Yield keys by name. A file that cannot be read is left out."""
    if not readings:
        return
    limit = min(sum(each.input.file.size for each in readings) / (4 * work.pool.size), MAX_TASK_BYTES)
    tasks = runs_of(readings, lambda each: max(each.input.file.size, MAX_TASK_BYTES / MAX_TASK_INPUTS), limit)
    with work.progress.task("identify", len(readings), "files") as advance:
        for keys in work.pool.map(partial(_read_keys, work.settings.source, whole), tasks):
            advance(len(keys))
            if keys:
                yield keys


def _read_keys(access: Access, whole: bool, readings: list[_Reading]) -> dict[str, str]:
    keys = {}
    for each, digests in readings:
        files = blocks_of(each, access)
        for blocks, known in zip(files, digests, strict=False):
            blocks.digests |= known
        with suppress(UnavailableError):  # extraction says why
            key = read_key(files, whole=whole)
            check_unchanged(each, access)
            keys[each.file.uri] = key
    return keys
