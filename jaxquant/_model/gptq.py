"""GPTQ (Frantar et al., 2022): rows are rounded in turn, and later ones make up for the error.

It is computed in the equivalent form of Chee et al. (2023), which needs one Cholesky factorization
and no inverse. With H = (I + U) D (I + U)ᵀ and U strictly upper triangular, row i is rounded after
adding the sum of U[j, i] times the error of each earlier row j.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array.division import divide
from jaxquant._array.scheme import Scheme, code_range, format_of

_BLOCK = 64
_FLOOR = 0.3
_HIGHEST = lax.Precision.HIGHEST


class Feedback(NamedTuple):
    order: jax.Array  # The channels, strongest first.
    upper: jax.Array  # U, in that order.
    # For each channel, what a squared rounding error costs once later rows have made up for it.
    importance: jax.Array


def feedback(gram: jax.Array, rows: jax.Array) -> Feedback:
    """Damping makes any `gram` positive definite, and leaves a dead channel to plain rounding."""
    energy, k = jnp.diagonal(gram), len(gram)
    order = jnp.argsort(-energy)
    # The fewer the rows, the more of each correlation is chance, which new inputs will not repeat.
    shrinkage = jnp.clip(0.4 * k / rows, 0.01, 1)
    # The floor keeps a quiet channel from being given large corrections, which other data would
    # expose. It goes by the median, since a few channels can be hundreds of times the rest.
    floor = _FLOOR * jnp.nanmedian(jnp.where(energy > 0, energy, jnp.nan))
    damped = energy * (1 + shrinkage) + jnp.nan_to_num(floor, nan=1)
    # Factored as correlations, which suits float32; and backwards, which gives an upper factor.
    back = order[::-1]
    size = jnp.sqrt(damped[back])
    identity = jnp.eye(k, dtype=bool)
    correlation = jnp.where(identity, 1, gram[back][:, back] / size[:, None] / size[None])
    factor = (lax.linalg.cholesky(correlation, symmetrize_input=False) * size[:, None])[::-1, ::-1]
    pivots = jnp.diagonal(factor)
    upper = jnp.where(identity, 0, factor / pivots[None])
    works = jnp.isfinite(upper).all()  # Unless the sums overflowed.
    importance = jnp.zeros(k, jnp.float32).at[order].set(jnp.where(works, pivots**2, 1))
    return Feedback(order, jnp.where(works, upper, 0), importance)


def solve(
    w: jax.Array, step: jax.Array, zero: jax.Array | None, feedback: Feedback, scheme: Scheme
) -> jax.Array:
    """The levels for a (k, n) matrix, given each element's step and zero point.

    These are fixed beforehand, so the order of rounding leaves the groups as they are stored.
    """
    (k, n), format = w.shape, format_of(scheme)
    block = min(_BLOCK, k)
    padding = -k % block
    in_order = lambda x, fill=0: jnp.pad(
        x[feedback.order], ((0, padding), (0, 0)), constant_values=fill
    )
    w, step, zero = in_order(w), in_order(step, 1), jax.tree.map(in_order, zero)
    upper = jnp.pad(feedback.upper, (0, padding)).T

    def solve_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        cut = lambda x, axis=0: lax.dynamic_slice_in_dim(x, start, block, axis)
        wanted = cut(w) + jnp.dot(cut(upper), errors, precision=_HIGHEST)

        def solve_row(own: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            index, weights, wanted, step, zero, shares = row
            zero = 0 if zero is None else zero
            wanted += jnp.dot(shares, own, precision=_HIGHEST)
            level = format.round(divide(wanted, step), None) + zero
            level = jnp.clip(level, *code_range(scheme))
            # An infinite weight saturates, and no other row can make up for that.
            error = jnp.where(jnp.isfinite(weights), weights - (level - zero) * step, 0)
            return lax.dynamic_update_index_in_dim(own, error, index, 0), level

        rows = (
            jnp.arange(block),
            cut(w),
            wanted,
            cut(step),
            jax.tree.map(cut, zero),
            cut(cut(upper), 1),
        )
        own, levels = lax.scan(solve_row, jnp.zeros((block, n), w.dtype), rows)
        return lax.dynamic_update_slice_in_dim(errors, own, start, 0), levels

    levels = lax.scan(solve_block, jnp.zeros_like(w), jnp.arange(0, k + padding, block))[1]
    return levels.reshape(-1, n)[jnp.argsort(feedback.order)]
