"""One setting's value, from a recipe or as typed on the command line."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from ocl.config.settings import SPECS, Spec
from ocl.errors import InputError, suggestion

_UNSET = {"", "auto", "none", "null"}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True} | {"false": False, "no": False, "off": False, "0": False}
_DTYPE_NAMES = {"bf16": "bfloat16", "fp32": "float32", "f32": "float32"}
_TYPE_WORDS = {
    bool: "true or false",
    int: "a whole number, such as 1024",
    float: "a finite number, such as 0.3, 1e-3 or 1/64",
    str: "text",
    tuple: "numbers with commas between them, such as 0.5,0.5,0.5",
}


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Checked values from `key=value`, `--config.key=value` and `--config.key value` arguments."""
    values = {}
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, text = argument.partition("=")
        key = name.strip().removeprefix("--").removeprefix("config.")
        if not equals and not name.startswith("--config."):
            raise InputError(f"{argument!r} is not an option of this command, nor a setting written as key=value.")
        spec = _spec(key)
        given = text if equals else next(remaining, None)
        if given is None:
            raise InputError(f"{key} has no value: write {key}=VALUE.")
        try:
            value = _from_text(spec, given)
        except (ValueError, KeyError, ZeroDivisionError):
            raise InputError(f"{key} must be {_TYPE_WORDS[spec.type]}, but is {given!r}.") from None
        values[key] = checked(key, value)
    return values


def checked(key: str, value: Any) -> Any:
    """`value` as the plain Python type of the setting `key`, if it has that type and is in range."""
    spec = _spec(key)
    if value is None and spec.optional:
        return None
    try:
        value = _as_type(spec.type, value)
    except (TypeError, OverflowError):
        raise InputError(f"{key} must be {_TYPE_WORDS[spec.type]}, but is {value!r}.") from None
    if key == "model.dtype":
        value = _DTYPE_NAMES.get(value.lower(), value.lower())
    if not spec.allowed.holds(value):
        raise InputError(f"{key} must be {spec.allowed.words}, but is {value!r}.")
    return value


def _spec(key: str) -> Spec:
    if key not in SPECS:
        raise InputError(f"There is no setting {key}.{suggestion(key, SPECS)}")
    return SPECS[key]


def _from_text(spec: Spec, text: str) -> Any:
    word = text.strip().lower()
    if spec.optional and word in _UNSET:
        return None
    if spec.type is str:
        return text
    if spec.type is bool:
        return _TRUTH[word]
    if spec.type is tuple:
        return [_number(part) for part in word.strip("()[]").rstrip(",").split(",")]
    return _number(word)


def _number(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    return float(numerator) / float(denominator) if slash else float(text)


def _as_type(kind: type, value: Any) -> Any:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if is_number and (kind is float or (kind is int and value == int(value))):
        return kind(value)
    if kind is tuple and isinstance(value, Sequence) and value:
        return tuple(_as_type(float, item) for item in value)
    if kind is str and hasattr(value, "__fspath__"):
        return str(value)
    if kind in (bool, str) and isinstance(value, kind):
        return value
    raise TypeError
