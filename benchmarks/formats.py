"""Every format on the portable path, beside jitted float32, with the weights out of cache."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from measuring import LAYERS, call_next, copies, machine, median_seconds, portable_path

GROUPS = {"group_size": 32, "scale_dtype": "bfloat16"}
FORMATS = {
    "int8": {},
    "int4": {"symmetric": False, **GROUPS},
    "uint4": {"symmetric": False, **GROUPS},
    "int2": GROUPS,
    "nf4": {"group_size": 64, "scale_dtype": "bfloat16"},
    "float4_e2m1fn": {"group_size": 32, "scale_dtype": "float8_e8m0fnu"},
    "float8_e4m3fn": {},
    "float8_e5m2": {},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096, help="the side of the square weight")
    parser.add_argument("--rows", type=int, nargs="+", default=(1, 16, 256))
    parser.add_argument("--rounds", type=int, default=101)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    w = jnp.asarray(rng.standard_normal((args.size, args.size), np.float32))

    with portable_path():
        print(f"{machine()}\nTime over float32's (temporaries, as a share of the float weight)\n")
        print(f"{'weight':8}{'rows':>5}{'ms':>7}" + "".join(f"{name:>15}" for name in FORMATS))
        for axis, (label, layer) in enumerate(LAYERS.items()):
            weights = {"float32": copies(w)}
            for name, options in FORMATS.items():
                weights[name] = copies(jq.quantize(w, jq.Scheme(name, reduce_axis=axis, **options)))
            for rows in args.rows:
                x = jnp.asarray(rng.standard_normal((rows, args.size), np.float32))
                runs, spare = {}, {}
                for name, own in weights.items():
                    fn = jax.jit(jq.lift(layer)).lower(next(own), x).compile()
                    runs[name] = functools.partial(call_next, fn, own, x)
                    spare[name] = fn.memory_analysis().temp_size_in_bytes / w.nbytes
                seconds = median_seconds(runs, args.rounds)
                cells = [
                    f"{seconds[k] / seconds['float32']:.2f}x ({spare[k]:.0%})" for k in FORMATS
                ]
                ms = 1e3 * seconds["float32"]
                print(
                    f"{label:8}{rows:5}{ms:7.2f}" + "".join(f"{c:>15}" for c in cells), flush=True
                )


if __name__ == "__main__":
    main()
