"""Reordering a search's hits by alignment."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

from flobject_scale.alignment.likeness import WeightedTokens, likeness
from flobject_scale.alignment.matcher import Matcher
from flobject_scale.alignment.salience import salience
from flobject_scale.encoders.descriptors import tokens_of
from flobject_scale.media import jpeg
from flobject_scale.progress import Progress
from flobject_scale.search import frame_tokens
from flobject_scale.search.reranking import expanded_cosines
from flobject_scale.search.searcher import Searcher
from flobject_scale.settings import Settings
from flobject_scale.vision.picture import resized
from flobject_scale.vision.tokens import unit
from tests.support.films import scenery
from tests.support.stores import quick_store, rows


@pytest.fixture(scope="module")
def stills(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stills")
    for seed in range(4):
        Image.fromarray(scenery(seed)).save(folder / f"{seed}.png")
    return folder


@pytest.fixture(scope="module")
def learned(stills, tmp_path_factory):
    store = quick_store(tmp_path_factory.mktemp("learned"), features__set="learned")
    store.extract(stills)
    store.index()
    store.index("gist")
    return store


def weighted(picture, store):
    return WeightedTokens.of(tokens_of(picture, Settings(), 144), store.settings().features.weights)


def scores(store, query, **options):
    return {Path(hit.source).name: hit.score for hit in store.search(query, rerank=True, **options)}


def test_a_plain_picture_does_not_win_the_rerank():
    query = scenery(1)
    plain = np.broadcast_to(np.linspace(100, 140, 180, dtype=np.uint8)[:, None, None], query.shape).copy()
    same, moved, other, flat = (
        Matcher(query).match(each).score for each in (query, np.roll(query, 50, 1), scenery(2), plain)
    )
    assert same == 1 > moved > other > flat


@pytest.mark.parametrize("options", [{"rerank": True}, {"by": "sift-pyramid"}])
def test_other_orders_find_the_right_clip(store, options):
    store.index(options.get("by", "gist"))
    hits = store.search(scenery(4)[:, 100:] if "rerank" in options else scenery(4), k=3, **options)
    assert Path(hits[0].source).name == "clip4.mp4"
    assert 1 >= hits[0].score > hits[1].score >= hits[2].score


def test_a_stored_frame_scores_one(learned):
    frame = jpeg.decode(rows(learned)[0]["image"])
    assert learned.search(frame, rerank=True)[0].score == pytest.approx(1, abs=1e-4)


def test_tokens_find_the_picture_that_a_portrait_crop_is_from(learned):
    found = scores(learned, scenery(2)[:, 150:300])
    assert max(found, key=found.get) == "2.png"


def test_a_crop_that_leaves_out_the_main_object_scores_as_a_crop(tmp_path):
    temple = load_sample_image("china.jpg")[:, :400]
    Image.fromarray(temple).save(tmp_path / "temple.png")
    store = quick_store(tmp_path / "store", features__set="learned")
    store.extract(tmp_path / "temple.png")
    store.index()
    assert scores(store, temple[:130])["temple.png"] > 0.6


def test_a_learned_store_reranks_every_index_by_tokens(learned):
    assert scores(learned, scenery(9), by="gist") == scores(learned, scenery(9))


def test_a_classic_store_reranks_its_learned_index_by_tokens(learned, stills, tmp_path):
    classic = quick_store(tmp_path / "store")
    classic.extract(stills)
    classic.index("learned")
    assert scores(classic, scenery(9), by="learned") == scores(learned, scenery(9))


def test_scores_do_not_depend_on_remembered_tokens(learned):
    frame_tokens._recent.clear()
    assert scores(learned, scenery(9)) == scores(learned, scenery(9))


@pytest.mark.parametrize(("sources", "gap", "pair_wins"), [("abc", 0.3, True), ("abb", 0.3, False), ("abc", 0, False)])
def test_like_hits_raise_each_other_unless_they_are_copies_or_share_a_source(sources, gap, pair_wins):
    hits = unit(np.array([[1.1, -1, 0], [1, 1, gap], [1, 1, -gap]]))
    query = np.array([1.0, 0, 0])
    nearest, of_pair, _ = expanded_cosines(query, hits, hits @ query, np.array([*sources]))
    assert (of_pair > nearest) == pair_wins


def test_an_unrelated_source_does_not_lower_a_good_hit():
    hits = unit(np.array([[1, 0.5, 0], [0.1, 0, 1]]))
    query = np.array([1.0, 0, 0])
    good, _ = expanded_cosines(query, hits, hits @ query, np.array(["a", "b"]))
    assert good == pytest.approx(hits[0] @ query, abs=0.01)


def test_a_filter_that_leaves_no_hit_leaves_nothing_to_rerank(learned):
    searcher = learned.reader.consistently(lambda catalogue: Searcher(catalogue, {}, Progress(quiet=True)))
    assert searcher.reranked(scenery(9), []) == []


def test_min_score_applies_to_the_new_scores(learned):
    best, second, *_ = scores(learned, scenery(9)).values()
    assert list(scores(learned, scenery(9), min_score=second).values()) == [best, second]


@pytest.mark.parametrize("shape", [(8, 900), (900, 8), (9, 9)])
def test_a_sliver_of_a_query_gets_scores(learned, shape):
    query = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    assert [0 <= score < 0.9 for score in scores(learned, query).values()] == [True] * 4


def test_alignment_makes_up_for_a_shift(learned):
    world = scenery(1, 480, 180)
    first, second = weighted(world[:, :320], learned), weighted(world[:, 80:400], learned)
    assert likeness(first, second).mutual > likeness(first, second, aligned=False).mutual + 0.02


def test_an_object_counts_more_than_its_surroundings(learned):
    picture = load_sample_image("flower.jpg")[:, 150:]  # an orange flower, to the left of the middle
    tokens = tokens_of(picture, Settings(), 144)
    is_flower = resized(picture, *tokens.grid.shape[1::-1])[..., 0] > 128
    with_head, without = (salience(tokens, digest) for digest in (learned.settings().features.weights, "another"))
    assert with_head[is_flower].sum() > without[is_flower].sum() + 0.1
