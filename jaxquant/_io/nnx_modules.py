"""An NNX module as a container of its state."""

from collections.abc import Callable
from typing import Any

from flax import nnx

from jaxquant._array.qarray import is_qarray
from jaxquant._nnx import modules
from jaxquant._nnx.modules import QuantizedWeight


def children(module: nnx.Module) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]]:
    """As `trees.children`. The module that is built runs whichever of its weights are quantized."""
    graphdef, state = nnx.split(module, graph=True)

    def build(items: list[Any]) -> nnx.Module:
        new = nnx.merge(graphdef, nnx.State(dict(zip(state, items, strict=True))))
        call, held = modules.opened(new)
        retyped: dict[str, Any] = {
            name: (QuantizedWeight if is_qarray(x) else nnx.Param, x)
            for name, x in call.values_of(nnx.Param | QuantizedWeight).items()
            if isinstance(call.variables[name], QuantizedWeight) != is_qarray(x)
        }
        return modules.derive(new, retyped, held) if retyped else new

    return dict(state), build
