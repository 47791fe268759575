"""Which elements share a scale.

A scale has the rank of its array. Along each axis it has the array's length, length 1 (shared), or
one entry per group. The library reads this from the shapes and never from `reduce_axis`, which is
static and so cannot follow when `vmap` or `scan` adds or removes an axis.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array.meshes import keeps_sharding
from jaxquant._array.scheme import Scheme, scale_shape
from jaxquant._array.symbolic import are_known

Shape = tuple[int, ...]


def replaced(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])


def grouped_axis(blocks: Shape, shape: Shape) -> int | None:
    """The axis that scales of shape `blocks` cut into several groups, if any."""
    return next((a for a, size in enumerate(blocks) if size not in (1, shape[a])), None)


def mismatch(blocks: Shape, shape: Shape) -> ValueError:
    return ValueError(
        f"Scales of shape {blocks} do not fit codes of shape {shape}. In shard_map, give each "
        "device whole groups (shard another axis, or use smaller ones) and gather only inside a "
        "lifted function; or put jq.lift around the shard_map. Elsewhere, index or reshape the "
        "QArray itself, and not its leaves."
    )


@keeps_sharding
def expand(param: jax.Array, shape: Shape, group_size: int | None) -> jax.Array:
    """Repeats a scale or zero point over its groups, so that it broadcasts to `shape`."""
    axis = grouped_axis(param.shape, shape)
    if axis is None:
        return param
    if group_size is None or param.shape[axis] != -(-shape[axis] // group_size):
        raise mismatch(param.shape, shape)
    return lax.slice_in_dim(jnp.repeat(param, group_size, axis), 0, shape[axis], axis=axis)


def filled(param: jax.Array, shape: Shape, group_size: int | None) -> jax.Array:
    """A scale or zero point for each element of `shape`."""
    return jnp.broadcast_to(expand(param, shape, group_size), shape)


def split_groups(x: jax.Array, axis: int, group_size: int) -> jax.Array:
    """Splits `axis` into (groups, group_size), filling the last group with zeros."""
    size = x.shape[axis]
    if are_known(size):
        group_size = max(min(group_size, size), 1)
    padding = [(0, -size % group_size if a == axis else 0, 0) for a in range(x.ndim)]
    x = lax.pad(x, jnp.zeros((), x.dtype), padding)
    return x.reshape(*x.shape[:axis], -(-size // group_size), group_size, *x.shape[axis + 1 :])


@keeps_sharding
def sum_blocks(x: jax.Array, blocks: Shape, group_size: int | None) -> jax.Array:
    """Sums the elements that share each scale: the transpose of `expand`."""
    axis = grouped_axis(blocks, x.shape)
    if axis is not None:
        assert group_size is not None
        x = split_groups(x, axis, group_size).sum(axis + 1)
    return x.sum(tuple(a for a, size in enumerate(blocks) if size == 1), keepdims=True)


def describe(scheme: Scheme, blocks: Shape, shape: Shape) -> Scheme:
    """`scheme` itself if it gives scales of shape `blocks`, or else a variant that does."""
    try:
        if scale_shape(scheme, shape) == blocks:
            return scheme
    except ValueError:  # Its axis has gone.
        pass
    axis = grouped_axis(blocks, shape)
    if axis is not None:
        return dataclasses.replace(scheme, reduce_axis=axis - len(shape))
    shared = tuple(a - len(shape) for a, size in enumerate(shape) if blocks[a] != size)
    axes = None if all(size == 1 for size in blocks) else shared[0] if len(shared) == 1 else shared
    return dataclasses.replace(scheme, reduce_axis=axes, group_size=None)
