"""A product's sums on codes, with scales and zero points applied where they cost least."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array import blocks, codes, packing
from jaxquant._array.formats import FORMATS
from jaxquant._array.qarray import QArray, group_size
from jaxquant._array.scheme import format_of
from jaxquant._array.symbolic import are_known, surely
from jaxquant._ops import portable
from jaxquant._ops.code_dot import code_dot
from jaxquant._ops.matrix import Axes, Matrix, Plan, arranged
from jaxquant._ops.portable import Layout


def varies(q: QArray, axes: Axes) -> bool:
    return any(q.scale.shape[axis] != 1 for axis in axes)


def is_per_column(w: QArray, contracted: Axes) -> bool:
    return w.zero_point is None and not varies(w, contracted)


def _filled(q: QArray, param: jax.Array, shared: Axes) -> jax.Array:
    """A scale or zero point in q's shape, but for the `shared` axes."""
    shape = tuple(1 if axis in shared else size for axis, size in enumerate(q.shape))
    return blocks.filled(param, shape, group_size(q))


def zero_of(q: QArray, shared: Axes) -> jax.Array | None:
    """The zero point of q's codes once they are made signed."""
    if q.zero_point is None:
        return None
    return portable.signed(_filled(q, q.zero_point, shared), format_of(q._meta.scheme))


def scale_of(q: QArray, shared: Axes) -> jax.Array:
    return _filled(q, q.scale.astype(jnp.float32), shared)


def float_sums(x: jax.Array, w: QArray, matrix: Matrix, plan: Plan, dot: Any) -> jax.Array:
    working = codes.working_dtype(x.dtype)
    axis = blocks.grouped_axis(w.scale.shape, w.shape)
    if not varies(w, plan.summed):
        params = [scale_of(w, plan.summed)]
        # Taken off a whole sum, a zero point would leave that sum's rounding error in the result.
        if w.zero_point is not None:
            params.append(_filled(w, w.zero_point, plan.summed))
        return matrix.times(dot, x, *(arranged(p, plan.order) for p in params))
    if not varies(w, plan.columns) and axis not in plan.summed:
        rows = matrix.layout.rows(x)
        like_x = lambda p: arranged(p, [*plan.outer, *[None] * len(rows), *plan.summed])
        x = x.astype(working) * like_x(scale_of(w, plan.columns)).astype(working)
        out = matrix.times(dot, x)
        if (zero := zero_of(w, plan.columns)) is not None:
            sums = (x * like_x(zero).astype(working)).sum(range(rows.stop, x.ndim), keepdims=True)
            out -= matrix.layout.per_row(sums)
        return out
    params = [arranged(p, plan.order) for p in (w.scale, w.zero_point) if p is not None]
    return matrix.times(dot, x, *params, group=group_size(w))


def longest_exact_sum(x_is_affine: bool, w_is_affine: bool) -> int:
    """How many products of 8-bit codes, less any zero points, are sure to fit in an int32."""
    return (2**31 - 1) // ((255 if x_is_affine else 128) * (255 if w_is_affine else 128))


def has_integer_sums(length: int) -> bool:
    """A long sum is cut into pieces, which must be counted beforehand."""
    return are_known(length) or surely(lambda: length <= longest_exact_sum(True, True))


def integer_sums(x: jax.Array, x_zero: Any, w: Matrix, w_zero: Any, dtype: Any) -> jax.Array:
    """The sums of (x - x_zero) * (w - w_zero), exact in int32, as floats.

    Each zero point has the result's axes.
    """
    form, first = w.layout, w.layout.rows(x).stop
    longest = longest_exact_sum(x_zero is not None, w_zero is not None)
    if (length := math.prod(x.shape[first:])) > longest:
        axis = _longest(x, range(first, x.ndim))
        step = max(longest * x.shape[axis] // length, 1)
        cuts = list(range(step, x.shape[axis], step))
        values = packing.unpack(w.values, form.packed, form.format)
        parts = jnp.split(values, cuts, form.summed[axis - first])
        matrices = [Matrix(part, form._replace(packed=None), None) for part in parts]
        pieces = zip(jnp.split(x, cuts, axis), matrices, strict=True)
        sums = [integer_sums(a, x_zero, b, w_zero, dtype) for a, b in pieces]
        return sum(sums[1:], sums[0])
    wide = lambda array: array.astype(jnp.int32)
    if x_zero is None:
        out = w.times(code_dot, x)
    else:
        out, w_sums = _with_column_sums(x, w)
        out -= wide(x_zero) * w_sums
    if w_zero is not None:
        # As a product, since a reduction would first make a copy of x in int32.
        ranks = form.ranks[0], len(form.rows(x)), len(form.summed)
        plain = Layout(FORMATS["int8"], transposed=True, ranks=ranks)
        x_sums = code_dot(x, _row_of_ones(x, form), layout=plain)
        x_sums = x_sums.reshape(x.shape[:first] + (1,) * len(form.columns))
        out -= (x_sums if x_zero is None else x_sums - wide(x_zero) * length) * wide(w_zero)
    return out.astype(dtype)


def _longest(x: jax.Array, axes: Axes) -> int:
    return max(axes, key=lambda axis: x.shape[axis] if are_known(x.shape[axis]) else math.inf)


def _with_column_sums(x: jax.Array, w: Matrix) -> tuple[jax.Array, jax.Array]:
    """A row of ones gives them: alone, or joined to x where that copy spares a longer pass."""
    rows, shape = w.layout.rows(x), w.layout.result_shape(x, w.values)
    count = math.prod(shape[axis] for axis in rows)
    if surely(lambda: 4 * count > math.prod(shape[rows.stop :])):
        return w.times(code_dot, x), w.times(code_dot, _row_of_ones(x, w.layout))
    axis = _longest(x, rows)
    padding = blocks.replaced([(0, 0)] * x.ndim, axis, (0, 1))
    both = w.times(code_dot, jnp.pad(x, padding, constant_values=1))
    out, sums = jnp.split(both, [shape[axis]], axis)
    return out, sums


def _row_of_ones(x: jax.Array, layout: Layout) -> jax.Array:
    rows = layout.rows(x)
    return lax.full_like(x, 1, shape=[1 if a in rows else n for a, n in enumerate(x.shape)])
