"""Each format and preset through lift, training, adapters and the Flax wrappers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from meshes import mesh_of, on
from oracles import assert_close, chain, decoded, largest_temporary, uneven

import jaxquant as jq

X, IDS, KEY = uneven(5, 37), jnp.array([3, 0, 9]), jax.random.key(0)
scheme = lambda dtype, **options: jq.Scheme(dtype, reduce_axis="contracting", **options)
SCHEMES = [
    scheme("int4"),
    scheme("uint4", symmetric=False, group_size=8, scale_dtype="float16"),
    scheme("int2", group_size=6, scale_dtype="bfloat16"),
    scheme("float8_e4m3fn"),
    scheme("float8_e5m2", group_size=8),
    scheme("float4_e2m1fn", group_size=32, scale_dtype="float8_e8m0fnu"),
    scheme("nf4", group_size=16),
]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.dtype)


def scanned(w, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w / 4), None), x, w)[0]


@each_scheme
def test_qat_trains_what_is_served_and_adapters_fit_on_it(scheme):
    w, rule = uneven(2, 37, 37), jq.Rule("*", weight=scheme)
    loss = lambda w: jnp.sin(scanned(w, X)).sum()
    q = jq.quantize_params(scanned, w, X, recipe=rule)
    value, slope = jax.value_and_grad(loss)(jnp.float32(decoded(q)))
    assert_close(jax.jit(jax.value_and_grad(jq.qat(loss, rule)))(w), (value, slope), 1e-4)

    adapted = jq.add_adapters(q, rank=2, key=KEY)
    found = jax.jit(jq.grad(jq.lift(loss, strict=True)))(adapted)
    expected = np.einsum("lkn,lkr->lnr", slope, jq.trainable(adapted)["a"][:, :, 0])
    assert_close(found["b"][:, 0], expected, 1e-4)
    assert jax.tree.structure(jax.eval_shape(jq.merge_adapters, adapted)) == jax.tree.structure(q)


@pytest.mark.parametrize("scheme", [SCHEMES[1], SCHEMES[5]], ids=lambda scheme: scheme.dtype)
def test_narrow_scales_are_learned_in_float32(scheme):
    w, rule, layer = uneven(37, 6), jq.Rule("*", weight=scheme), lambda w, x: x @ w
    qfn = jq.qat(layer, rule, learn_scales=True)
    state = qfn.init(w, X)
    slope = jax.jit(jax.grad(lambda state: qfn.apply(state, w, X)[0].sum()))(state)["scales"][""]
    assert slope.dtype == jnp.float32 and slope.all() and np.isfinite(slope).all()
    state["scales"][""] *= 1.7
    served = jq.quantize_params(layer, w, X, recipe=rule, state=state)
    assert_close(jq.matmul(X, served), qfn.apply(state, w, X)[0])


@each_scheme
@pytest.mark.parametrize("transposed", [False, True])
def test_no_whole_weight_is_widened_on_the_portable_path(scheme, transposed, monkeypatch):
    monkeypatch.setenv("JAXQUANT_CPU_KERNEL", "portable")
    layer = lambda w, x: x @ (w.T if transposed else w)
    w, x = jax.ShapeDtypeStruct((4096, 4096), jnp.float32), jnp.ones((2, 4096))
    q = jq.quantize_params(layer, w, x, recipe=jq.Rule("*", weight=scheme))
    with jax.default_device(jax.devices("cpu")[0]):
        assert largest_temporary(jq.lift(layer, strict=True), q, x) < w.size * 4 / 8


INT2_BY_INT8 = jq.Rule(
    "*",
    weight=jq.Scheme("int2", reduce_axis="contracting"),
    activation=jq.Scheme(reduce_axis="contracting"),
)


@pytest.mark.parametrize(
    ("recipe", "size"), [("w4", 768), ("nf4", 384), ("fp8", 500), (INT2_BY_INT8, 640)]
)
def test_layers_are_widened_one_at_a_time_in_both_passes(kernel, recipe, size):
    w, x = jax.ShapeDtypeStruct((size, size), jnp.float32), jnp.ones((8, size))
    ws = jq.quantize_params(chain, [w] * 8, x, recipe=recipe)
    assert largest_temporary(jax.grad(jq.lift(chain, strict=True), 1), ws, x) < 2.5 * w.size * 4


@pytest.mark.parametrize("recipe", ["w4", "fp8"])
def test_the_input_that_a_conversion_waits_for_cannot_change_a_code(recipe, monkeypatch):
    monkeypatch.setenv("JAXQUANT_CPU_KERNEL", "portable")
    layer, x = lambda w, x: x @ w, uneven(3, 500)
    q = jq.quantize_params(layer, uneven(500, 300), x, recipe=recipe)
    fn = jax.jit(jq.lift(layer, strict=True))
    for first in (-2.0, 0.5, 3.0, np.inf, np.nan):
        assert_close(fn(q, x.at[0, 0].set(first))[1:], decoded(x)[1:] @ decoded(q))


@pytest.mark.parametrize("devices", [1, 2])
def test_a_stack_of_float8_is_not_widened_whole_for_a_scan(devices):
    model = lambda ws, x: jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)[0]
    where = on(mesh_of(), jax.P(None, None, "x")) if devices == 2 else jax.devices("cpu")[0]
    ws, x = jax.device_put(uneven(32, 128, 128) / 8, where), np.asarray(uneven(2, 128))
    q = jq.quantize_params(model, ws, x, recipe="fp8")
    expected = x.astype(np.float64)
    for w in decoded(q):
        expected = np.tanh(expected @ w)
    assert_close(jax.jit(jq.lift(model, strict=True))(q, x), expected, 1e-4)
    assert largest_temporary(jq.lift(model), q, x) < q.values.nbytes / 4


def test_scales_that_are_spread_over_heads_are_spread_one_layer_at_a_time(kernel):
    def model(ws, x):
        for w in ws:
            x = jnp.tanh(jnp.einsum("thd,hdo->to", x.reshape(2, 32, 16), w))
        return x.sum()

    w, x = jax.ShapeDtypeStruct((32, 16, 512), jnp.float32), jnp.ones((2, 512))
    ws = jq.quantize_params(model, [w] * 12, x, recipe="w4")
    assert largest_temporary(jax.grad(jq.lift(model, strict=True), 1), ws, x) < 4 * w.size * 4


@pytest.mark.parametrize("activation", ["int4", "float8_e4m3fn"])
def test_inputs_can_take_the_formats_too(activation):
    layer, rule = lambda w, x: x @ w, jq.Rule("*", weight=SCHEMES[0], activation=scheme(activation))
    q = jq.quantize_params(layer, uneven(37, 6), X, recipe=rule)
    inputs = jq.quantize(X, jq.Scheme(activation, reduce_axis=1))
    assert_close(jax.jit(jq.lift(layer))(q, X), decoded(inputs) @ decoded(q))


@pytest.mark.parametrize(
    ("preset", "dtype"),
    [("w4", "int4"), ("w4a8", "int4"), ("nf4", "nf4"), ("fp8", "float8_e4m3fn")],
)
def test_presets_keep_tables_and_tiny_filters_at_int8(preset, dtype):
    shapes = {"tied": (10, 64), "table": (12, 64), "w": (64, 64), "filter": (64, 1, 3)}
    params = {name: uneven(*shape) for name, shape in shapes.items()}

    def fn(p, ids):
        x = (p["tied"][ids] + p["table"][ids]) @ p["w"]
        x = lax.conv_general_dilated(x.T[None], p["filter"], (1,), "SAME", feature_group_count=64)
        return x[0].T @ p["tied"].T

    q = jq.quantize_params(fn, params, IDS, recipe=preset)
    assert [q[name].scheme.dtype for name in shapes] == ["int8", "int8", dtype, "int8"]
    assert_close(jax.jit(jq.lift(fn, strict=True))(q, IDS), fn(params, IDS), 0.12)


@each_scheme
def test_the_flax_wrappers(standard_promotion, scheme):
    rule, model, module = (
        jq.Rule("*", weight=scheme),
        nnx.Linear(37, 6, rngs=nnx.Rngs(0)),
        nn.Dense(6),
    )
    kernel = model.kernel[...]
    expected = X @ jq.fake_quantize(kernel, jq.Scheme(**vars(scheme) | {"reduce_axis": 0}))
    trained = jq.nnx.qat(model, X, recipe=rule)
    for variant in (jq.nnx.quantize(model, X, recipe=rule), trained, jq.nnx.convert(trained)):
        assert_close(variant(X), expected)
    variables = {"params": {"kernel": kernel, "bias": model.bias[...]}}
    qmodule, qvariables = jq.linen.quantize(module, variables, X, recipe=rule)
    assert_close(qmodule.apply(qvariables, X), expected)
    assert_close(jq.linen.qat(module, rule).apply(variables, X), expected)
