"""Sizes that are symbols, as in an export that takes any batch.

Such a size equals only itself, and `<` raises unless its bounds settle the answer.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jax.errors import InconclusiveDimensionOperation
from jax.export import is_symbolic_dim

_P = ParamSpec("_P")
_T = TypeVar("_T")


def are_known(*sizes: Any) -> bool:
    return not any(map(is_symbolic_dim, sizes))


def surely(claim: Callable[[], bool]) -> bool:
    """Whether a comparison holds for every value of its symbols."""
    try:
        return claim()
    except InconclusiveDimensionOperation:
        return False


def declines_if_unsure(rule: Callable[_P, _T]) -> Callable[_P, _T]:
    """Has a rule return NotImplemented where its way depends on the value of a symbol."""

    @functools.wraps(rule)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        try:
            return rule(*args, **kwargs)
        except InconclusiveDimensionOperation:
            return NotImplemented

    return run
