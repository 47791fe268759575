"""explain: what lift does with each QArray."""

from collections.abc import Callable
from typing import Any

import jax

from jaxquant._array.qarray import is_qarray
from jaxquant._lift.interpreter import Interpreter, Use
from jaxquant._lift.lift import interpret, substituted


class Explanation(tuple[Use, ...]):
    """The uses of a function's QArrays, which print as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No QArray among the arguments is used, so nothing runs quantized."
        rows = [("array", "operation", "runs", "why", "where")]
        for use in self:
            runs = "quantized" if use.quantized else "dequantized"
            rows.append((use.name, use.primitive, runs, use.reason, use.location))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        kept = sum(use.quantized for use in self)
        return "\n".join([*lines, f"{kept} of {len(self)} uses stay quantized."])


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Reports each use that `lift(fn)` makes of each QArray, without computing anything.

    The result prints as a table. Its rows have `name`, `primitive`, `quantized`, `reason` and
    `location`.
    """
    log: list[Use] = []
    leaves, tree = jax.tree.flatten((fn, args, kwargs), is_leaf=is_qarray)
    arrays = {
        i: x for i, x in enumerate(leaves) if is_qarray(x) or isinstance(x, jax.ShapeDtypeStruct)
    }

    def run(arrays: dict[int, Any]) -> None:
        interpret(Interpreter(log=log), *substituted(tree, leaves, arrays))

    jax.eval_shape(run, arrays)
    return Explanation(log)
