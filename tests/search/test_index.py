"""Indexes with short codes, through the real index stage, against exact search."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flobject_scale.errors import DamagedStoreError, StorageError
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index import building, segments
from flobject_scale.store.index_files import IndexFiles
from tests.support.s3 import upload
from tests.support.stores import quick_store, traces
from tests.support.vectors import add_vectors, film_name

COUNT, FILM = 24_000, 100
RANDOM = np.random.default_rng(0)
BASIS = RANDOM.normal(size=(12, 160)) / 40
VECTORS, QUERIES = (
    np.float32(RANDOM.normal(size=(count, 12)) @ BASIS + RANDOM.normal(0, 0.005, (count, 160))) for count in (COUNT, 40)
)
TIMES, FILMS = np.arange(COUNT) % FILM, np.arange(COUNT) // FILM


@pytest.fixture(scope="module", autouse=True)
def small_parts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "BLOCK_ROWS", 5000)
        patch.setattr(segments, "BLOCK_ROWS", 5000)
        patch.setattr(segments, "_CODED_ROWS_PER_TASK", 5000)
        patch.setattr("flobject_scale.search.index.nearest._ALWAYS_EXACT", 100)
        patch.setattr("flobject_scale.search.index.nearest._CODE_SEARCH_COST", 1)
        patch.setattr("flobject_scale.encoders.builtin.Gist.vectors", lambda _, arrays: np.stack(arrays))
        yield


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Grown in steps, so that it has merged segments, and a last block with no codes."""
    store = quick_store(tmp_path_factory.mktemp("built"))
    for start, stop in ((0, 12_000), (12_000, 23_000), (23_000, COUNT)):
        add_vectors(store, [VECTORS[start:stop]], FILM, shard_rows=1000)
    return store


@pytest.fixture
def store(built, tmp_path):
    return quick_store(shutil.copytree(built.folder.uri, tmp_path / "store"))


def files_of(store):
    return IndexFiles.of(store.reader.state(), store.reader.state().indexes["gist"])


def nearest(store, query, count=10, **options):
    """Their numbers and distances."""

    def read(searcher):
        allowed, index = FrameFilter.of(searcher.catalogue, options), searcher.opened("gist")[1]
        found = next(each for each in index.widening(query, count, allowed) if len(each.frames) >= count)
        names = searcher.catalogue.current_names(ids := found.frames["source_id"].astype(str).tolist())
        return FILM * np.array([int(Path(names[key]).stem) for key in ids]) + found.frames["time"].astype(int), found[0]

    return [column[:count] for column in store.searching(read)]


def recall(store, allowed=True, **options):
    allowed, shares = np.broadcast_to(allowed, COUNT), []
    for query in QUERIES:
        exact = np.flatnonzero(allowed)[np.argsort(np.linalg.norm(VECTORS[allowed] - query, axis=1))[:10]]
        numbers, _ = nearest(store, query, **options)
        assert allowed[numbers].all()
        shares.append(np.isin(exact, numbers).mean())
    return np.mean(shares)


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({}, True),
        ({"start": 10, "end": 14}, (TIMES >= 10) & (TIMES <= 14)),
        ({"sources": [film_name(7)], "start": 88}, (FILMS == 7) & (TIMES >= 88)),
        ({"sources": [film_name(0).replace("00.mp4", "?[0-4].mp4")]}, (FILMS < 100) & (FILMS % 10 < 5)),
    ],
)
def test_recall_holds_under_filters(built, options, allowed):
    assert recall(built, allowed, **options) >= 0.95


def test_a_query_goes_through_one_segment_and_few_of_its_lists(built):
    coded, uncoded = built.status().indexes["gist"]
    assert coded["probes"] < coded["lists"] / 2
    assert uncoded == {"frames": 1000, "type": "flat"}


@pytest.mark.parametrize("number", [5, COUNT - 5])
def test_distances_are_exact_with_codes_and_without(built, number):
    numbers, distances = nearest(built, VECTORS[number])
    assert numbers[0] == number
    np.testing.assert_allclose(distances, np.linalg.norm(VECTORS[numbers] - VECTORS[number], axis=1), atol=1e-3)


def test_removal_rewrites_one_block_and_compaction_purges_its_codes(store):
    before, halves = files_of(store), [vector.astype("f2").tobytes() for vector in VECTORS[FILMS == 7][:3]]
    assert traces(halves, store.folder.uri + "/index")
    store.remove(film_name(7))
    assert files_of(store).segments == before.segments
    assert len({*files_of(store).blocks} - {*before.blocks}) == 1
    assert traces(halves, store.folder.uri + "/index") == []
    assert 7 not in nearest(store, VECTORS[750])[0] // FILM
    store.compact()
    assert sum(segment.counts["rows"] for segment in files_of(store).segments) == 23_000 - FILM
    assert recall(store, FILMS != 7) >= 0.95


@pytest.mark.parametrize("kind", ["ivf", "flat"])
def test_another_type_keeps_the_blocks(store, kind):
    before = files_of(store).blocks
    quick_store(store.folder.uri, index__type=kind).index()
    assert files_of(store).blocks == before
    assert store.status().indexes["gist"][0]["type"] == kind
    assert recall(store) >= 0.95


@pytest.mark.parametrize(("module", "step"), [(building, "_build"), (segments, "_encode")])
def test_an_interrupted_build_keeps_its_work(tmp_path, monkeypatch, module, step):
    store, calls, function = quick_store(tmp_path / "store"), [], getattr(module, step)

    def failing_once(*arguments):
        calls.append(step)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return function(*arguments)

    monkeypatch.setattr(module, step, failing_once)
    with pytest.raises(KeyboardInterrupt):
        add_vectors(store, [VECTORS], FILM, shard_rows=1000)
    add_vectors(store, [], FILM)
    assert len(calls) == 5 + 1
    assert recall(store) >= 0.95


def test_an_index_in_s3_is_copied_once_checked_and_let_go(built, s3, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    uri, [segment] = upload(s3, Path(built.folder.uri), bucket, "store"), files_of(built).segments
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(StorageError, match="point XDG_CACHE_HOME at a larger disk"):
            nearest(quick_store(uri), QUERIES[0])
    first = nearest(quick_store(uri), QUERIES[0])
    quick_store(uri).folder.write(segment.path, bytes(segment.size))
    np.testing.assert_array_equal(nearest(quick_store(uri), QUERIES[0]), first)
    [copy] = tmp_path.glob("flobject/*/*")
    copy.unlink()
    with pytest.raises(DamagedStoreError):
        nearest(quick_store(uri), QUERIES[0])
