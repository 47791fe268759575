"""What dots and convolutions share: quantizing a weight's input, and the product's derivative."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._array import codes
from jaxquant._array.calibration import MinMax
from jaxquant._array.extras import RANGE, adapter_of, has_marks, without_adapter
from jaxquant._array.meta import Meta
from jaxquant._array.qarray import Operand, QArray, assemble, dequantize, rebuild
from jaxquant._array.scheme import CONTRACTING, Scheme, clips, reduced_axes
from jaxquant._ops.derivative import with_derivative
from jaxquant._ops.quantize_rows import PER_ROW, quantize_rows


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
    if weight._meta.static:
        if RANGE not in weight._extras:  # It is being measured.
            return x
        low, high = (end.reshape((1,) * x.ndim) for end in _static_range(weight, fixed, scheme))
        scale, zero_point = codes.range_parameters(low, high, scheme)
        # No code can stand for NaN, so a row that has one gets a NaN scale.
        scale = jnp.where(jnp.isnan(fixed).any(tuple(contracted), keepdims=True), jnp.nan, scale)
        zero_point = jax.tree.map(lambda zero: jnp.broadcast_to(zero, scale.shape), zero_point)
        values = codes.encode(fixed, scale, zero_point, None, scheme)
    elif (axes := _trailing_axes(scheme, x.shape)) is not None:
        (values, scale), zero_point = quantize_rows(fixed, axes), None
    else:
        scale, zero_point = codes.calibrate(fixed, scheme)
        values = codes.encode(fixed, scale, zero_point, None, scheme)
    # x itself serves as the tap, which gives derivatives in forward mode too.
    if weight._meta.static or clips(scheme):
        x = jnp.where(codes.slopes(fixed, scale, zero_point, None, scheme)[0], x, 0)
    return assemble(values, scale, zero_point, Meta(scheme, x.dtype, requires_grad=True), x)


def _static_range(weight: QArray, x: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    """The weight's range. In QAT, a layer that has not yet been measured takes that of `x`."""
    ends = lax.stop_gradient(weight._extras[RANGE])
    low, high = ends.min(), ends.max()
    if not has_marks(weight._extras):
        return low, high
    # As the observer finds it, so that XLA computes the two as one.
    x, scheme = x.astype(ends.dtype), dataclasses.replace(scheme, calibration=MinMax())
    seen, empty = codes.find_range(jnp.where(jnp.isfinite(x), x, 0), scheme), low == high
    return jnp.where(empty, seen[0], low), jnp.where(empty, seen[1], high)


def _trailing_axes(scheme: Scheme, shape: tuple[int, ...]) -> int | None:
    """If `scheme` is plain int8 over some trailing axes, their number."""
    shared = reduced_axes(scheme, shape)
    plain = dataclasses.replace(scheme, reduce_axis=-1) == PER_ROW
    trailing = tuple(range(len(shape) - len(shared), len(shape)))
    return len(shared) if plain and shared == trailing else None


def dot_places(numbers: Any, side: int) -> dict[int, int]:
    """For each axis of one operand of a dot that meets an axis of the other, that axis."""
    pairs = [*zip(*numbers[0], strict=True), *zip(*numbers[1], strict=True)]
    return {pair[side]: pair[1 - side] for pair in pairs}


def conv_places(numbers: Any, side: int) -> dict[int, int]:
    return {numbers.rhs_spec[1]: numbers.lhs_spec[1]} if side else {}


def times_channel(x: jax.Array, channel: jax.Array, places: dict[int, int]) -> jax.Array | None:
    """`x` times a weight's channel scales, or None if they vary along an axis without a place."""
    varying = [axis for axis, size in enumerate(channel.shape) if size != 1]
    if not set(varying) <= set(places):
        return None
    factor = channel.reshape([channel.shape[axis] for axis in varying])
    factor = factor.transpose(np.argsort([places[axis] for axis in varying]))
    targets = sorted(places[axis] for axis in varying)
    if factor.size:  # A convolution's feature groups repeat the channels.
        factor = jnp.tile(
            factor, [x.shape[to] // n for to, n in zip(targets, factor.shape, strict=True)]
        )
    working = codes.working_dtype(x.dtype)
    return x.astype(working) * lax.broadcast_in_dim(factor.astype(working), x.shape, targets)


def split_adapter(x: Operand) -> tuple[Operand, dict[str, jax.Array]]:
    if not isinstance(x, QArray):
        return x, {}
    return rebuild(x, extras=without_adapter(x._extras)), adapter_of(x._extras)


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
