"""What keeps a large store cheap: compaction, few requests, timings and estimates."""

import json

import pytest

from flobject_scale.cluster.pool import LocalPool
from flobject_scale.ingest import rewriting
from tests.support.films import scenery, shot, write_video
from tests.support.s3 import proxy, upload
from tests.support.stores import QUICK_OPTIONS, contents, flobject, make_corpus, quick_store, shards


def test_compaction_keeps_every_row_and_hit(store, corpus, tmp_path):
    store.run(make_corpus(tmp_path / "more", [6]))
    store.index("words")
    before, hits = contents(store), store.search(scenery(2))
    result = store.compact()
    assert [len(list(store.folder.paths(kind))) for kind in ("frames", "features", "index")] == [1, 2, 2]
    assert result.files_after < result.files_before
    assert contents(store) == before
    assert store.search(scenery(2), rerank=True)[0].source == hits[0].source
    length = store.reader.state().length
    store.compact()
    store.run([corpus, tmp_path / "more"])
    assert store.reader.state().length == length


def test_an_interrupted_compaction_keeps_what_it_has_joined(tmp_path, monkeypatch):
    store, calls, rewrite = quick_store(tmp_path / "store"), [], rewriting.rewrite
    for seed in range(4):
        store.run(make_corpus(tmp_path / "films", [seed]))
    monkeypatch.setattr(rewriting, "SHARD_MEMORY", 2.5 * shards(store)[0].memory)
    monkeypatch.setattr(rewriting, "rewrite", lambda task: 1 / 0 if calls else calls.append(task) or rewrite(task))
    with pytest.raises(ZeroDivisionError):
        store.compact()
    assert len(shards(store)) == 3


def test_a_films_pieces_share_a_file_however_many_workers_there_are(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalPool, "size", 32)
    store = quick_store(tmp_path / "store", extract__every=20)
    store.extract(write_video(tmp_path / "film.mp4", shot(1, 600, 96, 64), rate=1))
    assert len(list(store.folder.paths("frames"))) == 1


def test_small_index_blocks_do_not_pile_up(store, tmp_path, monkeypatch):
    monkeypatch.setattr("flobject_scale.search.index.segments._MOST_UNCODED_BLOCKS", 1)
    store.run(make_corpus(tmp_path / "more", [6]))
    assert len(list(store.folder.paths("index"))) == 1


def test_search_filters_by_source_and_time(reference, corpus):
    hits = reference.search(scenery(2), sources=corpus / "clip[45].mp4", start=0.5, end=0.7)
    assert sorted((hit.source[-9:], hit.time) for hit in hits) == [("clip4.mp4", 0.6), ("clip5.mp4", 0.6)]


def test_requests_do_not_grow_with_the_videos(s3, bucket, tmp_path):
    counts = []
    searches = []
    with proxy(s3.meta.endpoint_url) as relay:
        endpoints = {"source__endpoint_url": relay.url, "store__endpoint_url": relay.url}
        for name, videos in (("few", 2), ("many", 12)):
            source = upload(s3, make_corpus(tmp_path / name, range(videos)), bucket, name)
            quick_store(f"s3://{bucket}/{name}-store").run(source)
            relay.requests.clear()
            store = quick_store(f"s3://{bucket}/{name}-store", **endpoints)
            assert store.run(source).processed == 0
            assert store.status().videos == videos
            counts.append(len(relay.requests))
            assert len(store.search(scenery(0), 1)) == 1
            searches.append(len(relay.requests) - counts[-1])
    assert counts[0] == counts[1]
    # A tiny frames file comes whole with its footer. A larger one takes three more requests for each of two frames.
    assert searches[1] <= searches[0] + 6


def test_a_run_stores_its_timings(reference):
    [run] = reference.status().runs
    assert list(run["seconds"]) == ["extract", "vocabulary", "features", "index", "shots", "train"]
    assert run["finished"] is True


def test_plan_estimates_from_a_sample_and_writes_nothing(corpus, reference, tmp_path):
    estimate = json.loads(flobject("plan", corpus, "--sample=3", "--json", *QUICK_OPTIONS, cwd=tmp_path).stdout)
    assert estimate["videos"] == 6
    assert estimate["sampled"] == 3
    assert list(tmp_path.iterdir()) == []
    assert estimate["frames"] == pytest.approx(reference.status().frames, rel=0.1)
    assert estimate["store_bytes"] == pytest.approx(reference.reader.catalogue().total("bytes"), rel=0.2)
    assert estimate["video_hours"] * 3600 == pytest.approx(6 * 1.2, rel=0.1)
