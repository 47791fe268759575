"""Placing a QArray's leaves on devices."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxquant._array import blocks, taps
from jaxquant._array.meshes import shard_count
from jaxquant._array.packing import storage
from jaxquant._array.qarray import QArray, arrays_of, group_size, is_qarray, packed_axis, rebuild
from jaxquant._array.symbolic import are_known
from jaxquant._ops import layout


def leaf_shardings(tree: Any, shardings: Any) -> Any:
    """Spells out a sharding for each leaf of `tree`, given one for each QArray or array in it.

    Codes are split as their float array would be. Scales are split with them, and repeated along
    an axis that shares them. The result suits `jax.device_put` and `jax.jit`; the `spec` of each
    sharding suits `jax.shard_map`.

    Args:
        tree: Any pytree, which may hold QArrays, and may be abstract.
        shardings: A matching tree, or a prefix of one, of shardings or None. A bare
            `PartitionSpec` refers to the mesh of `jax.set_mesh`, and gives bare specs.
    """

    def spelt_out(path: Any, sharding: Any, x: Any) -> Any:
        if not is_qarray(x) or sharding is None:
            return sharding
        name = f"the QArray of shape {x.shape}{' at ' * bool(path)}{jax.tree_util.keystr(path)}"
        named = _named(sharding, name)
        if isinstance(named, NamedSharding):
            _check_fits(x, named, name)
        own = shardings_like(x, named)
        return own if named is sharding else jax.tree.map(lambda leaf: leaf.spec, own)

    def subtree(path: Any, sharding: Any, part: Any) -> Any:
        each = lambda inner, x: spelt_out((*path, *inner), sharding, x)
        return jax.tree.map_with_path(each, part, is_leaf=is_qarray)

    is_none = lambda x: x is None
    try:
        jax.tree.map(lambda *_: None, shardings, tree, is_leaf=is_none)
    except ValueError as error:
        raise ValueError(
            "The shardings do not match the tree. Give them its keys and nesting, with one "
            f"sharding or None for each QArray, array or whole branch. {error}"
        ) from None
    return jax.tree.map_with_path(subtree, shardings, tree, is_leaf=is_none)


def _named(sharding: Any, name: str) -> Any:
    if isinstance(sharding, jax.sharding.Sharding):
        return sharding
    mesh = jax.sharding.get_abstract_mesh()
    if not isinstance(sharding, PartitionSpec) or mesh.empty:
        raise TypeError(
            f"The sharding for {name} is {sharding!r}. Give a NamedSharding, or a PartitionSpec "
            "inside jax.set_mesh(mesh)."
        )
    return NamedSharding(mesh, sharding)


def _check_divides(q: QArray, sharding: NamedSharding, name: str) -> None:
    if len(sharding.spec) > q.ndim:
        raise ValueError(
            f"{sharding.spec} has {len(sharding.spec)} entries, too many for {name}. Give at most "
            "one for each axis."
        ) from None
    if any(n % count for n, count in zip(q.shape, _counts(q, sharding), strict=True)):
        raise ValueError(
            f"{sharding.spec} does not divide {name} evenly over a mesh of shape "
            f"{dict(sharding.mesh.shape)}. Shard another axis."
        ) from None


def _check_fits(q: QArray, sharding: NamedSharding, name: str) -> None:
    _check_divides(q, sharding, name)
    if not _splits_bytes(q, sharding):
        raise ValueError(
            f"{sharding.spec} would cut the packed codes of {name} inside a byte. Shard another "
            "axis, or call q.to_device(sharding) first, which packs them along another."
        )


def _counts(q: QArray, sharding: NamedSharding) -> list[int]:
    names = (*sharding.spec.partitions, *[None] * q.ndim)[: q.ndim]
    return [shard_count(sharding.mesh, name) for name in names]


def _splits_bytes(q: QArray, sharding: NamedSharding) -> bool:
    if (packed := packed_axis(q)) is None or (count := _counts(q, sharding)[packed.axis]) == 1:
        return True
    assert q._meta.packing is not None
    return q._meta.packing.ragged is None and q.values.shape[packed.axis] % count == 0


def _splits_groups(q: QArray, sharding: NamedSharding) -> bool:
    axis = blocks.grouped_axis(q.scale.shape, q.shape)
    if axis is None or (count := _counts(q, sharding)[axis]) == 1:
        return True
    return q.shape[axis] % (count * (group_size(q) or 1)) == 0


def regrouped(q: QArray, sharding: NamedSharding) -> QArray:
    """The same values, in smaller groups if that gives each device whole ones."""
    axis = blocks.grouped_axis(q.scale.shape, q.shape)
    if axis is None or _splits_groups(q, sharding) or not are_known(q.shape[axis]):
        return q
    length, old = q.shape[axis], group_size(q) or 1
    if (new := math.gcd(old, length // _counts(q, sharding)[axis])) == 1:
        return q
    groups = blocks.replaced(q.shape, axis, length // new)
    follow = lambda param: blocks.expand(param, groups, old // new)
    return layout.rearrange(q, lambda x: x, follow, lambda *same: same, new)


def cuts_cleanly(q: QArray, sharding: NamedSharding) -> bool:
    """Whether each device's part of the leaves is a QArray by itself."""
    if not (_splits_bytes(q, sharding) and _splits_groups(q, sharding)):
        return False
    # Packing finds its axis by the lengths in which codes and scales differ.
    pairs = zip(q.values.shape, q.scale.shape, _counts(q, sharding), strict=True)
    return q._meta.packing is None or all(n == m or n != count or m > 1 for n, m, count in pairs)


def _leaf_sharding(leaf: Any, q: QArray, sharding: Any) -> Any:
    if not isinstance(sharding, NamedSharding):
        return sharding

    def follows(axis: int) -> bool:
        if leaf.shape[axis] in (1, q.shape[axis]):
            return leaf.shape[axis] == q.shape[axis]
        is_codes = leaf.shape[axis] == q.values.shape[axis]
        return _splits_bytes(q, sharding) if is_codes else _splits_groups(q, sharding)

    names = [name if follows(axis) else None for axis, name in enumerate(sharding.spec.partitions)]
    return sharding.update(spec=PartitionSpec(*names))


def shardings_like(x: Any, sharding: Any) -> Any:
    """An array or QArray with a sharding for each leaf. What cannot be split stays whole."""
    if not is_qarray(x):
        return sharding
    return jax.tree.map(lambda leaf: _leaf_sharding(leaf, x, sharding), x)


def _splittable(q: QArray, target: Any) -> QArray:
    """`q`, packed along another axis if `target` would cut its bytes."""
    if not isinstance(target, NamedSharding) or _splits_bytes(q, target):
        return q
    whole = [axis for axis, count in enumerate(_counts(q, target)) if count == 1]
    repack = lambda q: rebuild(q, **storage(q.values, q.scale, q.scheme, packed_axis(q), whole))
    return jax.eval_shape(repack, q) if isinstance(q.values, jax.ShapeDtypeStruct) else repack(q)


def place(q: QArray, target: Any, put: Callable[[Any, Any], Any] = jax.device_put) -> QArray:
    """Applies `put(leaf, target)` to each leaf, fitting a sharding to the codes and scales."""
    q = _splittable(q, target)
    move = lambda leaf: leaf if taps.is_blank(leaf) else put(leaf, _leaf_sharding(leaf, q, target))
    try:
        return rebuild(q, **jax.tree.map(move, arrays_of(q)))
    except (IndexError, ValueError):
        # JAX decides what may be uneven, but its error would give the shape of a leaf.
        if isinstance(target, NamedSharding):
            _check_divides(q, target, f"the QArray of shape {q.shape}")
        raise


def placed_like(q: QArray, x: Any) -> QArray:
    """`q` on the mesh that the float array `x` is on, if any."""
    sharding = None if taps.is_traced(x, q) else getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return q
    if isinstance(x, jax.ShapeDtypeStruct):
        return place(q, sharding, lambda leaf, to: leaf.update(sharding=to))
    placed = lambda leaf: leaf.sharding == _leaf_sharding(leaf, q, sharding)
    done = _splits_bytes(q, sharding) and all(map(placed, jax.tree.leaves(q)))
    return q if done else place(q, sharding)
