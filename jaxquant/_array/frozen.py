"""Frozen: a float parameter that is not trained."""

import dataclasses
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    """`jq.grad` gives this None, and `lift` and `dequantize` take the array out of it."""

    value: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    def __jax_array__(self) -> jax.Array:
        return self.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype=dtype, copy=copy)


def is_frozen(x: Any) -> bool:
    return isinstance(x, Frozen)


def thawed(x: Any) -> Any:
    return x.value if isinstance(x, Frozen) else x
