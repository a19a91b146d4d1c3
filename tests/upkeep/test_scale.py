"""What keeps a large store cheap: compaction, few requests, timings and estimates."""

import json

import pytest

from flobject_scale.store import log
from tests.support.films import scenery
from tests.support.s3 import proxy, upload
from tests.support.stores import QUICK_OPTIONS, contents, flobject, make_corpus, quick_store


def test_compaction_keeps_every_row_and_hit(store, corpus, tmp_path):
    store.run(make_corpus(tmp_path / "more", [6]))
    store.index("words")
    before, hits = contents(store), store.search(scenery(2))
    result = store.compact()
    state = log.load(store.folder)
    assert [len(state.of_kind(kind)) for kind in ("frames", "features", "index/gist", "index/words")] == [1, 1, 2, 2]
    assert (contents(store), store.search(scenery(2)), result.files_after) == (before, hits, len(state.files))
    store.compact()
    assert (store.run([corpus, tmp_path / "more"]).processed, log.load(store.folder).length) == (0, state.length)
    store.remove(corpus / "clip2.mp4")
    assert (store.status().videos, store.verify()) == (6, [])


def test_small_index_shards_do_not_pile_up(store, tmp_path, monkeypatch):
    monkeypatch.setattr("flobject_scale.search.indexing._MOST_SMALL_SHARDS", 1)
    for seed in (6, 7):
        store.run(make_corpus(tmp_path / "more", [seed]))
    assert [shard["frames"] for shard in store.status().indexes["gist"]] == [store.status().frames]


def test_search_filters_by_source_and_time(reference, corpus):
    hits = reference.search(scenery(2), sources=corpus / "clip[45].mp4", start=0.5, end=0.7)
    assert sorted((hit.source[-9:], hit.time) for hit in hits) == [("clip4.mp4", 0.6), ("clip5.mp4", 0.6)]


def test_requests_do_not_grow_with_the_videos(s3, bucket, tmp_path):
    counts = []
    with proxy(s3.meta.endpoint_url) as relay:
        endpoints = {"source__endpoint_url": relay.url, "store__endpoint_url": relay.url}
        for name, videos in (("few", 2), ("many", 12)):
            source = upload(s3, make_corpus(tmp_path / name, range(videos)), bucket, name)
            quick_store(f"s3://{bucket}/{name}-store").run(source)
            relay.requests.clear()
            store = quick_store(f"s3://{bucket}/{name}-store", **endpoints)
            assert (store.run(source).processed, store.status().videos, len(store.search(scenery(0), 2))) == (
                0,
                videos,
                2,
            )
            counts.append(len(relay.requests))
    assert counts[0] == counts[1]


def test_a_run_stores_its_timings(reference):
    [run] = reference.status().runs
    assert (list(run["seconds"]), run["finished"]) == (["extract", "vocabulary", "features", "index", "train"], True)


def test_plan_estimates_from_a_sample_and_writes_nothing(corpus, reference, tmp_path):
    estimate = json.loads(flobject("plan", corpus, "--sample=3", "--json", *QUICK_OPTIONS, cwd=tmp_path).stdout)
    frames = log.load(reference.folder).of_kind("frames") + log.load(reference.folder).of_kind("features")
    assert (estimate["videos"], estimate["sampled"], list(tmp_path.iterdir())) == (6, 3, [])
    assert estimate["frames"] == pytest.approx(reference.status().frames, rel=0.1)
    assert estimate["store_bytes"] == pytest.approx(sum(file.size for file in frames), rel=0.2)
    assert estimate["video_hours"] * 3600 == pytest.approx(6 * 1.2, rel=0.1)
