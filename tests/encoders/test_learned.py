"""Learned features through the whole pipeline."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from flobject_scale import FlobjectError, load_model
from flobject_scale.encoders.builtin import Learned
from flobject_scale.encoders.dinov2 import Dinov2, can_use_gpu
from flobject_scale.labels.methods.boxes import overlaps
from flobject_scale.media import jpeg
from tests.support.films import scenery
from tests.support.models import tiny_model
from tests.support.stores import contents, flobject, make_corpus, quick_store, rows
from tests.support.streets import imported, street, write_streets


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model(folder)
    return folder


@pytest.fixture
def passes(monkeypatch):
    """An entry for each picture that goes through the model."""
    seen, tokens = [], Dinov2.tokens
    monkeypatch.setattr(Dinov2, "tokens", lambda self, pictures: seen.extend(pictures) or tokens(self, pictures))
    return seen


def learned(uri, model, **settings):
    return quick_store(uri, features__set="learned", features__model=str(model), **settings)


def test_a_store_changes_over_and_back_without_its_videos(tmp_path, tiny, passes, monkeypatch):
    store = quick_store(tmp_path / "store")
    store.run(make_corpus(tmp_path / "films", range(3)))
    classic = contents(store)
    shutil.rmtree(tmp_path / "films")
    with pytest.raises(FlobjectError, match="index --by learned"):
        store.search(scenery(1), by="learned")

    with monkeypatch.context() as patch:
        patch.setattr(Learned, "vectors", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            learned(store.folder.uri, tiny).index()
    assert store.search(scenery(1)) == store.search(scenery(1), by="gist")
    store.index()
    store.train()
    assert len(passes) == len(classic["frames"])
    assert store.status().features == "learned"
    assert list(store.folder.paths("tokens")) == []
    frame = classic["frames"][7]
    [default], [by_gist] = (store.search(frame["image"], k=1, by=by) for by in (None, "gist"))
    assert [default] == store.search(frame["image"], k=1, by="learned")
    assert by_gist.frame_id == frame["frame_id"]
    assert default.source == frame["source"]
    assert default.score > 0.9
    store.analyzer().save(tmp_path / "model.npz")
    analyses = [analyzer.analyze(scenery(1)) for analyzer in (store, load_model(tmp_path / "model.npz"))]
    np.testing.assert_array_equal(*(analysis.objectness for analysis in analyses))

    both = set(store.reader.catalogue().files())
    for features in ("classic", "learned"):
        changed = quick_store(store.folder.uri, features__set=features)
        changed.index()
        changed.train()
        assert store.analyzer().settings.features.set == features
        assert set(store.reader.catalogue().files()) == both


def test_other_weights_are_refused_and_the_same_ones_may_move(store, tiny, tmp_path):
    learned(store.folder.uri, tiny).index()
    tiny_model(tmp_path / "other", seed=1)
    other, moved = (learned(store.folder.uri, f) for f in (tmp_path / "other", shutil.copytree(tiny, tmp_path / "m")))
    for call in (other.index, lambda: other.search(scenery(1))):
        with pytest.raises(FlobjectError, match="is not the model that these features were made with"):
            call()
    assert moved.search(scenery(1)) == store.search(scenery(1))
    store.train()
    moved.index()
    assert store.analyzer().settings.features.model == str(tmp_path / "m")
    before = [row["learned"] for row in rows(store, "features") if "learned" in row]
    other.vocabulary()
    other.index()
    after = [row["learned"] for row in rows(store, "features") if "learned" in row]
    assert store.status().unindexed == 0
    assert len(after) == len(before)
    assert after != before


def test_labels_on_the_real_model(tmp_path, passes):
    store = quick_store(tmp_path / "store", features__set="learned")
    imported(store, write_streets(tmp_path))
    picture, mask, box = street(50)
    assert (store.parse(picture).classes == mask).mean() > 0.95
    best = store.detect(picture, labels="car")[0]
    assert overlaps(np.array([best.box]), np.array([box])) > 0.5
    assert best.score > 0.3
    assert len(passes) == 24 + 1

    store.remove(tmp_path / "images/1.png")
    assert sum(file.counts["rows"] for file in store.reader.state().of_kind("tokens")) == 23
    assert (store.parse(picture).classes == mask).mean() > 0.95


def test_the_classic_path_never_imports_torch_and_the_extra_is_named(corpus, tmp_path):
    without_torch = "import sys; sys.modules['torch'] = None; from flobject_scale.cli import main; main()"

    def run(*arguments):
        command = [sys.executable, "-c", without_torch, *arguments, "--store", tmp_path / "store"]
        return subprocess.run(command, capture_output=True, text=True)

    (tmp_path / "q.jpg").write_bytes(jpeg.encode(scenery(0), 90))
    assert run("run", corpus / "clip0.mp4", "--workers=0", "--set=features.words=20").returncode == 0
    assert run("analyze", tmp_path / "q.jpg", "--out", tmp_path / "out").returncode == 0
    refused = run("index", "--features=learned")
    assert refused.returncode == 1
    assert refused.stderr.count("\n") == 1
    assert 'pip install ".[learned]"' in refused.stderr
    assert json.loads(flobject("status", "--store", tmp_path / "store", "--json").stdout)["features"] == "classic"


def gpu_shares(store, tiny, tmp_path, pretence=""):
    """Index on a Ray that has a logical GPU. Returns each kind of file with its writer's share, and stderr."""
    spy = """
import os
from flobject_scale.encoders.builtin import Learned
from flobject_scale.store.folder import Outbox
def note(what):
    import ray
    with open(os.environ["NOTES"], "a") as notes:
        print(what, ray.get_runtime_context().get_assigned_resources().get("GPU", 0), file=notes)
put, encode = Outbox.put, Learned.encode
Outbox.put = lambda self, place, *more, **options: note(place.split("/")[0]) or put(self, place, *more, **options)
Learned.encode = lambda self, pictures: note("features") or encode(self, pictures)
"""
    (tmp_path / "spy.py").write_text(spy + pretence)
    (tmp_path / "sitecustomize.py").write_text("import sys\nif 'default_worker' in sys.orig_argv[1]: import spy")
    logical_gpu = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "NOTES": str(tmp_path / "notes")}
    arguments = ["index", "--store", store.folder.uri, "--features=learned", f"--set=features.model={tiny}"]
    result = flobject(*arguments, "--workers=1", env=logical_gpu | {"PYTHONPATH": os.fspath(tmp_path)})
    assert result.returncode == 0, result.stderr
    notes = (tmp_path / "notes").read_text().splitlines()
    return {note for note in notes if not note.startswith("lease")}, result.stderr


def test_only_the_models_stages_take_a_share_of_a_gpu(store, tiny, tmp_path):
    pretence = "from flobject_scale.upkeep import node_check; node_check._check_gpu = bool"
    shares, _ = gpu_shares(store, tiny, tmp_path, pretence)
    assert shares == {"tokens 0.25", "vocabulary 0", "features 0.25", "index 0"}


@pytest.mark.skipif(can_use_gpu(), reason="this machine's GPU is real")
def test_a_gpu_that_torch_cannot_use_limits_no_worker(store, tiny, tmp_path):
    shares, said = gpu_shares(store, tiny, tmp_path)
    assert shares == {"tokens 0", "vocabulary 0", "features 0", "index 0"}
    assert said.count("torch cannot use its GPU") == 1
