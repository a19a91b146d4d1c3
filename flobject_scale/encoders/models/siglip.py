"""SigLIP's two towers (Zhai et al., 2023), straight from a safetensors file. Each reads only its own tensors."""

import json
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from flobject_scale.encoders.models.runtimes import Runtime, runtime_for
from flobject_scale.encoders.models.transformer import Affine, Block, Transformer, patches_in
from flobject_scale.encoders.models.weights import Tensors, Weights
from flobject_scale.encoders.prompts import BadTextError
from flobject_scale.errors import FlobjectError
from flobject_scale.media.images import resized_by_pillow
from flobject_scale.vision.tokens import unit

_HALF = np.full(3, 0.5, np.float32)  # the mean and the spread of colours
_VERSION = 1  # of `_transformer`, whose result a runtime may cache
_MOST_LETTERS = 2000


class PictureTower:
    def __init__(self, weights: Weights, precision: str = "auto", on: Callable[..., Runtime] = runtime_for) -> None:
        _, (heads, self._epsilon) = weights.family.shape(weights.config)
        with weights.blamed():
            tensors = Tensors(weights, "vision_model.")
            convolution = tensors.affine("embeddings.patch_embedding")
            self._embed, self._patch = convolution.on_pixels(_HALF, _HALF), convolution.weight.shape[-1]
            self._places = tensors["embeddings.position_embedding.weight"] + self._embed.bias
            # The pooling attention has one fixed query, so each head's scores are linear in the states.
            (query, key, self._value), (query_bias, _, value_bias) = (
                tensors[f"head.attention.in_proj_{part}"].reshape(3, heads, len(self._places.T) // heads, -1)
                for part in Affine._fields
            )
            probe = query @ tensors["head.probe"].reshape(-1, 1) + query_bias
            self._scorer = (probe * key).sum(axis=1) / probe.shape[1] ** 0.5
            merge = tensors.affine("head.attention.out_proj")
            self._merge = Affine(merge.weight, merge(value_bias.ravel()))
            self._widen = tensors.affine("head.mlp.fc1").after(tensors.affine("head.layernorm"))
            self._narrow = tensors.affine("head.mlp.fc2")
        load = partial(_transformer, weights, "vision_model.", "post_layernorm", heads, self._epsilon)
        self.runtime = on(f"siglip-pictures-{_VERSION}-{weights.digest}", load, precision)

    def vectors(self, pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return a unit vector for each picture, which is squeezed into a square as SigLIP's own processor does."""
        grid = round(len(self._places) ** 0.5)
        side = grid * self._patch
        squares = [resized_by_pillow(picture, side, side) for picture in pictures]
        step, vectors = max(self.runtime.batch_tokens // grid**2, 1), list[np.ndarray]()
        for start in range(0, len(squares), step):
            patches = patches_in(np.stack(squares[start : start + step]), self._patch)
            vectors += map(self._pooled, self.runtime(patches @ self._embed.weight.T + self._places)[0])
        return vectors

    def _pooled(self, states: np.ndarray) -> np.ndarray:
        scores = self._scorer @ states.T
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        means = shares @ states / shares.sum(axis=1, keepdims=True)
        pooled = self._merge((self._value @ means[..., None]).ravel())
        wide = self._widen((pooled - pooled.mean()) / np.sqrt(pooled.var() + self._epsilon))
        activated = wide * (1 + np.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3))) / 2
        return _finite(unit(pooled + self._narrow(activated)))


class TextTower:
    def __init__(self, weights: Weights, precision: str = "auto", on: Callable[..., Runtime] = runtime_for) -> None:
        from tokenizers import Tokenizer

        (heads, epsilon), _ = weights.family.shape(weights.config)
        with weights.blamed():
            self._tensors, (tokenizer, options) = Tensors(weights, "text_model."), weights.files
            self._tokenizer = Tokenizer.from_buffer(tokenizer.read_bytes())
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()
            self._tokenizer.encode_special_tokens = True  # "</s>" in a query is just text
            named = json.loads(options.read_bytes())
            ids = {token.content: number for number, token in self._tokenizer.get_added_tokens_decoder().items()}
            self._padding = ids[named["pad_token"]]
            self._places, self._head = (
                self._tensors["embeddings.position_embedding.weight"],
                self._tensors.affine("head"),
            )
            self.scale = float(np.exp(self._tensors["logit_scale"].item()))
        load = partial(_transformer, weights, "text_model.", "final_layer_norm", heads, epsilon)
        self.runtime = on(f"siglip-text-{_VERSION}-{weights.digest}", load, precision)

    def tokens(self, text: str) -> list[int]:
        """Return a text's tokens, and refuse one that the model cannot take in whole."""
        most = len(self._places)
        ids = self._tokenizer.encode(text.lower()).ids if len(text) <= _MOST_LETTERS else None
        if ids is None or len(ids) > most:
            raise BadTextError.too_long(text, most)
        return ids

    def vector(self, text: str) -> np.ndarray:
        """Return a text's unit vector. As in training, the padding is attended to, and the last place is read."""
        ids = self.tokens(text)
        rows = self._tensors.rows("embeddings.token_embedding.weight", [*ids, self._padding])
        embedded = rows[np.arange(len(self._places)).clip(max=len(ids))] + self._places
        return _finite(unit(self._head(self.runtime(embedded[None])[0][0, -1])))


def _transformer(weights: Weights, prefix: str, last_norm: str, heads: int, epsilon: float) -> Transformer:
    tensors = Tensors(weights, prefix)

    def block(own: str) -> Block:
        parts = (f"{own}.self_attn.{part}_proj" for part in "qkv")
        return Block(
            tensors.affine(*parts).after(tensors.affine(f"{own}.layer_norm1")),
            tensors.affine(f"{own}.self_attn.out_proj"),
            tensors.affine(f"{own}.mlp.fc1").after(tensors.affine(f"{own}.layer_norm2")),
            tensors.affine(f"{own}.mlp.fc2"),
        )

    with weights.blamed():
        depth = sum(name.startswith("encoder.") and name.endswith("layer_norm1.weight") for name in tensors)
        blocks = (block(f"encoder.layers.{number}") for number in range(depth))
        return Transformer.of(blocks, tensors.affine(last_norm), heads, epsilon, "tanh gelu")


def _finite(vector: np.ndarray) -> np.ndarray:
    if not np.isfinite(vector).all():
        raise FlobjectError("the model gives NaN; check its weights, or --set backbone.precision=float32")
    return vector
