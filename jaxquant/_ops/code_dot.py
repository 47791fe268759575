"""The primitive under every quantized dot, with its derivatives, batching and lowerings."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxquant._ops import native, portable
from jaxquant._ops.portable import Layout

code_dot_p = Primitive("quantized_dot")
code_dot_p.def_impl(native.eager(code_dot_p))


def code_dot(
    x: jax.Array, values: jax.Array, *scales: jax.Array, layout: Layout, precision: Any = None
) -> jax.Array:
    """x (b, m, k) times the levels of codes (b, k, n), or (b, n, k) if transposed: (b, m, n).

    A float x gives float32 (float64 for float64), and an int8 x gives sums that wrap in int32.
    Without `scales`, uint8 codes count as their value less 128. `scales` is a scale and
    perhaps a zero point, for a float x and a weight whose scale varies along both k and n.
    """
    return code_dot_p.bind(x, values, *scales, layout=layout, precision=precision)


@code_dot_p.def_abstract_eval
def _abstract(x: Any, values: Any, *scales: Any, layout: Layout, **_: Any) -> Any:
    shape = (*x.shape[:2], layout.shape(values)[1 if layout.transposed else 2])
    return x.update(shape=shape, dtype=jnp.dtype(portable.result_dtype(x.dtype)), weak_type=False)


def _transpose(cotangent: Any, x: Any, values: Any, *scales: Any, **params: Any) -> list[Any]:
    result: list[Any] = [None] * (2 + len(scales))
    if isinstance(cotangent, ad.Zero):
        return result
    if ad.is_undefined_primal(x):
        # The same codes, read the other way: the backward pass needs no float weight either.
        layout = params["layout"]
        flipped = {**params, "layout": layout._replace(transposed=not layout.transposed)}
        result[0] = code_dot_p.bind(cotangent, values, *scales, **flipped).astype(x.aval.dtype)
    else:
        of_scale = lambda scale: portable.direct(x, values, scale, *scales[1:], **params)
        (result[2],) = jax.linear_transpose(of_scale, scales[0].aval)(cotangent)
    return result


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, Any]:
    """The product is linear in each of its float operands: x and the scale."""
    terms = [
        code_dot_p.bind(*primals[:i], tangent, *primals[i + 1 :], **params)
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    ]
    out = code_dot_p.bind(*primals, **params)
    return out, sum(terms[1:], terms[0]) if terms else ad.Zero(jax.typeof(out).to_tangent_aval())


ad.primitive_jvps[code_dot_p] = _jvp
ad.primitive_transposes[code_dot_p] = _transpose


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[jax.Array, int]:
    if all(axis is None for axis in axes[1:]):
        # One weight serves all, so the new axis becomes more rows.
        x = jnp.moveaxis(operands[0], axes[0], 1)
        b, size, m, k = x.shape
        out = code_dot_p.bind(x.reshape(b, size * m, k), *operands[1:], **params)
        return out.reshape(b, size, m, out.shape[2]), 1
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    stacked = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]
    out = code_dot_p.bind(*(jax.lax.collapse(x, 0, 2) for x in stacked), **params)
    return out.reshape(*stacked[0].shape[:3], out.shape[2]), 0


batching.primitive_batchers[code_dot_p] = _batch


def _lower_cpu(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    types: Any = ctx.avals_in
    layout = params["layout"]
    if any(0 in x.shape for x in types) or native.is_partitioned(ctx):
        fun: Any = portable.direct
    elif (
        len(operands) == 2
        and layout.format.is_integer
        and layout.format.bits == 8
        and (kernel := native.kernel_for(ctx))
    ):
        fun, params = native.dot, {"transposed": layout.transposed, "kernel": kernel}
    else:
        fun = portable.on_cpu
    return mlir.lower_fun(fun, multiple_results=False)(ctx, *operands, **params)


mlir.register_lowering(code_dot_p, mlir.lower_fun(portable.direct, multiple_results=False))
mlir.register_lowering(code_dot_p, _lower_cpu, platform="cpu")
