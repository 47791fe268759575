"""Codes of under eight bits, packed along one axis: neighbours share a byte, lowest bits first."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._array.blocks import Shape, replaced, split_groups
from jaxquant._array.formats import Format
from jaxquant._array.meshes import keeps_sharding
from jaxquant._array.scheme import Scheme, format_of
from jaxquant._array.symbolic import are_known


class Packed(NamedTuple):
    """The packed axis of an array of bytes, and the number of codes along it."""

    axis: int
    length: int


@dataclasses.dataclass(frozen=True)
class Packing:
    """Finds the packed axis again after `vmap`, `scan` or `shard_map` has cut the leaves.

    `vmap` and `scan` can add or remove only axes that are as long in the bytes as in the scales.
    The packed axis is never such an axis, so it is counted among the rest.
    """

    position: int
    among: int
    # The number of bytes and of codes, if the last byte is not full. Such an axis cannot be cut.
    ragged: tuple[int, int] | None

    @classmethod
    def of(cls, packed: Packed, values: Shape, blocks: Shape, format: Format) -> "Packing":
        axes, size = _unmappable(values, blocks), values[packed.axis]
        ragged = None if size * per_byte(format) == packed.length else (size, packed.length)
        return cls(axes.index(packed.axis), len(axes), ragged)

    def locate(self, values: Shape, blocks: Shape, format: Format) -> Packed:
        axes = _unmappable(values, blocks) if len(values) == len(blocks) else []
        if len(axes) == self.among:
            axis = axes[self.position]
            size, length = self.ragged or (values[axis], values[axis] * per_byte(format))
            if size == values[axis]:
                return Packed(axis, length)
        raise ValueError(
            f"Packed codes of shape {values} do not fit scales of shape {blocks}: the leaves of "
            "this QArray were cut separately. Index the QArray itself, or map over it inside "
            "jq.lift."
        )


def _unmappable(values: Shape, blocks: Shape) -> list[int]:
    return [axis for axis, size in enumerate(values) if size != blocks[axis]]


def per_byte(format: Format) -> int:
    return 8 // format.bits


def choose_axis(shape: Shape, blocks: Shape, format: Format, axes: Sequence[int]) -> int | None:
    """The one of `axes` to pack. One that shares scales is best: it cannot be mapped anyway."""
    size = lambda axis: _byte_count(shape[axis], blocks[axis], format)
    known = [axis for axis in reversed(axes) if are_known(shape[axis])]
    useful = [axis for axis in known if size(axis) < shape[axis] and 0 not in shape]
    shared = [axis for axis in useful if blocks[axis] != shape[axis]]
    return min(shared, key=lambda axis: size(axis) / shape[axis], default=next(iter(useful), None))


def _byte_count(length: int, scale_count: int, format: Format) -> int:
    count = -(-length // per_byte(format))
    return count + (count == scale_count)  # See Packing.


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
@keeps_sharding
def pack(codes: jax.Array, axis: int, scale_count: int, format: Format) -> jax.Array:
    count, size = per_byte(format), _byte_count(codes.shape[axis], scale_count, format)
    fields = lax.bitcast_convert_type(codes, jnp.uint8) & (1 << format.bits) - 1
    fields = jnp.pad(
        fields, replaced([(0, 0)] * codes.ndim, axis, (0, size * count - codes.shape[axis]))
    )
    fields = split_groups(fields, axis, count)
    parts = [lax.index_in_dim(fields, i, axis + 1, False) << i * format.bits for i in range(count)]
    return functools.reduce(jnp.bitwise_or, parts)


def field(values: jax.Array, index: Any, format: Format, dtype: Any = jnp.int32) -> jax.Array:
    """The `index`th code of each byte, as a signed integer of this dtype."""
    width = jnp.iinfo(dtype).bits
    top = values.astype(dtype) << width - format.bits * (index + 1)
    shift = lax.shift_right_arithmetic if format.dtype == jnp.int8 else lax.shift_right_logical
    return shift(top, jnp.asarray(width - format.bits, dtype))


@functools.partial(jax.jit, static_argnums=(1, 2))
@keeps_sharding
def unpack(values: jax.Array, packed: Packed | None, format: Format) -> jax.Array:
    if packed is None:
        return values
    (axis, length), count = packed, per_byte(format)
    # Without a broadcast, XLA keeps the result sharded as the bytes are.
    values = values.reshape(*values.shape[: axis + 1], 1, *values.shape[axis + 1 :])
    fields = [field(values, index, format, jnp.int8) for index in range(count)]
    codes = lax.concatenate(fields, axis + 1).astype(format.dtype)
    return lax.slice_in_dim(lax.collapse(codes, axis, axis + 2), 0, length, axis=axis)


def unpacked_shape(values: Shape, packed: Packed | None) -> Shape:
    return values if packed is None else replaced(values, *packed)


def storage(
    codes: jax.Array,
    scale: jax.Array,
    scheme: Scheme,
    packed: Packed | None = None,
    axes: Sequence[int] | None = None,
) -> dict[str, Any]:
    """The `values` and `packing` that `rebuild` takes, to go with this scale.

    `codes` are unpacked, unless `packed` says otherwise. `axes` are those that may be packed.
    """
    format = format_of(scheme)
    if format.bits == 8:
        return {"values": codes}
    axes = range(codes.ndim) if axes is None else axes
    if packed is not None and (
        packed.axis not in axes or codes.shape[packed.axis] == scale.shape[packed.axis]
    ):
        codes, packed = unpack(codes, packed, format), None
    if packed is None:
        axis = choose_axis(codes.shape, scale.shape, format, axes)
        if axis is None:
            return {"values": codes, "packing": None}
        packed = Packed(axis, codes.shape[axis])
        codes = pack(codes, axis, scale.shape[axis], format)
    return {"values": codes, "packing": Packing.of(packed, codes.shape, scale.shape, format)}
