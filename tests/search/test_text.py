"""Search by words. A tiny model checks the machinery, and the real one what it finds."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import requests
import torch
import transformers

from flobject_scale.encoders import few_frames, lexicon_cache, text, text_index
from flobject_scale.encoders.description import Description, chance_of
from flobject_scale.encoders.lexicon import word_lists
from flobject_scale.encoders.models.on_cpu import CpuRuntime
from flobject_scale.encoders.models.on_gpu import GpuRuntime
from flobject_scale.encoders.models.siglip import PictureTower, TextTower
from flobject_scale.encoders.models.weights import SIGLIP, find_weights
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.progress import Progress
from flobject_scale.search.index import codes
from flobject_scale.store import tables
from flobject_scale.vision.tokens import unit
from tests.shots.test_clips import manifest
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
@pytest.mark.parametrize("size", [(320, 180), (90, 40)])
def test_both_towers_agree_with_transformers(tiny, runtime, size):
    folder, model = tiny
    picture = scenery(1, *size)
    processor = transformers.SiglipImageProcessorPil(size={"height": 64, "width": 64})
    pictures, texts = (
        tower(find_weights(str(folder), family=SIGLIP), "float32", runtime) for tower in (PictureTower, TextTower)
    )
    with torch.inference_mode():
        theirs = model(
            torch.tensor([(texts.tokens("A dog") + [1] * 64)[:64]]),
            processor(picture, return_tensors="pt").pixel_values,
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
    margins = encoder.description("a red ball").margins(np.array(list(stored.values())))
    chances = dict(zip(stored, chance_of(margins), strict=True))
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


def test_a_lexicon_is_encoded_once_and_again_if_its_cache_is_damaged(worded, tmp_path, monkeypatch):
    monkeypatch.setattr(lexicon_cache, "cache_folder", lambda: tmp_path / "cache")
    loads = []
    monkeypatch.setattr(lexicon_cache, "text_tower", lambda settings: loads.append(1) or text.text_tower(settings))
    [path] = worded.folder.paths(text.LEXICON)
    stored = tables.unpacked(worded.folder.read(path))["vectors"]

    def cached_vectors():
        return lexicon_cache.cached_lexicon(worded.settings(), Progress(quiet=True)).vectors

    cached_vectors()
    np.testing.assert_array_equal(cached_vectors(), stored)
    assert len(loads) == 1
    [cached] = tmp_path.glob("cache/**/*.npz")
    cached.write_bytes(cached.read_bytes().replace(stored[0].tobytes(), bytes(stored[0].nbytes)))
    np.testing.assert_array_equal(cached_vectors(), stored)
    assert len(loads) == 2


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ({"text": " ?! "}, "has no word"),
        ({"text": "dog " * 30}, "too long"),
        ({"text": "dog " * 10**6}, "too long"),
        ({"text": "dog", "rerank": True}, "leave out"),
        ({"text": "dog", "image": b""}, "one thing"),
        ({"text": "dog", "box": (0, 0, 9, 9)}, "needs the picture"),
    ],
)
def test_bad_queries_are_explained(indexed, query, words):
    with pytest.raises(UsageError, match=words):
        quick_store(indexed).search(**query)


def test_a_refused_text_does_not_end_its_batch(indexed):
    texts = ["a dog", "?", "dog " * 30, "猫"]
    done = flobject("search", *(f"--text={text}" for text in texts), "--store", indexed, "--json")
    answers = list(map(json.loads, done.stdout.splitlines()))
    assert done.returncode == 0
    assert [answer["query"] for answer in answers] == texts
    assert ["error" in answer for answer in answers] == [False, True, True, False]


def test_an_index_of_the_first_version_answers_until_a_run_replaces_it(store, worded, tiny, corpus, monkeypatch):
    packed = tables.packed

    def with_first_names(arrays):
        things = arrays.pop("words")[:280]
        return packed({"things": things, **arrays})

    with monkeypatch.context() as first:
        first.setattr(text.Text, "version", 1)
        first.setattr(tables, "packed", with_first_names)
        for module in (text, text_index):
            first.setattr(module, "lexicon_recipe", lambda features: features.text_weights)
        quick_store(store.folder.uri, features__text_model=str(tiny[0])).index("text")
    assert len(store.search(text="an animal", min_score=0)) == len(store.shots())
    assert store.text_cost().frames == store.status().frames
    store.run(corpus)
    assert everything(store) == everything(worded)
    assert rows(store, "features") == rows(worded, "features")
    assert len(list(store.folder.paths(text.LEXICON))) == 1


@pytest.mark.parametrize("k", [1, 3])
def test_a_hit_is_found_behind_near_misses(worded, monkeypatch, k):
    """The frames that fit the text itself best are given a rival that fits them far better."""
    encoder = worded.searching(lambda searcher: searcher.opened("text")[0])
    stored = vectors(worded)
    pictures = np.array(list(stored.values()), np.float16).astype(np.float32)
    own = encoder.description("a red ball").directions
    direction = own[0]
    is_best = pictures @ direction > np.median(pictures @ direction)
    rival = direction + np.linalg.lstsq(pictures, 30.0 * is_best)[0].astype(np.float32)
    monkeypatch.setattr(text.Text, "description", lambda *_: Description(own, own, rival[None]))
    ranking = everything(worded)
    monkeypatch.setattr("flobject_scale.search.searcher._FRAMES_PER_SHOT", 1)
    assert not is_best[list(stored).index(ranking[0].frame_id)]
    assert worded.search(text="a red ball", k=k, min_score=0) == ranking[:k]


def test_a_general_word_finds_the_best_frame_of_any_of_its_members(worded, monkeypatch):
    encoder = worded.searching(lambda searcher: searcher.opened("text")[0])
    stored = vectors(worded)
    margins = np.array(list(stored.values())) @ encoder.description("animals").directions.T
    monkeypatch.setattr("flobject_scale.search.searcher._FRAMES_PER_SHOT", 1)
    [hit] = worded.search(text="animals", k=1, min_score=0)
    assert margins.max() > margins[:, 0].max()
    assert hit.score == pytest.approx(chance_of(margins.max()), rel=0.01)


@pytest.mark.parametrize("words", ["a man riding a horse", "a plane taking off", "dogs", "a dog on a beach"])
def test_a_text_that_names_a_member_of_a_family_has_rivals(worded, words):
    encoder = worded.searching(lambda searcher: searcher.opened("text")[0])
    assert len(encoder.description(words).rivals)


def test_every_family_has_members():
    assert all(map(word_lists().covered_by, word_lists().families))


def test_a_store_without_the_index_gives_the_command_and_its_cost(reference):
    with pytest.raises(FlobjectError, match=r"`flobject index --by text --store .*about \d+ of 36 frames"):
        reference.search(text="a dog")


def test_codes_that_are_fitted_to_foreign_queries_find_their_largest_products():
    random = np.random.default_rng(0)
    mixing, away = random.normal(size=(24, 200)), np.r_[np.ones(100), np.full(100, 0.1)]
    points = unit(random.normal(size=(4000, 24)) @ mixing + 8).astype(np.float16)
    queries = unit(random.normal(size=(350, 200)) * away)
    quantizer = codes.train(points, len(points), "compact", 0.95, queries[:300])
    index = codes.loaded(codes.encoded(quantizer.data, [(points, np.arange(len(points)))]))
    inverted = codes.faiss.extract_index_ivf(index)
    inverted.nprobe = quantizer.notes["probes"]
    found = inverted.search(codes.reduced(index, queries[300:]), quantizer.notes["rescored"])[1]
    exact = np.argsort(-queries[300:] @ points.T.astype(np.float32))[:, :10]
    assert np.mean(list(map(np.isin, exact, found))) > 0.92
    assert quantizer.notes["probes"] < quantizer.notes["lists"] / 2


@pytest.fixture(scope="module")
def real(real_data, tmp_path_factory):
    """A store of four films, with the default model."""
    names = ("movies/bigbuckbunny.mp4", "people/carphone.mp4", "people/opencv-vtest.avi")
    store = quick_store(tmp_path_factory.mktemp("real"), extract__size=256, extract__every=1)
    store.extract([*(real_data / "clips" / name for name in names), real_data / "motion-masks/videos/davis-camel.mp4"])
    store.index("text")
    return store


@pytest.mark.parametrize(
    "absent", ["a giraffe", "an elephant", "a zebra", "cows", "eine Giraffe", "a zebra walking in a zoo"]
)
def test_a_near_miss_is_no_hit_but_comes_closest(real, absent):
    hits = real.search(text=absent)
    assert hits == []
    assert Path(hits.closest.source).stem == "davis-camel"
    assert hits.closest.looks_like == "camel"


@pytest.mark.parametrize(
    ("words", "film"),
    [
        ("a camel", "davis-camel"),
        ("an animal", "davis-camel"),
        ("an animal in a zoo", "davis-camel"),
        ("un chameau", "davis-camel"),
        ("person", "opencv-vtest"),
        ("people", "opencv-vtest"),
    ],
)
def test_specific_and_general_words_find_what_is_there(real, words, film):
    assert film in {Path(hit.source).stem for hit in real.search(text=words)}


def test_a_clip_is_tagged_only_with_what_surely_fits(real, tmp_path):
    real.export_clips(tmp_path, window=1, end=3, size=32, fps=1)
    tags = {(Path(row["source"]).stem, tag) for row in manifest(tmp_path) for tag in row["tags"]}
    assert {tag for film, tag in tags if film == "davis-camel"} == {"camel"}
    assert not any(film == "bigbuckbunny" for film, _ in tags)  # bear and rabbit score alike


def test_the_command_says_what_came_closest(real):
    lines = flobject("search", "--text=a giraffe", "--store", real.folder.uri).stdout.splitlines()
    assert lines[1] == "  nothing fits"
    assert re.fullmatch(r'  closest: .*davis-camel.mp4 at .*, score 0\.\d+, looks like "camel"', lines[2])


def test_the_real_model_finds_a_rabbit_and_no_submarine(real, real_data, tmp_path):
    films = [real_data / "clips" / name for name in ("movies/bigbuckbunny.mp4", "people/carphone.mp4")]
    store = f"--store={real.folder.uri}"
    asked = [store, "--text=rabbit", "--text=a man in a suit in a car", "--text=submarine"]
    answers = list(map(json.loads, flobject("search", *asked, "--json", cwd=tmp_path).stdout.splitlines()))
    assert ["closest" in answer for answer in answers] == [False, False, True]
    assert [[hit["source"] for hit in each["hits"]] for each in answers] == [[str(films[0])], [str(films[1])], []]
    flobject("export", "hits", *asked, "--out=hits.csv", cwd=tmp_path)
    with (tmp_path / "hits.csv").open(encoding="utf-8-sig") as file:
        assert [row["query"] for row in csv.DictReader(file)] == ["rabbit", "a man in a suit in a car"]
    flobject("export", "clips", store, "--text=a man in a suit in a car", "--out=clips", cwd=tmp_path)
    assert ["carphone" in path.name for path in (tmp_path / "clips").rglob("*.mp4")] == [True]


def test_text_over_http(indexed):
    with served(indexed) as server:
        answer = requests.get(f"{server.url}/api/search", {"text": "a red ball", "min_score": 0, "k": 100})
        nothing = requests.get(f"{server.url}/api/search", {"text": "a red ball", "min_score": 1}).json()
        refusal = requests.get(f"{server.url}/api/search", {"text": ""})
    assert [hit["frame_id"] for hit in answer.json()["hits"]] == [h.frame_id for h in everything(quick_store(indexed))]
    assert nothing["hits"] == []
    assert (
        nothing["closest"]["frame_id"] == quick_store(indexed).search(text="a red ball", min_score=1).closest.frame_id
    )
    assert refusal.status_code == 400
