"""Calibrates static activation ranges from data, in memory that does not grow with it."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxquant._array import codes
from jaxquant._array.qarray import QArray
from jaxquant._array.scheme import Scheme, clips
from jaxquant._model.observing import BINS, observe
from jaxquant._model.plan import Choice, optional_names
from jaxquant._model.progress import with_progress
from jaxquant._model.reporting import idle_weights
from jaxquant._model.running import Model, batches, check_finite

_SAMPLE_SIZE = 1 << 18


def calibrate_ranges(
    model: Model,
    weights: Mapping[str, QArray],
    choices: Mapping[str, Choice],
    data: Iterable[Any],
    arity: int,
) -> dict[str, np.ndarray]:
    """The range of each static weight's input over all of `data`, unless it is to stay float."""
    schemes = {name: c.activation for name, c in choices.items() if c.static and c.activation}
    options = {"summarize": True, "histograms": any(map(clips, schemes.values()))}
    measure = model.compiled(lambda run, weights, _: observe(run, weights, choices, **options)[1])
    totals: dict[str, Any] = {}
    for index, batch in enumerate(batches(with_progress(data, "Calibrating", "batches"), arity)):
        tallies = jax.device_get(measure(batch, weights))
        check_finite({name: tally.nonfinite for name, tally in tallies.items()}, index)
        totals = {name: _merged(totals.get(name), tally) for name, tally in tallies.items()}
    ran = {name: t.low < t.high for name, t in totals.items()}
    idle = idle_weights(ran, "on a non-zero input in data", optional_names(choices))
    return {name: _range(t, schemes[name]) for name, t in totals.items() if name not in idle}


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
