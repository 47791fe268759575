"""Measures the inputs of weights while the interpreter runs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxquant._array import meshes
from jaxquant._array.qarray import QArray
from jaxquant._lift import compat


@dataclasses.dataclass(eq=False)
class Observer:
    """Folds the input of every weight that has a mark into `tally`, a pytree of arrays."""

    tally: Any
    # (tally, weight, input, equation, the weight's place among its operands) -> tally
    fold: Callable[[Any, QArray, jax.Array, JaxprEqn, int], Any]
    # Whether a layer that cannot be observed is an error, or is passed over.
    required: bool = True
    mesh: Any = dataclasses.field(default_factory=jax.sharding.get_abstract_mesh)

    def fold_in(self, weight: QArray, x: jax.Array, eqn: JaxprEqn, side: int) -> None:
        def fold(operands: Any) -> Any:
            tally, weight, x = operands
            return self.fold(tally, weight, x, eqn, side)

        # Under `auto_axes`, the equation's mesh has other types of axes than the tally's.
        mesh = jax.sharding.get_abstract_mesh()
        retyped = mesh.shape == self.mesh.shape and mesh.axis_types != self.mesh.axis_types
        tally = meshes.on_mesh(self.tally, mesh) if retyped else self.tally
        operands = tally, weight.with_grad(False), x
        if (sharding := compat.explicit_sharding(eqn)) is None:
            tally = fold(operands)
        else:
            whole = lambda out: jax.tree.map(lambda _: sharding.update(spec=jax.P()), out)
            tally = meshes.in_auto_mode(fold, operands, sharding.mesh, whole)
        self.tally = meshes.on_mesh(tally, self.mesh) if retyped else tally
