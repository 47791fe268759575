"""What a QArray holds besides its leaves."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._array.packing import Packing
from jaxquant._array.scheme import Scheme
from jaxquant._array.scheme_json import as_text


@dataclasses.dataclass(frozen=True)
class Meta:
    """The static part of a QArray."""

    # Two spellings of one reduce_axis must not make two tree structures, so `format` is compared
    # in its place; the shapes of the leaves say the rest.
    scheme: Scheme = dataclasses.field(compare=False)
    dtype: np.dtype
    # Whether the tap is a leaf. JAX prints this name when it compares two structures.
    requires_grad: bool = False
    # Set by quantize_params: that this is a model's weight, and how its input is quantized.
    is_weight: bool = False
    activation: Scheme | None = None
    static: bool = False
    # Until its layout changes, a letter for each axis: stacked, contracted or free.
    roles: str = ""
    packing: Packing | None = None
    format: tuple[Any, ...] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        fields = vars(self.scheme).items()
        object.__setattr__(self, "format", tuple(v for k, v in fields if k != "reduce_axis"))


@functools.lru_cache(4096)
def signature(meta: Meta) -> str:
    """All that gives a QArray's leaves their meaning, apart from their shapes, as a line of text.

    Orbax checkpoints hold it, so it must never change for a QArray that can be made today.
    """
    parts = [f"{meta.dtype} as {as_text(meta.scheme, without=('reduce_axis',))}"]
    if (packing := meta.packing) is not None:
        ragged = "" if packing.ragged is None else f" length {packing.ragged[1]}"
        parts.append(f"packed on {packing.position} of {packing.among}{ragged}")
    if meta.activation is not None:
        parts.append(f"{'static ' * meta.static}inputs {as_text(meta.activation)}")
    return f"scheme({'; '.join(parts + ['requires_grad'] * meta.requires_grad)})"


class Stack(NamedTuple):
    """The leaves of a stack of weights, and the layer that was sliced from them."""

    layer: jax.Array
    values: jax.Array
    scale: jax.Array
    zero_point: jax.Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Source:
    """Where traced codes came from; a dot reads them there, and spares the copy.

    They equal `codes.transpose(axes)`, and `codes` has the bytes of one layer of `stack`, if any.
    """

    codes: jax.Array
    axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    stack: Stack | None = None
