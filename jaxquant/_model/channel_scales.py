"""Activation-aware channel scaling: AWQ (Lin et al., 2023) and SmoothQuant (Xiao et al., 2022).

x @ w equals (x * c) @ (w / c). A small c gives a channel finer weights and a tamer input. Each
method proposes a few values of c, and the one with the least estimated output error is kept.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array.quantize import fake_quantize
from jaxquant._array.scheme import Scheme
from jaxquant._model.input_statistics import Statistics
from jaxquant._model.matrices import Matrices
from jaxquant._model.plan import Choice

# 1 / c is the input's size to the first power, over the weights' size to the second.
_AWQ = ((0.25, 0.0), (0.25, 0.25), (0.5, 0.0), (0.5, 0.5), (0.75, 0.25))
_SMOOTHQUANT = ((0.35, 0.65), (0.5, 0.5), (0.65, 0.35), (0.8, 0.2))
# The error is estimated on about this many of a layer's outputs.
_OUTPUTS = 256


def choose(
    w: jax.Array, choice: Choice, statistics: Statistics, importance: jax.Array
) -> jax.Array:
    """c for one layer, shaped to broadcast to it. It is all ones unless scaling measures better."""
    whole = Matrices(w.shape, choice.roles)
    others = tuple(axis for axis in range(w.ndim) if axis not in choice.channels)
    per_input = lambda x: x.reshape(whole.shape_of("c"))
    w = jnp.where(jnp.isfinite(w), w, 0)
    logs = lambda x, reduce: _centred_log(reduce(x, others, keepdims=True))

    candidates = [jnp.zeros_like(logs(w, jnp.max))]
    if choice.method != "smoothquant":
        x_size, w_size = logs(per_input(importance), jnp.mean) / 2, logs(w * w, jnp.mean) / 2
        candidates += [b * w_size - a * x_size for a, b in _AWQ]
    if choice.method == "smoothquant" or (choice.method == "auto" and choice.activation):
        x_size, w_size = logs(per_input(statistics.peak), jnp.max), logs(jnp.abs(w), jnp.max)
        candidates += [b * w_size - a * x_size for a, b in _SMOOTHQUANT]
    factors = jnp.exp(jnp.clip(jnp.stack(candidates), -8, 8))

    if free := whole.axes("f"):
        longest = max(free, key=w.shape.__getitem__)
        w = lax.slice_in_dim(w, 0, None, math.ceil(whole.outputs / _OUTPUTS), longest)
    by_input = lambda x: (x * x).sum(free).ravel()

    def error(c: jax.Array) -> jax.Array:
        total = importance @ by_input(fake_quantize(w / c, choice.weight) * c - w)
        if choice.activation is None:
            return total
        c = jnp.broadcast_to(c, whole.shape_of("c")).ravel()
        return total + _input_error(statistics, c, choice.activation) @ by_input(w)

    errors = lax.map(error, factors)
    # Unasked, the scales must also earn their bytes: a bit for each weight quarters an error.
    bits = 32 * factors[0].size / (whole.inputs * whole.outputs)
    margin = 0.95 * 4**-bits if choice.method == "auto" else 1
    return factors[jnp.argmin(jnp.nan_to_num(errors, nan=jnp.inf).at[0].multiply(margin))]


def _centred_log(x: jax.Array) -> jax.Array:
    """A quiet channel counts as a tenth of a usual one, since new data may wake it."""
    logs = jnp.log(jnp.where(x > 0, x, jnp.nan))
    return jnp.fmax(logs - jnp.nanmean(logs), math.log(0.1))


def _input_error(statistics: Statistics, c: jax.Array, scheme: Scheme) -> jax.Array:
    """For each channel, the squared error of quantizing the scaled input, over all rows."""
    x = statistics.sample
    if scheme.reduce_axis is None:  # Its range is set by the peaks.
        x = jnp.concatenate([x, statistics.peak[None]])
    else:
        scheme = dataclasses.replace(scheme, reduce_axis=-1)
    error = fake_quantize(x * c[None], scheme) / c[None] - x
    return (error * error).mean(0) * statistics.rows
