"""dot_general on QArrays: any dimension numbers, reduced to a batched matrix product on codes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array import blocks, codes
from jaxquant._array.qarray import (
    Operand,
    QArray,
    check_codes,
    codes_of,
    dequantize,
    has_adapter,
    has_channel_scales,
    packed,
    split_channel,
    unpacked,
)
from jaxquant._array.scheme import CONTRACTING, Scheme, format_of
from jaxquant._array.symbolic import surely
from jaxquant._ops import portable
from jaxquant._ops.bilinear import as_input, bilinear, dot_places, split_adapter, times_channel
from jaxquant._ops.code_dot import code_dot
from jaxquant._ops.matrix import Axes, arranged, as_matrix, plan_for
from jaxquant._ops.sums import (
    float_sums,
    has_integer_sums,
    integer_sums,
    is_per_column,
    longest_exact_sum,
    scale_of,
    varies,
    zero_of,
)


def dot_general(lhs: Operand, rhs: Operand, numbers: Any, precision: Any, dtype: Any) -> jax.Array:
    """As `lax.dot_general`, with a QArray on either side or both, giving `dtype`."""
    return _dot_general(packed((lhs, rhs)), numbers, precision, dtype)


# Jitted so that a model's repeated layers are traced and lowered once.
@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _dot_general(operands: Any, numbers: Any, precision: Any, dtype: Any) -> jax.Array:
    lhs, rhs = unpacked(operands)
    if has_adapter(lhs) or has_adapter(rhs):
        return _with_adapter(lhs, rhs, numbers, precision, dtype)
    if has_channel_scales(lhs) or has_channel_scales(rhs):
        return _with_channel_scales(lhs, rhs, numbers, precision, dtype)
    left, right = zip(*numbers, strict=True)  # Each has its contracted axes, and its batch axes.
    fused = _quantizes_rows(rhs, lhs, *right) or _quantizes_rows(lhs, rhs, *left)
    if not fused:
        lhs, rhs = as_input(lhs, rhs, left[0]), as_input(rhs, lhs, right[0])

    def on_floats(a: jax.Array, b: jax.Array) -> jax.Array:
        return lax.dot_general(a, b, numbers, precision, preferred_element_type=dtype)

    dot = functools.partial(code_dot, precision=precision, quantize=fused)
    on_codes = functools.partial(_on_codes, numbers=numbers, dot=dot, dtype=dtype)
    return bilinear(on_codes, on_floats, lhs, rhs)


def _quantizes_rows(w: Operand, x: Operand, contracted: Axes, batch: Axes) -> bool:
    """Whether `code_dot` itself should quantize x: to int8 rows, for a frozen weight."""
    if not isinstance(w, QArray) or isinstance(x, QArray) or w._tap is not None:
        return False
    grouped = blocks.grouped_axis(w.scale.shape, w.shape) in contracted
    # A group can also be a whole axis among several, as one head of attention is.
    grouped |= varies(w, contracted) and varies(w, plan_for(w, contracted, batch).columns)
    plain = is_per_column(w, contracted) and format_of(w._meta.scheme).is_integer
    length = math.prod(w.shape[axis] for axis in contracted)
    plain &= surely(lambda: length <= longest_exact_sum(False, False))
    return (grouped or plain) and w._meta.activation == Scheme(reduce_axis=CONTRACTING)


def _with_adapter(lhs: Any, rhs: Any, numbers: Any, precision: Any, dtype: Any) -> jax.Array:
    """The base's product plus the adapter's, which never builds a weight-sized array."""
    side = int(has_adapter(rhs))
    operands = [lhs, rhs]
    x, (base, adapter) = dequantize(operands[1 - side]), split_adapter(operands[side])
    operands[side] = base
    # As an einsum: the weight's axes are numbered, then x's, then the rank.
    shared = dot_places(numbers, 1 - side)
    x_axes = [shared.get(axis, base.ndim + axis) for axis in range(x.ndim)]
    free = [a for a in x_axes if a >= base.ndim], [a for a in range(base.ndim) if a not in x_axes]
    out_axes = [*numbers[1][side], *free[1 - side], *free[side]]
    working, rank = codes.working_dtype(dtype), base.ndim + x.ndim
    terms = [x.astype(working), x_axes]
    for factor in adapter.values():
        own = [axis for axis in range(base.ndim) if factor.shape[axis] == base.shape[axis]]
        factor = factor.reshape(*(base.shape[axis] for axis in own), factor.shape[-1])
        terms += [factor.astype(working), [*own, rank]]
    # An axis that the weight was broadcast along is in neither factor.
    present = [axis for axis in out_axes if any(axis in axes for axes in terms[1::2])]
    delta = jnp.einsum(*terms, present, precision=precision)
    delta = jnp.expand_dims(delta, [i for i, axis in enumerate(out_axes) if axis not in present])
    return dot_general(operands[0], operands[1], numbers, precision, dtype) + delta.astype(dtype)


def _with_channel_scales(lhs: Any, rhs: Any, numbers: Any, precision: Any, dtype: Any) -> jax.Array:
    """Applies a weight's channel scales to the other operand, or failing that to the result."""
    side, working = int(has_channel_scales(rhs)), codes.working_dtype(dtype)
    operands = [lhs, rhs]
    x, w = operands[1 - side], operands[side]
    base, channel = split_channel(w)

    def product(x: Operand, w: Operand) -> jax.Array:
        operands[1 - side], operands[side] = x, w
        return dot_general(operands[0], operands[1], numbers, precision, working)

    partner, batch = dot_places(numbers, side), numbers[1][side]
    if (scaled := times_channel(dequantize(x), channel, partner)) is not None:
        return product(scaled, base).astype(dtype)
    free = [axis for axis in range(w.ndim) if axis not in partner]
    first = len(batch) + side * (x.ndim - len(partner))
    in_result = {a: i for i, a in enumerate(batch)} | {a: first + i for i, a in enumerate(free)}
    out = times_channel(product(x, base), channel, in_result)
    return (product(x, w.dequantize()) if out is None else out).astype(dtype)


def _on_codes(lhs: Any, rhs: Any, *, numbers: Any, dot: Any, dtype: Any) -> jax.Array:
    # The kernel streams one operand, the weight, past the other: take the larger QArray.
    swap = not isinstance(rhs, QArray) or (isinstance(lhs, QArray) and _larger(lhs, rhs))
    x, w = (rhs, lhs) if swap else (lhs, rhs)
    (x_summed, w_summed), (x_batch, w_batch) = (pair[::-1] if swap else pair for pair in numbers)
    check_codes(w)
    plan = plan_for(w, w_summed, w_batch)
    partner = dict(zip((*w_summed, *w_batch), (*x_summed, *x_batch), strict=True))
    rows = [axis for axis in range(x.ndim) if axis not in partner.values()]
    # Where x lacks an outer axis, one copy of it meets every matrix.
    leading = [*map(partner.get, plan.outer), *rows] + [None] * (not rows)
    as_rows = lambda array: arranged(array, [*leading, *map(partner.get, plan.summed)])
    matrix = as_matrix(w, plan)
    working = codes.working_dtype(dtype)
    whole = isinstance(x, QArray) and format_of(x._meta.scheme).is_integer
    if (
        whole
        and matrix.layout.format.is_integer
        and has_integer_sums(math.prod(w.shape[axis] for axis in w_summed))
        and not (varies(x, x_summed) or varies(w, w_summed))
    ):
        x_codes = as_rows(portable.signed(codes_of(x), format_of(x._meta.scheme)))
        per_row = lambda param: matrix.layout.per_row(as_rows(param))
        per_column = lambda param: matrix.layout.per_column(arranged(param, plan.order), x_codes)
        x_zero = jax.tree.map(per_row, zero_of(x, x_summed))
        w_zero = jax.tree.map(per_column, zero_of(w, w_summed))
        out = integer_sums(x_codes, x_zero, matrix, w_zero, working)
        out *= (per_row(scale_of(x, x_summed)) * per_column(scale_of(w, w_summed))).astype(working)
    else:
        floats = as_rows(x.dequantize() if isinstance(x, QArray) else x)
        floats = floats.astype(working) if working == jnp.float64 else floats
        out = float_sums(floats, w, matrix, plan, dot)

    # The axes are now (outer, rows, columns); dot_general's are (batch, left, right).
    have = [*plan.outer, *(~axis for axis in rows), *plan.columns]
    free = [axis for axis in range(w.ndim) if axis not in partner], [~axis for axis in rows]
    want = [*w_batch, *free[not swap], *free[swap]]
    out = out.reshape([w.shape[axis] if axis >= 0 else x.shape[~axis] for axis in have])
    return out.transpose([have.index(axis) for axis in want]).astype(dtype)


def _larger(a: QArray, b: QArray) -> bool:
    if a._meta.is_weight != b._meta.is_weight:
        return a._meta.is_weight
    return surely(lambda: a.size > b.size)
