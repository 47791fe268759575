"""Functional quantization for JAX."""

import importlib as _importlib
import typing as _typing

from jaxquant._array.calibration import MSE, AbsMean, MinMax, Percentile
from jaxquant._array.gradients import apply_updates, grad, trainable, value_and_grad
from jaxquant._array.qarray import QArray, dequantize
from jaxquant._array.quantize import fake_quantize, quantize
from jaxquant._array.scheme import Scheme
from jaxquant._io.gguf import load_gguf
from jaxquant._io.load import load
from jaxquant._io.save import save
from jaxquant._lift.explain import explain
from jaxquant._lift.lift import lift
from jaxquant._lift.rules import register_rule
from jaxquant._model.adapters import add_adapters, merge_adapters
from jaxquant._model.compare import compare
from jaxquant._model.qat import qat
from jaxquant._model.quantize_params import quantize_params
from jaxquant._model.recipe import Recipe, Rule
from jaxquant._model.search import search_recipe
from jaxquant._operators import matmul
from jaxquant._ops.native import cpu_kernel
from jaxquant._ops.placement import leaf_shardings

if _typing.TYPE_CHECKING:
    from jaxquant import linen as linen
    from jaxquant import nnx as nnx

__all__ = [
    "MSE",
    "AbsMean",
    "MinMax",
    "Percentile",
    "QArray",
    "Recipe",
    "Rule",
    "Scheme",
    "add_adapters",
    "apply_updates",
    "compare",
    "cpu_kernel",
    "dequantize",
    "explain",
    "fake_quantize",
    "grad",
    "leaf_shardings",
    "lift",
    "load",
    "load_gguf",
    "matmul",
    "merge_adapters",
    "qat",
    "quantize",
    "quantize_params",
    "register_rule",
    "save",
    "search_recipe",
    "trainable",
    "value_and_grad",
]

_INSTALL_FLAX = 'pip install flax --upgrade "jax!=0.12.2"'  # As the extra `flax` does.


def __getattr__(name: str) -> _typing.Any:
    """Loads `jq.nnx` and `jq.linen`, and so Flax, on first use."""
    if name not in ("nnx", "linen"):
        raise AttributeError(f"module 'jaxquant' has no attribute {name!r}")
    try:
        return _importlib.import_module(f"jaxquant.{name}")
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        if package == "flax":
            raise ImportError(f"jq.{name} needs Flax. Run: {_INSTALL_FLAX}") from error
        if package == "jax":
            raise ImportError(
                f"jq.{name} needs Flax, and this Flax does not work with this JAX ({error}). "
                f"Run: {_INSTALL_FLAX}"
            ) from error
        raise
