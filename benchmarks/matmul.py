"""One quantized layer beside jitted float32, Qwix and ONNX Runtime, with weights out of cache."""

import argparse
import concurrent.futures
import ctypes
import functools
import itertools
import os
import pathlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from measuring import (
    LAYERS,
    MOST_COPIES,
    THREADS,
    WORKING_SET,
    copy_count,
    machine,
    paired_ratio,
    seconds_by_round,
)

try:
    from matplotlib import pyplot
    from matplotlib.backend_bases import FigureCanvasBase

    import peers
except ModuleNotFoundError as error:
    raise SystemExit(f'{error}. Run: pip install ".[benchmarks]"') from None

# A square, GPT-2's four layers and its head, and a multiple of nothing.
SHAPES = ["4096x4096", "768x2304", "768x768", "768x3072", "3072x768", "768x50257", "1009x1013"]
PRESETS = ("w8", "w8a8", "w4", "w4a8", "nf4")
# What each preset has to beat.
RIVALS = {"w8": "float32", "nf4": "float32", "w8a8": "ORT w8a8", "w4": "ORT w4", "w4a8": "ORT w4a8"}


def memory_reader() -> Callable[[], Any]:
    """Reads WORKING_SET bytes on all threads with libc's memchr, which does little else."""
    parts, pool = (
        np.ones((THREADS, WORKING_SET // THREADS), np.uint8),
        concurrent.futures.ThreadPoolExecutor(THREADS),
    )
    memchr = ctypes.CDLL(None).memchr
    memchr.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
    return lambda: list(pool.map(lambda part: memchr(part.ctypes.data, 0, part.size), parts))


def scanned_w8(w: jax.Array, layer: Any, x: np.ndarray) -> tuple[Callable[[], Any], int]:
    """One call that runs a stack of `w8` layers, as a model's does, and the bytes that it reads."""
    q = jq.quantize_params(layer, w, x, recipe="w8")
    count = copy_count(q.nbytes)
    stack = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], count, 0), q)
    step = lambda x, w: (x + 1e-9 * layer(w, x).sum(), None)
    fn = jax.jit(jq.lift(lambda stack, x: jax.lax.scan(step, x, stack)[0], strict=True))
    return functools.partial(fn, stack, jnp.asarray(x)), stack.nbytes


def contenders(
    w: jax.Array, summed: int, layer: Any, with_qwix: bool
) -> tuple[dict[str, Any], dict[str, int]]:
    """Each variant's runner, and the bytes that our presets store."""
    own = w.T if summed else w
    runners, nbytes = {"float32": peers.jitted(layer, own)}, {}
    for preset in PRESETS:
        q = jq.quantize_params(layer, own, jnp.ones((1, len(w))), recipe=preset)
        runners[preset], nbytes[preset] = peers.jitted(jq.lift(layer), q), q.nbytes
    runners["ORT w8a8"] = peers.with_dynamic_quantize_matmul(w)
    runners["ORT w4"] = peers.with_matmul_nbits(w, False)
    runners["ORT w4a8"] = peers.with_matmul_nbits(w, True)
    if with_qwix:
        runners["Qwix w8"] = peers.with_qwix(own, summed, False)
        runners["Qwix w8a8"] = peers.with_qwix(own, summed, True)
    return runners, nbytes


def measure(
    shape: tuple[int, ...], label: str, args: Any, read: Any
) -> dict[int, dict[str, float]]:
    rng, summed = np.random.default_rng(0), list(LAYERS).index(label)
    w = jnp.asarray(rng.standard_normal(shape, np.float32))
    runners, nbytes = contenders(w, summed, LAYERS[label], not args.no_qwix)
    print(
        f"\n{shape[0]} x {shape[1]}, stored {label}: milliseconds\nrows"
        + "".join(f"{name:>10}" for name in runners)
    )
    table, notes = {}, []
    if min(nbytes.values()) * MOST_COPIES < WORKING_SET:
        notes.append(f"  these weights are so small that {MOST_COPIES} copies may stay in a cache")
    for rows in args.rows:
        x = rng.standard_normal((rows, shape[0]), np.float32)
        runs, expected = {name: runner(x) for name, runner in runners.items()}, x @ np.asarray(w)
        for name, run in runs.items():
            if not np.linalg.norm(run() - expected) < 0.15 * np.linalg.norm(expected):
                raise SystemExit(f"{name} gives a wrong product.")
        extras = {}
        if rows == 1:
            scan, nbytes["w8 under scan"] = scanned_w8(w.T if summed else w, LAYERS[label], x)
            extras = {"read": read, "w8 under scan": scan}
        # A preset's turn is next to its rival's, so that both meet the machine in the same state.
        pairs = {name: runs[name] for name in itertools.chain(*RIVALS.items())}
        rounds = seconds_by_round(pairs | runs | extras, args.rounds, 0.02)
        seconds = {name: statistics.median(times) for name, times in rounds.items()}
        table[rows] = {name: seconds[name] for name in runs}
        print(f"{rows:4}" + "".join(f"{1e3 * s:10.3f}" for s in table[rows].values()), flush=True)
        ratios = [f"{name} {paired_ratio(rounds[name], rounds[RIVALS[name]])}" for name in PRESETS]
        notes.append(f"  time over its rival's, rows = {rows:3}: {', '.join(ratios)}")
        if rows == 1:
            speed = WORKING_SET / seconds["read"]
            shares = [f"{name} {n / seconds[name] / speed:.0%}" for name, n in nbytes.items()]
            notes.append(
                f"  share of memory's {speed / 1e9:.1f} GB/s, one row: {', '.join(shares)}"
            )
    print("\n".join(notes))
    return table


def draw(tables: dict[tuple[str, str], Any], path: str) -> None:
    shapes = list(dict.fromkeys(shape for shape, _ in tables))
    size = (12, 1.4 + 2.6 * len(shapes))
    figure, grid = pyplot.subplots(
        len(shapes), 2, figsize=size, squeeze=False, sharey="row", layout="constrained"
    )
    for (shape, label), table in tables.items():
        axes = grid[shapes.index(shape), list(LAYERS).index(label)]
        for name in list(next(iter(table.values())))[1:]:
            *maker, preset = name.split()
            style = {"ORT": "s--", "Qwix": "^:"}[maker[0]] if maker else "o-"
            speeds = [row["float32"] / row[name] for row in table.values()]
            axes.loglog(list(table), speeds, style, color=f"C{PRESETS.index(preset)}", label=name)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=f"{shape}, stored {label}", xlabel="rows", ylabel="speed over float32")
        axes.minorticks_off()
        axes.set_xticks(list(table), list(map(str, table)))
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}x")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=10)
    figure.suptitle(machine(), fontsize="medium")
    figure.savefig(path, dpi=80)


def count(text: str) -> int:
    if "," in text:
        raise argparse.ArgumentTypeError(f"{text!r} has a comma; separate values with spaces")
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def shape_of(text: str) -> tuple[int, ...]:
    if text.count("x") != 1 and "," not in text:
        raise argparse.ArgumentTypeError(f"write {text!r} as in 768x3072")
    return tuple(map(count, text.split("x")))


def chart_file(text: str) -> str:
    path = pathlib.Path(text)
    if path.suffix and path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise argparse.ArgumentTypeError(f"{text!r} is no image file; end it with .png or .svg")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that can be written")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = list(map(shape_of, SHAPES))
    add, shown = parser.add_argument, "default: %(default)s"
    listed = f"default: {' '.join(SHAPES)}"
    add("--shapes", type=shape_of, nargs="+", default=usual, metavar="INxOUT", help=listed)
    add("--rows", type=count, nargs="+", default=(1, 4, 16, 64, 256), help=f"of the input; {shown}")
    add("--rounds", type=count, default=5, help=f"turns for each variant; {shown}")
    add("--no-qwix", action="store_true", help="leave out the slowest peer")
    add("--chart", type=chart_file, default="matmul.png", metavar="FILE", help=shown)
    args, start = parser.parse_args(), time.perf_counter()
    rivals = ", ".join(f"{rival} for {name}" for name, rival in RIVALS.items())
    print(f"{machine()}; {THREADS} threads\nRivals: {rivals}")
    print("A ratio is the rounds' median; from 5 on, with a 90% confidence interval.", flush=True)
    read, shapes = memory_reader(), {f"{k}x{n}": (k, n) for k, n in args.shapes}
    tables = {(s, label): measure(shapes[s], label, args, read) for s in shapes for label in LAYERS}
    draw(tables, args.chart)
    print(f"\nDrew {args.chart}, after {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
