"""Gives a function of QArrays a derivative in the floats that they stand for."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._array import blocks, codes, extras, taps
from jaxquant._array.qarray import Operand, QArray, group_size, packed, steps_of, unpacked


def with_derivative(
    fn: Callable[..., Any], tangent: Callable[[Any, Any, Any], Any], operands: Sequence[Operand]
) -> Any:
    """`fn(*operands)`, with the tangent `tangent(result, operands, float tangents or None)`."""

    call = jax.custom_jvp(lambda tree: fn(*unpacked(tree)))

    def call_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        out, operands = call(*primals), unpacked(*primals)
        return out, tangent(out, operands, list(map(_float_tangent, operands, tangents[0][0])))

    call.defjvp(call_jvp, symbolic_zeros=True)
    return call(packed(operands))


def _float_tangent(x: Operand, tangent: Any) -> jax.Array | None:
    """The tangent of the float array that `x` stands for, or None if that is zero."""
    if isinstance(x, tuple):  # Not an operand, but something that is passed through.
        return None
    if not isinstance(x, QArray):
        return None if taps.is_zero(tangent) or tangent.dtype == jax.dtypes.float0 else tangent
    if x._tap is not None:
        return None if taps.is_zero(tangent._tap) else tangent._tap
    terms, working = [], codes.working_dtype(x.dtype)
    spread = lambda param: blocks.expand(param.astype(working), x.shape, group_size(x))
    channel = lambda q: q._extras[extras.CHANNEL][..., 0].astype(working)
    scaled = extras.CHANNEL in x._extras
    if not taps.is_zero(tangent.scale):
        terms.append(steps_of(x, working) * spread(tangent.scale) * (channel(x) if scaled else 1))
    if scaled and not taps.is_zero(tangent._extras[extras.CHANNEL]):
        terms.append(steps_of(x, working) * spread(x.scale) * channel(tangent))
    adapter = extras.adapter_of(x._extras)
    for name in adapter:
        if not taps.is_zero(tangent._extras[name]):
            terms.append(extras.adapter_delta(**{**adapter, name: tangent._extras[name]}))
    return jnp.broadcast_to(sum(terms), x.shape).astype(x.dtype) if terms else None
