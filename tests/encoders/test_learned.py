"""Learned features through the whole pipeline."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from flobject_scale import FlobjectError, load_model, open_store
from flobject_scale.cluster.pool import LocalPool
from flobject_scale.encoders import encoding
from flobject_scale.encoders.builtin import Learned
from flobject_scale.encoders.models.dinov2 import Dinov2
from flobject_scale.encoders.models.runtimes import gpu_problem
from flobject_scale.errors import UsageError
from flobject_scale.media import jpeg
from flobject_scale.vision.boxes import overlaps
from tests.support.films import scenery, write_video
from tests.support.models import tiny_model, tiny_siglip
from tests.support.stores import contents, flobject_process, make_corpus, quick_store, rows
from tests.support.streets import imported, street, write_streets


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model(folder)
    return folder


@pytest.fixture
def passes(monkeypatch):
    """The size and pixels of each picture that goes through the model."""
    seen, tokens = [], Dinov2._in_batches

    def noted(self, pictures, most_patches, results_of):
        seen.extend((most_patches, picture.tobytes()) for picture in pictures)
        return tokens(self, pictures, most_patches, results_of)

    monkeypatch.setattr(Dinov2, "_in_batches", noted)
    return seen


def of_frames(passes, store):
    """The passes of a store's own frames. Training also makes close-ups and collages."""
    stored = {jpeg.decode(frame["image"]).tobytes() for frame in rows(store)}
    return [(most_patches, pixels) for most_patches, pixels in passes if pixels in stored]


def learned(uri, model, **settings):
    return quick_store(uri, features__set="learned", features__model=str(model), **settings)


def as_it_is(store):
    return open_store(store.folder.uri, workers=0, quiet=True)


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
    store = as_it_is(store)
    store.index()
    store.train()
    assert len(of_frames(passes, store)) == 2 * len(classic["frames"])
    assert store.status().features == "learned"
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
    store = as_it_is(store)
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
    assert len(passes) == 2 * (24 + 1)

    store.remove(tmp_path / "images/1.png")
    assert sum(file.counts["rows"] for file in store.reader.state().of_kind("tokens")) == 23
    assert (store.parse(picture).classes == mask).mean() > 0.95


def modules_loaded_by(*words):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import flobject_scale.__main__"
    return set(subprocess.check_output([sys.executable, "-c", script, *words], text=True).splitlines()[-1].split())


def test_a_plain_run_is_learned_and_commands_load_only_what_they_need(corpus, tmp_path):
    script = "import sys, flobject_scale as f; s = f.open_store(sys.argv[1]); s.run(sys.argv[2]); "
    script += "print(s.status().features, *sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path, corpus / "clip0.mp4"], text=True)
    features, *modules = output.split()
    assert features == "learned"
    assert "openvino" in modules
    assert not {"torch", "openvino_telemetry", "openvino.tools.ovc", "ray", "ml_dtypes"} & {*modules}

    picture = tmp_path / "query.jpg"
    picture.write_bytes(jpeg.encode(scenery(100), 90))
    searching = modules_loaded_by("search", picture, "--store", tmp_path)
    assert "openvino" in searching
    assert not searching & {"openvino_telemetry", "openvino.tools.ovc", "torch", "ray", "numba", "scipy", "av"}
    assert not searching & {"huggingface_hub.file_download", "joblib", "flobject_scale.cli.evaluate"}
    assert not modules_loaded_by("status", "--store", tmp_path) & {"openvino", "faiss", "numba", "av", "ray"}


def test_classic_patches_are_refused_with_learned_features(tmp_path, corpus):
    store = open_store(tmp_path, settings={"features.patches": "hog"}, workers=0, quiet=True)
    with pytest.raises(UsageError, match="--features classic"):
        store.run(corpus / "clip0.mp4")


def test_only_what_is_trained_on_gets_a_fine_grid_and_only_once(tmp_path, tiny, passes):
    store = learned(tmp_path / "store", tiny)
    store.extract(make_corpus(tmp_path / "films", range(2)))
    assert {most for most, _ in passes} == {144}
    store.run(tmp_path / "films")
    words = store.reader.state().of_kind("vocabulary")
    store.run(make_corpus(tmp_path / "films", range(2, 5)))
    assert store.reader.state().of_kind("vocabulary") != words
    assert len(set(of_frames(passes, store))) == len(of_frames(passes, store))


def test_removal_takes_a_sources_tokens_and_leaves_the_others(corpus, tmp_path, tiny, passes):
    store = learned(tmp_path / "store", tiny)
    store.run(corpus)
    store.remove(corpus / "clip1.mp4")
    assert {row["content_hash"] for row in rows(store, "tokens")} == {row["content_hash"] for row in rows(store)}
    passes.clear()
    store.train()
    store.report()
    assert of_frames(passes, store) == []


def test_an_index_by_words_changes_no_model(corpus, tmp_path, tiny):
    plain, indexed = (learned(tmp_path / name, tiny) for name in ("plain", "indexed"))
    indexed.extract(corpus)
    indexed.index("words")
    for store in (plain, indexed):
        store.run(corpus)
    frame = rows(indexed)[5]
    assert indexed.search(frame["image"], by="words")[0].source == frame["source"]
    assert contents(plain)["model"] == contents(indexed)["model"]


def test_frames_that_have_not_changed_share_a_pass_however_they_are_shared_out(tmp_path, tiny, passes, monkeypatch):
    still = [scenery(0)] * 400
    moved = [np.where(np.arange(still[0].shape[1])[:, None] < 12, 255, still[0]).astype(np.uint8)] * 400
    film = write_video(tmp_path / "film.mp4", still + moved)
    vectors = []
    for size in (1, 8):
        monkeypatch.setattr(LocalPool, "size", size)
        monkeypatch.setattr(encoding, "_TASKS_A_WORKER", 1)
        passes.clear()
        store = learned(tmp_path / str(size), tiny)
        store.extract(film)
        vectors.append([row["learned"] for row in rows(store, "features")])
        assert 2 <= len(passes) <= 4
    assert len(vectors[0]) > 150
    assert vectors[0][0] != vectors[0][-1]
    assert vectors[0] == vectors[1]


def test_rows_vectors_and_model_do_not_depend_on_workers(corpus, tmp_path):
    tiny_siglip(tmp_path / "siglip")
    settings = {"features__set": "learned", "features__text_model": str(tmp_path / "siglip")}
    stores = [quick_store(tmp_path / str(workers), workers, **settings) for workers in (0, 2)]
    for store in stores:
        store.run(corpus, by="text")
    assert any(row.get("text") for row in rows(stores[1], "features"))
    assert contents(stores[0]) == contents(stores[1])


def gpu_shares(store, tiny, tmp_path, pretence=""):
    """Index on a Ray that has a logical GPU. Returns each kind of file with its writer's share, and stderr."""
    spy = """
import os, pathlib, time
from flobject_scale.upkeep import node_check
from flobject_scale.encoders.builtin import Learned
from flobject_scale.store.folder import Outbox
checked, check_gpu = pathlib.Path(os.environ["NOTES"] + ".checked"), node_check._check_gpu
node_check._check_gpu = lambda: checked.touch() or check_gpu()
def note(what):
    import ray
    if what == "tokens":  # the pool waits for no GPU, so the first stage is held until one has been checked
        while not checked.exists():
            time.sleep(0.05)
        time.sleep(1)
    with open(os.environ["NOTES"], "a") as notes:
        print(what, ray.get_runtime_context().get_assigned_resources().get("GPU", 0), file=notes)
put, encode = Outbox.put, Learned.encode
Outbox.put = lambda self, place, *more, **options: note(place.split("/")[0]) or put(self, place, *more, **options)
Learned.encode = lambda self, pictures: note("features") or encode(self, pictures)
"""
    (tmp_path / "spy.py").write_text(spy + pretence)
    (tmp_path / "sitecustomize.py").write_text("import sys\nif 'default_worker' in sys.orig_argv[1]: import spy")
    logical_gpu = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "NOTES": str(tmp_path / "notes")}
    arguments = [
        "index",
        "--by=words",
        "--store",
        store.folder.uri,
        "--features=learned",
        f"--set=features.model={tiny}",
    ]
    python_path = os.pathsep.join([str(tmp_path), *sys.path])
    result = flobject_process(*arguments, "--workers=1", env=logical_gpu | {"PYTHONPATH": python_path})
    assert result.returncode == 0, result.stderr
    notes = (tmp_path / "notes").read_text().splitlines()
    return {note for note in notes if not note.startswith("lease")}, result.stderr


def test_only_the_models_stages_take_a_share_of_a_gpu(store, tiny, tmp_path):
    pretence = "check_gpu = bool"
    shares, _ = gpu_shares(store, tiny, tmp_path, pretence)
    assert shares - {"tokens 0", "tokens 0.25"} == {"vocabulary 0", "features 0.25", "index 0"}


@pytest.mark.skipif(not gpu_problem(), reason="this machine's GPU is real")
def test_a_gpu_that_torch_cannot_use_limits_no_worker(store, tiny, tmp_path):
    shares, said = gpu_shares(store, tiny, tmp_path)
    assert shares == {"tokens 0", "vocabulary 0", "features 0", "index 0"}
    assert said.count("torch cannot use its GPU") == 1
