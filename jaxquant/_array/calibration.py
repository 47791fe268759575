"""Calibrators: how the range that the codes cover is chosen."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class MinMax:
    """Covers every finite value, so that nothing is clipped."""

    def __call__(self, x: jax.Array, axis: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
        x = jnp.where(jnp.isnan(x), 0, x)
        return x.min(axis, keepdims=True, initial=0), x.max(axis, keepdims=True, initial=0)
