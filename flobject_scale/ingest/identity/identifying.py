"""Telling known contents from new ones with as little reading as possible, and without decoding."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from flobject_scale.errors import StorageError, UnavailableError
from flobject_scale.files.storage import BLOCK
from flobject_scale.ingest.batching import TASKS_A_WORKER
from flobject_scale.ingest.extract_task import MAX_TASK_BYTES, MAX_TASK_INPUTS, NO_KEYS, Job, blocks_of, check_unchanged
from flobject_scale.ingest.listing.inputs import Input, current_inputs
from flobject_scale.settings import Access
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store.digests import (
    SAMPLED_MARK,
    SMALL_BYTES,
    Digests,
    head_of,
    is_whole,
    read_key,
    read_sampled_hash,
    sampled_key,
    size_in,
    size_prefix,
)
from flobject_scale.store.entries import Content, Name, Source

_MOST_KEYS_A_JOB = 64  # stored keys of one size that a worker is given to compare with


class _Hashing(NamedTuple):
    """An input whose content key a worker is to read."""

    input: Input
    digests: Sequence[Digests] = ()  # of each file's blocks that have been hashed already


class _Sizes:
    """Judges by size alone which inputs may be copies, of a stored content or of another input."""

    def __init__(
        self, inputs: list[Input], contents: list[Content], names: Mapping[str, Name], key_frames_only: set[str]
    ) -> None:
        """Group inputs and stored contents by file size.

        `names` has the inputs' stored rows, and `key_frames_only` the names of those that are not to be read in full.
        """
        self._names = names
        self._key_frames_only = key_frames_only
        self._input_counts = Counter(given.file.size for given in inputs)
        self._contents = dict[int, list[Content]]()
        for row in contents:
            self._contents.setdefault(size_in(row.content), []).append(row)
        self._removed_sizes = {size_in(row.content) for row in contents if row.is_removed}

    def is_large(self, given: Input) -> bool:
        """Tell whether hashing an input whole would cost its worker an extra read."""
        limit = BLOCK if given.file.uri in self._key_frames_only else SMALL_BYTES
        return given.file.size > limit or bool(given.partner and given.partner.size > limit)

    def needs_early_hash(self, given: Input) -> bool:
        """Tell whether an input must be hashed before extraction, to find out if it is a copy.

        It must if a removed content has its size. A changed or large file must if any other file has its size. A small
        new file is left to the worker that extracts it, unless too many files have its size for one task to compare.
        """
        if self._removed_sizes and any(file.size in self._removed_sizes for file in given.files):
            return True
        size = given.file.size
        stored_count = len(self._contents.get(size, ()))
        input_count = self._input_counts[size]  # with this one
        if self._is_changed(given) or self.is_large(given):
            return stored_count > 0 or input_count > 1
        # A worker compares a small file with the stored keys that come with its job, and with its task's other files.
        most_inputs_a_task = min(MAX_TASK_INPUTS, MAX_TASK_BYTES // max(size, 1))
        return stored_count > _MOST_KEYS_A_JOB or input_count > most_inputs_a_task

    def _is_changed(self, given: Input) -> bool:
        """Tell a changed file from a new one: its name already has a source. Unchanged files never come here."""
        earlier = self._names.get(given.file.uri)
        return bool(earlier and earlier.source_id)

    def stored_keys(self) -> dict[int, frozenset[str]]:
        """Return the stored content keys by size, for the sizes that have few enough to send with a job."""
        few = {size: rows for size, rows in self._contents.items() if len(rows) <= _MOST_KEYS_A_JOB}
        return {size: frozenset(row.digests for row in rows) for size, rows in few.items()}


def identify(work: Work, inputs: list[Input], names: Mapping[str, Name]) -> list[Job]:
    """Return an extraction job for each new or changed input. Those that may be copies are hashed first.

    A file whose size no other has cannot be a copy, and is not read. A small one is left to its worker, which reads it
    anyway, and is given the stored keys of that size to compare with. `names` has the inputs' stored rows.
    """
    contents, assumed_keys = _contents_to_compare_with(work, inputs)
    key_frames_only = _names_for_key_frames(work, inputs, names)
    sizes = _Sizes(inputs, contents, names, key_frames_only)
    possible_copies = [
        given for given in inputs if given.file.uri not in assumed_keys and sizes.needs_early_hash(given)
    ]
    possible_copies = _without_unique_first_blocks(work, possible_copies, contents, sizes)
    keys = _content_keys(work, possible_copies, whole=True) | assumed_keys
    unreadable = {given.file.uri for given in possible_copies} - keys.keys()

    stored_keys = sizes.stored_keys()
    jobs = []
    for given in inputs:
        name = given.file.uri
        job = Job(
            input=given,
            earlier=names.get(name),
            content=keys.get(name, ""),
            same_size_keys=None if name in unreadable else stored_keys.get(given.file.size, NO_KEYS),
            key_frames_only=name in key_frames_only,
        )
        jobs.append(job)
    return jobs


def _contents_to_compare_with(work: Work, inputs: list[Input]) -> tuple[list[Content], dict[str, str]]:
    """Return the stored contents that have an input's size, and the keys assumed for some inputs, by name.

    A stored key that is partial cannot prove a copy, so its source's file is hashed now, and the whole key committed.
    That fails if the file is gone or out of reach. An input is then assumed to have that content if it has the same
    sampled hash (`spots`), or looks like the same file, moved. Removed contents are matched by sampled hash too.
    """
    if not work.catalogue.contents.total():
        return [], {}
    size_prefixes = {size_prefix(file.size) for given in inputs for file in given.files}
    contents = list(work.catalogue.contents.starting_with(size_prefixes))
    partly_hashed = _sources_with_partial_keys(work, contents)
    sample_matches = _match_sampled_hashes(work, inputs, partly_hashed)
    # A source whose sampled hash matches no input cannot be one of them, and is not worth reading.
    worth_hashing = [
        source for source in partly_hashed if not source.spots or source.content in sample_matches.values()
    ]
    if worth_hashing:
        learn_digests(work, worth_hashing)
        contents = list(work.catalogue.contents.starting_with(size_prefixes))
        partly_hashed = _sources_with_partial_keys(work, contents)

    partial_keys = {source.content for source in partly_hashed}
    assumed = _match_moved_files(work, inputs, [source for source in partly_hashed if not source.spots])
    assumed |= {name: key for name, key in sample_matches.items() if key in partial_keys}
    assumed |= _match_removed_samples(work, inputs, {row.content for row in contents if SAMPLED_MARK in row.content})
    return contents, assumed


def _without_unique_first_blocks(
    work: Work, inputs: list[Input], contents: list[Content], sizes: _Sizes
) -> list[Input]:
    """Hash the first block of each large input, and leave out those whose size and first block no other file has."""
    large = [given for given in inputs if sizes.is_large(given) and not given.partner]
    partial_keys = _content_keys(work, large, whole=False)
    head_counts = Counter(head_of(key) for key in partial_keys.values())
    head_counts.update(head_of(row.content) for row in contents)
    unique = {name for name, key in partial_keys.items() if head_counts[head_of(key)] == 1}
    return [given for given in inputs if given.file.uri not in unique]


def learn_digests(work: Work, sources: Iterable[Source], known: Mapping[str, Sequence[Digests]] = {}) -> None:
    """Hash the files of sources whose content keys are partial, and commit the whole keys.

    A source with no unchanged file is left as it is. `known` has the digests of the blocks that were hashed already, by
    source id.
    """
    partly_hashed = {source.source_id: source for source in sources if source.frames and not is_whole(source.content)}
    rows = _unrefused_names(work, partly_hashed.values())
    unchanged = {}  # one input for each source id
    for given in _current_inputs_if_reachable(work, rows.values()):
        row = rows[given.file.uri]
        if given.is_unchanged(row):
            unchanged[row.source_id] = given

    hashings = [_Hashing(given, known.get(source_id, ())) for source_id, given in unchanged.items()]
    for keys in _hash_on_workers(work, hashings, whole=True):
        new_sources = []
        new_rows = []
        for name, key in keys.items():
            source_id = rows[name].source_id
            new_sources.append(partly_hashed[source_id].model_copy(update={"content": key}))
            new_rows.append(rows[name].model_copy(update={"ctime": unchanged[source_id].ctime}))
        contents, outdated = work.catalogue.contents_of(new_sources)
        work.commit(put=[*work.catalogue.with_names(new_sources, new_rows), *contents], delete=outdated)


def learn_removed(work: Work, inputs: list[Input], names: Mapping[str, Name]) -> None:
    """Hash the files of removed names whose contents the store does not know, and mark those contents as removed.

    A copy of such a file then stays out of the store under any name. `names` has the inputs' stored rows.
    """
    hashings = [_Hashing(given._replace(partner=None)) for given in inputs]
    for keys in _hash_on_workers(work, hashings, whole=True):
        new_keys = set(keys.values()) - work.catalogue.contents.get_many(keys.values()).keys()
        rows = [names[name].model_copy(update={"content": key}) for name, key in keys.items()]
        removed_contents = [Content(content=key) for key in new_keys]  # a content with no source counts as removed
        work.commit(put=[*rows, *removed_contents])


def _sources_with_partial_keys(work: Work, rows: Iterable[Content]) -> list[Source]:
    """Return the sources of those contents whose keys are not whole."""
    return list(work.catalogue.sources.get_many(row.source_id for row in rows if not is_whole(row.content)).values())


def _names_for_key_frames(work: Work, inputs: list[Input], names: Mapping[str, Name]) -> set[str]:
    """Return the names of the videos to take only key frames from. One that was extracted in full stays so."""
    if work.settings.extract.frames != "key":
        return set()
    videos = {given.file.uri for given in inputs if given.kind == "video"}
    earlier = work.catalogue.sources.get_many(names[name].source_id for name in videos if name in names)
    for source in earlier.values():
        if source.frames and not source.key_frames_only:
            videos -= set(source.names)
    return videos


def _match_sampled_hashes(work: Work, inputs: list[Input], sources: Iterable[Source]) -> dict[str, str]:
    """Find the inputs that have the same partial key and sampled hash (`spots`) as one of the sources.

    Returns that key by the input's name. An input that is already one of the source's names is left out.
    """
    by_hashes = {(source.content, source.spots): source for source in sources if source.spots}
    matches = {}
    for name, key, sampled_hash in _sampled_hashes(work, inputs, {source.size for source in by_hashes.values()}):
        source = by_hashes.get((key, sampled_hash))
        if source and name not in source.names:
            matches[name] = key
    return matches


def _match_removed_samples(work: Work, inputs: list[Input], removed_keys: set[str]) -> dict[str, str]:
    """Return the key, by name, of each input that matches a removed content of which only a sampled hash is known."""
    hashes = _sampled_hashes(work, inputs, {size_in(key) for key in removed_keys})
    keys = {name: sampled_key(key, sampled_hash) for name, key, sampled_hash in hashes}
    return {name: key for name, key in keys.items() if key in removed_keys}


def _sampled_hashes(work: Work, inputs: list[Input], sizes: set[int]) -> Iterable[tuple[str, str, str]]:
    """Have the workers read the name, partial key and sampled hash of each single file that has one of the sizes."""
    candidates = [given for given in inputs if given.file.size in sizes and not given.partner] if sizes else []
    if not candidates:
        return ()
    return work.pool.map(partial(_sampled_hash_task, work.settings.source), candidates)


def _sampled_hash_task(access: Access, given: Input) -> tuple[str, str, str]:
    """Return an input's name, partial key and sampled hash. The last two are empty if it cannot be read."""
    try:
        files = blocks_of(given, access)
        key = read_key(files, whole=False)
        sampled_hash = read_sampled_hash(files[0])
        check_unchanged(given, access)
    except UnavailableError:
        return given.file.uri, "", ""
    return given.file.uri, key, sampled_hash


def _match_moved_files(work: Work, inputs: list[Input], sources: Iterable[Source]) -> dict[str, str]:
    """Find the inputs that seem to be one of these sources, moved before the source was hashed in full.

    A move keeps a file's base name and version. So an input matches if exactly one of the sources' names has lost its
    file, and had that base name and version. Returns the source's content key by the input's name.
    """
    rows = _unrefused_names(work, sources)
    gone_keys = defaultdict(list)  # by file name and version
    for given in _current_inputs_if_reachable(work, rows.values()):
        if not given.file.version:  # the file was not found
            row = rows[given.file.uri]
            gone_keys[posixpath.basename(row.name), row.version].append(row.content)
    matches = {}
    for given in inputs if gone_keys else ():
        keys = gone_keys.pop((posixpath.basename(given.file.uri), given.version), [])
        if len(keys) == 1:
            matches[given.file.uri] = keys[0]
    return matches


def _unrefused_names(work: Work, sources: Iterable[Source]) -> dict[str, Name]:
    """Return the rows of the sources' names, except those whose file has since become a version that was refused."""
    rows = work.catalogue.names.get_many(name for source in sources for name in source.names)
    return {name: row for name, row in rows.items() if not row.refused}


def _current_inputs_if_reachable(work: Work, rows: Iterable[Name]) -> list[Input]:
    """Return the names' files as they are now, or none if the storage cannot be asked."""
    with suppress(StorageError):  # they may be in a bucket that this run was not set up for
        return current_inputs(rows, work.settings.source)
    return []


def _content_keys(work: Work, inputs: list[Input], *, whole: bool) -> dict[str, str]:
    """Return the inputs' keys by name, from all blocks or only the first. A file that cannot be read is left out."""
    keys: dict[str, str] = {}
    for task_keys in _hash_on_workers(work, [_Hashing(given) for given in inputs], whole=whole):
        keys |= task_keys
    return keys


def _hash_on_workers(work: Work, hashings: list[_Hashing], *, whole: bool) -> Iterator[dict[str, str]]:
    """Yield content keys by name, one task's at a time. A file that cannot be read is left out."""
    if not hashings:
        return
    total_bytes = sum(hashing.input.file.size for hashing in hashings)
    task_bytes = min(total_bytes / (TASKS_A_WORKER * work.pool.size), MAX_TASK_BYTES)
    least_bytes = MAX_TASK_BYTES / MAX_TASK_INPUTS  # a smaller file counts as this much, to limit a task's files
    tasks = runs_of(hashings, lambda hashing: max(hashing.input.file.size, least_bytes), task_bytes)
    with work.progress.task("identify", len(hashings), "files") as advance:
        for keys in work.pool.map(partial(_hash_task, work.settings.source, whole), tasks):
            advance(len(keys))
            if keys:
                yield keys


def _hash_task(access: Access, whole: bool, hashings: list[_Hashing]) -> dict[str, str]:
    """Return the content keys of some inputs by name, without reading the blocks whose digests are known.

    With `whole`, a key covers all blocks, and otherwise the first. A file that is unreadable or changes is left out.
    """
    keys = {}
    for given, digests in hashings:
        files = blocks_of(given, access)
        for blocks, known in zip(files, digests, strict=False):
            blocks.digests |= known
        with suppress(UnavailableError):  # extraction will report why
            key = read_key(files, whole=whole)
            check_unchanged(given, access)
            keys[given.file.uri] = key
    return keys
