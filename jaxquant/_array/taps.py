"""Taps: the way a gradient gets past integer codes.

Codes cannot have a cotangent. So a QArray that takes part in differentiation has a *tap*: a float
array of its shape whose value nothing reads. Whatever consumes the QArray sends its cotangent to
the tap, and whatever produced the QArray picks it up there.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxquant._array import blocks, codes
from jaxquant._array.scheme import Scheme


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


@jax.custom_jvp
def substitute_value(x: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, with the derivative of `x`."""
    return value


substitute_value.defjvp(lambda primals, tangents: (substitute_value(*primals), tangents[0]))


def is_zero(tangent: Any) -> bool:
    return tangent is None or isinstance(tangent, SymbolicZero)


def blank(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A tap that takes no memory, and that `jit` prunes from its arguments."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def is_blank(tap: Any) -> bool:
    return isinstance(tap, np.ndarray) and not any(tap.strides)


@jax.jit  # An eager shard_map refuses symbolic zeros outside one.
def tripwire(scale: jax.Array, tap: jax.Array) -> jax.Array:
    """The scale, for a QArray that leaves its tap behind: a cotangent for it is an error."""
    return _tripwire(scale, tap)


@jax.custom_vjp
def _tripwire(scale: jax.Array, tap: jax.Array) -> jax.Array:
    return scale


def _tripwire_forward(scale: Any, tap: Any) -> tuple[jax.Array, None]:
    return _tripwire(scale.value, tap.value), None


def _tripwire_backward(_: None, cotangent: Any) -> tuple[None, None]:
    if is_zero(cotangent):
        return None, None
    raise TypeError(
        "The gradient of a QArray cannot reach the array that it was quantized from: it was made "
        "inside jit, scan or checkpoint, and then passed to or returned from another "
        "transformation (most jnp functions are jitted). Make it with "
        "jq.quantize(x, requires_grad=True), or dequantize it first. If no gradient is wanted, "
        "quantize jax.lax.stop_gradient(x)."
    )


_tripwire.defvjp(_tripwire_forward, _tripwire_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def dequantize(
    scheme: Scheme, dtype: Any, values: Any, scale: Any, zero_point: Any, tap: Any
) -> jax.Array:
    """Decodes unpacked codes. The cotangent goes to the tap, or without one to the scale."""
    return codes.decode(values, scale, zero_point, scheme, dtype)


def _dequantize_forward(scheme: Scheme, dtype: Any, *primals: Any) -> tuple[Any, Any]:
    values, scale, zero_point, tap = primals
    # Calling the function itself keeps this rule in force for higher derivatives.
    x = dequantize(scheme, dtype, values, scale, zero_point, tap)
    return x, (values, scale, zero_point) if tap is None else None


def _dequantize_backward(scheme: Scheme, dtype: Any, saved: Any, cotangent: Any) -> Any:
    if saved is None:
        return None, None, None, cotangent
    values, scale, zero_point = saved
    working = codes.working_dtype(dtype)
    terms = cotangent.astype(working) * codes.centred(values, zero_point, scheme, working)
    return (
        None,
        blocks.sum_blocks(terms, scale.shape, scheme.group_size).astype(scale.dtype),
        None,
        None,
    )


dequantize.defvjp(_dequantize_forward, _dequantize_backward)
