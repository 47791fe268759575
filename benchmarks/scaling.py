"""Time and memory at one and ten times the weights, as separate layers and as a scanned stack."""

import multiprocessing
import pathlib
import re
import time
from typing import Any

import jax
import jax.numpy as jnp

import jaxquant as jq
from measuring import machine, median_seconds

WIDTH, LAYERS = 2048, 12


def unrolled(weights: Any, x: jax.Array) -> jax.Array:
    for w in weights:
        x = jnp.tanh(x @ w)
    return x


def scanned(weights: Any, x: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]


def megabytes(field: str) -> float:
    return (
        int(re.findall(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[0])
        / 1e3
    )


def measure(fn: Any, layers: int, recipe: str) -> str:
    shape, x = (WIDTH, WIDTH), jnp.ones((1, WIDTH))
    filled = jax.jit(
        lambda shape, n: jnp.sin(n + jax.lax.broadcasted_iota("f4", shape, len(shape) - 2)),
        static_argnums=0,
    )
    stacked = fn is scanned
    params = filled((layers, *shape), 0) if stacked else [filled(shape, i) for i in range(layers)]
    # A small model first, so that the compiler's own memory is not counted.
    jq.quantize_params(unrolled, [filled((WIDTH, 8), 0)], x, recipe=recipe)
    jax.block_until_ready(params)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = megabytes("VmRSS"), time.perf_counter()
    qparams = jax.block_until_ready(jq.quantize_params(fn, params, x, recipe=recipe))
    seconds, peak = time.perf_counter() - start, megabytes("VmHWM") - before
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(qparams)) / 1e6
    run = jax.jit(jq.lift(fn))
    step = median_seconds({"": lambda: run(qparams, x)}, 21)[""]
    return f"{seconds:13.1f}{size:12.0f}{peak - size:12.0f}{1e3 * step / layers:18.3f}"


def main() -> None:
    print(f"{machine()}\nLayers of {WIDTH} x {WIDTH}, {4 * WIDTH**2 / 1e6:.0f} MB each as floats\n")
    print(f"{'':21}quantizing, s  result, MB  beyond, MB  a layer's run, ms")
    # A process each, since freed memory is not always given back. It reads Linux's /proc.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for recipe in ("w8", "w4a8"):
            for fn in (unrolled, scanned):
                for layers in (LAYERS, 10 * LAYERS):
                    row = pool.apply(measure, (fn, layers, recipe))
                    print(f"{recipe:5}{fn.__name__:9}{layers:4}   {row}", flush=True)


if __name__ == "__main__":
    main()
