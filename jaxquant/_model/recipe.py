"""Recipes: which weights are quantized, and how."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Sequence

from jaxquant._array.scheme import CONTRACTING, Scheme
from jaxquant._model import recipe_json
from jaxquant._model.caller import warn

_PER_CHANNEL = Scheme("int8", reduce_axis=CONTRACTING)
_INT4 = Scheme(
    "int4", symmetric=False, reduce_axis=CONTRACTING, group_size=32, scale_dtype="bfloat16"
)
METHODS = ("auto", "rtn", "gptq", "awq", "smoothquant")
STATIC = "w8a8-static"
# Each preset's weight and activation schemes.
PRESETS: dict[str, tuple[Scheme, Scheme | None]] = {
    "w8": (_PER_CHANNEL, None),
    "w8a8": (_PER_CHANNEL, _PER_CHANNEL),
    STATIC: (_PER_CHANNEL, Scheme("int8", symmetric=False)),
    # Groups of 32 cost GPT-2 40% more error; they are kept where speed is the point.
    "w4": (dataclasses.replace(_INT4, group_size=16), None),
    "w4a8": (_INT4, _PER_CHANNEL),
    "nf4": (Scheme("nf4", reduce_axis=CONTRACTING, group_size=64, scale_dtype="bfloat16"), None),
    "fp8": (Scheme("float8_e4m3fn", reduce_axis=CONTRACTING), None),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Rule:
    """How to quantize the weights whose path matches a glob.

    Args:
        pattern: A glob for a leaf's keys joined by "/". `*` also crosses "/".
        preset: "w8", "w8a8", "w8a8-static", "w4", "w4a8", "nf4" or "fp8". None, without schemes,
            keeps the weights float.
        weight: The weights' scheme, in place of a preset.
        activation: With `weight`, the scheme of what the weights are multiplied by. One with a
            scale per tensor becomes static when calibration data or a QAT state is given.
        method: How calibration data is used on the weights. "gptq", "awq" and "smoothquant" need
            it; "auto" uses whichever of them help, if there is data; "rtn" rounds to the nearest
            code. The default is "auto" for a preset, and "rtn" for "w8a8-static" or a scheme.
    """

    pattern: str
    preset: str | None = None
    _: dataclasses.KW_ONLY
    weight: Scheme | None = None
    activation: Scheme | None = None
    method: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str):
            raise TypeError(f"pattern must be a glob such as '*/mlp/*', not {self.pattern!r}.")
        if isinstance(self.preset, Scheme):
            raise TypeError(f"Pass a scheme by name: Rule({self.pattern!r}, weight={self.preset}).")
        if self.preset is not None and self.preset not in tuple(PRESETS):
            raise ValueError(
                f"{self.preset!r} is not a preset. Use one of {', '.join(map(repr, PRESETS))}."
            )
        for name in ("weight", "activation"):
            scheme = getattr(self, name)
            if scheme is not None and not isinstance(scheme, Scheme):
                raise TypeError(
                    f"{name} must be a Scheme or None, not {scheme!r}. Give one such as "
                    "jq.Scheme('int8', reduce_axis='contracting')."
                )
            if scheme is not None and self.preset is not None:
                raise ValueError(
                    f"Rule {self.pattern!r} has both the preset {self.preset!r} and {name}=. "
                    "Give either a preset or schemes."
                )
        if self.activation is not None and self.weight is None:
            raise ValueError(
                f"Rule {self.pattern!r} has activation= but no weight=. Only the inputs of "
                "quantized weights are quantized, so add weight=Scheme(...)."
            )
        if self.method is not None and self.method not in METHODS:
            raise ValueError(
                f"method={self.method!r} is not a method. Use one of "
                f"{', '.join(map(repr, METHODS))}."
            )
        if self.method is not None and self.preset is None and self.weight is None:
            raise ValueError(
                f"Rule {self.pattern!r} has method={self.method!r}, but keeps its weights float. "
                "Add a preset or weight=Scheme(...), or drop the method."
            )

    def __repr__(self) -> str:
        parts = [repr(self.pattern), *[repr(self.preset)] * (self.weight is None)]
        for name in ("weight", "activation", "method"):
            parts += [f"{name}={getattr(self, name)!r}"] * (getattr(self, name) is not None)
        return f"Rule({', '.join(parts)})"


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Recipe:
    """Rules in order. The first that matches a weight decides; one that none matches stays float.

    Examples:
        >>> recipe = jq.Recipe(jq.Rule("*/head/*", None), jq.Rule("*", "w8a8"))
    """

    rules: tuple[Rule, ...]

    def __init__(self, *rules: Rule) -> None:
        for rule in rules:
            if not isinstance(rule, Rule):
                raise TypeError(
                    f"Recipe takes Rules as separate arguments, not {rule!r}. "
                    "Write Recipe(Rule('*/head/*', None), Rule('*', 'w8'))."
                )
        object.__setattr__(self, "rules", rules)

    def __repr__(self) -> str:
        if len(self.rules) < 2:
            return f"Recipe({''.join(map(repr, self.rules))})"
        return "Recipe(\n" + "".join(f"    {rule!r},\n" for rule in self.rules) + ")"

    def to_json(self) -> str:
        """The recipe as JSON text, with one rule to a line."""
        return recipe_json.dumps(self.rules)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Recipe":
        """Reads what `to_json` wrote. A wrong key or value is a ValueError that names it."""
        return cls(*recipe_json.loads(text, Rule))


def as_recipe(recipe: Recipe | Rule | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Rule | str):
        return Recipe(Rule("*", recipe) if isinstance(recipe, str) else recipe)
    raise TypeError(
        f"recipe must be a preset such as 'w8', or a Recipe, not {recipe!r}. "
        "For a scheme of your own, pass Recipe(Rule('*', weight=scheme))."
    )


def given_recipe(
    recipe: Recipe | Rule | str, example_args: Sequence[object], default: str
) -> Recipe:
    """`as_recipe`, with a warning if the one that was meant seems to be among the arguments."""
    others = PRESETS.keys() - {default}
    if (
        isinstance(recipe, str)
        and recipe == default
        and any(
            isinstance(x, Recipe | Rule | Scheme) or (isinstance(x, str) and x.lower() in others)
            for x in example_args
        )
    ):
        warn(
            "An example argument looks like a recipe, but it goes to the model's function, and "
            f"the recipe is {default!r}. Pass it as recipe=, a Scheme as recipe=jq.Rule('*', "
            "weight=scheme), or, if it is the function's, in kwargs=."
        )
    return as_recipe(recipe)


def without_data(recipe: Recipe, who: str) -> Recipe:
    """`recipe`, provided that no rule of it insists on calibration data."""
    for rule in recipe.rules:
        if rule.method not in (None, "auto", "rtn"):
            raise ValueError(
                f"The rule {rule.pattern!r} has method={rule.method!r}, which needs calibration "
                f"data, but {who} has none. Drop the method, or pass data=[batches like the "
                "example arguments] to quantize_params."
            )
    return recipe


def matches(pattern: str, path: str) -> bool:
    return fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(f"/{path}", pattern)


def first_match(recipe: Recipe, path: str) -> Rule | None:
    return next((rule for rule in recipe.rules if matches(rule.pattern, path)), None)


def check_matches(pattern: str, paths: Sequence[str]) -> None:
    if any(matches(pattern, path) for path in paths):
        return
    nearest = difflib.get_close_matches(pattern.replace("*", "").strip("/"), paths, 5, cutoff=0)
    raise ValueError(
        f"The pattern {pattern!r} matches no parameter. The nearest paths are: "
        f"{', '.join(map(repr, nearest)) or 'none'}. A pattern must match a whole path, so put "
        "'*' around a part of one."
    )
