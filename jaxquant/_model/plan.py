"""Decides, from a recipe and a trace of the model, how each parameter is quantized."""

import collections
import dataclasses
import math
from typing import Any

import jax

from jaxquant._array.qarray import is_qarray
from jaxquant._array.scheme import Scheme, scale_shape
from jaxquant._model.recipe import PRESETS, STATIC, Recipe, Rule, check_matches, first_match
from jaxquant._model.reporting import report_float_weights
from jaxquant._model.tracing import Trace
from jaxquant._model.usage import Survey, Usage, survey
from jaxquant._ops.bilinear import resolved


@dataclasses.dataclass(frozen=True)
class Choice:
    weight: Scheme
    activation: Scheme | None
    # Whether the activation's range is measured beforehand.
    static: bool
    # For each axis: "s" if layers are stacked along it, "c" if it is contracted, or "f" if free.
    roles: str

    def range_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """One entry for each layer."""
        return tuple(n if role == "s" else 1 for n, role in zip(shape, self.roles, strict=True))


def plan(trace: Trace, recipe: Recipe, *, measured: bool, whole: bool = True) -> dict[str, Choice]:
    """A choice for each parameter to quantize, by path.

    `measured` says that ranges will be, and `whole` that the trace should reach every weight.
    """
    params = trace.params
    for rule in recipe.rules:
        if rule.pattern != "*":
            check_matches(rule.pattern, list(params))
    found = survey(trace.jaxpr, len(params))

    # One array at two paths is a tied weight, so its uses are pooled.
    leaves = list(params.values())
    keys = [i if isinstance(x, jax.ShapeDtypeStruct) else id(x) for i, x in enumerate(leaves)]
    pooled: dict[int, list[Usage]] = collections.defaultdict(list)
    for usage in found.usages:
        if usage.leaf < len(leaves):
            pooled[keys[usage.leaf]].append(usage)
    weights = {
        name: pooled[key]
        for name, key in zip(params, keys, strict=True)
        if any(usage.kind != "row" for usage in pooled[key]) and not is_qarray(params[name])
    }

    choices = {}
    for name, uses in weights.items():
        rule_ = first_match(recipe, name)
        if rule_ and (choice := _choose(rule_, name, params[name], uses, found, measured)):
            choices[name] = choice
    if whole:
        report_float_weights(params, found, recipe, set(weights), bool(choices))
    return choices


def _choose(
    rule: Rule, name: str, leaf: Any, uses: list[Usage], found: Survey, measured: bool
) -> Choice | None:
    weight, activation = PRESETS[rule.preset] if rule.preset else (rule.weight, rule.activation)
    if weight is None:
        return None
    products = [usage for usage in uses if usage.kind in ("dot", "conv")]
    main = (products or uses)[0]
    axes = range(leaf.ndim)
    inner = [axis for axis in axes if axis not in main.stacked]
    shared = sorted(main.contracted)
    if rule.preset and not products and _is_expert_bias(main, found):
        return None
    if rule.preset and products and _is_output_head(main, uses, found):
        # A head's input has a few channels hundreds of times larger than the rest. One scale per
        # row of that input would round the rest away, and a scale per word would give the large
        # channels a coarse step. So the input stays float, and the scales go by channel, with a
        # zero point because a table's channels are far from centred.
        weight = dataclasses.replace(weight, symmetric=False)
        shared, activation = [axis for axis in inner if axis not in shared], None
    if rule.preset and main.kind == "conv":
        # Filters are lopsided, and here a zero point costs no time.
        weight = dataclasses.replace(weight, symmetric=False)
    if weight.reduce_axis is None and main.stacked:
        weight = dataclasses.replace(weight, reduce_axis=tuple(inner))
    weight = resolved(weight, shared, leaf.shape)
    try:
        scales = math.prod(scale_shape(weight, leaf.shape))
    except ValueError as error:
        raise ValueError(f"The rule {rule.pattern!r} does not fit {name!r}: {error}") from None
    if rule.preset and scales >= leaf.size:
        return None  # A scale for each element would only add bytes.
    activation = activation if products else None
    per_tensor = activation is not None and activation.reduce_axis is None
    roles = "".join("c" if a in main.contracted else "f" if a in inner else "s" for a in axes)
    return Choice(weight, activation, per_tensor and (measured or rule.preset == STATIC), roles)


def _is_expert_bias(usage: Usage, found: Survey) -> bool:
    """Whether a table has a row for each matrix of a stack, as long as one of its sides."""
    table = found.shapes[usage.leaf]
    stacks = [found.shapes[other.leaf] for other in found.usages if other.stacked]
    return any(stack[:-2] == table[:-1] and table[-1] in stack[-2:] for stack in stacks)


def _is_output_head(usage: Usage, uses: list[Usage], found: Survey) -> bool:
    """Whether a dot scores a vocabulary: with the table itself, or last, with one output a word."""
    if usage.kind != "dot":
        return False
    if any(other.kind in ("lookup", "row") for other in uses):
        return True
    entries = lambda u: math.prod(
        size for axis, size in enumerate(found.shapes[u.leaf]) if axis not in u.contracted
    )
    last = [other for other in found.usages if other.kind == "dot"][-1]
    tables = [entries(other) for other in found.usages if other.kind == "lookup"]
    return last in uses and entries(usage) in tables
