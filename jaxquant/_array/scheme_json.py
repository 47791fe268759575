"""A Scheme as JSON data, for recipes and checkpoints. People edit it, so an error says the fix."""

import dataclasses
import difflib
import json
from typing import Any, NoReturn

from jaxquant._array.calibration import MSE, AbsMean, MinMax, Percentile
from jaxquant._array.scheme import Scheme

_CALIBRATORS = {"minmax": MinMax(), "mse": MSE(), "absmean": AbsMean()}
_KEYS = [field.name for field in dataclasses.fields(Scheme)]
# In place of a user's function, where its result is stored and it need not run again.
_CUSTOM = "custom"


def unsaved_calibrator(x: Any, axis: Any) -> NoReturn:
    raise ValueError(
        "This scheme's calibrator was a function, which a checkpoint cannot hold. Put it back "
        "with dataclasses.replace(scheme, calibration=...)."
    )


def to_data(scheme: Scheme, *, calibrated: bool = False) -> dict[str, Any]:
    """Its dtype, and the options that are not at their default."""
    default = Scheme()
    data = {k: x for k, x in vars(scheme).items() if k == "dtype" or x != getattr(default, k)}
    calibration = scheme.calibration
    if type(calibration) is Percentile:
        data["calibration"] = {"percentile": float(calibration.p)}
    elif "calibration" in data:
        names = [name for name, known in _CALIBRATORS.items() if known == calibration]
        if not (names or calibrated):
            raise TypeError(
                f"The calibrator {calibration!r} is code, which JSON cannot hold. Use MinMax, "
                "Percentile, MSE or AbsMean, or keep this scheme in Python."
            )
        data["calibration"] = names[0] if names else _CUSTOM
    return data


def as_text(scheme: Scheme, *, without: tuple[str, ...] = ()) -> str:
    """Such as "int4 group_size=32". Checkpoints hold this in their keys, so it must not change."""
    data = to_data(scheme, calibrated=True)
    options = [f"{k}={json.dumps(x)}" for k, x in data.items() if k not in ("dtype", *without)]
    return " ".join([scheme.dtype, *options]).replace('"', "")


def from_data(data: Any, *, calibrated: bool = False) -> Scheme:
    check_keys(data, _KEYS, required="dtype")
    if not all(isinstance(data.get(key, ""), str) for key in ("dtype", "scale_dtype")):
        raise ValueError('"dtype" and "scale_dtype" must be names, such as "int8" and "float32".')
    given = data.get("calibration", "minmax")
    calibration = unsaved_calibrator if calibrated and given == _CUSTOM else _calibrator(given)
    return Scheme(**data | {"calibration": calibration})


def _calibrator(data: Any) -> Any:
    if isinstance(data, str) and data in _CALIBRATORS:
        return _CALIBRATORS[data]
    percentile = isinstance(data, dict) and list(data) == ["percentile"]
    if percentile and type(data["percentile"]) in (int, float):
        return Percentile(data["percentile"])
    raise ValueError(
        f'"calibration" is {json.dumps(data):.80}. Use {", ".join(map(json.dumps, _CALIBRATORS))} '
        'or {"percentile": 99.9}.'
    )


def check_keys(data: Any, known: list[str], *, required: str) -> None:
    if not isinstance(data, dict):
        raise ValueError(f'Expected an object with "{required}", not {json.dumps(data):.80}.')
    for key in data.keys() - set(known):
        near = difflib.get_close_matches(key[:80].lower(), known, 1)
        fix = f'Did you mean "{near[0]}"?' if near else f"Use {', '.join(map(json.dumps, known))}."
        raise ValueError(f'"{key:.80}" is not a key. {fix}')
    if required not in data:
        raise ValueError(f'"{required}" is missing. Add it.')
