"""SigLIP's two towers (Zhai et al., 2023), straight from a safetensors file. Each reads only its own tensors."""

import json
from collections.abc import Sequence
from functools import partial

import numpy as np

from flobject_scale.encoders.models.runtimes import Runtime, RuntimeMaker, cpu_runtime, require_finite
from flobject_scale.encoders.models.transformer import Affine, Block, Tensor, Transformer, patches_in
from flobject_scale.encoders.models.weights import Tensors, Weights
from flobject_scale.encoders.prompts import BadTextError
from flobject_scale.vision.tokens import unit

_MEAN = _SPREAD = np.full(3, 0.5, np.float32)  # of colours from 0 to 1
_VERSION = 1  # of `_transformer`, whose result a runtime may cache
_MOST_LETTERS = 2000


class PictureTower:
    """SigLIP's image encoder, with every step on its runtime's device."""

    def __init__(self, weights: Weights, precision: str = "auto", on: RuntimeMaker = cpu_runtime) -> None:
        """Read the embeddings and the head, and have `on` make the runtime."""
        _, (heads, epsilon) = weights.family.hyperparameters(weights.config)
        load = partial(_transformer, weights, "vision_model.", "post_layernorm", heads, epsilon)
        self.runtime = on(f"siglip-pictures-{_VERSION}-{weights.digest}", load, precision)
        with weights.blamed():
            tensors = Tensors(weights, "vision_model.")
            convolution = tensors.affine("embeddings.patch_embedding")
            embedding = convolution.on_pixels(_MEAN, _SPREAD)
            self._patch_weight = self.runtime.to_device(embedding.weight)
            self._patch_side = convolution.weight.shape[-1]
            self._positions = self.runtime.to_device(tensors["embeddings.position_embedding.weight"] + embedding.bias)
            self._pool = _AttentionPooling(tensors, heads, self._positions.shape[1], epsilon, self.runtime)

    def vectors(self, pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return a (d,) unit vector for each RGB picture, after squeezing it into a square as SigLIP does."""
        runtime = self.runtime
        patches_a_side = round(len(self._positions) ** 0.5)
        side = patches_a_side * self._patch_side
        batch_size = max(runtime.batch_tokens // patches_a_side**2, 1)
        vectors = list[np.ndarray]()
        for start in range(0, len(pictures), batch_size):
            squares = runtime.resized(pictures[start : start + batch_size], side, side, lambda _: "antialiased cubic")
            patches = patches_in(squares, self._patch_side, runtime.xp)
            states, _ = runtime(patches @ self._patch_weight.T + self._positions)
            pooled = unit(self._pool(states), runtime.xp)
            require_finite(runtime, pooled)
            vectors.extend(runtime.to_host(pooled))
        return vectors


class _AttentionPooling:
    """SigLIP's pooling head: attention from one learned query to all of a picture's patches, and then an MLP."""

    def __init__(self, tensors: Tensors, heads: int, width: int, epsilon: float, runtime: Runtime) -> None:
        """Read the head's weights, fold its fixed query into them, and put them on the runtime's device."""

        def on_device(layer: Affine) -> Affine:
            return Affine(*map(runtime.to_device, layer))

        by_head = (3, heads, width // heads, -1)  # one tensor stacks the layers for queries, keys and values
        query_weight, key_weight, value_weight = tensors["head.attention.in_proj_weight"].reshape(by_head)
        query_bias, _, value_bias = tensors["head.attention.in_proj_bias"].reshape(by_head)
        # With a fixed query, each head's scores are linear in the states. The keys' bias cancels in the softmax.
        query = query_weight @ tensors["head.probe"].reshape(-1, 1) + query_bias
        self._score_weight = runtime.to_device((query * key_weight).sum(axis=1) / query.shape[1] ** 0.5)  # (heads, d)
        self._value_weight = runtime.to_device(value_weight)
        # A head's attention sums to 1, so the values' bias can move into the output layer.
        output = tensors.affine("head.attention.out_proj")
        self._output = on_device(Affine(output.weight, output(value_bias.ravel())))
        self._mlp_input = on_device(tensors.affine("head.mlp.fc1").after(tensors.affine("head.layernorm")))
        self._mlp_output = on_device(tensors.affine("head.mlp.fc2"))
        self._epsilon = epsilon
        self._xp = runtime.xp

    def __call__(self, states: Tensor) -> Tensor:
        """Pool (n, patches, d) states into (n, d) vectors."""
        xp = self._xp
        scores = self._score_weight @ states.swapaxes(1, 2)  # (n, heads, patches)
        attention = xp.exp(scores - xp.amax(scores, axis=2, keepdims=True))
        means = attention @ states / attention.sum(axis=2, keepdims=True)  # (n, heads, d)
        pooled = self._output((self._value_weight @ means[..., None]).reshape(len(states), -1))
        centred = pooled - pooled.mean(axis=1, keepdims=True)
        hidden = self._mlp_input(centred / xp.sqrt((centred * centred).mean(axis=1, keepdims=True) + self._epsilon))
        gelu = hidden * (1 + xp.tanh((2 / np.pi) ** 0.5 * (hidden + 0.044715 * hidden**3))) / 2  # its tanh form
        return pooled + self._mlp_output(gelu)


class TextTower:
    """SigLIP's text encoder, with its tokenizer. `scale` is the model's factor from cosines to logits."""

    def __init__(self, weights: Weights, precision: str = "auto", on: RuntimeMaker = cpu_runtime) -> None:
        """Load the tokenizer and the head, and have `on` make the runtime."""
        from tokenizers import Tokenizer

        (heads, epsilon), _ = weights.family.hyperparameters(weights.config)
        with weights.blamed():
            self._tensors = Tensors(weights, "text_model.")
            tokenizer_file, tokenizer_config = weights.files
            self._tokenizer = Tokenizer.from_buffer(tokenizer_file.read_bytes())
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()
            self._tokenizer.encode_special_tokens = True  # "</s>" in a query is just text
            ids = {token.content: number for number, token in self._tokenizer.get_added_tokens_decoder().items()}
            self._padding_id = ids[json.loads(tokenizer_config.read_bytes())["pad_token"]]
            self._positions = self._tensors["embeddings.position_embedding.weight"]
            self._head = self._tensors.affine("head")
            self.scale = float(np.exp(self._tensors["logit_scale"].item()))
        load = partial(_transformer, weights, "text_model.", "final_layer_norm", heads, epsilon)
        self.runtime = on(f"siglip-text-{_VERSION}-{weights.digest}", load, precision)

    def tokens(self, text: str) -> list[int]:
        """Return a text's token ids. Raises `BadTextError` if the model cannot take it in whole."""
        most_tokens = len(self._positions)
        ids = self._tokenizer.encode(text.lower()).ids if len(text) <= _MOST_LETTERS else None
        if ids is None or len(ids) > most_tokens:
            raise BadTextError.too_long(text, most_tokens)
        return ids

    def vector(self, text: str) -> np.ndarray:
        """Return a text's (d,) unit vector. As in training, padding is attended to, and the last position is read."""
        ids = self.tokens(text)
        rows = self._tensors.rows("embeddings.token_embedding.weight", [*ids, self._padding_id])
        padded = rows[np.arange(len(self._positions)).clip(max=len(ids))]  # the padding's row fills the rest
        states, _ = self.runtime(self.runtime.to_device((padded + self._positions)[None]))
        require_finite(self.runtime, states)
        return unit(self._head(self.runtime.to_host(states[0, -1])))


def _transformer(weights: Weights, prefix: str, last_norm: str, heads: int, epsilon: float) -> Transformer:
    """Read the layers of the tower whose tensors have that prefix, with their norms folded into the weights."""
    tensors = Tensors(weights, prefix)

    def block(layer: str) -> Block:
        """Read the block whose tensors' names start with `layer`."""
        qkv = (f"{layer}.self_attn.{part}_proj" for part in "qkv")
        return Block(
            tensors.affine(*qkv).after(tensors.affine(f"{layer}.layer_norm1")),
            tensors.affine(f"{layer}.self_attn.out_proj"),
            tensors.affine(f"{layer}.mlp.fc1").after(tensors.affine(f"{layer}.layer_norm2")),
            tensors.affine(f"{layer}.mlp.fc2"),
        )

    with weights.blamed():
        depth = sum(name.startswith("encoder.") and name.endswith("layer_norm1.weight") for name in tensors)
        blocks = (block(f"encoder.layers.{number}") for number in range(depth))
        return Transformer.of(blocks, tensors.affine(last_norm), heads, epsilon, "tanh gelu")
