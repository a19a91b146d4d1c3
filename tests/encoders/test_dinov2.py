import json

import numpy as np
import pytest
import torch
import transformers

from flobject_scale.encoders.dinov2 import Dinov2, best_precision
from flobject_scale.encoders.weights import find_weights
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.settings import Features
from flobject_scale.vision.tokens import unit
from tests.support.films import scenery
from tests.support.models import tiny_model


def by_transformers(model, picture):
    pixels = (picture / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    with torch.inference_mode():
        return model(torch.tensor(pixels[None]).permute(0, 3, 1, 2).float()).last_hidden_state.numpy()


@pytest.mark.parametrize("options", [{}, {"use_swiglu_ffn": True}, {"registers": 4}])
def test_the_forward_pass_is_that_of_transformers(tmp_path, options):
    reference, picture = tiny_model(tmp_path, **options), scenery(0, 98, 56)
    ours = Dinov2(find_weights(str(tmp_path)), "float32").forward(picture[None])
    np.testing.assert_allclose(ours, by_transformers(reference, picture), atol=2e-4)


def test_the_real_model_keeps_its_tokens_in_every_precision():
    weights, picture = find_weights(Features().model), scenery(1, 70, 56)
    truth = unit(by_transformers(transformers.AutoModel.from_pretrained(weights.tensors.parent), picture)[0, 1:])
    for precision, least in (("float32", 0.9995), ("float16", 0.999), ("bfloat16", 0.99)):
        [tokens] = Dinov2(weights, precision).tokens([picture])
        assert tokens.grid.shape == (4, 5, 384)
        assert np.sum(tokens.patches().reshape(truth.shape) * truth, axis=1).min() > least


def test_pictures_keep_their_shapes_and_their_order_in_a_batch(tmp_path):
    tiny_model(tmp_path)
    model = Dinov2(find_weights(str(tmp_path)), "float32")
    pictures = [scenery(seed, *size) for seed, size in enumerate([(170, 96), (96, 128), (170, 96)])]
    together = model.tokens(pictures)
    assert [tokens.grid.shape[:2] for tokens in together] == [(7, 12), (9, 7), (7, 12)]
    for picture, tokens in zip(pictures, together, strict=True):
        np.testing.assert_allclose(model.tokens([picture])[0].grid, tokens.grid, atol=1)


@pytest.mark.parametrize(("units", "expected"), [({"avx2": True}, "float32"), ({"avx512_bf16": True}, "bfloat16")])
def test_precision_follows_the_hardware(monkeypatch, units, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: units)
    assert best_precision(torch.device("cpu")) == expected
    assert best_precision(torch.device("cuda")) == "float16"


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
        Dinov2(weights).tokens([scenery(0)])
    weights.tensors.write_bytes(weights.tensors.read_bytes()[:-100])
    with pytest.raises(UsageError, match="cut short"):
        find_weights(str(tmp_path))
