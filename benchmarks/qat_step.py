"""A training step of a small NNX transformer under each preset's QAT, beside the float step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jaxquant as jq
from measuring import machine, median_seconds

VOCABULARY, WIDTH, DEPTH, BATCH, LENGTH = 1000, 256, 4, 8, 128


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List(nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norms[0](x))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(DEPTH)))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.embed.attend(self.blocks(self.embed(tokens)))


def training_step(model: Transformer, tokens: np.ndarray) -> Callable[[], Any]:
    graphdef, state = nnx.split((model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)))

    @jax.jit
    def step(state: Any, tokens: jax.Array) -> Any:
        model, optimizer = nnx.merge(graphdef, state)
        loss = lambda m: optax.softmax_cross_entropy_with_integer_labels(m(tokens), tokens).mean()
        optimizer.update(model, nnx.grad(loss)(model))
        return nnx.state((model, optimizer))

    return functools.partial(step, state, tokens)


def main() -> None:
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(BATCH, LENGTH), dtype=np.int32)
    models = {"float32": Transformer(nnx.Rngs(0))}
    for preset in ("w8", "w8a8", "w8a8-static"):
        models[preset] = jq.nnx.qat(models["float32"], tokens, recipe=preset)
    seconds = median_seconds({k: training_step(m, tokens) for k, m in models.items()}, 9)
    print(f"{machine()}\n{DEPTH} layers of width {WIDTH}, {BATCH} x {LENGTH} tokens\n")
    for name, spent in seconds.items():
        print(f"{name:12}{1e3 * spent:7.0f} ms {spent / seconds['float32']:6.2f}x")


if __name__ == "__main__":
    main()
