"""dot_general on QArrays: any dimension numbers, reduced to a batched matrix product on codes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array import blocks, codes, packing
from jaxquant._array.meta import Stack
from jaxquant._array.packing import Packed
from jaxquant._array.qarray import (
    Operand,
    QArray,
    check_codes,
    codes_of,
    dequantize,
    group_size,
    has_adapter,
    has_channel_scales,
    packed,
    packed_axis,
    split_channel,
    unpacked,
)
from jaxquant._array.scheme import CONTRACTING, Scheme, format_of
from jaxquant._ops import layout, portable
from jaxquant._ops.bilinear import as_input, bilinear, dot_places, split_adapter, times_channel
from jaxquant._ops.code_dot import code_dot
from jaxquant._ops.portable import Layout

Axes = Sequence[int]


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
    left_axes, right_axes = numbers[0]
    fused = _quantizes_rows(rhs, lhs, right_axes) or _quantizes_rows(lhs, rhs, left_axes)
    if not fused:
        lhs, rhs = as_input(lhs, rhs, left_axes), as_input(rhs, lhs, right_axes)

    def on_floats(a: jax.Array, b: jax.Array) -> jax.Array:
        return lax.dot_general(a, b, numbers, precision, preferred_element_type=dtype)

    dot = functools.partial(code_dot, precision=precision, quantize=fused)
    on_codes = functools.partial(_on_codes, numbers=numbers, dot=dot, dtype=dtype)
    return bilinear(on_codes, on_floats, lhs, rhs)


def _quantizes_rows(w: Operand, x: Operand, contracted: Axes) -> bool:
    """Whether `code_dot` itself should quantize x: to int8 rows, for a frozen weight."""
    if not isinstance(w, QArray) or isinstance(x, QArray) or w._tap is not None:
        return False
    grouped = blocks.grouped_axis(w.scale.shape, w.shape) in contracted
    plain = _is_per_column(w, contracted) and format_of(w._meta.scheme).is_integer
    plain &= math.prod(w.shape[axis] for axis in contracted) < 2**31 // 128**2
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


class _Plan(NamedTuple):
    """The weight's axes, sorted into the three of a batched matrix."""

    outer: list[int]
    summed: list[int]
    columns: list[int]
    transposed: bool

    @property
    def stored(self) -> tuple[list[int], ...]:
        inner = (self.columns, self.summed) if self.transposed else (self.summed, self.columns)
        return self.outer, *inner


def _plan(w: QArray, contracted: Axes, batch: Axes) -> _Plan:
    """Sorts the axes so that, wherever possible, the codes are read as they lie in memory."""
    position = layout.stored_codes(w).axes
    order = sorted(range(w.ndim), key=lambda axis: position[axis])
    long = [axis for axis in order if w.shape[axis] != 1]
    kinds = "".join("k" if a in contracted else "b" if a in batch else "n" for a in long)
    transposed = kinds.endswith("k")
    head = kinds.rstrip("k").rstrip("n") if transposed else kinds.rstrip("n").rstrip("k")
    # A free axis that lies outside the others is treated as a batch axis.
    leading = long[: len(head)] if "k" not in head and "k" in kinds else []
    outer = [axis for axis in order if axis in batch or axis in leading]
    summed = [axis for axis in order if axis in contracted]
    return _Plan(outer, summed, [a for a in order if a not in outer + summed], transposed)


def _merged(x: jax.Array, groups: Sequence[Axes]) -> jax.Array:
    """Reorders the axes of `x`, and merges each group of them into one."""
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(shape)


def _varies(q: QArray, axes: Axes) -> bool:
    return any(q.scale.shape[axis] != 1 for axis in axes)


def _is_per_column(w: QArray, contracted: Axes) -> bool:
    return w.zero_point is None and not _varies(w, contracted)


def _filled(q: QArray, param: jax.Array, shared: Axes) -> jax.Array:
    """A scale or zero point in q's shape, but for the `shared` axes."""
    shape = [1 if axis in shared else size for axis, size in enumerate(q.shape)]
    return jnp.broadcast_to(blocks.expand(param, q.shape, group_size(q)), shape)


def _zero(q: QArray, shared: Axes) -> jax.Array | None:
    """The zero point of q's codes once they are made signed."""
    if q.zero_point is None:
        return None
    return portable.signed(_filled(q, q.zero_point, shared), format_of(q._meta.scheme))


def _scale(q: QArray, shared: Axes) -> jax.Array:
    return _filled(q, q.scale.astype(jnp.float32), shared)


class _Matrix(NamedTuple):
    """A weight's codes with three axes, and the stack that they can be read from in place."""

    values: jax.Array
    layout: Layout
    stack: Stack | None

    def times(self, dot: Any, x: jax.Array, *scales: jax.Array, group: int | None = None) -> Any:
        form, weight, stack = (
            self.layout._replace(group_size=group),
            (self.values, *scales),
            self.stack,
        )
        if stack is not None:
            # Scales for each column are too small to be worth reading in place.
            large = 1 if form.is_per_column(scales) else len(weight)
            count, wholes = len(stack.values), stack[1 : 1 + large]
            pairs: list[Any] = list(zip(wholes, weight, strict=False))
            if all(len(whole) == count and whole.size == count * one.size for whole, one in pairs):
                stacked = [whole.reshape(count, *one.shape) for whole, one in pairs]
                return dot(x, *stacked, *weight[large:], layout=form, layer=stack.layer)
        return dot(x, *weight, layout=form)


def _as_matrix(w: QArray, plan: _Plan) -> _Matrix:
    """The codes stay packed if that axis ends up whole and innermost."""
    stored, packed, format = layout.stored_codes(w), packed_axis(w), format_of(w._meta.scheme)
    values, where = stored.codes, None
    if packed is not None:
        index, group = next(pair for pair in enumerate(plan.stored) if packed.axis in pair[1])
        long = [axis for axis in group if w.shape[axis] != 1]
        full = w.values.shape[packed.axis] * packing.per_byte(format) == packed.length
        if index and long[-1] == packed.axis and (full or len(long) == 1):
            where = Packed(index, math.prod(w.shape[axis] for axis in group))
        else:
            values = packing.unpack(values, packed._replace(axis=stored.axes[packed.axis]), format)
    groups = [[stored.axes[axis] for axis in group] for group in plan.stored]
    order = [axis for group in groups for axis in group if values.shape[axis] != 1]
    in_place = values is stored.codes and order == sorted(order)
    form = Layout(format, plan.transposed, where)
    return _Matrix(_merged(values, groups), form, stored.stack if in_place else None)


def _on_codes(lhs: Any, rhs: Any, *, numbers: Any, dot: Any, dtype: Any) -> jax.Array:
    # The kernel streams one operand, the weight, past the other: take the larger QArray.
    swap = not isinstance(rhs, QArray) or (isinstance(lhs, QArray) and _larger(lhs, rhs))
    x, w = (rhs, lhs) if swap else (lhs, rhs)
    (x_summed, w_summed), (x_batch, w_batch) = (pair[::-1] if swap else pair for pair in numbers)
    check_codes(w)
    plan = _plan(w, w_summed, w_batch)
    partner = dict(zip((*w_summed, *w_batch), (*x_summed, *x_batch), strict=True))
    rows = [axis for axis in range(x.ndim) if axis not in partner.values()]
    # Where x has none of the outer axes, one copy of it meets every matrix.
    own = any(axis in partner for axis in plan.outer)
    outer_shape = [w.shape[axis] if own else 1 for axis in plan.outer]

    def as_rows(array: jax.Array) -> jax.Array:
        groups = [[partner[a]] if a in partner else [] for a in plan.outer]
        array = _merged(array, [*groups, rows, [partner[a] for a in plan.summed]])
        array = jnp.broadcast_to(array, (*outer_shape, *array.shape[-2:]))
        return array.reshape(math.prod(outer_shape), *array.shape[-2:])

    matrix = _as_matrix(w, plan)
    working = codes.working_dtype(dtype)
    whole = isinstance(x, QArray) and format_of(x._meta.scheme).is_integer
    if (
        whole
        and matrix.layout.format.is_integer
        and not (_varies(x, x_summed) or _varies(w, w_summed))
    ):
        as_columns = lambda param: _merged(param, plan[:3])
        x_zero = jax.tree.map(as_rows, _zero(x, x_summed))
        w_zero = jax.tree.map(as_columns, _zero(w, w_summed))
        x_codes = as_rows(portable.signed(codes_of(x), format_of(x._meta.scheme)))
        out = _integer_sums(x_codes, x_zero, matrix, w_zero, working)
        out *= (as_rows(_scale(x, x_summed)) * as_columns(_scale(w, w_summed))).astype(working)
    else:
        floats = as_rows(x.dequantize() if isinstance(x, QArray) else x)
        floats = floats.astype(working) if working == jnp.float64 else floats
        out = _float_sums(floats, w, matrix, plan, dot)

    # The axes are now (outer, rows, columns); dot_general's are (batch, left, right).
    have = [*plan.outer, *(~axis for axis in rows), *plan.columns]
    free = [axis for axis in range(w.ndim) if axis not in partner], [~axis for axis in rows]
    want = [*w_batch, *free[not swap], *free[swap]]
    out = out.reshape([w.shape[axis] if axis >= 0 else x.shape[~axis] for axis in have])
    return out.transpose([have.index(axis) for axis in want]).astype(dtype)


def _larger(a: QArray, b: QArray) -> bool:
    if a._meta.is_weight != b._meta.is_weight:
        return a._meta.is_weight
    return a.size > b.size


def _float_sums(x: jax.Array, w: QArray, matrix: _Matrix, plan: _Plan, dot: Any) -> jax.Array:
    working = codes.working_dtype(x.dtype)
    axis = blocks.grouped_axis(w.scale.shape, w.shape)
    if _is_per_column(w, plan.summed):
        return matrix.times(dot, x, _merged(_scale(w, plan.summed), plan.stored))
    if not _varies(w, plan.summed):
        arrange = lambda param: _merged(param, plan[:3]).astype(working)
        out = matrix.times(dot, x)
        out -= x.astype(working).sum(-1, keepdims=True) * arrange(_zero(w, plan.summed))
        return out * arrange(_scale(w, plan.summed))
    if not _varies(w, plan.columns) and axis not in plan.summed:
        arrange = lambda p: _merged(p, (plan.outer, plan.columns, plan.summed)).astype(working)
        x = x.astype(working) * arrange(_scale(w, plan.columns))
        out = matrix.times(dot, x)
        if (zero := _zero(w, plan.columns)) is not None:
            out -= (x * arrange(zero)).sum(-1, keepdims=True)
        return out
    scales, size = _grouped(w, plan)
    return matrix.times(dot, x, *(_merged(p, plan.stored) for p in scales), group=size)


def _grouped(w: QArray, plan: _Plan) -> tuple[list[jax.Array], int | None]:
    """The scale and any zero point in a form that survives the merge, and their group size."""
    axis, size = blocks.grouped_axis(w.scale.shape, w.shape), group_size(w)
    params = [p for p in (w.scale, w.zero_point) if p is not None]
    # Groups survive where they lie along a merged axis's last and divide it, or fill it alone.
    if any(
        group[-1:] == [axis] and (len(group) == 1 or w.shape[group[-1]] % (size or 1) == 0)
        for group in plan.stored[1:]
    ):
        shape = [w.scale.shape[a] if a == axis else n for a, n in enumerate(w.shape)]
        return [jnp.broadcast_to(p, shape) for p in params], size
    # Shorter ones may, as where a group ends with each head of attention.
    last, filled = plan.summed[-1], [_filled(w, p, ()) for p in params]
    if not isinstance(length := w.shape[last], int):  # It is symbolic.
        return filled, None
    run = math.gcd(size or 1, length) if last == axis else length // max(w.scale.shape[last], 1)
    run &= -run  # The kernel's groups are powers of two.
    if run < 2:
        return filled, None
    return [lax.slice_in_dim(p, 0, length, run, last) for p in filled], run


def _integer_sums(x: jax.Array, x_zero: Any, w: _Matrix, w_zero: Any, dtype: Any) -> jax.Array:
    """The sums of (x - x_zero) * (w - w_zero), exact in int32, as floats."""
    largest_term = (128 if x_zero is None else 255) * (128 if w_zero is None else 255)
    longest, length = (2**31 - 1) // largest_term, x.shape[2]
    if length > longest:
        values = packing.unpack(w.values, w.layout.packed, w.layout.format)
        form, cuts = w.layout._replace(packed=None), list(range(longest, length, longest))
        parts = [_Matrix(part, form, None) for part in jnp.split(values, cuts, 1 + form.transposed)]
        pieces = zip(jnp.split(x, cuts, 2), parts, strict=True)
        sums = [_integer_sums(a, x_zero, b, w_zero, dtype) for a, b in pieces]
        return sum(sums[1:], sums[0])
    wide = lambda array: array.astype(jnp.int32)
    x_sums = wide(x).sum(-1, keepdims=True, dtype=jnp.int32)
    if x_zero is None:
        out = w.times(code_dot, x)
    else:
        # A row of ones gives the weight's column sums without a second pass over it.
        padded = jnp.pad(x, ((0, 0), (0, 1), (0, 0)), constant_values=1)
        out = w.times(code_dot, padded)
        out = out[:, :-1] - wide(x_zero) * out[:, -1:]
        x_sums -= wide(x_zero) * length
    if w_zero is not None:
        out -= x_sums * wide(w_zero)
    return out.astype(dtype)
