"""Many searches at once, shared between this process's threads or a pool's workers."""

import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from flobject_scale.api.store import Store
from flobject_scale.arguments import FILTERS, checked_filters, listed
from flobject_scale.cluster.blas import one_blas_thread
from flobject_scale.cluster.session import would_embed
from flobject_scale.cores import on_cores, threads_allowed
from flobject_scale.errors import INPUT_ERRORS, FlobjectError
from flobject_scale.files.storage import Info, absolute, storage_for
from flobject_scale.progress import Progress
from flobject_scale.search.searcher import Hit
from flobject_scale.settings import Access
from flobject_scale.store.folder import Folder

Keywords = dict[str, Any]  # of `Store.search`
Answer = list[Hit] | FlobjectError

_LEAST_SECONDS = 0.01  # that a query is taken to cost, though the timed one may have failed at once
_BRIEF_SECONDS = 5  # of work, for which no pool is worth making
_MOST_THREADS = 4  # beyond which they would wait for the GIL, and workers do better
_LEAST_FOR_THREADS = 8  # queries; a model is loaded once more for threads that have one core each
_QUERIES_A_THREAD = 32  # between two reports of progress
_TASK_SECONDS = 2
_TASKS_PER_WORKER = 4  # at least, so that the workers end together
_CHECKED_PICTURES = 4


def search_many(store: Store, queries: Iterable[Mapping[str, Any]], options: Keywords) -> Iterator[Answer]:
    """Yield each query's hits or error, in order.

    This process answers the first one, so that a wrong option or a missing index is reported before any worker starts.
    """
    options = options | checked_filters({name: value for name, value in options.items() if name in FILTERS})
    searches = [{**options, **query} for query in queries]
    if not searches:
        return
    yield _answer(store, searches[0])
    if len(searches) == 1:
        return
    started = time.monotonic()  # the second is timed, as the first also loads libraries and models
    second = _answer(store, searches[1])
    seconds_each = max(time.monotonic() - started, _LEAST_SECONDS)
    yield second
    rest = searches[2:]
    threads_suffice = threads_allowed() <= _MOST_THREADS or seconds_each * len(rest) < _BRIEF_SECONDS
    may_choose = store.workers is None and would_embed(store.address)
    is_local = (may_choose and threads_suffice) or (store.workers == 0 and not store.address)
    if is_local and len(rest) < _LEAST_FOR_THREADS:
        yield from (_answer(store, search) for search in rest)
    elif is_local:
        yield from _on_threads(store, rest)
    elif rest:
        yield from _on_workers(store, rest, seconds_each)


def _on_threads(store: Store, searches: list[Keywords]) -> list[Answer]:
    """Answer some searches in this process, several at once."""
    threads = min(threads_allowed(), _MOST_THREADS)
    step = threads * _QUERIES_A_THREAD
    answers = list[Answer]()
    # BLAS is limited here, or the first search to end would lift the limit for the others.
    with one_blas_thread(), store.progress.task("search", len(searches), "queries") as advance:
        for start in range(0, len(searches), step):
            batch = searches[start : start + step]
            answers += on_cores(threads, partial(_answer, store), batch)
            advance(len(batch))
    return answers


def _on_workers(store: Store, searches: list[Keywords], seconds_each: float) -> list[Answer]:
    """Have a pool answer some searches. None is given out before its end, as Ray has the process's stdout till then."""
    from flobject_scale.upkeep.node_check import check_searching_node, versions
    from flobject_scale.upkeep.opening import pool_of

    settings = store.settings()
    searches = list(map(_with_absolute_paths, searches))

    def make_node_check() -> Callable[[], None]:
        pictures = _some_pictures(searches, settings.source)
        return partial(check_searching_node, store.folder, settings, versions(settings), pictures)

    with pool_of(store.workers, store.address, settings, store.progress, make_node_check) as pool:
        pool.expect(seconds_each * len(searches))
        most = math.ceil(len(searches) / (_TASKS_PER_WORKER * pool.size))
        step = min(math.ceil(_TASK_SECONDS / seconds_each), most)
        tasks = [(start, searches[start : start + step]) for start in range(0, len(searches), step)]
        answers_by_start = {}
        with store.progress.task("search", len(searches), "queries") as advance:
            for start, answers in pool.map(_Answering(store), tasks):
                answers_by_start[start] = answers
                advance(len(answers))
    return [answer for start, _ in tasks for answer in answers_by_start[start]]


class _Answering:
    """A task's function. In this process it searches the caller's store, and on a worker one that its tasks share."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __call__(self, task: tuple[int, list[Keywords]]) -> tuple[int, list[Answer]]:
        start, searches = task
        return start, [_answer(self._store, search) for search in searches]

    def __reduce__(self) -> tuple[Any, ...]:
        return _answering_on_worker, (self._store.folder, json.dumps(dict(self._store.choices), default=str))


@lru_cache(maxsize=1)
def _answering_on_worker(folder: Folder, choices: str) -> _Answering:
    """Open a store, once in a process. `choices` are the caller's settings, as JSON."""
    return _Answering(Store(folder, json.loads(choices), 0, None, Progress(quiet=True)))


def _answer(store: Store, search: Keywords) -> Answer:
    """Return a search's hits, or its error if only this query is to blame."""
    try:
        return store.search(**search)
    except INPUT_ERRORS as error:
        return error


def _with_absolute_paths(search: Keywords) -> Keywords:
    """Return a search that means the same files in a worker's folder."""
    paths: Keywords = {"sources": [absolute(source) for source in listed(search.get("sources") or ())]}
    if isinstance(search.get("image"), str | os.PathLike):
        paths["image"] = absolute(search["image"])
    return search | paths


def _some_pictures(searches: list[Keywords], access: Access) -> list[Info]:
    """Return a few of the query pictures that this machine has, and that the nodes should therefore have too."""
    uris = (search["image"] for search in searches if isinstance(search.get("image"), str))
    return [file for uri in islice(uris, _CHECKED_PICTURES) for file in storage_for(uri, access).find([uri]).values()]
