"""Other forms of layer than one wide matrix, beside jitted float32, with weights out of cache."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxquant as jq
from measuring import call_next, copies, machine, median_seconds

PRESETS = ("w8", "w8a8", "w4", "w4a8", "nf4")


def einsum(formula: str) -> Callable[..., Any]:
    return lambda w, x: jnp.einsum(formula, x, w)


def convolve(w: Any, x: jax.Array) -> jax.Array:
    return lax.conv_general_dilated(x[None], w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))


# Each has a function, its weight's shape, and that of a row of its input.
LAYERS = {
    "512 x 512": (einsum("ti,io->to"), (512, 512), (512,)),
    "128 x 128": (einsum("ti,io->to"), (128, 128), (128,)),
    "512 x 10": (einsum("ti,io->to"), (512, 10), (512,)),
    "into 16 heads of 64": (einsum("td,hdk->thk"), (16, 1024, 64), (1024,)),
    "out of 16 heads of 64": (einsum("thk,hkd->td"), (16, 64, 1024), (16, 64)),
    "out of 16 heads of 80": (einsum("thk,hkd->td"), (16, 80, 1280), (16, 80)),
    "out of 32 heads of 32": (einsum("thk,hkd->td"), (32, 32, 1024), (32, 32)),
    "out of 64 heads of 64": (einsum("thk,hkd->td"), (64, 64, 2880), (64, 64)),
    "pointwise, 1024 x 256": (convolve, (1, 1024, 256), (1024,)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=LAYERS, metavar="NAME")
    parser.add_argument("--rows", type=int, nargs="+", default=(1, 1024))
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    normal = lambda *shape: jnp.asarray(rng.standard_normal(shape, np.float32))

    print(f"{machine()}\nTime over float32's\n")
    print(f"{'layer':22}{'rows':>6}{'ms':>8}" + "".join(f"{preset:>7}" for preset in PRESETS))
    for label in args.layers:
        layer, shape, row = LAYERS[label]
        w, lifted = normal(*shape), jax.jit(jq.lift(layer))
        variants = {"float32": (jax.jit(layer), copies(w))}
        for preset in PRESETS:
            q = jq.quantize_params(layer, w, normal(1, *row), recipe=jq.Rule("*", preset))
            variants[preset] = lifted, copies(q)
        for rows in args.rows:
            x = normal(rows, *row)
            runs = {name: functools.partial(call_next, *v, x) for name, v in variants.items()}
            seconds = median_seconds(runs, args.rounds, turn=0.005)
            cells = "".join(f"{seconds[preset] / seconds['float32']:7.2f}" for preset in PRESETS)
            print(f"{label:22}{rows:6}{1e3 * seconds['float32']:8.2f}{cells}", flush=True)


if __name__ == "__main__":
    main()
