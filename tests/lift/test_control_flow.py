import jax
import jax.numpy as jnp
import pytest
from jax import lax
from oracles import assert_close, uneven

import jaxquant as jq

X, STACK = uneven(4, 8), uneven(3, 8, 8) / 3
MESH = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))


def layer(x, w):
    return jnp.tanh(x @ w)


@jax.custom_vjp
def odd_vjp(x, w):
    return x @ w


odd_vjp.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (5 * g @ r[1].T, 7 * r[0].T @ g))


@jax.custom_jvp
def odd_jvp(x, w, count):
    return x @ w, count + 1


odd_jvp.defjvp(lambda p, t: (odd_jvp(*p), (5 * t[0] @ p[1] + 7 * p[0] @ t[1], t[2])))


def carried(w, x):
    step = jax.jit(lambda state: (state[0], layer(state[1], state[0])))
    return lax.scan(lambda state, _: (step(state), None), (w[0], x), length=2)[0][1]


def fetched_early(w, x):
    step = lambda state, following: ((layer(*state), following), None)
    return layer(*lax.scan(step, (x, w[0]), w[1:])[0])


def nested(w, x):
    inner = jax.checkpoint(lambda x, w: lax.cond(x[0, 0] > 0, layer, lambda x, w: x @ w, x, w))
    return lax.scan(lambda x, w: (jax.jit(inner)(x, w), x), x, w)[1]


def sharded(specs, out, fn):
    return lambda w, x: jax.shard_map(fn, mesh=MESH, in_specs=specs, out_specs=out)(x, w[0])


DIFFERENTIABLE = {
    "jit": lambda w, x: jax.jit(layer)(x, w[1]),
    "scan": lambda w, x: lax.scan(lambda x, w: (layer(x, w), None), x, w)[0],
    "scan back": lambda w, x: lax.scan(lambda x, w: (layer(x, w), x), x, w, reverse=True, unroll=2)[
        1
    ],
    "scan of none": lambda w, x: lax.scan(lambda x, w: (layer(x, w), None), x, w[:0])[0],
    "scan constant": lambda w, x: lax.map(lambda row: layer(row, w[0]), x),
    "scan carry": carried,
    "fetched early": fetched_early,
    "fori": lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x),
    "switch": lambda w, x: lax.switch(x.argmax() % 2, [layer, lambda x, w: x @ w], x, w[2]),
    "by platform": lambda w, x: lax.platform_dependent(x, w[0], tpu=jnp.dot, default=layer),
    "checkpoint": lambda w, x: jax.checkpoint(layer)(x, w[0]),
    "nested": nested,
    "experts": lambda w, x: jnp.einsum("tk,tkn->tn", x, w[jnp.array([2, 0, 0, 1])]),
    "custom_vjp": lambda w, x: odd_vjp(x, w[0]),
    "custom_jvp": lambda w, x: odd_jvp(x, w[0], jnp.int32(1))[0],
    "custom_vjp in scan": lambda w, x: lax.scan(lambda x, w: (odd_vjp(x, w), None), x, w)[0],
    "shard rows": sharded((jax.P("x"), jax.P()), jax.P("x"), layer),
    "shard columns": sharded((jax.P(), jax.P(None, "x")), jax.P(None, "x"), layer),
    "shard the sum": sharded(
        (jax.P(None, "x"), jax.P("x")), jax.P(), lambda x, w: lax.psum(x @ w, "x")
    ),
    "constraint": lambda w, x: (
        x @ lax.with_sharding_constraint(w[0], jax.NamedSharding(MESH, jax.P("x")))
    ),
}


def until_large(w, x):
    step = lambda state: (state[0] + 1, state[1], layer(state[2], state[1]))
    return lax.while_loop(lambda state: state[0] < 3, step, (x.sum(), w[0], x))[2]


def while_fetching(w, x, count):
    step = lambda state: (state[0] + 1, w[state[0] + 1], layer(state[2], state[1]))
    return lax.while_loop(lambda state: state[0] < count, step, (0, w[0], x))[2]


MODELS = {
    **DIFFERENTIABLE,
    "while, fetched early": lambda w, x: while_fetching(w, x, 2),
    "while": lambda w, x: until_large(w, x / 1000),
    "batched while": lambda w, x: jax.vmap(until_large, (None, 0))(w, x),
}


@pytest.mark.parametrize("name", MODELS)
def test_weights_are_found_and_stay_quantized(name):
    fn = MODELS[name]
    q = jq.quantize_params(fn, STACK, X)
    assert q.scale.shape == (3, 1, 8)
    expected, lifted = fn(q.dequantize(), X), jq.lift(fn, strict=True)
    assert_close(lifted(q, X), expected)
    assert_close(jax.jit(lifted)(q, X), expected)
    assert ("w/dot_general", True) in {
        (f"w/{u.primitive}", u.quantized) for u in jq.explain(fn, q, X)
    }


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_gradients_equal_those_of_the_floats(name, wrap):
    loss = lambda w, x: jnp.sin(DIFFERENTIABLE[name](w, x)).sum()
    scheme = jq.Scheme(reduce_axis=1)
    q = jq.quantize(STACK, scheme)
    expected = jax.jit(jax.grad(loss, (0, 1)))(q.dequantize(), X)
    assert_close(jax.grad(wrap(jq.lift(loss)), 1)(q, X), expected[1])
    assert_close(jq.grad(wrap(jq.lift(loss)), (0, 1))(q.with_grad(True), X), expected)
    from_floats = lambda w, x: jq.lift(loss)(jq.quantize(w, scheme), x)
    assert_close(jax.grad(wrap(from_floats), (0, 1))(STACK, X), expected)


@pytest.mark.parametrize("scheme", [jq.Scheme(), jq.Scheme(reduce_axis=0, group_size=2)], ids=str)
def test_scan_over_an_axis_that_shares_scales(scheme):
    q, fn = jq.quantize(STACK, scheme), MODELS["scan"]
    assert_close(jq.lift(fn, strict=True)(q, X), fn(q.dequantize(), X))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda w: lax.fori_loop(0, 2, lambda _, w: w @ w, w), "the loop changes it"),
        (lambda w: lax.cond(X[0, 0] > 0, lambda: w.T, lambda: w * 2), "a branch returns it"),
    ],
)
def test_what_control_flow_dequantizes_is_reported(fn, reason):
    q = jq.quantize(STACK[0])
    assert_close(jq.lift(fn)(q), fn(q.dequantize()))
    assert reason in str(jq.explain(fn, q))


def swapping(w, x):
    """The second weight is computed on, and takes the first's place on the next step."""
    step = lambda _, state: (layer(state[0], state[1]), state[2], 2 * state[1])
    return lax.fori_loop(0, 4, step, (x, w[0], w[1]))[0]


@pytest.mark.parametrize(
    "fn",
    [
        swapping,
        lambda w, x: lax.fori_loop(0, 3, lambda _, s: (layer(*s), s[1].T), (x, w[0]))[0],
        lambda w, x: jax.vmap(while_fetching, (None, 0, 0))(w, x, jnp.array([0, 2, 1, 2])),
    ],
    ids=["swapped", "transposed", "batched test"],
)
def test_a_carry_that_cannot_keep_its_form_is_float(fn):
    q = jq.quantize(STACK, jq.Scheme(reduce_axis=1))
    assert_close(jax.jit(jq.lift(fn))(q, X), fn(q.dequantize(), X))
    assert "the loop changes it" in str(jq.explain(fn, q, X))


def rolled(w, x):
    step = lambda state, following: ((layer(*state), following), None)
    return lax.scan(step, (x, w[0]), jnp.roll(w, -1, 0))[0][0]


def rejoined(w, x):
    return MODELS["scan"](jnp.concat([w[2][None], w[:2]]), x)


@pytest.mark.parametrize("fn", [fetched_early, rolled, rejoined])
@pytest.mark.parametrize(("recipe", "size"), [("w4", 16), ("nf4", 32)])
def test_a_weight_of_one_group_stays_quantized(fn, recipe, size):
    x = uneven(4, size)
    q = jq.quantize_params(fn, uneven(3, size, size) / 8, x, recipe=recipe)
    assert q.scheme.group_size >= size
    assert_close(jax.jit(jq.lift(fn, strict=True))(q, x), fn(q.dequantize(), x))


@pytest.mark.parametrize("recipe", ["w8", "w8a8-static"])
def test_a_carry_that_starts_shared_can_differ_between_rows(recipe):
    def row(w, x, first):
        step = lambda i, state: (layer(*state), w[(first + i) % 3])
        return lax.fori_loop(0, 3, step, (x, w[0]))[0]

    def unrolled(w, x, first):
        return layer(layer(layer(x, w[0]), w[first % 3]), w[(first + 1) % 3])

    def result(each):
        fn = lambda w, x: jax.vmap(each, (None, 0, 0))(w, x, jnp.arange(4))
        data = [(X,)] if "static" in recipe else None
        q = jq.quantize_params(fn, STACK, X, recipe=recipe, data=data)
        return jq.lift(fn, strict=True)(q, X)

    assert_close(result(row), result(unrolled))


def guarded(w, x):
    step = lambda i, state: (layer(*state), jnp.where(i < 2, w[i + 1], state[1]))
    return lax.fori_loop(0, 3, step, (x, w[0]))[0]


@pytest.mark.parametrize(
    "fn", [guarded, lambda w, x: jax.vmap(while_fetching, (None, 0, 0))(w, x, jnp.arange(4) % 3)]
)
def test_a_weight_that_a_loop_cannot_carry_is_left_float_with_advice(fn):
    with pytest.warns(UserWarning, match=r"`params` .*a loop's carry.*w\[\(i \+ 1\) % len\(w\)\]"):
        kept = jq.quantize_params(fn, uneven(3, 64, 64), uneven(4, 64))
    assert not isinstance(kept, jq.QArray)


@pytest.mark.parametrize(
    "prepare",
    [jnp.exp, lambda b: b[jnp.array([2, 0, 1])], jax.nn.relu, lambda b: b + jnp.ones((3, 8))],
    ids=["arithmetic", "lookup", "custom derivative", "constant"],
)
def test_a_scan_takes_parameters_that_were_computed_on(prepare):
    step = lambda x, part: (layer(x, part[0]) + part[1][None], None)
    fn = lambda p, x: lax.scan(step, x, (p["w"], prepare(p["bias"])))[0]
    q = jq.quantize_params(fn, {"w": STACK, "bias": uneven(3, 8)}, X)
    assert [isinstance(q[name], jq.QArray) for name in ("w", "bias")] == [True, False]
    assert_close(jq.lift(fn, strict=True)(q, X), fn(jq.dequantize(q), X))


def test_a_scanned_weight_that_was_computed_on_is_reported():
    fn = lambda p, x: MODELS["scan"](2 * p["w"], x)
    with pytest.warns(UserWarning, match=r"'w' \(by mul"):
        jq.quantize_params(fn, {"w": uneven(3, 64, 64)}, uneven(4, 64))


def test_a_use_inside_one_of_jaxs_functions_has_the_line_of_its_call():
    uses = jq.explain(rolled, jq.quantize(STACK, jq.Scheme(reduce_axis=1)), X)
    lines = {use.location for use in uses if use.primitive == "concatenate"}
    assert len(lines) == 1 and lines.pop().endswith("(rolled)")


def test_a_carried_weight_is_tuned_and_reported_as_a_scanned_one():
    data = [(uneven(64, 8),)]
    rule = jq.Rule("*", "w8a8-static", method="gptq")
    early, plain = (
        jq.quantize_params(fn, STACK, X, recipe=rule, data=data)
        for fn in (fetched_early, MODELS["scan"])
    )
    assert_close(jax.tree.leaves(early), jax.tree.leaves(plain))
    assert_close(jq.lift(fetched_early, strict=True)(early, X), jq.lift(MODELS["scan"])(plain, X))
    assert [use.primitive for use in jq.explain(fetched_early, early, X)].count("dot_general") == 2
