"""Measures the inputs of weights while the interpreter runs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxquant._array import meshes
from jaxquant._array.qarray import QArray
from jaxquant._lift import compat


@dataclasses.dataclass(eq=False)
class Observer:
    """Folds the input of every weight that has a mark into `tally`, a pytree of arrays."""

    # Makes a tally of nothing.
    start: Callable[[], Any]
    # (tally, weight, input, equation, the weight's place among its operands) -> tally
    fold: Callable[[Any, QArray, jax.Array, JaxprEqn, int], Any]
    # Makes one tally of several, which are stacked. Without it, `shard_map` is passed over.
    pool: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        self.tally, self._mesh = self.start(), jax.sharding.get_abstract_mesh()

    def on_each_device(self) -> "Observer":
        """A fresh observer for use in `shard_map`, whose tally can differ between devices."""
        fresh, axes = dataclasses.replace(self), jax.sharding.get_abstract_mesh().manual_axes
        fresh.tally = jax.lax.pcast(fresh.tally, axes, to="varying")
        return fresh

    def pool_in(self, stacked: Any) -> None:
        """Adds the tallies that each device kept inside `shard_map`."""
        assert self.pool is not None
        parts = self.pool(stacked)
        parts = meshes.on_mesh(parts, self._mesh) if self._is_retyped() else parts
        with jax.sharding.use_abstract_mesh(self._mesh):
            self.tally = self.pool(jax.tree.map(lambda *both: jnp.stack(both), self.tally, parts))

    def _is_retyped(self) -> bool:
        """Under `auto_axes`, an equation's mesh has other types of axes than the tally's."""
        mesh = jax.sharding.get_abstract_mesh()
        return mesh.shape == self._mesh.shape and mesh.axis_types != self._mesh.axis_types

    def fold_in(self, weight: QArray, x: jax.Array, eqn: JaxprEqn, side: int) -> None:
        def fold(operands: Any) -> Any:
            tally, weight, x = operands
            return self.fold(tally, weight, x, eqn, side)

        mesh, retyped = jax.sharding.get_abstract_mesh(), self._is_retyped()
        tally = meshes.on_mesh(self.tally, mesh) if retyped else self.tally
        operands = tally, weight.with_grad(False), x
        if (sharding := compat.explicit_sharding(eqn)) is None:
            tally = fold(operands)
        else:
            whole = lambda out: jax.tree.map(lambda _: sharding.update(spec=jax.P()), out)
            tally = meshes.in_auto_mode(fold, operands, sharding.mesh, whole)
        self.tally = meshes.on_mesh(tally, self._mesh) if retyped else tally
