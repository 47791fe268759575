"""Gives a function of QArrays a derivative in the floats that they stand for."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxquant._array import blocks, codes, taps
from jaxquant._array.qarray import Operand, QArray, group_size, packed, unpacked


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


@jax.custom_jvp
def substitute_value(x: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, with the derivative of `x`."""
    return value


substitute_value.defjvp(lambda primals, tangents: (substitute_value(*primals), tangents[0]))


def _float_tangent(x: Operand, tangent: Any) -> jax.Array | None:
    """The tangent of the float array that `x` stands for, or None if that is zero."""
    if not isinstance(x, QArray):
        return None if taps.is_zero(tangent) or tangent.dtype == jax.dtypes.float0 else tangent
    if x._tap is not None:
        return None if taps.is_zero(tangent._tap) else tangent._tap
    if taps.is_zero(tangent.scale):
        return None
    d_scale = blocks.expand(tangent.scale, x.shape, group_size(x))
    steps = codes.centred(x.values, x.zero_point, group_size(x), d_scale.dtype)
    return (steps * d_scale).astype(x.dtype)
