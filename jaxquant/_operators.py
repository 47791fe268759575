"""QArray's operators and array methods. They need the interpreter, so they are attached here."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._array import taps
from jaxquant._array.qarray import QArray, carrying_taps, dequantize, is_qarray
from jaxquant._lift.interpreter import Interpreter
from jaxquant._lift.lift import interpret, lift
from jaxquant._ops import placement

_matmul = lift(lambda a, b: jnp.matmul(a, b))
_compiled_matmul = jax.jit(_matmul)


def matmul(a: Any, b: Any) -> jax.Array:
    """As `jnp.matmul`, multiplying on the codes of whichever side is a QArray.

    A bare `x @ q` dequantizes instead, because a JAX array never defers to its right operand.
    """
    if taps.is_traced([x.values for x in (a, b) if is_qarray(x)]):
        return _matmul(a, b)  # Inlined, so that a transposition folds into the dot.
    return _compiled_matmul(*carrying_taps((a, b)))


def _on_codes(fn: Callable[[Any], Any], q: QArray) -> Any:
    return interpret(Interpreter(quantized_lookups=True), fn, (q,), {})


def _layout_method(name: str) -> Callable[..., Any]:
    def method(q: QArray, *args: Any, **kwargs: Any) -> Any:
        return _on_codes(lambda x: getattr(x, name)(*args, **kwargs), q)

    return method


def _float_method(name: str) -> Callable[..., Any]:
    def method(q: QArray, *args: Any, **kwargs: Any) -> Any:
        return getattr(q.dequantize(), name)(*dequantize(args), **dequantize(kwargs))

    return method


def _binary(name: str, reflected: bool) -> Callable[[QArray, Any], Any]:
    def method(q: QArray, other: Any) -> Any:
        if not isinstance(
            other, QArray | jax.Array | np.ndarray | np.generic | int | float | complex
        ):
            return NotImplemented
        operands = (other, q) if reflected else (q, other)
        if name == "matmul":
            return matmul(*operands)
        return getattr(operator, name)(*dequantize(operands))

    return method


def _length(q: QArray) -> int:
    if not q.shape:
        raise TypeError("A QArray of shape () has no length. Use float(q) for its value.")
    return q.shape[0]


def _immutable(q: QArray, *_: Any) -> None:
    raise TypeError("A QArray is immutable. Use q.at[index].set(value), which gives floats.")


def _methods() -> dict[str, Any]:
    layout = "__getitem__ astype copy flatten ravel reshape squeeze swapaxes take transpose"
    floats = (
        "__abs__ __bool__ __complex__ __float__ __int__ __neg__ __pos__ __round__ all any argmax "
        "argmin argsort clip conj cumprod cumsum diagonal item max mean min nonzero prod ptp "
        "repeat round sort std sum tolist trace var"
    )
    methods: dict[str, Any] = {name: _layout_method(name) for name in layout.split()}
    methods |= {name: _float_method(name) for name in floats.split()}
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
        methods |= {f"__{name}__": _binary(name, False), f"__r{name}__": _binary(name, True)}
    methods |= {
        f"__{name}__": _binary(name, False) for name in ("eq", "ne", "lt", "le", "gt", "ge")
    }
    for name in ("T", "mT", "real"):
        methods[name] = property(functools.partial(_on_codes, operator.attrgetter(name)))
    return methods | {
        "__format__": lambda q, spec: format(q.dequantize(), spec) if spec else repr(q),
        "__hash__": None,
        "__iter__": lambda q: map(q.__getitem__, range(len(q))),
        "__len__": _length,
        "__setitem__": _immutable,
        "at": property(lambda q: q.dequantize().at),
        "dot": lambda q, other, **options: lift(jnp.dot)(q, other, **options),
        "to_device": lambda q, device: placement.place(q, device),
    }


for _name, _method in _methods().items():
    setattr(QArray, _name, _method)
