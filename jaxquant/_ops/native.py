"""Finding, choosing and calling the native CPU kernel."""

import ctypes
import functools
import os
import pathlib
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxquant._array.scales import POWER_OF_TWO, widened
from jaxquant._ops.portable import Layout, result_dtype

PORTABLE = "portable"
_KERNELS = ("avx512_vnni", "avx2", "neon")  # Best first.
_VARIABLE = "JAXQUANT_CPU_KERNEL"
_LIBRARY = "libjaxquant.so"
_HANDLERS = {"jaxquant_dot": "JaxquantDot", "jaxquant_quantize_rows": "JaxquantQuantizeRows"}
_ABI = 3
# The longest sum for which the kernel converts or quantizes its input, or takes groups.
_MAX_CONVERTED = 1 << 17
# Sums of 4-bit codes are kept as float32, which holds every whole number up to this.
_MAX_EXACT = 1 << 24


def cpu_kernel() -> str:
    """The kernel that quantized dots use on this CPU: "avx512_vnni", "avx2", "neon" or "portable".

    It is the best one available, unless the environment variable `JAXQUANT_CPU_KERNEL` names
    another. A function that is already compiled keeps the kernel it was compiled with.
    """
    name = os.environ.get(_VARIABLE, "").strip().lower()
    if name == PORTABLE:
        return name
    kernels = available_kernels()
    if name and name not in kernels:
        cause = "cannot run here" if name in _KERNELS else "is not the name of a kernel"
        raise ValueError(
            f"{_VARIABLE} is {name!r}, which {cause}. "
            f"Unset it, or choose from {', '.join(kernels)}."
        )
    return name or kernels[0]


@functools.cache
def available_kernels() -> tuple[str, ...]:
    """The kernels that can run here, best first. Says so, once, if none is native."""
    try:
        library = _load()
        kernels = [name for name in _KERNELS if library.JaxquantCanRun(name.encode())]
        if not kernels:
            raise OSError("this CPU has neither AVX2 nor Arm's dot product")
    except OSError as error:
        warnings.warn(
            f"jaxquant is using its portable CPU path, which is about as fast as float32: {error}. "
            "The native kernel is built by `pip install` on x86-64 and 64-bit Arm when GCC or "
            "Clang is present. "
            f"Set {_VARIABLE}=portable to silence this.",
            stacklevel=2,
        )
        return (PORTABLE,)
    for target, symbol in _HANDLERS.items():
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library[symbol]), platform="cpu")
    return (*kernels, PORTABLE)


def _load() -> ctypes.CDLL:
    import importlib.metadata  # Slow to import, and needed only here.

    # In a checkout, the source folder shadows the installed package that holds the library.
    installed = importlib.metadata.distributions(name="jaxquant")
    paths = [pathlib.Path(__file__).with_name(_LIBRARY)]
    paths += [pathlib.Path(str(d.locate_file(f"jaxquant/_ops/{_LIBRARY}"))) for d in installed]
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        raise OSError("the native kernel was not built")
    library = ctypes.CDLL(str(path))
    if library.JaxquantAbi() != _ABI:
        raise OSError(f"{path} was built from another version of jaxquant")
    return library


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will split this operation over devices, which it cannot do to a custom call."""
    context: Any = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return any(size > 1 for name, size in sizes.items() if name not in context.manual_axes)
    return context.num_devices > 1


def kernel_for(ctx: mlir.LoweringRuleContext) -> str | None:
    """The native kernel for an operation that is being lowered, or None to use XLA's operations."""
    operands: Any = ctx.avals_in
    if ctx.module_context.lowering_parameters.for_export or is_partitioned(ctx):
        return None
    if any(x.size == 0 or x.dtype == jnp.float64 for x in operands):
        return None
    return None if (kernel := cpu_kernel()) == PORTABLE else kernel


def quantize_rows(x: jax.Array, results: list[Any]) -> Any:
    return jax.ffi.ffi_call("jaxquant_quantize_rows", results)(x.astype(jnp.float32))


def is_group(size: int) -> bool:
    return size >= 8 and size.bit_count() == 1


def takes(x: Any, values: Any, scales: Sequence[Any], layout: Layout) -> bool:
    """Whether the kernel has a `code_dot` for these operands, once their axes are merged."""
    format, summed = layout.format, 1 + layout.transposed
    if format.bits == 4:
        if layout.packed is None or layout.packed.axis != summed:
            return False
        largest = 128 * max(-format.low, format.high) * x.shape[2]
        if x.dtype == jnp.int8 and (not format.is_integer or largest > _MAX_EXACT):
            return False
        if values.shape[summed - 3] != -(-x.shape[2] // 2) or x.shape[2] > _MAX_CONVERTED:
            return False
    elif format.bits != 8 or not format.is_integer:
        return False
    if format.bits == 8 and format.dtype == jnp.uint8 and len(scales) == 1:
        return False  # The kernel takes 128 off each code, which only a zero point cancels.
    if not scales or layout.is_per_column(scales):
        return True
    size, length = layout.group_size or 0, x.shape[2]
    if length > _MAX_CONVERTED:
        return False
    groups = scales[0].shape[summed - 3]
    grouped = is_group(size) and groups == -(-length // size) if size else groups == 1
    return grouped and scales[0].shape[-summed] == layout.shape(values)[3 - summed]


def dot(
    x: jax.Array,
    layer: jax.Array,
    weight: Sequence[jax.Array],
    layout: Layout,
    *,
    quantize: bool,
    kernel: str,
) -> jax.Array:
    """`code_dot` on one layer of a stack. `quantize` needs integers, of 4 bits if in groups."""
    format, (values, *scales) = layout.format, weight
    shape, dtype = layout.result_shape(x, values), result_dtype(x.dtype)
    result = jax.typeof(x).update(shape=shape, dtype=jnp.dtype("f4" if format.bits == 4 else dtype))
    if x.dtype == jnp.float16 or (x.dtype == jnp.bfloat16 and x.shape[2] > _MAX_CONVERTED):
        x = x.astype(jnp.float32)
    if scales and scales[0].dtype == POWER_OF_TWO:
        scales[0] = widened(scales[0])
    out: Any = jax.ffi.ffi_call("jaxquant_dot", result)(
        x,
        layer,
        # XLA would copy a bfloat16 array in order to add an axis of length 1.
        *map(jnp.squeeze, (values, *scales)),
        kernel=kernel,
        transposed=layout.transposed,
        is_unsigned=bool(format.dtype == jnp.uint8),
        quantize=quantize,
        group_shift=np.int64(layout.group_size.bit_length() - 1 if layout.group_size else 30),
        levels=np.array(format.levels_by_pattern() if format.bits == 4 else (), np.float32),
    )
    return out.astype(dtype)
