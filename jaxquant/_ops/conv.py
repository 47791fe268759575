"""Convolutions on QArrays."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array import blocks, codes
from jaxquant._array.extras import adapter_delta
from jaxquant._array.qarray import (
    Operand,
    QArray,
    dequantize,
    group_size,
    has_adapter,
    has_channel_scales,
    split_channel,
    steps_of,
)
from jaxquant._array.scheme import CONTRACTING
from jaxquant._ops import layout
from jaxquant._ops.bilinear import as_input, bilinear, conv_places, split_adapter, times_channel
from jaxquant._ops.dot import dot_general


def conv_general_dilated(lhs: Operand, rhs: Operand, dtype: Any, **params: Any) -> jax.Array:
    """As the `lax` primitive, with a QArray on either side or both, giving `dtype`.

    A pointwise one is a dot. Otherwise the codes are convolved as floats, because XLA's integer
    convolutions are slow on a CPU and incomplete on a GPU. Scales per example and per output
    feature are then applied to the result.
    """
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    working = codes.working_dtype(dtype)
    lhs = inputs = dequantize(lhs) if has_adapter(lhs) or has_channel_scales(lhs) else lhs
    rhs, adapter = split_adapter(rhs)
    if has_channel_scales(rhs):
        base, channel = split_channel(rhs)
        scaled = times_channel(
            dequantize(lhs), channel, conv_places(params["dimension_numbers"], 1)
        )
        lhs, rhs = (lhs, rhs.dequantize()) if scaled is None else (scaled, base)
    rounded = _as_input(lhs, rhs, lhs_spec, params["feature_group_count"])
    lhs, rhs = rounded, as_input(rhs, lhs, rhs_spec[1:])

    def convolve(a: jax.Array, b: jax.Array) -> jax.Array:
        options = {**params, "preferred_element_type": None}
        return lax.conv_general_dilated_p.bind(a.astype(working), b.astype(working), **options)

    def split(x: Operand, axis: int | None, out_axis: int) -> tuple[jax.Array, Any]:
        """An operand, and the factor that the result needs, if its scale can wait that long."""
        if not isinstance(x, QArray):
            return x, 1
        steps = steps_of(x, working)
        scale = blocks.expand(x.scale.astype(working), x.shape, group_size(x))
        if any(size != 1 for a, size in enumerate(scale.shape) if a != axis):
            return steps * scale, 1
        return steps, scale.reshape([scale.size if a == out_axis else 1 for a in range(x.ndim)])

    # The checkpoint has the backward pass keep the codes, and not their conversion to float.
    @jax.checkpoint
    def on_codes(a: Operand, b: Operand) -> jax.Array:
        examples = lhs_spec[0] if params["batch_group_count"] == 1 else None
        a, a_scale = split(a, examples, out_spec[0])
        b, b_scale = split(b, rhs_spec[0], out_spec[1])
        return (convolve(a, b) * (a_scale * b_scale)).astype(dtype)

    @jax.checkpoint
    def on_adapter(x: jax.Array, adapter: Any) -> jax.Array:
        return convolve(x, jnp.broadcast_to(adapter_delta(**adapter), rhs.shape)).astype(dtype)

    if (out := _as_dot(lhs, rhs, dtype, params)) is None:
        out = bilinear(on_codes, lambda a, b: convolve(a, b).astype(dtype), lhs, rhs)
    return out + on_adapter(dequantize(inputs), adapter) if adapter else out


def _as_input(x: Operand, w: Operand, spec: Any, groups: int) -> Operand:
    """`as_input`, with each group of features rounded by itself.

    `vmap` turns separate convolutions into such groups, and one must not affect another.
    """
    scheme = w._meta.activation if isinstance(w, QArray) else None
    by_group = scheme and scheme.reduce_axis in (CONTRACTING, None) and not scheme.group_size
    if groups == 1 or not by_group or isinstance(x, QArray):
        return as_input(x, w, spec[1:])
    at = spec[1]
    split = x.reshape(*x.shape[:at], groups, x.shape[at] // groups, *x.shape[at + 1 :])
    summed = [axis + (axis >= at) for axis in spec[1:]]
    rounded = as_input(split.astype(codes.working_dtype(x.dtype)), w, summed)
    return dequantize(rounded).reshape(x.shape)


def _as_dot(x: Operand, w: Operand, dtype: Any, params: Any) -> jax.Array | None:
    """The convolution, if it has a quantized filter that sees one position at a time."""
    x_spec, w_spec, out_spec = params["dimension_numbers"]
    counts = params["feature_group_count"], params["batch_group_count"], *params["lhs_dilation"]
    pointwise = all(size == 1 for size in (*counts, *(w.shape[axis] for axis in w_spec[2:])))
    if not (isinstance(w, QArray) and pointwise and all(p == (0, 0) for p in params["padding"])):
        return None
    steps = dict(zip(x_spec[2:], params["window_strides"], strict=True))
    if any(step != 1 for step in steps.values()):
        pick: Any = layout.static_slice if isinstance(x, QArray) else lax.slice
        x = pick(x, (0,) * x.ndim, x.shape, tuple(steps.get(axis, 1) for axis in range(x.ndim)))
        if x is NotImplemented:
            return None
    out = dot_general(x, w, ((x_spec[1:2], w_spec[1:2]), ((), ())), params["precision"], dtype)
    kept = [axis for axis in range(x.ndim) if axis != x_spec[1]]
    out = out.reshape(*(x.shape[axis] for axis in kept), w.shape[w_spec[0]])
    # The features now come last.
    source = dict(zip(out_spec, x_spec, strict=True))
    return out.transpose([[*kept, x_spec[1]].index(source[axis]) for axis in range(x.ndim)])
