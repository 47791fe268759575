"""Calibrators: how the range that the codes cover is chosen."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

Axes = tuple[int, ...]
Range = tuple[jax.Array, jax.Array]


class Grid(NamedTuple):
    """What a calibrator may know of the scheme."""

    symmetric: bool
    # The values that x becomes when it is quantized to a range.
    round_trip: Callable[[jax.Array, jax.Array], jax.Array]


class Calibrator(abc.ABC):
    @abc.abstractmethod
    def bounds(self, x: jax.Array, axis: Axes, grid: Grid) -> Range:
        """The lowest and highest value to cover, reduced over `axis` with `keepdims`."""


@dataclasses.dataclass(frozen=True)
class MinMax(Calibrator):
    """Covers every finite value, so that nothing is clipped."""

    def bounds(self, x: jax.Array, axis: Axes, grid: Grid) -> Range:
        return x.min(axis, keepdims=True, initial=0), x.max(axis, keepdims=True, initial=0)


@dataclasses.dataclass(frozen=True)
class Percentile(Calibrator):
    """Clips at the `p`th percentile: of magnitudes if symmetric, and otherwise at each end."""

    p: float

    def __post_init__(self) -> None:
        if not 50 <= self.p <= 100:
            raise ValueError(
                f"Percentile({self.p}) would clip most values. Give a number from 50 to 100, "
                "such as 99.9."
            )

    def bounds(self, x: jax.Array, axis: Axes, grid: Grid) -> Range:
        at = lambda x, p: jnp.percentile(x, p, axis, keepdims=True) if axis else x
        if grid.symmetric:
            high = at(jnp.abs(x), self.p)
            return -high, high
        return at(x, 100 - self.p), at(x, self.p)


@dataclasses.dataclass(frozen=True)
class MSE(Calibrator):
    """Shrinks the min-max range by whichever of 80 factors gives the least squared error."""

    def bounds(self, x: jax.Array, axis: Axes, grid: Grid) -> Range:
        low, high = MinMax().bounds(x, axis, grid)
        unit = jnp.where(low == high, 1, jnp.maximum(-low, high))  # Keeps the squares in range.

        def consider(best: Range, factor: jax.Array) -> tuple[Range, None]:
            error = ((grid.round_trip(low * factor, high * factor) - x) / unit) ** 2
            error = error.sum(axis, keepdims=True)
            return (jnp.minimum(error, best[0]), jnp.where(error < best[0], factor, best[1])), None

        # From 1 down to 1/20, most finely near 1, where the best factor for 8 bits lies.
        factors = 0.05 ** (jnp.linspace(0, 1, 80, dtype=x.dtype) ** 2)
        (_, factor), _ = lax.scan(consider, (unit * jnp.inf, jnp.ones_like(unit)), factors)
        return low * factor, high * factor


@dataclasses.dataclass(frozen=True)
class AbsMean(Calibrator):
    """Clips at the mean magnitude, as ternary networks do. It suits training, not conversion."""

    def bounds(self, x: jax.Array, axis: Axes, grid: Grid) -> Range:
        mean = jnp.abs(x).mean(axis, keepdims=True)
        return -mean, mean
