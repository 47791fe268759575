"""How an array or a QArray is written down and read back, as docs/file-format.md defines."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._array import checks, extras, packing, scheme_json, taps
from jaxquant._array.blocks import Shape, replaced
from jaxquant._array.meta import Meta
from jaxquant._array.packing import Packed, Packing
from jaxquant._array.qarray import QArray, check_codes, packed_axis
from jaxquant._array.scheme import format_of, scale_shape
from jaxquant._io import container
from jaxquant._io.container import Tensor

Record = dict[str, Any]
_FLAGS = ("requires_grad", "is_weight", "static")
_QARRAY_KEYS = {
    "shape",
    "dtype",
    "scheme",
    "packed_axis",
    "activation",
    "roles",
    "tensors",
    *_FLAGS,
}
# Types that not every reader knows are written as unsigned integers of their width.
_RARE_TYPES = {
    name: np.dtype(getattr(jnp, name))
    for name in (
        *("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz"),
        *("float4_e2m1fn", "int4", "uint4", "int2", "uint2", "complex64"),
    )
}


class Recorder:
    """Makes records, and collects the tensors that they name. One array is stored once."""

    def __init__(self) -> None:
        self.tensors: dict[str, tuple[Tensor, Any]] = {}
        self._names: dict[int, str] = {}

    def array(self, name: str, x: Any) -> Record:
        _check_readable(x)
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            impl = jax.random.key_impl(x)
            if not isinstance(impl, str):
                raise TypeError(f"its generator {impl} has no name. Save jax.random.key_data(key).")
            return {"array": self._tensor(name, jax.random.key_data(x)), "prng": impl}
        rare = {"dtype": x.dtype.name} if x.dtype.name in _RARE_TYPES else {}
        return {"array": self._tensor(name, x)} | rare

    def qarray(self, name: str, q: QArray) -> Record:
        parts = {"values": q.values, "scale": q.scale, "zero_point": q.zero_point, **q._extras}
        parts = {part: x for part, x in parts.items() if x is not None}
        for x in parts.values():
            _check_readable(x)
        check_codes(q)
        meta, packed, activation = q._meta, packed_axis(q), q._meta.activation
        record = {
            "shape": list(q.shape),
            "dtype": q.dtype.name,
            "scheme": scheme_json.to_data(q.scheme, calibrated=True),
            "packed_axis": packed and packed.axis,
            "activation": activation and scheme_json.to_data(activation, calibrated=meta.static),
            "roles": meta.roles if len(meta.roles) == q.ndim else "",
            **{flag: bool(getattr(meta, flag)) for flag in _FLAGS},
        }
        # Nothing is written that would not load.
        _meta(record, {part: Tensor(x.dtype, x.shape) for part, x in parts.items()})
        tensors = {part: self.array(f"{name}.{part}", x) for part, x in parts.items()}
        return {"qarray": record | {"tensors": tensors}}

    def _tensor(self, name: str, x: Any) -> str:
        if id(x) not in self._names:
            dtype = np.dtype(f"u{x.dtype.itemsize}") if x.dtype.name in _RARE_TYPES else x.dtype
            if dtype not in container.COMMON_TYPES:
                raise TypeError(f"a checkpoint cannot hold the dtype {x.dtype}. Convert it.")
            name = name.encode(errors="replace").decode()
            if name in self.tensors or name == container.METADATA:
                name += f"#{len(self.tensors)}"
                return self._tensor(name, x)
            self._names[id(x)], self.tensors[name] = name, (Tensor(dtype, x.shape), x)
        return self._names[id(x)]


def _check_readable(x: Any) -> None:
    if taps.is_traced(x) or not isinstance(x, jax.Array | np.ndarray | np.generic):
        raise TypeError("it holds no values. Call jq.save on real arrays, outside jit and grad.")
    if isinstance(x, jax.Array) and x.is_deleted():
        raise ValueError("it was donated or deleted. Save what the jitted step returned.")
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        raise ValueError("it is spread over several processes. Save it with Orbax.")


class Stored:
    """An array or QArray in a file, which has been checked against the header but not read."""

    def __init__(self, record: Record, reader: container.Reader) -> None:
        self._reader, self._record = reader, record
        self.identity = json.dumps(record)
        self.meta: Meta | None = None
        if "qarray" in record:
            own = record["qarray"]
            if not (isinstance(own, dict) and own.keys() == _QARRAY_KEYS and len(record) == 1):
                raise ValueError(f"a QArray needs the keys {', '.join(sorted(_QARRAY_KEYS))}")
            if not isinstance(own["tensors"], dict):
                raise ValueError("its tensors are not listed")
            self._parts = own["tensors"]
            self.meta = _meta(own, {part: self._typed(x) for part, x in self._parts.items()})
            self.shape, self.dtype = tuple(own["shape"]), self.meta.dtype
        else:
            self._parts = {"array": record}
            self.dtype, self.shape, _ = self._typed(record)
            if "prng" in record:
                key = jax.eval_shape(self._key, jax.ShapeDtypeStruct(self.shape, self.dtype))
                self.shape, self.dtype = key.shape, key.dtype
        self.names = [part["array"] for part in self._parts.values()]

    def _typed(self, record: Any) -> Tensor:
        """The tensor that an array's record names, with the type that it stands for."""
        if not (
            isinstance(record, dict)
            and record.keys() in ({"array"}, {"array", "dtype"}, {"array", "prng"})
            and all(isinstance(x, str) for x in record.values())
        ):
            raise ValueError(f"{record!r:.200} does not describe an array")
        if (tensor := self._reader.tensors.get(record["array"])) is None:
            raise ValueError(f"its tensor {record['array']!r:.200} is missing")
        if "dtype" not in record:
            return tensor
        dtype = _RARE_TYPES.get(record["dtype"])
        if dtype is None or tensor.dtype != f"u{dtype.itemsize}":
            raise ValueError(f"a tensor of {tensor.dtype} cannot hold {record['dtype']!r:.40}")
        return tensor._replace(dtype=dtype)

    def _key(self, data: Any) -> jax.Array:
        return jax.random.wrap_key_data(data, impl=self._record["prng"])

    def read(self) -> Any:
        """The value, made of NumPy arrays."""
        parts: dict[str, Any] = {
            part: self._reader.read(x["array"]).view(self._typed(x).dtype)
            for part, x in self._parts.items()
        }
        if (meta := self.meta) is None:
            return self._key(parts["array"]) if "prng" in self._record else parts["array"]
        values, scale = parts.pop("values"), parts.pop("scale")
        zero_point = parts.pop("zero_point", None)
        if format_of(meta.scheme).bits < 8:
            for codes in (zero_point, None if meta.packing else values):
                if codes is not None and not checks.fits(codes, meta.scheme).all():
                    problem = f"{self.names[0]!r} has codes beyond {meta.scheme.dtype}"
                    raise container.damaged(problem)
        tap = taps.blank(self.shape, self.dtype) if meta.requires_grad else None
        return QArray(values, scale, zero_point, meta, tap, _extras=parts)


def _meta(record: Record, tensors: dict[str, Tensor]) -> Meta:
    """The static part of a QArray, provided that its tensors are just what the record needs."""
    flags, roles = {flag: record[flag] for flag in _FLAGS}, record["roles"]
    if not container.is_shape(record["shape"]) or record["dtype"] not in checks.FLOATS:
        raise ValueError(f"it cannot be {record['dtype']!r:.40} of shape {record['shape']!r:.200}")
    shape = tuple(record["shape"])
    if not all(type(flag) is bool for flag in flags.values()):
        raise ValueError(f"each of {', '.join(_FLAGS)} must be true or false")
    if not isinstance(roles, str) or set(roles) - set("scf") or len(roles) not in (0, len(shape)):
        raise ValueError(f"the roles {roles!r:.40} do not fit the shape {shape}")
    scheme, activation = scheme_json.from_data(record["scheme"], calibrated=True), None
    if record["activation"] is not None:
        activation = scheme_json.from_data(record["activation"], calibrated=flags["static"])
    if flags["static"] and (activation is None or activation.reduce_axis is not None):
        raise ValueError("a static range needs an activation scheme with one scale")

    format, blocks = format_of(scheme), scale_shape(scheme, shape)
    stored = _packing(record["packed_axis"], shape, blocks, tensors.get("values"), scheme)
    needed = {"values": Tensor(format.dtype, shape) if stored is None else stored[0]}
    needed["scale"] = Tensor(np.dtype(scheme.scale_dtype), blocks)
    if not scheme.symmetric:
        needed["zero_point"] = Tensor(format.dtype, blocks)
    needed |= _extras(tensors, shape, flags["static"], flags["requires_grad"])
    if tensors.keys() != needed.keys():
        raise ValueError(f"it has the tensors {list(tensors)!r:.200}, but needs {list(needed)}")
    for part, (dtype, sizes, _) in needed.items():
        if tensors[part][:2] != (dtype, sizes):
            raise ValueError(
                f"its {part} is {tensors[part].dtype} of shape {tensors[part].shape}, but "
                f"{scheme} on the shape {shape} needs {dtype} of shape {sizes}"
            )
    usage = {"activation": activation, "roles": roles, "packing": stored and stored[1], **flags}
    return Meta(scheme, np.dtype(record["dtype"]), **usage)


def _packing(
    axis: Any, shape: Shape, blocks: Shape, found: Tensor | None, scheme: Any
) -> tuple[Tensor, Packing] | None:
    """What packed codes should be. They may end in a spare byte; see `Packing`."""
    if axis is None:
        return None
    format = format_of(scheme)
    if type(axis) is not int or not 0 <= axis < len(shape) or format.bits == 8:
        raise ValueError(f"{scheme.dtype} of shape {shape} cannot be packed along {axis!r:.40}")
    count = -(-shape[axis] // packing.per_byte(format))
    options = [replaced(shape, axis, n) for n in (count, count + 1) if n != blocks[axis]]
    sizes = found.shape if found is not None and found.shape in options else options[0]
    return Tensor(np.dtype("uint8"), sizes), Packing.of(
        Packed(axis, shape[axis]), sizes, blocks, format
    )


def _extras(
    tensors: dict[str, Tensor], shape: Shape, static: bool, trained: bool
) -> dict[str, Tensor]:
    """What each extra should be, going by the axes along which it varies."""
    lasts = {extras.RANGE: 2} if static else {}
    if extras.CHANNEL in tensors:
        lasts[extras.CHANNEL] = 1
    if not trained and (factors := extras.adapter_of(tensors)):
        lasts |= dict.fromkeys(extras.ADAPTER, (1, *next(iter(factors.values())).shape)[-1])
    needed = {}
    for part, last in lasts.items():
        dtype, found, _ = tensors.get(part, Tensor(np.dtype("float32"), ()))
        sizes = [1 if found[axis : axis + 1] == (1,) else n for axis, n in enumerate(shape)]
        needed[part] = Tensor(
            dtype if checks.is_float(dtype) else np.dtype("float32"), (*sizes, last)
        )
    return needed
