"""The memory that XLA sets aside to run a chain of layers. Nothing is run: it only compiles."""

import argparse
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import jaxquant as jq

PRESETS = ("w8", "w8a8", "w4", "w4a8", "nf4", "fp8")
LAYERS, SIZE, ROWS = 24, 768, 16
# What XLA's compiler would read from the card.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 20 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000
}
"""


def model(weights: list[Any], x: jax.Array) -> jax.Array:
    for w in weights:
        x = jnp.tanh(x @ w)
    return x.sum()


def devices_for(target: str) -> list[Any]:
    if target == "two-cpus":
        jax.config.update("jax_num_cpu_devices", 2)
        return jax.devices("cpu")
    if target == "default":
        return jax.devices()[:1]
    # The plugin loads when JAX first looks for devices, and must not look for a card.
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()
    try:
        return topologies.get_topology_desc(
            "", "cuda", target_config=H100, topology="1x1x1"
        ).devices
    except NotImplementedError:
        raise SystemExit('This needs XLA\'s GPU compiler. Run: pip install "jax[cuda13]"') from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "target",
        nargs="?",
        default="default",
        choices=("default", "two-cpus", "h100"),
        help="JAX's default device; two CPU devices that split each weight; or an H100, for which "
        "jax[cuda13] compiles without the card",
    )
    devices = devices_for(parser.parse_args().target)
    mesh = jax.sharding.Mesh(devices, ("x",))
    shardings = jax.NamedSharding(mesh, jax.P(None, "x")), jax.NamedSharding(mesh, jax.P())
    weights = [jax.ShapeDtypeStruct((SIZE, SIZE), jnp.float32)] * LAYERS
    x = jax.ShapeDtypeStruct((ROWS, SIZE), jnp.float32)
    variants = {"float32": weights}
    variants |= {p: jq.quantize_params(model, weights, x, recipe=p) for p in PRESETS}

    def megabytes(fn: Any, *args: Any) -> float:
        jitted = jax.jit(fn, in_shardings=jq.leaf_shardings(args, shardings))
        return jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes / 1e6

    print(f"JAX {jax.__version__} for {len(devices)} x {devices[0].device_kind}")
    print(
        f"{LAYERS} layers of {SIZE} x {SIZE}, each {4e-6 * SIZE**2:.1f} MB as floats; {ROWS} rows"
    )
    print(f"\n{'MB on each device':18}" + "".join(f"{name:>9}" for name in variants))
    for label, fn in {
        "forward": jq.lift(model),
        "with backward": jax.grad(jq.lift(model), 1),
    }.items():
        print(f"{label:18}" + "".join(f"{megabytes(fn, w, x):9.1f}" for w in variants.values()))


if __name__ == "__main__":
    main()
