"""Explicit sharding, under which JAX refuses a reshape or a sum unless told where it goes."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

_P = ParamSpec("_P")
_R = TypeVar("_R")


def explicit_sharding(x: Any) -> NamedSharding | None:
    """The sharding in the type of an array, or in a type, unless that is plainly replicated."""
    aval = x if isinstance(x, jax.core.AbstractValue) else jax.typeof(x)
    sharding = getattr(aval, "sharding", None)
    if sharding is None or not (any(sharding.spec.partitions) or _defers_sums(sharding)):
        return None
    return sharding


def _defers_sums(sharding: Any) -> bool:
    """Whether an array, or its gradient, is held as a partial sum on each device."""
    return bool(sharding.spec.unreduced or sharding.spec.reduced)


def _plain(sharding: Any) -> Any:
    return sharding.update(spec=PartitionSpec(*sharding.spec.partitions))


def shard_count(mesh: Any, names: Any) -> int:
    """How many parts one entry of a PartitionSpec makes."""
    names = (names,) if isinstance(names, str) else names if isinstance(names, tuple) else ()
    return math.prod(mesh.shape[name] for name in names)


def varying_axes(array: Any) -> frozenset[Any]:
    """The mesh axes that an array varies over inside `shard_map`."""
    return jax.typeof(array).manual_axis_type.varying


def _resharded(x: Any, like: Any, spec: PartitionSpec) -> Any:
    sharding = jax.typeof(like).sharding if isinstance(like, jax.core.Tracer) else like.sharding
    return jax.reshard(x, sharding.update(spec=spec))


def replicated(tree: Any) -> Any:
    whole = lambda x: x if explicit_sharding(x) is None else _resharded(x, x, PartitionSpec())
    return jax.tree.map(whole, tree)


def summed(x: Any) -> Any:
    """`x`, with a type that defers no sums."""
    sharding = explicit_sharding(x)
    return _resharded(x, x, _plain(sharding).spec) if sharding and _defers_sums(sharding) else x


def typed_as(x: jax.Array, aval: Any) -> jax.Array:
    """`x`, deferring sums as an array of this type does. A QArray's leaves never do."""
    sharding = explicit_sharding(aval)
    return jax.reshard(x, sharding) if sharding and _defers_sums(sharding) else x


def on_mesh(tree: Any, mesh: Any) -> Any:
    """Whole arrays, for use where the same mesh has other types of axes."""
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.reshard(tree, NamedSharding(mesh, PartitionSpec()))


def split_like(x: Any, other: Any) -> Any:
    """`x`, sharded as `other` is along the axes that are as long in both."""
    if (sharding := explicit_sharding(other)) is None:
        return x
    triples = zip(x.shape, other.shape, sharding.spec.partitions, strict=True)
    return _resharded(
        x, other, PartitionSpec(*(name if m == n else None for m, n, name in triples))
    )


def in_auto_mode(
    fn: Callable[[Any], Any], tree: Any, mesh: Any, place: Callable[[Any], Any]
) -> Any:
    """`fn(tree)` with XLA placing its arrays. `place` takes the result's shapes to shardings."""
    auto = functools.partial(jax.sharding.auto_axes, fn, axes=mesh.explicit_axes)

    @jax.jit
    def run(tree: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            # On JAX 0.10, a sum that goes straight from auto mode to `unreduced` is counted once
            # for each device. So results leave it summed, and so do gradients.
            tree = jax.tree.map(summed, tree)
            shapes = jax.eval_shape(auto(out_sharding=PartitionSpec()), tree)
            if not jax.tree.leaves(shapes):
                return shapes
            wanted = place(shapes)
            out = auto(out_sharding=jax.tree.map(_plain, wanted))(tree)
            deferred = any(map(_defers_sums, jax.tree.leaves(wanted)))
            return jax.reshard(out, wanted) if deferred else out

    return run(tree)


def keeps_sharding(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a function of one array and options, whose results have that array's axes."""

    @functools.wraps(fn)
    def run(*args: Any, **kwargs: Any) -> Any:
        call: Any = fn
        if (sharding := explicit_sharding(args[0])) is None:
            return call(*args, **kwargs)

        def fitted(out: Any) -> NamedSharding:
            pairs = zip(out.shape, sharding.spec.partitions, strict=True)
            spec = [None if n % shard_count(sharding.mesh, names) else names for n, names in pairs]
            return sharding.update(spec=PartitionSpec(*spec))

        own = lambda x: call(x, *args[1:], **kwargs)
        return in_auto_mode(own, args[0], sharding.mesh, lambda out: jax.tree.map(fitted, out))

    return run
