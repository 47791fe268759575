"""Decides, from a recipe and a trace of the model, how each parameter is quantized."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxquant._array.qarray import is_qarray
from jaxquant._array.scheme import Scheme, format_of, scale_shape
from jaxquant._lift.values import quoted
from jaxquant._model.matrices import Matrices
from jaxquant._model.recipe import PRESETS, STATIC, Recipe, Rule, check_matches, first_match
from jaxquant._model.reporting import report_float_weights
from jaxquant._model.tracing import Trace
from jaxquant._model.usage import Survey, Usage
from jaxquant._ops.bilinear import resolved


@dataclasses.dataclass(frozen=True)
class Choice:
    weight: Scheme
    activation: Scheme | None
    # Whether the activation's range is measured beforehand.
    static: bool
    # As in Matrices.
    roles: str
    # How data improves the weight: one of METHODS.
    method: str = "rtn"
    # The axes that can have channel scales.
    channels: tuple[int, ...] = ()
    # Whether it is also looked up, or summed along other axes.
    two_uses: bool = False
    # Whether it stays float if it gets no static range, which is otherwise an error. Programs and
    # states from before 0.4.11 count on that for a weight whose every product is relayed.
    optional: bool = False

    def range_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """One entry for each layer."""
        return Matrices(shape, self.roles).shape_of("s")


def plan(trace: Trace, recipe: Recipe, *, measured: bool, whole: bool = True) -> dict[str, Choice]:
    """A choice for each parameter to quantize, by path.

    `measured` says that ranges will be, and `whole` that the trace should reach every weight.
    """
    params = trace.params
    for rule in recipe.rules:
        if rule.pattern != "*":
            check_matches(rule.pattern, list(params))
    found = trace.survey
    weights, choices = weight_uses(params, found), {}
    for name, uses in weights.items():
        rule_ = first_match(recipe, name)
        if rule_ and (choice := choose(rule_, name, params[name], uses, found, measured)):
            choices[name] = choice
    if whole:
        report_float_weights(params, found, recipe, set(weights), bool(choices))
    return choices


def optional_names(choices: Mapping[str, Choice]) -> set[str]:
    return {name for name, choice in choices.items() if choice.optional}


def tied_names(params: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """The paths of each array. One array at two paths is a tied weight."""
    names = collections.defaultdict(list)
    for name, x in params.items():
        names[name if isinstance(x, jax.ShapeDtypeStruct) else id(x)].append(name)
    return list(map(tuple, names.values()))


def weight_uses(params: Mapping[str, Any], found: Survey) -> dict[str, list[Usage]]:
    """The uses of each float parameter that is a weight. Those of a tied one are pooled."""
    first = {name: names[0] for names in tied_names(params) for name in names}
    paths, pooled = list(params), collections.defaultdict(list)
    for usage in found.usages:
        if usage.leaf < len(paths):
            pooled[first[paths[usage.leaf]]].append(usage)
    return {
        name: pooled[first[name]]
        for name, x in params.items()
        if any(usage.kind != "row" for usage in pooled[first[name]]) and not is_qarray(x)
    }


def choose(
    rule: Rule, name: str, leaf: Any, uses: list[Usage], found: Survey, measured: bool
) -> Choice | None:
    """What a rule does to one weight; None if that stays float."""
    weight, activation = PRESETS[rule.preset] if rule.preset else (rule.weight, rule.activation)
    if weight is None:
        return None
    products = [usage for usage in uses if usage.kind in ("dot", "conv")]
    main = (products or uses)[0]
    axes = range(leaf.ndim)
    inner = [axis for axis in axes if axis not in main.stacked]
    if rule.preset:
        if not products and _is_expert_bias(main, found):
            return None
        head = _is_output_head(main, uses, found)
        # A head's input has a few channels hundreds of times larger than the rest, and one scale
        # for each row of it would round the rest away.
        activation = None if head else activation
        weight = _safe(
            PRESETS["w8"][0] if _is_small_filter(main, found) else weight, main, head, leaf.shape
        )
        if math.prod(scale_shape(weight, leaf.shape)) >= leaf.size:
            return None  # A scale for each element would only add bytes.
    else:
        if weight.reduce_axis is None and main.stacked:
            weight = dataclasses.replace(weight, reduce_axis=tuple(inner))
        weight = resolved(weight, sorted(main.contracted), leaf.shape)
        try:
            scale_shape(weight, leaf.shape)
        except ValueError as error:
            raise ValueError(
                f"The rule {rule.pattern!r} does not fit {quoted(name)}: {error}"
            ) from None
    activation = activation if products else None
    per_tensor = activation is not None and activation.reduce_axis is None
    roles = "".join("c" if a in main.contracted else "f" if a in inner else "s" for a in axes)
    method = rule.method or ("auto" if rule.preset not in (None, STATIC) else "rtn")
    # Tuning needs a product that sums over whole axes of the weight and leaves others.
    tunable = products and leaf.size and "c" in roles and "f" in roles
    return Choice(
        weight,
        activation,
        per_tensor and (measured or rule.preset == STATIC),
        roles,
        method if tunable else "rtn",
        tuple(sorted(main.channels)) if all(u.channels == main.channels for u in products) else (),
        any((usage.kind, usage.contracted) != (main.kind, main.contracted) for usage in uses),
        all(usage.relayed for usage in products),
    )


def _safe(weight: Scheme, usage: Usage, head: bool, shape: tuple[int, ...]) -> Scheme:
    """A preset's scheme for a weight, or int8 where that would lose the model or save nothing."""
    # Filters are lopsided, and here a zero point costs no time. A table's channels are far from
    # centred too.
    int8 = dataclasses.replace(PRESETS["w8"][0], symmetric=not head and usage.kind != "conv")
    if head:  # A scale per word would give the large channels of its input a coarse step.
        words = set(range(len(shape))) - usage.stacked - usage.contracted
        return resolved(int8, sorted(words), shape)
    int8, weight = (resolved(s, sorted(usage.contracted), shape) for s in (int8, weight))
    if usage.kind not in ("dot", "conv") or weight.dtype == "int8":
        return int8
    return int8 if _bits(weight, shape) > _bits(int8, shape) else weight


def _bits(scheme: Scheme, shape: tuple[int, ...]) -> int:
    per_scale = 8 * (np.dtype(scheme.scale_dtype).itemsize + (not scheme.symmetric))
    return format_of(scheme).bits * math.prod(shape) + per_scale * math.prod(
        scale_shape(scheme, shape)
    )


def _is_small_filter(usage: Usage, found: Survey) -> bool:
    """Whether a convolution's filter and all that are no larger hold under 5% of the weights.

    These are a network's first layers, which cause most of its error at 4 bits.
    """
    if usage.kind != "conv":
        return False
    sizes = {other.leaf: math.prod(found.shapes[other.leaf]) for other in found.usages}
    filters = [
        sizes[leaf] for leaf in {other.leaf for other in found.usages if other.kind == "conv"}
    ]
    return sum(size for size in filters if size <= sizes[usage.leaf]) < sum(sizes.values()) / 20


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
    last = [other for other in found.usages if other.kind == "dot"][-1]
    return last in uses and _entries(usage, found) in vocabulary_sizes(found)


def vocabulary_sizes(found: Survey) -> set[int]:
    return {_entries(usage, found) for usage in found.usages if usage.kind == "lookup"}


def _entries(usage: Usage, found: Survey) -> int:
    shape = found.shapes[usage.leaf]
    return math.prod(size for axis, size in enumerate(shape) if axis not in usage.contracted)
