"""Calibrates static activation ranges from data, in memory that does not grow with it."""

import functools
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np

from jaxquant._array import codes
from jaxquant._array.qarray import QArray, is_parameter
from jaxquant._array.scheme import Scheme, clips
from jaxquant._lift.lift import interpret, substituted
from jaxquant._model.observing import BINS, Tally, observe
from jaxquant._model.plan import Choice
from jaxquant._model.reporting import check_all_ran, listed
from jaxquant._model.tracing import is_array, with_weights

_SAMPLE_SIZE = 1 << 18
_QUIET_SECONDS = 2.0


def calibrate_ranges(
    fn: Callable[..., Any],
    params: Any,
    weights: Mapping[str, QArray],
    choices: Mapping[str, Choice],
    batches: Iterable[Any],
    arity: int,
    kwargs: Mapping[str, Any],
) -> dict[str, np.ndarray]:
    """The range of each static weight's input over all of `batches`."""
    schemes = {name: c.activation for name, c in choices.items() if c.static and c.activation}
    histograms = any(map(clips, schemes.values()))

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def measure(tree: Any, others: Any, arrays: dict[int, Any], weights: Any) -> dict[str, Tally]:
        params, args, kwargs = substituted(tree, list(others), arrays)
        run = lambda by, weights: interpret(by, fn, (with_weights(params, weights), *args), kwargs)
        return observe(run, weights, choices, summarize=True, histograms=histograms)[1]

    totals: dict[str, Any] = {}
    for index, batch in enumerate(_with_progress(batches)):
        everything = params, _as_arguments(batch, index, arity), dict(kwargs)
        leaves, tree = jax.tree.flatten(everything, is_leaf=is_parameter)
        arrays = {i: x for i, x in enumerate(leaves) if is_array(x) or is_parameter(x)}
        others = tuple(None if i in arrays else x for i, x in enumerate(leaves))
        tallies = jax.device_get(measure(tree, others, arrays, weights))
        if spoilt := [repr(name) for name, tally in tallies.items() if tally.nonfinite.any()]:
            raise ValueError(
                f"Batch {index} of data gives NaN or infinity as the input of {listed(spoilt)}. "
                "Remove or repair that batch."
            )
        totals = {name: _merged(totals.get(name), tally) for name, tally in tallies.items()}
    if not totals:
        raise ValueError(
            "data has no batches. Pass at least one; an iterator that was read before is empty."
        )
    check_all_ran(
        {name: t.low < t.high for name, t in totals.items()}, "on a non-zero input in data"
    )
    return {name: _range(total, schemes[name]) for name, total in totals.items()}


def _as_arguments(batch: Any, index: int, arity: int) -> tuple[Any, ...]:
    args = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    if len(args) != arity:
        raise ValueError(
            f"Batch {index} of data has {len(args)} items, but there are {arity} example "
            "arguments. Each batch must be a tuple like those, without labels."
        )
    return args


def _merged(total: Any, tally: Any) -> Any:
    histogram = None if tally.histogram is None else tally.histogram.astype(np.int64)
    if total is None:
        return tally._replace(histogram=histogram)
    return total._replace(
        low=np.minimum(total.low, tally.low),
        high=np.maximum(total.high, tally.high),
        histogram=None if histogram is None else total.histogram + histogram,
    )


def _range(total: Any, scheme: Scheme) -> np.ndarray:
    ends = np.stack([total.low, total.high], -1)
    if clips(scheme):
        find = jax.jit(functools.partial(codes.find_range, scheme=scheme))
        for layer in np.ndindex(total.low.shape):
            ends[layer] = np.concatenate(find(_sample(total.histogram[layer], *ends[layer])))
    return ends


def _sample(histogram: np.ndarray, low: float, high: float) -> np.ndarray:
    """Evenly spaced quantiles of everything that was seen, which any calibrator can work on."""
    bins = np.flatnonzero(histogram).astype(np.uint32)
    # The middle of each bin; the two lowest hold zero.
    middles = np.where(bins % (BINS // 2), (bins << 16 | 0x8000).view(np.float32), 0)
    order = np.argsort(middles)
    cumulative = np.cumsum(histogram[bins][order])
    ranks = (np.arange(_SAMPLE_SIZE) + 0.5) * (cumulative[-1] / _SAMPLE_SIZE)
    sample = np.clip(middles[order][np.searchsorted(cumulative, ranks)], low, high)
    # The extremes are known exactly, unless they are only the zero that every range includes.
    sample[0], sample[-1] = low or sample[0], high or sample[-1]
    return sample


def _with_progress(batches: Iterable[Any]) -> Iterator[Any]:
    total = len(batches) if isinstance(batches, Sized) else None
    start = time.monotonic()
    due, shown = start + _QUIET_SECONDS, False
    try:
        for done, batch in enumerate(batches, 1):
            yield batch
            if (now := time.monotonic()) >= due or (shown and done == total):
                bar = f"[{'#' * (20 * done // total):20}] {done}/{total}" if total else done
                print(
                    f"\rCalibrating {bar} batches, {now - start:.0f} s",
                    end="",
                    file=sys.stderr,
                    flush=True,
                )
                due, shown = now + 0.5, True
    finally:
        if shown:
            print(file=sys.stderr)
