"""quantize and fake_quantize, with their straight-through derivatives."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array import blocks, checks, codes, taps
from jaxquant._array.calibration import MinMax
from jaxquant._array.meshes import summed
from jaxquant._array.meta import Meta
from jaxquant._array.packing import storage
from jaxquant._array.qarray import QArray, assemble, packed_axis, rebuild
from jaxquant._array.scheme import Scheme, clips

_INT8 = Scheme()


def quantize(
    x: Any,
    scheme: Scheme = _INT8,
    *,
    scale: Any = None,
    zero_point: Any = None,
    key: jax.Array | None = None,
    requires_grad: bool = False,
) -> QArray:
    """Quantizes an array: `code = clip(round_half_even(x / scale) + zero_point)`.

    The gradient passes straight through: 1 where a code needed no clipping, and 0 elsewhere.

    Args:
        x: A float array.
        scheme: The format, and which elements share a scale.
        scale: Positive scales to use in place of calibrating, in the `keepdims` shape of the
            reduction, with one entry per group on a grouped axis.
        zero_point: The codes of zero, to go with `scale` when the scheme is not symmetric.
        key: A PRNG key, which makes the rounding stochastic.
        requires_grad: Lets `jq.grad` differentiate with respect to the result, and lets
            gradients follow it into and out of `jit`, `scan`, `vmap` and `checkpoint`.

    Examples:
        >>> jq.quantize(jnp.array([-1.8, -1.0, 0.0, 0.5])).int_repr().tolist()
        [-127, -71, 0, 35]
    """
    call, operands = _prepare(x, scheme, scale, zero_point, key)
    x, scale, zero_point, key = operands
    tap: Any
    if taps.is_traced(x, scale):
        values, tap = _quantize(call, *operands)
    else:
        values = codes.encode(*operands, scheme)
        tap = taps.blank(x.shape, x.dtype) if requires_grad else None
    q = assemble(values, scale, zero_point, Meta(scheme, x.dtype))
    return rebuild(q, tap=tap, requires_grad=bool(requires_grad) or call.differentiated)


def fake_quantize(
    x: Any,
    scheme: Scheme = _INT8,
    *,
    scale: Any = None,
    zero_point: Any = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """`dequantize(quantize(x, ...))`, bit for bit, except that a NaN always stays NaN.

    Unlike that pair it has forward-mode derivatives. It is differentiable in `x` and, as in
    learned step size quantization (LSQ), in a given `scale`.
    """
    call, operands = _prepare(x, scheme, scale, zero_point, key)
    return _fake_quantize(call, *operands)


def requantize(q: QArray, x: jax.Array, key: jax.Array | None = None) -> QArray:
    """`x` in q's format. The range is min-max, since clipping again and again would shrink it."""
    if q.channel_scale is not None:
        x = x / q.channel_scale.astype(x.dtype)
    scheme = dataclasses.replace(q.scheme, calibration=MinMax())
    values, scale, zero_point = codes.recode(lax.stop_gradient(x), q.scale, key, scheme)
    new = assemble(values, scale, zero_point, Meta(scheme, q.dtype))
    packed = packed_axis(q)  # Kept, so that the structure stays the same.
    axes = [] if packed is None else [packed.axis]
    frozen = rebuild(
        q,
        **storage(new.values, new.scale, q.scheme, packed_axis(new), axes),
        scale=new.scale,
        zero_point=new.zero_point,
        tap=None,
        requires_grad=False,
    )
    return frozen.with_grad(True) if q.requires_grad else frozen


@dataclasses.dataclass(eq=False)
class _Call:
    scheme: Scheme
    may_clip: bool
    # Set when the forward rule runs. If that happens before quantize returns, it is directly
    # under grad, and the tap can be a leaf without changing what an outer jit or vmap sees.
    differentiated: bool = False


def _prepare(
    x: Any, scheme: Scheme, scale: Any, zero_point: Any, key: Any
) -> tuple[_Call, tuple[jax.Array, jax.Array, jax.Array | None, Any]]:
    x = summed(checks.checked_floats(x.dequantize() if isinstance(x, QArray) else x))
    call = _Call(checks.checked_scheme(scheme), may_clip=scale is not None or clips(scheme))
    if key is not None and not isinstance(key, jax.Array):
        raise TypeError(f"key must be a PRNG key, such as jax.random.key(0), not {key!r}.")
    if scale is not None:
        scale, zero_point = checks.checked_parameters(
            scheme, x.shape, scale, zero_point, positive=True
        )
    elif zero_point is not None:
        raise ValueError("A zero_point was given without a scale. Pass both, or neither.")
    else:
        scale, zero_point = codes.calibrate(lax.stop_gradient(x), scheme)
    return call, (x, scale, zero_point, key)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _quantize(call: _Call, x: jax.Array, *parameters: Any) -> tuple[jax.Array, jax.Array]:
    scale, zero_point, key = parameters
    values = codes.encode(x, scale, zero_point, key, call.scheme)
    # The tap is zero, but made from the codes so that vmap batches it with them; a constant
    # would receive the sum of the batch's cotangents.
    return values, (lax.bitcast_convert_type(values, jnp.int8) * 0).astype(x.dtype)


def _quantize_forward(call: _Call, *operands: Any) -> tuple[Any, Any]:
    call.differentiated = True
    return _quantize(call, *operands), operands if call.may_clip else None


def _quantize_backward(call: _Call, operands: Any, cotangents: Any) -> tuple[Any, ...]:
    cotangent = cotangents[1]
    if operands is None:
        return cotangent, None, None, None
    x, scale, zero_point, key = operands
    inside, slope = codes.slopes(x, scale, zero_point, key, call.scheme)
    terms = cotangent.astype(slope.dtype) * slope
    d_scale = blocks.sum_blocks(terms, scale.shape, call.scheme.group_size)
    return jnp.where(inside, cotangent, 0), d_scale.astype(scale.dtype), None, None


_quantize.defvjp(_quantize_forward, _quantize_backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fake_quantize(call: _Call, x: jax.Array, *parameters: Any) -> jax.Array:
    scale, zero_point, key = parameters
    values = codes.encode(x, scale, zero_point, key, call.scheme)
    y = codes.decode(values, scale, zero_point, call.scheme, x.dtype)
    return jnp.where(jnp.isnan(x), x, y)


@_fake_quantize.defjvp
def _fake_quantize_jvp(call: _Call, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, scale, zero_point, key = primals
    d_x, d_scale = tangents[:2]
    y = _fake_quantize(call, *primals)
    if not call.may_clip:
        return y, d_x
    inside, slope = codes.slopes(x, scale, zero_point, key, call.scheme)
    d_scale = blocks.expand(d_scale, x.shape, call.scheme.group_size).astype(slope.dtype)
    return y, jnp.where(inside, d_x, 0) + (slope * d_scale).astype(y.dtype)
