"""GPT-2 as a Flax module, so that Qwix can quantize it."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import qwix
from flax.traverse_util import flatten_dict, unflatten_dict

import gpt2_model as gpt2


class Projection:
    """Stands in for a weight, so that `x @ weight` calls a Dense layer."""

    def __init__(self, layer: nn.Dense) -> None:
        self.layer = layer

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        return self.layer(x)


def quantized(params: Any, **rule: Any) -> tuple[Callable[..., jax.Array], int]:
    """A function from tokens to logits, and its bytes. The tables are no Dense, and stay float."""
    flat = flatten_dict(params, sep="-")
    dense = {name: x for name, x in flat.items() if name.startswith("h-") and x.ndim == 2}
    rest = {name: x for name, x in flat.items() if name not in dense}

    class Model(nn.Module):
        @nn.compact
        def __call__(self, rest: Any, tokens: jax.Array) -> jax.Array:
            layers = {k: Projection(nn.Dense(x.shape[1], False, name=k)) for k, x in dense.items()}
            return gpt2.forward(unflatten_dict(rest | layers, sep="-"), tokens)[0]

    provider = qwix.PtqProvider([qwix.QuantizationRule(module_path="h-.*", **rule)])
    model = qwix.quantize_model(Model(), provider)
    abstract = jax.eval_shape(model.init, jax.random.key(0), rest, jax.numpy.arange(4))["params"]
    weights = qwix.quantize_params({name: {"kernel": x} for name, x in dense.items()}, abstract)
    # Four-bit codes are counted as packed, though JAX 0.10 gives each a byte.
    bits = lambda x: 4 if "4" in x.dtype.name[:6] else 8 * x.dtype.itemsize
    nbytes = sum(x.size * bits(x) // 8 for x in jax.tree.leaves((weights, rest)))
    return functools.partial(jax.jit(model.apply), {"params": weights}, rest), nbytes
