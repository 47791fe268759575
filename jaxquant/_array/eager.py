"""Running one of our primitives outside `jit`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive


def eager(primitive: Primitive) -> Callable[..., Any]:
    """The primitive's implementation, which compiles its lowering."""
    compiled = jax.jit(lambda params, *xs: primitive.bind(*xs, **dict(params)), static_argnums=0)

    def run(*operands: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(tuple(params.items()), *operands)

    return run
