"""Gives a function of QArrays a derivative in the floats that they stand for."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxquant._array import blocks, codes, taps
from jaxquant._array.qarray import Operand, QArray, carrying_taps, group_size, rebuild


def with_derivative(
    fn: Callable[..., Any], tangent: Callable[[Any, Any, Any], Any], operands: Sequence[Operand]
) -> Any:
    """`fn(*operands)`, with the tangent `tangent(result, operands, float tangents or None)`."""

    def whole(operands: Any, hints: Any) -> list[Operand]:
        pairs = zip(operands, hints, strict=True)
        return [x if hint is None else rebuild(x, transposed=hint) for x, hint in pairs]

    @jax.custom_jvp
    def call(operands: Any, hints: Any) -> Any:
        return fn(*whole(operands, hints))

    def call_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        out, operands = call(*primals), whole(*primals)
        return out, tangent(out, operands, list(map(_float_tangent, operands, tangents[0])))

    call.defjvp(call_jvp, symbolic_zeros=True)
    # Flattening drops a QArray's transposition, so that is passed beside it.
    hints = [x._transposed if isinstance(x, QArray) else None for x in operands]
    return call(carrying_taps(list(operands)), hints)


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
