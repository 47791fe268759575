"""`add_adapters` and `merge_adapters` on NNX modules."""

from typing import Any

import jax
from flax import nnx

from jaxquant._model import adapters
from jaxquant._nnx import graph, modules
from jaxquant._nnx.modules import Companion, FrozenParam, QuantizedWeight


@adapters.add_adapters.register
def _add_adapters(model: nnx.Module, *, rank: int, key: jax.Array, match: str = "*") -> Any:
    call, held = modules.opened(model)
    if held:
        raise ValueError(
            "This module has adapters already, or is from jq.nnx.qat. Call jq.merge_adapters or "
            "jq.nnx.convert first."
        )
    new = adapters.new_adapters(call.values, rank, key, match)
    held = {name: Companion(None, jax.tree.map(nnx.LoRAParam, pair)) for name, pair in new.items()}
    return modules.derive(model, _retyped(call, nnx.Param, FrozenParam), held)


@adapters.merge_adapters.register
def _merge_adapters(model: nnx.Module) -> Any:
    call, held = modules.opened(model)
    adapted = modules.adapted(call, held)
    if not adapted:
        raise ValueError("This module has no adapters to merge. Add them with jq.add_adapters.")
    merged = {name: (QuantizedWeight, adapters.merged(q)) for name, q in adapted.items()}
    return modules.derive(model, {**_retyped(call, FrozenParam, nnx.Param), **merged}, {})


def _retyped(call: graph.Call, old: type, new: type[nnx.Variable]) -> dict[str, Any]:
    return {name: (new, x) for name, x in call.values_of(old).items()}
