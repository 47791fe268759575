"""Weights that reach their products only through a carry, a collective or a barrier.

Until 0.4.10 they stayed float, so the want of a static range must not be an error for them.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P, lax
from meshes import mesh_of
from oracles import uneven

import jaxquant as jq

X, STATIC = uneven(4, 16), "w8a8-static"
PARAMS = {"first": uneven(16, 16) / 4, "stack": uneven(4, 16, 16) / 4}
KEPT_FLOAT = jq.Recipe(jq.Rule("stack", None), jq.Rule("*", STATIC))


def carried(stack, x):
    step = lambda carry, following: ((jnp.tanh(carry[0] @ carry[1]), following), None)
    return jnp.matmul(*lax.scan(step, (x, stack[0]), stack[1:])[0])


def on_devices(layer):
    specs = {"in_specs": (P("x"), P("x")), "out_specs": P("x")}
    return lambda w, x: jax.shard_map(layer, mesh=mesh_of(), **specs)(w, x)


def model_with(layers):
    return lambda p, x: layers(p["stack"], x @ p["first"])


UNMEASURED = {
    "carried in part": lambda w, x: carried(w[:2], x),
    "joined to floats": lambda w, x: carried(jnp.concat([w, jnp.ones((1, 16, 16))]), x),
    "gathered in part": on_devices(lambda w, x: x @ lax.all_gather(w, "x", tiled=True)[0]),
    "sent to one device": on_devices(lambda w, x: x @ lax.ppermute(w, "x", [(0, 1)])[0]),
    "past a barrier in part": lambda w, x: x @ lax.optimization_barrier(w)[1],
}


def assert_stack_is_float(model, qparams):
    np.testing.assert_array_equal(qparams["stack"], PARAMS["stack"])
    expected = jq.quantize_params(model, PARAMS, X, recipe=KEPT_FLOAT, data=[(X,)])
    assert isinstance(qparams["first"], jq.QArray) and isinstance(qparams["stack"], jax.Array)
    np.testing.assert_array_equal(jq.lift(model)(qparams, X), jq.lift(model)(expected, X))


@pytest.mark.parametrize("name", UNMEASURED)
def test_one_that_data_cannot_measure_stays_float(name):
    model = model_with(UNMEASURED[name])
    with pytest.warns(UserWarning, match="never ran.*stay float: 'stack'"):
        qparams = jq.quantize_params(model, PARAMS, X, recipe=STATIC, data=[(X,)])
    assert_stack_is_float(model, qparams)


def test_one_that_is_also_used_directly_needs_its_ranges():
    model = model_with(lambda w, x: carried(w[:2], x) @ w[2])
    with pytest.raises(ValueError, match=r"never ran.*'stack' \(layers \[3\]\)"):
        jq.quantize_params(model, PARAMS, X, recipe=STATIC, data=[(X,)])


def test_one_that_qat_did_not_measure_stays_float():
    model = model_with(UNMEASURED["carried in part"])
    state = jq.qat(model, STATIC).init(PARAMS, X)
    with pytest.warns(UserWarning, match="never ran.*stay float: 'stack'"):
        qparams = jq.quantize_params(model, PARAMS, X, recipe=STATIC, state=state)
    assert_stack_is_float(model, qparams)


def test_a_state_that_left_it_float_still_trains_and_converts():
    model = model_with(carried)
    before = jq.qat(model, KEPT_FLOAT)
    state = before.init(PARAMS, X)
    with pytest.warns(UserWarning, match="state has no range for them: 'stack'"):
        result = jq.qat(model, STATIC).apply(state, PARAMS, X)
    jax.tree.map(np.testing.assert_array_equal, result, before.apply(state, PARAMS, X))
    with pytest.warns(UserWarning, match="state has no range for them: 'stack'"):
        qparams = jq.quantize_params(model, PARAMS, X, recipe=STATIC, state=state)
    assert_stack_is_float(model, qparams)


def test_a_state_that_trained_it_needs_its_range():
    state = jq.qat(carried, "w8a8", learn_scales=True).init(PARAMS["stack"], X)
    with pytest.raises(ValueError, match="no activation range"):
        jq.quantize_params(carried, PARAMS["stack"], X, recipe=STATIC, state=state)


def test_a_template_that_has_more_than_its_state_names_the_fix(tmp_path):
    states = [jq.qat(model_with(carried), r).init(PARAMS, X) for r in (KEPT_FLOAT, STATIC)]
    jq.save(tmp_path / "state", states[0])
    with pytest.raises(ValueError, match=r"(?s)ranges/stack.*Rule\(pattern, None\)"):
        jq.load(tmp_path / "state", like=states[1])


@pytest.mark.usefixtures("standard_promotion")
def test_linen_takes_such_a_state():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            params = {name: self.param(name, lambda _, w=w: w) for name, w in PARAMS.items()}
            return model_with(carried)(params, x)

    before = jq.linen.qat(Model(), recipe=KEPT_FLOAT)
    variables = before.init(jax.random.key(0), X)
    with pytest.warns(UserWarning, match="state has no range for them: 'stack'"):
        y = jq.linen.qat(Model(), recipe=STATIC).apply(variables, X)
    np.testing.assert_array_equal(y, before.apply(variables, X))


@pytest.mark.usefixtures("standard_promotion")
def test_nnx_converts_without_it():
    model = model_with(UNMEASURED["carried in part"])

    class Model(nnx.Module):
        def __init__(self):
            self.first, self.stack = map(nnx.Param, PARAMS.values())

        def __call__(self, x):
            return model({"first": self.first[...], "stack": self.stack[...]}, x)

    trained = jq.nnx.qat(Model(), X, recipe=STATIC)
    with pytest.warns(UserWarning, match="never ran.*stay float: 'stack'"):
        converted = jq.nnx.convert(trained)
    expected = jq.nnx.quantize(Model(), X, recipe=KEPT_FLOAT, data=[(X,)])
    np.testing.assert_array_equal(converted(X), expected(X))
