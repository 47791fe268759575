"""Gathering codes and their scales: table lookups, and picking layers or experts by index."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._array.blocks import replaced
from jaxquant._array.extras import CHANNEL, adapter_of
from jaxquant._array.packing import Packed, storage
from jaxquant._array.qarray import QArray, codes_of, rebuild
from jaxquant._array.scheme import format_of
from jaxquant._array.symbolic import are_known
from jaxquant._ops import layout

Mode = lax.GatherScatterMode


def gather(
    q: QArray,
    indices: jax.Array,
    numbers: lax.GatherDimensionNumbers,
    sizes: tuple[int, ...],
    mode: Mode,
    fill_value: Any,
) -> QArray:
    """As `lax.gather`. Returns NotImplemented for a window that cuts across groups."""
    fills = mode == Mode.FILL_OR_DROP
    fill = np.nan if fill_value is None else float(fill_value)
    if q.size == 0 or (fills and np.isinf(fill)):
        return NotImplemented
    indices = lax.convert_element_type(indices, jax.dtypes.canonicalize_dtype(int))
    last = [q.shape[axis] - sizes[axis] for axis in numbers.start_index_map]
    starts = jnp.clip(indices, 0, _per_index(last, indices))
    shared = _shared_factor(q, numbers)
    rest = {name: extra for name, extra in q._extras.items() if name not in shared}
    result = _in_bounds(rebuild(q, extras=rest) if shared else q, starts, numbers, sizes)
    if result is NotImplemented:
        return result
    if shared:  # A copy for each index would be as large as the result times the rank.
        first = jnp.zeros((1,) * (starts.ndim - 1) + starts.shape[-1:], starts.dtype)
        once = _in_bounds(rebuild(q, extras=shared), first, numbers, sizes)._extras
        result = rebuild(result, extras=result._extras | once)
    if not fills:
        return result
    # Out of bounds, a code of 1 times a scale of `fill` gives the fill value.
    inside = jnp.expand_dims((starts == indices).all(-1), numbers.offset_dims)
    where: Any = lambda x, other: None if x is None else jnp.where(inside, x, other)
    scheme = result._meta.scheme
    if not np.isnan(fill):  # A narrow scale might not hold it.
        scheme = dataclasses.replace(scheme, scale_dtype="float32")
    scale = result.scale.astype(scheme.scale_dtype)
    scale = where(scale, np.array(fill).astype(scale.dtype))
    one = format_of(scheme).encode(jnp.ones((), jnp.float32))
    return rebuild(
        result,
        **storage(where(codes_of(result), one), scale, scheme),
        scheme=scheme,
        scale=scale,
        zero_point=where(result.zero_point, 0),
        tap=where(result._tap, 0),
        extras={
            name: x if name in shared else jnp.where(inside[..., None], x, int(name == CHANNEL))
            for name, x in result._extras.items()
        },
    )


def _shared_factor(q: QArray, numbers: lax.GatherDimensionNumbers) -> dict[str, jax.Array]:
    """One factor of any adapter, if it is the same at every index."""
    for name, factor in adapter_of(q._extras).items():
        same = all(factor.shape[axis] == 1 for axis in numbers.start_index_map)
        if same and not numbers.operand_batching_dims:
            return {name: factor}
    return {}


def _per_index(items: list[int], indices: jax.Array) -> jax.Array | np.ndarray:
    row = np.array(items, indices.dtype) if are_known(*items) else jnp.array(items, indices.dtype)
    return row.reshape((1,) * (indices.ndim - 1) + (-1,))


@layout.moves_extras
def _in_bounds(
    q: QArray, starts: jax.Array, numbers: lax.GatherDimensionNumbers, sizes: tuple[int, ...]
) -> QArray:
    indexed, batched = numbers.start_index_map, numbers.operand_batching_dims
    runs = [layout.run_length(q, axis) for axis in range(q.ndim)]
    if any(runs[a] not in (1, q.shape[a]) and 1 < sizes[a] < q.shape[a] for a in indexed):
        return NotImplemented
    take = lambda x, at, window: lax.gather(x, at, numbers, window, mode=Mode.PROMISE_IN_BOUNDS)

    def follow(param: jax.Array) -> jax.Array:
        shape = [q.shape[a] if a in batched else size for a, size in enumerate(param.shape)]
        at = starts // _per_index([runs[a] for a in indexed], starts)
        window = [layout.scale_count(q, axis, size) for axis, size in enumerate(sizes)]
        return take(jnp.broadcast_to(param, shape), at, window)

    def move_bytes(values: jax.Array, packed: Packed) -> Any:
        if sizes[packed.axis] != packed.length:
            return None
        kept = [a for a in range(q.ndim) if a not in (*numbers.collapsed_slice_dims, *batched)]
        window = replaced(sizes, packed.axis, values.shape[packed.axis])
        axis = numbers.offset_dims[kept.index(packed.axis)]
        return take(values, starts, window), packed._replace(axis=axis)

    return layout.rearrange(q, lambda x: take(x, starts, sizes), follow, move_bytes)
