"""Indexes with short codes, through the real index stage, against exact search."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from flobject_scale.errors import DamagedStoreError
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index import building, codes, segments
from flobject_scale.search.index.block_reader import BlockReader
from flobject_scale.search.index.blocks import REPRESENTATIVE, IndexBlock
from flobject_scale.search.index.segment_reader import SegmentReader
from flobject_scale.settings import Access
from flobject_scale.store.folder import Folder, Outbox
from flobject_scale.store.index_files import IndexFiles, serving_files
from flobject_scale.store.ranges import RangeCache
from flobject_scale.store.writer import Writer
from tests.support.s3 import proxy, upload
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


def test_an_interrupted_change_of_quantizer_leaves_an_index_that_answers(store, monkeypatch):
    monkeypatch.setattr(segments, "_encode", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        quick_store(store.folder.uri, index__type="ivf").index()
    [segment] = files_of(store).segments
    assert segment.recipe != files_of(store).quantizer.sha256
    assert recall(store) >= 0.95


@pytest.mark.parametrize("rows", [20, 3000])  # FAISS writes the sizes of few lists as another kind of table
def test_a_segment_gives_what_faiss_finds_in_the_whole_file(built, tmp_path, rows):
    quantizer = files_of(built).quantizer
    content = codes.encoded(built.folder.fetch(quantizer), [(VECTORS[:rows], np.arange(rows))])
    folder = Folder(str(tmp_path), Access())
    segment = Outbox(folder, 0).put("index/gist", "faiss", content, notes=quantizer.notes)
    whole = codes.loaded(content)
    codes.faiss.extract_index_ivf(whole).nprobe = quantizer.notes["probes"]
    expected = [ids[ids >= 0].tolist() for query in QUERIES for ids in whole.search(query[None], 10)[1]]
    found = SegmentReader(RangeCache(folder, 10**6), [segment], None).nearest(QUERIES, 10)
    assert [ids.tolist() for ids in found] == expected


def test_queries_get_the_same_answers_together_as_alone(built):
    index = built.searching(lambda searcher: searcher.opened("gist")[1])
    together = [found.frames.tolist() for found, _ in index.nearest_to_each(QUERIES, 80, FrameFilter())]
    assert together == [index.nearest(query, 80, FrameFilter())[0].frames.tolist() for query in QUERIES]


@pytest.fixture
def server(s3):
    with proxy(s3.meta.endpoint_url) as server:
        yield server


@pytest.fixture
def remote(built, s3, bucket, server, monkeypatch, index_cache):
    """The store in S3. Its files are small, so pages are too, and no gap is read along."""
    monkeypatch.setattr("flobject_scale.store.ranges.PAGE", 512)
    monkeypatch.setattr("flobject_scale.store.sparse_copies.PAGE", 512)
    monkeypatch.setattr("flobject_scale.store.ranges.REQUEST_BYTES", 0)
    return quick_store(upload(s3, Path(built.folder.uri), bucket, "store"), store__endpoint_url=server.url)


def index_requests(server):
    return [request for request in server.requests if "/index/" in request[1]]


@pytest.mark.parametrize("options", [{}, {"sources": [film_name(7)], "start": 88}])
def test_an_index_in_s3_answers_as_on_disk(built, remote, options):
    np.testing.assert_array_equal(nearest(remote, QUERIES[0], **options), nearest(built, QUERIES[0], **options))


def test_a_query_reads_a_small_part_of_an_index_in_s3_and_only_once(remote, server):
    nearest(remote, QUERIES[0])
    files = files_of(remote)
    read_whole = tuple(file.path for file in (files.quantizer, *files.uncoded))
    headers = [header for _, path, header, _ in index_requests(server) if not path.endswith(read_whole)]
    bounds = [header.removeprefix("bytes=").split("-") for header in headers]
    assert (
        sum(int(last) - int(first) for first, last in bounds) < sum(f.size for f in files.blocks + files.segments) / 8
    )
    server.requests.clear()
    nearest(remote, QUERIES[0])
    assert index_requests(server) == []


def reopened(remote, server, **settings):
    """The store as another command has it."""
    return quick_store(remote.folder.uri, store__endpoint_url=server.url, **settings)


def test_a_second_command_reads_nothing_of_the_index_again(remote, server):
    nearest(remote, QUERIES[0])
    server.requests.clear()
    nearest(reopened(remote, server), QUERIES[0])
    assert index_requests(server) == []


def test_a_cache_stays_within_its_bound_while_a_scan_reads_more(built, remote, server, index_cache):
    store = reopened(remote, server, search__cache_gb=0.003)
    np.testing.assert_array_equal(nearest(store, QUERIES[0], 13_000), nearest(built, QUERIES[0], 13_000))
    assert 0 < sum(path.stat().st_blocks * 512 for path in index_cache.iterdir()) <= 3 * 10**6


def test_a_cache_of_no_size_writes_nothing(built, remote, server, index_cache):
    store = reopened(remote, server, search__cache_gb=0)
    np.testing.assert_array_equal(nearest(store, QUERIES[0]), nearest(built, QUERIES[0]))
    assert not index_cache.exists()


def test_no_vector_of_a_removed_film_is_left_in_the_cache(remote, index_cache):
    vector = [VECTORS[750].astype("f2").tobytes()]
    nearest(remote, VECTORS[750])
    assert traces(vector, index_cache)
    remote.remove(film_name(7))
    assert traces(vector, index_cache) == []


def test_verify_clears_cached_damage_once_the_file_is_restored(built, remote):
    file = files_of(remote).blocks[0]
    content = remote.folder.fetch(file)
    remote.folder.write(file.path, content[:4096] + b"\xff" * (file.size - 8192) + content[-4096:])
    with pytest.raises(DamagedStoreError):
        nearest(remote, VECTORS[5])
    remote.folder.write(file.path, content)
    remote.verify()
    np.testing.assert_array_equal(nearest(remote, VECTORS[5]), nearest(built, VECTORS[5]))


def test_rows_of_any_block_are_found_from_the_layout_of_one(bucket, server):
    folder = Folder(f"s3://{bucket}/store", Access(endpoint_url=server.url))
    blocks = []
    for rows in (4001, 3002, 5007):
        frames = np.zeros(rows, REPRESENTATIVE)
        frames["time"] = np.arange(rows)
        blocks.append(IndexBlock(frames, np.float16(VECTORS[:rows, :7]), np.uint8(RANDOM.integers(99, size=(rows, 3)))))
    files = [block.put(Outbox(folder, 0), "index/gist", (n, n + 1)) for n, block in enumerate(blocks)]
    segment = files[0].model_copy(update={"span": (0, 3)})
    reader = BlockReader(RangeCache(folder, 10**6), IndexFiles("index/gist", files, [segment], None))
    reader.open()
    server.requests.clear()
    read = [block.take(rows) for _, rows, block in reader.read((file, np.array([3000])) for file in files[1:])]
    expected = [block.take([3000]) for block in blocks[1:]]
    np.testing.assert_equal([block.columns for block in read], [block.columns for block in expected])
    assert len(server.requests) == 2


def test_a_query_survives_a_writer_that_deletes_its_files(remote):
    nearest(remote, QUERIES[1])
    commits = []

    def read(searcher):
        commits.append(searcher.state.length)
        if len(commits) == 1:
            quick_store(remote.folder.uri).remove(film_name(7))
        return searcher.opened("gist")[1].nearest(VECTORS[750], 10, FrameFilter())[0]

    assert remote.searching(read, is_short=True).distances[0] > 0  # the frame itself has gone


def test_a_short_read_sees_a_commit_made_before_it(built, remote):
    nearest(remote, QUERIES[0])
    with Writer(remote.folder) as writer:
        writer.commit(drop=files_of(built).segments)
    assert remote.searching(lambda searcher: serving_files(searcher.state, "gist").segments, is_short=True) == []


@pytest.mark.parametrize("kind", ["segments", "blocks"])
@pytest.mark.parametrize("damage", ["missing", "cut short", "garbled", "garbled within"])
def test_a_damaged_file_in_s3_is_reported_as_such(remote, kind, damage):
    file = getattr(files_of(remote), kind)[0]
    content = remote.folder.fetch(file)
    kept = files_of(remote).quantizer.size + 8192 if kind == "segments" else 4096  # what says where the rest is
    noise = np.random.default_rng(0).bytes(file.size)
    if damage == "missing":
        remote.folder.delete(file.path)
    else:
        damaged = {"cut short": content[:kept], "garbled": noise}
        remote.folder.write(file.path, damaged.get(damage, content[:kept] + noise[kept:-4096] + content[-4096:]))
    with pytest.raises(DamagedStoreError, match="flobject verify"):
        nearest(remote, VECTORS[5])
