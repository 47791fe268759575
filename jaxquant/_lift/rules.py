"""The registry of quantized rules, and the built-in ones."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jaxquant._array import blocks, checks
from jaxquant._array.qarray import QArray, dequantize, packed, unpacked
from jaxquant._array.symbolic import are_known
from jaxquant._ops import collectives, conv, dot, gather, layout, placement

RuleFn = TypeVar("RuleFn", bound=Callable[..., Any])

# Built-in rules go by name, since JAX does not export every primitive. Users' go by identity.
_BUILT_IN: dict[str, Callable[..., Any]] = {}
_REGISTERED: dict[Primitive, list[Callable[..., Any]]] = {}
# Why a built-in rule declines, where its scales or dtypes are not the reason.
LIMITS = {
    "ppermute": "some devices are sent nothing",
    **dict.fromkeys(
        ("all_gather", "all_gather_invariant"),
        "each part must hold whole groups; and an adapter or channel scales need check_vma=True, "
        "and no loop's carry, ppermute or per-device index before the gather",
    ),
}


def register_rule(primitive: Primitive) -> Callable[[RuleFn], RuleFn]:
    """A decorator that gives `lift` a quantized rule for a primitive.

    The rule is called as `rule(*operands, **params)` when at least one operand is a QArray. It
    returns what the primitive would, as floats or QArrays, or `NotImplemented` to decline. The
    newest rule is tried first and the built-in one last; if all decline, `lift` dequantizes.
    """
    if not isinstance(primitive, Primitive):
        raise TypeError(
            f"register_rule takes a JAX primitive, such as jax.lax.neg_p, not {primitive!r}. "
            "jax.make_jaxpr shows which primitives a function uses."
        )

    def register(rule: RuleFn) -> RuleFn:
        _REGISTERED.setdefault(primitive, []).insert(0, rule)
        return rule

    return register


def rules_for(primitive: Primitive, operands: Sequence[Any]) -> list[Callable[..., Any]]:
    built_in = _BUILT_IN.get(primitive.name)
    # A user's rule sees only codes and scales, and would drop an adapter or a static range.
    plain = not any(isinstance(x, QArray) and x._extras for x in operands)
    return [*(_REGISTERED.get(primitive, ()) if plain else ()), *([built_in] if built_in else [])]


def is_registered(primitive: Primitive, rule: Callable[..., Any]) -> bool:
    return rule in _REGISTERED.get(primitive, ())


def registry_version() -> int:
    return sum(map(len, _REGISTERED.values()))


def _rule(*names: str) -> Callable[[RuleFn], RuleFn]:
    def register(rule: RuleFn) -> RuleFn:
        _BUILT_IN.update(dict.fromkeys(names, rule))
        return rule

    return register


def _product_dtype(lhs: Any, rhs: Any, preferred: Any) -> Any:
    """The result's dtype, or None unless everything is a real float."""
    if not (checks.is_float(lhs.dtype) and checks.is_float(rhs.dtype)):
        return None
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(lhs.dtype, rhs.dtype) if preferred is None else jnp.dtype(preferred)
    return dtype if checks.is_float(dtype) else None


@_rule("dot_general")
def _dot(lhs: Any, rhs: Any, *, dimension_numbers: Any, precision: Any, **params: Any) -> Any:
    dtype = _product_dtype(lhs, rhs, params["preferred_element_type"])
    if dtype is None:
        return NotImplemented
    return dot.dot_general(lhs, rhs, dimension_numbers, precision, dtype)


@_rule("conv_general_dilated")
def _conv(lhs: Any, rhs: Any, **params: Any) -> Any:
    dtype = _product_dtype(lhs, rhs, params["preferred_element_type"])
    return NotImplemented if dtype is None else conv.conv_general_dilated(lhs, rhs, dtype, **params)


def gather_codes(q: QArray, indices: jax.Array, **params: Any) -> Any:
    options = (params[name] for name in ("dimension_numbers", "slice_sizes", "mode", "fill_value"))
    return gather.gather(q, indices, *options)


def is_lookup(slice_sizes: tuple[int, ...]) -> bool:
    """Whether a gather takes vectors (activations), and not matrices (weights)."""
    return sum(size not in (0, 1) for size in slice_sizes) <= 1


@_rule("gather")
def _gather(q: QArray, indices: jax.Array, **params: Any) -> Any:
    out = gather_codes(q, indices, **params)
    return dequantize(out) if is_lookup(params["slice_sizes"]) else out


@_rule("convert_element_type")
def _convert(q: QArray, *, new_dtype: Any, **_: Any) -> Any:
    return layout.astype(q, new_dtype)


@_rule("transpose")
def _transpose(q: QArray, *, permutation: Any, **_: Any) -> Any:
    return layout.transpose(q, permutation)


@_rule("reshape")
def _reshape(q: QArray, *, new_sizes: Any, dimensions: Any, **_: Any) -> Any:
    return layout.reshape(q if dimensions is None else layout.transpose(q, dimensions), new_sizes)


@_rule("squeeze")
def _squeeze(q: QArray, *, dimensions: Any, **_: Any) -> Any:
    return layout.reshape(q, tuple(n for axis, n in enumerate(q.shape) if axis not in dimensions))


@_rule("broadcast_in_dim")
def _broadcast(q: QArray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    return layout.broadcast_in_dim(q, shape, broadcast_dimensions)


@_rule("slice")
def _slice(q: QArray, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return layout.static_slice(q, start_indices, limit_indices, strides)


@_rule("dynamic_slice")
def _dynamic_slice(q: QArray, *starts: Any, slice_sizes: Any, **_: Any) -> Any:
    return layout.dynamic_slice(q, starts, slice_sizes)


@_rule("split")
def _split(q: QArray, *, sizes: Any, axis: int, **_: Any) -> Any:
    corner = lambda shape, at: blocks.replaced(shape, axis, at)
    sizes = [int(size) if are_known(size) else size for size in sizes]
    parts = [
        layout.static_slice(q, corner((0,) * q.ndim, start), corner(q.shape, limit), None)
        for start, limit in itertools.pairwise([0, *itertools.accumulate(sizes)])
    ]
    return NotImplemented if any(part is NotImplemented for part in parts) else parts


@_rule("unstack")
def _unstack(q: QArray, *, axis: int, **_: Any) -> Any:
    return [
        _squeeze(p, dimensions=(axis,)) for p in _split(q, sizes=[1] * q.shape[axis], axis=axis)
    ]


@_rule("concatenate")
def _concatenate(*parts: Any, dimension: int, **_: Any) -> Any:
    return layout.concatenate(parts, dimension)


@_rule("rev")
def _reverse(q: QArray, *, dimensions: Any, **_: Any) -> Any:
    return layout.reverse(q, dimensions)


@_rule("copy")
def _copy(q: QArray, **_: Any) -> Any:
    return q if q._source else layout.each_leaf(q, jnp.copy)


@_rule("name")
def _unchanged(q: QArray, **_: Any) -> Any:
    return q


@_rule("stop_gradient")
def _stop_gradient(q: QArray, **_: Any) -> Any:
    return q.with_grad(False)


@_rule("pvary")
def _vary(q: QArray, *, axes: Any, **_: Any) -> Any:
    return collectives.varying(q, axes)


@_rule("all_gather")
def _all_gather(q: QArray, *, all_gather_dimension: int, axis_name: Any, **params: Any) -> Any:
    axis = all_gather_dimension
    options = {name: params[name] for name in ("axis_index_groups", "to") if name in params}
    join = lambda x: lax.all_gather(x, axis_name, axis=axis, tiled=True, **options)
    if not params["tiled"]:
        others = [a for a in range(q.ndim + 1) if a != axis]
        q = layout.broadcast_in_dim(q, (*q.shape[:axis], 1, *q.shape[axis:]), others)
    return q if q is NotImplemented else collectives.all_gather(q, axis, axis_name, join)


_rule("all_gather_invariant")(functools.partial(_all_gather, to="invarying"))


@_rule("ppermute")
def _permute(q: QArray, *, axis_name: Any, perm: Any, **_: Any) -> Any:
    # A device that is sent nothing gets zeros, which are no valid scales or ranges.
    if len(perm) < lax.axis_size(axis_name):
        return NotImplemented
    return layout.each_leaf(q, lambda leaf: lax.ppermute(leaf, axis_name, perm))


@_rule("optimization_barrier")
def _barrier(*operands: Any) -> Any:
    return unpacked(lax.optimization_barrier(packed(operands)))


@_rule("sharding_constraint")
def _constrain(q: QArray, *, sharding: Any, **_: Any) -> Any:
    return placement.place(q, sharding, lax.with_sharding_constraint)


@_rule("reshard")
def _reshard(q: QArray, *, dst_sharding: Any, concrete_mesh: Any, **_: Any) -> Any:
    if jax.typeof(q.values).sharding == dst_sharding:
        return q
    target = dst_sharding.update(mesh=concrete_mesh or dst_sharding.mesh)
    return placement.place(q, target, jax.reshard)


@_rule("device_put")
def _device_put(*operands: Any, devices: Any, **_: Any) -> Any:
    put = lambda x, to: placement.place(x, to) if isinstance(x, QArray) else jax.device_put(x, to)
    return [x if to is None else put(x, to) for x, to in zip(operands, devices, strict=True)]
