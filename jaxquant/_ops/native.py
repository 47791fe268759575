"""Finding, choosing and calling the native CPU kernel."""

import ctypes
import functools
import os
import pathlib
import warnings

import jax
import jax.numpy as jnp

PORTABLE = "portable"
_KERNELS = ("avx512_vnni", "avx2")  # Best first.
_VARIABLE = "JAXQUANT_CPU_KERNEL"
_LIBRARY = "libjaxquant.so"
_TARGET = "jaxquant_dot"
_ABI = 1


def cpu_kernel() -> str:
    """The kernel that quantized dots use on this CPU: "avx512_vnni", "avx2" or "portable".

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
            f"{_VARIABLE} is {name!r}, which {cause}. Unset it, or choose from {', '.join(kernels)}."
        )
    return name or kernels[0]


@functools.cache
def available_kernels() -> tuple[str, ...]:
    """The kernels that can run here, best first. Says so, once, if none is native."""
    try:
        library = _load()
        kernels = [name for name in _KERNELS if library.JaxquantCanRun(name.encode())]
        if not kernels:
            raise OSError("this CPU lacks AVX2")
    except OSError as error:
        warnings.warn(
            f"jaxquant is using its portable CPU path, which is about as fast as float32: {error}. "
            "The native kernel is built by `pip install` on x86-64 when GCC or Clang is present. "
            f"Set {_VARIABLE}=portable to silence this.",
            stacklevel=2,
        )
        return (PORTABLE,)
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.JaxquantDot), platform="cpu")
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


def dot(x: jax.Array, codes: jax.Array, *, transposed: bool, kernel: str) -> jax.Array:
    """`code_dot` without scales, for non-empty operands."""
    integer = x.dtype == jnp.int8
    shape = (*x.shape[:2], codes.shape[1 if transposed else 2])
    result = jax.typeof(x).update(shape=shape, dtype=jnp.dtype("int32" if integer else "float32"))
    call = jax.ffi.ffi_call(_TARGET, result)
    x = x if integer else x.astype(jnp.float32)
    return call(x, codes, kernel=kernel, transposed=transposed)  # type: ignore[return-value]
