"""A recipe's JSON, to and from plain arguments. People edit it, so an error says where."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxquant._array.scheme import Scheme
from jaxquant._array.scheme_json import check_keys, from_data, to_data

_VERSION = 1
_RULE_KEYS = ["pattern", "preset", "weight", "activation", "method"]


def dumps(rules: Sequence[Any]) -> str:
    """One rule to a line."""
    lines = ",\n".join(f"    {json.dumps(_rule_data(rule), ensure_ascii=False)}" for rule in rules)
    return f'{{\n  "version": {_VERSION},\n  "rules": [\n{lines}\n  ]\n}}\n'


def _rule_data(rule: Any) -> dict[str, Any]:
    given = {key: value for key in _RULE_KEYS if (value := getattr(rule, key)) is not None}
    if rule.weight is None:
        given["preset"] = rule.preset
    return {key: to_data(x) if isinstance(x, Scheme) else x for key, x in given.items()}


def loads(text: str | bytes, make_rule: Callable[..., Any]) -> list[Any]:
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(
            f"from_json takes JSON text, not a {type(text).__name__}. For a file, pass "
            "pathlib.Path(name).read_bytes()."
        )
    try:
        text = text.removeprefix("\ufeff") if isinstance(text, str) else text
        data = json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(
            f"The recipe is not valid JSON ({error}). Pass the text itself and not a file's name, "
            "in UTF-8, with double quotes and without comments or trailing commas."
        ) from None
    with _at("the recipe"):
        version = data.get("version", _VERSION) if isinstance(data, dict) else _VERSION
        if version != _VERSION or isinstance(version, bool):
            raise ValueError(
                f'"version" is {version!r}, but this release reads version {_VERSION}. Correct '
                "it, or upgrade jaxquant."
            )
        check_keys(data, ["version", "rules"], required="rules")
        if not isinstance(data["rules"], list):
            raise ValueError(f'"rules" must be a list, not {data["rules"]!r:.80}.')
    return [_rule(rule, f"rules[{i}]", make_rule) for i, rule in enumerate(data["rules"])]


def _rule(data: Any, place: str, make_rule: Callable[..., Any]) -> Any:
    with _at(place):
        check_keys(data, _RULE_KEYS, required="pattern")
        if not data.keys() & {"preset", "weight", "activation"}:
            raise ValueError('Add "preset" or "weight". To stay float, write "preset": null.')
    for key in ("weight", "activation"):
        if data.get(key) is not None:
            with _at(f"{place}.{key}"):
                data[key] = from_data(data[key])
    with _at(place):
        return make_rule(**data)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data:
            raise ValueError(f'The recipe has "{key}" twice in one object. Keep one of the two.')
        data[key] = value
    return data


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"In {place}: {error}") from None
