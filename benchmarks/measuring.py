"""How the benchmarks take times and name the machine."""

import contextlib
import itertools
import math
import os
import pathlib
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import scipy.stats

import jaxquant as jq

# The second is an einsum because, written x @ w.T, float32 would pay for a copy at one row.
LAYERS = {"(in,out)": lambda w, x: x @ w, "(out,in)": lambda w, x: jnp.einsum("mk,nk->mn", x, w)}
# Each variant goes round this many bytes of weights, which is more than a cache holds.
WORKING_SET = 256 << 20
# Tiny weights would need so many copies that making them took minutes.
MOST_COPIES = 1024
# XLA's pool has a thread for each core that the process may use, and the peers get as many.
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def copy_count(nbytes: int) -> int:
    return min(max(WORKING_SET // nbytes, 2), MOST_COPIES)


def copies(weight: Any) -> Iterator[Any]:
    count = copy_count(sum(leaf.nbytes for leaf in jax.tree.leaves(weight)))
    return itertools.cycle([jax.tree.map(jnp.copy, weight) for _ in range(count)])


def call_next(fn: Callable[..., Any], weights: Iterator[Any], x: Any) -> Any:
    return fn(next(weights), x)


def machine() -> str:
    cpu, info = platform.processor() or platform.machine(), pathlib.Path("/proc/cpuinfo")
    if info.exists():
        fields = dict(
            re.findall(r"^(model name|cpu family|model)\s*: (.*)$", info.read_text(), re.M)
        )
        if len(fields) == 3:
            cpu = "{model name} (family {cpu family}, model {model})".format_map(fields)
    if "as_cpu" in os.environ.get("LD_PRELOAD", ""):
        cpu += f" as {os.environ.get('AS_CPU')}"
    return (
        f"{cpu}, {os.cpu_count()} cores; JAX {jax.__version__} on {jax.devices()[0].device_kind}; "
        f"CPU kernel {jq.cpu_kernel()}"
    )


@contextlib.contextmanager
def portable_path() -> Iterator[None]:
    """Whatever is compiled inside this uses no native kernel."""
    jax.clear_caches()
    with mock.patch.dict(os.environ, JAXQUANT_CPU_KERNEL="portable"):
        yield
    jax.clear_caches()


def seconds_by_round(
    runs: dict[str, Callable[[], Any]], rounds: int, turn: float = 0
) -> dict[str, list[float]]:
    """Times the runs in turns, so that a busy spell hits them all. The first round warms up.

    With `turn`, each is repeated for that many seconds, after a pause in which the threads of the
    one before stop spinning.
    """
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            time.sleep(3 * turn)
            times, end = [], time.perf_counter() + turn
            while len(times) < (2 if turn else 1) or time.perf_counter() < end:
                start = time.perf_counter()
                jax.block_until_ready(run())
                times.append(time.perf_counter() - start)
            seconds[name].append(statistics.median_low(times))
    return {name: times[1:] for name, times in seconds.items()}


def median_seconds(
    runs: dict[str, Callable[[], Any]], rounds: int, turn: float = 0
) -> dict[str, float]:
    by_round = seconds_by_round(runs, rounds, turn)
    return {name: statistics.median(times) for name, times in by_round.items()}


def paired_ratio(ours: list[float], theirs: list[float]) -> str:
    """The median of each round's ratio; from five rounds on, with its 90% confidence interval."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    low, high = scipy.stats.quantile_test(ratios).confidence_interval(0.9)
    interval = "" if math.isnan(low) else f" ({low:.2f}-{high:.2f})"
    return f"{statistics.median(ratios):.2f}{interval}"
