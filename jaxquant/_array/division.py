"""Correctly rounded division. A quotient that is off by one bit moves a code at a tie."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxquant._array.eager import eager

_divide_p = Primitive("exact_divide")


def divide(x: jax.Array, divisor: jax.Array | float) -> jax.Array:
    """`x / divisor`, with the same bits eagerly, under `jit` and `vmap`, and on a CPU or a GPU."""
    # XLA turns division by a constant or a broadcast into a product. It leaves alone a divisor
    # that depends on the dividend, and NaN / NaN is NaN anyway.
    divisor = jnp.where(jnp.isnan(x), x, divisor)
    return _divide_p.bind(jnp.broadcast_to(x, divisor.shape).astype(divisor.dtype), divisor)


def _through_float64(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """For NVIDIA's GPUs, where XLA's float32 division is approximate.

    A quotient of float32s is at least 2^-49 of itself from any tie, so two roundings in float64 do
    no harm. A plain float64 division would be narrowed to float32 again by the compiler.
    """
    if x.dtype != jnp.float32:
        return lax.div(x, divisor)
    with jax.enable_x64(True):
        return (x.astype(jnp.float64) * (1 / divisor.astype(jnp.float64))).astype(x.dtype)


def _jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    out, (dx, ddivisor) = _divide_p.bind(*primals), map(ad.instantiate_zeros, tangents)
    return out, (dx - out * ddivisor) / primals[1]


def _batch(operands: Any, axes: Any) -> tuple[jax.Array, int]:
    # The divisor depends on the dividend, so it is always batched.
    size = operands[1].shape[axes[1]]
    fronted = (batching.bdim_at_front(x, a, size) for x, a in zip(operands, axes, strict=True))
    return _divide_p.bind(*fronted), 0


_divide_p.def_abstract_eval(lambda x, divisor: divisor)
_divide_p.def_impl(eager(_divide_p))
ad.primitive_jvps[_divide_p] = _jvp
batching.primitive_batchers[_divide_p] = _batch
mlir.register_lowering(_divide_p, mlir.lower_fun(lax.div, multiple_results=False))
mlir.register_lowering(
    _divide_p, mlir.lower_fun(_through_float64, multiple_results=False), platform="cuda"
)
