"""Reports the weights that do not get what the recipe asks for."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxquant._array.checks import is_float
from jaxquant._array.qarray import is_qarray
from jaxquant._lift.values import quoted
from jaxquant._model.caller import warn
from jaxquant._model.recipe import Recipe, Rule, first_match, matches
from jaxquant._model.usage import CARRY, Survey

# Smaller arrays are not worth a warning. A constant table must be far larger, because rotary
# position tables are looked up like weights.
_LARGE, _LARGE_CONSTANT, _LARGE_CONSTANT_TABLE = 4096, 64, 1 << 20
# For a checkpoint that does not fit a template of its own recipe.
ONCE_FLOAT = (
    "Before 0.4.11, a weight that went through all_gather, ppermute, optimization_barrier or a "
    "loop's carry stayed float; Rule(pattern, None) keeps it so."
)


def report_float_weights(
    params: dict[str, Any], found: Survey, recipe: Recipe, weights: set[str], any_chosen: bool
) -> None:
    """`weights` are the paths that the trace uses as weights."""
    if any_chosen:
        notes = [
            f"The rule {rule.pattern!r} quantizes nothing: no array that it matches is the weight "
            "of a dot, a convolution or a lookup."
            for rule in recipe.rules
            if _quantizes(rule) and not any(matches(rule.pattern, name) for name in weights)
        ]
    else:
        notes = [f"Nothing was quantized: {_why_nothing(params, recipe, weights)}."]
    large = {
        index: quoted(name)
        for index, (name, x) in enumerate(params.items())
        if name not in weights and not is_qarray(x) and is_float(x.dtype)
        if x.ndim >= 2 and x.size >= _LARGE and _quantizes(first_match(recipe, name))
    }
    closed_over = {
        usage.leaf: f"one of shape {found.shapes[usage.leaf]}"
        for usage in found.usages
        if usage.leaf >= len(params)
        and math.prod(found.shapes[usage.leaf])
        >= (_LARGE_CONSTANT if usage.kind in ("dot", "conv") else _LARGE_CONSTANT_TABLE)
    }
    notes += [
        f"The rule {rule.pattern!r} never applies, because earlier rules match first. Move it up."
        for rule in recipe.rules
        if rule.pattern != "*" and all(first_match(recipe, name) != rule for name in params)
    ]
    sizes = [x.size for x in params.values()]
    findings = {
        "The function closes over weights, which stay float: {}. Pass them in params.": list(
            closed_over.values()
        ),
        "The trace never reached these large parameters, which stay float: {}. Trace a function "
        "that uses them, or match them with Rule(pattern, None).": [
            name for index, name in large.items() if index not in found.reached
        ],
        "These parameters are computed on before their dot, so they stay float: {}. Do that once "
        "beforehand, or match them with Rule(pattern, None).": [
            f"{name} (by {found.computed[i]})" for i, name in large.items() if i in found.computed
        ],
        "These large parameters are not used as the weight of a dot, a convolution or a lookup, "
        "so they stay float: {}. Match them with Rule(pattern, None) if that is intended.": [
            f"{name} (used by {found.reached[i]})"
            for i, name in large.items()
            if i in found.reached and i not in found.computed and sizes[i] >= sum(sizes) / 10
        ],
    }
    notes += [sentence.format(listed(items)) for sentence, items in findings.items() if items]
    if any(found.reached.get(index) == CARRY for index in large):
        notes.append(
            "A loop carries a quantized weight only if every step puts a like part of it there: "
            "write w[(i + 1) % len(w)] in place of a cond or a where, and give vmap one trip count."
        )
    if notes:
        warn(" ".join(notes))


def idle_weights(ran: Mapping[str, Any], when: str, optional: Collection[str]) -> set[str]:
    """The weights that must stay float for want of a range. Any but an `optional` one is an error.

    `ran` says, for each layer of each static weight, whether its input was measured.
    """
    layers = lambda mask: f" (layers {np.flatnonzero(~np.asarray(mask)).tolist()})"
    idle = {n: quoted(n) + layers(m) * (m.size > 1) for n, m in ran.items() if not m.all()}
    advice = (
        "Add data that reaches them, or give them a rule without static ranges, such as 'w8a8'. "
        "No data reaches a weight that is dequantized before its product, as when it is "
        "concatenated along the summed axis; jq.explain shows such uses."
    )
    if needed := [text for name, text in idle.items() if name not in optional]:
        raise ValueError(
            f"These weights never ran {when}, so their inputs have no range: {listed(needed)}. "
            + advice
        )
    if idle:
        floats = listed(list(idle.values()))
        warn(f"These weights never ran {when}, so they stay float: {floats}. {advice}")
    return set(idle)


def listed(items: list[str]) -> str:
    return ", ".join(items[:8]) + (f" and {len(items) - 8} more" * (len(items) > 8))


def _quantizes(rule: Rule | None) -> bool:
    return rule is not None and (rule.preset or rule.weight) is not None


def _why_nothing(params: dict[str, Any], recipe: Recipe, weights: set[str]) -> str:
    if any(map(is_qarray, params.values())):
        return "the weights are QArrays already. Start from the float parameters"
    if skipped := sorted(quoted(name) for name in weights if _quantizes(first_match(recipe, name))):
        return (
            "a preset skips biases, and weights that would need a scale for each element: "
            f"{listed(skipped)}. To quantize them anyway, use Rule(pattern, weight=Scheme())"
        )
    if weights:
        return "the recipe keeps every weight float. Add a rule such as Rule('*', 'w8')"
    return (
        "no array among the parameters goes straight to a dot, a convolution or a lookup. Check "
        "that the model is not quantized already, reads its weights from them, and does not "
        "compute on them first"
    )
