"""Sees a weight of any shape as a stack of (inputs, outputs) matrices."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Matrices(NamedTuple):
    """A *layer* keeps the weight's rank, with length 1 on the stacked axes."""

    shape: tuple[int, ...]
    # For each axis: "s" if layers are stacked along it, "c" if it is contracted, or "f" if free.
    roles: str

    def axes(self, roles: str) -> list[int]:
        return [axis for role in roles for axis, own in enumerate(self.roles) if own == role]

    def shape_of(self, roles: str) -> tuple[int, ...]:
        """The shape with length 1 on the axes of any other role."""
        return tuple(
            n if role in roles else 1 for n, role in zip(self.shape, self.roles, strict=True)
        )

    @property
    def layers(self) -> int:
        return math.prod(self.shape_of("s"))

    @property
    def inputs(self) -> int:
        return math.prod(self.shape_of("c"))

    @property
    def outputs(self) -> int:
        return math.prod(self.shape_of("f"))

    def layer(self, x: Any, index: int) -> Any:
        """One layer of the weight, or of an array that broadcasts to it along the stack."""
        corner = np.unravel_index(index, self.shape_of("s"))
        for axis in self.axes("s"):
            if x.shape[axis] > 1:
                x = jax.lax.dynamic_slice_in_dim(x, int(corner[axis]), 1, axis)
        return x

    def from_layers(self, layers: Any) -> jax.Array:
        """The whole, from layers along a new first axis."""
        stacked = self.axes("s")
        inner = [n for axis, n in enumerate(layers.shape[1:]) if axis not in stacked]
        whole = layers.reshape(*(self.shape[axis] for axis in stacked), *inner)
        return jnp.moveaxis(whole, range(len(stacked)), stacked)

    def as_matrix(self, layer: jax.Array) -> jax.Array:
        layer = jnp.broadcast_to(layer, self.shape_of("cf"))
        return layer.transpose(self.axes("scf")).reshape(self.inputs, self.outputs)

    def from_matrix(self, matrix: jax.Array) -> jax.Array:
        order, shape = self.axes("scf"), self.shape_of("cf")
        return matrix.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
