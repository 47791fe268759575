"""Expected values from NumPy, and the inputs that tests share."""

import math
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from hypothesis import strategies as st

import jaxquant as jq

NATIVE = ("avx512_vnni", "avx2", "neon")
PER_COLUMN = jq.Scheme(reduce_axis=0)
PER_ROW = jq.Scheme(reduce_axis=-1)
FORMATS = [("int8", True), ("int8", False), ("uint8", False)]
SMALL_INTEGERS = [
    ("int4", True),
    ("int4", False),
    ("uint4", False),
    ("int2", True),
    ("int2", False),
]
SMALL_FLOATS = ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
ALL_FORMATS = [*FORMATS, *SMALL_INTEGERS, *((name, True) for name in [*SMALL_FLOATS, "nf4"])]
SCALE_DTYPES = ["float32", "float16", "bfloat16", "float8_e8m0fnu"]
# NF4 from its definition: evenly spaced quantiles on each side of zero, scaled to reach 1.
_QUANTILES = np.r_[np.linspace(1 - 0.9677083, 0.5, 8), np.linspace(0.5, 0.9677083, 9)[1:]]
NF4 = np.array([NormalDist().inv_cdf(p) / NormalDist().inv_cdf(0.9677083) for p in _QUANTILES])


def uneven(*shape, seed=0, dtype=jnp.float32):
    """Random values whose size differs along every axis, so that a misplaced scale shows."""
    rng = np.random.default_rng([seed, *shape])
    x = rng.standard_normal(shape) + 0.3
    for axis, size in enumerate(shape):
        x = x * rng.uniform(0.3, 1.5, [size if a == axis else 1 for a in range(len(shape))])
    return jnp.asarray(np.asarray(x, np.float32).astype(dtype))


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
    codes = np.asarray(q.int_repr())
    levels = NF4[codes] if q.scheme.dtype == "nf4" else codes.astype(np.float64)
    return (levels - zero) * per_element(q.scale, q).astype(np.float64)


def assert_close(actual, expected, tolerance=2e-5):
    """Every leaf agrees, relative to its largest expected value."""

    def check(a, e):
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        assert a.shape == e.shape
        largest = np.abs(e[np.isfinite(e)]).max(initial=0)
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * largest)

    jax.tree.map(check, jq.dequantize(actual), jq.dequantize(expected))


def run_onnx(operator, feed, **attributes):
    """The result of one operator in ONNX Runtime, as float32."""
    result = onnx.TensorProto.FLOAT
    tensors = [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in feed.items()]
    nodes = [
        onnx.helper.make_node(operator, list(feed), ["y"], **attributes),
        onnx.helper.make_node("Cast", ["y"], ["out"], to=result),
    ]
    out = onnx.helper.make_tensor_value_info("out", result, None)
    graph = onnx.helper.make_graph(nodes, "one", [], [out], tensors)
    versions = [onnx.helper.make_opsetid("", 25), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=versions, ir_version=13)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {})[0]


def chain(ws, x):
    for w in ws:
        x = jnp.tanh(x @ w)
    return x.sum()


def largest_temporary(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


@st.composite
def schemes(draw, ndim, formats=ALL_FORMATS, scale_dtypes=SCALE_DTYPES):
    dtype, symmetric = draw(st.sampled_from(formats))
    if ndim and draw(st.booleans()):
        axes = {"reduce_axis": draw(st.integers(-ndim, ndim - 1))}
        axes["group_size"] = draw(st.sampled_from([None, 2, 3, 4]))
    else:
        chosen = tuple(axis for axis in range(ndim) if draw(st.booleans()))
        axes = {"reduce_axis": chosen or None}
    return jq.Scheme(
        dtype, symmetric=symmetric, scale_dtype=draw(st.sampled_from(scale_dtypes)), **axes
    )


@st.composite
def qarrays(draw, min_dims=1):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 6, 8, 9]), min_size=min_dims, max_size=3))
    return jq.quantize(uneven(*shape, seed=math.prod(shape)), draw(schemes(len(shape))))


def assert_same_bits(actual, expected):
    """Both have one structure, schemes included, and the same bytes in every leaf."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if isinstance(e, jax.Array) and jnp.issubdtype(e.dtype, jax.dtypes.prng_key):
            assert a.dtype == e.dtype
            a, e = jax.random.key_data(a), jax.random.key_data(e)
        a, e = np.asarray(a), np.asarray(e)
        assert (a.dtype, a.shape, a.tobytes()) == (e.dtype, e.shape, e.tobytes())
