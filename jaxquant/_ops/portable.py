"""`code_dot` in plain XLA operations: directly, and in the form that XLA runs well on a CPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array import blocks, codes

_PANEL_ELEMENTS = 1 << 20


def result_dtype(x_dtype: Any) -> Any:
    return jnp.int32 if x_dtype == jnp.int8 else codes.working_dtype(x_dtype)


def signed(values: jax.Array) -> jax.Array:
    """int8 codes as they are; uint8 codes less 128."""
    if values.dtype == jnp.int8:
        return values
    return lax.bitcast_convert_type(values ^ jnp.uint8(128), jnp.int8)


def _matrix(values: jax.Array, scales: Any, group_size: int | None, dtype: Any) -> jax.Array:
    if not scales:
        return signed(values).astype(dtype)
    working = codes.working_dtype(dtype)
    zero_point = scales[1] if len(scales) > 1 else None
    scale = blocks.expand(scales[0], values.shape, group_size).astype(working)
    return (codes.centred(values, zero_point, group_size, working) * scale).astype(dtype)


def _dot(a: jax.Array, b: jax.Array, b_axis: int, precision: Any) -> jax.Array:
    options = {"precision": precision, "preferred_element_type": result_dtype(a.dtype)}
    if a.shape[0] == 1:  # XLA's fastest dots have no batch axis.
        return lax.dot_general(a[0], b[0], (((1,), (b_axis - 1,)), ((), ())), **options)[None]
    return lax.dot_general(a, b, (((2,), (b_axis,)), ((0,), (0,))), **options)


def direct(
    x: jax.Array,
    values: jax.Array,
    *scales: jax.Array,
    transposed: bool,
    group_size: int | None,
    precision: Any,
) -> jax.Array:
    """One dot, fed by a conversion that GPU and TPU compilers fuse into it."""
    return _dot(x, _matrix(values, scales, group_size, x.dtype), 2 if transposed else 1, precision)


def on_cpu(x: jax.Array, values: jax.Array, *scales: jax.Array, **params: Any) -> jax.Array:
    if x.dtype != jnp.int8:
        return _by_panels(x.astype(result_dtype(x.dtype)), values, scales, **params)
    # XLA has a fast int8 dot only for plain operands. JAX 0.10 misses it for a single row, and any
    # version misses it once a neighbouring transposition is folded in.
    rows = x.shape[1]
    x = jnp.pad(x, ((0, 0), (0, 1), (0, 0))) if rows == 1 else x
    return lax.optimization_barrier(direct(lax.optimization_barrier(x), values, **params))[:, :rows]


def _by_panels(
    x: jax.Array,
    values: jax.Array,
    scales: tuple[jax.Array, ...],
    *,
    transposed: bool,
    group_size: int | None,
    precision: Any,
) -> jax.Array:
    """Converts a few of the stored rows at a time, so that the floats stay in the cache.

    Converting the whole weight first is ten times slower than float32 at one row of x.
    """
    (batch, rows, columns), m = values.shape, x.shape[1]
    height = 256
    if not transposed and isinstance(m, int):
        # Each panel also passes over the whole result, so more rows of x call for taller panels.
        height = min(height, max(_PANEL_ELEMENTS // columns, 2 * m, 32))
    run = 1
    if scales and scales[0].shape[1] != rows:
        run = rows if scales[0].shape[1] == 1 else group_size or 1
        height = math.ceil(height / run) * run
    # With the weight on the left, XLA does not transpose each panel.
    x_t = x.swapaxes(1, 2)

    def add_panel(out: jax.Array, start: Any, size: int) -> jax.Array:
        cut = lambda a, start, size, axis=1: lax.dynamic_slice_in_dim(a, start, size, axis)
        own_scales = [cut(p, start // run, -(-size // run)) for p in scales]
        panel = _matrix(cut(values, start, size), own_scales, group_size, x.dtype)
        if transposed:
            return lax.dynamic_update_slice_in_dim(out, _dot(panel, x_t, 1, precision), start, 1)
        return out + _dot(cut(x, start, size, 2), panel, 1, precision)

    out = lax.full_like(x, 0, shape=(batch, rows, m) if transposed else (batch, m, columns))
    whole, rest = divmod(rows, height)
    if whole:
        out = lax.fori_loop(0, whole, lambda i, out: add_panel(out, i * height, height), out)
    if rest:
        out = add_panel(out, rows - rest, rest)
    return out.swapaxes(1, 2) if transposed else out
