"""The optional leaves of a weight.

Each is laid out as a scale without groups, with one more axis at the end, so that it can follow the
codes through any layout operation.
"""

from typing import Any

import jax
import jax.numpy as jnp

# The lowest and highest value of the weight's input, when that is quantized statically.
RANGE = "input_range"
# While inputs are being measured, *marks* say where a layer's are recorded: positive integers, in
# an extra whose name starts with this.
MARK = "mark:"
# A factor for each input channel, which multiplies what the codes stand for. A product moves it
# onto the input, before that is quantized.
CHANNEL = "channel_scale"
# A low-rank adapter, which adds the sum of a * b over their last axis to the weight.
ADAPTER = ("a", "b")


def is_mark(name: str) -> bool:
    return name.startswith(MARK)


def has_marks(extras: dict[str, Any]) -> bool:
    return any(map(is_mark, extras))


def adapter_of(extras: dict[str, Any]) -> dict[str, Any]:
    return {name: extras[name] for name in ADAPTER if name in extras}


def without_adapter(extras: dict[str, Any]) -> dict[str, Any]:
    return {name: extra for name, extra in extras.items() if name not in ADAPTER}


def adapter_delta(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum("...r,...r->...", a, b)
