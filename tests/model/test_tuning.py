import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from oracles import assert_close, decoded, per_element, uneven

import jaxquant as jq
from jaxquant._model import input_statistics, progress, tuning

K = 24
INT4 = jq.Scheme("int4", symmetric=False, reduce_axis="contracting", group_size=8)
GPTQ = jq.Rule("*", weight=INT4, method="gptq")


def correlated(rows, seed=0, k=K):
    """Inputs that mostly lie in a few directions, as a model's do."""
    rng, mix = np.random.default_rng(seed), np.random.default_rng(k).standard_normal((4, k))
    return np.float32(rng.standard_normal((rows, 4)) @ mix + 0.2 * rng.standard_normal((rows, k)))


DATA, UNSEEN = [(correlated(200, seed),) for seed in (1, 2)], correlated(200)


def layer(w, x):
    return x @ w


def tuned(fn, params, recipe=GPTQ, data=DATA, **options):
    return jq.quantize_params(fn, params, UNSEEN, recipe=recipe, data=data, **options)


def error(fn, params, qparams, x=UNSEEN):
    run = jax.jit(jq.lift(fn, strict=True))
    return np.mean((np.asarray(run(qparams, x)) - np.asarray(fn(params, x))) ** 2)


def test_gptq_equals_the_published_algorithm():
    """That one updates the remaining rows from the inverse Hessian; here in float64."""
    k, data = 150, [(correlated(6000, k=150) * np.linspace(0.5, 2, 150, dtype="f"),)]
    w = uneven(k, 20)
    q = jq.quantize_params(layer, w, *data[0], recipe=GPTQ, data=data)
    x, left = np.float64(data[0][0]), np.array(w, np.float64)
    energy = (x * x).sum(0)
    order = np.argsort(-energy)
    hessian = x.T @ x + np.diag(0.01 * energy + 0.3 * np.median(energy))
    factor = np.linalg.cholesky(np.linalg.inv(hessian[order][:, order])).T
    scale, zero, codes = per_element(q.scale, q), per_element(q.zero_point, q), np.zeros(w.shape)
    for i, row in enumerate(order):
        codes[row] = np.clip(np.round(left[row] / scale[row]) + zero[row], -8, 7)
        miss = left[row] - (codes[row] - zero[row]) * scale[row]
        left[order[i:]] -= np.outer(factor[i, i:], miss / factor[i, i])
    assert (codes == np.asarray(q.int_repr())).mean() > 0.99


IDS = jnp.arange(200) % 3
conv = lambda w, x, **options: lax.conv_general_dilated(x.reshape(-1, 20, K), w, **options)
NWC = {"dimension_numbers": ("NWC", "WIO", "NWC")}
LAYERS = {
    "transposed": ((9, K), lambda w, x: w @ x.T),
    "heads": ((4, 9, 6), lambda w, x: jnp.einsum("tdh,hnd->tn", x.reshape(-1, 6, 4), w)),
    "reversed and cut": ((K + 8, 9), lambda w, x: x @ w[8:][::-1]),
    "concatenated": ((K, 9), lambda w, x: x @ jnp.concatenate([w, w], 1)),
    "scan": ((3, K, K), lambda w, x: lax.scan(lambda x, w: (x @ w / 4, None), x, w)[0]),
    "experts": ((3, K, 9), lambda w, x: jnp.einsum("tk,tkn->tn", x, w[IDS])),
    "strided": ((3, K, 9), lambda w, x: conv(w, x, window_strides=(2,), padding="SAME", **NWC)),
    "dilated groups": (
        (8, K // 2, 2),
        lambda w, x: conv(
            w,
            x,
            window_strides=(1,),
            padding=[(1, 2)],
            lhs_dilation=(2,),
            rhs_dilation=(2,),
            feature_group_count=2,
            dimension_numbers=("NWC", "OIW", "NWC"),
        ),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_gptq_lowers_the_error_on_new_inputs_however_a_weight_is_used(name):
    shape, fn = LAYERS[name]
    w, scheme = uneven(*shape), jq.Scheme("int4", reduce_axis="contracting")
    plain = tuned(fn, w, jq.Rule("*", weight=scheme), None)
    better = tuned(fn, w, jq.Rule("*", weight=scheme, method="gptq"))
    assert jax.tree.structure(better) == jax.tree.structure(plain)
    assert error(fn, w, better) < 0.75 * error(fn, w, plain)


@pytest.mark.parametrize(
    "weight", [jq.Scheme("nf4", reduce_axis=(0, 1)), jq.Scheme("float4_e2m1fn")]
)
def test_other_formats_and_scales_that_layers_share(weight):
    (shape, fn), rule = LAYERS["scan"], lambda **method: jq.Rule("*", weight=weight, **method)
    w = uneven(*shape)
    better, plain = tuned(fn, w, rule(method="auto")), tuned(fn, w, rule(), None)
    assert error(fn, w, better) < 0.75 * error(fn, w, plain)


@pytest.mark.parametrize("rows", [1, 200])
def test_a_singular_hessian_and_dead_channels(rows):
    x, w = correlated(rows), uneven(K, 9).at[7, 0].set(jnp.inf)
    x[:, 3], x[:, 5] = 0, x[:, 4]
    q, plain = tuned(layer, w, data=[(x,)]), tuned(layer, w, jq.Rule("*", weight=INT4), None)
    assert np.isfinite(q).all()
    np.testing.assert_array_equal(q[3], plain[3])
    assert error(layer, w[:, 1:], q[:, 1:], x) < error(layer, w[:, 1:], plain[:, 1:], x)


def test_a_small_budget_takes_more_passes_for_the_same_codes(monkeypatch, capsys):
    fn = lambda p, x: LAYERS["scan"][1](p["stack"], x) @ p["last"]
    params, held = {"stack": uneven(3, K, K), "last": uneven(K, 9)}, []
    whole = tuned(fn, params)

    def gather(*args):
        tallies = input_statistics.gather(*args)
        held.append(sum(x.nbytes for x in jax.tree.leaves(tallies)))
        return tallies

    monkeypatch.setattr(tuning, "gather", gather)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    parts = tuned(fn, params, data=iter(DATA), memory_budget=30_000)
    assert len(held) == 2 and max(held) <= 30_000
    assert "Rounding (pass 2 of 2) [####################]" in capsys.readouterr().err
    assert_close(parts, whole, 0)


LOUD = np.where(np.arange(K) == 5, 60, 1).astype("f")
LOUD_DATA = [(np.asarray(uneven(200, K, seed=seed)) * LOUD,) for seed in (1, 2)]
LOUD_X = LOUD_DATA[0][0]


@pytest.mark.parametrize(
    ("preset", "method", "name"),
    [
        ("w4", "awq", "transposed"),
        ("w8a8", "smoothquant", "strided"),
        ("w8a8-static", "smoothquant", "heads"),
        ("w8a8", None, "wide"),
    ],
)
def test_channel_scales_tame_a_loud_channel_and_leave_the_weight_as_it_was(preset, method, name):
    shape, fn = {**LAYERS, "wide": ((K, 64), layer)}[name]
    w = uneven(*shape)
    q = tuned(fn, w, jq.Rule("*", preset, method=method), LOUD_DATA)
    plain = tuned(
        fn, w, jq.Rule("*", preset, method="rtn"), LOUD_DATA if "static" in preset else None
    )
    assert "channel scales" in repr(q) and q.nbytes == sum(x.nbytes for x in jax.tree.leaves(q))
    assert error(fn, w, q, LOUD_X) < 0.5 * error(fn, w, plain, LOUD_X)
    assert_close(q, w, 0.2)


def test_a_weight_with_channel_scales_behaves_as_its_floats():
    q = tuned(layer, uneven(K, 9), jq.Rule("*", "w4", method="awq"), LOUD_DATA)
    floats, x = q.dequantize(), uneven(5, K)

    def loss(w):
        uses = x @ w, x[:, :9] @ w.T, jnp.take(w, jnp.array([5, 99]), 0, fill_value=2.0), w[4:6]
        return sum(jnp.sin(use).sum() for use in uses)

    expected = jax.value_and_grad(loss)(floats)
    assert_close(jax.jit(jq.value_and_grad(jq.lift(loss)))(q.with_grad(True)), expected)
    merged = jq.merge_adapters(jq.add_adapters(q, rank=1, key=jax.random.key(0)))
    assert_close(merged, floats, 0.02)
    assert_close(decoded(q) * decoded(q.channel_scale), floats)


def test_tuning_that_harms_another_use_of_a_weight_is_taken_back():
    fn = lambda w, x: (x @ w / 1000, w[jnp.arange(K)])
    w, rule = uneven(K, 9), lambda method: jq.Rule("*", weight=INT4, method=method)
    plain = tuned(fn, w, rule("rtn"), None)
    np.testing.assert_array_equal(tuned(fn, w, rule("auto")), plain)
    assert (tuned(fn, w, rule("gptq")) != plain).any()


def test_presets_use_data_through_the_flax_wrappers(standard_promotion):
    model = nnx.Linear(K, 9, use_bias=False, rngs=nnx.Rngs(0))
    w, options = model.kernel[...], {"recipe": "w4", "data": DATA, "memory_budget": 1 << 20}
    expected = tuned(layer, w, "w4")
    assert error(layer, w, expected) < 0.5 * error(layer, w, tuned(layer, w, "w4", None))
    assert_close(jq.nnx.quantize(model, UNSEEN, **options).kernel.get_raw_value(), expected)
    module, variables = nn.Dense(9, use_bias=False), {"params": {"kernel": w}}
    assert_close(
        jq.linen.quantize(module, variables, UNSEEN, **options)[1], {"params": {"kernel": expected}}
    )


def in_shard_map(w, x):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.shard_map(layer, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))(
        w, x
    )


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (layer, {"data": [(UNSEEN * 0,)]}, "only rounded"),
        (in_shard_map, {}, "only rounded"),
        (layer, {"recipe": jq.Rule("*", weight=INT4)}, "data is unused"),
        (layer, {"recipe": "w4", "memory_budget": 13_000}, "goes without GPTQ"),
    ],
)
def test_what_data_cannot_improve_is_reported(fn, options, message):
    with pytest.warns(UserWarning, match=message):
        assert_close(tuned(fn, uneven(K, 9), **options), uneven(K, 9), 0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "method='gptq'.*needs calibration data"),
        ({"data": []}, "no batches"),
        ({"data": [(UNSEEN,), (UNSEEN * np.nan,)]}, "Batch 1.*NaN"),
        ({"memory_budget": 1000}, "take 14,788 bytes"),
        ({"memory_budget": "1GB"}, "number of bytes"),
    ],
)
def test_mistakes_name_the_cause_and_the_fix(options, message):
    with pytest.raises(ValueError, match=message):
        tuned(layer, uneven(K, 9), **options)


def test_qat_refuses_a_method_that_needs_data():
    with pytest.raises(ValueError, match="QAT has none"):
        jq.qat(layer, GPTQ)
