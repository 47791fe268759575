"""Collectives inside `shard_map`, which pass codes and scales where they would pass floats."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array import meshes
from jaxquant._array.extras import RANGE, is_mark
from jaxquant._array.packing import Packed, per_byte
from jaxquant._array.qarray import QArray, rebuild
from jaxquant._array.scheme import format_of
from jaxquant._array.symbolic import declines_if_unsure
from jaxquant._ops import layout


def varying(q: QArray, axes: Collection[Any]) -> QArray:
    """`q`, with every leaf typed as differing between the devices along these mesh axes."""

    def vary(leaf: jax.Array) -> jax.Array:
        missing = tuple(axis for axis in axes if axis not in meshes.varying_axes(leaf))
        return lax.pcast(leaf, missing, to="varying")

    leaves = jax.tree.leaves((q.values, q.scale, q.zero_point, q._extras))
    done = all(meshes.varying_axes(leaf).issuperset(axes) for leaf in leaves)
    return q if done else layout.each_leaf(q, vary)


@declines_if_unsure
def all_gather(
    q: QArray, axis: int, mesh_axes: Collection[Any], gather: Callable[[jax.Array], jax.Array]
) -> QArray:
    """Joins the devices' parts along `axis`, as `gather` does with an array's.

    A scale that spans a part stays one scale if its type shows that every device has the same.
    Otherwise each part becomes a group.
    """
    length, run = q.shape[axis], layout.run_length(q, axis)
    # Without check_vma nothing varies, not even the codes, so types show nothing.
    typed = meshes.varying_axes(q.values).issuperset(mesh_axes)

    def is_common(param: jax.Array) -> bool:
        return typed and param.shape[axis] == 1 and meshes.varying_axes(param).isdisjoint(mesh_axes)

    # Repeated along this axis too, an adapter or a channel scale would be as large as the weight.
    spanning = [n for n, x in q._extras.items() if not is_common(x) and x.shape[axis] != length]
    if q.size == 0 or length % run or any(n != RANGE and not is_mark(n) for n in spanning):
        return NotImplemented

    def move_bytes(values: jax.Array, packed: Packed) -> tuple[jax.Array, Packed] | None:
        if packed.axis != axis:
            return gather(values), packed
        count = per_byte(format_of(q._meta.scheme))
        if values.shape[axis] * count != length:
            return None
        return (joined := gather(values)), Packed(axis, joined.shape[axis] * count)

    def follow_extra(extra: jax.Array) -> jax.Array:
        if is_common(extra):
            return extra
        return jnp.repeat(gather(extra), length // extra.shape[axis], axis)

    common = all(map(is_common, jax.tree.leaves((q.scale, q.zero_point))))
    follow = (lambda param: param) if common else gather
    group = run if run > 1 and not common else None
    out = layout.rearrange(q, gather, follow, move_bytes, group)
    return rebuild(out, extras=jax.tree.map(follow_extra, q._extras))
