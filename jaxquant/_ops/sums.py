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
from jaxquant._ops.matrix import Axes, Matrix, Plan, merged
from jaxquant._ops.portable import Layout
from jaxquant._ops.woven import as_woven


def varies(q: QArray, axes: Axes) -> bool:
    return any(q.scale.shape[axis] != 1 for axis in axes)


def is_per_column(w: QArray, contracted: Axes) -> bool:
    return w.zero_point is None and not varies(w, contracted)


def _filled(q: QArray, param: jax.Array, shared: Axes) -> jax.Array:
    """A scale or zero point in q's shape, but for the `shared` axes."""
    shape = [1 if axis in shared else size for axis, size in enumerate(q.shape)]
    return jnp.broadcast_to(blocks.expand(param, q.shape, group_size(q)), shape)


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
        return matrix.times(dot, x, *(merged(p, plan.stored) for p in params))
    if not varies(w, plan.columns) and axis not in plan.summed:
        arrange = lambda p: merged(p, (plan.outer, plan.columns, plan.summed)).astype(working)
        x = x.astype(working) * arrange(scale_of(w, plan.columns))
        out = matrix.times(dot, x)
        if (zero := zero_of(w, plan.columns)) is not None:
            out -= (x * arrange(zero)).sum(-1, keepdims=True)
        return out
    if woven := as_woven(w, plan):
        return dot(x, *woven[0], layout=woven[1])
    scales, size = _grouped(w, plan)
    return matrix.times(dot, x, *(merged(p, plan.stored) for p in scales), group=size)


def _grouped(w: QArray, plan: Plan) -> tuple[list[jax.Array], int | None]:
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
    if not are_known(length := w.shape[last]):
        return filled, None
    run = math.gcd(size or 1, length) if last == axis else length // max(w.scale.shape[last], 1)
    run &= -run  # The kernel's groups are powers of two.
    if run < 2:
        return filled, None
    return [lax.slice_in_dim(p, 0, length, run, last) for p in filled], run


def longest_exact_sum(x_is_affine: bool, w_is_affine: bool) -> int:
    """How many products of 8-bit codes, less any zero points, are sure to fit in an int32."""
    return (2**31 - 1) // ((255 if x_is_affine else 128) * (255 if w_is_affine else 128))


def has_integer_sums(length: int) -> bool:
    """A long sum is cut into pieces, which must be counted beforehand."""
    return are_known(length) or surely(lambda: length <= longest_exact_sum(True, True))


def integer_sums(x: jax.Array, x_zero: Any, w: Matrix, w_zero: Any, dtype: Any) -> jax.Array:
    """The sums of (x - x_zero) * (w - w_zero), exact in int32, as floats."""
    longest, length = longest_exact_sum(x_zero is not None, w_zero is not None), x.shape[2]
    if length > longest:
        values = packing.unpack(w.values, w.layout.packed, w.layout.format)
        form, cuts = w.layout._replace(packed=None), list(range(longest, length, longest))
        parts = [Matrix(part, form, None) for part in jnp.split(values, cuts, 1 + form.transposed)]
        pieces = zip(jnp.split(x, cuts, 2), parts, strict=True)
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
        x_sums = code_dot(x, _row_of_ones(x), layout=Layout(FORMATS["int8"], transposed=True))
        out -= (x_sums if x_zero is None else x_sums - wide(x_zero) * length) * wide(w_zero)
    return out.astype(dtype)


def _with_column_sums(x: jax.Array, w: Matrix) -> tuple[jax.Array, jax.Array]:
    """A row of ones gives them: alone, or joined to x where that copy spares a longer pass."""
    rows, columns = w.layout.result_shape(x, w.values)[1:]
    if surely(lambda: 4 * rows > columns):
        return w.times(code_dot, x), w.times(code_dot, _row_of_ones(x))
    out = w.times(code_dot, jnp.pad(x, ((0, 0), (0, 1), (0, 0)), constant_values=1))
    return out[:, :-1], out[:, -1:]


def _row_of_ones(x: jax.Array) -> jax.Array:
    return lax.full_like(x, 1, shape=(x.shape[0], 1, x.shape[2]))
