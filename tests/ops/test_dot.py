import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from oracles import (
    FORMATS,
    PER_COLUMN,
    PER_ROW,
    assert_close,
    decoded,
    largest_temporary,
    schemes,
    uneven,
)

import jaxquant as jq

GROUPED = jq.Scheme(symmetric=False, reduce_axis=0, group_size=32)


@st.composite
def products(draw):
    """An einsum with any mix of batch (a, b), summed (k, l) and free axes, and its operands."""
    sizes = {letter: draw(st.sampled_from([1, 2, 3, 4, 6])) for letter in "abklmnpq"}
    some = lambda letters: letters[: draw(st.integers(0, 2))]
    batch, summed, left, right = some("ab"), some("kl"), some("mn"), some("pq")
    specs = ["".join(draw(st.permutations(batch + summed + free))) for free in (left, right)]
    operands = [uneven(*map(sizes.get, spec), seed=i) for i, spec in enumerate(specs)]
    for side in draw(st.sampled_from([[0], [1], [0, 1]])):
        operands[side] = jq.quantize(operands[side], draw(schemes(len(specs[side]))))
    axes = lambda letters: tuple(tuple(map(spec.index, letters)) for spec in specs)
    free = "".join(c for c in "".join(specs) if c in left + right)
    return f"{specs[0]},{specs[1]}->{batch}{free}", (axes(summed), axes(batch)), operands


@settings(max_examples=80)
@given(products())
def test_any_dimension_numbers_and_schemes(product):
    formula, numbers, operands = product
    out = jax.jit(jq.lift(lambda a, b: lax.dot_general(a, b, numbers), strict=True))(*operands)
    assert_close(out, np.einsum(formula, *map(decoded, operands)), 1e-4)


@given(products(), st.booleans())
def test_any_product_has_the_gradient_of_its_floats(product, trainable):
    formula, _, operands = product
    operands = [x.with_grad(trainable) if isinstance(x, jq.QArray) else x for x in operands]
    loss = lambda pair: (jnp.einsum(formula, *pair) ** 2).sum()
    expected = jax.jit(jax.grad(loss))(jq.dequantize(operands))
    for x, actual, wanted in zip(
        operands, jax.jit(jq.grad(jq.lift(loss)))(operands), expected, strict=True
    ):
        if isinstance(x, jq.QArray) and not trainable:
            assert actual is None
        else:
            assert_close(actual, wanted, 2e-4)


@pytest.mark.parametrize("scheme", [PER_COLUMN, PER_ROW, GROUPED], ids=str)
def test_values_and_derivatives_on_each_kernel(kernel, scheme):
    w, x = jq.quantize(uneven(300, 70), scheme), uneven(5, 300)
    assert_close(jq.matmul(x, w), decoded(x) @ decoded(w))
    assert_close(jax.grad(lambda x: jq.matmul(x, w).sum())(x), np.ones((5, 70)) @ decoded(w).T)
    assert_close(jax.jvp(lambda x: jq.matmul(x, w), (x,), (x,))[1], decoded(x) @ decoded(w))


@pytest.mark.parametrize(("axis", "group_size"), [(0, None), (1, None), (0, 8)])
def test_float8_codes_are_constants_to_jax_grad(axis, group_size):
    scheme = jq.Scheme("float8_e4m3fn", reduce_axis=axis, group_size=group_size)
    w, x = jq.quantize(uneven(16, 4), scheme), uneven(2, 16)
    slope = jax.grad(lambda w: jq.matmul(x, w).sum())(w)
    terms = decoded(x).sum(0)[:, None] * decoded(w)
    sums = np.add.reduceat(terms, range(0, w.shape[axis], group_size or 16), axis)
    assert_close(slope.scale, sums / decoded(w.scale))
    assert not np.asarray(slope.values, np.float32).any()


@pytest.mark.parametrize("scheme", [PER_COLUMN, PER_ROW, GROUPED], ids=str)
def test_the_gradient_reaches_scales(scheme):
    w, x = jq.quantize(uneven(70, 9), scheme), uneven(5, 70)
    wrap = lambda s: jq.QArray.from_codes(w.values, scheme, scale=s, zero_point=w.zero_point)
    expected = jax.grad(lambda s: (x @ wrap(s).dequantize()).sum())(w.scale)
    assert_close(jax.grad(lambda s: jq.matmul(x, wrap(s)).sum())(w.scale), expected)


def test_a_gradient_penalty_reaches_a_trainable_weight():
    w, x = jq.quantize(uneven(6, 4), PER_COLUMN, requires_grad=True), uneven(3, 6)
    penalty = lambda w: (jax.grad(lambda x: jnp.tanh(jq.matmul(x, w)).sum())(x) ** 2).sum()
    assert_close(jq.grad(penalty)(w), jax.grad(penalty)(w.dequantize()))


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0), (1, 2)])
def test_vmap(axes):
    scheme = jq.Scheme(reduce_axis=0 if axes[1] in (None, 2) else 1)
    shape = lambda base, axis: base if axis is None else (*base[:axis], 3, *base[axis:])
    x, w = uneven(*shape((2, 8), axes[0])), jq.quantize(uneven(*shape((8, 5), axes[1])), scheme)
    assert_close(jax.vmap(jq.matmul, axes)(x, w), jax.vmap(jnp.matmul, axes)(x, w.dequantize()))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_floats_keep_their_dtype_and_sums_of_codes_do_not_overflow(kernel, dtype):
    x = jnp.full((2, 600), 8, dtype)
    w = jq.quantize(jnp.full((600, 3), 0.25, dtype), PER_COLUMN)
    out, pull = jax.vjp(lambda x: jq.matmul(x, w), x)
    assert out.dtype == pull(out)[0].dtype == dtype
    assert out.tolist() == [[1200] * 3] * 2


@pytest.mark.parametrize(("dtype", "symmetric"), FORMATS)
@pytest.mark.parametrize("length", [33_025, 33_026, 131_071, 131_072, 300_000])
def test_long_sums_of_extreme_codes_do_not_wrap(kernel, dtype, symmetric, length):
    scheme, limits = jq.Scheme(dtype, symmetric=symmetric), np.iinfo(dtype)
    zero = None if symmetric else limits.max
    full = lambda *shape: jq.QArray.from_codes(
        np.full(shape, limits.min, dtype), scheme, scale=1.0, zero_point=zero
    )
    expected = length * (128 if symmetric else 255) ** 2
    np.testing.assert_allclose(full(2, length) @ full(length, 3), expected, rtol=2e-7)


@pytest.mark.parametrize("shape", [(3, 200, 200), (2, 40_000)])
def test_a_long_sum_over_several_axes_does_not_wrap(shape):
    scheme = jq.Scheme(symmetric=False)
    full = jq.QArray.from_codes(np.full(shape, -128, "int8"), scheme, scale=1.0, zero_point=127)
    out = jq.lift(lambda a: jnp.tensordot(a, a, a.ndim), strict=True)(full)
    np.testing.assert_allclose(out, full.size * 255**2, rtol=2e-7)


@pytest.mark.parametrize("shapes", [((0, 4), (4, 3)), ((2, 0), (0, 3)), ((2, 4), (4, 0))])
def test_empty_products(shapes):
    x, w = (jnp.ones(shape) for shape in shapes)
    for left in (x, jq.quantize(x)):
        np.testing.assert_array_equal(jq.matmul(left, jq.quantize(w, PER_COLUMN)), x @ w)


@pytest.mark.parametrize("recipe", ["w8", "w8a8"])
def test_nan_in_one_row_stays_in_that_row(kernel, recipe):
    layer, x = lambda w, x: x @ w, uneven(7, 40).at[2, 5].set(jnp.nan)
    out = jq.lift(layer)(jq.quantize_params(layer, uneven(40, 9), x, recipe=recipe), x)
    assert (
        np.isnan(out).all(1).tolist() == np.isnan(out).any(1).tolist() == [i == 2 for i in range(7)]
    )


@pytest.mark.parametrize("recipe", ["w8", "w8a8"])
@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x: x @ w,
        lambda w, x: x @ w.T,
        lambda w, x: w @ x.T,
        lambda w, x: jax.jit(jnp.dot)(x, w.T.astype(jnp.bfloat16).astype(jnp.float32)),
        lambda w, x: jax.checkpoint(jnp.dot)(x, w.T),
        lambda w, x: jnp.einsum("mk,hkd->mhd", x, w.reshape(2, 2048, 1024)),
        lambda w, x: lax.fori_loop(0, 2, lambda _, x, t=w.T: x @ t, x),
        lambda w, x: jax.grad(lambda x: jnp.tanh(x @ w).sum())(x),
    ],
)
def test_no_copy_of_the_weight_is_made(kernel, layer, recipe):
    w, x = jax.ShapeDtypeStruct((2048, 2048), jnp.float32), jnp.ones((2, 2048))
    q = jq.quantize_params(layer, w, x, recipe=recipe)
    # XLA's own int8 dot may repack its operand; that is still less than a float copy.
    limit = w.size * 2 if kernel == "portable" else w.size // 8
    assert largest_temporary(jq.lift(layer, strict=True), q, x) < limit


def test_it_runs_with_jit_disabled():
    w, x = jq.quantize(uneven(6, 4), PER_COLUMN), uneven(3, 6)
    with jax.disable_jit():
        assert_close(jq.matmul(x, w), decoded(x) @ decoded(w))
