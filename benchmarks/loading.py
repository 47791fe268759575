"""The time and peak memory of loading GPT-2, beside reading the file's bytes. It needs Linux."""

import pathlib
import re
import sys
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp

import jaxquant as jq
from measuring import machine

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import gpt2_model as gpt2
from gpt2_adapters import in_own_process


def resident(field: str) -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def cost(read: Any, path: pathlib.Path) -> tuple[float, int]:
    """The seconds that it takes, and how far it raises the process's peak."""
    jnp.zeros(1).block_until_ready()  # Starts the backend.
    before, start = resident("VmRSS"), time.perf_counter()
    jax.block_until_ready(read(path))
    return time.perf_counter() - start, resident("VmHWM") - before


def main() -> None:
    params = gpt2.load()[0]
    print(f"{machine()}\n{'':6}{'file, MB':>10}{'peak / file':>13}{'load, s':>9}{'bytes, s':>10}")
    with tempfile.TemporaryDirectory() as folder:
        for recipe in ("w8", "w4"):
            path = pathlib.Path(folder, recipe)
            jq.save(path, jq.quantize_params(gpt2.forward, params, jnp.arange(4), recipe=recipe))
            seconds, peak = in_own_process(cost, jq.load, path)
            plain, size = (
                in_own_process(cost, pathlib.Path.read_bytes, path)[0],
                path.stat().st_size,
            )
            print(f"{recipe:6}{size / 1e6:10.1f}{peak / size:13.2f}{seconds:9.2f}{plain:10.2f}")


if __name__ == "__main__":
    main()
