import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from oracles import assert_close, uneven

import jaxquant as jq

NHWC = ("NHWC", "HWIO", "NHWC")
conv = functools.partial(
    lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=NHWC
)
transposed = functools.partial(lax.conv_transpose, strides=(2, 2), padding="SAME")
CONVS = {
    "plain": (conv, (3, 3, 4, 6), 3),
    "strided": (functools.partial(conv, window_strides=(2, 3)), (3, 2, 4, 6), 3),
    "dilated": (functools.partial(conv, rhs_dilation=(2, 2)), (3, 3, 4, 6), 3),
    "grouped": (functools.partial(conv, feature_group_count=2), (3, 3, 2, 6), 3),
    "depthwise": (functools.partial(conv, feature_group_count=4), (3, 3, 1, 4), 3),
    "batch groups": (functools.partial(conv, batch_group_count=2), (3, 3, 4, 6), 3),
    "channels first": (functools.partial(conv, dimension_numbers=None), (5, 7, 3, 3), 0),
    "transposed": (transposed, (3, 3, 4, 6), 3),
    "flipped": (functools.partial(transposed, transpose_kernel=True), (3, 3, 6, 4), 2),
    "pointwise": (conv, (1, 1, 4, 6), 3),
    "pointwise strided": (functools.partial(conv, window_strides=(2, 3)), (1, 1, 4, 6), 3),
    "pointwise padded": (functools.partial(conv, padding=[(1, 0), (0, -1)]), (1, 1, 4, 6), 3),
    "pointwise transposed": (transposed, (1, 1, 4, 6), 3),
    "pointwise grouped": (functools.partial(conv, feature_group_count=2), (1, 1, 2, 6), 3),
    "pointwise reordered": (
        functools.partial(conv, window_strides=(1, 2), dimension_numbers=("NCWH", "WOHI", "HCNW")),
        (1, 5, 1, 7),
        1,
    ),
}
X = uneven(2, 7, 8, 4)


@pytest.mark.parametrize("name", CONVS)
@pytest.mark.parametrize("recipe", ["w8", "w8a8"])
def test_values_and_gradients_equal_those_of_fake_quantize(name, recipe):
    op, shape, features = CONVS[name]
    layer, w = lambda w, x: op(x, w), uneven(*shape)
    q = jq.quantize_params(layer, w, X, recipe=recipe)
    assert q.scale.shape == tuple(n if a == features else 1 for a, n in enumerate(shape))
    per_example, groups = (
        jq.Scheme(reduce_axis=(1, 2, 3)),
        op.keywords.get("feature_group_count", 1),
    )
    rounded = lambda x: jnp.concat(
        [jq.fake_quantize(p, per_example) for p in jnp.split(x, groups, 3)], axis=3
    )
    fake = lambda w, x: op(rounded(x) if recipe == "w8a8" else x, w)
    lifted = jq.lift(layer, strict=True)
    assert_close(lifted(q, X), fake(q.dequantize(), X))
    grads = lambda fn, w: jax.jit(jq.grad(lambda w, x: (fn(w, x) ** 2).sum(), (0, 1)))(w, X)
    expected = grads(fake, q.dequantize())
    assert_close(grads(lifted, q)[1], expected[1])
    assert_close(grads(lifted, q.with_grad(True)), expected)


@pytest.mark.parametrize("options", [{}, {"reduce_axis": 3}, {"reduce_axis": 2, "group_size": 3}])
@pytest.mark.parametrize("name", ["plain", "pointwise", "pointwise strided"])
def test_affine_operands_pad_with_true_zeros(options, name):
    (op, shape, _), scheme = CONVS[name], jq.Scheme("uint8", symmetric=False, **options)
    x, w = jq.quantize(X, scheme), jq.quantize(uneven(*shape), scheme)
    assert_close(jq.lift(op, strict=True)(x, w), op(x.dequantize(), w.dequantize()))


@pytest.mark.parametrize("name", ["pointwise", "pointwise strided", "pointwise reordered"])
@pytest.mark.parametrize("recipe", ["w8a8", "w4"])
def test_a_pointwise_convolution_is_a_dot(name, recipe):
    op, shape, _ = CONVS[name]
    layer = lambda w, x: op(x, w)
    q = jq.quantize_params(layer, uneven(*shape), X, recipe=recipe)
    assert "stablehlo.convolution" not in jax.jit(jq.lift(layer)).lower(q, X).as_text()
    assert jq.lift(layer)(q, X[:0]).shape == layer(q.dequantize(), X[:0]).shape


@pytest.mark.parametrize("name", ["plain", "pointwise", "grouped"])
@pytest.mark.parametrize("recipe", ["w8a8", "w4a8", "w8a8-static"])
def test_mapped_convolutions_do_not_affect_each_other(name, recipe):
    op, shape, _ = CONVS[name]
    mapped, w = jax.vmap(lambda w, x: op(x, w)), jnp.stack([uneven(*shape)] * 2)
    x, static = jnp.stack([X, X]), recipe == "w8a8-static"
    rule = jq.Rule("*", recipe, method="rtn")
    q = jq.quantize_params(mapped, w, x, recipe=rule, data=[x] if static else None)
    usual = jq.lift(mapped)(q, x)[1]
    for other in (1e4, jnp.nan):
        assert_close(jq.lift(mapped)(q, x.at[0].multiply(other))[1], usual)
    assert_close(usual, op(X, q.dequantize()[1]), 0.05)


@pytest.mark.parametrize("name", ["pointwise", "pointwise strided", "grouped"])
@pytest.mark.parametrize("shape", ["b, 7, 8, 4", "b, 2 * h + 1, 3 * w + 2, 4"])
def test_an_export_takes_any_batch_and_size(name, shape):
    op, filters, _ = CONVS[name]
    layer = lambda w, x: op(x, w)
    q = jq.quantize_params(layer, uneven(*filters), X, recipe="w8a8")
    fn = jax.jit(lambda x: jq.lift(layer)(q, x))
    exported = jax.export.export(fn)(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), X.dtype)
    )
    assert_close(exported.call(X), fn(X))


def test_float16_does_not_overflow_on_codes():
    x, w = jnp.full((1, 3, 3, 64), 8, jnp.float16), jnp.full((3, 3, 64, 1), 0.125, jnp.float16)
    assert jq.lift(conv)(x, jq.quantize(w)).tolist() == conv(x, w).tolist()
