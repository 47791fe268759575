import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from oracles import PER_COLUMN, PER_ROW, decoded, qarrays, uneven

import jaxquant as jq

GROUPED = jq.Scheme(symmetric=False, reduce_axis=0, group_size=4)
PACKED = jq.Scheme("nf4", reduce_axis=0, group_size=4, scale_dtype="float8_e8m0fnu")


def check(fn, q):
    """`fn` gives the same floats quantized or not, and a QArray only with the same codes."""
    out = fn(q)
    np.testing.assert_array_equal(out, fn(q.dequantize()))
    if isinstance(out, jq.QArray):
        np.testing.assert_array_equal(
            *(np.asarray(x, np.float32) for x in (out.int_repr(), fn(q.int_repr())))
        )
        # The oracle computes NF4's levels, which can differ from the table's in the last digit.
        rtol = 1e-5 * (out.scheme.dtype == "nf4")
        np.testing.assert_allclose(decoded(out).astype(out.dtype), out, rtol)
    return out


@given(qarrays(), st.data())
def test_any_reshape(q, data):
    shape = []
    while (left := q.size // math.prod(shape)) > 1 and len(shape) < 3:
        shape.append(data.draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
    check(lambda x: x.reshape(*shape, -1), q)


@pytest.mark.parametrize(("axis", "scales"), [(0, (6, 1, 16)), (2, (3, 1, 32))])
def test_repeating_channels_repeats_only_their_scales(axis, scales):
    q = jq.quantize(uneven(3, 32, 16), jq.Scheme(symmetric=False, reduce_axis=1))
    repeated = check(jq.lift(lambda x: jnp.repeat(x, 2, axis), strict=True), q)
    assert repeated.scale.shape == scales
    assert isinstance(check(lambda x: x[1:, :, 1:], repeated), jq.QArray)


@given(qarrays(), st.data())
def test_any_index(q, data):
    def indices(size):
        position = st.integers(-size, size - 1)
        return position | st.slices(size) | st.tuples(position, position).map(np.array)

    index = tuple(data.draw(indices(size)) for size in q.shape)
    check(lambda x: x[index], q)


@given(qarrays(), st.data())
def test_any_dynamic_slice_clamps_as_floats_do(q, data):
    sizes = [data.draw(st.integers(1, size)) for size in q.shape]
    starts = [jnp.int32(data.draw(st.integers(-9, 9))) for _ in q.shape]
    check(jq.lift(lambda x: lax.dynamic_slice(x, starts, sizes)), q)


@given(qarrays(), st.data())
def test_any_transposition_stays_quantized(q, data):
    axes = data.draw(st.permutations(range(q.ndim)))
    assert isinstance(check(lambda x: x.transpose(axes), q), jq.QArray)


@pytest.mark.parametrize("scheme", [jq.Scheme(), PER_COLUMN, PER_ROW, GROUPED, PACKED], ids=str)
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.T,
        lambda x: x[5],
        lambda x: x[4:, 1::2],
        lambda x: x[::-1],
        lambda x: x[None, :, None],
        lambda x: x[np.array([7, 0, 3])],
        lambda x: x[:0],
        lambda x: x.reshape(2, 4, 2, 3),
        lambda x: x.reshape(2, 4, 6).reshape(8, 6),
        lambda x: x.copy(),
        jq.lift(lambda x: jnp.broadcast_to(x, (2, 8, 6)), strict=True),
        jq.lift(lambda x: jnp.split(x, 2)[1], strict=True),
        jq.lift(lambda x: jnp.unstack(x, axis=1)[2], strict=True),
        jq.lift(lambda x: lax.dynamic_index_in_dim(x, jnp.int32(6)), strict=True),
    ],
)
def test_these_stay_quantized(fn, scheme):
    q = jq.quantize(uneven(8, 6), scheme)
    assert isinstance(check(fn, q), jq.QArray)
    assert isinstance(jax.jit(fn)(q), jq.QArray)


def test_concatenating_channels_stays_quantized():
    a, b = (jq.quantize(uneven(8, n), PER_COLUMN) for n in (2, 3))
    joined = jq.lift(lambda a, b: jnp.concatenate([a, b], 1), strict=True)(a, b)
    np.testing.assert_array_equal(decoded(joined), np.concatenate([decoded(a), decoded(b)], 1))


def test_casting_between_floats_keeps_the_codes():
    q = jq.quantize(uneven(8, 6))
    narrow = q.astype(jnp.bfloat16)
    assert narrow.values is q.values
    np.testing.assert_array_equal(narrow, q.dequantize().astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("scheme", "fn"), [(PER_COLUMN, lambda x: x.reshape(6, 8)), (GROUPED, lambda x: x[1:6])]
)
def test_it_dequantizes_where_the_scales_cannot_follow(scheme, fn):
    assert isinstance(check(fn, jq.quantize(uneven(8, 6), scheme)), jax.Array)


@pytest.mark.parametrize("scheme", [jq.Scheme(), PER_COLUMN, PER_ROW, GROUPED, PACKED], ids=str)
@pytest.mark.parametrize("options", [{}, {"mode": "clip"}, {"mode": "wrap"}, {"fill_value": -2.5}])
@pytest.mark.parametrize("axis", [0, 1])
def test_lookups_treat_bad_indices_as_floats_do(scheme, options, axis):
    q, ids = jq.quantize(uneven(10, 6), scheme), jnp.array([[0, 9, -1], [5, 10, -40]])
    fn = lambda table: jnp.take(table, ids, axis, **options)
    out = jq.lift(fn, strict=True)(q)
    assert isinstance(out, jax.Array)
    np.testing.assert_array_equal(out, fn(q.dequantize()))


@pytest.mark.parametrize("scheme", [jq.Scheme(), PER_COLUMN, PER_ROW, GROUPED, PACKED], ids=str)
def test_a_batched_lookup(scheme):
    q, ids = jq.quantize(uneven(10, 6), scheme), jnp.array([[1, 9, 3, 4, 0, 7]], jnp.uint8)
    fn = lambda table: jnp.take_along_axis(table, ids, 0)
    np.testing.assert_array_equal(jq.lift(fn, strict=True)(q), fn(q.dequantize()))
