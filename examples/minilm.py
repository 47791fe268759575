"""The sentence encoder all-MiniLM-L6-v2 in plain JAX. Nothing here knows about quantization."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pretrained import load_tokenizer, load_weights

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
HEAD_SIZE = 32
Params = dict[str, Any]


def load() -> tuple[Params, Any]:
    """The pretrained weights and the tokenizer."""
    params = load_weights(REPOSITORY)
    del params["pooler"], params["embeddings"]["position_ids"]  # Sentence embeddings use neither.
    return params, load_tokenizer(REPOSITORY)


def tokenize(tokenizer: Any, texts: list[str], length: int = 64) -> np.ndarray:
    """A row for each text, cut or filled with zeros to one length."""
    return np.array([(tokenizer.encode(text).ids + [0] * length)[:length] for text in texts])


def _norm(p: Params, x: jax.Array) -> jax.Array:
    gain, bias = (p["LayerNorm"][name][None, None] for name in ("weight", "bias"))
    return jax.nn.standardize(x, epsilon=1e-12) * gain + bias


def _linear(p: Params, x: jax.Array) -> jax.Array:
    return x @ p["weight"].T + p["bias"][None, None]


def embed(params: Params, tokens: jax.Array) -> jax.Array:
    """A unit vector for each row of tokens."""
    p, real = params["embeddings"], tokens != 0
    x = p["word_embeddings"]["weight"][tokens]
    x += p["position_embeddings"]["weight"][jnp.arange(tokens.shape[1])[None]]
    x = _norm(p, x + p["token_type_embeddings"]["weight"][None, :1])
    for _, p in sorted(params["encoder"]["layer"].items()):
        attention = p["attention"]
        q, k, v = (
            _linear(attention["self"][name], x).reshape(*tokens.shape, -1, HEAD_SIZE)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(q, k, v, mask=real[:, None, None]).reshape(x.shape)
        x = _norm(attention["output"], x + _linear(attention["output"]["dense"], mixed))
        hidden = jax.nn.gelu(_linear(p["intermediate"]["dense"], x), approximate=False)
        x = _norm(p["output"], x + _linear(p["output"]["dense"], hidden))
    pooled = x.sum(1, where=real[..., None])
    return pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True)
