"""A recipe's JSON, to and from plain arguments. People edit it, so an error says where."""

import contextlib
import dataclasses
import difflib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxquant._array.calibration import MSE, AbsMean, MinMax, Percentile
from jaxquant._array.scheme import Scheme

_VERSION = 1
_CALIBRATORS = {"minmax": MinMax(), "mse": MSE(), "absmean": AbsMean()}
_SCHEME_KEYS = [field.name for field in dataclasses.fields(Scheme)]
_RULE_KEYS = ["pattern", "preset", "weight", "activation", "method"]


def dumps(rules: Sequence[Any]) -> str:
    """One rule to a line."""
    lines = ",\n".join(f"    {json.dumps(_rule_data(rule), ensure_ascii=False)}" for rule in rules)
    return f'{{\n  "version": {_VERSION},\n  "rules": [\n{lines}\n  ]\n}}\n'


def _rule_data(rule: Any) -> dict[str, Any]:
    given = {key: value for key in _RULE_KEYS if (value := getattr(rule, key)) is not None}
    if rule.weight is None:
        given["preset"] = rule.preset
    return {key: _scheme_data(x) if isinstance(x, Scheme) else x for key, x in given.items()}


def _scheme_data(scheme: Scheme) -> dict[str, Any]:
    default = Scheme()
    data = {k: x for k, x in vars(scheme).items() if k == "dtype" or x != getattr(default, k)}
    calibration = scheme.calibration
    if type(calibration) is Percentile:
        data["calibration"] = {"percentile": float(calibration.p)}
    elif "calibration" in data:
        names = [name for name, known in _CALIBRATORS.items() if known == calibration]
        if not names:
            raise TypeError(
                f"The calibrator {calibration!r} is code, which JSON cannot hold. Use MinMax, "
                "Percentile, MSE or AbsMean, or keep this recipe in Python."
            )
        data["calibration"] = names[0]
    return data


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
        _check_keys(data, ["version", "rules"], required="rules")
        if not isinstance(data["rules"], list):
            raise ValueError(f'"rules" must be a list, not {data["rules"]!r:.80}.')
    return [_rule(rule, f"rules[{i}]", make_rule) for i, rule in enumerate(data["rules"])]


def _rule(data: Any, place: str, make_rule: Callable[..., Any]) -> Any:
    with _at(place):
        _check_keys(data, _RULE_KEYS, required="pattern")
        if not data.keys() & {"preset", "weight", "activation"}:
            raise ValueError('Add "preset" or "weight". To stay float, write "preset": null.')
    for key in ("weight", "activation"):
        if data.get(key) is not None:
            with _at(f"{place}.{key}"):
                _check_keys(data[key], _SCHEME_KEYS, required="dtype")
                calibration = _calibrator(data[key].get("calibration", "minmax"))
                data[key] = Scheme(**data[key] | {"calibration": calibration})
    with _at(place):
        return make_rule(**data)


def _calibrator(data: Any) -> Any:
    if isinstance(data, str) and data in _CALIBRATORS:
        return _CALIBRATORS[data]
    percentile = isinstance(data, dict) and list(data) == ["percentile"]
    if percentile and type(data["percentile"]) in (int, float):
        return Percentile(data["percentile"])
    raise ValueError(
        f'"calibration" is {json.dumps(data)}. Use {", ".join(map(json.dumps, _CALIBRATORS))} '
        'or {"percentile": 99.9}.'
    )


def _check_keys(data: Any, known: list[str], *, required: str) -> None:
    if not isinstance(data, dict):
        raise ValueError(f'Expected an object with "{required}", not {json.dumps(data):.80}.')
    for key in data.keys() - set(known):
        near = difflib.get_close_matches(key.lower(), known, 1)
        fix = f'Did you mean "{near[0]}"?' if near else f"Use {', '.join(map(json.dumps, known))}."
        raise ValueError(f'"{key}" is not a key. {fix}')
    if required not in data:
        raise ValueError(f'"{required}" is missing. Add it.')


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
