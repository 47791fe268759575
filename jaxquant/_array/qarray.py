"""QArray: codes and scales that stand for a float array."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._array import blocks, checks, extras, packing, scales, taps
from jaxquant._array.codes import centred, working_dtype
from jaxquant._array.frozen import is_frozen, thawed
from jaxquant._array.meta import Meta, Source, signature
from jaxquant._array.packing import Packed, storage
from jaxquant._array.scheme import Scheme, format_of


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArray:
    """Low-precision codes that behave as the float array `(values - zero_point) * scale`.

    Make one with `quantize` or `QArray.from_codes`. Indexing, reshaping, transposing and casting
    between floats keep it quantized where the scales can follow; `@` multiplies on the codes; any
    other operation dequantizes it.

    Attributes:
        values: The codes. Those of under eight bits are packed, in a layout that is private; read
            them with `int_repr`.
        scale: One scale for each block of elements, with the rank of `values`.
        zero_point: The code of zero, shaped like `scale`. None when the scheme is symmetric.
    """

    values: jax.Array
    scale: jax.Array
    zero_point: jax.Array | None
    _meta: Meta
    # See taps.py. Unless requires_grad is set the tap is not a leaf, and flattening gives
    # _tripwire in place of the scale, so that losing the tap cannot go unnoticed.
    _tap: Any = None
    _tripwire: jax.Array | None = None
    _source: Source | None = None
    _extras: dict[str, Any] = dataclasses.field(default_factory=dict)  # See extras.py.

    # Makes NumPy's operators defer to ours.
    __array_priority__ = 100

    @classmethod
    def from_codes(
        cls,
        codes: Any,
        scheme: Scheme,
        *,
        scale: Any,
        zero_point: Any = None,
        dtype: Any = jnp.float32,
    ) -> "QArray":
        """Wraps codes that were quantized elsewhere, changing none of them.

        Any code of the scheme's dtype and any finite scale is accepted, zero and negative ones
        too. Scales and zero points per channel may be vectors, as PyTorch's and ONNX's are.
        `dtype` is that of the float array that the codes stand for.
        """
        codes, scale, zero_point = map(checks.from_torch, (codes, scale, zero_point))
        values = checks.checked_codes("codes", codes, checks.checked_scheme(scheme))
        scale, zero_point = checks.checked_parameters(
            scheme, values.shape, scale, zero_point, positive=False
        )
        if format_of(scheme).bits < 8 and taps.is_traced(codes):
            bad = (~checks.fits(values, scheme)).astype(jnp.int32)
            scale = jnp.where(
                blocks.sum_blocks(bad, scale.shape, scheme.group_size), jnp.nan, scale
            )
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        if not checks.is_float(dtype):
            raise TypeError(
                f"dtype is {dtype}, but it names the float type that the codes stand for. "
                f"Use one of {', '.join(checks.FLOATS)}; the scheme gives the type of the codes."
            )
        q = assemble(values, scale, zero_point, Meta(scheme, dtype))
        if scheme.scale_dtype != scales.POWER_OF_TWO or not taps.is_traced(scale):
            return q
        # A power of two cannot hold a cotangent, so a tap takes it to the given scale.
        return rebuild(q, tap=taps.dequantize(scheme, dtype, values, scale, zero_point, None))

    @property
    def scheme(self) -> Scheme:
        """The scheme, with `reduce_axis` following any change of shape."""
        if not self._holds_arrays():
            return self._meta.scheme
        return blocks.describe(self._meta.scheme, self.scale.shape, self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return packing.unpacked_shape(self.values.shape, packed_axis(self))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the float array that this stands for."""
        return self._meta.dtype

    @property
    def nbytes(self) -> int:
        """The bytes that are really stored."""
        stored = [leaf for leaf in jax.tree.leaves(self) if not taps.is_blank(leaf)]
        return sum(leaf.size * leaf.dtype.itemsize for leaf in stored)

    @property
    def channel_scale(self) -> jax.Array | None:
        """A further factor for each input channel, if calibration gave this weight one."""
        return self._extras[extras.CHANNEL][..., 0] if has_channel_scales(self) else None

    @property
    def device(self) -> Any:
        return self.values.device

    @property
    def sharding(self) -> jax.sharding.Sharding:
        return self.values.sharding

    @property
    def requires_grad(self) -> bool:
        """Whether `jq.grad` gives this a gradient, and gradients follow it across `jit`."""
        return self._meta.requires_grad

    def with_grad(self, requires_grad: bool = True) -> "QArray":
        """The same codes, trainable or frozen. No gradient passes through a frozen result."""
        if not requires_grad:
            floats = {"scale": self.scale, "extras": self._extras}
            floats = lax.stop_gradient(floats) if taps.is_traced(floats) else floats
            return rebuild(self, **floats, tap=None, requires_grad=False)
        if has_adapter(self):
            raise ValueError(
                "This QArray has an adapter, which is trained in its place. To train the codes "
                "themselves, call jq.merge_adapters first."
            )
        if not taps.is_traced(self, self._tap):
            return rebuild(self, tap=taps.blank(self.shape, self.dtype), requires_grad=True)
        if self._tap is not None:
            return rebuild(self, requires_grad=True)
        # The tap is batched as the codes are, and hands its cotangent on to the scale.
        x = self.dequantize()
        return rebuild(self, tap=x - lax.stop_gradient(x), requires_grad=True)

    def int_repr(self) -> jax.Array:
        """The codes, in `self.shape`.

        Integers are int8 or uint8, small floats have their own dtype, and NF4 codes are positions
        from 0 to 15 in its table.
        """
        return format_of(self._meta.scheme).shown(codes_of(self))

    def dequantize(self) -> jax.Array:
        """The float array that this stands for."""
        check_codes(self)
        q, channel = split_channel(self) if has_channel_scales(self) else (self, None)
        leaves = codes_of(q), q.scale, q.zero_point, q._tap
        if taps.is_blank(q._tap) and not taps.is_traced(leaves):
            leaves = (*leaves[:3], None)
        x = taps.dequantize(q._meta.scheme, q.dtype, *leaves)
        if channel is not None:
            largest = float(jnp.finfo(self.dtype).max)
            x = jnp.clip(x * channel.astype(x.dtype), -largest, largest).astype(self.dtype)
        if not has_adapter(self):
            return x
        return x + extras.adapter_delta(**extras.adapter_of(self._extras)).astype(self.dtype)

    def devices(self) -> set[Any]:
        return self.values.devices()

    def block_until_ready(self) -> "QArray":
        return jax.block_until_ready(self)

    def __jax_array__(self) -> jax.Array:
        if self._meta.is_weight:
            warnings.warn(
                f"A quantized weight of shape {self.shape} is being converted to float, which is "
                "slower than not quantizing it, and leaves its input float. Call "
                "jq.lift(fn)(qparams, ...) in place of fn(qparams, ...), with the weights as "
                "arguments; in NNX, use the module from jq.nnx.quantize or jq.load(like=module). "
                "Or pass jq.dequantize(qparams) if this is intended.",
                stacklevel=2,
            )
        return self.dequantize()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A QArray cannot be viewed as floats without a copy. Drop copy=False.")
        return np.array(self.dequantize(), dtype=dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling or copying a blank tap would fill it in.
        blank = taps.is_blank(self._tap)
        leaves = [leaf for _, leaf in _flatten(self)[0]]
        return _restore, (self._meta, (*leaves[:3], None, leaves[4]) if blank else leaves, blank)

    def _holds_arrays(self) -> bool:
        """JAX also builds QArrays around axes, shardings and placeholders."""
        shapes = [getattr(leaf, "shape", None) for leaf in (self.values, self.scale)]
        return all(isinstance(shape, tuple) for shape in shapes)

    def __repr__(self) -> str:
        if not self._holds_arrays():
            return f"QArray(values={self.values!r}, scale={self.scale!r}, {self.scheme})"
        parts = [f"{self.dtype}[{','.join(map(str, self.shape))}]", repr(self.scheme)]
        if self._meta.activation is not None:
            parts.append(f"{'static ' * self._meta.static}activation={self._meta.activation}")
        if has_channel_scales(self):
            parts.append("channel scales")
        if has_adapter(self):
            parts.append(f"adapter of rank {self._extras['a'].shape[-1]}")
        if self.requires_grad:
            parts.append("requires_grad=True")
        readable = isinstance(self.values, jax.Array | np.ndarray) and not taps.is_traced(self)
        if readable and self.size <= 16:
            parts.append(f"codes={self.int_repr().tolist()}")
        return f"QArray({', '.join(parts)})"

    if TYPE_CHECKING:  # _operators.py attaches these.

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> Any: ...
        def __len__(self) -> int: ...
        def __neg__(self) -> jax.Array: ...
        def __add__(self, other: Any) -> jax.Array: ...

        __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __add__


Operand = QArray | jax.Array


def is_qarray(x: Any) -> bool:
    return isinstance(x, QArray)


def check_codes(q: QArray) -> None:
    expected = format_of(q._meta.scheme).dtype if q._meta.packing is None else np.dtype("uint8")
    if q.values.dtype != expected:
        raise TypeError(
            f"The codes of this QArray have dtype {q.values.dtype}, not {expected}: "
            "its leaves were cast separately. Call astype on the QArray itself, and pass "
            "is_leaf=lambda x: isinstance(x, jq.QArray) to jax.tree.map."
        )
    # shard_map can hand a device part of the codes with all of the scales.
    size, axis = group_size(q) or 1, blocks.grouped_axis(q.scale.shape, q.shape)
    ungrouped = size > 1 and q.scale.shape == q.shape and q.ndim > 0 and not {0, 1} & {*q.shape}
    if ungrouped or (axis is not None and q.scale.shape[axis] != -(-q.shape[axis] // size)):
        raise blocks.mismatch(q.scale.shape, q.shape)


def is_parameter(x: Any) -> bool:
    """Whether `x` is a pytree node that stands for one float array."""
    return is_qarray(x) or is_frozen(x)


def has_adapter(x: Any) -> bool:
    return isinstance(x, QArray) and bool(extras.adapter_of(x._extras))


def has_channel_scales(x: Any) -> TypeGuard[QArray]:
    return isinstance(x, QArray) and extras.CHANNEL in x._extras


def group_size(q: QArray) -> int | None:
    return q._meta.scheme.group_size


def packed_axis(q: QArray) -> Packed | None:
    if q._meta.packing is None:
        return None
    return q._meta.packing.locate(q.values.shape, q.scale.shape, format_of(q._meta.scheme))


def codes_of(q: QArray) -> jax.Array:
    """The codes, unpacked, as `formats.py` takes them."""
    if q._meta.packing is None:
        return q.values
    return packing.unpack(q.values, packed_axis(q), format_of(q._meta.scheme))


def steps_of(q: QArray, dtype: Any) -> jax.Array:
    """What the scales multiply, as floats."""
    return centred(codes_of(q), q.zero_point, q._meta.scheme, dtype)


def float_type(q: QArray) -> Any:
    """The abstract type of the array that `q` stands for, sharding included."""
    return jax.typeof(q.values).update(shape=q.shape, dtype=q.dtype, weak_type=False)


def assemble(
    codes: jax.Array, scale: jax.Array, zero_point: jax.Array | None, meta: Meta, tap: Any = None
) -> QArray:
    """A QArray of unpacked codes and float32 scales."""
    q = QArray(codes, scales.stored(scale, meta.scheme.scale_dtype), zero_point, meta, tap)
    return rebuild(q, **storage(codes, scale, meta.scheme))


def split_channel(q: QArray) -> tuple[QArray, jax.Array]:
    """`q` without its channel scales, in a wide dtype, and the factor that it then lacks."""
    rest = dict(q._extras)
    channel, dtype = rest.pop(extras.CHANNEL)[..., 0], np.dtype(working_dtype(q.dtype))
    tap = q._tap
    if tap is not None:
        tap = (
            taps.blank(q.shape, dtype)
            if taps.is_blank(tap)
            else tap.astype(dtype) / channel.astype(dtype)
        )
    return rebuild(q, extras=rest, tap=tap, dtype=dtype), channel


def arrays_of(q: QArray) -> dict[str, Any]:
    """Every array in `q`, under the name that `rebuild` takes it by."""
    return {name.lstrip("_"): getattr(q, name) for name in _LEAVES}


def rebuild(q: QArray, **changes: Any) -> QArray:
    """`q` with other arrays (values, scale, zero_point, tap, extras), `source` or Meta."""
    source = None if "values" in changes else q._source
    if source is not None and changes.keys() & {"scale", "zero_point"}:
        source = dataclasses.replace(source, stack=None)
    source = changes.pop("source", source)
    values, scale, zero_point = (changes.pop(name, getattr(q, name)) for name in _LEAVES[:3])
    tap, more = changes.pop("tap", q._tap), changes.pop("extras", q._extras)
    meta = dataclasses.replace(q._meta, **changes)
    tripwire = None if tap is None or meta.requires_grad else taps.tripwire(scale, tap)
    return QArray(values, scale, zero_point, meta, tap, tripwire, source, more)


def carrying_taps(tree: Any) -> Any:
    """`tree` with every tap made a leaf, so that it can cross a transformation."""
    carry = lambda x: x.with_grad(True) if is_qarray(x) and x._tripwire is not None else x
    return jax.tree.map(carry, tree, is_leaf=is_qarray)


def packed(operands: Sequence[Operand]) -> Any:
    """A pytree that `unpacked` turns back into these operands, taps and sources included."""
    return carrying_taps(list(operands)), [
        x._source if isinstance(x, QArray) else None for x in operands
    ]


def unpacked(tree: Any) -> list[Operand]:
    return [x if t is None else rebuild(x, source=t) for x, t in zip(*tree, strict=True)]


def dequantize(tree: Any) -> Any:
    """Replaces a QArray, or every QArray in a pytree, by its float array."""
    as_float = lambda x: x.dequantize() if is_qarray(x) else thawed(x)
    return jax.tree.map(as_float, tree, is_leaf=is_parameter)


_LEAVES = ("values", "scale", "zero_point", "_tap", "_extras")
_KEYS = tuple(map(jax.tree_util.GetAttrKey, _LEAVES))


def _children(q: QArray) -> tuple[tuple[Any, ...], Meta]:
    if q._tripwire is not None:
        return (q.values, q._tripwire, q.zero_point, None, q._extras or None), q._meta
    return (q.values, q.scale, q.zero_point, q._tap, q._extras or None), q._meta


def _flatten(q: QArray) -> tuple[list[tuple[Any, Any]], Meta]:
    # Orbax saves and compares keys, but no static data. So the tap's key spells that out.
    keys = (*_KEYS[:3], jax.tree_util.DictKey(signature(q._meta)), _KEYS[4])
    return list(zip(keys, _children(q)[0], strict=True)), q._meta


def _unflatten(meta: Meta, leaves: Any) -> QArray:
    values, scale, zero_point, tap, more = leaves
    return QArray(values, scale, zero_point, meta, tap, _extras={} if more is None else more)


def _restore(meta: Meta, leaves: Any, blank_tap: bool) -> QArray:
    q = _unflatten(meta, leaves)
    return rebuild(q, tap=taps.blank(q.shape, q.dtype)) if blank_tap else q


jax.tree_util.register_pytree_with_keys(QArray, _flatten, _unflatten, _children)
