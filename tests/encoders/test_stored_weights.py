"""The store's copy of the weights, and machines that have nothing else."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from flobject_scale import open_store
from flobject_scale.cluster.pool import LocalPool
from flobject_scale.encoders import descriptors
from flobject_scale.encoders.models.weights import find_weights
from flobject_scale.errors import FlobjectError, NoWeightsError, UsageError
from flobject_scale.store import weight_files
from flobject_scale.store.folder import Folder
from flobject_scale.upkeep import node_check, opening
from tests.support.films import scenery
from tests.support.models import tiny_model, tiny_siglip
from tests.support.stores import quick_store

ALWAYS = {"backbone__in_store": "always"}


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """A machine with an empty cache and a model in a folder. Calling the fixture's value moves to one with neither."""
    monkeypatch.setattr(weight_files, "PART_BYTES", 100_000)
    tiny_model(tmp_path / "model")

    def start_afresh():
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(weight_files, "_offered", {})
        descriptors._backbone.cache_clear()
        descriptors._remembered.cache_clear()

    def move():
        shutil.move(tmp_path / "model", tmp_path / "away")
        start_afresh()

    start_afresh()
    return move


@pytest.fixture
def indexed(corpus, tmp_path):
    """Makes a store of one clip with the model."""

    def make(uri=tmp_path / "store", **settings):
        store = quick_store(uri, features__set="learned", features__model=str(tmp_path / "model"), **settings)
        store.extract(corpus / "clip0.mp4")
        store.index()
        return reopened(store)

    return make


def reopened(store, **settings):
    return open_store(store.folder.uri, workers=0, quiet=True, settings=settings)


def digests(store):
    return {file.recipe for file in store.reader.state().of_kind("weights")}


def test_a_store_on_a_disk_has_no_copy(indexed):
    assert not list(indexed().folder.paths("weights"))


def test_a_machine_with_only_the_bucket_can_search_and_add(indexed, bucket, machine, corpus):
    store = indexed(f"s3://{bucket}/store")
    hits = store.search(scenery(0))
    machine()
    assert reopened(store).search(scenery(0)) == hits
    reopened(store).extract(corpus / "clip1.mp4")
    assert store.status().videos == 2


def test_a_bucket_without_a_copy_gets_it_from_the_next_command_that_writes(indexed, bucket, corpus):
    store = indexed(f"s3://{bucket}/store", backbone__in_store="never")
    store.index()
    assert not digests(store)
    store.extract(corpus / "clip1.mp4")
    assert digests(store) == {store.settings().features.weights}


def test_the_copy_moves_with_the_store(indexed, machine, tmp_path):
    hits = indexed(**ALWAYS).search(scenery(0))
    machine()
    moved = open_store(shutil.move(tmp_path / "store", tmp_path / "moved"))
    assert moved.search(scenery(0)) == hits


def test_a_new_name_for_the_model_must_have_the_weights(indexed, tmp_path):
    store = indexed(**ALWAYS)
    with pytest.raises(UsageError, match="there is no model folder"):
        reopened(store, **{"features.model": str(tmp_path / "typo")}).index()


def test_a_copy_goes_with_its_model_or_its_index(indexed, tmp_path):
    store = indexed(**ALWAYS)
    tiny_siglip(tmp_path / "siglip")
    always = {"backbone.in_store": "always"}
    reopened(store, **always, **{"features.text_model": str(tmp_path / "siglip")}).index("text")
    assert len(digests(store)) == 2
    store.index("text", drop=True)
    assert digests(store) == {store.settings().features.weights}

    tiny_model(tmp_path / "other", seed=1)
    reopened(store, **always, **{"features.model": str(tmp_path / "other")}).vocabulary()
    assert len(digests(store)) == 2  # the old index still answers
    store.index()
    assert digests(store) == {find_weights(str(tmp_path / "other")).digest}
    assert {*store.folder.paths("weights")} == {file.path for file in store.reader.state().of_kind("weights")}


def test_a_damaged_copy_is_refused_found_and_replaced(indexed, machine, tmp_path):
    store = indexed(**ALWAYS)
    part = store.reader.state().of_kind("weights")[-1]
    store.folder.write(part.path, bytes(part.size))
    machine()
    with pytest.raises(NoWeightsError, match="is altered"):
        reopened(store).search(scenery(0))
    assert [damage.path for damage in store.verify()] == [part.path]

    shutil.move(tmp_path / "away", tmp_path / "model")
    reopened(store, **{"backbone.in_store": "always"}).index()
    machine()
    assert reopened(store).search(scenery(0))
    assert store.verify() == []


def test_a_machine_copies_each_part_once_and_again_if_its_cache_is_damaged(indexed, machine, tmp_path, monkeypatch):
    store = indexed(**ALWAYS)
    machine()
    features = reopened(store).settings().features
    fetched = []
    fetch = Folder.fetch
    monkeypatch.setattr(Folder, "fetch", lambda folder, file: fetched.append(file.path) or fetch(folder, file))
    together = threading.Barrier(4)

    def find(_):
        together.wait()
        return find_weights(features.model, features.weights)

    with ThreadPoolExecutor(4) as threads:
        [tensors] = {weights.tensors for weights in threads.map(find, range(4))}
    assert sorted(fetched) == sorted(store.folder.paths("weights"))
    tensors.write_bytes(tensors.read_bytes()[:-100] + bytes(100))
    assert find_weights(features.model, features.weights).digest == features.weights


def test_the_check_of_a_gpu_on_this_machine_copies_nothing(indexed, monkeypatch):
    store = indexed()
    make_checks = []
    monkeypatch.setattr(opening, "pool_of", lambda *arguments: make_checks.append(arguments[-1]) or LocalPool())
    monkeypatch.setattr(opening, "would_embed", lambda _: True)
    with opening.working(store.folder, {}, store.progress, workers=1, command="index"):
        make_checks[0]()()
    assert not digests(store)


def test_a_node_is_checked_once_and_needs_only_the_store(indexed, machine, tmp_path, monkeypatch):
    store = indexed()
    make_checks = []
    probes = []
    monkeypatch.setattr(opening, "pool_of", lambda *arguments: make_checks.append(arguments[-1]) or LocalPool())
    monkeypatch.setattr(node_check, "_check_store", probes.append)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with opening.working(store.folder, {}, store.progress, workers=1, address="auto", command="index"):
        check = make_checks[0]()
        machine()
        for node in ("first", "first", "second"):
            monkeypatch.setattr(node_check, "node_id", lambda node=node: node)
            check()
        assert len(probes) == 2

        shutil.rmtree(tmp_path / "cache")
        shutil.rmtree(tmp_path / "store/weights")
        monkeypatch.setattr(node_check, "node_id", lambda: "third")
        for _ in range(2):
            with pytest.raises(FlobjectError, match=r"node .* cannot be copied from the store"):
                check()
