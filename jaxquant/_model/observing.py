"""Measures the inputs of weights with static ranges while a model runs."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._array import codes
from jaxquant._array.calibration import MinMax
from jaxquant._array.extras import MARK, RANGE
from jaxquant._array.qarray import QArray, is_qarray, rebuild
from jaxquant._lift.interpreter import Interpreter
from jaxquant._lift.observer import Observer
from jaxquant._model.plan import Choice
from jaxquant._model.running import Run
from jaxquant._ops.bilinear import conv_places, dot_places, times_channel

_SLOT = f"{MARK}range"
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

    def fold(tally: Tally, weight: QArray, x: jax.Array, eqn: Any, side: int) -> Tally:
        at, scheme = weight._extras[_SLOT].ravel(), weight._meta.activation
        assert scheme is not None
        x = _as_quantized(x, weight, eqn, side)
        finite = jnp.isfinite(x)
        scheme = dataclasses.replace(scheme, calibration=MinMax()) if summarize else scheme
        low, high = (end.reshape(()) for end in codes.find_range(jnp.where(finite, x, 0), scheme))
        histogram = tally.histogram
        if histogram is not None:
            bins = lax.bitcast_convert_type(x, jnp.uint32).ravel() >> 16
            counts = jnp.zeros(BINS, jnp.int32).at[bins].add(1)
            used = jnp.zeros((count, 1), jnp.int32).at[at].set(1)  # A slot can be listed twice.
            # Summed over uses and devices, int32 could overflow.
            histogram += (used * counts[None]).astype(jnp.float32)
        nonfinite = tally.nonfinite.at[at].max(~finite.all())
        return Tally(tally.low.at[at].min(low), tally.high.at[at].max(high), nonfinite, histogram)

    def start() -> Tally:
        unseen = jnp.full(count, jnp.inf, jnp.float32)
        histogram = jnp.zeros((count, BINS), jnp.float32) if histograms else None
        return Tally(unseen, -unseen, jnp.zeros(count, bool), histogram)

    def pool(t: Tally) -> Tally:
        return Tally(t.low.min(0), t.high.max(0), t.nonfinite.any(0), _summed(t.histogram))

    observer = Observer(start, fold, pool)
    marked = {
        name: rebuild(
            weights[name], extras={**weights[name]._extras, _SLOT: jnp.asarray(at[..., None])}
        )
        for name, at in slots.items()
    }
    out = run(Interpreter(observer=observer), {**weights, **marked})
    part = lambda at: jax.tree.map(lambda column: column[at], observer.tally)
    return out, {name: part(at) for name, at in slots.items()}


def count_clipped(run: Run, weights: Mapping[str, Any]) -> dict[str, jax.Array]:
    """For each weight with a static range, how many inputs fell outside it, and of how many."""

    def fold(tally: Any, weight: QArray, x: jax.Array, eqn: Any, side: int) -> Any:
        x, ends = _as_quantized(x, weight, eqn, side), weight._extras[RANGE]
        outside = ((x < ends.min()) | (x > ends.max())).sum(dtype=jnp.float32)
        counts = jnp.stack([outside, jnp.float32(x.size)])
        return tally | {k: tally[k] + counts for k in tally if MARK + k in weight._extras}

    mark = lambda name, q: q._extras | {MARK + name: jnp.ones((1,) * (q.ndim + 1), jnp.int32)}
    static = {name: q for name, q in weights.items() if is_qarray(q) and RANGE in q._extras}
    observer = Observer(lambda: {name: jnp.zeros(2, jnp.float32) for name in static}, fold, _summed)
    marked = {name: rebuild(q, extras=mark(name, q)) for name, q in static.items()}
    run(Interpreter(observer=observer), {**weights, **marked})
    return observer.tally


def _summed(stacked: Any) -> Any:
    return jax.tree.map(lambda counts: counts.sum(0), stacked)


def _as_quantized(x: jax.Array, weight: QArray, eqn: Any, side: int) -> jax.Array:
    """An input as its quantizer sees it: in float32, after any channel scales."""
    if weight.channel_scale is not None:
        find = dot_places if eqn.primitive.name == "dot_general" else conv_places
        places = find(eqn.params["dimension_numbers"], side)
        scaled = times_channel(x, weight.channel_scale, places)
        x = x if scaled is None else scaled
    return x.astype(jnp.float32)
