"""What dots and convolutions share: quantizing a weight's input, and the product's derivative."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jaxquant._array.qarray import Meta, Operand, QArray, dequantize, rebuild
from jaxquant._array.quantize import quantize
from jaxquant._array.scheme import CONTRACTING, Scheme, reduced_axes, scale_shape
from jaxquant._ops.derivative import with_derivative
from jaxquant._ops.quantize_rows import PER_ROW, quantize_rows_p


def resolved(scheme: Scheme, contracted: Sequence[int], shape: tuple[int, ...]) -> Scheme:
    """`scheme` with "contracting" replaced by axes. Groups go along the longest of them."""
    if scheme.reduce_axis != CONTRACTING:
        return scheme
    axes = sorted(contracted)
    if scheme.group_size is None or not axes:
        reduce_axis = axes[0] if len(axes) == 1 else tuple(axes)
        return dataclasses.replace(scheme, reduce_axis=reduce_axis, group_size=None)
    return dataclasses.replace(scheme, reduce_axis=max(axes, key=lambda axis: shape[axis]))


def as_input(x: Operand, weight: Operand, contracted: Sequence[int]) -> Operand:
    """`x`, quantized if it is float and `weight` has an activation scheme."""
    if isinstance(x, QArray) or not isinstance(weight, QArray) or weight._meta.activation is None:
        return x
    scheme, fixed = resolved(weight._meta.activation, contracted, x.shape), lax.stop_gradient(x)
    shared = reduced_axes(scheme, x.shape)
    rows = x.ndim - len(shared)
    if dataclasses.replace(scheme, reduce_axis=-1) == PER_ROW and shared == tuple(
        range(rows, x.ndim)
    ):
        values, scale = quantize_rows_p.bind(
            fixed.reshape(*x.shape[:rows], math.prod(x.shape[rows:]))
        )
        scale = scale.reshape(scale_shape(scheme, x.shape))
        q = QArray(values.reshape(x.shape), scale, None, Meta(scheme, x.dtype))
    else:
        q = quantize(fixed, scheme)
    # Nothing is clipped, so x itself has the tap's derivative, in forward mode too.
    return rebuild(q, tap=x, requires_grad=True)


def _has_tap(x: Operand) -> bool:
    return isinstance(x, QArray) and x._tap is not None


def bilinear(
    on_codes: Callable[[Any, Any], jax.Array],
    on_floats: Callable[[Any, Any], jax.Array],
    lhs: Operand,
    rhs: Operand,
) -> jax.Array:
    """A product computed by `on_codes`, with the derivative that `on_floats` would have.

    `on_codes` takes operands without taps, at least one a QArray, and is itself differentiable in
    a float operand and in scales.
    """
    if not (_has_tap(lhs) or _has_tap(rhs)):
        return on_codes(lhs, rhs)

    def product(*operands: Operand) -> jax.Array:
        bare = lambda x: rebuild(x, tap=None, requires_grad=False) if _has_tap(x) else x
        return on_codes(*map(bare, operands))

    def term(a: Operand, b: Operand) -> jax.Array:
        # An operand with a tap is dequantized, since a second derivative may have to reach it.
        frozen = any(isinstance(x, QArray) and not _has_tap(x) for x in (a, b))
        return on_codes(a, b) if frozen else on_floats(*dequantize((a, b)))

    def tangent(out: jax.Array, operands: Any, tangents: Any) -> jax.Array:
        (a, b), (d_a, d_b) = operands, tangents
        terms = [term(x, y) for x, y in ((d_a, b), (a, d_b)) if x is not None and y is not None]
        return sum(terms[1:], terms[0]) if terms else lax.full_like(out, 0)

    return with_derivative(product, tangent, [lhs, rhs])
