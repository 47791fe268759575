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
from jaxquant._ops import lazily, merging, native, portable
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

    Each letter stands for any number of axes, as `layout.ranks` says.
    A float x gives float32 (float64 for float64), and an int8 x gives sums that wrap in int32.

    Args:
        x: The input. Along an axis of b that has length 1, it meets every matrix.
        *weight: The codes. Alone, uint8 codes count as their value less 128. For a float x, a scale
            and perhaps a zero point may follow, in the codes' order of axes.
        layout: How the weight is stored.
        layer: If given, indexes the extra first axis of those of the weight's arrays that have one.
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


def _sliced(stack: jax.Array, layer: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(stack, layer, 0, False)


def _one_layer(operands: Any, layout: Layout, pick: Any = _sliced) -> list[jax.Array]:
    *weight, layer = operands
    return [pick(array, layer) if array.ndim > layout.ndim else array for array in weight]


def _rounded(x: jax.Array, layout: Layout) -> jax.Array:
    values, scale = quantize_rows(x, len(layout.summed))
    return (values.astype(scale.dtype) * scale).astype(x.dtype)


def _in_xla(
    product: Any, x: jax.Array, *weight: Any, stacked: bool, quantize: bool, **params: Any
) -> jax.Array:
    layout = params["layout"]
    values, *scales = _one_layer(weight, layout) if stacked else weight
    if not layout.is_per_column(scales):
        x = _rounded(x, layout) if quantize else x
        return product(layout.for_each(x, values), values, *scales, **params)
    dtype, scale = portable.result_dtype(x.dtype), layout.per_column(scales[0], x)
    if quantize:
        x, row_scale = quantize_rows(x, len(layout.summed))
        scale *= layout.per_row(row_scale)
    return product(layout.for_each(x, values), values, **params).astype(dtype) * scale.astype(dtype)


_direct = functools.partial(_in_xla, portable.direct)


def _transpose(cotangent: Any, x: Any, values: Any, *rest: Any, **params: Any) -> list[Any]:
    result: list[Any] = [None] * (2 + len(rest))
    if isinstance(cotangent, ad.Zero):
        return result
    if ad.is_undefined_primal(x):
        # The same codes, read the other way: the backward pass needs no float weight either.
        layout, scales = params["layout"], rest[: len(rest) - params["stacked"]]
        if layout.is_per_column(scales) and scales[0].ndim == layout.ndim:
            cotangent *= layout.per_column(scales[0], x.aval).astype(cotangent.dtype)
            rest = rest[1:]
        flipped = {**params, "layout": layout._replace(transposed=not layout.transposed)}
        each = code_dot_p.bind(cotangent, values, *rest, **flipped)
        shared = [axis for axis, size in enumerate(x.aval.shape) if size != each.shape[axis]]
        total = each.sum(shared, keepdims=True) if shared else each
        result[0] = total.astype(x.aval.dtype)
    else:
        of_scale = lambda scale: _direct(x, values, scale, *rest[1:], **params)
        (result[2],) = jax.vjp(of_scale, ad.zeros_like_aval(rest[0].aval))[1](cotangent)
    return result


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, Any]:
    """The product is linear in x and in the scale. Codes are constants, float8 ones too."""
    terms = [
        code_dot_p.bind(
            *primals[:i], tangent, *primals[i + 1 :], **params | ({} if i else {"quantize": False})
        )
        for i, tangent in enumerate(tangents)
        if i != 1 and not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    ]
    out = code_dot_p.bind(*primals, **params)
    return out, sum(terms[1:], terms[0]) if terms else ad.Zero(jax.typeof(out).to_tangent_aval())


ad.primitive_jvps[code_dot_p] = _jvp
ad.primitive_transposes[code_dot_p] = _transpose


def _batch(operands: Any, axes: Any, *, layout: Layout, **params: Any) -> tuple[jax.Array, int]:
    outer, *sides = layout.ranks
    if all(axis is None for axis in axes[1:]):
        # One weight serves all, so the new axis becomes more rows.
        x = jnp.moveaxis(operands[0], axes[0], outer)
        return code_dot_p.bind(x, *operands[1:], layout=layout, **params), outer
    if params["stacked"]:
        plain = params | {"layout": layout, "stacked": False}
        sliced = lambda x, *weight: code_dot_p.bind(x, *_one_layer(weight, layout), **plain)
        return jax.vmap(sliced, tuple(axes))(*operands), 0
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    x = batching.bdim_at_front(*pairs[0], 1)
    weight = [batching.bdim_at_front(array, axis, size) for array, axis in pairs[1:]]
    packed = layout.packed and layout.packed._replace(axis=layout.packed.axis + 1)
    layout = layout._replace(packed=packed, ranks=(outer + 1, *sides))
    return code_dot_p.bind(x, *weight, layout=layout, **params), 0


batching.primitive_batchers[code_dot_p] = _batch


def _natively(
    kernel: str, x: jax.Array, *weight: Any, layout: Layout, stacked: bool, quantize: bool, **_: Any
) -> jax.Array:
    *arrays, layer = weight if stacked else (*weight, jnp.int32(0))
    whole = layout.format.bits == 4 or layout.is_per_column(arrays[1:])
    fused = quantize and whole and layout.format.is_integer
    x = _rounded(x.astype(jnp.float32), layout) if quantize and not fused else x
    return native.dot(x, layer, arrays, layout, quantize=fused, kernel=kernel)


def _portably(product: Any, x: jax.Array, *weight: Any, **params: Any) -> jax.Array:
    # As in the native kernel, neither operand is rounded to a narrow float on its way in.
    x = x if x.dtype == jnp.int8 else x.astype(portable.result_dtype(x.dtype))
    return _in_xla(product, x, *weight, **params)


def _on_one_cpu(
    kernel: str | None, x: jax.Array, *weight: Any, layout: Layout, **params: Any
) -> jax.Array:
    pick = functools.partial(lazily.part, _sliced)
    own = _one_layer(weight, layout, pick) if params["stacked"] else weight
    rows, arrays, form = merging.merged(x, own, weight[: len(own)], layout)
    if kernel and native.takes(rows, arrays[0], arrays[1:], form):
        out = _natively(kernel, rows, *arrays, *weight[len(own) :], layout=form, **params)
    else:
        # What merging must copy can be as large as the float weight, so that too waits for x.
        # An array that needs no copy still comes from `own`, since tying it would make one.
        tied = [lazily.after(x, array, own[0]) for array in own]
        rows, arrays, form = merging.merged(x, tied, own, layout)
        out = _portably(portable.on_cpu, rows, *arrays, layout=form, **params | {"stacked": False})
    return out.reshape(layout.result_shape(x, weight[0]))


def _on_many_cpus(x: jax.Array, *weight: Any, stacked: bool, **params: Any) -> jax.Array:
    # For a dynamic slice, XLA would give each device the whole of a stack that is split by layer.
    taken = functools.partial(lazily.part, functools.partial(jnp.take, axis=0, mode="clip"))
    arrays = _one_layer(weight, params["layout"], taken) if stacked else weight
    # As `lazily.after`, which would pass part of x between devices. Older JAX ignores the order.
    if jax.__version_info__ >= (0, 11, 1):
        x, arrays = lax.optimization_barrier((x, arrays))
    return _portably(portable.direct, x, *arrays, stacked=False, **params)


def _lower_cpu(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    types: Any = ctx.avals_in
    # Inside a shard_map, JAX cannot fill in the symbolic sizes of a loop.
    loopless = not are_known(*types[0].shape) and types[0].sharding.mesh.manual_axes
    if native.is_partitioned(ctx):
        fun: Any = _on_many_cpus
    elif loopless or any(0 in aval.shape for aval in types):
        fun = functools.partial(_portably, portable.direct)
    else:
        fun = functools.partial(_on_one_cpu, native.kernel_for(ctx))
    return mlir.lower_fun(fun, multiple_results=False)(ctx, *operands, **params)


def _on_gpu(x: jax.Array, *weight: Any, **params: Any) -> jax.Array:
    """Ties a weight that becomes floats to its input.

    Otherwise XLA keeps those floats, in every layer, for the next use, such as the backward pass.
    """
    # The layer stays out: were a constant one hidden, XLA would gather a stack that is split.
    count = len(weight) - params["stacked"]
    arrays, layer = weight[:count], weight[count:]
    rounded = params["quantize"] and params["layout"].is_per_column(arrays[1:])
    if x.dtype != jnp.int8 and not rounded:
        x, arrays = lax.optimization_barrier((x, arrays))
    return _direct(x, *arrays, *layer, **params)


mlir.register_lowering(code_dot_p, mlir.lower_fun(_direct, multiple_results=False))
mlir.register_lowering(code_dot_p, _lower_cpu, platform="cpu")
mlir.register_lowering(code_dot_p, mlir.lower_fun(_on_gpu, multiple_results=False), platform="cuda")
