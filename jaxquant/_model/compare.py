"""compare: what quantization cost a model, and which layers it comes from."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._array import codes
from jaxquant._array.meshes import summed
from jaxquant._array.qarray import QArray, has_channel_scales, is_qarray, rebuild, split_channel
from jaxquant._lift.values import quoted
from jaxquant._model.observing import count_clipped
from jaxquant._model.output_error import Judge, Metric
from jaxquant._model.plan import tied_names
from jaxquant._model.progress import with_progress
from jaxquant._model.report import LayerReport, Report, described
from jaxquant._model.reporting import listed
from jaxquant._model.running import Batch, Model, batches, check_data
from jaxquant._model.tracing import named_arrays, total_bytes


def compare(
    fn: Callable[..., Any],
    params: Any,
    qparams: Any,
    data: Iterable[Any],
    *,
    kwargs: Mapping[str, Any] | None = None,
    metric: Metric = None,
) -> Report:
    """Measures the error of a quantized model, and the share of it that each layer causes.

    The result prints as a table, worst layer first, and renders in a notebook. It also has
    `to_dict()` and `plot()`.

    Args:
        fn: The model's function, not lifted.
        params: The float parameters.
        qparams: The same tree with QArrays, as from `quantize_params`.
        data: Tuples of arguments for `fn`. Use other data than calibration saw.
        kwargs: Keyword arguments for `fn`.
        metric: What layers are ranked by: "kl" for logits, "snr" for noise over signal, or a
            function `(float_output, quantized_output) -> number`. By default it is "kl" for a
            language model and "snr" otherwise.

    Examples:
        >>> layer, w = lambda w, x: jnp.tanh(x @ w), jnp.linspace(-1, 1, 64).reshape(8, 8)
        >>> data = [(jnp.eye(8),)]
        >>> jq.compare(layer, w, jq.quantize_params(layer, w, *data[0]), data).snr_db > 40
        True
    """
    check_data(data)
    data, model = list(batches(data)), Model(fn, params, kwargs or {})
    judge = Judge(model, data, metric)
    judge.check_measurable()
    floats, weights = judge.trace.params, named_arrays(qparams)
    _check_alike(floats, weights)
    whole, perfect = judge.on_all(weights), judge.on_sample({}).error
    quantized = {name: q for name, q in weights.items() if is_qarray(q)}
    inputs_clipped = _inputs_clipped(model, weights, data)

    layers = []
    for names in with_progress(tied_names(quantized), "Comparing", "layers"):
        q = weights[names[0]]
        # As floats, one compiled function serves every layer.
        alone = q if q._meta.activation else q.dequantize()
        effect = judge.on_sample(dict.fromkeys(names, alone)).error
        w = summed(floats[names[0]])
        errors = weight_error(q, w), _clipped(q, w)
        row = " = ".join(names), _described(q), q.nbytes, float(errors[0]), float(errors[1])
        layers.append(LayerReport(*row, inputs_clipped.get(names[0]), effect))
    # By distance from the float model's own score, so that a similarity ranks rightly too.
    harm = lambda layer: math.inf if math.isnan(layer.effect) else abs(layer.effect - perfect)
    return Report(
        judge.metric,
        whole.error,
        whole.snr_db,
        whole.kl,
        whole.top1,
        total_bytes(weights),
        total_bytes(floats),
        len(data),
        len(judge.sample),
        tuple(sorted(layers, key=harm, reverse=True)),
    )


def _check_alike(floats: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    if not any(map(is_qarray, weights.values())):
        raise ValueError(
            "qparams holds no QArray. Call compare(fn, params, qparams, data), with the float "
            "parameters first and then the result of jq.quantize_params."
        )
    shapes = [{(name, x.shape) for name, x in tree.items()} for tree in (floats, weights)]
    if differing := sorted({quoted(name) for name, _ in shapes[0] ^ shapes[1]}):
        raise ValueError(
            f"params and qparams differ in the presence or shape of {listed(differing)}. Pass the "
            "parameters that qparams was made from, and merge an NNX module's adapters first."
        )


@jax.jit
def weight_error(q: QArray, w: Any) -> jax.Array:
    """The norm of the error over that of the weight, leaving out infinities."""
    w = jnp.asarray(w, jnp.float32)
    finite = jnp.isfinite(w)
    unit = jnp.maximum(jnp.abs(w).max(where=finite, initial=0), 1e-30)
    squares = lambda x: jnp.where(finite, (x / unit) ** 2, 0).sum()
    error = squares(rebuild(q, dtype=w.dtype).dequantize() - w)
    return jnp.sqrt(jnp.where(error == 0, 0, error / squares(w)))


@jax.jit
def _clipped(q: QArray, w: Any) -> jax.Array:
    w = jnp.asarray(w, jnp.float32)
    if has_channel_scales(q):
        w /= split_channel(q)[1]
    inside = codes.slopes(w, q.scale, q.zero_point, None, q.scheme)[0]
    return (~inside & (w != 0)).sum(dtype=jnp.float32) / max(w.size, 1)


def _inputs_clipped(
    model: Model, weights: Mapping[str, Any], data: list[Batch]
) -> dict[str, float]:
    if not any(is_qarray(q) and q._meta.static for q in weights.values()):
        return {}
    count = model.compiled(lambda run, weights, _: count_clipped(run, weights))
    totals = jax.tree.map(lambda *counts: sum(counts), *(count(batch, weights) for batch in data))
    return {name: float(clipped / seen) for name, (clipped, seen) in totals.items() if seen}


def _described(q: QArray) -> str:
    parts, activation = [described(q.scheme)], q._meta.activation
    parts += ["scaled channels"] * has_channel_scales(q)
    if activation is not None:
        parts.append(f"{'static ' * q._meta.static}{activation.dtype} inputs")
    return ", ".join(parts)
