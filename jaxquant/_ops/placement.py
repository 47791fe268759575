"""Placing a QArray's leaves on devices."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxquant._array import taps
from jaxquant._array.qarray import QArray, rebuild


def scale_spec(q: QArray, spec: PartitionSpec) -> PartitionSpec:
    """The spec of q's scales when its codes have `spec`. Shared and grouped axes stay whole."""
    return PartitionSpec(
        *(name if q.scale.shape[a] == q.shape[a] else None for a, name in enumerate(spec))
    )


def place(q: QArray, target: Any, put: Callable[[Any, Any], Any] = jax.device_put) -> QArray:
    """Applies `put(leaf, target)` to each leaf, fitting a sharding to the scales."""
    small = target
    if isinstance(target, NamedSharding):
        small = target.update(spec=scale_spec(q, target.spec))
    scale, zero_point = jax.tree.map(lambda p: put(p, small), (q.scale, q.zero_point))
    tap = q._tap if q._tap is None or taps.is_blank(q._tap) else put(q._tap, target)
    return rebuild(q, values=put(q.values, target), scale=scale, zero_point=zero_point, tap=tap)
