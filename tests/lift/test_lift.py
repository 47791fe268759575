import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from oracles import PER_COLUMN, assert_close, decoded, uneven

import jaxquant as jq

W, X = jq.quantize(uneven(8, 8), PER_COLUMN), uneven(4, 8)


def test_a_primitive_without_a_rule_dequantizes_unless_strict():
    fn = lambda params, x: lax.sin(params["layer"]["w"]) @ x.T
    assert_close(jq.lift(fn)({"layer": {"w": W}}, X), np.sin(decoded(W)) @ decoded(X).T)
    with pytest.raises(TypeError, match=r"'layer/w' for sin at .*test_lift.py.*register_rule"):
        jq.lift(fn, strict=True)({"layer": {"w": W}}, X)


def test_other_arguments_and_results_stay_as_they_are():
    def fn(x, *, w, train, name):
        return {"y": x @ w if train else x, "name": name.upper(), "count": 3, "w": w}

    out = jq.lift(fn)(X, w=W, train=True, name="a")
    assert_close(out["y"], decoded(X) @ decoded(W))
    assert (out["name"], out["count"]) == ("A", 3) and out["w"] is W


def test_constant_results_are_jax_arrays():
    outs = jq.lift(lambda w: (jnp.array(0), jnp.array([1.0, 2.0]), jnp.zeros(())))(W)
    assert all(isinstance(out, jax.Array) for out in outs)


def test_a_lifted_jit_does_not_leak_into_the_float_function():
    fn, w = jax.jit(lambda w, x: x @ w), uneven(8, 8)
    for _ in range(2):
        assert_close(jq.lift(fn)(W, X), decoded(X) @ decoded(W))
        assert_close(fn(w, X), decoded(X) @ decoded(w))


def test_explain_gives_each_use_and_why():
    def fn(params, x):
        return jax.jit(jnp.matmul)(x, params["w"].T) + jnp.exp(params["w"]).sum()

    report = jq.explain(fn, {"w": W}, X)
    assert [(use.name, use.primitive, use.quantized) for use in report] == [
        ("w", "transpose", True),
        ("w", "dot_general", True),
        ("w", "exp", False),
    ]
    assert "dequantized  it has no rule" in str(report) and "2 of 3" in str(report)
    assert "No QArray" in str(jq.explain(fn, {"w": W.dequantize()}, X))


def test_explain_sees_through_a_function_that_is_already_lifted():
    fn = lambda w, x: x @ w
    assert [use.primitive for use in jq.explain(jq.lift(fn), W, X)] == ["dot_general"]


def primitive_that_doubles():
    primitive = Primitive("double")
    primitive.def_impl(lambda x: x * 2)
    primitive.def_abstract_eval(lambda x: x)
    return primitive


def test_a_registered_rule_runs_and_may_decline():
    double = primitive_that_doubles()

    @jq.register_rule(double)
    def rule(q):
        if q.zero_point is not None:
            return NotImplemented
        return jq.QArray.from_codes(q.values, q.scheme, scale=q.scale * 2)

    affine = jq.quantize(X, jq.Scheme(symmetric=False))
    assert jq.lift(double.bind, strict=True)(W).values is W.values
    for q in (W, affine):
        assert_close(jq.lift(double.bind)(q), 2 * decoded(q))


@pytest.mark.parametrize("finish", [lambda q: q, jq.dequantize])
def test_a_rule_that_reads_codes_does_not_cut_off_the_gradient(finish):
    double = primitive_that_doubles()
    jax.interpreters.ad.deflinear(double, lambda g: [g * 2])
    wrap = lambda q: jq.QArray.from_codes(q.values, q.scheme, scale=q.scale * 2)
    jq.register_rule(double)(lambda q: finish(wrap(q)))
    loss = jq.lift(lambda w: double.bind(w).sum())
    assert_close(jq.grad(loss)(W.with_grad(True)), np.full((8, 8), 2))


def test_a_rule_with_the_wrong_result_is_an_error():
    double = primitive_that_doubles()
    jq.register_rule(double)(lambda q: q.values)
    with pytest.raises(TypeError, match=r"for double returned.*int8.*float32"):
        jq.lift(double.bind)(W)
    with pytest.raises(TypeError, match="takes a JAX primitive"):
        jq.register_rule(jnp.sin)


def test_an_equinox_module():
    model = eqx.nn.MLP(8, 3, 16, 2, key=jax.random.key(0))
    fn = lambda model, x: jax.vmap(model)(x)
    qmodel = jq.quantize_params(fn, model, X)
    assert [layer.weight.scale.shape for layer in qmodel.layers] == [(16, 1), (16, 1), (3, 1)]
    expected = fn(jq.dequantize(qmodel), X)
    assert_close(eqx.filter_jit(jq.lift(fn, strict=True))(qmodel, X), expected)
    assert_close(jq.lift(qmodel, strict=True)(X[0]), expected[0])
    assert_close(expected, fn(model, X), 0.02)


def test_a_complex_input_dequantizes():
    z = lax.complex(X, X)
    assert_close(jq.lift(lambda w: (z @ w.astype(z.dtype)).imag)(W), decoded(X) @ decoded(W))
