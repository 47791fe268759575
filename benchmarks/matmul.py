"""One quantized layer beside jitted float32, with the weights out of cache."""

import argparse
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from measuring import machine, median_seconds, portable_path

# The second is an einsum because, written x @ w.T, float32 would pay for a copy at one row.
LAYERS = {"(in,out)": lambda w, x: x @ w, "(out,in)": lambda w, x: jnp.einsum("mk,nk->mn", x, w)}
# Each variant goes round this many bytes of weights, which is more than a cache holds.
WORKING_SET = 256 << 20


def copies(weight: Any) -> list[Any]:
    return [jax.tree.map(jnp.copy, weight) for _ in range(max(WORKING_SET // weight.nbytes, 2))]


def call_each(fn: Callable[..., jax.Array], weights: list[Any], x: jax.Array) -> None:
    for weight in weights:
        fn(weight, x).block_until_ready()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 4096), metavar=("IN", "OUT"))
    parser.add_argument("--rows", type=int, nargs="+", default=(1, 16, 256))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    variants = {"w8": False, "w8a8": False, "portable w8": True, "portable w8a8": True}

    print(f"{machine()}\n{args.shape[0]} x {args.shape[1]}: milliseconds (speed over float32)\n")
    print(f"{'weight':8}{'rows':>5}{'float32':>9}" + "".join(f"{name:>17}" for name in variants))
    for label, layer in LAYERS.items():
        w = jnp.asarray(rng.standard_normal(args.shape, np.float32))
        w = w.T if label == "(out,in)" else w
        weights = {"float32": copies(w)}
        for preset in ("w8", "w8a8"):
            example = jnp.ones((1, args.shape[0]))
            weights[preset] = copies(jq.quantize_params(layer, w, example, recipe=preset))
        for rows in args.rows:
            x = jnp.asarray(rng.standard_normal((rows, args.shape[0]), np.float32))
            runs, counts = {}, {}
            for name, portable in {"float32": False, **variants}.items():
                own = weights[name.split()[-1]]
                with portable_path() if portable else contextlib.nullcontext():
                    fn = jax.jit(jq.lift(layer)).lower(own[0], x).compile()
                runs[name], counts[name] = functools.partial(call_each, fn, own, x), len(own)
            ms = {k: 1e3 * s / counts[k] for k, s in median_seconds(runs, args.rounds).items()}
            cells = [f"{ms[name]:.2f} ({ms['float32'] / ms[name]:.2f}x)" for name in variants]
            print(f"{label:8}{rows:5}{ms['float32']:9.2f}" + "".join(f"{c:>17}" for c in cells))


if __name__ == "__main__":
    main()
