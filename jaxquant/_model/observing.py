"""Measures the inputs of weights with static ranges while a model runs."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._array import codes
from jaxquant._array.calibration import MinMax
from jaxquant._array.extras import SLOT
from jaxquant._array.qarray import QArray, rebuild
from jaxquant._lift.interpreter import Interpreter, Observer
from jaxquant._model.plan import Choice

# Runs a model, with these weights in place of its own.
Run = Callable[[Interpreter, Mapping[str, QArray]], Any]
# A histogram has a bin for each value of a float32's upper half, so each is under 1% wide.
BINS = 1 << 16


class Tally(NamedTuple):
    """An entry for each layer. A layer that did not run has low > high."""

    low: jax.Array
    high: jax.Array
    nonfinite: jax.Array
    histogram: jax.Array | None


def observe(
    run: Run,
    weights: Mapping[str, QArray],
    choices: Mapping[str, Choice],
    *,
    summarize: bool = False,
    histograms: bool = False,
) -> tuple[Any, dict[str, Tally]]:
    """The model's output, and a tally for each static weight, shaped as its ranges are.

    Low and high are each input's calibrated range, or with `summarize` its extremes.
    """
    slots, count = {}, 1  # Slot 0 takes what a gather fills in.
    for name, choice in choices.items():
        if choice.static:
            shape = choice.range_shape(weights[name].shape)
            slots[name] = count + np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
            count += math.prod(shape)
    if not slots:
        return run(Interpreter(), weights), {}

    def fold(tally: Tally, weight: QArray, x: jax.Array) -> Tally:
        at, scheme = weight._extras[SLOT].ravel(), weight._meta.activation
        assert scheme is not None
        x, finite = x.astype(jnp.float32), jnp.isfinite(x)
        scheme = dataclasses.replace(scheme, calibration=MinMax()) if summarize else scheme
        low, high = (end.reshape(()) for end in codes.find_range(jnp.where(finite, x, 0), scheme))
        histogram = tally.histogram
        if histogram is not None:
            bins = lax.bitcast_convert_type(x, jnp.uint32).ravel() >> 16
            counts = jnp.zeros(BINS, jnp.int32).at[bins].add(1)
            used = jnp.zeros((count, 1), jnp.int32).at[at].set(1)  # A slot can be listed twice.
            histogram += used * counts[None]
        nonfinite = tally.nonfinite.at[at].max(~finite.all())
        return Tally(tally.low.at[at].min(low), tally.high.at[at].max(high), nonfinite, histogram)

    unseen = jnp.full(count, jnp.inf, jnp.float32)
    histogram = jnp.zeros((count, BINS), jnp.int32) if histograms else None
    observer = Observer(Tally(unseen, -unseen, jnp.zeros(count, bool), histogram), fold)
    marked = {
        name: rebuild(
            weights[name], extras={**weights[name]._extras, SLOT: jnp.asarray(at[..., None])}
        )
        for name, at in slots.items()
    }
    out = run(Interpreter(observer=observer), {**weights, **marked})
    part = lambda at: jax.tree.map(lambda column: column[at], observer.tally)
    return out, {name: part(at) for name, at in slots.items()}
