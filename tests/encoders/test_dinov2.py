import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from flobject_scale.encoders.models import dinov2, runtimes
from flobject_scale.encoders.models.dinov2 import Dinov2
from flobject_scale.encoders.models.on_cpu import CpuRuntime
from flobject_scale.encoders.models.on_gpu import GpuRuntime
from flobject_scale.encoders.models.weights import find_weights
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.settings import Features
from flobject_scale.vision.tokens import unit
from tests.support.films import scenery
from tests.support.models import tiny_model


def by_transformers(model, picture):
    pixels = (picture / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    with torch.inference_mode():
        return model(torch.tensor(pixels[None]).permute(0, 3, 1, 2).float()).last_hidden_state.numpy()


def on_torch(name, load, precision):
    """The GPU's code, on the processor."""
    return GpuRuntime(load(), precision, "cpu")


def forward(model, picture):
    """The final states and the last keys, as arrays."""
    return list(map(model.runtime.to_host, model.forward(model.runtime.to_device(picture[None]))))


@pytest.mark.parametrize("runtime", [CpuRuntime, on_torch])
@pytest.mark.parametrize("options", [{}, {"use_swiglu_ffn": True}, {"registers": 4}])
def test_the_forward_pass_is_that_of_transformers(tmp_path, options, runtime):
    reference, picture = tiny_model(tmp_path, **options), scenery(0, 98, 56)
    ours = forward(Dinov2(find_weights(str(tmp_path)), "float32", runtime), picture)[0]
    np.testing.assert_allclose(ours, by_transformers(reference, picture), atol=2e-4)


@pytest.mark.parametrize(
    ("runtime", "precision", "least"),
    [
        (CpuRuntime, "float32", 0.9999),
        (CpuRuntime, "bfloat16", 0.995),
        (CpuRuntime, "int8", 0.98),
        (on_torch, "auto", 0.999),
    ],
)
def test_the_real_model_keeps_its_tokens_in_every_precision(runtime, precision, least):
    weights, picture = find_weights(Features().model), scenery(1, 112, 84)
    truth = by_transformers(transformers.AutoModel.from_pretrained(weights.tensors.parent), picture)
    ours = forward(Dinov2(weights, precision, runtime), picture)[0]
    assert np.sum(unit(ours) * unit(truth), axis=2).mean() > least


@pytest.mark.parametrize("runtime", [CpuRuntime, on_torch])
def test_the_keys_are_those_of_the_last_layer(tmp_path, runtime):
    reference, picture, seen = tiny_model(tmp_path), scenery(0, 98, 56), []
    [*_, last] = (module for name, module in reference.named_modules() if name.endswith((".key", ".k_proj")))
    last.register_forward_hook(lambda module, inputs, output: seen.append(output.numpy()))
    by_transformers(reference, picture)
    _, keys = forward(Dinov2(find_weights(str(tmp_path)), "float32", runtime), picture)
    np.testing.assert_allclose(keys, seen[0], atol=2e-4)


def test_weights_may_be_saved_in_bfloat16(tmp_path):
    reference, picture = tiny_model(tmp_path).bfloat16(), scenery(0, 98, 56)
    reference.save_pretrained(tmp_path)
    ours = Dinov2(find_weights(str(tmp_path)), "float32").forward(picture[None])[0]
    np.testing.assert_allclose(ours, by_transformers(reference.float(), picture), atol=2e-4)


@pytest.mark.parametrize("runtime", [CpuRuntime, on_torch])
def test_pictures_keep_their_shapes_and_their_order_in_a_batch(tmp_path, runtime):
    tiny_model(tmp_path)
    model = Dinov2(find_weights(str(tmp_path)), "float32", runtime)
    pictures = [scenery(seed, *size) for seed, size in enumerate([(170, 96), (96, 128), (170, 96)])]
    together = model.tokens(pictures)
    assert [tokens.grid.shape[:2] for tokens in together] == [(7, 12), (9, 7), (7, 12)]
    assert [tokens.grid.shape[:2] for tokens in model.tokens(pictures, 28)] == [(4, 7), (6, 5), (4, 7)]
    for picture, tokens in zip(pictures, together, strict=True):
        np.testing.assert_allclose(model.tokens([picture])[0].grid, tokens.grid, atol=1)


@pytest.mark.parametrize(("units", "expected"), [({"avx2"}, "float32"), ({"avx2", "avxvnni"}, "int8")])
def test_precision_follows_the_processor(monkeypatch, units, expected):
    monkeypatch.setattr(runtimes, "cpu_units", lambda: units)
    assert runtimes.best_precision() == expected


def test_a_model_is_compiled_once_and_again_if_its_cache_is_damaged(tmp_path, monkeypatch):
    tiny_model(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    loads, load = [], dinov2._transformer
    monkeypatch.setattr(dinov2, "_transformer", lambda weights: loads.append(weights) or load(weights))

    def output(_=None):
        return Dinov2(find_weights(str(tmp_path))).forward(scenery(0, 98, 56)[None])[0].tobytes()

    with ThreadPoolExecutor(4) as workers:
        [first] = set(workers.map(output, range(4)))
    assert output() == first
    assert len(loads) == 1
    [cached] = tmp_path.glob("cache/**/*.blob")
    cached.write_bytes(cached.read_bytes()[:-100] + bytes(100))
    assert output() == first
    assert len(loads) == 2


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    tiny_model(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "config.json"))
    assert Dinov2(find_weights(str(tmp_path))).tokens([scenery(0)])


def test_only_dinov2_in_safetensors_is_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "dinov2"}))
    (tmp_path / "pytorch_model.bin").write_bytes(b"a pickle")
    with pytest.raises(UsageError, match="pickled weights are never read"):
        find_weights(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(UsageError, match="is a bert model"):
        find_weights(str(tmp_path))


def test_a_model_that_cannot_work_says_so(tmp_path):
    model = tiny_model(tmp_path)
    weights = find_weights(str(tmp_path))
    with pytest.raises(UsageError, match="does not run as DINOv2"):
        Dinov2(weights._replace(config=weights.config | {"num_attention_heads": 5}))
    model.layernorm.bias.data[0] = float("nan")
    model.save_pretrained(tmp_path)
    assert find_weights(str(tmp_path)).digest != weights.digest
    with pytest.raises(FlobjectError, match="gives NaN"):
        Dinov2(find_weights(str(tmp_path))).tokens([scenery(0)])
    weights.tensors.write_bytes(weights.tensors.read_bytes()[:-100])
    with pytest.raises(UsageError, match="cut short"):
        find_weights(str(tmp_path))
