"""One quantized layer beside jitted float32, with the weights out of cache."""

import argparse
import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from measuring import LAYERS, call_next, copies, machine, median_seconds, portable_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 4096), metavar=("IN", "OUT"))
    parser.add_argument("--rows", type=int, nargs="+", default=(1, 16, 256))
    parser.add_argument("--rounds", type=int, default=41)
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
            runs = {}
            for name, portable in {"float32": False, **variants}.items():
                own = weights[name.split()[-1]]
                with portable_path() if portable else contextlib.nullcontext():
                    fn = jax.jit(jq.lift(layer)).lower(next(own), x).compile()
                runs[name] = functools.partial(call_next, fn, own, x)
            ms = {k: 1e3 * s for k, s in median_seconds(runs, args.rounds).items()}
            cells = [f"{ms[name]:.2f} ({ms['float32'] / ms[name]:.2f}x)" for name in variants]
            print(f"{label:8}{rows:5}{ms['float32']:9.2f}" + "".join(f"{c:>17}" for c in cells))


if __name__ == "__main__":
    main()
