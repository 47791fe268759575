"""Functional quantization for JAX."""

from jaxquant._array.calibration import MinMax
from jaxquant._array.gradients import grad, value_and_grad
from jaxquant._array.qarray import QArray, dequantize
from jaxquant._array.quantize import fake_quantize, quantize
from jaxquant._array.scheme import Scheme
from jaxquant._lift.explain import explain
from jaxquant._lift.lift import lift
from jaxquant._lift.rules import register_rule
from jaxquant._model.quantize_params import quantize_params
from jaxquant._model.recipe import Recipe, Rule
from jaxquant._operators import matmul
from jaxquant._ops.native import cpu_kernel

__all__ = [
    "MinMax",
    "QArray",
    "Recipe",
    "Rule",
    "Scheme",
    "cpu_kernel",
    "dequantize",
    "explain",
    "fake_quantize",
    "grad",
    "lift",
    "matmul",
    "quantize",
    "quantize_params",
    "register_rule",
    "value_and_grad",
]
