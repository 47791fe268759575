import json

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from flax import nnx
from matplotlib import pyplot
from oracles import uneven

import jaxquant as jq

PARAMS = {"table": uneven(30, 32), "quiet": uneven(32, 32), "<loud>": uneven(32, 32, seed=1)}
DATA = [(jnp.arange(20),), (jnp.arange(25, 30),)]
ALL = jnp.concatenate([ids for (ids,) in DATA])


def features(p, ids):
    x = p["table"][ids]
    return jnp.tanh((x @ p["quiet"] / 20 + x @ p["<loud>"]) / 4)


def model(p, ids):
    return features(p, ids) @ p["table"].T


@pytest.fixture(scope="module")
def qparams():
    return jq.quantize_params(model, PARAMS, ALL, recipe="w4")


@pytest.fixture(scope="module")
def report(qparams):
    return jq.compare(model, PARAMS, qparams, iter(DATA))


def kl(weights):
    p, q = (np.exp(np.asarray(model(jq.dequantize(w), ALL), np.float64)) for w in (PARAMS, weights))
    p, q = p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
    return (p * np.log(p / q)).sum(1).mean(), (p.argmax(1) == q.argmax(1)).mean()


def test_a_language_model_gets_kl_and_its_layers_come_worst_first(qparams, report):
    assert report.metric == "kl" and report.error == report.kl
    assert (report.kl, report.top1_agreement) == pytest.approx(kl(qparams), rel=1e-3)
    assert report.nbytes == sum(leaf.nbytes for leaf in jax.tree.leaves(qparams))
    assert [layer.name for layer in report.layers] == ["<loud>", "table", "quiet"]
    for layer in report.layers:
        q, w = qparams[layer.name], PARAMS[layer.name]
        assert layer.effect == pytest.approx(kl(PARAMS | {layer.name: q})[0], rel=1e-2)
        assert layer.weight_error == pytest.approx(np.linalg.norm(q - w) / np.linalg.norm(w), 1e-4)
        assert layer.nbytes == q.nbytes and layer.scheme.startswith(q.scheme.dtype)


def test_other_outputs_get_signal_to_noise(qparams):
    report = jq.compare(features, PARAMS, qparams, DATA)
    expected, actual = (np.asarray(features(jq.dequantize(w), ALL)) for w in (PARAMS, qparams))
    ratio = ((actual - expected) ** 2).sum() / (expected**2).sum()
    assert (report.metric, report.kl, report.top1_agreement) == ("snr", None, None)
    assert (report.error, report.snr_db) == pytest.approx((ratio, -10 * np.log10(ratio)), 1e-3)


def test_a_similarity_also_ranks_the_worst_first(qparams):
    cosine = lambda a, b: (a * b).sum() / jnp.linalg.norm(a) / jnp.linalg.norm(b)
    report = jq.compare(features, PARAMS, qparams, DATA[:1], metric=cosine)
    expected = cosine(*(features(jq.dequantize(w), *DATA[0]) for w in (PARAMS, qparams)))
    assert report.error == pytest.approx(expected) and report.layers[0].name == "<loud>"


def test_masked_logits_and_other_outputs_do_not_disturb_kl(qparams, report):
    def masked(p, ids, *, fill):
        logits = model(p, ids)
        return {
            "aux": features(p, ids),
            "logits": jnp.pad(logits, ((0, 0), (0, 2)), constant_values=fill),
        }

    only = lambda p, ids, **kwargs: masked(p, ids, **kwargs)["logits"]
    for fill in (-np.inf, -1e4):
        found = jq.compare(only, PARAMS, qparams, DATA, kwargs={"fill": fill}, metric="kl")
        assert (found.kl, found.snr_db) == pytest.approx((report.kl, report.snr_db), 1e-3)
    both = lambda p, ids: (features(p, ids), jax.nn.log_softmax(model(p, ids)))
    assert jq.compare(both, PARAMS, qparams, DATA).error == pytest.approx(report.kl, 1e-3)


def test_probabilities_give_the_kl_of_their_logits(qparams, report):
    softmax = lambda p, ids: jax.nn.softmax(model(p, ids))
    assert jq.compare(softmax, PARAMS, qparams, DATA, metric="kl").kl == pytest.approx(
        report.kl, 1e-3
    )


def test_nnx_modules_can_stand_for_the_parameters(standard_promotion):
    layer, x = nnx.Linear(32, 8, rngs=nnx.Rngs(0)), uneven(9, 32)
    quantized = jq.nnx.quantize(layer, x, recipe="w4a8")
    report = jq.compare(lambda module, x: module(x), layer, quantized, [(x,)])
    assert report.error == pytest.approx(
        float(((quantized(x) - layer(x)) ** 2).sum() / (layer(x) ** 2).sum()), 1e-3
    )


def test_clipped_weights_and_inputs_are_counted():
    layer, w, x = lambda w, x: x @ w, uneven(50, 20), uneven(40, 50)
    weight = jq.Scheme(calibration=jq.Percentile(90))
    rule = jq.Rule("*", weight=weight, activation=jq.Scheme(symmetric=False))
    q = jq.quantize_params(layer, w, x, recipe=rule, data=[(x / 4,)])
    report = jq.compare(layer, w, q, [(x,)])
    assert report.layers[0].clipped == pytest.approx(0.1, abs=0.003)
    outside = ((x < x.min() / 4) | (x > x.max() / 4)).mean()
    assert report.layers[0].inputs_clipped == pytest.approx(outside)
    assert report.layers[0].effect == report.error and "inputs clipped" in str(report)
    assert "as logits, KL" in str(report)


def test_it_prints_renders_converts_and_plots(report):
    lines = str(report).splitlines()
    assert "KL" in lines[1] and lines[4].startswith("<loud>  int4 affine per 16")
    assert report._repr_html_().count("<tr>") == 4 and "&lt;loud&gt;" in report._repr_html_()
    data = json.loads(json.dumps(report.to_dict()))
    assert data == report.to_dict() and data["layers"][0]["effect"] == report.layers[0].effect
    matplotlib.use("agg")
    figure = report.plot()
    figure.canvas.draw()
    bars = sorted(figure.axes[0].patches, key=lambda bar: bar.get_y())
    assert [bar.get_width() for bar in bars] == [layer.effect for layer in report.layers]
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: jq.compare(model, q, PARAMS, DATA), "holds no QArray"),
        (lambda q: jq.compare(model, PARAMS, q | {"more": q["quiet"]}, DATA), "shape of 'more'"),
        (lambda q: jq.compare(model, PARAMS, q, ALL), "iterable of batches"),
        (lambda q: jq.compare(model, PARAMS, q, DATA, metric="mse"), "'mse' is not a metric"),
        (lambda q: jq.compare(model, PARAMS, q, DATA, metric=jnp.subtract), "one number"),
        (lambda q: jq.compare(lambda *a: jnp.log(model(*a)), PARAMS, q, DATA), "NaN on batch 0"),
        (lambda q: jq.compare(lambda *a: model(*a).argmax(), PARAMS, q, DATA), "no float"),
    ],
)
def test_mistakes_name_the_cause_and_the_fix(qparams, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(qparams)


def test_a_batch_without_its_list_is_an_error_about_data():
    w, x = uneven(4, 4), uneven(2, 4)
    with pytest.raises(TypeError, match=r"batch of 1 items.*'y'.*such as \[\(x, y\)\]"):
        jq.compare(lambda w, x, y: x @ w + y, w, jq.quantize(w), (x, x))
