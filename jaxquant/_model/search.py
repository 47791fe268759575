"""search_recipe: mixed precision within a budget."""

import bisect
import dataclasses
import functools
import glob
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from jaxquant._array.qarray import QArray
from jaxquant._lift.values import quoted
from jaxquant._model.compare import weight_error
from jaxquant._model.matrices import Matrices
from jaxquant._model.output_error import Judge, Metric
from jaxquant._model.plan import Choice, choose, tied_names, weight_uses
from jaxquant._model.progress import with_progress
from jaxquant._model.recipe import PRESETS, Recipe, Rule
from jaxquant._model.running import Model, batches, check_data
from jaxquant._model.tracing import total_bytes
from jaxquant._model.usage import Survey
from jaxquant._model.weights import convert

_INT4 = PRESETS["w4a8"][0]
# What a weight can be given, besides staying float. The last three serve budgets below "w4".
_RULES = (
    Rule("*", "w8"),
    Rule("*", "w4"),
    Rule("*", weight=_INT4, method="auto"),
    Rule("*", weight=dataclasses.replace(_INT4, group_size=128), method="auto"),
    Rule("*", weight=dataclasses.replace(_INT4, dtype="int2"), method="auto"),
)
_RESERVE = "counting the channel scales that calibration may add"


class _Option(NamedTuple):
    nbytes: int
    # Its estimated effect on the output. The effects of different weights roughly add up.
    effect: float
    rule: Rule
    choice: Choice | None


# An option for each weight, which is named by all its paths.
_Selection = dict[tuple[str, ...], _Option]


def search_recipe(
    fn: Callable[..., Any],
    params: Any,
    data: Iterable[Any],
    *,
    max_bytes: float | None = None,
    max_error: float | None = None,
    kwargs: Mapping[str, Any] | None = None,
    metric: Metric = None,
) -> Recipe:
    """Returns a recipe that gives each weight 2, 4 or 8 bits, or leaves it float.

    Each weight's effect on the output is measured, and bytes go where they remove the most error.
    Pass the recipe and the data to `quantize_params`. A budget that cannot be met is a ValueError
    that gives the nearest one that can.

    Args:
        fn: Any JAX function that takes its parameters first.
        params: Its float parameters.
        data: Tuples of arguments for `fn`.
        max_bytes: The largest size of all the parameters. The error is made as small as it allows.
        max_error: The largest error on `data`, as `compare(...).error` measures it. The size is
            made as small as it allows. It is met by plain rounding, and calibration lowers it.
        kwargs: Keyword arguments for `fn`.
        metric: As in `compare`. A function must give an error, for which lower is better.
    """
    _check_budgets(max_bytes=max_bytes, max_error=max_error)
    check_data(data)
    judge = Judge(Model(fn, params, kwargs or {}), list(batches(data)), metric)
    judge.check_measurable()
    floats = judge.trace.params
    menus = _menus(floats, judge.trace.survey)
    others = total_bytes(floats) - sum(menu[0].nbytes for menu in menus.values())
    size = lambda selection: others + sum(option.nbytes for option in selection.values())
    smallest = size({names: min(menu, key=lambda o: o.nbytes) for names, menu in menus.items()})
    if max_bytes is not None and max_bytes < smallest:
        raise ValueError(
            f"max_bytes={max_bytes:,} cannot be met. The smallest recipe takes {smallest:,} bytes, "
            f"{smallest / total_bytes(floats):.1%} of the float parameters, {_RESERVE}: pass "
            f"max_bytes={smallest} or more."
        )

    def weights(selection: _Selection) -> dict[str, QArray]:
        choices = {name: o.choice for names, o in selection.items() for name in names if o.choice}
        return convert(floats, choices, {})

    perfect = judge.on_sample({}).error
    for names in with_progress(list(menus), "Searching", "layers"):
        menus[names] = _measured(names, menus[names], judge, perfect)
    path = _upgrades(menus, (math.inf if max_bytes is None else max_bytes) - others)
    if max_error is None:
        return _as_recipe(path[-1])

    if judge.metric == "custom" and judge.on_sample(weights(path[0])).error < perfect:
        raise ValueError(
            "The metric falls as the model gets worse, but max_error needs one for which lower is "
            "better. For a similarity, return 1 - similarity."
        )
    # The estimates give the order of the recipes, and measurements say how far along to go.
    error = functools.cache(lambda i: judge.on_all(weights(path[i]), "Trying a recipe").error)
    if not error(len(path) - 1) <= max_error:
        within = "" if max_bytes is None else f" within max_bytes={max_bytes:,}"
        raise ValueError(
            f"max_error={max_error:g} cannot be met{within}. The most accurate recipe that "
            f"quantizes anything takes {size(path[-1]):,} bytes, {_RESERVE}: pass "
            f"max_error={error(len(path) - 1) * 1.005:.3g} or more."
        )
    first = bisect.bisect_left(range(len(path) - 1), True, key=lambda i: error(i) <= max_error)
    return _as_recipe(path[first])


def _check_budgets(**budgets: Any) -> None:
    if all(value is None for value in budgets.values()):
        raise TypeError("search_recipe needs a budget. Pass max_bytes=, max_error=, or both.")
    for name, value in budgets.items():
        number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if value is not None and not (number and not math.isnan(value)):
            raise TypeError(f"{name} must be a number, not {value!r}.")


def _menus(floats: Mapping[str, Any], found: Survey) -> dict[tuple[str, ...], list[_Option]]:
    """The distinct options of each weight, float first, with their sizes."""
    uses, menus = weight_uses(floats, found), {}
    for names in tied_names({name: floats[name] for name in uses}):
        name, x = names[0], floats[names[0]]
        choices = [choose(rule, name, x, uses[name], found, False) for rule in _RULES]
        if choices[0] is None:  # The presets keep it float.
            continue
        menu: dict[Choice | None, _Option] = {
            None: _Option(len(names) * x.nbytes, 0, Rule("*", None), None)
        }
        for rule, choice in zip(_RULES, choices, strict=True):
            assert choice is not None
            q = convert({name: jax.ShapeDtypeStruct(x.shape, x.dtype)}, {name: choice}, {})[name]
            # Calibration may add channel scales, so they are counted.
            channels = math.prod(x.shape[axis] for axis in choice.channels)
            room = 4 * Matrices(x.shape, choice.roles).layers * channels * (choice.method != "rtn")
            menu.setdefault(choice, _Option(len(names) * (q.nbytes + room), 0, rule, choice))
        menus[names] = list(menu.values())
    if not menus:
        raise ValueError(
            "There is nothing to search: no float array among the parameters goes straight to a "
            "dot, a convolution or a lookup. Check that the model reads its weights from them."
        )
    return menus


def _measured(
    names: tuple[str, ...], menu: list[_Option], judge: Judge, perfect: float
) -> list[_Option]:
    """Runs the model with one 4-bit option, and scales its effect by the others' squared errors."""
    name, x = names[0], judge.trace.params[names[0]]
    qs = [convert({name: x}, {name: o.choice}, {})[name] for o in menu if o.choice]
    squares = [float(weight_error(q, x)) ** 2 for q in qs]

    def effect(q: QArray) -> float:
        error = judge.on_sample(dict.fromkeys(names, q.dequantize())).error
        if math.isnan(error):
            raise ValueError(
                f"The error is NaN with {quoted(name)} quantized. Check that the data, the float "
                "model's output and the metric are finite."
            )
        return abs(error - perfect)

    probe = next(i for i, q in enumerate(qs) if q.scheme.dtype == "int4")
    rate = effect(qs[probe]) / (squares[probe] or 1)
    effects = [rate * square for square in squares]
    if menu[1].rule.preset == "w8" and menu[2].rule.preset is None:
        effects[0] = effect(qs[0])  # A table's 8-bit scales lie another way.
    return [menu[0], *(o._replace(effect=e) for o, e in zip(menu[1:], effects, strict=True))]


def _upgrades(menus: Mapping[tuple[str, ...], list[_Option]], room: float) -> list[_Selection]:
    """From the smallest selection on, each step removes the most error for each byte it adds."""
    path = [{names: min(menu, key=lambda o: o[:2]) for names, menu in menus.items()}]
    while True:
        now = path[-1]
        left = room - sum(option.nbytes for option in now.values())
        # Something stays quantized, since a recipe that does nothing is no answer.
        last = sum(option.choice is not None for option in now.values()) == 1
        steps = [
            (
                (now[names].effect - option.effect) / (option.nbytes - now[names].nbytes),
                names,
                option,
            )
            for names, menu in menus.items()
            for option in menu
            if 0 < option.nbytes - now[names].nbytes <= left and (option.choice or not last)
        ]
        gain, names, option = max(steps, key=lambda step: step[0], default=(-1, None, None))
        if gain < 0 or names is None or option is None:
            return path
        path.append(now | {names: option})


def _as_recipe(selection: _Selection) -> Recipe:
    rules = {name: option.rule for names, option in selection.items() for name in names}
    return Recipe(*(dataclasses.replace(rule, pattern=glob.escape(k)) for k, rule in rules.items()))
