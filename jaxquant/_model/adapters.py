"""Low-rank adapters over frozen QArrays (QLoRA)."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._array import codes
from jaxquant._array.extras import adapter_of, without_adapter
from jaxquant._array.frozen import Frozen, thawed
from jaxquant._array.qarray import QArray, has_adapter, is_parameter, is_qarray, rebuild
from jaxquant._array.quantize import requantize
from jaxquant._array.scheme import is_integer
from jaxquant._lift.values import quoted
from jaxquant._model.matrices import Matrices
from jaxquant._model.recipe import check_matches, matches
from jaxquant._model.tracing import named_arrays, with_weights
from jaxquant._ops.placement import placed_like


# jq.nnx registers its modules with both functions.
@functools.singledispatch
def add_adapters(qparams: Any, *, rank: int, key: jax.Array, match: str = "*") -> Any:
    """Gives a trainable low-rank adapter to each QArray whose path matches, and freezes the rest.

    The model's output is unchanged at first. Run the result with `lift`, and train it with
    `jq.grad`, `jq.trainable` and `jq.apply_updates`. A module from `jq.nnx.quantize` gives a new
    module whose only `nnx.Param`s are the adapters.

    Args:
        qparams: A tree that holds QArrays, or a quantized NNX module.
        rank: The adapters' rank. Stacked layers each get their own adapter.
        key: A PRNG key for the adapters' initial values.
        match: A glob, as in `Rule`.
    """
    arrays = named_arrays(qparams)
    adapters = new_adapters(arrays, rank, key, match)

    def frozen(name: str, x: Any) -> Any:
        if is_qarray(x):
            return with_adapter(x, adapters.get(name, {}))
        return Frozen(x)

    return with_weights(qparams, {name: frozen(name, x) for name, x in arrays.items()})


@functools.singledispatch
def merge_adapters(tree: Any) -> Any:
    """Adds each adapter into its weight, and requantizes that in the same format.

    Rounding costs as much as quantizing did. `jq.dequantize(tree)` merges exactly, into floats.
    """
    return jax.tree.map(
        lambda x: merged(x) if has_adapter(x) else thawed(x), tree, is_leaf=is_parameter
    )


def with_adapter(q: QArray, adapter: Mapping[str, jax.Array]) -> QArray:
    q = q.with_grad(False)
    return rebuild(q, extras={**q._extras, **adapter})


def merged(q: QArray) -> QArray:
    total = rebuild(q, dtype=codes.working_dtype(q.dtype)).dequantize()
    return requantize(rebuild(q, extras=without_adapter(q._extras)), total)


def new_adapters(
    arrays: Mapping[str, Any], rank: int, key: jax.Array, match: str
) -> dict[str, dict[str, jax.Array]]:
    if not is_integer(rank) or rank < 1:
        raise ValueError(f"rank must be a positive integer, such as 8, not {rank!r}.")
    matrices = {name: x for name, x in arrays.items() if is_qarray(x) and x.ndim >= 2}
    if not matrices:
        raise ValueError(
            "Adapters go on quantized matrices, and there are none. Quantize the model first, "
            "with jq.quantize_params or jq.nnx.quantize."
        )
    check_matches(match, list(matrices))
    chosen = {name: q for name, q in matrices.items() if matches(match, name)}
    for name, q in chosen.items():
        if has_adapter(q):
            raise ValueError(
                f"{quoted(name)} has an adapter already. Call jq.merge_adapters first."
            )
    keys = jax.random.split(key, len(chosen))
    return {
        name: _new_adapter(q, rank, k) for (name, q), k in zip(chosen.items(), keys, strict=True)
    }


def _new_adapter(q: QArray, rank: int, key: jax.Array) -> dict[str, jax.Array]:
    # Without a trace to go by, the last two axes are the matrix.
    roles = q._meta.roles if len(q._meta.roles) == q.ndim else "s" * (q.ndim - 2) + "cf"
    matrices = Matrices(q.shape, roles)
    a = jax.random.normal(key, (*matrices.shape_of("sc"), rank), jnp.float32)
    b = jnp.zeros((*matrices.shape_of("sf"), rank), jnp.float32)
    adapter = {"a": a / math.sqrt(matrices.inputs), "b": b}
    if not isinstance(q.values, jax.Array):
        return adapter
    return adapter_of(placed_like(with_adapter(q, adapter), q.values)._extras)
