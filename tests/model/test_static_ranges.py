import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import assert_close, decoded, uneven

import jaxquant as jq
from jaxquant._model import progress

W, STACK = uneven(16, 16) / 4, uneven(3, 16, 16) / 2
DATA = [(uneven(rows, 16, seed=seed),) for seed, rows in enumerate([300, 300, 70])]
ALL = np.concatenate([x for (x,) in DATA])
AFFINE = jq.Scheme(symmetric=False)


def layer(w, x):
    return x @ w


def static(fn, params, data=DATA, recipe="w8a8-static"):
    return jq.quantize_params(fn, params, DATA[0][0], recipe=recipe, data=data)


def ranges(q):
    return np.asarray(q._extras["input_range"]).reshape(-1, 2)


def test_the_range_covers_all_batches_and_then_stays_fixed(kernel):
    q, fixed, x = static(layer, W), jq.quantize(ALL, AFFINE), 3 * uneven(2, 5, 16)
    fake = lambda x: (
        jq.fake_quantize(x, AFFINE, scale=fixed.scale.item(), zero_point=fixed.zero_point.item())
        @ q.dequantize()
    )
    lifted = lambda x: jq.lift(layer, strict=True)(q, x)
    assert_close(lifted(x), fake(x))
    assert_close(*(jax.grad(lambda x, f=f: f(x).sum())(x) for f in (lifted, fake)))
    assert np.isnan(lifted(x[0].at[1, 0].set(jnp.nan))).any(1).tolist() == [0, 1, 0, 0, 0]


@jax.custom_vjp
def custom(x, w):
    return x @ w


custom.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g))


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: lax.scan(lambda x, w: (x @ w, None), x, w)[0],
        lambda w, x: lax.scan(jax.checkpoint(lambda x, w: (jax.jit(custom)(x, w), None)), x, w)[0],
        lambda w, x: lax.while_loop(
            lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] @ w[s[0]]), (0, x)
        )[1],
        lambda w, x: lax.cond(x[0, 0] < 99, lambda: x @ w[0] @ w[1] @ w[2], lambda: x),
    ],
)
def test_stacked_layers_each_get_their_own_range(fn):
    q, x = static(fn, STACK), np.float64(ALL)
    for found, w in zip(ranges(q), decoded(q), strict=True):
        assert_close(found, np.array([x.min(), x.max()]))
        x = x @ w
    assert_close(jq.lift(fn, strict=True)(q, ALL), fn(STACK, ALL), 0.05)


def test_a_weight_that_is_used_twice_covers_both_inputs():
    q = static(lambda w, x: jnp.abs(x) @ w + (-2 * jnp.abs(x)) @ w, W)
    assert_close(ranges(q), abs(ALL).max() * np.array([[-2, 1]]))


@pytest.mark.parametrize(
    "calibration",
    [jq.Percentile(99), jq.MSE(), jq.AbsMean(), lambda x, axis: (-x.std(axis), x.std(axis))],
)
def test_a_calibrator_sees_the_batches_as_if_they_were_one(calibration):
    scheme = jq.Scheme(calibration=calibration)
    q = static(layer, W, recipe=jq.Rule("*", weight=jq.Scheme(), activation=scheme))
    assert abs(ranges(q)).max() / 127 == pytest.approx(jq.quantize(ALL, scheme).scale.item(), 0.02)


def test_batches_are_not_kept_and_long_runs_show_progress(monkeypatch, capsys):
    seen = []

    def batches():
        for seed in range(8):
            x = uneven(4, 16, seed=seed)
            seen.append(weakref.ref(x))
            assert all(ref() is None for ref in seen[:-2])
            yield (x,)

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    static(layer, W, batches())
    static(layer, W)
    assert len(seen) == 8 and "[####################] 3/3" in capsys.readouterr().err


def test_abstract_parameters_need_no_data():
    abstract = static(layer, jax.eval_shape(lambda: W), None)
    assert jax.tree.flatten(abstract) == jax.tree.flatten(
        jax.eval_shape(lambda q: q, static(layer, W))
    )


def branching(p, x):
    return lax.cond(x[0, 0] > 99, lambda: x @ p["rare"], lambda: x @ p["usual"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: static(layer, W, None), "need data"),
        (lambda: static(layer, W, iter([])), "no batches"),
        (lambda: static(layer, W, [ALL * 0]), "non-zero input"),
        (lambda: static(layer, W, ALL), "iterable of batches"),
        (lambda: static(layer, W, [(ALL, ALL)]), "Batch 0 of data has 2 items"),
        (lambda: static(lambda p, x: x @ p["w"], {"w": W}, [ALL, ALL * np.inf]), "Batch 1.*'w'"),
        (lambda: static(branching, {"rare": W, "usual": W + 1}), "never ran.*: 'rare'\\."),
        (lambda: static(lambda w, x: x @ w[1], STACK), r"never ran.*layers \[0, 2\]"),
        (
            lambda: static(lambda p, x: x @ jnp.concat(p), jnp.split(W, 2)),
            "never ran.*concatenated along the summed axis",
        ),
    ],
)
def test_bad_data_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
