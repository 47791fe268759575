import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import PER_ROW, assert_close, uneven

import jaxquant as jq
from jaxquant._model import weights

X = uneven(5, 64)
PARAMS = {
    "mlp": {"up": uneven(64, 96), "bias": uneven(96), "down": uneven(96, 64)},
    "gain": uneven(64),
    "head": {"w": uneven(70, 64)},
}


def model(params, x, *, head=True):
    mlp = params["mlp"]
    x = jnp.tanh(x @ mlp["up"] / 8 + mlp["bias"][None]) @ mlp["down"] * params["gain"][None]
    return x @ params["head"]["w"].T if head else x


def scales(tree):
    shape = lambda x: x.scale.shape if isinstance(x, jq.QArray) else None
    return jax.tree.map(shape, tree, is_leaf=lambda x: isinstance(x, jq.QArray))


@pytest.mark.parametrize("recipe", ["w8", "w8a8"])
def test_weights_get_a_scale_per_output_and_the_rest_stays_float(recipe):
    qparams = jq.quantize_params(model, PARAMS, X, recipe=recipe)
    mlp = {"up": (1, 96), "bias": None, "down": (1, 64)}
    assert scales(qparams) == {"mlp": mlp, "gain": None, "head": {"w": (70, 1)}}
    assert qparams["gain"] is PARAMS["gain"]
    assert_close(jq.lift(model, strict=True)(qparams, X), model(PARAMS, X), 0.03)


@pytest.mark.parametrize(
    "activation",
    [
        jq.Scheme(reduce_axis="contracting"),
        jq.Scheme("uint8", symmetric=False),
        jq.Scheme(reduce_axis="contracting", group_size=16),
    ],
    ids=str,
)
def test_quantized_activations_equal_fake_quantize_at_any_shape(kernel, activation):
    layer, x = lambda w, x: x @ w, uneven(2, 3, 64)
    rule = jq.Rule("*", weight=jq.Scheme(reduce_axis="contracting"), activation=activation)
    q = jq.quantize_params(layer, PARAMS["mlp"]["up"], X, recipe=jq.Recipe(rule))
    axis = None if activation.reduce_axis is None else -1
    scheme = jq.Scheme(**{**vars(activation), "reduce_axis": axis})
    fake, lifted = (
        lambda x: jq.fake_quantize(x, scheme) @ q.dequantize(),
        lambda x: jq.lift(layer)(q, x),
    )
    for transform in (lambda f: f, jax.jacfwd, lambda f: jax.grad(lambda x: (f(x) ** 2).sum())):
        assert_close(transform(lifted)(x), transform(fake)(x))


def test_w8a8_quantizes_each_row():
    layer = lambda w, x: x @ w
    q = jq.quantize_params(layer, PARAMS["mlp"]["up"], X, recipe="w8a8")
    assert_close(jq.lift(layer)(q, X), jq.fake_quantize(X, PER_ROW) @ q.dequantize())


@pytest.mark.parametrize(
    ("shape", "fn", "expected"),
    [
        ((64, 4, 6), lambda w, x: jnp.einsum("tk,khd->thd", x, w), (1, 4, 6)),
        ((8, 8, 6), lambda w, x: x @ w.reshape(64, 6), (1, 1, 6)),
        ((6, 64), lambda w, x: x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16).T, (6, 1)),
        ((64, 6), lambda w, x: x @ jnp.split(w, 2, 1)[0], (1, 6)),
        ((64, 6), lambda w, x: x @ jnp.concatenate([w, w], 1), (1, 6)),
        ((64, 6), lambda w, x: x @ lax.stop_gradient(w), (1, 6)),
        ((384,), lambda w, x: x @ w.reshape(64, 6), (1,)),
        ((9, 6), lambda w, x: jnp.take(w, x.argmax(1) % 9, axis=0), (9, 1)),
    ],
)
def test_the_contracted_axis_is_found_through_layout_changes(shape, fn, expected):
    q = jq.quantize_params(fn, uneven(*shape), X)
    assert q.scale.shape == expected
    assert_close(jq.lift(fn, strict=True)(q, X), fn(q.dequantize(), X), 0.01)


def test_stacked_weights_get_scales_per_layer_and_stacked_biases_stay_float():
    params = {"w": uneven(3, 64, 64), "b": uneven(3, 64), "v": uneven(3, 64)}
    layer = lambda x, p: (x @ p["w"] + p["b"][None], x @ p["v"])
    scanned = lambda params, x: lax.scan(layer, x, params)
    looped = lambda params, x: lax.fori_loop(
        0, 3, lambda i, x: layer(x, jax.tree.map(lambda p: p[i], params))[0], x
    )
    for fn in (scanned, looped):
        for recipe, shape in [("w8", (3, 1, 64)), (jq.Rule("*", weight=jq.Scheme()), (3, 1, 1))]:
            qparams = jq.quantize_params(fn, params, X, recipe=recipe)
            assert scales(qparams) == {"w": shape, "b": None, "v": None}


@pytest.mark.parametrize("tie", ["one leaf", "one array", "untied"])
@pytest.mark.parametrize("ids", [jnp.arange(5), jnp.int32(3)], ids=["sequence", "token"])
def test_an_output_head_survives_an_outlier_channel(tie, ids):
    """As in language models: one input channel is huge, and the head's weights for it are tiny."""
    size = jnp.ones(64).at[7].set(500)
    table = uneven(200, 64) / size[None]
    params = {"table": table, "w": uneven(64, 64), "head": table + 0 if tie == "untied" else table}
    if tie == "one leaf":
        del params["head"]

    def fn(p, ids):
        hidden = jnp.tanh(p["table"][ids] @ p["w"] / 8).reshape(-1, 64) * size[None]
        return hidden @ p.get("head", p["table"]).T

    if tie == "untied":
        ids = ids.reshape(-1)
    qparams = jq.quantize_params(fn, params, ids, recipe="w8a8")
    assert_close(jq.lift(fn, strict=True)(qparams, ids), fn(params, ids), 0.04)
    if tie == "one array":
        assert qparams["head"] is qparams["table"]


@pytest.mark.parametrize("recipe", ["w8", "w4"])
def test_a_large_stack_goes_layer_by_layer_to_the_same_codes(recipe, monkeypatch):
    fn, w = lambda w, x: lax.scan(lambda x, w: (x @ w, None), x, w)[0], uneven(3, 64, 64)
    whole = jq.quantize_params(fn, w, X, recipe=recipe)
    monkeypatch.setattr(weights, "_LARGE", 1)
    chex.assert_trees_all_equal(jq.quantize_params(fn, w, X, recipe=recipe), whole)


def test_the_biases_of_experts_stay_float():
    fn = lambda p, x, i: jnp.einsum("td,tdf->tf", x, p["w"][i]) + p["b"][i]
    qparams = jq.quantize_params(
        fn, {"w": uneven(2, 64, 8), "b": uneven(2, 8)}, X, jnp.ones(5, int)
    )
    assert scales(qparams) == {"w": (2, 1, 8), "b": None}


def test_the_first_matching_rule_wins_and_unmatched_leaves_stay_float():
    grouped = jq.Scheme(reduce_axis="contracting", group_size=32)
    recipe = jq.Recipe(jq.Rule("*/mlp/up", None), jq.Rule("mlp*", weight=grouped))
    qparams = jq.quantize_params(
        lambda v, x: model(v["params"], x), {"params": PARAMS}, X, recipe=recipe
    )
    mlp = {"up": None, "bias": None, "down": (3, 64)}
    assert scales(qparams["params"]) == {"mlp": mlp, "gain": None, "head": {"w": None}}


def test_abstract_parameters_give_abstract_qarrays():
    abstract = jq.quantize_params(model, jax.eval_shape(lambda: PARAMS), X)
    assert jax.tree.flatten(abstract) == jax.tree.flatten(
        jax.eval_shape(lambda: jq.quantize_params(model, PARAMS, X))
    )


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda p, x: x * p["gain"][None], {}, "Nothing was quantized: no array"),
        (lambda p, x: model(PARAMS, x), {}, r"closes over weights.*\(64, 96\)"),
        (lambda p, x: model(p, x) @ np.ones((70, 3), "f"), {}, r"closes over.*\(70, 3\)"),
        (jax.jit(lambda p, x: model({**p, "head": PARAMS["head"]}, x)), {}, "closes over"),
        (model, {"kwargs": {"head": False}}, "never reached.*'head/w'"),
        (lambda p, x: model({**p, "head": {"w": p["head"]["w"] * 2}}, x), {}, r"'head/w' \(by mul"),
        (
            lambda p, x: model(p, x, head=False).sum() + p["head"]["w"],
            {},
            r"'head/w' \(used by add",
        ),
        (model, {"recipe": jq.Recipe(jq.Rule("*", "w8"), jq.Rule("head/w"))}, "never applies"),
        (model, {"recipe": jq.Rule("*", None)}, "recipe keeps every weight float"),
        (
            model,
            {"recipe": jq.Recipe(jq.Rule("gain", "w8"), jq.Rule("*", "w8"))},
            "'gain' quantizes",
        ),
    ],
)
def test_what_stays_float_is_reported(fn, options, message):
    with pytest.warns(UserWarning, match=message):
        jq.quantize_params(fn, PARAMS, X, **options)


def test_a_weight_that_a_preset_skips_is_reported_with_advice_that_works():
    layer, params, x = lambda p, x: x @ p["w"], {"w": uneven(1, 64)}, uneven(2, 1)
    with pytest.warns(UserWarning, match=r"a scale for each element: 'w'.*weight=Scheme\(\)"):
        jq.quantize_params(layer, params, x, recipe="w8")
    qparams = jq.quantize_params(layer, params, x, recipe=jq.Rule("w", weight=jq.Scheme()))
    assert isinstance(qparams["w"], jq.QArray)


def test_qarrays_are_never_requantized():
    qparams = jq.quantize_params(model, PARAMS, X)
    with pytest.warns(UserWarning, match="QArrays already"):
        assert (
            jq.quantize_params(model, qparams, X, recipe="w8a8")["head"]["w"]
            is qparams["head"]["w"]
        )


def test_forgetting_lift_warns():
    with pytest.warns(UserWarning, match=r"jq\.lift"):
        model(jq.quantize_params(model, PARAMS, X), X)


def with_recipe(*rules):
    return jq.quantize_params(model, PARAMS, X, recipe=jq.Recipe(*rules))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: with_recipe(jq.Rule("*/haed/*", None)), "matches no parameter.*: 'head/w'"),
        (lambda: with_recipe(jq.Rule("*", weight=jq.Scheme(reduce_axis=2))), "'head/w'.*range"),
        (lambda: with_recipe([jq.Rule("*", "w8")]), "separate arguments"),
        (lambda: jq.Rule("*", "int8"), "'int8' is not a preset.*'w8'"),
        (lambda: jq.Rule("*", jq.Scheme()), "weight="),
        (lambda: jq.Rule("*", "w8", weight=jq.Scheme()), "either a preset or"),
        (lambda: jq.Rule("*", activation=jq.Scheme()), "add weight="),
        (lambda: jq.quantize_params(PARAMS, model, X), "model's function"),
        (lambda: jq.quantize_params(model, PARAMS), "one for each of its inputs"),
        (lambda: jq.quantize_params(jax.jit(model), PARAMS, X, X), "one for each of its inputs"),
        (lambda: jq.quantize_params(model, PARAMS, X, recipe=jq.Scheme()), "weight=scheme"),
        (
            lambda: jq.quantize_params(model, {**PARAMS, "head": {"w": X * jnp.nan}}, X),
            "'head/w' holds NaN",
        ),
    ],
)
def test_mistakes_name_the_cause_and_the_fix(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("recipe", ["w4", jq.Rule("*", "w4")])
def test_a_recipe_among_the_example_arguments_is_pointed_out(recipe):
    layer = lambda p, x, mode=None: model(p, x)
    with pytest.warns(UserWarning, match="as recipe="):
        jq.quantize_params(layer, PARAMS, X, recipe)
    q = jq.quantize_params(layer, PARAMS, X, kwargs={"mode": recipe})  # With no warning.
    assert q["mlp"]["up"].scheme.dtype == "int8"


def test_a_models_own_type_error_is_left_alone():
    with pytest.raises(TypeError) as error:
        jq.quantize_params(lambda p, x: len(1), PARAMS, X)
    assert "jaxquant's options" not in "".join(getattr(error.value, "__notes__", []))
