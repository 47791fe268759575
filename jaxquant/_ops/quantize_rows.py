"""The primitive that quantizes activations to int8 with a scale per row.

It gives what `quantize` does. In XLA operations that is ten fusions for every layer, which more
than doubles a model's compile time on a CPU; the native kernel makes it one call.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxquant._array import codes
from jaxquant._array.eager import eager
from jaxquant._array.scheme import Scheme
from jaxquant._ops import native

PER_ROW = Scheme("int8", reduce_axis=-1)

quantize_rows_p = Primitive("quantize_rows")
quantize_rows_p.multiple_results = True
quantize_rows_p.def_impl(eager(quantize_rows_p))


def quantize_rows(x: jax.Array, axes: int = 1) -> Any:
    """Codes and scales, where a row is the last `axes` axes.

    A reshape would do, but XLA fuses it into whatever computes x, which then runs far slower.
    """
    return quantize_rows_p.bind(x, axes=axes)


@quantize_rows_p.def_abstract_eval
def _abstract(x: Any, *, axes: int) -> list[Any]:
    like_x = lambda shape, dtype: x.update(shape=shape, dtype=jnp.dtype(dtype), weak_type=False)
    return [like_x(x.shape, "int8"), like_x(x.shape[: x.ndim - axes] + (1,) * axes, "float32")]


def _batch(operands: Any, mapped: Any, *, axes: int) -> tuple[Any, tuple[int, int]]:
    return quantize_rows(jnp.moveaxis(operands[0], mapped[0], 0), axes), (0, 0)


def _in_xla(x: jax.Array, *, axes: int) -> tuple[jax.Array, jax.Array]:
    scale, _ = codes.calibrate(x, Scheme("int8", reduce_axis=tuple(range(-axes, 0))))
    return codes.encode(x, scale, None, None, PER_ROW), scale


def _natively(x: jax.Array, *, axes: int) -> Any:
    return native.quantize_rows(x, _abstract(jax.typeof(x), axes=axes))


def _lower_cpu(ctx: mlir.LoweringRuleContext, x: Any, *, axes: int) -> Any:
    return mlir.lower_fun(_natively if native.kernel_for(ctx) else _in_xla)(ctx, x, axes=axes)


batching.primitive_batchers[quantize_rows_p] = _batch
mlir.register_lowering(quantize_rows_p, mlir.lower_fun(_in_xla))
mlir.register_lowering(quantize_rows_p, _lower_cpu, platform="cpu")
