"""Reading a weight so that XLA, on a CPU, does not convert it long before its use."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array.symbolic import surely

# A weight of up to this many bytes costs little as floats, and a loop is better off reusing them.
_SMALL = 1 << 16


def _bits(array: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")


def after(x: jax.Array, array: jax.Array, values: jax.Array) -> jax.Array:
    """The same part of the weight whose codes are `values`, which XLA cannot read before it has x.

    Otherwise it converts the weights of all layers first, and holds them all. JAX 0.10 drops an
    optimization barrier too early to prevent that.
    """
    if surely(lambda: values.size <= _SMALL):
        return array
    first, bits = x[(0,) * x.ndim], _bits(array)
    never = ((first > 1) & (first < 0)).astype(bits.dtype)
    return lax.bitcast_convert_type(bits ^ never, array.dtype)


def part(pick: Callable[[jax.Array, Any], jax.Array], array: jax.Array, index: Any) -> jax.Array:
    """`pick(array, index)`, for which XLA would widen the whole of an array of narrow floats."""
    if array.dtype.itemsize > 2 or not jnp.issubdtype(array.dtype, jnp.floating):
        return pick(array, index)
    # Tied to the loop's counter, the cast is not hoisted out of the loop as a copy.
    bits = _bits(lax.optimization_barrier((array, index))[0])
    return lax.bitcast_convert_type(pick(bits, index), array.dtype)
