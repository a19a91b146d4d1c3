"""Search by words. A tiny model checks the machinery, and the real one what it finds."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import requests
import torch

from flobject_scale.encoders import few_frames, text
from flobject_scale.encoders.on_cpu import CpuRuntime
from flobject_scale.encoders.on_gpu import GpuRuntime
from flobject_scale.encoders.siglip import PictureTower, TextTower
from flobject_scale.encoders.weights import SIGLIP, find_weights
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.search import codes
from flobject_scale.vision.tokens import unit
from tests.support.films import scenery, shot, write_video
from tests.support.models import tiny_model, tiny_siglip
from tests.support.serving import served
from tests.support.stores import flobject, quick_store, rows


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("siglip")
    return folder, tiny_siglip(folder)


@pytest.fixture(scope="module")
def indexed(reference, tiny, tmp_path_factory):
    uri = shutil.copytree(reference.folder.uri, tmp_path_factory.mktemp("text") / "store")
    quick_store(uri, features__text_model=str(tiny[0])).index("text")
    return uri


@pytest.fixture
def worded(indexed, tmp_path):
    return quick_store(shutil.copytree(indexed, tmp_path / "worded"))


def everything(store, **filters):
    return store.search(text="a red ball", k=100, min_score=0, **filters)


def vectors(store):
    return {row["frame_id"]: row["text"] for row in rows(store, "features") if row.get("text")}


@pytest.mark.parametrize("runtime", [CpuRuntime, lambda _, load, precision: GpuRuntime(load(), precision, "cpu")])
def test_both_towers_agree_with_transformers(tiny, runtime):
    (folder, model), picture = tiny, scenery(1)[:64, :64]
    pictures, texts = (
        tower(find_weights(str(folder), family=SIGLIP), "float32", runtime) for tower in (PictureTower, TextTower)
    )
    with torch.inference_mode():
        theirs = model(
            torch.tensor([(texts.tokens("A dog") + [1] * 64)[:64]]),
            torch.tensor(picture.copy()).permute(2, 0, 1)[None] / 127.5 - 1,
        )
    np.testing.assert_allclose(pictures.vectors([picture]), theirs.image_embeds, atol=1e-4)
    np.testing.assert_allclose([texts.vector("A dog")], theirs.text_embeds, atol=1e-4)


def test_a_still_shot_gets_one_frame_and_a_changing_one_a_frame_of_each_view():
    views = np.random.default_rng(0).random((3, 50))
    assert len(few_frames.medoids(views[[0] * 30])) == 1
    order = np.array([0] * 20 + [1] + [2] * 9)
    assert sorted(order[few_frames.medoids(views[order])]) == [0, 1, 2]
    assert len(few_frames.medoids(np.random.default_rng(0).random((30, 50)))) == 10


def test_hits_are_the_best_encoded_frame_of_every_shot(worded):
    encoder, stored = worded.searching(lambda searcher: searcher.opened("text")[0]), vectors(worded)
    chances = dict(
        zip(stored, text.chance_of(np.array(list(stored.values())) @ encoder.direction("a red ball")), strict=True)
    )
    hits = everything(worded)
    assert len(stored) <= worded.status().frames / 3
    assert len(hits) == len(worded.shots())
    assert hits[0].score == pytest.approx(max(chances.values()), abs=1e-4)
    assert [hit.score for hit in hits] == pytest.approx([chances[hit.frame_id] for hit in hits], abs=1e-4)


@pytest.mark.parametrize("start", [0, 0.2, 0.4, 0.6, 0.8])
def test_a_time_range_finds_shots_whose_encoded_frames_lie_outside_it(worded, start):
    hits = everything(worded, start=start, end=start + 0.2)
    assert len(hits) == 6
    assert all(start <= hit.time <= start + 0.2 for hit in hits)


def test_a_time_range_between_two_frames_takes_no_place_among_the_hits(worded, tmp_path):
    worded.run(write_video(tmp_path / "slow.mp4", shot(40, 9), rate=7))
    hits = everything(worded, start=0.25, end=0.33)
    assert [Path(hit.source).name for hit in hits] == ["slow.mp4"]
    assert worded.search(text="a red ball", k=1, min_score=0, start=0.25, end=0.33) == hits


def test_runs_and_removals_keep_the_index_current(worded, tmp_path, corpus):
    write_video(tmp_path / "new.mp4", shot(40, 30))
    write_video(tmp_path / "black.mp4", [np.zeros((96, 128, 3), np.uint8)] * 10)
    for name in ("black.mp4", "new.mp4"):
        worded.run(tmp_path / name)
    worded.remove(corpus / "clip0.mp4")
    worded.compact()
    assert {Path(hit.source).stem for hit in everything(worded)} == {"new", *(f"clip{n}" for n in range(1, 6))}
    assert worded.text_cost().frames == 0
    assert worded.verify() == []


def test_a_run_on_ray_gives_the_same_vectors(indexed, tiny, corpus, tmp_path):
    store = quick_store(tmp_path / "store", workers=2, features__text_model=str(tiny[0]))
    store.run(corpus, by="text")
    assert vectors(store) == vectors(quick_store(indexed))


def test_other_weights_are_refused_until_the_index_is_asked_for_again(worded, tmp_path, corpus):
    tiny_siglip(tmp_path / "other", seed=1)
    other, before = quick_store(worded.folder.uri, features__text_model=str(tmp_path / "other")), vectors(worded)
    for call in (lambda: other.run(corpus), lambda: everything(other)):
        with pytest.raises(UsageError, match="index --by text --set"):
            call()
    other.index("text")
    assert vectors(worded).keys() == before.keys()
    assert vectors(worded) != before
    worded.index("text", drop=True)
    assert not [path for path in worded.folder.paths() if "text" in path or "lexicon" in path]


def test_another_kind_of_model_is_refused(store, tmp_path):
    tiny_model(tmp_path / "dino")
    with pytest.raises(UsageError, match="takes a SigLIP model"):
        quick_store(store.folder.uri, features__text_model=str(tmp_path / "dino")).index("text")


def test_a_damaged_lexicon_costs_no_frame(worded):
    before, [path] = everything(worded), worded.folder.paths(text.LEXICON)
    features = sorted(worded.folder.paths("features"))
    worded.folder.write(path, b"damaged")
    worded.verify()
    worded.index()
    assert everything(worded) == before
    assert sorted(worded.folder.paths("features")) == features


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ({"text": " ?! "}, "no word"),
        ({"text": "dog " * 30}, "too long"),
        ({"text": "dog " * 10**6}, "too long"),
        ({"text": "猫"}, "letters"),
        ({"text": "dog", "rerank": True}, "leave out"),
        ({"text": "dog", "image": b""}, "one thing"),
        ({"text": "dog", "box": (0, 0, 9, 9)}, "needs the picture"),
    ],
)
def test_bad_queries_are_explained(indexed, query, words):
    with pytest.raises(UsageError, match=words):
        quick_store(indexed).search(**query)


def test_a_store_without_the_index_gives_the_command_and_its_cost(reference):
    with pytest.raises(FlobjectError, match=r"`flobject index --by text --store .*about \d+ of 36 frames"):
        reference.search(text="a dog")


def test_codes_that_are_fitted_to_foreign_queries_find_their_largest_products():
    random = np.random.default_rng(0)
    mixing, away = random.normal(size=(24, 200)), np.r_[np.ones(100), np.full(100, 0.1)]
    points = unit(random.normal(size=(4000, 24)) @ mixing + 8).astype(np.float16)
    queries = unit(random.normal(size=(350, 200)) * away)
    quantizer = codes.train(points, len(points), "compact", 0.95, queries[:300])
    index = codes._loaded(codes.encoded(quantizer.data, [(points, np.arange(len(points)))]))
    inverted = codes.faiss.extract_index_ivf(index)
    inverted.nprobe = quantizer.notes["probes"]
    found = inverted.search(codes._reduced(index, queries[300:]), quantizer.notes["rescored"])[1]
    exact = np.argsort(-queries[300:] @ points.T.astype(np.float32))[:, :10]
    assert np.mean(list(map(np.isin, exact, found))) > 0.92
    assert quantizer.notes["probes"] < quantizer.notes["lists"] / 2


def test_the_real_model_finds_a_rabbit_and_no_submarine(real_data, tmp_path):
    films = [real_data / "clips" / name for name in ("movies/bigbuckbunny.mp4", "people/carphone.mp4")]
    store = quick_store(tmp_path / "store", extract__size=256, extract__every=1)
    store.extract(films)
    store.index("text")
    asked = ["--store=store", "--text=rabbit", "--text=a man in a suit in a car", "--text=submarine"]
    answers = map(json.loads, flobject("search", *asked, "--json", cwd=tmp_path).stdout.splitlines())
    assert [[hit["source"] for hit in each["hits"]] for each in answers] == [[str(films[0])], [str(films[1])], []]
    flobject("export", "hits", *asked, "--out=hits.csv", cwd=tmp_path)
    with (tmp_path / "hits.csv").open(encoding="utf-8-sig") as file:
        assert [row["query"] for row in csv.DictReader(file)] == ["rabbit", "a man in a suit in a car"]
    flobject("export", "clips", "--store=store", "--text=a man in a suit in a car", "--out=clips", cwd=tmp_path)
    assert ["carphone" in path.name for path in (tmp_path / "clips").rglob("*.mp4")] == [True]


def test_text_over_http(indexed):
    with served(indexed) as server:
        answer = requests.get(f"{server.url}/api/search", {"text": "a red ball", "min_score": 0, "k": 100})
        refusal = requests.get(f"{server.url}/api/search", {"text": ""})
    assert [hit["frame_id"] for hit in answer.json()["hits"]] == [h.frame_id for h in everything(quick_store(indexed))]
    assert refusal.status_code == 400
