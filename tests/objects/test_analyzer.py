import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from flobject_scale import load_model, open_store
from flobject_scale.cluster.pool import LocalPool
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.evaluation.objectness import roc_auc
from flobject_scale.objects.training import folding, plan
from flobject_scale.store import log
from flobject_scale.vision.picture import scaled
from tests.support.films import scenery, shot
from tests.support.stores import flobject, make_corpus, quick_store

UNSEEN = list(shot(50, 40))[-1]
SQUARE = np.zeros((180, 320), bool)
SQUARE[45:90, 117:162] = True


@pytest.fixture(scope="module")
def analyzer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    store = quick_store(folder / "store", extract__size=180, features__words=300, train__sweeps=30)
    store.run(make_corpus(folder / "films", range(8)))
    return store.analyzer()


def test_what_moved_in_videos_is_found_in_a_still_of_another_scene(analyzer):
    analysis = analyzer.analyze(UNSEEN)
    assert roc_auc(analysis.objectness, SQUARE) > 0.9
    x, y, width, height = analysis.objects[0].box
    assert SQUARE[y + height // 2, x + width // 2]
    assert analysis.topics.shape == (180, 320)
    assert analysis.descriptor.shape == (300 * 9,)
    np.testing.assert_array_equal(analyzer.analyze(UNSEEN).objectness, analysis.objectness)


def test_results_are_in_the_images_own_pixels(analyzer):
    large = np.pad(UNSEEN.repeat(3, 0).repeat(3, 1), ((200, 200), (0, 0), (0, 0)))
    analysis = analyzer.analyze(large)
    assert not analysis.objectness[:200].any()
    assert (analysis.topics[:200] == -1).all()
    assert roc_auc(analysis.objectness[200:-200:3, ::3], SQUARE) > 0.85


@pytest.mark.parametrize("scale", [0.05, 0.4, 1, 4.7])
def test_each_box_is_that_of_its_pixels(analyzer, scale):
    analysis = analyzer.analyze(scaled(UNSEEN, scale))
    masks = (np.uint8(analysis.instances == number) for number in range(1, analysis.instances.max() + 1))
    assert [each.box for each in analysis.objects] == list(map(cv2.boundingRect, masks))
    assert all(analyzer.model.is_object[each.topic] for each in analysis.objects)


def test_a_model_file_needs_no_store(store, tmp_path):
    for name in ("a/x.png", "b/x.png", "b/y.png"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(UNSEEN).save(tmp_path / "in" / name)
    assert flobject("export", "model", "--store", store.folder.uri, "--out", "m.npz", cwd=tmp_path).returncode == 0
    result = flobject("analyze", "in", "--model", "m.npz", "--out", "out", "--json", cwd=tmp_path)
    written = [Path(json.loads(line)["arrays"]).relative_to(tmp_path / "out") for line in result.stdout.splitlines()]
    assert list(map(str, written)) == ["a/x.png.npz", "b/x.png.npz", "y.npz"]
    np.testing.assert_allclose(
        np.load(tmp_path / "out/y.npz")["objectness"], store.analyze(UNSEEN).objectness, atol=1e-5
    )
    np.testing.assert_array_equal(np.load(tmp_path / "out/y.npz")["objects"], store.analyze(UNSEEN).instances)
    with pytest.raises(UsageError, match="not a model file"):
        load_model(tmp_path / "out/y.npz")


def test_models_keep_their_own_settings(store, corpus):
    before = store.status()
    quick_store(store.folder.uri, train__topics=3).train("lda")
    store.train("symmetric")
    store.train("lda")
    store.run(corpus)
    after = store.status()
    shapes = {name: (model["method"], model["topics"]) for name, model in after.models.items()}
    assert shapes == {"default": ("anchored", 8), "lda": ("lda", 3), "symmetric": ("symmetric", 2)}
    assert after.settings == before.settings
    assert after.models["default"] == before.models["default"]
    with pytest.raises(UsageError, match="cannot name"):
        store.train("../x")


def test_the_papers_configuration_runs(corpus, tmp_path):
    config = Path(__file__).parents[2] / "configs/paper.toml"
    store = open_store(tmp_path, config=config, settings={"extract.size": 96}, workers=0, quiet=True)
    store.run(corpus)
    assert store.analyze(UNSEEN).descriptor.shape == (3000,)
    assert store.analyzer().vocabulary.projection.shape[0] == 144


@pytest.mark.parametrize("by", ["words", "flda"])
def test_an_index_of_words_follows_its_vocabulary(store, corpus, by):
    with pytest.raises(FlobjectError, match=f"index --by {by}"):
        store.search(scenery(2), by=by)
    store.index(by)
    assert store.search(next(shot(2, 1)), by=by)[0].source.endswith("clip2.mp4")
    changed = quick_store(store.folder.uri, features__words=60)
    changed.vocabulary()
    assert changed.search(next(shot(2, 1)), by=by)[0].source.endswith("clip2.mp4")
    changed.run(corpus)
    changed.remove(corpus / "clip0.mp4")
    hits = changed.search(next(shot(2, 1)), by=by)
    assert len(hits) == 5
    assert Path(hits[0].source).name == "clip2.mp4"


def test_training_that_cannot_fit_is_refused_with_a_size_that_can(store, monkeypatch):
    monkeypatch.setattr(LocalPool, "memory", 50_000)
    with pytest.raises(FlobjectError, match=r"train\.max_pairs=14"):
        store.train("big")
    quick_store(store.folder.uri, train__max_pairs=14).train("big")
    assert store.status().models["big"]["tokens"] * 12 < 50_000


@pytest.fixture
def short_chain(monkeypatch):
    """Only sixteen pairs go through the chain."""
    monkeypatch.setattr(plan, "_LEAST_CHAIN_PAIRS", 16)
    monkeypatch.setattr(plan, "_CHAIN_PAIRS_A_COUNT", 0)


def test_pairs_beyond_the_chain_are_counted(store, short_chain):
    store.train("folded")
    whole, folded = (store.status().models[name] for name in ("default", "folded"))
    assert folded["pairs"] == whole["pairs"] + whole["held_out"]
    assert folded["tokens"] * whole["pairs"] == whole["tokens"] * folded["pairs"]


def test_folding_in_resumes_to_the_same_model_with_other_tasks(store, short_chain, monkeypatch):
    store.train("whole")
    fold = folding._fold
    folded = []

    def interrupted_once(*arguments):
        folded.append(len(arguments[-1].positions))
        if len(folded) == 3:
            raise KeyboardInterrupt
        return fold(*arguments)

    monkeypatch.setattr(folding, "_fold", interrupted_once)
    monkeypatch.setattr(folding, "_MOST_PAIRS_A_TASK", 3)
    with pytest.raises(KeyboardInterrupt):
        store.train("resumed")
    store.train("resumed")
    np.testing.assert_array_equal(
        store.analyzer("resumed").model.word_counts, store.analyzer("whole").model.word_counts
    )
    assert sum(folded) == store.status().models["whole"]["pairs"] - 16 + 3  # only the interrupted task ran twice


def test_a_model_of_the_former_default_size_is_kept(store):
    quick_store(store.folder.uri, train__max_pairs=50_000).train()
    before = log.load(store.folder).newest("models")
    unset = quick_store(store.folder.uri, train__max_pairs=None)
    unset.train()
    assert unset.status().settings["train.max_pairs"] is None
    assert log.load(store.folder).newest("models") == before
