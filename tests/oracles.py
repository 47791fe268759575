"""Expected values from NumPy, and the inputs that tests share."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jaxquant as jq

PER_COLUMN = jq.Scheme(reduce_axis=0)
PER_ROW = jq.Scheme(reduce_axis=-1)
FORMATS = [("int8", True), ("int8", False), ("uint8", False)]


def uneven(*shape, seed=0, dtype=jnp.float32):
    """Random values whose size differs along every axis, so that a misplaced scale shows."""
    rng = np.random.default_rng([seed, *shape])
    x = rng.standard_normal(shape) + 0.3
    for axis, size in enumerate(shape):
        x = x * rng.uniform(0.3, 1.5, [size if a == axis else 1 for a in range(len(shape))])
    return jnp.asarray(np.asarray(x, np.float32)).astype(dtype)


def per_element(param, q):
    param = np.asarray(param)
    if q.scheme.group_size is not None:
        (axis,) = np.atleast_1d(q.scheme.reduce_axis)
        param = np.take(param, np.arange(q.shape[axis]) // q.scheme.group_size, axis)
    return np.broadcast_to(param, q.shape)


def decoded(q):
    """What a QArray stands for, in float64."""
    if not isinstance(q, jq.QArray):
        return np.asarray(q, np.float64)
    zero = 0 if q.zero_point is None else per_element(q.zero_point, q)
    return (np.asarray(q.int_repr(), np.float64) - zero) * per_element(q.scale, q)


def assert_close(actual, expected, tolerance=2e-5):
    """Every leaf agrees, relative to its largest expected value."""

    def check(a, e):
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        assert a.shape == e.shape
        largest = np.abs(e[np.isfinite(e)]).max(initial=0)
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * largest)

    jax.tree.map(check, jq.dequantize(actual), jq.dequantize(expected))


def largest_temporary(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


@st.composite
def schemes(draw, ndim):
    dtype, symmetric = draw(st.sampled_from(FORMATS))
    if ndim and draw(st.booleans()):
        axes = {"reduce_axis": draw(st.integers(-ndim, ndim - 1))}
        axes["group_size"] = draw(st.sampled_from([None, 2, 3, 4]))
    else:
        chosen = tuple(axis for axis in range(ndim) if draw(st.booleans()))
        axes = {"reduce_axis": chosen or None}
    return jq.Scheme(dtype, symmetric=symmetric, **axes)


@st.composite
def qarrays(draw, min_dims=1):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 6, 8]), min_size=min_dims, max_size=3))
    return jq.quantize(uneven(*shape, seed=math.prod(shape)), draw(schemes(len(shape))))
