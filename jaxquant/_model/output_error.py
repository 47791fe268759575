"""How far a model's output moves when some of its weights are replaced."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._array.checks import is_float
from jaxquant._array.meshes import summed
from jaxquant._array.qarray import dequantize
from jaxquant._lift.interpreter import Interpreter
from jaxquant._model.logits import score_outputs
from jaxquant._model.plan import vocabulary_sizes
from jaxquant._model.progress import with_progress
from jaxquant._model.running import Batch, Model
from jaxquant._model.tracing import Trace

Metric = Callable[[Any, Any], Any] | str | None
# Trials run on the first batches: as many as keep one run within these limits, and at least one.
_SAMPLE_FLOPS, _SAMPLE_BYTES, _SAMPLE_BATCHES = 2e11, 1 << 28, 16


@dataclasses.dataclass(frozen=True)
class Score:
    # By the chosen metric: mean KL, noise power over signal power, or the user's own.
    error: float
    snr_db: float | None
    kl: float | None
    top1: float | None


class Judge:
    """Scores a model with other weights against the float one."""

    def __init__(self, model: Model, batches: Sequence[Batch], metric: Metric) -> None:
        if not (callable(metric) or metric in (None, "kl", "snr")):
            raise ValueError(
                f"metric={metric!r} is not a metric. Use 'kl', 'snr', or a function "
                "(float_output, quantized_output) -> error."
            )
        model.check_takes(batches[0])
        self.trace = Trace(model.fn, model.params, batches[0], model.kwargs)
        self._batches, self._user_metric = batches, metric if callable(metric) else None
        run = model.compiled(lambda run, weights, _: dequantize(run(Interpreter(), weights)))
        # With every parameter given, floats in place of any of them need no new compilation.
        self._run = lambda batch, weights: _whole(run(batch, {**self.trace.params, **weights}))
        self._logits, is_vocabulary = _find_logits(self.trace, metric == "kl")
        self.has_floats = any(map(_has_floats, self.trace.jaxpr.out_avals))
        self.metric = "custom" if callable(metric) else metric or ("kl" if is_vocabulary else "snr")
        self._checked = False
        if metric == "snr":
            self._logits = None

    def check_measurable(self) -> None:
        """Makes it an error, now or later, if the float model gives nothing to measure against."""
        self._checked = True
        if not (self.has_floats or self._user_metric):
            raise ValueError(
                "The model returns no float array, so its error cannot be measured. Return the "
                "logits or features, or pass metric=(float_output, quantized_output) -> error."
            )

    @functools.cached_property
    def sample(self) -> list[Any]:
        """The float outputs for the first batches."""
        first = self._run(self._batches[0], {})
        size = sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(first))
        count = min(_SAMPLE_FLOPS / (self.trace.flops() + 1), _SAMPLE_BYTES / (size + 1))
        rest = self._batches[1 : min(int(count), _SAMPLE_BATCHES)]
        return [first, *(self._run(batch, {}) for batch in rest)]

    def on_sample(self, weights: Mapping[str, Any]) -> Score:
        return self._score([self._sums(i, weights) for i in range(len(self.sample))])

    def on_all(self, weights: Mapping[str, Any], title: str = "Scoring") -> Score:
        indices = with_progress(range(len(self._batches)), title, "batches")
        return self._score([self._sums(i, weights) for i in indices])

    def _sums(self, index: int, weights: Mapping[str, Any]) -> dict[str, float]:
        batch = self._batches[index]
        expected = self.sample[index] if index < len(self.sample) else self._run(batch, {})
        actual = self._run(batch, weights)
        arrays = lambda out: [x for x in jax.tree.leaves(out) if _has_floats(x)]
        sums = _sums(arrays(expected), arrays(actual), self._logits, self.metric == "kl")
        if sums["nan"] and self._checked and self._user_metric is None:
            raise ValueError(
                f"The float model's output holds NaN on batch {index} of data. Remove or repair "
                "that batch."
            )
        if self._user_metric is not None:
            value = self._user_metric(expected, actual)
            if value is None or np.ndim(value):
                raise TypeError(f"metric must return one number, but it returned {value!r:.80}.")
            sums["custom"] = value
        return {name: float(value) for name, value in sums.items()}

    def _score(self, batches: list[dict[str, float]]) -> Score:
        total = {name: math.fsum(sums[name] for sums in batches) for name in batches[0]}
        with np.errstate(divide="ignore", invalid="ignore"):
            noise = float(np.divide(total["noise"], total["signal"])) if total["noise"] else 0.0
            snr_db = float(-10 * np.log10(noise)) if self.has_floats else None
        kl, top1 = (
            total[k] / max(total["rows"], 1) if k in total else None for k in ("kl", "same")
        )
        error = {"snr": noise, "kl": kl, "custom": total.get("custom", 0) / len(batches)}
        return Score(error[self.metric] or 0.0, snr_db, kl, top1)


def _whole(out: Any) -> Any:
    return jax.tree.map(lambda x: summed(x) if isinstance(x, jax.Array) else x, out)


def _has_floats(x: Any) -> bool:
    return is_float(getattr(x, "dtype", None))


def _find_logits(trace: Trace, required: bool) -> tuple[int | None, bool]:
    """The place among the float outputs of what could be logits, and whether they surely are."""
    outputs = zip(trace.jaxpr.out_avals, score_outputs(trace.jaxpr, len(trace.params)), strict=True)
    floats = [(x.shape[-1] if x.shape else 0, scores) for x, scores in outputs if _has_floats(x)]
    words = vocabulary_sizes(trace.survey)
    ranks = [(scores and n in words, scores, -i) for i, (n, scores) in enumerate(floats) if n > 1]
    if required and not ranks:
        raise ValueError(
            "metric='kl' needs logits or probabilities: a float output with several classes along "
            "its last axis. Use metric='snr'."
        )
    sure, likely, place = max(ranks, default=(False, False, 0))
    return -place if likely or required else None, sure


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sums(
    expected: list[Any], actual: list[Any], logits: int | None, alone: bool
) -> dict[str, Any]:
    """`alone` says that only the logits count, and only up to a shift of each row."""
    pairs = [(e.astype("f4"), a.astype("f4")) for e, a in zip(expected, actual, strict=True)]
    sums: dict[str, Any] = {}
    if logits is not None:
        first = pairs[logits][0]
        is_softmax = (first >= 0).all() & (jnp.abs(first.sum(-1) - 1) < 0.02).all()
        as_logits = lambda x: jnp.where(is_softmax, jnp.log(jnp.maximum(x, 1e-37)), x)
        p, q = (jax.nn.log_softmax(as_logits(x)) for x in pairs[logits])
        # Each term of this form is positive, so a tiny divergence is not lost to rounding.
        gap = jnp.minimum(q - p, 30)
        terms = jnp.where(q - p < 30, jnp.exp(p) * (jnp.expm1(gap) - gap), jnp.exp(q))
        sums["kl"] = (
            jnp.where((p == q) | jnp.isneginf(q) & (jnp.exp(p) == 0), 0, terms).sum(-1).sum()
        )
        sums["same"], sums["rows"] = (p.argmax(-1) == q.argmax(-1)).sum(), p.size // p.shape[-1]
        if alone:
            live = p > -1000  # Anything lower is a mask.
            centred = lambda x: jnp.where(live, x - jnp.mean(x, -1, keepdims=True, where=live), 0)
            pairs = [(centred(p), centred(q))]
    # Masks such as -inf and -1e30 are no signal, and no noise where both outputs have them.
    squares = lambda x, keep: jnp.where(keep, x * x, 0).sum()
    sums["signal"] = sum(squares(e, (e > -1e8) & (e < jnp.inf)) for e, _ in pairs)
    sums["noise"] = sum(squares(a - e, a != e) for e, a in pairs)
    sums["nan"] = sum(jnp.isnan(x).any().astype(jnp.int32) for x in expected)
    return sums
