"""The primitive under every quantized dot, with its derivatives, batching and lowerings."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxquant._array.eager import eager
from jaxquant._array.symbolic import are_known
from jaxquant._ops import native, portable, woven
from jaxquant._ops.portable import Layout
from jaxquant._ops.quantize_rows import quantize_rows

code_dot_p = Primitive("quantized_dot")
code_dot_p.def_impl(eager(code_dot_p))


def code_dot(
    x: jax.Array,
    *weight: jax.Array,
    layout: Layout,
    layer: jax.Array | None = None,
    quantize: bool = False,
    precision: Any = None,
) -> jax.Array:
    """x (b, m, k) times the levels of codes (b, k, n), or (b, n, k) if transposed: (b, m, n).

    A float x gives float32 (float64 for float64), and an int8 x gives sums that wrap in int32.

    Args:
        x: The input. If its first axis has length 1, it meets every matrix.
        *weight: The codes. Alone, uint8 codes count as their value less 128. For a float x, a scale
            and perhaps a zero point may follow, laid out as the codes are.
        layout: How the weight is stored.
        layer: If given, indexes a fourth axis in front of those of the weight's arrays with one.
        quantize: Rounds each row of a float x to int8 first, with a straight-through derivative.
            Unless scales vary along the sum, it must fit in int32.
        precision: As in `lax.dot_general`.
    """
    stacked = layer is not None
    params = {"layout": layout, "stacked": stacked, "quantize": quantize, "precision": precision}
    return code_dot_p.bind(x, *weight, *[layer] * stacked, **params)


@code_dot_p.def_abstract_eval
def _abstract(x: Any, values: Any, *_: Any, layout: Layout, **params: Any) -> Any:
    shape = layout.result_shape(x, values)
    return x.update(shape=shape, dtype=jnp.dtype(portable.result_dtype(x.dtype)), weak_type=False)


def _one_layer(*operands: Any) -> list[jax.Array]:
    *weight, layer = operands
    return [lax.dynamic_index_in_dim(w, layer, 0, False) if w.ndim == 4 else w for w in weight]


def _rounded(x: jax.Array) -> jax.Array:
    values, scale = quantize_rows(x)
    return (values.astype(scale.dtype) * scale).astype(x.dtype)


def _as_row(scale: jax.Array, layout: Layout, dtype: Any) -> jax.Array:
    return (scale.swapaxes(1, 2) if layout.transposed else scale).astype(dtype)


def _for_each(x: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.broadcast_to(x, (values.shape[-3], *x.shape[1:]))


def _in_xla(
    product: Any, x: jax.Array, *weight: Any, stacked: bool, quantize: bool, **params: Any
) -> jax.Array:
    arrays = _one_layer(*weight) if stacked else weight
    (values, *scales), layout = woven.with_scale_each(arrays, params["layout"])
    params["layout"] = layout
    if not layout.is_per_column(scales):
        return product(_for_each(_rounded(x) if quantize else x, values), values, *scales, **params)
    dtype, scale = portable.result_dtype(x.dtype), _as_row(scales[0], layout, jnp.float32)
    if quantize:
        x, row_scale = quantize_rows(x)
        scale *= row_scale
    return product(_for_each(x, values), values, **params).astype(dtype) * scale.astype(dtype)


_direct = functools.partial(_in_xla, portable.direct)


def _transpose(cotangent: Any, x: Any, values: Any, *rest: Any, **params: Any) -> list[Any]:
    result: list[Any] = [None] * (2 + len(rest))
    if isinstance(cotangent, ad.Zero):
        return result
    if ad.is_undefined_primal(x):
        # The same codes, read the other way: the backward pass needs no float weight either.
        layout, scales = params["layout"], rest[: len(rest) - params["stacked"]]
        if layout.is_per_column(scales) and scales[0].ndim == 3:
            cotangent, rest = cotangent * _as_row(scales[0], layout, cotangent.dtype), rest[1:]
        flipped = {**params, "layout": layout._replace(transposed=not layout.transposed)}
        each = code_dot_p.bind(cotangent, values, *rest, **flipped)
        total = each if each.shape == x.aval.shape else each.sum(0, keepdims=True)
        result[0] = total.astype(x.aval.dtype)
    else:
        of_scale = lambda scale: _direct(x, values, scale, *rest[1:], **params)
        (result[2],) = jax.vjp(of_scale, ad.zeros_like_aval(rest[0].aval))[1](cotangent)
    return result


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, Any]:
    """The product is linear in each of its float operands: x and the scale."""
    terms = [
        code_dot_p.bind(
            *primals[:i], tangent, *primals[i + 1 :], **params | ({} if i else {"quantize": False})
        )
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
        return out.reshape(out.shape[0], size, m, out.shape[2]), 1
    if params["stacked"]:
        plain = params | {"stacked": False}
        sliced = lambda x, *weight: code_dot_p.bind(x, *_one_layer(*weight), **plain)
        return jax.vmap(sliced, tuple(axes))(*operands), 0
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    fronted = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]
    fronted[0] = jnp.broadcast_to(fronted[0], (*fronted[1].shape[:2], *fronted[0].shape[2:]))
    out = code_dot_p.bind(*(lax.collapse(x, 0, 2) for x in fronted), **params)
    return out.reshape(*fronted[0].shape[:3], out.shape[2]), 0


batching.primitive_batchers[code_dot_p] = _batch


def _natively(
    kernel: str, x: jax.Array, *weight: Any, layout: Layout, stacked: bool, quantize: bool, **_: Any
) -> jax.Array:
    *arrays, layer = weight if stacked else (*(array[None] for array in weight), jnp.int32(0))
    whole = layout.format.bits == 4 or layout.is_per_column(arrays[1:])
    fused = quantize and whole and layout.format.is_integer
    x = _rounded(x.astype(jnp.float32)) if quantize and not fused else x
    return native.dot(x, layer, arrays, layout, quantize=fused, kernel=kernel)


def _unwoven(x: jax.Array, *weight: jax.Array, layout: Layout, **params: Any) -> jax.Array:
    x, arrays, layout = woven.run_by_run(x, weight, layout)
    return code_dot_p.bind(x, *arrays, layout=layout, **params)


def _portably(product: Any, x: jax.Array, *weight: Any, **params: Any) -> jax.Array:
    # As in the native kernel, neither operand is rounded to a narrow float on its way in.
    x = x if x.dtype == jnp.int8 else x.astype(portable.result_dtype(x.dtype))
    return _in_xla(product, x, *weight, **params)


def _lower_cpu(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    types: Any = ctx.avals_in
    x, values, *scales = types[:-1] if params["stacked"] else types
    layout = params["layout"]
    # Inside a shard_map, JAX cannot fill in the symbolic sizes of a loop.
    loopless = not are_known(*x.shape) and x.sharding.mesh.manual_axes
    if loopless or any(0 in aval.shape for aval in types) or native.is_partitioned(ctx):
        fun: Any = functools.partial(_portably, portable.direct)
    elif (kernel := native.kernel_for(ctx)) and native.takes(x, values, scales, layout):
        fun = _unwoven if layout.weave else functools.partial(_natively, kernel)
    else:
        fun = functools.partial(_portably, portable.on_cpu)
    return mlir.lower_fun(fun, multiple_results=False)(ctx, *operands, **params)


mlir.register_lowering(code_dot_p, mlir.lower_fun(_direct, multiple_results=False))
mlir.register_lowering(code_dot_p, _lower_cpu, platform="cpu")
