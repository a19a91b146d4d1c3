"""The GPU's code, on torch's CPU device, and who may use it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from flobject_scale.cluster.gpu_access import allowing_gpu
from flobject_scale.encoders import batches
from flobject_scale.encoders.models import runtimes
from flobject_scale.encoders.models.dinov2 import Dinov2
from flobject_scale.encoders.models.on_gpu import GpuRuntime, trial_error
from flobject_scale.encoders.models.resampling import resampled
from flobject_scale.encoders.models.siglip import PictureTower
from flobject_scale.encoders.models.weights import SIGLIP, find_weights
from flobject_scale.store import tables
from flobject_scale.store.folder import Outbox
from tests.support.films import scenery
from tests.support.models import tiny_model, tiny_siglip
from tests.support.stores import quick_store, shards

PICTURES = [scenery(seed, *size) for seed, size in enumerate([(170, 96)] * 3 + [(96, 128), (171, 96), (171, 96)])]


class Watched(GpuRuntime):
    """Notes what goes to the device, and what comes back."""

    def __init__(self, name, load, precision):
        super().__init__(load(), precision, "cpu")
        self.sent = []
        self.received = []

    def to_device(self, array):
        self.sent.append(array)
        return super().to_device(array)

    def to_host(self, tensor):
        self.received.append(super().to_host(tensor))
        return self.received[-1]


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dinov2")
    tiny_model(folder)
    return find_weights(str(folder))


@pytest.fixture
def gpus(monkeypatch):
    """The machine seems to have a GPU. The list has each runtime that is made for it."""
    made = []
    monkeypatch.setattr(runtimes, "gpu_problem", lambda: "")
    monkeypatch.setattr(runtimes, "gpu_runtime", lambda *arguments: made.append(Watched(*arguments)) or made[-1])
    return made


@pytest.mark.parametrize("kind", ["area", "cubic", "antialiased cubic"])
@pytest.mark.parametrize("size", [(98, 56), (168, 98), (64, 140), (170, 96)])
def test_the_device_resizes_as_the_libraries_do(kind, size):
    noise = np.random.default_rng(0).integers(0, 256, (2, 96, 170, 3), np.uint8)
    pictures = [*noise, *PICTURES]
    ours = GpuRuntime(None, "auto", "cpu").resized(pictures, *size, lambda _: kind).numpy()
    difference = np.abs(ours.astype(int) - [resampled(picture, *size, kind) for picture in pictures])
    assert difference.max() <= 2
    assert difference.mean() < 0.1


def test_tokens_and_scenes_are_the_cpus(dinov2):
    on_cpu = Dinov2(dinov2, "float32")
    on_device = Dinov2(dinov2, "float32", Watched)
    expected = on_cpu.tokens(PICTURES, 28)
    for ours, theirs in zip(on_device.tokens(PICTURES, 28), expected, strict=True):
        for our_part, their_part in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(our_part, their_part, atol=1)
    scenes = [tokens.scene() for tokens in expected]
    np.testing.assert_array_equal(on_cpu.scenes(PICTURES, 28), scenes)
    np.testing.assert_allclose(on_device.scenes(PICTURES, 28), scenes, atol=0.01)


def test_a_batch_of_siglips_vectors_is_the_cpus(tmp_path):
    tiny_siglip(tmp_path)
    weights = find_weights(str(tmp_path), family=SIGLIP)
    ours = PictureTower(weights, "float32", Watched).vectors(PICTURES)
    np.testing.assert_allclose(ours, PictureTower(weights, "float32").vectors(PICTURES), atol=1e-3)


def test_only_bytes_go_in_and_scene_vectors_come_out(dinov2):
    model = Dinov2(dinov2, "auto", Watched)
    model.scenes(PICTURES[:3], 28)  # weights and matrices go once
    model.runtime.sent.clear()
    model.runtime.received.clear()
    scenes = model.scenes(PICTURES[:3], 28)
    assert [(array.dtype, array.shape) for array in model.runtime.sent] == [(np.uint8, (3, 96, 170, 3))]
    assert sum(array.size for array in model.runtime.received) == np.size(scenes) + 1  # and whether all are finite


def test_the_check_passes_a_device_that_computes():
    assert trial_error("cpu") == ""


def test_the_check_fails_a_device_that_has_no_kernels(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for it")

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", no_kernel)
    assert trial_error("cpu") == "CUDA error: no kernel image is available for execution on the device"


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU is real")
def test_the_check_fails_where_there_is_no_gpu():
    assert trial_error()


def test_a_batch_stage_uses_the_gpu_and_a_query_does_not(store, dinov2, gpus):
    store = quick_store(store.folder.uri, features__set="learned", features__model=dinov2.model)
    store.index()
    [runtime] = gpus
    assert runtime.received
    runtime.received.clear()
    assert store.search(scenery(1), rerank=True)
    assert not runtime.received


def test_no_share_keeps_this_process_off_the_gpu(store, dinov2, gpus):
    quick_store(store.folder.uri, features__set="learned", features__model=dinov2.model, cluster__gpu_share=0).index()
    assert not gpus


def test_a_query_beside_a_batch_stage_stays_on_the_cpu(gpus):
    with allowing_gpu(), ThreadPoolExecutor(1) as server:
        assert runtimes.uses_gpu()
        assert not server.submit(runtimes.uses_gpu).result()


def test_several_readers_give_the_batches_in_order(store, monkeypatch):
    [shard, *_] = shards(store)
    count = 10 * tables.ROW_GROUP
    frames = tables.read_columns(store.folder, shard.file, ["shot_start", "content_hash", "image"]).take([0] * count)
    frames = frames.append_column("frame_id", [list(map(str, range(count)))])
    shard = shard.model_copy(update={"file": Outbox(store.folder, 0).put("frames", "parquet", tables.encoded(frames))})
    rows = [1, 2, *range(2 * tables.ROW_GROUP + 5, count, 7)]
    monkeypatch.setattr(batches, "uses_gpu", lambda: True)
    read = batches.stored_batches(store.folder, shard, rows)
    assert [int(frame_id) for batch in read for frame_id in batch.frame_ids] == rows
