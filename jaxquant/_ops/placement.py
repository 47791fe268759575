"""Placing a QArray's leaves on devices."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxquant._array import taps
from jaxquant._array.qarray import QArray, arrays_of, rebuild


def leaf_spec(leaf: Any, q: QArray, spec: PartitionSpec) -> PartitionSpec:
    """The spec of a leaf of `q`, given q's. Shared, grouped and packed axes stay whole."""
    return PartitionSpec(
        *(name if leaf.shape[a] == q.shape[a] else None for a, name in enumerate(spec))
    )


def place(q: QArray, target: Any, put: Callable[[Any, Any], Any] = jax.device_put) -> QArray:
    """Applies `put(leaf, target)` to each leaf, fitting a sharding to the scales."""

    def move(leaf: Any) -> Any:
        if taps.is_blank(leaf):
            return leaf
        named = isinstance(target, NamedSharding)
        return put(leaf, target.update(spec=leaf_spec(leaf, q, target.spec)) if named else target)

    return rebuild(q, **jax.tree.map(move, arrays_of(q)))
