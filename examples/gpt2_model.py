"""GPT-2 in plain JAX. Nothing here knows about quantization."""

import pydoc_data.topics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pretrained import load_tokenizer, load_weights

REPOSITORY = "openai-community/gpt2"
HEAD_SIZE = 64
CONTEXT = 1024
Params = dict[str, Any]
Cache = list[tuple[jax.Array, jax.Array]]


def load() -> tuple[Params, Any]:
    """The pretrained weights and the tokenizer."""
    params = load_weights(REPOSITORY)
    for block in params["h"].values():
        del block["attn"]["bias"]  # A causal mask, not a weight.
    return params, load_tokenizer(REPOSITORY)


def prose() -> str:
    """English that ships with Python: the language reference, less its code and tables."""
    paragraphs = "\n\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
    running = [p for p in paragraphs.split("\n\n") if p[:1].isalpha() and p.endswith(".")]
    return "\n\n".join(dict.fromkeys(" ".join(p.split()) for p in running))


def _norm(p: Params, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5) * p["weight"][None] + p["bias"][None]


def _linear(p: Params, x: jax.Array) -> jax.Array:
    return x @ p["weight"] + p["bias"][None]


def forward(
    params: Params, tokens: jax.Array, cache: Cache | None = None, start: Any = 0
) -> tuple[jax.Array, Cache]:
    """Logits for a sequence of tokens that begins at `start`, and the updated KV cache."""
    positions = start + jnp.arange(len(tokens))
    x = params["wte"]["weight"][tokens] + params["wpe"]["weight"][positions]
    updated = []
    for layer in range(len(params["h"])):
        p = params["h"][str(layer)]
        qkv = _linear(p["attn"]["c_attn"], _norm(p["ln_1"], x))
        q, k, v = qkv.reshape(len(x), 3, -1, HEAD_SIZE).transpose(1, 2, 0, 3)
        if cache is not None:
            k = jax.lax.dynamic_update_slice_in_dim(cache[layer][0], k, start, axis=1)
            v = jax.lax.dynamic_update_slice_in_dim(cache[layer][1], v, start, axis=1)
            updated.append((k, v))
        scores = jnp.einsum("htd,hsd->hts", q, k) / HEAD_SIZE**0.5
        visible = jnp.arange(k.shape[1])[None, None] <= positions[None, :, None]
        mixed = jnp.einsum("hts,hsd->thd", jax.nn.softmax(jnp.where(visible, scores, -1e30)), v)
        x += _linear(p["attn"]["c_proj"], mixed.reshape(x.shape))
        hidden = jax.nn.gelu(_linear(p["mlp"]["c_fc"], _norm(p["ln_2"], x)))
        x += _linear(p["mlp"]["c_proj"], hidden)
    return jnp.einsum("td,vd->tv", _norm(params["ln_f"], x), params["wte"]["weight"]), updated


def empty_cache(params: Params, length: int) -> Cache:
    shape = (params["wte"]["weight"].shape[1] // HEAD_SIZE, length, HEAD_SIZE)
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in params["h"]]


def generator(model: Callable[..., Any], count: int) -> Callable[..., jax.Array]:
    """A compiled `generate(params, prompt, key)` that samples `count` tokens, one at a time."""

    @jax.jit
    def generate(params: Params, prompt: jax.Array, key: jax.Array) -> jax.Array:
        def step(state: Any, position: jax.Array) -> tuple[Any, jax.Array]:
            logits, cache = state
            best, candidates = jax.lax.top_k(logits, 40)
            token = candidates[
                jax.random.categorical(jax.random.fold_in(key, position), best / 0.7)
            ]
            logits, cache = model(params, token[None], cache, position)
            return (logits[-1], cache), token

        logits, cache = model(params, prompt, empty_cache(params, len(prompt) + count))
        return jax.lax.scan(step, (logits[-1], cache), len(prompt) + jnp.arange(count))[1]

    return generate


def mean_kl(reference: Callable[..., Any], model: Callable[..., Any], tokens: list[int]) -> float:
    """The mean KL divergence in nats between two functions from tokens to logits."""

    @jax.jit
    def total(p: jax.Array, q: jax.Array) -> jax.Array:
        p, q = jax.nn.log_softmax(p), jax.nn.log_softmax(q)
        return (jnp.exp(p) * (p - q)).sum(-1).sum()

    windows = [np.array(tokens[i : i + CONTEXT]) for i in range(0, len(tokens), CONTEXT)]
    return sum(float(total(reference(w), model(w))) for w in windows) / len(tokens)
