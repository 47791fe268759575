"""Decides, from a recipe and a trace of the model, how each parameter is quantized."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxquant._array.checks import is_float
from jaxquant._array.qarray import is_qarray
from jaxquant._array.scheme import Scheme, scale_shape
from jaxquant._lift import compat
from jaxquant._lift.lift import substituted, trace
from jaxquant._lift.values import path_name
from jaxquant._model.recipe import PRESETS, Recipe, Rule, check_matches, matches
from jaxquant._model.usage import Survey, Usage, survey
from jaxquant._ops.bilinear import resolved

# Smaller arrays are not worth a warning. A constant table must be far larger: rotary position
# tables are looked up like weights.
_LARGE, _LARGE_CONSTANT, _LARGE_CONSTANT_TABLE = 4096, 64, 1 << 20


@dataclasses.dataclass(frozen=True)
class Choice:
    name: str
    weight: Scheme
    activation: Scheme | None


def plan(
    fn: Callable[..., Any],
    params: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    recipe: Recipe,
) -> dict[int, Choice]:
    """A choice for each leaf to quantize, by its position among params' leaves."""
    pairs = jax.tree.leaves_with_path(params, is_leaf=is_qarray)
    arrays = {i: leaf for i, (_, leaf) in enumerate(pairs) if _is_array(leaf)}
    names = {i: path_name(pairs[i][0]) for i in arrays}
    for rule in recipe.rules:
        if rule.pattern != "*":
            check_matches(rule.pattern, list(names.values()))
    found = _survey(fn, params, args, kwargs, list(arrays))
    positions = list(arrays)

    # One array at two paths is a tied weight, so its uses are pooled.
    identity = lambda i: i if isinstance(arrays[i], jax.ShapeDtypeStruct) else id(arrays[i])
    usages: dict[int, list[Usage]] = collections.defaultdict(list)
    for usage in found.usages:
        if usage.leaf < len(positions):
            usages[identity(positions[usage.leaf])].append(usage)

    choices, idle = {}, {rule for rule in recipe.rules if rule.preset or rule.weight}
    for i, leaf in arrays.items():
        uses = usages[identity(i)]
        if all(usage.kind == "row" for usage in uses) or is_qarray(leaf):
            continue
        matching = [rule for rule in recipe.rules if matches(rule.pattern, names[i])]
        idle -= set(matching)
        if matching and (schemes := _schemes(matching[0], names[i], leaf.shape, uses, found)):
            choices[i] = Choice(names[i], *schemes)

    notes = _passed_over(
        found, [names[i] for i in positions], list(arrays.values()), usages, recipe
    )
    if not choices:
        notes.insert(0, _nothing_quantized(list(arrays.values()), any(usages.values())))
    else:
        notes += [
            f"The rule {rule.pattern!r} quantizes nothing: no array that it matches is the weight "
            "of a dot, a convolution or a lookup."
            for rule in recipe.rules
            if rule in idle
        ]
    if notes:
        warnings.warn(" ".join(notes), stacklevel=3)
    return choices


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSU"
    return is_qarray(leaf) or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _survey(fn: Any, params: Any, args: Any, kwargs: Any, positions: list[int]) -> Survey:
    if not callable(fn):
        raise TypeError(
            f"The first argument must be the model's function, not a {type(fn).__name__}. "
            "Call jq.quantize_params(fn, params, *example_args)."
        )
    leaves, tree = jax.tree.flatten((params, args, dict(kwargs)), is_leaf=is_qarray)
    # The example arguments are traced too, which leaves only closed-over arrays as constants.
    traced = [i for i, leaf in enumerate(leaves) if _is_array(leaf)]

    def call(*arrays: Any) -> Any:
        replacements = dict(zip(traced, arrays, strict=True))
        params, args, kwargs = substituted(tree, leaves, replacements)
        return fn(params, *args, **kwargs)

    abstract = lambda x: compat.abstract_like(x.values, x.dtype) if is_qarray(x) else x
    return survey(trace(call, [abstract(leaves[i]) for i in traced])[0], len(positions))


def _schemes(
    rule: Rule, name: str, shape: tuple[int, ...], uses: list[Usage], found: Survey
) -> tuple[Scheme, Scheme | None] | None:
    weight, activation = PRESETS[rule.preset] if rule.preset else (rule.weight, rule.activation)
    if weight is None:
        return None
    products = [usage for usage in uses if usage.kind in ("dot", "conv")]
    main = (products or uses)[0]
    inner = [axis for axis in range(len(shape)) if axis not in main.stacked]
    contracted = sorted(main.contracted)
    if rule.preset and products and _is_output_head(main, uses, found):
        # A head's input has a few channels hundreds of times larger than the rest. One scale per
        # row of that input would round the rest away, and a scale per word would give the large
        # channels a coarse step. So the input stays float, and the scales go by channel, with a
        # zero point because a table's channels are far from centred.
        weight = dataclasses.replace(weight, symmetric=False)
        contracted, activation = [axis for axis in inner if axis not in contracted], None
    if rule.preset and main.kind == "conv":
        # Filters are lopsided, and here a zero point costs no time.
        weight = dataclasses.replace(weight, symmetric=False)
    if weight.reduce_axis is None and main.stacked:
        weight = dataclasses.replace(weight, reduce_axis=tuple(inner))
    weight = resolved(weight, contracted, shape)
    try:
        scales = math.prod(scale_shape(weight, shape))
    except ValueError as error:
        raise ValueError(f"The rule {rule.pattern!r} does not fit {name!r}: {error}") from None
    if rule.preset and scales >= math.prod(shape):
        return None  # A scale for each element would only add bytes.
    return weight, activation if products else None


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


def _passed_over(
    found: Survey, names: list[str], leaves: list[Any], usages: Any, recipe: Recipe
) -> list[str]:
    """A sentence for each kind of weight that stays float without the recipe saying so."""

    def wanted(index: int) -> bool:
        rule = next((r for r in recipe.rules if matches(r.pattern, names[index])), None)
        quantizes = rule is not None and (rule.preset or rule.weight) is not None
        return quantizes and not is_qarray(leaves[index]) and not usages[id(leaves[index])]

    used = {usage.leaf for usage in found.usages}
    matrices = [
        i for i, leaf in enumerate(leaves) if leaf.ndim >= 2 and i not in used and wanted(i)
    ]
    large = [i for i in matrices if leaves[i].size >= _LARGE and is_float(leaves[i].dtype)]
    closed_over = {
        usage.leaf: f"one of shape {found.shapes[usage.leaf]}"
        for usage in found.usages
        if usage.leaf >= len(leaves)
        and math.prod(found.shapes[usage.leaf])
        >= (_LARGE_CONSTANT if usage.kind in ("dot", "conv") else _LARGE_CONSTANT_TABLE)
    }
    findings = {
        "The function closes over weights, which stay float: {}. Pass them in params.": list(
            closed_over.values()
        ),
        "The trace never reached these large parameters, which stay float: {}. Trace a function "
        "that uses them, or match them with Rule(pattern, None).": [
            repr(names[i]) for i in large if i not in found.reached
        ],
        "These parameters are computed on before their dot, so they stay float: {}. Do that once "
        "beforehand, or match them with Rule(pattern, None).": [
            f"{names[i]!r} (by {found.computed[i]})" for i in large if i in found.computed
        ],
    }
    listed = lambda items: ", ".join(items[:8]) + (f" and {len(items) - 8} more" * (len(items) > 8))
    return [sentence.format(listed(items)) for sentence, items in findings.items() if items]


def _nothing_quantized(leaves: list[Any], has_weights: bool) -> str:
    if any(map(is_qarray, leaves)):
        cause = "the weights are QArrays already. Start from the float parameters"
    elif has_weights:
        cause = "the recipe keeps every weight float. Add a rule such as Rule('*', 'w8')"
    else:
        cause = (
            "no array in params is the weight of a dot, a convolution or a lookup. Check that the "
            "function takes its weights from its first argument"
        )
    return f"Nothing was quantized: {cause}."
