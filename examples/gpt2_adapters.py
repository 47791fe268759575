"""Fine-tunes adapters on a frozen int8 GPT-2, beside the same adapters on the float model."""

import concurrent.futures
import multiprocessing
import pathlib
import resource
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gpt2_model as gpt2
import jaxquant as jq

RANK, STEPS, LENGTH, HELD_OUT = 8, 60, 128, 8


def next_token_loss(params: Any, tokens: jax.Array) -> jax.Array:
    logits, _ = gpt2.forward(params, tokens[:-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()


def train(loss: Callable[..., Any], params: Any, base: Any, text: np.ndarray) -> list[float]:
    """The held-out loss before and after training `params`."""
    optimizer = optax.adam(1e-3)

    def step(params: Any, state: Any, base: Any, tokens: jax.Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jq.grad(loss)(params, base, tokens), state)
        return jq.apply_updates(params, updates), state

    # Donating the parameters spares a copy of the frozen codes on every step.
    step, evaluate = jax.jit(step, donate_argnums=(0, 1)), jax.jit(loss)
    held_out = lambda params: float(np.mean([evaluate(params, base, t) for t in text[-HELD_OUT:]]))
    before, state = held_out(params), optimizer.init(jq.trainable(params))
    for tokens in text[:STEPS]:
        params, state = step(params, state, base, tokens)
    return [before, held_out(params)]


def on_int8(qparams: Any, text: np.ndarray) -> list[float]:
    params = jq.add_adapters(qparams, rank=RANK, key=jax.random.key(0), match="h/*")
    return train(
        lambda params, _, tokens: jq.lift(next_token_loss)(params, tokens), params, None, text
    )


class LowRank:
    """A float weight with an adapter, for comparison. Like ours, it never adds the two up."""

    def __init__(self, weight: jax.Array, a: jax.Array, b: jax.Array) -> None:
        self.weight, self.a, self.b = weight, a, b

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        return x @ self.weight + x @ self.a @ self.b


def on_float(base: Any, text: np.ndarray) -> list[float]:
    rng = np.random.default_rng(0)

    def adapter(w: jax.Array) -> Any:
        a = np.float32(rng.standard_normal((len(w), RANK)) / len(w) ** 0.5)
        return (jnp.asarray(a), jnp.zeros((RANK, w.shape[1]))) if w.ndim == 2 else None

    def loss(adapters: Any, base: Any, tokens: jax.Array) -> jax.Array:
        blocks = jax.tree.map(lambda w, ab: LowRank(w, *ab) if ab else w, base["h"], adapters)
        return next_token_loss({**base, "h": blocks}, tokens)

    return train(loss, jax.tree.map(adapter, base["h"]), base, text)


def save_models(folder: pathlib.Path) -> np.ndarray:
    params, tokenizer = gpt2.load()
    tokens = np.array(tokenizer.encode(gpt2.prose()).ids[: (STEPS + HELD_OUT) * LENGTH], np.int32)
    qparams = jq.quantize_params(gpt2.forward, params, tokens[:4])
    for name, tree in (("float32", params), ("int8", qparams)):
        jq.save(folder / name, tree)
    return tokens.reshape(-1, LENGTH)


def run(folder: pathlib.Path, name: str, text: np.ndarray) -> list[float]:
    params = jq.load(folder / name)
    losses = (on_int8 if name == "int8" else on_float)(params, text)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return [*losses, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)]


def in_own_process(fn: Callable[..., Any], *args: Any) -> Any:
    """A process remembers its highest memory use, so each measurement needs a new one."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = pathlib.Path(temporary)
        text = in_own_process(save_models, folder)
        print(f"Rank {RANK}, {STEPS} steps of {LENGTH} tokens; loss on {HELD_OUT * LENGTH} others")
        print(f"{'base':8}{'loss before':>13}{'loss after':>13}{'peak memory':>14}", flush=True)
        for name in ("int8", "float32"):
            before, after, peak = in_own_process(run, folder, name, text)
            print(f"{name:8}{before:13.3f}{after:13.3f}{peak:11.0f} MB", flush=True)


if __name__ == "__main__":
    main()
